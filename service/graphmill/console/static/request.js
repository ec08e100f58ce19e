// The request: a sample to start from, sending it, and the same as a curl command.

import { byId, element, product } from "./elements.js";
import { call, key, modelPath, parse } from "./server.js";

const editor = byId("editor");
const [MOST_NUMBERS_IN_JSON, MOST_NUMBERS_MADE, STEPS] = [400, 2 ** 24, 8];
let model;
/** Inputs too large to edit travel as .npy files: by key, { file, shape }, where only a made-up file has a shape. */
let attachments = new Map();

/** Fill the editor with one made-up sample of each input that has no default. */
export function start(described) {
  model = described;
  attachments = new Map();
  const lines = [];
  for (const input of model.inputs.filter(({ optional }) => !optional)) {
    const shape = sampleShape(input);
    let value;
    if (input.sparse && input.dynamicAxes.length) {
      const steps = input.dynamicAxes.length > 1 ? STEPS : 1;
      const indices = Array.from({ length: steps }, (_, step) => (1 + step * 7) % (product(shape) / steps));
      value = steps > 1 ? { indices, lengths: [steps] } : { indices };
    } else if (product(shape) <= MOST_NUMBERS_IN_JSON) {
      value = nested(shape, sampler(input.dtype));
    } else if (product(shape) <= MOST_NUMBERS_MADE) {
      attachments.set(input.key, { file: npy(`input${attachments.size}.npy`, shape, sampler(input.dtype)), shape });
    }
    if (value !== undefined) lines.push(`    ${JSON.stringify(input.key)}: ${laidOut(value)}`);
  }
  editor.value = `{\n  "inputs": {${lines.length ? `\n${lines.join(",\n")}\n  ` : ""}}\n}`;
  editor.rows = attachments.size && !lines.length ? 4 : 8;
  byId("status").textContent = "";
  byId("command").hidden = true;
  showAttachments();
}

/** Send the editor's request. With `output`, ask for that alone, on the same inputs. */
export async function send(output) {
  const asked = read();
  const only = { outputs: [output], reductions: undefined, gradients: undefined };
  const text = output === undefined ? editor.value : JSON.stringify({ ...asked, ...only });
  let body = text;
  if (attached(asked).length) {
    body = new FormData();
    body.append("request", text);
    for (const [name, { file }] of attached(asked)) body.append(`inputs/${name}`, file);
  }
  const started = performance.now();
  byId("status").textContent = "Evaluating…";
  try {
    const { json, headers } = await call(modelPath(model, "/evaluate"), { method: "POST", body });
    byId("status").textContent = `${(performance.now() - started).toFixed(0)} ms, on ${headers.get("graphmill-device")}`;
    return json;
  } catch (error) {
    byId("status").textContent = "Failed";
    throw error;
  }
}

/** Shell commands for the same request. The key is left as a variable, so that they are safe to pass on. */
export function curl() {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const asked = read();
  const words = [`curl ${quoted(new URL(modelPath(model, "/evaluate"), location.href).href)}`];
  const before = [];
  if (key()) words.push('-H "Authorization: Bearer $GRAPHMILL_KEY"');
  for (const [name, { file, shape }] of attached(asked)) {
    if (shape) before.push(`python -c "import numpy; numpy.save('${file.name}', numpy.ones([${shape}], 'float32'))"`);
    words.push(`-F ${quoted(`inputs/${name}=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
  }
  const json = JSON.stringify(asked);
  words.push(attached(asked).length ? `--form-string ${quoted(`request=${json}`)}` : `--data-raw ${quoted(json)}`);
  return [...before, words.join(" \\\n  ")].join("\n");
}

function read() {
  try {
    return parse(editor.value) ?? {};
  } catch (error) {
    throw new Error(`The request is not JSON: ${error.message}`);
  }
}

/** An input that is typed into the editor takes the place of its file. */
const attached = (asked) => [...attachments].filter(([name]) => !Object.hasOwn(asked.inputs ?? {}, name));

function showAttachments() {
  const rows = [...attachments].map(([name, { file, shape }]) => {
    const picker = element("input", { type: "file", accept: ".npy", hidden: true });
    picker.onchange = () => picker.files[0] && (attachments.set(name, { file: picker.files[0] }), showAttachments());
    const what = element("small", {}, shape ? `Made-up values, ${shape.join("×")}` : file.name);
    const button = element("button", { onclick: () => picker.click() }, "Choose an .npy file");
    return element("div", { className: "row" }, element("span", {}, name, what), button, picker);
  });
  byId("attachments").replaceChildren(...rows);
}

function sampleShape({ shape, dynamicAxes }) {
  // A free size is the batch's if it comes first. In an image it must survive several poolings.
  const free = (axis) => (axis === 0 && !dynamicAxes.length ? 1 : shape.length > 3 - !!dynamicAxes.length ? 224 : STEPS);
  const sample = (shape ?? [1]).map((size, axis) => size ?? free(axis));
  const steps = product(sample) > MOST_NUMBERS_IN_JSON && sample.length > 1 ? 1 : STEPS;
  return [...dynamicAxes.map((_, axis) => (axis ? steps : 1)), ...sample];
}

/** Whole numbers are often indices or masks, where 1 is nearly always valid. */
function sampler(dtype) {
  let seed = 20260;
  const random = () => Math.round(((seed = (seed * 48271) % 2147483647) / 2147483647) * 100) / 100;
  return /float/.test(dtype ?? "float") ? random : () => ({ bool: true, string: "text" })[dtype] ?? 1;
}

const nested = ([size, ...rest], next) => (size === undefined ? next() : Array.from({ length: size }, () => nested(rest, next)));

function laidOut(value) {
  const text = JSON.stringify(value).replace(/[,:]/g, "$& ");
  return text.length < 44 ? text : text.replace(/], (?=["[])/g, "],\n      ").replace(/^[[{]/, "$&\n      ");
}

function npy(name, shape, next) {
  const description = `{'descr': '<f4', 'fortran_order': False, 'shape': (${shape},), }`;
  const header = `${description.padEnd(Math.ceil((description.length + 11) / 64) * 64 - 11)}\n`;
  const start = [Uint8Array.of(0x93), "NUMPY", Uint8Array.of(1, 0), Uint16Array.of(header.length), header];
  return new File([...start, Float32Array.from({ length: product(shape) }, next)], name);
}
