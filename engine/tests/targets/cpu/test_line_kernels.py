"""Sorts, running sums and pooling against numpy, with guard pages around every buffer."""

import ctypes
import itertools
from dataclasses import replace

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, compute, make_plan, run_plan
from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.elementwise import cast, tanh
from graphmill_engine.core.movement import drop_axes, pad, windows
from graphmill_engine.core.reductions import argsort, cumulative_sum, identity_of, reduce
from graphmill_engine.core.sequences import Recurrence, state
from graphmill_engine.support.errors import CancelledError, LimitError
from graphmill_engine.support.limits import Cancellation, Limits, flag_address
from graphmill_engine.targets.cpu import jit
from graphmill_engine.targets.cpu.merging import merge_sort
from graphmill_engine.targets.cpu.processor import host_processor
from guard_pages import guarded_target
from onnx_models import load, normal, run, single
from processors import processor_of_kind

BASELINE = replace(host_processor(), name="", features="")


def guarded_plans(outputs, feeds):
    targets = guarded_target(True, 2), guarded_target(False, 1, BASELINE)
    plans = [target.plan(list(feeds), outputs, Compilation()) for target in targets]
    assert {step.backend for plan in plans for step in plan.explain()} == {"cpu"}
    return plans


def awkward_lines(length, dtype):
    """Random, tied, rising, falling and level lines, and those that are partly or wholly extreme."""
    random, is_float = np.random.default_rng(length), np.dtype(dtype).kind == "f"
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    extremes = [limits.min, limits.max, 0]
    extremes += [np.nan, -np.nan, np.inf, -np.inf, -0.0, limits.smallest_subnormal] if is_float else [1]
    extremes = np.array(extremes, dtype)
    spread = random.normal(size=length).astype(dtype) if is_float else random.integers(*extremes[:2], length, dtype)
    lines = [spread, np.sort(spread), np.sort(spread)[::-1], random.choice(spread[:5], length)]
    lines += [random.choice(extremes, length), *(np.full(length, value) for value in extremes)]
    lines += [np.where(random.random(length) < 0.003, spread, value) for value in extremes]
    # The best lie in one of the first pass's groups, so its bound lets many through.
    lines += [np.where(np.arange(length) % 16 == 0, value, lines[at]) for value in extremes[:2] for at in (1, 2)]
    return np.array(lines, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint32, np.int8])
@pytest.mark.parametrize("descending", [False, True])
def test_sorts_of_any_size_are_those_of_numpy(dtype, descending):
    feeds = Feeds()
    rows, length, count = (feeds.size(0) for _ in range(3))
    x = feeds.given(np.empty((0, 0), dtype), (rows, length))
    turn = (lambda x: -x if x.dtype.kind == "f" else ~x) if descending else (lambda x: x)
    plans = guarded_plans([argsort(turn(x), 1, count)], feeds)
    for size in 1, 2, 7, 8, 9, 17, 33, 64, 127, 257, 984, 985, 4099:
        feeds[x] = awkward_lines(size, dtype)
        feeds[rows], feeds[length] = feeds[x].shape
        expected = turn(feeds[x]).argsort(1, kind="stable")
        for feeds[count], plan in itertools.product({0, 1, min(5, size), size // 8, size // 4, size - 1, size}, plans):
            np.testing.assert_array_equal(run_plan(plan, feeds)[0], expected[:, : feeds[count]], strict=True)


@pytest.mark.parametrize(
    ("shape", "axis", "count"), [((3, 1500), 1, 5), ((3, 1500), 1, 1500), ((70, 3, 9), 0, 2), ((1, 1), 1, 1)]
)
def test_sorts_of_known_size(shape, axis, count):
    feeds = Feeds(dtype=np.float32)
    x = feeds.given(feeds.array(*shape).round(2))
    for plan in guarded_plans([argsort(-x, axis, count) + 1], feeds):
        expected = (-feeds[x]).argsort(axis, kind="stable").take(range(count), axis) + 1
        np.testing.assert_array_equal(run_plan(plan, feeds)[0], expected, strict=True)


def test_a_sort_and_a_running_sum_in_a_recurrence():
    feeds = Feeds()
    packing = feeds.packing([3, 1, 4])
    x = feeds.uniform(packing.rows, 1100)
    before = state(object(), 0, x.dtype, x.shape)
    places = cast(argsort(before + x, 1), x.dtype)
    update = tanh(cumulative_sum(places - 550, axis=1) * 1e-4)
    output = Recurrence(packing, (before,), (feeds.uniform(1100),), (update,), (1,), False).value(update)
    plan = guarded_target(True).plan(list(feeds), [output], Compilation())
    assert {("argsort", "cpu"), ("scan", "cpu")} <= {(step.op, step.backend) for step in plan.explain()}
    np.testing.assert_allclose(run_plan(plan, feeds)[0], compute([output], feeds)[0], atol=1e-12)


def test_only_a_long_sort_needs_a_workspace_and_that_counts_towards_the_limit():
    feeds = Feeds(dtype=np.float32)
    x, count = feeds.uniform(100_000), feeds.size(50)
    plan, limits = make_plan([argsort(x, 0, count)], feeds, "cpu"), Limits(memory=1_000_000)
    assert plan.run(list(feeds.values()), Run(limits))[0].shape == (50,)
    feeds[count] = 100_000
    with pytest.raises(LimitError, match="memory"):
        plan.run(list(feeds.values()), Run(limits))


def test_the_first_few_of_one_long_line_stop_when_cancelled():
    feeds = Feeds(dtype=np.float32)
    (segment,) = make_plan([argsort(feeds.uniform(200_000), 0, 3)], feeds, "cpu").steps
    cancellation = Cancellation()
    cancellation.cancel()
    with pytest.raises(CancelledError):  # The step alone, since a plan would look before it.
        segment(Run(Limits(), cancellation), *feeds.values())


def test_one_long_sort_looks_for_a_cancellation_itself():
    (code,) = jit.load([merge_sort(64)], host_processor()).values()
    sort = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(code.address)
    items, cancellation = np.random.default_rng(0).permutation(2016).reshape(2, -1), Cancellation()
    arguments = items[0].ctypes.data, items[1].ctypes.data, 1000, flag_address(cancellation)
    expected = np.sort(items[0, :1000])
    assert sort(*arguments) == 0
    np.testing.assert_array_equal(items[0, :1000], expected)
    cancellation.cancel()
    assert sort(*arguments) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8])
@pytest.mark.parametrize("free", [False, True])
def test_running_sums_have_the_bits_of_numpy(dtype, free):
    feeds = Feeds()
    shape = [feeds.size(size) if free else size for size in (5, 7, 2100)]
    x = feeds.given((feeds.array(*shape, low=0) * 200).astype(dtype), shape)
    feeds[x][0] = -0.0
    plans = guarded_plans([cumulative_sum(x, axis=axis) for axis in range(3)], feeds)
    for sizes in [(5, 7, 2100), (4, 3, 1), (1, 1, 3), (2, 0, 3)][: 4 if free else 1]:
        feeds.update(zip(shape, sizes, strict=True) if free else ())
        feeds[x] = np.resize(feeds[x], sizes)
        for plan in plans:
            for axis, found in enumerate(run_plan(plan, feeds)):
                assert found.tobytes() == feeds[x].cumsum(axis, dtype).tobytes()


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(("axis", "free"), [(0, False), (1, True), (-1, True)])
def test_cumsum_is_one_kernel(axis, free, exclusive, reverse):
    model, feeds = single(
        "CumSum", [normal(5, 6, 11)], [np.int64(axis)], free=free, exclusive=exclusive, reverse=reverse
    )
    program = gm.compile(load(model))
    assert [(step.op, step.backend) for step in program.explain()] == [("cumulative_sum", "cpu")]
    np.testing.assert_array_equal(*program.run(feeds).values(), *run(model, feeds), strict=True)


def pooled(x, kind, window, strides, dilations, before, after):
    leading = [0] * (x.rank - len(window))
    padded = pad(x, [*leading, *before], [*leading, *after], identity_of(kind, x.dtype))
    view = windows(padded, axes=range(len(leading), x.rank), window=window, strides=strides, dilations=dilations)
    return drop_axes(reduce(view, kind, within := range(x.rank, view.rank)), within)


GEOMETRIES = [
    ((3, 3), (2, 2), (1, 1), (1, 1), (1, 1)),
    ((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)),
    ((5, 4), (1, 1), (1, 2), (6, 2), (2, 9)),
    ((1, 2), (2, 3), (1, 1), (0, 0), (0, 1)),
    ((3,), (1,), (1,), (1,), (0,)),
]


@pytest.mark.parametrize(("kind", "dtype"), [("max", np.float32), ("sum", np.float64), ("max", np.int8)])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_pooling_of_any_size(geometry, kind, dtype):
    feeds = Feeds()
    height, width = feeds.size(0), feeds.size(0)
    x = feeds.given(np.empty((3, 0, 0), dtype), (3, height, width))
    outputs = [pooled(x, kind, *geometry) + 1]
    plans = guarded_plans(outputs, feeds)
    assert [step.fused for step in plans[0].explain()] == [("reduce", "add")]
    for feeds[height], feeds[width] in (2, 2), (7, 7), (3, 8), (19, 17), (9, 33), (4, 1100):
        feeds[x] = (feeds.array(*x.shape) * 100).round().astype(dtype)
        if dtype != np.int8:
            feeds[x][feeds.array(*x.shape) > 0.95] = np.nan
        for plan in plans:
            np.testing.assert_array_equal(run_plan(plan, feeds)[0], compute(outputs, feeds)[0], strict=True)


@pytest.mark.parametrize("width", [3, 7, 16, 27, 600])
def test_pooling_of_known_size(width):
    feeds = Feeds(dtype=np.float32)
    outputs = [pooled(feeds.uniform(2, 2, 11, width), "max", *GEOMETRIES[0])]
    for plan in guarded_plans(outputs, feeds):
        np.testing.assert_array_equal(run_plan(plan, feeds)[0], compute(outputs, feeds)[0], strict=True)


@pytest.mark.parametrize("kind", ["avx512", "neon"])
def test_the_kernels_of_other_processors(kind):
    feeds = Feeds(dtype=np.float32)
    values = awkward_lines(301, np.float32)
    x = feeds.given(values, [feeds.size(size) for size in values.shape])
    outputs = [argsort(-x, 1, 5), cumulative_sum(x, axis=0), pooled(x, "max", *GEOMETRIES[0])]
    with processor_of_kind(kind) as processor:
        plan = guarded_target(True, 1, processor).plan(list(feeds), outputs, Compilation())
    for found, expected in zip(run_plan(plan, feeds), compute(outputs, feeds), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
