"""Conversions between data types."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from graphmill_engine.core.blocks import block_size, map_blocks
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import nonzero
from graphmill_engine.core.elementwise import cast, is_float, maximum, minimum
from graphmill_engine.core.node import BOOL, FLOAT32, FLOAT64, INT32, INT64, STRING, Array, DType, Node
from graphmill_engine.formats.onnx.ops.strings import read_numbers, write_numbers
from graphmill_engine.formats.onnx.registry import one_of, op, rounded, widened
from graphmill_engine.formats.onnx.tensors import dtype_of
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import ModelError

_POWER_OF_TWO = "float8_e8m0fnu"


def number_info(dtype: DType) -> Any:
    """A numeric type's `min`, `max` and `bits`."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def clamp(x: Node, low: float, high: float) -> Node:
    return minimum(maximum(x, low), high)


def _is_narrow_integer(dtype: DType) -> bool:
    return dtype.kind == "V" and not is_float(dtype)


def _to_power_of_two(x: Array, **rounding: Any) -> Array:
    reserve(x.size, "the result of a Cast")
    return map_blocks(np, partial(_nearby_power_of_two, **rounding), [x], block_size())


def _nearby_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    fraction, exponent = np.frexp(np.abs(x))
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = np.where(x == 0, -1, np.where(np.isinf(x), 255, exponent + rounds_up + 126))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.where(np.isnan(x), 255, code).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def convert(x: Node, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Node:
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        whole = dtype != BOOL and not is_float(dtype)
        return convert(host(read_numbers, INT64 if whole else FLOAT64, x.shape, x, whole=whole), dtype, saturate)
    # numpy converts the types of ml_dtypes only to and from its own.
    x = cast(x, INT32) if _is_narrow_integer(x.dtype) else widened(x)
    if dtype == STRING:
        return host(write_numbers, STRING, x.shape, x)
    if dtype == BOOL:
        return nonzero(x)
    if dtype.name == _POWER_OF_TWO:
        one_of(("up", "down", "nearest"), round_mode, "round_mode")
        return host(_to_power_of_two, dtype, x.shape, cast(x, FLOAT64), saturate=bool(saturate), round_mode=round_mode)
    if _is_narrow_integer(dtype):
        x = cast(x, INT32)
    elif is_float(dtype) and dtype.itemsize == 1:
        x = x if is_float(x.dtype) else cast(x, FLOAT32)
        if saturate:
            largest = float(number_info(dtype).max)
            x = clamp(x, -largest, largest)
    return rounded(x, dtype)


@op("Cast")
def cast_to(x: Node, *, to: int, **rounding: Any) -> Node:
    return convert(x, dtype_of(to), **rounding)


@op("CastLike")
def cast_like(x: Node, like: Node, **rounding: Any) -> Node:
    return convert(x, like.dtype, **rounding)


def _view(x: Array, dtype_name: str) -> Array:
    if dtype_name != "bool":
        return x.view(dtype_name)
    reserve(x.size, "the result of a BitCast")
    return x.view(np.uint8) != 0


@op("BitCast")
def reinterpret(x: Node, *, to: int) -> Node:
    dtype = dtype_of(to)
    if STRING in (dtype, x.dtype) or _bits(dtype) != _bits(x.dtype):
        raise ModelError(f"Expected a type as wide as {x.dtype}, but got {dtype}.")
    return host(_view, dtype, x.shape, x, dtype_name=dtype.name)


def _bits(dtype: DType) -> int:
    return 8 if dtype == BOOL else int(number_info(dtype).bits)
