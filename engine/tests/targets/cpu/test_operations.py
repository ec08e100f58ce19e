"""Each compiled elementwise op and reduction against numpy, on the values where implementations go wrong."""

import math
from dataclasses import replace

import numpy as np
import pytest

from core_helpers import Feeds, compute, make_plan, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.elementwise import CAST, cast, select
from graphmill_engine.core.movement import pad, transpose
from graphmill_engine.core.node import OPS
from graphmill_engine.core.reductions import argreduce, argsort, reduce
from graphmill_engine.targets.cpu.processor import host_processor
from graphmill_engine.targets.cpu.target import CpuTarget
from guard_pages import guarded_target

BINARY = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "floor_divide",
    "remainder",
    "power",
    "maximum",
    "minimum",
    "equal",
    "less",
    "less_equal",
]
BINARY += [name for name in OPS if name.startswith("bitwise") or name.endswith("shift")]
TRUTH = {
    "exp": np.exp,
    "expm1": np.expm1,
    "sin": np.sin,
    "cos": np.cos,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def awkward(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if np.dtype(dtype).kind == "f":
        limits = np.finfo(dtype)
        sizes = np.array([0, limits.smallest_subnormal, 1e-20, 0.5, 1, 1.5, 2.5, 3, 100, limits.max, np.inf], dtype)
        return np.concatenate([sizes, -sizes, [np.nan]], dtype=dtype)
    limits = np.iinfo(dtype)
    return np.array([n for n in (limits.min, -7, -2, -1, 0, 1, 2, 7, limits.max) if n >= limits.min], dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int8, np.uint16, np.bool_])
def test_every_op_on_awkward_values(dtype):
    feeds = Feeds()
    x, y = feeds.given(awkward(dtype)), feeds.given(awkward(dtype)[:, None])
    ops = [op for op in OPS.values() if op.elementwise and op not in (CAST, select)]
    ops = [op for op in ops if op.name != "sigmoid" or dtype != np.bool_]  # Its definition needs numbers.
    nodes = [node for op in ops if CpuTarget(1).can_print(node := op(x, y) if op.name in BINARY else op(x))]
    nodes += [OPS["maximum"](x, feeds[x][1].item()), select(x < y, x, y)] if dtype != np.bool_ else []
    nodes += [
        cast(x, other) for other in (bool, np.float32, np.float64, *[np.int16, np.uint64] * (x.dtype.kind != "f"))
    ]
    plan = make_plan(nodes, feeds, "cpu")
    assert {step.backend for step in plan.explain()} == {"cpu"}
    for node, found, expected in zip(nodes, run_plan(plan, feeds), compute(nodes, feeds), strict=True):
        if found.dtype.kind == "f":
            tolerance = 4 * np.finfo(found.dtype).eps, 2 * np.finfo(found.dtype).smallest_subnormal
            np.testing.assert_allclose(found, expected, *tolerance, err_msg=node.op.name, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, node.op.name, strict=True)


@pytest.mark.parametrize("baseline", [False, True])
@pytest.mark.parametrize("name", TRUTH)
def test_float32_functions_over_the_whole_range(name, baseline):
    processor = replace(host_processor(), name="", features="") if baseline else host_processor()
    every_size = np.arange(0, 0x7F800000, 20011, dtype=np.uint32).view(np.float32)
    values = np.concatenate([every_size, -every_size, np.linspace(-110, 110, 100_001, dtype=np.float32)])
    feeds = Feeds()
    plan = CpuTarget(1, processor).plan([x := feeds.given(values)], [OPS[name](x)], Compilation())
    with np.errstate(all="ignore"):
        expected = TRUTH[name](values.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run_plan(plan, feeds)[0], expected, rtol=4e-7, atol=3e-45)


@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_take_the_first_of_equals_and_keep_nan(axis):
    values = np.random.default_rng(0).integers(-3, 4, (70, 83)).astype(np.float32)
    values[5, 40] = values[60, 40] = values[5, 82] = np.nan
    values[7], values[:, 9] = -np.inf, -np.inf
    feeds = Feeds()
    x = feeds.given(values)
    nodes = [node for kind in ("max", "min") for node in (reduce(x, kind, [axis]), argreduce(x, kind=kind, axis=axis))]
    for found, function in zip(compute(nodes, feeds, "cpu"), (np.max, np.argmax, np.min, np.argmin), strict=True):
        np.testing.assert_array_equal(found, function(values, axis, keepdims=True), strict=True)


@pytest.mark.parametrize(("shape", "axes"), [((3_000_000,), [0]), ((1_000_000, 8), [0]), ((2000, 1500), [0, 1])])
def test_long_float32_sums_do_not_drift(shape, axes):
    feeds = Feeds()
    (found,) = compute([reduce(feeds.given(np.full(shape, 0.1, np.float32)), "sum", axes)], feeds, "cpu")
    np.testing.assert_allclose(found, 0.1 * math.prod(shape[axis] for axis in axes), rtol=3e-6)


def test_float16_is_computed_in_float32_and_rounded_after_each_op():
    feeds = Feeds(dtype=np.float16)
    x, weights = feeds.uniform(5, 19), feeds.uniform(19, 3)
    nodes = [pad(x * 0.1 + 3, (0, 1), (1, 0), -2.5), select(x > 0, x, 0.3), reduce(x @ weights, "max", [0])]
    plan = make_plan(nodes, feeds, "cpu")
    assert {step.backend for step in plan.explain()} == {"cpu"}
    for found, expected in zip(run_plan(plan, feeds), compute(nodes, feeds), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("axis", "count"), [(0, 2), (1, 1), (1, 5), (1, 40), (1, 0)])
def test_the_first_few_of_a_sort_are_those_of_the_whole_sort(axis, count):
    values = np.random.default_rng(0).integers(-9, 9, (35, 83)).astype(np.float32)
    values[3], values[4, 2:], values[5, ::7], values[6] = np.nan, np.nan, np.nan, 1
    feeds = Feeds()
    (found,) = compute([argsort(feeds.given(values), axis, count)], feeds)
    np.testing.assert_array_equal(found, values.argsort(axis, kind="stable").take(range(count), axis), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(2, 16, 64), (3, 9, 131), (1, 70, 17), (2, 0, 9), (2, 1, 1)])
@pytest.mark.parametrize("fixed", [False, True])
def test_transposing_squares_that_overhang(shape, fixed, dtype):
    feeds = Feeds(dtype=dtype)
    x = feeds.uniform(*(size if fixed else feeds.size(size) for size in shape))
    turned = transpose(x, (0, 2, 1))
    nodes = [turned * feeds.uniform(x.shape[2], 1) + feeds.uniform(x.shape[1]), pad(turned, (0, 1, 2), (0, 2, 1), 3)]
    for at_end in False, True:
        found = run_plan(guarded_target(at_end, 2).plan(list(feeds), nodes, Compilation()), feeds)
        for value, expected in zip(found, compute(nodes, feeds), strict=True):
            np.testing.assert_array_equal(value, expected, strict=True)
