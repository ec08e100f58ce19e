// One variable's place in the form. It takes typed text or a file.

import { current } from "./current.js";
import { button, choice, element, errorText, refill, row, small } from "./elements.js";
import { contentOf, copyOf, dropped, isUnchanged } from "./files.js";
import { bytes } from "./numbers.js";
import { pictureShape, SCALINGS, usualScaling } from "./pictures.js";
import { sampleShape, sampleText, SENTENCE } from "./samples.js";

const WANTED = { picture: "a picture", sound: "a sound", text: "text", numbers: "an .npy file" };
const FOUND = { picture: "a picture", sound: "a sound", array: "an array", other: "another kind of file" };

/** "picture", "sound", "text" or "numbers". */
export function kindOf({ key, dtype }) {
  return dtype === "string" ? (new Map(current.hints.files).get(key) ?? "text") : "numbers";
}

/** What the field holds until the user types. */
export function startingText(variable) {
  if (variable.optional || current.draft.entry(variable.key).variable) return "";
  return { text: () => SENTENCE, numbers: () => sampleText(variable) }[kindOf(variable)]?.() ?? "";
}

/** Whether a file with this content is what the variable is meant for. */
export function suits(variable, content) {
  if (kindOf(variable) !== "numbers") return content === kindOf(variable);
  return content === "array" || (content === "picture" && Boolean(pictureShape(variable)));
}

export class Field {
  #problem = "";
  #previewAddress;

  /** With `onRemove`, it is a node that is given a value rather than an input. */
  constructor(variable, onRemove) {
    Object.assign(this, { variable, onRemove, draft: current.draft, kind: kindOf(variable) });
    this.entry = this.draft.entry(variable.key);
    this.view = element("div", { className: "field" });
    this.view.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // This tells the page not to take the file for a model.
      dropped(event.dataTransfer).then((things) => this.take(things.map(({ file }) => file)));
    };
    this.#show();
  }

  async take(files) {
    const [file] = files;
    try {
      if (files.length > 1 || !file) throw new Error(`${this.variable.key} takes one file at a time, and no folder.`);
      const content = await contentOf(file);
      // The server reads more formats than are recognised here, and arrays of strings too.
      const mayFit = this.kind !== "numbers" && (content === "other" || content === "array");
      if (!suits(this.variable, content) && !mayFit) {
        throw new Error(`${this.variable.key} takes ${WANTED[this.kind]}, but ${file.name} is ${FOUND[content]}.`);
      }
      const copy = await copyOf(file);
      Object.assign(this.entry, { content, zero: false });
      await this.draft.setFile(this.variable.key, copy, file);
      this.#problem = "";
    } catch (error) {
      this.#problem = error.message;
    }
    this.#show();
  }

  async checkFile() {
    const original = this.draft.originals.get(this.variable.key);
    if (!original || (await isUnchanged(original))) return;
    this.#problem = `${original.name} has changed on disk. The page uses it as it was chosen, until you choose it again.`;
    this.#show();
  }

  #show() {
    const { key, dtype } = this.variable;
    const file = this.draft.files.get(key);
    const picker = element("input", { type: "file", hidden: true });
    picker.onchange = () => picker.files.length && this.take([...picker.files]);
    const sizes = [...this.variable.dynamicAxes, ...(this.variable.shape ?? ["…"]).map((size) => size ?? "?")];
    const type = this.kind === "numbers" ? `${dtype} [${sizes.join(", ")}]` : this.kind === key ? "" : this.kind;
    const heading = row(
      element("span", { className: "grows" }, element("b", {}, key), " ", element("span", { className: "faint" }, type)),
      button("File…", () => picker.click(), { ariaLabel: `Choose a file for ${key}` }),
      this.onRemove && button("Restore", this.onRemove, { ariaLabel: `Restore ${key}` }),
    );
    const body = file ? this.#fileView(file) : this.#typedView(picker);
    refill(this.view, heading, picker, ...body, this.#problem && errorText(this.#problem));
  }

  #typedView(picker) {
    if (this.entry.zero) return [small("All zeros")];
    if (this.kind === "picture" || this.kind === "sound") {
      return [button(`Drop or choose ${WANTED[this.kind]}`, () => picker.click(), { className: "well" })];
    }
    const value = this.entry.text ?? startingText(this.variable);
    const rows = Math.min(Math.max(value.split("\n").length, this.kind === "text" && !this.variable.optional ? 2 : 1), 4);
    const properties = { value, rows, className: this.kind, placeholder: this.#placeholder(), spellcheck: false };
    const area = element("textarea", { ...properties, ariaLabel: this.variable.key });
    area.oninput = () => {
      this.entry.text = area.value;
      this.#problem = "";
      this.view.querySelector(".error")?.remove();
      this.draft.changed();
    };
    return [area];
  }

  #placeholder() {
    if (this.onRemove) return "Type its value, or drop an .npy file";
    if (this.variable.optional) return "The model's default";
    if (this.kind === "text") return "Type a sentence";
    const files = pictureShape(this.variable) ? "a picture or an .npy file" : "an .npy file";
    return `Made-up values, ${sampleShape(this.variable).join("×")}. Drop ${files}.`;
  }

  #fileView(file) {
    const { key } = this.variable;
    const forget = async () => {
      await this.draft.setFile(key);
      this.#problem = "";
      this.#show();
    };
    URL.revokeObjectURL(this.#previewAddress);
    const src = (this.#previewAddress = URL.createObjectURL(file));
    const isPicture = this.entry.content === "picture";
    return [
      row(
        isPicture && element("img", { src, alt: "", className: "thumbnail" }),
        element("span", { className: "grows file" }, file.name, small(bytes(file.size))),
        isPicture && this.kind === "numbers" && this.#scalingChoice(),
        button("×", forget, { ariaLabel: `Remove the file of ${key}` }),
      ),
      this.entry.content === "sound" && element("audio", { src, controls: true }),
    ];
  }

  #scalingChoice() {
    const options = Object.keys(SCALINGS).map((name) => [name, name]);
    return choice("Pixel values", options, this.entry.scaling ?? usualScaling(this.variable), (scaling) => {
      this.entry.scaling = scaling;
      this.draft.changed();
    });
  }
}
