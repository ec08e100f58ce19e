import tracemalloc

import numpy as np
import pytest

from core_helpers import compute
from graphmill_engine import Cancellation, CancelledError, Limits
from graphmill_engine.core.elementwise import tanh
from graphmill_engine.core.movement import broadcast, reshape, swap_last_axes
from graphmill_engine.core.node import constant
from graphmill_engine.core.walk import evaluate
from graphmill_engine.passes.constants import ConstantFolder, unfinished_folding
from graphmill_engine.support.budget import Budget
from pass_helpers import rewritten


def test_what_is_fixed_is_computed_once_for_every_plan(feeds):
    x, weights, folder = feeds.uniform(2, 20), feeds.array(30, 20), ConstantFolder()
    product = x @ tanh(swap_last_axes(constant(weights)))
    after = rewritten(folder.fold, product, feeds)
    assert after.inputs[1].is_constant and folder.memory == weights.nbytes
    np.testing.assert_allclose(compute([after], feeds)[0], feeds[x] @ np.tanh(weights.T))
    assert folder.fold([-product]) == [-after]


def test_a_few_numbers_are_not_blown_up_into_many(feeds):
    spread = broadcast(constant([1.0, 2.0]), (100_000, 2))
    assert rewritten(ConstantFolder().fold, spread, feeds) is spread


def test_a_rearranged_weight_is_copied_once(feeds):
    weights = feeds.array(512, 1024)
    interleaved = reshape(swap_last_axes(reshape(constant(weights), (256, 2, 1024))), (256, 2048))
    tracemalloc.start()
    try:
        (folded,) = ConstantFolder().fold([interleaved])
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < weights.nbytes / 8
    np.testing.assert_array_equal(folded.value, weights.reshape(256, 2, 1024).swapaxes(1, 2).reshape(256, 2048))


def test_folding_that_is_left_for_later_is_done_when_a_value_is_asked_for(feeds):
    weights, folder = feeds.array(30, 20), ConstantFolder()
    large, small = folder.fold([tanh(constant(weights)), tanh(constant(weights[0]))], later=True)
    np.testing.assert_allclose(small.value, np.tanh(weights[0]))
    assert folder.memory == weights.nbytes + weights[0].nbytes and len(unfinished_folding([large, small])) == 1
    np.testing.assert_allclose(evaluate(-large), -np.tanh(weights))
    assert not unfinished_folding([large])


def test_folding_that_was_cancelled_starts_again(feeds):
    weights, cancellation = feeds.array(30, 20), Cancellation()
    (folded,) = ConstantFolder().fold([tanh(constant(weights))], later=True)
    (finish,) = unfinished_folding([folded])
    cancellation.cancel()
    with Budget(Limits(), cancellation.check), pytest.raises(CancelledError):
        finish()
    np.testing.assert_allclose(folded.value, np.tanh(weights))
