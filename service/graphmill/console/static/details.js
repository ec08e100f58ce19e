// The panel under the request: a reply, or the selected box and its values.

import { byId, element, errorText, product } from "./elements.js";
import { send } from "./request.js";
import { tensorView } from "./tensor.js";

const panel = byId("details");
const MOST_NUMBERS_UNASKED = 2e6;

export function showWarnings(warnings) {
  const hint = element("small", {}, "The inputs above are made up. Edit them and send, or click a box for its values.");
  panel.replaceChildren(hint, ...warnings.map((message) => errorText({ message })));
}

export async function showReply() {
  // Replies go into elements of their own, so that a late one cannot land under a later heading.
  const view = element("div");
  panel.replaceChildren(view);
  try {
    const reply = await send();
    for (const kind of ["outputs", "reductions", "gradients"]) {
      const views = Object.entries(reply[kind]).map(([name, tensor]) => tensorView(name, tensor));
      if (views.length) view.append(element("h2", {}, kind), ...views);
    }
    const state = element("pre", { className: "numbers" }, JSON.stringify(reply.state));
    if (reply.state) view.append(element("h2", {}, "state"), state);
  } catch (error) {
    view.append(errorText(error));
  }
}

export function showBox(box, unfold) {
  const values = element("div");
  // A group's constants are mostly sizes and axes, which would crowd out its weights.
  const held = box.operands.filter(({ kind }) => kind === "parameter" || (kind === "constant" && !box.group));
  const chips = [...box.results, ...held].map((variable, index) => {
    const label = index < box.results.length && box.results.length === 1 ? "result" : variable.name || variable.uid;
    const chip = element("button", {}, label, element("span", {}, variable.shapeText));
    chip.onclick = () => {
      for (const other of chips) other.ariaPressed = other === chip;
      showValues(values, variable, product((variable.shape ?? []).map((size) => size ?? 1)) <= MOST_NUMBERS_UNASKED);
    };
    return chip;
  });
  const title = element("h3", {}, box.title, element("small", {}, box.name));
  const attributes = Object.entries(box.attributes).flatMap(([name, value]) => [
    element("dt", {}, name),
    element("dd", {}, value),
  ]);
  panel.replaceChildren(
    element("div", { className: "row" }, title, box.group && element("button", { onclick: unfold }, "Unfold")),
    element("div", { className: "chips", hidden: chips.length < 2 }, ...chips),
    values,
    ...(attributes.length ? [element("h2", {}, "Attributes"), element("dl", {}, ...attributes)] : []),
  );
  chips[0]?.click();
}

async function showValues(place, variable, wanted) {
  const view = element("div");
  place.replaceChildren(view);
  if (!wanted) {
    view.append(element("button", { onclick: () => showValues(place, variable, true) }, "This is large: fetch it anyway"));
    return;
  }
  try {
    view.append(tensorView(variable.key, (await send(variable.key)).outputs[variable.key]));
  } catch (error) {
    view.append(errorText(error));
  }
}
