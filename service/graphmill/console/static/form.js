// The form as a whole: a field for each input and each given node, the controls, and further JSON.

import { showControls } from "./controls.js";
import { current } from "./current.js";
import { byId, element, fill } from "./elements.js";
import { Field, suits } from "./fields.js";

let fields = [];

export function showForm() {
  const { model, draft } = current;
  const inputs = model.inputs.map((input) => new Field(input));
  const given = draft.given.map(({ variable }) => new Field(variable, () => restore(variable.key)));
  fields = [...inputs, ...given];
  const views = (optional) => inputs.filter(({ variable }) => variable.optional === optional).map(({ view }) => view);
  const isFilled = ({ key, optional }) => optional && (draft.entry(key).text || draft.files.has(key));
  const summary = element("summary", {}, `Optional inputs (${views(true).length})`);
  const optional = element("details", { open: model.inputs.some(isFilled) }, summary, ...views(true));
  fill(byId("inputs"), ...views(false), views(true).length > 0 && optional);
  fill(byId("given"), given.length > 0 && element("h2", {}, "Given values"), ...given.map(({ view }) => view));
  showControls();
  byId("editor").value = draft.json;
  byId("editor").closest("details").open = Boolean(draft.json);
}

/** Give a node a value: { zero: true }, or { text } to edit. */
export async function give(variable, entry) {
  current.draft.entries.set(variable.key, { variable, ...entry });
  await current.draft.setFile(variable.key);
  showForm();
  const { view } = fields.find((field) => field.variable.key === variable.key);
  view.scrollIntoView({ block: "nearest" });
  view.querySelector("textarea")?.focus();
}

async function restore(key) {
  current.draft.entries.delete(key);
  await current.draft.setFile(key);
  showForm();
}

/** The required inputs that are meant for a file with this content. */
export const fieldsFor = (content) => fields.filter(({ variable }) => !variable.optional && suits(variable, content));

export const checkFiles = () => Promise.all(fields.map((field) => field.checkFile()));

byId("editor").oninput = ({ target }) => {
  current.draft.json = target.value;
  current.draft.changed();
};
byId("reset").onclick = async () => {
  if (!confirm("Clear everything that you have entered for this model?")) return;
  await current.draft.clear();
  showForm();
};
