"""Traversal and rewriting. Nothing here recurses, so a graph may be as deep as it is large."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

import numpy as np

from graphmill_engine.core.footprint import check_shape, is_view
from graphmill_engine.core.node import Array, Node, made_for, map_nodes, set_origin, show_shape
from graphmill_engine.support.budget import require_room, reservations, reserve
from graphmill_engine.support.bulk import remembered_answers

CONSTANTS = "the values that follow from its constants"
_all_needs = attrgetter("needs")


def in_order(
    outputs: Iterable[Node],
    within: Callable[[Node], bool] | None = None,
    needs: Callable[[Node], Sequence[Node]] = _all_needs,
) -> list[Node]:
    """The outputs and all that they need, each after its needs. Nodes that `within` refuses are not entered."""
    if within is not None or needs is not _all_needs or (answers := remembered_answers()) is None:
        return _walk(outputs, within, needs)
    # Most passes change nothing, so the next one walks the same graph.
    outputs, (walked, order) = list(outputs), answers.get(in_order, (None, None))
    if outputs != walked:
        answers[in_order] = outputs, (order := _walk(outputs, within, needs))
    return list(order)


def _walk(
    outputs: Iterable[Node], within: Callable[[Node], bool] | None, needs: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[tuple[Node, Iterator[Node]]] = []  # Each node that has been entered, and those that come after it.
    waiting = iter(list(outputs))
    while True:
        for node in waiting:
            if node not in seen and (within is None or within(node)):
                seen.add(node)
                path.append((node, waiting))
                waiting = iter(needs(node))
                break
        else:
            if not path:
                return order
            node, waiting = path.pop()
            order.append(node)


def users_of(order: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    """For each node, those in `order` that need it, once each."""
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in order:
        for need in dict.fromkeys(node.needs):
            users[need].append(node)
    return users


def rebuild(node: Node, replaced: Mapping[Node, Node]) -> Node:
    """The node, made again on the replacements of its operands and sizes."""
    needs = tuple(map(replaced.get, node.needs, node.needs))
    if needs == node.needs:
        return node
    with made_for(node.origin):
        return _made_on(needs, node, replaced)


def _made_on(needs: tuple[Node, ...], node: Node, replaced: Mapping[Node, Node]) -> Node:
    count = len(node.inputs)
    inputs = needs[:count]
    if needs[count:] != node.needs[count:]:
        attributes = {name: map_nodes(value, lambda x: replaced.get(x, x)) for name, value in node.attributes.items()}
        return node.op(*inputs, **attributes)
    for new, old in zip(inputs, node.inputs):  # noqa: B905 (the keyword is slow, and they are equally long)
        if new.shape != old.shape or new.dtype != old.dtype:
            return node.op.make(inputs, node.attributes)
    return node.op.make(inputs, node.attributes, like=node)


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
    with made_for(""):
        for original in in_order(outputs):
            set_origin(original.origin)
            node, needs = original, original.needs
            if replaced and (needs := tuple(map(replaced.get, needs, needs))) != original.needs:
                node = _made_on(needs, original, replaced)
            if (replacement := rule(node, original)) is not None:
                node = replacement
            if node is not original:
                replaced[original] = node
    return [replaced.get(output, output) for output in outputs]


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
