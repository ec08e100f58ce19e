"""Requests that the plan for a model's declared shapes cannot take, but that ONNX Runtime answers."""

import numpy as np
import pytest

import graphmill_engine as gm
from onnx_models import DEVICES, assert_agrees, load, normal, parse, run, single

CONSTANTS = "<int64[1] last = {-1}, int64[1] one = {1}, int64[1] zero = {0}>"


def squeezing(x, y, axis="last"):
    """What PyTorch writes for `y = x.squeeze(axis)`."""
    return f"""{y}_shape = Shape({x})  {y}_size = Gather({y}_shape, {axis})  {y}_single = Equal({y}_size, one)
        {y} = If({y}_single) <then_branch = a () => (float[] {y}_a) {{ {y}_a = Squeeze({x}, {axis}) }},
            else_branch = b () => (float[] {y}_b) {{ {y}_b = Identity({x}) }}>"""


def each(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


@pytest.mark.parametrize("device", DEVICES)
def test_either_branch_of_two_ranks_is_taken(device):
    body = f"{squeezing('x', 'p')} {squeezing('p', 'q', 'zero')} y = Neg(q)"
    model = parse(f"(float[n, 2, t] x) => (float[] y) {CONSTANTS} {{ {body} }}")
    assert_agrees(model, *each((3, 2, 4), (3, 2, 1), (1, 2, 1), (3, 2, 4), (1, 2, 5), (1, 2, 1)), device=device)


def test_a_guess_is_checked_although_only_its_shape_is_used():
    model = parse(f"(float[n, t] x) => (int64[] y) {CONSTANTS} {{ {squeezing('x', 'p')} s = Shape(p) y = Size(s) }}")
    assert_agrees(model, *each((3, 4), (3, 1)))


def test_the_branch_that_fits_what_follows_describes_the_model():
    body = f"{squeezing('x', 'p')} {squeezing('x', 'unrelated', 'zero')} y = Transpose<perm = [1, 0]>(p)"
    model = parse(f"(float[n, 3, t] x) => (float[] y) {CONSTANTS} {{ {body} }}")
    assert load(model).outputs[0].shape == (3, None)
    assert_agrees(model, *each((2, 3, 1), (1, 3, 1)))
    with pytest.raises(gm.InputError, match=r"Node 'y' \(Transpose\)"):
        run(model, {"x": normal(2, 3, 2)})


@pytest.mark.parametrize("device", DEVICES)
def test_a_guess_inside_a_branch_that_data_chooses(device):
    model = parse(f"""(float[n, t] x, bool flag) => (float[] y) {CONSTANTS} {{
        y = If(flag) <then_branch = c () => (float[] u) {{
                {squeezing("x", "p")}  u = ReduceMax<keepdims = 0>(p, last) }},
            else_branch = d () => (float[] v) {{ v = ReduceMin<keepdims = 0>(x, zero) }}>
    }}""")
    cases = [{"x": normal(3, t), "flag": np.array(flag)} for t in (4, 1) for flag in (True, False)]
    assert_agrees(model, *cases, *cases, device=device)


def test_a_guess_inside_a_loop():
    model = parse(f"""(float[n, t] x, int64 count, bool start) => (float[] y) {CONSTANTS} {{
        y = Loop(count, start) <body = turn (int64 i, bool go) => (bool on, float[] p) {{
            on = Identity(go) {squeezing("x", "p")} }}>
    }}""")
    assert_agrees(model, *({"x": normal(3, t), "count": np.array(2), "start": np.array(True)} for t in (4, 1)))


def test_a_size_that_fails_only_under_a_wrong_guess_about_data():
    model = parse("""(float[n, t] x, float[1] gate) => (float[] y) <float[1] none = {0}, float[2] w = {1, 2}> {
        open = Greater(gate, none)
        p = If(open) <then_branch = a () => (float[] q) { q = Identity(x) },
            else_branch = b () => (float[] r) <int64[1] last = {-1}> { r = ReduceSum<keepdims = 0>(x, last) }>
        y = MatMul(p, w)
    }""")
    assert_agrees(model, {"x": normal(2, 5), "gate": np.float32([-1])}, {"x": normal(5, 2), "gate": np.float32([1])})


@pytest.mark.parametrize("device", DEVICES)
def test_dimensions_that_only_share_a_name(device):
    model = parse("(float[n, t] a, float[n, t] b) => (float[] y) { y = Concat<axis = 1>(a, b) }")
    cases = [{"a": normal(2, first), "b": normal(2, second)} for first, second in ((3, 3), (0, 4), (3, 1), (2, 2))]
    assert_agrees(model, *cases, device=device)
    square = parse("(float[n, n] x) => (float[] y) { t = Transpose(x)  y = MatMul(x, t) }")
    assert_agrees(square, *each((2, 2), (2, 3)), device=device)
    stretched = parse("(float[n] a, float[n] b) => (float[] y) { y = Add(a, b) }")
    assert run(stretched, {"a": [1, 2], "b": [10]}, device)[0].tolist() == [11, 12]


def test_sizes_that_differ_in_the_same_way_share_a_plan():
    program = gm.compile(load(parse("(float[t] a, float[t] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")))
    for first, second in (2, 2), (3, 3), (1, 2), (5, 3), (0, 7):
        program.run({"a": normal(first), "b": normal(second)})
    assert len(program._evaluator.plans) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_an_input_without_a_rank_takes_that_of_the_request(device):
    model = parse("(float[2] x, float[] rate) => (int32[] y) { p = Mul(x, rate)  y = Cast<to = 6>(p) }")
    assert_agrees(model, *({"x": normal(2) * 9, "rate": normal(*shape)} for shape in ([2], [3, 1], [1])), device=device)
    program = gm.compile(load(model), device)
    program.prepare()
    assert (program.graph.outputs[0].shape, program.graph.outputs[0].dtype) == (None, np.int32)
    assert program.run({"x": [2, 4], "rate": 0.5})["y"].tolist() == [1, 2]
    assert program.gradients({"x": [2, 4], "rate": [[3], [1]]}, "p", ["rate"])["rate"].tolist() == [[6], [6]]
    with pytest.raises(gm.InputError, match="Missing the input 'rate'"):
        program.run({"x": [2, 4]})


def test_squeezing_without_axes_drops_a_free_dimension_that_is_one():
    model = parse("(float[n, 1, 2] x) => (float[] y) { inner = Squeeze(x)  y = Neg(inner) }")
    assert_agrees(model, *each((3, 1, 2), (1, 1, 2), (1, 1, 2)))


@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_shape": [4, 2]},
        {"kernel_shape": [4, 7], "strides": [2, 3]},
        {"kernel_shape": [6, 2], "strides": [3, 1], "pads": [1, 0, 0, 1]},
        {"kernel_shape": [5, 2], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 1], "strides": [3, 1], "dilations": [2, 1]},
    ],
)
def test_a_pooling_window_larger_than_its_axis(op, geometry, free):
    model, feeds = single(op, [normal(2, 2, 3, 5)], opset=19, free=free, **geometry)
    for device in DEVICES:
        assert_agrees(model, feeds, device=device)


@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize(
    ("op", "shape"), [("ArgMax", (0, 0)), ("ArgMin", (0, 3)), ("Hardmax", (3, 0)), ("Hardmax", (0, 0))]
)
def test_searching_an_empty_tensor(op, shape, free):
    model, feeds = single(op, [normal(*shape)], free=free, axis=1)
    for device in DEVICES:
        assert_agrees(model, feeds, device=device)
