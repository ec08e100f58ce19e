"""Maps of images, with CNTK's channel order, crop, scaling and mean file."""

import base64
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import IO

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.core.strings import cell_of, string_array
from graphmill_engine.data.blocks import Array, Block, Record, Rows, gather
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.streams import Classes
from graphmill_engine.data.readers.zips import ZIP_ERRORS, open_member
from graphmill_engine.data.text import numbers, shown
from graphmill_engine.ops.pictures import IMAGE_FORMATS, MOST_PIXELS
from graphmill_engine.support.errors import DataError

IMAGE_OPTIONS = ("channels", "height", "width", "interpolation", "crop", "scale_mode", "pad_value", "mean_file")


def _cubic(distance: Array) -> Array:
    """OpenCV's cubic, whose free parameter is -0.75."""
    near, far = (1.25 * distance - 2.25) * distance**2 + 1, ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
    return np.where(distance <= 1, near, far)


# The reach in pixels, and the weight at a distance.
_KERNELS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "linear": (1, lambda distance: 1 - distance),
    "cubic": (2, _cubic),
    "lanczos": (4, lambda distance: np.sinc(distance) * np.sinc(distance / 4)),
}


def _resize_rows(image: Array, count: int, interpolation: str) -> Array:
    """Resample axis 0 as OpenCV does: half-pixel centres, repeated edges and no anti-aliasing, unlike Pillow."""
    if len(image) == count:
        return image
    if interpolation == "nearest":
        return image[np.arange(count) * len(image) // count]
    reach, kernel = _KERNELS[interpolation]
    centres = (np.arange(count) + 0.5) * len(image) / count - 0.5
    taps = np.floor(centres).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    weights = kernel(np.abs(centres - taps))
    weights = (weights / weights.sum(0)).astype(np.float32)
    rows = taps.clip(0, len(image) - 1)
    return np.asarray(sum(image[row] * weight[:, None, None] for row, weight in zip(rows, weights, strict=True)))


def _centre(image: Array, height: int, width: int) -> Array:
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


@dataclass
class Transform:
    """Crop, scale, subtract the mean, and put the channels first."""

    shape: tuple[int, int, int]
    side_ratio: float | None
    interpolation: str
    scale_mode: str
    pad_value: int | None
    mean: Array | None

    def __call__(self, image: Array) -> Array:
        _, height, width = self.shape
        if self.side_ratio is not None:
            side = max(1, int(min(image.shape[:2]) * self.side_ratio + 0.5))
            image = _centre(image, side, side)
        rows, columns = height, width
        if self.scale_mode != "fill":
            scale = (max if self.scale_mode == "crop" else min)(height / image.shape[0], width / image.shape[1])
            rows, columns = (max(1, int(side * scale + 0.5)) for side in image.shape[:2])
        if max(rows, len(image)) * max(columns, image.shape[1]) > MOST_PIXELS:
            raise ValueError(f"scaling an image of {image.shape[1]} x {len(image)} takes over {MOST_PIXELS:,} pixels")
        image = _resize_rows(image, rows, self.interpolation).swapaxes(0, 1)
        image = _resize_rows(image, columns, self.interpolation).swapaxes(0, 1)
        # CNTK scales 8-bit pixels.
        image = np.floor(image.astype(np.float32) + 0.5).clip(0, 255)
        if self.scale_mode == "pad":
            sides = [(gap // 2, gap - gap // 2) for gap in (height - rows, width - columns, 0)]
            fill = self.pad_value
            image = np.pad(image, sides, "edge") if fill is None else np.pad(image, sides, constant_values=fill)
        image = _centre(image, height, width)
        return np.ascontiguousarray((image if self.mean is None else image - self.mean).transpose(2, 0, 1))


def _transform(options: Config, source: Source) -> Transform:
    shapes = [shape for shape in source.hints.inputs.values() if len(shape) == 3 and shape[0] in (1, 3)]
    hinted = shapes[0] if len(shapes) == 1 else (3, 0, 0)
    channels, height, width = (options.count(name) or hint for name, hint in zip(IMAGE_OPTIONS, hinted, strict=False))
    if not 0 < height * width <= MOST_PIXELS or channels not in (1, 3):
        raise DataError(
            "An image stream needs 'channels' (1 or 3), 'height' and 'width', or a model with one input of that shape. "
            f"It has {channels}, {height} and {width}."
        )
    source.reserve(4 * channels * height * width, options.owner)
    ratio = None
    if "crop" in options:
        crop = Config(options.need("crop", dict), "a crop").allow("type", "side_ratio")
        crop.choice("type", ["center"], "center")
        if not 0 < (ratio := crop.get("side_ratio", 1.0)) <= 1:
            raise crop.wrong("side_ratio", "above 0 and at most 1")
    shape = channels, height, width
    return Transform(
        shape,
        ratio,
        options.choice("interpolation", ["nearest", *_KERNELS], "linear"),
        options.choice("scale_mode", ["fill", "crop", "pad"], "fill"),
        options.count("pad_value", least=0),
        _mean(options.path("mean_file"), source, shape) if "mean_file" in options else None,
    )


def _mean(name: str, source: Source, shape: tuple[int, int, int]) -> Array:
    """Read OpenCV's XML, whose values are in height, width, channel order. No XML parser: it would expand entities."""
    text = " ".join(line for _, line in source.lines(name))
    try:
        values = numbers(text.partition("<MeanImg")[2].partition("<data>")[2].partition("</data>")[0].split())
    except ValueError as cause:
        raise DataError(f"{name}: in the data of MeanImg, {cause}.") from None
    stated = [re.search(rf"<{tag}>\s*(\d{{1,9}})\s*<", text) for tag in ("Channel", "Row", "Col")]
    found = tuple(int(match[1]) if match else size for match, size in zip(stated, shape, strict=True))
    if found != shape or len(values) != math.prod(shape):
        raise DataError(f"{name}: expected a MeanImg of shape {shape}, but got {found} with {len(values)} values.")
    with np.errstate(over="ignore"):
        return np.array(values, np.float32).reshape(shape[1], shape[2], shape[0])


def _decode(file: IO[bytes], channels: int, draft: bool = False) -> Array:
    """The pixels as height, width and channel, in BGR order. Raises ValueError for a damaged image.

    A `draft` may be much smaller, and is quicker.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError  # Pillow is optional.

    try:
        with Image.open(file, formats=IMAGE_FORMATS) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise ValueError(f"it has {stored.width} x {stored.height} pixels, more than {MOST_PIXELS:,}")
            if draft:
                stored.draft(None, (1, 1))
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"))
    except UnidentifiedImageError:
        raise ValueError(f"the image is none of {', '.join(IMAGE_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise ValueError(f"the image cannot be decoded: {error}") from None
    return pixels[:, :, None] if channels == 1 else pixels[:, :, ::-1]


def picture_reader(options: Config, source: Source) -> Callable[[IO[bytes]], Array]:
    """From a file to its one sample: the pixels, or for a model that prepares its own pictures, the file itself."""
    if find_spec("PIL") is None:
        raise DataError(f"{options.path('file')}: reading images needs Pillow: pip install 'graphmill[data]'.")
    if source.hints.takes_files and not any(name in options for name in IMAGE_OPTIONS):
        return _checked_file
    transform = _transform(options, source)
    if source.hints.preparation_unknown:
        channels, height, width = transform.shape
        values = f"in {'BGR order' if channels == 3 else 'grey'}, from 0 to 255"
        values += ", less the mean" * ("mean_file" in options)
        source.notes.append(
            f"The model does not say how to prepare a picture, so CNTK's way was assumed: scaled to {width} x {height} "
            f"({transform.scale_mode}), {values}. Most ONNX models expect RGB with small values, and then answer "
            "wrongly. Use the model's Hugging Face folder, or call it from a graph with a DecodePicture node."
        )
    return lambda file: transform(_decode(file, transform.shape[0]))[None]


def _checked_file(file: IO[bytes]) -> Array:
    """Damage is sought here, where the file has a name and can be left out."""
    content = file.read()
    _decode(io.BytesIO(content), 3, draft=True)
    sample: Array = string_array([cell_of(content)], (1, 1))
    return sample


def _columns(line: str, is_base64: bool) -> list[str]:
    """Split at tabs. Where an editor has made them spaces, a path may still hold spaces."""
    if "\t" in line or "  " in line:
        return [column.strip() for column in line.split("\t" if "\t" in line else "  ") if column.strip()]
    if is_base64 or len(words := line.split()) < 3:
        return line.split()
    head, label = line.rsplit(None, 1)
    return [*head.split(None, 1), label] if words[0].isdigit() else [head, label]


def read_images(config: Config, source: Source, is_base64: bool = False) -> Iterator[Block]:
    config.allow("file", "streams", "precision", *IMAGE_OPTIONS)
    name = config.path("file")
    streams = sorted(config.features_and_labels(*IMAGE_OPTIONS), key=lambda item: "height" not in item[1])
    (features, options), *others = streams
    read_picture = picture_reader(Config(config.options | options.options, options.owner), source)
    # A map may have no labels, if they are not asked for.
    first = _columns(next(source.lines(name), (0, ""))[1], is_base64)
    labelled = len(first) > 1 or (bool(others) and "streams" in config)
    classes = Classes(*others[0], source) if others and labelled else None

    def records() -> Iterator[Record]:
        with ExitStack() as stack:
            archive: tuple[str, zipfile.ZipFile] | None = None

            def sample(item: str) -> Array:
                nonlocal archive
                if is_base64:
                    return read_picture(io.BytesIO(base64.b64decode(item, validate=True)))
                if not (zipped := re.fullmatch(r"(.*?)@[/\\](.*)", item.strip('"'))):
                    with source.open(item, beside=name) as file:
                        return read_picture(file)
                if archive is None or archive[0] != zipped[1]:
                    archive = None
                    stack.close()
                    archive = zipped[1], zipfile.ZipFile(stack.enter_context(source.open(zipped[1], beside=name)))
                member = archive[1].getinfo(zipped[2].replace("\\", "/"))
                source.reserve(member.file_size, item)
                with open_member(archive[1], member) as file:
                    return read_picture(file)

            for position, (line_number, line) in enumerate(source.lines(name, main=True)):
                columns = _columns(line, is_base64)
                try:
                    if len(columns) not in ((2, 3) if labelled else (1,)):
                        layout = "[key] label data" if is_base64 else "[key] path label"
                        raise ValueError(f"expected '{layout}' with tabs between, but got {shown(line)}")
                    key, *rest = columns if len(columns) == 3 else (str(position), *columns)
                    item, *label = reversed(rest) if is_base64 else rest
                    rows: dict[str, Rows] = {features: sample(item)}
                    if classes:
                        rows[classes.name] = Sparse.one_hot([classes.parse(label[0])], classes.limit)
                except (DataError, KeyError, *ZIP_ERRORS) as cause:
                    source.reject(f"{name}, line {line_number}", str(cause).strip('."'))
                else:
                    yield key, rows

    return classes.settle(gather(records())) if classes else gather(records())
