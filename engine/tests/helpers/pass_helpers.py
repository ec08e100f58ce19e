"""Applying one pass, for the tests of the passes."""

import numpy as np

from core_helpers import compute
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.optimise import optimise


def rewritten(one_pass, output, feeds):
    """The output after the pass and the verifier, once it is known to have the value that it had."""
    (after,) = optimise([output], passes=[one_pass])
    np.testing.assert_allclose(*(compute([node], feeds)[0] for node in (after, output)), 1e-12, 1e-12, strict=True)
    return after


def ops_of(output):
    """The names of the ops that it computes on arrays at run time, in order."""
    return [node.op.name for node in in_order([output]) if node.inputs and node.shape and not node.fixed]
