"""Traversal and rewriting. Nothing here recurses, so a graph may be as deep as it is large."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

import numpy as np

from graphmill_engine.core.footprint import check_shape, is_view
from graphmill_engine.core.node import Array, Node, made_for, map_nodes, show_shape
from graphmill_engine.support.budget import require_room, reservations, reserve

CONSTANTS = "the values that follow from its constants"


def in_order(
    outputs: Iterable[Node],
    within: Callable[[Node], bool] | None = None,
    needs: Callable[[Node], Sequence[Node]] = attrgetter("needs"),
) -> list[Node]:
    """The outputs and all that they need, each after its needs. Nodes that `within` refuses are not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and (within is None or within(node)):
            seen.add(node)
            stack.append((node, True))
            stack += [(need, False) for need in reversed(needs(node)) if need not in seen]
    return order


def users_of(order: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    """For each node, those in `order` that need it, once each."""
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in order:
        for need in dict.fromkeys(node.needs):
            users[need].append(node)
    return users


def rebuild(node: Node, replaced: Mapping[Node, Node]) -> Node:
    """The node, made again on the replacements of its operands and sizes."""
    if all(replaced.get(need, need) is need for need in node.needs):
        return node

    def current(old: Node) -> Node:
        return replaced.get(old, old)

    attributes = {name: map_nodes(value, current) for name, value in node.attributes.items()}
    with made_for(node.origin):
        return node.op(*map(current, node.inputs), **attributes)


def substitute(
    outputs: Sequence[Node], replacements: Mapping[Node, Node], within: Callable[[Node], bool] | None = None
) -> list[Node]:
    """The outputs, made again with some nodes replaced."""
    replaced = dict(replacements)
    for node in in_order(outputs, lambda node: node not in replacements and (within is None or within(node))):
        replaced[node] = rebuild(node, replaced)
    return [replaced.get(output, output) for output in outputs]


def rewrite(outputs: Sequence[Node], rule: Callable[[Node, Node], Node | None]) -> list[Node]:
    """One pass from the leaves up.

    `rule(node, original)` sees each node on its rewritten operands, and returns a replacement or None.
    """
    replaced: dict[Node, Node] = {}
    for original in in_order(outputs):
        node = rebuild(original, replaced)
        with made_for(original.origin):
            replacement = rule(node, original)
        replaced[original] = node if replacement is None else replacement
    return [replaced[output] for output in outputs]


def apply(node: Node, value_of: Callable[[Node], Array]) -> tuple[Array, int]:
    """Run a node's numpy kernel outside a plan. Gives the value, and the bytes that were allocated for it."""

    def size_of(size: Node) -> int:
        return int(value_of(size))

    count = 0
    if node.shape and not node.is_constant:
        shape = map_nodes(node.shape, size_of)
        check_shape(shape)
        count = 0 if is_view(node) else math.prod(shape) * node.dtype.itemsize
        require_room(count, CONSTANTS)
    attributes = {name: map_nodes(value, size_of) for name, value in node.attributes.items()}
    with reservations():
        return node.op.kernel(np, *map(value_of, node.inputs), **attributes), count


def evaluate(node: Node, given: Mapping[Node, Array] | None = None) -> Array:
    """A node's value by the numpy kernels, with no plan. For constants and tests; it cannot run loops."""
    values = dict(given or {})
    with np.errstate(all="ignore"), reservations():
        for step in in_order([node], lambda step: step not in values):
            values[step], count = apply(step, values.__getitem__)
            reserve(count, CONSTANTS)
    return np.asarray(values[node])


def show(outputs: Sequence[Node]) -> str:
    """The graph as text, a node a line."""
    order = in_order(outputs)
    names = {node: f"%{index}" for index, node in enumerate(order)}
    lines = []
    for node in order:
        shown = {} if node.is_constant else node.attributes
        parts = [names[operand] for operand in node.inputs]
        parts += [f"{name}={map_nodes(value, names.__getitem__)}" for name, value in shown.items() if name != "key"]
        lines.append(f"{names[node]}: {node.dtype}{show_shape(node.shape)} = {node.op.name}({', '.join(parts)})")
    return "\n".join(lines)
