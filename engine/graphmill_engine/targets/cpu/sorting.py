"""The kernel of `argsort`, for a whole line or for its first few.

Each element becomes an **item**: one integer, with a key that orders as the element does in its high half and the
element's place in its low half. No two are equal, so sorting the items is stable.

When few are wanted, a first pass finds the least of each of some groups. The `count`-th of those is a **bound** that
no wanted key is above, and the second pass makes items only of the few that are within it.
"""

import math
from collections.abc import Sequence

from graphmill_engine.compiler.forms import checks_of, compiled_op
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked, select
from graphmill_engine.core.movement import move_axis
from graphmill_engine.core.node import FLOAT32, FLOAT64, INT64, UINT8, DType, Node, Shape, as_node
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.frame import Argument, Header, KernelFunction, Source, ceiling_divide
from graphmill_engine.targets.cpu.ir import FLAG, POINTER, WORD, Integer, Type, Value
from graphmill_engine.targets.cpu.merging import FIRST_RUN, merge_sort
from graphmill_engine.targets.cpu.processor import Processor

SORT = compiled_op("sorted_places")
"""`argsort` along the last axis. A second operand is its workspace, if the stack may be too small."""
WORKSPACE = compiled_op("workspace")
"""Memory for another kernel to work in. Being a node, it is counted and shared like any other buffer."""

_BLOCK = 32
"""The elements that are compared with the bound at once."""
_GROUPS, _DEPTH = 16, 4
"""The first pass takes so many groups at once, and so many elements of each."""
_SLACK = _BLOCK + FIRST_RUN
_ITEMS_PER_WANTED, _EXTRA_ITEMS = 3, 128
"""Once there are so many items, all but the wanted ones are dropped."""
_STACK_ITEMS = 1024
_LONGEST_LINE = 1 << 32
"""For keys of 32 bits, whose places have as many."""
_CYCLES_PER_ITEM = 32


def _key_bits(dtype: DType) -> int:
    return 64 if dtype.itemsize == 8 else 32


def compiled_sort(node: Node) -> Node | None:
    """An `argsort` in terms of SORT, if its type has keys."""
    (x,), axis, count = node.inputs, node["axis"], node["count"]
    if x.dtype not in (FLOAT32, FLOAT64) and x.dtype.kind not in "iu":
        return None
    descending = x.op.name == ("negate" if x.dtype.kind == "f" else "invert")
    lines = move_axis(x.inputs[0] if descending else x, axis, -1)
    *outer, length = lines.shape
    checks = checks_of(node)
    if _key_bits(x.dtype) == 32 and not sizes.known_at_least(_LONGEST_LINE, length):
        if isinstance(length, int):
            return None
        fits = (length <= _LONGEST_LINE) | (as_node(sizes.product(lines.shape)) < 1)
        checks += sizes.require(fits, "Cannot sort {} elements at once: the most is {}.", length, _LONGEST_LINE)
    operands = [checked(lines, checks=checks)]
    needed = [size + _SLACK for size in (length, _ITEMS_PER_WANTED * count + _EXTRA_ITEMS)]
    if not any(isinstance(size, int) and size <= _STACK_ITEMS for size in needed):
        items = as_node(sizes.smaller(needed[0], needed[1]))
        room = select(items > _STACK_ITEMS, items, 0) * (2 * 2 * _key_bits(x.dtype) // 8)
        operands.append(WORKSPACE(operands[0], dtype=UINT8, shape=(*outer, room), alone=True, work=()))
    work: Shape = (*lines.shape, _CYCLES_PER_ITEM) if len(operands) > 1 else lines.shape
    attributes = {"axis": x.rank - 1, "length": length, "descending": descending, "work": work}
    places = SORT(*operands, dtype=INT64, shape=(*outer, count), alone=True, label="argsort", **attributes)
    return move_axis(places, -1, axis)


class _Sort:
    def __init__(self, kernel: Kernel) -> None:
        assert kernel.anchor is not None
        self.kernel, self.node, self.function = kernel, kernel.anchor, KernelFunction()
        self.dtype = self.node.inputs[0].dtype
        self.bits = _key_bits(self.dtype)
        self.key, self.item, self.item_bytes = Type(f"i{self.bits}"), Type(f"i{2 * self.bits}"), self.bits // 4
        self.last_key = (1 << self.bits - 1) - 1
        self.length, self.count = (self.function.size(size) for size in (self.node["length"], self.node.shape[-1]))

    def write(self) -> Source:
        function, kernel = self.function, self.kernel
        function.return_if(function.word(self.count) < 1)
        lines = math.prod(function.size(size) for size in kernel.outer[:-1])
        sorted_items = function.least(self.length, 3 * self.count + _GROUPS)
        begin, end = function.share(lines, lines * (self.length // 2 + sorted_items * _CYCLES_PER_ITEM))
        self.items, self.spare = self._buffers(begin)
        source, result = function.buffer(kernel.operands[0].buffer), function.buffer(kernel.store.buffer)

        def one_line(number: Value) -> None:
            line, places = source + number * self.length * self.dtype.itemsize, result + number * self.count * 8

            def put(rank: Integer) -> None:
                place = function.load(self.key, self.items + rank * self.item_bytes)  # The low half comes first.
                function.set_field(places, rank, place if self.key == WORD else place.convert("zext", "i64"))

            self._sort(self._collect(line, self._first_bound(line)))
            function.loop(0, self.count, 1, put)

        function.loop(begin, end, 1, one_line)
        return function.source()

    def _buffers(self, first_line: Value) -> tuple[Value, Value]:
        """Two of equal size. A part uses its first line's workspace for all its lines, since that is in the cache."""
        function, half = self.function, _STACK_ITEMS * self.item_bytes
        stack = function.stack(2 * half)
        if len(self.kernel.operands) == 1:
            return stack, stack + half
        room = function.word(function.size(self.node.inputs[1].shape[-1]))
        items = function.select(room > 0, function.buffer(self.kernel.operands[1].buffer) + first_line * room, stack)
        return items, items + function.select(room > 0, room // 2, half)

    def _ranked(self, line: Value, place: Integer, lanes: int = 0) -> Value:
        """Elements as floats or signed integers, of which the least are wanted first. A float's zero has no sign."""
        x = self.function.load(Type(operations.element_of(self.dtype), lanes), line + place * self.dtype.itemsize)
        if x.type.is_float:
            return 0.0 - x if self.node["descending"] else x + 0.0
        if self.dtype.itemsize < 4:
            x = x.convert("sext" if self.dtype.kind == "i" else "zext", self.key.element)
        elif self.dtype.kind == "u":
            x = x.binary("xor", ~self.last_key)
        return ~x if self.node["descending"] else x

    def _keys(self, ranked: Value) -> Value:
        if not ranked.type.is_float:
            return ranked
        bits = ranked.convert("bitcast", self.key.element)
        # The bits of a negative float count away from zero, so all but its sign are turned over.
        keys = bits.binary("xor", bits.binary("ashr", self.bits - 1).binary("lshr", 1))
        return self.function.select(ranked.compare("uno", ranked), self.last_key, keys)

    def _put_item(self, number: Integer, key: Value, place: Integer) -> None:
        address, place = self.items + number * self.item_bytes, self.function.word(place)
        high = key.convert("zext", self.item.element).binary("shl", self.bits)
        self.function.store(address, high | (place if self.item == WORD else place.convert("zext", self.item.element)))

    def _sort(self, count: Integer) -> None:
        function = self.function
        code = function.argument(Argument("code", merge_sort(2 * self.bits)))
        cancelled = function.field(function.frame, Header.CANCELLED.value, POINTER)
        function.return_if(function.call(WORD, code, self.items, self.spare, function.word(count), cancelled) > 0)

    def _last_wanted_key(self) -> Value:
        return self.function.load(self.key, self.items + (self.count * self.item_bytes - self.bits // 8))

    def _first_bound(self, line: Value) -> Value:
        function, key_bytes, step = self.function, self.bits // 8, _GROUPS * _DEPTH
        groups = ceiling_divide(2 * self.count, _GROUPS) * _GROUPS
        is_float = self.dtype.kind == "f"
        ranked = Type(operations.element_of(self.dtype)) if is_float else self.key
        vector, highest = Type(ranked.element, _GROUPS), math.inf if is_float else self.last_key

        def clear(group: Integer) -> None:
            function.store(self.spare + group * key_bytes, function.constant(highest, vector))

        def take(place: Integer, group: Value) -> Sequence[Value]:
            function.return_if(function.is_cancelled())
            least = function.constant(highest, vector)
            parts = [self._ranked(line, place + offset, _GROUPS) for offset in range(0, step, _GROUPS)]
            for part in *parts, function.load(vector, self.spare + group * key_bytes):
                least = function.select(part < least, part, least)
            function.store(self.spare + group * key_bytes, least)
            return [function.select(group + _GROUPS < groups, group + _GROUPS, 0)]

        def make_item(group: Integer) -> None:
            least = function.load(ranked, self.spare + group * key_bytes)
            # A group of nothing but NaN still has the infinity that it started with.
            self._put_item(group, function.select(least < highest, self._keys(least), self.last_key), group)

        def find(_: Value) -> Sequence[Value]:
            function.loop(0, groups, _GROUPS, clear)
            function.loop(0, self.length - self.length % step, step, take, [function.word(0)])
            function.loop(0, groups, 1, make_item)
            self._sort(groups)
            return [self._last_wanted_key()]

        pays = function.word(groups * _DEPTH).compare("sle", self.length)
        return function.maybe(pays, find, [function.constant(self.last_key, self.key)])[0]

    def _collect(self, line: Value, bound: Value) -> Value:
        """Make items of the elements within the bound, and say how many there are. That is at least `count`."""
        function = self.function

        def drop_the_rest(held: Value, bound: Value) -> Sequence[Value]:
            self._sort(held)
            # From here on an equal key comes too late to be wanted.
            return [function.word(self.count), function.intrinsic("ssub.sat", self._last_wanted_key(), 1)]

        def block(start: Integer, held: Value, bound: Value) -> Sequence[Value]:
            function.return_if(function.is_cancelled())
            within = self._keys(self._ranked(line, start, _BLOCK)).compare("sle", function.splat(bound, _BLOCK))

            def take_lowest(lanes: Value, held: Value) -> tuple[Value, Sequence[Value]]:
                place = function.call(WORD, "llvm.cttz.i64", lanes, function.constant(1, FLAG)) + start
                self._put_item(held, self._keys(self._ranked(line, place)), place)
                others = lanes & (lanes - 1)
                return others.compare("ne", 0), [others, held + 1]

            def take_all(held: Value, bound: Value) -> Sequence[Value]:
                lanes = function.emit(Type(f"i{_BLOCK}"), f"bitcast {within} to i{_BLOCK}").convert("zext", "i64")
                _, held = function.repeat(take_lowest, [lanes, held])
                is_full = held.compare("sge", _ITEMS_PER_WANTED * self.count + _EXTRA_ITEMS)
                return function.maybe(is_full, drop_the_rest, [held, bound])

            return function.maybe(function.any_lane(within), take_all, [held, bound])

        def single(place: Integer, held: Value) -> Sequence[Value]:
            self._put_item(held, key := self._keys(self._ranked(line, place)), place)
            return [held + key.compare("sle", bound).convert("zext", "i64")]

        whole = self.length - self.length % _BLOCK
        held, bound = function.loop(0, whole, _BLOCK, block, [function.word(0), bound])
        return function.loop(whole, self.length, 1, single, [held])[0]


def write_sort(kernel: Kernel, processor: Processor) -> Source:
    return _Sort(kernel).write()


def write_workspace(kernel: Kernel, processor: Processor) -> Source:
    function = KernelFunction()
    function.buffer(kernel.store.buffer)  # Naming it starts its life.
    return function.source()
