"""Computing at compile time what depends on constants alone."""

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from graphmill_engine.buffers import carve
from graphmill_engine.core.calls import Body
from graphmill_engine.core.node import SEVERAL, Array, Node, constant
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.walk import apply, in_order, substitute, users_of

_FREE_ELEMENTS = 1 << 16
_MOST_GROWTH = 16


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

    def fold(self, outputs: Sequence[Node], check: Callable[[], None]) -> list[Node]:
        """`check` is called between kernels, and may raise."""
        order = in_order(outputs)
        foldable = _foldable(order)
        used = [*outputs, *(need for node in order if node not in foldable for need in node.needs)]
        wanted = [node for node in dict.fromkeys(used) if node in foldable and node.needs and node.dtype != SEVERAL]
        with self._lock:
            found = {node: known for node in wanted if (known := self._folded.get(node)) is not None}
        computed = _compute([node for node in wanted if node not in found], check)
        with self._lock:
            self._folded.update(computed)
        return substitute(outputs, found | computed)


def _compute(wanted: Sequence[Node], check: Callable[[], None]) -> dict[Node, Node]:
    order = in_order(wanted)
    users = users_of(order)
    counts = [(known_count(node.shape) or 0) * node.dtype.itemsize for node in wanted]
    memory = dict(zip(wanted, carve(counts, huge=True), strict=True))
    values: dict[Node, Array] = {}
    results = {}
    with np.errstate(all="ignore"):
        for node in order:
            check()
            values[node] = apply(node, np, values.__getitem__)
            if node in memory:
                array = memory[node].view(node.dtype).reshape(np.shape(values[node]))
                array[...] = values[node]
                results[node] = constant(array)
            for done in {need for need in node.needs if users[need][-1] is node}:
                del values[done]
            if not users[node]:
                del values[node]
    return results
