// From the form to a request, and sending it.

import { askedReductions, gradientSettings } from "./controls.js";
import { current } from "./current.js";
import { kindOf, startingText } from "./fields.js";
import { npyFile } from "./npy.js";
import { numbersOf, placeOfLargest } from "./numbers.js";
import { pictureShape, pictureTensor, usualScaling } from "./pictures.js";
import { asStrings, MOST_NUMBERS_IN_JSON, sampleTensor, zerosLike } from "./samples.js";
import { call, modelPath, parse } from "./server.js";

/** JSON, and files that go with it. Its methods leave it as it is, and return a new one. */
export class Request {
  /** A part is { name, file }. One that the page made has `made`, and where numpy can make the same, a `recipe`. */
  constructor(model, document = {}, parts = [], route = "/evaluate") {
    Object.assign(this, { model, document, parts, route });
  }

  get path() {
    return modelPath(this.model, this.route);
  }

  with(keys, parts = []) {
    return new Request(this.model, { ...this.document, ...keys }, [...this.parts, ...parts], this.route);
  }

  withInput(key, value) {
    return this.with({ inputs: { ...this.document.inputs, [key]: value } });
  }

  /** The same inputs, asking for these outputs alone. */
  only(...outputs) {
    const { reductions, gradients, ...rest } = this.document;
    const parts = this.parts.filter(({ name }) => name !== "weights" && name !== "lengths/weights");
    return new Request(this.model, { ...rest, outputs }, parts);
  }

  async fetchValue(key) {
    return (await this.only(key).send()).json.outputs[key];
  }

  send() {
    let body = JSON.stringify(this.document);
    if (this.parts.length) {
      const form = new FormData();
      form.append("request", body);
      for (const { name, file } of this.parts) form.append(name, file);
      body = form;
    }
    return call(this.path, { method: "POST", body });
  }
}

/** The inputs and the further JSON, without the given nodes. */
export async function plainRequest() {
  const { model, draft } = current;
  const further = draft.json.trim() ? read(draft.json, "The text under More JSON") : {};
  if (further?.constructor !== Object) throw new Error("The text under More JSON should be an object, in braces.");
  let request = new Request(model, further);
  for (const input of model.inputs) {
    if (!Object.hasOwn(further.inputs ?? {}, input.key)) request = await withField(request, input, draft);
  }
  return request;
}

export async function withGivenNodes(plain) {
  const { draft } = current;
  let request = plain;
  for (const { variable, zero, text } of draft.given) {
    if (zero) {
      // Only a run tells the node's shape for these inputs.
      request = withTensor(request, variable.key, zerosLike(await plain.fetchValue(variable.key)));
    } else if (text?.trim() || draft.files.has(variable.key)) {
      request = await withField(request, variable, draft);
    } else {
      throw new Error(`${variable.key} is to be given a value, but has none. Enter one, or press Restore.`);
    }
  }
  return request;
}

/** With the gradient and the reductions of the controls. `place` is that of the value whose gradient is taken. */
export async function withControls(request, knownPlace) {
  const [{ on, of, wrt, place: wanted, index }, reductions] = [gradientSettings(), askedReductions()];
  const reduce = (each) => (reductions.length ? each.with({ reductions: [...reductions, ...(each.document.reductions ?? [])] }) : each);
  if (!on || request.document.gradients) return { request: reduce(request) };
  if (!of || !wrt) throw new Error("A gradient needs two floating-point values. Click a box to choose one.");
  const gradients = { of, wrt: [wrt] };
  if (wanted === "sum") return { request: reduce(request.with({ gradients })) };

  const value = await request.fetchValue(of);
  const place = knownPlace ?? (wanted === "index" ? index : Math.max(placeOfLargest(numbersOf(value)), 0));
  if (place >= value.data.length) throw new Error(`${of} has ${value.data.length} values, so none has the number ${place}.`);
  const weights = zerosLike(value, place);
  const weighted = isSmall(weights)
    ? request.with({ gradients: { ...gradients, weights: inJson(weights) } })
    : request.with({ gradients }, asParts("weights", "lengths/weights", weights));
  return { request: reduce(weighted), place };
}

async function withField(request, variable, draft) {
  const { key } = variable;
  const [entry, file, kind] = [draft.entry(key), draft.files.get(key), kindOf(variable)];
  if (file && kind === "numbers" && entry.content === "picture") {
    if (!pictureShape(variable)) throw new Error(`${key} does not have a picture's shape. Remove ${file.name}.`);
    const tensor = await pictureTensor(file, variable, entry.scaling ?? usualScaling(variable));
    return request.with({}, asParts(`inputs/${key}`, `lengths/${key}`, tensor));
  }
  if (file) return request.with({}, [{ name: `inputs/${key}`, file }]);
  const text = entry.text ?? startingText(variable);
  if (kind === "picture" || kind === "sound" || (variable.optional && !text.trim())) return request;
  if (kind === "text") return request.withInput(key, asStrings(variable, text));
  const json = text.trim() || startingText(variable);
  if (json) return request.withInput(key, read(json, `The value of ${key}`));
  const sample = sampleTensor(variable);
  return sample ? withTensor(request, key, sample) : request;
}

function withTensor(request, key, tensor) {
  if (isSmall(tensor)) return request.withInput(key, inJson(tensor));
  return request.with({}, asParts(`inputs/${key}`, `lengths/${key}`, tensor));
}

const isSmall = ({ data }) => data.length <= MOST_NUMBERS_IN_JSON;

const inJson = ({ shape, data, lengths }) => ({ shape, data: [...data], lengths });

function asParts(name, lengthsName, tensor) {
  const part = (name, each) => {
    return { name, file: npyFile(`${name.replace(/\W+/g, "-").slice(-60)}.npy`, each), made: true, recipe: each.recipe };
  };
  const { lengths } = tensor;
  if (!lengths) return [part(name, tensor)];
  const counts = { dtype: "int64", shape: [lengths.length], data: lengths, recipe: `numpy.array([${lengths}])` };
  return [part(name, tensor), part(lengthsName, counts)];
}

function read(text, what) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}`);
  }
}
