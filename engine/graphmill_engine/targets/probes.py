"""Core graphs that show whether a device computes rightly. A card's self-test and `graphmill check` run them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import relu, softmax
from graphmill_engine.core.elementwise import cast, is_float, sigmoid, tanh
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import concatenate, pad, slice_axis, swap_last_axes, transpose
from graphmill_engine.core.node import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    Array,
    DType,
    Node,
    Size,
    constant,
    placeholder,
)
from graphmill_engine.core.products import convolution
from graphmill_engine.core.reductions import argreduce, reduce
from graphmill_engine.core.sequences import Packing, Recurrence, state
from graphmill_engine.support.options import Options


class Feeds(dict[Node, Array]):
    """Placeholders and their values."""

    def given(self, array: Array, shape: Sequence[Size] | None = None) -> Node:
        node = placeholder(array.dtype, shape or array.shape)
        self[node] = array
        return node

    def numbers(self, *shape: int) -> Array:
        return np.random.default_rng([len(self), *shape]).uniform(-1, 1, shape).astype(FLOAT32)

    def random(self, *shape: int, dtype: DType = FLOAT32) -> Node:
        """An input of that type, as float32."""
        return cast(self.given(self.numbers(*shape).astype(dtype)), FLOAT32)

    def weights(self, *shape: int, dtype: DType = FLOAT32) -> Node:
        """The same for a constant, with values that keep a layer's sums near 1."""
        return cast(constant((self.numbers(*shape) / math.sqrt(math.prod(shape[:-1]))).astype(dtype), dtype), FLOAT32)

    def varied(self, run: int) -> list[Array]:
        """The arguments for a plan. Each run has other floats, so that a replay of stale ones shows."""
        factor = (1, 0.5, -1)[run % 3]
        return [(value * factor).astype(node.dtype) if is_float(node.dtype) else value for node, value in self.items()]


def _elementwise(feeds: Feeds) -> list[Node]:
    x, bias = feeds.random(37, 19), feeds.random(19)
    rows = gather(x, feeds.given(np.array([5, 0, 36], INT64)))
    return [concatenate([tanh(x + bias) * sigmoid(x), rows], 0), relu(pad(swap_last_axes(x), (1, 0), (0, 2)))]


def _reduction(feeds: Feeds) -> list[Node]:
    x, long = feeds.random(67, 300), feeds.random(40_000)
    return [softmax(x, [1]), reduce(x, "sum", [0]), argreduce(x, kind="max", axis=1), softmax(long, [0])]


def _scatter(feeds: Feeds) -> list[Node]:
    return [scatter(feeds.random(5, 7), feeds.given(np.array([4, 0, 4, 2], INT64)), feeds.random(4, 7))]


def _product(feeds: Feeds) -> list[Node]:
    x, stack = feeds.random(13, 17), feeds.random(3, 17, 5)
    return [x @ swap_last_axes(feeds.random(9, 17)), x @ stack, swap_last_axes(stack) @ stack]


def _convolution(feeds: Feeds) -> list[Node]:
    """Sized for the small tile with a split sum, for both large tiles, and for the direct kernel."""
    outputs = []
    for side, channels, features, groups in (9, 16, 24, 1), (200, 2, 8, 1), (200, 2, 136, 1), (9, 4, 4, 4):
        x = pad(feeds.random(1, side, side, channels), (0, 1, 1, 0), (0, 1, 1, 0))
        weights = feeds.random(3, 3, channels // groups, features)
        outputs.append(convolution(x, weights, strides=(1, 1), dilations=(1, 1), groups=groups))
    return outputs


def _recurrence(feeds: Feeds) -> list[Node]:
    rows = sizes.symbol()
    feeds[rows] = 9
    x = feeds.given(feeds.numbers(9, 40), (rows, 40))
    packing = Packing(feeds.given(np.array([2, 4, 3], INT64)), rows)
    previous = state(object(), 0, FLOAT32, (rows, 20))
    gates = x + previous @ feeds.random(20, 40)
    update = sigmoid(slice_axis(gates, 1, 0, 20)) * tanh(slice_axis(gates, 1, 20, 20))
    return [Recurrence(packing, (previous,), (constant(0, FLOAT32),), (update,), (1,)).value(update)]


def _bfloat16(feeds: Feeds) -> list[Node]:
    narrow = feeds.given(feeds.numbers(13, 16).astype(BFLOAT16))
    return [cast(narrow * narrow, FLOAT32) @ cast(cast(feeds.random(16, 24), BFLOAT16), FLOAT32)]


def _replay(feeds: Feeds) -> list[Node]:
    """It needs no other family than the first, since plain CuPy cannot be recorded."""
    x = tanh(feeds.random(17, 17))
    return [x + swap_last_axes(x)]


def _layers(dtype: DType, feeds: Feeds) -> list[Node]:
    """With each kind of epilogue."""
    x = feeds.random(256, 384, dtype=dtype)
    first, second, third = (x @ feeds.weights(384, width, dtype=dtype) for width in (512, 384, 256))
    biased = relu(first + feeds.weights(512, dtype=dtype)), second + feeds.weights(384, dtype=dtype) + x, tanh(third)
    return [cast(output, dtype) for output in biased]


def _image_layers(dtype: DType, feeds: Feeds) -> list[Node]:
    x, outputs = feeds.random(4, 20, 20, 32, dtype=dtype), []
    for features, stride, groups in (32, 1, 1), (48, 2, 1), (64, 1, 2):
        weights = feeds.weights(3, 3, 32 // groups, features, dtype=dtype)
        padded = pad(x, (0, 1, 1, 0), (0, 1, 1, 0))
        sums = convolution(padded, weights, strides=(stride, stride), dilations=(1, 1), groups=groups)
        sums += feeds.weights(features, dtype=dtype)
        outputs.append(cast(relu(sums + x if sums.shape == x.shape else sums), dtype))
    return outputs


def _integer_layer(feeds: Feeds) -> list[Node]:
    x, weights = ((feeds.numbers(*shape) * 127).astype(INT8) for shape in ((128, 384), (384, 256)))
    return [cast(feeds.given(x), INT32) @ cast(constant(weights, INT8), INT32)]


def _attention(dtype: DType, feeds: Feeds) -> list[Node]:
    queries, keys, values = (transpose(feeds.random(2, 70, 4, 32, dtype=dtype), (0, 2, 1, 3)) for _ in range(3))
    scores = queries @ swap_last_axes(keys) * 0.5 + feeds.random(2, 1, 1, 70, dtype=dtype)
    return [cast(transpose(softmax(scores, [3]) @ values, (0, 2, 1, 3)), dtype)]


class Probe(NamedTuple):
    build: Callable[[Feeds], list[Node]]
    tolerance: float = 2e-5
    """As a fraction of an output's largest value."""
    options: Options = Options()


SMALL_PROBES = {
    "elementwise": Probe(_elementwise),
    "reduction": Probe(_reduction),
    "scatter": Probe(_scatter),
    "product": Probe(_product),
    "convolution": Probe(_convolution),
    "attention": Probe(partial(_attention, FLOAT32)),
    "recurrence": Probe(_recurrence),
    "bfloat16": Probe(_bfloat16),
    "replay": Probe(_replay),
}
"""One for each of a card's families of kernels."""

_KINDS = {
    "float32": (FLOAT32, 1e-4, Options()),
    "TF32": (FLOAT32, 4e-3, Options(allow_tf32=True)),
    "bfloat16": (FLOAT32, 2e-2, Options(precision="bfloat16")),
    "float16": (FLOAT16, 4e-3, Options()),
}
LARGE_PROBES = {
    **{
        f"{name}, {kind}": Probe(partial(build, dtype), tolerance, options)
        for name, build in (("dense layers", _layers), ("convolutions", _image_layers), ("attention", _attention))
        for kind, (dtype, tolerance, options) in _KINDS.items()
    },
    "dense layers, int8": Probe(_integer_layer, 0),
}
"""Of the sizes and types for which a device has its faster ways."""


def difference(found: Array, expected: Array) -> float:
    """The largest, as a fraction of the largest finite value expected. Infinite if shapes or NaNs do not match."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not is_float(expected.dtype) and np.array_equal(found, expected):
        return 0.0
    if expected.dtype.hasobject:
        return math.inf
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True) or np.isnan(found[finite]).any():
        return math.inf
    worst, largest = (np.abs(values).max(initial=0) for values in (found[finite] - expected[finite], expected[finite]))
    return float(worst / largest if largest else worst)
