// Numbers and shapes: working with them, and writing them for people.

export const product = (sizes) => sizes.reduce((total, size) => total * size, 1);

/** Whether a variable is small enough to fetch without asking. */
export const isModest = ({ shape }) => product((shape ?? []).map((size) => size ?? 1)) <= 2e6;

export const upTo = (count) => Array.from({ length: count }, (_, index) => index);

/** A value of a reply, which may be "NaN" or a whole number that has kept its digits. */
export const numeric = (value) => Number(value.rawJSON ?? value);

export const numbersOf = (tensor) => Float64Array.from(tensor.data, numeric);

/** Five significant digits, but never zeros in place of real ones. */
export function short(number) {
  if (Number.isInteger(number)) return String(number);
  return String(Math.abs(number) >= 1e4 ? +number.toFixed(1) : +number.toPrecision(5));
}

export const written = (value) => (typeof value === "number" ? short(value) : String(value.rawJSON ?? value));

export function percent(share) {
  const rounded = (100 * share).toFixed(1);
  if (rounded === "0.0" && share > 0) return "<0.1%";
  return rounded === "100.0" && share < 1 ? ">99.9%" : `${rounded}%`;
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Of the finite numbers. */
export function extent(numbers) {
  let [least, most, total, count] = [Infinity, -Infinity, 0, 0];
  for (const number of numbers) {
    if (!Number.isFinite(number)) continue;
    least = Math.min(least, number);
    most = Math.max(most, number);
    total += number;
    count++;
  }
  return { least, most, mean: total / count, count };
}

/** The first of equals. NaN is never the largest, so this is -1 if there is nothing else. */
export function placeOfLargest(numbers) {
  let place = -1;
  numbers.forEach((number, index) => {
    if (!Number.isNaN(number) && (place < 0 || number > numbers[place])) place = index;
  });
  return place;
}

export const coordinates = (place, shape) => shape.map((size, axis) => Math.floor(place / product(shape.slice(axis + 1))) % size);

/** Nested lists of this shape, holding `valueAt` of each place in row-major order. */
export function nested([size, ...rest], valueAt, start = 0) {
  if (size === undefined) return valueAt(start);
  return upTo(size).map((index) => nested(rest, valueAt, start + index * product(rest)));
}
