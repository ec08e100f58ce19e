"""The innermost loop of every product: it sums one tile in registers, and leaves it on the caller's stack.

It knows no shapes and no epilogue, so a process compiles each variant once. Every element is summed in the same order
whatever its tile, so results depend on neither the batch nor the threads.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from graphmill_engine.compiler.products import Multiplication
from graphmill_engine.core.node import DType
from graphmill_engine.targets.cpu.instructions import load_left, load_right, multiply_add
from graphmill_engine.targets.cpu.ir import CACHE_LINE, POINTER, WORD, Function, Integer, Type, Value
from graphmill_engine.targets.cpu.operations import element_of

LONGEST_RUN = 1 << 16
"""The most steps that are summed without a look at the cancellation."""


class Variant(NamedTuple):
    dtype: DType
    """That of the sums."""
    multiplication: Multiplication
    lanes: int
    registers: int
    vectors: int
    columns: str
    """How the right operand's columns are read: "packed" (whole), "masked" (contiguous), "strided" or "dotted"."""
    unroll: int
    accumulates: bool
    prefetches: bool
    left_step: int | None
    """In bytes, if the left operand is contiguous. It is then part of the instructions' addresses."""
    interruptible: bool
    """Whether the sum may be longer than LONGEST_RUN."""
    blocks: Any = None
    """The contraction's attribute of that name."""


class Walk(NamedTuple):
    """The micro-kernel's last argument, as words. It sums `segments` runs of `length` steps, given in bytes."""

    length: Integer
    left_step: Integer
    right_step: Integer
    segments: Integer
    left_segment: Integer
    right_segment: Integer
    column_step: Integer
    ahead_step: Integer
    """How far prefetching moves on with each step: at most two cache lines."""
    cancelled: Integer
    """The address of the word that says whether to stop. Only an interruptible variant is given it."""


class MicroKernel:
    """`(row addresses, right, tile, columns left, address to prefetch from, walk)`; returns 1 if it was cancelled."""

    def __init__(self, variant: Variant, rows: int) -> None:
        function = self.function = Function(POINTER, POINTER, POINTER, WORD, POINTER, POINTER)
        addresses, self.right, self.tile, self.columns, self.ahead, self.words = function.parameters
        self.variant = variant
        self.walk = Walk(*(function.field(self.words, number) for number in range(len(Walk._fields))))
        self.starts = [function.field(addresses, row, POINTER) for row in range(rows)]


@cache
def micro_kernel(variant: Variant, rows: int) -> str:
    """The usual one, whose vectors run along the columns."""
    kernel = MicroKernel(variant, rows)
    function, walk, starts = kernel.function, kernel.walk, kernel.starts
    _, right, tile, columns, ahead, words = function.parameters
    lanes, how = variant.lanes, variant.multiplication
    vector, vector_bytes = Type(element_of(variant.dtype), lanes), lanes * variant.dtype.itemsize
    right_bytes = lanes * how.group * how.right.itemsize
    right_step = variant.vectors * right_bytes if variant.columns == "packed" else walk.right_step

    def sum_columns(chosen: range, lines: Sequence[int]) -> None:
        places = [tile + (row * variant.vectors + n) * vector_bytes for row in range(rows) for n in chosen]
        masks = [
            None if variant.columns == "packed" else function.first_lanes(columns - n * lanes, lanes) for n in chosen
        ]
        offsets: list[Integer] = [n * right_bytes for n in chosen]
        if variant.columns == "strided":
            step = function.splat(function.word(walk.column_step), lanes)
            offsets = [(function.lane_numbers(lanes) + n * lanes) * step for n in chosen]

        def some_steps(left: Integer, at: Value, ahead: Value, totals: list[Value]) -> tuple[Integer, Value, Value]:
            left_step = variant.left_step or walk.left_step
            for _ in range(variant.unroll):
                if variant.prefetches and rows > 1:  # One row already reads as fast as memory can.
                    for line in lines:
                        function.prefetch(ahead + line * CACHE_LINE)
                weights = [
                    load_right(at + offset, mask, how, lanes) for offset, mask in zip(offsets, masks, strict=True)
                ]
                for row, start in enumerate(starts):
                    value = load_left(start + left, how, lanes)
                    for number, weight in enumerate(weights, row * len(chosen)):
                        totals[number] = multiply_add(value, weight, totals[number], how, variant.dtype)
                left, at, ahead = left + left_step, at + right_step, ahead + walk.ahead_step
            return left, at, ahead

        def segment(number: Value, ahead: Value, *carried: Value) -> tuple[Value, Sequence[Value]]:
            def steps(left: Value, at: Value, ahead: Value, count: Value, *carried: Value) -> tuple[Value, list[Value]]:
                totals = list(carried)
                moved, at, ahead = some_steps(left, at, ahead, totals)
                count = count - variant.unroll
                return count.compare("ne", 0), [function.word(moved), at, ahead, count, *totals]

            def run(left: Value, at: Value, ahead: Value, count: Value, *carried: Value) -> tuple[Value, list[Value]]:
                flag = function.field(words, Walk._fields.index("cancelled"), POINTER)
                function.return_if(function.shared_word(flag).compare("ne", 0), 1)
                now = function.word(function.least(count, LONGEST_RUN))
                left, at, ahead, _, *totals = function.repeat(steps, [left, at, ahead, now, *carried])
                return count > now, [left, at, ahead, count - now, *totals]

            first = [number * walk.left_segment, right + number * walk.right_segment, ahead, function.word(walk.length)]
            _, _, ahead, _, *totals = function.repeat(run if variant.interruptible else steps, [*first, *carried])
            number = number + 1
            return number < walk.segments, [number, ahead, *totals]

        totals = [function.load(vector, at) if variant.accumulates else function.constant(0, vector) for at in places]
        for place, total in zip(places, function.repeat(segment, [function.word(0), ahead, *totals])[2:], strict=True):
            function.store(place, total)

    # A tile that does not fit in the registers is done in halves, and each prefetches one of the two lines.
    together = variant.vectors if (rows + 1) * variant.vectors < variant.registers or rows < 3 else 2
    for first in range(0, variant.vectors, together):
        sum_columns(
            range(first, min(first + together, variant.vectors)),
            [0, 1] if together == variant.vectors else [first // 2],
        )
    return function.finish()
