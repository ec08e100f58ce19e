"""Reverse-mode differentiation. A gradient is more core graph, so it gets the same passes and targets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from graphmill_engine.core import control
from graphmill_engine.core.calls import RESULT, RESULT_SIZE, Body
from graphmill_engine.core.elementwise import CAST, is_float, select, with_gradient
from graphmill_engine.core.indexing import GATHER, SCATTER
from graphmill_engine.core.movement import broadcast, full
from graphmill_engine.core.node import BOOL, SEVERAL, Node, constant, made_for
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import ARGSORT, argreduce, sum_to
from graphmill_engine.core.sequences import SCAN, Recurrence, at_edge, per_row, shift, state
from graphmill_engine.core.sizes import is_size
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.support.errors import UnsupportedError

Contribution = tuple[Node, Node]
"""A node, and something to add to its cotangent."""


@dataclass
class _Reach:
    """The nodes that depend on those that the gradient is taken for."""

    floats: set[Node]
    """Those that a cotangent can pass through, and calls that have one among their operands."""
    rounded: dict[Node, str] = field(default_factory=dict)
    """Those made from a float that was turned into an integer, each with the user's node that did so.

    The integers' derivative is zero, but what is left of a gradient without them, such as the part through a
    quantiser's scale, is of no use and would pass for the whole. An index or a condition is not a value in this sense.
    """

    def extend(self, order: Iterable[Node]) -> None:
        for node in order:
            if origin := self._rounding_behind(node):
                self.rounded[node] = origin
            carries = is_float(node.dtype) or node.dtype == SEVERAL
            if carries and (origin or any(operand in self.floats for operand in node.inputs)):
                self.floats.add(node)

    def _rounding_behind(self, node: Node) -> str | None:
        if node.dtype == BOOL or node.op in (argreduce, ARGSORT, RESULT_SIZE):
            return None
        if node.op is CAST and not is_float(node.dtype) and node.inputs[0] in self.floats:
            return node.origin or "a cast"
        if node.op is RESULT and (bodies := [x for x in node.inputs[0].attributes.values() if isinstance(x, Body)]):
            return self._rounding_within(node, bodies)
        # A float that has come back from the integers is where the walk back stops, so the mark ends there.
        return next((self.rounded[x] for x in _values_in(node) if x in self.rounded and not is_float(x.dtype)), None)

    def _rounding_within(self, picked: Node, bodies: Iterable[Body]) -> str | None:
        """For a result of a branch or a loop. To be safe, it counts every parameter as reached, and every output."""
        call = picked.inputs[0]
        if call not in self.floats:
            return None
        for body in bodies:
            inside = _Reach({node for node in body.parameters if is_float(node.dtype)})
            if call in self.rounded:
                whole = [x for x in body.parameters if not (is_float(x.dtype) or x.dtype == BOOL or is_size(x))]
                inside.rounded = dict.fromkeys(whole, self.rounded[call])
            inside.extend(in_order(body.outputs))
            for node, origin in inside.rounded.items():
                # Floats made from the body's own integers are found when the body is differentiated.
                if call in self.rounded if is_float(node.dtype) else node in body.outputs:
                    return origin
        return None


def _values_in(node: Node) -> Sequence[Node]:
    """The operands that a node's values come from, as against those that choose among them."""
    if node.op is GATHER or node.op is with_gradient:
        return node.inputs[:1]
    return node.inputs[::2] if node.op is SCATTER else node.inputs


def gradients(output: Node, weights: Node, wrt: Sequence[Node], *, start_from_zeros: bool = False) -> list[Node]:
    """The gradient of `sum(output * weights)` for each node of `wrt`.

    With `start_from_zeros`, every contribution is added to zeros; otherwise the first is taken as it is.
    """
    reach, order = _Reach(set(wrt)), in_order([output])
    reach.extend(order)
    active = [node for node in order if node in reach.floats and not node.loops]
    found = _walk_back(active, [(output, broadcast(weights, output.shape))], reach, start_from_zeros)
    return [found[node] if node in found else full(node.shape, 0, node.dtype) for node in wrt]


def _walk_back(
    order: Sequence[Node], seeds: Iterable[Contribution], reach: _Reach, start_from_zeros: bool
) -> dict[Node, Node]:
    """The cotangents of the nodes in `order` and of their operands."""
    cotangents: dict[Node, Node] = {}

    def collect(contributions: Iterable[Contribution]) -> None:
        for node, part in contributions:
            if node not in reach.floats or not is_float(node.dtype):
                continue
            if start_from_zeros and node not in cotangents:
                cotangents[node] = full(node.shape, 0, node.dtype)
            part = sum_to(part, node.shape)
            cotangents[node] = cotangents[node] + part if node in cotangents else part

    collect(seeds)
    for node in reversed(order):
        if node not in cotangents:
            continue
        if node in reach.rounded:
            raise UnsupportedError(
                f"No gradient passes through the node {reach.rounded[node]!r}, which rounds its input to integers. "
                "Take it with respect to a later node, or from the model as it was before quantising."
            )
        with made_for(node.origin):
            if node.op is SCAN:
                collect(_through_scan(node, cotangents[node], reach, start_from_zeros))
            elif node.op is RESULT and (through := control.GRADIENTS.get(node.inputs[0].op)):
                collect(through(node, cotangents[node], reach.floats, gradients))
            elif node.op is RESULT and node.inputs[0] in reach.floats:
                raise UnsupportedError(f"The node {node.origin!r} has no gradient.")
            elif node.op.gradient:
                parts = zip(node.inputs, node.op.gradient(node, cotangents[node]), strict=True)
                collect((operand, part) for operand, part in parts if part is not None)
    return cotangents


def _kept_values(recurrence: Recurrence, body: Iterable[Node]) -> dict[Node, Node]:
    """The body's nodes that are better kept at each step than computed again afterwards, with those kept values."""
    worked = (node for node in body if node.op.elementwise or node.op is matmul)
    return {node: recurrence.value(node) for node in worked if node.shape[:1] == (recurrence.packing.rows,)}


def _through_scan(scan: Node, cotangent: Node, reach: _Reach, start_from_zeros: bool) -> list[Contribution]:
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
    found = _walk_back(body, seeds, _Reach(reach.floats | {*body, *forward.states}, reach.rounded), start_from_zeros)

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
