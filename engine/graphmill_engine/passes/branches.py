"""Turning a conditional into a `select`, where computing both sides is harmless and costs less than choosing one."""

from collections.abc import Callable, Sequence

from graphmill_engine.core.calls import RESULT, Body, opened
from graphmill_engine.core.control import BRANCH
from graphmill_engine.core.elementwise import select
from graphmill_engine.core.movement import BROADCAST, RESHAPE, SLICE, TRANSPOSE, reshape
from graphmill_engine.core.node import PLACEHOLDER, Node
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.walk import in_order, rewrite

_MOST_NODES = 12
_MOST_ELEMENTS = 1024
_NEVER_FAIL = (BROADCAST, REDUCE, RESHAPE, SLICE, TRANSPOSE)
"""Given their checks, which are nodes of their own."""


def _with_flag_as_given(call: Node) -> Node | None:
    """Exporters give the condition the shape [1]. Making a scalar of that would take a step of its own."""
    condition, *captured = call.inputs
    if condition.op is not RESHAPE or condition.inputs[0].op is not PLACEHOLDER or len(condition.needs) > 1:
        return None
    return BRANCH(condition.inputs[0], *captured, **call.attributes)


def select_cheap_branches(
    outputs: Sequence[Node], can_print: Callable[[Node], bool], *, any_size: bool = False
) -> list[Node]:
    """`can_print` vouches that an elementwise op has a kernel, and so raises no error whatever its operands.

    With `any_size`, elementwise work counts as cheap when its size is known only at run time.
    """

    def is_cheap(node: Node) -> bool:
        if (count := known_count(node.shape)) is None:
            return any_size and (node.op is PLACEHOLDER or (node.op.elementwise and can_print(node)))
        is_safe = not node.inputs or ((node.op.elementwise or node.op in _NEVER_FAIL) and can_print(node))
        return is_safe and count <= _MOST_ELEMENTS

    def has_little_work(body: Body) -> bool:
        order = in_order(body.outputs)
        return sum(bool(node.inputs) for node in order) <= _MOST_NODES and all(map(is_cheap, order))

    sides: dict[Node, list[list[Node]]] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is BRANCH and has_little_work(node["chosen"]) and has_little_work(node["otherwise"]):
            captured, split = node.inputs[1:], node["split"]
            both = [opened(node["chosen"], captured[:split]), opened(node["otherwise"], captured[split:])]
            if all(one.shape == other.shape for one, other in zip(*both, strict=True)):
                sides[node] = both
        if node.op is BRANCH and node not in sides:
            return _with_flag_as_given(node)
        if node.op is not RESULT or (call := node.inputs[0]) not in sides:
            return None
        one, other = (side[node["index"]] for side in sides[call])
        return select(reshape(call.inputs[0], ()), one, other) if one.shape == node.shape else None

    return rewrite(outputs, rule)
