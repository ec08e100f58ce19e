"""Reductions and running totals."""

from collections.abc import Callable, Sequence

import numpy as np

from graphmill_engine.core import compositions, sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import as_float
from graphmill_engine.core.elementwise import absolute, cast, checked, equal, is_float, log, select, sqrt, with_gradient
from graphmill_engine.core.movement import pad_axis, reshape, slice_axis
from graphmill_engine.core.node import Array, Node, as_node
from graphmill_engine.core.reductions import argreduce, cumulative_sum, flip, reduce
from graphmill_engine.formats.onnx.ops.arithmetic import divide
from graphmill_engine.formats.onnx.ops.movement import axis_mask, drop_axes
from graphmill_engine.formats.onnx.registry import op, widened
from graphmill_engine.formats.onnx.shapes import Integers, axis_in, is_static, pick, size_of, sizes_of, wrapped
from graphmill_engine.support.budget import reserve

Reducer = Callable[[Node, Sequence[int]], Node]


def _mean(x: Node, axes: Sequence[int]) -> Node:
    """That of integers is rounded towards zero. It always fits their type, although their sum may not."""
    if is_float(x.dtype):
        return compositions.mean(x, axes)
    wide = cast(x, x.dtype.kind + "8")
    count = compositions.number(sizes.product(x.shape[axis] for axis in axes), wide)
    if x.dtype.itemsize < 8:
        return divide(reduce(wide, "sum", axes), count)
    # Each term is divided first, and the remainders are summed apart.
    remainders = reduce(wide % count, "sum", axes)
    floor = reduce(wide // count, "sum", axes) + remainders // count
    return floor + cast((floor < 0) & (remainders % count > 0), wide.dtype)


def euclidean_norm(x: Node, axes: Sequence[int]) -> Node:
    return sqrt(reduce(as_float(x) * as_float(x), "sum", axes))


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: reduce(absolute(x), "sum", axes),
    "ReduceL2": euclidean_norm,
    "ReduceLogSum": lambda x, axes: log(reduce(as_float(x), "sum", axes)),
    "ReduceLogSumExp": lambda x, axes: compositions.log_sum_exp(as_float(x), axes),
    "ReduceMax": lambda x, axes: reduce(x, "max", axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: reduce(x, "min", axes),
    "ReduceProd": lambda x, axes: reduce(x, "prod", axes),
    "ReduceSum": lambda x, axes: reduce(x, "sum", axes),
    "ReduceSumSquare": lambda x, axes: reduce(x * x, "sum", axes),
}


def _register_reduction(name: str, reducer: Reducer) -> None:
    @op(name, widen=True)
    def lower(x: Node, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Node:
        listed = [] if axes is None else sizes_of(axes, "axes")
        if not listed and not noop_with_empty_axes:
            listed = list(range(x.rank))
        if is_static(listed):
            fixed = sorted({axis_in(axis, x.rank) for axis in listed})
            reduced, listed = reducer(x, fixed), list(fixed)
        else:
            # Each axis becomes a kept one and a reduced one, and the run decides which of the two has size 1.
            marked = zip(axis_mask(listed, x.rank), x.shape, strict=True)
            shape = [part for named, size in marked for part in (pick(named, 1, size), pick(named, size, 1))]
            reduced = reshape(reducer(reshape(x, shape), range(1, 2 * x.rank, 2)), shape[::2])
        reduced = cast(reduced, x.dtype)
        return reduced if keepdims else drop_axes(reduced, listed)


def _register_search(name: str, kind: str) -> None:
    @op(name)
    def lower(x: Node, *, axis: int, keepdims: int, select_last_index: int = 0) -> Node:
        x, axis = widened(x), axis_in(axis, x.rank)
        if select_last_index:
            found = as_node(x.shape[axis] - 1) - argreduce(flip(x, axis), kind=kind, axis=axis)
        else:
            found = argreduce(x, kind=kind, axis=axis)
        return found if keepdims else drop_axes(found, [axis])


for _name, _reducer in _REDUCERS.items():
    _register_reduction(_name, _reducer)
_register_search("ArgMax", "max")
_register_search("ArgMin", "min")


def around_axis(x: Node, axis: Node | int) -> Node:
    """`x` with three axes: all before one that may be known only at run time, that one, and all after it."""
    given = size_of(axis, "axis")
    index = axis_in(given, x.rank) if isinstance(given, int) else wrapped(given, x.rank)
    checks = sizes.require(
        (as_node(index) >= 0) & (as_node(index) < x.rank), "There is no axis {} in {}.", given, x.shape
    )
    before = sizes.product(pick(index > other, size, 1) for other, size in enumerate(x.shape))
    size = sizes.product(pick(sizes.equal_sizes(index, other), size, 1) for other, size in enumerate(x.shape))
    after = sizes.product(pick(index < other, size, 1) for other, size in enumerate(x.shape))
    return reshape(checked(x, checks=checks), (before, size, after))


def _running(x: Node, axis: Node, exclusive: int, reverse: int, total: Callable[[Node], Node], neutral: int) -> Node:
    lines = around_axis(x, axis)
    lines = flip(lines, 1) if reverse else lines
    if exclusive:
        lines = slice_axis(pad_axis(lines, 1, 1, 0, neutral), 1, 0, lines.shape[1])
    return reshape(flip(total(lines), 1) if reverse else total(lines), x.shape)


@op("CumSum", widen=True)
def running_sum(x: Node, axis: Node, *, exclusive: int, reverse: int) -> Node:
    return _running(x, axis, exclusive, reverse, lambda lines: cumulative_sum(lines, axis=1), 0)


def _cumulative_product(lines: Array) -> Array:
    reserve(lines.nbytes, "the running products")
    return np.cumprod(lines, 1, lines.dtype)


def _products(lines: Node) -> Node:
    def of(factors: Node) -> Node:
        return host(_cumulative_product, lines.dtype, lines.shape, with_gradient(factors))

    if not is_float(lines.dtype):
        return of(lines)
    # To first order a product changes by itself times the sum of its factors' relative changes. With one factor
    # of zero it changes by the rest times that factor's change, and with more it does not change.
    zero = equal(lines, 0)
    others = select(zero, 1, lines)
    zeros = cumulative_sum(cast(zero, lines.dtype), axis=1)
    relative = cumulative_sum(others / with_gradient(others), axis=1)
    change = select(
        equal(zeros, 0), relative, select(equal(zeros, 1), cumulative_sum(select(zero, lines, 0), axis=1), 0)
    )
    return with_gradient(of(lines), with_gradient(of(others)) * change)


@op("CumProd", widen=True)
def running_product(x: Node, axis: Node, *, exclusive: int, reverse: int) -> Node:
    return _running(x, axis, exclusive, reverse, _products, 1)
