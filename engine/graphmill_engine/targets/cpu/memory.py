"""Memory for compiled kernels: scratch buffers shared by liveness, and arrays for results."""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

import numpy as np

from graphmill_engine.compiler.plan import bytes_of
from graphmill_engine.core import sizes
from graphmill_engine.core.node import Array, DType, Node, Shape, Size, Type
from graphmill_engine.support.buffers import carve, lay_out

_USUAL_SIZE = 8
"""What a run-time size is taken to be when buffers are matched with each other."""
_RECYCLED_BYTES = 1 << 17
_PAGE = 4096
_BYTES = np.dtype(np.uint8)
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_void_p.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, ten times faster: numpy's ABI puts the pointer right after the object's header."""
    return _pointer_at(id(array) + _DATA_OFFSET).value or 0


def share_buffers(spans: Mapping[Node, tuple[int, int]], shapes: Mapping[Node, Shape]) -> list[list[Node]]:
    """Groups of buffers that can use the same memory, given the first and last row at which each is alive."""
    groups: list[list[Node]] = []
    capacity: list[int] = []
    ending: list[tuple[int, int]] = []
    free: list[int] = []
    for node in sorted(spans, key=spans.__getitem__):
        first, last = spans[node]
        while ending and ending[0][0] < first:
            free.append(heappop(ending)[1])
        needed = bytes_of(Type(node.dtype, shapes[node]), lambda size: _USUAL_SIZE)
        if free:
            # The smallest that is large enough, else the largest; of equals, the one still in the cache.
            chosen = min(
                reversed(free[-64:]), key=lambda group: (capacity[group] < needed, abs(capacity[group] - needed))
            )
            free.remove(chosen)
        else:
            chosen = len(groups)
            groups.append([])
            capacity.append(0)
        groups[chosen].append(node)
        capacity[chosen] = max(capacity[chosen], needed)
        heappush(ending, (last, chosen))
    return groups


def share_within_shapes(spans: Mapping[Node, tuple[int, int]], shapes: Mapping[Node, Shape]) -> list[list[Node]]:
    """Groups whose buffers all have one size.

    Threads divide such buffers alike, so each part of the memory stays in one core's cache. Between cores on different
    dies, taking over another's lines is slow enough to cost a small network a sixth of its time.
    """
    by_size: defaultdict[tuple[int, Size], dict[Node, tuple[int, int]]] = defaultdict(dict)
    for node, span in spans.items():
        by_size[node.dtype.itemsize, sizes.product(shapes[node])][node] = span
    return [group for alike in by_size.values() for group in share_buffers(alike, shapes)]


class Allocator:
    """Where one run's memory comes from."""

    def __init__(self) -> None:
        self._arena = np.empty(0, _BYTES)
        self._results: dict[int, Array] = {}

    @property
    def held_bytes(self) -> int:
        return self._arena.nbytes + sum(block.nbytes for block in list(self._results.values()))

    def scratch(self, counts: Sequence[int]) -> list[int]:
        """The addresses of buffers of so many bytes, valid until the next call."""
        offsets = lay_out(counts)
        if not offsets[-1] <= self._arena.nbytes <= max(4 * offsets[-1], 1 << 25):
            self._arena = np.empty(0, _BYTES)  # Let go of the old one first.
            (self._arena,) = carve(offsets[-1:])
        return [address_of(self._arena) + offset for offset in offsets[:-1]]

    def result(self, number: int, shape: tuple[int, ...], dtype: DType, count: int) -> Array:
        """An array for the caller. A large one reuses the last run's memory, if the caller has let go of that.

        Fresh pages cost more to fault in than most kernels take to fill them.
        """
        if count < _RECYCLED_BYTES:
            return np.empty(shape, dtype)
        block = self._results.pop(number, None)
        # Views keep their owner alive, so any that is left shows in its count of references.
        if block is None or sys.getrefcount(block) > _UNSHARED or not count <= block.nbytes - _PAGE <= 2 * count:
            block = None
            block = np.empty(count + _PAGE, _BYTES)
        self._results[number] = block
        # Large inputs start just past a page's edge, and a load waits for a recent store to the same place in any page.
        return np.ndarray(shape, dtype, block, (_PAGE // 2 - address_of(block)) % _PAGE)

    operand = staticmethod(np.ascontiguousarray)
    """An array that a kernel will read, as it must lie in memory."""


def _references_to_a_local() -> int:
    block = np.empty(1)
    return sys.getrefcount(block)


_UNSHARED = _references_to_a_local()
