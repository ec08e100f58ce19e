"""Elementwise ops, with IEEE and numpy semantics. Operands have one dtype, and broadcast."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import block_size, map_blocks
from graphmill_engine.core.footprint import possible
from graphmill_engine.core.node import (
    BOOL,
    STRING,
    Array,
    DType,
    Node,
    Op,
    Type,
    as_node,
    constant,
    is_scalar,
    placeholder,
)
from graphmill_engine.core.walk import in_order
from graphmill_engine.support.errors import ModelError

Rule = Callable[..., "Node | Sequence[Node | None]"]


@cache
def is_float(dtype: DType) -> bool:
    """True for numpy's floats and for the narrow ones of ml_dtypes."""
    return dtype.kind == "f" or "float" in dtype.name


def _infer(operands: Sequence[Node], same: Sequence[Node], dtype: DType | None = None) -> Type:
    if any(operand.dtype != same[0].dtype for operand in same):
        raise ModelError(f"Expected operands of one data type, but got {', '.join(str(x.dtype) for x in same)}.")
    checks: list[Node] = []
    shape = sizes.broadcast_shapes([operand.shape for operand in operands], checks)
    return Type(same[0].dtype if dtype is None else dtype, possible(shape), tuple(checks))


def _op(
    name: str,
    gradient: Rule | None = None,
    *,
    kernel: Callable[..., Array] | None = None,
    dtype: DType | None = None,
    simplify: Callable[..., Node | None] | None = None,
    definition: Callable[..., Node] | None = None,
) -> Op:
    """An op whose kernel defaults to numpy's function of that name.

    `gradient(cotangent, result, *operands)` need not undo broadcasting: the reverse walk does.
    """

    def rule(node: Node, cotangent: Node) -> Sequence[Node | None]:
        assert gradient is not None
        found = gradient(cotangent, node, *node.inputs)
        return [found] if isinstance(found, Node) else found

    def in_blocks(xp: Any, *arrays: Array) -> Array:
        if kernel:
            return map_blocks(xp, partial(kernel, xp), arrays, block_size(xp))
        return map_blocks(xp, getattr(xp, name), arrays, 8 * block_size(xp))  # It has no temporaries.

    return Op(
        name,
        lambda *operands: _infer(operands, operands, dtype),
        in_blocks,
        rule if gradient else None,
        simplify,
        elementwise=True,
        definition=definition,
    )


def define(name: str, definition: Callable[..., Node], gradient: Rule | None = None) -> Op:
    """An op in terms of other elementwise ones. That is all that numpy and the compiled targets need of it."""

    def kernel(xp: Any, *arrays: Array) -> Array:
        parameters, steps = expansion(definition, arrays[0].dtype, len(arrays))
        values = dict(zip(parameters, arrays, strict=True))
        for step in steps:
            values[step] = step.op.kernel(xp, *(values[x] for x in step.inputs), **step.attributes)
        return values[steps[-1]]

    return _op(name, gradient, kernel=kernel, definition=definition)


@cache
def expansion(definition: Callable[..., Node], dtype: DType, count: int) -> tuple[list[Node], list[Node]]:
    """A definition on so many operands of a dtype: their placeholders, and its other nodes with the result last."""
    parameters = [placeholder(dtype, (1,)) for _ in range(count)]
    return parameters, [node for node in in_order([definition(*parameters)]) if node not in parameters]


def primitives_of(node: Node) -> list[Node]:
    """The node itself, or if its op has a definition, the nodes without one that this comes down to."""
    if node.op.definition is None:
        return [node]
    _, steps = expansion(node.op.definition, node.dtype, len(node.inputs))
    return [primitive for step in steps if not step.is_constant for primitive in primitives_of(step)]


def _both_sizes(x: Node, y: Node) -> bool:
    return sizes.is_size(x) and sizes.is_size(y)


def _simplify_add(x: Node, y: Node) -> Node | None:
    return sizes.add_sizes(x, y) if _both_sizes(x, y) else None


def _simplify_subtract(x: Node, y: Node) -> Node | None:
    return sizes.add_sizes(x, y, -1) if _both_sizes(x, y) else None


def _simplify_multiply(x: Node, y: Node) -> Node | None:
    return sizes.multiply_sizes(x, y) if _both_sizes(x, y) else None


def _simplify_floor_divide(x: Node, y: Node) -> Node | None:
    quotient = sizes.exact_quotient(x, y) if _both_sizes(x, y) else None
    return None if quotient is None else as_node(quotient)


def _simplify_equal(x: Node, y: Node) -> Node | None:
    if _both_sizes(x, y) and not x.is_constant and (x is y or (is_scalar(y, -1) and sizes.known_at_least(x, 0))):
        return equal(as_node(0), 0 if x is y else 1)
    return None


def _sigmoid(x: Node) -> Node:
    small = exp(-absolute(x))  # It cannot overflow.
    return select(x < 0, small, 1) / (small + 1)


def _sign(x: Node) -> Node:
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    rest = x if x.dtype.kind in "ub" else select(x < zero, -1, select(equal(x, zero), zero, x))  # NaN stays.
    return select(x > zero, one, rest)


def _erf(xp: Any, x: Array) -> Array:
    """To float64 precision: a series of positive terms near zero, and erfc's continued fraction beyond."""
    wide = xp.asarray(x, "float64")
    near, far = xp.minimum(xp.abs(wide), 2.5), xp.maximum(xp.abs(wide), 2.5)
    series, fraction, twice_square = xp.ones_like(near), far, 2 * near * near
    for k in range(40, 0, -1):
        series = 1 + series * twice_square / (2 * k + 1)
        fraction = far + k / 2 / fraction
    inner = 2 * near * xp.exp(-near * near) * series / math.sqrt(math.pi)
    outer = 1 - xp.exp(-far * far) / fraction / math.sqrt(math.pi)
    return xp.copysign(xp.where(xp.abs(wide) < 2.5, inner, outer), wide).astype(x.dtype)


def _power(xp: Any, x: Array, y: Array) -> Array:
    if x.dtype.kind != "i":
        return xp.power(x, y)
    # numpy refuses negative integer powers; they truncate to 0 unless the base is 1 or -1.
    return xp.where((y < 0) & (xp.abs(x) != 1), 0, xp.power(x, xp.where(y < 0, y & 1, y))).astype(x.dtype)


def _power_gradient(g: Node, z: Node, x: Node, y: Node) -> tuple[Node, Node]:
    return select(equal(y, 0), 0, g * y * power(x, y - 1)), select(x > 0, g * z * log(x), 0)


def _split(first: Node, g: Node) -> tuple[Node, Node]:
    return select(first, g, 0), select(first, 0, g)


negate = _op("negate", lambda g, z, x: -g, kernel=lambda xp, x: xp.negative(x))
absolute = _op("absolute", lambda g, z, x: g * sign(x))
sign: Op = define("sign", _sign)
floor = _op("floor")
ceil = _op("ceil")
rint = _op("rint")
sqrt = _op("sqrt", lambda g, z, x: g / (z + z))
exp = _op("exp", lambda g, z, x: g * z)
expm1 = _op("expm1", lambda g, z, x: g * (z + 1))
log = _op("log", lambda g, z, x: g / x)
log1p = _op("log1p", lambda g, z, x: g / (x + 1))
sigmoid = define("sigmoid", _sigmoid, lambda g, z, x: g * z * (1 - z))
tanh = _op("tanh", lambda g, z, x: g * (1 - z * z))
erf = _op("erf", lambda g, z, x: g * exp(-(x * x)) * (2 / math.sqrt(math.pi)), kernel=_erf)
sin = _op("sin", lambda g, z, x: g * cos(x))
cos: Op = _op("cos", lambda g, z, x: -g * sin(x))
tan = _op("tan", lambda g, z, x: g * (1 + z * z))
arcsin = _op("arcsin", lambda g, z, x: g / sqrt(1 - x * x))
arccos = _op("arccos", lambda g, z, x: -g / sqrt(1 - x * x))
arctan = _op("arctan", lambda g, z, x: g / (1 + x * x))
sinh = _op("sinh", lambda g, z, x: g * cosh(x))
cosh: Op = _op("cosh", lambda g, z, x: g * sinh(x))
arcsinh = _op("arcsinh", lambda g, z, x: g / sqrt(x * x + 1))
arccosh = _op("arccosh", lambda g, z, x: g / sqrt(x * x - 1))
arctanh = _op("arctanh", lambda g, z, x: g / (1 - x * x))
invert = _op("invert")

add = _op("add", lambda g, z, x, y: (g, g), simplify=_simplify_add)
subtract = _op("subtract", lambda g, z, x, y: (g, -g), simplify=_simplify_subtract)
multiply = _op("multiply", lambda g, z, x, y: (g * y, g * x), simplify=_simplify_multiply)
divide = _op("divide", lambda g, z, x, y: (g / y, -g * z / y))
"""For floats only."""
floor_divide = _op("floor_divide", simplify=_simplify_floor_divide)
"""An integer divided by zero is 0, as is its remainder."""
remainder = _op("remainder", lambda g, z, x, y: (g, -g * floor_divide(x, y)))
"""Has the sign of the divisor."""
power = _op("power", _power_gradient, kernel=_power)
# A tie sends the gradient to the second operand, so that maximum(x, 0) has none at 0. NaN propagates.
maximum = _op("maximum", lambda g, z, x, y: _split(x > y, g))
minimum = _op("minimum", lambda g, z, x, y: _split(x < y, g))
bitwise_and = _op("bitwise_and")
bitwise_or = _op("bitwise_or")
bitwise_xor = _op("bitwise_xor")
left_shift = _op("left_shift")
right_shift = _op("right_shift")
equal = _op("equal", dtype=BOOL, simplify=_simplify_equal)
less = _op("less", dtype=BOOL)
less_equal = _op("less_equal", dtype=BOOL)


def _infer_select(condition: Node, x: Node, y: Node) -> Type:
    if condition.dtype != BOOL:
        raise ModelError(f"Expected a boolean condition, but got {condition.dtype}.")
    return _infer((condition, x, y), (x, y))


def _simplify_select(condition: Node, x: Node, y: Node) -> Node | None:
    if condition.is_constant and not condition.shape and x.shape == y.shape and x.dtype == y.dtype:
        return x if condition.value else y
    return None


select = Op(
    "select",
    _infer_select,
    lambda xp, condition, x, y: xp.where(condition, x, y),
    lambda node, g: (None, *_split(node.inputs[0], g)),
    _simplify_select,
    elementwise=True,
)

CAST = Op(
    "cast",
    lambda x, dtype: Type(dtype, x.shape),
    lambda xp, x, dtype: x.astype(dtype),
    lambda node, g: [cast(g, node.inputs[0].dtype)],
    lambda x, dtype: x if x.dtype == dtype else None,
    elementwise=True,
)


def cast(x: Node, dtype: Any) -> Node:
    """Floats become integers by truncation; the result for one that does not fit is unspecified."""
    if dtype == STRING and x.dtype != STRING:
        raise ModelError("Expected a type of numbers, but got string.")
    return CAST(x, dtype=np.dtype(dtype))


with_gradient = Op(
    "with_gradient",
    lambda value, *surrogate: Type(value.dtype, value.shape),
    lambda xp, value, *surrogate: value,
    lambda node, g: [None, g][: len(node.inputs)],
)
"""`with_gradient(value, surrogate)` is `value`, but differentiates as `surrogate`, which has the same shape.

Without a surrogate it has no gradient. The surrogate itself is never computed.
"""


def stop_gradient(x: Node) -> Node:
    return with_gradient(x)


checked = Op(
    "checked",
    lambda x, checks: Type(x.dtype, x.shape),
    lambda xp, x, checks: x,
    lambda node, g: [g],
    lambda x, checks: None if checks else x,
)
"""`checked(x, checks=require(...))` is `x`, once the checks have passed."""
