// A tensor as figures, a plot and a table. Beyond two axes, one matrix of it is shown at a time.

import { button, download, element, fill, refill, row, wholeNumberInput } from "./elements.js";
import { npyFile } from "./npy.js";
import { coordinates, extent, numbersOf, placeOfLargest, short, upTo, written } from "./numbers.js";
import { barChart, heatMap, histogram, tile } from "./plots.js";
import { pager, Table } from "./table.js";

const [MAPS_PER_PAGE, TILE_PIXELS] = [16, 128];

/** `words` label the axes that are as long as the text. */
export const tensorView = (name, tensor, words) => new TensorView(name, tensor, words).view;

class TensorView {
  #matrix = 0;
  #showsHistogram = false;
  #table;
  #parts = { gallery: element("div"), plot: element("div"), table: element("div") };

  constructor(name, tensor, words) {
    const { dtype, shape, data, lengths } = tensor;
    const sequences = lengths ? `, sequences of ${lengths.slice(0, 8).join(", ")}${lengths.length > 8 ? "…" : ""}` : "";
    const title = element("span", { className: "grows" }, element("b", {}, name), ` ${dtype} [${shape.join(", ")}]${sequences}`);
    const fileName = `${name.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "value"}.npy`;
    const saving = button("↓ .npy", () => download(npyFile(fileName, tensor)), { ariaLabel: "Download as .npy" });
    this.view = element("div", { className: "tensor" }, row(title, saving));
    if (data.length === 1) this.view.append(element("div", { className: "single", title: written(data[0]) }, written(data[0])));
    if (data.length < 2) return;

    const [columns, rows = 1] = shape.filter((size) => size > 1).reverse();
    const numbers = dtype === "string" ? null : numbersOf(tensor);
    const largest = numbers ? placeOfLargest(numbers) : -1;
    Object.assign(this, { tensor, words, numbers, largest, rows, columns, size: rows * columns });
    this.matrices = data.length / this.size;
    if (numbers) this.view.append(this.#figures());
    if (this.matrices > 1) this.view.append(this.#picker());
    const { plot, gallery, table } = this.#parts;
    this.view.append(element("div", { className: "plots" }, plot, gallery), table);
    this.#showMatrix(0);
  }

  #figures() {
    const { least, most, mean, count } = extent(this.numbers);
    const finite = count ? [`min ${short(least)}`, `mean ${short(mean)}`, `max ${short(most)}`] : [];
    const others = count < this.numbers.length ? [`${this.numbers.length - count} not finite`] : [];
    const goToLargest = () => {
      this.#showMatrix(Math.floor(this.largest / this.size));
      this.#table.revealLargest();
    };
    const place = `largest at [${coordinates(this.largest, this.tensor.shape).join(", ")}]`;
    const link = this.largest >= 0 && button(place, goToLargest, { className: "link" });
    const toggle = button("Histogram", null, { ariaPressed: false });
    toggle.onclick = () => {
      toggle.ariaPressed = this.#showsHistogram = !this.#showsHistogram;
      this.#showPlot();
    };
    return row(element("small", { className: "grows" }, [...finite, ...others].join(" · "), " ", link), toggle);
  }

  #picker() {
    const last = this.matrices - 1;
    this.picker = wholeNumberInput("Matrix", { value: 0, min: 0, max: last }, (index) => this.#showMatrix(index));
    return row("Matrix", this.picker, `of 0 to ${last}, each ${this.rows}×${this.columns}`);
  }

  #showMatrix(index) {
    this.#matrix = index;
    if (this.picker && +this.picker.value !== index) this.picker.value = index;
    const start = index * this.size;
    this.#table = new Table(this.tensor.data.slice(start, start + this.size), this.columns, this.largest - start);
    fill(this.#parts.table, this.#table.view);
    if (this.numbers) this.#showPlot();
  }

  #numbersOf(matrix) {
    return this.numbers.subarray(matrix * this.size, (matrix + 1) * this.size);
  }

  #showPlot() {
    const { gallery, plot } = this.#parts;
    gallery.hidden = this.#showsHistogram || this.matrices === 1;
    // A square map leaves room for the gallery beside it.
    plot.className = !this.#showsHistogram && this.rows === this.columns ? "square" : "";
    if (this.#showsHistogram) return fill(plot, ...histogram(this.numbers));
    if (this.rows === 1) return fill(plot, barChart(this.numbers));
    fill(plot, ...heatMap(this.#numbersOf(this.#matrix), this.rows, this.columns, this.words));
    if (this.matrices > 1) this.#showGallery();
  }

  /** The matrices around the chosen one, side by side: a convolution's feature maps, or attention's heads. */
  #showGallery() {
    const start = this.#matrix - (this.#matrix % MAPS_PER_PAGE);
    const maps = upTo(Math.min(MAPS_PER_PAGE, this.matrices - start)).map((offset) => {
      const index = start + offset;
      const picture = tile(this.#numbersOf(index), this.rows, this.columns, TILE_PIXELS);
      const properties = { ariaLabel: `Map ${index}`, title: index, ariaPressed: index === this.#matrix };
      return button(picture, () => this.#showMatrix(index), properties);
    });
    const turning = pager("maps", start, MAPS_PER_PAGE, this.matrices, (index) => this.#showMatrix(index));
    refill(this.#parts.gallery, element("div", { className: "gallery" }, ...maps), turning);
  }
}
