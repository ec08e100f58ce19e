"""A small writer of LLVM IR text.

No IR pass runs on what it writes, which keeps compilation quick: the generators do their own hoisting and
unrolling, and loops are written with their phi nodes.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

FUNCTION_NAME = "kernel"
_FLOATS = {"half": "f16", "float": "f32", "double": "f64", "bfloat": "bf16"}


class Type(NamedTuple):
    """A scalar, or with `lanes` a vector."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells it."""
        return (f"v{self.lanes}" if self.lanes else "") + {**_FLOATS, "ptr": "p0"}.get(self.element, self.element)

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


WORD, POINTER, FLAG, VOID = Type("i64"), Type("ptr"), Type("i1"), Type("void")
WORD_BYTES, CACHE_LINE = 8, 64


class Value:
    """An SSA value. A Python number beside it becomes a constant of its type; adding to a pointer counts bytes.

    Integer division is unsigned, and comparison signed.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def binary(self, instruction: str, other: Any, *, swap: bool = False) -> Value:
        left, right = self, self.function.constant(other, self.type)
        if swap:
            left, right = right, left
        return self.function.emit(self.type, f"{instruction} {left}, {right.name}")

    def compare(self, predicate: str, other: Any) -> Value:
        instruction = "fcmp" if self.type.is_float else "icmp"
        right = self.function.constant(other, self.type)
        return self.function.emit(self.type.of("i1"), f"{instruction} {predicate} {self}, {right.name}")

    def convert(self, instruction: str, element: str) -> Value:
        return self.function.emit(self.type.of(element), f"{instruction} {self} to {self.type.of(element)}")

    def _is_neutral(self, other: Any, neutral: int) -> bool:
        return type(other) is int and other == neutral and not self.type.is_float

    def __add__(self, other: Any) -> Value:
        if self._is_neutral(other, 0):
            return self
        if self.type == POINTER:
            offset = self.function.constant(other, WORD)
            return self.function.emit(offset.type.of("ptr"), f"getelementptr i8, {self}, {offset}")
        return self.binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Any) -> Value:
        return self if self._is_neutral(other, 0) else self.binary("fsub" if self.type.is_float else "sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.binary("fsub" if self.type.is_float else "sub", other, swap=True)

    def __mul__(self, other: Any) -> Value:
        return self if self._is_neutral(other, 1) else self.binary("fmul" if self.type.is_float else "mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Value:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Any) -> Value:
        return self if self._is_neutral(other, 1) else self.binary("udiv", other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self.binary("udiv", other, swap=True)

    def __mod__(self, other: Any) -> Value:
        return self.binary("urem", other)

    def __rmod__(self, other: Any) -> Value:
        return self.binary("urem", other, swap=True)

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __and__(self, other: Any) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Value:
        return self.binary("or", other)

    def __invert__(self) -> Value:
        return self.binary("xor", -1)

    def __lt__(self, other: Any) -> Value:
        return self.compare("olt" if self.type.is_float else "slt", other)

    def __gt__(self, other: Any) -> Value:
        return self.compare("ogt" if self.type.is_float else "sgt", other)


Integer: TypeAlias = int | Value


class Function:
    """One function, written from top to bottom. It returns a word."""

    def __init__(self, *parameters: Type) -> None:
        self.parameters = [Value(self, type, f"%p{number}") for number, type in enumerate(parameters)]
        self._entry: list[str] = []
        self._lines = ["br label %start", "start:"]
        self._block = "start"
        self._declarations: dict[str, None] = {}
        self._count = 0

    def finish(self, result: Integer = 0) -> str:
        header = f"define i64 @{FUNCTION_NAME}({', '.join(map(str, self.parameters))}) #0 {{"
        # Without the first attribute LLVM splits 512-bit vectors in two on Intel processors.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "no-builtins" }'
        ending = [f"ret {self.constant(result, WORD)}", "}", *self._declarations, attributes]
        return "\n".join([header, *self._entry, *self._lines, *ending])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, type: Type, text: str) -> Value:
        name = "" if type is VOID else self._fresh("%v")
        self._lines.append(f"{name} = {text}" if name else text)
        return Value(self, type, name)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write straight-line code at the function's start, where all the rest can use it."""
        lines, self._lines = self._lines, self._entry
        try:
            yield
        finally:
            self._lines = lines

    def constant(self, number: Any, type: Type) -> Value:
        if isinstance(number, Value):
            return number
        if type.is_float:
            rounded = ctypes.c_float(number).value if type.element == "float" else float(number)
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            half = 1 << int(type.element[1:]) - 1
            text = str((int(number) + half) % (2 * half) - half)
        return Value(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def word(self, number: Integer) -> Value:
        return self.constant(number, WORD)

    def call(self, type: Type, callee: str | Value, *arguments: Value) -> Value:
        if isinstance(callee, str):
            self._declarations[f"declare {type} @{callee}({', '.join(str(x.type) for x in arguments)})"] = None
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return self.emit(type, f"call {type} {name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, first: Value, *rest: Any) -> Value:
        """An intrinsic whose operands and result have one type."""
        operands = [self.constant(operand, first.type) for operand in rest]
        return self.call(first.type, f"llvm.{name}.{first.type.suffix}", first, *operands)

    def fma(self, left: Value, right: Any, addend: Any) -> Value:
        return self.intrinsic("fmuladd", left, right, addend)

    def least(self, left: Integer, right: Integer) -> Integer:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.intrinsic("smin", self.word(left), right)

    def greatest(self, left: Integer, right: Integer) -> Integer:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return self.intrinsic("smax", self.word(left), right)

    def select(self, condition: Value, yes: Any, no: Any) -> Value:
        type = next((side.type for side in (yes, no) if isinstance(side, Value)), WORD)
        return self.emit(type, f"select {condition}, {self.constant(yes, type)}, {self.constant(no, type)}")

    def shuffle(self, vector: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The chosen lanes. Those of `second` are numbered after the vector's own."""
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        operands = f"{vector}, {second or f'{vector.type} poison'}, <{len(lanes)} x i32> <{mask}>"
        return self.emit(Type(vector.type.element, len(lanes)), f"shufflevector {operands}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        type = Type(scalar.type.element, lanes)
        return self.shuffle(self.emit(type, f"insertelement {type} poison, {scalar}, i32 0"), [0] * lanes)

    def lane(self, vector: Value, number: int) -> Value:
        return self.emit(Type(vector.type.element), f"extractelement {vector}, i32 {number}")

    def joined(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector that starts with these, and has zeros in its other lanes."""
        vector = self.constant(0, Type(scalars[0].type.element, lanes))
        for number, scalar in enumerate(scalars):
            vector = self.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {number}")
        return vector

    def any_lane(self, mask: Value) -> Value:
        return self.call(FLAG, f"llvm.vector.reduce.or.{mask.type.suffix}", mask)

    def lane_numbers(self, lanes: int, element: str = "i64") -> Value:
        return Value(self, Type(element, lanes), "<" + ", ".join(f"{element} {lane}" for lane in range(lanes)) + ">")

    def first_lanes(self, count: Integer, lanes: int) -> Value:
        """A mask of the lanes below `count`, which may be any size."""
        narrow = self.word(self.least(count, lanes)).convert("trunc", "i32")
        return self.lane_numbers(lanes, "i32") < self.splat(narrow, lanes)

    def stack(self, size: int) -> Value:
        with self.at_entry():
            return self.emit(POINTER, f"alloca i8, i32 {size}, align 64")

    def load(self, type: Type, address: Value, mask: Value | None = None, fill: Any = 0) -> Value:
        """A vector of addresses gathers. Lanes outside the mask are not read, and hold `fill`.

        Any mask but `first_lanes` of a single register must go through `masking.load_masked`.
        """
        if mask is None and not address.type.lanes:
            return self.emit(type, f"load {type}, {address}, align 1")
        name = f"llvm.masked.{'gather' if address.type.lanes else 'load'}.{type.suffix}.{address.type.suffix}"
        return self.call(type, name, address, *self._masking(mask, type), self.constant(fill, type))

    def store(self, address: Value, value: Integer, mask: Value | None = None) -> None:
        value = self.word(value)
        if mask is None and not address.type.lanes:
            self.emit(VOID, f"store {value}, {address}, align 1")
            return
        name = f"llvm.masked.{'scatter' if address.type.lanes else 'store'}.{value.type.suffix}.{address.type.suffix}"
        self.call(VOID, name, value, address, *self._masking(mask, value.type))

    def _masking(self, mask: Value | None, type: Type) -> tuple[Value, Value]:
        return self.constant(1, Type("i32")), self.constant(1, type.of("i1")) if mask is None else mask

    def field(self, base: Value, number: Integer, type: Type = WORD) -> Value:
        """An element of an array of words or pointers."""
        return self.load(type, base + number * WORD_BYTES)

    def set_field(self, base: Value, number: Integer, value: Integer) -> None:
        self.store(base + number * WORD_BYTES, value)

    def shared_word(self, address: Value, ordering: str = "monotonic") -> Value:
        """A word that another thread may be changing."""
        return self.emit(WORD, f"load atomic i64, {address} {ordering}, align 8")

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. Any address is allowed."""
        self.call(VOID, "llvm.prefetch.p0", address, *(self.constant(number, Type("i32")) for number in (0, 2, 1)))

    def _label(self, name: str) -> None:
        self._lines.append(f"{name}:")
        self._block = name

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        yes, done = self._fresh("b"), self._fresh("b")
        self.emit(VOID, f"br {condition}, label %{yes}, label %{done}")
        self._label(yes)
        yield
        self.emit(VOID, f"br label %{done}")
        self._label(done)

    def return_if(self, condition: Value, result: Integer = 0) -> None:
        leave, stay = self._fresh("b"), self._fresh("b")
        self.emit(VOID, f"br {condition}, label %{leave}, label %{stay}")
        self._label(leave)
        self.emit(VOID, f"ret {self.word(result)}")
        self._label(stay)

    def maybe(self, condition: Value, body: Callable[..., Any], carried: Sequence[Value] = ()) -> Sequence[Value]:
        """`body(*carried)` if the condition holds, else `carried`."""
        skipping = self._block
        with self.when(condition):
            changed = body(*carried) or ()
            running = self._block
        return [
            self.emit(old.type, f"phi {old.type} [{old.name}, %{skipping}], [{new.name}, %{running}]")
            for old, new in zip(carried, changed, strict=True)
        ]

    def repeat(self, body: Callable[..., tuple[Value, Sequence[Value]]], carried: Sequence[Value]) -> Sequence[Value]:
        """A loop that runs at least once. `body(*carried)` returns whether to go on, and the new values."""
        head, done, before = self._fresh("b"), self._fresh("b"), self._block
        self.emit(VOID, f"br label %{head}")
        self._label(head)
        position = len(self._lines)
        again, changed = body(*[self.emit(value.type, "") for value in carried])
        for line, (old, new) in enumerate(zip(carried, changed, strict=True), position):
            self._lines[line] += f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{self._block}]"
        self.emit(VOID, f"br {again}, label %{head}, label %{done}")
        self._label(done)
        return changed

    def loop(
        self, start: Integer, stop: Integer, step: int, body: Callable[..., Any], carried: Sequence[Value] = ()
    ) -> Sequence[Value]:
        """`for index in range(start, stop, step): carried = body(index, *carried)`."""

        def once(index: Value, *values: Value) -> tuple[Value, Sequence[Value]]:
            changed = body(index, *values)
            following = index + step
            return following < stop, [following, *(changed if carried else ())]

        def run(*values: Value) -> Sequence[Value]:
            return self.repeat(once, [self.word(start), *values])[1:]

        if not (isinstance(start, int) and isinstance(stop, int)):
            return self.maybe(self.word(start) < stop, run, carried)
        if stop - start > step:
            return run(*carried)
        changed = body(start, *carried) if start < stop else carried
        return changed if carried else ()
