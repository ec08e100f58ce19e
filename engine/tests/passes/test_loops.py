import numpy as np
import pytest

from core_helpers import compute
from graphmill_engine.core.node import constant
from graphmill_engine.core.sequences import SCAN, Recurrence, state
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.loops import LOOP, close_loops
from pass_helpers import ops_of, rewritten


@pytest.mark.parametrize("reverse", [False, True])
def test_the_scans_of_a_recurrence_become_one_loop_with_the_rest_outside(feeds, reverse):
    packing, weights = feeds.packing([2, 0, 3]), feeds.array(3, 2)
    x, before = feeds.uniform(packing.rows, 3), state(object(), 0, np.float64, (packing.rows, 2))
    update = before + x @ constant(weights)
    recurrence = Recurrence(packing, (before,), (constant(0.0),), (update,), (1,), reverse)
    after = rewritten(close_loops, recurrence.value(update) + recurrence.value(before), feeds)
    (loop,) = [node for node in in_order([after]) if node.op in (LOOP, SCAN)]
    assert loop.op is LOOP and ops_of(loop["body"].outputs[0]) == ["add"]
    order = slice(None, None, -1 if reverse else 1)
    steps = feeds[x] @ weights
    totals = np.concatenate([part[order].cumsum(0)[order] for part in np.split(steps, [2, 2])])
    np.testing.assert_allclose(compute([after], feeds)[0], 2 * totals - steps)
