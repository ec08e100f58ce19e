"""Laying out the right operand of each product as the micro-kernel reads it.

Packing is ordinary graph. For weights it is folded at compile time, once for all the plans of a program.
"""

from collections.abc import Sequence

from graphmill_engine.compiler.forms import COPY
from graphmill_engine.compiler.products import CONTRACT
from graphmill_engine.compiler.views import step_along
from graphmill_engine.core import sizes
from graphmill_engine.core.movement import move_axis, pad_axis, reshape, swap_last_axes
from graphmill_engine.core.node import Node
from graphmill_engine.core.walk import rewrite
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.tiling import panel_width


def _is_worth_packing(product: Node, column: int) -> bool:
    left, right = product.inputs
    if right.fixed or product["gates"] > 1 or product["group"] > 1:
        return True
    depth, rows = sizes.product(right.shape[column + 1 :]), product.shape[-2]
    if step_along(right, column) != 1:
        # A transposed input is read where it lies, unless the sums are short or the rows known to be many.
        along_sum = product["depth"] == 1 and all(step_along(x, x.rank - 1) == 1 for x in (left, right))
        suits = rows <= 8 if isinstance(rows, int) else not isinstance(depth, int) or depth >= 128
        return not (along_sum and suits and product.dtype.kind == "f")
    # Rows that are far apart in memory evict each other from the cache, which matters only if they are read often.
    deep, tall = not isinstance(depth, int) or depth >= 256, not isinstance(rows, int) or rows >= 48
    return deep and tall and isinstance(product.shape[-1], int) and product.shape[-1] >= 128


def _in_panels(right: Node, column: int, width: int, gates: int) -> Node:
    """From (..., columns, *depth) to (..., panels, *depth, width). A panel holds an equal share of each gate."""
    before, units, depth = right.shape[:column], right.shape[column] // gates, right.shape[column + 1 :]
    share = width // gates
    panels = sizes.ceiling_divide(units, share)
    if gates == 1:
        split = pad_axis(right, column, 0, panels * width - units)
    else:
        padded = pad_axis(reshape(right, (*before, gates, units, *depth)), column + 1, 0, panels * share - units)
        split = move_axis(reshape(padded, (*before, gates, panels, share, *depth)), column, column + 1)
    return move_axis(reshape(split, (*before, panels, width, *depth)), column + 1, -1)


def pack_products(outputs: Sequence[Node], processor: Processor) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not CONTRACT or node["panel"]:
            return None
        left, right = node.inputs
        column, group = right.rank - node["depth"] - 1, node["group"]
        if not _is_worth_packing(node, column):
            return None
        width = panel_width(node.shape[-1], node.dtype, processor, node["gates"])
        panels = packed = _in_panels(right, column, width, node["gates"])
        if group > 1:  # The values of a column that one instruction takes lie together, within their rows of the panel.
            *rest, depth, _ = panels.shape
            packed = swap_last_axes(reshape(panels, (*rest, depth // group, group, width)))
        packed = reshape(packed if packed.fixed else COPY(packed, key=0), panels.shape)
        return CONTRACT(left, packed, **{**node.attributes, "panel": width})

    return rewrite(outputs, rule)
