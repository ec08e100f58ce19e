"""Cycles through delays, and OptimizedRNNStack, against plain loops."""

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_helpers import Network, assert_same, batch, steps
from graphmill_engine.support.errors import LimitError, ModelError, UnsupportedError

RANDOM = np.random.default_rng(3)
SEQUENCES = [RANDOM.normal(size=(length, 2)) for length in (3, 1, 5)]


def close(network, delay, update):
    delay.owner.operands[0] = update
    return update


@pytest.mark.parametrize("offset", [1, 2])
@pytest.mark.parametrize("op", ["PastValue", "FutureValue"])
def test_shapes_inside_a_cycle_are_inferred(op, offset):
    """Nothing declares the state's shape, and it meets the input in a Splice before any weights."""
    network, weights, order = Network(), RANDOM.normal(size=(5, 3)), 1 if op == "PastValue" else -1
    before = network(op, None, 0.5, offset=offset)
    joined = network("Splice", steps(*SEQUENCES), before)
    output = close(network, before, network("Tanh", network("Times", joined, weights)))
    expected = []
    for sequence in SEQUENCES:
        states = [np.full(3, 0.5)] * offset
        for step in sequence[::order]:
            states.append(np.tanh(np.append(step, states[-offset]) @ weights))
        expected.append(states[offset:][::order])
    assert_same(network.value(output), steps(*expected))
    assert (before.shape, joined.shape) == ((3,), (5,))
    network.assert_gradients_match_differences(output)


def test_a_chain_of_delays_and_a_value_for_each_entry():
    network = Network()
    first = network("PastValue", None, batch([1, 10]))
    second = network("PastValue", first)
    output = close(network, first, network("Plus", network("Plus", first, second), steps([0] * 5, [0] * 2)))
    assert_same(network.value(output), steps([1, 2, 3, 5, 8], [10, 20]))
    assert_same(network.value(second), steps([0, 1, 1, 2, 3], [0, 10]))


def test_the_gradient_of_a_node_inside_the_cycle():
    network = Network()
    before = network("PastValue", None)
    doubled = network("ElementTimes", before, 2)
    output = close(network, before, network("Plus", doubled, steps([1, 1, 1])))
    assert_same(network.gradient(output, doubled), steps([7, 3, 1]))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def run_layer(kind, sequence, feeding, recurrent, first_bias, second_bias):
    hidden = cell = np.zeros(recurrent.shape[1])
    for step in sequence:
        fed, fed_back = feeding @ step + first_bias, recurrent @ hidden + second_bias
        if kind == "lstm":
            admit, forget, candidate, emit = np.split(fed + fed_back, 4)
            cell = sigmoid(forget) * cell + sigmoid(admit) * np.tanh(candidate)
            hidden = sigmoid(emit) * np.tanh(cell)
        elif kind == "gru":
            reset, update, _ = np.split(sigmoid(fed + fed_back), 3)
            hidden = (1 - update) * np.tanh(np.split(fed, 3)[2] + reset * np.split(fed_back, 3)[2]) + update * hidden
        else:
            hidden = np.tanh(fed + fed_back) if kind == "rnnTanh" else np.maximum(fed + fed_back, 0)
        yield hidden


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3), ("rnnTanh", 1), ("rnnReLU", 1)])
def test_a_bidirectional_stack(kind, gates):
    matrices = [RANDOM.normal(size=(gates * 3, size)) / 2 for depth in (2, 2, 6, 6) for size in (depth, 3)]
    biases, expected = RANDOM.normal(size=(8, gates * 3)), []
    for sequence in SEQUENCES:
        for layer in 0, 4:
            forward = list(run_layer(kind, sequence, *matrices[layer:][:2], *biases[layer:][:2]))
            backward = list(run_layer(kind, sequence[::-1], *matrices[layer:][2:4], *biases[layer:][2:4]))
            sequence = np.hstack([forward, backward[::-1]])
        expected.append(sequence)
    network, weights = Network(), np.concatenate([part.ravel() for part in (*matrices, biases)])
    settings = {"hiddenSize": 3, "numLayers": 2, "bidirectional": True, "recurrentOp": kind}
    output = network("OptimizedRNNStack", steps(*SEQUENCES), weights, **settings)
    assert_same(network.value(output), steps(*expected))
    network.assert_gradients_match_differences(output)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda n, h, x: n("Splice", h, x), ModelError, "change with every step"),
        (lambda n, h, x: n("Plus", n("FutureValue", h), x), ModelError, "both a PastValue and a FutureValue"),
        (lambda n, h, x: n("Plus", h, 1), ModelError, "has a sequence axis to run along"),
        (lambda n, h, x: n("Plus", n("SumAll", h), x), UnsupportedError, "SumAll.*inside a recurrence"),
        (
            lambda n, h, x: n("Plus", n("Times", h, np.ones((3, 2))), x),
            ModelError,
            r"Cannot multiply \[2\] by \[3, 2\]",
        ),
        (lambda n, h, x: n("Plus", n("PastValue", x, h), x), ModelError, "initial state depends on the recurrence"),
    ],
)
def test_cycles_that_have_no_meaning(body, error, message):
    network = Network()
    before = network("PastValue", None)
    with pytest.raises(error, match=message):
        gm.Graph(close(network, before, body(network, before, network.variable(steps(*SEQUENCES)))))


def test_a_small_graph_cannot_expand_without_bound():
    network = Network()
    output = network(
        "OptimizedRNNStack", steps([[1]]), np.ones(400), hiddenSize=1, numLayers=100, recurrentOp="rnnTanh"
    )
    with pytest.raises(LimitError, match="expands to"):
        gm.Graph(output, limits=gm.Limits(nodes=500))


def test_a_cycle_that_passes_no_delay():
    network = Network()
    before = network("PastValue", None)
    total = network("Plus", network("Plus", before, steps([1])), None)
    total.owner.operands[1] = network("Tanh", total)
    with pytest.raises(ModelError, match="cycle with no delay"):
        gm.Graph(close(network, before, total))


@pytest.mark.parametrize("bundle", ["Block", "Combine"])
def test_a_block_does_not_tie_an_encoder_to_its_decoder(bundle):
    network = Network()
    source, before, after = (
        network.variable(steps([1, 2, 3], [4])),
        network("PastValue", None),
        network("FutureValue", None),
    )
    history, passed = network.node(bundle, before, source).outputs
    encoded = close(network, after, network("Plus", after, passed))
    summary = network("Slice", encoded, axis="sequence", beginIndex=0, endIndex=1)
    target = steps([0, 0], [0, 0, 1], axis="sequence:target")
    decoded = close(network, before, network("Plus", network("Plus", history, summary), target))
    assert_same(network.value(decoded), steps([6, 12], [4, 8, 13]))
    network.assert_gradients_match_differences(decoded)
    given = network.program(decoded).run({**network.feeds, encoded.uid: [np.ones(3), np.ones(1)]})
    assert_same(given[decoded.uid], steps([1, 2], [1, 2, 4]))


def ones_along(network, x):
    return network("ReconcileDynamicAxis", 1, x)


def scattered(network, h, x):
    places = network("PackedIndex", x, network("Where", ones_along(network, x)))
    return network("ScatterPacked", network("GatherPacked", ones_along(network, x), places), places, h)


def gathered(network, h, x):
    places = network("PackedIndex", h, network("Where", ones_along(network, x)))
    return network("ReconcileDynamicAxis", network("GatherPacked", ones_along(network, x), places), x)


@pytest.mark.parametrize(
    "ones",
    [
        lambda n, h, x: ones_along(n, h),
        lambda n, h, x: n("ConstantOp", h, fillValue=1),
        lambda n, h, x: n("RandomDistribution", h, randomDistributionType="uniform", randomDistributionArgs=[1, 1]),
        lambda n, h, x: n(
            "ToSequenceLike", n("UnpackSequence", ones_along(n, x), sequenceUnpackSuppressMaskOutput=True), h
        ),
        scattered,
        gathered,
    ],
)
def test_what_takes_only_the_layout_of_a_state_may_run_the_other_way(ones):
    """The steps that are left are counted backwards, along the axis of a recurrence that goes forwards."""
    network = Network()
    x, before, after = network.variable(steps([1, 2, 3], [4])), network("PastValue", None), network("FutureValue", None)
    left = close(network, after, network("Plus", after, ones(network, before, x)))
    total = close(network, before, network("Plus", before, network("ElementTimes", left, x)))
    assert_same(network.value(total), steps([3, 7, 10], [4]))
    assert_same(network.gradient(total, x), steps([9, 4, 1], [1]))


def test_a_lent_shape_and_axis_are_found_by_trying():
    """The first state is zeros like the last one, and another sequence's summary is laid along the state."""
    network = Network()
    before = network("PastValue", None, None)
    summary = network(
        "ReduceElements", steps([1, 2], [4], axis="sequence:other"), reductionOpName="Sum", axis="sequence"
    )
    added = network("Plus", network("ReconcileDynamicAxis", summary, before), steps(*SEQUENCES[:2]))
    total = close(network, before, network("Plus", before, added))
    last = network("Slice", total, axis="sequence", beginIndex=-1, endIndex=0)
    before.owner.operands[1] = network("ConstantOp", last)
    assert_same(network.value(total), steps(*(np.cumsum(x + c, 0) for x, c in zip(SEQUENCES, (3, 4), strict=False))))
    assert before.owner.operands[1].shape == (2,) and before.owner.operands[1].dynamic_axes == ("batch",)
