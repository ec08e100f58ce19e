"""An elementwise op that is written once is compiled by every target, alone and as an epilogue."""

import numpy as np
import pytest

from core_helpers import Feeds, compute, make_plan
from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.elementwise import absolute, define, select, sigmoid
from graphmill_engine.core.node import OPS, constant
from graphmill_engine.core.products import convolution
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.opening import open_target


@pytest.fixture
def gated():
    """A new op, which no target has heard of. It uses another op that has only a definition."""
    yield define("gated", lambda x, gate: select(gate < 0, x * sigmoid(gate), x / (absolute(gate) + 1)))
    del OPS["gated"]


def expected(x, gate):
    return np.where(gate < 0, x / (1 + np.exp(-gate)), x / (np.abs(gate) + 1))


def run(output, feeds, device):
    target = open_target(device, 1)
    plan = target.plan(list(feeds), [output], Compilation())
    return target.execute(plan, list(feeds.values()), Run(Limits()))[0], plan.explain()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_new_op_is_one_compiled_kernel(gated, dtype, device):
    feeds = Feeds(dtype=dtype)
    x, gate = feeds.uniform(5, 19), feeds.uniform(19)
    found, steps = run(gated(x, gate), feeds, device)
    np.testing.assert_allclose(found, expected(feeds[x], feeds[gate]), rtol=1e-5)
    assert [(step.fused, step.backend) for step in steps] == [(("gated",), device.partition(":")[0])]


def test_the_reference_follows_the_definition_too(gated):
    feeds = Feeds()
    x, gate = feeds.uniform(5, 19), feeds.uniform(19)
    np.testing.assert_allclose(compute([gated(x, gate)], feeds)[0], expected(feeds[x], feeds[gate]), rtol=1e-12)
    assert [step.op for step in make_plan([gated(x, gate)], feeds).explain()] == ["gated"]


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("form", ["matmul", "convolution"])
def test_a_new_op_is_the_epilogue_of_a_product(gated, form, rows, device):
    feeds = Feeds(dtype=np.float32)
    x, gate = feeds.uniform(1, rows, 6), feeds.uniform(24)
    if form == "matmul":
        product = x @ constant(feeds.array(6, 24))
    else:
        product = convolution(x, constant(feeds.array(2, 6, 24)), strides=[1], dilations=[2], groups=1)
    found, steps = run(gated(product, gate), feeds, device)
    np.testing.assert_allclose(found, expected(compute([product], feeds)[0], feeds[gate]), rtol=1e-4, atol=1e-6)
    assert [step.fused for step in steps] == [(form, "gated")]
