// Pictures as numbers, for a model that does not decode them itself.

import { element } from "./elements.js";
import { product } from "./numbers.js";
import { sampleShape } from "./samples.js";

const SMALLEST_SIDE = 8;
const IMAGENET = { means: [0.485, 0.456, 0.406], deviations: [0.229, 0.224, 0.225] };

/** By name: what a level from 0 to 255 becomes in a channel. */
export const SCALINGS = {
  "0 to 1": (level) => level / 255,
  "0 to 255": (level) => level,
  "-1 to 1": (level) => level / 127.5 - 1,
  ImageNet: (level, channel) => (level / 255 - IMAGENET.means[channel]) / IMAGENET.deviations[channel],
};

export const usualScaling = ({ dtype }) => (/float/.test(dtype) ? "0 to 1" : "0 to 255");

/** How a tensor of this shape holds a picture, or null. Without a channel axis, the layout is only a `guess`. */
export function layoutOf(shape) {
  const [first, middle, last] = [1, 1, 1, ...shape].slice(-3);
  const isChannels = (size) => shape.length > 2 && (size === 1 || size === 3);
  const fits = (...sides) => sides.every((side) => side >= SMALLEST_SIDE);
  const planar = (channels, height, width) => {
    return { channels, height, width, at: (channel, pixel) => channel * height * width + pixel };
  };
  if (isChannels(first) && fits(middle, last)) return { ...planar(first, middle, last), guess: shape.length < 4 };
  if (isChannels(last) && fits(first, middle)) {
    return { channels: last, height: first, width: middle, at: (channel, pixel) => pixel * last + channel };
  }
  const side = Math.sqrt(last);
  return Number.isInteger(side) && fits(side) ? { ...planar(1, side, side), guess: true } : null;
}

/** The shape in which a variable would take one picture, or null. */
export function pictureShape(variable) {
  const shape = sampleShape(variable).map((size, axis) => (axis < variable.dynamicAxes.length ? 1 : size));
  const layout = !variable.sparse && layoutOf(shape);
  return layout && layout.channels * layout.height * layout.width === product(shape) ? shape : null;
}

/** The picture is stretched to the variable's size, on white. */
export async function pictureTensor(file, variable, scaling) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`The browser cannot read ${file.name} as a picture.`);
  });
  const shape = pictureShape(variable);
  const { channels, height, width, at } = layoutOf(shape);
  const pen = element("canvas", { width, height }).getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  const levels = pen.getImageData(0, 0, width, height).data;
  const data = new Float32Array(product(shape));
  for (let pixel = 0; pixel < width * height; pixel++) {
    const [red, green, blue] = levels.subarray(4 * pixel);
    const own = channels === 1 ? [Math.round(0.299 * red + 0.587 * green + 0.114 * blue)] : [red, green, blue];
    own.forEach((level, channel) => (data[at(channel, pixel)] = SCALINGS[scaling](level, channel)));
  }
  return { dtype: variable.dtype, shape, data };
}
