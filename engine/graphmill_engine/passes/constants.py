"""Computing at compile time what depends on constants alone."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, cast

import numpy as np

from graphmill_engine.core.calls import Body
from graphmill_engine.core.footprint import check_shape, freed_after
from graphmill_engine.core.movement import RESHAPE
from graphmill_engine.core.node import SMALL, Array, Node, constant, promised_constant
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


def _from_weights(order: Sequence[Node]) -> set[Node]:
    """Large constants, which are equal only if they are the same array, and whatever is made from them."""
    found: set[Node] = set()
    for node in order:
        if (known_count(node.shape) or 0) > SMALL if node.is_constant else not found.isdisjoint(node.needs):
            found.add(node)
    return found


class ConstantFolder:
    """Folds constants. Plans that need the same one, such as the same packed weights, share it.

    So do programs that have the same weights, as a model and its callers do. They share nothing else, since one
    constant keeps alive the whole block that it was carved from.
    """

    _shared: ClassVar[weakref.WeakValueDictionary[Node, Node]] = weakref.WeakValueDictionary()
    _lock: ClassVar = threading.Lock()

    def __init__(self) -> None:
        self._folded: weakref.WeakValueDictionary[Node, Node] = weakref.WeakValueDictionary()

    @property
    def memory(self) -> int:
        with self._lock:
            return sum(map(_bytes_of, self._folded.values()))

    def fold(self, outputs: Sequence[Node], *, later: bool = False) -> list[Node]:
        """With `later`, the values of large constants are computed when the first of them is asked for."""
        order = in_order(outputs)
        foldable = _foldable(order)
        used = [*outputs, *(need for node in order if node not in foldable for need in node.needs)]
        # Strings are Python objects, which cannot lie in a plain block of memory.
        wanted = [node for node in dict.fromkeys(used) if node in foldable and node.needs and not node.dtype.hasobject]
        with self._lock:
            found = {node: known for node in wanted if (known := self._known(node)) is not None}
        missing = [node for node in wanted if node not in found]
        computed = _Folding([node for node in missing if later and (known_count(node.shape) or 0) > SMALL]).promised()
        computed |= _Folding([node for node in missing if node not in computed]).done()
        shareable = _from_weights([node for node in order if node in foldable]) if computed else set()
        with self._lock:
            self._folded.update(found | computed)
            self._shared.update({node: value for node, value in computed.items() if node in shareable})
        return substitute(outputs, found | computed)

    def _known(self, node: Node) -> Node | None:
        own = self._folded.get(node)
        return self._shared.get(node) if own is None else own


def _bytes_of(node: Node) -> int:
    return (known_count(node.shape) or 0) * node.dtype.itemsize


def unfinished_folding(outputs: Sequence[Node]) -> list[Callable[[], None]]:
    """The calls that compute the constants which `fold` has left for later."""
    fills = dict.fromkeys(node["held"].fill for node in in_order(outputs) if node.is_constant)
    return [fill for fill in fills if isinstance(fill, _Folding) and not fill.is_done]


class _Folding:
    """The memory for some fixed nodes. Calling it computes their values there, unless that has been done."""

    def __init__(self, wanted: Sequence[Node]) -> None:
        # The largest first: their temporaries are then gone before most of the results take up any memory.
        self._order = in_order(sorted(wanted, key=_bytes_of, reverse=True))
        self._lock = threading.Lock()
        for node in wanted:
            check_shape(node.shape)
        with reservations():
            _reserve_results(wanted, self._order)
            blocks = carve(list(map(_bytes_of, wanted)), huge=True)
        self._arrays = {
            node: block.view(node.dtype).reshape(cast(tuple[int, ...], node.shape))
            for node, block in zip(wanted, blocks, strict=True)
        }

    @property
    def is_done(self) -> bool:
        return not self._arrays

    def done(self) -> dict[Node, Node]:
        """The constant for each node."""
        arrays = self._arrays
        self()
        return {node: constant(array) for node, array in arrays.items()}

    def promised(self) -> dict[Node, Node]:
        """The same, without computing them yet."""
        return {node: promised_constant(array, self) for node, array in self._arrays.items()}

    def __call__(self) -> None:
        """If it is cancelled, the next call starts again."""
        with self._lock:
            if not self.is_done:
                with reservations():
                    _reserve_results(self._arrays, self._order)
                    _compute(self._order, self._arrays)
                self._order, self._arrays = [], {}


def _reserve_results(wanted: Iterable[Node], order: Sequence[Node]) -> None:
    weights = sum(_bytes_of(node) * max(4 // node.dtype.itemsize, 1) for node in order if node.is_constant)
    release(max(_ROOM_FOR_WEIGHTS * weights - room(), 0))
    reserve(sum(map(_bytes_of, wanted)), CONSTANTS)


def _compute(order: Sequence[Node], results: Mapping[Node, Array]) -> None:
    originals = MappedPages(node.value for node in order if node.is_constant)
    originals.drop()  # Passes may have read them.
    last_uses = {need: number for number, node in enumerate(order) for need in (node, *node.needs)}
    freed = freed_after(last_uses, order)
    values: dict[Node, Array] = {}
    temporary: dict[Node, int] = {}
    for number, node in enumerate(order):
        checkpoint()
        if node in results and node.op is RESHAPE:  # Storing it makes the one copy that is needed.
            values[node], count = values[node.inputs[0]], 0
        else:
            with np.errstate(all="ignore"):
                values[node], count = apply(node, values.__getitem__)
        if count:
            originals.drop()
        if node in results:
            copy_into(results[node].reshape(np.shape(values[node])), np.asarray(values[node]))
            originals.drop()
            values[node] = results[node]
        else:
            temporary[node] = count
            reserve(count, CONSTANTS)
        for done in {need for need in (node, *node.needs) if last_uses[need] == number}:
            del values[done]
        release(sum(temporary.pop(done, 0) for done in freed[number]))
