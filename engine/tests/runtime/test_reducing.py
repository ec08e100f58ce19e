"""Masks, L2, TopK and reduced gradients, against numpy on the elements that are kept."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphmill_engine as gm
import onnx_models
from onnx_models import DEVICES, normal, parse
from pool_helpers import assert_same, dense, load, node, random, run_together, sequence

ORACLES = {"Sum": np.sum, "Mean": np.mean, "Max": np.max, "Min": np.min, "Prod": np.prod, "All": np.all, "Any": np.any}
ORACLES |= {"LogSum": np.logaddexp.reduce, "L2": np.linalg.norm, "Argmax": np.argmax, "Argmin": np.argmin}
MASK = np.int64([[1, 1, 0, 1], [0, 2, 0, 0], [0, 1, 1, 1]])


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def padded(kind="float"):
    return onnx_models.load(
        parse(f"({kind}[n, t, 2] x, int64[n, t] mask) => ({kind}[n, t, 2] y) {{ y = Identity(x) }}")
    )


def stepped():
    return load([sequence("x", 2), sequence("mask", 1)], [node("y", "NoOp", "x")])


def reduce(graph, device, inputs, *reductions, **more):
    return gm.compile(graph, device).evaluate(gm.Request(inputs, [], reductions=reductions, **more)).reductions


def over_kept(op, line, mask):
    found = ORACLES[op](line[mask != 0], **({} if op == "L2" else {"axis": 0}))
    return np.flatnonzero(mask)[found] if op.startswith("Arg") else found


def test_a_mask_leaves_elements_out(device):
    x = np.where(MASK[..., None], normal(3, 4, 2), np.nan).astype(np.float32)
    x[0, 0, 0] = 0
    for graph, axis, inputs in [
        (padded(), 1, {"x": x, "mask": MASK}),
        (stepped(), "sequence", {"x": list(x), "mask": list(MASK[..., None])}),
    ]:
        asked = [gm.Reduction(op, "y", op, axis, mask="mask") for op in ORACLES]
        asked += [gm.Reduction(f"all {op}", "y", op, mask="mask") for op in ("Mean", "Argmax")]
        found = reduce(graph, device, inputs, *asked)
        for op in ORACLES:
            expected = [[over_kept(op, x[n, :, c], MASK[n]) for c in range(2)] for n in range(3)]
            assert_allclose(found[op], expected, 1e-5, 1e-6, err_msg=op)
        assert_allclose(found["all Mean"], np.nanmean(x), 1e-5)
        assert found["all Argmax"] == np.nanargmax(x)


def test_where_nothing_is_kept():
    inputs = {"x": normal(1, 2, 2), "mask": [[0, 0]]}
    expected = {"Sum": 0, "Mean": np.nan, "Max": -np.inf, "LogSum": -np.inf, "All": True, "Argmin": -1, "L2": 0}
    found = reduce(padded(), "numpy", inputs, *(gm.Reduction(op, "y", op, mask="mask") for op in expected))
    assert_array_equal(list(found.values()), list(expected.values()))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_norm_whose_squares_do_not_fit(device, scale):
    found = reduce(padded(), device, {"x": np.float32([[[3, 4]]]) * scale}, gm.Reduction("n", "y", "L2"))["n"]
    assert found.dtype == np.float32 and found == pytest.approx(5 * scale, rel=1e-6, abs=0)


@pytest.mark.parametrize(("kind", "k"), [("float", 3), ("float", 20), ("uint8", 20), ("int64", 3), ("float16", 3)])
def test_the_top_are_largest_first_and_of_equals_the_earliest(device, kind, k):
    graph, generator = padded(kind), np.random.default_rng(0)
    x, mask = generator.integers(0, 4, (3, 24, 2)).astype(graph.inputs[0].dtype), generator.integers(0, 2, (3, 24))
    mask[0, 2:] = 0
    asked = gm.Reduction("top", "y", "TopK", 1, k=k), gm.Reduction("kept", "y", "TopK", -2, k=k, mask="mask")
    found = reduce(graph, device, {"x": x, "mask": mask}, *asked)
    order = np.argsort(-x.astype(float), 1, "stable")[:, :k]
    assert_array_equal(found["top.indices"], order, strict=True)
    assert_array_equal(found["top"], np.take_along_axis(x, order, 1), strict=True)
    order = np.argsort(np.where(mask[..., None], -x.astype(float), np.inf), 1, "stable")[:, :k]
    kept = np.broadcast_to(np.arange(k)[:, None] < mask.sum(1)[:, None, None], order.shape)
    assert_array_equal(found["kept.indices"], np.where(kept, order, -1))
    assert_array_equal(found["kept"][kept], np.take_along_axis(x, order, 1)[kept])


def test_the_top_steps_and_the_top_of_a_batch(device):
    x = [np.float32([[1, 6], [3, 5], [2, 7]]), np.float32([[9, 8]])]
    found = reduce(stepped(), device, {"x": x}, gm.Reduction("top", "y", "TopK", "sequence", k=2))
    assert found["top"].tolist() == [[[3, 7], [2, 6]], [[9, 8], [-np.inf, -np.inf]]]
    assert found["top.indices"].tolist() == [[[1, 2], [2, 0]], [[0, 0], [-1, -1]]]
    found = reduce(stepped(), device, {"x": x[0]}, gm.Reduction("top", "y", "TopK", "batch", k=1))
    assert found["top.indices"].tolist() == [[1, 2]]


def test_a_reduced_gradient_does_not_come_back_whole(device):
    program, inputs, weights = gm.compile(dense(), device), {"x": random(0, 2, 3)}, random(1, 2, 4)
    whole = program.gradients(inputs, "z", ["x", "W"], weights)
    asked = [gm.Reduction("norm", op="L2", axis=-1, gradient="x")]
    for wrt in ["x", "W"], ["W"]:
        result = program.evaluate(
            gm.Request(inputs, reductions=asked, gradients=gm.Gradients("z", wrt, weights=weights))
        )
        assert_same(result.reductions, {"norm": np.linalg.norm(whole["x"], axis=-1)})
        assert_same(result.gradients, {"W": whole["W"]})


def test_masked_reductions_and_top_share_a_run():
    asked = [gm.Reduction(op, "y", op, 1, mask="mask") for op in ("Mean", "L2", "Argmax")]
    asked.append(gm.Reduction("top", "y", "TopK", 1, k=2, mask="mask"))
    requests = [gm.Request({"x": normal(n, 4, 2), "mask": MASK[:n]}, [], reductions=asked) for n in (1, 3)]
    for request, future in zip(requests, run_together(padded(), requests), strict=True):
        assert future.result().batch_size == 2
        assert_same(future.result().result.reductions, reduce(padded(), "numpy", request.inputs, *asked))


def test_masked_reductions_are_compiled():
    program = gm.compile(padded())
    asked = [gm.Reduction(op, "y", op, 1, mask="mask") for op in ORACLES]
    program.evaluate(gm.Request({"x": normal(3, 4, 2), "mask": MASK}, [], reductions=asked))
    (plan,) = program._evaluator.plans.values()
    assert {step.backend for step in plan.explain()} == {"cpu"}


@pytest.mark.parametrize(
    ("reduction", "message"),
    [
        (gm.Reduction("r", "y", "TopK", 1), "TopK needs 'k'"),
        (gm.Reduction("r", "y", "TopK", 1, k=0), "TopK needs 'k'"),
        (gm.Reduction("r", "y", "Sum", k=2), "Only TopK takes 'k'"),
        (gm.Reduction("r", "y", "TopK", k=2), "one axis"),
        (gm.Reduction("r", "y", "TopK", 1, k=5), "top 5 of 4"),
        (gm.Reduction("r", "y", "TopK", 2, k=3), "top 3 of 2"),
        (gm.Reduction("r", "mask", "Sum", mask="y"), "leading axes"),
        (gm.Reduction("r", "y", "Sum", mask="mask"), r"leading axes.*\[3, 3\] and \[3, 4, 2\]"),
        (gm.Reduction("r", op="Sum"), "either 'of' or 'gradient'"),
        (gm.Reduction("r", "y", "Sum", gradient="x"), "either 'of' or 'gradient'"),
        (gm.Reduction("r", op="Sum", gradient="x"), "no 'gradients'"),
    ],
)
def test_refusals(reduction, message):
    with pytest.raises(gm.InputError, match=message):
        reduce(padded(), "numpy", {"x": normal(3, 4, 2), "mask": MASK[:, :3]}, reduction)
