"""Conversions between data types, and the quantised ops."""

from typing import Any

import ml_dtypes
import numpy as np

from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import nonzero
from graphmill_engine.core.elementwise import cast, is_float, maximum, minimum, rint, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import iota, replace, reshape
from graphmill_engine.core.node import BOOL, FLOAT32, FLOAT64, Array, DType, Node
from graphmill_engine.core.reductions import reduce
from graphmill_engine.errors import ModelError
from graphmill_engine.onnx.ops.products import convolve, matrix_product
from graphmill_engine.onnx.registry import one_of, op, rounded, widened
from graphmill_engine.onnx.shapes import INT32, aligned, axis_in, fitted, static_count
from graphmill_engine.onnx.tensors import dtype_of

_POWER_OF_TWO = "float8_e8m0fnu"


def _clamp(x: Node, low: float, high: float) -> Node:
    return minimum(maximum(x, low), high)


def _is_narrow_integer(dtype: DType) -> bool:
    return dtype.kind == "V" and not is_float(dtype)


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    fraction, exponent = np.frexp(np.abs(x))
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = np.where(x == 0, -1, np.where(np.isinf(x), 255, exponent + rounds_up + 126))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.where(np.isnan(x), 255, code).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def convert(x: Node, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Node:
    if x.dtype == dtype:
        return x
    # numpy converts the types of ml_dtypes only to and from its own.
    x = cast(x, INT32) if _is_narrow_integer(x.dtype) else widened(x)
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
            largest = float(ml_dtypes.finfo(dtype).max)
            x = _clamp(x, -largest, largest)
    return rounded(x, dtype)


@op("Cast")
def cast_to(x: Node, *, to: int, **rounding: Any) -> Node:
    return convert(x, dtype_of(to), **rounding)


@op("CastLike")
def cast_like(x: Node, like: Node, **rounding: Any) -> Node:
    return convert(x, like.dtype, **rounding)


def _view(x: Array, dtype_name: str) -> Array:
    return x.view(np.uint8) != 0 if dtype_name == "bool" else x.view(dtype_name)


@op("BitCast")
def reinterpret(x: Node, *, to: int) -> Node:
    dtype = dtype_of(to)
    if _bits(dtype) != _bits(x.dtype):
        raise ModelError(f"Expected a type as wide as {x.dtype}, but got {dtype}.")
    return host(_view, dtype, x.shape, x, dtype_name=dtype.name)


def _bits(dtype: DType) -> int:
    return 8 if dtype == BOOL else int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)


def _spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point for the whole tensor, for each index of an axis, or for each block along it."""
    if static_count(parameter) == 1:
        return reshape(parameter, ())
    axis = axis_in(axis, x.rank)
    if block_size > 0:
        return fitted(gather(parameter, iota(size=x.shape[axis]) // block_size, axis), x.shape)
    (count,) = parameter.shape
    return fitted(reshape(parameter, replace((1,) * x.rank, axis, count)), x.shape)


def _round_to(scaled: Node, zero_point: Node | None, dtype: DType, saturate: int = 1) -> Node:
    scaled = widened(scaled) if is_float(dtype) else rint(widened(scaled))
    if dtype.itemsize > 2:
        scaled = cast(scaled, FLOAT64)
    if zero_point is not None:
        scaled = scaled + convert(zero_point, scaled.dtype)
    if not is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        scaled = _clamp(scaled, limits.min, limits.max)
    return convert(scaled, dtype, saturate)


@op("QuantizeLinear")
def quantize(
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    dtype = (
        zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else np.dtype("uint8")
    )
    working = dtype_of(precision) if precision else scale.dtype
    if not is_float(working) or working.itemsize == 1:
        working = FLOAT32
    scaled = convert(x, working) / _spread(convert(scale, working), x, axis, block_size)
    offset = None if zero_point is None else _spread(convert(zero_point, FLOAT32), x, axis, block_size)
    return _round_to(scaled, offset, dtype, saturate)


@op("DequantizeLinear")
def dequantize(
    x: Node, scale: Node, zero_point: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    real = convert(x, FLOAT32)
    if zero_point is not None:
        real = real - _spread(convert(zero_point, FLOAT32), x, axis, block_size)
    real = real * _spread(convert(scale, FLOAT32), x, axis, block_size)
    return convert(real, dtype_of(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def quantize_dynamically(x: Node) -> list[Node]:
    """The standard's function divides by zero when all of `x` is zero."""
    low = minimum(reshape(reduce(x, "min", range(x.rank)), ()), 0)
    high = maximum(reshape(reduce(x, "max", range(x.rank)), ()), 0)
    scale = select(high > low, (high - low) / 255, 1)
    zero_point = _round_to(-low / scale, None, np.dtype("uint8"))
    return [quantize(x, scale, zero_point), scale, zero_point]


def _exact_type(terms: Any) -> DType:
    """The float type that holds every partial sum of this many products of centred 8-bit values.

    Float products are exact within it, and far faster than the integer ones that the back ends have.
    """
    return FLOAT32 if isinstance(terms, int) and terms * 255 * 255 <= 2**24 else FLOAT64


def _per_line(parameter: Node, x: Node, axis: int) -> Node:
    """A matrix's scale or zero point, which may be a vector with an element for each row or column."""
    return _spread(parameter, x, axis) if parameter.rank < 2 else parameter


def _centred(x: Node, zero_point: Node | None, axis: int, dtype: DType) -> Node:
    if zero_point is None:
        return convert(x, dtype)
    x, zero_point = aligned(convert(x, dtype), _per_line(convert(zero_point, dtype), x, axis))
    return x - zero_point


def _centred_product(a: Node, b: Node, a_zero_point: Node | None, b_zero_point: Node | None) -> Node:
    dtype = _exact_type(a.shape[-1])
    return matrix_product(_centred(a, a_zero_point, -2, dtype), _centred(b, b_zero_point, -1, dtype))


@op("MatMulInteger")
def integer_product(a: Node, b: Node, a_zero_point: Node | None = None, b_zero_point: Node | None = None) -> Node:
    return cast(_centred_product(a, b, a_zero_point, b_zero_point), INT32)


@op("QLinearMatMul")
def quantized_product(
    a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, y_scale: Node, y_zero: Node
) -> Node:
    product = cast(_centred_product(a, b, a_zero, b_zero), FLOAT32)
    a_scale, b_scale, y_scale, offset, product = aligned(
        _per_line(widened(a_scale), a, -2),
        _per_line(widened(b_scale), b, -1),
        _per_line(widened(y_scale), product, -2),
        _per_line(convert(y_zero, FLOAT32), product, -2),
        product,
    )
    return _round_to(product * (a_scale * b_scale / y_scale), offset, y_zero.dtype)


@op("ConvInteger")
def integer_convolution(
    x: Node, weights: Node, x_zero_point: Node | None = None, w_zero_point: Node | None = None, **geometry: Any
) -> Node:
    count = static_count(weights)
    dtype = _exact_type(count and count // weights.shape[0])
    centred = _centred(x, x_zero_point, 1, dtype), _centred(weights, w_zero_point, 0, dtype)
    return cast(convolve(*centred, **geometry), INT32)


@op("QLinearConv")
def quantized_convolution(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weights: Node,
    w_scale: Node,
    w_zero: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
    **geometry: Any,
) -> Node:
    sums = integer_convolution(x, weights, x_zero, w_zero, **geometry)
    if bias is not None:
        sums = sums + _spread(bias, sums, 1)
    scale = reshape(x_scale, ()) * _spread(w_scale, sums, 1) / reshape(y_scale, ())
    return _round_to(cast(sums, FLOAT32) * scale, reshape(y_zero, ()), y_zero.dtype)
