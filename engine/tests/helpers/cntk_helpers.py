"""Running CNTK's ops directly, for their tests."""

import itertools
from dataclasses import dataclass

import numpy as np

import graphmill_engine as gm
from graphmill_engine.graph.variables import Variable
from graphmill_engine.ops.catalogue import make_function


@dataclass
class Given:
    """An input's value. Any other operand is a parameter."""

    value: object
    axes: tuple[str, ...]


def batch(array):
    return Given(np.array(array, np.float64), ("batch",))


def steps(*sequences, axis="sequence"):
    return Given([np.array(sequence, np.float64) for sequence in sequences], ("batch", axis))


class Network:
    """A graph under construction, with the values of its inputs."""

    def __init__(self, device="numpy"):
        self.device, self.feeds, self.leaves, self._numbers = device, {}, [], itertools.count()

    def variable(self, operand, free=False):
        if operand is None or isinstance(operand, Variable):
            return operand
        uid = f"leaf{next(self._numbers)}"
        if isinstance(operand, Given):
            self.feeds[uid] = operand.value
            sample = operand.value[0] if len(operand.axes) == 1 else operand.value[0][0]
            shape = (None,) * sample.ndim if free else sample.shape
            self.leaves.append(Variable("input", uid, "", shape, sample.dtype, operand.axes))
        else:
            value = np.array(operand, np.float64)
            self.leaves.append(Variable("parameter", uid, "", value.shape, value.dtype, value=value))
        return self.leaves[-1]

    def node(self, op, *operands, **attributes):
        return make_function(op, list(map(self.variable, operands)), attributes, f"{op}{next(self._numbers)}")

    def __call__(self, op, *operands, **attributes):
        return self.node(op, *operands, **attributes).outputs[0]

    def program(self, *outputs, **options):
        return gm.compile(gm.Graph(outputs, declared=self.leaves), self.device, options=gm.Options(**options))

    def value(self, output, **options):
        return self.program(output, **options).run(self.feeds)[output.uid]

    def gradient(self, output, leaf, weights=None, **options):
        program = self.program(output, **options)
        return program.gradients(self.feeds, of=output.uid, wrt=[leaf.uid], weights=weights)[leaf.uid]

    def assert_gradients_match_differences(self, output, leaves=None, **options):
        """Along one random direction for each leaf, by central differences."""
        random = np.random.default_rng(0)
        weights = like(self.value(output, **options), random)
        for leaf in self.leaves if leaves is None else leaves:
            holder, key = (self.feeds, leaf.uid) if leaf.kind == "input" else (vars(leaf), "value")
            middle, totals = holder[key], []
            direction = like(middle, random)
            for step in 1e-6, -1e-6:
                moved = [part + step * change for part, change in zip(parts(middle), parts(direction), strict=True)]
                holder[key] = moved if isinstance(middle, list) else np.asarray(moved[0])
                totals.append(flat(self.value(output, **options)) @ flat(weights))
            holder[key] = middle
            found = flat(self.gradient(output, leaf, weights, **options)) @ flat(direction)
            np.testing.assert_allclose(found, (totals[0] - totals[1]) / 2e-6, rtol=1e-5, atol=1e-7, err_msg=leaf.uid)


def parts(value):
    return value if isinstance(value, list) else [value]


def flat(value):
    return np.concatenate([np.ravel(part) for part in parts(value)])


def like(value, random):
    drawn = [np.asarray(random.uniform(0.5, 1.5, np.shape(part))) for part in parts(value)]
    return drawn if isinstance(value, list) else drawn[0]


def assert_same(found, expected):
    """`expected` is `steps(...)` for sequences. Shapes must be equal."""
    assert isinstance(found, list) == isinstance(expected, Given)
    wanted = expected.value if isinstance(expected, Given) else [np.array(expected, np.float64)]
    assert [part.shape for part in parts(found)] == [part.shape for part in wanted]
    np.testing.assert_allclose(flat(found), flat(wanted), rtol=1e-9, atol=1e-12)
