"""A kernel's terms at one point of its loops, a vector at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any

from graphmill_engine.compiler.kernels import Access, Index, Kernel, Term
from graphmill_engine.core.node import BOOL, FLOAT64, DType, Size
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.frame import Header, KernelFunction
from graphmill_engine.targets.cpu.ir import CACHE_LINE, Integer, Type, Value
from graphmill_engine.targets.cpu.masking import load_masked
from graphmill_engine.targets.cpu.processor import Processor

_CYCLES = {"load": 1, "literal": 0, "divide": 5, "sqrt": 8, "exp": 10, "tanh": 18, "erf": 18, "log": 20}
_GIVEN = ("reduce", "anchor", "score")
"""The terms whose values the kernel's own loops supply."""


def cycles_of(term: Term) -> int:
    """Roughly what a vector of it costs."""
    return _CYCLES.get(term.op, 1)


def lanes_for(kernel: Kernel, processor: Processor) -> int:
    return processor.vector_bytes // (8 if any(term.dtype == FLOAT64 for term in kernel.terms) else 4)


@dataclass
class Point:
    """A place in the loops. Every term is a vector there, whose lanes follow the loop axis `axis`.

    `values` holds the terms written so far. A point made from another starts with its values, so whatever was
    asked for outside a loop is not computed again inside it.
    """

    function: KernelFunction
    kernel: Kernel
    processor: Processor
    lanes: int
    axis: int | None
    varying: list[frozenset[int]]
    counters: Mapping[int, Integer] = field(default_factory=dict)
    mask: Value | None = None
    values: dict[int, Value] = field(default_factory=dict)
    masked_to: int | None = None
    """How many lanes the mask leaves, if that is known."""

    @classmethod
    def outside(
        cls, function: KernelFunction, kernel: Kernel, processor: Processor, lanes: int, axis: int | None
    ) -> Point:
        return cls(function, kernel, processor, lanes, axis, kernel.axes_of_terms())

    def at(self, counters: Mapping[int, Integer], mask: Value | None = None) -> Point:
        kept = self.mask if mask is None else mask
        return replace(self, counters={**self.counters, **counters}, mask=kept, values=dict(self.values))

    def vector(self, dtype: DType) -> Type:
        return Type(operations.element_of(dtype), self.lanes)

    def hoist(self, number: int) -> None:
        """Write all that a term needs and that can be known at this point already."""
        pending, seen = [number], set()
        while pending:
            if (current := pending.pop()) in seen or current in self.values:
                continue
            seen.add(current)
            term = self.kernel.terms[current]
            if term.op in _GIVEN:
                continue
            if self.varying[current] <= self.counters.keys() and self._is_ready(current):
                self.term(current)
            else:
                pending += term.needs()

    def _is_ready(self, number: int) -> bool:
        """Whether every reduction that a term needs has been done."""
        needed = {number}
        for current in range(number, -1, -1):
            if current in needed and current not in self.values:
                if self.kernel.terms[current].op in _GIVEN:
                    return False
                needed.update(self.kernel.terms[current].needs())
        return True

    def term(self, number: int) -> Value:
        if number not in self.values:
            self.values[number] = self._write(self.kernel.terms[number])
        return self.values[number]

    def _write(self, term: Term) -> Value:
        if term.op == "literal":
            return self.function.constant(operations.as_element(term.detail, term.dtype), self.vector(term.dtype))
        if term.op == "load":
            return self.load(term.detail)
        if term.op == "index":
            return self._each_lane(term.detail)
        operands = [self.term(operand) for operand in term.operands]
        if term.op == "lookup":
            return self._checked(operands[0], self.function.size(term.detail), term.operands[0])
        dtype = self.kernel.terms[term.operands[-1]].dtype
        if term.op == "cast":
            return operations.convert(operands[0], dtype, term.dtype)
        return operations.apply(term.op, operands, dtype, self.processor)

    def _checked(self, index: Value, size: Integer, operand: int) -> Value:
        function = self.function
        if self.axis not in self.varying[operand]:
            first = function.lane(index, 0)
            bad = first.compare("uge", size)
            with function.when(bad):
                self._report(first, size)
            return function.splat(function.select(bad, 0, first), self.lanes)
        bad = index.compare("uge", self._splat(size))
        counted = bad if self.mask is None else bad & self.mask
        with function.when(function.any_lane(counted)):
            worst = function.select(counted, index, 0)
            self._report(function.call(Type("i64"), f"llvm.vector.reduce.umax.{index.type.suffix}", worst), size)
        return function.select(bad, 0, index)

    def _report(self, index: Value, size: Integer) -> None:
        function = self.function
        for word, value in (Header.BAD_INDEX, index), (Header.AXIS_SIZE, size), (Header.FAILED_SLOTS, function.slots):
            function.set_field(function.frame, word.value, value)

    def _splat(self, number: Integer) -> Value:
        return self.function.splat(self.function.word(number), self.lanes)

    def _is_scattered(self, variable: int) -> bool:
        return variable < 0 and self.axis in self.varying[~variable]

    def _varies(self, index: Index) -> bool:
        return any(variable == self.axis or self._is_scattered(variable) for variable, _ in index.steps)

    def offset(self, index: Index) -> Integer:
        """An index in the first lane, leaving out lookups that differ between lanes."""
        function, total = self.function, self.function.size(index.offset)
        # The vector's own axis comes last, so that the rest can be hoisted out of its loop.
        for variable, step in sorted(index.steps, key=lambda pair: pair[0] == self.axis):
            if not self._is_scattered(variable):
                counter = self.counters[variable] if variable >= 0 else function.lane(self.term(~variable), 0)
                total = total + counter * function.size(step)
        return total

    def _each_lane(self, index: Index) -> Value:
        total = self._splat(self.offset(index))
        for variable, step in index.steps:
            if variable == self.axis or self._is_scattered(variable):
                counter = self.function.lane_numbers(self.lanes) if variable >= 0 else self.term(~variable)
                total = total + counter * (step if isinstance(step, int) else self._splat(self.function.size(step)))
        return total

    def address(self, access: Access) -> Value:
        """One address if the lanes are neighbours in memory or all alike, else a vector of them."""
        if self._spacing(access.position) in (0, 1):
            return self._first_address(access)
        return self.function.buffer(access.buffer) + self._each_lane(access.position) * access.buffer.dtype.itemsize

    def _first_address(self, access: Access) -> Value:
        return self.function.buffer(access.buffer) + self.offset(access.position) * access.buffer.dtype.itemsize

    def _spacing(self, position: Index) -> Size | None:
        """How many elements lie from one lane's to the next; None if a lookup scatters them."""
        if any(self._is_scattered(variable) for variable, _ in position.steps):
            return None
        return 0 if self.axis is None else position.step(self.axis)

    def _strided(self, access: Access) -> list[Value]:
        """Each lane's address, if they are evenly spaced. One access for each beats the processors' own gathers."""
        step, count = self._spacing(access.position), self.lanes if self.mask is None else self.masked_to
        if step is None or step in (0, 1) or count is None:
            return []
        first, size = self._first_address(access), access.buffer.dtype.itemsize
        return [first + self.function.size(step) * (lane * size) for lane in range(count)]

    def load(self, access: Access) -> Value:
        function, dtype = self.function, access.buffer.dtype
        stored = Type("i8" if dtype == BOOL else operations.element_of(dtype), self.lanes)
        fill = operations.as_element(access.fill, dtype)
        inside, lanes_inside = [], []
        for index, size in access.guards:
            if self._varies(index):
                lanes_inside.append(self._each_lane(index).compare("ult", self._splat(function.size(size))))
            else:
                inside.append(function.word(self.offset(index)).compare("ult", function.size(size)))
        if not self._varies(access.position) and not lanes_inside:
            address = self._or_frame(inside, self.address(access))
            value = function.splat(function.load(Type(stored.element), address), self.lanes)
        elif not access.guards and (addresses := self._strided(access)):
            value = function.joined([function.load(Type(stored.element), at) for at in addresses], self.lanes)
        elif self._spacing(access.position) == 2:
            # As in a pooling with stride 2. One masked load of twice the width is far cheaper than a gather.
            lanes, masks = range(self.lanes), lanes_inside + ([] if self.mask is None else [self.mask])
            masks += [function.splat(condition, self.lanes) for condition in inside]
            wanted, none = _all(masks), function.constant(0, Type("i1", self.lanes))
            spread = function.shuffle(wanted or ~none, [n for lane in lanes for n in (lane, self.lanes)], none)
            double = Type(stored.element, 2 * self.lanes)
            wide = load_masked(double, self._first_address(access), spread, fill, self.processor)
            value, inside = function.shuffle(wide, [2 * lane for lane in lanes]), []
        else:
            address = self.address(access)
            if not self._varies(access.position):
                address = function.splat(address, self.lanes)
            if address.type.lanes:
                lanes_inside += [function.splat(condition, self.lanes) for condition in inside]
                inside = []
            masks = lanes_inside + ([] if self.mask is None else [self.mask])
            value = load_masked(stored, self._or_frame(inside, address), _all(masks), fill, self.processor)
        if inside:
            value = function.select(reduce(and_, inside), value, fill)
        return value.compare("ne", 0) if dtype == BOOL else value

    def prefetch(self, access: Access, ahead: Integer, count: int) -> None:
        """Ask for `count` elements, from `ahead` past this point's, if they are contiguous and need no lookup."""
        position, size = access.position, access.buffer.dtype.itemsize
        if self.axis is None or position.step(self.axis) != 1 or any(variable < 0 for variable, _ in position.steps):
            return
        first = self.address(access) + ahead * size
        for offset in range(0, count * size, CACHE_LINE):
            self.function.prefetch(first + offset)

    def _or_frame(self, inside: list[Value], address: Value) -> Value:
        return self.function.select(reduce(and_, inside), address, self.function.frame) if inside else address

    def store(self, value: Value | None = None) -> None:
        """Store the kernel's last term."""
        kernel, function, access = self.kernel, self.function, self.kernel.store
        value = self.term(len(kernel.terms) - 1) if value is None else value
        if kernel.combine not in (None, "replace"):
            assert kernel.combine
            value = operations.apply(kernel.combine, [self.load(access), value], access.buffer.dtype, self.processor)
        if access.buffer.dtype == BOOL:
            value = value.convert("zext", "i8")
        if addresses := self._strided(access):
            for lane, address in enumerate(addresses):
                function.store(address, function.lane(value, lane))
        elif self._varies(access.position):
            function.store(self.address(access), value, self.mask)
        else:
            function.store(self.address(access), function.lane(value, 0))

    def along(self, start: Integer, stop: Integer, body: Any, carried: Any = (), *, whole: bool = False) -> Any:
        """Loop `carried = body(point, *carried)` over a range of the vector axis; the last point may be masked.

        `whole` promises that the range is a multiple of the lanes.
        """
        function, lanes, axis = self.function, self.lanes, self.axis
        assert axis is not None
        full = stop if whole or lanes == 1 else stop - (stop - start) % lanes
        carried = function.loop(start, full, lanes, lambda at, *values: body(self.at({axis: at}), *values), carried)

        def tail(*values: Value) -> Any:
            last = self.at({axis: full}, function.first_lanes(left := stop - full, lanes))
            last.masked_to = left if isinstance(left, int) else None
            return body(last, *values)

        if full is stop:
            return carried
        if isinstance(full, int) and isinstance(stop, int):
            return tail(*carried) if full < stop else carried
        return function.maybe(function.word(full) < stop, tail, carried)


def _all(masks: list[Value]) -> Value | None:
    return reduce(and_, masks) if masks else None
