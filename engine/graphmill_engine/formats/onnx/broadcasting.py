"""ONNX's broadcasting. Unlike the core's, it stretches a free dimension that turns out to be 1."""

from collections.abc import Sequence

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import equal, maximum, minimum
from graphmill_engine.core.movement import broadcast, reshape
from graphmill_engine.core.node import Node, Shape, Size, as_size, show_shape
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.formats.onnx.shapes import pick
from graphmill_engine.support.errors import ModelError


def _unclamped(size: Node) -> Size:
    """What a size would be if no slice that it comes from had reached the end of a fixed axis."""
    steps = in_order([size], lambda step: step.op in (sizes.POLYNOMIAL, minimum, maximum))
    for step in steps:
        free = [operand for operand in step.inputs if not operand.is_constant]
        if step.op is minimum and len(free) == 1 and all(x is free[0] or x.value > 1 for x in step.inputs):
            (size,) = substitute([size], {step: free[0]}, steps.__contains__)
    if size.op is maximum and as_size(size.inputs[1]) == 0:
        size = size.inputs[0]
    return as_size(size)


def _common_size(left: Size, right: Size) -> tuple[Size, bool]:
    """The size that two broadcast to, and whether either may have to stretch at run time."""
    if left == 1 or right == 1 or left == right:
        return right if left == 1 else left, False
    if isinstance(left, int) or isinstance(right, int):
        return left if isinstance(left, int) else right, True
    # Transformers cut a table of positions to the length of the input, which only fits if the table is long enough.
    for one, other in (left, right), (right, left):
        if _unclamped(one) is other:
            return other, False
    left, right = sorted((left, right), key=id)
    return pick(equal(left, 1), right, left), True


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if isinstance(size, int) and isinstance(result[axis], int) and len({size, result[axis], 1}) == 3:
                raise ModelError(f"The shapes {' and '.join(map(show_shape, shapes))} do not broadcast together.")
            result[axis] = _common_size(result[axis], size)[0]
    return tuple(result)


def fitted(x: Node, shape: Shape) -> Node:
    """`x`, with each dimension either the number 1 or the very size that `shape` has there."""
    sizes.require(x.rank <= len(shape), "Cannot broadcast {} to {}.", x.shape, shape)
    pairs = list(zip(x.shape, shape[len(shape) - x.rank :], strict=True))
    target = tuple(1 if size == 1 else wanted for size, wanted in pairs)
    if target == x.shape:
        return x
    differing = [(size, wanted) for size, wanted in pairs if size != 1 and size != wanted]
    if len(differing) == 1 and _common_size(*differing[0]) == (differing[0][1], False) and differing[0][1] != 1:
        return reshape(x, target)
    return broadcast(x, target)


def aligned(*operands: Node) -> Sequence[Node]:
    """The operands, ready for an elementwise op."""
    shapes = [operand.shape for operand in operands if operand.shape]
    if all(shape == shapes[0] for shape in shapes):
        return operands
    shape = broadcast_shape(shapes)
    return [fitted(operand, shape) for operand in operands]
