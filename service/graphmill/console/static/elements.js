// Making elements. Strings become text and never markup, which is what keeps a model's names harmless.

export const byId = (id) => document.getElementById(id);

/** Children that are false, null or empty are left out, so that a condition can stand among them. */
const present = (children) => children.filter((child) => child || child === 0);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...present(children));
  return made;
}

export const fill = (parent, ...children) => parent.replaceChildren(...present(children));

export const row = (...children) => element("div", { className: "row" }, ...children);

export const small = (...children) => element("small", {}, ...children);

export const errorText = (message) => element("p", { className: "error" }, message);

export const button = (text, onclick, properties = {}) => element("button", { type: "button", onclick, ...properties }, text);

/** `options` are pairs of a value and its text. A chosen value that is not among them is added. */
export function choice(ariaLabel, options, chosen, onChoose) {
  const all = options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  const made = element("select", { ariaLabel }, ...all.map(([value, text]) => element("option", { value }, text)));
  made.value = chosen;
  made.onchange = () => onChoose(made.value);
  return made;
}

export function wholeNumberInput(ariaLabel, { value, min, max = "" }, onEnter) {
  const made = element("input", { type: "number", min, max, value, ariaLabel });
  made.oninput = () => made.value && made.validity.valid && onEnter(+made.value);
  return made;
}

/** Fill `parent` anew. The keyboard's focus returns to the control with the same label. */
export function refill(parent, ...children) {
  const label = parent.contains(document.activeElement) && document.activeElement.ariaLabel;
  fill(parent, ...children);
  if (label) [...parent.querySelectorAll("[aria-label]")].find((each) => each.ariaLabel === label)?.focus();
}

export function download(file) {
  const href = URL.createObjectURL(file);
  element("a", { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
