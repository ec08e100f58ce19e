"""Seeded inputs that a graph accepts, and what it gives for them.

A graph does not say that an input is an index, or that a sequence needs five steps. So several kinds of sizes and
values are tried, the most telling first, until the original evaluates them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.runtime.program import compile
from graphmill_engine.runtime.request import Sequences
from graphmill_engine.support.errors import InputError, LimitError

_VALUES: tuple[Callable[[np.random.Generator, tuple[int, ...]], Array], ...] = (
    lambda random, shape: random.standard_normal(shape),
    lambda random, shape: random.uniform(0.1, 0.9, shape),
    lambda random, shape: random.integers(0, 2, shape),
    lambda random, shape: np.ones(shape),
    lambda random, shape: np.zeros(shape),
)
_MOST_DIMENSIONS, _MOST_ELEMENTS = 16, 1 << 22


@dataclass(frozen=True)
class Sample:
    """Inputs and outputs by their keys. Each is an array, or Sequences."""

    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]

    @property
    def is_telling(self) -> bool:
        """Whether a wrong result would show."""
        arrays = [value.data if isinstance(value, Sequences) else value for value in self.outputs.values()]
        return all(array.size and np.isfinite(array).all() for array in arrays)


@dataclass(frozen=True)
class _Sizes:
    batch: int
    longest: int
    free: int
    ragged: bool = True
    one_step: str = ""
    """A sequence axis whose sequences all have one step."""

    def lengths(self, axis: str, number: int) -> Array:
        """Those of the graph's `number`th sequence axis."""
        if axis == self.one_step:
            return np.ones(self.batch, np.int64)
        shortfalls = (np.arange(self.batch) + number + 1) * 2 % 3 if self.ragged else np.zeros(self.batch, np.int64)
        return np.maximum(self.longest - shortfalls, 1)


def _sizes(graph: Graph, axes: list[str], larger: bool) -> Iterator[_Sizes]:
    batch, longest, free = (3, 8, 12) if larger else (2, 5, 9)
    yield _Sizes(batch, longest, free)
    yield _Sizes(batch, longest, free, ragged=False)
    yield from (_Sizes(batch, longest, free, one_step=axis) for axis in axes)
    yield _Sizes(batch, longest + 32, free + 55)
    # A graph that moves the batch or the steps to a static axis may fix their number to one of its dimensions.
    dimensions = sorted({size for variable in graph.variables for size in variable.shape or () if size and size > 8})
    widest = max((prod(filter(None, variable.shape or ())) for variable in graph.inputs), default=1)
    affordable = [size for size in dimensions[:_MOST_DIMENSIONS] if size * size * widest <= _MOST_ELEMENTS]
    for size in [*range(8, 0, -1), *affordable]:
        yield _Sizes(size, longest, free)
        yield _Sizes(batch, size, size, ragged=False)
        yield _Sizes(size, size, size, ragged=False)


def _made_up(graph: Graph, inputs: Mapping[str, Variable], axes: list[str], sizes: _Sizes, kind: int) -> dict[str, Any]:
    random, shapes = np.random.default_rng([sizes.batch, kind]), graph.example_shapes(sizes.batch, sizes.free)
    values: dict[str, Any] = {}
    for key, variable in inputs.items():
        lengths, shape = None, shapes[variable]
        if len(variable.dynamic_axes) > 1:
            lengths = sizes.lengths(variable.dynamic_axes[1], axes.index(variable.dynamic_axes[1]))
        if variable.dynamic_axes:
            shape = (sizes.batch if lengths is None else int(lengths.sum()), *shape)
        if variable.sparse and shape and shape[-1]:
            array = random.integers(shape[-1], size=(*shape[:-1], 1)) == np.arange(shape[-1])
        else:
            array = _VALUES[kind if variable.dtype.kind == "f" else max(kind, 2)](random, shape)
        array = np.asarray(array).astype(variable.dtype)
        values[key] = array if lengths is None else Sequences(array, lengths)
    return values


def _outline(inputs: Mapping[str, Any]) -> list[Any]:
    return [(x.data.shape, np.shape(x.lengths)) if isinstance(x, Sequences) else x.shape for x in inputs.values()]


def _joined(value: Any) -> Any:
    return Sequences(np.concatenate(value), list(map(len, value))) if isinstance(value, list) else np.asarray(value)


def samples(graph: Graph, inputs: Mapping[str, Variable], outputs: Mapping[str, Variable]) -> list[Sample]:
    """Two, of different sizes if the graph takes more than one."""
    program = compile(graph, "numpy")
    axes = list(dict.fromkeys(x.dynamic_axes[1] for x in inputs.values() if len(x.dynamic_axes) > 1))
    complaints: list[str] = []

    def accepted(sizes: _Sizes) -> Iterator[Sample]:
        for kind in range(len(_VALUES)):
            values = _made_up(graph, inputs, axes, sizes, kind)
            if found and _outline(values) == _outline(found[0].inputs):
                return
            try:
                results = program.run(values, list(outputs))
            except (InputError, LimitError) as error:
                complaints.append(str(error))
            else:
                yield Sample(values, {key: _joined(value) for key, value in results.items()})

    found: list[Sample] = []
    for larger in False, True:
        for sizes in _sizes(graph, axes, larger):
            best = None
            for sample in accepted(sizes):
                best = sample if best is None or sample.is_telling else best
                if sample.is_telling:
                    break
            if best:
                found.append(best)
                break
    if not found:
        raise InputError(f"The export cannot be checked, since the graph refuses made-up inputs. {complaints[0]}")
    return found
