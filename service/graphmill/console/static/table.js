// A matrix as a table, a page at a time.

import { button, element, refill, row, small } from "./elements.js";
import { upTo, written } from "./numbers.js";

const [ROWS_PER_PAGE, COLUMNS_PER_PAGE, WRAPPED_WIDTH] = [40, 40, 5];

/** Buttons that turn through `count` things. It is empty if they fit on one page. */
export function pager(what, start, perPage, count, onTurn) {
  if (count <= perPage) return null;
  const pages = Math.ceil(count / perPage);
  const turn = (step) => () => onTurn(((start / perPage + step + pages) % pages) * perPage);
  return element(
    "span",
    { className: "pager" },
    button("‹", turn(-1), { ariaLabel: `Previous ${what}` }),
    small(`${what} ${start} to ${Math.min(start + perPage, count) - 1} of ${count}`),
    button("›", turn(1), { ariaLabel: `Next ${what}` }),
  );
}

export class Table {
  view = element("div");
  #top = 0;
  #left = 0;

  /** `largest` is the place in `values` to mark, which may lie outside them. */
  constructor(values, columns, largest) {
    // A long vector reads better wrapped. A value's index is then its row's number plus its column's.
    const wrapped = values.length === columns && columns > WRAPPED_WIDTH;
    Object.assign(this, { values, largest, wrapped, width: wrapped ? WRAPPED_WIDTH : columns });
    this.#show();
  }

  revealLargest() {
    const pageStart = (index, perPage) => index - (index % perPage);
    this.#top = pageStart(Math.floor(this.largest / this.width), ROWS_PER_PAGE);
    this.#left = pageStart(this.largest % this.width, COLUMNS_PER_PAGE);
    this.#show();
    this.view.querySelector(".largest").scrollIntoView({ block: "nearest", inline: "center" });
  }

  #show() {
    const { values, width, wrapped } = this;
    const height = Math.ceil(values.length / width);
    const page = (start, perPage, count) => upTo(Math.min(perPage, count - start)).map((index) => start + index);
    const [down, across] = [page(this.#top, ROWS_PER_PAGE, height), page(this.#left, COLUMNS_PER_PAGE, width)];
    const cell = (place) => {
      if (place >= values.length) return null;
      const className = place === this.largest ? "largest" : "";
      return element("td", { className, title: values[place].rawJSON ?? values[place] }, written(values[place]));
    };
    const lines = down.map((line) => {
      const number = element("th", { scope: "row" }, wrapped ? line * width : line);
      return element("tr", {}, number, ...across.map((column) => cell(line * width + column)));
    });
    const numbers = across.map((column) => element("th", { scope: "col" }, wrapped ? `+${column}` : column));
    const head = element("thead", {}, element("tr", {}, element("th"), ...numbers));
    const turnTo = (top, left) => {
      [this.#top, this.#left] = [top, left];
      this.#show();
    };
    const rowPager = wrapped
      ? pager("values", this.#top * width, ROWS_PER_PAGE * width, values.length, (start) => turnTo(start / width, 0))
      : pager("rows", this.#top, ROWS_PER_PAGE, height, (top) => turnTo(top, this.#left));
    refill(
      this.view,
      element("div", { className: "numbers" }, element("table", {}, head, element("tbody", {}, ...lines))),
      row(rowPager, pager("columns", this.#left, COLUMNS_PER_PAGE, width, (left) => turnTo(this.#top, left))),
    );
  }
}
