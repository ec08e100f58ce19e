"""Which element of its operand a movement op reads. Such ops cost nothing inside a kernel."""

from collections.abc import Sequence

from graphmill_engine.compiler.kernels import Index, row_major
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import BROADCAST, PAD, RESHAPE, SLICE, TRANSPOSE, inverse_order, windows
from graphmill_engine.core.node import Node, Shape, Size, as_size

VIEWS = (BROADCAST, PAD, RESHAPE, SLICE, TRANSPOSE, windows, checked)
Indices = tuple[Index, ...]


def broadcast_indices(indices: Indices, shape: Shape) -> Indices:
    """An element's indices in an operand of this shape, which broadcasts."""
    trailing = indices[len(indices) - len(shape) :]
    return tuple(Index() if size == 1 else index for index, size in zip(trailing, shape, strict=True))


def window_indices(
    indices: Indices, axes: Sequence[int], strides: Sequence[int], dilations: Sequence[int], **_: object
) -> Indices:
    """Where in the source an element of `windows` lies."""
    rank = len(indices) - len(axes)
    found = list(indices[:rank])
    for axis, within, stride, dilation in zip(axes, indices[rank:], strides, dilations, strict=True):
        found[axis] = Index.combination([(found[axis], stride), (within, dilation)])
    return tuple(found)


def _split_indices(indices: Indices, shape: Shape, source: Shape) -> Indices | None:
    """Through a reshape that only splits axes. One that merges them is not linear in the indices."""
    pending = [(index, size) for index, size in zip(indices, shape, strict=True) if size != 1][::-1]
    found = []
    for wanted in source:
        parts = []
        covered: Size = 1
        while covered != wanted and pending:
            parts.append(pending.pop())
            covered = as_size(covered * parts[-1][1])
        if covered != wanted:
            return None
        found.append(row_major([index for index, _ in parts], [size for _, size in parts]))
    return None if pending else tuple(found)


def source_indices(view: Node, indices: Indices) -> Indices | None:
    """The operand's indices for an element of a view; None if the operand must be stored to be read that way."""
    source = view.inputs[0].shape
    if view.op is RESHAPE:
        return _split_indices(indices, view.shape, source)
    if view.op is TRANSPOSE:
        return tuple(indices[axis] for axis in inverse_order(view["order"]))
    if view.op is SLICE:
        parts = zip(indices, view["steps"], view["starts"], strict=True)
        return tuple(Index.combination([(index, step)], start) for index, step, start in parts)
    if view.op is PAD:
        pairs = zip(indices, view["before"], strict=True)
        return tuple(Index.combination([(index, 1)], -before) for index, before in pairs)
    if view.op is windows:
        return window_indices(indices, **view.attributes)
    if view.op is BROADCAST:
        found = list(broadcast_indices(indices, source))
        for axis, (size, target) in enumerate(zip(source, view.shape[view.rank - len(source) :], strict=True)):
            if isinstance(size, Node) and size is not target:  # The step is 0 if the size turns out to be 1.
                found[axis] = Index.combination([(found[axis], sizes.smaller(size - 1, 1))])
        return tuple(found)
    return indices


def _steps_along(x: Node, axis: int) -> list[Size]:
    """How many elements apart a value's neighbours along an axis lie: in itself, then in what each view shows."""
    indices = tuple(map(Index.of, range(x.rank)))
    steps = [row_major(indices, x.shape).step(axis)]
    while x.op in VIEWS and (found := source_indices(x, indices)) is not None:
        x, indices = x.inputs[0], found
        steps.append(row_major(indices, x.shape).step(axis))
    return steps


def step_along(x: Node, axis: int) -> Size:
    """The step in the memory behind all of its views. A kernel finds another if one of the views is stored."""
    return _steps_along(x, axis)[-1]


def has_contiguous_rows(x: Node) -> bool:
    """Whether neighbours along the last axis are sure to be neighbours in memory.

    Any of the views may end up stored in its own layout, as padding always is before a product.
    """
    return all(step == 1 for step in _steps_along(x, x.rank - 1))
