"""Ops that change a value's dynamic axes."""

from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.elementwise import cast, checked, equal, maximum, minimum, select
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import broadcast, full, iota, reshape
from graphmill_engine.core.node import INT64, Array, Node, as_node, show_shape
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sequences import Packing, check_lengths
from graphmill_engine.core.tensor import SequenceAxis, Tensor
from graphmill_engine.ops.attributes import BOOLEAN, INTEGER, NUMBER, TEXT, Attribute, Kind
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import (
    along,
    as_indices,
    floating,
    outside_loops,
    packing_of,
    per_entry,
    reshape_samples,
    spread,
)
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import InputError, ModelError


def _parse_dynamic_axes(value: Any) -> tuple[str, ...]:
    axes = tuple(value) if isinstance(value, list | tuple) else ()
    if axes[:1] != ("batch",) or len(axes) > 2:
        raise ValueError
    if not all(isinstance(axis, str) and axis.partition(":")[0] == "sequence" for axis in axes[1:]):
        raise ValueError
    return axes


_DYNAMIC_AXES = Kind(
    '["batch"] or ["batch", "sequence:<name>"]',
    {"type": "array", "items": {"type": "string", "pattern": "^(batch|sequence(:.*)?)$"}, "minItems": 1, "maxItems": 2},
    _parse_dynamic_axes,
)


def new_sequence(call: Call, lengths: Node, rows: Any = None) -> SequenceAxis:
    """The sequence axis that a node makes. Nodes that compute the same lengths share the packing."""
    named: tuple[str, ...] = call["newDynamicAxes"] or ()
    name = named[1] if len(named) > 1 else f"sequence:{call['sequenceAxis'] or ''}{call.function.uid}"
    rows = reshape(reduce(lengths, "sum", [0]), ()) if rows is None else rows
    packing = call.lowering.notes.setdefault(("packing", lengths), Packing.of(lengths, rows))
    return SequenceAxis(name, packing)


def _lay_out(lengths: Array, rows: int) -> tuple[Array, int]:
    reserve((3 * rows + 8 * len(lengths)) * INT64.itemsize, "the layout of a minibatch")
    check_lengths(lengths, rows)
    longest = int(lengths.max(initial=0))
    lanes, begins, used = np.arange(len(lengths)), np.zeros_like(lengths), np.zeros_like(lengths)
    if (lengths != longest).any():
        for index, length in enumerate(lengths):
            checkpoint()
            lane = lanes[index] = (used <= longest - length).argmax()
            begins[index], used[lane] = used[lane], used[lane] + length
    width = int(lanes.max(initial=-1)) + 1
    times = np.arange(rows) + (begins - (lengths.cumsum() - lengths)).repeat(lengths)
    return times * width + lanes.repeat(lengths), longest * width


def minibatch_columns(packing: Packing) -> tuple[Node, Node]:
    """Each row's column in CNTK's own minibatch, and the number of columns, gaps included.

    That is ordered by time. Each sequence goes into the first lane that has room for it, as long as the longest.
    """
    found = host_call(_lay_out, packing.lengths, rows=packing.rows)
    return result(found, 0, INT64, (packing.rows,)), result(found, 1, INT64, ())


def _scalars(x: Tensor, what: str) -> Node:
    """A vector, from a value with one number in each sample."""
    if not x.batched or sizes.equal_sizes(sizes.product(x.sample_shape), 1) is False:
        shape = show_shape(x.sample_shape)
        raise ModelError(f"Expected its {what} to have one number for each sample, but got the shape {shape}.")
    return reshape_samples(x, ())


@per_sequence
def _repeat_steps(condition: Array, lengths: Array, single: bool) -> tuple[Array, Array]:
    """The steps that Where yields, and how many for each sequence."""
    reserve((4 * len(condition) + 5 * len(lengths)) * INT64.itemsize, "the counts of a Where")
    check_lengths(lengths, len(condition))
    if not np.isfinite(condition).all():
        raise InputError("The condition of a Where must be finite.")
    ends = lengths.cumsum()
    starts, counts = ends - lengths, condition.astype(np.float64)
    if (counts % 1).any() or (counts < 0).any():
        for start, end in zip(starts, ends, strict=True):
            checkpoint()
            reached = np.maximum.accumulate(np.ceil(condition[start:end].cumsum()).clip(0))
            counts[start:end] = np.diff(reached, prepend=0)
    reserve(int(np.fmin(counts.sum(), 2.0**63)) * INT64.itemsize, "a Where's result")  # The sum may have overflowed.
    counts = counts.astype(INT64)
    totals = np.concatenate([[0], counts.cumsum()])
    found = totals[ends] - totals[starts]
    if single and (found != 1).any():
        raise InputError(f"Expected to pick one step of each sequence, but found {found[found != 1][0]} in one.")
    return (np.arange(len(counts)) - starts.repeat(lengths)).repeat(counts), found


def _at_least_steps(packing: Packing, count: int) -> Node:
    """The lengths, checked."""
    checks = sizes.require(packing.lengths >= count, "Expected sequences of at least {} steps.", count)
    return checked(packing.lengths, checks=checks)


@declare(
    "Where",
    "condition",
    "The indices of the steps whose condition is 1. Any other value is a count of repeats, and fractions accumulate.",
    Attribute("newDynamicAxes", _DYNAMIC_AXES, None, "The result's axes. With the batch alone, one step is picked."),
    Attribute("newSequenceAxisLengthScalingFactor", INTEGER, None, "CNTK's record of the new lengths.", inert=True),
    Attribute("newSequenceAxisLengthAdditiveFactor", INTEGER, None, "CNTK's record of the new lengths.", inert=True),
)
def _where(call: Call, condition: Tensor) -> Tensor:
    outside_loops(condition)
    packing, flags = packing_of(condition), _scalars(condition.holding(floating(condition)), "condition")
    single = call["newDynamicAxes"] == ("batch",)
    sequence = None
    if single and (last := call.lowering.notes.get(("marks last step", condition.node))) is not None:
        steps = (_at_least_steps(packing, 1) - 1) * int(last)
    else:
        found = host_call(_repeat_steps, flags, packing.lengths, single=single)
        sequence = None if single else new_sequence(call, result(found, 1, INT64, (packing.batch,)))
        steps = result(found, 0, INT64, (sequence.packing.rows if sequence else packing.batch,))
    call.lowering.notes["steps of", steps, packing] = True  # So PackedIndex need not check them.
    return Tensor(cast(steps, flags.dtype), True, sequence)


@declare(
    "PackedIndex",
    "source steps",
    "Where's steps, as positions among all the steps of the source's batch.",
    layout_operands=[0],
)
def _packed_index(call: Call, source: Tensor, steps: Tensor) -> Tensor:
    outside_loops(steps)
    packing, index = packing_of(source, "source"), as_indices(_scalars(steps, "steps"))
    starts, lengths = (along(Tensor(vector, True), steps).node for vector in (packing.starts, packing.lengths))
    inside = call.lowering.notes.get(("steps of", index, packing), False)
    checks = sizes.require(inside or (index >= 0) & (index < lengths), "A step lies outside its sequence.")
    return steps.holding(cast(checked(starts + index, checks=checks), floating(steps).dtype))


@declare("GatherPacked", "source positions", "The source's steps at the positions that PackedIndex gives.")
def _gather_packed(call: Call, source: Tensor, places: Tensor) -> Tensor:
    outside_loops(source)
    packing_of(source, "source")
    return places.holding(gather(source.node, as_indices(_scalars(places, "positions"))))


@declare(
    "ScatterPacked",
    "x positions like",
    "Zeros along the axes of `like`, with x added at the positions.",
    layout_operands=[2],
)
def _scatter_packed(call: Call, x: Tensor, places: Tensor, like: Tensor) -> Tensor:
    outside_loops(x, places)
    zeros = full((packing_of(like, "third operand").rows, *x.sample_shape), 0, x.node.dtype)
    return like.holding(scatter(zeros, as_indices(_scalars(places, "positions")), spread(x, places).node))


@declare(
    "ReconcileDynamicAxis",
    "x like",
    "x on the dynamic axes of `like`. A constant, a value for each batch entry or a one-step sequence is repeated.",
    layout_operands=[1],
)
def _reconcile(call: Call, x: Tensor, like: Tensor) -> Tensor:
    if x.batched and not like.batched:
        raise ModelError("Expected its second operand to have dynamic axes, as the first has.")
    if x.sequence is None or (like.sequence and like.sequence.packing == x.sequence.packing):
        return like.holding(x.node) if x.sequence else spread(x, like)
    outside_loops(x)
    own = x.sequence.packing
    repeated = equal(own.lengths, 1)
    fits = repeated | equal(own.lengths, like.sequence.packing.lengths) if like.sequence else repeated
    checks = sizes.require(fits, "Each sequence must have one step, or as many as the one that it is laid along.")
    starts = Tensor(checked(own.starts, checks=checks), batched=True)
    if like.sequence is None:
        return like.holding(gather(x.node, per_entry(starts, like)))
    steps = select(along(Tensor(repeated, batched=True), like).node, 0, like.sequence.packing.steps)
    return like.holding(gather(x.node, along(starts, like).node + steps))


def unpack(x: Tensor, fill: float) -> tuple[Node, Node]:
    """The sequences as (batch, longest, ...), and the mask of their own steps."""
    outside_loops(x)
    packing = packing_of(x)
    longest = sizes.larger(reshape(reduce(packing.lengths, "max", [0]), ()), 0)
    lengths, starts = (reshape(vector, (packing.batch, 1)) for vector in (packing.lengths, packing.starts))
    steps = iota(size=longest)
    padded = gather(floating(x), select(steps < lengths, starts + steps, 0))
    inside = reshape(steps < lengths, (packing.batch, longest, *[1] * len(x.sample_shape)))
    return select(inside, padded, fill), steps < lengths


@declare(
    "UnpackSequence",
    "x",
    "The sequence axis as a first static axis, padded to the longest sequence of the batch; and a mask of 0 and 1.",
    Attribute("sequenceUnpackPaddingValue", NUMBER, 0.0, "The value of the padding."),
    Attribute("sequenceUnpackSuppressMaskOutput", BOOLEAN, False, "Whether to leave the mask out."),
    outputs="output mask",
    count_outputs=lambda _, attributes: 1 if attributes["sequenceUnpackSuppressMaskOutput"] else 2,
)
def _unpack_sequence(call: Call, x: Tensor) -> list[Tensor]:
    padded, mask = unpack(x, call["sequenceUnpackPaddingValue"])
    return [Tensor(padded, batched=True), Tensor(cast(mask, padded.dtype), batched=True)]


def _padded(x: Tensor) -> Node:
    if x.dynamic_axes != ("batch",) or not x.sample_shape:
        raise ModelError(
            "Expected an operand with the batch axis and a static axis to make the steps of, "
            f"but got the axes {list(x.dynamic_axes)} and the shape {show_shape(x.sample_shape)}."
        )
    return x.node


def pack(padded: Node, sequence: SequenceAxis) -> Tensor:
    """The inverse of `unpack`."""
    packing, (batch, longest, *shape) = sequence.packing, padded.shape
    checks = list(sizes.require(packing.lengths <= longest, "A sequence is longer than the {} steps given.", longest))
    sizes.unify(batch, packing.batch, checks, "Expected {} lengths, but got {}.", batch, packing.batch)
    rows = reshape(checked(padded, checks=checks), (batch * longest, *shape))
    return Tensor(gather(rows, packing.owners * longest + packing.steps), True, sequence)


@declare(
    "ToSequence",
    "x lengths?",
    "The first static axis as a new sequence axis, cut to a length for each batch entry if those are given.",
    Attribute("sequenceAxis", TEXT, None, "The start of the new axis's name."),
    Attribute("newDynamicAxes", _DYNAMIC_AXES, None, "The result's axes, which give that name in full."),
)
def _to_sequence(call: Call, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    batch, longest, *shape = _padded(x).shape
    if lengths is None:
        sequence = new_sequence(call, broadcast(as_node(longest), (batch,)), batch * longest)
        return Tensor(reshape(x.node, (sequence.packing.rows, *shape)), True, sequence)
    if lengths.sequence:
        raise ModelError("Expected one length for each batch entry, but the lengths have a sequence axis.")
    given = _scalars(spread(lengths, x), "lengths")
    wide = cast(given, "float64")
    checks = sizes.require(
        (wide >= 0) & (wide <= cast(as_node(longest), "float64")), "Expected lengths from 0 to {}.", longest
    )
    return pack(x.node, new_sequence(call, checked(as_indices(given), checks=checks)))


@declare(
    "ToSequenceLike",
    "x like",
    "The first static axis as the sequence axis of `like`, cut to its lengths.",
    layout_operands=[1],
)
def _to_sequence_like(call: Call, x: Tensor, like: Tensor) -> Tensor:
    packing_of(like, "second operand")
    assert like.sequence
    return pack(_padded(x), like.sequence)


def slice_steps(call: Call, x: Tensor, begin: int, end: int, stride: int) -> Tensor:
    """Slice along the sequence axis. A range of exactly one step drops the axis; any other is cut to fit."""
    outside_loops(x)
    packing = packing_of(x)
    if end - begin == 1:
        lengths = _at_least_steps(packing, max(end, -begin))
        return Tensor(gather(x.node, packing.starts + lengths * int(begin < 0) + begin), batched=True)
    lengths = packing.lengths
    start = maximum(lengths + begin, 0) if begin < 0 else minimum(lengths, begin)
    stop = lengths + end if end <= 0 else minimum(lengths, end)
    sequence = new_sequence(call, (maximum(stop - start, 0) + (abs(stride) - 1)) // abs(stride))
    first = packing.starts + (start if stride > 0 else stop - 1)
    rows = gather(first, sequence.packing.owners) + sequence.packing.steps * stride
    return Tensor(gather(x.node, rows), True, sequence)
