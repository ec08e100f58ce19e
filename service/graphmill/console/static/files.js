// Files from the user: what they hold, and what a drop brought.

const SIGNATURES = [
  ["array", /^\x93NUMPY/],
  ["picture", /^(\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*)/s],
  ["sound", /^(RIFF.{4}WAVE|fLaC|OggS|ID3)/s],
];

/** "array", "picture", "sound" or "other". */
export async function contentOf(file) {
  const start = String.fromCharCode(...new Uint8Array(await read(file.slice(0, 12), file.name)));
  const signed = SIGNATURES.find(([, signature]) => signature.test(start))?.[0];
  return signed ?? { image: "picture", audio: "sound" }[file.type.split("/")[0]] ?? "other";
}

/** Browsers refuse to read a chosen file once it has changed on disk, but a copy in memory stays. */
export const copyOf = async (file) => new File([await read(file, file.name)], file.name, { type: file.type });

export const isUnchanged = (file) => read(file.slice(0, 1), file.name).then(() => true, () => false);

function read(blob, name) {
  return blob.arrayBuffer().catch(() => {
    throw new Error(`${name} cannot be read. It may be a folder, or have changed on disk: choose it again.`);
  });
}

/** Each dropped thing as { name, file }, or for a folder { name, entries }. Call this during the drop's event. */
export function dropped(transfer) {
  const items = [...transfer.items].filter(({ kind }) => kind === "file");
  const things = items.map(async (item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? { name: entry.name, entries: await entriesBelow(entry) } : { name: file.name, file };
  });
  return Promise.all(things);
}

async function entriesBelow(folder) {
  const [reader, found] = [folder.createReader(), []];
  const nextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch = await nextBatch(); batch.length; batch = await nextBatch()) {
    for (const entry of batch) {
      if (entry.isDirectory) {
        found.push(await entriesBelow(entry));
      } else {
        const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
        found.push({ path: entry.fullPath.slice(1), file });
      }
    }
  }
  return found.flat();
}
