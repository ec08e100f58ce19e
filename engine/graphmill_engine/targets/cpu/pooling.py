"""Pooling over the last axes, as in an image whose channels come first.

The general loop nest would read each element of each window with a stride and a guard. Here a window's rows are first
combined into a line on the stack, with plain loads. That line has its padding in place, so its columns are then
combined with no guards. A window costs its height plus its width, and not their product.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from graphmill_engine.compiler.forms import checks_of, compiled_op
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import PAD, windows
from graphmill_engine.core.node import FLOAT32, FLOAT64, Node, Shape
from graphmill_engine.core.reductions import COMBINERS, identity_of
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import Integer, Type, Value
from graphmill_engine.targets.cpu.masking import load_masked
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.terms import Point, cycles_of, lanes_for

POOL = compiled_op("pool")
"""A reduction of windows over the last two axes. `window`, `strides`, `dilations` and `before` are for those."""

_LARGEST = {"window": 16, "strides": 8, "dilations": 8}
_LINE = 512
"""Roughly the most columns of the input that one line on the stack holds. A wider image is done in strips."""
_ROWS = 8
"""Lines that are written before the first is read. A load across two stores must wait until they reach the cache."""


def compiled_pooling(node: Node) -> Node | None:
    """A reduction in terms of POOL, if it is one of whole windows that slide along the last axis."""
    (view,) = node.inputs
    if view.op is not windows or node["kind"] not in ("max", "sum") or node.loops:
        return None
    (x,), axes = view.inputs, view["axes"]
    within = tuple(axis for axis in range(x.rank, view.rank) if view.shape[axis] != 1)
    if x.rank < 2 or axes not in ((x.rank - 1,), (x.rank - 2, x.rank - 1)) or node["axes"] != within:
        return None
    if (x.dtype not in (FLOAT32, FLOAT64) and x.dtype.kind not in "iu") or node.shape[x.rank - 1] == 1:
        return None
    if any(max(view[name]) > most for name, most in _LARGEST.items()):
        return None
    checks = checks_of(view)
    before: Shape = (0, 0)
    if x.op is PAD:
        if x["fill"] != identity_of(node["kind"], x.dtype) or {*x["before"][:-2], *x["after"][:-2]} - {0}:
            return None
        x, before, checks = x.inputs[0], x["before"][-2:], checks + checks_of(x)
    if 0 in x.shape:
        return None
    geometry = {name: (1, *view[name])[-2:] for name in _LARGEST}
    attributes = {"kind": node["kind"], "before": before, "source": x.shape, "work": view.shape, "label": "reduce"}
    return POOL(checked(x, checks=checks), dtype=node.dtype, shape=node.shape, **geometry, **attributes)


class _Pooling:
    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        assert kernel.anchor is not None
        self.kernel, self.processor = kernel, processor
        self.node, self.function = node, function = kernel.anchor, KernelFunction()
        self.rank, self.size = len(node["source"]), node.dtype.itemsize
        *self.planes, self.rows, self.columns = (function.size(size) for size in node.shape[: self.rank])
        self.height, self.width = (function.size(size) for size in node["source"][-2:])
        self.above, self.beside = (function.size(size) for size in node["before"])
        self.lanes = lanes_for(kernel, processor)
        while isinstance(self.columns, int) and self.lanes > max(self.columns, 4):
            self.lanes //= 2
        self.element, self.identity = operations.element_of(node.dtype), identity_of(node["kind"], node.dtype)
        self.stride = node["strides"][1]
        self.span = (node["window"][1] - 1) * node["dilations"][1] + 1
        self.strip = min(_LINE // self.stride, self.columns if isinstance(self.columns, int) else _LINE)
        # Whole vectors are read and written at a line's end.
        self.pitch = math.ceil(((self.strip + self.lanes) * self.stride + self.span + self.lanes) / 16) * 16
        self.lines = function.stack((_ROWS + 1) * self.pitch * self.size)
        """The last stays blank, and stands in for rows outside the image."""

    def write(self) -> Source:
        function, (tall, wide) = self.function, self.node["window"]
        grid = [*self.planes, ceiling_divide(self.rows, _ROWS)]
        each = tall * self.stride + 2 * wide + sum(map(cycles_of, self.kernel.terms))
        elements = function.word(math.prod(self.planes) * self.rows * self.columns)
        function.return_if(elements < 1)
        begin, end = function.share(math.prod(grid), elements * each // self.lanes)
        blank = function.constant(self.identity, Type(self.element, 16))

        def strip(first: Integer) -> None:
            count = function.least(self.columns - first, self.strip)
            function.loop(
                0, (_ROWS + 1) * self.pitch, 16, lambda at: function.store(self.lines + at * self.size, blank)
            )

            def unit(number: Integer) -> None:
                *plane, band = coordinates(number, grid)
                top = band * _ROWS
                rows = function.least(self.rows - top, _ROWS)
                self._combine_rows(number // grid[-1], top, rows, first, count)
                self._combine_columns(plane, top, rows, first, count)

            function.return_if(function.is_cancelled())
            function.loop(begin, end, 1, unit)

        function.loop(0, self.columns, self.strip, strip)
        return function.source()

    def _cover(self, count: Integer, body: Callable[[Integer, Value | None], None]) -> None:
        """`body(first, mask)` for vectors that cover so many elements. The last overlaps rather than take a mask."""
        function, lanes = self.function, self.lanes

        def several() -> None:
            function.loop(0, count - lanes, lanes, lambda at: body(at, None))
            body(count - lanes, None)

        if not isinstance(count, int):
            with function.when(count > lanes - 1):
                several()
            with function.when((count > 0) & (count < lanes)):
                body(0, function.first_lanes(count, lanes))
        elif count >= lanes:
            several()
        elif count > 0:
            body(0, function.first_lanes(count, lanes))

    def _combined(self, values: Sequence[Value]) -> Value:
        function, dtype = self.function, self.node.dtype
        if self.node["kind"] == "sum" or dtype.kind != "f":
            name = COMBINERS[self.node["kind"]]
            return reduce(lambda left, right: operations.apply(name, [left, right], dtype, self.processor), values)
        if not self.processor.is_x86:
            return reduce(lambda left, right: function.intrinsic("maximum", left, right), values)
        # x86's instruction keeps only the first value's NaN. One comparison finds those of two others, and sets every
        # bit where it does, which is a NaN too.
        largest = reduce(lambda left, right: function.select(right > left, right, left), values)
        bits = largest.convert("bitcast", f"i{8 * self.size}")
        for number in range(1, len(values), 2):
            pair = values[number : number + 2]
            bits = bits | pair[0].compare("uno", pair[-1]).convert("sext", bits.type.element)
        return bits.convert("bitcast", self.element)

    def _combine_rows(self, plane: Integer, top: Integer, rows: Integer, first: Integer, count: Integer) -> None:
        function, node, size = self.function, self.node, self.size
        left = first * self.stride - self.beside
        start = function.greatest(left, 0)
        inside = function.least(left + (count - 1) * self.stride + self.span, self.width) - start
        image = function.buffer(self.kernel.operands[0].buffer) + (plane * self.height * self.width + start) * size
        blank, vector = self.lines + _ROWS * self.pitch * size, Type(self.element, self.lanes)

        def one_line(row: Integer) -> None:
            highest = function.word((top + row) * node["strides"][0] - self.above)
            heights = [highest + number * node["dilations"][0] for number in range(node["window"][0])]
            sources = [
                function.select(y.compare("ult", self.height), image + y * (self.width * size), blank) for y in heights
            ]
            line = self.lines + (row * self.pitch + (start - left)) * size

            def combine(at: Integer, mask: Value | None) -> None:
                addresses = [source + at * size for source in sources]
                values = [load_masked(vector, address, mask, self.identity, self.processor) for address in addresses]
                function.store(line + at * size, self._combined(values))

            self._cover(inside, combine)

        function.loop(0, rows, 1, one_line)

    def _combine_columns(
        self, plane: Sequence[Integer], top: Integer, rows: Integer, first: Integer, count: Integer
    ) -> None:
        function, kernel, stride, lanes = self.function, self.kernel, self.stride, self.lanes
        start = Point.outside(function, kernel, self.processor, lanes, self.rank - 1)
        counters = dict.fromkeys(range(self.rank, len(kernel.outer)), 0) | dict(enumerate(plane))

        def one_line(row: Integer) -> None:
            point = start.at(counters | {self.rank - 2: top + row})
            point.hoist(len(kernel.terms) - 1)

            def combine(at: Integer, mask: Value | None) -> None:
                line, values = self.lines + (row * self.pitch + at * stride) * self.size, []
                for offset in range(0, self.span, self.node["dilations"][1]):
                    # Neighbours in a window are different lanes of one load.
                    phase = offset % stride
                    loaded = function.load(Type(self.element, lanes * stride), line + (offset - phase) * self.size)
                    values.append(function.shuffle(loaded, range(phase, lanes * stride, stride)))
                here = point.at({self.rank - 1: first + at}, mask)
                here.values[kernel.anchor_term()] = self._combined(values)
                here.store()

            self._cover(count, combine)

        function.loop(0, rows, 1, one_line)


def write_pooling(kernel: Kernel, processor: Processor) -> Source:
    return _Pooling(kernel, processor).write()
