"""Errors and losses, for each sample. Predictions and labels are matrices with a sample in each row."""

from collections.abc import Callable

import numpy as np

from graphmill_engine.data.blocks import Array


def _weighted(labels: Array, logarithms: Array) -> Array:
    """A label of 0 ignores its logarithm, even an infinite one."""
    loss: Array = -np.where(labels != 0, labels * logarithms, 0).sum(1)
    return loss


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result


SCORES: dict[str, Callable[[Array, Array], Array]] = {
    "ClassificationError": lambda scores, labels: scores.argmax(1) != labels.argmax(1),
    "BinaryError": lambda chances, labels: ((chances > 0.5) != (labels > 0.5)).mean(1),
    "CrossEntropyWithSoftmax": lambda scores, labels: _weighted(labels, _log_softmax(scores)),
    "CrossEntropy": lambda chances, labels: _weighted(labels, np.log(chances)),
    "Logistic": lambda chances, labels: _weighted(labels, np.log(chances)) + _weighted(1 - labels, np.log1p(-chances)),
    "SquaredError": lambda values, targets: np.square(values - targets).sum(1),
}
LOSSES = {
    "CrossEntropyWithSoftmax": "ClassificationError",
    "CrossEntropy": "ClassificationError",
    "Logistic": "BinaryError",
    "SquaredError": None,
}
"""Each loss, and the error that goes with it."""


def score(name: str, predictions: Array, labels: Array) -> Array:
    matrices = (np.ascontiguousarray(values, np.float64).reshape(len(values), -1) for values in (predictions, labels))
    with np.errstate(all="ignore"):
        return SCORES[name](*matrices).astype(np.float64)
