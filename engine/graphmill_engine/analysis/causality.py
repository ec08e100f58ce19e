"""A proof that a graph can be streamed: each step's values depend on that step and on delayed values only."""

from collections.abc import Collection, Iterable

from graphmill_engine.analysis.independence import CHECKED, COUNT, LATEST, SHARED, Fact, Joined, Mixed, Proof
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import HOST, RESULT
from graphmill_engine.core.elementwise import add, less, select
from graphmill_engine.core.indexing import GATHER
from graphmill_engine.core.movement import RESHAPE, SLICE, full
from graphmill_engine.core.node import Node, as_size, nodes_in
from graphmill_engine.core.sequences import SCAN, Packing, Recurrence, shift
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.walk import in_order
from graphmill_engine.support.errors import InputError

_CARRIED_THROUGH = ("cast", "checked", "reshape", "rint", "floor", "with_gradient")


class _Chunks(Proof):
    """The parts are chunks of time. A forward delay counts as working on its own step, since its state is carried."""

    def __init__(self, inputs: Collection[Tensor], outputs: Collection[Node]) -> None:
        self.packings = {tensor.sequence.packing for tensor in inputs if tensor.sequence}
        given: dict[Node, Fact] = {size: SHARED for tensor in inputs for size in nodes_in(tensor.node.shape)}
        given |= {tensor.node: Joined(0) if tensor.sequence else SHARED for tensor in inputs}
        self.time: Node | None = None
        """In a graph with no dynamic axes (ONNX), the free dimension that its first recurrence runs along."""
        if not any(tensor.batched for tensor in inputs):
            packings = [Recurrence.of(node).packing for node in in_order(outputs) if node.op is SCAN]
            self.time = next((steps for steps in map(_common_length, packings) if steps in given), None)
        if self.time is not None:
            self.packings = {packing for packing in packings if _common_length(packing) is self.time}
            given[self.time] = COUNT
            for node in (tensor.node for tensor in inputs if self.time in tensor.node.shape):
                given[node] = Joined(node.shape.index(self.time)) if node.shape.count(self.time) == 1 else Mixed(node)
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
        if self.time is not None and node.inputs and (source := self.joined(node.inputs[0])) and source.offset is None:
            if node.op is RESHAPE and any(
                packing.rows in (*node.shape, *node.inputs[0].shape) for packing in self.packings
            ):
                return self._repacked(node)
            if node.op is SLICE and self._takes_last_step(node, source.axis):
                return LATEST
        known = [self.facts[need] for need in node.needs]
        if LATEST in known and all(fact in (LATEST, SHARED, CHECKED) for fact in known):
            return LATEST
        fact = super().deduce(node)
        # Blame the first of the user's nodes that looks at the layout, rather than the layout itself.
        return Mixed(node) if isinstance(fact, Mixed) and _is_layout(fact.culprit) else fact

    def _repacked(self, node: Node) -> Fact | None:
        """A reshape between packed rows and (batch, time, ...): their chunks interleave, so the usual rule fails."""
        for packing in self.packings:
            axes = []
            for shape in node.inputs[0].shape, node.shape:
                counted = [axis for axis, size in enumerate(shape) if self.of(size) is not SHARED]
                if len(counted) == 1:
                    form = sizes.product(shape[: counted[0]]), shape[counted[0]]
                    axes += counted if form in ((1, packing.rows), (packing.batch, self.time)) else []
            if len(axes) == 2:
                return Joined(axes[1])
        return None

    def _takes_last_step(self, node: Node, axis: int) -> bool:
        others = (*node["starts"][:axis], *node["starts"][axis + 1 :], *node.shape)
        last = node["starts"][axis] is as_size(node.inputs[0].shape[axis] - 1) and node.shape[axis] == 1
        return last and node.inputs[0].shape[axis] is self.time and all(self.of(size) is SHARED for size in others)

    def _by_step(self, operands: Iterable[Node]) -> Fact | None:
        wrong = [fact for fact in map(self.facts.__getitem__, operands) if fact not in (Joined(0), SHARED)]
        return next((fact for fact in wrong if isinstance(fact, Mixed)), None) if wrong else Joined(0)


def _common_length(packing: Packing) -> Node | None:
    """The length of every sequence, if the lengths are made as zeros plus one size."""
    lengths = packing.lengths
    if lengths.op is add and lengths.inputs[0] is full(lengths.shape, 0, lengths.dtype) and not lengths.inputs[1].shape:
        return lengths.inputs[1]
    return None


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


def require_causal(inputs: Collection[Tensor], results: Collection[tuple[str, Tensor]]) -> None:
    """Raise an InputError unless the chunks of a sequence give what the whole would.

    A result without a sequence axis may use a sequence's last step: it is then the result for the steps so far.
    """
    proof = _Chunks(inputs, [tensor.node for _, tensor in results])
    if not proof.packings:
        raise InputError(
            "Only an input with a sequence axis can be streamed, and the outputs asked for depend on none. "
            "In ONNX, that is a free dimension which an RNN, GRU or LSTM without sequence_lens runs along."
        )
    for key, tensor in results:
        proof.extend([tensor.node])
        fact = proof.facts[tensor.node]
        along_an_input = tensor.sequence is None or tensor.sequence.packing in proof.packings
        if along_an_input and (fact == Joined(0) if tensor.sequence else fact in (SHARED, LATEST)):
            continue
        if isinstance(fact, Joined) and fact.offset is None and tensor.node.shape[fact.axis] is proof.time:
            continue
        culprit = fact.culprit if isinstance(fact, Mixed) else tensor.node
        raise InputError(
            f"{key!r} cannot be streamed in chunks, because the node {culprit.origin or key!r} needs more than the "
            "steps so far: it looks ahead, reduces over the sequence or changes its axis. Send whole sequences, or "
            "ask only for nodes before it."
        )
