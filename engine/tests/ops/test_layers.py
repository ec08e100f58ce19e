"""The cases hold what CNTK 2.7 computed, in float64, for its blocks and layers of the same names."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphmill_engine as gm

CASES = [json.loads(line) for line in Path(__file__).with_name("layer_cases.jsonl").read_text().splitlines()]
SEQUENCE = ("batch", "sequence")


def zeros(*shape):
    return gm.parameter(0, shape=shape)


def evaluate(variable, **inputs):
    (value,) = gm.compile(gm.Graph(variable), "numpy").run(inputs).values()
    return value


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["op"])
def test_values_and_gradients_are_those_of_cntk(case, device):
    form = (lambda value: list(map(np.array, value))) if case["sequence"] else np.array
    axes = SEQUENCE[: 1 + case["sequence"]]
    operands = [gm.parameter(value, dtype="float64") for value in case["parameters"]]
    shape = np.shape(case["x"][0])[case["sequence"] :]
    operands.insert(case["xAt"], gm.input(shape, name="x", dtype="float64", dynamic_axes=axes))
    program = gm.compile(gm.Graph(gm.op(case["op"], *operands, name="y", **case["attributes"])), device)
    inputs = {"x": form(case["x"])}
    gradient = program.gradients(inputs, "y", ["x"], form(case["weights"]))["x"]
    for actual, expected in ((program.run(inputs)["y"], case["output"]), (gradient, case["gradient"])):
        for part, wanted in zip(actual, expected, strict=True):
            assert_allclose(part, np.array(wanted), rtol=1e-6, atol=1e-7, strict=True)


def test_space_to_depth_undoes_depth_to_space_at_any_size():
    spread = gm.op("DepthToSpace", gm.input((18, None, None), name="x"), blockSize=3)
    values = np.arange(2 * 18 * 2 * 5, dtype=np.float32).reshape(2, 18, 2, 5)
    assert_array_equal(evaluate(gm.op("SpaceToDepth", spread, blockSize=3), x=values), values)


def test_a_constant_sample_normalises_to_zero_without_an_epsilon():
    normal = gm.op("LayerNormalization", gm.input(2, name="x"), epsilon=0)
    assert evaluate(normal, x=[[3, 3], [1, 3]]).tolist() == [[0, 0], [-1, 1]]


def test_a_window_wider_than_the_channels():
    normal = gm.op("LocalResponseNormalization", gm.input(2, name="x"), depthRadius=10**9, alpha=2e9 + 1, beta=1)
    assert_allclose(evaluate(normal, x=[[1, 2]]), [[1 / 6, 2 / 6]], rtol=1e-6)


def test_an_lstm_gives_its_cell_and_starts_each_sequence_from_its_own_state():
    x, start = gm.input(1, name="x", dynamic_axes=SEQUENCE), gm.input(2, name="start")
    _, cell = gm.op("LSTM", x, zeros(1, 8), zeros(2, 8), zeros(8), 0, start).owner.outputs
    # With no weights every gate is a half, so the cell halves at each step.
    cells = evaluate(cell, x=[np.ones((2, 1)), np.ones((1, 1))], start=[[4, 8], [2, 6]])
    assert [steps.tolist() for steps in cells] == [[[2, 4], [1, 2]], [[1, 3]]]


@pytest.mark.parametrize(
    ("op", "axes", "shapes", "attributes", "message"),
    [
        ("LSTM", ["batch"], [(3,), (3, 8), (2, 8), (8,)], {}, "Expected a sequence"),
        ("LSTM", SEQUENCE, [(3,), (8, 3), (2, 8), (8,)], {}, r"\[3, 8\] for 'weights'.*reverse"),
        ("LSTM", SEQUENCE, [(3,), (3, 8), (8, 2), (8,)], {}, r"\[2, 8\] for 'recurrentWeights'.*reverse"),
        ("LSTM", SEQUENCE, [(3,), (3, 8), (2, 8), (8,), (3,)], {}, r"initial state of shape \[2\]"),
        ("GRU", SEQUENCE, [(3,), (3, 6), (2, 4), (2, 2), (4,)], {}, r"\[6\] for 'bias', but got \[4\]"),
        ("DepthToSpace", ["batch"], [(6, 2, 2)], {"blockSize": 2}, r"multiples of \[4, 1, 1\]"),
        ("Gemm", ["batch"], [(3,), (3,)], {}, "two matrices"),
        ("Dense", ["batch"], [(3,), (3, 2)], {"activation": "relu"}, "Did you mean 'ReLU'"),
    ],
)
def test_operands_that_do_not_fit_are_explained(op, axes, shapes, attributes, message):
    with pytest.raises(gm.ModelError, match=f"'layer'.*{message}"):
        gm.op(
            op,
            gm.input(shapes[0], dynamic_axes=axes),
            *(zeros(*shape) for shape in shapes[1:]),
            name="layer",
            **attributes,
        )


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LayerNormalization", {}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"doVarianceScaling": False}),
        ("LocalResponseNormalization", {"depthRadius": 1}),
        ("Pooling", {"poolingType": "average", "poolingWindowShape": [2, 2]}),
        ("Pooling", {"poolingType": "average", "poolingWindowShape": [3, 3], "autoPadding": True}),
        ("CosDistance", {}),
    ],
)
def test_float16_does_not_overflow_on_the_way_to_a_result_that_fits(op, attributes):
    values = np.random.default_rng(0).uniform(20_000, 60_000, (1, 2, 3, 3)).astype(np.float16)

    def result(dtype):
        x = gm.input((2, 3, 3), name="x", dtype=dtype)
        z = gm.op(op, *[x] * (1 + (op == "CosDistance")), name="z", **attributes)
        return gm.compile(gm.Graph(z), "numpy").run({"x": values.astype(dtype)})["z"]

    assert result("float16").dtype == np.float16
    np.testing.assert_allclose(result("float16"), result("float64"), rtol=2e-3)
