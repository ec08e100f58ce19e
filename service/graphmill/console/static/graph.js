// The open model's graph: which groups are unfolded, the selection, finding, and shares of the time.

import { showBox } from "./box.js";
import * as canvas from "./canvas.js";
import { current } from "./current.js";
import { onChange } from "./drafts.js";
import { byId } from "./elements.js";
import { complain, notify, reporting, settle } from "./notices.js";
import { percent } from "./numbers.js";
import { reveal } from "./results.js";
import { ask } from "./server.js";

const SMALLEST_SHARE_MARKED = 0.0005;
let drawing = null;
/** Counts the drawings asked for, so that a slow answer to an earlier wish is dropped. */
let wish = 0;
/** From a profile: each node's share of the time, by its name. */
let shares = new Map();
let search = { text: null, next: 0 };

export function clearGraph() {
  wish++;
  [drawing, shares, search] = [null, new Map(), { text: null, next: 0 }];
  canvas.clear();
  settle("drawing", "find");
  byId("found").textContent = "";
}

/** Without `opened`, the server chooses the groups to unfold. The box `anchor` stays in its place on the screen. */
export const draw = reporting("drawing", async (opened, anchor) => {
  const mine = ++wish;
  notify("drawing", "Drawing…");
  const drawn = await ask(current.model, "", opened && { opened });
  if (mine !== wish || !(await canvas.show(drawn.dot, anchor))) return;
  drawing = drawn;
  settle("drawing");
  showShares(shares);
});

export function showShares(byNode) {
  shares = byNode;
  const total = ({ nodes }) => [...new Set(nodes)].reduce((sum, node) => sum + (shares.get(node) ?? 0), 0);
  const totals = Object.entries(drawing?.boxes ?? {}).map(([id, box]) => [id, total(box)]);
  const marked = totals.filter(([, share]) => share >= SMALLEST_SHARE_MARKED);
  const most = Math.max(...marked.map(([, share]) => share));
  canvas.mark(marked.map(([id, share]) => [id, { caption: percent(share), depth: share / most }]));
}

function toggle(id) {
  const [number, opened] = [+id.slice("group".length), new Set(drawing.opened)];
  if (!opened.delete(number)) opened.add(number);
  draw([...opened], id);
}

function select(id, inView) {
  canvas.select(id, inView);
  return showBox(drawing.boxes[id], () => toggle(id));
}

/** Select the next box that has the text, unfolding the groups around it. */
export const findNext = reporting("find", async (typed) => {
  const [text, { model }] = [typed.trim(), current];
  if (!text || !drawing) return;
  const { matches } = await ask(model, "/find", { text });
  if (model !== current.model) return;
  if (!matches.length) return complain("find", `Nothing in this model is called “${text}”.`);
  const index = text === search.text ? search.next % matches.length : 0;
  search = { text, next: index + 1 };
  const { groups, box, uid } = matches[index];
  // A group that is itself the match is shown folded, since only then does it have a box.
  const opened = [...new Set([...drawing.opened, ...groups])].filter((number) => `group${number}` !== box);
  if (String(opened) !== String(drawing.opened)) await draw(opened);
  const isMatch = ([id, { results }]) => (box ? id === box : id.startsWith("node") && results[0]?.uid === uid);
  const [id] = Object.entries(drawing?.boxes ?? {}).find(isMatch) ?? [];
  if (!id) return;
  byId("found").textContent = `${index + 1} of ${matches.length}`;
  select(id, true);
});

canvas.listen((id) => select(id).then(() => id.startsWith("group") || reveal()), toggle);
onChange(() => showShares(new Map()));
byId("fold").onclick = () => draw([]);
byId("find").onkeydown = ({ key, target }) => {
  if (key === "Enter") findNext(target.value);
};
byId("find").oninput = () => {
  settle("find");
  byId("found").textContent = "";
};
