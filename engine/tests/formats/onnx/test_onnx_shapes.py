"""Free dimensions, and the arithmetic that models do on them."""

import numpy as np
import pytest

import graphmill_engine as gm
from onnx_models import DEVICES, assert_agrees, attention_block, image_block, load, normal, parse, run


def tokens(batch, length):
    return {"ids": np.arange(batch * length).reshape(batch, length) % 16, "mask": normal(batch, length)}


@pytest.mark.parametrize("device", DEVICES)
def test_one_program_serves_every_size(device):
    assert_agrees(attention_block(), tokens(1, 1), tokens(3, 5), tokens(2, 16), device=device)
    assert_agrees(image_block(), {"x": normal(1, 2, 3, 3)}, {"x": normal(3, 2, 8, 5)}, device=device, atol=1e-4)


def test_shape_arithmetic_leaves_nothing_for_run_time():
    graph = load(attention_block())
    assert [graph.find(name).shape for name in ("parts", "merged")] == [(None, None, 2, 4), (None, None, 8)]
    steps = gm.compile(graph, "numpy").explain()
    shape_nodes = {
        "shape",
        "count",
        "length",
        "batch",
        "wanted",
        "unset",
        "target",
        "narrow",
        "wide",
        "split",
        "joined",
    }
    assert not shape_nodes & {name for step in steps for name in step.nodes}
    assert [step.nodes for step in steps if step.op == "broadcast"] == [("spread",)]


def test_a_computed_shape_can_be_an_output():
    found = gm.compile(load(attention_block()), "numpy").run(tokens(3, 5), ["split", "narrow", "unset"])
    assert [value.tolist() for value in found.values()] == [[3, 5, 2, -1], [3, 5], [False, True]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("names", [("n", "m"), ("None", "None"), ("?", "?")])
def test_a_dimension_that_is_one_only_at_run_time_stretches(names, device):
    model = parse("(float[{}, 3] a, float[{}, k] b) => (float[r, 3] y) {{ y = Add(a, b) }}".format(*names))
    if names[0] == "?":
        for value in model.graph.input:
            value.type.tensor_type.shape.dim[0].dim_param = "?"
    shapes = [((2, 3), (2, 3)), ((1, 3), (4, 1)), ((4, 3), (1, 3)), ((0, 3), (1, 1))]
    assert_agrees(model, *({"a": normal(*a), "b": normal(*b)} for a, b in shapes), device=device)
    with pytest.raises(gm.InputError, match="broadcast"):
        run(model, {"a": normal(2, 3), "b": normal(3, 3)}, device)


def test_a_shape_given_at_run_time_may_hold_zero_and_minus_one():
    model = parse("(float[a, b] x, int64[3] shape) => (float[c, d, e] y) { y = Reshape(x, shape) }")
    assert_agrees(
        model, *({"x": normal(4, 6), "shape": np.array(shape)} for shape in ([0, -1, 2], [-1, 0, 1], [2, 3, 4]))
    )
    for shape in [-1, -1, 2], [5, -1, 1], [2**40, 2**40, -1], [-2, -3, 4]:
        with pytest.raises(gm.InputError):
            run(model, {"x": normal(4, 6), "shape": shape})


def test_a_rank_that_only_the_run_could_tell_is_refused():
    with pytest.raises(gm.UnsupportedError, match="length of 'shape'"):
        load(parse("(float[4] x, int64[n] shape) => (float[] y) { y = Reshape(x, shape) }"))


def test_integer_arithmetic_on_sizes_truncates():
    model = parse("""(float[n] x) => (int64[1] y, int64[m] z)
        <int64[1] five = {5}, int64[1] two = {2}, int64 down = {-2}> {
        size = Shape(x)  less = Sub(size, five)  y = Div(less, two)  count = Size(x)  z = Range(count, down, down)
    }""")
    assert_agrees(model, *({"x": normal(size)} for size in (0, 2, 5, 8)))


def test_a_huge_size_from_an_input_hits_the_memory_limit():
    model = parse("(int64[2] shape) => (float[a, b] y) { zeros = ConstantOfShape(shape)  y = Exp(zeros) }")
    with pytest.raises(gm.LimitError):
        run(model, {"shape": [2**20, 2**20]})
