"""The loops of kernels without a product: a thread for each point, or a team of threads for each row of a reduction."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.node import UINT8
from graphmill_engine.core.reductions import identity_of
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, literal
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.launching import Launcher, Printed, Values
from graphmill_engine.targets.cuda.nvrtc import THREADS
from graphmill_engine.targets.cuda.printer import Point, Printer
from graphmill_engine.targets.cuda.steps import Sizes, shape_of
from graphmill_engine.targets.cuda.streams import current_stream

_PARTIAL_BYTES = 8
_BLOCKS_PER_PROCESSOR = 64


def power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


def grid_for(card: Card, threads: int) -> tuple[int]:
    """For a kernel whose threads each go on to further items, if there are more than the grid has."""
    return (min(-(-threads // THREADS), _BLOCKS_PER_PROCESSOR * card.processors),)


@contextmanager
def each_item(printer: Printer, kernel: Kernel, axes: Sequence[int]) -> Iterator[dict[int, str]]:
    """A loop in which a thread takes each `item`, counted in row-major order along the axes. Gives their counters."""
    start, stride = "(index_t)blockIdx.x * THREADS + threadIdx.x", "(index_t)gridDim.x * THREADS"
    with printer.scope(f"for (index_t item = {start}; item < {printer.count(kernel, axes)}; item += {stride})"):
        yield printer.coordinates(kernel, axes, "item")


def print_each_point(printer: Printer, kernel: Kernel, axes: Sequence[int], find: Callable[[], dict[int, str]]) -> None:
    """Stores each item. `find` prints terms that it has to."""
    with each_item(printer, kernel, axes) as counters:
        printer.store(Point(kernel, counters, find()))


class PointLauncher(Launcher):
    def __init__(self, card: Card, kernel: Kernel) -> None:
        printer = Printer()
        print_each_point(printer, kernel, range(len(kernel.shape)), dict)
        self._card, self._printed = card, Printed(card, printer, [kernel])
        self.kernels, self.entries = [kernel], [self._printed.entry]

    def __call__(self, values: Values, known: Sizes) -> None:
        self._printed.launch(values, known, grid_for(self._card, math.prod(shape_of(self.kernels[0].shape, known))))


class _Division(NamedTuple):
    """How many threads share a row, in how many blocks the rows lie, and into how many chunks each row is cut."""

    team: int
    blocks: int
    chunks: int
    chunk_size: int


class RowLauncher(Launcher):
    """A team of threads for each row: all that is reduced to one element.

    The reductions run in stages, such as a softmax's maximum and then its sum, and a last pass stores the result.
    When the rows are too few to fill the card they are cut into chunks. Then each stage is a launch of its own, its
    `phase`, and leaves a partial result for each chunk, which the later launches combine.
    """

    def __init__(self, card: Card, kernel: Kernel) -> None:
        self._card, self.kernels = card, [kernel]
        self._outer, self._inner = range(len(kernel.outer)), range(len(kernel.outer), len(kernel.shape))
        self._reductions = [number for number, term in enumerate(kernel.terms) if term.op == "reduce"]
        # Neighbouring threads should read neighbouring memory: along a row, or else across rows.
        contiguous = [axis for access in kernel.reads() for axis, step in access.position.steps if step == 1]
        self._along_rows = 2 * sum(axis in self._inner for axis in contiguous) >= len(contiguous)
        self._stages: dict[int, list[int]] = {}
        stages_before: list[int] = []
        for number, term in enumerate(kernel.terms):
            stage = max((stages_before[need] for need in term.needs()), default=0)
            if term.op == "reduce":
                self._stages.setdefault(stage, []).append(number)
            stages_before.append(stage + (term.op == "reduce"))
        self._printed = Printed(card, self._print(kernel), [kernel], ("team_size", "chunk_size", "phase"))
        self.entries = [self._printed.entry]

    def _print(self, kernel: Kernel) -> Printer:
        printer = Printer()
        member, lane, stride = ("% team", "/ team", "1") if self._along_rows else ("/ width", "% width", "width")
        printer.line(
            f"const int team = team_size, width = THREADS / team, stride = {stride};",
            f"const int member = threadIdx.x {member}, chunk = blockIdx.y, chunks = gridDim.y;",
            f"const index_t rows = {printer.count(kernel, self._outer)};",
            f"const index_t length = {printer.count(kernel, self._inner)};",
            f"const index_t wanted = (index_t)blockIdx.x * width + threadIdx.x {lane};",
            # A team past the end repeats the last row, since the whole block must reach each barrier.
            "const index_t row = wanted < rows ? wanted : rows - 1;",
            "const index_t start = chunk * (index_t)chunk_size;",
            "const index_t end = start + (index_t)chunk_size < length ? start + (index_t)chunk_size : length;",
        )
        row = Point(kernel, printer.coordinates(kernel, self._outer, "row"), {})
        for stage in sorted(self._stages):
            row = row._replace(found={**row.found, **self._print_stage(printer, stage, row)})
        printer.line("if (row != wanted) return;")
        if any(axis in self._inner for axis, _ in kernel.store.position.steps):
            printer.line("#pragma unroll 4")
            with printer.scope("for (index_t item = start + member; item < end; item += team)"):
                printer.store(self._item(printer, row))
        else:
            with printer.scope("if (member == 0 && chunk == 0)"):
                printer.store(row)
        return printer

    def _item(self, printer: Printer, row: Point) -> Point:
        return row._replace(counters={**row.counters, **printer.coordinates(row.kernel, self._inner, "item")})

    def _print_stage(self, printer: Printer, stage: int, row: Point) -> dict[int, str]:
        """Gives the variables that hold its reductions."""
        totals = {number: _Total(printer, row.kernel, number, self._reductions) for number in self._stages[stage]}
        with printer.scope(f"if (chunks == 1 || phase == {stage})"):
            printer.line("#pragma unroll 8")
            with printer.scope("for (index_t item = start + member; item < end; item += team)"):
                item = self._item(printer, row)
                for total in totals.values():
                    printer.line(total.taking(printer.term(item, total.operand)))
        with printer.scope("else for (int part = member; part < chunks; part += team)"):
            printer.line(*(total.taking(f"{total.partials}[part]") for total in totals.values()))
        printer.line(*(f"{x.name} = combine<{x.way}>({x.name}, member, team, stride);" for x in totals.values()))
        with printer.scope(f"if (chunks > 1 && phase == {stage})"):
            with printer.scope("if (member == 0 && row == wanted)"):
                printer.line(*(f"{total.partials}[chunk] = {total.name};" for total in totals.values()))
            printer.line("return;")
        types = {number: C_TYPES[row.kernel.terms[number].dtype] for number in totals}
        return {number: printer.variable(f"const {kind}", totals[number].name) for number, kind in types.items()}

    def _divide(self, known: Sizes) -> _Division:
        rows, length = (math.prod(shape_of(shape, known)) for shape in (self.kernels[0].outer, self.kernels[0].inner))
        if self._along_rows:
            team = 1 if length <= 32 else min(THREADS, power_of_two(length // 4))
        else:  # A warp reads across 32 rows, where there are that many.
            team = min(max(8, power_of_two(THREADS // max(rows, 1))), power_of_two(length // 8))
        blocks = -(-rows * team // THREADS)
        # Chunks also keep each thread's running sum short, and so its rounding error small.
        wanted = max(8 * self._card.processors // max(blocks, 1), length // (team * 4096))
        chunks = max(1, min(wanted, length // (team * 32), 1024))
        return _Division(team, blocks, chunks, -(-length // (chunks * team)) * team)

    def scratch_bytes(self, known: Sizes) -> int:
        rows, chunks = math.prod(shape_of(self.kernels[0].outer, known)), self._divide(known).chunks
        return len(self._reductions) * _PARTIAL_BYTES * rows * chunks if chunks > 1 else 0

    def __call__(self, values: Values, known: Sizes) -> None:
        team, blocks, chunks, chunk_size = self._divide(known)
        partials = current_stream().empty((self.scratch_bytes(known),), UINT8) if chunks > 1 else None
        for phase in (*sorted(self._stages), -1) if chunks > 1 else (-1,):
            self._printed.launch(values, known, (blocks, chunks), team, chunk_size, phase, scratch=partials)


class _Total:
    """A reduction's running value, in a new variable. `partials` is where its row keeps one for each chunk."""

    def __init__(self, printer: Printer, kernel: Kernel, number: int, reductions: Sequence[int]) -> None:
        term = kernel.terms[number]
        wraps = term.dtype.kind in "iu" and term.detail in ("sum", "prod")  # Signed overflow is undefined in C.
        self.kind = "bits64" if wraps else C_TYPES[term.dtype]
        (self.operand,), self.way = term.operands, term.detail.capitalize()
        self.name = printer.variable(self.kind, literal(identity_of(term.detail, term.dtype), term.dtype))
        start = f"scratch + {reductions.index(number) * _PARTIAL_BYTES}LL * rows * chunks"
        self.partials = f"(({self.kind}*)({start}) + row * chunks)"

    def taking(self, value: str) -> str:
        return f"{self.name} = {self.way}::of({self.name}, ({self.kind}){value});"
