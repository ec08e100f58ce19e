"""A run of compiled kernels as one step of a plan: one native call."""

from __future__ import annotations

import ctypes
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.compiler.forms import buffer_of
from graphmill_engine.compiler.plan import REMEMBERED_SIZES, Launch, Run, SizeOf, Step, StepInfo, blamed, bytes_of
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.core.indexing import index_error
from graphmill_engine.core.node import Array, DType, Node, Shape, Type, nodes_in
from graphmill_engine.support import watcher
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.errors import LimitError
from graphmill_engine.support.limits import flag_address
from graphmill_engine.targets.cpu import jit
from graphmill_engine.targets.cpu.frame import HEADER_WORDS, Argument, Header
from graphmill_engine.targets.cpu.ir import WORD_BYTES
from graphmill_engine.targets.cpu.memory import Allocator, address_of, share_buffers, share_within_shapes
from graphmill_engine.targets.cpu.rows import Row
from graphmill_engine.targets.cpu.runner import ROW_WORDS, runner, teams

_MOST_POINTS = 1 << 42
"""Keeps every count inside a kernel far from overflowing. Broadcasting could pass it with no memory at all."""
_ROOMY_BYTES = 64 << 20
"""The most scratch memory that is spent on keeping threads apart. More would not stay in their caches anyway."""
_POINTS_FOR_THREADS = 150_000
_POINTS_WITH_GIL = 50_000
_POINTS_WITH_DEADLINE = 5_000_000
_NEVER_CANCELLED = ctypes.c_int64(0)
_NEVER_CANCELLED_ADDRESS = ctypes.addressof(_NEVER_CANCELLED)
_TEAM, _THREADS, _CANCELLED = Header.TEAM.value, Header.THREADS.value, Header.CANCELLED.value


class _Binding(NamedTuple):
    """What follows from the run-time sizes."""

    sizes: tuple[int, ...]
    scratch: list[int]
    """The bytes of each group of buffers that share memory."""
    groups: list[int]
    """For each scratch buffer, its group."""
    operand_bytes: list[int]
    results: list[tuple[int, tuple[int, ...], DType, int]]
    views: list[tuple[int, tuple[int, ...]]] | None
    points: int


class _Sharing(NamedTuple):
    """Which scratch buffers share memory."""

    types: list[set[Type]]
    """Those that each group has."""
    groups: list[int]
    """For each scratch buffer, its group."""


class _Workspace:
    """The frame and memory of one run at a time."""

    def __init__(self, template: Sequence[int], allocator: Allocator) -> None:
        self.frame: Any = (ctypes.c_int64 * len(template))(*template)
        self.address = ctypes.addressof(self.frame)
        self.allocator = allocator
        self.binding: _Binding | None = None


class Segment(Step):
    """`writes` are the nodes that are needed afterwards; `own` are the arguments that its loops set themselves."""

    fresh = keeps_buffers = True

    def __init__(
        self,
        rows: Sequence[Row],
        writes: Sequence[Node],
        own: Collection[Argument],
        code: dict[str, jit.Code],
        *,
        threads: int,
        share: bool,
        allocator: type[Allocator],
    ) -> None:
        self._rows, self.writes, self._threads, self._allocator = rows, tuple(writes), threads, allocator
        self._code, self._runner = code, runner()
        self._shapes = {node: shape for row in rows for node, shape in row.writes.items()}
        self._spaces = Counter(row.space for row in rows if not row.jump)
        self._results = list(dict.fromkeys(map(buffer_of, writes)))
        spans: dict[Node, tuple[int, int]] = {}
        arguments: dict[Argument, None] = {}
        for number, row in enumerate(rows):
            arguments.update(dict.fromkeys(row.arguments))
            for kind, node in row.arguments:
                if kind == "buffer" and node in self._shapes:
                    spans[node] = spans.get(node, (number,))[0], number
        for node in self._results:
            del spans[node]
        self._scratch = list(spans)
        tight = share_buffers(spans, self._shapes) if share else [[node] for node in spans]
        roomy = share_within_shapes(spans, self._shapes) if share and threads > 1 else tight
        self._sharings = self._sharing(roomy), self._sharing(tight)
        given: list[Any] = [item for item in arguments if item.kind in ("buffer", "size") and item not in own]
        self._operands = [node for kind, node in given if kind == "buffer" and node not in self._shapes]
        constants = {node: allocator.operand(node.value) for node in self._operands if node.is_constant}
        self._operands = [node for node in self._operands if node not in constants]
        shapes = (*self._shapes.values(), *self._spaces, *(node.shape for node in (*self._operands, *writes)))
        self._sizes = list(dict.fromkeys([*(node for kind, node in given if kind == "size"), *nodes_in(shapes)]))
        self.reads = (*self._sizes, *self._operands)
        self._constants = constants
        self._operand_types = list(map(self._type_of, self._operands))
        self._types = set(map(self._type_of, (*self._scratch, *self._operands, *self._results)))
        self._lay_out_frame(arguments)
        self._bindings: Recent[tuple[int, ...], _Binding] = Recent(REMEMBERED_SIZES)
        self._idle: list[_Workspace] = []

    def _type_of(self, node: Node) -> Type:
        return Type(node.dtype, self._shapes.get(node, node.shape))

    def _sharing(self, groups: Sequence[Sequence[Node]]) -> _Sharing:
        numbers = {node: number for number, group in enumerate(groups) for node in group}
        return _Sharing([set(map(self._type_of, group)) for group in groups], [numbers[node] for node in self._scratch])

    def _lay_out_frame(self, arguments: Collection[Argument]) -> None:
        """The frame has the header, then the sizes, operands, results and scratch buffers, then all the rest."""
        buffers = (*self._operands, *self._results, *self._scratch)
        slots = {Argument("size", node): slot for slot, node in enumerate(self._sizes, HEADER_WORDS)}
        self._first_operand = HEADER_WORDS + len(self._sizes)
        slots |= {Argument("buffer", node): slot for slot, node in enumerate(buffers, self._first_operand)}
        self._template = [0] * (self._first_operand + len(buffers))
        for argument in arguments:
            if argument not in slots:
                slots[argument] = len(self._template)
                subject: Any = argument.subject
                known = address_of(self._constants[subject]) if subject in self._constants else 0
                self._template.append(self._code[subject].address if argument.kind == "code" else known)
        self._slots = np.array([slots[argument] for row in self._rows for argument in row.arguments], np.int64)
        table, address = [], address_of(self._slots)
        for row in self._rows:
            table.append((self._code[row.text].address, address, row.jump))
            address += len(row.arguments) * WORD_BYTES
        self._table = np.array(table, np.int64)
        self._template[Header.TABLE], self._template[Header.ROWS] = address_of(self._table), len(table)
        self._template[_THREADS], self._template[_CANCELLED] = 1, _NEVER_CANCELLED_ADDRESS

    def _bind(self, sizes: tuple[int, ...]) -> _Binding:
        if (binding := self._bindings.get(sizes)) is not None:
            return binding
        size_of = dict(zip(self._sizes, sizes, strict=True)).__getitem__

        def resolve(shape: Shape) -> tuple[int, ...]:
            return tuple([size if type(size) is int else size_of(size) for size in shape])

        # A cache has a new length for every token, so each type and space is worked out only once for all the layers.
        counts = {kind: bytes_of(kind, size_of) for kind in self._types}
        points = [math.prod(resolve(space)) for space in self._spaces]
        if max(points, default=0) > _MOST_POINTS:
            raise LimitError(f"One step of this evaluation would take {max(points):.3g} operations.", "memory")
        views = [(self._results.index(buffer_of(node)), resolve(node.shape)) for node in self.writes]
        direct = len(self.writes) == len(self._results)
        shapes = [shape for _, shape in views] if direct else [resolve(node.shape) for node in self._results]
        for shape in shapes:
            check_shape(shape)
        for sharing in self._sharings:
            if sum(scratch := [max(map(counts.__getitem__, types)) for types in sharing.types]) <= _ROOMY_BYTES:
                break
        binding = _Binding(
            sizes,
            scratch,
            sharing.groups,
            list(map(counts.__getitem__, self._operand_types)),
            [(n, shapes[n], node.dtype, counts[self._type_of(node)]) for n, node in enumerate(self._results)],
            None if direct else views,
            # Loops around an empty one still take time.
            sum(times * math.prod(filter(None, resolve(space))) for space, times in self._spaces.items()),
        )
        return self._bindings.remember(sizes, binding)

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        count = len(self._sizes)
        return self._launch(self._bind(tuple(map(int, values[:count]))), run, values[count:])

    def for_sizes(self, size_of: SizeOf) -> tuple[Launch, Sequence[Node]]:
        return partial(self._launch, self._bind(tuple(map(size_of, self._sizes)))), self._operands

    def _launch(self, binding: _Binding, run: Run, values: Sequence[Array]) -> list[Array]:
        # For a small graph this is most of a run, hence the plain loops.
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._template, self._allocator())
        frame, allocator, slot = workspace.frame, workspace.allocator, self._first_operand
        if workspace.binding is not binding:
            frame[HEADER_WORDS:slot] = binding.sizes
            first = slot + len(self._operands) + len(self._results)
            addresses = allocator.scratch(binding.scratch)
            frame[first : first + len(binding.groups)] = [addresses[group] for group in binding.groups]
            workspace.binding = binding
        operands, results = [], []
        for value in values:
            operands.append(array := allocator.operand(value))
            assert array.nbytes == binding.operand_bytes[slot - self._first_operand], "An operand is not of its type."
            frame[slot] = address_of(array)
            slot += 1
        for description in binding.results:
            results.append(array := allocator.result(*description))
            frame[slot] = address_of(array)
            slot += 1
        if binding.points < _POINTS_WITH_GIL and run.timings is None:
            stopped = self._runner.run_holding_gil(workspace.address)
        else:
            stopped = self._run_long(workspace, binding.points, run)
        if stopped:
            self._explain_stop(workspace, run)
        self._idle.append(workspace)
        return results if binding.views is None else [results[number].reshape(shape) for number, shape in binding.views]

    def _run_long(self, workspace: _Workspace, points: int, run: Run) -> int:
        frame, cancellation = workspace.frame, run.cancellation
        threads = min(self._threads, run.threads or self._threads)
        team = teams.borrow(threads) if threads > 1 and points >= _POINTS_FOR_THREADS else None
        try:
            if team:
                frame[_TEAM], frame[_THREADS] = team.address, threads
            if run.timings is not None:
                return self._run_timed(workspace, run.timings)
            if cancellation is None:
                return self._runner.run(workspace.address)
            frame[_CANCELLED] = flag_address(cancellation)
            timed = cancellation.deadline is not None and points >= _POINTS_WITH_DEADLINE
            with watcher.enforcing(cancellation) if timed else nullcontext():
                return self._runner.run(workspace.address)
        finally:
            frame[_THREADS], frame[_CANCELLED] = 1, _NEVER_CANCELLED_ADDRESS
            if team:
                teams.give_back(team)

    def _run_timed(self, workspace: _Workspace, timings: list[StepInfo]) -> int:
        """A row at a time."""
        frame, position, stopped = workspace.frame, 0, 0
        seconds = [0.0] * len(self._rows)
        while position < len(self._rows) and not stopped:
            frame[Header.TABLE] = address_of(self._table) + position * ROW_WORDS * WORD_BYTES
            frame[Header.ROWS] = 1
            started = time.perf_counter()
            stopped = self._runner.run(workspace.address)
            seconds[position] += time.perf_counter() - started
            position += frame[Header.NEXT_ROW]
        frame[:2] = self._template[:2]
        timings += [replace(row.info, seconds=took) for row, took in zip(self._rows, seconds, strict=True) if row.info]
        return stopped

    def _explain_stop(self, workspace: _Workspace, run: Run) -> None:
        frame = workspace.frame
        if run.cancellation:
            run.cancellation.check()
        info = self._rows[self._table[:, 1].tolist().index(frame[Header.FAILED_SLOTS])].info
        origin = ", ".join(info.nodes[:3]) if info else ""
        raise blamed(index_error(frame[Header.BAD_INDEX], frame[Header.AXIS_SIZE]), origin)

    def explain(self) -> list[StepInfo]:
        return [row.info for row in self._rows if row.info]

    def scratch_bytes(self, size_of: SizeOf) -> int:
        return sum(self._bind(tuple(map(size_of, self._sizes))).scratch)

    def trim(self, most: int) -> int:
        if (kept := self.held_bytes) <= most:
            return kept
        self._idle.clear()
        return 0

    @property
    def held_bytes(self) -> int:
        return sum(workspace.allocator.held_bytes for workspace in list(self._idle))
