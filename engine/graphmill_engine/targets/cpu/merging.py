"""A merge sort of signed integers in native code. Its comparisons choose values, so none is a branch to mispredict."""

from collections.abc import Sequence
from functools import cache

from graphmill_engine.targets.cpu.ir import POINTER, WORD, Function, Type, Value

FIRST_RUN = 8
"""Runs of this length are sorted in registers. Both buffers need room for this many items beyond the last."""
_NETWORK = (
    *((0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),  # Each half is sorted,
    *((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),  # and Batcher's odd-even merge follows.
)
_STEPS_BETWEEN_CHECKS = 1 << 16


class _Sorter:
    """Positions and lengths count bytes."""

    def __init__(self, bits: int) -> None:
        self.function = Function(POINTER, POINTER, WORD, POINTER)
        self.item, self.size, self.largest = Type(f"i{bits}"), bits // 8, (1 << bits - 1) - 1

    def write(self) -> str:
        function, run = self.function, FIRST_RUN * self.size
        items, spare, count, _ = function.parameters
        length = count * self.size
        # Each level of merging moves the items to the other buffer, and the last must end in `items`.
        levels = 64 - function.call(WORD, "llvm.ctlz.i64", (count - 1) // FIRST_RUN, function.constant(0, Type("i1")))
        is_odd = (levels & 1).compare("ne", 0)
        first, second = function.select(is_odd, spare, items), function.select(is_odd, items, spare)
        for number in range(FIRST_RUN - 1):
            function.store(items + length + number * self.size, function.constant(self.largest, self.item))
        function.loop(0, length, run, lambda start: self._sort_run(items + start, first + start))

        def level(_: Value, width: Value, source: Value, target: Value) -> Sequence[Value]:
            def pair(start: Value) -> tuple[Value, Sequence[Value]]:
                middle, end = (function.word(function.least(start + width * runs, length)) for runs in (1, 2))
                self._merge(source, target, start, middle, end)
                return end < length, [end]

            function.repeat(pair, [function.word(0)])
            return [width * 2, target, source]

        function.loop(0, levels, 1, level, [function.word(run), first, second])
        return function.finish()

    def _leave_if_cancelled(self) -> None:
        self.function.return_if(self.function.shared_word(self.function.parameters[3]).compare("ne", 0), 1)

    def _sort_run(self, source: Value, target: Value) -> None:
        function = self.function
        self._leave_if_cancelled()
        values = [function.load(self.item, source + number * self.size) for number in range(FIRST_RUN)]
        for low, high in _NETWORK:
            one, other = values[low], values[high]
            in_order = one < other
            values[low], values[high] = function.select(in_order, one, other), function.select(in_order, other, one)
        for number, value in enumerate(values):
            function.store(target + number * self.size, value)

    def _merge(self, source: Value, target: Value, start: Value, middle: Value, end: Value) -> None:
        """From both ends at once, which gives the processor two chains of work that do not wait for each other."""
        function, size = self.function, self.size

        def step(_: Value, left: Value, left_end: Value, right: Value, right_end: Value) -> Sequence[Value]:
            one, other = function.load(self.item, source + left), function.load(self.item, source + right)
            from_right = other < one
            function.store(target + (left + right - middle), function.select(from_right, other, one))
            moved = from_right.convert("zext", "i64") * size
            one, other = (function.load(self.item, source + (at - size)) for at in (left_end, right_end))
            from_left = other < one
            function.store(target + (left_end + right_end - middle - size), function.select(from_left, one, other))
            retreated = from_left.convert("zext", "i64") * size
            return [left + size - moved, left_end - retreated, right + moved, right_end - size + retreated]

        def stretch(*bounds: Value) -> tuple[Value, Sequence[Value]]:
            # In as many steps as the shorter run has items, neither end can leave a run.
            self._leave_if_cancelled()
            shorter = function.least(bounds[1] - bounds[0], bounds[3] - bounds[2])
            found = function.loop(0, function.least(shorter, _STEPS_BETWEEN_CHECKS * size), size, step, bounds)
            return (found[0] < found[1]) & (found[2] < found[3]), found

        left, left_end, right, right_end = function.repeat(stretch, [start, middle, middle, end])
        rest = source + function.select(left < left_end, left, right)
        place = target + (left + right - middle)
        remaining = (left_end - left) + (right_end - right)
        function.loop(0, remaining, size, lambda at: function.store(place + at, function.load(self.item, rest + at)))


@cache
def merge_sort(bits: int) -> str:
    """`(items, spare buffer, count, address of the word that cancels)` sorts one or more distinct items in place.

    It returns 1 if it was cancelled, and the items are then in no useful state.
    """
    return _Sorter(bits).write()
