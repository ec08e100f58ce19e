"""Computing at compile time what depends on constants alone."""

import threading
import weakref
from collections.abc import Sequence
from typing import cast

import numpy as np

from graphmill_engine.core.calls import Body
from graphmill_engine.core.footprint import check_shape, freed_after
from graphmill_engine.core.movement import RESHAPE
from graphmill_engine.core.node import SEVERAL, Array, Node, constant
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.walk import CONSTANTS, apply, in_order, substitute
from graphmill_engine.support.budget import checkpoint, release, reservations, reserve, room
from graphmill_engine.support.buffers import carve, copy_into
from graphmill_engine.support.mapping import MappedPages

_FREE_ELEMENTS = 1 << 16
_MOST_GROWTH = 16
_ROOM_FOR_WEIGHTS = 5
"""Preparing weights may take this many times their size as float32, even where that is above the memory limit.

They belong to the model rather than to one request, and Winograd's form alone is four times their size.
"""


def _foldable(order: Sequence[Node]) -> set[Node]:
    """Fixed nodes, except those that would blow a few numbers up into many, and those that run a subgraph."""
    budget: dict[Node, int] = {}  # The elements of the constants behind each node, at most.
    for node in order:
        if not node.fixed or not all(need in budget for need in node.needs):
            continue
        if any(isinstance(value, Body) for value in node.attributes.values()):
            continue
        if (count := known_count(node.shape)) is not None:
            sources = count if node.is_constant else min(sum(budget[need] for need in node.needs), 1 << 28)
            if node.is_constant or count <= max(_FREE_ELEMENTS, _MOST_GROWTH * sources):
                budget[node] = sources
    return set(budget)


class ConstantFolder:
    """Folds constants. Plans that need the same one, such as the same packed weights, share it."""

    def __init__(self) -> None:
        self._folded: weakref.WeakValueDictionary[Node, Node] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def memory(self) -> int:
        with self._lock:
            return sum(node.value.nbytes for node in self._folded.values())

    def fold(self, outputs: Sequence[Node]) -> list[Node]:
        order = in_order(outputs)
        foldable = _foldable(order)
        used = [*outputs, *(need for node in order if node not in foldable for need in node.needs)]
        wanted = [node for node in dict.fromkeys(used) if node in foldable and node.needs and node.dtype != SEVERAL]
        with self._lock:
            found = {node: known for node in wanted if (known := self._folded.get(node)) is not None}
        with reservations():
            computed = _compute([node for node in wanted if node not in found])
        with self._lock:
            self._folded.update(computed)
        return substitute(outputs, found | computed)


def _bytes_of(node: Node) -> int:
    return (known_count(node.shape) or 0) * node.dtype.itemsize


def _compute(wanted: Sequence[Node]) -> dict[Node, Node]:
    # The largest first: their temporaries are then gone before most of the results take up any memory.
    order = in_order(sorted(wanted, key=_bytes_of, reverse=True))
    originals = MappedPages(node.value for node in order if node.is_constant)
    originals.drop()  # Passes may have read them.
    weights = sum(node.value.size * max(node.dtype.itemsize, 4) for node in order if node.is_constant)
    release(max(_ROOM_FOR_WEIGHTS * weights - room(), 0))
    for node in wanted:
        check_shape(node.shape)
    counts = list(map(_bytes_of, wanted))
    reserve(sum(counts), CONSTANTS)
    memory = dict(zip(wanted, carve(counts, huge=True), strict=True))
    last_uses = {need: number for number, node in enumerate(order) for need in (node, *node.needs)}
    freed = freed_after(last_uses, order)
    values: dict[Node, Array] = {}
    temporary: dict[Node, int] = {}
    results = {}
    for number, node in enumerate(order):
        checkpoint()
        if node in memory and node.op is RESHAPE:  # Storing it makes the one copy that is needed.
            values[node], count = values[node.inputs[0]], 0
        else:
            with np.errstate(all="ignore"):
                values[node], count = apply(node, values.__getitem__)
        if count:
            originals.drop()
        if node in memory:
            array = memory[node].view(node.dtype).reshape(cast(tuple[int, ...], node.shape))
            copy_into(array.reshape(np.shape(values[node])), np.asarray(values[node]))
            originals.drop()
            values[node], results[node] = array, constant(array)
        else:
            temporary[node] = count
            reserve(count, CONSTANTS)
        for done in {need for need in (node, *node.needs) if last_uses[need] == number}:
            del values[done]
        release(sum(temporary.pop(done, 0) for done in freed[number]))
    return results
