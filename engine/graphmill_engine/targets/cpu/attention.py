"""The attention kernel. A block of queries passes over the keys a block at a time, and all its work is on the stack.

Each row keeps the greatest score so far, and its sums relative to that. When a later block has a greater score, the
sums are scaled down to match. With many rows, a block's keys and values are first packed, and multiplied in tiles.
With few, as in a decoder's step, packing would cost more than it saves, and they are read where they lie.
"""

import math
from collections.abc import Callable, Sequence

from graphmill_engine.compiler.kernels import Access, Kernel
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import CACHE_LINE, WORD_BYTES, Integer, Type, Value
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.shuffles import across_lanes, lane_sums, turned
from graphmill_engine.targets.cpu.terms import Point
from graphmill_engine.targets.cpu.transcendentals import exp_below_zero

_FLOAT = 4
_HEIGHT = 6
"""The rows of a tile."""
_FEW_ROWS = 4
_MOST_ROWS, _MOST_KEYS = 192, 512
_BLOCK_ELEMENTS = 16384
"""In a block of keys, values, queries or results, so that all four stay in the second-level cache."""
_UNROLL = 4


def _round_up(count: Integer, multiple: int) -> Integer:
    return ceiling_divide(count, multiple) * multiple


def _greater(left: Value, right: Value) -> Value:
    """It may drop a NaN, which still reaches the result through its exponential."""
    return left.function.select(right > left, right, left)


def _load_or_zero(point: Point, access: Access) -> Value:
    """With zeros outside the point's mask, even if the value is the same in every lane."""
    assert point.axis is not None
    value = point.load(access)
    if point.mask is None or access.position.step(point.axis) != 0:
        return value
    return point.function.select(point.mask, value, 0.0)


class _Attention:
    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        function = self.function = KernelFunction()
        self.kernel, self.lanes = kernel, processor.vector_bytes // _FLOAT
        self.vector, self.vector_bytes = Type("float", self.lanes), processor.vector_bytes
        self.vectors = 2 if processor.vector_registers == 16 else 4
        """The width of a tile."""
        self.batch, self.rows, self.column_axis, (self.key_axis, self.depth_axis) = kernel.product_axes()
        self.along_keys, self.along_depth, self.along_columns = (
            Point.outside(function, kernel, processor, self.lanes, axis)
            for axis in (self.key_axis, self.depth_axis, self.column_axis)
        )
        self.shape = [function.size(size) for size in kernel.shape]
        depth, columns = self.shape[self.depth_axis], self.shape[self.column_axis]
        assert isinstance(depth, int) and isinstance(columns, int)
        self.depth, self.columns = depth, columns
        self.query_bytes, self.result_bytes = (-(-size // self.lanes) * self.vector_bytes for size in (depth, columns))
        fitting = _BLOCK_ELEMENTS // max(depth, columns)
        self.block_rows = min(fitting, _MOST_ROWS) // _HEIGHT * _HEIGHT
        self.block_keys = min(fitting, _MOST_KEYS) // 64 * 64
        self.score_bytes = self.block_keys * _FLOAT + CACHE_LINE  # So that the rows use different sets of the cache.

        self.places = function.stack(self.block_rows * max(len(self.rows), 1) * WORD_BYTES)
        self.queries = function.stack(self.block_rows * self.query_bytes)
        self.results = function.stack(self.block_rows * self.result_bytes)
        self.tops, self.totals = (function.stack(self.block_rows * self.vector_bytes) for _ in range(2))
        self.keys = function.stack(self.block_keys * self.query_bytes)
        """As (panel, depth, the keys of a tile)."""
        self.values = function.stack(self.block_keys * self.result_bytes)
        self.scores = function.stack(_HEIGHT * self.score_bytes)

    def write(self) -> Source:
        function, shape = self.function, self.shape
        rows, batches = (math.prod(shape[axis] for axis in axes) for axes in (self.rows, self.batch))
        blocks, key_count = ceiling_divide(rows, self.block_rows), shape[self.key_axis]
        each_score = (self.depth + self.columns) // 2 + 12
        cycles = batches * function.greatest(rows, 3) * key_count * each_score // self.lanes
        begin, end = function.share(batches * blocks, cycles)
        tiles = ceiling_divide(rows, _HEIGHT)

        def either(few: Callable[[], object], many: Callable[[], object]) -> None:
            if isinstance(rows, int):
                (few if rows <= _FEW_ROWS else many)()
                return
            with function.when(rows < _FEW_ROWS + 1):
                few()
            with function.when(rows > _FEW_ROWS):
                many()

        def unit(number: Integer) -> None:
            *counters, block = coordinates(number, [*(shape[axis] for axis in self.batch), blocks])
            outer = dict(zip(self.batch, counters, strict=True))
            first_row, end_row = (function.least((block + n) * tiles // blocks * _HEIGHT, rows) for n in (0, 1))
            count = end_row - first_row

            def block_of_keys(first: Integer) -> None:
                function.return_if(function.is_cancelled())
                length = function.least(key_count - first, self.block_keys)
                either(lambda: None, lambda: self._pack(outer, first, length))

                def tile(top: Integer) -> None:
                    height = function.least(count - top, _HEIGHT)
                    either(
                        lambda: self._score_rows(outer, first, length, height), lambda: self._score_tile(top, length)
                    )
                    function.loop(0, height, 1, lambda row: self._weigh(outer, top, row, first, length))
                    either(lambda: self._sum_rows(outer, first, length, height), lambda: self._sum_tile(top, length))

                function.loop(0, count, _HEIGHT, tile)

            # A tile's spare rows repeat the last query.
            function.loop(
                0,
                _round_up(count, _HEIGHT),
                1,
                lambda row: self._start(outer, row, function.least(first_row + row, end_row - 1)),
            )
            function.loop(0, key_count, self.block_keys, block_of_keys)
            function.loop(0, count, 1, lambda row: self._finish(outer, row))

        function.loop(begin, end, 1, unit)
        return function.source()

    def _load(self, address: Value) -> Value:
        return self.function.load(self.vector, address)

    def _repeated(self, address: Value) -> Value:
        return self.function.splat(self.function.load(Type("float"), address), self.lanes)

    def _zeros(self, count: int) -> list[Value]:
        return [self.function.constant(0, self.vector)] * count

    def _counters(self, row: Integer) -> dict[int, Integer]:
        return {axis: self.function.field(self.places, row * len(self.rows) + n) for n, axis in enumerate(self.rows)}

    def _start(self, outer: dict[int, Integer], row: Integer, number: Integer) -> None:
        """Make `row` of the block the query that is `number` among all rows."""
        function, (zero,) = self.function, self._zeros(1)
        counters = dict(zip(self.rows, coordinates(number, [self.shape[axis] for axis in self.rows]), strict=True))
        for place, counter in enumerate(counters.values()):
            function.set_field(self.places, row * len(counters) + place, counter)

        def copy(here: Point) -> None:
            place = row * self.query_bytes + here.counters[self.depth_axis] * _FLOAT
            function.store(self.queries + place, _load_or_zero(here, self.kernel.operands[0]))

        self.along_depth.at(outer | counters).along(0, self.depth, copy)
        result = self.results + row * self.result_bytes
        function.loop(0, self.result_bytes, self.vector_bytes, lambda offset: function.store(result + offset, zero))
        function.store(self.tops + row * self.vector_bytes, function.constant(-math.inf, self.vector))
        function.store(self.totals + row * self.vector_bytes, zero)

    def _key_vectors(self, here: Point, first: Integer) -> list[Value]:
        """A square of the keys from `first` on. Past the end, the last key stands in."""
        last = self.shape[self.key_axis] - 1
        keys = (self.function.least(first + lane, last) for lane in range(self.lanes))
        return [_load_or_zero(here.at({self.key_axis: key}), self.kernel.operands[1]) for key in keys]

    def _pack(self, outer: dict[int, Integer], first: Integer, length: Integer) -> None:
        function, width = self.function, self.vectors * self.lanes

        def some_keys(key: Integer) -> None:
            panel = self.keys + key // width * width * self.query_bytes + key % width * _FLOAT

            def square(here: Point) -> None:
                for number, vector in enumerate(turned(self._key_vectors(here, first + key))):
                    function.store(panel + (here.counters[self.depth_axis] + number) * (width * _FLOAT), vector)

            self.along_depth.at(outer).along(0, self.depth, square)

        def value(key: Integer) -> None:
            def copy(here: Point) -> None:
                place = key * self.result_bytes + here.counters[self.column_axis] * _FLOAT
                function.store(self.values + place, here.load(self.kernel.operands[2]))

            self.along_columns.at(outer | {self.key_axis: first + key}).along(0, self.columns, copy)

        function.loop(0, _round_up(length, width), self.lanes, some_keys)
        function.loop(0, length, 1, value)
        spare = (length * self.result_bytes, _round_up(length, _UNROLL) * self.result_bytes)
        function.loop(*spare, self.vector_bytes, lambda offset: function.store(self.values + offset, *self._zeros(1)))

    def _tile(
        self, left: Value, left_row: int, right: Value, right_row: int, steps: Integer, totals: Sequence[Value]
    ) -> Sequence[Value]:
        """The totals of a tile, row by row, plus a product of so many steps. The distances of rows are in bytes."""
        vectors, unroll = len(totals) // _HEIGHT, math.gcd(steps, _UNROLL) if isinstance(steps, int) else _UNROLL

        def some_steps(first: Integer, *carried: Value) -> list[Value]:
            sums, lefts, rights = list(carried), left + first * _FLOAT, right + first * right_row
            for step in range(unroll):
                factors = [self._load(rights + (step * right_row + n * self.vector_bytes)) for n in range(vectors)]
                for row in range(_HEIGHT):
                    value = self._repeated(lefts + (row * left_row + step * _FLOAT))
                    for number, factor in enumerate(factors, row * vectors):
                        sums[number] = self.function.fma(value, factor, sums[number])
            return sums

        return self.function.loop(0, steps, unroll, some_steps, totals)

    def _tile_places(self, first: Value, row_bytes: int, vectors: int) -> list[Value]:
        return [first + (row * row_bytes + n * self.vector_bytes) for row in range(_HEIGHT) for n in range(vectors)]

    def _score_tile(self, top: Integer, length: Integer) -> None:
        width, queries = self.vectors * self.lanes, self.queries + top * self.query_bytes

        def panel(key: Integer) -> None:
            places = self._tile_places(self.scores + key * _FLOAT, self.score_bytes, self.vectors)
            keys, zeros = self.keys + key * self.query_bytes, self._zeros(len(places))
            scores = self._tile(queries, self.query_bytes, keys, width * _FLOAT, self.depth, zeros)
            for place, score in zip(places, scores, strict=True):
                self.function.store(place, score)

        self.function.loop(0, length, width, panel)

    def _over_columns(self, most: int, body: Callable[[Integer, int], None]) -> None:
        """`body(first column, vectors)`, for `most` vectors at a time. The last call has the last vector."""
        vectors = self.result_bytes // self.vector_bytes
        before_last = (vectors - 1) // most * most
        self.function.loop(0, before_last * self.lanes, most * self.lanes, lambda column: body(column, most))
        body(before_last * self.lanes, vectors - before_last)

    def _sum_tile(self, top: Integer, length: Integer) -> None:
        steps = _round_up(length, _UNROLL)

        def panel(column: Integer, vectors: int) -> None:
            first = self.results + top * self.result_bytes + column * _FLOAT
            places, values = self._tile_places(first, self.result_bytes, vectors), self.values + column * _FLOAT
            sums = self._tile(
                self.scores, self.score_bytes, values, self.result_bytes, steps, [*map(self._load, places)]
            )
            for place, total in zip(places, sums, strict=True):
                self.function.store(place, total)

        self._over_columns(self.vectors, panel)

    def _score_rows(self, outer: dict[int, Integer], first: Integer, length: Integer, height: Integer) -> None:
        function = self.function

        def some_keys(key: Integer) -> None:
            def row(number: Integer) -> None:
                def step(here: Point, *sums: Value) -> list[Value]:
                    query = self._load(
                        self.queries + number * self.query_bytes + here.counters[self.depth_axis] * _FLOAT
                    )
                    pairs = zip(self._key_vectors(here, first + key), sums, strict=True)
                    return [function.fma(query, vector, total) for vector, total in pairs]

                sums = self.along_depth.at(outer).along(0, self.depth, step, self._zeros(self.lanes))
                function.store(self.scores + number * self.score_bytes + key * _FLOAT, lane_sums(sums))

            function.loop(0, height, 1, row)

        function.loop(0, length, self.lanes, some_keys)

    def _sum_rows(self, outer: dict[int, Integer], first: Integer, length: Integer, height: Integer) -> None:
        function, lanes = self.function, self.lanes

        def row(number: Integer) -> None:
            def panel(column: Integer, vectors: int) -> None:
                columns = [column + n * lanes for n in range(vectors)]
                places = [self.results + number * self.result_bytes + at * _FLOAT for at in columns]
                masks = [
                    function.first_lanes(self.columns - at, lanes)
                    if isinstance(at, int) and at + lanes > self.columns
                    else None
                    for at in columns
                ]

                def step(key: Integer, *sums: Value) -> list[Value]:
                    weight = self._repeated(self.scores + number * self.score_bytes + key * _FLOAT)
                    line = self.along_columns.at(outer | {self.key_axis: first + key})
                    points = (line.at({self.column_axis: at}, mask) for at, mask in zip(columns, masks, strict=True))
                    values = [point.load(self.kernel.operands[2]) for point in points]
                    return [function.fma(weight, value, total) for value, total in zip(values, sums, strict=True)]

                for place, total in zip(
                    places, function.loop(0, length, 1, step, [*map(self._load, places)]), strict=True
                ):
                    function.store(place, total)

            self._over_columns(8, panel)

        function.loop(0, height, 1, row)

    def _weigh(self, outer: dict[int, Integer], top: Integer, place: Integer, first: Integer, length: Integer) -> None:
        """Turn the scores at one place in the tile into weights, and bring that row's sums so far to their scale."""
        function, terms, row = self.function, self.kernel.terms, top + place
        (modified,) = terms[self.kernel.anchor_term()].operands
        score = next(number for number, term in enumerate(terms) if term.op == "score")
        scores, point = self.scores + place * self.score_bytes, self.along_keys.at(outer | self._counters(row))
        point.hoist(modified)

        def modify(here: Point, greatest: Value) -> list[Value]:
            address = scores + (here.counters[self.key_axis] - first) * _FLOAT
            here.values[score] = self._load(address)
            value = (
                here.term(modified) if here.mask is None else function.select(here.mask, here.term(modified), -math.inf)
            )
            if modified != score or here.mask is not None:
                function.store(address, value)
            return [_greater(greatest, value)]

        earlier = self._load(self.tops + row * self.vector_bytes)
        (greatest,) = point.along(first, first + length, modify, [earlier])
        greatest = across_lanes(greatest, _greater)
        function.store(self.tops + row * self.vector_bytes, greatest)
        shift = function.select(greatest > -math.inf, greatest, 0.0)  # A later block may still have a key that counts.
        scale = exp_below_zero(earlier - shift)

        def raise_scores(offset: Integer, total: Value) -> list[Value]:
            function.store(scores + offset, weights := exp_below_zero(self._load(scores + offset) - shift))
            return [total + weights]

        total, result = self.totals + row * self.vector_bytes, self.results + row * self.result_bytes
        function.store(
            total, *function.loop(0, length * _FLOAT, self.vector_bytes, raise_scores, [self._load(total) * scale])
        )
        function.loop(
            0,
            self.result_bytes,
            self.vector_bytes,
            lambda at: function.store(result + at, self._load(result + at) * scale),
        )

    def _finish(self, outer: dict[int, Integer], row: Integer) -> None:
        function, anchor = self.function, self.kernel.anchor
        assert anchor is not None
        total = across_lanes(self._load(self.totals + row * self.vector_bytes), Value.__add__)
        scale = function.constant(1, self.vector) / total
        is_defined = total > 0.0 if anchor["zero_if_undefined"] else function.word(self.shape[self.key_axis]) > 0
        point = self.along_columns.at(outer | self._counters(row))
        point.hoist(len(self.kernel.terms) - 1)

        def store(here: Point) -> None:
            sums = self._load(self.results + row * self.result_bytes + here.counters[self.column_axis] * _FLOAT)
            here.values[self.kernel.anchor_term()] = function.select(is_defined, sums * scale, 0.0)
            here.store()

        point.along(0, self.columns, store)


def write_attention(kernel: Kernel, processor: Processor) -> Source:
    return _Attention(kernel, processor).write()
