"""Turning what a caller gives into an array of a wanted dtype, with nothing lost on the way."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np

from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import STRING, Array, DType
from graphmill_engine.core.strings import cell_of, string_array
from graphmill_engine.support.errors import InputError

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""JSON has no such numbers, so these strings stand for them."""

EXACT_BELOW = 2**53
"""From here on, one float64 stands for several integers."""

_RANGES: Any = ml_dtypes


class RaggedError(InputError):
    """Nested lists are not rectangular."""


class FromText(np.ndarray[Any, Any]):
    """Floats that were read from text. A large one may be an integer that has lost its last digits on the way."""


class NoSequences(list[Array]):
    """An empty batch of sequences, whose `rows` still have the dtype and the shape of a sample."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows


def is_on_device(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array or of nested lists, going by their first elements."""
    outer: list[int] = []
    while isinstance(value, list | tuple) and len(outer) < 100:
        outer.append(len(value))
        value = value[0] if value else None
    return (*outer, *getattr(value, "shape", ()))


def depth_of(value: Any) -> int:
    return len(shape_of(value))


def as_array(value: Any, dtype: DType, *, from_json: bool = False) -> Array:
    """Floats may round to a narrower float. Anything else that would change a number is an InputError.

    So is a float from text that may be a rounded integer, where integers are wanted. In JSON, unlike Python, true and
    false are not numbers.
    """
    if dtype == STRING:
        return _strings(value, from_json)
    from_text = from_json or type(value) is FromText
    if type(value) is not np.ndarray:
        if is_on_device(value):
            if value.dtype != dtype:
                raise InputError(f"Expected {dtype}, but got a GPU array of {value.dtype}.")
            return value
        value = _gathered(value, dtype, from_json)
    if value.dtype == dtype:
        return value
    if (kind := value.dtype.kind) in "OUS":
        value = _numbers(value.astype(object, copy=False), dtype, from_json)
    elif value.dtype.type.__module__ == "ml_dtypes":
        value = value.astype(np.float64)
    elif kind not in "biuf" and kind != dtype.kind:
        raise InputError(f"Expected {dtype} numbers, but got {value.dtype}.")
    whole = dtype.kind in "biu" or (dtype.kind == "V" and not is_float(dtype))
    if whole:
        return _whole(value, dtype, from_text)
    floats = _rounded(value, dtype)
    # A tensor in JSON may declare floats, and still feed an input of integers.
    return marked_as_text(floats) if from_json and kind == "O" else floats


def marked_as_text(array: Array) -> Array:
    """The array, as FromText if that could matter."""
    return (
        array.view(FromText) if array.dtype in (np.float32, np.float64) and may_hold_rounded_integers(array) else array
    )


def may_hold_rounded_integers(floats: Array) -> bool:
    """Whether some are in the range in which 64-bit integers have digits that a float64 lacks."""
    # Most arrays stop here, and these two are several times quicker than `min` and `max` for a small one.
    if not floats.size or -EXACT_BELOW < floats.item(floats.argmin()) <= floats.item(floats.argmax()) < EXACT_BELOW:
        return False
    sizes = np.abs(floats)
    return bool(((sizes >= EXACT_BELOW) & (sizes <= 2.0**64)).any())


def concatenated(parts: Sequence[Any]) -> Array:
    """Arrays or lists as one array of numpy's choice of dtype, or of integers where that choice would round some."""
    joined: Array = np.concatenate(parts)
    if joined.dtype == np.float64 and may_hold_rounded_integers(joined):
        cells = np.concatenate([np.asarray(part, object) for part in parts])
        has_large_integer = any(isinstance(cell, Integral) and abs(int(cell)) >= EXACT_BELOW for cell in cells.flat)
        for dtype in (np.int64, np.uint64) if has_large_integer else ():
            with suppress(InputError):
                return as_array(cells, np.dtype(dtype))
    return joined


def with_names_for_non_finite(array: Array) -> Any:
    """Floats as nested lists that JSON can hold."""
    cells = array.astype(object)
    for name, number in NON_FINITE.items():
        cells[np.isnan(array) if math.isnan(number) else array == number] = name
    return cells.tolist()


def shown(value: Any, *, from_json: bool = False) -> str:
    """A caller's value, short enough for a message."""
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int and abs(value) > 10**308:
        return "a number beyond 1e308"
    text = json.dumps(value) if from_json and (value is None or type(value) is bool) else repr(value)
    return text if len(text) <= 80 else f"{text[:80]}..."


def _gathered(value: Any, dtype: DType, from_json: bool) -> Array:
    """An array of the dtype that numpy chooses, which is quick, or else of Python objects.

    numpy rounds a large integer that lies beside a float, and makes every element as wide as the longest string. So it
    chooses only for arrays of one dtype, and for floats that did not come over the network.
    """
    if isinstance(value, list | tuple):
        arrays = all(type(item) is np.ndarray and item.dtype == value[0].dtype for item in value)
    else:
        arrays = hasattr(value, "__array__")
    try:
        if arrays or (dtype.kind == "f" and not from_json):
            array = np.asarray(value)
            if array.dtype.kind not in "OUS":
                return array
        cells = np.asarray(value, object)
        flat = cells.ravel().tolist()
        # An array without axes is a number.
        if {list, tuple, np.ndarray}.isdisjoint(map(type, flat)) or not any(map(depth_of, flat)):
            return cells
    except ValueError:
        pass
    raise RaggedError(_describe_raggedness(value))


def _strings(value: Any, from_json: bool) -> Array:
    if type(value) is np.ndarray and value.dtype.kind not in "OUST" and value.size:
        raise InputError(f"Expected strings, but got numbers, such as {shown(value.flat[0])}.")
    cells = value if type(value) is np.ndarray else _gathered(value, STRING, from_json)
    strings = cells.ravel().tolist()
    for index, cell in enumerate(strings):
        if type(cell) is str and cell.isascii():
            continue
        place = f" It is at {_place(index, cells.shape)}." if cells.ndim and not isinstance(cell, str | bytes) else ""
        if not isinstance(cell, str | bytes | bytearray | memoryview):
            raise InputError(f"Expected strings, but got {shown(cell, from_json=from_json)}.{place}")
        try:
            strings[index] = cell_of(cell.encode() if isinstance(cell, str) else cell)
        except UnicodeEncodeError:
            raise InputError(f"Expected Unicode text, but {shown(cell)} has half of a character.") from None
    return string_array(strings, cells.shape)


def dtype_name(dtype: Any) -> str:
    return "string" if dtype == STRING else np.dtype(dtype).name


def named_dtype(name: str) -> DType:
    return STRING if name == "string" else np.dtype(name)


def _numbers(cells: Array, dtype: DType, from_json: bool) -> Array:
    """The cells as Python's own numbers, which keep every digit until they are checked."""
    allowed: set[type] = {int, float}
    if dtype.kind == "b" or not from_json:
        allowed |= {bool, complex} if dtype.kind == "c" else {bool}
    if allowed.issuperset(map(type, cells.ravel().tolist())):
        return cells
    numbers = cells.flatten()
    for index, cell in enumerate(numbers):
        if type(cell) in allowed:
            continue
        if isinstance(cell, str):
            number = NON_FINITE.get(cell)
        else:
            number = np.asarray(cell).item() if np.isscalar(cell) or getattr(cell, "shape", None) == () else cell
        if type(number) not in allowed:
            place = f" It is at {_place(index, cells.shape)}." if cells.ndim else ""
            raise InputError(f"Expected {dtype} numbers, but got {shown(cell, from_json=from_json)}.{place}")
        numbers[index] = number
    return numbers.reshape(cells.shape)


def _rounded(numbers: Array, dtype: DType) -> Array:
    try:
        if dtype.isbuiltin == 1:
            return _cast(numbers, dtype)
        # The types of ml_dtypes overflow in silence, and some have no infinity or NaN.
        wide = _cast(numbers, np.dtype(np.float64))
        with np.errstate(all="ignore"):
            array = wide.astype(dtype)
        if not (changed := np.isfinite(array) != np.isfinite(wide)).any():
            return array
        wrong = numbers[changed][0]
    except (FloatingPointError, OverflowError):
        wrong = max((number for number in numbers.ravel().tolist() if abs(number) < math.inf), key=abs)
    largest = float(_RANGES.finfo(dtype).max)
    raise InputError(f"Expected {dtype} numbers, whose largest is {largest:.7g}, but got {shown(wrong)}.")


@np.errstate(all="ignore", over="raise")
def _cast(numbers: Array, dtype: DType) -> Array:
    return numbers.astype(dtype)


def _whole(numbers: Array, dtype: DType, from_text: bool) -> Array:
    bounds = None if dtype.kind == "b" else _RANGES.iinfo(dtype)
    least, most = (int(bounds.min), int(bounds.max)) if bounds else (0, 1)
    flat = numbers.ravel()
    if flat.dtype.kind == "O":
        suspects = flat.tolist()
    else:
        suspects = flat[flat != np.floor(flat)][:1].tolist() if flat.dtype.kind == "f" else []
        suspects += [flat.min().item(), flat.max().item()] if flat.size else []
    for number in suspects:
        if not least <= number <= most or number != int(number):
            raise InputError(
                f"Expected {dtype} numbers, which are whole and from {least} to {most}, but got {shown(number)}."
            )
        if from_text and abs(number) >= EXACT_BELOW and type(number) is float:
            raise InputError(
                f"Expected {dtype} numbers, but got the float {shown(number)}, which may have lost its last digits. "
                "From 2**53 on, write an integer with no point and no exponent, and give it an integer dtype."
            )
    return numbers.astype(dtype) if dtype.kind in "biu" else numbers.astype(np.int64).astype(dtype)


def _place(index: int, shape: Sequence[int]) -> str:
    return "".join(f"[{step}]" for step in np.unravel_index(index, shape))


def _describe_raggedness(value: Any) -> str:
    def length(item: Any) -> int | None:
        return len(item) if depth_of(item) else None

    def described(item: Any) -> str:
        return "is a single value" if length(item) is None else f"has {length(item)} items"

    level = [value]
    shape: list[int] = []
    while level and len(shape) <= 64:
        size = length(level[0])
        for index, item in enumerate(level):
            if length(item) != size:
                first, other = _place(0, shape), _place(index, shape)
                return f"The nesting is ragged: {first} {described(level[0])}, but {other} {described(item)}."
        if size is None:
            break
        shape.append(size)
        level = [item for row in level for item in row]
    return "The nesting is ragged, or deeper than any array's rank."
