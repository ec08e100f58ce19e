"""Comparing exported models with their originals, on inputs that the export's own check has not seen."""

from collections import Counter

import numpy as np
import onnx
from numpy.testing import assert_allclose

import graphmill_engine as gm
from graphmill_engine.export.model import export
from onnx_models import onnxruntime

SEQUENCE = ("batch", "sequence")
RANDOM = np.random.default_rng(0)


def weights(*shape, dtype="float32"):
    return gm.parameter(RANDOM.uniform(-0.6, 0.6, shape), dtype=dtype)


def run_in_onnx_runtime(model, inputs):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    return dict(zip((port.name for port in session.get_outputs()), results, strict=True))


def assert_exports(*outputs, lengths=(4, 1, 7, 3), free=7, **given):
    """Gives how often the model has each op."""
    graph = gm.Graph(outputs)
    model, inputs, flat = export(graph, graph.outputs).model, {}, {}
    for variable in graph.inputs:
        key, is_sequence = graph.key(variable), len(variable.dynamic_axes) > 1
        rows = [sum(lengths) if is_sequence else len(lengths)] if variable.dynamic_axes else []
        array = given.get(key, RANDOM.standard_normal([*rows, *(size or free for size in variable.shape)]))
        flat |= {key: np.asarray(array, variable.dtype), f"{key}.lengths": np.array(lengths)}
        inputs[key] = gm.Sequences(flat[key], lengths) if is_sequence else flat[key]
    found = run_in_onnx_runtime(model, flat)
    for key, expected in gm.compile(graph, "numpy").run(inputs).items():
        if isinstance(expected, list):
            assert list(found.get(f"{key}.lengths", lengths)) == list(map(len, expected))
            expected = np.concatenate(expected)
        tolerance = {2: 1e-2, 4: 1e-5, 8: 1e-13}[expected.itemsize]
        assert_allclose(found[key], expected, 10 * tolerance, tolerance, strict=True)
    return Counter(node.op_type for node in model.graph.node)
