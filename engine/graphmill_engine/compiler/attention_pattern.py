"""Recognising attention among core ops: a product, elementwise work on it, a softmax, and a second product."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphmill_engine.core.elementwise import divide, equal, exp, invert, multiply, select, subtract
from graphmill_engine.core.movement import BROADCAST, RESHAPE
from graphmill_engine.core.node import Node, is_scalar
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.walk import in_order

_LONGEST_CHAIN = 16
_MOST_SEARCHED = 64


class Pattern(NamedTuple):
    """The nodes of one attention, from the first product up to the left operand of the second."""

    scores: Node
    modifiers: list[Node]
    """Those between the scores and the softmax, each after its operands."""
    softmax: list[Node]
    after: list[Node]
    """Those between the softmax and the second product, each after its operands."""

    def nodes(self) -> list[Node]:
        return [self.scores, *self.modifiers, *self.softmax, *self.after]


def _reduces_rows(node: Node, kind: str, operand: Node) -> bool:
    return node.op is REDUCE and node.inputs[0] is operand and (node["kind"], node["axes"]) == (kind, (node.rank - 1,))


def _softmax_nodes(weights: Node) -> list[Node] | None:
    """If it is a softmax over the last axis, its nodes. The first of them is its operand's maximum."""
    if weights.op not in (multiply, divide):
        return None
    raised, total = weights.inputs
    scaling = [weights]
    if weights.op is multiply:
        if total.op is not divide or not is_scalar(total.inputs[0], 1):
            return None
        scaling, total = [total, weights], total.inputs[1]
    if raised.op is not exp or (shifted := raised.inputs[0]).op is not subtract:
        return None
    x, top = shifted.inputs
    is_softmax = _reduces_rows(top, "max", x) and _reduces_rows(total, "sum", raised)
    return [top, shifted, raised, total, *scaling] if is_softmax else None


def _is_nan_of(condition: Node, x: Node) -> bool:
    return condition.op is invert and condition.inputs[0].op is equal and condition.inputs[0].inputs == (x, x)


def _moves_only_the_batch(node: Node) -> bool:
    return node.op in (RESHAPE, BROADCAST) and node.shape[-2:] == node.inputs[0].shape[-2:]


def _beneath_weights(weights: Node) -> tuple[Node, list[Node]]:
    """Exporters reshape the softmax, and zero the rows that a mask leaves undefined. This passes over those nodes."""
    passed: list[Node] = []
    while len(passed) < _LONGEST_CHAIN:
        if _moves_only_the_batch(weights):
            passed, weights = [weights, *passed], weights.inputs[0]
            continue
        if weights.op is not select:
            break
        condition, replacement, kept = weights.inputs
        if not is_scalar(replacement, 0) or kept.shape != weights.shape:
            break
        if _is_nan_of(condition, kept):
            passed, weights = [condition.inputs[0], condition, weights, *passed], kept
        elif condition.shape[-1:] == (1,):
            passed, weights = [weights, *passed], kept
        else:
            break
    return weights, passed


def _pointwise_operands(node: Node) -> Sequence[Node]:
    """Those that may be scores, if the node is."""
    if node.op.elementwise:
        return [x for x in node.inputs if x.shape == node.shape]
    return node.inputs if node.op is BROADCAST or _moves_only_the_batch(node) else ()


def _modified_product(modified: Node) -> tuple[Node, list[Node]] | None:
    """The nearest product that a value follows from element by element, and the nodes on the way from it."""
    near = [modified]
    for node in near:
        if node.op is matmul:
            following = {node: None}
            for other in in_order([modified], set(near).__contains__):
                if any(operand in following for operand in other.inputs):
                    following[other] = None
            return node, list(following)[1:]
        if len(near) < _MOST_SEARCHED:
            near += [x for x in _pointwise_operands(node) if not x.fixed]
    return None


def _has_plain_batch(pattern: Pattern) -> bool:
    """The batch may be split into heads and merged again, once. Masks, biases and stretching need it split."""
    nodes = [pattern.scores, *pattern.modifiers, pattern.softmax[-1], *pattern.after]
    finest = max(node.rank for node in nodes)
    changes = [node.rank - node.inputs[0].rank for node in nodes if node.op is RESHAPE]
    if changes != [change for change in (finest - nodes[0].rank, nodes[-1].rank - finest) if change]:
        return False
    inside = set(pattern.nodes())
    for node in nodes[1:]:
        if node.op is BROADCAST and node.inputs[0].rank < finest:
            return False
        if node.rank < finest and any(x not in inside and set(x.shape) - {1} for x in node.inputs):
            return False
    return True


def attention_before(product: Node, users: Mapping[Node, Sequence[Node]]) -> Pattern | None:
    """The attention that ends in this product, if nothing else uses its nodes."""
    weights, after = _beneath_weights(product.inputs[0])
    if not (softmax := _softmax_nodes(weights)) or not (chain := _modified_product(softmax[0].inputs[0])):
        return None
    pattern = Pattern(*chain, softmax, after)
    inside = set(pattern.nodes())
    is_private = all(user in inside or user is product for node in inside for user in users[node])
    if not is_private or product.inputs[1] in inside or len(pattern.modifiers) > _LONGEST_CHAIN:
        return None
    if not all(node.op.elementwise or _pointwise_operands(node) for node in pattern.modifiers):
        return None
    return pattern if product.shape[:-2] == product.inputs[0].shape[:-2] and _has_plain_batch(pattern) else None
