"""Dropping a graph or a program frees it at once, with the collector off."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_files import assorted, nested_blocks, running_sum
from graphmill_engine.core.node import Node
from onnx_models import DEVICES, attention_block, load, local_functions, loop_with_branch, normal, parse, single


def recurrence():
    x, ahead = gm.input(2, name="x", dynamic_axes=("batch", "sequence")), gm.placeholder(2)
    before = gm.op("PastValue", ahead, 0, name="before")
    state = gm.op("Tanh", x + gm.times(before, gm.parameter(np.eye(2), name="W")), name="state")
    gm.bind(ahead, state)
    return gm.Graph(state)


def guessing():
    return parse("""(float[n, 3, t] x) => (float[] y) <int64[1] last = {-1}, int64[1] one = {1}> {
        shape = Shape(x)  size = Gather(shape, last)  single = Equal(size, one)
        row = If(single) <then_branch = a () => (float[] p) { p = Squeeze(x, last) },
            else_branch = b () => (float[] q) { q = Identity(x) }>
        y = Transpose<perm = [1, 0]>(row) }""")


GRAPHS = {
    "built recurrence": recurrence,
    "blocks": lambda: gm.load(nested_blocks().content()),
    "cycle through a block": lambda: gm.load(running_sum().content()),
    "many CNTK ops": lambda: gm.load(assorted().content()),
    "attention": lambda: load(attention_block()),
    "loop": lambda: load(loop_with_branch()),
    "functions": lambda: load(local_functions()),
    "guess": lambda: load(guessing()),
    "LSTM": lambda: load(single("LSTM", [normal(3, 1, 4)], [normal(1, 8, 4), normal(1, 8, 2)], hidden_size=2)[0]),
    "no kernel": lambda: gm.Graph(gm.op("CustomProxyOp", gm.input(2) * np.ones(2), customOp="absent")),
}


def use(graph, device):
    program = gm.compile(graph, device)
    for size in 1, 1, 2:
        shapes = graph.example_shapes(size=size)
        inputs = {graph.key(x): np.ones((1,) * len(x.dynamic_axes) + shape, x.dtype) for x, shape in shapes.items()}
        with suppress(gm.GraphmillError):
            program.run(inputs)
        with suppress(gm.GraphmillError):
            program.gradients(inputs, graph.output_keys[0], [graph.key(x) for x in graph.parameters])
    return weakref.ref(program)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GRAPHS)
def test_nothing_is_left_for_the_collector(name, device, no_collector):
    graph = GRAPHS[name]()
    stored = [variable.value for variable in graph.variables if variable.value is not None]
    watched = [weakref.ref(item) for item in (graph, *graph.variables, *graph.functions, *stored)]
    watched.append(use(graph, device))
    del graph, stored
    assert [alive for reference in watched if (alive := reference()) is not None] == []
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    assert [item for item in gc.garbage if isinstance(item, Node | gm.Variable | gm.Function)] == []


@pytest.mark.parametrize("name", ["state", "before"])
def test_a_variable_outlives_its_graph_with_all_that_feeds_it(name, no_collector):
    inputs = {"x": [np.float32([[1, 2], [3, 4]])]}
    expected = gm.compile(recurrence(), "numpy").run(inputs, [name])[name]
    variable = recurrence().find(name)
    assert variable.owner.outputs[0] is variable
    graph = gm.Graph(variable)
    np.testing.assert_array_equal(gm.compile(graph, "numpy").run(inputs)[name], expected)
    weights = weakref.ref(graph.find("W").value)
    del graph, variable
    assert weights() is None


def test_a_graph_of_a_part_works_after_the_whole_has_gone():
    part = gm.Graph(gm.load(nested_blocks().content()).find("dense"))
    assert [block.name for block in part.functions[0].blocks] == ["z", "dense"]
    assert gm.compile(part, "numpy").gradients({"x": [[1, 1, 1]]}, "dense", ["b"])["b"].tolist() == [1, 1]


def test_a_placeholder_can_be_bound_after_a_graph_that_had_it_has_gone():
    ahead = gm.placeholder(1, dynamic_axes=["batch"])
    y = gm.op("Negate", -ahead, name="y")
    gm.Graph(y)
    gm.bind(ahead, gm.input(1, name="x") * 2)
    assert gm.compile(gm.Graph(y), "numpy").run({"x": [[3]]})["y"].tolist() == [[6]]
