"""Weights of a few bits with a scale for each block of a column, found by their structure.

They are `(values - zero points) * scales`, with the summed axis split into blocks, and then merged again. MatMulNBits
and a DequantizeLinear with a block size both come to that. A target that has no kernel for them folds them to floats.
"""

from typing import NamedTuple

from graphmill_engine.compiler.operands import bounds
from graphmill_engine.compiler.quantisation import dequantised
from graphmill_engine.core.bits import pack_bits
from graphmill_engine.core.elementwise import CAST, cast, is_float, subtract
from graphmill_engine.core.movement import RESHAPE, SLICE, TRANSPOSE, broadcast, reshape, transpose
from graphmill_engine.core.node import INT16, UINT8, Node, constant
from graphmill_engine.core.sizes import known_count


class BlockWeights(NamedTuple):
    bits: int
    block: int
    packed: Node
    """(columns, blocks, bytes): unsigned values, as `core.bits` packs them. They may run on past the summed axis."""
    zero_points: Node
    """uint8: (columns, blocks, 1), or one number."""
    scales: Node
    """float32: (columns, blocks, 1)."""


def _without_exact_casts(levels: Node) -> Node:
    while levels.op is CAST and not is_float(levels.inputs[0].dtype) and levels.inputs[0].dtype.kind in "iu":
        if bounds(levels) != bounds(levels.inputs[0]):
            break
        levels = levels.inputs[0]
    return levels


def _in_blocks(weights: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The value with three axes that a matrix is merged from, and their order as (columns, blocks, block)."""
    is_turned = False
    while weights.op in (TRANSPOSE, SLICE, CAST) and weights.rank == 2:
        if weights.op is SLICE and (any(weights["starts"]) or set(weights["steps"]) != {1}):
            return None
        if weights.op is CAST and not (is_float(weights.dtype) and weights.dtype.itemsize > 1):
            return None
        is_turned ^= weights.op is TRANSPOSE
        weights = weights.inputs[0]
    if weights.op is not RESHAPE or weights.rank != 2 or (split := weights.inputs[0]).rank != 3:
        return None
    order = (0, 1, 2) if is_turned else (2, 0, 1)
    return (split, order) if split.shape[order[0]] == weights.shape[0 if is_turned else 1] else None


def block_weights(weights: Node) -> BlockWeights | None:
    """For a product's right operand."""
    if not weights.fixed or not known_count(weights.shape) or not (merged := _in_blocks(weights)):
        return None
    split, order = merged
    if not (found := dequantised(split)):
        return None
    columns, blocks, block = (split.shape[axis] for axis in order)
    levels = _without_exact_casts(found.levels)
    values, zero_points = levels.inputs if levels.op is subtract else (levels, constant(0, levels.dtype))
    values = _without_exact_casts(values)
    if not isinstance(block, int) or block % 8 or columns != weights.shape[1] or values.shape != split.shape:
        return None
    if any(x.rank not in (0, 3) or (x.rank and x.shape[order[2]] != 1) for x in (found.scale, zero_points)):
        return None
    (low, high), (least_zero, greatest_zero) = bounds(values), bounds(zero_points)
    if least_zero < low or max(high, greatest_zero) - low > 255:
        return None
    bits = next(bits for bits in (2, 4, 8) if high - low < 2**bits)

    def unsigned(x: Node) -> Node:
        return cast(cast(x, INT16) - low if low else x, UINT8)

    def for_each_block(x: Node) -> Node:
        return broadcast(transpose(x, order) if x.rank else x, (columns, blocks, 1))

    is_one = set(zero_points.shape) <= {1}
    zero_points = unsigned(reshape(zero_points, ()) if is_one else for_each_block(zero_points))
    packed = pack_bits(transpose(unsigned(values), order), bits)
    return BlockWeights(bits, block, packed, zero_points, for_each_block(found.scale))
