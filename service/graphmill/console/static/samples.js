// Values that the page makes up. A large one has a recipe in numpy, so that a shell command can make the same.

import { storedType } from "./npy.js";
import { nested, product } from "./numbers.js";

export const MOST_NUMBERS_IN_JSON = 400;
export const SENTENCE = "The cat sat on the mat.";
const [MOST_NUMBERS_MADE, STEPS, PICTURE_SIDE] = [2 ** 24, 8, 224];

export function sampleShape({ shape, dynamicAxes }) {
  // A free size is the batch's if it comes first. In an image it must survive several poolings.
  const isImage = shape?.length + Math.min(dynamicAxes.length, 1) > 3;
  const free = (axis) => (axis === 0 && !dynamicAxes.length ? 1 : isImage ? PICTURE_SIDE : STEPS);
  const sample = (shape ?? [1]).map((size, axis) => size ?? free(axis));
  const steps = product(sample) > MOST_NUMBERS_IN_JSON && sample.length > 1 ? 1 : STEPS;
  return [...dynamicAxes.map((_, axis) => (axis ? steps : 1)), ...sample];
}

/** One text, with as many axes as the variable has. */
export function asStrings({ shape, dynamicAxes }, text) {
  return nested([...dynamicAxes.map(() => 1), ...(shape ?? [1]).map((size) => size ?? 1)], () => text);
}

/** JSON for a value that is small enough to edit, or else "". */
export function sampleText(variable) {
  const shape = sampleShape(variable);
  if (variable.sparse && variable.dynamicAxes.length) {
    const steps = variable.dynamicAxes.length > 1 ? shape[1] : 1;
    const indices = nested([steps], (step) => (1 + step * 7) % (product(shape) / steps));
    return laidOut(variable.dynamicAxes.length > 1 ? { indices, lengths: [steps] } : { indices });
  }
  return product(shape) <= MOST_NUMBERS_IN_JSON ? laidOut(nested(shape, filler(variable.dtype).valueAt)) : "";
}

/** A tensor with its recipe, or null if that would be too large. */
export function sampleTensor(variable) {
  const shape = sampleShape(variable);
  if (product(shape) > MOST_NUMBERS_MADE) return null;
  const [dtype, { valueAt, recipe }] = [storedType(variable.dtype), filler(variable.dtype)];
  const data = Float64Array.from({ length: product(shape) }, (_, place) => valueAt(place));
  return { dtype, shape, data, recipe: `${recipe(data.length)}.reshape([${shape}]).astype('${dtype}')` };
}

/** Zeros in the form of a tensor from a reply. With `place`, the value there is 1. */
export function zerosLike({ dtype, shape, lengths }, place) {
  const [stored, data] = [storedType(dtype), new Uint8Array(product(shape))];
  if (place !== undefined) data[place] = 1;
  const flat = place === undefined ? `numpy.zeros(${data.length})` : `numpy.eye(1, ${data.length}, ${place})`;
  return { dtype: stored, shape, lengths, data, recipe: `${flat}.reshape([${shape}]).astype('${stored}')` };
}

export function laidOut(value) {
  const text = JSON.stringify(value).replace(/[,:]/g, "$& ");
  return text.length < 44 ? text : text.replace(/], (?=["[])/g, "],\n ");
}

/** Whole numbers are often indices or masks, where 1 is nearly always valid. */
function filler(dtype) {
  if (!/float/.test(dtype ?? "float")) {
    return { valueAt: () => (dtype === "bool" ? true : 1), recipe: (count) => `numpy.ones(${count})` };
  }
  return {
    valueAt: (place) => ((place + 31) ** 2 % 101) / 100,
    recipe: (count) => `((numpy.arange(${count}, dtype='int64') + 31) ** 2 % 101 / 100)`,
  };
}
