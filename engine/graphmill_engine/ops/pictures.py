"""From the file of a picture to its pixels, by Pillow."""

import io
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import cast
from graphmill_engine.core.movement import transpose
from graphmill_engine.core.node import FLOAT32, UINT8, Array
from graphmill_engine.core.strings import file_of
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import POSITIVE, POSITIVES, Attribute, choice
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.tokenizing import one_string_each
from graphmill_engine.support.budget import checkpoint, require_room, reserve
from graphmill_engine.support.errors import GraphmillError, InputError, LimitError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but some of those start other programs.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MOST_PIXELS = 1 << 26
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers for them."""
_BYTES_PER_PIXEL = 16
"""The decoded picture, and its turned, converted and resized copies."""


@dataclass(frozen=True)
class Framing:
    """How a picture is brought to a model's size. A size is a height and a width."""

    size: tuple[int, int] | None
    shortest_edge: int | None
    longest_edge: int | None
    crop: tuple[int, int] | None
    filter: str

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if self.size or not self.shortest_edge:
            return self.size or (height, width)
        short, long = sorted((height, width))
        edges = self.shortest_edge, int(self.shortest_edge * long / short)
        if self.longest_edge and self.shortest_edge * long / short > self.longest_edge:
            exact = self.longest_edge * short / long
            edges = max(round(exact), 1), long if round(exact) == short else int(exact * long / short)
        return edges if height <= width else (edges[1], edges[0])

    def __call__(self, picture: "Image") -> "Image":
        height, width = self.resized(picture.height, picture.width)
        _check_size(height, width, "The resized picture")
        picture = picture.resize((width, height), FILTERS.index(self.filter))
        if self.crop:
            top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
            picture = picture.crop((left, top, left + self.crop[1], top + self.crop[0]))
        return picture


def _check_size(height: int, width: int, what: str) -> None:
    if height * width > MOST_PIXELS:
        raise LimitError(f"{what} has {width:,} x {height:,} pixels, but the most is {MOST_PIXELS:,}.")
    require_room(height * width * _BYTES_PER_PIXEL, "a decoded picture")


def _open_upright(content: bytes, what: str) -> "Image":
    """In RGB with 8 bits. Transparency is dropped, as it was when the models were trained."""
    from PIL import Image, ImageOps, UnidentifiedImageError  # Pillow is optional.

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), "r", IMAGE_FORMATS) as stored:
            _check_size(stored.height, stored.width, what)
            picture = ImageOps.exif_transpose(stored)
            if picture.mode == "F":
                raise InputError(f"{what} holds floats, whose range is not known. Save it with 8 or 16 bits.")
            if picture.mode.startswith("I"):  # Pillow would clip 16-bit values rather than scale them.
                picture = Image.fromarray((np.asarray(picture).clip(0, 0xFFFF) >> 8).astype(UINT8))
            return picture if picture.mode == "RGB" else picture.convert("RGB")
    except Image.DecompressionBombError:
        raise LimitError(f"{what} has more than {MOST_PIXELS:,} pixels, which is the most.") from None
    except UnidentifiedImageError:
        expected = f"a file in one of the formats {', '.join(IMAGE_FORMATS)}, or its base64"
        raise InputError(f"{what} should be {expected}, but starts with {content[:16]!r}.") from None
    except (GraphmillError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise InputError(f"{what} is damaged: {str(error)[:200]}.") from None


@per_sequence
def decode_pictures(files: Array, *, framing: Framing) -> Array:
    """As batch, height, width and channel."""
    pictures: list[Array] = []
    for index, cell in enumerate(files):
        checkpoint()
        pixels = np.asarray(framing(_open_upright(file_of(cell), f"Picture {index}")))
        if pictures and pixels.shape != pictures[0].shape:
            raise InputError(
                f"This model keeps a picture's proportions, so picture 0 has the size {list(pictures[0].shape[:2])} "
                f"and picture {index} has {list(pixels.shape[:2])}. Send them in requests of their own."
            )
        reserve(2 * pixels.nbytes, "the pictures")
        pictures.append(pixels)
    return np.stack(pictures) if pictures else np.zeros((0, *(framing.crop or framing.size or (1, 1)), 3), UINT8)


@declare(
    "DecodePicture",
    "file",
    "The pixels of each file, upright, resized and cropped: red, green and blue planes of float32 from 0 to 255.",
    Attribute("size", POSITIVES, None, "The height and width to resize to."),
    Attribute("shortestEdge", POSITIVE, None, "In place of `size`: that of the shorter side. Proportions are kept."),
    Attribute("longestEdge", POSITIVE, None, "With `shortestEdge`: the most that the longer side may become."),
    Attribute("filter", choice(*FILTERS), "bilinear", "Pillow's filter for resizing."),
    Attribute("crop", POSITIVES, None, "The height and width to cut from the centre afterwards. Black fills it up."),
)
def _decode_picture(call: Call, file: Tensor) -> Tensor:
    if find_spec("PIL") is None:
        raise UnsupportedError("Pictures need the extra 'data': pip install 'graphmill[data]'.")
    for name in ("size", "crop"):
        if (size := call[name]) is not None and (len(size) != 2 or size[0] * size[1] > MOST_PIXELS):
            raise ModelError(f"Expected a height and a width of at most {MOST_PIXELS:,} pixels for {name!r}.")
    if (call["size"] and call["shortestEdge"]) or (call["longestEdge"] and not call["shortestEdge"]):
        raise ModelError("Expected either 'size', or 'shortestEdge' with or without 'longestEdge'.")
    framing = Framing(call["size"], call["shortestEdge"], call["longestEdge"], call["crop"], call["filter"])
    files = one_string_each(file, "the files")
    shape = (files.shape[0], *(framing.crop or framing.size or (None, None)), 3)
    pixels = host(decode_pictures, UINT8, shape, files, framing=framing)
    return file.holding(cast(transpose(pixels, (0, 3, 1, 2)), FLOAT32))
