// Numbers as pictures.

import { element, row, small } from "./elements.js";
import { extent, short, upTo } from "./numbers.js";

const [MOST_PIXELS, BINS, MOST_LABELS] = [2048, 48, 32];
const [LOW, HIGH] = [[214, 110, 40], [84, 66, 196]];

export function barChart(numbers, ariaLabel = "A bar chart of the values", isLow = (value) => value < 0) {
  const [width, height, margin] = [880, 260, 14];
  const canvas = element("canvas", { width, height, ariaLabel, className: "chart" });
  const pen = canvas.getContext("2d");
  const { least, most } = extent(numbers);
  const [bottom, top] = [Math.min(least, 0), Math.max(most, 0)];
  const y = (value) => margin + ((top - value) / (top - bottom || 1)) * (height - 2 * margin);
  const step = (width - 2 * margin) / numbers.length;
  const bar = Math.min(Math.max(step * 0.8, 1.5), 90);
  pen.fillStyle = "#ccd2dc";
  pen.fillRect(0, y(0) - 1, width, 2);
  numbers.forEach((value, index) => {
    pen.fillStyle = `rgb(${isLow(value, index) ? LOW : HIGH})`;
    pen.fillRect(margin + (index + 0.5) * step - bar / 2, y(0), bar, y(value) - y(0));
  });
  return canvas;
}

export function histogram(numbers) {
  const { least, most, count } = extent(numbers);
  if (!count) return [small("No value is finite.")];
  const [counts, width] = [new Float64Array(BINS), (most - least) / BINS];
  for (const number of numbers) {
    if (Number.isFinite(number)) counts[Math.min(Math.floor((number - least) / (width || 1)), BINS - 1)]++;
  }
  const chart = barChart(counts, "A histogram of the values", (_, bin) => least + (bin + 0.5) * width < 0);
  const tallest = small(`The tallest bar has ${extent(counts).most} of ${count} values.`);
  return [chart, element("div", { className: "row spread" }, small(short(least)), tallest, small(short(most)))];
}

/** White is zero, or the value nearest to it if all have one sign. */
function palette({ least, most }) {
  const white = least < most ? Math.min(Math.max(least, 0), most) : 0;
  const reach = Math.max(white - least, most - white) || 1;
  return (value) => {
    if (!Number.isFinite(value)) return [0, 0, 0];
    const depth = Math.abs(value - white) / reach;
    return (value < 0 ? LOW : HIGH).map((end) => 255 + (end - 255) * depth);
  };
}

/** One matrix, in colours of its own range. */
export function tile(numbers, rows, columns, mostPixels = MOST_PIXELS) {
  const [width, height] = [Math.min(columns, mostPixels), Math.min(rows, mostPixels)];
  const canvas = element("canvas", { width, height, className: "heat" });
  const [colour, image] = [palette(extent(numbers)), new ImageData(width, height)];
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const value = numbers[Math.floor((y * rows) / height) * columns + Math.floor((x * columns) / width)];
      image.data.set([...colour(value), 255], 4 * (y * width + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** An axis that is as long as `words` is labelled with them. */
export function heatMap(numbers, rows, columns, words) {
  const canvas = Object.assign(tile(numbers, rows, columns), { ariaLabel: "A heat map of the values" });
  const labels = (size, className) => {
    if (size !== words?.length || size > MOST_LABELS) return element("div");
    return element("div", { className }, ...words.map((word) => element("span", {}, word)));
  };
  const map = element("div", { className: "map" }, element("div"), labels(columns, "across"), labels(rows, "down"), canvas);
  const side = Math.max(170, map.querySelector(".down") ? 13 * rows : 0);
  canvas.style.height = `${side}px`;
  if (rows === columns) map.style.gridTemplateColumns = `max-content minmax(0, ${side}px)`;
  const pointed = small("\u00a0");
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const within = (share, size) => Math.min(Math.max(Math.floor(share * size), 0), size - 1);
    const [down, across] = [within(offsetY / canvas.clientHeight, rows), within(offsetX / canvas.clientWidth, columns)];
    pointed.textContent = `[${down}, ${across}] ${short(numbers[down * columns + across])}`;
  };
  const range = extent(numbers);
  if (!range.count) return [map];
  const { least, most } = range;
  const scale = element("span", { className: "scale" });
  const stops = upTo(11).map((stop) => `rgb(${palette(range)(least + ((most - least) * stop) / 10)})`);
  scale.style.background = `linear-gradient(to right, ${stops})`;
  return [map, row(small(short(least)), scale, small(short(most))), pointed];
}
