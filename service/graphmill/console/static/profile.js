// Where the time of one run goes: on the graph, and as a list of the slowest steps.

import { current } from "./current.js";
import { button, element, small } from "./elements.js";
import { findNext, showShares } from "./graph.js";
import { percent } from "./numbers.js";
import { plainRequest, Request, withGivenNodes } from "./request.js";

const MOST_STEPS = 20;

export async function profile(view, send) {
  const { model, document, parts } = await withGivenNodes(await plainRequest());
  const { steps } = await send(new Request(model, document, parts, "/profile"));
  const total = steps.reduce((sum, { seconds }) => sum + seconds, 0);
  const shares = new Map();
  for (const { nodes, seconds } of steps) {
    for (const node of nodes) shares.set(node, (shares.get(node) ?? 0) + seconds / nodes.length / (total || 1));
  }
  if (model === current.model) showShares(shares);

  const line = ({ op, backend, nodes, seconds }) => {
    const links = nodes.map((node) => button(node, () => findNext(node), { className: "link" }));
    const cells = [[milliseconds(seconds)], [percent(seconds / (total || 1))], [op, small(backend)], links];
    return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
  };
  const slowest = steps.toSorted((first, second) => second.seconds - first.seconds).slice(0, MOST_STEPS);
  view.append(
    element("h3", {}, `${milliseconds(total)} in ${steps.length} step${steps.length === 1 ? "" : "s"}`),
    small("The graph shows each box's share. A step's time is divided equally among the nodes that were fused into it."),
    element("h2", {}, "Slowest steps"),
    element("table", { className: "steps" }, ...slowest.map(line)),
  );
}

const milliseconds = (seconds) => `${+(1000 * seconds).toPrecision(3)} ms`;
