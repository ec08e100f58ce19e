import numpy as np
import pytest

import graphmill_engine as gm
from exporting import SEQUENCE, assert_exports, weights


def steps(shape=3, dtype="float32"):
    return gm.input(shape, name="x", dtype=dtype, dynamic_axes=SEQUENCE)


def sigmoid(x):
    return gm.op("Sigmoid", x)


def tanh(x):
    return gm.op("Tanh", x)


def lstm(x, *initials, dtype="float32", **attributes):
    matrices = (weights(*shape, dtype=dtype) for shape in ((*x.shape, 16), (4, 16), (16,)))
    return gm.op("LSTM", x, *matrices, *initials, **attributes).owner.outputs


def recurrence(step, count=1, shape=4, initial=0.5, delay="PastValue", **attributes):
    """The values that `step` gives for their own delayed selves."""
    states = [gm.placeholder(shape) for _ in range(count)]
    updates = step(*(gm.op(delay, state, initial, **attributes) for state in states))
    for state, update in zip(states, updates, strict=True):
        gm.bind(state, update)
    return updates


def loops(ops):
    return {op: ops[op] for op in ("LSTM", "GRU", "RNN", "Scan") if ops[op]}


@pytest.mark.parametrize("backwards", [False, True])
def test_layers_become_onnxs_own(backwards):
    hidden, _ = lstm(steps(), weights(4), gm.input(4), goBackwards=backwards)
    gru = gm.op("GRU", hidden, weights(4, 6), weights(2, 4), weights(2, 2), weights(6), goBackwards=not backwards)
    assert loops(assert_exports(gru, lengths=(4, 0, 7, 1))) == {"LSTM": 1, "GRU": 1}


@pytest.mark.parametrize(
    ("kind", "gates", "op"), [("lstm", 4, "LSTM"), ("gru", 3, "GRU"), ("rnnTanh", 1, "RNN"), ("rnnReLU", 1, "RNN")]
)
def test_the_layers_of_cudnn(kind, gates, op):
    attributes = {"hiddenSize": 2, "bidirectional": True, "recurrentOp": kind}
    stack = gm.op("OptimizedRNNStack", steps(), weights(2 * gates * 2 * (3 + 2 + 2)), **attributes)
    assert loops(assert_exports(stack)) == {op: 2}


@pytest.mark.parametrize("backwards", [False, True])
def test_an_lstm_gives_its_cell_state_only_at_the_end(backwards):
    hidden, cell = lstm(steps(), goBackwards=backwards)
    first, last = (gm.op("Slice", cell, axis="sequence", beginIndex=at, endIndex=at + 1) for at in (0, -1))
    final, other = (first, last) if backwards else (last, first)
    assert loops(assert_exports(hidden, final)) == {"LSTM": 1}
    assert loops(assert_exports(hidden, other)) == loops(assert_exports(hidden, cell)) == {"Scan": 1}


@pytest.mark.parametrize(("peephole", "op"), [((4,), "LSTM"), ((4, 4), "Scan")])
def test_an_lstm_that_is_wired_gate_by_gate(peephole, op):
    x = steps()

    def step(hidden, cell):
        both = gm.op("Splice", x, hidden * gm.op("Exp", weights()), axis=0)

        def gate(seen):
            peep = seen * weights(4) if len(peephole) == 1 else seen @ weights(4, 4)
            return sigmoid(weights(4) + both @ weights(7, 4) - peep)

        cell = tanh(x @ weights(3, 4) + hidden @ weights(4, 4)) * gate(cell) + cell * gate(cell)
        return tanh(cell) * gate(cell), cell

    assert loops(assert_exports(recurrence(step, 2)[0])) == {op: 1}


@pytest.mark.parametrize(("kept", "op"), [(lambda h: h, "GRU"), (lambda h: h * 0.5, "Scan")], ids=["plain", "scaled"])
def test_a_gru_whose_gate_admits_the_candidate(kept, op):
    x = steps()

    def step(hidden):
        admit, reset = (sigmoid(x @ weights(3, 4) + hidden @ weights(4, 4) + weights(4)) for _ in range(2))
        return [admit * tanh(x @ weights(3, 4) + (reset * hidden) @ weights(4, 4)) + kept(hidden) * (1 - admit)]

    assert loops(assert_exports(*recurrence(step))) == {op: 1}


def test_float64_has_no_kernel_but_scan():
    assert loops(assert_exports(lstm(steps(dtype="float64"), dtype="float64")[0])) == {"Scan": 1}


@pytest.mark.parametrize("delay", ["PastValue", "FutureValue"])
@pytest.mark.parametrize("offset", [1, 3, 9])
def test_any_other_cycle_is_a_scan(delay, offset):
    x, attributes = steps((2, 3, 3)), {"delay": delay, "offset": offset, "initial": gm.input((2, 1, 1))}
    (y,) = recurrence(lambda y: [tanh(gm.op("Convolution", weights(2, 2, 2, 2), y) + x)], shape=x.shape, **attributes)
    assert loops(assert_exports(y, lengths=(4, 0, 7, 1, 0))) == {"Scan": 1}


def test_a_state_does_not_run_on_past_its_sequence():
    """If the short sequence's sum went on, it would leave the table."""
    x = steps(1)
    (index,) = recurrence(lambda index: [gm.op("Gather", np.arange(6), index + x)], shape=1, initial=0)
    assert_exports(index, lengths=(1, 5), x=[[4], [1], [1], [1], [1], [1]])


@pytest.mark.parametrize("counts", [[1, 0, 0, 1, 1, 0], [2, 0, 3, 0.5, 0.25, 0.5], [1, -2, 2.5, 0, -1, 0]], ids=str)
def test_choosing_steps(counts):
    x, condition = steps(), gm.input(1, name="condition", dynamic_axes=SEQUENCE)

    def chosen(condition):
        return gm.op("GatherPacked", x, gm.op("PackedIndex", x, gm.op("Where", condition)))

    outputs = lstm(chosen(condition))[0], chosen(gm.op("Greater", condition, 0.4))
    assert_exports(*outputs, lengths=(3, 0, 3), condition=np.reshape(counts, (6, 1)))
