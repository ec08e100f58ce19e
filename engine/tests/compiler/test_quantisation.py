"""QDQ files are computed on their integers, and give what the float ops in them say."""

import ml_dtypes
import numpy as np
import pytest

import graphmill_engine as gm
from onnx_models import load, normal, parse, run


def levels(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def scales(*shape):
    return (1 + np.abs(normal(*shape))) / 64


def planned(model, device):
    program = gm.compile(load(model), device)
    steps = program.explain()
    assert all(step.backend != "numpy" for step in steps)
    return program, steps


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("group", [1, 2, 8])
def test_a_residual_block(dtype, group, device):
    model = parse(
        f"""({dtype}[n, 8, 9, 7] q) => ({dtype}[] y) {{
            x = DequantizeLinear(q, step, zero)
            w = DequantizeLinear<axis = 0>(weights, steps, zeros)
            sums = Conv<pads = [1, 1, 1, 1], group = {group}>(x, w, bias)
            both = Add(sums, x)
            narrow = QuantizeLinear(both, wide, zero)
            real = DequantizeLinear(narrow, wide, zero)
            pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(real)
            y = QuantizeLinear(pooled, wide, zero) }}""",
        step=np.float32(0.02),
        wide=np.float32(0.9),
        zero=np.array(40, dtype),
        weights=levels(dtype, 8, 8 // group, 3, 3),
        steps=scales(8),
        zeros=levels(dtype, 8),
        bias=normal(8),
    )
    feeds = {"q": levels(dtype, 2, 8, 9, 7)}
    found, (expected,) = planned(model, device)[0].run(feeds)["y"], run(model, feeds)
    assert len(np.unique(expected)) > 10
    # A sum that is within float32's rounding of a tie may fall on either side.
    assert np.abs(found.astype(int) - expected).max() <= 1
    assert np.mean(found != expected) < 0.01


def test_the_sums_are_exact_where_floats_would_round(device):
    model = parse(
        """(uint8[n, 4096] q) => (float[] y) {
            x = DequantizeLinear(q, one)  w = DequantizeLinear(weights, half)  y = Gemm<transB = 1>(x, w) }""",
        one=np.float32(2),
        half=np.float32(0.5),
        weights=np.repeat(np.array([[127, -127]], np.int8), 2048, axis=1),
    )
    q = np.full((1, 4096), 255, np.uint8)
    q[0, -1] = 254
    assert planned(model, device)[0].run({"q": q})["y"].tolist() == [[127]]


def test_sums_that_would_overflow_int32_stay_floats(device):
    model = parse(
        """(uint8[n, 40000] q) => (float[] y) {
            x = DequantizeLinear(q, step)  w = DequantizeLinear(weights, step)  y = MatMul(x, w) }""",
        step=np.float32(0.5),
        weights=np.full((40000, 2), 255, np.uint8),
    )
    (found,) = run(model, {"q": np.full((1, 40000), 255, np.uint8)}, device)
    np.testing.assert_allclose(found, 40000 * 255 * 255 / 4, rtol=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["MatMul", "Gemm<transB = 1>"])
def test_a_scale_along_the_sum_is_not_taken_out_of_it(axis, op, device):
    model = parse(
        f"""(uint8[n, 12] q) => (float[] y) {{
            x = DequantizeLinear(q, step)  w = DequantizeLinear<axis = {axis}>(weights, steps, zeros)
            y = {op}(x, w) }}""",
        step=np.float32(0.01),
        weights=levels("int8", 12, 12),
        steps=scales(12),
        zeros=levels("int8", 12),
    )
    feeds = {"q": levels("uint8", 5, 12)}
    np.testing.assert_allclose(run(model, feeds, device)[0], run(model, feeds)[0], atol=1e-4)


@pytest.mark.parametrize(("dtype", "most_bits"), [(ml_dtypes.int4, 5.5), (ml_dtypes.uint4, 5.5), (np.uint8, 9.5)])
@pytest.mark.parametrize(("op", "axis"), [("MatMul", 0), ("Gemm<transB = 1>", 1)])
@pytest.mark.parametrize("zeros", ["", ", zeros"])
def test_weights_dequantised_by_blocks_stay_narrow(dtype, most_bits, op, axis, zeros):
    per_block = (4, 128) if axis == 0 else (128, 4)
    model = parse(
        f"""(float[n, 128] x) => (float[] y) {{
            w = DequantizeLinear<axis = {axis}, block_size = 32>(weights, steps {zeros})  y = {op}(x, w) }}""",
        opset=21,
        ir_version=10,
        weights=levels(dtype, 128, 128),
        steps=scales(*per_block) / 8,
        zeros=levels(dtype, *per_block),
    )
    program, feeds = planned(model, "cpu")[0], {"x": normal(3, 128)}
    np.testing.assert_allclose(program.run(feeds)["y"], run(model, feeds)[0], atol=1e-4)
    assert program._target.constants.memory * 8 <= most_bits * 128 * 128


def test_the_dequantised_values_can_still_be_asked_for(device):
    model = parse(
        """(uint8[n, 12] q) => (float[] y) {
            x = DequantizeLinear(q, step, zero)  w = DequantizeLinear(weights, step)  y = MatMul(x, w) }""",
        step=np.float32(0.25),
        zero=np.uint8(100),
        weights=levels("int8", 12, 9),
    )
    q = levels("uint8", 5, 12)
    found = gm.compile(load(model), device).run({"q": q}, ["x", "w", "y"])
    np.testing.assert_array_equal(found["x"], (q - np.float32(100)) / 4)
    np.testing.assert_array_equal(found["y"], found["x"] @ found["w"])


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 201), ("int8", -9)])
@pytest.mark.parametrize("outputs", [["y"], ["y", "narrow"]])
def test_a_value_that_is_dequantised_at_once_is_still_rounded_and_clamped(dtype, zero, outputs, device):
    model = parse(
        """(uint8[n, 12] q) => (float[] y) {
            x = DequantizeLinear(q, step)  w = DequantizeLinear(weights, step)  sums = MatMul(x, w)
            narrow = QuantizeLinear(sums, wide, zero)  y = DequantizeLinear(narrow, wide, zero) }""",
        step=np.float32(0.25),
        wide=np.float32(16),
        zero=np.array(zero, dtype),
        weights=levels("int8", 12, 32),
    )
    feeds = {"q": levels("uint8", 50, 12)}
    found, expected = (gm.compile(load(model), where).run(feeds, outputs) for where in (device, "numpy"))
    assert np.ptp(expected["y"]) == 255 * 16
    for name in outputs:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)
