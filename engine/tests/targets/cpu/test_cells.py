"""Recurrent cells as one kernel, and the work on sequence lengths that is remembered."""

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, compute, make_plan, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import cast, sigmoid, tanh
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.movement import split
from graphmill_engine.core.node import INT64, constant
from graphmill_engine.core.reductions import flip
from graphmill_engine.core.sequences import Recurrence, state
from graphmill_engine.support.errors import InputError
from guard_pages import guarded_target
from onnx_models import load, normal, parse

LENGTHS = [4, 0, 9, 1, 9, 3, 3, 8, 2]


def cell(feeds, gates, units, lengths=LENGTHS, disturb=lambda memory: memory):
    """Its input, and its output at every step."""
    packing, loop = feeds.packing(lengths), object()
    x = feeds.uniform(packing.rows, gates * units)
    states = hidden, memory = tuple(state(loop, index, x.dtype, (packing.rows, units)) for index in (0, 1))
    weights = constant(feeds.array(units, gates * units) / x.dtype.type(units**0.5))
    first, *others = split(x + hidden @ weights, 1, [units] * gates)
    memory = sigmoid(first) * memory + sum(tanh(gate) * (number + 1) for number, gate in enumerate(others)) * 0.2
    hidden = tanh(disturb(memory)) * sigmoid(others[0])
    zero = constant(0, x.dtype)
    return x, Recurrence(packing, states, (zero, zero), (hidden, memory), (1, 1)).value(hidden)


def kernels_in_a_step(plan):
    rows = [row for step in plan.steps for row in getattr(step, "_rows", ())]
    return next(row.jump for row in rows if row.jump) - 2


def assert_right(outputs, feeds, at_end=True):
    plan = guarded_target(at_end, 2).plan(list(feeds), outputs, Compilation())
    for found, expected in zip(run_plan(plan, feeds), compute(outputs, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)
    return plan


@pytest.mark.parametrize(
    ("gates", "units", "dtype"),
    [(2, 3, "f4"), (2, 37, "f4"), (2, 64, "f8"), (3, 16, "f4"), (3, 21, "f8"), (4, 5, "f4"), (4, 150, "f4")],
)
def test_a_step_is_one_kernel(gates, units, dtype):
    feeds = Feeds(dtype=np.dtype(dtype))
    _, output = cell(feeds, gates, units)
    assert kernels_in_a_step(assert_right([output], feeds, at_end=units % 2 == 1)) == 1


@pytest.mark.parametrize(
    "disturb", [lambda memory: flip(memory, 1), lambda memory: memory - memory @ constant(np.eye(40, dtype="f4") / 2)]
)
def test_work_that_needs_other_units_waits_for_them(disturb):
    feeds = Feeds(dtype=np.float32)
    _, output = cell(feeds, 4, 40, disturb=disturb)
    assert kernels_in_a_step(assert_right([output], feeds)) > 1


def test_a_gradient_keeps_the_gates_rather_than_computing_them_again():
    feeds = Feeds(dtype=np.float32)
    x, output = cell(feeds, 4, 20)
    plan = assert_right([output, *gradients(output, constant(1, x.dtype), [x])], feeds)
    assert [step.op for step in plan.explain()].count("matmul") == 2


def test_remembered_lengths_are_told_apart_and_still_checked():
    feeds = Feeds(dtype=np.float32)
    _, output = cell(feeds, 2, 3, [2, 5])
    (lengths,) = (array for array in feeds.values() if np.shape(array) == (2,))
    plan = make_plan([output], feeds, "cpu")
    for lengths[:] in [2, 5], [5, 2], [2, 5], [7, 0], [5, 2]:
        np.testing.assert_allclose(run_plan(plan, feeds)[0], compute([output], feeds)[0], atol=1e-6)
    for lengths[:] in [2, 6], [2, 6]:
        with pytest.raises(InputError, match="do not add up"):
            run_plan(plan, feeds)


def test_remembered_work_is_done_once_and_shares_no_memory_with_the_caller():
    feeds, calls = Feeds(), []
    given = np.array([1, 2, 3])
    vector = feeds.given(given)
    plan = make_plan([host(lambda array: calls.append(1) or array, INT64, (3,), vector)], feeds, "cpu")
    run_plan(plan, feeds)[0][:] = 0
    given[:], feeds[vector] = 9, np.array([1, 2, 3])
    assert run_plan(plan, feeds)[0].tolist() == [1, 2, 3]
    assert len(calls) == 1


@pytest.mark.parametrize("finish", [lambda found: found, lambda found: cast(found, np.float32) * 2])
def test_remembered_work_may_decide_the_size_of_a_result(finish):
    feeds = Feeds()
    distinct = host(np.unique, INT64, (None,), feeds.given([3, 1, 3], [feeds.size(3)]))
    np.testing.assert_array_equal(*(compute([finish(distinct)], feeds, device)[0] for device in ("cpu", "numpy")))


def test_a_program_tells_calls_apart_by_their_lengths_as_well_as_their_shapes():
    text = "(float[t, n, 3] x, int32[n] lengths) => (y) { y = GRU<hidden_size = 2>(x, W, R, B, lengths) }"
    graph = load(parse(text, W=normal(1, 6, 3), R=normal(1, 6, 2), B=normal(1, 12)))
    program, reference, lengths = gm.compile(graph), gm.compile(graph, "numpy"), np.zeros(2, np.int32)
    for seed, lengths[:] in enumerate([[4, 2], [4, 2], [2, 4], [4, 2], [0, 0], [0, 0]]):
        inputs = {"x": normal(4, 2, 3, seed=seed), "lengths": lengths}
        for found in program.run(inputs), program.evaluate(gm.Request(inputs)).outputs:
            np.testing.assert_allclose(found["y"], reference.run(inputs)["y"], atol=1e-6)
    with pytest.raises(gm.CancelledError):
        program.evaluate(gm.Request(inputs, cancellation=gm.Cancellation(timeout=0)))
    lengths[0] = 5
    with pytest.raises(gm.InputError, match="sequence_lens"):
        program.run(inputs)
