"""What the optimiser makes of typical layers, and that the results are still right."""

import numpy as np
import pytest

from core_helpers import Feeds, compute, make_plan, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.compositions import log_sum_exp, relu, softmax, standardize
from graphmill_engine.core.elementwise import erf, sigmoid, sin, sqrt, tanh
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.indexing import densify
from graphmill_engine.core.movement import TRANSPOSE, drop_axes, pad, reshape, slice_axis, transpose, windows
from graphmill_engine.core.node import constant
from graphmill_engine.core.products import convolution
from graphmill_engine.core.reductions import identity_of, reduce
from graphmill_engine.core.sequences import Recurrence, state
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.optimise import optimise
from graphmill_engine.targets.cpu import jit
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.runner import write_helper, write_leader
from graphmill_engine.targets.cpu.target import CpuTarget
from guard_pages import guarded_target


def weights(feeds, *shape):
    return constant(feeds.array(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5))


def normalised_convolution(feeds, x, size, features, padding=1):
    """Channels first, as the formats lower it."""
    padded = pad(transpose(x, (0, 2, 3, 1)), (0, padding, padding, 0), (0, padding, padding, 0))
    y = convolution(
        padded, weights(feeds, size, size, x.shape[1], features), strides=(1, 1), dilations=(1, 1), groups=1
    )
    mean, variance, scale, bias = (constant(feeds.array(features, 1, 1, low=0.5)) for _ in range(4))
    return (transpose(y, (0, 3, 1, 2)) - mean) / sqrt(variance + 1e-5) * scale + bias


def residual_network(feeds, height=13, width=17):
    x = relu(normalised_convolution(feeds, feeds.uniform(feeds.size(2), 3, height, width), 3, 32))
    x = relu(normalised_convolution(feeds, relu(normalised_convolution(feeds, x, 3, 48)), 1, 32, 0) + x)
    view = windows(
        pad(x, (0, 0, 1, 1), (0, 0, 1, 1), -np.inf), axes=(2, 3), window=(3, 3), strides=(2, 2), dilations=(1, 1)
    )
    return drop_axes(reduce(drop_axes(reduce(view, "max", (4, 5)), (4, 5)), "sum", (2, 3)), (2, 3))


def gated_recurrence(feeds):
    packing = feeds.packing([4, 9, 1])
    x = feeds.uniform(packing.rows, 5)
    before = state(object(), 0, x.dtype, (packing.rows, 24))
    gate, candidate = (x @ weights(feeds, 5, 24) + before @ weights(feeds, 24, 24) for _ in range(2))
    update = sigmoid(gate) * tanh(candidate)
    return Recurrence(packing, (before,), (constant(0, x.dtype),), (update,), (1,)).value(update)


def checked_steps(output, feeds):
    plan = make_plan([output], feeds, "cpu")
    (expected,) = compute([output], feeds)
    np.testing.assert_allclose(run_plan(plan, feeds)[0], expected, rtol=1e-5, atol=1e-5 * abs(expected).max())
    return [step.op for step in plan.explain() if step.backend == "cpu"]


@pytest.fixture
def feeds():
    return Feeds(dtype=np.float32)


def test_a_dense_layer_is_one_kernel(feeds):
    layer = relu(feeds.uniform(feeds.size(7), 30) @ weights(feeds, 30, 70) + weights(feeds, 70))
    assert checked_steps(layer, feeds) == ["matmul"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("function", [softmax, log_sum_exp, lambda x, axes: standardize(x, axes, 1e-5) * 2 + 1])
def test_a_normalisation_is_one_kernel(feeds, function, axis):
    assert checked_steps(function(erf(feeds.uniform(feeds.size(37), 50)), [axis]), feeds) == ["reduce"]


def test_a_residual_network_stays_channels_last(feeds):
    # One copy pads and transposes the image; Winograd's two transforms and product count as convolutions.
    assert checked_steps(residual_network(feeds), feeds) == ["pad", *["convolution"] * 5, "reduce", "reduce"]


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("height", "width", "fixed"), [(5, 4, True), (7, 9, True), (14, 12, True), (1, 3, False)])
def test_winograd_tiles_that_overhang(feeds, height, width, fixed, at_end):
    output = residual_network(feeds, *(size if fixed else feeds.size(size) for size in (height, width)))
    (found,) = run_plan(guarded_target(at_end, 2).plan(list(feeds), [output], Compilation()), feeds)
    np.testing.assert_allclose(found, compute([output], feeds)[0], rtol=1e-5, atol=1e-5)


def test_a_recurrence_runs_natively_with_its_gates_merged(feeds):
    steps = checked_steps(gated_recurrence(feeds), feeds)
    assert steps[steps.index("scan") :].count("matmul") == 1


def test_a_one_hot_product_is_a_row_lookup(feeds):
    count = (feeds.size(3),)
    parts = feeds.given([0, 2, 2], count), feeds.given([999, 5, 7], count), feeds.uniform(*count)
    steps = checked_steps(densify(*parts, shape=(feeds.size(3), 1000)) @ weights(feeds, 1000, 20), feeds)
    assert "matmul" not in steps
    assert "densify" not in steps


@pytest.mark.parametrize(
    ("processor", "machine"),
    [
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183),
        (Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"), 62),
        (Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+avx512f,+fma"), 62),
    ],
)
def test_every_kind_of_kernel_compiles_for_other_processors(feeds, processor, machine):
    backend, compilation = CpuTarget(1, processor), Compilation()
    matrix = feeds.uniform(feeds.size(20), 20)
    strided = [transpose(sin(matrix), (1, 0)), slice_axis(matrix, 1, 1, 9, 2), transpose(matrix, (1, 0)) @ matrix]
    networks = [softmax(erf(residual_network(feeds)), [1]), gated_recurrence(feeds)]
    outputs = backend.optimise([*networks, *strided], compilation)
    rows = [
        row for native in backend.native_work(backend.schedule(outputs), compilation).values() for row in native.rows
    ]
    for text in {write_leader(processor), write_helper(processor), *(text for row in rows for text in row.texts())}:
        header = jit.compile_object(text, "kernel", processor)[:20]
        assert (header[:4], header[18]) == (b"\x7fELF", machine)


@pytest.mark.parametrize("batch", [0, 3, "fixed"])
def test_large_images_go_through_the_first_layers_one_at_a_time(feeds, batch):
    images = feeds.uniform(3 if batch == "fixed" else feeds.size(batch), 3, 60, 62)
    early = relu(normalised_convolution(feeds, images, 3, 32))
    across_batch = early - reduce(early, "sum", [0])
    outputs = [normalised_convolution(feeds, early, 3, 4), normalised_convolution(feeds, across_batch, 1, 2, 0)]
    plan = guarded_target(True, 2).plan(list(feeds), outputs, Compilation())
    (segment,) = (step for step in plan.steps if step.fresh)
    assert any(row.jump for row in segment._rows)
    for found, expected in zip(run_plan(plan, feeds), compute(outputs, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_a_profile_times_each_kernel_of_a_loop(feeds):
    output, timings = gated_recurrence(feeds), []
    plan = make_plan([output], feeds, "cpu")
    np.testing.assert_array_equal(run_plan(plan, feeds, timings=timings)[0], run_plan(plan, feeds)[0])
    assert [step.op for step in timings] == [step.op for step in plan.explain()]
    assert all(step.seconds > 0 for step in timings)


def test_winograd_rounds_within_two_millionths_of_the_largest_value():
    random, results = np.random.default_rng(0), []
    image, kernel = np.float32(random.normal(size=(1, 18, 18, 64))), np.float32(random.normal(size=(3, 3, 64, 64)))
    for dtype, device in (np.float32, "cpu"), (np.float64, "numpy"):
        feeds = Feeds()
        operands = feeds.given(image.astype(dtype)), constant(kernel.astype(dtype))
        results += compute([convolution(*operands, strides=(1, 1), dilations=(1, 1), groups=1)], feeds, device)
    np.testing.assert_allclose(*results, rtol=0, atol=2e-6 * abs(results[1]).max())


@pytest.mark.parametrize("batch", [0, 1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weights_gradient_is_one_product(feeds, batch, transposed):
    x, matrix = feeds.uniform(feeds.size(batch), 131), feeds.uniform(*((150, 131) if transposed else (131, 150)))
    y = x @ (transpose(matrix, (1, 0)) if transposed else matrix)
    outputs = gradients(y, feeds.uniform(*y.shape), [matrix])
    plan = guarded_target(True, 2).plan(list(feeds), outputs, Compilation())
    assert [step.op for step in plan.explain()] == ["copy", "matmul"]
    np.testing.assert_allclose(run_plan(plan, feeds)[0], compute(outputs, feeds)[0], atol=1e-6, strict=True)


def test_a_channel_shuffle_stays_channels_last(feeds):
    x = normalised_convolution(feeds, feeds.uniform(feeds.size(2), 3, 5, 7), 1, 36, 0)
    shuffled = reshape(transpose(reshape(x, (x.shape[0], 4, 9, 5, 7)), (0, 2, 1, 3, 4)), x.shape)
    output = transpose(normalised_convolution(feeds, shuffled, 1, 8, 0), (0, 2, 3, 1))
    checked_steps(output, feeds)
    moves = [node["order"] for node in in_order(optimise([output])) if node.op is TRANSPOSE and not node.fixed]
    assert moves == [(0, 2, 3, 1), (0, 1, 2, 4, 3)]  # The image, and the shuffle itself.


@pytest.mark.parametrize(("kind", "fill"), [("sum", 0), ("sum", 1), ("max", -np.inf), ("max", 0)])
def test_a_window_larger_than_its_image(feeds, kind, fill):
    padded = pad(feeds.uniform(2, 3, 4, high=0), (0, 1, 0), (0, 46, 56), fill)
    view = windows(padded, axes=(1, 2), window=(50, 60), strides=(50, 60), dilations=(1, 1))
    output = reduce(view, kind, (3, 4))
    checked_steps(output, feeds)
    (optimised,) = optimise([output])
    assert optimised.inputs[0].shape[3:] == ((4, 4) if fill == identity_of(kind, output.dtype) else (50, 60))
