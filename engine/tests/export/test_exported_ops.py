import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphmill_engine as gm
from core_helpers import compute
from exporting import SEQUENCE, assert_exports, run_in_onnx_runtime, weights
from graphmill_engine.core.walk import in_order
from graphmill_engine.export.model import model_of
from onnx_models import parse
from random_graphs import RandomGraph

LAYERS = Path(__file__).parents[1].joinpath("ops/layer_cases.jsonl").read_text().splitlines()
UNARY = ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"]
UNARY += ["Log", "Sqrt", "Reciprocal", "ELU", "Softplus", "StraightThrough"]


def image(*shape, dtype="float32"):
    return gm.input(shape or (4, 8, 9), name="x", dtype=dtype)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 700), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_core_graphs(seeds):
    compared = 0
    for graph in map(RandomGraph, seeds):
        is_empty = any(0 in map(graph.known, value.shape) for value in graph.values)
        has_wide_erf = any(node.op.name == "erf" and node.dtype == np.float64 for node in in_order(graph.outputs))
        if is_empty or has_wide_erf:
            continue  # ONNX Runtime has no Scan of no steps, no top 0, and no Erf for float64.
        inputs = {f"x{number}": node for number, node in enumerate(graph.feeds)}
        model = model_of(inputs, {f"y{number}": node for number, node in enumerate(graph.outputs)}, {})
        found = run_in_onnx_runtime(model, {key: np.asarray(graph.feeds[x], x.dtype) for key, x in inputs.items()})
        for value, expected in zip(found.values(), compute(graph.outputs, graph.feeds), strict=True):
            assert_allclose(value, expected, 1e-4, 1e-5, strict=True)
        compared += 1
    assert compared > len(seeds) / 2


@pytest.mark.parametrize("case", [json.loads(line) for line in LAYERS], ids=lambda case: case["op"])
def test_the_layers_of_graph_json(case):
    operands = [gm.parameter(value) for value in case["parameters"]]
    shape = np.shape(case["x"][0])[case["sequence"] :]
    operands.insert(case["xAt"], gm.input(shape, dynamic_axes=SEQUENCE[: 1 + case["sequence"]]))
    assert_exports(gm.op(case["op"], *operands, **case["attributes"]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_at_their_edges(dtype):
    x = gm.input(11, name="x", dtype=dtype)
    values = [[0, 1e-3, -0.3, 0.9, 1, -1, 2, -9, np.inf, -np.inf, np.nan]]
    assert_exports(*(gm.op(op, x, name=op) for op in UNARY), x=values)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"strides": [2, 3]},
        {"autoPadding": [False, True], "dilation": [2, 1]},
        {"autoPadding": [False, False], "lowerPad": [4, 0], "upperPad": [0, 1], "groups": 2},
        {"transpose": True, "strides": [2, 2]},
        {"transpose": True, "strides": [3, 2], "autoPadding": [False, False], "outputShape": [4, 25, 18]},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_convolution(attributes, dtype):
    kernels = weights(4, 4 // attributes.get("groups", 1), 3, 2, dtype=dtype)
    ops = assert_exports(gm.op("Convolution", kernels, image(dtype=dtype), **attributes))
    if dtype == "float32":
        assert ops["ConvTranspose" if "transpose" in attributes else "Conv"] == 1
        assert not ops["Transpose"] + ops["Pad"]


@pytest.mark.parametrize("free", [5, 8])
def test_an_image_of_free_size(free):
    features = gm.op("Convolution", weights(3, 2, 3, 3), image(2, None, None), strides=[2, 2])
    window = {"poolingWindowShape": [2, 2], "strides": [2, 2], "autoPadding": [True, True]}
    pooled = (gm.op("Pooling", features, poolingType=kind, **window) for kind in ("max", "average"))
    assert assert_exports(*pooled, free=free)["Conv"] == 1


@pytest.mark.parametrize(
    "attributes",
    [{}, {"autoPadding": [True, True]}, {"autoPadding": [True, True], "includePad": True}, {"ceilOutDim": True}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling(kind, attributes):
    attributes = {"poolingType": kind, "poolingWindowShape": [3, 2], "strides": [2, 2], **attributes}
    assert assert_exports(gm.op("Pooling", image(), **attributes)) == {f"{kind.capitalize()}Pool": 1}
    # ONNX Runtime merges a Pad into the pooling after it.
    padded = gm.op("Pad", image(), paddingHead=[0, 1, 1], paddingFoot=[0, 2, 1])
    assert_exports(gm.op("Pooling", padded, **attributes))


def test_a_window_of_padding_alone():
    assert_exports(gm.op("Pooling", image(), poolingWindowShape=[2, 2], lowerPad=[2, 0]))


@pytest.mark.parametrize("relative", [False, True])
def test_pooling_of_regions(relative):
    regions = np.array([[[0, 0, 5, 7], [2.5, 1, 3, 20]], [[4, 4, 4, 4], [1, 2, 8, 6]]]) / (9 if relative else 1)
    corners = gm.input((2, 4), name="regions")
    pooled = gm.op("ROIPooling", image(), corners, roiOutputShape=[2, 3], relativeRegions=relative)
    assert assert_exports(pooled, lengths=(1, 1), regions=regions)["MaxRoiPool"] == 1


def test_a_classifier_is_written_as_its_layers():
    x = gm.op("Convolution", weights(5, 4, 1, 1), image(), strides=[2, 2])
    x = gm.op("BatchNormalization", x, weights(5), weights(5), weights(5), weights(5) + 1, spatial=True)
    x = gm.op("Pooling", gm.op("ReLU", x), poolingType="average")
    ops = assert_exports(gm.op("Dense", x, weights(5, 1, 1, 3), weights(3), activation="Softmax"))
    assert list(ops.elements()) == ["Conv", "BatchNormalization", "Relu", "ReduceMean", "Reshape", "Gemm", "Softmax"]


def test_softmax_however_it_is_spelled():
    x = image()
    by_hand = gm.op("Exp", x - gm.op("ReduceElements", x, reductionOpName="LogSum", axis=1))
    assert assert_exports(by_hand) == assert_exports(gm.op("Softmax", x, axis=0)) == {"Softmax": 1}
    assert assert_exports(gm.op("LogSoftmax", x)) == {"Reshape": 2, "LogSoftmax": 1}


@pytest.mark.parametrize("op", ["Sum", "LogSum", "Mean", "Max", "Min", "Prod", "All", "Any", "Argmax", "Argmin"])
def test_reductions_over_dynamic_axes(op):
    x = gm.input((2, 3), dynamic_axes=SEQUENCE)
    assert_exports(
        *(gm.op("ReduceElements", x, reductionOpName=op, axis=axis) for axis in ("sequence", "batch", "all"))
    )


def test_the_logarithm_of_a_small_sigmoid():
    x = gm.input(3, name="x")
    assert_exports(gm.op("Log", gm.op("Sigmoid", x) * 0.5), lengths=[1], x=[[-30, -14, 3]])


def test_float64_keeps_its_digits_in_onnx_runtimes_fusions():
    x = gm.input(3, dtype="float64")
    matrix = weights(3, 3, dtype="float64")
    outputs = (x * 0.3) @ matrix, (x @ matrix) * 0.3, gm.op("LayerNormalization", x), x * gm.op("Sigmoid", x * 1.7)
    assert_exports(*outputs)


def test_a_called_onnx_model():
    model = parse("(float[n, 3] x) => (float[n, 3] y) { t = Tanh(x) y = Softmax(t) }")
    call = {"name": "y", "op": "Call", "inputs": ["x"], "attributes": {"model": "inner"}}
    document = {"version": 1, "inputs": [{"name": "x", "shape": [3]}], "nodes": [call], "outputs": ["y"]}
    graph = gm.load(document, models={"inner": gm.load(model.SerializeToString())})
    assert assert_exports(*graph.outputs) == {"Tanh": 1, "Softmax": 1}


def test_indices_that_are_integers():
    x = gm.input(2, name="x", dtype="int64")
    assert_exports(gm.op("Gather", weights(6, 3), x), lengths=(1, 1), x=[[0, 5], [2, 2]])


def test_a_graph_may_be_deeper_than_pythons_stack():
    x = gm.input(2)
    for _ in range(1100):
        x = -x
    assert assert_exports(x) == {"Neg": 1100}
