// Writing numpy's .npy files.

import { numeric } from "./numbers.js";

const TYPES = {
  bool: ["|b1", Uint8Array],
  uint8: ["|u1", Uint8Array],
  int8: ["|i1", Int8Array],
  uint16: ["<u2", Uint16Array],
  int16: ["<i2", Int16Array],
  uint32: ["<u4", Uint32Array],
  int32: ["<i4", Int32Array],
  uint64: ["<u8", BigUint64Array],
  int64: ["<i8", BigInt64Array],
  float32: ["<f4", Float32Array],
  float64: ["<f8", Float64Array],
};
const [ALIGNMENT, PREAMBLE] = [64, 10];

/** float32 holds every value of the narrower types exactly. */
export const storedType = (dtype) => (Object.hasOwn(TYPES, dtype) ? dtype : "float32");

export function npyFile(name, { dtype, shape, data }) {
  const [type, content] = dtype === "string" ? strings(data) : numbers(storedType(dtype), data);
  const description = `{'descr': '${type}', 'fortran_order': False, 'shape': (${shape.map((size) => `${size},`).join("")}), }`;
  const size = Math.ceil((PREAMBLE + description.length + 1) / ALIGNMENT) * ALIGNMENT - PREAMBLE;
  const header = `${description.padEnd(size - 1)}\n`;
  return new File([Uint8Array.of(0x93), "NUMPY", Uint8Array.of(1, 0), Uint16Array.of(size), header, content], name);
}

function numbers(dtype, data) {
  const [type, Typed] = TYPES[dtype];
  // The server writes 64-bit integers in plain digits.
  const convert = dtype.endsWith("int64") ? (value) => BigInt(value.rawJSON ?? value) : numeric;
  return [type, Typed.from(data, convert)];
}

function strings(data) {
  const points = data.map((text) => Array.from(text, (letter) => letter.codePointAt(0)));
  const width = points.reduce((most, { length }) => Math.max(most, length), 1);
  const content = new Uint32Array(width * data.length);
  points.forEach((each, index) => content.set(each, index * width));
  return [`<U${width}`, content];
}
