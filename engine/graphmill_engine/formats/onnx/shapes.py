"""Seeing through shape arithmetic.

ONNX computes shapes with ordinary ops on small integer tensors. Here each element of such a tensor is traced
back to a core size, so that dimensions that are equal by construction are the same node, and nothing about them
is left for run time.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce as fold_left
from typing import Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import (
    CAST,
    add,
    cast,
    checked,
    equal,
    floor_divide,
    less,
    less_equal,
    maximum,
    minimum,
    multiply,
    select,
    subtract,
    with_gradient,
)
from graphmill_engine.core.indexing import GATHER
from graphmill_engine.core.movement import (
    BROADCAST,
    CONCATENATE,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    concatenate,
    reshape,
    slice_axis,
)
from graphmill_engine.core.node import (
    BOOL,
    INT32,
    INT64,
    OPS,
    SEVERAL,
    SMALL,
    Node,
    Shape,
    Size,
    as_node,
    as_size,
    constant,
    show_shape,
)
from graphmill_engine.core.reductions import COMBINERS, REDUCE
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.walk import evaluate, in_order
from graphmill_engine.support.bulk import remembered_answers
from graphmill_engine.support.errors import ModelError, UnsupportedError

Integers: TypeAlias = Node | Sequence[int]
"""An operand that older opsets give as an attribute."""
T = TypeVar("T")

_MOVES = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, CONCATENATE)
_MOST_SETTLED = 16
_MOST_TRACED = 256
_MOST_EVALUATED = 1 << 16
_dimensions: ContextVar[set[Node]] = ContextVar("dimensions")
"""Sizes that have been seen in a shape. They are assumed never to be negative, whatever their form."""


@contextmanager
def noting_dimensions(seen: set[Node] | None = None) -> Iterator[None]:
    """Collect them in `seen`; or else for this block alone, because it may not run."""
    token = _dimensions.set(set(_dimensions.get()) if seen is None else seen)
    try:
        yield
    finally:
        _dimensions.reset(token)


def _remembered(function: Callable[[Node], T]) -> Callable[[Node], T]:
    """Each layer of a model takes the same shapes apart. An answer holds until another dimension is noted."""

    def recall(node: Node) -> T:
        if (answers := remembered_answers()) is None:
            return function(node)
        seen = _dimensions.get()
        if (question := (function, node, id(seen), len(seen))) not in answers:
            answers[question] = function(node), seen  # Keeping the set keeps its id from being given to another.
        found: T = answers[question][0]
        return found

    return recall


def note_dimensions(shape: Shape) -> None:
    _dimensions.get().update(size for size in shape if isinstance(size, Node))


def never_negative(size: Size) -> bool:
    return sizes.never_negative(size, _dimensions.get())


def larger(left: Size, right: Size) -> Size:
    return sizes.larger(left, right, _dimensions.get())


def smaller(left: Size, right: Size) -> Size:
    return sizes.smaller(left, right, _dimensions.get())


def pick(condition: Node | bool, chosen: Size, otherwise: Size) -> Size:
    if isinstance(condition, Node):
        return as_size(select(condition, as_node(chosen), as_node(otherwise)))
    return chosen if condition else otherwise


def wrapped(index: Size, size: Size) -> Size:
    """An index that counts from the end if it is negative."""
    return as_size(index if never_negative(index) else pick(index < 0, index + size, index))


def known(node: Node) -> NDArray[Any] | None:
    """The value, if it follows from constants with little work."""
    while node.op is with_gradient:
        node = node.inputs[0]
    if node.is_constant:
        return np.asarray(node.value)
    entered = itertools.count(1)
    if not node.fixed or len(steps := in_order([node], lambda _: next(entered) <= _MOST_TRACED)) == _MOST_TRACED:
        return None
    light = all((count := known_count(step.shape)) is not None and count <= _MOST_EVALUATED for step in steps)
    return evaluate(node) if light and not any(step.dtype == SEVERAL for step in steps) else None


def _is_small(node: Node) -> bool:
    return node.dtype in (INT64, INT32, BOOL) and (count := known_count(node.shape)) is not None and count <= SMALL


def _is_transparent(node: Node) -> bool:
    """Whether each element is a simple function of the elements of small operands."""
    if len(node.needs) != len(node.inputs) or not all(map(_is_small, node.inputs)):
        return False
    if node.op is GATHER:
        return node.inputs[1].is_constant
    return bool(node.op.elementwise or node.op in _MOVES or (node.op is REDUCE and known_count(node.inputs[0].shape)))


def _as_wide_size(item: Node) -> Node | None:
    if item.dtype == INT32 and item.op is CAST and item.inputs[0].dtype == INT64 and never_negative(item.inputs[0]):
        return item.inputs[0]
    return cast(item, INT64) if item.dtype == INT32 and item.is_constant else None


def _apply(node: Node, items: Sequence[Node]) -> Node:
    """An elementwise node's op, on single elements."""
    op = node.op
    if items[0].dtype == INT32 and all(item is not None for item in map(_as_wide_size, items)):
        # Models converted from TensorFlow take their shapes through int32.
        wide: list[Any] = list(map(_as_wide_size, items))
        if op in (CAST, add, subtract, multiply, floor_divide, equal, less, less_equal):
            return cast(_apply(node, wide), node.dtype)
    if op in (equal, less, less_equal, maximum, minimum) and items[0].dtype == INT64:
        left, right = items
        if op in (maximum, minimum):
            return as_node((larger if op is maximum else smaller)(left, right))
        if not left.is_constant or not right.is_constant:
            gap = right - left
            if never_negative(gap - 1) or never_negative(-1 - gap):
                return constant(op is not equal and never_negative(gap - 1))
            if op is not equal and never_negative(gap if op is less_equal else 0 - gap):
                return constant(op is less_equal)
    return op(*items, **node.attributes)


def _trace(node: Node, through_data: bool) -> list[Node] | None:
    """A small tensor's elements as scalar nodes. None if some are plain data, unless `through_data`."""
    entered = itertools.count()

    def enters(step: Node) -> bool:
        is_leaf = not step.shape and step is not node and not any(operand.shape for operand in step.inputs)
        return next(entered) < _MOST_TRACED and not is_leaf and not step.is_constant and _is_transparent(step)

    # Each tensor is an array of places in `items`, so that numpy's own kernels can move its elements.
    items: list[Node] = []
    places: dict[Node, NDArray[Any]] = {}

    def store(step: Node, found: Sequence[Node]) -> None:
        places[step] = np.arange(len(items), len(items) + len(found)).reshape(step.shape)  # type: ignore[arg-type]
        items.extend(found)

    order = in_order([node], enters)
    for leaf in dict.fromkeys([*(x for step in order for x in step.inputs), node]).keys() - set(order):
        if leaf.is_constant:
            store(leaf, [constant(value) for value in leaf.value.flat])
        elif not leaf.shape:
            store(leaf, [leaf])
        elif through_data:
            flat = reshape(leaf, (count := known_count(leaf.shape) or 0,))
            store(leaf, [reshape(slice_axis(flat, 0, index, 1), ()) for index in range(count)])
        else:
            return None
    for step in order:
        operands = [places[operand] for operand in step.inputs]
        if step.op is GATHER:
            places[step] = np.asarray(GATHER.kernel(np, operands[0], step.inputs[1].value, **step.attributes))
        elif step.op is REDUCE:
            axes, combine = step["axes"], OPS[COMBINERS[step["kind"]]]
            groups = np.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, known_count(step.shape) or 0).T
            store(step, [fold_left(combine, [items[at] for at in group]) for group in groups])
        elif step.op.elementwise:
            columns = zip(*(array.flat for array in np.broadcast_arrays(*operands)), strict=True)
            store(step, [_apply(step, [items[at] for at in column]) for column in columns])
        else:
            places[step] = np.asarray(step.op.kernel(np, *operands, **step.attributes))
    return [items[at] for at in places[node].flat]


def settled(node: Node) -> Node:
    """A small integer tensor in its plainest form: a constant, or sizes side by side. Any other as it is."""
    return node if node.is_constant or not _is_small(node) else _plainest(node)


@_remembered
def _plainest(node: Node) -> Node:
    if (value := known(node)) is not None:
        return constant(value)
    items = _trace(node, through_data=False) if (known_count(node.shape) or 0) <= _MOST_SETTLED else None
    return reshape(concatenate([reshape(item, (1,)) for item in items], 0), node.shape) if items else node


def all_never_negative(node: Node) -> bool:
    """Whether an integer tensor is known to have no negative element."""
    if node.dtype.kind == "u" or node.is_constant:
        return node.dtype.kind == "u" or bool((node.value >= 0).all())
    items = _trace(settled(cast(node, INT64)), through_data=False) if _is_small(node) else None
    return items is not None and all(map(never_negative, items))


def sizes_of(value: Integers, name: str) -> list[Size]:
    """The elements of a shape, or of another short list of integers, which may be known only at run time."""
    count = known_count(value.shape) if isinstance(value, Node) else len(value)
    if count is None:
        raise UnsupportedError(f"The length of {name!r} must be known at load, because ranks are, but it is free.")
    if count > SMALL:
        raise ModelError(f"Expected at most {SMALL} values for {name!r}, but got {count}.")
    if not isinstance(value, Node):
        return list(value)
    node = settled(cast(value, INT64))
    if node.is_constant:
        return list(node.value.ravel().tolist())
    return list(_elements(node))


@_remembered
def _elements(node: Node) -> list[Size]:
    return [as_size(item) for item in _trace(node, through_data=True) or ()]


def size_of(value: Node | int, name: str) -> Size:
    return sizes_of(scalar(value, name), name)[0] if isinstance(value, Node) else value


def integers_of(value: Integers, name: str) -> list[int]:
    """The elements of an operand that decides how a node is lowered."""
    found = sizes_of(value, name)
    if not is_static(found):
        raise UnsupportedError(f"The input {name!r} must be known at load, but it depends on the model's inputs.")
    return list(found)


def is_static(values: Sequence[Size]) -> TypeGuard[Sequence[int]]:
    return all(isinstance(value, int) for value in values)


def scalar(node: Node, name: str) -> Node:
    """Exporters often give a scalar the shape [1]."""
    if known_count(node.shape) not in (1, None):
        raise ModelError(f"Expected one value for {name!r}, but got the shape {show_shape(node.shape)}.")
    return reshape(node, ())


def shaped(x: Node, name: str, *shape: Size) -> Node:
    """`x`, which must have this shape."""
    message = f"Expected {name} to have the shape {{}}, but got {{}}."
    return reshape(checked(x, checks=sizes.require_equal(x.shape, shape, message, shape, x.shape)), shape)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"Expected an axis from {-rank} to {rank - 1}, but got {axis}.")
    return axis % rank


def axes_in(axes: Sequence[Any], rank: int) -> list[int]:
    found = [axis_in(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ModelError(f"The axes {list(axes)} name one axis twice.")
    return found
