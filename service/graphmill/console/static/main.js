// The page as a whole: it keeps the open model in step with the address and with the server.

import { answer } from "./answer.js";
import { current } from "./current.js";
import { showDevices } from "./devices.js";
import { draftFor, onChange } from "./drafts.js";
import { byId, element, fill } from "./elements.js";
import { showForm } from "./form.js";
import { clearGraph, draw } from "./graph.js";
import { showModels } from "./models.js";
import { complain, notify, settle } from "./notices.js";
import { profile } from "./profile.js";
import { copyCommand, reveal, show, showWelcome } from "./results.js";
import { ask, call, modelPath } from "./server.js";
import { onStored } from "./uploads.js";

const REFRESH_MILLISECONDS = 2000;
let models = [];
/** The version that is open or being opened. It has the checksum, since a removed model's numbers are used again. */
let identity = null;
let refreshes = 0;

async function refresh() {
  const mine = ++refreshes;
  try {
    const [listed, pool] = await Promise.all([call("v1/models"), call("v1/devices")]);
    if (mine !== refreshes) return;
    models = listed.json.models;
    showDevices(pool.json.devices);
    settle("server");
    follow();
  } catch (error) {
    if (mine !== refreshes) return;
    showDevices([]);
    complain("server", error.message);
    // A version that failed to open gets another try once the server is back.
    if (!current.model) identity = null;
  }
}

/** The address #NAME means the model's default version, whichever that is by now, and #NAME@2 its version 2. */
function follow() {
  if (!location.hash && models.length) history.replaceState(null, "", `#${models[0].name}`);
  const [name, number] = location.hash.slice(1).split("@");
  const listed = models.find((each) => each.name === name);
  const version = listed?.versions.find((each) => each.version === (number ? +number : listed.version));
  if (!version) {
    const missing = listed ? `${name} has no version ${number}.` : `This server has no model called ${readable(name)}.`;
    close(name ? missing : "Drop a model anywhere on this page to see its graph.");
  } else if (identity !== `${name} ${version.version} ${version.sha256}`) {
    identity = `${name} ${version.version} ${version.sha256}`;
    open({ name, version: version.version });
  }
  showSummary();
  showModels(models, refresh);
}

const readable = (fragment) => new URLSearchParams(`name=${fragment}`).get("name");

async function open(wanted) {
  const mine = identity;
  settle("upload", "version");
  notify("model", `Loading ${wanted.name}…`);
  try {
    const [{ json: model }, hints, draft] = await Promise.all([call(modelPath(wanted)), ask(wanted, "/hints"), draftFor(wanted.name)]);
    if (mine !== identity) return;
    Object.assign(current, { model, hints, draft });
  } catch (error) {
    if (mine !== identity) return;
    close(error.message);
    identity = mine;
    return;
  }
  settle("model");
  document.body.classList.add("open");
  clearGraph();
  showForm();
  showWelcome(current.model.warnings);
  follow();
  await draw();
}

function close(reason) {
  identity = current.model = null;
  settle("model");
  clearGraph();
  document.body.classList.remove("open");
  byId("empty").textContent = reason;
}

function showSummary() {
  const { model } = current;
  document.title = model ? `${model.name} · graphmill` : "graphmill";
  if (!model) return fill(byId("summary"));
  const usual = models.find(({ name }) => name === model.name)?.defaultVersion;
  const version = `version ${model.version}${usual && usual !== model.version ? ` (the default is ${usual})` : ""}`;
  const facts = `${version} · ${model.format} · ${model.parameterCount.toLocaleString("en")} parameters`;
  if (byId("summary").textContent !== model.name + facts) fill(byId("summary"), element("b", {}, model.name), facts);
}

const send = () => show(answer).then(reveal);
byId("send").onclick = send;
byId("request").onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) send();
};
byId("profile").onclick = () => show(profile);
byId("copy").onclick = () => copyCommand(answer);
onChange(() => settle("upload", "version", "stored"));
onStored(async (address, warnings) => {
  history.pushState(null, "", `#${address}`);
  await refresh();
  warnings.length ? notify("stored", warnings.join(" ")) : settle("stored");
});

byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").onchange = ({ target }) => {
  sessionStorage.setItem("key", target.value);
  settle("version", "upload", "find");
  refresh();
};
onhashchange = () => {
  settle("stored");
  refresh();
};
await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  if (!document.hidden) await refresh();
}
