"""How kernels are called.

Every kernel is `i64 kernel(ptr frame, ptr slots, i64 part, i64 parts)`. The frame is an array of words that belongs
to one run; the kernel's k-th argument, an address or a size, is `frame[slots[k]]`. A kernel divides its work into
`parts` and does one of them. With `parts` 0 it does nothing, and returns how many parts its work is worth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from graphmill_engine.core import sizes
from graphmill_engine.core.node import Node, Size
from graphmill_engine.targets.cpu.ir import POINTER, WORD, Function, Integer, Type, Value

PART_CYCLES = 6000
"""Handing less work than this to another thread does not pay."""


class Header(IntEnum):
    """The frame's first words."""

    TABLE = 0
    ROWS = 1
    TEAM = 2
    THREADS = 3
    CANCELLED = 4
    """The address of a word that is not 0 once the run should stop."""
    FAILED_SLOTS = 5
    """0, or the `slots` of a kernel that met a bad index."""
    BAD_INDEX = 6
    AXIS_SIZE = 7
    STEP = 8
    """The step of the recurrence that is running, else 0."""
    NEXT_ROW = 9
    """Where the run would go on, counted from TABLE, once it has left the rows that it was given."""


HEADER_WORDS = 16
"""With room to spare, so that a whole vector can be loaded from the frame in place of one that is out of bounds."""


class Argument(NamedTuple):
    """The address of a node's "buffer", a node's value as a "size", or the address of "code"."""

    kind: str
    subject: Any


@dataclass(frozen=True)
class Source:
    text: str
    arguments: Sequence[Argument]


class KernelFunction(Function):
    """A function with the kernels' signature, which notes the arguments that it asks for."""

    def __init__(self) -> None:
        super().__init__(POINTER, POINTER, WORD, WORD)
        self.frame, self.slots, self.part, self.parts = self.parameters
        self._numbers: dict[Argument, int] = {}
        self._values: dict[object, Value] = {}

    def source(self, result: Integer = 0) -> Source:
        arguments = tuple(self._numbers)
        # Its values refer back to it, so it waits for the collector. The weights among its arguments must not.
        self._numbers, self._values = {}, {}
        return Source(self.finish(result), arguments)

    def number(self, argument: Argument) -> int:
        return self._numbers.setdefault(argument, len(self._numbers))

    def slot(self, argument: Argument) -> Value:
        return self.field(self.slots, self.number(argument))

    def argument(self, argument: Argument, type: Type = POINTER) -> Value:
        if argument not in self._values:
            with self.at_entry():
                self._values[argument] = self.field(self.frame, self.slot(argument), type)
        return self._values[argument]

    def buffer(self, node: Node) -> Value:
        return self.argument(Argument("buffer", node))

    def size(self, size: Size) -> Integer:
        if isinstance(size, int):
            return size
        if size not in self._values:
            # In an order that does not depend on addresses, so that the disk cache finds the text again.
            terms = sorted(sizes.terms_of(size).items(), key=lambda term: (len(term[0]), term[1]))
            products = [
                (coefficient, [self.argument(Argument("size", factor), WORD) for factor in factors])
                for factors, coefficient in terms
            ]
            with self.at_entry():
                self._values[size] = self.word(sum(math.prod(values, start=by) for by, values in products))
        return self._values[size]

    def share(self, units: Integer, cycles: Integer) -> tuple[Value, Value]:
        """This part's range of the units of work. `cycles` is roughly what all of them cost."""
        self.return_if(self.parts.compare("eq", 0), cycles // PART_CYCLES)
        begin, end = self.maybe(
            self.parts > 1,
            lambda *_: [self.part * units // self.parts, (self.part + 1) * units // self.parts],
            [self.word(0), self.word(units)],
        )
        return begin, end

    def is_cancelled(self) -> Value:
        return self.shared_word(self.field(self.frame, Header.CANCELLED.value, POINTER)).compare("ne", 0)


def coordinates(flat: Integer, shape: Sequence[Integer]) -> list[Integer]:
    """Where a row-major position lies in a shape."""
    found = []
    for size in reversed(shape[1:]):
        quotient = flat // size
        found.append(flat - quotient * size)
        flat = quotient
    return [flat, *reversed(found)] if shape else []


def ceiling_divide(dividend: Integer, divisor: Integer) -> Integer:
    return (dividend + (divisor - 1)) // divisor
