"""Cheaper ways to the same numbers, up to rounding."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.core.elementwise import CAST, add, divide, is_float, multiply, power, subtract
from graphmill_engine.core.movement import PAD, TRANSPOSE, concatenate, split, swap_last_axes, windows
from graphmill_engine.core.node import Node, constant, is_scalar
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE, identity_of
from graphmill_engine.core.sizes import product, total
from graphmill_engine.core.walk import evaluate, in_order, rewrite, users_of

_MOST_PARTS = 32


def expand_powers(outputs: Sequence[Node]) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not power or node.inputs[0].shape != node.shape:
            return None
        x, exponent = node.inputs
        return x * x if is_scalar(exponent, 2) else x * x * x if is_scalar(exponent, 3) else None

    return rewrite(outputs, rule)


def join_padded_parts(outputs: Sequence[Node]) -> list[Node]:
    """A sum of parts that are each padded with zeros to fill the whole, as the gradient of a split is, is a join."""
    found: dict[Node, list[Node]] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is PAD and node["fill"] == 0 and all(isinstance(n, int) for n in node["before"] + node["after"]):
            found[node] = [node]
        if node.op is not add or not all(x in found and x.shape == node.shape for x in node.inputs):
            return None
        pads = sorted(found[node.inputs[0]] + found[node.inputs[1]], key=lambda pad: pad["before"])
        axes = {axis for pad in pads for axis in range(node.rank) if pad["before"][axis] or pad["after"][axis]}
        if len(axes) > 1 or len(pads) > _MOST_PARTS:
            return None
        found[node], axis = pads, axes.pop()
        starts = [pad["before"][axis] for pad in pads]
        ends = [total([start, pad.inputs[0].shape[axis]]) for start, pad in zip(starts, pads, strict=True)]
        return concatenate([pad.inputs[0] for pad in pads], axis) if [*starts, node.shape[axis]] == [0, *ends] else None

    return rewrite(outputs, rule)


def turn_weight_gradients(outputs: Sequence[Node]) -> list[Node]:
    """`(x.T @ g).T`, the gradient of transposed weights, is `g.T @ x`, which needs no transposing afterwards."""
    users = users_of(in_order(outputs))

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not TRANSPOSE or node.rank != 2 or (inner := node.inputs[0]).op is not matmul:
            return None
        left, right = inner.inputs
        if left.op is not TRANSPOSE or len(users[original.inputs[0]]) > 1:
            return None
        return swap_last_axes(right) @ swap_last_axes(left)

    return rewrite(outputs, rule)


def trim_oversized_windows(outputs: Sequence[Node]) -> list[Node]:
    """Some networks pool globally with one window far larger than the image. The padding adds nothing to the result."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not REDUCE or (view := node.inputs[0]).op is not windows:
            return None
        padded = view.inputs[0]
        if padded.op is not PAD or padded["fill"] != identity_of(node["kind"], node.dtype):
            return None
        (image,), window, after = padded.inputs, list(view["window"]), list(padded["after"])
        for number, axis in enumerate(view["axes"]):
            alone = view.shape[axis] == view["dilations"][number] == 1 and padded.rank + number in node["axes"]
            covered = total([padded["before"][axis], image.shape[axis]])
            if alone and isinstance(covered, int) and 0 < covered < window[number]:
                window[number], after[axis] = covered, 0
        padded = PAD(image, before=padded["before"], after=after, fill=padded["fill"])
        return REDUCE(windows(padded, **{**view.attributes, "window": window}), **node.attributes)

    return rewrite(outputs, rule)


class _Affine(NamedTuple):
    """`source * scale + shift`, which took so many ops."""

    source: Node
    scale: np.ndarray
    shift: np.ndarray
    ops: int


def _extend(chain: _Affine, node: Node, other: np.ndarray, other_is_first: bool) -> _Affine | None:
    source, scale, shift, ops = chain
    if node.op is add:
        return _Affine(source, scale, shift + other, ops + 1)
    if node.op is multiply:
        return _Affine(source, scale * other, shift * other, ops + 1)
    if other_is_first:
        return None
    if node.op is subtract:
        return _Affine(source, scale, shift - other, ops + 1)
    return _Affine(source, scale / other, shift / other, ops + 1)


def collapse_normalisations(outputs: Sequence[Node]) -> list[Node]:
    """Whatever constant shifts and scales follow a product, a batch normalisation say, become one of each.

    They are not multiplied into the weights: in a kernel's epilogue they cost next to nothing, and the weights
    can then be shared with plans that want the value before normalisation.
    """
    chains: dict[Node, _Affine] = {}

    def rule(node: Node, original: Node) -> Node | None:
        sums = node.inputs[0] if node.op is CAST and node.inputs[0].dtype.kind == "i" else node
        if sums.op in (matmul, convolution) and is_float(node.dtype) and node.dtype.itemsize >= 4 and not node.fixed:
            chains[original] = _Affine(node, np.ones(()), np.zeros(()), 0)
        if node.op not in (add, subtract, multiply, divide):
            return None
        side = next((side for side in (0, 1) if original.inputs[side] in chains), None)
        if side is None or not (other := node.inputs[1 - side]).fixed or node.inputs[side].shape != node.shape:
            return None
        if product(other.shape[:-1]) != 1 or len(in_order([other])) > 32:
            return None
        with np.errstate(all="ignore"):
            chain = _extend(chains[original.inputs[side]], node, evaluate(other).astype(np.float64), side == 1)
            if chain is None:
                return None
            scale, shift = chain.scale.astype(node.dtype), chain.shift.astype(node.dtype)
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            return None
        chains[original] = chain
        return chain.source * constant(scale) + constant(shift) if chain.ops > 2 else None

    return rewrite(outputs, rule)


def merge_gate_products(outputs: Sequence[Node]) -> list[Node]:
    """Inside a recurrence, products of one state with several weight matrices become one wider product."""
    siblings: defaultdict[Node, list[Node]] = defaultdict(list)
    for left, users in users_of(in_order(outputs)).items():
        for node in users:
            if node.op is matmul and left.loops and node.inputs[1].fixed and node.inputs[1].rank == 2:
                siblings[left].append(node)

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not matmul or original not in (group := siblings[original.inputs[0]]) or len(group) < 2:
            return None
        weights = [member.inputs[1] for member in group]
        merged = node.inputs[0] @ concatenate(weights, 1)
        return split(merged, merged.rank - 1, [matrix.shape[1] for matrix in weights])[group.index(original)]

    return rewrite(outputs, rule)
