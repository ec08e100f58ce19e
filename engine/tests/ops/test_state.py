"""Random streams and Assign. The short lists of drawn values were recorded from CNTK 2.7."""

import math

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_helpers import Network, assert_same, batch, flat, steps
from graphmill_engine.ops.random_streams import Stream, normal_parameter, uniform_parameter
from graphmill_engine.support.errors import InputError, LimitError

UNIFORM = [0.56, 0.2, 0.59, 0.35, 0.56, 0.36]


def test_the_generator_gives_the_value_that_the_cpp_standard_requires():
    assert Stream(5489, 9999).uniform(1)[0] == Stream(5489).uniform(10_000)[-1] == 9981545732273789042 / 2**64


def test_a_jump_lands_where_walking_does():
    walking = Stream(9, 2**21 - 3)
    np.testing.assert_array_equal(walking.uniform(700)[-400:], Stream(9, 2**21 + 297).uniform(400))
    np.testing.assert_array_equal(Stream(9, 2**50 - 3).uniform(5)[3:], Stream(9, 2**50).uniform(2))


def test_normal_values_have_the_distribution_and_do_not_depend_on_how_they_are_asked_for():
    values = Stream(1).normal(200_000)
    for bound in -3.5, -2, -0.5, 0, 1, 3.5:
        chance = (1 + math.erf(bound / math.sqrt(2))) / 2
        assert abs((values < bound).mean() - chance) < 4 * math.sqrt(chance * (1 - chance) / len(values))
    offset, pieces = 0, []
    for count in [1, 0, 2, 97] * 20:
        stream = Stream(1, offset)
        pieces.append(stream.normal(count))
        offset = stream.offset
    np.testing.assert_array_equal(flat(pieces), values[:2000])


def test_initialisers_use_the_streams():
    np.testing.assert_allclose(uniform_parameter((2, 3), 0.5, 3, "float32").ravel() + 0.5, UNIFORM, atol=0.005)
    np.testing.assert_allclose(normal_parameter((2,), 2, 3, "float64"), [1.396, 0.296], atol=0.001)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("uniform", UNIFORM[:3], UNIFORM[3:]),
        ("bernoulli", [1, 0, 1], [0, 1, 0]),
        ("normal", [0.698, 0.148, 0.56, 0.484, 0.843], [1.354, -0.309, -1.364, 0.572, -0.125]),
        ("gumbel", [0.201, 1.524, 0.114, 0.855, 0.198], [0.802, -0.29, 0.599, -0.199, 1.705]),
    ],
)
def test_each_run_continues_the_stream(kind, first, second):
    network = Network()
    output = network("RandomDistribution", randomDistributionType=kind, newShape=[len(first)], rngSeed=3)
    program = network.program(output)
    np.testing.assert_allclose([program.run({})[output.uid] for _ in range(2)], [first, second], atol=0.005)


def test_a_request_takes_and_returns_the_offset_and_leaves_none_behind():
    network = Network()
    output = network("RandomDistribution", randomDistributionType="uniform", newShape=[2], rngSeed=3, rngOffset=1)
    program = network.program(output)
    for state, start in (None, 1), ({"rngOffset": {output.uid: 4}}, 4), (None, 1):
        result = program.evaluate(gm.Request({}, state=state))
        np.testing.assert_allclose(result.outputs[output.uid], UNIFORM[start:][:2], atol=0.005)
        assert result.state["rngOffset"][output.uid] == start + 2
    with pytest.raises(InputError, match="rngOffset from 0"):
        program.evaluate(gm.Request({}, state={"rngOffset": {output.uid: -1}}))


def test_sequences_are_filled_in_the_order_of_cntks_minibatch():
    network = Network()
    output = network("RandomDistribution", steps([0], [0] * 3, [0] * 2), randomDistributionType="uniform", rngSeed=3)
    np.testing.assert_allclose(flat(network.value(output)), [0.56, 0.2, 0.35, 0.36, 0.59, 0.56], atol=0.005)


def test_dropout_draws_only_in_training():
    network = Network()
    output = network("Dropout", batch([[3, 3, 3], [6, 6, 6]]), dropoutRate=0.4, rngSeed=3)
    assert_same(network.value(output), [[3, 3, 3], [6, 6, 6]])
    assert_same(network.value(output, training=True), [[5, 0, 5], [0, 10, 0]])
    network.assert_gradients_match_differences(output, training=True)


def test_nodes_without_a_seed_differ():
    network = Network()
    first, second = (network("RandomDistribution", randomDistributionType="normal", newShape=[4]) for _ in range(2))
    assert (network.value(first) != network.value(second)).all()


@pytest.mark.parametrize(("duplicates", "classes"), [(True, [4, 2, 4]), (False, [4, 2, 3])])
def test_random_sample(duplicates, classes):
    network = Network()
    output = network("RandomSample", [1, 2, 3, 4, 5, 6], numSamples=3, allowDuplicates=duplicates, rngSeed=3)
    assert_same(network.value(output), np.eye(6)[classes])


@pytest.mark.parametrize(
    ("duplicates", "expected"), [(True, np.arange(1, 7) / 7), (False, [0.153, 0.288, 0.408, 0.512, 0.603, 0.681])]
)
def test_inclusion_frequency(duplicates, expected):
    network, settings = Network(), {"numSamples": 3, "allowDuplicates": duplicates, "rngSeed": 3}
    output = network("RandomSampleInclusionFrequency", [1, 2, 3, 4, 5, 6], **settings)
    program = network.program(output)
    np.testing.assert_allclose([program.run({})[output.uid] for _ in range(2)], [expected] * 2, atol=0.0005)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 0, 0], "from 1 with a positive"), ([1, -1, 1], "not negative"), ([1, 1e-30], "uneven")],
)
def test_weights_that_cannot_be_sampled(weights, message):
    network = Network()
    with pytest.raises(InputError, match=message):
        network.value(network("RandomSample", weights, numSamples=2))


def test_a_huge_draw_is_refused():
    network = Network()
    with pytest.raises(LimitError):
        network.value(network("RandomDistribution", randomDistributionType="normal", newShape=[10**6, 10**6]))


def test_assign_is_seen_by_later_runs_but_by_no_request():
    network = Network()
    counter = network.variable([0, 10])
    assigned, read = network("Assign", counter, network("Plus", counter, 1)), network("Negate", counter)
    program = network.program(assigned, read)
    for count in range(3):
        result = program.run({})
        assert_same(result[assigned.uid], [count + 1, count + 11])
        assert_same(result[read.uid], [-count, -count - 10])
    for _ in range(2):
        assert_same(program.run({}, [read.uid])[read.uid], [-3, -13])
        assert_same(program.evaluate(gm.Request({})).outputs[assigned.uid], [1, 11])
    assert_same(counter.value, [0, 10])
