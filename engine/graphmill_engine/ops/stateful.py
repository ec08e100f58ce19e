"""Ops that hand state to the next evaluation: the random ones, and Assign."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import block_size, spans
from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.elementwise import cast, stop_gradient
from graphmill_engine.core.indexing import gather, one_hot
from graphmill_engine.core.movement import broadcast, full, reshape
from graphmill_engine.core.node import FLOAT32, FLOAT64, INT64, Array, DType, Node, Shape, show_shape
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Function
from graphmill_engine.ops.attributes import (
    BOOLEAN,
    COUNTS,
    DATA_TYPE,
    NUMBER,
    POSITIVE,
    REQUIRED,
    UNSIGNED_64,
    Attribute,
    choice,
    integer,
    list_of,
)
from graphmill_engine.ops.declarations import Call, declare, seed_of
from graphmill_engine.ops.operands import floating, require_static
from graphmill_engine.ops.random_streams import Stream, drawn_in_blocks
from graphmill_engine.ops.sequences import minibatch_columns
from graphmill_engine.support.budget import reservations, reserve
from graphmill_engine.support.errors import InputError, ModelError

_LARGEST_OFFSET = 2**62
_MOST_TRIES = 1 << 20
_ESTIMATING_RUNS = 10
_RANDOM_STATE = (
    Attribute("rngSeed", UNSIGNED_64, None, "The seed of the node's stream. By default, a checksum of its uid."),
    Attribute("rngOffset", integer(0, _LARGEST_OFFSET), 0, "How many numbers of the stream have been used."),
)

_DISTRIBUTIONS: dict[str, tuple[tuple[float, ...], Callable[..., Array]]] = {
    "uniform": ((0, 1), lambda stream, count, low, high: low + stream.uniform(count) * (high - low)),
    "normal": ((0, 1), lambda stream, count, mean, deviation: mean + stream.normal(count) * deviation),
    "gumbel": ((0, 1), lambda stream, count, mode, scale: mode - scale * np.log(-np.log1p(-stream.uniform(count)))),
    "bernoulli": ((0.5,), lambda stream, count, chance: stream.uniform(count) > 1 - chance),
}
"""Each one's default arguments, and how it draws."""


def _run(offset: Array, *operands: Array, draw: Callable[..., Array], seed: int, **settings: Any) -> tuple[Array, int]:
    if not 0 <= int(offset) <= _LARGEST_OFFSET:
        raise InputError(f"Expected an rngOffset from 0 to {_LARGEST_OFFSET}, but got {int(offset)}.")
    stream = Stream(seed, int(offset))
    return draw(stream, *operands, **settings), stream.offset


def _drawn(call: Call, draw: Callable[..., Array], dtype: Any, shape: Shape, *operands: Node, **settings: Any) -> Node:
    """`draw(stream, *operands, **settings)`, from the node's own stream."""
    state = call.lowering.add_state("rngOffset", call.function.outputs[0], np.array(call["rngOffset"], INT64))
    found = host_call(_run, state.current, *operands, draw=draw, seed=seed_of(call.function), **settings)
    state.update = result(found, 1, INT64, ())
    return stop_gradient(result(found, 0, dtype, shape))


def _fill(stream: Stream, kind: str, arguments: tuple[float, ...], extent: tuple[int, ...], stored_as: DType) -> Array:
    values = drawn_in_blocks(lambda count: _DISTRIBUTIONS[kind][1](stream, count, *arguments), extent, stored_as)
    if kind == "normal" and values.size % 2:
        stream.normal(1)  # CNTK always draws an even number.
    return values


def _filled(call: Call, like: Tensor, dtype: Any, kind: str, arguments: tuple[float, ...]) -> Node:
    shape, settings = like.node.shape, {"kind": kind, "arguments": arguments, "stored_as": np.dtype(dtype)}
    if like.sequence is None:
        return _drawn(call, _fill, dtype, shape, extent=shape, **settings)
    columns, count = minibatch_columns(like.sequence.packing)
    shape = (count, *like.sample_shape)
    return gather(_drawn(call, _fill, dtype, shape, extent=shape, **settings), columns)


@declare(
    "RandomDistribution",
    "like?",
    "Random numbers, new for each evaluation, in the operand's shape and dynamic axes or else in newShape.",
    Attribute("randomDistributionType", choice(*_DISTRIBUTIONS), REQUIRED, "The distribution."),
    Attribute(
        "randomDistributionArgs",
        list_of(NUMBER),
        None,
        "(low, high), (mean, deviation) or (location, scale), by default (0, 1); or Bernoulli's (mean), 0.5.",
    ),
    Attribute("newShape", COUNTS, None, "The shape, if there is no operand."),
    Attribute("newDataType", DATA_TYPE, None, "The data type: by default the operand's, or float32."),
    *_RANDOM_STATE,
    layout_operands=[0],
)
def _random_distribution(call: Call, like: Tensor | None = None) -> Tensor:
    kind = call["randomDistributionType"]
    defaults = _DISTRIBUTIONS[kind][0]
    if len(arguments := call["randomDistributionArgs"] or defaults) != len(defaults):
        raise ModelError(f"Expected {len(defaults)} randomDistributionArgs for {kind!r}, but got {len(arguments)}.")
    if like is None and call["newShape"] is None:
        raise ModelError("Expected an operand or the attribute 'newShape', but got neither.")
    like = like or Tensor(full(call["newShape"], 0, FLOAT32))
    return like.holding(_filled(call, like, call["newDataType"] or floating(like).dtype, kind, arguments))


@declare(
    "Dropout",
    "x",
    "x itself. In training, each element is 0 by chance, and the rest are scaled to keep the mean.",
    Attribute("dropoutRate", NUMBER, 0.0, "The chance of a 0, from 0 to below 1."),
    *_RANDOM_STATE,
)
def _dropout(call: Call, x: Tensor) -> Tensor:
    if not 0 <= (rate := call["dropoutRate"]) < 1:
        raise ModelError(f"Expected a dropoutRate from 0 to below 1, but got {rate}.")
    if not call.lowering.mode.training or not rate:
        return x
    node = floating(x)
    kept = _filled(call, x, node.dtype, "bernoulli", (1 - rate,))
    return x.holding(node * (kept * (1 / (1 - rate))))


def _sample(stream: Stream, weights: Array, count: int, repeats: bool) -> Array:
    reserve(len(weights) * (FLOAT64.itemsize + 1), "the chances of the classes")
    totals = weights.astype(FLOAT64)
    totals.cumsum(out=totals)
    if not (weights >= 0).all() or not 0 < totals[-1:].sum() < math.inf:
        raise InputError("Sampling weights must be finite, not negative, and not all 0.")
    if repeats:
        return drawn_in_blocks(lambda count: totals.searchsorted(stream.uniform(count) * totals[-1]), [count], INT64)
    if (possible := np.count_nonzero(weights)) < count:
        raise InputError(f"Cannot draw {count} different classes from {possible} with a positive weight.")
    return _sample_without_repeats(stream, totals, count)


def _sample_without_repeats(stream: Stream, totals: Array, count: int) -> Array:
    """The first `count` different classes that come up. `totals` are the running sums of their weights."""
    reserve(count * INT64.itemsize, "the classes that are drawn")
    chosen, found, seen = np.empty(count, INT64), 0, np.zeros(len(totals), bool)
    most = max(_MOST_TRIES, 64 * count)
    for tries in spans(most, min(2 * count + 256, block_size())):
        classes = totals.searchsorted(stream.peek_uniform(tries.stop - tries.start) * totals[-1])
        firsts = np.sort(np.unique(classes, return_index=True)[1])
        firsts = firsts[~seen[classes[firsts]]][: count - found]
        chosen[found : found + len(firsts)], seen[classes] = classes[firsts], True
        found += len(firsts)
        if found == count:
            stream.skip(int(firsts[-1]) + 1)
            return chosen
        stream.skip(len(classes))
    raise InputError(f"The weights are too uneven: {most:,} draws gave only {found} different classes.")


def _inclusion(stream: Stream, weights: Array, count: int, repeats: bool) -> Array:
    start, total = stream.offset, weights.sum(dtype=FLOAT64)
    for _ in range(0 if repeats else _ESTIMATING_RUNS):
        with reservations():
            _sample(stream, weights, count, repeats)
    tries, stream.offset = (stream.offset - start) / _ESTIMATING_RUNS, start  # Every evaluation gives one estimate.
    reserve(weights.nbytes, "the frequencies of the classes")
    frequencies = np.empty(len(weights), weights.dtype)
    for span in spans(len(weights)):
        chances = weights[span] / total
        frequencies[span] = chances * count if repeats else -np.expm1(tries * np.log1p(-chances))
    return frequencies


_SAMPLING = (
    Attribute("numSamples", POSITIVE, REQUIRED, "How many classes are drawn."),
    Attribute("allowDuplicates", BOOLEAN, False, "Whether a class may be drawn again."),
    *_RANDOM_STATE,
)


def _class_weights(weights: Tensor) -> Node:
    require_static(weights, "weights")
    return reshape(floating(weights), (sizes.product(weights.sample_shape),))


@declare("RandomSample", "weights", "A one-hot row for each class drawn, with chances as the weights.", *_SAMPLING)
def _random_sample(call: Call, weights: Tensor) -> Tensor:
    node, count = _class_weights(weights), call["numSamples"]
    classes = _drawn(call, _sample, INT64, (count,), node, count=count, repeats=call["allowDuplicates"])
    rows = cast(one_hot(classes, node.shape[0], 1), node.dtype)
    call.lowering.notes["one-hot indices", rows] = classes
    return Tensor(rows)


@declare(
    "RandomSampleInclusionFrequency",
    "weights",
    "How often RandomSample is expected to draw each class. Without duplicates, this is estimated from ten runs.",
    *_SAMPLING,
)
def _inclusion_frequency(call: Call, weights: Tensor) -> Tensor:
    node, settings = _class_weights(weights), {"count": call["numSamples"], "repeats": call["allowDuplicates"]}
    return Tensor(_drawn(call, _inclusion, node.dtype, node.shape, node, **settings))


def _make_assignable(lowering: Lowering, function: Function) -> None:
    """Every reader of the target must see state in place of a constant."""
    target = function.operands[0]
    if target and target.kind in ("parameter", "constant") and ("assigned", target) not in lowering.notes:
        state = lowering.add_state("assigned", target, lowering.initial_value(target))
        lowering.notes["assigned", target] = state
        lowering.bind(target, lowering.probe(target, Tensor(state.current)))


@declare(
    "Assign",
    "target value",
    "The value, which also becomes that of the target, a parameter or constant, once this evaluation has ended.",
    prepare=_make_assignable,
)
def _assign(call: Call, target: Tensor, value: Tensor) -> Tensor:
    if (state := call.lowering.notes.get(("assigned", call.function.operands[0]))) is None:
        raise ModelError("Expected its first operand to be a parameter or a constant.")
    if len(shape := require_static(value, "value").shape) > target.node.rank:
        raise ModelError(
            f"Cannot assign a value of shape {show_shape(shape)} to one of {show_shape(target.node.shape)}."
        )
    assigned = broadcast(cast(value.node, target.node.dtype), target.node.shape)
    if state.writer:
        state = replace(state)
        call.lowering.states.append(state)
    state.update, state.writer = assigned, call.function
    return Tensor(assigned)
