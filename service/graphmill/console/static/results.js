// The panel under the form. It knows which requests its content came from, and whether that is out of date.

import { commandsFor } from "./curl.js";
import { onChange } from "./drafts.js";
import { button, byId, download, element, errorText, fill, small } from "./elements.js";
import { checkFiles } from "./form.js";

const panel = byId("details");
/** What is on show: { produce, requests, finished, outdated }. */
let shown = null;

/**
 * Show what `produce(view, send)` appends to `view`. What it sends through `send` is what Copy as curl repeats.
 * Each showing has an element of its own, so that a late reply cannot land under a later heading.
 */
export function show(produce) {
  const view = element("div");
  const mine = (shown = { produce, requests: [], outdated: false });
  const setStatus = (text) => shown === mine && (byId("status").textContent = text);
  let summary = "";
  const send = async (request) => {
    mine.requests.push(request);
    const started = performance.now();
    const { json, headers } = await request.send();
    summary = `${(performance.now() - started).toFixed(0)} ms, on ${headers.get("graphmill-device") ?? json.device}`;
    return json;
  };
  replace(view);
  setStatus("Evaluating…");
  mine.finished = (async () => {
    try {
      await checkFiles();
      await produce(view, send);
      setStatus(summary);
    } catch (error) {
      const failure = errorText(error.message);
      failure.classList.add("failure");
      view.append(failure);
      setStatus("Failed");
    }
  })();
  return mine.finished;
}

export function showWelcome(warnings) {
  shown = null;
  replace(small("Fill in the inputs and press Send, or click a box for its values."), ...warnings.map(errorText));
  byId("status").textContent = "";
}

function replace(...content) {
  fill(panel, ...content);
  panel.classList.remove("outdated");
  byId("outdated").hidden = byId("shell").hidden = true;
}

/** On a phone the panel may be a screen away. */
export const reveal = () => panel.scrollIntoView({ block: "nearest" });

function markOutdated() {
  byId("shell").hidden = true;
  if (!shown) return;
  shown.outdated = true;
  panel.querySelector(".failure")?.remove();
  panel.classList.add("outdated");
  byId("outdated").hidden = false;
  byId("status").textContent = "";
}

/** The command must give what is on screen, so the screen is first brought up to date, by `otherwise` if it is empty. */
export async function copyCommand(otherwise) {
  if (!shown || shown.outdated) show(shown?.produce ?? otherwise);
  const mine = shown;
  await mine.finished;
  if (mine !== shown || !mine.requests.length) return;
  const { text, files } = commandsFor(mine.requests);
  byId("command").textContent = text;
  const saving = files.map((file) => button(`Save ${file.name}`, () => download(file)));
  fill(byId("needed"), files.length > 0 && small("Run it in the folder that has:"), ...saving);
  byId("shell").hidden = false;
  // Browsers keep the clipboard from pages on plain HTTP, except on loopback.
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  if (!copied) getSelection().selectAllChildren(byId("command"));
  byId("status").textContent = copied ? "Copied" : "Press Ctrl+C";
}

onChange(markOutdated);
byId("update").onclick = () => show(shown.produce);
