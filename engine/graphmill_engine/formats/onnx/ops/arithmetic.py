"""Elementwise arithmetic, logic and activations."""

import math
from collections.abc import Callable
from functools import reduce as fold_left

import numpy as np

from graphmill_engine.core import elementwise as core
from graphmill_engine.core.compositions import as_float, relu
from graphmill_engine.core.elementwise import absolute, cast, equal, is_float, maximum, minimum, select
from graphmill_engine.core.movement import full
from graphmill_engine.core.node import BOOL, FLOAT64, Node, constant
from graphmill_engine.core.sizes import known_count
from graphmill_engine.formats.onnx.broadcasting import aligned, fitted
from graphmill_engine.formats.onnx.registry import choose, one_of, op, unrounded, widened
from graphmill_engine.formats.onnx.shapes import all_never_negative, known, scalar

_REAL_FUNCTIONS = {
    "Acos": core.arccos,
    "Acosh": core.arccosh,
    "Asin": core.arcsin,
    "Asinh": core.arcsinh,
    "Atan": core.arctan,
    "Atanh": core.arctanh,
    "Cos": core.cos,
    "Cosh": core.cosh,
    "Erf": core.erf,
    "Exp": core.exp,
    "Expm1": core.expm1,
    "Log": core.log,
    "Log1p": core.log1p,
    "Sigmoid": core.sigmoid,
    "Sin": core.sin,
    "Sinh": core.sinh,
    "Sqrt": core.sqrt,
    "Tan": core.tan,
    "Tanh": core.tanh,
}
_ARITHMETIC: dict[str, Callable[..., Node]] = {
    "Abs": absolute,
    "Add": core.add,
    "Max": lambda *operands: fold_left(maximum, operands),
    "Mean": lambda *operands: fold_left(core.add, operands) / len(operands),
    "Min": lambda *operands: fold_left(minimum, operands),
    "Mul": core.multiply,
    "Neg": core.negate,
    "Reciprocal": lambda x: 1 / x,
    "Relu": relu,
    "Sub": core.subtract,
    "Sum": lambda *operands: fold_left(core.add, operands),
}
_EXACT: dict[str, Callable[..., Node]] = {
    "And": core.bitwise_and,
    "BitwiseAnd": core.bitwise_and,
    "BitwiseNot": core.invert,
    "BitwiseOr": core.bitwise_or,
    "BitwiseXor": core.bitwise_xor,
    "Ceil": core.ceil,
    "Equal": equal,
    "Floor": core.floor,
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "IsNaN": lambda x: ~equal(widened(x), widened(x)),
    "Less": core.less,
    "LessOrEqual": core.less_equal,
    "Not": core.invert,
    "Or": core.bitwise_or,
    "Round": core.rint,
    "Sign": core.sign,
    "Xor": core.bitwise_xor,
}
"""These jump, so they must see a half-precision value as it is after rounding."""


def _register_real(name: str, function: Callable[[Node], Node]) -> None:
    op(name, widen=True)(lambda x: cast(function(as_float(x)), x.dtype))


def _register(name: str, function: Callable[..., Node]) -> None:
    op(name, widen=name in _ARITHMETIC)(lambda *operands: function(*aligned(*operands)))


for _name, _real_function in _REAL_FUNCTIONS.items():
    _register_real(_name, _real_function)
for _name, _function in (_ARITHMETIC | _EXACT).items():
    _register(_name, _function)


@op("Where")
def where(condition: Node, x: Node, y: Node) -> Node:
    return cast(select(*aligned(condition, unrounded(x), unrounded(y))), x.dtype)


def _floor_is_not_truncation(x: Node, y: Node) -> Node:
    return ~equal(x % y, 0) & core.bitwise_xor(x < 0, y < 0)


@op("Div", widen=True)
def divide(x: Node, y: Node) -> Node:
    x, y = aligned(x, y)
    if is_float(x.dtype):
        return x / y
    if all_never_negative(x) and all_never_negative(y):
        return x // y
    return x // y + cast(_floor_is_not_truncation(x, y), x.dtype)


@op("Mod")
def modulo(x: Node, y: Node, *, fmod: int) -> Node:
    x, y = aligned(x, y)
    if not fmod:
        return x % y
    if is_float(x.dtype):
        size = absolute(x) % absolute(y)
        return select(x < 0, -size, size)
    return x % y - select(_floor_is_not_truncation(x, y), y, 0)


@op("Pow", widen=True)
def power(x: Node, y: Node) -> Node:
    exponent = known(y) if y.is_constant and known_count(y.shape) == 1 and y.rank <= x.rank else None
    if exponent is not None and exponent.item() in (1, 2, 3):
        return fold_left(core.multiply, [x] * int(exponent.item()))
    x, y = aligned(x, y)
    dtype = FLOAT64 if is_float(y.dtype) and not is_float(x.dtype) else x.dtype
    return cast(core.power(cast(x, dtype), cast(y, dtype)), x.dtype)


@op("BitShift")
def shift_bits(x: Node, amount: Node, *, direction: str) -> Node:
    shift = choose({"LEFT": core.left_shift, "RIGHT": core.right_shift}, direction, "direction")
    x, amount = aligned(x, amount)
    last = 8 * x.dtype.itemsize - 1
    inside = (amount >= 0) & (amount <= last)
    beyond = shift(x, last) if direction == "RIGHT" and x.dtype.kind == "i" else 0
    return select(inside, shift(x, select(inside, amount, 0)), beyond)


@op("IsInf")
def is_infinite(x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    wanted = [(-np.inf, detect_negative), (np.inf, detect_positive)]
    found = [equal(widened(x), infinity) for infinity, detect in wanted if detect]
    return fold_left(core.bitwise_or, found) if found else full(x.shape, False, BOOL)


@op("Clip")
def clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    for bound, limit, name in (min, maximum, "min"), (max, minimum, "max"):
        if isinstance(bound, float):
            with np.errstate(over="ignore"):
                bound = constant(np.float32(bound).astype(x.dtype))
        if isinstance(bound, Node):
            x = limit(x, scalar(bound, name))
    return x


# The standard defines most activations as functions too, but expanding those would slow down loading,
# and the recurrent ops name them.


@op("LeakyRelu")
def leaky_relu(x: Node, alpha: float = 0.01) -> Node:
    return select(x < 0, x * alpha, x)


@op("PRelu")
def parametric_relu(x: Node, slope: Node) -> Node:
    return select(x < 0, x * fitted(slope, x.shape), x)


@op("ThresholdedRelu")
def thresholded_relu(x: Node, alpha: float = 1.0) -> Node:
    return select(x > alpha, x, 0)


@op("Elu", widen=True)
def exponential_linear(x: Node, alpha: float = 1.0) -> Node:
    return select(x > 0, x, core.expm1(select(x > 0, 0, x)) * alpha)


@op("Selu", widen=True)
def scaled_exponential_linear(x: Node, *, alpha: float, gamma: float) -> Node:
    return exponential_linear(x, alpha) * gamma


@op("HardSigmoid", widen=True)
def hard_sigmoid(x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return minimum(maximum(x * alpha + beta, 0), 1)


@op("HardSwish", widen=True)
def hard_swish(x: Node) -> Node:
    return x * hard_sigmoid(x, 1 / 6)


@op("Softplus", widen=True)
def softplus(x: Node) -> Node:
    """The standard's function overflows."""
    return select(x > 0, x, 0) + core.log1p(core.exp(select(x > 0, -x, x)))


@op("Softsign", widen=True)
def softsign(x: Node) -> Node:
    return x / (absolute(x) + 1)


@op("Gelu", widen=True)
def gelu(x: Node, *, approximate: str) -> Node:
    one_of(("none", "tanh"), approximate, "approximate")
    if approximate == "none":
        return x * 0.5 * (core.erf(x * math.sqrt(0.5)) + 1)
    return x * 0.5 * (core.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
