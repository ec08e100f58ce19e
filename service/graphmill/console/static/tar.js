// A folder as a tar archive. The files are only referred to, so a large one is not read into memory.

const BLOCK = 512;
const encoder = new TextEncoder();

/** `entries` are { path, file }. */
export function tar(entries) {
  const members = entries.flatMap(({ path, file }) => {
    // An extended header has no limit on a path's length or letters, nor on a file's size.
    const extended = new Blob([record("path", path), record("size", file.size)]);
    return [...member("x", extended), ...member("0", file)];
  });
  return new Blob([...members, new Uint8Array(2 * BLOCK)]);
}

/** A record starts with its own length, which counts the digits of that length. */
function record(key, value) {
  const rest = encoder.encode(` ${key}=${value}\n`).length;
  const length = rest + String(rest + String(rest).length).length;
  return `${length} ${key}=${value}\n`;
}

function member(type, content) {
  const header = new Uint8Array(BLOCK);
  const write = (offset, text) => header.set(encoder.encode(text), offset);
  const octal = (number, digits) => number.toString(8).padStart(digits, "0").slice(-digits);
  const [name, mode, size, checksum, kind, magic] = [0, 100, 124, 148, 156, 257];
  write(name, "file");
  write(mode, octal(0o644, 7));
  write(size, octal(content.size, 11));
  write(checksum, " ".repeat(8));
  write(kind, type);
  write(magic, "ustar\x0000");
  write(checksum, `${octal(header.reduce((total, byte) => total + byte), 6)}\0`);
  return [header, content, new Uint8Array((BLOCK - (content.size % BLOCK)) % BLOCK)];
}
