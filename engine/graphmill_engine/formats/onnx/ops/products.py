"""Matrix products, Einsum and the determinant."""

import re
from collections import Counter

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
    reshape,
    slice_axis,
    swap_last_axes,
    transpose,
)
from graphmill_engine.core.node import Node
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import reduce
from graphmill_engine.formats.onnx.broadcasting import broadcast_shape, fitted
from graphmill_engine.formats.onnx.ops.elimination import cofactors, determinants
from graphmill_engine.formats.onnx.registry import op, precision_of, unrounded
from graphmill_engine.support.errors import ModelError


def summed_product(a: Node, b: Node) -> Node:
    """As numpy's `matmul`. The sums of narrow floats are float32, and are left so."""
    left, right = unrounded(a), unrounded(b)
    left, right = expand_axes(left, [0]) if a.rank == 1 else left, expand_axes(right, [1]) if b.rank == 1 else right
    if min(left.rank, right.rank) > 2:
        batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
        left, right = fitted(left, batch + left.shape[-2:]), fitted(right, batch + right.shape[-2:])
    product = matmul(left, right, **precision_of(a))
    return drop_axes(product, [product.rank - 2] * (a.rank == 1) + [product.rank - 1] * (b.rank == 1))


@op("MatMul")
def matrix_product(a: Node, b: Node) -> Node:
    return cast(summed_product(a, b), a.dtype)


@op("Gemm")
def general_product(a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, **flags: int) -> Node:
    sizes.require(b.rank == 2, "Expected a matrix for B, but got the shape {}.", b.shape)
    left = swap_last_axes(a) if flags["transA"] and a.rank > 1 else a
    product = summed_product(left, swap_last_axes(b) if flags["transB"] else b)
    if alpha != 1 or beta not in (0, 1):
        product = as_float(product)
    if alpha != 1:
        product = product * alpha
    if c is not None and beta != 0:
        c = cast(fitted(unrounded(c), product.shape), product.dtype)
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


@op("Det", widen=True)
def determinant(x: Node) -> Node:
    fixed = with_gradient(reshape(x, (*x.shape[:-2], x.shape[-1], x.shape[-1])))
    sizes.require(x.rank >= 2, "Expected square matrices, but got {}.", x.shape)
    change = reduce(x * with_gradient(host(cofactors, x.dtype, x.shape, fixed)), "sum", (x.rank - 2, x.rank - 1))
    return with_gradient(host(determinants, x.dtype, x.shape[:-2], fixed), reshape(change, x.shape[:-2]))
