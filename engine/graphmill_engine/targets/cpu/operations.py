"""The elementwise ops as vector instructions, with numpy's results for every operand."""

import re
from collections.abc import Sequence

import numpy as np

from graphmill_engine.core.node import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, Node
from graphmill_engine.targets.cpu.ir import Type, Value
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.transcendentals import FLOAT32_FUNCTIONS, LARGEST_ANGLE, sine

HALVES = (FLOAT16, BFLOAT16)
_INTRINSICS = {"absolute": "fabs", "floor": "floor", "ceil": "ceil", "rint": "rint", "sqrt": "sqrt"}
_C_LIBRARY = {
    **{name: name for name in ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "tan", "sinh", "cosh"]},
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "power": "pow",
}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_COMPARISONS = {"equal": "eq", "less": "lt", "less_equal": "le"}
_FOR_ALL = {"cast", "select", "maximum", "minimum", *_COMPARISONS}
_FOR_NUMBERS = {*_FOR_ALL, "add", "subtract", "multiply", "negate", "absolute"}
_FOR_INTEGERS = {*_FOR_NUMBERS, *_BITWISE, "invert", "floor_divide", "remainder", "left_shift", "right_shift"}
_BY_KIND = {
    "b": {*_FOR_ALL, *_BITWISE, "invert"},
    "i": _FOR_INTEGERS,
    "u": _FOR_INTEGERS,
    "f": {*_FOR_NUMBERS, *_INTRINSICS, *_C_LIBRARY, "divide"},
}


def has_dtype(dtype: DType, processor: Processor) -> bool:
    """float16 and bfloat16 can be moved and converted; the compiler widens them for arithmetic."""
    if dtype == FLOAT16:
        return processor.has("f16c") or not processor.is_x86
    return dtype.kind in "biu" or dtype in (BFLOAT16, FLOAT32, FLOAT64)


def has_operation(node: Node) -> bool:
    dtypes = {node.dtype, node.inputs[-1].dtype}
    if dtypes.intersection(HALVES):
        return node.op.name == "select" or FLOAT32 in dtypes
    return node.op.name in _BY_KIND[node.inputs[-1].dtype.kind]


def element_of(dtype: DType) -> str:
    """The LLVM type of a value in a register."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def as_element(number: float, dtype: DType) -> float:
    """A number as a constant of that type spells it: a half-precision one is held as its bits."""
    with np.errstate(over="ignore"):
        return int(np.array(number, dtype).view(np.uint16)) if dtype in HALVES else number


def _compare(name: str, left: Value, right: Value | int, dtype: DType) -> Value:
    prefix = "o" if dtype.kind == "f" else "" if name == "eq" else "s" if dtype.kind == "i" else "u"
    return left.compare(prefix + name, right)


def _extreme(name: str, left: Value, right: Value, dtype: DType) -> Value:
    function = left.function
    # In this form it is one instruction, which keeps a NaN on the left.
    found = function.select(_compare("gt" if name == "maximum" else "lt", right, left, dtype), right, left)
    is_number = dtype.kind != "f" or (right.name.startswith("splat") and not re.search("0x[7f]ff", right.name))
    return found if is_number else function.select(right.compare("uno", right), right, found)


def _by_library(name: str, operands: Sequence[Value]) -> Value:
    """Through the C library, lane by lane."""
    function, vector = operands[0].function, operands[0].type
    scalar, size = Type(vector.element), 4 if vector.element == "float" else 8
    spilled = [function.stack(vector.lanes * size) for _ in operands]
    for address, operand in zip(spilled, operands, strict=True):
        function.store(address, operand)

    def lane(offset: Value) -> None:
        arguments = [function.load(scalar, address + offset) for address in spilled]
        function.store(spilled[0] + offset, function.call(scalar, name + "f" * (size == 4), *arguments))

    function.loop(0, vector.lanes * size, size, lane)
    return function.load(vector, spilled[0])


def _divide_integers(name: str, left: Value, right: Value, dtype: DType) -> Value:
    function, zero = left.function, right.compare("eq", 0)
    if dtype.kind == "u":
        found = left.binary("udiv" if name == "floor_divide" else "urem", function.select(zero, 1, right))
        return function.select(zero, 0, found)
    negating = right.compare("eq", -1)  # The processor traps on the least integer over -1, as on 0.
    divisor = function.select(zero | negating, 1, right)
    quotient = left.binary("sdiv", divisor)
    rest = left - quotient * divisor
    rounded_up = rest.compare("ne", 0) & (rest.binary("xor", divisor) < 0)
    if name == "remainder":
        return function.select(rounded_up, rest + divisor, rest)
    quotient = function.select(negating, -left, function.select(rounded_up, quotient - 1, quotient))
    return function.select(zero, 0, quotient)


def _to_bfloat16(x: Value) -> Value:
    """To the nearest, and of two equally near to the even one. The processors' own instruction drops subnormals."""
    bits = x.convert("bitcast", "i32")
    rounded = bits + (bits.binary("lshr", 16) & 1) + 0x7FFF
    return x.function.select(x.compare("uno", x), 0x7FC00000, rounded).binary("lshr", 16).convert("trunc", "i16")


def _shift(name: str, x: Value, count: Value, dtype: DType) -> Value:
    """A count outside the width, which LLVM leaves undefined, shifts every bit out."""
    function, width = x.function, 8 * dtype.itemsize
    inside = count.compare("ult", width)
    if name == "right_shift" and dtype.kind == "i":
        return x.binary("ashr", function.select(inside, count, width - 1))
    return function.select(inside, x.binary("shl" if name == "left_shift" else "lshr", count & (width - 1)), 0)


def convert(x: Value, source: DType, dtype: DType) -> Value:
    element, signed = element_of(dtype), source.kind == "i"
    if element == x.type.element:
        return x
    if source == FLOAT16:
        return x.convert("bitcast", "half").convert("fpext", "float")
    if dtype == FLOAT16:
        return x.convert("fptrunc", "half").convert("bitcast", "i16")
    if source == BFLOAT16:
        return x.convert("zext", "i32").binary("shl", 16).convert("bitcast", "float")
    if dtype == BFLOAT16:
        return _to_bfloat16(x)
    if dtype == BOOL:
        return x.compare("une" if source.kind == "f" else "ne", 0)
    if source.kind == "f" and dtype.kind == "f":
        return x.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", element)
    if dtype.kind == "f":
        return x.convert("sitofp" if signed else "uitofp", element)
    if source.kind == "f":
        # Out of range it would be poison, which could slip past an index check; frozen, it is merely some number.
        wide = x.convert("fptoui" if dtype == np.uint64 else "fptosi", "i32" if dtype.itemsize < 4 else "i64")
        wide = x.function.emit(wide.type, f"freeze {wide}")
        return wide if wide.type.element == element else wide.convert("trunc", element)
    narrower = source != BOOL and dtype.itemsize < source.itemsize
    return x.convert("trunc" if narrower else "sext" if signed else "zext", element)


def apply(name: str, operands: Sequence[Value], dtype: DType, processor: Processor) -> Value:
    """Any op but a cast. `dtype` is that of the last operand."""
    x, y = operands[0], operands[-1]
    function = x.function
    match name:
        case "add":
            return x + y
        case "subtract":
            return x - y
        case "multiply":
            return x * y
        case "divide":
            return x / y
        case "negate":
            return -x
        case "invert":
            return ~x
        case "select":
            return function.select(*operands)
        case "maximum" | "minimum":
            return _extreme(name, x, y, dtype)
        case "floor_divide" | "remainder":
            return _divide_integers(name, x, y, dtype)
        case "left_shift" | "right_shift":
            return _shift(name, x, y, dtype)
        case "absolute" if dtype.kind != "f":
            return function.select(_compare("lt", x, 0, dtype), -x, x)
        case "sin" | "cos" if dtype == FLOAT32:
            large = function.intrinsic("fabs", x) > LARGEST_ANGLE
            return function.maybe(
                function.any_lane(large),
                lambda usual: [function.select(large, _by_library(name, operands), usual)],
                [sine(x, quarter_turn=name == "cos")],
            )[0]
    if name in _COMPARISONS:
        return _compare(_COMPARISONS[name], x, y, dtype)
    if name in _BITWISE:
        return x.binary(_BITWISE[name], y)
    if name in _INTRINSICS:
        return function.intrinsic(_INTRINSICS[name], x)
    if dtype == np.float32 and name in FLOAT32_FUNCTIONS:
        return FLOAT32_FUNCTIONS[name](x, processor)
    return _by_library(_C_LIBRARY[name], operands)
