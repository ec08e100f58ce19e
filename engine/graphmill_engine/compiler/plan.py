"""A plan: the steps that compute some core nodes, and the interpreter that runs them.

A target makes the steps. The plan gives every value a slot, finds the sizes and the memory that a run needs before it
allocates, and then calls the steps in order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphmill_engine.core.calls import RESULT
from graphmill_engine.core.footprint import check_shape, freed_after
from graphmill_engine.core.node import SEVERAL, STRING, Array, Node, Type, map_nodes, nodes_in
from graphmill_engine.core.strings import cells_of, string_bytes
from graphmill_engine.support.budget import Budget
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.errors import InputError
from graphmill_engine.support.limits import Cancellation, Limits

SizeOf = Callable[[Node], int]
REMEMBERED_SIZES = 256
_SPARE_FRACTION = 8
"""Buffers that finished steps keep for the next run may take the memory limit divided by this."""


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
    keeps_buffers = False
    """Whether it may keep memory for its next run, which `trim` lets go of."""

    @abstractmethod
    def __call__(self, run: Run, *values: Array) -> Sequence[Array]: ...

    @abstractmethod
    def explain(self) -> list[StepInfo]: ...

    def for_sizes(self, size_of: SizeOf) -> tuple[Launch, Sequence[Node]] | None:
        """A quicker way to call it again with the same sizes, if it has one, and the nodes which that takes."""
        return None

    def recall(self, *values: Array) -> Sequence[Array] | None:
        """Its results for these values, if it has kept them."""
        return None

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        """The memory that one of its results takes."""
        return bytes_of(node, size_of)

    def scratch_bytes(self, size_of: SizeOf) -> int:
        """The memory that it needs only while it runs, as far as the sizes tell. It may reserve more as it runs."""
        return 0

    def trim(self, most: int) -> int:
        """Let go of the buffers that it keeps for the next run, if they take more than `most` bytes. Gives the rest."""
        return 0

    @property
    def held_bytes(self) -> int:
        """The memory that it holds between runs."""
        return 0


class OneCall(NamedTuple):
    """All that is left of a plan once its sizes are known, and the values of the parameters `decided_by`.

    `launch` gives the plan's outputs, which other values may follow.
    """

    launch: Launch
    operands: Sequence[tuple[Node, Array]]
    decided_by: Sequence[Node]


class _Instruction(NamedTuple):
    step: Step
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    releases: tuple[int, ...]


def holds_a_size(node: Node) -> bool:
    """Whether it is an integer or boolean scalar: a size, or a check on some."""
    return not node.shape and node.dtype.kind in "ib"


class _Sizes(NamedTuple):
    """What follows from the scalars that a phase is given."""

    values: list[Array]
    """What its sizing steps find."""
    held: list[int]
    """The bytes in use before each of its working steps."""
    peak: int
    """The most bytes in use at once, up to its end."""


@dataclass(eq=False)
class _Phase:
    """Arithmetic on sizes, then the steps on arrays for which that settles every size."""

    sizing: list[_Instruction]
    working: list[_Instruction]
    given: list[int]
    """The slots of the scalars that the arithmetic so far starts from."""
    sized: slice
    """The slots that `sizing` writes."""
    remembered: Recent[tuple[int, ...], _Sizes] = field(default_factory=lambda: Recent(REMEMBERED_SIZES))

    def key(self, values: Sequence[Array]) -> tuple[int, ...]:
        return tuple([int(values[slot]) for slot in self.given])


def _split_into_phases(steps: Sequence[Step], outputs: Sequence[Node]) -> list[tuple[list[Step], list[Step]]]:
    """Each phase's sizing and working steps. Sizes that depend on data start a new phase."""
    phases: list[tuple[list[Step], list[Step]]] = [([], [])]
    known_from: dict[Node, int] = {}
    for step in steps:
        shapes = tuple(node.shape for node in (*step.reads, *step.writes))
        earliest = max((known_from.get(node, 0) for node in (*step.reads, *nodes_in(shapes))), default=0)
        if earliest == len(phases):
            phases.append(([], []))
        is_sizing = not step.fresh and len(step.writes) == 1 and all(map(holds_a_size, (*step.reads, *step.writes)))
        (phases[earliest][0] if is_sizing else phases[-1][1]).append(step)
        known_from.update((node, earliest if is_sizing else len(phases)) for node in step.writes if holds_a_size(node))
    if any(known_from.get(size) == len(phases) for node in outputs for size in nodes_in(node.shape)):
        phases.append(([], []))
    return phases


def trim_all(holders: Iterable[Step | Plan], most: int) -> int:
    """`trim` each, so that together they keep at most so many bytes."""
    kept = 0
    for holder in holders:
        kept += holder.trim(most - kept)
    return kept


def _unchanged(array: Array) -> Array:
    return array


class Plan:
    """Runs steps in order, dropping each value after its last use unless `keep_values` is set.

    Arithmetic on the sizes of the inputs runs first, so that the memory for the whole run is known before any
    array is allocated. Where sizes depend on data, the rest is checked as soon as they are known. What a
    step reserves as it runs counts on top of the values that are alive then.

    `copy` makes an output the caller's own. Without it, outputs may share memory with each other and the arguments.
    """

    def __init__(
        self,
        parameters: Sequence[Node],
        outputs: Sequence[Node],
        constants: dict[Node, Array],
        steps: Sequence[Step],
        *,
        copy: Callable[[Array], Array] | None,
        keep_values: bool = False,
    ) -> None:
        self.parameters, self.outputs, self._copy = tuple(parameters), tuple(outputs), copy or _unchanged
        phases = _split_into_phases(steps, outputs)
        self.steps = tuple(step for sizing, working in phases for step in (*sizing, *working))
        written = [node for step in self.steps for node in step.writes]
        self._slots = {node: slot for slot, node in enumerate((*parameters, *constants, *written))}
        self._blank = [*constants.values(), *[None] * len(written)]
        instructions = self._instructions(keep_values)
        self._phases = []
        given = [slot for slot, node in enumerate(parameters) if holds_a_size(node)]
        for sizing, working in phases:
            first = self._slots[sizing[0].writes[0]] if sizing else 0
            parts = ([instructions[step] for step in part] for part in (sizing, working))
            self._phases.append(_Phase(next(parts), next(parts), given, slice(first, first + len(sizing))))
            given = given + [self._slots[node] for step in working for node in step.writes if holds_a_size(node)]
        self._freed = self._memory_freed()
        strings = {node for node in written if node.dtype == STRING and (node.op is RESULT or node in self.outputs)}
        self._strings = {
            step: [self._slots[node] for node in step.writes if node in strings] for step in steps if strings
        }
        """For each step, the slots of the strings that it makes or returns. No shape tells what those take."""
        # After its outputs a step may write their sizes, which leaves an empty phase at the end.
        last = next((working[-1:] for sizing, working in reversed(phases) if sizing or working), [])
        self._last = next((step for step in last if step.writes[: len(outputs)] == self.outputs), None)
        unclaimed = {node for step in steps if step.fresh for node in step.writes}
        self._results = []
        for node in outputs:
            self._results.append((self._slots[node], copy is None or node in unclaimed))
            unclaimed.discard(node)

    def _instructions(self, keep_values: bool) -> dict[Step, _Instruction]:
        last = {node: step for step in self.steps for node in (*step.writes, *step.reads)}
        releases: dict[Step, list[int]] = {step: [] for step in self.steps}
        outputs = set(self.outputs)
        for node, step in last.items():
            if not keep_values and node not in outputs and (node.shape or node.dtype == SEVERAL):
                releases[step].append(self._slots[node])
        slot = self._slots.__getitem__
        return {
            step: _Instruction(step, tuple(map(slot, step.reads)), tuple(map(slot, step.writes)), tuple(released))
            for step, released in releases.items()
        }

    def _memory_freed(self) -> dict[int, list[Node]]:
        """By the number of a working step, the values whose memory is free after it."""
        working = [instruction for phase in self._phases for instruction in phase.working]
        released = {slot: number for number, instruction in enumerate(working) for slot in instruction.releases}
        last_uses = {node: released.get(slot, len(working)) for node, slot in self._slots.items()}
        return freed_after(last_uses, [node for step, *_ in working if not step.fresh for node in step.writes])

    def trim(self, most: int) -> int:
        return trim_all(self.steps, most)

    def explain(self) -> list[StepInfo]:
        return [info for step in self.steps for info in step.explain()]

    @property
    def held_bytes(self) -> int:
        return sum(step.held_bytes for step in self.steps)

    def run(self, arguments: Sequence[Array], run: Run) -> list[Array]:
        """The outputs, as arrays that belong to the caller."""
        values: list[Array] = [*arguments, *self._blank]
        check = run.cancellation.check if run.cancellation else None
        with Budget(run.limits, check) as budget:
            outside, spare = budget.held, run.limits.memory // _SPARE_FRACTION
            for phase in self._phases:
                key = phase.key(values)
                values[phase.sized], held, peak = phase.remembered.get(key) or self._size_up(phase, key, values, run)
                if outside + peak > run.limits.memory:
                    run.limits.check("memory", outside + peak, "The number of bytes that this evaluation needs")
                for number, (step, reads, writes, releases) in enumerate(phase.working):
                    if check:
                        check()
                    budget.held = outside + held[number]
                    for slot, value in zip(writes, step(run, *[values[slot] for slot in reads]), strict=True):
                        values[slot] = value
                    value = None  # It may be released below.
                    for slot in self._strings[step] if self._strings else ():
                        outside += string_bytes(cells_of(values[slot]))
                        run.limits.check("memory", outside, "The number of bytes in the strings of this evaluation")
                    for slot in releases:
                        values[slot] = None
                    if step.keeps_buffers and step is not self.steps[-1]:
                        spare -= step.trim(spare)
        return [values[slot] if owned else self._copy(values[slot]) for slot, owned in self._results]

    def as_one_call(self, arguments: Sequence[Array]) -> OneCall | None:
        """For arguments that have just been run: the last step alone, if the results of all the others were kept."""
        if self._last is None or (recalled := self._recall_all_but_last(arguments)) is None:
            return None
        values, decided_by = recalled
        if (found := self._last.for_sizes(self._size_reader(values))) is None:
            return None
        launch, operands = found
        return OneCall(launch, [(node, values[self._slots[node]]) for node in operands], decided_by)

    def _recall_all_but_last(self, arguments: Sequence[Array]) -> tuple[list[Array], list[Node]] | None:
        """The slots as the last step would find them, and the parameters whose values went into what was kept."""
        values: list[Array] = [*arguments, *self._blank]
        decided_by = [node for node in self.parameters if holds_a_size(node)]
        for phase in (phase for phase in self._phases if phase.sizing or phase.working):
            if (known := phase.remembered.get(phase.key(values))) is None:
                return None
            values[phase.sized] = known.values
            for step, reads, writes, _ in (item for item in phase.working if item.step is not self._last):
                if (results := step.recall(*[values[slot] for slot in reads])) is None:
                    return None
                decided_by += step.reads
                for slot, value in zip(writes, results, strict=True):
                    values[slot] = value
        return values, decided_by

    def _size_up(self, phase: _Phase, key: tuple[int, ...], values: list[Array], run: Run) -> _Sizes:
        for step, reads, writes, _ in phase.sizing:
            (values[writes[0]],) = step(run, *[values[slot] for slot in reads])
        held, peak = self._measure(phase, self._size_reader(values))
        return phase.remembered.remember(key, _Sizes(values[phase.sized], held, peak))

    def _size_reader(self, values: Sequence[Array]) -> SizeOf:
        """A size that a step finds along with its arrays reads as 0 until that step has run."""
        return lambda node: int(values[self._slots[node]] or 0)

    def _measure(self, last: _Phase, size_of: SizeOf) -> tuple[list[int], int]:
        """The bytes in use before each of a phase's working steps, and the most at once up to its end."""
        steps = [step for phase in self._phases[: self._phases.index(last) + 1] for step, *_ in phase.working]
        kept: dict[Node, int] = {}
        held = []
        live = peak = 0
        for number, step in enumerate(steps):
            held.append(live)
            for node in step.writes:
                kept[node] = step.kept_bytes(node, size_of)
                live += kept[node]
                if not kept[node]:
                    _check_shape_of(node, size_of)
            peak = max(peak, live + step.scratch_bytes(size_of))
            live -= sum(kept.pop(node, 0) for node in self._freed.get(number, ()))
        for node, (_, owned) in zip(self.outputs, self._results, strict=True):
            if not owned and node in kept and last is self._phases[-1]:
                live += bytes_of(node, size_of)
        return held[len(steps) - len(last.working) :], max(peak, live)


def _check_shape_of(node: Node, size_of: SizeOf) -> None:
    try:
        check_shape(map_nodes(node.shape, size_of))
    except InputError as error:
        raise blamed(error, node.origin) from None


def blamed(error: InputError, origin: str) -> InputError:
    """The error, naming the user's node unless it already names one."""
    if origin and not str(error).startswith("Node "):
        error.args = (f"Node {origin!r}: {error}",)
    return error
