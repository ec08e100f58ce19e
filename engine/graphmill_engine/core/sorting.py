"""A stable sort that can be cancelled: numpy sorts short runs, and those are merged a block at a time."""

import math
from typing import Any

import numpy as np

from graphmill_engine.core.blocks import block_size, blocks, spans
from graphmill_engine.core.node import INT64, Array
from graphmill_engine.support.budget import checkpoint, require_room, reservations, reserve

_PURPOSE = "the places that a sort finds"


def ascending(x: Array, count: int | None = None, xp: Any = np) -> Array:
    """Along the last axis, the places of the `count` least elements, or of all. NaN is last. It reserves the result."""
    *lines, length = x.shape
    count = length if count is None else count
    if 0 < x.nbytes <= block_size(xp):
        return _sort_at_once(xp, x, count)
    reserve(math.prod(lines) * count * INT64.itemsize, _PURPOSE)
    run = _run_length(xp, x, count)
    if 0 < x.size <= run:
        return _sort_at_once(xp, x, count)
    if not lines and count:
        return _sort_long_line(xp, x, count)
    places = xp.empty((*lines, count), INT64)
    for block in blocks(lines, run // length) if count else ():
        if length <= run:
            places[block] = _sort_at_once(xp, x[block], count)
        else:
            with reservations():
                reserve(count * INT64.itemsize, _PURPOSE)
                places[block] = _sort_long_line(xp, x[tuple(span.start for span in block)], count)
    return places


def inverted(order: Array) -> Array:
    """For each place, where it comes in `order`, which lists every place once. The caller reserves the result."""
    ranks = np.empty_like(order)
    for span in spans(len(order)):
        ranks[order[span]] = np.arange(span.start, span.stop)
    return ranks


def _run_length(xp: Any, x: Array, count: int) -> int:
    """How many elements are sorted at once: fewer of long strings, and more when most are only passed over."""
    usual = max(2 * block_size(xp) * 8 // max(int(x.itemsize), 8), 2)
    return 4 * usual if _selects(xp, x, count, min(usual, x.shape[-1])) else usual


def _selects(xp: Any, x: Array, count: int, length: int) -> bool:
    """Whether so few of a line are wanted that it pays to pick them out before sorting."""
    return xp is np and 0 < 16 * count <= length and x.dtype.kind in "fiu"


def _sort_at_once(xp: Any, x: Array, count: int) -> Array:
    length = x.shape[-1]
    if not _selects(xp, x, count, length):
        return xp.ascontiguousarray(xp.argsort(x, -1, kind="stable")[..., :count], INT64)
    # Only what is not above a row's `count`-th value needs sorting.
    rows = x.reshape(-1, length)
    bounds = np.partition(rows, count - 1)[:, count - 1 : count]
    wanted = ~(rows > bounds)
    require_room(int(np.count_nonzero(wanted)) * 5 * INT64.itemsize, _PURPOSE)  # Ties can make them many.
    owners, places = np.divmod(np.flatnonzero(wanted), length)
    places = places[np.lexsort((rows[owners, places], owners))]
    chosen = places[owners.searchsorted(np.arange(len(rows)))[:, None] + np.arange(count)]
    return chosen.reshape(*x.shape[:-1], count)


def _sort_long_line(xp: Any, line: Array, count: int) -> Array:
    run = _run_length(xp, line, count)

    def least(start: int, stop: int) -> Array:
        """It recurses no deeper than a length has bits."""
        if stop - start <= run:
            checkpoint()
            return _sort_at_once(xp, line[start:stop], min(count, stop - start)) + start
        middle = (start + stop) // 2
        return _merge(xp, line, least(start, middle), least(middle, stop), count)

    # Each level of the recursion holds one half's places while it works on the other half.
    levels = (len(line) // run).bit_length()
    with reservations():
        reserve(min(len(line), (levels + 1) * count) * INT64.itemsize, _PURPOSE)
        return least(0, len(line))


def _merge(xp: Any, line: Array, early: Array, late: Array, count: int) -> Array:
    """The first `count` of two sorted lists of places. Of equal elements, those in `early` come first."""
    merged = xp.empty(min(count, len(early) + len(late)), INT64)
    step = _run_length(xp, line, len(line)) // 2
    for start in range(0, len(merged), step):
        checkpoint()
        # The next `step` of the result are among the next `step` of each list.
        heads = xp.concatenate([early[:step], late[:step]])
        order = xp.argsort(line[heads], kind="stable")[: min(step, len(merged) - start)]
        merged[start : start + step] = heads[order]
        from_early = int((order < min(step, len(early))).sum())
        early, late = early[from_early:], late[len(order) - from_early :]
    return merged
