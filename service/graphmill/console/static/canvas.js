// The drawing: layout, panning, zooming and selection.

import { byId } from "./elements.js";

const canvas = byId("canvas");
const NATURAL_SCALE = 1.15;
const SMALLEST_READABLE = 1;
let worker, abandon, svg, scale = NATURAL_SCALE;

/** Resolves to null if a later layout has taken its place. */
function layOut(dot) {
  abandon?.();
  worker ??= new Worker("console/layout-worker.js");
  return new Promise((resolve, reject) => {
    abandon = () => (worker.terminate(), (worker = null), resolve(null));
    worker.onerror = () => reject(new Error("The layout could not start."));
    worker.onmessage = ({ data }) => {
      abandon = null;
      data.error ? reject(new Error(data.error)) : resolve(data.svg);
    };
    worker.postMessage(dot);
  });
}

/** Show a drawing. The box or group `anchor` stays where it is on the screen; without one, the view starts afresh. */
export async function show(dot, anchor) {
  const text = await layOut(dot);
  if (!text) return false;
  const before = anchor && byId(anchor)?.getBoundingClientRect();
  svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  for (const title of svg.querySelectorAll("title")) {
    title.parentNode.dataset.ends = title.textContent;
    title.remove();
  }
  for (const node of svg.querySelectorAll(".node")) node.tabIndex = 0;
  canvas.replaceChildren(svg);
  resize(before ? scale : Math.max(SMALLEST_READABLE, fittingScale()));
  const after = ((before ? byId(anchor) : highestInput()) ?? svg).getBoundingClientRect();
  const middle = (bounds) => bounds.left + bounds.width / 2;
  const target = before || canvas.getBoundingClientRect();
  canvas.scrollBy(middle(after) - middle(target), after.top - target.top - (before ? 0 : 70));
  return true;
}

export function clear() {
  abandon?.();
  abandon = null;
  canvas.replaceChildren();
  svg = null;
}

export function select(id, reveal = false) {
  for (const part of canvas.querySelectorAll(".node, .edge")) {
    part.classList.toggle("selected", part.dataset.ends.split("->").includes(id));
  }
  if (reveal) byId(id).scrollIntoView({ block: "center", inline: "center" });
}

/** Tint boxes and put a caption on their corners. `marks` maps an id to { caption, depth }, with depths up to 1. */
export function mark(marks) {
  for (const old of canvas.querySelectorAll(".mark")) old.remove();
  for (const [id, { caption, depth }] of marks) {
    const outline = byId(id)?.querySelector("path");
    if (!outline) continue;
    const tint = outline.cloneNode();
    tint.setAttribute("class", "mark");
    tint.style.fillOpacity = 0.1 + 0.65 * depth;
    const { x, y, width } = outline.getBBox();
    const text = document.createElementNS(svg.namespaceURI, "text");
    for (const [name, value] of Object.entries({ class: "mark", x: x + width - 4, y: y + 3 })) text.setAttribute(name, value);
    text.textContent = caption;
    outline.after(tint);
    byId(id).append(text);
  }
}

/** Call back with an id: when a box is clicked, and when a group is asked to fold or unfold. */
export function listen(onSelect, onToggle) {
  canvas.onclick = ({ target }) => {
    if (dragged) return;
    if (target.closest(".node")) onSelect(target.closest(".node").id);
    else if (target.closest(".cluster text")) onToggle(target.closest(".cluster").id);
  };
  canvas.ondblclick = ({ target }) => {
    const id = target.closest(".cluster text") ? "" : target.closest(".node, .cluster")?.id;
    if (id?.startsWith("group")) onToggle(id);
  };
  canvas.onkeydown = ({ key, target }) => {
    if (key === "Enter" && target.matches(".node")) onSelect(target.id);
  };
}

function highestInput() {
  const top = (box) => box.getBoundingClientRect().top;
  return [...svg.querySelectorAll('[id^="input"]')].sort((first, second) => top(first) - top(second))[0];
}

function fittingScale() {
  const { width, height } = svg.viewBox.baseVal;
  return Math.min(NATURAL_SCALE, (canvas.clientWidth - 20) / width, (canvas.clientHeight - 76) / height);
}

function resize(wanted) {
  scale = Math.min(Math.max(wanted, 0.01), 4);
  for (const side of ["width", "height"]) svg.setAttribute(side, svg.viewBox.baseVal[side] * scale);
}

function zoom(factor, pointer) {
  if (!svg) return;
  const frame = canvas.getBoundingClientRect();
  const { x, y } = pointer ?? { x: frame.left + frame.width / 2, y: frame.top + frame.height / 2 };
  const before = svg.getBoundingClientRect();
  resize(scale * factor);
  const after = svg.getBoundingClientRect();
  const growth = after.width / before.width;
  canvas.scrollBy(after.left + (x - before.left) * growth - x, after.top + (y - before.top) * growth - y);
}

let dragged = false;
canvas.onpointerdown = (start) => {
  dragged = false;
  const { scrollLeft, scrollTop } = canvas;
  // Touch scrolls by itself, and so does a press on a scroll bar.
  const onBar = start.target === canvas && (start.offsetX > canvas.clientWidth || start.offsetY > canvas.clientHeight);
  if (start.pointerType === "touch" || onBar) return;
  canvas.onpointermove = ({ x, y, buttons }) => {
    if (!buttons) return (canvas.onpointermove = null);
    dragged ||= Math.hypot(x - start.x, y - start.y) > 4;
    if (dragged) canvas.scrollTo(scrollLeft + start.x - x, scrollTop + start.y - y);
  };
};
canvas.onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoom(Math.exp(-Math.max(-40, Math.min(event.deltaY, 40)) / 150), event);
};
byId("zoom-in").onclick = () => zoom(1.3);
byId("zoom-out").onclick = () => zoom(1 / 1.3);
byId("fit").onclick = () => svg && resize(fittingScale());
