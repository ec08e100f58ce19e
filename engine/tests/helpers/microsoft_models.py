"""Models of one of ONNX Runtime's own ops, whose free dimensions have names."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphmill_engine as gm
from onnx_models import load, normal, run_peer


class Fed:
    """An input. A string in its shape is a free dimension, and `make(shape, sizes)` gives its value."""

    def __init__(self, *shape, dtype="float32", make=None):
        self.shape, self.dtype, self.make = shape, np.dtype(dtype), make

    def value(self, sizes, seed):
        shape = [sizes.get(size, size) for size in self.shape]
        return np.asarray(self.make(shape, sizes) if self.make else normal(*shape, seed=seed)).astype(self.dtype)


def integers(low, high, *shape, dtype="int32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


class Case:
    """One node. An operand is `Fed`, an array to store, or None; `outputs` says which of them are wanted."""

    def __init__(self, op, *operands, outputs=(True,), domain="com.microsoft", standard_opset=21, **attributes):
        names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
        given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
        self.fed = {name: operand for name, operand in given.items() if isinstance(operand, Fed)}
        stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in given.items() if name not in self.fed]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.fed.items()
        ]
        results = [f"y{index}" if wanted else "" for index, wanted in enumerate(outputs)]
        node = helper.make_node(op, names, results, domain=domain, **attributes)
        graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=y) for y in results if y], stored)
        opsets = [helper.make_opsetid("", standard_opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, **sizes):
        return {name: fed.value(sizes, seed) for seed, (name, fed) in enumerate(self.fed.items())}

    def run(self, device="numpy", **sizes):
        return list(gm.compile(load(self.model), device).run(self.feeds(**sizes)).values())

    def check(self, *all_sizes, device="numpy", tolerance=1e-5):
        """One program must agree with ONNX Runtime at all these sizes, relative to each output's largest value."""
        program = gm.compile(load(self.model), device)
        for sizes in all_sizes or [{}]:
            feeds = self.feeds(**sizes)
            for found, expected in zip(program.run(feeds).values(), run_peer(self.model, feeds), strict=True):
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                found, expected = found.astype("f8"), expected.astype("f8")
                largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest)
