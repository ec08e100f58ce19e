"""Integer, half-precision and block-scaled products on every kind of processor, between guard pages."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, compute, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.bits import pack_bits, unpack_bits
from graphmill_engine.core.elementwise import cast, left_shift, right_shift
from graphmill_engine.core.movement import pad, reshape, slice_axis, swap_last_axes, transpose
from graphmill_engine.core.node import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, constant
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.walk import evaluate
from graphmill_engine.targets.cpu import jit
from guard_pages import guarded_target
from processors import FEATURES, processor_of_kind

BYTE_INSTRUCTIONS = {"avx-vnni": "vpdpbusd.256", "avx512-vnni-bf16": "vpdpbusd.512", "neon-dot": "sdot"}


@pytest.fixture
def feeds():
    return Feeds(dtype=np.float32)


def whole(feeds, dtype, *shape):
    limits = np.iinfo(dtype)
    values = feeds.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if shape:
        values[0] = limits.max  # Where an instruction that saturates would.
        values[..., :1] = limits.min if limits.min else limits.max
    return values


def run_on(kind, outputs, feeds, at_end=True, **options):
    """The outputs, all the code that computed them, and the bytes of the weights."""
    with processor_of_kind(kind) as processor, mock.patch.object(jit, "load", wraps=jit.load) as load:
        target = guarded_target(at_end, 2, processor)
        plan = target.plan(list(feeds), outputs, Compilation(gm.Options(**options)))
    assert all(step.backend == "cpu" for step in plan.explain())
    return run_plan(plan, feeds), "".join(text for call in load.call_args_list for text in call.args[0]), target.memory


def centre(x, zero_point):
    return cast(x, INT32) - cast(zero_point, INT32)


@pytest.mark.parametrize("kind", FEATURES)
@pytest.mark.parametrize(("left", "right"), [(UINT8, INT8), (INT8, UINT8)])
def test_integer_products_are_exact(feeds, kind, left, right):
    rows = centre(feeds.given(whole(feeds, left, 7, 37)), feeds.given(whole(feeds, left)))
    weights = centre(constant(whole(feeds, right, 37, 70)), constant(whole(feeds, right, 70)))
    given = centre(feeds.given(whole(feeds, right, 37, 3)), feeds.given(whole(feeds, right)))
    outputs = [rows @ weights, rows @ given, rows + 1]
    found, code, _ = run_on(kind, outputs, feeds, at_end=left == UINT8)
    for value, expected in zip(found, compute(outputs, feeds), strict=True):
        np.testing.assert_array_equal(value, expected, strict=True)
    assert BYTE_INSTRUCTIONS.get(kind, "") in code


@pytest.mark.parametrize("kind", ["avx2", "avx512-vnni-bf16", "neon-dot"])
@pytest.mark.parametrize(("channels", "groups", "is_known"), [(3, 1, True), (8, 1, False), (10, 2, True), (6, 6, True)])
def test_integer_convolutions_are_exact(feeds, kind, channels, groups, is_known):
    zero_point = (constant if is_known else feeds.given)(np.int8(-27))
    image = pad(centre(feeds.given(whole(feeds, INT8, 1, 5, 4, channels)), zero_point), (0, 1, 2, 0), (0, 1, 0, 0))
    weights = centre(constant(whole(feeds, UINT8, 3, 2, channels // groups, 6)), constant(whole(feeds, UINT8, 6)))
    output = convolution(image, weights, strides=(2, 1), dilations=(1, 2), groups=groups)
    np.testing.assert_array_equal(run_on(kind, [output], feeds)[0][0], compute([output], feeds)[0], strict=True)


@pytest.mark.parametrize("kind", ["avx2", "avx512-vnni-bf16", "neon-dot"])
def test_one_pixel_that_is_padded_with_its_channels_first(feeds, kind):
    """The channels are neighbours in the pixel, but not in the padded image."""
    padded = pad(cast(feeds.given(whole(feeds, INT8, 2, 8, 1, 1)), INT32), (0, 0, 2, 1), (0, 0, 2, 1))
    weights = cast(constant(whole(feeds, INT8, 3, 3, 8, 5)), INT32)
    output = convolution(transpose(padded, (0, 2, 3, 1)), weights, strides=(1, 1), dilations=(1, 1), groups=1)
    np.testing.assert_array_equal(run_on(kind, [output], feeds)[0][0], compute([output], feeds)[0], strict=True)


@pytest.mark.parametrize("kind", ["avx2", "avx512-vnni-bf16", "neon"])
def test_weights_with_a_zero_point_take_a_byte_each(feeds, kind):
    weights = centre(constant(whole(feeds, UINT8, 256, 128)), constant(np.uint8(3)))
    output = centre(feeds.given(whole(feeds, UINT8, 1, 256)), constant(np.uint8(9))) @ weights
    assert run_on(kind, [output], feeds)[2] < 1.05 * 256 * 128


def as_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("kind", ["avx2", "avx512-vnni-bf16"])
def test_precision_rounds_the_operands_only_where_that_is_faster(feeds, kind):
    x, image = feeds.uniform(feeds.size(9), 37), feeds.uniform(1, 6, 5, 3)
    weights, kernels = feeds.array(37, 70), feeds.array(3, 3, 3, 20)
    geometry = {"strides": (1, 1), "dilations": (1, 1), "groups": 1}

    def products(rounded):
        return [x @ constant(rounded(weights)), convolution(image, constant(rounded(kernels)), **geometry)]

    outputs = products(np.asarray)
    assert "dpbf16ps" not in run_on(kind, outputs, feeds)[1]
    found, code, _ = run_on(kind, outputs, feeds, precision="bfloat16")
    assert ("dpbf16ps" in code) == (kind != "avx2")
    if kind != "avx2":
        feeds.update({node: as_bfloat16(feeds[node]) for node in (x, image)})
        outputs = products(as_bfloat16)
    for value, expected in zip(found, compute(outputs, feeds), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5, strict=True)


def test_bfloat16_is_rounded_as_numpy_rounds_it(feeds):
    patterns = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)
    x = feeds.given(patterns.view(np.float32))
    with np.errstate(invalid="ignore"):
        outputs = [cast(cast(x, BFLOAT16), FLOAT32), cast(cast(x, BFLOAT16) * 3, FLOAT32)]
        for found, expected in zip(run_on("avx2", outputs, feeds)[0], compute(outputs, feeds), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_float16_where_the_processor_cannot_convert_it(feeds):
    x, weights = (feeds.array(*shape).astype(np.float16) for shape in ((3, 8), (8, 5)))
    output = feeds.given(x) @ constant(weights)
    with processor_of_kind("sse") as processor:
        plan = guarded_target(True, 1, processor).plan(list(feeds), [output], Compilation())
    np.testing.assert_allclose(run_plan(plan, feeds)[0], x @ weights, atol=2e-3, strict=True)


@pytest.mark.parametrize("dtype", [BFLOAT16, INT8, UINT8])
def test_narrow_weights_of_a_float_product_stay_narrow(feeds, dtype):
    weights = (feeds.array(128, 64, low=0, high=100)).astype(dtype)
    output = feeds.uniform(3, 128) @ (
        cast(constant(weights), FLOAT32) * (1 if dtype == BFLOAT16 else constant(feeds.array(64)))
    )
    (found,), _, memory = run_on("avx2", [output], feeds)
    np.testing.assert_allclose(found, compute([output], feeds)[0], atol=1e-3)
    assert memory < 1.1 * weights.nbytes


def in_blocks(feeds, bits, block, depth, columns, has_zero_points):
    blocks = -(-depth // block)
    values = unpack_bits(constant(whole(feeds, UINT8, columns, blocks, block * bits // 8)), bits)
    zero_points = whole(feeds, UINT8, columns, blocks, 1) % np.int16(2**bits) if has_zero_points else 2 ** (bits - 1)
    levels = cast(values, INT16) - cast(constant(zero_points, UINT8), INT16)
    weights = reshape(
        cast(levels, FLOAT32) * constant(feeds.array(columns, blocks, 1) / 2**bits), (columns, blocks * block)
    )
    return swap_last_axes(slice_axis(weights, 1, 0, depth))


BLOCKS = [(4, 32, 96, False), (4, 128, 300, True), (2, 16, 40, True), (8, 16, 16, True)]


@pytest.mark.parametrize(("kind", "rows"), [("avx2", 1), ("avx2", 7), ("avx512", 3), ("neon", 2)])
@pytest.mark.parametrize(("bits", "block", "depth", "has_zero_points"), BLOCKS)
def test_block_scaled_weights(feeds, kind, rows, bits, block, depth, has_zero_points):
    output = feeds.uniform(rows, depth) @ in_blocks(feeds, bits, block, depth, 70, has_zero_points)
    (found,), _, _ = run_on(kind, [output], feeds, at_end=rows != 3)
    np.testing.assert_allclose(found, compute([output], feeds)[0], atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [("avx2", 1), ("avx2", 7), ("avx-vnni", 2), ("avx512", 1), ("avx512-vnni-bf16", 4), ("neon-dot", 3)],
)
@pytest.mark.parametrize(("bits", "block", "depth", "has_zero_points"), BLOCKS[:3])
def test_block_scaled_weights_with_quantised_activations(feeds, kind, rows, bits, block, depth, has_zero_points):
    x, weights, run = (
        feeds.uniform(rows, depth),
        in_blocks(feeds, bits, block, depth, 70, has_zero_points),
        min(block, 32),
    )
    feeds[x][0, :run], feeds[x][-1, run : 2 * run] = (
        1,
        0,
    )  # The greatest sum that a run can have, and one with no scale.
    (found,), code, _ = run_on(kind, [matmul(x, weights, precision=INT8)], feeds)
    runs = np.pad(feeds[x], ((0, 0), (0, -depth % run))).reshape(rows, -1, run)
    largest = np.maximum(np.abs(runs).max(2, keepdims=True), 1e-30)
    quantised = (np.rint(runs * (127 / largest)) * largest / 127).reshape(rows, -1)[:, :depth]
    np.testing.assert_allclose(found, quantised @ evaluate(weights).astype(np.float64), atol=2e-5)
    assert BYTE_INSTRUCTIONS.get(kind, "pmadd") in code


def test_block_scaled_weights_after_one_column_that_is_padded(feeds):
    """The values are neighbours in the column, but not in the padded matrix."""
    rows = swap_last_axes(pad(feeds.uniform(64, 1), (0, 2), (0, 1)))
    output = rows @ in_blocks(feeds, 4, 32, 64, 9, False)
    (found,), _, _ = run_on("avx2", [output], feeds)
    np.testing.assert_allclose(found, compute([output], feeds)[0], atol=2e-5, strict=True)


def test_a_nan_survives_quantised_activations(feeds):
    x = feeds.uniform(2, 64)
    feeds[x][1, 40] = np.nan
    (found,), _, _ = run_on("avx2", [matmul(x, in_blocks(feeds, 4, 32, 64, 8, False), precision=INT8)], feeds)
    assert np.isnan(found).tolist() == [[False] * 8, [True] * 8]


def test_four_bit_weights_take_five_bits_with_their_scales(feeds):
    output = feeds.uniform(feeds.size(1), 512) @ in_blocks(feeds, 4, 32, 512, 256, False)
    assert run_on("avx2", [output], feeds)[2] == 512 * 256 * 5 // 8


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packing_bits_undoes_unpacking(feeds, bits):
    packed = constant(whole(feeds, UINT8, 9, 12))
    assert pack_bits(unpack_bits(packed, bits), bits) is packed
    np.testing.assert_array_equal(
        evaluate(pack_bits(constant(evaluate(unpack_bits(packed, bits))), bits)), packed.value
    )


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT32, np.dtype("uint64")])
def test_shifts_by_any_count(feeds, dtype):
    x, counts = feeds.given(whole(feeds, dtype, 5, 70)), feeds.given(np.arange(-2, 68).astype(dtype))
    outputs = [left_shift(x, counts), right_shift(x, counts)]
    for found, expected in zip(run_on("avx2", outputs, feeds)[0], compute(outputs, feeds), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("avx2", np.float32), ("avx2", np.float64), ("avx512", np.float32), ("neon", np.float64)]
)
def test_a_transposed_input_is_read_where_it_lies(kind, dtype):
    feeds = Feeds(dtype=dtype)
    rows, columns, depth = (feeds.size(1) for _ in range(3))
    x, y = feeds.uniform(rows, depth), feeds.uniform(columns, depth)
    output = x @ swap_last_axes(y)
    with processor_of_kind(kind) as processor:
        plan = guarded_target(True, 2, processor).plan(list(feeds), [output], Compilation())
    assert [step.op for step in plan.explain()] == ["matmul"]
    for feeds[rows], feeds[columns], feeds[depth] in (1, 1, 1), (1, 131, 77), (11, 6, 64), (2, 3, 0), (4, 0, 5):
        feeds.update({operand: feeds.array(*operand.shape) for operand in (x, y)})
        np.testing.assert_allclose(run_plan(plan, feeds)[0], feeds[x] @ feeds[y].T, atol=1e-5, strict=True)


@pytest.mark.parametrize(("kind", "at_end"), [("avx2", True), ("avx2", False), ("avx512", True), ("sse", True)])
def test_winograd_on_integers_is_exact(feeds, kind, at_end):
    image = centre(feeds.given(whole(feeds, UINT8, 2, 13, 15, 32)), constant(np.uint8(0)))
    weights = centre(constant(whole(feeds, UINT8, 3, 3, 32, 32)), constant(whole(feeds, UINT8, 32)))
    padded = pad(image, (0, 1, 1, 0), (0, 1, 1, 0))
    output = convolution(padded, weights, strides=(1, 1), dilations=(1, 1), groups=1) + image
    (found,), _, memory = run_on(kind, [output], feeds, at_end)
    np.testing.assert_array_equal(found, compute([output], feeds)[0], strict=True)
    assert memory == 16 * 32 * 32 * INT16.itemsize
