"""A contraction's sums in scratch memory, as a library or a split kernel leaves them, and the launch that ends them."""

import math
from collections.abc import Sequence
from functools import cached_property

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.node import Array
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.epilogues import in_order
from graphmill_engine.targets.cuda.launching import Printed, Values
from graphmill_engine.targets.cuda.nests import grid_for, print_each_point
from graphmill_engine.targets.cuda.printer import Printer
from graphmill_engine.targets.cuda.steps import Sizes, shape_of
from graphmill_engine.targets.cuda.streams import current_stream
from graphmill_engine.targets.cuda.tiles import sum_type


class Sums:
    """`order` is that of the kernel's outer axes in memory."""

    def __init__(self, card: Card, kernel: Kernel, order: Sequence[int]) -> None:
        self._card, self._kernel, self.order = card, kernel, order
        self.dtype = kernel.terms[kernel.anchor_term()].dtype
        self.are_the_result = len(kernel.terms) == 1 and kernel.store.position == in_order(kernel, order)
        """Whether the kernel has no epilogue, and stores its sums in that same order."""

    def place(self, values: Values, known: Sizes) -> Array:
        """Where a library is to put them. Unless they are the result, `finish` comes next."""
        if self.are_the_result:
            return values[self._kernel.store.buffer]
        return current_stream().empty((1, math.prod(shape_of(self._kernel.outer, known))), self.dtype)

    def finish(self, values: Values, known: Sizes, parts: Array) -> None:
        """Add the parts of each sum in a fixed order, and apply the epilogue."""
        self.finishing.launch(values, known, grid_for(self._card, parts.size // len(parts)), len(parts), scratch=parts)

    @cached_property
    def finishing(self) -> Printed:
        printer, kernel = Printer(), self._kernel
        kind, count = C_TYPES[self.dtype], printer.count(kernel, self.order)

        def add_parts() -> dict[int, str]:
            total = printer.variable(sum_type(self.dtype), "0")
            printer.line(
                f"for (long long part = 0; part < parts; ++part) {total} += (({kind}*)scratch)[part * {count} + item];"
            )
            return {kernel.anchor_term(): f"({kind}){total}"}

        print_each_point(printer, kernel, self.order, add_parts)
        return Printed(self._card, printer, [kernel], ["parts"])
