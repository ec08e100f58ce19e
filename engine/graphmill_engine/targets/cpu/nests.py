"""Kernels without an anchor: elementwise chains, copies, gathers, scatters and reductions.

The vectors run along one axis. If that is an inner axis, a row is reduced in registers and then across the lanes.
If it is an outer one, each lane has a reduction of its own: unrolled if short, else in a strip on the stack.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.node import BOOL, FLOAT32, FLOAT64, DType, Size
from graphmill_engine.core.reductions import COMBINERS, identity_of
from graphmill_engine.core.sizes import known_count
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import Integer, Value
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.shuffles import across_lanes
from graphmill_engine.targets.cpu.terms import Point, cycles_of, lanes_for

_CHUNK = 4096
"""Elements of the vector axis in one unit of work, and in one float32 partial sum."""
_STRIP = 2048
_MOST_UNROLLED = 25
_CHAINS = 4
_PREFETCH_DISTANCE = 256
_LONG_WORK = 1 << 24

Body = Callable[..., Sequence[Value] | None]


def _vector_axis(kernel: Kernel) -> int | None:
    """An inner axis if most loads are contiguous along it. Else the last outer one, unless that is very short."""
    first = len(kernel.outer) - (2 if _is_at_most(kernel.outer[-1:], 4) and not kernel.inner else 1)

    def score(axis: int) -> tuple[float, int]:
        steps = [access.position.step(axis) for access in (*kernel.reads(), kernel.store)]
        size = kernel.shape[axis]
        reach = 1.0 if not isinstance(size, int) else min(size, 8) / 8
        return reach * (2 * steps[:-1].count(1) + (steps[-1] == 1) + 0.5), axis

    return max(range(max(first, 0), len(kernel.shape)), key=score, default=None)


def _lanes(kernel: Kernel, axis: int | None, processor: Processor) -> int:
    """Work on narrow values alone fills whole vectors, unless it needs masks: few processors have them for bytes."""
    many = processor.vector_bytes // max(term.dtype.itemsize for term in kernel.terms)
    if axis is not None and isinstance(size := kernel.shape[axis], int) and size % many == 0:
        accesses = [*kernel.reads(), kernel.store]
        is_guarded = any(index.step(axis) != 0 for access in accesses for index, _ in access.guards)
        if not is_guarded and all(access.position.step(axis) == 1 for access in accesses):
            return max(many, lanes_for(kernel, processor))
    return lanes_for(kernel, processor)


class _Nest:
    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        self.kernel, self.function = kernel, KernelFunction()
        axis = _vector_axis(kernel)
        lanes = _lanes(kernel, axis, processor)
        varying = kernel.axes_of_terms()
        steps = kernel.store.position.steps
        if kernel.combine and axis is not None:  # Two lanes must not combine into one element.
            looked_up = any(variable < 0 and axis in varying[~variable] for variable, _ in steps)
            lanes = 1 if looked_up or kernel.store.position.step(axis) == 0 else lanes
        self.start = Point.outside(self.function, kernel, processor, lanes, axis)
        self.shape = [self.function.size(size) for size in kernel.shape]
        self.outer = [other for other in range(len(kernel.outer)) if other != axis]
        self.inner = [other for other in range(len(kernel.outer), len(self.shape)) if other != axis]
        self.reductions = [number for number, term in enumerate(kernel.terms) if term.op == "reduce"]
        self.stores_inner = any(variable >= len(kernel.outer) for variable, _ in steps)
        self.last = len(kernel.terms) - 1
        self.has_long_rows = not _is_at_most(kernel.inner, 1023) and not self.inner
        self.is_long = False
        """Whether one unit of work may take so long that its loops must look for a cancellation."""

    def write(self) -> Source:
        kernel, function, axis = self.kernel, self.function, self.start.axis
        cycles = math.prod(self.shape) * (sum(map(cycles_of, kernel.terms)) + 2) // self.start.lanes
        by_rows = axis is None or axis >= len(kernel.outer)
        short = _is_at_most(kernel.inner, _MOST_UNROLLED) and len(self.reductions) <= 2 and not self.stores_inner
        short = short or not self.inner
        piece = _CHUNK if short else _STRIP
        pieces = 1 if by_rows or axis is None else ceiling_divide(self.shape[axis], piece)
        # A nested loop is cheaper than finding coordinates by division, but the flat part is what threads share.
        nested = self.outer[-1:] if len(self.outer) > 1 and not _is_at_most(self._sizes(self.outer[:-1]), 7) else []
        flat = self.outer[: len(self.outer) - len(nested)]
        shape = [*(self.shape[other] for other in flat), pieces]
        across = [] if by_rows or axis is None else [min(known_count([kernel.shape[axis]]) or piece, piece)]
        one_pass = not kernel.combine and _is_at_most(kernel.inner, _MOST_UNROLLED)
        self.is_long = not one_pass and not _is_at_most([*self._sizes(nested), *across, *kernel.inner], _LONG_WORK)
        begin, end = function.share(math.prod(shape), 0 if kernel.combine else cycles)
        for size in kernel.shape if self.stores_inner else kernel.outer:
            if not isinstance(size, int):  # Terms are hoisted out of loops, and could read an empty buffer.
                function.return_if(function.word(function.size(size)) < 1)

        def unit(number: Integer) -> None:
            *counters, chunk = coordinates(number, shape)
            if kernel.combine:
                function.return_if(function.is_cancelled())

            def line(point: Point) -> None:
                if by_rows or axis is None:
                    return self._row(point)
                whole = isinstance(size := self.shape[axis], int) and size % point.lanes == 0
                start, stop = (0, size) if pieces == 1 else (chunk * piece, function.least(chunk * piece + piece, size))
                if not short:
                    return self._strip(point, start, stop, whole)
                point.hoist(self.last)
                point.along(start, stop, self._short_columns, whole=whole)

            self._nest(self.start.at(dict(zip(flat, counters, strict=True))), nested, line)

        function.loop(begin, end, 1, unit)
        return function.source()

    def _sizes(self, axes: Sequence[int]) -> list[Size]:
        return [self.kernel.shape[axis] for axis in axes]

    def _nest(self, point: Point, axes: Sequence[int], body: Body, carried: Sequence[Value] = ()) -> Sequence[Value]:
        if not axes:
            return body(point, *carried) or ()

        def step(counter: Integer, *values: Value) -> Sequence[Value]:
            self._leave_if_cancelled()
            return self._nest(point.at({axes[0]: counter}), axes[1:], body, values)

        return self.function.loop(0, self.shape[axes[0]], 1, step, carried)

    def _leave_if_cancelled(self) -> None:
        if self.is_long:
            self.function.return_if(self.function.is_cancelled())

    def _is_cheap(self, number: int) -> bool:
        """Whether a reduction does so little with each element that unrolling it pays."""
        return sum(map(cycles_of, self.kernel.terms[:number])) < 10

    def _prefetch(self, point: Point, number: int) -> None:
        """A single pass reads ahead of itself. Of several, the last fetches the next row while it computes."""
        if number != self.reductions[-1] or not self.has_long_rows:
            return
        single = len(self.reductions) == 1 and not self.stores_inner
        for access in self.kernel.reads():
            if len(access.position.steps) > 1 or not self.outer:
                point.prefetch(access, _PREFETCH_DISTANCE if single else self.shape[point.axis or 0], point.lanes)

    def _identity(self, point: Point, number: int, dtype: DType | None = None) -> Value:
        term = self.kernel.terms[number]
        return self.function.constant(identity_of(term.detail, term.dtype), point.vector(dtype or term.dtype))

    def _combine(self, point: Point, number: int, left: Value, right: Value) -> Value:
        term = self.kernel.terms[number]
        name = COMBINERS[term.detail]
        if term.dtype == BOOL:
            name = "maximum" if term.detail in ("sum", "max") else "minimum"
        return operations.apply(name, [left, right], term.dtype, point.processor)

    def _accumulate(self, point: Point, number: int, total: Value) -> Value:
        """Take the point's element into a running reduction."""
        term = self.kernel.terms[number]
        operand = self.kernel.terms[term.operands[0]]
        if term.detail == "sum" and operand.op == "multiply" and total.type.is_float:
            left, right = map(point.term, operand.operands)
            return self.function.fma(left, right, total)
        return self._combine(point, number, total, point.term(term.operands[0]))

    def _total_dtype(self, number: int) -> DType:
        """Long float32 sums are kept in float64."""
        term = self.kernel.terms[number]
        return FLOAT64 if term.detail == "sum" and term.dtype == FLOAT32 else term.dtype

    def _short_columns(self, point: Point) -> None:
        for number in self.reductions:
            total = self._identity(point, number)
            for counters in product(*(range(size) for size in self._sizes(self.inner))):  # type: ignore[arg-type]
                total = self._accumulate(point.at(dict(zip(self.inner, counters, strict=True))), number, total)
            point.values[number] = total
        point.store()

    def _strip(self, point: Point, start: Integer, stop: Integer, whole: bool) -> None:
        function, axis, terms = self.function, point.axis, self.kernel.terms
        assert axis is not None
        finished: dict[int, Value] = {}

        def place(here: Point, strip: Value) -> Value:
            return strip + (here.counters[axis] - start) * (width // here.lanes)

        def over_strip(outer: Point, body: Callable[[Point], None]) -> None:
            def step(here: Point) -> None:
                for number, strip in finished.items():
                    wide = self._total_dtype(number)
                    total = function.load(here.vector(wide), place(here, strip))
                    here.values[number] = operations.convert(total, wide, terms[number].dtype)
                body(here)

            outer.along(start, stop, step, whole=whole)

        def reduce(number: int) -> Value:
            strip, wide = function.stack(_STRIP * 8), self._total_dtype(number)

            def add(here: Point, rows: Sequence[Integer]) -> None:
                partial = self._identity(here, number)
                for row in rows:
                    partial = self._accumulate(here.at({along: row}), number, partial)
                partial = operations.convert(partial, terms[number].dtype, wide)
                total = function.load(partial.type, place(here, strip))
                function.store(place(here, strip), self._combine(here, number, total, partial))

            def add_rows(outer: Point, first: Integer, last: Integer, count: int) -> None:
                def step(row: Integer) -> None:
                    self._leave_if_cancelled()
                    over_strip(outer, lambda here: add(here, [row + n for n in range(count)]))

                function.loop(first, last, count, step)

            def add_all(outer: Point) -> None:
                # Several rows at a time are several streams for the prefetcher, and fewer updates of the strip.
                size, together = self.shape[along], _CHAINS if self._is_cheap(number) else 1
                rest = size - size % together if together > 1 else size
                add_rows(outer, 0, rest, together)
                if together > 1:
                    add_rows(outer, rest, size, 1)

            identity, along = self._identity(point, number, wide), self.inner[-1]
            point.along(start, stop, lambda here: function.store(place(here, strip), identity), whole=whole)
            self._nest(point, self.inner[:-1], add_all)
            return strip

        width = point.lanes * max((self._total_dtype(number).itemsize for number in self.reductions), default=1)
        for number in self.reductions:
            finished[number] = reduce(number)
        self._nest(point, self.inner if self.stores_inner else [], lambda outer: over_strip(outer, Point.store))

    def _row(self, point: Point) -> None:
        axis = point.axis
        if axis is None:
            return self._short_columns(point)
        kept = self._worth_keeping()
        for number in self.reductions:
            if self.stores_inner or _is_at_most(self.kernel.inner, _LONG_WORK):  # Then the row is not empty.
                point.hoist(self.kernel.terms[number].operands[0])
            point.values[number] = self._reduce_row(point, number, kept if number == self.reductions[-1] else None)
        if not self.stores_inner:
            return point.store()

        def store(here: Point) -> None:
            if kept is not None:
                here.values[kept] = here.load(self.kernel.store)
            here.store()

        point.hoist(self.last)
        self._nest(point, self.inner, lambda outer: outer.along(0, self.shape[axis], store))

    def _worth_keeping(self) -> int | None:
        """A costly term that the last reduction can leave in the output, as a softmax's exponentials."""
        if not self.stores_inner or not self.reductions:
            return None
        terms = self.kernel.terms
        (number,) = terms[self.reductions[-1]].operands
        reused = any(number in term.operands for term in terms if term.op != "reduce")
        same_type = terms[number].dtype == self.kernel.store.buffer.dtype
        return number if reused and same_type and cycles_of(terms[number]) > 4 else None

    def _reduce_row(self, point: Point, number: int, kept: int | None) -> Value:
        function, axis, lanes = self.function, point.axis, point.lanes
        assert axis is not None
        term, size = self.kernel.terms[number], self.shape[axis]
        chunked = not _is_at_most(self.kernel.inner, _CHUNK)
        wide = self._total_dtype(number) if chunked else term.dtype
        chains = _CHAINS if self._is_cheap(number) and not _is_at_most([self.kernel.shape[axis]], 8 * lanes) else 1

        def step(here: Point, total: Value) -> list[Value]:
            self._prefetch(here, number)
            if kept is not None:
                here.store(here.term(kept))
            added = self._accumulate(here, number, total)
            return [added if here.mask is None else function.select(here.mask, added, total)]

        def span(outer: Point, start: Integer, stop: Integer, total: Value) -> list[Value]:
            totals = [self._identity(point, number)] * chains
            if chains > 1:

                def several(at: Integer, *values: Value) -> list[Value]:
                    return [step(outer.at({axis: at + n * lanes}), value)[0] for n, value in enumerate(values)]

                rest = stop - (stop - start) % (chains * lanes)
                totals, start = list(function.loop(start, rest, chains * lanes, several, totals)), rest
            (partial,) = outer.along(start, stop, step, totals[:1], whole=isinstance(size, int) and size % lanes == 0)
            for other in totals[1:]:
                partial = self._combine(point, number, partial, other)
            return [self._combine(point, number, total, operations.convert(partial, term.dtype, wide))]

        def line(outer: Point, total: Value) -> Sequence[Value]:
            if isinstance(size, int) and size <= _CHUNK:
                return span(outer, 0, size, total)

            def chunk(start: Integer, total: Value) -> list[Value]:
                function.return_if(function.is_cancelled())
                return span(outer, start, function.least(start + _CHUNK, size), total)

            return function.loop(0, size, _CHUNK, chunk, [total])

        (total,) = self._nest(point, self.inner, line, [self._identity(point, number, wide)])
        total = across_lanes(total, lambda left, right: self._combine(point, number, left, right))
        return operations.convert(total, wide, term.dtype)


def _is_at_most(shape: Sequence[Size], count: int) -> bool:
    return (known := known_count(shape)) is not None and known <= count


def write_nest(kernel: Kernel, processor: Processor) -> Source:
    return _Nest(kernel, processor).write()
