"""Random ops. A node's state, of the kind "rngOffset", counts its evaluations; the numbers follow from that."""

import math
import zlib
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import spans
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import softmax
from graphmill_engine.core.elementwise import cast, checked, select
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.core.movement import full, reshape, slice_axis
from graphmill_engine.core.node import BOOL, FLOAT64, INT64, Array, DType, Node, Size, constant
from graphmill_engine.core.reductions import cumulative_sum, reduce
from graphmill_engine.formats.onnx.registry import op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import known, scalar, sizes_of
from graphmill_engine.formats.onnx.tensors import dtype_of
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import UnsupportedError


def _numbers(offset: Array, extent: tuple[int, ...], seed: tuple[int, ...], distribution: str) -> Array:
    check_shape(extent)
    reserve(math.prod(extent) * FLOAT64.itemsize, "random numbers")
    draw = getattr(np.random.default_rng([*seed, int(offset) % 2**64]), distribution)
    numbers = np.empty(math.prod(extent))
    for span in spans(len(numbers)):
        draw(out=numbers[span])
    return numbers.reshape(extent)


def _draw(scope: Scope, seed: float | None, shape: Sequence[Size], distribution: str = "random") -> Node:
    """Uniform or standard normal numbers, as float64."""
    if scope.in_loop or not scope.function.outputs:
        raise UnsupportedError("Random ops are not supported inside a loop.")
    # A function or a branch may hold several random ops, and they share the state of its node.
    if scope.function not in scope.lowering.notes:
        state = scope.lowering.add_state("rngOffset", scope.function.outputs[0], np.array(0, INT64))
        state.update = state.current + 1
        scope.lowering.notes[scope.function] = state.current, count()
    offset, counter = scope.lowering.notes[scope.function]
    key = zlib.crc32((scope.path[0].label if seed is None else repr(seed)).encode()), next(counter)
    offset = checked(offset, checks=sizes.require_shape(tuple(shape)))
    return host(_numbers, FLOAT64, shape, offset, extent=tuple(shape), seed=key, distribution=distribution)


@op("RandomUniform", "RandomUniformLike")
def uniform(
    like: Node | None = None, *, low: float, high: float, scope: Scope, seed: float | None = None, **layout: Any
) -> Node:
    shape, dtype = _layout(like, **layout)
    return cast(_draw(scope, seed, shape) * (high - low) + low, dtype)


@op("RandomNormal", "RandomNormalLike")
def normal(
    like: Node | None = None, *, mean: float, scale: float, scope: Scope, seed: float | None = None, **layout: Any
) -> Node:
    shape, dtype = _layout(like, **layout)
    return cast(_draw(scope, seed, shape, "standard_normal") * scale + mean, dtype)


def _layout(like: Node | None, shape: Sequence[int] = (), dtype: int = 0) -> tuple[Sequence[Size], DType]:
    if like is None:
        return sizes_of(shape, "shape"), dtype_of(dtype)
    return like.shape, dtype_of(dtype) if dtype else like.dtype


@op("Bernoulli")
def bernoulli(chances: Node, *, scope: Scope, dtype: int = 0, seed: float | None = None) -> Node:
    drawn = _draw(scope, seed, chances.shape) < cast(chances, FLOAT64)
    return cast(drawn, dtype_of(dtype) if dtype else chances.dtype)


@op("Multinomial")
def multinomial(logits: Node, *, dtype: int, sample_size: int, scope: Scope, seed: float | None = None) -> Node:
    batch, classes = logits.shape
    bounds = slice_axis(cumulative_sum(softmax(cast(logits, FLOAT64), [1]), axis=1), 1, 0, classes - 1)
    passed = reshape(bounds, (batch, 1, classes - 1)) <= _draw(scope, seed, (batch, sample_size, 1))
    return cast(reshape(reduce(cast(passed, INT64), "sum", [2]), (batch, sample_size)), dtype_of(dtype))


@op("Dropout")
def dropout(
    x: Node,
    ratio: Node | float | None = None,
    training: Node | None = None,
    *,
    scope: Scope,
    seed: int | None = None,
) -> list[Node]:
    if training is None or ((flag := known(training)) is not None and not flag.any()):
        return [x, full(x.shape, True, BOOL)]
    rate = cast(scalar(ratio, "ratio"), FLOAT64) if isinstance(ratio, Node) else constant(0.5)
    rate = select(scalar(training, "training_mode"), rate, 0)
    rate = checked(rate, checks=sizes.require((rate >= 0) & (rate < 1), "Expected a ratio from 0 to below 1."))
    kept = _draw(scope, seed, x.shape) >= rate
    return [select(kept, x * cast(1 / (1 - rate), x.dtype), 0), kept]
