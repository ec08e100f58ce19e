"""The work behind Unique, on numpy arrays."""

import math

import numpy as np

from graphmill_engine.core.blocks import block_size, blocks, spans
from graphmill_engine.core.node import INT64, Array
from graphmill_engine.core.sorting import ascending, inverted
from graphmill_engine.support.budget import reservations, reserve
from graphmill_engine.support.errors import InputError

_PURPOSE = "the work of a Unique"
_LONGEST_STRING = 2**31 - 1


def find_distinct(x: Array, axis: int, by_value: bool) -> tuple[Array, Array, Array]:
    """Among the slices along an axis: each distinct one's first place, which one each is, and how often each comes.

    The distinct ones are in order of their values, or else of their first places.
    """
    with reservations():
        first, inverse = _group(np.moveaxis(x, axis, 0))
    reserve(inverse.nbytes + 2 * first.nbytes, _PURPOSE)
    if not by_value:
        order = ascending(first)
        first = first[order]
        ranks = inverted(order)
        for span in spans(len(inverse)):
            inverse[span] = ranks[inverse[span]]
        del ranks
    return first, inverse, np.bincount(inverse)


def _group(slices: Array) -> tuple[Array, Array]:
    """Each distinct slice's first place, in order of value, and for every slice the number of its value."""
    with reservations():
        order = ascending(slices if slices.ndim == 1 else _as_strings(slices))
    width = max(math.prod(slices.shape[1:]), 1)
    reserve(2 * order.nbytes + 3 * width * slices.itemsize, _PURPOSE)
    inverse, count, previous = np.empty_like(order), 0, order[:1]
    for span in spans(len(order), block_size() // width):
        places = np.concatenate([previous, order[span]])
        is_new = _differ_from_previous(slices[places])
        is_new[0] |= span.start == 0
        inverse[places[1:]] = count - 1 + is_new.cumsum()
        firsts, previous = places[1:][is_new], places[-1:]
        order[count : count + len(firsts)] = firsts  # That part of it has been read.
        count += len(firsts)
    reserve(count * INT64.itemsize, _PURPOSE)
    return order[:count].copy(), inverse


def _differ_from_previous(ordered: Array) -> Array:
    """As in numpy, NaNs are one value, but slices that hold one are all distinct."""
    earlier, later = ordered[:-1], ordered[1:]
    if ordered.ndim == 1:
        return (later != earlier) & ~np.isnan(earlier)
    return (later != earlier).any(tuple(range(1, ordered.ndim)))


def _as_strings(slices: Array) -> Array:
    """For each slice, a string of bytes. They sort as the slices do, element by element."""
    length = math.prod(slices.shape[1:]) * slices.itemsize
    if not slices.size:
        return np.broadcast_to(False, len(slices))
    if length > _LONGEST_STRING:
        raise InputError(f"Unique compares slices of at most {_LONGEST_STRING:,} bytes, but these have {length:,}.")
    reserve((len(slices) + 4) * length, _PURPOSE)  # Sorting copies a few.
    keys = np.empty(slices.shape, f">u{slices.itemsize}")
    for block in blocks(slices.shape):
        keys[block] = _as_unsigned(slices[block])
    return keys.reshape(-1).view(f"S{length}")


def _as_unsigned(x: Array) -> Array:
    """Unsigned integers in the same order, with NaN last and one zero."""
    unsigned = np.dtype(f"u{x.itemsize}")
    top_bit = unsigned.type(1 << (8 * x.itemsize - 1))
    if x.dtype.kind == "i":
        return x.view(unsigned) ^ top_bit
    if x.dtype.kind != "f":
        return x
    bits = np.where(np.isnan(x), np.nan, np.abs(x)).view(unsigned)
    return np.where(x < 0, top_bit - bits, top_bit + bits)
