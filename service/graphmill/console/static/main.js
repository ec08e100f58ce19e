// The page as a whole: the models, the devices, and which model is on show.

import * as canvas from "./canvas.js";
import { showBox, showReply, showWarnings } from "./details.js";
import { byId, bytes, element, errorText } from "./elements.js";
import * as request from "./request.js";
import { call } from "./server.js";

const REFRESH_MILLISECONDS = 2000;
let models = [], model, drawing, selected;
/** Counts what the user has asked to see, so that a slow answer to an earlier wish is dropped. */
let wish = 0;

function notify(text, isError = false) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text, className: isError ? "error" : "" });
}

const reporting = (action) => (...values) => action(...values).catch((error) => notify(error.message, true));

const open = reporting(async (name) => {
  const mine = ++wish;
  notify(`Loading ${name}…`);
  const { json } = await call(`v1/models/${encodeURIComponent(name)}`);
  if (mine !== wish) return;
  [model, drawing, selected] = [json, null, null];
  history.replaceState(null, "", `#${name}`);
  const facts = `version ${model.version} · ${model.format} · ${model.parameterCount.toLocaleString("en")} parameters`;
  byId("summary").replaceChildren(element("b", {}, model.name), facts);
  byId("empty").hidden = true;
  for (const part of [byId("tools"), byId("legend"), document.querySelector("aside")]) part.hidden = false;
  canvas.clear();
  request.start(model);
  showWarnings(model.warnings);
  showModels();
  await draw();
});

const draw = reporting(async (opened, anchor) => {
  const mine = ++wish;
  notify("Drawing…");
  const query = new URLSearchParams({ version: model.version, ...(opened && { opened }) });
  const { json } = await call(`v1/console/${model.name}?${query}`);
  if (mine !== wish || !(await canvas.show(json.dot, anchor))) return;
  [drawing, selected] = [json, null];
  notify("");
});

function toggle(id) {
  const [number, opened] = [+id.slice("group".length), new Set(drawing.opened)];
  if (!opened.delete(number)) opened.add(number);
  draw([...opened], id);
}

function select(id, reveal) {
  selected = id;
  canvas.select(id, reveal);
  showBox(drawing.boxes[id], () => toggle(id));
}

function findNext(text) {
  const found = Object.keys(drawing.boxes).filter((id) => {
    const { title, name, results } = drawing.boxes[id];
    return [title, name, ...results.map(({ key }) => key)].some((each) => each.toLowerCase().includes(text));
  });
  notify(found.length ? "" : "No box has that name. It may be inside a folded one.", true);
  if (found.length) select(found[(found.indexOf(selected) + 1) % found.length], true);
}

const upload = reporting(async (file) => {
  const name = file.name.replace(/\.[^.]*$/, "").replace(/[^\w.-]+/g, "_").replace(/^[.-]+/, "").slice(0, 128) || "model";
  await refresh();
  const taken = models.some((each) => each.name === name);
  if (taken && !confirm(`Store this as the next version of ${name}? Its clients get the new version at once.`)) return;
  notify(`Storing and compiling ${name}…`);
  await call(`v1/models/${name}`, { method: "PUT", body: file });
  await refresh();
  await open(name);
});

function showModels() {
  const buttons = models.map(({ name, version, size, state }) => {
    const facts = element("small", {}, `version ${version} · ${bytes(size)}${state === "ready" ? "" : ` · ${state}`}`);
    return element("button", { onclick: () => open(name), ariaCurrent: name === model?.name }, name, facts);
  });
  byId("models").replaceChildren(...buttons);
}

function deviceView(device) {
  const state = element("span", { className: device.state === "ready" ? "ready" : "error" }, `● ${device.state}`);
  return element(
    "div",
    { className: "device" },
    element("div", { className: "row" }, element("b", {}, device.name), state),
    element("small", {}, device.description),
    element("progress", { max: device.memoryBudget || 1, value: device.memoryUsed, ariaLabel: "Memory in use" }),
    element("small", {}, `${bytes(device.memoryUsed)} of ${bytes(device.memoryBudget)} · ${device.models.length} resident`),
    element("small", {}, `${device.running} running · ${device.queued} queued`),
    device.error && errorText({ message: device.error }),
  );
}

async function refresh() {
  try {
    const [listed, pool] = await Promise.all([call("v1/models"), call("v1/devices")]);
    byId("devices").replaceChildren(...pool.json.devices.map(deviceView));
    // Only on a change, or the list would lose the keyboard's focus every two seconds.
    if (JSON.stringify(listed.json.models) === JSON.stringify(models)) return;
    models = listed.json.models;
    showModels();
  } catch (error) {
    byId("devices").replaceChildren(errorText(error));
  }
}

async function begin() {
  await refresh();
  const first = models.find(({ name }) => `#${name}` === location.hash) ?? models[0];
  if (first && first.name !== model?.name) open(first.name);
}

canvas.listen(select, toggle);
byId("send").onclick = showReply;
byId("editor").onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) showReply();
};
byId("copy").onclick = reporting(async () => {
  const command = Object.assign(byId("command"), { textContent: request.curl(), hidden: false });
  // Browsers keep the clipboard from pages on plain HTTP, except on loopback.
  const copied = await navigator.clipboard?.writeText(command.textContent).then(() => true, () => false);
  if (!copied) getSelection().selectAllChildren(command);
  byId("status").textContent = copied ? "Copied" : "Press Ctrl+C";
});
byId("editor").oninput = () => (byId("command").hidden = true);
byId("fold").onclick = () => draw([]);
byId("find").onkeydown = ({ key, target }) => {
  if (key === "Enter" && drawing) findNext(target.value.toLowerCase());
};
byId("notice").onclick = () => notify("");

byId("choose").onclick = () => byId("file").click();
byId("file").onchange = async ({ target }) => {
  if (target.files[0]) await upload(target.files[0]);
  target.value = "";
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") upload(event.dataTransfer.files[0]);
  });
}

byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").onchange = ({ target }) => (sessionStorage.setItem("key", target.value), begin());
onhashchange = begin;
await begin();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  if (!document.hidden) await refresh();
}
