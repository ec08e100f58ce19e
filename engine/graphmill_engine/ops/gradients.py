"""Giving a value CNTK's gradient, where that is not the gradient of how the value is computed."""

from collections.abc import Callable, Sequence

from graphmill_engine.core.elementwise import stop_gradient, with_gradient
from graphmill_engine.core.movement import broadcast
from graphmill_engine.core.node import Node, Op, Type
from graphmill_engine.ops.declarations import Call


def differentiated_as(call: Call, value: Node, surrogate: Callable[[], Node]) -> Node:
    """`value`, with the gradient of another expression. That is built only if a gradient is wanted."""
    return with_gradient(value, surrogate()) if call.lowering.mode.probed else value


_SURROGATE = Op(
    "surrogate",
    lambda value, *operands, rule: Type(value.dtype, value.shape),
    lambda xp, value, *operands, rule: value,
    lambda node, cotangent: [None, *node["rule"](cotangent, *node.inputs[1:])],
)
"""It is only ever differentiated, so no target sees it."""


def with_rule(call: Call, value: Node, operands: Sequence[Node], rule: Callable[..., Sequence[Node | None]]) -> Node:
    """`value`, for which `rule(cotangent, *operands)` gives each operand's gradient."""
    return differentiated_as(call, value, lambda: _SURROGATE(stop_gradient(value), *operands, rule=rule))


def with_slopes(call: Call, value: Node, slopes: Callable[[], Sequence[tuple[Node, Node]]]) -> Node:
    """An elementwise `value` whose derivative for each operand is given, in pairs of operand and slope."""

    def linear() -> Node:
        first, *rest = (operand * stop_gradient(slope) for operand, slope in slopes())
        return broadcast(sum(rest, first), value.shape)

    return differentiated_as(call, value, linear)
