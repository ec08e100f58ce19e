"""Linear models and support vector machines, from ai.onnx.ml."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core.blocks import block_size, spans
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import cast, exp, maximum, power, select, sigmoid, tanh
from graphmill_engine.core.node import FLOAT32, FLOAT64, Array, Node, constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.formats.onnx.ops.casts import clamp
from graphmill_engine.formats.onnx.ops.features import listed
from graphmill_engine.formats.onnx.ops.scores import as_rows, best_label, both_sides, transformed, with_width
from graphmill_engine.formats.onnx.registry import ML, one_of, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import ModelError

Floats = Sequence[float]
_LEAST_PROBABILITY = 1e-7


def _matrix(values: Floats, rows: int, name: str) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise ModelError(f"Expected the attribute {name!r} to fill {rows} rows, but it has {len(values)} values.")
    return np.reshape(values, (rows, -1))


def _affine(x: Node, coefficients: Floats, intercepts: Floats, count: int) -> Node:
    rows, weights = as_rows(x), _matrix(coefficients, count, "coefficients")
    scores = with_width(rows, weights.shape[1]) @ constant(weights.T.copy(), rows.dtype)
    return cast(scores + constant(intercepts, rows.dtype) if intercepts else scores, FLOAT32)


@op("LinearRegressor", domain=ML)
def linear_regressor(
    x: Node, *, targets: int, post_transform: str, coefficients: Floats = (), intercepts: Floats = ()
) -> Node:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@op("LinearClassifier", domain=ML)
def linear_classifier(
    x: Node, *, coefficients: Floats, post_transform: str, multi_class: int, intercepts: Floats = (), **named: Any
) -> list[Node]:
    labels = listed(named, "classlabels")
    scores = _affine(x, coefficients, intercepts, len(intercepts) or len(labels))
    scores = both_sides(scores) if (len(intercepts), len(labels)) == (1, 2) else scores
    return [best_label(labels, scores), transformed(scores, post_transform)]


def _similarities(x: Node, vectors: Array, kernel_type: str, kernel_params: Floats) -> Node:
    """The kernel's value for each row and support vector."""
    one_of(("LINEAR", "POLY", "RBF", "SIGMOID"), kernel_type, "kernel_type")
    gamma, offset, degree = kernel_params or (0, 0, 0)
    # A distance from a product is a difference of large numbers, of which float32 would leave too few digits.
    rows = cast(with_width(as_rows(x), vectors.shape[1]), FLOAT64)
    products = rows @ constant(vectors.T.copy(), FLOAT64)
    if kernel_type == "RBF":
        lengths = reduce(rows * rows, "sum", [1]) + constant(np.square(vectors).sum(1), FLOAT64)
        return exp(maximum(lengths - products * 2, 0) * -gamma)
    if kernel_type == "POLY":
        return power(products * gamma + offset, degree)
    return tanh(products * gamma + offset) if kernel_type == "SIGMOID" else products


@op("SVMRegressor", domain=ML)
def svm_regressor(
    x: Node,
    *,
    kernel_type: str,
    post_transform: str,
    n_supports: int,
    one_class: int,
    kernel_params: Floats = (),
    support_vectors: Floats = (),
    coefficients: Floats = (),
    rho: Floats = (),
) -> Node:
    if n_supports:
        x = _similarities(x, _matrix(support_vectors, n_supports, "support_vectors"), kernel_type, kernel_params)
    score = _affine(x, coefficients, rho[:1], 1)
    return select(score > 0, constant(1, FLOAT32), -1) if one_class else transformed(score, post_transform)


@per_sequence
def couple_pairs(pairs: Array, *, classes: int) -> Array:
    """Each class's probability, from those of the first class in each pair: Wu, Lin and Weng's second method."""
    reserve(len(pairs) * classes * 8 + 32 * classes**2, "the probabilities of classes")
    found = np.full((len(pairs), classes), 1 / classes)
    first, second = np.triu_indices(classes, 1)
    for span in spans(len(pairs), block_size() // classes**2):
        wins = np.zeros((span.stop - span.start, classes, classes))
        wins[:, first, second], wins[:, second, first] = pairs[span], 1 - pairs[span]
        form = -wins * wins.transpose(0, 2, 1)
        form[:, range(classes), range(classes)] = np.square(wins).sum(1)
        _minimise(form, found[span])
    return found


def _minimise(form: Array, shares: Array) -> None:
    """Move each row of shares to the least of its quadratic form. It stops as early as libsvm, to give the same."""
    classes = shares.shape[1]
    for _ in range(max(100, classes)):
        slopes = (form * shares[:, None]).sum(2)
        moving = np.abs(slopes - (slopes * shares).sum(1, keepdims=True)).max(1) >= 0.005 / classes
        if not moving.any():
            return
        for index in range(classes):
            checkpoint()
            slopes = (form * shares[:, None]).sum(2)
            step = np.where(moving, ((slopes * shares).sum(1) - slopes[:, index]) / form[:, index, index], 0)
            shares[:, index] += step
            shares /= 1 + step[:, None]


@op("SVMClassifier", domain=ML)
def svm_classifier(
    x: Node,
    *,
    scope: Scope,
    kernel_type: str,
    post_transform: str,
    kernel_params: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    coefficients: Floats = (),
    rho: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    **named: Any,
) -> list[Node]:
    labels = listed(named, "classlabels")
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        scores = _affine(x, coefficients, rho[:1], classes)
        return [best_label(labels, scores), transformed(scores, post_transform)]
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0 or len(rho) != classes * (classes - 1) // 2:
        raise ModelError(f"Expected 'vectors_per_class' for each of {classes} classes, and 'rho' for each pair.")
    similarities = _similarities(x, _matrix(support_vectors, count, "support_vectors"), kernel_type, kernel_params)
    scope.lowering.limits.check("memory", 8 * len(rho) * (count + classes), "The size in bytes of an SVM's weights")
    duals, ends = _matrix(coefficients, classes - 1, "coefficients"), np.cumsum([0, *vectors_per_class])
    weights, swings = np.zeros((count, len(rho))), np.zeros((len(rho), classes), FLOAT32)
    for pair, (first, second) in enumerate(combinations(range(classes), 2)):
        for own, row in (first, second - 1), (second, first):
            weights[ends[own] : ends[own + 1], pair] = duals[row, ends[own] : ends[own + 1]]
        swings[pair, [first, second]] = 1, -1
    scores = cast(similarities @ constant(weights) + constant(rho, FLOAT64), FLOAT32)
    # Each pair's vote is its second class's, unless a positive score swings it to the first.
    votes = cast(scores > 0, FLOAT32) @ constant(swings) + constant(np.arange(classes), FLOAT32)
    if prob_a:
        pairs = sigmoid(-(scores * constant(prob_a, FLOAT32) + constant(prob_b, FLOAT32)))
        pairs = clamp(pairs, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = cast(host(couple_pairs, FLOAT64, (scores.shape[0], classes), pairs, classes=classes), FLOAT32)
    elif classes == 2:
        scores = both_sides(scores)
    return [best_label(labels, votes), transformed(scores, post_transform)]
