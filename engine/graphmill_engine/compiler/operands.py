"""What a product's operand really holds, beneath its views and casts: its narrowest type, and its zero point."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from graphmill_engine.compiler.views import VIEWS, step_along
from graphmill_engine.core.elementwise import CAST, bitwise_and, cast, is_float, subtract
from graphmill_engine.core.movement import PAD, SLICE, broadcast, reshape
from graphmill_engine.core.node import INT8, INT16, UINT8, DType, Node, constant
from graphmill_engine.core.walk import evaluate

_MOST_TRACED = 16


def beneath_views(x: Node) -> tuple[list[Node], Node]:
    """The views that lead to a node, outermost first, and what they show. Padding counts if it is with zeros."""
    views: list[Node] = []
    while x.op in VIEWS and not (x.op is PAD and x["fill"] != 0) and len(views) < _MOST_TRACED:
        views.append(x)
        x = x.inputs[0]
    return views, x


def through_views(x: Node, views: Sequence[Node], fill: int = 0) -> Node:
    """The same views, of another value."""
    for view in reversed(views):
        x = view.op(x, **({**view.attributes, "fill": fill} if view.op is PAD else view.attributes))
    return x


def _changes_along(x: Node, axis: int) -> bool:
    return x.shape[axis] != 1 and step_along(x, axis) != 0


def for_each_column(parameter: Node, source: Node, views: Sequence[Node], summed: Sequence[int]) -> Node | None:
    """A scale or zero point of `source`, as the views show it. None if it changes along the axes that are summed."""
    if set(parameter.shape) <= {1}:
        return reshape(parameter, ())
    shown = through_views(broadcast(parameter, source.shape), views)
    if any(view.op is PAD for view in views) or any(_changes_along(shown, axis) for axis in summed):
        return None
    shape = [1 if axis in summed else size for axis, size in enumerate(shown.shape)]
    return SLICE(shown, starts=(0,) * shown.rank, steps=(1,) * shown.rank, shape=shape)


def is_integer(dtype: DType) -> bool:
    """True for numpy's integers and for the narrow ones of ml_dtypes."""
    return dtype.kind in "iu" or dtype.name.startswith(("int", "uint"))


def _limits(dtype: DType) -> tuple[int, int]:
    describe: Any = ml_dtypes.iinfo
    limits = describe(dtype)
    return int(limits.min), int(limits.max)


def bounds(x: Node, depth: int = 6) -> tuple[int, int]:
    """The least and the greatest that an integer value's elements, or a zero of its padding, can be."""
    _, x = beneath_views(x)
    low, high = limits = _limits(x.dtype)
    if x.is_constant and (x.dtype.itemsize > 1 or x.value.size <= 1 << 16):
        return int(x.value.min(initial=0)), int(x.value.max(initial=0))
    if depth and x.op is CAST and is_integer(x.inputs[0].dtype):
        low, high = bounds(x.inputs[0], depth - 1)
    elif depth and x.op is subtract:
        (low, high), (least_taken, most_taken) = (bounds(operand, depth - 1) for operand in x.inputs)
        if (taken := x.inputs[1]).is_constant and taken.value.size:
            least_taken, most_taken = int(taken.value.min()), int(taken.value.max())
        low, high = min(low - most_taken, 0), max(high - least_taken, 0)
    elif x.op is bitwise_and and x.dtype.kind == "u":
        high = bounds(x.inputs[1], 0)[1]
    return (low, high) if limits[0] <= low and high <= limits[1] else limits


def holds(dtype: DType, x: Node) -> bool:
    """Whether a type has room for all of an integer value."""
    (low, high), (least, greatest) = bounds(x), _limits(dtype)
    return least <= low and high <= greatest


def _is_widening(x: Node) -> bool:
    """Whether it is a cast that changes no value. One from integers to floats counts only for weights."""
    if x.op is not CAST:
        return False
    (source,) = x.inputs
    if is_float(x.dtype) and is_integer(source.dtype):
        return x.fixed and x.dtype.itemsize >= 4 and holds(INT16, source)
    return is_float(x.dtype) == is_float(source.dtype) and bool(np.can_cast(source.dtype, x.dtype))


def narrowest_type(x: Node) -> DType:
    if is_float(x.dtype):
        _, source = beneath_views(x)
        if not _is_widening(source):
            return x.dtype
        if is_float((x := source.inputs[0]).dtype):
            return x.dtype
    return next((dtype for dtype in (INT8, UINT8, INT16) if holds(dtype, x)), x.dtype)


def narrowed(x: Node, dtype: DType) -> Node:
    """The value in another type. The cast goes beneath the views, where it joins or undoes what made the value."""
    if x.dtype == dtype:
        return x
    views, source = beneath_views(x)
    return through_views(cast(source.inputs[0] if _is_widening(source) else source, dtype), views)


class Centred(NamedTuple):
    """An operand that is views of bytes less their zero point."""

    views: list[Node]
    widened: Node
    """The bytes, cast to the type of the sums."""
    zero_point: Node
    """One number, or one for each column, in the layout of the operand."""

    def shift_to(self, dtype: DType) -> int:
        """What must be added to the bytes, and to their zero point, to fill the range of int8 or uint8."""
        return _limits(dtype)[0] - _limits(self.widened.inputs[0].dtype)[0]

    def as_bytes(self, dtype: DType) -> tuple[Node, Node]:
        """The operand plus an offset, in int8 or uint8; and that offset."""
        shift = self.shift_to(dtype)
        offset = self.zero_point + shift
        fill = int(evaluate(offset)) if any(view.op is PAD for view in self.views) else 0
        return through_views(shifted(self.widened, shift, dtype), self.views, fill), offset


def shifted(x: Node, shift: int, dtype: DType) -> Node:
    source = x.inputs[0] if _is_widening(x) and not shift else x
    return cast(source + shift if shift else source, dtype)


def centred(x: Node, summed: Sequence[int]) -> Centred | None:
    """None unless its zero point stays the same along the summed axes, and is known wherever padding needs it."""
    views, source = beneath_views(x)
    widened, zero_point = source.inputs if source.op is subtract else (source, constant(0, x.dtype))
    if widened.op is not CAST or widened.inputs[0].dtype not in (INT8, UINT8) or widened.shape != source.shape:
        return None
    (low, high), (least, greatest) = bounds(zero_point), _limits(widened.inputs[0].dtype)
    if any(view.op is PAD for view in views) and not (zero_point.fixed and least <= low and high <= greatest):
        return None
    found = for_each_column(zero_point, source, views, summed)
    return None if found is None else Centred(views, widened, found)
