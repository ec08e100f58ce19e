"""CNTK's ten reductions over static and dynamic axes, for nodes of a graph, and with L2 for requests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import as_float, finite_or_zero, flat_argreduce, nonzero, number
from graphmill_engine.core.elementwise import (
    absolute,
    cast,
    checked,
    equal,
    exp,
    is_float,
    log,
    select,
    sqrt,
    stop_gradient,
)
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import drop_axes, expand_axes, full, positions, reshape
from graphmill_engine.core.node import BOOL, FLOAT32, FLOAT64, INT64, Node, Size, constant
from graphmill_engine.core.reductions import COMBINERS, identity_of, reduce
from graphmill_engine.core.sequences import Packing, per_row
from graphmill_engine.core.tensor import SequenceAxis, Tensor
from graphmill_engine.support.errors import InputError, listing, suggestion

REDUCTIONS = ("Sum", "LogSum", "Mean", "Max", "Min", "Prod", "All", "Any", "Argmax", "Argmin")
REQUEST_REDUCTIONS = (*REDUCTIONS, "L2", "TopK")
NAMED_AXES = ("batch", "sequence", "static", "all")


@dataclass(frozen=True)
class _Segments:
    """Rows that are reduced in groups: each row's group, the number of groups, and each row's place in its group."""

    owners: Node
    count: Size
    places: Node


@dataclass(frozen=True)
class _Span:
    """What is reduced: some axes of a node, and perhaps its rows in groups."""

    axes: Sequence[int]
    segments: _Segments | None
    kept: Node | None = None
    """Booleans that broadcast to the node, and are false for the elements that are left out."""

    def combine(self, x: Node, kind: str) -> Node:
        if self.kept is not None:
            x = select(self.kept, x, constant(identity_of(kind, x.dtype), x.dtype))
        x = reduce(x, kind, self.axes)
        if self.segments is None:
            return x
        start = full((self.segments.count, *x.shape[1:]), identity_of(kind, x.dtype), x.dtype)
        return scatter(start, self.segments.owners, x, 0, COMBINERS[kind])

    def spread(self, reduced: Node) -> Node:
        return reduced if self.segments is None else gather(reduced, self.segments.owners)

    def count(self, x: Node) -> Node:
        if self.kept is not None:
            counted = {*self.axes, *([0] if self.segments else [])}
            shape = [x.shape[axis] if axis in counted else size for axis, size in enumerate(self.kept.shape)]
            return cast(self.combine(full(shape, 1, INT64), "sum"), x.dtype)
        within = number(sizes.product(x.shape[axis] for axis in self.axes), x)
        if self.segments is None:
            return within
        return _Span((), self.segments).combine(per_row(full(x.shape[:1], 1, x.dtype), x.rank), "sum") * within

    def first_extreme(self, x: Node, kind: str) -> Node:
        if self.segments is None and self.kept is None:
            return flat_argreduce(x, kind, self.axes)
        place = per_row(self.segments.places, x.rank) if self.segments else constant(0, INT64)
        for axis in self.axes:
            place = place * x.shape[axis] + positions(x.shape, axis)
        extreme = equal(x, self.spread(self.combine(x, kind))) | ~equal(x, x)
        nowhere = np.iinfo(INT64).max
        first = self.combine(select(extreme, place, nowhere), "min")
        return first if self.kept is None else select(equal(first, nowhere), -1, first)


def _apply(op: str, x: Node, span: _Span) -> Node:
    if op in ("All", "Any"):
        return cast(span.combine(cast(nonzero(x), np.int32), "min" if op == "All" else "max") > 0, BOOL)
    if op in ("Argmax", "Argmin"):
        return span.first_extreme(x, op.removeprefix("Arg"))
    if op == "L2":
        wide = cast(x, FLOAT64)  # Squares overflow and underflow long before the norm does.
        return cast(sqrt(span.combine(wide * wide, "sum")), as_float(x).dtype)
    if op in ("Mean", "LogSum"):
        x = as_float(x)
        # A sum or a count may overflow a narrow float although the result fits.
        wide = cast(x, FLOAT32) if x.dtype.itemsize < 4 else x
        if op == "Mean":
            return cast(span.combine(wide, "sum") / span.count(wide), x.dtype)
        top = stop_gradient(finite_or_zero(span.combine(wide, "max")))
        return cast(log(span.combine(exp(wide - span.spread(top)), "sum")) + top, x.dtype)
    if op in ("Sum", "Prod") and not is_float(x.dtype):
        return _whole_total(x, op.lower(), span)
    return span.combine(x, op.lower())


def _whole_total(x: Node, kind: str, span: _Span) -> Node:
    """The sum or product of integers, in 64 bits. One that does not fit is an error."""
    total = span.combine(x if x.dtype.itemsize == 8 else cast(x, INT64), kind)
    if kind == "sum" and x.dtype.itemsize < 4:
        return total
    # Wrapping moves a total by a multiple of 2**64, which rounding in floats does not come near.
    estimate = span.combine(cast(x, FLOAT64), kind)
    wrapped = absolute(estimate - cast(total, FLOAT64)) >= 2.0**63
    message = f"The {'sum' if kind == 'sum' else 'product'} does not fit in {total.dtype}."
    return checked(total, checks=sizes.require(~wrapped, message))


def select_axes(tensor: Tensor, axes: Sequence[int | str]) -> tuple[list[int], bool, bool]:
    """The node's static axes to reduce, and whether the batch and the sequence axis go."""
    rank = len(tensor.sample_shape)
    static: set[int] = set()
    for axis in axes:
        if isinstance(axis, int):
            if not -rank <= axis < rank:
                raise InputError(f"There is no axis {axis} in a sample with {rank} axes.")
            static.add(axis % rank)
        elif axis not in NAMED_AXES:
            hint = suggestion(axis, NAMED_AXES)
            raise InputError(f"Expected an integer axis or one of {listing(NAMED_AXES)}, but got {axis!r}.{hint}")
        elif axis in ("static", "all"):
            static.update(range(rank))
        elif not (tensor.batched if axis == "batch" else tensor.sequence):
            raise InputError(f"The value has no {axis} axis to reduce.")
    batch = tensor.batched and ("batch" in axes or "all" in axes)
    sequence = tensor.sequence is not None and ("sequence" in axes or "all" in axes)
    return sorted(axis + tensor.batched for axis in static), batch, sequence


def reduce_tensor(tensor: Tensor, op: str, axes: Sequence[int | str], keep: bool, kept: Node | None = None) -> Tensor:
    """Reduce over integer axes of the sample and named axes. With `keep`, each reduced axis stays with size 1.

    Argmax and Argmin count in row-major order over the reduced axes. The batch axis of sequences, alone, is
    reduced step by step, over the sequences that are long enough. Where `kept`, of the node's rank, is false,
    elements are left out.
    """
    if op not in (*REDUCTIONS, "L2"):
        raise InputError(f"Expected one of {listing(REDUCTIONS)}, but got {op!r}.{suggestion(op, REDUCTIONS)}")
    static, batch, sequence = select_axes(tensor, axes)
    packing = tensor.sequence.packing if tensor.sequence else None
    all_rows = batch and (sequence or packing is None)
    segments = None
    if packing and sequence and not batch:
        segments = _Segments(packing.owners, packing.batch, packing.steps)
    elif packing and batch and not sequence:
        longest = sizes.larger(reshape(reduce(packing.lengths, "max", [0]), ()), 0)
        segments = _Segments(packing.steps, longest, packing.owners)
    reduced = [0, *static] if all_rows else static
    node = _apply(op, tensor.node, _Span(reduced, segments, kept))
    if not keep:
        node = drop_axes(node, reduced)
    if batch:
        return Tensor(expand_axes(node, [0]) if keep and packing else node)
    if not sequence:
        return tensor.holding(node)
    if not keep:
        return Tensor(node, batched=True)
    single = Packing.of(full(node.shape[:1], 1, INT64), node.shape[0])
    return Tensor(reshape(node, (single.rows, *node.shape[1:])), True, SequenceAxis("sequence:reduced", single))
