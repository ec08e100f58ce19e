"""Between bytes, text and numbers, as the text formats need it."""

import io
import json
import math
from typing import IO, cast

import numpy as np

from graphmill_engine.core.values import EXACT_BELOW


def shown(text: str | bytes) -> str:
    """Quote a piece of a file for a message."""
    text = text[:60].decode(errors="replace") if isinstance(text, bytes) else text
    return repr(text if len(text) <= 50 else text[:50] + "...")


def number(text: str) -> float:
    """Raises ValueError with a cause that is fit for the user.

    What may be a 64-bit integer with more digits than a float holds comes as a long double.
    """
    try:
        if "_" not in text:
            value = float(text)
            return cast(float, np.longdouble(text.strip())) if EXACT_BELOW <= abs(value) <= 2**64 else value
    except ValueError:
        pass
    raise ValueError(f"expected a number, but got {shown(text)}")


def numbers(texts: list[str]) -> list[float]:
    try:
        if "_" not in "".join(texts):
            values = list(map(float, texts))
            if math.hypot(*values) < EXACT_BELOW:  # It bounds them all, and is quicker than `min` and `max`.
                return values
    except ValueError:
        pass
    return [number(text) for text in texts]


def is_natural(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 18


def natural(text: str, what: str, below: int | None = None) -> int:
    """A whole number from 0. Raises ValueError with a cause that is fit for the user."""
    if not is_natural(text) or (below is not None and int(text) >= below):
        bounds = "" if below is None else f" from 0 to {below - 1}"
        raise ValueError(f"expected {what}{bounds}, but got {shown(text)}")
    return int(text)


def as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """UTF-8, or UTF-16 with a byte order mark. Other bytes pass through, so words match in any code page."""
    encoding = json.detect_encoding(file.read(3))  # From four bytes it would guess, and take binary files for text.
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")


def encoded(text: str) -> bytes:
    """The bytes that `as_text` read."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def pairs(items: list[str], dim: int, advice: str = "") -> tuple[list[int], list[float]]:
    """The indices and values of items such as `3:0.5`."""
    indices, values = [], []
    for item in items:
        index, colon, value = item.partition(":")
        if not colon:
            raise ValueError(f"expected index:value, but got {shown(item)}")
        indices.append(natural(index, "an index" + advice, dim))
        values.append(number(value))
    return indices, values
