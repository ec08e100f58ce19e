"""What the predictors of ai.onnx.ml share: rows of features in, and transformed scores and labels out."""

import math
from collections.abc import Callable

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import softmax
from graphmill_engine.core.elementwise import absolute, cast, checked, exp, log, select, sigmoid, sign, sqrt
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import FLOAT32, FLOAT64, INT64, Array, Node, constant
from graphmill_engine.core.reductions import argreduce, reduce
from graphmill_engine.formats.onnx.registry import choose

_WINITZKI = 0.147
"""The constant of his approximation to the inverse of erf, by which the standard's runtimes compute PROBIT."""


def _softmax_of_nonzero(scores: Node) -> Node:
    raised = select(absolute(scores) > 1e-7, exp(scores - reduce(scores, "max", [1])), 0)
    return raised / reduce(raised, "sum", [1])


def _probit(scores: Node) -> Node:
    x = scores * 2 - 1
    logarithm = log((1 - x) * (1 + x))
    middle = logarithm / 2 + 2 / (math.pi * _WINITZKI)
    return sign(x) * sqrt(sqrt(middle * middle - logarithm / _WINITZKI) - middle) * math.sqrt(2)


TRANSFORMS: dict[str, Callable[[Node], Node]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, [1]),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
"""In the order of the numbers that TreeEnsemble has for them."""


def transformed(scores: Node, post_transform: str) -> Node:
    return choose(TRANSFORMS, post_transform, "post_transform")(scores)


def as_rows(x: Node) -> Node:
    """A matrix of float32, or of float64 if it is that already. A vector is one row."""
    sizes.require(x.rank in (1, 2), "Expected a matrix with a row for each sample, but the shape is {}.", x.shape)
    return cast(reshape(x, (1, *x.shape)) if x.rank == 1 else x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def with_width(rows: Node, width: int) -> Node:
    message = f"Expected {width} features in each row, but the shape is {{}}."
    checks = sizes.require(sizes.equal_sizes(rows.shape[1], width), message, rows.shape)
    return reshape(checked(rows, checks=checks), (rows.shape[0], width))


def both_sides(score: Node) -> Node:
    """The scores of two classes, from a column with that of the second."""
    return score * constant([-1, 1], score.dtype)


def best_label(labels: Array, scores: Node) -> Node:
    return label_at(labels, argreduce(scores, kind="max", axis=1))


def label_at(labels: Array, column: Node) -> Node:
    return gather(constant(labels), reshape(cast(column, INT64), column.shape[:1]))
