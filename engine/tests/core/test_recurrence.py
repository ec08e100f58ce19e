import numpy as np
import pytest

from core_helpers import Feeds, assert_gradients_match_differences, compute
from graphmill_engine.core.elementwise import sigmoid, tanh
from graphmill_engine.core.movement import concatenate, reshape, split
from graphmill_engine.core.node import constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sequences import Recurrence, state
from graphmill_engine.support.errors import UnsupportedError

DEVICES = ["numpy", "cpu"]


def lstm(x, packing, input_weights, hidden_weights, initial, reverse):
    loop, size = object(), hidden_weights.shape[0]
    h, c = (state(loop, index, x.dtype, (packing.rows, size)) for index in range(2))
    i, f, g, o = split(x @ input_weights + h @ hidden_weights, 1, [size] * 4)
    cell = sigmoid(f) * c + sigmoid(i) * tanh(g)
    hidden = sigmoid(o) * tanh(cell)
    return Recurrence(packing, (h, c), (initial, initial), (hidden, cell), (1, 1), reverse).value(hidden)


def plain_lstm(steps, input_weights, hidden_weights, initial):
    h = c = initial
    found = np.zeros((len(steps), len(initial)))
    for step, x in enumerate(steps):
        i, f, g, o = np.split(x @ input_weights + h @ hidden_weights, 4)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        found[step] = h = np.tanh(c) / (1 + np.exp(-o))
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [[3, 7, 1, 7, 4], [6], [2, 0, 3], []])
def test_ragged_bidirectional_lstm(device, lengths):
    feeds = Feeds()
    packing = feeds.packing(lengths)
    x = feeds.uniform(packing.rows, 3)
    weights = [(feeds.array(3, 20), feeds.array(5, 20), feeds.array(5)) for _ in range(2)]
    both = [lstm(x, packing, *map(constant, weights[reverse]), reverse) for reverse in (False, True)]
    (found,) = compute([concatenate(both, 1)], feeds, device)
    expected = [
        np.hstack([plain_lstm(steps, *weights[0]), plain_lstm(steps[::-1], *weights[1])[::-1]])
        for steps in np.split(feeds[x], np.cumsum(lengths, dtype=int)[:-1])
    ]
    np.testing.assert_allclose(found, np.concatenate(expected), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_through_stacked_lstms(device):
    feeds = Feeds()
    packing = feeds.packing([2, 4, 1])
    x, first, second = feeds.uniform(packing.rows, 2), feeds.uniform(2, 8), feeds.uniform(2, 8)
    initial = feeds.uniform(2)
    stacked = lstm(lstm(x, packing, first, second, initial, False), packing, second, first, initial, True)
    assert_gradients_match_differences(stacked, [x, first, second, initial], feeds, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_delay_of_two_steps(device, reverse):
    feeds = Feeds()
    packing = feeds.packing([5, 1, 3])
    x, initial = feeds.uniform(packing.rows, 2, 3), feeds.uniform(packing.rows, 2, 3)
    before = state(object(), 0, x.dtype, x.shape)
    flat = (packing.rows * 2, 3)
    update = reshape(tanh(reshape(before, flat) + reshape(x, flat)), x.shape)
    output = Recurrence(packing, (before,), (initial,), (update,), (2,), reverse).value(update * x)
    expected = np.zeros((9, 2, 3))
    for rows in [0, 1, 2, 3, 4], [5], [6, 7, 8]:
        rows = rows[::-1] if reverse else rows
        for step, row in enumerate(rows):
            expected[row] = np.tanh((expected[rows[step - 2]] if step >= 2 else feeds[initial][row]) + feeds[x][row])
    np.testing.assert_allclose(compute([output], feeds, device)[0], expected * feeds[x], rtol=1e-10)
    assert_gradients_match_differences(output, [x, initial], feeds, device)


def test_a_body_that_mixes_steps_is_refused():
    feeds = Feeds()
    packing = feeds.packing([2, 2])
    x = feeds.uniform(packing.rows, 2)
    before = state(object(), 0, x.dtype, x.shape)
    update = x + reduce(before, "sum", [0])
    output = Recurrence(packing, (before,), (x,), (update,), (1,)).value(update)
    with pytest.raises(UnsupportedError, match="more than the current step"):
        compute([output], feeds)
