"""Ops that work element by element."""

from collections.abc import Callable, Sequence

import numpy as np

from graphmill_engine.core import elementwise as core
from graphmill_engine.core.compositions import nonzero, relu
from graphmill_engine.core.elementwise import absolute, cast, equal, exp, select, sigmoid, stop_gradient
from graphmill_engine.core.movement import full
from graphmill_engine.core.node import Node
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import DATA_TYPE, NUMBER, OBJECT, REQUIRED, TEXT, Attribute
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.gradients import with_slopes
from graphmill_engine.ops.operands import align, floating

_SMALLEST_IN_LOG = 1e-37
_LOG_OF_SMALLEST = float(np.float32(-85.1))

BROADCASTING: set[str] = set()
"""The ops whose result has the shape that their operands broadcast to."""


def _elementwise(name: str, operands: str, doc: str) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Declare an op by `rule(call, *nodes)`. A boolean result becomes 0 or 1."""

    def register(rule: Callable[..., Node]) -> Callable[..., Node]:
        @declare(name, operands, doc)
        def lower(call: Call, *tensors: Tensor) -> Tensor:
            like, nodes = align(*tensors)
            return like.holding(cast(rule(call, *nodes), nodes[0].dtype))

        BROADCASTING.add(name)
        return rule

    return register


def plain_op(name: str, operands: str, doc: str, rule: Callable[..., Node]) -> None:
    _elementwise(name, operands, doc)(lambda call, *nodes: rule(*nodes))


plain_op("Negate", "x", "-x.", core.negate)
plain_op("Abs", "x", "The absolute value. Its gradient at 0 is 0.", absolute)
plain_op("Floor", "x", "The largest integer that is not above x.", core.floor)
plain_op("Exp", "x", "e to the power x.", exp)
plain_op("Sqrt", "x", "The square root, and 0 for a negative x.", lambda x: core.sqrt(relu(x)))
plain_op("Sigmoid", "x", "1 / (1 + exp(-x)).", sigmoid)
plain_op("StableSigmoid", "x", "The same as Sigmoid.", sigmoid)
plain_op("Tanh", "x", "The hyperbolic tangent.", core.tanh)
plain_op("ReLU", "x", "max(x, 0). Its gradient at 0 is 0.", relu)
plain_op("Sin", "x", "The sine.", core.sin)
plain_op("Cos", "x", "The cosine.", core.cos)
plain_op("Tan", "x", "The tangent.", core.tan)
plain_op("Asin", "x", "The inverse sine; NaN outside [-1, 1].", core.arcsin)
plain_op("Acos", "x", "The inverse cosine; NaN outside [-1, 1].", core.arccos)
plain_op("Atan", "x", "The inverse tangent.", core.arctan)
plain_op("Sinh", "x", "The hyperbolic sine.", core.sinh)
plain_op("Cosh", "x", "The hyperbolic cosine.", core.cosh)
plain_op("Asinh", "x", "The inverse hyperbolic sine.", core.arcsinh)
plain_op("Atanh", "x", "The inverse hyperbolic tangent; NaN outside [-1, 1].", core.arctanh)
plain_op("Plus", "left right", "The sum.", core.add)
plain_op("Minus", "left right", "The difference.", core.subtract)
plain_op("ElementTimes", "left right", "The product, element by element.", core.multiply)
plain_op("Equal", "left right", "1 where left = right, else 0.", equal)
plain_op("NotEqual", "left right", "1 where left differs from right, else 0.", lambda x, y: ~equal(x, y))
plain_op("Less", "left right", "1 where left < right, else 0.", lambda x, y: x < y)
plain_op("LessEqual", "left right", "1 where left <= right, else 0.", lambda x, y: x <= y)
plain_op("Greater", "left right", "1 where left > right, else 0.", lambda x, y: x > y)
plain_op("GreaterEqual", "left right", "1 where left >= right, else 0.", lambda x, y: x >= y)
plain_op(
    "Select",
    "condition then otherwise",
    "`then` where the condition is not 0, else `otherwise`.",
    lambda condition, then, otherwise: select(nonzero(condition), then, otherwise),
)
plain_op(
    "Clip",
    "x min max",
    "x, limited to [min, max]. The gradient passes at the bounds, and the bounds get none.",
    lambda x, low, high: select(x < low, stop_gradient(low), select(x > high, stop_gradient(high), x)),
)


@_elementwise("Log", "x", "The natural logarithm, and -85.1 for any x below 1e-37.")
def clamped_log(call: Call, x: Node) -> Node:
    smallest = max(_SMALLEST_IN_LOG, float(np.finfo(x.dtype).smallest_subnormal))
    value = select(x < smallest, _LOG_OF_SMALLEST, core.log(x))
    return with_slopes(call, value, lambda: [(x, exp(-value))])


@_elementwise("Reciprocal", "x", "1 / x, and 0 for 0.")
def _reciprocal(call: Call, x: Node) -> Node:
    value = select(equal(x, 0), 0, 1 / x)
    return with_slopes(call, value, lambda: [(x, -value * value)])


def _power(base: Node, exponent: Node) -> Node:
    if exponent.is_constant and (exponent.value >= 0).all():
        return core.power(base, exponent)
    return select(equal(base, 0) & (exponent < 0), 0, core.power(base, exponent))


@_elementwise("Pow", "base exponent", "The power. 0 to a negative power is 0; a negative base needs a whole exponent.")
def _pow(call: Call, base: Node, exponent: Node) -> Node:
    value = _power(base, exponent)
    return with_slopes(
        call,
        value,
        lambda: [
            (base, exponent * _power(base, exponent - 1)),
            (exponent, select(base > 0, value * core.log(base), 0)),
        ],
    )


@_elementwise("LogPlus", "left right", "log(exp(left) + exp(right)), without overflow.")
def _log_plus(call: Call, left: Node, right: Node) -> Node:
    gap = select(equal(left, right), 0, left - right)  # Equal infinities have no difference.
    value = core.maximum(left, right) + core.log1p(exp(-absolute(gap)))
    return with_slopes(call, value, lambda: [(left, sigmoid(gap)), (right, sigmoid(-gap))])


@_elementwise("StraightThrough", "x", "1 for x > 0, else -1. The gradient passes where |x| <= 1.")
def _straight_through(call: Call, x: Node) -> Node:
    value = cast(x > 0, x.dtype) * 2 - 1
    return with_slopes(call, value, lambda: [(x, cast(absolute(x) <= 1, x.dtype))])


@declare("ELU", "x", "x from 0 up, and alpha * (exp(x) - 1) below.", Attribute("alpha", NUMBER, 1.0, "The scale."))
def _elu(call: Call, operand: Tensor) -> Tensor:
    x = floating(operand)
    return operand.holding(select(x >= 0, x, core.expm1(core.minimum(x, 0)) * call["alpha"]))


@declare("StopGradient", "x", "x, with no gradient.")
def _stop_gradient(call: Call, x: Tensor) -> Tensor:
    return x.holding(stop_gradient(x.node))


@declare("Cast", "x", "x in another data type.", Attribute("newDataType", DATA_TYPE, REQUIRED, "The result's type."))
def _cast(call: Call, x: Tensor) -> Tensor:
    return x.holding(cast(x.node, call["newDataType"]))


@declare(
    "ConstantOp",
    "like",
    "A constant in the operand's shape.",
    Attribute("fillValue", NUMBER, 0.0, "The value."),
    layout_operands=[0],
)
def _constant_like(call: Call, like: Tensor) -> Tensor:
    return like.holding(full(like.node.shape, call["fillValue"], floating(like).dtype))


@declare("Pass", "x", "x itself.")
@declare("NoOp", "x", "x itself: a way to give it another name.")
@declare("LabelsToGraph", "labels", "The labels themselves, as ForwardBackward takes them.")
@declare(
    "Combine",
    "x...",
    "An output for each operand.",
    outputs="x...",
    count_outputs=lambda count, _: count,
    is_bundle=True,
)
@declare(
    "Block",
    "results...",
    "The results of a block in a CNTK model, under the block's name. The block's body is ordinary nodes.",
    Attribute("blockOpName", TEXT, None, "What the block was called in CNTK, such as Dense.", inert=True),
    Attribute("blockAttributes", OBJECT, None, "The attributes that described it there.", inert=True),
    outputs="results...",
    count_outputs=lambda count, _: count,
    is_bundle=True,
)
def _identity(call: Call, *operands: Tensor) -> Sequence[Tensor]:
    return operands
