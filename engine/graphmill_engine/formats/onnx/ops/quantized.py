"""Quantised ops: the standard's, and those that ONNX Runtime's quantiser writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core.compositions import mean, softmax
from graphmill_engine.core.elementwise import add, cast, is_float, maximum, minimum, multiply, rint, select, sigmoid
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import expand_axes, iota, move_axis, replace, reshape, swap_last_axes
from graphmill_engine.core.node import FLOAT32, FLOAT64, INT32, DType, Node, constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sizes import known_count
from graphmill_engine.formats.onnx.broadcasting import aligned, fitted
from graphmill_engine.formats.onnx.ops.arithmetic import leaky_relu
from graphmill_engine.formats.onnx.ops.casts import clamp, convert, number_info
from graphmill_engine.formats.onnx.ops.convolution import convolve
from graphmill_engine.formats.onnx.ops.layers import average_pool
from graphmill_engine.formats.onnx.ops.movement import join
from graphmill_engine.formats.onnx.ops.products import matrix_product
from graphmill_engine.formats.onnx.registry import MICROSOFT, FloatTensor, op, widened
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import axis_in
from graphmill_engine.formats.onnx.tensors import dtype_of


def _spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point for the whole tensor, for each index of an axis, or for each block along it."""
    if known_count(parameter.shape) == 1:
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
        limits = number_info(dtype)
        scaled = clamp(scaled, limits.min, limits.max)
    return convert(scaled, dtype, saturate)


@op("QuantizeLinear")
@op("QuantizeLinear", domain=MICROSOFT)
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
@op("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Node, scale: Node, zero_point: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    dtype, split = dtype_of(output_dtype) if output_dtype else scale.dtype, x.shape
    if block_size > 0:  # Whole blocks get an axis of their own, by which the compiler knows them.
        axis = axis_in(axis, x.rank)
        if isinstance(size := x.shape[axis], int) and size % block_size == 0:
            split = (*x.shape[:axis], size // block_size, block_size, *x.shape[axis + 1 :])

    def spread(parameter: Node) -> Node:
        if split == x.shape or known_count(parameter.shape) == 1:
            return _spread(parameter, x, axis, block_size)
        return fitted(expand_axes(parameter, [axis + 1]), split)

    # Narrow integers are centred as integers, which is as exact, and lets the compiler multiply them as they are.
    working = INT32 if x.dtype.itemsize <= 2 and not is_float(x.dtype) else FLOAT32
    levels = convert(reshape(x, split), working)
    if zero_point is not None:
        levels = levels - spread(convert(zero_point, working))
    return convert(reshape(cast(levels, FLOAT32) * spread(convert(scale, FLOAT32)), x.shape), dtype)


@op("DynamicQuantizeLinear")
def quantize_dynamically(x: Node) -> list[Node]:
    """The standard's function divides by zero when all of `x` is zero."""
    low = minimum(reshape(reduce(x, "min", range(x.rank)), ()), 0)
    high = maximum(reshape(reduce(x, "max", range(x.rank)), ()), 0)
    scale = select(high > low, (high - low) / 255, 1)
    zero_point = _round_to(-low / scale, None, np.dtype("uint8"))
    return [quantize(x, scale, zero_point), scale, zero_point]


def _per_line(parameter: Node, x: Node, axis: int) -> Node:
    """A matrix's scale or zero point, which may be a vector with an element for each row or column."""
    return _spread(parameter, x, axis) if parameter.rank < 2 else parameter


def _centred(x: Node, zero_point: Node | None, axis: int) -> Node:
    """Less its zero point, and in the type of the sums."""
    if zero_point is None:
        return convert(x, INT32)
    x, zero_point = aligned(convert(x, INT32), _per_line(convert(zero_point, INT32), x, axis))
    return x - zero_point


@op("MatMulInteger")
def integer_product(a: Node, b: Node, a_zero_point: Node | None = None, b_zero_point: Node | None = None) -> Node:
    return matrix_product(_centred(a, a_zero_point, -2), _centred(b, b_zero_point, -1))


@op("QLinearMatMul")
def quantized_product(
    a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, y_scale: Node, y_zero: Node
) -> Node:
    product = cast(integer_product(a, b, a_zero, b_zero), FLOAT32)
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
    return convolve(_centred(x, x_zero_point, 1), _centred(weights, w_zero_point, 0), **geometry)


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


def _requantized(y: Node, scale: Node, zero_point: Node | None, like: Node) -> Node:
    return quantize(y, scale, constant(0, like.dtype) if zero_point is None else zero_point)


def _register_binary(name: str, function: Callable[[Node, Node], Node]) -> None:
    @op(name, domain=MICROSOFT)
    def lower(
        a: Node,
        a_scale: FloatTensor,
        a_zero: Node | None,
        b: Node,
        b_scale: FloatTensor,
        b_zero: Node | None,
        y_scale: FloatTensor,
        y_zero: Node | None = None,
    ) -> Node:
        y = function(*aligned(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)))
        return _requantized(y, y_scale, y_zero, a)


_register_binary("QLinearAdd", add)
_register_binary("QLinearMul", multiply)


@op("QLinearSigmoid", domain=MICROSOFT)
def quantized_sigmoid(
    x: Node, scale: FloatTensor, zero: Node | None, y_scale: FloatTensor, y_zero: Node | None = None
) -> Node:
    return _requantized(sigmoid(widened(dequantize(x, scale, zero))), y_scale, y_zero, x)


@op("QLinearLeakyRelu", domain=MICROSOFT)
def quantized_leaky_relu(
    x: Node,
    scale: FloatTensor,
    zero: Node | None,
    y_scale: FloatTensor,
    y_zero: Node | None = None,
    *,
    alpha: float = 0.01,
) -> Node:
    return _requantized(leaky_relu(dequantize(x, scale, zero), alpha), y_scale, y_zero, x)


@op("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(
    x: Node,
    scale: FloatTensor,
    zero: Node | None,
    y_scale: FloatTensor,
    y_zero: Node,
    *,
    axis: int = -1,
    opset: int = 13,
) -> Node:
    axis = axis_in(axis, x.rank)
    y = softmax(dequantize(x, scale, zero), [axis] if opset >= 13 else range(axis, x.rank))
    return quantize(y, y_scale, y_zero)


@op("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_global_average(
    x: Node, scale: FloatTensor, zero: Node, y_scale: FloatTensor, y_zero: Node, *, channels_last: int = 0
) -> Node:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(mean(dequantize(x, scale, zero), axes), y_scale, y_zero)


@op("QLinearAveragePool", domain=MICROSOFT)
def quantized_average(
    x: Node,
    scale: FloatTensor,
    zero: Node | None,
    y_scale: FloatTensor,
    y_zero: Node | None = None,
    *,
    scope: Scope,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    channels = -1 if channels_last else 1
    geometry = {"auto_pad": auto_pad, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    real = move_axis(dequantize(x, scale, zero), channels, 1)
    y = average_pool(real, ceil_mode=ceil_mode, count_include_pad=count_include_pad, scope=scope, **geometry)
    return _requantized(move_axis(y, 1, channels), y_scale, y_zero, x)


@op("QLinearConcat", domain=MICROSOFT)
def quantized_join(y_scale: FloatTensor, y_zero: Node, *triples: Node, axis: int = 0) -> Node:
    parts = [dequantize(*triple) for triple in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]
    return quantize(join(*parts, axis=axis), y_scale, y_zero)


@op("QGemm", domain=MICROSOFT)
def quantized_general_product(
    a: Node,
    a_scale: FloatTensor,
    a_zero: Node,
    b: Node,
    b_scale: FloatTensor,
    b_zero: Node,
    bias: Node | None = None,
    y_scale: Node | None = None,
    y_zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    sums = integer_product(swap_last_axes(a) if transA else a, swap_last_axes(b) if transB else b, a_zero, b_zero)
    sums = sums if bias is None else sums + fitted(bias, sums.shape)
    y = cast(sums, FLOAT32) * (reshape(a_scale, ()) * _spread(b_scale, sums, -1) * alpha)
    return y if y_scale is None else _requantized(y, y_scale, y_zero, a)


@op("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_integer_product(
    a: Node,
    b: Node,
    a_scale: FloatTensor,
    b_scale: FloatTensor,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    sums, left, right = aligned(
        cast(integer_product(a, b, a_zero, b_zero), FLOAT32), widened(a_scale), widened(b_scale)
    )
    y = sums * (left * right)
    return cast(y if bias is None else y + fitted(widened(bias), y.shape), a_scale.dtype)


@op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamically_quantized_product(
    a: Node, b: Node, b_scale: FloatTensor, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    quantized, scale, zero = quantize_dynamically(widened(a))
    return scaled_integer_product(quantized, b, scale, b_scale, zero, b_zero, bias)
