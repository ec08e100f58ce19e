"""Running core graphs directly, for the tests of the core, the passes and the targets."""

import numpy as np

from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core import sizes
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.node import INT64, Node, placeholder
from graphmill_engine.core.sequences import Packing
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.opening import open_target


class Feeds(dict):
    """Placeholders with their values."""

    def __init__(self, seed=0, dtype=np.float64):
        self.random, self.dtype = np.random.default_rng(seed), dtype

    def size(self, value):
        node = sizes.symbol()
        self[node] = value
        return node

    def given(self, array, shape=None):
        array = np.asarray(array)
        node = placeholder(array.dtype, array.shape if shape is None else shape)
        self[node] = array
        return node

    def array(self, *shape, low=-1.0, high=1.0):
        known = [self[size] if isinstance(size, Node) else size for size in shape]
        return self.random.uniform(low, high, known).astype(self.dtype)

    def uniform(self, *shape, **bounds):
        return self.given(self.array(*shape, **bounds), shape)

    def packing(self, lengths):
        return Packing(self.given(np.array(lengths, INT64), [self.size(len(lengths))]), self.size(sum(lengths)))


def make_plan(outputs, feeds, device="numpy", threads=None, **compilation):
    return open_target(device, threads).plan(list(feeds), outputs, Compilation(**compilation))


def run_plan(plan, feeds, **run):
    return plan.run(list(feeds.values()), Run(Limits(), **run))


def compute(outputs, feeds, device="numpy", threads=None):
    return run_plan(make_plan(outputs, feeds, device, threads), feeds)


def assert_gradients_match_differences(output, wrt, feeds, device="numpy"):
    """Compare with central differences, element by element."""
    plan = make_plan([output], feeds)
    (value,) = run_plan(plan, feeds)
    weights = feeds.random.uniform(0.5, 1.5, value.shape)
    weighted = Feeds()
    weighted.update(feeds)
    found = compute(gradients(output, weighted.given(weights, output.shape), wrt), weighted, device)
    for node, gradient in zip(wrt, found, strict=True):
        array, expected = feeds[node], np.zeros(feeds[node].shape)
        for index in np.ndindex(array.shape):
            middle = array[index].copy()
            for sign in 1, -1:
                array[index] = middle + sign * 1e-6
                expected[index] += sign * (run_plan(plan, feeds)[0] * weights).sum() / 2e-6
            array[index] = middle
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-7, strict=True)
