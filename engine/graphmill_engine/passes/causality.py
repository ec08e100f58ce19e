"""A proof that a graph can be streamed: each step's values depend on that step and on delayed values only."""

from collections.abc import Collection, Iterable

from graphmill_engine.core.calls import HOST, RESULT
from graphmill_engine.core.elementwise import less, select
from graphmill_engine.core.indexing import GATHER
from graphmill_engine.core.movement import RESHAPE
from graphmill_engine.core.node import Node, nodes_in
from graphmill_engine.core.sequences import SCAN, Packing, Recurrence, shift
from graphmill_engine.errors import InputError
from graphmill_engine.graph.tensor import Tensor
from graphmill_engine.passes.independence import CHECKED, COUNT, LATEST, SHARED, Fact, Joined, Mixed, Proof

_CARRIED_THROUGH = ("cast", "checked", "reshape", "rint", "floor", "with_gradient")


class _Chunks(Proof):
    """The parts are chunks of time. A forward delay counts as working on its own step, since its state is carried."""

    def __init__(self, inputs: Collection[Tensor]) -> None:
        self.packings = {tensor.sequence.packing for tensor in inputs if tensor.sequence}
        given: dict[Node, Fact] = {size: SHARED for tensor in inputs for size in nodes_in(tensor.node.shape)}
        given |= {tensor.node: Joined(0) if tensor.sequence else SHARED for tensor in inputs}
        for packing in self.packings:
            given |= dict.fromkeys(nodes_in(packing.batch), SHARED)
            given |= {packing.rows: COUNT, packing.lengths: Mixed(packing.lengths), packing.owners: Joined(0)}
        super().__init__(given)

    def deduce(self, node: Node) -> Fact | None:
        if node.op is SCAN:
            recurrence = Recurrence.of(node)
            if recurrence.reverse or recurrence.packing not in self.packings:
                return None
            return self._by_step([node.inputs[0], *recurrence.initials, *recurrence.updates])
        for packing in self.packings:
            if operands := _shifted(node, packing):
                return self._by_step(operands)
            if node.op is GATHER and node["axis"] == 0 and _is_last_row(node.inputs[1], packing):
                fact = self._by_step(node.inputs[:1])
                return LATEST if fact == Joined(0) else fact
        if node.op is HOST and "rows" in dict(node["parameters"]) and node.inputs[0].dtype.kind == "i":
            return Mixed(node.inputs[0])  # The layout of some sequence axis, which may be one that the graph has made.
        known = [self.facts[need] for need in node.needs]
        if LATEST in known and all(fact in (LATEST, SHARED, CHECKED) for fact in known):
            return LATEST
        fact = super().deduce(node)
        # Blame the first of the user's nodes that looks at the layout, rather than the layout itself.
        return Mixed(node) if isinstance(fact, Mixed) and _is_layout(fact.culprit) else fact

    def _by_step(self, operands: Iterable[Node]) -> Fact | None:
        wrong = [fact for fact in map(self.facts.__getitem__, operands) if fact not in (Joined(0), SHARED)]
        return next((fact for fact in wrong if isinstance(fact, Mixed)), None) if wrong else Joined(0)


def _is_layout(node: Node) -> bool:
    """Index bookkeeping is shared between nodes, so its origin may be one that has done nothing wrong."""
    return node.dtype.kind in "ibO" and (node.op is RESULT or node.rank <= 1 or node.op is RESHAPE)


def _shifted(node: Node, packing: Packing) -> tuple[Node, Node] | None:
    """If the node is a forward `shift`, what it delays and its initial value."""
    if node.op is not select or node.inputs[2].op is not GATHER:
        return None
    edge, initial, moved = node.inputs
    edge = edge.inputs[0] if edge.op is RESHAPE else edge
    if edge.op is not less or edge.inputs[0] is not packing.steps or not edge.inputs[1].is_constant:
        return None
    x = moved.inputs[0]
    return (x, initial) if node is shift(x, initial, packing, int(edge.inputs[1].value), False) else None


def _is_last_row(index: Node, packing: Packing) -> bool:
    """Whether the index is `starts + lengths - 1`, however that is spelt."""
    terms: dict[Node | None, int] = {}
    pending = [(index, 1)]
    for _ in range(64):
        if not pending:
            found = {term: factor for term, factor in terms.items() if factor}
            return index.shape == packing.lengths.shape and found == {packing.starts: 1, packing.lengths: 1, None: -1}
        node, factor = pending.pop()
        name = node.op.name
        scalar = node.is_constant and not node.shape and node.dtype.kind == "i"
        if scalar or node is packing.starts or node is packing.lengths:
            term = None if scalar else node
            terms[term] = terms.get(term, 0) + factor * (int(node.value) if scalar else 1)
        elif name in _CARRIED_THROUGH and node.dtype.itemsize >= 4:
            pending.append((node.inputs[0], factor))
        elif name in ("add", "subtract"):
            pending += [(node.inputs[0], factor), (node.inputs[1], factor if name == "add" else -factor)]
        elif name == "multiply" and (by := node.inputs[1]).is_constant and not by.shape and by.dtype.kind == "i":
            pending.append((node.inputs[0], factor * int(by.value)))
        else:
            break
    return False


def require_causal(inputs: Collection[Tensor], results: Iterable[tuple[str, Tensor]]) -> None:
    """Raise an InputError unless the chunks of a sequence give what the whole would.

    A result without a sequence axis may use a sequence's last step: it is then the result for the steps so far.
    """
    proof = _Chunks(inputs)
    if not proof.packings:
        raise InputError(
            "Only an input with a sequence axis can be streamed, and the outputs asked for depend on none. "
            "(An ONNX model has no such axis: pass its final state back to its own initial-state inputs.)"
        )
    for key, tensor in results:
        proof.extend([tensor.node])
        fact = proof.facts[tensor.node]
        along_an_input = tensor.sequence is None or tensor.sequence.packing in proof.packings
        if along_an_input and (fact == Joined(0) if tensor.sequence else fact in (SHARED, LATEST)):
            continue
        culprit = fact.culprit if isinstance(fact, Mixed) else tensor.node
        raise InputError(
            f"{key!r} cannot be streamed in chunks, because the node {culprit.origin or key!r} needs more than the "
            "steps so far: it looks ahead, reduces over the sequence or changes its axis. Send whole sequences, or "
            "ask only for nodes before it."
        )
