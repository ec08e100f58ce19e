"""Matrix products and convolutions, as contractions of views that keep their operands' own types.

In the core graph a product's operands have the type of its sums. Here each is traced back to the narrowest type that
holds its values, the target says which types its instructions take, and the operands are cast to those. Scales,
biases and activations stay elementwise nodes, which grouping then makes the kernel's epilogue.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.compiler.forms import COPY, checks_of, compiled_op
from graphmill_engine.compiler.operands import (
    Centred,
    beneath_views,
    centred,
    holds,
    is_integer,
    narrowed,
    narrowest_type,
    shifted,
)
from graphmill_engine.compiler.views import has_contiguous_rows
from graphmill_engine.core.elementwise import CAST, cast, checked
from graphmill_engine.core.movement import drop_axes, expand_axes, move_axis, pad_axis, reshape, swap_last_axes, windows
from graphmill_engine.core.node import FLOAT32, INT16, INT32, DType, Node, Shape
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.walk import rewrite

CONTRACT = compiled_op("contract")
"""The sum of `left * right` over their last `depth` axes, in `dtype`. The other axes broadcast to `shape`.

The operands may be narrower than the sums. The last axis of `shape` is the column, along which `left` has size 1.

label    the op that it came from
group    how many neighbours along the last axis one instruction takes; they are neighbours in memory too
gates    into how many equal ranges a recurrent cell cuts the columns (`cells`)
panel    if not 0, `right` is packed: its column axis counts panels of so many columns, which lie along an extra last
         axis, and an Access to it gives the distance between panels as the column's step
blocks   None, or a target's description of weights that `right` holds in blocks (`block_weights`)
"""


class Product(NamedTuple):
    """What a target is told about a product. `left` and `right` are the narrowest types that hold their values."""

    left: DType
    right: DType
    sums: DType
    precision: DType | None
    """A float type to which both operands may be rounded."""
    has_weights: bool
    """Whether the right operand is fixed."""
    left_shifts: bool = False
    right_shifts: bool = False
    """Whether an operand is bytes less a zero point. It can then be read as int8 or uint8, and the sums corrected."""


class Multiplication(NamedTuple):
    """How a target does a product: the types in which it reads the operands, and the `group` of CONTRACT."""

    left: DType
    right: DType
    group: int = 1


def summed_axes(product: Node) -> list[int]:
    """Those of the right operand of a matrix product or a convolution."""
    rank = product.inputs[1].rank
    return [rank - 2] if product.op is matmul else list(range(rank - 1))


def contract(left: Node, right: Node, *, depth: int, dtype: DType, shape: Shape, label: str, group: int = 1) -> Node:
    return CONTRACT(
        left, right, depth=depth, dtype=dtype, shape=shape, label=label, group=group, gates=1, panel=0, blocks=None
    )


def contract_matrices(left: Node, right: Node, dtype: DType, shape: Shape, label: str, group: int = 1) -> Node:
    rows, columns = expand_axes(left, [left.rank - 1]), expand_axes(swap_last_axes(right), [right.rank - 2])
    return contract(rows, columns, depth=1, dtype=dtype, shape=shape, label=label, group=group)


def _in_whole_groups(left: Node, right: Node, group: int) -> tuple[Node, Node]:
    """Both with zeros added to the axis that is summed: the left one's last, and the right one's last but one."""
    if group == 1:
        return left, right
    missing = (0 - left.shape[-1]) % group
    left, right = pad_axis(left, left.rank - 1, 0, missing), pad_axis(right, right.rank - 2, 0, missing)
    return left if has_contiguous_rows(left) else COPY(left, key=0), right


def _from_matmul(node: Node, left: Node, right: Node, group: int) -> Node:
    return contract_matrices(*_in_whole_groups(left, right, group), node.dtype, node.shape, "matmul", group)


def _patches(node: Node, x: Node) -> Node:
    """From (batch, *image, groups, channels) to (batch, *places, groups, *window, channels)."""
    window = node.inputs[1].shape[:-2]
    geometry = {"axes": range(1, len(window) + 1), "strides": node["strides"], "dilations": node["dilations"]}
    return move_axis(windows(x, window=window, **geometry), len(window) + 2, -1)


def _from_convolution(node: Node, x: Node, weights: Node, group: int) -> Node:
    groups, spatial = node["groups"], weights.rank - 2
    x, weights = _in_whole_groups(reshape(x, (*x.shape[:-1], groups, weights.shape[-2])), weights, group)
    patches, kernels, shape = _patches(node, x), move_axis(weights, -1, 0), node.shape
    if groups > 1:
        shape = (*shape[:-1], groups, shape[-1] // groups)
        patches, kernels = expand_axes(patches, [spatial + 2]), reshape(kernels, (*shape[-2:], *kernels.shape[1:]))
    sums = contract(
        patches, kernels, depth=spatial + 1, dtype=node.dtype, shape=shape, label="convolution", group=group
    )
    return reshape(sums, node.shape)


def _from_depthwise(node: Node, x: Node, weights: Node) -> Node:
    """Nothing is summed across channels, so it is a reduction of elementwise products, with the channels last."""
    spatial = weights.rank - 2
    patches = _patches(node, reshape(x, (*x.shape[:-1], node["groups"], 1)))
    patches = move_axis(drop_axes(patches, [patches.rank - 1]), spatial + 1, -1)
    products = cast(patches, node.dtype) * drop_axes(weights, [spatial])
    taps = range(spatial + 1, 2 * spatial + 1)
    return drop_axes(reduce(products, "sum", taps), taps)


def allow_rounding(outputs: Sequence[Node], precision: DType) -> list[Node]:
    """Let the target round the operands of every float32 product that its model does not already give a precision."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.op not in (matmul, convolution) or node.dtype != FLOAT32 or "precision" in node.attributes:
            return None
        return node.op(*node.inputs, **node.attributes, precision=precision)

    return rewrite(outputs, rule)


def _row_sums(node: Node, left: Node) -> Node:
    """For each row of a product's result, the sum of what it takes from the left operand."""
    sums = reduce(cast(left, node.dtype), "sum", [left.rank - 1])
    if node.op is matmul:
        return sums
    patches = _patches(node, expand_axes(sums, [sums.rank]))
    return reshape(reduce(patches, "sum", range(node.rank, patches.rank)), (*node.shape[:-1], 1))


def _for_columns(node: Node, x: Node) -> Node:
    """From the layout of the right operand, with size 1 along the summed axes, to that of the result."""
    return x if node.op is matmul else reshape(x, x.shape[-1:])


class _Contractor:
    def __init__(self, choose: Callable[[Product], Multiplication]) -> None:
        self._choose = choose
        self.stored_as: dict[Node, tuple[DType, int]] = {}
        """For wide integer values: the type in which a product reads them, and what is first added."""

    def contraction(self, node: Node) -> Node:
        left, right = checked(node.inputs[0], checks=checks_of(node)), node.inputs[1]
        if node.op is convolution and right.shape[-2] == 1 and right.shape[-1] == node["groups"] > 1:
            return _from_depthwise(node, self._narrowed(left, narrowest_type(left)), right)
        summed = summed_axes(node)
        left_bytes = right_bytes = None
        if node.dtype == INT32:
            left_bytes = centred(left, range(left.rank))
            right_bytes = centred(right, summed) if node.attributes.get("groups", 1) == 1 else None
        types = narrowest_type(left), narrowest_type(right), node.dtype, node.attributes.get("precision")
        chosen = self._choose(Product(*types, right.fixed, left_bytes is not None, right_bytes is not None))
        read_left, left_offset = self._as_read(left, chosen.left, left_bytes)
        read_right, right_offset = self._as_read(right, chosen.right, right_bytes)
        sums = (_from_matmul if node.op is matmul else _from_convolution)(node, read_left, read_right, chosen.group)
        # (left + a) @ (right + b) is too large by a times each column's sum, and by b times each row's, with its a.
        if left_offset is not None:
            sums = sums - left_offset * _for_columns(node, reduce(right, "sum", summed))
        if right_offset is not None:
            sums = sums - _row_sums(node, read_left) * _for_columns(node, right_offset)
        return sums

    def _as_read(self, x: Node, dtype: DType, as_bytes: Centred | None) -> tuple[Node, Node | None]:
        """An operand in the chosen type, and the offset that had to be added to make it fit."""
        if as_bytes is None or holds(dtype, x):
            return self._narrowed(x, dtype), None
        if (shift := as_bytes.shift_to(dtype)) and not x.fixed:
            self.stored_as.setdefault(as_bytes.widened, (dtype, shift))
        return as_bytes.as_bytes(dtype)

    def note_narrowing(self, x: Node, dtype: DType) -> None:
        if np.can_cast(x.dtype, INT32) and holds(dtype, x) and (wide := cast(x, INT32)).op.elementwise:
            self.stored_as.setdefault(wide, (dtype, 0))

    def _narrowed(self, x: Node, dtype: DType) -> Node:
        if x.dtype == INT32 != dtype and not x.fixed:
            self.note_narrowing(beneath_views(x)[1], dtype)
        return narrowed(x, dtype)


def _store_once(outputs: Sequence[Node], stored_as: Mapping[Node, tuple[DType, int]]) -> list[Node]:
    """Whatever else needs a value that a product reads narrow, such as a residual sum, widens that same form."""
    forms: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if original not in stored_as:
            return forms.get(original)
        dtype, shift = stored_as[original]
        form = forms[shifted(original, shift, dtype)] = shifted(node, shift, dtype)
        return cast(form, node.dtype) - shift if shift else cast(form, node.dtype)

    return rewrite(outputs, rule)


def to_contractions(
    outputs: Sequence[Node], can_print: Callable[[Node], bool], choose: Callable[[Product], Multiplication]
) -> list[Node]:
    """Rewrite the products that the target will compile. Fixed ones are left to constant folding."""
    contractor = _Contractor(choose)

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is CAST and node.dtype == INT16 and not node.fixed and is_integer(node.inputs[0].dtype):
            contractor.note_narrowing(node.inputs[0], INT16)  # A target's own algorithm has done it.
        is_compiled = node.op in (matmul, convolution) and not node.fixed and can_print(node)
        return contractor.contraction(node) if is_compiled else None

    contracted = rewrite(outputs, rule)
    return _store_once(contracted, contractor.stored_as) if contractor.stored_as else contracted
