"""What every target wants done first: drop gradient marks and ops that do nothing."""

from collections.abc import Callable, Sequence

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import CAST, add, divide, multiply, subtract, with_gradient
from graphmill_engine.core.indexing import densify, gather, scatter
from graphmill_engine.core.movement import RESHAPE, full, reshape
from graphmill_engine.core.node import INT32, SEVERAL, SMALL, Node, constant, is_scalar
from graphmill_engine.core.products import matmul
from graphmill_engine.core.sequences import per_row
from graphmill_engine.core.walk import evaluate, rewrite

Rule = Callable[[Node], Node | None]


def _unmark(node: Node) -> Node | None:
    return node.inputs[0] if node.op is with_gradient else None


def _fold_small(node: Node) -> Node | None:
    """Later passes match on the values of scalars. Large constants wait for `fold_constants`."""
    if not (node.needs and node.fixed) or node.dtype == SEVERAL or not all(need.is_constant for need in node.needs):
        return None
    if all(sizes.product(part.shape) <= SMALL for part in (node, *node.inputs)):
        return constant(evaluate(node), node.dtype)
    return None


def _drop_neutral(node: Node) -> Node | None:
    if node.op in (add, subtract, multiply, divide):
        neutral = 0 if node.op in (add, subtract) else 1
        for kept, other in (node.inputs, node.inputs[::-1])[: 2 if node.op in (add, multiply) else 1]:
            if is_scalar(other, neutral) and kept.shape == node.shape:
                return kept
    return None


def _drop_zero_points(node: Node) -> Node | None:
    """Symmetric quantisers write a zero for each channel. Subtracting it would take a wide copy of the weights."""
    if node.op is not subtract or node.dtype != INT32 or node.inputs[0].shape != node.shape:
        return None
    taken = node.inputs[1]
    while taken.op in (CAST, RESHAPE):
        taken = taken.inputs[0]
    is_zero = taken.is_constant and node.inputs[1].fixed and not taken.value.any()
    return node.inputs[0] if is_zero else None


def _look_up_rows(node: Node) -> Node | None:
    """A sparse matrix times a dense one is a sum of the dense one's rows."""
    if node.op is not matmul or node.inputs[1].rank != 2:
        return None
    left, table = node.inputs
    if left.op is RESHAPE and left.shape[-1:] == left.inputs[0].shape[-1:]:
        left = left.inputs[0]
    if left.op is not densify:
        return None
    rows, columns, values = left.inputs
    zeros = full((left.shape[0], table.shape[1]), 0, node.dtype)
    return reshape(scatter(zeros, rows, gather(table, columns) * per_row(values, 2)), node.shape)


def first_of(rules: Sequence[Rule]) -> Callable[[Node, Node], Node | None]:
    return lambda node, original: next((found for rule in rules if (found := rule(node)) is not None), None)


def clean_up(outputs: Sequence[Node]) -> list[Node]:
    return rewrite(outputs, first_of([_unmark, _fold_small, _drop_neutral, _drop_zero_points, _look_up_rows]))
