"""Small models and data sets for tests of evaluation."""

import numpy as np

WEIGHTS = np.float32([[1, -1], [0.5, 2], [-2, 0.25]])


def classifier(axes=("batch",), name="x", nodes=(), inputs=(), outputs=("z",), sparse=False):
    """z = x W, from 3 values to 2."""
    return {
        "version": 1,
        "inputs": [{"name": name, "shape": [3], "dynamicAxes": list(axes), "sparse": sparse}, *inputs],
        "parameters": [{"name": "W", "value": WEIGHTS.tolist()}],
        "nodes": [{"name": "z", "op": "Times", "inputs": [name, "W"]}, *nodes],
        "outputs": list(outputs),
    }


def labelled(count, seed=0):
    """Features in quarters, so that products with the weights are exact; and classes."""
    random = np.random.default_rng(seed)
    return random.integers(-12, 12, (count, 3)).astype(np.float32) / 4, random.integers(0, 2, count)


def as_ctf(features, classes, ids=None):
    rows = zip(range(len(features)) if ids is None else ids, features.tolist(), classes, strict=True)
    return "".join(f"{key} |F {a} {b} {c} |L {label}:1\n" for key, (a, b, c), label in rows)


def error_and_loss(features, classes):
    scores = (features @ WEIGHTS).astype(np.float64)
    losses = np.logaddexp.reduce(scores, 1) - scores[np.arange(len(scores)), classes]
    return np.mean(scores.argmax(1) != classes), losses.mean()
