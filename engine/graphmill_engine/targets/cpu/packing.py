"""Laying out the right operand of each product as the micro-kernel reads it.

Packing is ordinary graph. For weights it is folded at compile time, once for all the plans of a program.
"""

from collections.abc import Sequence

from graphmill_engine.compiler.forms import CONTRACT, COPY
from graphmill_engine.compiler.kernels import Index, row_major
from graphmill_engine.compiler.views import VIEWS, source_indices
from graphmill_engine.core import sizes
from graphmill_engine.core.movement import move_axis, pad_axis, reshape
from graphmill_engine.core.node import Node, Size
from graphmill_engine.core.walk import in_order, rewrite, users_of
from graphmill_engine.targets.cpu.cells import count_gates
from graphmill_engine.targets.cpu.products import panel_width
from graphmill_engine.targets.cpu.target import Target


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
    users = users_of(in_order(outputs))

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not CONTRACT or node["panel"]:
            return None
        left, right = node.inputs
        column = right.rank - node["depth"] - 1
        if not _is_worth_packing(node, column):
            return None
        gates = count_gates(original, users)
        width = panel_width(node.shape[-1], node.dtype, target, gates)
        before, units, after = right.shape[:column], node.shape[-1] // gates, right.shape[column + 1 :]
        panels, share = sizes.ceiling_divide(units, width // gates), width // gates
        if gates == 1:
            split = reshape(pad_axis(right, column, 0, panels * width - units), (*before, panels, width, *after))
        else:
            padded = pad_axis(reshape(right, (*before, gates, units, *after)), column + 1, 0, panels * share - units)
            by_panel = move_axis(reshape(padded, (*before, gates, panels, share, *after)), column, column + 1)
            split = reshape(by_panel, (*before, panels, width, *after))
        packed = move_axis(split, column + 1, -1)
        layout = {"panel": width, "gates": gates}
        return CONTRACT(left, packed if packed.fixed else COPY(packed, key=0), **{**node.attributes, **layout})

    return rewrite(outputs, rule)
