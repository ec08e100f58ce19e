// The selected box: its values, and what can be done with them.

import { answer } from "./answer.js";
import { addReduction, isFloat, setGradient } from "./controls.js";
import { current } from "./current.js";
import { button, element, row, small } from "./elements.js";
import { give } from "./form.js";
import { isModest, nested } from "./numbers.js";
import { plainRequest, withGivenNodes } from "./request.js";
import { show } from "./results.js";
import { laidOut, MOST_NUMBERS_IN_JSON } from "./samples.js";
import { tensorView } from "./tensor.js";
import { wordsOf } from "./words.js";

/** `chosen` is the place of the result or weight to show. Unless it is `wanted`, a large one is not fetched. */
export function showBox(box, unfold, chosen = 0, wanted = false) {
  // A group's constants are mostly sizes and axes, which would crowd out its weights.
  const held = box.operands.filter(({ kind }) => kind === "parameter" || (kind === "constant" && !box.group));
  const variables = [...box.results, ...held];
  const chip = (variable, index) => {
    const label = index === 0 && box.results.length === 1 ? "result" : variable.name || variable.uid;
    const made = button(label, () => showBox(box, unfold, index), { ariaPressed: index === chosen });
    made.append(element("span", {}, variable.shapeText));
    return made;
  };
  const chipHadFocus = Boolean(document.activeElement?.closest(".chips"));
  return show(async (view, send) => {
    const [values, chips, variable] = [element("div"), variables.map(chip), variables[chosen]];
    view.append(
      row(element("h3", { className: "grows" }, box.title, small(box.name)), box.group && button("Unfold", unfold)),
      element("div", { className: "chips", hidden: chips.length < 2 }, ...chips),
      values,
      ...attributeViews(box.attributes),
    );
    if (chipHadFocus) chips[chosen].focus();
    if (!variable) return;
    if (wanted || isModest(variable)) {
      values.append(...(await valueViews(variable, send)));
    } else {
      values.append(button("This is large: fetch it anyway", () => showBox(box, unfold, chosen, true)));
    }
  });
}

function attributeViews(attributes) {
  const lines = Object.entries(attributes).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  return lines.length ? [element("h2", {}, "Attributes"), element("dl", {}, ...lines)] : [];
}

async function valueViews(variable, send) {
  const { key } = variable;
  const request = (await withGivenNodes(await plainRequest())).only(key);
  const tensor = (await send(request)).outputs[key];
  // The values are worth showing even if the text cannot be had, as when the request gives the tokens' vectors.
  const words = current.hints.tokens && variable.kind === "output" ? await wordsOf(request).catch(() => null) : null;
  const given = current.draft.given.length > 0 && small("This is with the given values.");
  return [actions(variable, tensor), given, tensorView(key, tensor, words)].filter(Boolean);
}

function actions(variable, tensor) {
  const { key } = variable;
  const thenAnswer = (change) => async () => {
    await change();
    show(answer);
  };
  const isNumeric = tensor.dtype !== "string";
  const canBeGiven = isNumeric && variable.kind !== "input";
  return element(
    "div",
    { className: "actions" },
    canBeGiven && button("Zero it", thenAnswer(() => give(variable, { zero: true }))),
    canBeGiven && button("Give a value", () => give(variable, { text: editable(tensor) })),
    isFloat(tensor) && button("Gradient here", thenAnswer(() => setGradient({ on: true, wrt: key }))),
    isFloat(tensor) && variable.kind === "output" && button("Gradient of it", thenAnswer(() => setGradient({ on: true, of: key }))),
    isNumeric && button("Reduce", thenAnswer(() => addReduction(key))),
  );
}

function editable({ shape, data, lengths }) {
  if (data.length > MOST_NUMBERS_IN_JSON) return "";
  return laidOut(lengths ? { shape, lengths, data } : nested(shape, (place) => data[place]));
}
