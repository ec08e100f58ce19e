from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto

import graphmill_engine as gm
from pool_helpers import assert_same, dense, load, node, onnx_graph, random, recurrence, sequence, weights

START = {"recurrent": {}}
WHOLE = [random(0, 9, 3), random(1, 7, 3)]
CUTS = [[0, 1, 2, 6, 9], [0, 3, 4, 4, 7]]


def recurrent(*more, **options):
    nodes, parameters = recurrence(**options)
    return load([sequence("x", 3)], [*nodes, *more], parameters)


def in_chunks(graph, device, cuts=CUTS, **others):
    """Each chunk's outputs. A new program takes each one, as another replica would."""
    state, found = START, []
    for spans in zip(*map(pairwise, cuts), strict=True):
        inputs = {"x": [x[start:end] for x, (start, end) in zip(WHOLE, spans, strict=True)], **others}
        result = gm.compile(graph, device).evaluate(gm.Request(inputs, state=state))
        state = result.state or START
        found.append(result.outputs)
    return found


def assert_chunks_equal_the_whole(graph, device="numpy", **others):
    chunks = in_chunks(graph, device, **others)
    joined = {key: [np.concatenate([chunk[key][at] for chunk in chunks]) for at in (0, 1)] for key in chunks[0]}
    assert_same(joined, gm.compile(graph, "numpy").run({"x": WHOLE, **others}))


@pytest.mark.parametrize(("offset", "device"), [(1, "cpu"), (1, "numpy"), (3, "numpy")])
def test_a_recurrence_and_a_delay_after_it(offset, device):
    graph = recurrent(node("late", "PastValue", "h", offset=2), node("z", "Minus", "h", "late"), offset=offset)
    assert_chunks_equal_the_whole(graph, device)


def test_an_initial_state_for_each_sequence():
    nodes, parameters = recurrence()
    nodes[0] = node("before", "PastValue", "h", "first")
    graph = load([sequence("x", 3), {"name": "first", "shape": [4]}], nodes, parameters)
    assert_chunks_equal_the_whole(graph, first=random(2, 2, 4))


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3)])
def test_a_stack_of_recurrent_layers(kind, gates):
    stack = node("z", "OptimizedRNNStack", "x", "W", hiddenSize=2, numLayers=2, recurrentOp=kind)
    assert_chunks_equal_the_whole(load([sequence("x", 3)], [stack], [weights("W", gates * 2 * (3 + 2 + 2 + 6))]))


def test_a_graph_with_nothing_to_carry():
    assert_chunks_equal_the_whole(load([sequence("x", 3)], [node("z", "Tanh", "x")]))


def test_the_last_step_gives_the_answer_so_far():
    graph = recurrent(
        node("last", "Slice", "h", axis="sequence", beginIndex=-1, endIndex=0), node("z", "Softmax", "last")
    )
    first, second = in_chunks(graph, "numpy", [[0, 4, 9], [0, 1, 7]])
    program = gm.compile(graph, "numpy")
    assert_same(first, program.run({"x": [WHOLE[0][:4], WHOLE[1][:1]]}))
    assert_same(second, program.run({"x": WHOLE}))


@pytest.mark.parametrize(
    "nodes",
    [
        [node("culprit", "FutureValue", "h")],
        [node("culprit", "ReduceElements", "h", reductionOpName="Sum", axis="sequence")],
        [node("culprit", "ReduceElements", "h", reductionOpName="Sum", axis="all")],
        [node("culprit", "Slice", "h", axis="sequence", beginIndex=0, endIndex=1)],
        [node("culprit", "Slice", "h", axis="sequence", beginIndex=1, endIndex=0)],
        [node("culprit", "UnpackSequence", "h")],
        [node("last", "Slice", "h", axis="sequence", beginIndex=-1, endIndex=0), node("culprit", "Plus", "h", "last")],
    ],
)
def test_what_needs_the_whole_sequence_is_refused_by_name(nodes):
    program = gm.compile(recurrent(*nodes, node("z", "Tanh", "culprit")), "numpy")
    with pytest.raises(gm.InputError, match="'z' cannot be streamed in chunks, because the node 'culprit'"):
        program.evaluate(gm.Request({"x": WHOLE}, state=START))
    earlier = program.evaluate(gm.Request({"x": WHOLE}, ["h"], state=START))
    assert_same(earlier.state["recurrent"], {"before": np.stack([steps[-1] for steps in earlier.outputs["h"]])})


@pytest.mark.parametrize(
    ("graph", "more", "message"),
    [
        (recurrent(delay="FutureValue"), {}, "cannot be streamed"),
        (dense(), {}, "sequence axis"),
        (recurrent(), {"gradients": gm.Gradients("h", ["W"])}, "Gradients need whole sequences"),
        (recurrent(), {"reductions": [gm.Reduction("total", "h", "Sum")]}, "'total' cannot be streamed"),
        (recurrent(), {"state": {"recurrent": {"h": random(0, 2, 4)}}}, "These have: 'before'"),
        (recurrent(), {"state": {"recurrent": {"before": random(0, 3, 4)}}}, "of 2 sequences, but got that of 3"),
        (recurrent(), {"state": {"recurrent": {"before": random(0, 2, 5)}}}, r"Expected shape \[any, 4\]"),
        (recurrent(node("z", "PastValue", "h")), {"state": {"recurrent": {"before": random(0, 2, 4)}}}, "lacks 'z'"),
    ],
)
def test_refusals(graph, more, message):
    with pytest.raises(gm.InputError, match=message):
        gm.compile(graph, "numpy").evaluate(gm.Request({"x": WHOLE}, **{"state": START, **more}))


def onnx_program(op, gates, batch, after, **attributes):
    """A recurrence over x, of shape (batch, time, 3). Its outputs are `y` (time, 1, batch, 2) and `h`."""
    nodes = [
        ("Transpose", "x", "steps", {"perm": [1, 0, 2]}),
        (op, "steps W R", "y h", {"hidden_size": 2, **attributes}),
    ]
    constants = {"W": random(0, 1, 2 * gates, 3), "R": random(1, 1, 2 * gates, 2), "last": -1, "zero": 0}
    graph = onnx_graph([*nodes, after], {"x": (TensorProto.FLOAT, [batch, "time", 3])}, **constants)
    return gm.compile(graph, "numpy")


@pytest.mark.parametrize(("op", "gates", "batch"), [("LSTM", 4, "n"), ("GRU", 3, 1), ("RNN", 1, 2)])
def test_an_onnx_recurrence_along_a_free_dimension(op, gates, batch):
    program = onnx_program(op, gates, batch, ("Gather", "y last", "z", {}))
    x, state, chunks = random(2, 1 if batch == 1 else 2, 7, 3), START, []
    for start, end in pairwise([0, 1, 5, 7]):
        result = program.evaluate(gm.Request({"x": x[:, start:end]}, ["y", "h", "z"], state=state))
        state = result.state
        chunks.append(result.outputs["y"])
        assert_same({**result.outputs, "y": np.concatenate(chunks)}, program.run({"x": x[:, :end]}, ["y", "h", "z"]))


@pytest.mark.parametrize(
    ("after", "direction"),
    [
        (("Tanh", "y", "z", {}), "reverse"),
        (("Gather", "y zero", "z", {}), "forward"),
        (("Softmax", "y", "z", {"axis": 0}), "forward"),
        (("Add", "y h", "z", {}), "forward"),
        (("Shape", "y", "z", {}), "forward"),
    ],
)
def test_onnx_that_needs_the_whole_sequence_is_refused(after, direction):
    with pytest.raises(gm.InputError, match="be streamed"):
        onnx_program("RNN", 1, "n", after, direction=direction).evaluate(
            gm.Request({"x": random(0, 2, 3, 3)}, state=START)
        )
