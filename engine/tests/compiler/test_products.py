"""A product reaches each target with the types that the model gives it, and comes out right."""

from unittest import mock

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.compiler.products import Product
from onnx_models import load, normal, parse, run, single

U8, I8, I16, I32, F16, F32 = map(np.dtype, ("uint8", "int8", "int16", "int32", "float16", "float32"))


def whole(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def products_seen(model, feeds, device):
    """What the target is asked to multiply, and the model's outputs."""
    program = gm.compile(load(model), device)
    with mock.patch.object(program._target, "multiplication", wraps=program._target.multiplication) as asked:
        outputs = list(program.run(feeds).values())
    assert all(step.backend != "numpy" for step in program.explain())
    return [call.args[0] for call in asked.call_args_list], outputs


@pytest.mark.parametrize(("op", "weights"), [("MatMulInteger", (37, 21)), ("ConvInteger", (21, 5, 3))])
def test_an_int8_product_keeps_its_types(op, weights, device):
    model, feeds = single(op, [whole(U8, 2, 5, 37)], [whole(I8, *weights)])
    seen, (found,) = products_seen(model, feeds, device)
    assert seen == [Product(U8, I8, I32, None, has_weights=True, left_shifts=True, right_shifts=True)]
    np.testing.assert_array_equal(found, run(model, feeds)[0], strict=True)


@pytest.mark.parametrize(("op", "weights"), [("MatMul", (37, 21)), ("Conv", (21, 5, 3))])
def test_a_float16_product_keeps_its_types_and_sums_in_float32(op, weights, device):
    model, feeds = single(op, [normal(2, 5, 37).astype(F16)], [normal(*weights).astype(F16)])
    seen, (found,) = products_seen(model, feeds, device)
    assert seen == [Product(F16, F16, F32, F16, has_weights=True)]
    np.testing.assert_allclose(found, run(model, feeds)[0], rtol=1e-3, atol=1e-3, strict=True)


def test_float16_weights_stay_float16(device):
    model = parse(
        "(float16[n, 512] x) => (float16[] y) { h = Relu(x)  y = MatMul(h, w) }", w=normal(512, 512).astype(F16)
    )
    program = gm.compile(load(model), device)
    program.prepare()
    assert program._target.constants.memory < 1.1 * 512 * 512 * F16.itemsize


@pytest.mark.parametrize("left", [U8, I8])
@pytest.mark.parametrize("right", [U8, I8])
@pytest.mark.parametrize("depth", [1, 6, 4099])
@pytest.mark.parametrize("stored", [True, False])
def test_integer_products_with_zero_points_are_exact(left, right, depth, stored, device):
    a, b, zeros = whole(left, 2, 7, depth), whole(right, depth, 19), [whole(left), whole(right, 19)]
    a[0, 0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max  # Where an instruction that saturates would.
    model, feeds = single("MatMulInteger", *(([a], [b, *zeros]) if stored else ([a, b, *zeros], [])))
    expected = (a.astype(I32) - zeros[0]) @ (b.astype(I32) - zeros[1])
    np.testing.assert_array_equal(run(model, feeds, device)[0], expected, strict=True)


@pytest.mark.parametrize(("channels", "group", "features"), [(3, 1, 16), (6, 2, 10), (8, 8, 8), (4, 4, 8)])
def test_integer_convolutions_pad_with_their_zero_point(channels, group, features, device):
    stored = [whole(I8, features, channels // group, 3, 3), np.uint8(77)]
    model, feeds = single(
        "ConvInteger", [whole(U8, 2, channels, 9, 8)], stored, group=group, pads=[1, 2, 1, 0], strides=[2, 1]
    )
    np.testing.assert_array_equal(run(model, feeds, device)[0], run(model, feeds)[0], strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_wide_integer_products_wrap(dtype, device):
    model, feeds = single("MatMul", [whole(dtype, 9, 70), whole(dtype, 70, 11)])
    np.testing.assert_array_equal(run(model, feeds, device)[0], feeds["x0"] @ feeds["x1"], strict=True)


@pytest.mark.parametrize("batch", [1, 3, 70])
def test_heads_are_multiplied_where_they_lie(batch, device):
    model = parse("""(float[b, s, 2, 9] q, float[b, s, 2, 9] k) => (float[] y) {
        a = Transpose<perm = [0, 2, 1, 3]>(q)  c = Transpose<perm = [0, 2, 3, 1]>(k)  p = MatMul(a, c)
        y = Transpose<perm = [0, 2, 1, 3]>(p) }""")
    feeds = {"q": normal(batch, 11, 2, 9), "k": normal(batch, 11, 2, 9, seed=1)}
    np.testing.assert_allclose(run(model, feeds, device)[0], run(model, feeds)[0], rtol=1e-4, atol=1e-5)
