"""Elementwise kernels that read along one axis and write along another.

A square of vectors is computed the way its operands lie, turned in registers, and stored the way its result lies.
"""

import math

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, ceiling_divide, coordinates
from graphmill_engine.targets.cpu.ir import Integer, Value
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.shuffles import turned
from graphmill_engine.targets.cpu.terms import Point, cycles_of, lanes_for

_BLOCK = 64
"""The side of one unit of work, in elements."""
_SHORTEST_SIDE = 8
_AHEAD = 32
"""How many elements ahead each line is fetched. The processor does not follow so many streams by itself."""


def reading_axis(kernel: Kernel) -> int | None:
    """The axis along which a kernel's loads are contiguous, if it is of this kind."""
    last, store = len(kernel.outer) - 1, kernel.store
    if kernel.anchor is not None or kernel.inner or kernel.combine or store.position.step(last) != 1:
        return None
    if store.buffer.dtype.itemsize < 4 or any(term.op in ("lookup", "reduce") for term in kernel.terms):
        return None
    long = [axis for axis, size in enumerate(kernel.outer) if not isinstance(size, int) or size >= _SHORTEST_SIDE]
    positions = [access.position for access in kernel.reads()]
    strided = [position for position in positions if position.step(last) not in (0, 1)]
    for axis in long[:-1] if strided and last in long else ():
        if all(position.step(axis) in ((1,) if position in strided else (0, 1)) for position in positions):
            return axis
    return None


def write_transposing(kernel: Kernel, processor: Processor) -> Source:
    function, lanes = KernelFunction(), lanes_for(kernel, processor)
    along, across = reading_axis(kernel), len(kernel.outer) - 1
    assert along is not None
    reading, writing = (Point.outside(function, kernel, processor, lanes, axis) for axis in (along, across))
    shape = [function.size(size) for size in kernel.outer]
    units = [ceiling_divide(size, _BLOCK) if axis in (along, across) else size for axis, size in enumerate(shape)]
    vector, vector_bytes = reading.vector(kernel.store.buffer.dtype), lanes * kernel.store.buffer.dtype.itemsize
    square = function.stack(lanes * vector_bytes)

    def extent(axis: int, first: Integer) -> tuple[Integer, Value | None]:
        """How much of a square's side lies inside, as a count and as a mask."""
        if isinstance(size := shape[axis], int) and size % lanes == 0:
            return lanes, None
        return function.least(size - first, lanes), function.first_lanes(size - first, lanes)

    def do_square(corner: dict[int, Integer]) -> None:
        (length, read_mask), (width, write_mask) = extent(along, corner[along]), extent(across, corner[across])

        def compute(offset: Integer) -> None:
            point = reading.at(corner | {across: corner[across] + offset}, read_mask)
            for access in kernel.reads():
                point.prefetch(access, _AHEAD, lanes)
            function.store(square + offset * vector_bytes, point.term(len(kernel.terms) - 1))

        def store(offset: Integer) -> None:
            point = writing.at(corner | {along: corner[along] + offset}, write_mask)
            point.prefetch(kernel.store, _AHEAD, lanes)
            point.store(function.load(vector, square + offset * vector_bytes))

        function.loop(0, width, 1, compute)
        places = [square + number * vector_bytes for number in range(lanes)]
        for place, value in zip(places, turned([function.load(vector, at) for at in places]), strict=True):
            function.store(place, value)
        function.loop(0, length, 1, store)

    def unit(number: Integer) -> None:
        counters = dict(enumerate(coordinates(number, units)))

        def span(axis: int) -> tuple[Integer, Integer, int]:
            return counters[axis] * _BLOCK, function.least((counters[axis] + 1) * _BLOCK, shape[axis]), lanes

        def line(first: Integer) -> None:
            function.loop(*span(across), lambda other: do_square(counters | {along: first, across: other}))

        function.loop(*span(along), line)

    cycles = math.prod(shape) * (sum(map(cycles_of, kernel.terms)) + 8) // lanes
    function.loop(*function.share(math.prod(units), cycles), 1, unit)
    return function.source()
