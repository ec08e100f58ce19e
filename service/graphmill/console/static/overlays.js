// A gradient laid over the picture or the words that it belongs to. Of a batch, the first sample is shown.

import { current } from "./current.js";
import { element, small } from "./elements.js";
import { extent, numbersOf, short, upTo } from "./numbers.js";
import { layoutOf } from "./pictures.js";
import { wordsOf } from "./words.js";

/** The share of pixels that stay below full brightness. A few extreme ones would leave the rest dark. */
const UNSATURATED = 0.99;
const [SIDE_PER_BLUR, GLOW] = [56, [255, 190, 40]];

/** Null if the variable `key` is neither. */
export async function overlay(request, key, gradient) {
  const { model, hints, draft } = current;
  if (!gradient.data.length) return null;
  if (hints.tokens && key === hints.embedded) return overWords(await wordsOf(request), gradient);
  const layout = layoutOf(gradient.shape);
  const isSource = key === hints.pixels || model.inputs.some((input) => input.key === key);
  const hasPicture = draft.files.has(key) && draft.entry(key).content === "picture";
  if (!layout || !isSource || (layout.guess && !hasPicture)) return null;
  return overPicture(numbersOf(await request.fetchValue(key)), numbersOf(gradient), layout);
}

function overWords(words, gradient) {
  const [numbers, width] = [numbersOf(gradient), gradient.shape.at(-1)];
  const lengths = words.map((_, token) => Math.hypot(...numbers.subarray(token * width, (token + 1) * width)));
  const { most } = extent(lengths);
  const tokens = words.map((word, token) => {
    const view = element("span", { title: short(lengths[token]) }, word);
    view.style.background = `rgb(${GLOW.join(" ")} / ${(lengths[token] / (most || 1)) ** 2 || 0})`;
    return view;
  });
  const caption = small("The stronger a token's colour, the longer the gradient of its vector.");
  return element("figure", {}, element("div", { className: "words" }, ...tokens), caption);
}

function overPicture(values, gradient, { channels, height, width, at }) {
  const { least, most } = extent(values.subarray(0, channels * height * width));
  const level = (channel, pixel) => (255 * (values[at(channel % channels, pixel)] - least)) / (most - least || 1);
  const steepness = upTo(height * width).map((pixel) => Math.hypot(...upTo(channels).map((each) => gradient[at(each, pixel)])));
  const smooth = blurred(steepness, height, width, Math.floor(Math.min(height, width) / SIDE_PER_BLUR));
  const sorted = Float64Array.from(smooth).sort();
  const full = sorted[Math.floor(sorted.length * UNSATURATED)] || sorted.at(-1) || 1;
  const painted = (ariaLabel, colourAt) => {
    const [canvas, image] = [element("canvas", { width, height, ariaLabel }), new ImageData(width, height)];
    for (const pixel of upTo(height * width)) image.data.set([...[0, 1, 2].map((each) => colourAt(each, pixel)), 255], 4 * pixel);
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  };
  const lit = (channel, pixel) => {
    const glow = Math.min(smooth[pixel] / full, 1) ** 2;
    return 0.4 * level(channel, pixel) * (1 - glow) + GLOW[channel] * glow;
  };
  const pair = [painted("The picture as the model sees it", level), painted("The gradient over the picture", lit)];
  const caption = small("What the model sees, and in yellow where the gradient is steepest.");
  return element("figure", {}, element("div", { className: "pair" }, ...pair), caption);
}

/** The mean of the square around each pixel, since single pixels' gradients look like noise. */
function blurred(values, height, width, radius) {
  const along = (numbers, stride, size) => {
    return numbers.map((_, pixel) => {
      const position = Math.floor(pixel / stride) % size;
      const [from, to] = [Math.max(-radius, -position), Math.min(radius, size - 1 - position)];
      let total = 0;
      for (let step = from; step <= to; step++) total += numbers[pixel + step * stride];
      return total / (to - from + 1);
    });
  };
  return along(along(values, 1, width), width, height);
}
