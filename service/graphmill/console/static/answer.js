// The model's answer to the form, and with given nodes, its answers before and after.

import { gradientSettings, setGradient } from "./controls.js";
import { current } from "./current.js";
import { button, element, row, small } from "./elements.js";
import { numbersOf, numeric, percent, short, upTo } from "./numbers.js";
import { overlay } from "./overlays.js";
import { plainRequest, withControls, withGivenNodes } from "./request.js";
import { show } from "./results.js";
import { tensorView } from "./tensor.js";

const [MOST_SAMPLES, MOST_CLASSES] = [8, 5];
const heading = (text) => element("h2", {}, text);

export async function answer(view, send) {
  const plain = await plainRequest();
  const changed = await withGivenNodes(plain);
  const first = await withControls(plain);
  const before = await send(first.request);
  if (changed === plain) {
    view.append(...(await replyViews(before, first)));
    return;
  }
  // Both gradients are of the same value, even if another has become the largest.
  const second = await withControls(changed, first.place);
  const after = await send(second.request);
  const column = async (title, reply, asked) => {
    return element("div", { className: title.toLowerCase() }, element("h3", {}, title), ...(await replyViews(reply, asked)));
  };
  const columns = [await column("Before", before, first), await column("After", after, second)];
  view.append(...changes(before.outputs, after.outputs), element("div", { className: "comparison" }, ...columns));
}

async function replyViews(reply, { request, place }) {
  const plainViews = (tensors) => Object.entries(tensors).map(([name, tensor]) => tensorView(name, tensor));
  const section = (title, views) => (views.length ? [heading(title), ...views] : []);
  const gradients = [];
  for (const [key, gradient] of Object.entries(reply.gradients)) {
    const [laidOver, numbers] = [await overlay(request, key, gradient), tensorView(key, gradient)];
    gradients.push(...(laidOver ? [laidOver, folded(numbers)] : [numbers]));
  }
  return [
    ...section("Outputs", outputViews(reply.outputs)),
    ...section(gradientTitle(request.document.gradients?.of, place), gradients),
    ...section("Reductions", plainViews(reply.reductions)),
    ...section("State", reply.state ? [element("pre", { className: "numbers" }, JSON.stringify(reply.state))] : []),
  ];
}

function gradientTitle(of, place) {
  if (place === undefined) return `Gradient of ${of}`;
  const { logits, labels } = current.hints;
  return of === logits ? `Gradient of “${labels[place % labels.length]}”` : `Gradient of ${of}, value ${place}`;
}

const folded = (...views) => element("details", {}, element("summary", {}, "The numbers"), ...views);

function outputViews(outputs) {
  const rest = new Map(Object.entries(outputs));
  const views = [];
  const { labels, scores } = outputs;
  if (labels?.dtype === "string" && scores?.shape.length === 2 && String(labels.shape) === String(scores.shape)) {
    views.push(...rankings(scores, (place) => labels.data[place]));
    views.push(folded(tensorView("labels", labels), tensorView("scores", scores)));
    rest.delete("labels");
    rest.delete("scores");
  }
  for (const [name, tensor] of rest) {
    const classes = current.model.outputs.find(({ key }) => key === name)?.classes;
    if (classes && tensor.shape.at(-1) === classes.length) {
      views.push(...rankings(tensor, (place) => classes[place % classes.length]), folded(tensorView(name, tensor)));
    } else if (tensor.dtype === "string" && tensor.data.length <= MOST_SAMPLES) {
      views.unshift(element("div", {}, small(name), ...tensor.data.map((text) => element("blockquote", {}, text))));
    } else {
      views.push(tensorView(name, tensor));
    }
  }
  return views;
}

/** The best classes of each of the first samples, with bars. */
function rankings(scores, labelAt) {
  const [numbers, width] = [numbersOf(scores), scores.shape.at(-1)];
  const samples = numbers.length / width || 0;
  const areShares = numbers.every((score) => score >= 0 && score <= 1);
  const line = (place, rank) => {
    const [label, score] = [labelAt(place), numbers[place]];
    return row(
      element("span", { className: "label" }, label),
      areShares && element("progress", { max: 1, value: score, ariaLabel: "Score" }),
      element("span", { className: "score", title: score }, areShares ? percent(score) : short(score)),
      place < width && explainButton(label, rank === 0),
    );
  };
  const views = upTo(Math.min(samples, MOST_SAMPLES)).map((sample) => {
    const places = upTo(width).map((column) => sample * width + column);
    places.sort((first, second) => numbers[second] - numbers[first]);
    return element("div", { className: "ranking" }, ...places.slice(0, MOST_CLASSES).map(line));
  });
  return samples > MOST_SAMPLES ? [...views, small(`These are the first ${MOST_SAMPLES} of ${samples} samples.`)] : views;
}

function explainButton(label, isBest) {
  const { logits, labels } = current.hints;
  if (!labels?.includes(label) || !gradientSettings().wrt) return null;
  const explain = () => {
    // The best label is followed to the next input, where it may be another.
    setGradient({ on: true, of: logits, place: isBest ? "largest" : "index", index: labels.indexOf(label) });
    show(answer);
  };
  return button("Why?", explain, { ariaLabel: `Gradient of ${label}` });
}

function changes(before, after) {
  return Object.entries(before).map(([name, old]) => {
    const { shape, data } = after[name];
    let text;
    if (String(shape) !== String(old.shape)) {
      text = "has another shape";
    } else if (JSON.stringify(data) === JSON.stringify(old.data)) {
      text = "is unchanged";
    } else if (old.dtype === "string") {
      text = "has changed";
    } else {
      const distance = (value, place) => Math.abs(numeric(value) - numeric(old.data[place]));
      text = `changes by up to ${short(data.reduce((most, value, place) => Math.max(most, distance(value, place)), 0))}`;
    }
    return element("div", { className: "change" }, element("b", {}, name), ` ${text}`);
  });
}
