"""A plan: the steps that compute some core nodes, and the interpreter that runs them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphmill_engine.core.node import Array, Node, Type, nodes_in
from graphmill_engine.core.sizes import is_size
from graphmill_engine.limits import Cancellation, Limits

SizeOf = Callable[[Node], int]
_REMEMBERED_SIZES = 256


@dataclass(frozen=True)
class StepInfo:
    """A line of `Program.explain`.

    `op` is the core op that the step is built around, `fused` all that it computes, and `nodes` the user's nodes
    that those came from. `seconds` is set by `Program.profile`.
    """

    op: str
    backend: str
    nodes: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    seconds: float | None = None


class Run(NamedTuple):
    """What one run of a plan must respect."""

    limits: Limits
    cancellation: Cancellation | None = None
    threads: int | None = None
    """A cap below the program's own number of threads."""
    timings: list[StepInfo] | None = None
    """If given, each step is timed and noted here."""


Launch = Callable[[Run, Sequence[Array]], list[Array]]


def bytes_of(node: Node | Type, size_of: SizeOf) -> int:
    return node.dtype.itemsize * math.prod(size if isinstance(size, int) else size_of(size) for size in node.shape)


class Step(ABC):
    """Computes the nodes `writes` from the values of the nodes `reads`, which include every size it needs."""

    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    fresh = False
    """Whether its results are new contiguous arrays, which a caller may keep."""

    @abstractmethod
    def __call__(self, run: Run, *values: Array) -> Sequence[Array]: ...

    @abstractmethod
    def explain(self) -> list[StepInfo]: ...

    def for_sizes(self, size_of: SizeOf) -> tuple[Launch, Sequence[Node]] | None:
        """A quicker way to call it again with the same sizes, if it has one, and the nodes which that takes."""
        return None

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        """The memory that one of its results takes."""
        return bytes_of(node, size_of)

    def scratch_bytes(self, size_of: SizeOf) -> int:
        """The memory that it needs only while it runs."""
        return 0

    @property
    def held_bytes(self) -> int:
        """The memory that it holds between runs."""
        return 0


class _Instruction(NamedTuple):
    step: Step
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    releases: tuple[int, ...]


def _is_scalar(node: Node) -> bool:
    return not node.shape and node.dtype.kind in "ib"


class Plan:
    """Runs steps in order, dropping each value after its last use unless `keep_values` is set.

    Arithmetic on the sizes of the inputs runs first, so that the memory for the whole run is known before any
    array is allocated. A step whose sizes depend on data is checked when they are known.
    """

    def __init__(
        self,
        parameters: Sequence[Node],
        outputs: Sequence[Node],
        constants: dict[Node, Array],
        steps: Sequence[Step],
        *,
        copy: Callable[[Array], Array],
        keep_values: bool = False,
    ) -> None:
        self.parameters, self.outputs, self._copy = tuple(parameters), tuple(outputs), copy
        known = {*parameters, *constants}
        early: list[Step] = []
        rest: list[Step] = []
        for step in steps:
            if not step.fresh and all(map(_is_scalar, (*step.reads, *step.writes))) and known.issuperset(step.reads):
                known.update(step.writes)
                early.append(step)
            else:
                rest.append(step)
        self.steps = (*early, *rest)
        written = [node for step in self.steps for node in step.writes]
        self._slots = {node: slot for slot, node in enumerate((*parameters, *constants, *written))}
        self._first_written = len(parameters) + len(constants)
        self._blank = [*constants.values(), *[None] * len(written)]
        instructions = self._instructions(keep_values)
        self._early, self._rest = instructions[: len(early)], instructions[len(early) :]
        self._late = {step for step in rest if not known.issuperset(_sizes_of(step))}
        self._scalar_slots = [slot for slot, node in enumerate(parameters) if _is_scalar(node)]
        self._early_slots = slice(self._first_written, self._first_written + len(early))
        self._by_sizes: dict[tuple[int, ...], tuple[list[Array], int]] = {}
        self._is_one_step = len(rest) == 1 and not self._late and rest[0].writes == self.outputs
        unclaimed = {node for step in rest if step.fresh for node in step.writes}
        self._results = []
        for node in outputs:
            self._results.append((self._slots[node], node in unclaimed))
            unclaimed.discard(node)

    def _instructions(self, keep_values: bool) -> list[_Instruction]:
        last = {node: index for index, step in enumerate(self.steps) for node in (*step.writes, *step.reads)}
        releases: list[list[int]] = [[] for _ in self.steps]
        outputs = set(self.outputs)
        for node, index in last.items():
            if not keep_values and node not in outputs and (node.shape or node.dtype.hasobject):
                releases[index].append(self._slots[node])
        slot = self._slots.__getitem__
        return [
            _Instruction(step, tuple(map(slot, step.reads)), tuple(map(slot, step.writes)), tuple(released))
            for step, released in zip(self.steps, releases, strict=True)
        ]

    def explain(self) -> list[StepInfo]:
        return [info for step in self.steps for info in step.explain()]

    @property
    def held_bytes(self) -> int:
        return sum(step.held_bytes for step in self.steps)

    def run(self, arguments: Sequence[Array], run: Run) -> list[Array]:
        """The outputs, as arrays that belong to the caller."""
        values: list[Array] = [*arguments, *self._blank]
        key = tuple([int(values[slot]) for slot in self._scalar_slots])
        if (known := self._by_sizes.get(key)) is None:
            known = self._work_out_sizes(key, values, run)
        values[self._early_slots], peak = known
        if peak > run.limits.memory:
            _check_memory(run, peak)
        for step, reads, writes, releases in self._rest:
            if run.cancellation:
                run.cancellation.check()
            if step in self._late:
                self._check_late(step, values, run)
            for slot, value in zip(writes, step(run, *[values[slot] for slot in reads]), strict=True):
                values[slot] = value
            for slot in releases:
                values[slot] = None
        return [values[slot] if owned else self._copy(values[slot]) for slot, owned in self._results]

    def for_sizes(self, arguments: Sequence[Array]) -> tuple[Launch, Sequence[Node]] | None:
        """If the whole plan is one step, that step's `for_sizes`. Only for arguments that have just been run."""
        known = self._by_sizes.get(tuple([int(arguments[slot]) for slot in self._scalar_slots]))
        if known is None or not self._is_one_step:
            return None
        values = [*arguments, *self._blank]
        values[self._early_slots] = known[0]
        return self.steps[-1].for_sizes(self._size_reader(values))

    def _work_out_sizes(self, key: tuple[int, ...], values: list[Array], run: Run) -> tuple[list[Array], int]:
        """The values of the early steps and the peak memory, which are remembered for these sizes."""
        for step, reads, writes, _ in self._early:
            (values[writes[0]],) = step(run, *[values[slot] for slot in reads])
        if len(self._by_sizes) >= _REMEMBERED_SIZES:
            self._by_sizes.clear()
        known = self._by_sizes[key] = values[self._early_slots], self._peak_bytes(values)
        return known

    def _size_reader(self, values: Sequence[Array]) -> SizeOf:
        return lambda node: int(values[self._slots[node]])

    def _peak_bytes(self, values: Sequence[Array]) -> int:
        size_of = self._size_reader(values)
        held: dict[int, int] = {}
        live = peak = 0
        for step, _, writes, releases in self._rest:
            if step not in self._late:
                for slot, node in zip(writes, step.writes, strict=True):
                    held[slot] = step.kept_bytes(node, size_of)
                    live += held[slot]
                peak = max(peak, live + step.scratch_bytes(size_of))
            live -= sum(held.pop(slot, 0) for slot in releases)
        for node, (slot, owned) in zip(self.outputs, self._results, strict=True):
            if not owned and slot in held:
                live += bytes_of(node, size_of)
        return max(peak, live)

    def _check_late(self, step: Step, values: Sequence[Array], run: Run) -> None:
        size_of = self._size_reader(values)
        live = sum(getattr(value, "nbytes", 0) for value in values[self._first_written :])
        kept = [max(step.kept_bytes(node, size_of), bytes_of(node, size_of)) for node in step.writes]
        _check_memory(run, live + step.scratch_bytes(size_of) + sum(kept))


def _sizes_of(step: Step) -> set[Node]:
    """The sizes that a step reads, and those in the shapes of its values."""
    own = {node for node in step.reads if is_size(node)}
    return own | {size for node in (*step.reads, *step.writes) for size in nodes_in(node.shape)}


def _check_memory(run: Run, amount: int) -> None:
    run.limits.check("memory", amount, "The number of bytes that this evaluation needs")
