"""Values of a few bits, packed into bytes along the last axis with the lowest bits first."""

import numpy as np

from graphmill_engine.core.elementwise import bitwise_and, right_shift
from graphmill_engine.core.movement import RESHAPE, expand_axes, reshape, slice_axis
from graphmill_engine.core.node import UINT8, Node, constant


def unpack_bits(packed: Node, bits: int) -> Node:
    if bits == 8:
        return packed
    shifted = right_shift(expand_axes(packed, [packed.rank]), constant(np.arange(0, 8, bits), UINT8))
    return reshape(bitwise_and(shifted, 2**bits - 1), (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


def pack_bits(values: Node, bits: int) -> Node:
    """The inverse, for uint8 values that fit. Of values that were only just unpacked, it gives their own bytes."""
    together = 8 // bits
    shape = (*values.shape[:-1], values.shape[-1] // together)
    if values.op is RESHAPE and (masked := values.inputs[0]).op is bitwise_and and masked.inputs[0].op is right_shift:
        source = masked.inputs[0].inputs[0]
        if source.shape == (*shape, 1) and unpack_bits(packed := reshape(source, shape), bits) is values:
            return packed
    parts = [slice_axis(values, values.rank - 1, place, shape[-1], together) for place in range(together)]
    return sum((part * (1 << place * bits) for place, part in enumerate(parts[1:], 1)), parts[0])
