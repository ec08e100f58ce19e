"""Reverse-mode differentiation. A gradient is more core graph, so it gets the same passes and back ends."""

from collections.abc import Iterable, Sequence

from graphmill_engine.core import control
from graphmill_engine.core.calls import RESULT
from graphmill_engine.core.elementwise import is_float, select
from graphmill_engine.core.movement import broadcast, full
from graphmill_engine.core.node import Node, constant, made_for
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import sum_to
from graphmill_engine.core.sequences import SCAN, Recurrence, at_edge, per_row, shift, state
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.errors import UnsupportedError

Contribution = tuple[Node, Node]
"""A node, and something to add to its cotangent."""


def gradients(output: Node, weights: Node, wrt: Sequence[Node], *, start_from_zeros: bool = False) -> list[Node]:
    """The gradient of `sum(output * weights)` for each node of `wrt`.

    With `start_from_zeros`, every contribution is added to zeros; otherwise the first is taken as it is.
    """
    reached = set(wrt)
    for node in (order := in_order([output])):
        differentiable = is_float(node.dtype) or node.dtype.hasobject
        if differentiable and any(operand in reached for operand in node.inputs):
            reached.add(node)
    active = [node for node in order if node in reached and not node.loops]
    found = _walk_back(active, [(output, broadcast(weights, output.shape))], reached, start_from_zeros)
    return [found[node] if node in found else full(node.shape, 0, node.dtype) for node in wrt]


def _walk_back(
    order: Sequence[Node], seeds: Iterable[Contribution], reached: set[Node], start_from_zeros: bool
) -> dict[Node, Node]:
    """The cotangents of the nodes in `order` and of their operands."""
    cotangents: dict[Node, Node] = {}

    def collect(contributions: Iterable[Contribution]) -> None:
        for node, part in contributions:
            if node not in reached or not is_float(node.dtype):
                continue
            if start_from_zeros and node not in cotangents:
                cotangents[node] = full(node.shape, 0, node.dtype)
            part = sum_to(part, node.shape)
            cotangents[node] = cotangents[node] + part if node in cotangents else part

    collect(seeds)
    for node in reversed(order):
        if node not in cotangents:
            continue
        with made_for(node.origin):
            if node.op is SCAN:
                collect(_through_scan(node, cotangents[node], reached, start_from_zeros))
            elif node.op is RESULT and (through := control.GRADIENTS.get(node.inputs[0].op)):
                collect(through(node, cotangents[node], reached, gradients))
            elif node.op is RESULT and node.inputs[0] in reached:
                raise UnsupportedError(f"The node {node.origin!r} has no gradient.")
            elif node.op.gradient:
                parts = zip(node.inputs, node.op.gradient(node, cotangents[node]), strict=True)
                collect((operand, part) for operand, part in parts if part is not None)
    return cotangents


def _kept_values(recurrence: Recurrence, body: Iterable[Node]) -> dict[Node, Node]:
    """The body's nodes that are better kept at each step than computed again afterwards, with those kept values."""
    worked = (node for node in body if node.op.elementwise or node.op is matmul)
    return {node: recurrence.value(node) for node in worked if node.shape[:1] == (recurrence.packing.rows,)}


def _through_scan(scan: Node, cotangent: Node, reached: set[Node], start_from_zeros: bool) -> list[Contribution]:
    """Contributions to the nodes that feed a recurrence from outside.

    Once the forward loop has run, the body's values are known for all steps. Only the cotangents of the
    updates still depend on each other, by a recurrence in the other direction; so a weight's gradient is one
    large product, outside any loop.
    """
    forward, output = Recurrence.of(scan), scan.inputs[0]
    packing, reverse = forward.packing, forward.reverse
    body = in_order([output, *forward.updates], forward.holds)
    loop = object()
    carried = tuple(state(loop, index, like.dtype, like.shape) for index, like in enumerate(forward.states))
    seeds = [(output, cotangent), *zip(forward.updates, carried, strict=True)]
    found = _walk_back(body, seeds, reached | {*body, *forward.states}, start_from_zeros)

    known = {
        like: shift(forward.value(update), initial, packing, delay, reverse)
        for like, initial, update, delay in zip(
            forward.states, forward.initials, forward.updates, forward.delays, strict=True
        )
    }
    known |= _kept_values(forward, body)
    outside = [node for node in found if not forward.holds(node)]
    for_states = [found[like] if like in found else full(like.shape, 0, like.dtype) for like in forward.states]
    parts = substitute([*for_states, *(found[node] for node in outside)], known, forward.holds)
    for_states, for_outside = parts[: len(carried)], parts[len(carried) :]

    zeros = tuple(constant(0, like.dtype) for like in carried)
    backward = Recurrence(packing, carried, zeros, tuple(for_states), forward.delays, not reverse)
    solved, contributions = _kept_values(backward, in_order(for_states, backward.holds)), []
    for like, zero, part, initial, delay in zip(
        carried, zeros, for_states, forward.initials, forward.delays, strict=True
    ):
        solved[like] = shift(backward.value(part), zero, packing, delay, not reverse)
        edge = per_row(at_edge(packing, delay, reverse), like.rank)
        contributions.append((initial, select(edge, backward.value(part), 0)))
    return [*contributions, *zip(outside, substitute(for_outside, solved, backward.holds), strict=True)]
