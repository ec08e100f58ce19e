"""Matrix products and convolutions."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import as_float
from graphmill_engine.core.elementwise import cast, with_gradient
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import (
    broadcast,
    drop_axes,
    expand_axes,
    iota,
    move_axis,
    pad,
    reshape,
    slice_axis,
    swap_last_axes,
    transpose,
)
from graphmill_engine.core.node import Array, Node, Shape, Size
from graphmill_engine.core.products import convolution, transposed_convolution
from graphmill_engine.core.reductions import reduce
from graphmill_engine.errors import ModelError, UnsupportedError
from graphmill_engine.onnx.registry import one_of, op
from graphmill_engine.onnx.shapes import broadcast_shape, fitted, is_static, larger


@op("MatMul", widen=True)
def matrix_product(a: Node, b: Node) -> Node:
    left, right = expand_axes(a, [0]) if a.rank == 1 else a, expand_axes(b, [1]) if b.rank == 1 else b
    if min(left.rank, right.rank) > 2:
        batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
        left, right = fitted(left, batch + left.shape[-2:]), fitted(right, batch + right.shape[-2:])
    product = left @ right
    return drop_axes(product, [product.rank - 2] * (a.rank == 1) + [product.rank - 1] * (b.rank == 1))


@op("Gemm", widen=True)
def general_product(a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, **flags: int) -> Node:
    sizes.require(b.rank == 2, "Expected a matrix for B, but got the shape {}.", b.shape)
    left = swap_last_axes(a) if flags["transA"] and a.rank > 1 else a
    product = matrix_product(left, swap_last_axes(b) if flags["transB"] else b)
    if alpha != 1 or beta not in (0, 1):
        product = as_float(product)
    if alpha != 1:
        product = product * alpha
    if c is not None and beta != 0:
        c = cast(fitted(c, product.shape), product.dtype)
        product = product + (c if beta == 1 else c * beta)
    return cast(product, a.dtype)


Labelled = tuple[Node, list[str]]
"""An operand of Einsum, and a label for each of its axes."""


def _labels(term: str, rank: int) -> list[str]:
    """The axes that an ellipsis covers are labelled by their distance from its end."""
    head, ellipsis, tail = term.partition("...")
    hidden = rank - len(head) - len(tail)
    if not re.fullmatch("[a-zA-Z]*", head + tail) or hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"The term {term[:80]!r} does not fit a value with {rank} axes.")
    return [*head, *(f".{distance:02}" for distance in range(hidden, 0, -1)), *tail]


def _diagonals(x: Node, labels: list[str]) -> Labelled:
    while repeated := [axis for axis, label in enumerate(labels) if labels.count(label) > 1]:
        pair = [axis for axis in repeated if labels[axis] == labels[repeated[0]]][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        size = x.shape[pair[0]]
        square = reshape(transpose(x, rest + pair), (*(x.shape[axis] for axis in rest), size * size))
        if isinstance(size, int):
            x = slice_axis(square, len(rest), 0, size, size + 1)
        else:
            x = gather(square, iota(size=size) * (size + 1), len(rest))
        labels = [labels[axis] for axis in (*rest, pair[0])]
    return x, labels


def _summed(x: Node, labels: list[str], needed: set[str]) -> Labelled:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return drop_axes(reduce(x, "sum", axes), axes), [label for label in labels if label in needed]


def _contract(first: Labelled, second: Labelled, needed: set[str]) -> Labelled:
    (a, left), (b, right) = _summed(*first, needed | set(second[1])), _summed(*second, needed | set(first[1]))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    extent = dict(zip(left + right, a.shape + b.shape, strict=True))
    for label in batch + inner:
        (extent[label],) = broadcast_shape([(a.shape[left.index(label)],), (b.shape[right.index(label)],)])

    def matrices(x: Node, labels: list[str], down: list[str], across: list[str]) -> Node:
        x = transpose(x, [labels.index(label) for label in batch + down + across])
        shape = tuple(extent[label] for label in batch + down + across)
        x = broadcast(fitted(x, shape), shape)
        return reshape(x, (*shape[: len(batch)], *(sizes.product(map(extent.get, part)) for part in (down, across))))  # type: ignore[arg-type]

    product = matrices(a, left, rows, inner) @ matrices(b, right, inner, columns)
    return reshape(product, [extent[label] for label in batch + rows + columns]), batch + rows + columns


@op("Einsum", widen=True)
def einsum(*operands: Node, equation: str) -> Node:
    sizes.require(len(operands) <= 256, "Expected at most 256 inputs, but got {}.", len(operands))
    terms, arrow, result = equation.replace(" ", "").partition("->")
    labelled = [(x, _labels(term, x.rank)) for x, term in zip(operands, terms.split(","), strict=True)]
    counts = Counter(label for _, labels in labelled for label in labels)
    hidden = sum(label.startswith(".") for label in counts)
    if not arrow:
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    wanted = _labels(result, len(result) - 3 + hidden if "..." in result else len(result))
    if len(set(wanted) & set(counts)) < len(wanted):
        raise ModelError(f"The result {result[:80]!r} repeats a label, or has one that no input has.")
    current, *rest = (_diagonals(*operand) for operand in labelled)
    while rest:
        following = rest.pop(0)
        current = _contract(current, following, {*wanted, *(label for _, labels in rest for label in labels)})
    x, labels = _summed(*current, set(wanted))
    return transpose(x, [labels.index(label) for label in wanted])


def _cofactors(x: Array) -> Array:
    """By singular values, so that a singular matrix has them too."""
    if not np.isfinite(x).all():
        return np.full_like(x, np.nan)
    left, values, right = np.linalg.svd(x)
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return (np.linalg.det(left @ right)[..., None, None] * left * others[..., None, :]) @ right


@op("Det", widen=True)
def determinant(x: Node) -> Node:
    fixed = with_gradient(reshape(x, (*x.shape[:-2], x.shape[-1], x.shape[-1])))
    sizes.require(x.rank >= 2, "Expected square matrices, but got {}.", x.shape)
    change = reduce(x * with_gradient(host(_cofactors, x.dtype, x.shape, fixed)), "sum", (x.rank - 2, x.rank - 1))
    return with_gradient(host(np.linalg.det, x.dtype, x.shape[:-2], fixed), reshape(change, x.shape[:-2]))


@dataclass(frozen=True)
class Geometry:
    """How a window moves over the spatial axes, with every default filled in."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str

    @classmethod
    def of(
        cls,
        window: Sequence[Size],
        *,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        kernel_shape: Sequence[int] = (),
    ) -> "Geometry":
        one_of(("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), auto_pad or "NOTSET", "auto_pad")
        if not is_static(window):
            raise UnsupportedError("A window's shape must be known at load, but it depends on the model's inputs.")
        if kernel_shape and tuple(kernel_shape) != tuple(window):
            raise ModelError(f"The kernel_shape is {list(kernel_shape)}, but the weights have {list(window)}.")
        rank = len(window)
        lists: Any = tuple(window), tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
        for name, values in zip(("window sizes", "strides", "dilations"), lists, strict=True):
            if len(values) != rank or not all(0 < value < 2**31 for value in values):
                raise ModelError(f"Expected {rank} positive {name}, but got {list(values[:32])}.")
        if pads and len(pads) != 2 * rank:
            raise ModelError(f"Expected {2 * rank} pads, but got {len(pads)}.")
        explicit = tuple(pads) if pads and auto_pad != "VALID" else (0,) * 2 * rank
        return cls(lists[0], lists[1], lists[2], explicit, auto_pad)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.window, self.dilations, strict=True)]

    @property
    def sliding(self) -> dict[str, Any]:
        """The attributes of the core's `windows` and `fold`, with the channels first."""
        axes = range(2, 2 + len(self.window))
        return {"axes": axes, "window": self.window, "strides": self.strides, "dilations": self.dilations}

    def padding(self, spatial: Shape) -> tuple[list[Size], list[Size]]:
        """The amounts before and after each spatial axis."""
        rank = len(self.window)
        if len(spatial) != rank:
            raise ModelError(f"Expected an input with {rank + 2} axes, but it has {len(spatial) + 2}.")
        if not self.auto_pad.startswith("SAME"):
            return list(self.pads[:rank]), list(self.pads[rank:])
        return self.halves(
            [
                larger((sizes.ceiling_divide(size, stride) - 1) * stride + span - size, 0)
                for size, stride, span in zip(spatial, self.strides, self.spans, strict=True)
            ]
        )

    def halves(self, totals: Sequence[Size]) -> tuple[list[Size], list[Size]]:
        small = [total // 2 for total in totals]
        large = [total - total // 2 for total in totals]
        return (small, large) if self.auto_pad == "SAME_UPPER" else (large, small)


def _channels_first(y: Node, bias: Node | None) -> Node:
    return move_axis(y if bias is None else y + reshape(bias, y.shape[-1:]), -1, 1)


def _as_kernels(weights: Node) -> Node:
    return transpose(weights, (*range(2, weights.rank), 1, 0))


@op("Conv", widen=True)
def convolve(x: Node, weights: Node, bias: Node | None = None, *, group: int, **attributes: Any) -> Node:
    geometry = Geometry.of(weights.shape[2:], **attributes)
    before, after = geometry.padding(x.shape[2:])
    padded = pad(move_axis(x, 1, -1), (0, *before, 0), (0, *after, 0))
    y = convolution(padded, _as_kernels(weights), strides=geometry.strides, dilations=geometry.dilations, groups=group)
    return _channels_first(y, bias)


@op("ConvTranspose", widen=True)
def convolve_transposed(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Node:
    geometry, spatial = Geometry.of(weights.shape[2:], **attributes), x.shape[2:]
    before, after = geometry.padding(spatial)
    extra = output_padding or (0,) * len(spatial)
    whole = [
        (size - 1) * stride + span for size, stride, span in zip(spatial, geometry.strides, geometry.spans, strict=True)
    ]
    if output_shape or geometry.auto_pad.startswith("SAME"):
        wanted: Sequence[Size] = output_shape[-len(spatial) :] or [
            size * stride for size, stride in zip(spatial, geometry.strides, strict=True)
        ]
        totals = [size + more - target for size, more, target in zip(whole, extra, wanted, strict=True)]
        before = geometry.halves([larger(total, 0) for total in totals])[0]
        after = [total - amount for total, amount in zip(totals, before, strict=True)]
    channels = x.shape[1], weights.shape[0]
    sizes.require(sizes.equal_sizes(*channels), "The input has {} channels, but the weights expect {}.", *channels)
    shape = (x.shape[0], *whole, weights.shape[1] * group)
    y = transposed_convolution(
        move_axis(x, 1, -1),
        _as_kernels(weights),
        shape,
        strides=geometry.strides,
        dilations=geometry.dilations,
        groups=group,
    )
    trailing = [more - amount for more, amount in zip(extra, after, strict=True)]
    return _channels_first(pad(y, (0, *(0 - amount for amount in before), 0), (0, *trailing, 0)), bias)
