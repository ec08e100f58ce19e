"""If, Loop, Scan, sequences and local functions."""

import numpy as np
import pytest

import graphmill_engine as gm
from onnx_models import (
    DEVICES,
    assert_agrees,
    assert_gradients_match_differences,
    load,
    local_functions,
    loop_with_branch,
    normal,
    parse,
    run,
)

FOR_EVER = """(float[n] x) => (float[n] y{}) <bool yes = {{1}}> {{
    y{} = Loop(, yes, x) <body = step (int64 i, bool on, float[n] h) => (bool go, float[n] next{}) {{
        next = Neg(h)  go = Identity(on)  seen = Abs(h)
    }}>
}}"""


def loop_feeds(size, most):
    return {"x": normal(size).astype("f8"), "w": normal(size, seed=1).astype("f8"), "most": np.array(most)}


@pytest.mark.parametrize("device", DEVICES)
def test_loop_with_a_branch(device):
    assert_agrees(loop_with_branch(), loop_feeds(3, 5), loop_feeds(1, 1), device=device)
    last, collected = run(loop_with_branch(), feeds := loop_feeds(3, 0), device)
    assert (last.tolist(), collected.shape) == (feeds["x"].tolist(), (0, 3))


@pytest.mark.parametrize("most", [0, 1, 4])
def test_gradients_through_loop_and_branch(most):
    assert_gradients_match_differences(loop_with_branch(), loop_feeds(3, most), ["x", "w"])


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_chosen_branch_runs(device):
    model = parse("""(float[n] x, int64[k] at, bool on) => (float[m] y) {
        y = If(on) <then_branch = a () => (float[k] p) { p = Gather(x, at) },
            else_branch = b () => (float[n] q) { q = Neg(x) }>
    }""")
    assert run(model, {"x": [1, 2], "at": [99], "on": False}, device)[0].tolist() == [-1, -2]
    assert run(model, {"x": [1, 2], "at": [1], "on": True}, device)[0].tolist() == [2]
    with pytest.raises(gm.InputError, match="99"):
        run(model, {"x": [1, 2], "at": [99], "on": True}, device)


def test_what_a_branch_shows_about_a_size_holds_only_inside_it():
    model = parse("""(float[n] x) => (float[m] y, int64[1] z) <int64[1] four = {4}, int64[1] zero = {0}> {
        size = Shape(x)  lacking = Sub(four, size)  short = Greater(lacking, zero)
        y = If(short) <else_branch = b () => (float[n] q) { q = Identity(x) }, then_branch = a () => (float[k] p) {
            zeros = ConstantOfShape(lacking)  seen = Shape(zeros)  ones = Expand(zeros, seen)
            p = Concat<axis = 0>(x, ones)
        }>
        after = Shape(y)  same = Mul(after, zero)  z = Max(lacking, same)
    }""")
    assert_agrees(model, {"x": normal(1)}, {"x": normal(6)})


@pytest.mark.parametrize("device", DEVICES)
def test_a_carried_value_may_grow_until_a_condition_stops_it(device):
    model = parse("""(float[2, 1] x, int64 most) => (float[2, n] y) <bool yes = {1}> {
        y = Loop(, yes, x) <body = step (int64 i, bool on, float[2, k] h) => (bool go, float[2, m] next) {
            more = Add(h, x)  next = Concat<axis = 1>(h, more)  size = Size(next)  go = Less(size, most)
        }>
    }""")
    assert_agrees(model, *({"x": normal(2, 1), "most": np.array(most)} for most in (0, 20)), device=device)


def test_scan_along_other_axes_and_backwards():
    model = parse("""(double[b] start, double[b, t] x, double[t, b] z) => (double[b] last, double[b, t] all) {
        last, all = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (double[b] h, double[b] p, double[b] q) => (double[b] next, double[b] seen) {
                scaled = Mul(h, p)  next = Add(scaled, q)  seen = Sub(next, start)
            }>
    }""")
    feeds = {"start": normal(2).astype("f8"), "x": normal(2, 4).astype("f8"), "z": normal(4, 2).astype("f8")}
    assert_agrees(model, feeds)
    assert_gradients_match_differences(model, feeds, list(feeds))


@pytest.mark.parametrize("device", DEVICES)
def test_an_endless_loop_stops_when_cancelled(device):
    program = gm.compile(load(parse(FOR_EVER.format("", "", ""))), device)
    program.prepare()
    with pytest.raises(gm.CancelledError):
        program.evaluate(gm.Request({"x": [1]}, cancellation=gm.Cancellation(0.05)))


def test_a_loop_cannot_collect_more_than_the_memory_limit():
    model = parse(FOR_EVER.format(", float[k, n] all", ", all", ", float[n] seen"))
    with pytest.raises(gm.LimitError, match="'memory' is 1,048,576"):
        gm.compile(load(model), "numpy", limits=gm.Limits(memory=1 << 20)).run({"x": normal(10_000)})


def test_sequences_inside_a_model():
    model = parse("""(float[n, 5] x, int64 at) => (float[n, 6] y, float[n] z) <int64 two = {2}, int64 last = {-1}> {
        parts = SplitToSequence<axis = 1>(x, two)  end = SequenceAt(parts, last)  more = SequenceInsert(parts, end, two)
        y = ConcatFromSequence<axis = 1>(more)
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)  z = SequenceAt(columns, at)
    }""")
    assert_agrees(model, feeds := {"x": normal(3, 5), "at": np.array(-2)})
    with pytest.raises(gm.UnsupportedError, match="'parts' is a sequence"):
        gm.compile(load(model), "numpy").run(feeds, ["parts"])


def test_local_functions_pass_attributes_and_have_defaults():
    assert run(local_functions(), {"x": [[-8, 0, 8]]})[0].tolist() == [[-2, 0, 16]]


@pytest.mark.parametrize(
    ("body", "limit"), [("c = local.F(a)", "nesting"), ("b = local.G(a)  c = local.G(b)", "nodes")]
)
def test_functions_cannot_expand_without_bound(body, limit):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    chain = "".join(
        f"{header} G{'G' * n} (a) => (c) {{ b = local.GG{'G' * n}(a)  c = local.GG{'G' * n}(b) }}" for n in range(40)
    )
    text = f"(float[1] x) => (float[1] y) {{ y = local.F(x) }} {header} F (a) => (c) {{ {body} }}"
    with pytest.raises(gm.LimitError) as caught:
        load(parse(f"{text} {chain} {header} {'G' * 41} (a) => (c) {{ c = Neg(a) }}"), nodes=500)
    assert caught.value.limit == limit
