"""The kernel of `cumulative_sum`. Each line is added up in order, so the bits are numpy's.

ONNX's `reverse` and `exclusive` arrive as flips and a shift around the sum. The kernel does those on its way.
"""

import math
from collections.abc import Sequence

from graphmill_engine.compiler.forms import compiled_op
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.movement import PAD, SLICE, pad_axis, slice_axis
from graphmill_engine.core.node import FLOAT32, FLOAT64, Node
from graphmill_engine.core.reductions import flip
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import Integer, Type, Value
from graphmill_engine.targets.cpu.processor import Processor

RUNNING_SUM = compiled_op("running_sum")

_LINES_AT_ONCE = 4
"""Each addition waits for the one before, so neighbouring lines take turns."""
_STRIP_BYTES = 8192
_CHUNK = 1 << 16


def _unflipped(x: Node, axis: int) -> Node | None:
    return x.inputs[0] if x.op is SLICE and x is flip(x.inputs[0], axis) else None


def _unshifted(x: Node, axis: int) -> Node | None:
    """The value of which `x` has each element one place later, after a zero."""
    if x.op is not SLICE or x.inputs[0].op is not PAD:
        return None
    (source,) = x.inputs[0].inputs
    return source if x is slice_axis(pad_axis(source, axis, 1, 0), axis, 0, source.shape[axis]) else None


def compiled_running_sum(node: Node) -> Node | None:
    """A `cumulative_sum` in terms of RUNNING_SUM, if that has its type."""
    (x,), axis = node.inputs, node["axis"]
    if x.dtype not in (FLOAT32, FLOAT64) and x.dtype.kind not in "iu":
        return None
    if exclusive := (source := _unshifted(x, axis)) is not None:
        x = source
    if reverse := (source := _unflipped(x, axis)) is not None:
        x = source
    assert x is not None
    attributes = {"axis": axis, "exclusive": exclusive, "reverse": reverse, "label": "cumulative_sum"}
    sums = RUNNING_SUM(x, dtype=x.dtype, shape=x.shape, alone=True, **attributes)
    return flip(sums, axis) if reverse else sums


def without_flips(node: Node) -> Node | None:
    """A running sum that has been flipped twice."""
    once = node.inputs[0]
    if once.op is not SLICE or (sums := once.inputs[0]).op is not RUNNING_SUM:
        return None
    return sums if node is flip(flip(sums, sums["axis"]), sums["axis"]) else None


class _RunningSum:
    """The operand is taken as (lines, length, width), and summed along the middle."""

    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        assert kernel.anchor is not None
        self.node, self.function = node, function = kernel.anchor, KernelFunction()
        shape, axis = [function.size(size) for size in node.shape], node["axis"]
        self.lines, self.length, self.width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.source, self.result = function.buffer(kernel.operands[0].buffer), function.buffer(kernel.store.buffer)
        self.element, self.size = operations.element_of(node.dtype), node.dtype.itemsize
        self.lanes = processor.vector_bytes // self.size

    def write(self) -> Source:
        function = self.function
        elements = function.word(self.lines * self.length * self.width)
        function.return_if(elements < 1)
        if not isinstance(self.width, int):
            with function.when(self.width < 2):
                self._along_lines(elements)
            with function.when(self.width > 1):
                self._across_strips(elements)
        elif self.width == 1:
            self._along_lines(elements)
        else:
            self._across_strips(elements)
        return function.source()

    def _zero(self, lanes: int) -> Value:
        """Adding a float to -0 changes no bit of it."""
        return self.function.constant(0 if self.node["exclusive"] else -0.0, Type(self.element, lanes))

    def _place(self, step: Integer) -> Integer:
        return self.length - 1 - step if self.node["reverse"] else step

    def _add(self, total: Value, position: Integer, mask: Value | None = None) -> Value:
        """Take in the element at a position, and store its result."""
        added = total + self.function.load(total.type, self.source + position * self.size, mask)
        self.function.store(self.result + position * self.size, total if self.node["exclusive"] else added, mask)
        return added

    def _along_lines(self, elements: Value) -> None:
        function = self.function

        def add_up(first: Integer, count: int) -> None:
            starts = [(first + number) * self.length for number in range(count)]

            def step(number: Integer, *totals: Value) -> Sequence[Value]:
                place = self._place(number)
                return [self._add(total, start + place) for start, total in zip(starts, totals, strict=True)]

            def chunk(start: Integer, *totals: Value) -> Sequence[Value]:
                function.return_if(function.is_cancelled())
                return function.loop(start, function.least(start + _CHUNK, self.length), 1, step, totals)

            function.loop(0, self.length, _CHUNK, chunk, [self._zero(0)] * count)

        begin, end = function.share(self.lines, 2 * elements)
        rest = end - (end - begin) % _LINES_AT_ONCE
        function.loop(begin, rest, _LINES_AT_ONCE, lambda first: add_up(first, _LINES_AT_ONCE))
        function.loop(rest, end, 1, lambda first: add_up(first, 1))

    def _across_strips(self, elements: Value) -> None:
        """Each lane has a sum of its own. Those of one strip of the width are kept on the stack."""
        function, lanes, strip = self.function, self.lanes, _STRIP_BYTES // self.size
        totals, vector = function.stack(_STRIP_BYTES), Type(self.element, lanes)
        strips = ceiling_divide(self.width, strip)

        def unit(number: Integer) -> None:
            line, which = coordinates(number, [self.lines, strips])
            count = function.word(function.least(self.width - which * strip, strip))
            whole = count - count % lanes
            last_lanes = function.first_lanes(count - whole, lanes)

            def row(step: Integer) -> None:
                function.return_if(function.is_cancelled())
                start = (line * self.length + self._place(step)) * self.width + which * strip

                def add(column: Integer, mask: Value | None = None) -> None:
                    address = totals + column * self.size
                    function.store(address, self._add(function.load(vector, address), start + column, mask))

                function.loop(0, whole, lanes, add)
                with function.when(whole < count):
                    add(whole, last_lanes)

            function.loop(0, count, lanes, lambda at: function.store(totals + at * self.size, self._zero(lanes)))
            function.loop(0, self.length, 1, row)

        function.loop(*function.share(self.lines * strips, elements * 4 // lanes), 1, unit)


def write_running_sum(kernel: Kernel, processor: Processor) -> Source:
    return _RunningSum(kernel, processor).write()
