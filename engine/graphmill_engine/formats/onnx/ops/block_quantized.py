"""ONNX Runtime's ops on weights of a few bits, which have a scale for each block of them.

The weights are unpacked by core ops and not at load, so that a target can keep them narrow.
"""

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.bits import unpack_bits
from graphmill_engine.core.elementwise import cast, checked, is_float, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import (
    broadcast,
    drop_axes,
    expand_axes,
    replace,
    reshape,
    slice_axis,
    swap_last_axes,
)
from graphmill_engine.core.node import FLOAT32, INT8, INT16, INT64, UINT8, Node, Size, as_node, constant
from graphmill_engine.core.products import matmul
from graphmill_engine.formats.onnx.ops.casts import convert
from graphmill_engine.formats.onnx.ops.indexing import flat
from graphmill_engine.formats.onnx.ops.products import matrix_product
from graphmill_engine.formats.onnx.registry import (
    MICROSOFT,
    FloatTensor,
    IntegerTensor,
    choose,
    one_of,
    op,
    precision_of,
    refuse,
    unrounded,
    widened,
)
from graphmill_engine.formats.onnx.shapes import axis_in, known, shaped
from graphmill_engine.support.errors import ModelError

_INT8_ACCURACY = 4
"""The `accuracy_level` at which the activations may be quantised too."""
_FLOAT4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NORMAL_FLOAT4 = [
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]
_CODES = {0: [*_FLOAT4, *(-size for size in _FLOAT4)], 1: _NORMAL_FLOAT4}
"""What each code of MatMulBnb4 stands for, by its `quant_type`."""


def _unpacked(packed: Node, bits: int) -> Node:
    """The values that bytes hold along their last axis, lowest bits first."""
    if packed.dtype != UINT8:
        raise ModelError(f"Expected packed values to be uint8, but got {packed.dtype}.")
    return unpack_bits(packed, bits)


def _arranged(x: Node, name: str, *shape: Size) -> Node:
    """Older files have these operands flat."""
    fits = sizes.equal_sizes(sizes.product(x.shape), sizes.product(shape))
    checks = sizes.require(fits, f"Expected {name} to have the shape {{}}, but got {{}}.", shape, x.shape)
    return reshape(checked(x, checks=checks), shape)


def _check_block_size(block_size: int) -> None:
    if block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"Expected block_size to be a power of two from 16 up, but got {block_size}.")


def _zero_points(given: Node | None, bits: int, columns: int, blocks: int) -> Node:
    """One for each block of each column."""
    if given is None:
        return constant(2 ** (bits - 1), UINT8)
    if is_float(given.dtype):
        return _arranged(widened(given), "zero_points", columns, blocks, 1)
    packed = _arranged(given, "zero_points", columns, sizes.ceiling_divide(blocks * bits, 8))
    return expand_axes(slice_axis(_unpacked(packed, bits), 1, 0, blocks), [2])


def _dequantized(values: Node, zero_points: Node, scales: Node, bits: int) -> Node:
    if is_float(zero_points.dtype):
        return (cast(values, FLOAT32) - zero_points) * scales
    signed = INT16 if bits == 8 else INT8
    levels = cast(values, signed) - cast(zero_points, signed)
    if bits == 8 and not zero_points.shape:  # About the middle, which is the default, bytes fit in int8.
        levels = cast(levels, INT8)
    return cast(levels, FLOAT32) * scales


def _keeps_order(groups: Node, block_size: int) -> bool:
    found = known(groups)
    return found is not None and np.array_equal(found, np.arange(found.size) // block_size)


@op("MatMulNBits", domain=MICROSOFT)
def block_quantized_product(
    a: FloatTensor,
    b: IntegerTensor,
    scales: FloatTensor,
    zero_points: Node | None = None,
    g_idx: IntegerTensor | None = None,
    bias: FloatTensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    """`b` has a row of blocks for each of the N columns. `g_idx` gives each of the K rows another block's scale."""
    refuse(weight_prepacked=weight_prepacked)
    one_of((2, 4, 8), bits, "bits")
    one_of(range(5), accuracy_level, "accuracy_level")
    _check_block_size(block_size)
    blocks = -(-K // block_size)
    values = _unpacked(_arranged(b, "B", N, blocks, block_size * bits // 8), bits)
    scales = _arranged(widened(scales), "scales", N, blocks, 1)
    offsets = _zero_points(zero_points, bits, N, blocks)
    if g_idx is None or _keeps_order(g_idx, block_size):
        weights = reshape(_dequantized(values, offsets, scales, bits), (N, blocks * block_size))
        weights = slice_axis(weights, 1, 0, K)
    else:
        groups = slice_axis(cast(g_idx, INT64), 0, 0, K)
        values = slice_axis(reshape(values, (N, blocks * block_size, 1)), 1, 0, K)
        offsets = gather(offsets, groups, 1) if offsets.shape else offsets
        weights = drop_axes(_dequantized(values, offsets, gather(scales, groups, 1), bits), [2])
    rows = expand_axes(unrounded(a), [0]) if a.rank == 1 else unrounded(a)
    precision = {"precision": INT8} if accuracy_level == _INT8_ACCURACY else precision_of(a)
    y = reshape(matmul(rows, swap_last_axes(weights), **precision), (*a.shape[:-1], N))
    return cast(y if bias is None else y + shaped(unrounded(bias), "bias", N), a.dtype)


def _for_each_value(per_block: Node, axis: int, block_size: Size, count: Size) -> Node:
    """Each block's scale or zero point, repeated for the `count` values along an axis."""
    apart = expand_axes(per_block, [axis + 1])
    repeated = broadcast(apart, replace(apart.shape, axis + 1, block_size))
    joined = reshape(repeated, replace(per_block.shape, axis, per_block.shape[axis] * block_size))
    return slice_axis(joined, axis, 0, count)


@op("MatMulBnb4", domain=MICROSOFT)
def coded_product(
    a: FloatTensor,
    b: IntegerTensor,
    absmax: FloatTensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Node:
    """Each weight is a code of four bits, two to a byte and the high one first. Blocks run on from row to row."""
    refuse(training_mode=training_mode)
    one_of((1,), transB, "transB")  # The other serves only for training.
    _check_block_size(block_size)
    meanings, count = constant(choose(_CODES, quant_type, "quant_type"), FLOAT32), N * K
    pairs = reshape(_unpacked(_arranged(b, "B", (count + 1) // 2), 4), ((count + 1) // 2, 2))
    codes = slice_axis(flat(slice_axis(pairs, 1, 1, 2, -1)), 0, 0, count)
    scales = _for_each_value(_arranged(widened(absmax), "absmax", -(-count // block_size)), 0, block_size, count)
    weights = reshape(gather(meanings, cast(codes, INT64)) * scales, (N, K))
    return matrix_product(a, swap_last_axes(weights))


@op("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Node,
    indices: IntegerTensor,
    scales: FloatTensor,
    zero_points: IntegerTensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """Only the rows that are asked for are unpacked. An index outside the table gives zeros."""
    gather_axis, quantize_axis = axis_in(gather_axis, data.rank), axis_in(quantize_axis, data.rank)
    is_packed, last = data.dtype == UINT8, data.rank - 1
    shape = data.shape
    if is_packed:
        one_of((2, 4, 8), bits, "bits")
        if bits < 8 and (gather_axis == last or quantize_axis != last):
            raise ModelError("Expected packed bytes to be quantised along their last axis, and gathered along another.")
        shape = replace(shape, last, shape[last] * (8 // bits))
    if block_size or not is_float(data.dtype):
        _check_block_size(block_size)
    block = block_size or shape[quantize_axis]
    per_block = replace(shape, quantize_axis, sizes.ceiling_divide(shape[quantize_axis], block))
    if is_float(data.dtype):
        refuse(zero_points=zero_points)
        scales = broadcast(scales, per_block)

    count, indices = as_node(shape[gather_axis]), cast(indices, INT64)
    indices = select(indices < 0, indices + count, indices)
    inside = (indices >= 0) & (indices < count)
    indices = select(inside, indices, 0)

    def chosen(table: Node, places: Node) -> Node:
        rows = gather(table, places, gather_axis)
        return convert(_unpacked(rows, bits) if table.dtype == UINT8 else rows, FLOAT32)

    def spread(table: Node) -> Node:
        if quantize_axis == gather_axis:
            return chosen(table, indices // as_node(block))
        axis = quantize_axis + (indices.rank - 1 if quantize_axis > gather_axis else 0)
        return _for_each_value(chosen(table, indices), axis, block, shape[quantize_axis])

    levels = chosen(data, indices)
    if zero_points is not None:
        stored = replace(per_block, last, sizes.ceiling_divide(per_block[last] * bits, 8)) if is_packed else per_block
        if zero_points.dtype != data.dtype:
            raise ModelError(f"Expected zero_points to be {data.dtype} like the data, but got {zero_points.dtype}.")
        levels = levels - spread(shaped(zero_points, "zero_points", *stored))
    elif is_packed:
        levels = levels - 2 ** (bits - 1)
    y = levels * spread(shaped(scales, "scales", *per_block))
    inside = reshape(inside, (*indices.shape, *[1] * (last - gather_axis)))
    return cast(select(inside, y, 0), scales.dtype)
