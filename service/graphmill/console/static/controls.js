// The form's controls for a gradient and for reductions.

import { current } from "./current.js";
import { button, byId, choice, element, refill, row, wholeNumberInput } from "./elements.js";
import { isModest } from "./numbers.js";

const OPS = ["Mean", "Sum", "Max", "Min", "L2", "Argmax", "Argmin", "TopK", "LogSum", "Prod", "All", "Any"];
const PLACES = [["largest", "its largest value"], ["sum", "its sum"], ["index", "its value number"]];

export const isFloat = ({ dtype }) => /float/.test(dtype ?? "float");
const keysOf = (variables) => variables.map(({ key }) => [key, key]);

function gradientSubjects() {
  const { model, hints } = current;
  return [...(hints.logits ? [[hints.logits, hints.logits]] : []), ...keysOf(model.outputs.filter(isFloat))];
}

function gradientSources() {
  const { model, hints } = current;
  const prepared = [[hints.pixels, "the picture"], [hints.embedded, "the words"]].filter(([key]) => key);
  return [...prepared, ...keysOf([...model.inputs, ...model.parameters].filter(isFloat).filter(isModest))];
}

/** The draft's gradient, with whatever the user has not chosen filled in. */
export function gradientSettings() {
  const [of = "", wrt = ""] = [gradientSubjects(), gradientSources()].map((options) => options[0]?.[0]);
  return { on: false, of, wrt, place: "largest", index: 0, ...current.draft.gradient };
}

export function setGradient(settings) {
  Object.assign(current.draft.gradient, settings);
  changed();
}

export function addReduction(of = current.model.outputs.find(({ dtype }) => dtype !== "string")?.key ?? "") {
  current.draft.reductions.push({ op: "Mean", of, axis: "all", k: 1, mask: "" });
  changed();
}

/** As a request has them. A reduction of "" is one of the gradient. */
export function askedReductions() {
  const names = new Set();
  return current.draft.reductions.map(({ op, of, axis, k, mask }) => {
    const gradient = gradientSettings();
    if (!of && !gradient.on) throw new Error(`The reduction ${op} is of the gradient, but that is turned off.`);
    let name = `${op} of ${of || "the gradient"}`;
    if (names.has(name)) name += ` (${names.size + 1})`;
    names.add(name);
    const subject = of ? { of } : { gradient: gradient.wrt };
    return { name, op, ...subject, axis: /\d/.test(axis) ? +axis : axis, ...(op === "TopK" && { k }), ...(mask && { mask }) };
  });
}

export function showControls() {
  const gradient = gradientSettings();
  const toggle = element("input", { type: "checkbox", checked: gradient.on, ariaLabel: "Gradient" });
  toggle.onchange = () => setGradient({ on: toggle.checked });
  refill(
    byId("controls"),
    row(element("label", { className: "grows" }, toggle, " Gradient"), button("Add a reduction", () => addReduction())),
    gradient.on && gradientView(gradient),
    ...current.draft.reductions.map(reductionView),
  );
}

function changed() {
  current.draft.changed();
  showControls();
}

const phrase = (words, ...controls) => element("span", { className: "phrase" }, words, ...controls);

function gradientView({ of, wrt, place, index }) {
  const setIndex = (value) => {
    current.draft.gradient.index = value;
    current.draft.changed();
  };
  return element(
    "div",
    { className: "sentence" },
    phrase("of", choice("Gradient of", gradientSubjects(), of, (of) => setGradient({ of }))),
    phrase("at", choice("Gradient at", PLACES, place, (place) => setGradient({ place }))),
    place === "index" && wholeNumberInput("Value number", { value: index, min: 0 }, setIndex),
    phrase("with respect to", choice("With respect to", gradientSources(), wrt, (wrt) => setGradient({ wrt }))),
  );
}

function reductionView(reduction, position) {
  const { model, hints, draft } = current;
  const control = (label, setting, options) => {
    return choice(`${label} ${position + 1}`, options, reduction[setting], (value) => {
      reduction[setting] = value;
      // TopK works along one axis only.
      if (reduction.op === "TopK" && reduction.axis === "all") reduction.axis = "-1";
      changed();
    });
  };
  const setCount = (k) => {
    reduction.k = k;
    draft.changed();
  };
  const remove = () => {
    draft.reductions.splice(position, 1);
    changed();
  };
  const numbers = (variables) => keysOf(variables.filter(({ dtype }) => dtype !== "string"));
  const axes = [
    ["all", "everything"],
    ["-1", "the last axis"],
    ["batch", "the batch"],
    ["sequence", "the sequence"],
    ["static", "each sample"],
    ...["0", "1", "2", "3"].map((axis) => [axis, `axis ${axis}`]),
  ];
  const masks = [["", "no mask"], ...(hints.mask ? [[hints.mask, "the tokens' mask"]] : []), ...numbers(model.inputs)];
  return element(
    "div",
    { className: "sentence" },
    control("Reduction", "op", OPS.map((op) => [op, op])),
    reduction.op === "TopK" && wholeNumberInput(`k ${position + 1}`, { value: reduction.k, min: 1 }, setCount),
    phrase("of", control("Reduced value", "of", [...numbers(model.outputs), ["", "the gradient"]])),
    phrase("over", control("Axis", "axis", axes)),
    phrase("with", control("Mask", "mask", masks)),
    button("×", remove, { ariaLabel: `Remove reduction ${position + 1}` }),
  );
}
