"""Common functions, defined once in terms of the core ops. Reduced axes stay, with size 1."""

from collections.abc import Sequence

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import (
    absolute,
    cast,
    equal,
    exp,
    is_float,
    log,
    maximum,
    select,
    sqrt,
    stop_gradient,
)
from graphmill_engine.core.movement import reshape, transpose
from graphmill_engine.core.node import BOOL, FLOAT64, STRING, Node, Size, as_node
from graphmill_engine.core.reductions import argreduce, reduce
from graphmill_engine.support.errors import ModelError


def relu(x: Node) -> Node:
    return maximum(x, 0)


def nonzero(x: Node) -> Node:
    if x.dtype == STRING:
        raise ModelError("Expected numbers or booleans, but got strings.")
    return x if x.dtype == BOOL else ~equal(x, 0)


def number(size: Size, like: Node) -> Node:
    """A size, in the dtype of `like`."""
    return cast(as_node(size), like.dtype)


def as_float(x: Node) -> Node:
    return x if is_float(x.dtype) else cast(x, FLOAT64)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return reduce(x, "sum", axes) / number(sizes.product(x.shape[axis] for axis in set(axes)), x)


def finite_or_zero(x: Node) -> Node:
    return select(absolute(x) < np.inf, x, 0)


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    top = stop_gradient(finite_or_zero(reduce(x, "max", axes)))
    return log(reduce(exp(x - top), "sum", axes)) + top


def softmax(x: Node, axes: Sequence[int]) -> Node:
    raised = exp(x - stop_gradient(reduce(x, "max", axes)))
    return raised * (1 / reduce(raised, "sum", axes))


def log_softmax(x: Node, axes: Sequence[int]) -> Node:
    shifted = x - stop_gradient(reduce(x, "max", axes))
    return shifted - log(reduce(exp(shifted), "sum", axes))


def standardize(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    """`(x - mean) / sqrt(variance + epsilon)`."""
    centred = x - mean(x, axes)
    return centred * (1 / sqrt(mean(centred * centred, axes) + epsilon))


def flat_argreduce(x: Node, kind: str, axes: Sequence[int]) -> Node:
    """The index of the first max or min over several axes, counted in row-major order over those axes."""
    axes = sorted(set(axes))
    if len(axes) == 1:
        return argreduce(x, kind=kind, axis=axes[0])
    kept = [axis for axis in range(x.rank) if axis not in axes]
    merged = (*(x.shape[axis] for axis in kept), sizes.product(x.shape[axis] for axis in axes))
    found = argreduce(reshape(transpose(x, kept + axes), merged), kind=kind, axis=len(kept))
    return reshape(found, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
