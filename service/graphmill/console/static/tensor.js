// A tensor as figures, a plot and a table. Beyond two axes, one matrix of it is shown at a time.

import { element, product } from "./elements.js";

const [MOST_ROWS, MOST_COLUMNS, MOST_PIXELS] = [40, 40, 2048];
const [LOW, HIGH] = [[214, 110, 40], [84, 66, 196]];

const numeric = (value) => Number(value.rawJSON ?? value);
const short = (number) => String(Number.isInteger(number) ? number : +number.toPrecision(5));
const written = (value) => (typeof value === "number" ? short(value) : String(value.rawJSON ?? value));

export function tensorView(name, { dtype, shape, data, lengths }) {
  const sequences = lengths ? `, sequences of ${lengths.slice(0, 8).join(", ")}${lengths.length > 8 ? "…" : ""}` : "";
  const heading = element("div", {}, element("b", {}, name), ` ${dtype} [${shape.join(", ")}]${sequences}`);
  const view = element("div", { className: "tensor" }, heading);
  if (!data.length) return view;

  const numbers = dtype === "string" || data.length === 1 ? null : Float64Array.from(data, numeric);
  if (numbers) view.append(element("small", {}, figures(numbers)));
  const [columns = 1, rows = 1] = shape.filter((size) => size > 1).reverse();
  const size = rows * columns;
  const body = element("div");
  const showMatrix = (index) => {
    const start = index * size;
    const plotted = numbers?.subarray(start, start + size);
    const plots = !numbers ? [] : rows > 1 ? heatMap(plotted, rows, columns) : [chart(plotted)];
    body.replaceChildren(...plots, ...table(data.slice(start, start + size), rows, columns));
  };
  const last = product(shape) / size - 1;
  if (last) {
    const picker = element("input", { type: "number", min: 0, max: last, value: 0, ariaLabel: "Matrix" });
    picker.oninput = () => picker.value && picker.validity.valid && showMatrix(+picker.value);
    view.append(element("div", { className: "row" }, "Matrix", picker, `of 0 to ${last}, each ${rows}×${columns}`));
  }
  showMatrix(0);
  view.append(body);
  return view;
}

function extent(numbers) {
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

function figures(numbers) {
  const { least, most, mean, count } = extent(numbers);
  const finite = count ? [`min ${short(least)}`, `mean ${short(mean)}`, `max ${short(most)}`] : [];
  return [...finite, ...(count < numbers.length ? [`${numbers.length - count} not finite`] : [])].join(" · ");
}

function chart(numbers) {
  const [width, height, margin] = [880, 300, 14];
  const canvas = element("canvas", { width, height, ariaLabel: "A bar chart of the values" });
  const pen = canvas.getContext("2d");
  const { least, most } = extent(numbers);
  const [bottom, top] = [Math.min(least, 0), Math.max(most, 0)];
  const y = (value) => margin + ((top - value) / (top - bottom || 1)) * (height - 2 * margin);
  const step = (width - 2 * margin) / numbers.length;
  const bar = Math.min(Math.max(step * 0.8, 1.5), 90);
  pen.fillStyle = "#ccd2dc";
  pen.fillRect(0, y(0) - 1, width, 2);
  numbers.forEach((value, index) => {
    pen.fillStyle = `rgb(${value < 0 ? LOW : HIGH})`;
    pen.fillRect(margin + (index + 0.5) * step - bar / 2, y(0), bar, y(value) - y(0));
  });
  return canvas;
}

function heatMap(numbers, rows, columns) {
  const [width, height] = [Math.min(columns, MOST_PIXELS), Math.min(rows, MOST_PIXELS)];
  const canvas = element("canvas", { width, height, className: "heat", ariaLabel: "A heat map of the values" });
  if (rows === columns && rows > 7) canvas.style.width = "150px";
  const { least, most, count } = extent(numbers);
  // White is zero, or the value nearest to it if all have one sign.
  const white = least < most ? Math.min(Math.max(least, 0), most) : 0;
  const reach = Math.max(white - least, most - white) || 1;
  const colour = (value) => {
    if (!Number.isFinite(value)) return [0, 0, 0];
    const depth = Math.abs(value - white) / reach;
    return (value < 0 ? LOW : HIGH).map((end) => 255 + (end - 255) * depth);
  };
  const image = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const value = numbers[Math.floor((y * rows) / height) * columns + Math.floor((x * columns) / width)];
      image.data.set([...colour(value), 255], 4 * (y * width + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  if (!count) return [canvas];
  const scale = element("span", { className: "scale" });
  const stops = Array.from({ length: 11 }, (_, stop) => `rgb(${colour(least + ((most - least) * stop) / 10)})`);
  scale.style.background = `linear-gradient(to right, ${stops})`;
  const ends = [least, most].map((end) => element("small", {}, short(end)));
  return [canvas, element("div", { className: "row" }, ends[0], scale, ends[1])];
}

function table(values, rows, columns) {
  // A long vector reads better wrapped, with each row headed by the index of its first value.
  const wrapped = rows === 1 && columns > 4;
  const width = wrapped ? 4 : columns;
  const upTo = (count, most) => [...Array(Math.min(count, most)).keys()];
  const across = upTo(width, MOST_COLUMNS);
  const down = upTo(Math.ceil(values.length / width), wrapped ? 250 : MOST_ROWS);
  const cell = (value) => (value === undefined ? null : element("td", { title: value.rawJSON ?? value }, written(value)));
  const lines = down.map((row) => {
    const cells = across.map((column) => cell(values[row * width + column]));
    return element("tr", {}, element("th", {}, wrapped ? row * width : row), ...cells);
  });
  const grid = element("div", { className: "numbers" }, element("table", {}, ...lines));
  if (down.length * across.length >= values.length) return [grid];
  const shown = wrapped ? `${down.length * width} values` : `${down.length} rows and ${across.length} columns`;
  return [grid, element("small", {}, `The table has the first ${shown}.`)];
}
