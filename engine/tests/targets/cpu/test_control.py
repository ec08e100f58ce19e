"""Conditionals and general loops on the cpu target: where they run, what they cost, and that they agree with numpy."""

import sys
import tracemalloc

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, compute, make_plan, run_plan
from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.compositions import softmax
from graphmill_engine.core.control import Iteration, branch, repeat
from graphmill_engine.core.elementwise import cast, equal, tanh
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import concatenate, reshape, slice_axis, transpose
from graphmill_engine.core.node import constant
from graphmill_engine.core.reductions import argsort, reduce
from graphmill_engine.core.walk import substitute
from graphmill_engine.support.options import Options
from guard_pages import guarded_target
from onnx_models import assert_agrees, load, loop_with_branch, normal, parse
from random_graphs import RandomGraph

YES = constant(True)


def assert_same_as_numpy(outputs, feeds, *variations):
    """Gives the ops and back ends of the plan. Each variation changes some of the feeds."""
    reference = make_plan(outputs, feeds)
    for at_end in True, False:
        compilation = Compilation(Options(share_node_value_matrices=at_end))
        plan = guarded_target(at_end, 2).plan(list(feeds), outputs, compilation)
        for variation in variations or [{}]:
            feeds.update(variation)
            found = run_plan(plan, feeds)
            for value, expected in zip(found, run_plan(reference, feeds), strict=True):
                tolerance = 1e-4 if value.dtype == np.float32 else 1e-9
                np.testing.assert_allclose(value, expected, tolerance, tolerance, strict=True)
            arrays = [*found, *feeds.values()]
            assert not any(np.shares_memory(x, other) for at, x in enumerate(found) for other in arrays[at + 1 :])
    return [(step.op, step.backend) for step in plan.explain()]


def python_calls(function):
    function()
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event == "call"))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(calls)


def test_a_counted_loop_is_native():
    feeds = Feeds()
    most, rows = feeds.size(0), feeds.size(3)
    x, weights, table = feeds.uniform(rows, 20), feeds.uniform(20, 20), feeds.uniform(9, 20)

    def advance(number, carried):
        state, _, total, kept, _ = carried
        new = tanh(state @ transpose(tanh(weights), (1, 0)) + gather(table, number % 9))
        collected = [new, number, tanh(x), number > 2, constant([7, 8]), YES]
        return Iteration(YES, [new, state, total + 2 * number * rows + 1, kept, constant(3)], collected)

    outputs = repeat(most, YES, [x, x, constant(5), table, constant(0)], advance, [x, weights, table])
    steps = assert_same_as_numpy(outputs, feeds, *({most: count} for count in (0, 1, 2, 7)))
    assert ("loop", "cpu") in steps
    assert_same_as_numpy(outputs, feeds, {rows: 0, x: np.empty((0, 20))})


def test_a_native_loop_ends_at_its_condition_in_any_stretch():
    feeds = Feeds()
    x, limit, most = feeds.given(np.zeros(3)), feeds.given(0.0), feeds.size(10**12)

    def advance(number, carried):
        new = carried[0] + 1
        return Iteration((reshape(reduce(new, "max", [0]), ()) < limit) & (number < 999), [new], [new])

    outputs = repeat(most, YES, [x], advance, [limit])
    variations = [{limit: np.array(float(count))} for count in (1, 2, 31, 32, 33, 288, 289, 5000)] + [{most: 40}]
    assert ("loop", "cpu") in assert_same_as_numpy(outputs, feeds, *variations)


@pytest.mark.parametrize("proceed", [False, True])
def test_a_native_loop_with_a_constant_condition(proceed):
    feeds = Feeds()
    outputs = repeat(5, YES, [feeds.uniform(3)], lambda _, carried: Iteration(constant(proceed), [carried[0] * 2]), [])
    assert ("loop", "cpu") in assert_same_as_numpy(outputs, feeds)
    (x,) = feeds.values()
    np.testing.assert_array_equal(compute(outputs, feeds, "cpu")[0], x * (32 if proceed else 2))


def test_more_iterations_take_no_more_python():
    program = gm.compile(load(loop_with_branch()))
    feeds = [{"x": np.ones(4), "w": np.ones(4), "most": np.array(most)} for most in (2, 2000)]
    few, many = (python_calls(lambda inputs=inputs: program.run(inputs)) for inputs in feeds)
    assert many <= few + 10


def test_scan_is_native():
    model = parse("""(float[b] start, float[t, b] x) => (float[b] last, float[t, b] all) {
        last, all = Scan(start, x) <num_scan_inputs = 1,
            body = step (float[b] h, float[b] p) => (float[b] next, float[b] seen) { next = Add(h, p)  seen = Neg(h) }>
    }""")
    assert ("loop", "cpu") in [(step.op, step.backend) for step in gm.compile(load(model)).explain()]
    assert_agrees(model, {"start": normal(3), "x": normal(70, 3)}, device="cpu")


def test_sorts_and_products_in_a_native_loop_use_several_threads():
    feeds = Feeds()
    x, weights = feeds.uniform(64, 1100), feeds.uniform(1100, 8)

    def advance(number, carried):
        places = cast(argsort(carried[0], 1), x.dtype)
        return Iteration(YES, [x + places * 1e-3], [carried[0] @ weights])

    assert ("loop", "cpu") in assert_same_as_numpy(repeat(3, YES, [x], advance, [x, weights]), feeds)


@pytest.mark.parametrize("grows", [False, True])
def test_a_loop_whose_sizes_change_runs_on_the_host(grows):
    feeds = Feeds()
    x, most = feeds.uniform(6), feeds.size(0)

    def advance(number, carried):
        state, count = carried
        part = slice_axis(tanh(x), 0, number, 1)
        return Iteration(count < 40, [concatenate([state, part], 0) if grows else state + part, count * 3], [count])

    outputs = repeat(most, YES, [x, constant(1)], advance, [x])
    assert ("loop", "numpy") in assert_same_as_numpy(outputs, feeds, *({most: count} for count in (0, 1, 6)))


@pytest.mark.parametrize("on_host", [False, True])
def test_what_is_hoisted_fails_only_if_there_is_an_iteration(on_host):
    feeds = Feeds()
    x, places, most = feeds.uniform(4), feeds.given([0, 1, 2, 9]), feeds.size(0)

    def advance(number, carried):
        return Iteration(YES, [carried[0] + gather(x, places) + (slice_axis(x, 0, number, 1) if on_host else 1)])

    plan = make_plan(repeat(most, YES, [x], advance, [x, places]), feeds, "cpu")
    assert [step.fused for step in plan.explain()][:2] == [("loop",), ("gather",)]
    np.testing.assert_array_equal(run_plan(plan, feeds)[0], feeds[x])
    feeds[most] = 1
    with pytest.raises(gm.InputError, match="but got 9"):
        run_plan(plan, feeds)


def test_a_native_loop_checks_its_sizes_and_indices():
    feeds = Feeds()
    first, second, most = feeds.size(3), feeds.size(3), feeds.size(5)
    x, table = feeds.uniform(first), feeds.uniform(4, second)
    outputs = repeat(most, YES, [x], lambda at, carried: Iteration(YES, [carried[0] + gather(table, at)]), [table])
    plan = make_plan(outputs, feeds, "cpu")
    assert plan.explain()[0].backend == "cpu"
    with pytest.raises(gm.InputError, match="from 0 to 3, but got 4"):
        run_plan(plan, feeds)
    feeds[most], feeds[second], feeds[table] = 2, 2, feeds.array(4, 2)
    with pytest.raises(gm.InputError, match="do not broadcast"):
        run_plan(plan, feeds)


@pytest.mark.parametrize("counted", [False, True])
def test_a_native_loop_cannot_collect_more_than_the_memory_limit(counted):
    feeds = Feeds()
    x = feeds.uniform(1000)
    outputs = repeat(2**62, YES, [x], lambda at, carried: Iteration(YES if counted else at > -1, [-x], carried), [x])
    plan = make_plan(outputs, feeds, "cpu")
    tracemalloc.start()
    with pytest.raises(gm.LimitError, match="what a loop has collected"):
        plan.run(list(feeds.values()), Run(gm.Limits(memory=1 << 22)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20


def test_a_loop_that_ended_before_still_stops_at_its_deadline():
    model = parse("""(float[2] x) => (float[2] y) <bool yes = {1}, float zero = {0}> {
        y = Loop(, yes, x) <body = step (int64 i, bool on, float[2] h) => (bool go, float[2] next) {
            next = Abs(h)  least = ReduceMin<keepdims = 0>(next)  go = Greater(least, zero)
        }>
    }""")
    program = gm.compile(load(model))
    assert program.run({"x": np.float32([0, -1])})["y"].tolist() == [0, 1]
    with pytest.raises(gm.CancelledError):
        program.evaluate(gm.Request({"x": np.float32([1, 1])}, cancellation=gm.Cancellation(0.05)))


def test_nested_loops_and_branches():
    feeds = Feeds()
    x, weights = feeds.uniform(40, 40), feeds.uniform(40, 40)

    def outer(number, carried):
        inner = repeat(number, YES, carried, lambda _, values: Iteration(YES, [tanh(values[0] @ weights)]), [weights])
        return Iteration(YES, branch(equal(number % 2, 0), inner, [carried[0] + x], [*inner, *carried, x]), inner)

    steps = assert_same_as_numpy(repeat(4, YES, [x], outer, [x, weights]), feeds)
    assert [step for step in steps if step[0] in ("loop", "branch")] == [
        ("loop", "numpy"),
        ("loop", "cpu"),
        ("branch", "numpy"),
    ]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
def test_random_graphs_as_bodies(seed):
    graph = RandomGraph(seed, steps=4)
    first, flag = graph.values[0], graph.feeds.given(True)

    def advance(number, carried):
        return Iteration(number < 2, [tanh(carried[0])], substitute(graph.outputs, {first: carried[0]}))

    looped = repeat(9, YES, [first], advance, [])
    chosen = branch(flag, [graph.outputs[0], first, first], [-graph.outputs[0], -first, -first], [])
    assert_same_as_numpy([*looped, *chosen], graph.feeds, *({flag: np.array(side)} for side in (True, False)))


def test_only_small_branches_that_cannot_fail_become_selects():
    feeds = Feeds()
    flag, small, large, place = feeds.given(True), feeds.uniform(5), feeds.uniform(5000), feeds.given([1] * 5)
    for chosen, x, is_select in (
        (tanh(small), small, True),
        (tanh(large), large, False),
        (gather(small, place), small, False),
    ):
        steps = assert_same_as_numpy(
            branch(flag, [chosen], [-x], [x]), feeds, {flag: np.array(True)}, {flag: np.array(False)}
        )
        assert (("branch", "numpy") not in steps) == is_select


def test_a_branch_copies_neither_what_it_makes_nor_what_it_passes_on():
    feeds = Feeds()
    flag, cache = feeds.given(True), feeds.uniform(1_000_000)
    passed, made = branch(flag, [cache, -cache], [-cache, cache], [cache])
    plan = make_plan([reduce(passed, "sum", [0]), made], feeds, "cpu")
    tracemalloc.start()
    run_plan(plan, feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * feeds[cache].nbytes


def test_a_repeated_conditional_takes_little_more_python_than_its_branch():
    layer = "p = MatMul(x, w)  q = Concat<axis = 0>(x, p)"
    alone = parse(f"(float[n, 8] x) => (float[m, 8] q) {{ {layer} }}", w=normal(8, 8))
    text = f"""(float[n, 8] x, bool[1] flag) => (float[m, 8] y) {{
        y = If(flag) <then_branch = a () => (float[k, 8] q) {{ {layer} }},
            else_branch = b () => (float[n, 8] r) {{ r = Identity(x) }}>
    }}"""
    inside, x = parse(text, w=normal(8, 8)), normal(3, 8)
    requests = [{"x": x[:rows], "flag": np.array([flag])} for rows in (3, 2) for flag in (True, False)]
    assert_agrees(inside, *requests, *requests, device="cpu")
    plain, conditional = gm.compile(load(alone)), gm.compile(load(inside))
    assert python_calls(lambda: conditional.run(requests[0])) <= python_calls(lambda: plain.run({"x": x})) + 25


def test_a_remembered_body_is_checked_again_when_less_memory_is_free():
    feeds = Feeds()
    flag, x = feeds.given(True), feeds.uniform(100_000)
    plan = make_plan(branch(flag, [reduce(argsort(x, 0), "sum", [0])], [constant([0])], [x]), feeds, "cpu")
    assert run_plan(plan, feeds)[0] == run_plan(plan, feeds)[0] == sum(range(100_000))
    with pytest.raises(gm.LimitError, match="memory"):
        plan.run(list(feeds.values()), Run(gm.Limits(memory=100_000)))


def test_attention_in_a_loop_keeps_its_scores_inside():
    feeds = Feeds(dtype=np.float32)
    queries, keys, mask = feeds.uniform(2, 40, 16), feeds.uniform(2, 16, 40), feeds.uniform(2, 40, 40)

    def advance(number, carried):
        return Iteration(YES, [carried[0] * 2], [softmax(queries @ keys + carried[0], [2]) @ queries])

    steps = assert_same_as_numpy(repeat(3, YES, [mask], advance, [queries, keys]), feeds)
    assert ("loop", "cpu") in steps
    assert ("attention", "cpu") in steps


def test_a_branch_with_many_results_of_free_sizes_is_one_step():
    feeds = Feeds()
    flag, parts = feeds.given(True), [feeds.uniform(feeds.size(size)) for size in (1, 2, 3)]
    outputs = branch(flag, [tanh(x) for x in parts], [concatenate([x, x], 0) for x in parts], parts)
    assert len(make_plan(outputs, feeds, "cpu").steps) == 1
    assert_same_as_numpy(outputs, feeds, *({flag: np.array(side)} for side in (True, False)))
