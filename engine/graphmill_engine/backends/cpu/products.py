"""Matrix products and convolutions: tiles of a few rows by one panel of columns.

A micro-kernel sums one tile in registers and leaves it on the stack. It knows no shapes, so a process compiles each
variant once. The kernel around it finds the rows, wherever a view puts them, and applies the epilogue to the tile.
Every element is summed in the same order whatever its tile, so results do not depend on the batch or the threads.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from graphmill_engine.backends.cpu.frame import Argument, KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.backends.cpu.ir import POINTER, WORD, Function, Integer, Type, Value
from graphmill_engine.backends.cpu.operations import element_of
from graphmill_engine.backends.cpu.target import Target
from graphmill_engine.backends.cpu.terms import Point, cycles_of
from graphmill_engine.backends.fusion.kernels import Access, Kernel
from graphmill_engine.core.node import DType, Size

_LINE = 64
_BLOCK_BYTES = 192 << 10
"""How much of the left operand is kept in the second-level cache while the panels pass over it."""
_COST_OF_NARROW = {4: 1.0, 3: 1.02, 2: 1.08, 1: 1.3}


def panel_width(columns: Size, dtype: DType, target: Target) -> int:
    """The width that wastes least on padding, and on narrow tiles that load more for each multiplication."""
    lanes = target.vector_bytes // dtype.itemsize
    if not isinstance(columns, int):
        return 4 * lanes if lanes < 16 else 2 * lanes
    choices = (4, 3, 2, 1) if target.vector_registers > 16 else (4, 2, 1)
    return lanes * min(choices, key=lambda n: math.ceil(columns / (n * lanes)) * n * _COST_OF_NARROW[n])


class _Variant(NamedTuple):
    dtype: DType
    lanes: int
    registers: int
    vectors: int
    columns: str
    """How the right operand's columns are read: "packed" (whole), "masked" (contiguous) or "strided"."""
    unroll: int
    accumulates: bool


class _Walk(NamedTuple):
    """The micro-kernel's last argument, as words. It sums `segments` runs of `length`; steps are in bytes."""

    length: Integer
    left_step: Integer
    right_step: Integer
    segments: Integer
    left_segment: Integer
    right_segment: Integer
    column_step: Integer


@cache
def _micro_kernel(variant: _Variant, rows: int) -> str:
    """`(row addresses, right, tile, columns left, address to prefetch from, walk)`"""
    function = Function(POINTER, POINTER, POINTER, WORD, POINTER, POINTER)
    addresses, right, tile, columns, ahead, words = function.parameters
    walk = _Walk(*(function.field(words, number) for number in range(len(_Walk._fields))))
    lanes, scalar = variant.lanes, Type(element_of(variant.dtype))
    vector, vector_bytes = Type(scalar.element, lanes), lanes * variant.dtype.itemsize
    starts = [function.field(addresses, row, POINTER) for row in range(rows)]
    right_step = variant.vectors * vector_bytes if variant.columns == "packed" else walk.right_step

    def sum_columns(chosen: range, ahead: Value) -> None:
        places = [tile + (row * variant.vectors + n) * vector_bytes for row in range(rows) for n in chosen]
        masks = [
            None if variant.columns == "packed" else function.first_lanes(columns - n * lanes, lanes) for n in chosen
        ]
        offsets: list[Integer] = [n * vector_bytes for n in chosen]
        if variant.columns == "strided":
            step = function.splat(function.word(walk.column_step), lanes)
            offsets = [(function.lane_numbers(lanes) + n * lanes) * step for n in chosen]

        def some_steps(left: Integer, at: Value, ahead: Value, totals: list[Value]) -> tuple[Integer, Value, Value]:
            for _ in range(variant.unroll):
                function.prefetch(ahead)
                weights = [
                    function.load(vector, at + offset, mask) for offset, mask in zip(offsets, masks, strict=True)
                ]
                for row, start in enumerate(starts):
                    value = function.splat(function.load(scalar, start + left), lanes)
                    for number, weight in enumerate(weights, row * len(chosen)):
                        totals[number] = function.fma(value, weight, totals[number])
                left, at, ahead = left + walk.left_step, at + right_step, ahead + _LINE
            return left, at, ahead

        def segment(number: Value, ahead: Value, *carried: Value) -> tuple[Value, Sequence[Value]]:
            def steps(left: Value, at: Value, ahead: Value, count: Value, *carried: Value) -> tuple[Value, list[Value]]:
                totals = list(carried)
                moved, at, ahead = some_steps(left, at, ahead, totals)
                count = count - variant.unroll
                return count.compare("ne", 0), [function.word(moved), at, ahead, count, *totals]

            first = [number * walk.left_segment, right + number * walk.right_segment, ahead, function.word(walk.length)]
            _, _, ahead, _, *totals = function.repeat(steps, [*first, *carried])
            number = number + 1
            return number < walk.segments, [number, ahead, *totals]

        totals = [function.load(vector, at) if variant.accumulates else function.constant(0, vector) for at in places]
        for place, total in zip(places, function.repeat(segment, [function.word(0), ahead, *totals])[2:], strict=True):
            function.store(place, total)

    # A tile that does not fit in the registers is done in halves.
    together = variant.vectors if (rows + 1) * variant.vectors < variant.registers or rows < 3 else 2
    for first in range(0, variant.vectors, together):
        sum_columns(range(first, min(first + together, variant.vectors)), ahead)
    return function.finish()


class _Product:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.anchor is not None
        self.kernel, self.function = kernel, KernelFunction()
        self.left, self.right = kernel.operands
        self.dtype, self.packed = kernel.anchor.dtype, bool(kernel.anchor["panel"])
        self.column, self.lanes = len(kernel.outer) - 1, target.vector_bytes // self.dtype.itemsize
        self.width: int = kernel.anchor["panel"] or panel_width(kernel.outer[-1], self.dtype, target)
        self.start = Point.outside(self.function, kernel, target, self.lanes, self.column)
        self.shape = [self.function.size(size) for size in kernel.shape]
        self.rows = [axis for axis in range(self.column) if self.right.position.step(axis) == 0]
        self.batch = [axis for axis in range(self.column) if axis not in self.rows]
        self.depth = list(range(len(kernel.outer), len(kernel.shape)))
        vectors = self.width // self.lanes
        self.height = 6 if vectors == 4 or target.vector_registers == 16 else 8
        contiguous = self.right.position.step(self.column) == 1 or kernel.outer[-1] == 1
        length = kernel.inner[-1] if kernel.inner else 1
        self.variant = _Variant(
            self.dtype,
            self.lanes,
            target.vector_registers,
            vectors,
            "packed" if self.packed else "masked" if contiguous else "strided",
            2 if isinstance(length, int) and length % 2 == 0 else 1,
            accumulates=len(self.depth) > 2,
        )
        self.tile = self.function.stack(self.height * self.width * self.dtype.itemsize)
        self.addresses = self.function.stack(self.height * 8)
        self.places = self.function.stack(self.height * 8 * max(len(self.rows), 1))
        self.walk = self.function.stack(len(_Walk._fields) * 8)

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
        for number, word in enumerate(_Walk(*words, self._bytes(self.right, self.column))):  # type: ignore[call-arg]
            self.function.set_field(self.walk, number, word)

    def write(self) -> Source:
        function, shape = self.function, self.shape
        rows, depth = (math.prod(shape[axis] for axis in axes) for axes in (self.rows, self.depth))
        batches = math.prod(shape[axis] for axis in self.batch)
        tiles, panels = ceiling_divide(rows, self.height), ceiling_divide(shape[self.column], self.width)
        tile_bytes = function.greatest(depth, 1) * (self.height * self.dtype.itemsize)
        blocks = ceiling_divide(tiles, function.least(function.greatest(_BLOCK_BYTES // tile_bytes, 10), 24))
        # Enough units for the threads to share evenly, even when there is one panel.
        blocks = function.greatest(blocks, function.least(8 // function.greatest(batches * panels, 1), tiles // 2))
        units = [*(shape[axis] for axis in self.batch), blocks, panels]
        each_row = panels * (depth + sum(map(cycles_of, self.kernel.terms))) * self.variant.vectors
        begin, end = function.share(math.prod(units), batches * function.greatest(rows, 3) * each_row)
        function.return_if(begin.compare("eq", end))
        self._describe_walk()
        # Tiles differ by at most one row, so that there is no slow remainder.
        low = rows // function.greatest(tiles, 1)
        taller = rows - low * tiles
        counts = range(1, self.height + 1) if isinstance(low, Value) else range(low, low + 1 + bool(taller))
        first_code = min(
            function.number(Argument("code", _micro_kernel(self.variant, count))) for count in counts if count
        )

        def unit(number: Integer) -> None:
            *counters, block, panel = coordinates(number, units)
            outer = dict(zip(self.batch, counters, strict=True))
            first_tile = block * tiles // blocks

            def tile(index: Integer) -> None:
                count = (
                    low
                    if isinstance(taller, int) and not taller
                    else function.select(function.word(index) < taller, low + 1, low)
                )
                code = function.field(
                    function.frame, function.field(function.slots, count + (first_code - counts[0])), POINTER
                )
                self._find_rows(outer, index * low + function.least(index, taller), count)
                self._sum(outer, panel, code, count, index - first_tile)
                self._finish_tile(outer, panel * self.width, count)

            function.loop(first_tile, (block + 1) * tiles // blocks, 1, tile)

        function.loop(begin, end, 1, unit)
        return function.source()

    def _find_rows(self, outer: dict[int, Integer], first: Integer, count: Integer) -> None:
        function = self.function

        def row(number: Integer) -> None:
            counters = coordinates(first + number, [self.shape[axis] for axis in self.rows])
            for place, counter in enumerate(counters):
                function.set_field(self.places, number * len(counters) + place, counter)
            address = self._address(self.left, outer | dict(zip(self.rows, counters, strict=True)))
            function.set_field(self.addresses, number, address)

        function.loop(0, count, 1, row)

    def _sum(self, outer: dict[int, Integer], panel: Integer, code: Value, count: Integer, place: Integer) -> None:
        function, shape = self.function, self.shape
        right = self._address(self.right, outer | {self.column: panel if self.packed else panel * self.width})
        depth = math.prod(shape[axis] for axis in self.depth)
        ahead = self.tile
        if self.packed:  # The first tiles of a block each fetch a share of the next panel, a line for each step.
            lines = ceiling_divide(self.width * self.dtype.itemsize, _LINE)
            ahead = right + depth * (self.width * self.dtype.itemsize + function.least(place, lines - 1) * _LINE)
        columns = function.word(shape[self.column] - panel * self.width)
        if self.variant.accumulates or isinstance(depth, Value):
            zero = function.constant(0, self.start.vector(self.dtype))
            size = self.lanes * self.dtype.itemsize
            function.loop(
                0, self.height * self.variant.vectors * size, size, lambda at: function.store(self.tile + at, zero)
            )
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
            function.call(WORD, code, moved, right + further, self.tile, columns, ahead, self.walk)

        calls = math.prod(shape[axis] for axis in beyond)
        function.loop(0, function.least(calls, depth), 1, call)

    def _finish_tile(self, outer: dict[int, Integer], first: Integer, count: Integer) -> None:
        function, columns, lanes = self.function, self.shape[self.column], self.lanes
        anchor = next(number for number, term in enumerate(self.kernel.terms) if term.op == "anchor")
        even = isinstance(columns, int) and columns % self.width == 0
        whole = isinstance(columns, int) and columns % lanes == 0

        def row(number: Integer) -> None:
            counters = {
                axis: function.field(self.places, number * len(self.rows) + n) for n, axis in enumerate(self.rows)
            }
            point = self.start.at(outer | counters)
            point.hoist(len(self.kernel.terms) - 1)

            def vector(offset: Integer) -> None:
                mask = None if whole else function.first_lanes(columns - (first + offset), lanes)
                here = point.at({self.column: first + offset}, mask)
                place = self.tile + (number * self.width + offset) * self.dtype.itemsize
                here.values[anchor] = function.load(here.vector(self.dtype), place)
                here.store()

            if even and sum(map(cycles_of, self.kernel.terms)) < 12:
                for offset in range(0, self.width, lanes):
                    vector(offset)
            else:
                function.loop(0, self.width if even else function.least(self.width, columns - first), lanes, vector)

        function.loop(0, count, 1, row)


def write_product(kernel: Kernel, target: Target) -> Source:
    return _Product(kernel, target).write()
