import numpy as np
import pytest

from core_helpers import Feeds, compute
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import tanh
from graphmill_engine.core.movement import reshape, slice_axis
from graphmill_engine.core.node import as_size
from graphmill_engine.support.errors import InputError, ModelError


def test_equal_polynomials_are_one_node():
    a, b = sizes.symbol(), sizes.symbol()
    assert (a + b) * (a - b) is a * a - b * b
    assert a * b * 49 // (b * 7) is a * 7
    assert as_size((a + 3) - a) == 3


def test_a_size_that_cannot_be_negative_needs_no_check():
    a, b = sizes.symbol(), sizes.symbol()
    for size in a * b + 1, a // 2 * b, sizes.larger(a - b, 0), sizes.smaller(a, b) % 3:
        assert sizes.require_shape((size,)) == ()
    for size in a - b, (a - 3) // 2, sizes.smaller(a - b, a), a % (b - 5):
        assert len(sizes.require_shape((size,))) == 1


def test_an_assumption_simplifies_a_size_but_drops_no_check():
    gap = sizes.symbol() - sizes.symbol()
    assert sizes.larger(gap, 0, {gap}) is gap and sizes.smaller(gap, 0, {gap}) == 0
    assert sizes.larger(gap, 0) is not gap and len(sizes.require_shape((gap,))) == 1


def test_equal_computations_are_one_node():
    x = Feeds().uniform(3)
    assert tanh(x + 1) is tanh(x + 1)
    assert tanh(x + 1) is not tanh(x + 2)


def test_a_known_mismatch_fails_as_the_node_is_made():
    with pytest.raises(ModelError, match=r"\[2, 3\] and \[4\] do not broadcast"):
        Feeds().uniform(2, 3) + Feeds().uniform(4)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: x + y, r"\[3\] and \[5\] do not broadcast"),
        (lambda x, y: tanh(reshape(tanh(x), y.shape)), r"Cannot reshape \[3\] to \[5\]"),
        (lambda x, y: tanh(slice_axis(x, 0, 0, y.shape[0])), "lies outside"),
        (lambda x, y: tanh(slice_axis(y, 0, 0, x.shape[0] - y.shape[0])), "negative"),
    ],
)
def test_other_mismatches_fail_before_any_kernel_runs(device, make, message):
    feeds = Feeds()
    output = make(feeds.uniform(feeds.size(3)), feeds.uniform(feeds.size(5)))
    with pytest.raises(InputError, match=message):
        compute([output], feeds, device)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_a_long_chain_needs_no_recursion(device):
    feeds = Feeds()
    node = x = feeds.uniform(2)
    for _ in range(3000):
        node = node + x
    np.testing.assert_allclose(compute([node], feeds, device)[0], 3001 * feeds[x])
