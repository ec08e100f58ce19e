"""Matrix products and convolutions: tiles of a few rows by one panel of columns.

The kernel finds a tile's rows, wherever a view puts them, has the micro-kernel sum it, and applies the epilogue.
"""

import math
from collections.abc import Callable

from graphmill_engine.compiler.cells import Cell, gate_position
from graphmill_engine.compiler.kernels import Access, Index
from graphmill_engine.core.node import Node
from graphmill_engine.targets.cpu.block_products import block_kernel
from graphmill_engine.targets.cpu.dot_kernel import dot_kernel
from graphmill_engine.targets.cpu.frame import Argument, Header, KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import CACHE_LINE, POINTER, WORD, Integer, Type, Value
from graphmill_engine.targets.cpu.micro_kernel import Variant, Walk, micro_kernel
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.terms import Point, cycles_of
from graphmill_engine.targets.cpu.tiling import Tiling

_MOST_FETCHING_TILES = 8
_LONG_EPILOGUE = 12
"""In cycles for each vector."""


def _vectors_together(cell: Cell, variant: Variant) -> int:
    """A long epilogue is one chain of dependent instructions. Several vectors at a time keep the processor busy."""
    kernel = cell.first
    assert kernel.anchor is not None
    columns, is_long = kernel.outer[-1], sum(map(cycles_of, kernel.terms)) >= _LONG_EPILOGUE
    is_plain = kernel.anchor["gates"] == 1 and not any(access.guards for access in kernel.reads())
    if not (is_long and is_plain and isinstance(columns, int) and columns % variant.lanes == 0):
        return 1
    return math.gcd(variant.vectors, columns // variant.lanes, 32 // variant.lanes)


class _Product:
    def __init__(self, cell: Cell, processor: Processor) -> None:
        kernel = cell.first
        assert kernel.anchor is not None
        self.kernel, self.function, self.tiling = kernel, KernelFunction(), Tiling(kernel, processor)
        self.left, self.right = kernel.operands
        self.batch, self.rows, self.column, self.depth = kernel.product_axes()
        self.variant, self.width, self.height = self.tiling.variant, self.tiling.width, self.tiling.height
        self.dtype, self.lanes, self.packed = self.variant.dtype, self.variant.lanes, self.variant.columns == "packed"
        lanes = self.lanes * _vectors_together(cell, self.variant)
        self.start, *self.followers = (
            Point.outside(self.function, member, processor, lanes, self.column) for member in cell.kernels
        )
        self.shape = [self.function.size(size) for size in kernel.shape]
        self.gates: int = kernel.anchor["gates"]
        self.gate_columns, self.gate_width = self.shape[self.column] // self.gates, self.width // self.gates
        """A gate's columns, in all and in one panel. A plain product is one gate."""
        self.panels = ceiling_divide(self.gate_columns, self.gate_width)
        self.tile = self.function.stack(self.height * self.width * self.dtype.itemsize)
        self.addresses = self.function.stack(self.height * 8)
        self.places = self.function.stack(self.height * 8 * max(len(self.rows), 1))
        self.walk = self.function.stack(len(Walk._fields) * 8)

    def _bytes(self, access: Access, axis: int | None) -> Integer:
        return 0 if axis is None else self.function.size(access.position.step(axis)) * access.buffer.dtype.itemsize

    def _address(self, access: Access, counters: dict[int, Integer]) -> Value:
        """With the axes that are not given at 0."""
        offset = self.function.size(access.position.offset) * access.buffer.dtype.itemsize
        moved = (
            counter * self._bytes(access, axis) for axis, counter in counters.items() if access.position.step(axis) != 0
        )
        return self.function.buffer(access.buffer) + sum(moved, offset)

    def _describe_walk(self) -> None:
        """The micro-kernel walks the last two of the axes that are summed. A missing one has size 1."""
        function, group = self.function, self.variant.multiplication.group
        *_, outer, inner = None, None, *self.depth
        words = {
            "length": 1 if inner is None else self.shape[inner] // group,
            "left_step": self._bytes(self.left, inner) * group,
            "right_step": self._bytes(self.right, inner) * group,
            "segments": 1 if outer is None else self.shape[outer],
            "left_segment": self._bytes(self.left, outer),
            "right_segment": self._bytes(self.right, outer),
            "column_step": self._bytes(self.right, self.column),
        }
        if self.variant.interruptible:
            words["cancelled"] = function.field(function.frame, Header.CANCELLED.value)
        for name, word in words.items():
            function.set_field(self.walk, Walk._fields.index(name), word)

    def write(self) -> Source:
        function, shape = self.function, self.shape
        rows, depth = (math.prod(shape[axis] for axis in axes) for axes in (self.rows, self.depth))
        if isinstance(columns := shape[self.column], Value):  # Without columns, memory does not bound the rows.
            function.return_if(columns < 1)
        is_plain = self.gates == 1 and self.dtype.kind == "f" and self.right.buffer.dtype == self.dtype
        if isinstance(depth, Value) and self.packed and not self.batch and is_plain:
            with function.when(is_outer := depth.compare("eq", 1)):
                self._outer_product(rows)
            function.return_if(is_outer)
        batches = math.prod(shape[axis] for axis in self.batch)
        tiles, panels = ceiling_divide(rows, self.height), self.panels
        bands, blocks, outer_panels, inner_panels = self.tiling.units(
            function, batches, tiles, panels, depth, in_cell=bool(self.followers)
        )
        units = [bands, *(shape[axis] for axis in self.batch), blocks, outer_panels]
        terms = [term for point in (self.start, *self.followers) for term in point.kernel.terms]
        each_row = panels * (depth + sum(map(cycles_of, terms))) * self.variant.vectors
        begin, end = function.share(math.prod(units), batches * function.greatest(rows, 3) * each_row)
        function.return_if(begin.compare("eq", end))
        self._describe_walk()
        # Tiles differ by at most one row, so that there is no slow remainder.
        low = rows // function.greatest(tiles, 1)
        taller = rows - low * tiles  # So many of the first tiles have `low + 1` rows, and the rest have `low`.
        counts = range(1, self.height + 1) if isinstance(low, Value) else range(low, low + 1 + bool(taller))
        # The micro-kernels for these counts of rows are neighbouring arguments, so a count finds its own.
        write = (
            block_kernel if self.variant.blocks else dot_kernel if self.variant.columns == "dotted" else micro_kernel
        )
        first_code = min(function.number(Argument("code", write(self.variant, count))) for count in counts if count)

        # A recurrence reads the same weights at every step. Odd steps start with those still in the cache.
        backwards = (function.field(function.frame, Header.STEP.value) & 1).compare("ne", 0)

        def unit(number: Value) -> None:
            band, *counters, block, first_panel = coordinates(
                function.select(backwards, begin + end - 1 - number, number), units
            )
            outer = dict(zip(self.batch, counters, strict=True))
            first_tile, end_tile = ((band * blocks + block + n) * tiles // (bands * blocks) for n in (0, 1))

            def tile(index: Value) -> None:
                count = function.select(index < taller, low + 1, low) if len(counts) > 1 else low
                slot = function.field(function.slots, count + (first_code - counts[0]))
                self._find_rows(outer, index * low + function.least(index, taller), count)

                def panel(offset: Integer) -> None:
                    chosen = first_panel + offset
                    first = chosen * self.gate_width
                    self._for_rows(outer, count, lambda point, _: self._prefetch_epilogue(point, first))
                    ahead = self._ahead(index - first_tile, end_tile - first_tile)
                    self._sum(outer, chosen, function.field(function.frame, slot, POINTER), count, ahead)
                    self._for_rows(outer, count, lambda point, row: self._finish(point, first, self._tile_row(row)))

                function.loop(0, inner_panels, 1, panel)

            function.loop(first_tile, end_tile, 1, tile)

        function.loop(begin, end, 1, unit)
        return function.source()

    def _outer_product(self, rows: Integer) -> None:
        """A weight's gradient for one sample. With nothing to sum, tiles would only be a detour."""
        function, vector = self.function, self.start.vector(self.dtype)

        def row(number: Integer) -> None:
            counters = dict(zip(self.rows, coordinates(number, [self.shape[axis] for axis in self.rows]), strict=True))
            left = function.splat(function.load(Type(vector.element), self._address(self.left, counters)), vector.lanes)

            def panel(chosen: Integer) -> None:
                right = self._address(self.right, {self.column: chosen})

                def product(column: Integer) -> Value:
                    return function.fma(left, function.load(vector, right + column * self.dtype.itemsize), 0)

                self._finish(self.start.at(counters), chosen * self.width, product)

            function.loop(0, self.panels, 1, panel)

        function.loop(*function.share(rows, rows * self.panels * (4 * self.variant.vectors)), 1, row)

    def _find_rows(self, outer: dict[int, Integer], first: Integer, count: Integer) -> None:
        function = self.function

        def row(number: Integer) -> None:
            counters = coordinates(first + number, [self.shape[axis] for axis in self.rows])
            for place, counter in enumerate(counters):
                function.set_field(self.places, number * len(counters) + place, counter)
            address = self._address(self.left, outer | dict(zip(self.rows, counters, strict=True)))
            function.set_field(self.addresses, number, address)

        function.loop(0, count, 1, row)

    def _ahead(self, place: Integer, tiles: Integer) -> Integer:
        """A block's first tiles each fetch a share of the next unit's weights. This is how far ahead one's lies."""
        function = self.function
        if not self.variant.prefetches:
            return 0
        panels, how = self.panels if self.tiling.is_small else 1, self.variant.multiplication
        each_step = panels * self.width * how.group * how.right.itemsize
        share = function.least(2 * CACHE_LINE, each_step // function.least(tiles, _MOST_FETCHING_TILES))
        function.set_field(self.walk, Walk._fields.index("ahead_step"), share)
        steps = math.prod(self.shape[axis] for axis in self.depth) // how.group
        return steps * (each_step + function.least(place, _MOST_FETCHING_TILES - 1) * share)

    def _sum(self, outer: dict[int, Integer], panel: Integer, code: Value, count: Integer, ahead: Integer) -> None:
        function, shape = self.function, self.shape
        right = self._address(self.right, outer | {self.column: panel if self.packed else panel * self.width})
        depth = math.prod(shape[axis] for axis in self.depth)
        columns = function.word(shape[self.column] - panel * self.width)

        def clear(at: Integer) -> None:
            function.store(self.tile + at, function.constant(0, self.start.vector(self.dtype)))

        if self.variant.accumulates or isinstance(depth, Value):
            size = self.height * self.width * self.dtype.itemsize
            needed = size if self.variant.accumulates else function.select(function.word(depth) > 0, 0, size)
            function.loop(0, needed, self.start.lanes * self.dtype.itemsize, clear)
        beyond = self.depth[:-2]
        moved = function.stack(self.height * 8) if beyond else self.addresses

        def call(number: Integer) -> None:
            counters = list(zip(beyond, coordinates(number, [shape[axis] for axis in beyond]), strict=True))
            left, further = (
                sum(at * self._bytes(access, axis) for axis, at in counters) for access in (self.left, self.right)
            )
            if beyond:
                function.loop(
                    0,
                    count,
                    1,
                    lambda row: function.set_field(moved, row, function.field(self.addresses, row, POINTER) + left),
                )
            stopped = function.call(WORD, code, moved, right + further, self.tile, columns, right + ahead, self.walk)
            if self.variant.interruptible:
                function.return_if(stopped.compare("ne", 0))

        calls = math.prod(shape[axis] for axis in beyond)
        function.loop(0, function.least(calls, depth), 1, call)

    def _for_rows(self, outer: dict[int, Integer], count: Integer, body: Callable[[Point, Integer], None]) -> None:
        def row(number: Integer) -> None:
            first = number * len(self.rows)
            counters = {axis: self.function.field(self.places, first + n) for n, axis in enumerate(self.rows)}
            body(self.start.at(outer | counters), number)

        self.function.loop(0, count, 1, row)

    def _prefetch_epilogue(self, point: Point, first: Integer) -> None:
        """Ask for the result's lines, and a residual's, so that they arrive while the tile is summed."""
        starts = [point.at({self.column: first + gate * self.gate_columns}) for gate in range(self.gates)]
        for start in *starts, *(follower.at(starts[0].counters) for follower in self.followers):
            loads = [term.detail for term in start.kernel.terms if term.op == "load"]
            for access in start.kernel.store, *loads:
                is_gate = self.followers and access.buffer is self.kernel.store.buffer
                if not is_gate and any(access.position.step(axis) != 0 for axis in self.rows):
                    start.prefetch(access, 0, self.gate_width)

    def _tile_row(self, row: Integer) -> Callable[[Integer], Value]:
        vector, size = self.start.vector(self.dtype), self.dtype.itemsize
        return lambda column: self.function.load(vector, self.tile + (row * self.width + column) * size)

    def _finish(self, point: Point, first: Integer, sums: Callable[[Integer], Value]) -> None:
        """Apply the epilogue to one row of a panel. `sums` gives the vector that starts at a column of the panel."""
        function, columns, lanes, terms = self.function, self.gate_columns, point.lanes, self.kernel.terms
        even = isinstance(columns, int) and columns % self.gate_width == 0
        whole = isinstance(columns, int) and columns % lanes == 0
        point.hoist(len(terms) - 1)

        def vector(offset: Integer) -> None:
            mask = None if whole else function.first_lanes(columns - (first + offset), lanes)
            stored: dict[tuple[Node, Index], Value] = {}
            for gate in range(self.gates):
                here = point.at({self.column: first + offset + gate * columns}, mask)
                here.values[self.kernel.anchor_term()] = sums(gate * self.gate_width + offset)
                here.store()
                if self.followers:
                    stored[self.kernel.store.buffer, gate_position(self.kernel, gate)] = here.term(len(terms) - 1)
            for follower in self.followers:
                _follow(follower.at({**point.counters, self.column: first + offset}, mask), stored)

        if even and sum(map(cycles_of, terms)) < _LONG_EPILOGUE and not self.followers:
            for offset in range(0, self.gate_width, lanes):
                vector(offset)
        else:
            function.loop(
                0, self.gate_width if even else function.least(self.gate_width, columns - first), lanes, vector
            )


def _follow(point: Point, stored: dict[tuple[Node, Index], Value]) -> None:
    """Do a follower's point. What the cell has just stored there is still in registers."""
    kernel = point.kernel
    for number, term in enumerate(kernel.terms):
        if term.op == "load" and (place := (term.detail.buffer, term.detail.position)) in stored:
            point.values[number] = stored[place]
    point.store()
    stored[kernel.store.buffer, kernel.store.position] = point.term(len(kernel.terms) - 1)


def write_product(cell: Cell, processor: Processor) -> Source:
    return _Product(cell, processor).write()
