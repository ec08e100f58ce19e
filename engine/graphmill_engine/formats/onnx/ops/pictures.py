"""ImageDecoder, by Pillow."""

import io
import warnings

import numpy as np

from graphmill_engine.core.calls import host
from graphmill_engine.core.node import UINT8, Array, Node
from graphmill_engine.formats.onnx.registry import choose, op
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import InputError, LimitError, ModelError, UnsupportedError

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Those that the standard names. Some of Pillow's others start programs."""
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_BYTES_PER_PIXEL = 16
"""The decoded picture, its converted copy, and the array."""


def decode_picture(encoded: Array, *, pixel_format: str) -> Array:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("ImageDecoder needs Pillow: pip install 'graphmill[data]'.") from None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(encoded.tobytes()), "r", _FORMATS) as file:
            reserve(file.width * file.height * _BYTES_PER_PIXEL, "a decoded picture")
            # Pillow would clip 16-bit values rather than scale them.
            picture = Image.fromarray((np.asarray(file) >> 8).astype(UINT8)) if file.mode.startswith("I") else file
            pixels = np.atleast_3d(np.asarray(picture.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except Image.DecompressionBombError as error:
        raise LimitError(f"The picture is too large: {error}", "memory") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise InputError(f"Expected a whole picture in one of the formats {', '.join(_FORMATS)}.") from None
    return np.array(pixels[..., ::-1] if pixel_format == "BGR" else pixels)


@op("ImageDecoder")
def image_decoder(encoded: Node, *, pixel_format: str) -> Node:
    channels = choose(_CHANNELS, pixel_format, "pixel_format")
    if encoded.dtype != UINT8:
        raise ModelError(f"Expected the bytes of a file as uint8, but got {encoded.dtype}.")
    return host(decode_picture, UINT8, (None, None, channels), encoded, pixel_format=pixel_format)
