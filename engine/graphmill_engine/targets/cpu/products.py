"""Matrix products and convolutions: tiles of a few rows by one panel of columns.

The kernel finds a tile's rows, wherever a view puts them, has the micro-kernel sum it, and applies the epilogue.
"""

import math
from collections.abc import Callable, Sequence

from graphmill_engine.compiler.kernels import Access, Index, Kernel
from graphmill_engine.core.node import DType, Node, Size
from graphmill_engine.core.sizes import known_count
from graphmill_engine.targets.cpu.cells import gate_position
from graphmill_engine.targets.cpu.frame import Argument, Header, KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import CACHE_LINE, POINTER, WORD, Integer, Type, Value
from graphmill_engine.targets.cpu.micro_kernel import LONGEST_RUN, Variant, Walk, micro_kernel
from graphmill_engine.targets.cpu.target import Target
from graphmill_engine.targets.cpu.terms import Point, cycles_of

_BLOCK_BYTES = 192 << 10
"""How much of the left operand is kept in the second-level cache while the panels pass over it."""
_SMALL_WEIGHTS_BYTES = 160 << 10
"""A right operand of up to this size stays in that cache. The panels then pass over each tile in turn, so that the
result is written in order."""
_MOST_FETCHING_TILES = 8
_NARROWEST_BAND, _SHARED_WEIGHTS_BYTES = 4, 16 << 20
"""With fewer tiles, or more weights, it does not pay for every thread to read all the weights."""
_COST_OF_NARROW = {4: 1.0, 3: 1.02, 2: 1.08, 1: 1.3}


def panel_width(columns: Size, dtype: DType, target: Target, gates: int = 1) -> int:
    """The width that wastes least on padding, and on narrow tiles that load more for each multiplication."""
    lanes = target.vector_bytes // dtype.itemsize
    if gates > 1:
        return lanes * gates * (4 // gates)
    if not isinstance(columns, int):
        return 4 * lanes if lanes < 16 else 2 * lanes
    choices = (4, 3, 2, 1) if target.vector_registers > 16 else (4, 2, 1)
    return lanes * min(choices, key=lambda n: math.ceil(columns / (n * lanes)) * n * _COST_OF_NARROW[n])


class _Product:
    def __init__(self, kernel: Kernel, target: Target, followers: Sequence[Kernel]) -> None:
        assert kernel.anchor is not None
        self.kernel, self.function = kernel, KernelFunction()
        self.left, self.right = kernel.operands
        self.dtype, self.packed = kernel.anchor.dtype, bool(kernel.anchor["panel"])
        self.column, self.lanes = len(kernel.outer) - 1, target.vector_bytes // self.dtype.itemsize
        self.width: int = kernel.anchor["panel"] or panel_width(kernel.outer[-1], self.dtype, target)
        self.start = Point.outside(self.function, kernel, target, self.lanes, self.column)
        self.followers = [Point.outside(self.function, other, target, self.lanes, self.column) for other in followers]
        self.shape = [self.function.size(size) for size in kernel.shape]
        self.gates: int = kernel.anchor["gates"]
        self.gate_columns, self.gate_width = self.shape[self.column] // self.gates, self.width // self.gates
        """A gate's columns, in all and in one panel. A plain product is one gate."""
        self.panels = ceiling_divide(self.gate_columns, self.gate_width)
        self.rows = [axis for axis in range(self.column) if self.right.position.step(axis) == 0]
        self.batch = [axis for axis in range(self.column) if axis not in self.rows]
        self.depth = list(range(len(kernel.outer), len(kernel.shape)))
        vectors = self.width // self.lanes
        self.height = 6 if vectors == 4 or target.vector_registers == 16 else 8
        contiguous = self.right.position.step(self.column) == 1 or kernel.outer[-1] == 1
        length = kernel.inner[-1] if kernel.inner else 1
        weights, depth = known_count(kernel.shape[self.column :]), known_count(kernel.inner)
        self.is_small = weights is not None and weights * self.dtype.itemsize <= _SMALL_WEIGHTS_BYTES
        self.variant = Variant(
            self.dtype,
            self.lanes,
            target.vector_registers,
            vectors,
            "packed" if self.packed else "masked" if contiguous else "strided",
            math.gcd(length, 2 if self.lanes >= 16 else 4) if isinstance(length, int) else 1,
            left_step=self.dtype.itemsize if self.depth and self.left.position.step(self.depth[-1]) == 1 else None,
            accumulates=len(self.depth) > 2,
            prefetches=self.packed and not (self.is_small and not self.batch),
            interruptible=depth is None or depth > LONGEST_RUN,
        )
        self.tile = self.function.stack(self.height * self.width * self.dtype.itemsize)
        self.addresses = self.function.stack(self.height * 8)
        self.places = self.function.stack(self.height * 8 * max(len(self.rows), 1))
        self.walk = self.function.stack(len(Walk._fields) * 8)

    def _bytes(self, access: Access, axis: int | None) -> Integer:
        return 0 if axis is None else self.function.size(access.position.step(axis)) * self.dtype.itemsize

    def _address(self, access: Access, counters: dict[int, Integer]) -> Value:
        """With the axes that are not given at 0."""
        offset = self.function.size(access.position.offset) * self.dtype.itemsize
        moved = (
            counter * self._bytes(access, axis) for axis, counter in counters.items() if access.position.step(axis) != 0
        )
        return self.function.buffer(access.buffer) + sum(moved, offset)

    def _describe_walk(self) -> None:
        words: list[Integer] = []
        for axis in [None, None, *self.depth][:-3:-1]:
            words += [
                1 if axis is None else self.shape[axis],
                self._bytes(self.left, axis),
                self._bytes(self.right, axis),
            ]
        for number, word in enumerate([*words, self._bytes(self.right, self.column)]):
            self.function.set_field(self.walk, number, word)
        if self.variant.interruptible:
            flag = self.function.field(self.function.frame, Header.CANCELLED.value)
            self.function.set_field(self.walk, Walk._fields.index("cancelled"), flag)

    def _divide(self, batches: Integer, tiles: Integer, depth: Integer) -> tuple[Integer, Integer, Integer, Integer]:
        """The counts of bands, of blocks of tiles in each, and of the panels taken outside and inside a block."""
        function, panels = self.function, self.panels
        tile_bytes = function.greatest(depth, 1) * (self.height * self.dtype.itemsize)
        blocks = ceiling_divide(tiles, function.least(function.greatest(_BLOCK_BYTES // tile_bytes, 10), 24))
        outer_panels, inner_panels = (1, panels) if self.is_small else (panels, 1)
        if isinstance(depth, Value):  # A weight's gradient: with a small batch, writing it is all the work.
            fits = depth * panels * (self.width * self.dtype.itemsize) < _SMALL_WEIGHTS_BYTES
            outer_panels, inner_panels = function.select(fits, 1, panels), function.select(fits, panels, 1)
        # Enough units for the threads to share evenly, even when there is one panel.
        others = function.greatest(batches * outer_panels, 1)
        blocks = function.greatest(blocks, function.least(8 // others, tiles // 2))
        # A thread takes a band of rows, as in the kernels before and after, rather than a share of the weights.
        bands: Integer = 1
        weights = known_count(self.right.buffer.shape) if self.right.buffer.fixed else None
        if weights is not None and weights * self.dtype.itemsize <= _SHARED_WEIGHTS_BYTES and not self.followers:
            threads = function.field(function.frame, Header.THREADS.value)
            bands = function.greatest(function.least(threads, tiles // _NARROWEST_BAND), 1)
        return bands, ceiling_divide(blocks, bands), outer_panels, inner_panels

    def write(self) -> Source:
        function, shape = self.function, self.shape
        rows, depth = (math.prod(shape[axis] for axis in axes) for axes in (self.rows, self.depth))
        if isinstance(columns := shape[self.column], Value):  # Without columns, memory does not bound the rows.
            function.return_if(columns < 1)
        if isinstance(depth, Value) and self.packed and not self.batch and self.gates == 1:
            with function.when(is_outer := depth.compare("eq", 1)):
                self._outer_product(rows)
            function.return_if(is_outer)
        batches = math.prod(shape[axis] for axis in self.batch)
        tiles, panels = ceiling_divide(rows, self.height), self.panels
        bands, blocks, outer_panels, inner_panels = self._divide(batches, tiles, depth)
        units = [bands, *(shape[axis] for axis in self.batch), blocks, outer_panels]
        terms = [term for point in (self.start, *self.followers) for term in point.kernel.terms]
        each_row = panels * (depth + sum(map(cycles_of, terms))) * self.variant.vectors
        begin, end = function.share(math.prod(units), batches * function.greatest(rows, 3) * each_row)
        function.return_if(begin.compare("eq", end))
        self._describe_walk()
        # Tiles differ by at most one row, so that there is no slow remainder.
        low = rows // function.greatest(tiles, 1)
        taller = rows - low * tiles
        counts = range(1, self.height + 1) if isinstance(low, Value) else range(low, low + 1 + bool(taller))
        first_code = min(
            function.number(Argument("code", micro_kernel(self.variant, count))) for count in counts if count
        )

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
            left = function.splat(function.load(Type(vector.element), self._address(self.left, counters)), self.lanes)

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
        panels = self.panels if self.is_small else 1
        each_step = panels * self.width * self.dtype.itemsize
        share = function.least(2 * CACHE_LINE, each_step // function.least(tiles, _MOST_FETCHING_TILES))
        function.set_field(self.walk, Walk._fields.index("ahead_step"), share)
        depth = math.prod(self.shape[axis] for axis in self.depth)
        return depth * (each_step + function.least(place, _MOST_FETCHING_TILES - 1) * share)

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
            function.loop(0, needed, self.lanes * self.dtype.itemsize, clear)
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
        function, columns, lanes, terms = self.function, self.gate_columns, self.lanes, self.kernel.terms
        anchor = next(number for number, term in enumerate(terms) if term.op == "anchor")
        even = isinstance(columns, int) and columns % self.gate_width == 0
        whole = isinstance(columns, int) and columns % lanes == 0
        point.hoist(len(terms) - 1)

        def vector(offset: Integer) -> None:
            mask = None if whole else function.first_lanes(columns - (first + offset), lanes)
            stored: dict[tuple[Node, Index], Value] = {}
            for gate in range(self.gates):
                here = point.at({self.column: first + offset + gate * columns}, mask)
                here.values[anchor] = sums(gate * self.gate_width + offset)
                here.store()
                if self.followers:
                    stored[self.kernel.store.buffer, gate_position(self.kernel, gate)] = here.term(len(terms) - 1)
            for follower in self.followers:
                _follow(follower.at({**point.counters, self.column: first + offset}, mask), stored)

        if even and sum(map(cycles_of, terms)) < 12 and not self.followers:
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


def write_product(kernel: Kernel, target: Target, followers: Sequence[Kernel] = ()) -> Source:
    """`followers` are the rest of a recurrent cell (`cells.py`)."""
    return _Product(kernel, target, followers).write()
