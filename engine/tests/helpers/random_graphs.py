"""Seeded random core graphs over odd, tiny and empty shapes, some of whose sizes are known only at run time."""

import numpy as np

from core_helpers import Feeds
from graphmill_engine.core import compositions, elementwise, movement
from graphmill_engine.core.indexing import gather, gather_along, scatter
from graphmill_engine.core.node import INT64, Node, constant
from graphmill_engine.core.products import convolution
from graphmill_engine.core.reductions import argreduce, argsort, cumulative_sum, flip, reduce
from graphmill_engine.core.sequences import Recurrence, state
from graphmill_engine.core.walk import evaluate

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 48, 64, 70]
MOST_ELEMENTS = 40_000


class RandomGraph:
    """Each method takes a value and makes a later one. Values stay near 1, so that errors do not grow."""

    def __init__(self, seed, steps=7):
        self.feeds = Feeds(seed, np.float64 if seed % 4 == 0 else np.float32)
        self.random = self.feeds.random
        self.values = [self.feeds.uniform(*self.shape(self.random.integers(1, 5)))]
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        while len(self.values) <= steps:
            x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
            made = self.pick(makers)(x)
            if made is not None and 1 <= made.rank <= 5 and self.count(made.shape) <= MOST_ELEMENTS:
                self.values.append(made)
        self.outputs = [self.values[-1], *(value for value in self.values[:-1] if self.chance(0.15))]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def known(self, size):
        given = {node: np.asarray(value) for node, value in self.feeds.items()}
        return int(evaluate(size, given)) if isinstance(size, Node) else size

    def count(self, shape):
        return np.prod([max(self.known(size), 1) for size in shape])

    def shape(self, rank):
        sizes = [self.pick(SIZES[: 16 if rank < 3 else 11]) for _ in range(rank)]
        return [self.feeds.size(0 if self.chance(0.1) else size) if self.chance(0.3) else size for size in sizes]

    def axis(self, x):
        return int(self.random.integers(x.rank))

    def axes(self, x):
        return sorted({self.axis(x), self.axis(x)})

    def operand(self, *shape):
        if all(isinstance(size, int) for size in shape) and self.chance(0.6):
            return constant(self.feeds.array(*shape))
        return self.feeds.given(self.feeds.array(*map(self.known, shape)), shape)

    def make_unary(self, x):
        e = elementwise
        return self.pick([e.tanh, e.sigmoid, e.erf, e.sin, e.absolute, e.negate, compositions.relu])(x)

    def make_binary(self, x):
        other = self.operand(*[size if self.chance(0.6) else 1 for size in x.shape[self.axis(x) :]])
        same = [value for value in self.values if value.shape == x.shape]
        op = self.pick([elementwise.add, elementwise.subtract, elementwise.multiply, elementwise.maximum])
        return op(x, self.pick(same) if self.chance(0.4) else other)

    def make_select(self, x):
        return elementwise.select(self.operand(*x.shape[-1:]) > 0, x, 0.5)

    def make_transpose(self, x):
        return movement.transpose(x, self.random.permutation(x.rank).tolist())

    def make_reshape(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        if isinstance(size, int) and size % 2 == 0:
            return movement.reshape(x, (*x.shape[:axis], 2, size // 2, *x.shape[axis + 1 :]))
        if axis + 1 < x.rank:
            return movement.reshape(x, (*x.shape[:axis], size * x.shape[axis + 1], *x.shape[axis + 2 :]))
        return movement.expand_axes(x, [axis])

    def make_broadcast(self, x):
        axis = self.axis(x)
        if self.known(x.shape[axis]) == 1:
            return movement.broadcast(x, movement.replace(x.shape, axis, *self.shape(1)))
        return movement.broadcast(x, (3, *x.shape))

    def make_slice(self, x):
        axis, step = self.axis(x), self.pick([1, 1, 2, -1, -3])
        size = x.shape[axis]
        if self.known(size) < 2:
            return None
        return movement.slice_axis(x, axis, 1 if step > 0 else size - 1, (size - 2) // abs(step) + 1, step)

    def make_pad(self, x):
        return movement.pad(x, *self.random.integers(0, 3, (2, x.rank)).tolist(), self.pick([0, -1.5]))

    def make_concatenate(self, x):
        axis = self.axis(x)
        other = self.operand(*movement.replace(x.shape, axis, *self.shape(1)))
        return movement.concatenate([x, other, elementwise.tanh(x)][: self.pick([2, 3])], axis)

    def make_reduce(self, x):
        axes = self.axes(x)
        reduced = elementwise.tanh(reduce(x * 0.125, self.pick(["sum", "max", "min", "prod"]), axes))
        return self.pick([reduced, x - reduced, movement.drop_axes(reduced, axes)])

    def make_normalise(self, x):
        axes = self.axes(x)
        return compositions.softmax(x, axes) if self.chance(0.5) else compositions.standardize(x, axes, 0.1)

    def make_argreduce(self, x):
        axis = self.axis(x)
        if not self.known(x.shape[axis]):
            return None
        # The order comes from fresh values, since rounding could break a tie among computed ones either way.
        found = argreduce(self.operand(*x.shape), kind=self.pick(["max", "min"]), axis=axis)
        return gather_along(x, found, axis)

    def make_sort(self, x):
        axis, keys = self.axis(x), elementwise.rint(self.operand(*x.shape) * 8)
        count = int(self.random.integers(self.known(x.shape[axis]) + 1))
        count = self.pick([None, count, self.feeds.size(count)])
        return gather_along(x, argsort(-keys if self.chance(0.5) else keys, axis, count), axis)

    def make_running_sum(self, x):
        axis = self.axis(x)
        return elementwise.tanh(cumulative_sum(flip(x, axis) if self.chance(0.3) else x, axis=axis) * 0.125)

    def indices(self, x, axis):
        shape = self.shape(self.pick([0, 1, 1, 2]))
        size = self.known(x.shape[axis])
        return self.feeds.given(self.random.integers(0, size, list(map(self.known, shape)), INT64), shape)

    def make_gather(self, x):
        axis = self.axis(x)
        return gather(x, self.indices(x, axis), axis) if self.known(x.shape[axis]) else None

    def make_scatter(self, x):
        axis = self.axis(x)
        if not self.known(x.shape[axis]):
            return None
        indices = self.indices(x, axis)
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if self.count(shape) > MOST_ELEMENTS:
            return None
        combine = self.pick(["add", "multiply", "maximum", "minimum"])
        return elementwise.tanh(scatter(x, indices, self.operand(*shape), axis, combine))

    def make_pooling(self, x):
        axes = [axis for axis in self.axes(x) if self.known(x.shape[axis]) >= 3]
        if not axes:
            return None
        each = {"window": self.pick([2, 3]), "strides": self.pick([1, 2]), "dilations": 1}
        geometry = {"axes": axes, **{name: [value] * len(axes) for name, value in each.items()}}
        view, within = movement.windows(x, **geometry), range(x.rank, x.rank + len(axes))
        if self.chance(0.3):
            return movement.fold(elementwise.tanh(view), shape=x.shape, **geometry) * 0.25
        return movement.drop_axes(reduce(view, self.pick(["max", "sum"]), within), within) * 0.5

    def make_matmul(self, x):
        if x.rank < 2:
            return None
        batch = x.shape[:-2] if self.chance(0.3) else ()
        (size,) = self.shape(1)
        if self.chance(0.3):
            product = self.operand(*batch, size, x.shape[-2]) @ x
        elif self.chance(0.3):
            product = x @ movement.swap_last_axes(self.operand(*batch, size, x.shape[-1]))
        else:
            product = x @ self.operand(*batch, x.shape[-1], size)
        return elementwise.tanh(product * 0.125 + self.operand(product.shape[-1]))

    def make_convolution(self, x):
        channels, spatial = x.shape[-1], x.rank - 2
        if spatial < 1 or not isinstance(channels, int) or not channels or self.count(x.shape) > 4000:
            return None
        groups = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        size, stride, dilation = self.pick([1, 2, 3, 3]), self.pick([1, 1, 2]), self.pick([1, 1, 2])
        padded = movement.pad(x, [0, *[2] * spatial, 0], [0, *[3] * spatial, 0])
        features = groups * self.pick([1, 1, 3] if groups > 2 else [1, 5, 16, 32])
        weights = self.operand(*[size] * spatial, channels // groups, features)
        found = convolution(padded, weights, strides=[stride] * spatial, dilations=[dilation] * spatial, groups=groups)
        return elementwise.tanh(found * 0.1)

    def make_recurrence(self, x):
        if x.rank != 2 or not isinstance(x.shape[1], int):
            return None
        cuts = np.sort(self.random.integers(0, self.known(x.shape[0]) + 1, 3))
        packing = self.feeds.packing(np.diff([0, *cuts, self.known(x.shape[0])]).tolist())
        steps = movement.reshape(x, (packing.rows, x.shape[1]))
        before = state(object(), 0, x.dtype, steps.shape)
        gate, candidate = (before @ self.operand(x.shape[1], x.shape[1]) * 0.1 for _ in range(2))
        update = elementwise.sigmoid(gate) * elementwise.tanh(candidate + steps)
        update = compositions.softmax(update, [1]) if self.chance(0.3) else update
        delays, initials = (self.pick([1, 1, 2]),), (self.operand(x.shape[1]),)
        loop = Recurrence(packing, (before,), initials, (update,), delays, self.chance(0.5))
        return movement.reshape(loop.value(self.pick([update, before, gate])), x.shape)
