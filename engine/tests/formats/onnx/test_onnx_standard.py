"""The standard's node cases. Each must pass, unless refused_cases.txt lists it, and then it must be refused."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import graphmill_engine as gm
from onnx_models import load

pytestmark = pytest.mark.slow

REFUSED = set((Path(__file__).parent / "refused_cases.txt").read_text().split())
RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)")
"""Their expected values come from one particular generator."""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if not RANDOM.search(case.name)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def as_given(graph, feeds):
    pass


def with_constant_inputs(graph, feeds):
    graph.initializer.extend(numpy_helper.from_array(feeds.pop(name), name) for name in list(feeds))
    del graph.input[:]


def with_a_free_batch(graph, feeds):
    for value in graph.input[:1]:
        if len(dimensions := value.type.tensor_type.shape.dim) > 1:
            dimensions[0].dim_param = "batch"


def matches(found, expected, case):
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "iubO":
        return np.array_equal(found, expected)
    # The cases' absolute tolerance is below float32's rounding, and their relative one below bfloat16's.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    return np.allclose(found.astype("f8"), expected.astype("f8"), rtol, max(case.atol, 1e-5), equal_nan=True)


def passes(case, change, device):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    ((inputs, outputs),) = case.data_sets
    feeds = {value.name: as_array(array) for value, array in zip(model.graph.input, inputs, strict=True)}
    change(model.graph, feeds)
    found = gm.compile(load(model), device).run(feeds)
    pairs = zip(model.graph.output, outputs, strict=True)
    return all(matches(found[value.name], as_array(expected), case) for value, expected in pairs)


@pytest.mark.parametrize(
    ("change", "device"),
    [(as_given, "numpy"), (as_given, "cpu"), (with_constant_inputs, "numpy"), (with_a_free_batch, "numpy")],
)
def test_cases_pass(cases, change, device):
    failed = {}
    for case in cases:
        try:
            if case.name not in REFUSED and not passes(case, change, device):
                failed[case.name] = "wrong"
        except gm.GraphmillError as error:
            failed[case.name] = str(error)
    assert failed == {}


def test_the_rest_are_refused_at_load(cases):
    refused = [case for case in cases if case.name in REFUSED]
    assert len(refused) == len(REFUSED)
    for case in refused:
        with pytest.raises(gm.UnsupportedError):
            load(case.model)
