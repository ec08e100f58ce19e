"""Loops reorder the rows of what feeds them. Random stacks of layers, against a plain loop over each sequence."""

from itertools import pairwise

import numpy as np
import pytest

from core_helpers import Feeds, compute
from graphmill_engine.core.elementwise import tanh
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import reshape, slice_axis, split
from graphmill_engine.core.node import constant
from graphmill_engine.core.reductions import flip
from graphmill_engine.core.sequences import Recurrence, shift, state

WIDTH = 4


class Stack:
    """Each layer takes two earlier (node, array) pairs, and makes another."""

    def __init__(self, seed):
        self.feeds = Feeds(seed)
        self.random = self.feeds.random
        self.lengths = self.random.integers(0, 6, self.random.integers(1, 5)).tolist()
        self.packing = self.feeds.packing(self.lengths)
        self.values = [(x := self.feeds.uniform(self.packing.rows, WIDTH), self.feeds[x])]
        layers = [self.product, self.dense, self.flipped, self.shuffled, self.pairs, self.delayed, *[self.cell] * 3]
        for _ in range(7):
            first, second = (self.values[self.random.integers(len(self.values))] for _ in range(2))
            self.values.append(layers[self.random.integers(len(layers))](*first, *second))

    def product(self, x, a, y, b):
        return tanh(x * y + x), np.tanh(a * b + a)

    def dense(self, x, a, y, b):
        weights = self.feeds.array(WIDTH, 3 * WIDTH)
        return slice_axis(x @ constant(weights), 1, 1, WIDTH, 2), (a @ weights)[:, 1 : 2 * WIDTH : 2]

    def flipped(self, x, a, y, b):
        return flip(x, 0) + flip(y, 1), a[::-1] + b[:, ::-1]

    def shuffled(self, x, a, y, b):
        indices = self.random.integers(0, max(len(a), 1), len(a))
        return gather(x, self.feeds.given(indices, x.shape[:1])), a[indices]

    def pairs(self, x, a, y, b):
        """With an operand whose rows have a size of their own."""
        other = self.feeds.uniform(self.feeds.size(len(a)), 2, 1)
        scaled = reshape(x, (x.shape[0], 2, 2)) * other
        return reshape(scaled, x.shape), (a.reshape(-1, 2, 2) * self.feeds[other]).reshape(a.shape)

    def sequences(self, reverse):
        for start, end in pairwise(np.cumsum([0, *self.lengths])):
            yield range(start, end)[:: -1 if reverse else 1]

    def delayed(self, x, a, y, b):
        expected = b.copy()
        for rows in self.sequences(False):
            expected[rows[1:]] = a[rows[:-1]]
        return shift(x, y, self.packing, 1, False), expected

    def cell(self, x, a, y, b):
        reverse, (feeding, weights) = self.random.random() < 0.5, self.feeds.array(2, WIDTH, 2 * WIDTH)
        before = state(object(), 0, x.dtype, (self.packing.rows, WIDTH))
        fed, recalled = (split(part, 1, [WIDTH] * 2) for part in (x @ constant(feeding), before @ constant(weights)))
        update = tanh(fed[0] + recalled[0]) * tanh(fed[1] + recalled[1])
        expected = np.empty_like(a)
        for rows in self.sequences(reverse):
            for step, row in enumerate(rows):
                gates = np.tanh(a[row] @ feeding + (expected[rows[step - 1]] if step else b[row]) @ weights)
                expected[row] = gates[:WIDTH] * gates[WIDTH:]
        return Recurrence(self.packing, (before,), (y,), (update,), (1,), reverse).value(update), expected


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 60))])
def test_a_random_stack(seed):
    stack = Stack(seed)
    nodes, expected = zip(*stack.values[-3:], strict=True)
    for device in "numpy", "cpu":
        for found, value in zip(compute(nodes, stack.feeds, device), expected, strict=True):
            np.testing.assert_allclose(found, value, atol=1e-12, strict=True)
