"""The rules for elementwise ops, and for arithmetic on sizes."""

import math
from collections.abc import Callable
from functools import reduce

from onnx import helper

from graphmill_engine.core import elementwise as core
from graphmill_engine.core.elementwise import cast, equal, is_float, select
from graphmill_engine.core.movement import RESHAPE, SLICE
from graphmill_engine.core.node import BOOL, FLOAT32, FLOAT64, INT32, Node, as_node, is_scalar
from graphmill_engine.export.translation import Rule, Rules, Translation
from graphmill_engine.export.values import Value

_NAMES = {
    "negate": "Neg",
    "absolute": "Abs",
    "floor": "Floor",
    "ceil": "Ceil",
    "rint": "Round",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "erf": "Erf",
    "sin": "Sin",
    "cos": "Cos",
    "tan": "Tan",
    "arcsin": "Asin",
    "arccos": "Acos",
    "arctan": "Atan",
    "sinh": "Sinh",
    "cosh": "Cosh",
    "arcsinh": "Asinh",
    "arccosh": "Acosh",
    "arctanh": "Atanh",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "invert": "BitwiseNot",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "select": "Where",
}
_MOST_OPS_BETWEEN = 8
_NAMES_FOR_BOOLEANS = {"invert": "Not", "bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor"}


def _named(onnx: Translation, node: Node) -> Value | Node:
    if node.inputs[-1].dtype != BOOL:
        return onnx.apply(_NAMES[node.op.name], *node.inputs)
    if node.op.name in _NAMES_FOR_BOOLEANS:
        return onnx.apply(_NAMES_FOR_BOOLEANS[node.op.name], *node.inputs)
    if node.op is select:
        condition, chosen, otherwise = node.inputs
        return (condition & chosen) | (~condition & otherwise)
    return cast(node.op(*(cast(x, INT32) for x in node.inputs)), BOOL)


def _without_neutral(onnx: Translation, node: Node) -> Node | None:
    neutral = 0 if node.op in (core.add, core.subtract) else 1
    for kept, other in (node.inputs, node.inputs[::-1])[: 2 if node.op in (core.add, core.multiply) else 1]:
        if is_scalar(other, neutral) and kept.shape == node.shape:
            return kept
    return None


def rectified(node: Node) -> Node | None:
    """The x of `maximum(x, 0)`."""
    if node.op is core.maximum and is_float(node.dtype) and is_scalar(node.inputs[1], 0):
        return node.inputs[0] if node.inputs[0].shape == node.shape else None
    return None


def _relu(onnx: Translation, node: Node) -> Value | None:
    return None if (x := rectified(node)) is None else onnx.apply("Relu", x)


def _exact_sigmoid(onnx: Translation, node: Node) -> Node | None:
    """ONNX Runtime's is off by about 1e-7, which a logarithm or a reciprocal of a small one would magnify."""
    later, is_magnified = {node}, False
    for _ in range(_MOST_OPS_BETWEEN):
        later = {user for x in later for user in onnx.users[x] if user.op.elementwise or user.op in (RESHAPE, SLICE)}
        is_magnified |= any(x.op in (core.log, core.power, core.divide) for x in later)
    return core.sigmoid.definition(*node.inputs) if is_magnified and core.sigmoid.definition else None


def _expm1(onnx: Translation, node: Node) -> Node:
    """Unlike `exp(x) - 1`, this keeps its digits near 0."""
    (x,) = node.inputs
    return core.tanh(x * 0.5) * (core.exp(x) + 1)


def _log1p(onnx: Translation, node: Node) -> Node:
    """Corrected for the digits that `1 + x` loses."""
    (x,) = node.inputs
    rounded = x + 1
    return core.log(rounded) - select(core.absolute(x) < 0.5, (rounded - 1 - x) / rounded, 0)


def _arctan(x: Node) -> Node:
    """From float32's answer, by the tangent of what that is off by."""
    x = core.minimum(core.maximum(x, -1e30), 1e30)
    near = cast(core.arctan(cast(x, FLOAT32)), FLOAT64)
    sine, cosine = core.sin(near), core.cos(near)
    return near + (x * cosine - sine) / (cosine + x * sine)


def _arcsinh(x: Node) -> Node:
    size = core.absolute(x)
    exact = core.log1p(size + x * x / (core.sqrt(x * x + 1) + 1))
    return core.sign(x) * select(size < 1e10, exact, core.log(size) + math.log(2))


_IN_FLOAT64: dict[str, Callable[[Node], Node]] = {
    "tan": lambda x: core.sin(x) / core.cos(x),
    "arctan": _arctan,
    "arcsin": lambda x: _arctan(x / core.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: _arctan(core.sqrt((1 - x) / (1 + x))) * 2,
    "sinh": lambda x: (core.expm1(x) - core.expm1(-x)) * 0.5,
    "cosh": lambda x: (core.exp(x) + core.exp(-x)) * 0.5,
    "arcsinh": _arcsinh,
    "arctanh": lambda x: (core.log1p(x) - core.log1p(-x)) * 0.5,
}
"""ONNX Runtime has these ops only for narrower floats."""


def _in_float64(onnx: Translation, node: Node) -> Node | None:
    return _IN_FLOAT64[node.op.name](*node.inputs) if node.dtype == FLOAT64 else None


def _is_nonzero_scalar(node: Node) -> bool:
    return node.is_constant and not node.shape and not is_scalar(node, 0)


def _divisor(node: Node) -> Node:
    """An integer division by zero would end the process that runs the model."""
    return node if _is_nonzero_scalar(node) else select(equal(node, 0), 1, node)


def _remainder(onnx: Translation, node: Node) -> Value | Node:
    x, y = node.inputs
    return x - core.floor(x / y) * y if is_float(node.dtype) else onnx.apply("Mod", x, _divisor(y))


def _floor_divide(onnx: Translation, node: Node) -> Value | Node:
    x, y = node.inputs
    if is_float(node.dtype):
        return core.floor(x / y)
    quotient = onnx.apply("Div", onnx.apply("Sub", x, core.remainder(x, y)), _divisor(y))
    return quotient if _is_nonzero_scalar(y) else onnx.apply("Where", equal(y, 0), y, quotient)


def _cast(onnx: Translation, node: Node) -> Value:
    return onnx.apply("Cast", *node.inputs, to=helper.np_dtype_to_tensor_dtype(node.dtype))


def _polynomial(onnx: Translation, node: Node) -> Value:
    def combined(op: str, values: list[Value]) -> Value:
        return reduce(lambda left, right: onnx.apply(op, left, right), values)

    terms = []
    for coefficient, indices in node["terms"]:
        factors = [node.inputs[index] for index in indices]
        factors += [as_node(coefficient)] if coefficient != 1 or not factors else []
        terms.append(combined("Mul", [onnx[factor] for factor in factors]))
    return combined("Add", terms)


_PLAIN: dict[str, list[Rule]] = {name: [_named] for name in _NAMES}
RULES: Rules = {
    **_PLAIN,
    **{name: [_without_neutral, _named] for name in ("add", "subtract", "multiply", "divide")},
    **{name: [_in_float64, _named] for name in _IN_FLOAT64},
    "sigmoid": [_exact_sigmoid, _named],
    "maximum": [_relu, _named],
    "expm1": [_expm1],
    "log1p": [_log1p],
    "remainder": [_remainder],
    "floor_divide": [_floor_divide],
    "cast": [_cast],
    "polynomial": [_polynomial],
    "distinct": [lambda onnx, node: node.inputs[0]],
}
