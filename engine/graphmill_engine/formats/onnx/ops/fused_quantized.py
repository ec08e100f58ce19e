"""ONNX Runtime's quantised ops that rearrange or recur, around the products of `quantized`."""

from collections.abc import Sequence
from typing import Any

from graphmill_engine.core.elementwise import cast, maximum, minimum, select
from graphmill_engine.core.movement import drop_axes, move_axis, positions, reshape, slice_axis, swap_last_axes
from graphmill_engine.core.node import INT64, Node
from graphmill_engine.core.reductions import reduce
from graphmill_engine.formats.onnx.broadcasting import aligned
from graphmill_engine.formats.onnx.ops.layers import max_pool
from graphmill_engine.formats.onnx.ops.quantized import (
    dequantize,
    quantize,
    quantize_dynamically,
    quantized_convolution,
    scaled_integer_product,
)
from graphmill_engine.formats.onnx.ops.recurrent import Cell, run_long_short_term
from graphmill_engine.formats.onnx.registry import MICROSOFT, BooleanTensor, FloatTensor, IntegerTensor, op
from graphmill_engine.formats.onnx.scope import Scope


@op("QLinearWhere", domain=MICROSOFT)
def quantized_where(
    condition: BooleanTensor,
    x: IntegerTensor,
    x_scale: FloatTensor,
    x_zero: IntegerTensor,
    y: IntegerTensor,
    y_scale: FloatTensor,
    y_zero: IntegerTensor,
    z_scale: FloatTensor,
    z_zero: IntegerTensor,
) -> Node:
    chosen = select(*aligned(condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero)))
    return quantize(chosen, z_scale, z_zero)


@op("QLinearConv", domain=MICROSOFT)
def quantized_convolution_in_either_order(
    x: IntegerTensor,
    x_scale: FloatTensor,
    x_zero: IntegerTensor,
    weights: IntegerTensor,
    w_scale: FloatTensor,
    w_zero: IntegerTensor,
    y_scale: FloatTensor,
    y_zero: IntegerTensor,
    bias: IntegerTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    channels = -1 if channels_last else 1
    geometry: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    operands = move_axis(x, channels, 1), x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero, bias
    return move_axis(quantized_convolution(*operands, group=group, auto_pad=auto_pad, **geometry), 1, channels)


@op("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(
    x: Node,
    *,
    scope: Scope,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    geometry = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    (y,) = max_pool(
        move_axis(x, -1, 1), storage_order=0, scope=scope, auto_pad=auto_pad, ceil_mode=ceil_mode, **geometry
    )
    return move_axis(y, 1, -1)


def _quantize_rows(x: Node) -> list[Node]:
    """As `quantize_dynamically`, with a scale and a zero point for each row of a matrix."""
    low, high = minimum(reduce(x, "min", [1]), 0), maximum(reduce(x, "max", [1]), 0)
    scale = select(high > low, (high - low) / 255, 1)
    zero_point = quantize(-low, drop_axes(scale, [1]), axis=0)
    return [quantize(x, drop_axes(scale, [1]), drop_axes(zero_point, [1]), axis=0), scale, zero_point]


@op("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamically_quantized_long_short_term(
    x: FloatTensor,
    input_weights: IntegerTensor,
    weights: IntegerTensor,
    bias: FloatTensor | None,
    sequence_lens: IntegerTensor | None,
    initial_h: FloatTensor | None,
    initial_c: FloatTensor | None,
    peepholes: FloatTensor | None,
    input_weight_scale: FloatTensor,
    input_weight_zero: IntegerTensor,
    weight_scale: FloatTensor,
    weight_zero: IntegerTensor,
    *,
    scope: Scope,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Node]:
    """The input has one scale. The state has one for each sequence, since a recurrence treats each alone."""
    reached = x
    if sequence_lens is not None:
        longest = reshape(reduce(cast(sequence_lens, INT64), "max", [0]), ())
        reached = select(positions(x.shape, 0) < longest, x, 0)
    _, x_scale, x_zero = quantize_dynamically(reached)

    def product(cell: Cell, rows: Sequence[Node], matrix: Node, scales: Node, zero_points: Node) -> Node:
        levels, scale, zero = rows
        own_scale, own_zero = (drop_axes(slice_axis(each, 0, cell.direction, 1), [0]) for each in (scales, zero_points))
        return scaled_integer_product(levels, swap_last_axes(matrix), scale, own_scale, zero, own_zero)

    def gate_sums(cell: Cell, hidden: Node) -> Node:
        rows = quantize(cell.rows, x_scale, x_zero), x_scale, x_zero
        from_input = cell.biased(product(cell, rows, cell.input_weights, input_weight_scale, input_weight_zero))
        return from_input + product(cell, _quantize_rows(hidden), cell.weights, weight_scale, weight_zero)

    matrices = swap_last_axes(input_weights), swap_last_axes(weights)
    return run_long_short_term(
        gate_sums,
        [x, *matrices, bias, sequence_lens, initial_h, initial_c, peepholes],
        scope=scope,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
