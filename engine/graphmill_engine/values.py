"""Turning what a caller gives into an array of a wanted dtype, with nothing lost on the way."""

from typing import Any

import ml_dtypes
import numpy as np

from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import Array, DType
from graphmill_engine.errors import InputError

_NON_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}


def is_on_device(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def depth_of(value: Any) -> int:
    """How many axes a value has, going by its first elements."""
    depth = 0
    while isinstance(value, list | tuple) and depth < 100:
        if not value:
            return depth + 1
        depth, value = depth + 1, value[0]
    return depth + len(getattr(value, "shape", ()))


def as_array(value: Any, dtype: DType) -> Array:
    """Floats may round to a narrower float. Anything else that would change a number is an InputError."""
    if is_on_device(value):
        if value.dtype != dtype:
            raise InputError(f"Expected {dtype}, but got a GPU array of {value.dtype}.")
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(_describe_raggedness(value)) from None
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "OUS":
        array = _parse_elements(np.asarray(value, object), dtype)
    elif array.dtype.kind not in "biuf" and array.dtype.type.__module__ != "ml_dtypes":
        raise InputError(f"Expected {dtype} numbers, but got {array.dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if is_float(dtype):
            changed = np.isfinite(array) & ~np.isfinite(converted)
        else:
            changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        raise InputError(f"The number {array[changed][0]} does not fit {_describe_range(dtype)}.")
    return converted


def _describe_range(dtype: DType) -> str:
    ranges: Any = ml_dtypes
    if is_float(dtype):
        return f"{dtype}, whose largest is {float(ranges.finfo(dtype).max):.4g}"
    if dtype.kind == "b":
        return "bool, which holds 0 and 1"
    return f"{dtype}, which holds whole numbers from {ranges.iinfo(dtype).min} to {ranges.iinfo(dtype).max}"


def _parse_elements(elements: Array, dtype: DType) -> Array:
    """Numbers that numpy could not type: huge integers, and JSON's names for non-finite values."""
    numbers = []
    for element in elements.flat:
        if isinstance(element, str) and element in _NON_FINITE:
            element = _NON_FINITE[element]
        elif not isinstance(element, int | float | np.number | np.bool_):
            raise InputError(f"Expected {dtype} numbers, but got {element!r:.60}.")
        elif isinstance(element, int) and element.bit_length() > (1023 if is_float(dtype) else 53):
            raise InputError(f"A number of {element.bit_length()} bits does not fit {_describe_range(dtype)}.")
        numbers.append(element)
    return np.array(numbers, np.float64).reshape(elements.shape)


def _describe_raggedness(value: Any) -> str:
    level: list[tuple[tuple[int, ...], Any]] = [((), value)]
    for _ in range(64):
        lengths = [len(item) if depth_of(item) else None for _, item in level]
        for (path, _), length in zip(level, lengths, strict=True):
            if length != lengths[0]:
                first, other = (f"{n} items" if n is not None else "a single value" for n in (lengths[0], length))
                places = ["".join(f"[{index}]" for index in indices) for indices in (level[0][0], path)]
                return f"The nesting is ragged: {places[0]} has {first}, but {places[1]} has {other}."
        if not lengths or lengths[0] is None:
            break
        level = [((*path, index), part) for path, item in level for index, part in enumerate(item)]
    return "The nesting is ragged, or too deep."
