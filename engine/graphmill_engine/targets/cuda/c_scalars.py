"""One number in C: its type, its literal, and the elementwise ops on it. The functions called are in prelude.cuh."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import BFLOAT16, BOOL, FLOAT16, FLOAT64, DType

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
C_TYPES = {
    BOOL: "bool",
    **{np.dtype(f"i{size}"): f"signed {name}" for size, name in _INTEGERS.items()},
    **{np.dtype(f"u{size}"): f"unsigned {name}" for size, name in _INTEGERS.items()},
    np.dtype("float16"): "float",
    BFLOAT16: "float",
    np.dtype("float32"): "float",
    FLOAT64: "double",
}
"""The type that each dtype is computed in. Other dtypes stay on the host."""

NARROW_FLOATS = {FLOAT16: "half", BFLOAT16: "bfloat"}
"""These are stored as their bits. The prelude converts each by its name here."""

_LIBRARY = "floor ceil rint sqrt exp expm1 log log1p tanh erf sin cos tan sinh cosh".split()  # noqa: SIM905
_FOR_ALL = {
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "select": "{0} ? {1} : {2}",
    "cast": "{0}",
}
_FOR_FLOATS = {
    **_FOR_ALL,
    **{name: name + "({0})" for name in _LIBRARY},
    **{f"arc{name}": f"a{name}({{0}})" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "negate": "-{0}",
    "absolute": "fabs({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "float_floor_divide({0}, {1})",
    "remainder": "float_remainder({0}, {1})",
    "power": "float_power({0}, {1})",
}
# Signed overflow is undefined in C, so integers wrap by way of an unsigned type.
_FOR_INTEGERS = {
    **_FOR_ALL,
    **dict.fromkeys(("floor", "ceil", "rint"), "{0}"),
    "negate": "bits64(0) - bits64({0})",
    "absolute": "{0} < 0 ? bits64(0) - bits64({0}) : bits64({0})",
    "add": "bits64({0}) + bits64({1})",
    "subtract": "bits64({0}) - bits64({1})",
    "multiply": "bits64({0}) * bits64({1})",
    "floor_divide": "integer_floor_divide({0}, {1})",
    "remainder": "integer_remainder({0}, {1})",
    "power": "integer_power({0}, {1})",
    "invert": "~{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "left_shift": "shift_left({0}, {1})",
    "right_shift": "shift_right({0}, {1})",
}
_TEMPLATES = {"f": _FOR_FLOATS, "i": _FOR_INTEGERS, "u": _FOR_INTEGERS, "b": {**_FOR_INTEGERS, "invert": "!{0}"}}


def _templates(dtype: DType) -> dict[str, str]:
    return _TEMPLATES["f" if is_float(dtype) else dtype.kind]


def storage_type(dtype: DType) -> str:
    return "unsigned short" if dtype in NARROW_FLOATS else C_TYPES[dtype]


def loaded(element: str, dtype: DType) -> str:
    return f"from_{NARROW_FLOATS[dtype]}({element})" if dtype in NARROW_FLOATS else element


def stored(value: str, dtype: DType) -> str:
    return f"to_{NARROW_FLOATS[dtype]}({value})" if dtype in NARROW_FLOATS else value


def literal(number: Any, dtype: DType) -> str:
    with np.errstate(all="ignore"):
        value = np.asarray(number).astype(dtype).item()
    if not is_float(dtype):
        text = f"{int(value) % 2**64:#x}ULL"
    elif math.isfinite(value):
        text = repr(value)
    else:
        text = "__int_as_float(0x7fc00000)" if math.isnan(value) else "-" * (value < 0) + "__int_as_float(0x7f800000)"
    return f"(({C_TYPES[dtype]}){text})"


def apply_elementwise(name: str, operands: Sequence[str], dtype: DType) -> str:
    """An op on operands of this dtype."""
    return _templates(dtype)[name].format(*operands)


def has_elementwise(name: str, dtype: DType) -> bool:
    return name in _templates(dtype)
