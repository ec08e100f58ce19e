"""Custom ops find their kernels through an entry point, and never by importing what a file names."""

import sys

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_files import ModelFile, Shape
from cntk_helpers import Network, assert_same, batch, steps
from graphmill_engine.ops.custom import installed_kernels
from graphmill_engine.support.errors import InputError, UnsupportedError

PLUGIN = """
def shapes(operands, attributes):
    return [operands[0], ()]

def forward(arrays, attributes):
    return [attributes["factor"] * arrays[0] ** 2, arrays[0].sum(-1)]

def backward(arrays, index, gradient, attributes):
    return [gradient[..., None] + 0 * arrays[0] if index else gradient * 2 * attributes["factor"] * arrays[0]]

class Doubling:
    @staticmethod
    def forward(arrays, attributes):
        return [2 * arrays[0]]
"""


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (tmp_path / "squaring_plugin.py").write_text(PLUGIN)
    (tmp_path / "never_imported.py").write_text("raise SystemExit")
    (folder := tmp_path / "squaring-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: squaring\nVersion: 1\n")
    entries = "[graphmill.kernels]\nlayers.Square = squaring_plugin\ndouble = squaring_plugin:Doubling\n"
    (folder / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    installed_kernels.cache_clear()
    yield
    installed_kernels.cache_clear()
    sys.modules.pop("squaring_plugin", None)


def with_user_function(module):
    file = ModelFile()
    x = file.input("x", 2)
    state = {"module": module, "class": "Square", "state": {"factor": 3.0}}
    file.functions.append({"type": "UserDefinedFunction", "uid": "User1", "inputs": [x], "user_defined_state": state})
    others = file.add("ReLU", "ReLU2", "User1_Output_1", name="sum"), file.add("ReLU", "ReLU3", x, name="plain")
    file.add("Combine", "Root", "User1_Output_0", *others)
    return gm.compile(gm.load(file.content()), "numpy")


def test_a_user_defined_function_runs_its_kernel():
    result = with_user_function("layers").run({"x": [[1, 2]]})
    assert_same(result["User1_Output_0"], [[3, 12]])
    assert_same(result["sum"], [3])


def test_without_a_kernel_only_what_depends_on_the_node_fails():
    program = with_user_function("never_imported")
    assert_same(program.run({"x": [[1, -2]]}, ["plain"])["plain"], [[1, 0]])
    with pytest.raises(UnsupportedError, match=r"'User1'.*No kernel named 'never_imported\.Square'"):
        program.run({"x": [[1, 2]]}, ["sum"])


@pytest.mark.parametrize("index", [0, 1])
def test_a_kernel_gives_gradients(index):
    network, settings = Network(), {"outputCount": 2, "customAttributes": {"factor": 3}}
    node = network.node("CustomProxyOp", steps([[1, 2], [3, 4]], [[5, 6]]), customOp="layers.Square", **settings)
    network.assert_gradients_match_differences(node.outputs[index])


def test_a_kernel_with_only_a_forward_method():
    network = Network()
    output = network("CustomProxyOp", batch([[1, 2]]), customOp="double")
    assert_same(network.value(output), [[2, 4]])
    with pytest.raises(UnsupportedError, match="no gradient"):
        network.gradient(output, network.leaves[0])
    with pytest.raises(InputError, match=r"shape \[1, 3\], but got \[1, 2\]"):
        network.value(network("CustomProxyOp", batch([[1, 2]]), customOp="double", outputShape=[3]))


def test_a_kernel_inside_a_recurrence():
    network = Network()
    before = network("PastValue", None)
    output = before.owner.operands[0] = network(
        "Plus", network("CustomProxyOp", before, customOp="double"), steps([1] * 3, [2])
    )
    assert_same(network.value(output), steps([1, 3, 7], [2]))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("CustomProxyOp", {"customOp": "absent", "outputShape": Shape((2,))}),
        ("LatticeSequenceWithSoftmax", {"PhonePath": "phones.txt", "SeqGammarAMF": 14.0, "DoReferenceAlign": True}),
    ],
)
def test_ops_that_cannot_run_keep_their_attributes(op, attributes):
    file = ModelFile()
    file.add(op, "Loss1", *[file.input("x", 2)] * 4, **attributes)
    graph = gm.load(file.content())
    assert attributes.items() <= graph.functions[0].attributes.items()
    with pytest.raises(UnsupportedError, match=f"'Loss1' .{op}."):
        gm.compile(graph, "numpy").run({"x": np.ones((1, 2))})


def test_a_function_without_a_kernel_can_be_given():
    program = with_user_function("not_installed")
    result = program.evaluate(
        gm.Request({"User1_Output_1": [-1, 2]}, ["sum"], reductions=[gm.Reduction("most", "sum", "Max", "batch")])
    )
    assert (result.outputs["sum"].tolist(), result.reductions["most"]) == ([0, 2], 2)
    with pytest.raises(InputError, match="'sum' cannot be given: it comes after a node without a kernel"):
        program.run({"sum": [1]}, ["sum"])
