"""Contractions. Plain matrices go to cuBLAS, other views to a tiled kernel, and narrow ones or cells to teams.

The tiled and the team kernel apply the epilogue themselves. After cuBLAS or a split sum, one more launch does.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product as combinations
from typing import NamedTuple

from graphmill_engine.compiler.cells import Cell
from graphmill_engine.compiler.kernels import Access, Index, row_major
from graphmill_engine.core.node import Array
from graphmill_engine.support.errors import LimitError
from graphmill_engine.targets.cuda.blas import DATA_TYPES, LARGEST_DIMENSION, Matrices
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.launching import Launcher, Printed, Values
from graphmill_engine.targets.cuda.nests import PointLauncher, grid_for, power_of_two, print_each_point
from graphmill_engine.targets.cuda.printer import Point, Printer
from graphmill_engine.targets.cuda.steps import Sizes, shape_of, value_of
from graphmill_engine.targets.cuda.streams import current_stream
from graphmill_engine.targets.cuda.tiles import DEPTH_STEP, SIDE, print_tiles, sum_type

CELL_ROWS = 8
"""A cell's one kernel reads the weights once for each sequence. With more sequences, its product runs apart."""
_FEWEST_TILED_COLUMNS = 8
"""Fewer would leave most of a tile empty."""
_MOST_FOR_ONE_LAUNCH = 1 << 22
"""Multiplications that should take less time than a second launch."""
_MOST_SPLITS = 16
_MOST_CALLS = 64


class _Extent(NamedTuple):
    """A contraction's size for one run."""

    batch: int
    rows: int
    columns: int
    depth: int


class _Tiles(NamedTuple):
    """The outputs of each thread, the number of blocks, and the number of parts into which each sum is split."""

    per_thread: tuple[int, int]
    blocks: int
    splits: int


class ProductLauncher(Launcher):
    def __init__(self, card: Card, cell: Cell, tf32: bool) -> None:
        self._card, self._cell, self._kernel, self._tf32 = card, cell, cell.first, tf32
        self.kernels, self._axes = cell.kernels, cell.first.product_axes()
        self._order = [*self._axes.batch, *self._axes.rows, self._axes.column]
        """The outer axes, as sums lie in scratch memory."""
        self._sums = self._kernel.terms[self._kernel.anchor_term()].dtype
        left, right = (access.buffer.dtype for access in self._kernel.operands)
        self._suits_blas = left == right and left.name in DATA_TYPES and len(self._axes.depth) <= 1
        columns = self._kernel.outer[-1]
        self._is_narrow = isinstance(columns, int) and columns < _FEWEST_TILED_COLUMNS
        self._large_tile = (8, 8 if isinstance(columns, int) and columns >= 128 else 4)
        self._tiled: dict[tuple[int, int], Printed] = {}
        self._followers = [PointLauncher(card, kernel) for kernel in cell.followers]
        likely = [] if self._is_plain else [self._finishing]
        if cell.followers or (self._is_narrow and not self._suits_blas) or (self._suits_blas and not self._is_plain):
            likely.append(self._teams)
        if not (self._suits_blas or self._is_narrow):
            likely += [self._tiled_kernel(self._large_tile), self._tiled_kernel((4, 4))]
        self.entries = [
            *(printed.entry for printed in likely),
            *(x for other in self._followers for x in other.entries),
        ]

    @cached_property
    def _is_plain(self) -> bool:
        """Whether it has no epilogue, and stores its sums in the order in which they lie in scratch memory."""
        kernel = self._kernel
        moving = [axis for axis in self._order if kernel.shape[axis] != 1]
        in_order = row_major([Index.of(axis) for axis in moving], [kernel.shape[axis] for axis in moving])
        return len(kernel.terms) == 1 and kernel.store.position == in_order

    def _extent(self, known: Sizes) -> _Extent:
        shape, (batch, rows, column, depth) = shape_of(self._kernel.shape, known), self._axes
        return _Extent(*(math.prod(shape[axis] for axis in axes) for axes in (batch, rows, [column], depth)))

    def scratch_bytes(self, known: Sizes) -> int:
        extent = self._extent(known)
        copies = int(not self._is_plain) if self._suits_blas else 0
        if not self._is_narrow and (splits := self._arrange_tiles(extent).splits) > 1:
            copies = splits
        return copies * math.prod(extent[:3]) * self._sums.itemsize

    def __call__(self, values: Values, known: Sizes) -> None:
        extent = self._extent(known)
        if not (count := math.prod(extent[:3])):
            return
        calls = self._blas_calls(known) if self._suits_blas and extent.depth else None
        saves_launches = self._followers or (not self._is_plain and count * extent.depth <= _MOST_FOR_ONE_LAUNCH)
        if (saves_launches and extent.rows <= CELL_ROWS) or (calls is None and self._is_narrow):
            # Teams are for filling the card. With 32 in each, a block still reads 8 adjacent columns of the weights.
            team = min(32, power_of_two(self._card.processors * 2048 // count), power_of_two(extent.depth))
            return self._teams.launch(values, known, grid_for(self._card, count * team), team)
        if calls is None:
            self._run_tiles(values, known, extent)
        else:
            self._run_blas(values, known, extent, *calls)
        for follower in self._followers:
            follower(values, known)

    # Teams.

    @cached_property
    def _teams(self) -> Printed:
        """A team of threads for each unit of each row. It shares the sums of the unit's gates, then does the rest."""
        printer, kernel, (*_, column, depth) = Printer(), self._kernel, self._axes
        gates = kernel.anchor["gates"] if kernel.anchor is not None else 1
        units, others = printer.size(kernel.outer[-1] // gates), range(column)
        printer.line("const int team = team_size, width = THREADS / team, member = threadIdx.x / width;")
        printer.line(f"const index_t count = {printer.count(kernel, others)} * {units};")
        start, stride = "(index_t)blockIdx.x * width", "(index_t)gridDim.x * width"
        with printer.scope(f"for (index_t first = {start}; first < count; first += {stride})"):
            # A team past the end repeats the last unit, since the whole block must reach each barrier.
            printer.line("const index_t wanted = first + threadIdx.x % width, item = smaller(wanted, count - 1);")
            printer.line(f"const index_t unit = item % {units}, row = item / {units};")
            row = printer.coordinates(kernel, others, "row")
            places = [{**row, column: f"(unit + {gate} * {units})"} for gate in range(gates)]
            totals = [printer.variable(sum_type(self._sums), "0") for _ in places]
            printer.line("#pragma unroll 4")
            with printer.scope(f"for (index_t step = member; step < {printer.count(kernel, depth)}; step += team)"):
                step = printer.coordinates(kernel, depth, "step")
                for place, total in zip(places, totals, strict=True):
                    left, right = (printer.load(Point(kernel, place | step, {}), x) for x in kernel.operands)
                    printer.line(f"{total} = multiply_add<{sum_type(self._sums)}>({left}, {right}, {total});")
            printer.line(*(f"{total} = combine<Sum>({total}, member, team, width);" for total in totals))
            with printer.scope("if (member == 0 && item == wanted)"):
                for place, total in zip(places, totals, strict=True):
                    printer.store(Point(kernel, place, {kernel.anchor_term(): f"({C_TYPES[self._sums]}){total}"}))
                for follower in self._cell.followers:
                    printer.store(Point(follower, {0: "row", 1: "unit"}, {}))
        return Printed(self._card, printer, self.kernels, ["team_size"])

    # Tiles.

    def _tiled_kernel(self, per_thread: tuple[int, int]) -> Printed:
        if per_thread not in self._tiled:
            self._tiled[per_thread] = Printed(
                self._card, print_tiles(self._kernel, *per_thread), self.kernels, ["splits"]
            )
        return self._tiled[per_thread]

    def _arrange_tiles(self, extent: _Extent) -> _Tiles:
        """Large tiles reuse the most. To fill the card, small ones come next, and then split sums."""
        for rows, columns in self._large_tile, (4, 4):
            blocks = extent.batch * -(-extent.rows // (rows * SIDE)) * -(-extent.columns // (columns * SIDE))
            if blocks >= self._card.processors:
                break
        wanted = 2 * self._card.processors // max(blocks, 1)
        return _Tiles((rows, columns), blocks, max(1, min(wanted, extent.depth // (4 * DEPTH_STEP), _MOST_SPLITS)))

    def _run_tiles(self, values: Values, known: Sizes, extent: _Extent) -> None:
        per_thread, blocks, splits = self._arrange_tiles(extent)
        if blocks > LARGEST_DIMENSION:
            raise LimitError(f"A product of {extent.rows:,} rows is too large for a GPU.", "memory")
        parts = current_stream().empty((splits, *extent[:3]), self._sums) if splits > 1 else None
        self._tiled_kernel(per_thread).launch(values, known, (blocks, splits), splits, scratch=parts)
        if splits > 1:
            self._finish(values, known, parts)

    @cached_property
    def _finishing(self) -> Printed:
        """Adds the parts of each sum in a fixed order, and applies the epilogue."""
        printer, kernel = Printer(), self._kernel
        kind, count = C_TYPES[self._sums], printer.count(kernel, self._order)

        def add_parts() -> dict[int, str]:
            total = printer.variable(sum_type(self._sums), "0")
            printer.line(
                f"for (long long part = 0; part < parts; ++part) {total} += (({kind}*)scratch)[part * {count} + item];"
            )
            return {kernel.anchor_term(): f"({kind}){total}"}

        print_each_point(printer, kernel, self._order, add_parts)
        return Printed(self._card, printer, self.kernels, ["parts"])

    def _finish(self, values: Values, known: Sizes, parts: Array) -> None:
        self._finishing.launch(values, known, grid_for(self._card, parts.size // len(parts)), len(parts), scratch=parts)

    # cuBLAS.

    def _blas_calls(self, known: Sizes) -> tuple[list[tuple[int, int]], int, Matrices, Matrices] | None:
        """The operands as stacks of matrices: where each call's stacks start, their height, and their layouts.

        cuBLAS steps through one axis of the batch, so any others take a call for each point. None if the views are not
        matrices, or would take too many calls.
        """
        shape, (batch, rows, column, depth) = shape_of(self._kernel.shape, known), self._axes
        operands = self._kernel.operands
        stacked, row_axes, depths = (_merged(axes, shape, operands, known) for axes in (batch, rows, depth))
        *looped, (height, left_stride, right_stride) = stacked
        if (
            len(row_axes) > 1
            or math.prod(size for size, _, _ in looped) > _MOST_CALLS
            or max(shape) > LARGEST_DIMENSION
        ):
            return None
        ((row_count, row_step, _),), ((length, left_step, right_step),) = row_axes, depths
        column_step = value_of(operands[1].position.step(column), known)
        left = Matrices.laid_out((row_count, length), (row_step, left_step), left_stride)
        right = Matrices.laid_out((length, shape[column]), (right_step, column_step), right_stride)
        if left is None or right is None or max(row_count, height) > LARGEST_DIMENSION:
            return None
        starts = []
        for counters in combinations(*(range(size) for size, _, _ in looped)):
            moved = [sum(n * axis[side] for n, axis in zip(counters, looped, strict=True)) for side in (1, 2)]
            first, second = (value_of(x.position.offset, known) + by for x, by in zip(operands, moved, strict=True))
            starts.append((first, second))
        return starts, height, left, right

    def _run_blas(
        self,
        values: Values,
        known: Sizes,
        extent: _Extent,
        starts: Sequence[tuple[int, int]],
        height: int,
        *layouts: Matrices,
    ) -> None:
        stream, operands = current_stream(), self._kernel.operands
        sums = values[self._kernel.store.buffer] if self._is_plain else stream.empty((1, *extent[:3]), self._sums)
        arrays = [stream.device(values[access.buffer]) for access in operands]
        sizes = (height, extent.rows, extent.depth, extent.columns)
        stream.blas.use_stream(stream.handle.ptr)
        for number, offsets in enumerate(starts):
            left, right = (
                layout._replace(address=array.data.ptr + offset * array.dtype.itemsize)
                for layout, array, offset in zip(layouts, arrays, offsets, strict=True)
            )
            result = sums.data.ptr + number * (sums.nbytes // len(starts))
            stream.act(partial(stream.blas.multiply, left, right, result, sizes, arrays[0].dtype, self._tf32))
        if not self._is_plain:
            self._finish(values, known, sums)


def _merged(
    axes: Sequence[int], shape: Sequence[int], operands: Sequence[Access], known: Sizes
) -> list[tuple[int, int, int]]:
    """Each axis as its size and its steps in the two operands, with neighbours merged if possible. Never empty."""
    found: list[tuple[int, int, int]] = []
    for axis in axes:
        size, (left, right) = shape[axis], (value_of(access.position.step(axis), known) for access in operands)
        if found and found[-1][1:] == (left * size, right * size):
            size *= found.pop()[0]
        if size != 1:
            found.append((size, left, right))
    return found or [(1, 0, 0)]
