"""The cpu target against the reference, with guard pages around every buffer."""

import os
from dataclasses import replace

import numpy as np
import pytest

from core_helpers import compute, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.node import constant
from graphmill_engine.support.options import Options
from graphmill_engine.targets.cpu.processor import host_processor
from guard_pages import guarded_target
from random_graphs import RandomGraph

QUICK = 60
SEEDS = [
    *range(QUICK),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(QUICK, int(os.environ.get("RANDOM_GRAPHS", 500)))),
]


def narrower_targets():
    """This processor, told that it lacks its wider vectors."""
    host = host_processor()
    targets = [host]
    if host.has("avx512f"):
        targets.append(replace(host, name="haswell", features="+avx2,+fma"))
    if host.has("avx2"):
        targets.append(replace(host, name="x86-64", features=""))
    return targets


def assert_agrees(outputs, feeds, seed):
    expected = compute(outputs, feeds)
    targets = narrower_targets()
    for at_end in True, False:
        target = guarded_target(at_end, 1 + seed % 3, targets[seed // 3 % len(targets)])
        options = Options(share_node_value_matrices=not at_end)
        found = run_plan(target.plan(list(feeds), outputs, Compilation(options)), feeds)
        for value, reference in zip(found, expected, strict=True):
            tolerance = 1e-10 if reference.dtype == np.float64 else 3e-5
            scale = max(1, np.abs(reference[np.isfinite(reference)]).max(initial=0))
            np.testing.assert_allclose(value, reference, rtol=tolerance, atol=tolerance * scale, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_values(seed):
    graph = RandomGraph(seed)
    assert_agrees(graph.outputs, graph.feeds, seed)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_gradients(seed):
    graph = RandomGraph(seed, steps=4)
    output, first = graph.outputs[0], graph.values[0]
    weights = graph.operand(*output.shape) + constant(1, output.dtype)
    assert_agrees(gradients(output, weights, [first]), graph.feeds, seed)
