"""A test at start-up that compares each family of tuned kernels with plain CuPy, on the card itself."""

import logging
from collections.abc import Callable, Collection, Sequence

import numpy as np

from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation, Target
from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import relu, softmax
from graphmill_engine.core.elementwise import sigmoid, tanh
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import concatenate, pad, slice_axis, swap_last_axes
from graphmill_engine.core.node import FLOAT32, INT64, Array, Node, Size, constant, placeholder
from graphmill_engine.core.products import convolution
from graphmill_engine.core.reductions import argreduce, reduce
from graphmill_engine.core.sequences import Packing, Recurrence, state
from graphmill_engine.support.errors import DeviceError
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.cuda.cards import FAMILIES, Card
from graphmill_engine.targets.cuda.target import CudaTarget
from graphmill_engine.targets.numpy import NumpyTarget

log = logging.getLogger("graphmill.cuda")


class _Feeds(dict[Node, Array]):
    """Placeholders and their values."""

    def given(self, array: Array, shape: Sequence[Size] | None = None) -> Node:
        node = placeholder(array.dtype, shape or array.shape)
        self[node] = array
        return node

    def random(self, *shape: int) -> Node:
        return self.given(np.random.default_rng(len(self)).uniform(-1, 1, shape).astype(FLOAT32))


def _elementwise(feeds: _Feeds) -> list[Node]:
    x, bias = feeds.random(37, 19), feeds.random(19)
    rows = gather(x, feeds.given(np.array([5, 0, 36], INT64)))
    return [concatenate([tanh(x + bias) * sigmoid(x), rows], 0), relu(pad(swap_last_axes(x), (1, 0), (0, 2)))]


def _reduction(feeds: _Feeds) -> list[Node]:
    x, long = feeds.random(67, 300), feeds.random(40_000)
    return [softmax(x, [1]), reduce(x, "sum", [0]), argreduce(x, kind="max", axis=1), softmax(long, [0])]


def _scatter(feeds: _Feeds) -> list[Node]:
    return [scatter(feeds.random(5, 7), feeds.given(np.array([4, 0, 4, 2], INT64)), feeds.random(4, 7))]


def _product(feeds: _Feeds) -> list[Node]:
    x, stack = feeds.random(13, 17), feeds.random(3, 17, 5)
    return [x @ swap_last_axes(feeds.random(9, 17)), x @ stack, swap_last_axes(stack) @ stack]


def _convolution(feeds: _Feeds) -> list[Node]:
    """Sized for the small tile with a split sum, for both large tiles, and for the direct kernel."""
    outputs = []
    for side, channels, features, groups in (9, 16, 24, 1), (200, 2, 8, 1), (200, 2, 136, 1), (9, 4, 4, 4):
        x = pad(feeds.random(1, side, side, channels), (0, 1, 1, 0), (0, 1, 1, 0))
        weights = feeds.random(3, 3, channels // groups, features)
        outputs.append(convolution(x, weights, strides=(1, 1), dilations=(1, 1), groups=groups))
    return outputs


def _recurrence(feeds: _Feeds) -> list[Node]:
    rows = sizes.symbol()
    feeds[rows] = 9
    x = feeds.given(feeds.pop(feeds.random(9, 40)), (rows, 40))
    packing = Packing(feeds.given(np.array([2, 4, 3], INT64)), rows)
    previous = state(object(), 0, FLOAT32, (rows, 20))
    gates = x + previous @ feeds.random(20, 40)
    update = sigmoid(slice_axis(gates, 1, 0, 20)) * tanh(slice_axis(gates, 1, 20, 20))
    return [Recurrence(packing, (previous,), (constant(0, FLOAT32),), (update,), (1,)).value(update)]


def _replay(feeds: _Feeds) -> list[Node]:
    return [softmax(feeds.random(3, 17) @ feeds.random(17, 11), [1])]


_PROBES: dict[str, Callable[[_Feeds], list[Node]]] = {
    "elementwise": _elementwise,
    "reduction": _reduction,
    "scatter": _scatter,
    "product": _product,
    "convolution": _convolution,
    "recurrence": _recurrence,
    "replay": _replay,
}


def _evaluate(target: Target, family: str) -> list[Array]:
    feeds = _Feeds()
    outputs = _PROBES[family](feeds)
    plan, results = target.plan(list(feeds), outputs, Compilation()), []
    # A run is recorded the second time and replayed the third, which must see that run's own inputs.
    for factor in (1, 0.5, -1) if family == "replay" else (1,):
        arguments = [value * factor if node.dtype == FLOAT32 else value for node, value in feeds.items()]
        results += target.execute(plan, arguments, Run(Limits()))
    return results


def _fault(card: Card, family: str, disabled: Collection[str]) -> str | None:
    """What is wrong with a family, if anything."""
    try:
        expected = _evaluate(CudaTarget(card, FAMILIES), family)
    except Exception as error:
        log.warning("Plain CuPy fails on cuda:%d, so numpy checks the %s kernels: %s", card.index, family, error)
        expected = _evaluate(NumpyTarget(), family)
    try:
        found = _evaluate(CudaTarget(card, disabled), family)
    except DeviceError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for value, wanted in zip(found, expected, strict=True):
        if value.shape != wanted.shape or not np.allclose(value, wanted, 1e-4, 1e-5 * np.abs(wanted).max()):
            return "their results differ from the plain ones"
    return None


def failing_families(card: Card) -> frozenset[str]:
    """Each family is tried together with those that passed before it, so a failure is its own."""
    disabled, faults = set(FAMILIES), {}
    for family in FAMILIES:
        if fault := _fault(card, family, disabled - {family}):
            log.warning("The %s kernels are switched off on cuda:%d: %s", family, card.index, fault)
            faults[family] = fault
        else:
            disabled.remove(family)
    if "elementwise" in faults:  # If CuPy's own kernels do not run either, nothing will.
        _evaluate(CudaTarget(card, FAMILIES), "elementwise")
    card.release()
    return frozenset(faults)
