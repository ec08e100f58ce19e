"""Contractions. The plain way is a tiled kernel, or teams of threads for narrow ones and cells; both apply the
epilogue themselves. The tiled kernel competes with the libraries that can take its work."""

import math
from functools import cached_property, partial
from typing import NamedTuple

from graphmill_engine.compiler.cells import Cell
from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import Node
from graphmill_engine.support.errors import LimitError
from graphmill_engine.support.options import Options
from graphmill_engine.targets.cuda.blas import LARGEST_DIMENSION
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.candidates import Candidate, Contest, Work, tolerance_of
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.convolutions import DnnConvolution, geometry_of
from graphmill_engine.targets.cuda.epilogues import Fused, fused_epilogue, rounded_type
from graphmill_engine.targets.cuda.launching import Launcher, Printed, Values
from graphmill_engine.targets.cuda.matrices import BlasProduct, FusedBlasProduct, suits_blas
from graphmill_engine.targets.cuda.nests import PointLauncher, grid_for, power_of_two
from graphmill_engine.targets.cuda.printer import Point, Printer
from graphmill_engine.targets.cuda.steps import Sizes, shape_of
from graphmill_engine.targets.cuda.streams import current_stream
from graphmill_engine.targets.cuda.sums import Sums
from graphmill_engine.targets.cuda.tiles import DEPTH_STEP, SIDE, print_tiles, sum_type
from graphmill_engine.targets.cuda.trial_data import Recipe

CELL_ROWS = 8
"""A cell's one kernel reads the weights once for each sequence. With more sequences, its product runs apart."""
_FEWEST_TILED_COLUMNS = 8
"""Fewer would leave most of a tile empty."""
_MOST_FOR_ONE_LAUNCH = 1 << 22
"""Multiplications that should take less time than a second launch."""
_MOST_SPLITS = 16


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
    def __init__(self, card: Card, cell: Cell, options: Options) -> None:
        self._card, self._cell, self._kernel, self._options = card, cell, cell.first, options
        self.kernels, self._axes = cell.kernels, cell.first.product_axes()
        self._sums = Sums(card, self._kernel, [*self._axes.batch, *self._axes.rows, self._axes.column])
        columns = self._kernel.outer[-1]
        self._is_narrow = isinstance(columns, int) and columns < _FEWEST_TILED_COLUMNS
        self._large_tile = (8, 8 if isinstance(columns, int) and columns >= 128 else 4)
        self._tiled: dict[tuple[int, int], Printed] = {}
        self._followers = [PointLauncher(card, kernel) for kernel in cell.followers]
        self._contest = self._make_contest()
        likely = [] if self._sums.are_the_result else [self._sums.finishing]
        if cell.followers or self._is_narrow or (len(self._axes.depth) <= 1 and not self._sums.are_the_result):
            likely.append(self._teams)
        if not self._is_narrow:
            likely.append(self._tiled_kernel((4, 4)))
        self.entries = [
            *(printed.entry for printed in likely),
            *(x for other in self._followers for x in other.entries),
        ]

    def _extent(self, known: Sizes) -> _Extent:
        shape, (batch, rows, column, depth) = shape_of(self._kernel.shape, known), self._axes
        return _Extent(*(math.prod(shape[axis] for axis in axes) for axes in (batch, rows, [column], depth)))

    def scratch_bytes(self, known: Sizes) -> int:
        extent = self._extent(known)
        copies = int(self._contest is not None and not self._sums.are_the_result)
        if not self._is_narrow and (splits := self._arrange_tiles(extent).splits) > 1:
            copies = splits
        return copies * math.prod(extent[:3]) * self._sums.dtype.itemsize

    def __call__(self, values: Values, known: Sizes) -> None:
        extent = self._extent(known)
        if not (count := math.prod(extent[:3])):
            return
        is_small = not self._sums.are_the_result and count * extent.depth <= _MOST_FOR_ONE_LAUNCH
        if ((self._followers or is_small) and extent.rows <= CELL_ROWS) or (self._followers and self._is_narrow):
            return self._run_teams(known, extent, values)
        plain = partial(self._run_teams if self._is_narrow else self._run_tiles, known, extent)
        if self._contest and extent.depth:
            self._contest.run(values, known, extent, plain)
        else:
            plain(values)
        for follower in self._followers:
            follower(values, known)

    # Libraries.

    def _make_contest(self) -> Contest | None:
        """The candidates come in the order in which they are preferred, where nothing is timed."""
        card, kernel, options = self._card, self._kernel, self._options
        candidates: list[Candidate] = []
        sources: dict[Node, Node] = {}
        needs: list[Node] = []

        def fused_for(sums: Sums, takes_wide_bias: bool) -> Fused | None:
            if sums.are_the_result or self._is_narrow:
                return None
            fused = fused_epilogue(kernel, sums.order, takes_wide_bias)
            sources.update(fused.sources if fused else {})
            return fused

        if suits_blas(kernel):
            if fused := fused_for(self._sums, takes_wide_bias=False):
                candidates.append(FusedBlasProduct(kernel, options.allow_tf32, fused))
            candidates.append(BlasProduct(kernel, options.allow_tf32, self._sums))
        if geometry := geometry_of(kernel):
            sums, needs = Sums(card, kernel, range(len(kernel.outer))), geometry.sizes()
            # With several groups, a kernel's column is not cuDNN's feature, by which a bias goes.
            if not self._axes.batch and (fused := fused_for(sums, takes_wide_bias=True)):
                candidates.append(DnnConvolution(kernel, geometry, options, sums, fused))
            candidates.append(DnnConvolution(kernel, geometry, options, sums, None))
        if not (candidates := [candidate for candidate in candidates if candidate.library in card.libraries]):
            return None
        self.needs = [*needs, *sources]
        output, anchor = kernel.store.buffer, kernel.anchor
        label = f"{kernel.operands[0].buffer.dtype} {anchor['label'] if anchor is not None else ''}"
        identity = self._tiled_kernel((4, 4)).entry.name, options.allow_tf32
        work = Work(label, identity, self._recipes(sources), output, tolerance_of(rounded_type(kernel)))
        return Contest(card, work, candidates, options.force_deterministic_algorithms)

    def _recipes(self, added: dict[Node, Node]) -> dict[Node, Recipe]:
        """Values whose sums are exact and near 1, so that every way gives the same, whatever the epilogue makes of it.

        `added` are the buffers that a library adds, with the kernel's own for each. Those get a NaN, for its ReLU.
        """
        kernel = self._kernel
        recipes = {access.buffer: Recipe(seed) for seed, access in enumerate(kernel.reads(), 1)}
        for source in added.values():
            recipes[source] = recipes[source]._replace(starts_with_nan=True)
        left, right = (access.buffer for access in kernel.operands)
        if is_float(left.dtype):
            depth = math.prod(size if isinstance(size, int) else 64 for size in kernel.inner)
            recipes[right] = Recipe(recipes[right].seed, steps=2, shift=(depth.bit_length() + 1) // 2)
            # With more bits than TF32 has, so that a library shows up if it uses that unasked.
            is_exact = left.dtype.itemsize >= 4 and not self._options.allow_tf32 and left is not right
            recipes[left] = Recipe(recipes[left].seed, *((4096, 12) if is_exact else ()))
        return recipes | {buffer: recipes[source] for buffer, source in added.items()}

    # Teams.

    def _run_teams(self, known: Sizes, extent: _Extent, values: Values) -> None:
        # Teams are for filling the card. With 32 in each, a block still reads 8 adjacent columns of the weights.
        count = math.prod(extent[:3])
        team = min(32, power_of_two(self._card.processors * 2048 // count), power_of_two(extent.depth))
        self._teams.launch(values, known, grid_for(self._card, count * team), team)

    @cached_property
    def _teams(self) -> Printed:
        """A team of threads for each unit of each row. It shares the sums of the unit's gates, then does the rest."""
        printer, kernel, (*_, column, depth) = Printer(), self._kernel, self._axes
        dtype = self._sums.dtype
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
            totals = [printer.variable(sum_type(dtype), "0") for _ in places]
            printer.line("#pragma unroll 4")
            with printer.scope(f"for (index_t step = member; step < {printer.count(kernel, depth)}; step += team)"):
                step = printer.coordinates(kernel, depth, "step")
                for place, total in zip(places, totals, strict=True):
                    left, right = (printer.load(Point(kernel, place | step, {}), x) for x in kernel.operands)
                    printer.line(f"{total} = multiply_add<{sum_type(dtype)}>({left}, {right}, {total});")
            printer.line(*(f"{total} = combine<Sum>({total}, member, team, width);" for total in totals))
            with printer.scope("if (member == 0 && item == wanted)"):
                for place, total in zip(places, totals, strict=True):
                    printer.store(Point(kernel, place, {kernel.anchor_term(): f"({C_TYPES[dtype]}){total}"}))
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

    def _run_tiles(self, known: Sizes, extent: _Extent, values: Values) -> None:
        per_thread, blocks, splits = self._arrange_tiles(extent)
        if blocks > LARGEST_DIMENSION:
            raise LimitError(f"A product of {extent.rows:,} rows is too large for a GPU.", "memory")
        parts = current_stream().empty((splits, *extent[:3]), self._sums.dtype) if splits > 1 else None
        self._tiled_kernel(per_thread).launch(values, known, (blocks, splits), splits, scratch=parts)
        if splits > 1:
            self._sums.finish(values, known, parts)
