"""Laying out the right operand of each product as the micro-kernel reads it.

Packing is ordinary graph. For weights it is folded at compile time, once for all the plans of a program.
"""

from collections.abc import Sequence

from graphmill_engine.backends.cpu.products import panel_width
from graphmill_engine.backends.cpu.target import Target
from graphmill_engine.backends.fusion.forms import CONTRACT, COPY
from graphmill_engine.backends.fusion.kernels import Index, row_major
from graphmill_engine.backends.fusion.views import VIEWS, source_indices
from graphmill_engine.core import sizes
from graphmill_engine.core.movement import move_axis, pad_axis, reshape
from graphmill_engine.core.node import Node, Size
from graphmill_engine.core.walk import rewrite


def _column_step(right: Node, column: int) -> Size:
    """How far apart the columns lie in the memory behind a view."""
    indices = tuple(map(Index.of, range(right.rank)))
    while right.op in VIEWS and (found := source_indices(right, indices)) is not None:
        right, indices = right.inputs[0], found
    return row_major(indices, right.shape).step(column)


def _is_worth_packing(product: Node, column: int) -> bool:
    right = product.inputs[1]
    if right.fixed or _column_step(right, column) != 1:
        return True
    # Rows that are far apart in memory evict each other from the cache, which matters only if they are read often.
    depth, rows = sizes.product(right.shape[column + 1 :]), product.shape[-2]
    deep, tall = not isinstance(depth, int) or depth >= 256, not isinstance(rows, int) or rows >= 48
    return deep and tall and isinstance(product.shape[-1], int) and product.shape[-1] >= 128


def pack_products(outputs: Sequence[Node], target: Target) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not CONTRACT or node["panel"]:
            return None
        left, right = node.inputs
        column, columns = right.rank - node["depth"] - 1, node.shape[-1]
        if not _is_worth_packing(node, column):
            return None
        width = panel_width(columns, node.dtype, target)
        panels = sizes.ceiling_divide(columns, width)
        padded = pad_axis(right, column, 0, panels * width - columns)
        split = reshape(padded, (*right.shape[:column], panels, width, *right.shape[column + 1 :]))
        packed = move_axis(split, column + 1, -1)
        return CONTRACT(left, packed if packed.fixed else COPY(packed, key=0), **{**node.attributes, "panel": width})

    return rewrite(outputs, rule)
