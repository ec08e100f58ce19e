"""Integers whose sums overflow on the way to a result that fits, and gradients that meet integers."""

import math

import numpy as np
import pytest

import graphmill_engine as gm
from onnx_models import DEVICES, assert_gradients_match_differences, load, normal, parse, run, single


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_the_mean_of_integers_is_exact_and_rounds_towards_zero(dtype, device):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[most] * 3, [least] * 3, [most, most, most - 1], [least, least, least + 1], [least, most, 0], [1, 1, 0]]
    model, feeds = single("ReduceMean", [np.array(rows, dtype)], [[1]], keepdims=0)
    expected = [abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1) for row in rows]
    assert run(model, feeds, device)[0].tolist() == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("op", "expected"), [("ReduceLogSum", int(math.log(4e9))), ("ReduceL2", 2_000_000_000)])
def test_other_integer_reductions_whose_sums_overflow(op, expected, device):
    model, feeds = single(op, [np.full(4, 1_000_000_000, np.int32)], keepdims=0)
    assert run(model, feeds, device)[0] == expected


def reduced(op, array, device):
    model, feeds = single("Identity", [array])
    request = gm.Request(feeds, [], reductions=[gm.Reduction("r", "y0", op)])
    return gm.compile(load(model), device).evaluate(request).reductions["r"].item()


@pytest.mark.parametrize("device", DEVICES)
def test_a_requested_total_is_right_or_refused(device):
    assert reduced("Sum", np.array([2**62, 2**62, -(2**62), 1]), device) == 2**62 + 1
    assert reduced("Sum", np.array([2**63, 2**63 - 1], np.uint64), device) == 2**64 - 1
    assert reduced("Prod", np.int32([2**30, 2**30, 2**30, 0]), device) == 0
    assert reduced("Mean", np.full(70_000, 60_000, np.float16), device) == 60_000
    assert reduced("LogSum", np.zeros(70_000, np.float16), device) == np.float16(math.log(70_000))
    for op, array in ("Sum", np.array([2**62, 2**62])), ("Prod", np.int8([64] * 11)), ("Prod", np.int8([64] * 999)):
        with pytest.raises(gm.InputError, match="does not fit in int64"):
            reduced(op, array, device)


WEIGHTS = {"w": np.int8([[3, 0], [0, 3]]), "scale": np.float32(0.1), "zero": np.uint8(128), "origin": np.int8(0)}
QUANTISED = {
    "dynamic": "q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)  f = Cast<to = 1>(p)  y = Mul(f, s)",
    "beside a skip": "q = QuantizeLinear(x, scale, zero)  t = Transpose(q)  d = DequantizeLinear(t, scale, zero) "
    "y = Add(d, x)",
    "linear": "q = QuantizeLinear(x, scale, zero)  p = QLinearMatMul(q, scale, zero, w, scale, origin, scale, zero) "
    "y = DequantizeLinear(p, scale, zero)",
    "cast": "q = Cast<to = 6>(x)  f = Cast<to = 1>(q)  y = Mul(f, x)",
    "into a branch": """q = Cast<to = 6>(x)  y = If(flag) <then_branch = a () => (float[] p) { p = Cast<to = 1>(q) },
        else_branch = b () => (float[] r) { r = Neg(x) }>""",
    "out of a branch": """q = If(flag) <then_branch = a () => (int32[] p) { p = Cast<to = 6>(x) },
        else_branch = b () => (int32[] r) { n = Neg(x)  r = Cast<to = 6>(n) }>  f = Cast<to = 1>(q)  y = Mul(f, x)""",
    "inside a branch": """q = If(flag) <then_branch = a () => (float[] p) { i = Cast<to = 6>(x)  p = Cast<to = 1>(i) },
        else_branch = b () => (float[] r) { r = Neg(x) }>  y = Neg(q)""",
}


@pytest.mark.parametrize("name", QUANTISED)
def test_no_gradient_passes_through_integers_and_the_node_is_named(name):
    graph = load(parse(f"(float[2, 2] x, bool flag) => (float[] y) {{ {QUANTISED[name]} }}", **WEIGHTS))
    with pytest.raises(gm.UnsupportedError, match=r"No gradient passes through the node '[qp]'"):
        gm.compile(graph, "numpy").gradients({"x": normal(2, 2), "flag": True}, "y", ["x"])


def test_a_gradient_for_what_follows_the_quantiser_or_for_quantised_weights_partners():
    body = "q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero) "
    body += "m = DequantizeLinear(w, scale)  y = MatMul(d, m)"
    program = gm.compile(load(parse(f"(float[2, 2] x) => (float[] y) {{ {body} }}", **WEIGHTS)), "numpy")
    np.testing.assert_allclose(program.gradients({"x": normal(2, 2)}, "y", ["d"])["d"], 0.3, 1e-6)


def test_indices_and_conditions_made_from_floats_do_not_stop_a_gradient():
    model = parse("""(double[4] x) => (double[] y) <int64[1] k = {2}> {
        a = Abs(x)  i = Cast<to = 7>(a)  g = Gather(x, i)  top, at = TopK(x, k)  places = Cast<to = 11>(at)
        m = Greater(x, g)  n = Cast<to = 7>(m)  f = Cast<to = 11>(n)  u = Mul(f, g)  v = Mul(top, places)
        y = Concat<axis = 0>(u, v) }""")
    assert_gradients_match_differences(model, {"x": np.array([1.5, -2.2, 0.3, 3.4])}, ["x"])


def test_the_gradient_for_the_scales_of_an_interpolation_is_refused():
    model = parse('(float[1, 3] x, float[2] scales) => (float[] y) { y = Resize<mode = "linear">(x, , scales) }')
    with pytest.raises(gm.UnsupportedError, match="The node 'y' has no gradient"):
        gm.compile(load(model), "numpy").gradients({"x": normal(1, 3), "scales": [1, 2]}, "y", ["scales"])
