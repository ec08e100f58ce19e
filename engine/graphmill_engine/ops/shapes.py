"""Ops that rearrange or pick elements."""

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, checked, equal, select
from graphmill_engine.core.indexing import gather, one_hot
from graphmill_engine.core.movement import (
    broadcast,
    concatenate,
    drop_axes,
    iota,
    move_axis,
    pad,
    positions,
    replace,
    slice_axis,
    transpose,
)
from graphmill_engine.core.node import Node, Shape, Size, as_size, show_shape
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import (
    BOOLEAN,
    COUNTS,
    INTEGER,
    INTEGERS,
    NUMBER,
    POSITIVE,
    REQUIRED,
    SHAPE,
    Attribute,
    choice,
    either,
)
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import (
    as_indices,
    axes_of,
    floating,
    matching,
    require_static,
    reshape_samples,
    sample_axes,
    spread,
    static_axis,
    widened,
    widest,
)
from graphmill_engine.ops.sequences import slice_steps
from graphmill_engine.support.errors import ModelError, UnsupportedError

_BOUNDARY = either(INTEGER, choice("end"))


def _resolve(wanted: tuple[int | None, ...], old: Shape) -> Shape:
    """One unknown dimension is whatever is left. Of several, the free ones are the operand's, in order."""
    shape: list[Size | None] = [None if size == -1 else size for size in wanted]
    if shape.count(None) > 1:
        free = (size for size in old if isinstance(size, Node))
        shape = [next(free, None) if size is None else known for size, known in zip(wanted, shape, strict=True)]
    given = sizes.product(size for size in shape if size is not None)
    if shape.count(None) > 1 or (None in shape and given == 0):
        raise ModelError(f"Cannot infer the dimensions of {show_shape(wanted)} from {show_shape(old)}.")
    return tuple(as_size(sizes.product(old) // given) if size is None else size for size in shape)


@declare(
    "Reshape",
    "x",
    "The same elements, with a range of axes replaced by new ones.",
    Attribute("newShape", SHAPE, REQUIRED, "The new axes. One may be -1, to be inferred."),
    Attribute("beginAxis", _BOUNDARY, 0, "The first axis to replace."),
    Attribute("endAxis", _BOUNDARY, "end", "The first axis after them. If it is beginAxis, axes are inserted."),
)
def _reshape(call: Call, x: Tensor) -> Tensor:
    old = x.sample_shape
    bounds = call["beginAxis"], call["endAxis"]
    begin, end = (len(old) if axis == "end" else axis + len(old) * (axis < 0) for axis in bounds)
    if not 0 <= begin <= end <= len(old):
        raise ModelError(f"The axes from {bounds[0]} to {bounds[1]} are no range of the shape {show_shape(old)}.")
    call.lowering.limits.check("rank", len(call["newShape"]), "The rank of a new shape")
    new = (*old[:begin], *_resolve(call["newShape"], old[begin:end]), *old[end:])
    fits = sizes.equal_sizes(sizes.product(old), sizes.product(new))
    checks = sizes.require(fits, "Cannot reshape {} to {}.", old, new)
    return x.holding(reshape_samples(x.holding(checked(x.node, checks=checks)), new))


@declare(
    "Squeeze",
    "x",
    "x without some axes of size 1.",
    Attribute("axis", INTEGER, None, "The axis to drop. With neither this nor axisVec, every axis of size 1."),
    Attribute("axisVec", INTEGERS, None, "Several axes, in place of axis."),
)
def _squeeze(call: Call, x: Tensor) -> Tensor:
    axes = [static_axis(x, axis) for axis in axes_of(call)] or [a for a in sample_axes(x) if x.node.shape[a] == 1]
    checks: list[Node] = []
    message = "Axis {} of {} does not have size 1."
    for axis in axes:
        checks += sizes.require_equal([x.node.shape[axis]], [1], message, axis - x.batched, x.sample_shape)
    return x.holding(drop_axes(checked(x.node, checks=checks), axes))


@declare(
    "TransposeAxes",
    "x",
    "x with two axes swapped, or with all of them permuted.",
    Attribute("axis1", INTEGER, None, "One axis to swap; 0 by default."),
    Attribute("axis2", INTEGER, None, "The other; 1 by default."),
    Attribute("axisVec", INTEGERS, None, "A permutation as in numpy, in place of those two."),
)
def _transpose_axes(call: Call, x: Tensor) -> Tensor:
    if (permutation := call["axisVec"]) is not None:
        order = [static_axis(x, axis) for axis in permutation]
        if sorted(order) != list(sample_axes(x)):
            raise ModelError(f"Expected a permutation of {len(x.sample_shape)} axes, but got {list(permutation)}.")
        return x.holding(transpose(x.node, [0] * x.batched + order))
    swapped = call["axis1"] or 0, 1 if call["axis2"] is None else call["axis2"]
    x = _with_rank(call, x, -min(swapped))
    first, second = (static_axis(x, axis) for axis in swapped)
    return x.holding(transpose(x.node, replace(replace(range(x.node.rank), first, second), second, first)))


def _with_rank(call: Call, x: Tensor, rank: int) -> Tensor:
    """CNTK sees any number of axes of size 1 before a sample's first."""
    call.lowering.limits.check("rank", rank, "The rank that an axis implies")
    return x.holding(reshape_samples(x, (1,) * (rank - len(x.sample_shape)) + x.sample_shape))


@declare(
    "Splice",
    "x...",
    "The operands, joined along an axis. They broadcast along the others.",
    Attribute("axis", INTEGER, -1, "The axis to join along. A negative one before the first adds a leading axis."),
)
def _splice(call: Call, *parts: Tensor) -> Tensor:
    like = widest(parts)
    rank = max(-call["axis"], 1, *(len(part.sample_shape) for part in parts))
    ranked = [spread(_with_rank(call, part, rank), like) for part in matching(*parts)]
    axis = static_axis(ranked[0], call["axis"])
    checks: list[Node] = []
    others = sizes.broadcast_shapes([replace(part.node.shape, axis, 1) for part in ranked], checks)
    nodes = [broadcast(part.node, replace(others, axis, part.node.shape[axis])) for part in ranked]
    return like.holding(checked(concatenate(nodes, axis), checks=checks))


def _slice_static(x: Tensor, axis: int, begin: int, end: int, stride: int) -> Tensor:
    size = x.node.shape[axis]
    start, stop = size + begin if begin < 0 else begin, size + end if end <= 0 else end
    message = "The range from {} to {} is empty or lies outside an axis of size {}."
    checks = [
        check
        for high, low in ((start, 0), (stop - 1, start), (size, stop))
        for check in sizes.require(sizes.at_least(high, low), message, begin, end, size)
    ]
    count = sizes.ceiling_divide(stop - start, abs(stride))
    return x.holding(slice_axis(checked(x.node, checks=checks), axis, start if stride > 0 else stop - 1, count, stride))


@declare(
    "Slice",
    "x",
    "x[begin:end][::stride] along one axis or several. One step of the sequence axis has no sequence axis.",
    Attribute("axis", either(INTEGER, choice("sequence")), None, "The axis."),
    Attribute("beginIndex", INTEGER, None, "The first index; 0 by default. A negative one counts from the end."),
    Attribute("endIndex", INTEGER, None, "The index after the last. 0, the default, is the end."),
    Attribute("sliceStrides", INTEGER, None, "The stride; 1 by default. A negative one starts from the last."),
    Attribute("axisVec", INTEGERS, None, "Several axes, in place of axis."),
    Attribute("beginIndexVec", INTEGERS, None, "beginIndex for each of axisVec."),
    Attribute("endIndexVec", INTEGERS, None, "endIndex for each of axisVec."),
    Attribute("sliceStridesVec", INTEGERS, None, "sliceStrides for each of axisVec."),
)
def _slice(call: Call, x: Tensor) -> Tensor:
    if not (axes := axes_of(call)):
        raise ModelError("Expected the attribute 'axis' or 'axisVec', but got neither.")
    columns = []
    for name, default in ("beginIndex", 0), ("endIndex", 0), ("sliceStrides", 1):
        columns.append(call[name + "Vec"] or [default if call[name] is None else call[name]] * len(axes))
        if len(columns[-1]) != len(axes):
            raise ModelError(f"Expected {len(axes)} entries in '{name}Vec', but got {len(columns[-1])}.")
    for axis, begin, end, stride in zip(axes, *columns, strict=True):
        if stride == 0:
            raise ModelError("A slice's stride cannot be 0.")
        if axis == "sequence":
            x = slice_steps(call, x, begin, end, stride)
        else:
            x = _slice_static(x, static_axis(x, axis), begin, end, stride)
    return x


def _mirror(x: Node, axis: int, head: int, foot: int, repeat_edge: bool) -> Node:
    size = x.shape[axis]
    period = sizes.larger(2 * size - (0 if repeat_edge else 2), 1)
    place = (iota(size=size + head + foot) - head) % period
    return gather(x, select(place < size, place, period - int(repeat_edge) - place), axis)


@declare(
    "Pad",
    "x",
    "x with elements added at both ends of each axis.",
    Attribute("paddingHead", COUNTS, REQUIRED, "How many go before, for each axis."),
    Attribute("paddingFoot", COUNTS, REQUIRED, "How many go after, for each axis."),
    Attribute("paddingMode", choice("constant", "reflect", "symmetric", numbered=True), "constant", "As in numpy."),
    Attribute("paddingConstantValue", NUMBER, 0.0, "The value for the mode `constant`."),
)
def _pad(call: Call, x: Tensor) -> Tensor:
    heads, feet, node = call["paddingHead"], call["paddingFoot"], floating(x)
    if not len(heads) == len(feet) == len(x.sample_shape):
        raise ModelError(f"Expected padding for {len(x.sample_shape)} axes, but got {len(heads)} and {len(feet)}.")
    if call["paddingMode"] == "constant":
        return x.holding(pad(node, (0,) * x.batched + heads, (0,) * x.batched + feet, call["paddingConstantValue"]))
    for axis, head, foot in zip(sample_axes(x), heads, feet, strict=True):
        if head or foot:
            node = _mirror(node, axis, head, foot, call["paddingMode"] == "symmetric")
    return x.holding(node)


@declare(
    "OneHot",
    "indices",
    "For each index, truncated, a vector with 1 there. An index out of range gives zeros.",
    Attribute("numClass", POSITIVE, REQUIRED, "The length of the vectors."),
    Attribute("onehotAxis", INTEGER, -1, "The axis of the result that they lie along."),
    Attribute("oneHotOutputSparse", BOOLEAN, False, "Results are always returned dense.", inert=True),
)
def _one_hot(call: Call, indices: Tensor) -> Tensor:
    count, given = call["numClass"], indices.node
    axis = static_axis(_with_rank(call, indices, len(indices.sample_shape) + 1), call["onehotAxis"])
    wide = widened(indices)
    chosen = as_indices(select((wide >= 0) & (wide < count), wide, -1))
    vectors = cast(one_hot(chosen, count, axis), floating(indices).dtype)
    if axis == given.rank:
        call.lowering.notes["one-hot indices", vectors] = chosen
    return indices.holding(vectors)


@declare(
    "Gather",
    "table indices",
    "The table's entries at the indices, which are truncated. An index out of range is an error.",
    Attribute("axis", INTEGER, 0, "The table's axis that the axes of the indices replace."),
)
def _gather(call: Call, table: Tensor, indices: Tensor) -> Tensor:
    if table.batched and indices.batched:
        raise UnsupportedError("The table and the indices cannot both have dynamic axes.")
    axis = static_axis(table, call["axis"])
    if not indices.batched:
        return table.holding(gather(table.node, as_indices(indices.node), axis))
    picked = gather(move_axis(table.node, axis, 0), as_indices(indices.node))
    own = indices.node.rank
    return indices.holding(
        transpose(picked, [0, *range(own, own + axis), *range(1, own), *range(own + axis, picked.rank)])
    )


@declare(
    "EyeLikeOp",
    "like",
    "The identity matrix in the operand's shape. A batch axis counts as the rows.",
    Attribute("OutputSparse", BOOLEAN, False, "Results are always returned dense.", inert=True),
    layout_operands=[0],
)
def _eye_like(call: Call, like: Tensor) -> Tensor:
    shape = like.node.shape
    if len(shape) != 2 or like.sequence:
        raise ModelError(
            f"Expected a matrix or a batch of vectors, but got samples of {show_shape(like.sample_shape)}."
        )
    return like.holding(cast(equal(positions(shape, 0), positions(shape, 1)), floating(like).dtype))


@declare("ToBatch", "x", "x, with its first axis as the batch axis.")
def _to_batch(call: Call, x: Tensor) -> Tensor:
    static_axis(x, 0)
    return Tensor(require_static(x, "operand"), batched=True)


@declare("UnpackBatch", "x", "x, with its batch axis as a first static axis.")
def _unpack_batch(call: Call, x: Tensor) -> Tensor:
    if x.dynamic_axes != ("batch",):
        raise ModelError(f"Expected the batch axis alone, but got the dynamic axes {list(x.dynamic_axes)}.")
    return Tensor(x.node)
