// Storing models: the dialog that names them, and files that are dropped on the page.

import { byId, element, fill, small } from "./elements.js";
import { contentOf, dropped, isUnchanged } from "./files.js";
import { fieldsFor } from "./form.js";
import { reporting, settle } from "./notices.js";
import { bytes } from "./numbers.js";
import { call } from "./server.js";
import { tar } from "./tar.js";

const NAME = /^\w[\w.-]{0,127}$/;
const NAME_RULE = "Give it a name of ASCII letters, digits, _, - and dots.";
/** The server would ignore these, and a clone's .git holds every weight a second time. */
const IGNORED = /(^|\/)\.(git|cache)\//;
const DATA = { array: "an array", picture: "a picture", sound: "a sound" };
const dialog = byId("upload");

/** A thing is { name, file }, or for a folder { name, entries }. */
const offer = reporting("upload", async (things) => {
  const contents = await Promise.all(things.map(({ file }) => (file ? contentOf(file) : "other")));
  if (contents.some((content) => content !== "other")) return giveToInput(things, contents);
  const { json } = await call("v1/models");
  const taken = new Set(json.models.map(({ name }) => name));
  const show = () => {
    const entries = things.flatMap((thing) => thing.entries ?? { path: thing.name, file: thing.file });
    const chosen = byId("together").checked ? [{ name: things[0].name, entries }] : things;
    const lines = chosen.map((thing) => new Line(thing, taken));
    fill(byId("uploads"), ...lines.map(({ view }) => view));
    dialog.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      storeAll(lines);
    };
  };
  Object.assign(byId("together"), { checked: false, onchange: show }).parentNode.hidden = things.length < 2;
  byId("activate").checked = true;
  show();
  dialog.showModal();
  dialog.querySelector("input").select();
});

function giveToInput(things, contents) {
  const index = contents.findIndex((content) => content !== "other");
  const [{ name, file }, fields] = [things[index], byId("request").checkVisibility() ? fieldsFor(contents[index]) : []];
  if (things.length === 1 && fields.length === 1) return fields[0].take([file]);
  const advice = fields.length ? "Drop it, by itself, on the input that it is for." : "No input here takes one.";
  throw new Error(`${name} is ${DATA[contents[index]]}, not a model. ${advice}`);
}

async function storeAll(lines) {
  byId("store").disabled = true;
  for (const line of lines) await line.store(byId("activate").checked);
  byId("store").disabled = false;
  if (!lines.every(({ stored }) => stored)) return;
  dialog.close();
  const { name, version, defaultVersion, warnings } = lines.at(-1).stored;
  const address = version === defaultVersion ? name : `${name}@${version}`;
  dialog.dispatchEvent(new CustomEvent("stored", { detail: { address, warnings } }));
}

/** One model in the dialog. */
class Line {
  /** The server's description, once it has the model. */
  stored = null;

  constructor(thing, taken) {
    const entries = thing.entries?.filter(({ path }) => !IGNORED.test(path));
    Object.assign(this, { taken, files: entries?.map(({ file }) => file) ?? [thing.file] });
    this.body = entries ? tar(entries) : thing.file;
    this.input = element("input", { value: suggestedName(thing), required: true, ariaLabel: `Name for ${thing.name}` });
    this.input.oninput = () => this.#explain();
    this.note = small();
    const facts = `${entries ? `${entries.length} files, ` : ""}${bytes(this.body.size)}`;
    this.view = element("label", { className: "upload" }, element("b", {}, thing.name), ` ${facts}`, this.input, this.note);
    this.#explain();
  }

  #explain() {
    const name = this.input.value;
    this.input.setCustomValidity(NAME.test(name) ? "" : NAME_RULE);
    if (!NAME.test(name)) this.#say(NAME_RULE, "error");
    else this.#say(this.taken.has(name) ? `This becomes the next version of ${name}.` : "This is a new model.");
  }

  #say(textContent, className = "") {
    Object.assign(this.note, { textContent, className });
  }

  async store(activate) {
    if (this.stored) return;
    const name = this.input.value;
    this.#say("Storing and compiling…");
    try {
      for (const file of this.files) {
        if (!(await isUnchanged(file))) throw new Error(`${file.name} has changed on disk. Choose it again.`);
      }
      // A new model has no other version to answer for it, so only a further one is ever staged.
      const query = activate || !this.taken.has(name) ? "" : "?activate=false";
      this.stored = (await call(`v1/models/${name}${query}`, { method: "PUT", body: this.body })).json;
      this.input.disabled = true;
      this.#say(`Stored as version ${this.stored.version}.`);
    } catch (error) {
      this.#say(error.message, "error");
    }
  }
}

/** "" if nothing of the name is left, so that the user has to give one. */
function suggestedName({ name, file }) {
  const stem = file || /\.(onnx|json)$/.test(name) ? name.replace(/(\.tar)?\.[^.]*$/, "") : name;
  const plain = stem.normalize("NFKD").replace(/\p{M}/gu, "");
  return plain.replace(/[^\w.-]+/g, "_").replace(/^[_.-]+|_+$/g, "").slice(0, 128);
}

/** Call back with the address of a model that has been stored, and the server's warnings about it. */
export function onStored(listener) {
  dialog.addEventListener("stored", ({ detail }) => listener(detail.address, detail.warnings));
}

function offerChosen(opener, picker, asThings) {
  byId(opener).onclick = () => byId(picker).click();
  byId(picker).onchange = ({ target }) => {
    if (target.files.length) offer(asThings([...target.files]));
    target.value = "";
  };
}

offerChosen("choose", "file", (files) => files.map((file) => ({ name: file.name, file })));
offerChosen("choose-folder", "folder", (files) => {
  const entries = files.map((file) => ({ path: file.webkitRelativePath, file }));
  return [{ name: entries[0].path.split("/")[0], entries }];
});
byId("cancel").onclick = () => dialog.close();

for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    const takenByField = event.defaultPrevented;
    event.preventDefault();
    document.body.classList.toggle("dropping", kind === "dragover");
    if (kind !== "drop") return;
    settle("upload");
    if (!takenByField) reporting("upload", async () => offer(await dropped(event.dataTransfer)))();
  });
}
