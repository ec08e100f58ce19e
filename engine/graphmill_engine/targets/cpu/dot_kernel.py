"""A micro-kernel for a right operand whose columns each lie along the sum, as those of a transposed input do.

Its vectors run along the sum too, so nothing has to be turned first. With few rows, that would be most of the work.
"""

from functools import cache

from graphmill_engine.targets.cpu.ir import Integer, Type, Value
from graphmill_engine.targets.cpu.micro_kernel import MicroKernel, Variant
from graphmill_engine.targets.cpu.operations import element_of
from graphmill_engine.targets.cpu.shuffles import lane_sums

_COLUMNS = 4


class _DotKernel(MicroKernel):
    def write(self) -> str:
        function, variant, walk, size = self.function, self.variant, self.walk, self.variant.dtype.itemsize
        lanes, width = variant.lanes, variant.vectors * variant.lanes
        vector, together = Type(element_of(variant.dtype), lanes), min(_COLUMNS, lanes)
        count = function.least(self.columns, width)
        whole = walk.length - walk.length % lanes

        def some_columns(first: Integer) -> None:
            # Past the end, the last column stands in.
            columns = [self.right + function.least(first + n, count - 1) * walk.column_step for n in range(together)]

            def step(at: Integer, carried: tuple[Value, ...], mask: Value | None = None) -> list[Value]:
                sums, lefts = list(carried), [function.load(vector, start + at * size, mask) for start in self.starts]
                for number, column in enumerate(columns):
                    right = function.load(vector, column + at * size, mask)
                    for row, left in enumerate(lefts):
                        sums[row * together + number] = function.fma(left, right, sums[row * together + number])
                return sums

            zeros = [function.constant(0, vector)] * (len(self.starts) * together)
            sums = function.loop(0, whole, lanes, lambda at, *carried: step(at, carried), zeros)
            rest = walk.length - whole
            sums = function.maybe(
                function.word(rest) > 0, lambda *carried: step(whole, carried, function.first_lanes(rest, lanes)), sums
            )
            for row in range(len(self.starts)):
                function.store(self.tile + (first + row * width) * size, lane_sums(sums[row * together :][:together]))

        function.loop(0, count, together, some_columns)
        return function.finish()


@cache
def dot_kernel(variant: Variant, rows: int) -> str:
    return _DotKernel(variant, rows).write()
