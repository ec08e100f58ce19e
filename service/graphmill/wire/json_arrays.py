"""The fast path of `json_text`: simdjson reads the numbers under "inputs" straight into arrays.

A Python object for each number would make a request two to four times slower to decode, even with orjson.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.hosting import EXACT_BELOW, may_hold_rounded_integers

try:
    import simdjson
except ImportError:  # It has no wheels for Python 3.14, and graphmill must install without a compiler.
    simdjson = None  # type: ignore[assignment]

_INTEGERS: Any = ("i", np.int64)
_FLOATS: Any = ("d", np.float64)
_REUSE_BELOW = 1 << 16
_idle_parsers: list[Any] = []


def parse(text: bytes) -> Any:
    """simdjson's document, of which nothing is a Python object yet. None if it cannot read this text."""
    try:
        return simdjson and simdjson.Parser().parse(text)
    except (ValueError, RuntimeError):
        return None


def flat_numbers(text: bytes, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """From the text of one list without lists in it. None unless its items are numbers that plainly fit the dtype."""
    if not simdjson:
        return None
    # A new parser would allocate several times the size of the text.
    try:
        parser = _idle_parsers.pop()
    except IndexError:
        parser = simdjson.Parser()
    code, wide = _FLOATS if dtype.kind == "f" else _INTEGERS
    try:
        numbers = np.frombuffer(parser.parse(text).as_buffer(of_type=code), wide)
        lowest, highest = _plain_range(dtype)
        fits = lowest <= numbers.item(numbers.argmin()) and numbers.item(numbers.argmax()) <= highest
    except (TypeError, ValueError, RuntimeError):
        return None
    if len(text) < _REUSE_BELOW:
        _idle_parsers.append(parser)
    return numbers.astype(dtype) if fits else None


@cache
def _plain_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Where a number can neither overflow nor be a rounded integer. It is empty for booleans."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    highest = min(float(np.finfo(dtype).max), EXACT_BELOW - 1) if dtype.kind == "f" else -1
    return -highest, highest


def plain(node: Any) -> Any:
    """A document, or a part of one, as lists and dicts."""
    return node.as_list() if type(node) is simdjson.Array else node.as_dict() if type(node) is simdjson.Object else node


def with_arrays(document: Any) -> Any:
    return _object(document, _inputs, only="inputs")


def _object(node: Any, read: Callable[[Any], Any], only: str | None = None) -> Any:
    """An object whose members are read by `read`: all of them, or `only` one. The rest is plain."""
    # simdjson looks a key up by searching one by one. It stops at a NUL, and of two equal keys it takes the first.
    keys = list(node) if type(node) is simdjson.Object and len(node) <= 256 else []
    if not keys or "\0" in "".join(keys) or len(set(keys)) < len(keys):
        return plain(node)
    return {key: read(node[key]) if only in (None, key) else plain(node[key]) for key in keys}


def _inputs(node: Any) -> Any:
    """A list of tensor objects under /v2, and under /v1 an object of values by name."""
    if type(node) is simdjson.Array:
        return [_object(item, _numbers, only="data") for item in node]
    return _object(node, _value)


def _value(node: Any) -> Any:
    return _numbers(node) if type(node) is simdjson.Array else _object(node, _numbers, only="data")


def _numbers(node: Any) -> Any:
    """One array, or else one for each sequence, if they differ in length."""
    if (array := _array(node)) is not None:
        return array
    if type(node) is simdjson.Array and len(node) and type(node[0]) is simdjson.Array:
        return [plain(item) if (array := _array(item)) is None else array for item in node]
    return plain(node)


def _array(node: Any) -> NDArray[Any] | None:
    """None unless the lists are rectangular, and one dtype holds all their numbers exactly."""
    if type(node) is not simdjson.Array:
        return None
    rows: list[Any] = [node]
    shape = [size := len(node)]
    while size and type(first := rows[0][0]) is simdjson.Array:
        rows = [item for row in rows for item in row]
        shape.append(size := len(first))
        for row in rows:
            if type(row) is not simdjson.Array or len(row) != size:
                return None
    if not size or len(shape) > 32:
        return None
    for code, dtype in (_INTEGERS, _FLOATS) if type(rows[0][0]) is int else (_FLOATS,):
        try:
            flat = np.frombuffer(node.as_buffer(of_type=code), dtype)
        except (TypeError, ValueError):
            continue
        # One float among integers has made floats of them all. As Python's own numbers they keep every digit.
        if dtype is np.float64 and may_hold_rounded_integers(flat):
            return None
        # The length that simdjson reports stops at 2**24 - 1.
        return flat if len(shape) == 1 else flat.reshape(shape) if flat.size == math.prod(shape) else None
    return None
