"""Recognising LSTM, GRU and plain cells in a recurrence's body, however their products were wired.

CNTK's layers slice one product into gates, older models have a product for each gate, and either may scale the state
first. All that is linear, so each gate's operand is multiplied out into one matrix for each value that it depends on.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphmill_engine.core.elementwise import add, multiply, negate, sigmoid, subtract, tanh
from graphmill_engine.core.movement import CONCATENATE, SLICE, concatenate
from graphmill_engine.core.node import FLOAT32, Array, Node, is_scalar
from graphmill_engine.core.products import matmul
from graphmill_engine.core.sequences import Recurrence
from graphmill_engine.core.walk import evaluate
from graphmill_engine.export.elementwise import rectified

_MOST_TERMS = 200


@dataclass
class Cell:
    """An ONNX op with its weights by ONNX's names. `states` indexes the hidden state, then an LSTM's cell state."""

    op: str
    source: Node
    weights: dict[str, Array]
    states: tuple[int, ...]
    attributes: dict[str, Any]


@dataclass
class _Linear:
    """`bias + sum(node @ factor)`. A factor that is a vector stands for a diagonal matrix."""

    bias: Array
    factors: dict[Node, Array] = field(default_factory=dict)

    def take(self, node: Node) -> Array:
        """Remove a node, and give its factor as a matrix."""
        return _matrix(self.factors.pop(node, np.zeros((_width(node), len(self.bias)), FLOAT32)))

    def take_diagonal(self, node: Node) -> Array:
        """The same for a factor that is a vector. Any other stays."""
        is_diagonal = node in self.factors and self.factors[node].ndim == 1
        return self.factors.pop(node) if is_diagonal else np.zeros_like(self.bias)

    def negated(self) -> "_Linear":
        return _Linear(-self.bias, {node: -factor for node, factor in self.factors.items()})


def _width(node: Node) -> int:
    """Of a matrix with a row for each step, or 0 for anything else."""
    is_rows = node.rank == 2 and isinstance(node.shape[0], Node)
    return width if is_rows and isinstance(width := node.shape[1], int) else 0


def _matrix(factor: Array) -> Array:
    return np.diag(factor) if factor.ndim == 1 else factor


def _row(node: Node, width: int) -> Array | None:
    """A constant that is the same for every step."""
    if not node.fixed or node.shape not in ((), (1,), (1, 1), (width,), (1, width)):
        return None
    return np.broadcast_to(evaluate(node).reshape(-1), (width,))


def _terms(node: Node, factor: Array) -> list[tuple[Node, Array]] | None:
    """`node @ factor` in terms of the node's operands, if it is linear in them."""
    width, operands = _width(node), node.inputs
    if node.op in (add, subtract, negate):
        if all(x.shape == node.shape or _row(x, width) is not None for x in operands):
            signs = (1, 1) if node.op is add else (1, -1) if node.op is subtract else (-1,)
            return [(x, factor * sign) for x, sign in zip(operands, signs, strict=True)]
    elif node.op is multiply:
        for x, other in operands, operands[::-1]:
            if x.shape == node.shape and (scale := _row(other, width)) is not None:
                return [(x, (factor.T * scale).T)]
    elif node.op is matmul and operands[1].fixed and _width(operands[0]):
        weights = evaluate(operands[1])
        return [(operands[0], weights * factor if factor.ndim == 1 else weights @ factor)]
    elif node.op is SLICE and node["steps"] == (1, 1) and node.shape[0] is operands[0].shape[0]:
        if isinstance(start := node["starts"][1], int) and (whole := _width(operands[0])):
            return [(operands[0], np.pad(_matrix(factor), [(start, whole - start - width), (0, 0)]))]
    elif node.op is CONCATENATE and node["axis"] == 1:
        return list(zip(operands, np.split(_matrix(factor), np.cumsum(list(map(_width, operands[:-1])))), strict=True))
    return None


def _multiplied_out(root: Node, kept: Container[Node] = ()) -> _Linear:
    """What feeds a product from outside the loop stays as it is, since an embedding may be far wider."""
    found = _Linear(np.zeros(_width(root), FLOAT32))
    pending = [(root, np.ones(_width(root), FLOAT32), False)]
    for count, (node, factor, after_product) in enumerate(pending):
        if node.fixed and (row := _row(node, len(factor))) is not None:
            found.bias = found.bias + (row * factor if factor.ndim == 1 else row @ factor)
            continue
        stays = count > _MOST_TERMS or node in kept or (after_product and not node.loops)
        if not stays and (terms := _terms(node, factor)):
            pending += [(x, own, after_product or node.op is matmul) for x, own in terms]
        elif (known := found.factors.get(node)) is None:
            found.factors[node] = factor
        else:
            found.factors[node] = known + factor if known.ndim == factor.ndim else _matrix(known) + _matrix(factor)
    return found


def _either_way(node: Node, op: object) -> Iterator[tuple[Node, Node]]:
    """The operands in both orders, if the node is this op and does not broadcast."""
    if node.op is op and all(x.shape == node.shape for x in node.inputs):
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def _activation(node: Node) -> str | None:
    if node.op in (sigmoid, tanh):
        return node.op.name.capitalize()
    return None if rectified(node) is None else "Relu"


def _logit(node: Node) -> Node | None:
    """The a of `sigmoid(a)`. One sigmoid may serve several gates, which are then sliced from it."""
    if node.op is SLICE and node.inputs[0].op is sigmoid:
        return SLICE(*node.inputs[0].inputs, **node.attributes)
    return node.inputs[0] if node.op is sigmoid else None


def _gated(node: Node) -> Iterator[tuple[Node, Node]]:
    """The a and b of `sigmoid(a) * b`."""
    return ((logit, other) for gate, other in _either_way(node, multiply) if (logit := _logit(gate)) is not None)


def _cell(
    op: str, gates: Sequence[_Linear], recurrent: Sequence[Array], states: tuple[int, ...], **attributes: Any
) -> Cell | None:
    """`gates` hold what is left once the states are taken out, which must come from outside the loop."""
    sources = list(dict.fromkeys(node for gate in gates for node in gate.factors))
    if not sources or any(node.loops or not _width(node) for node in sources):
        return None
    bias = np.concatenate([gate.bias for gate in gates])
    weights = {
        "W": np.concatenate([np.concatenate([gate.take(node) for node in sources]).T for gate in gates]),
        "R": np.concatenate([matrix.T for matrix in recurrent]),
        "B": np.concatenate([bias, np.zeros_like(bias)]),
    }
    return Cell(op, concatenate(sources, 1), weights, states, attributes)


def _lstm(recurrence: Recurrence, states: tuple[int, int]) -> Iterator[Cell | None]:
    hidden, cell = (recurrence.states[index] for index in states)
    next_hidden, next_cell = (recurrence.updates[index] for index in states)
    emits = [(a, b) for a, b in _gated(next_hidden) if _activation(b) and b.inputs[0] is next_cell]
    for kept, admitted in _either_way(next_cell, add) if emits else ():
        forgets = [a for a, b in _gated(kept) if b is cell]
        for admit, candidate in _gated(admitted) if forgets else ():
            if not _activation(candidate):
                continue
            emit, squashed = emits[0]
            gates = [_multiplied_out(x, [next_cell]) for x in (admit, emit, forgets[0], candidate.inputs[0])]
            peeping = zip(gates[:3], (cell, next_cell, cell), strict=True)
            peepholes = np.concatenate([gate.take_diagonal(state) for gate, state in peeping])
            activations = ["Sigmoid", _activation(candidate), _activation(squashed)]
            found = _cell("LSTM", gates, [gate.take(hidden) for gate in gates], states, activations=activations)
            if found and peepholes.any():
                found.weights["P"] = peepholes
            yield found


def _mixtures(node: Node, hidden: Node) -> Iterator[tuple[_Linear, Node]]:
    """The z and c of `sigmoid(z) * hidden + (1 - sigmoid(z)) * c`, in its usual spellings."""
    for gated, rest in _either_way(node, add):
        for gate, value in _gated(gated):
            if value.op is subtract and value.inputs == (hidden, rest):
                yield _multiplied_out(gate), rest
            for share, other in _either_way(rest, multiply):
                if share.op is subtract and is_scalar(share.inputs[0], 1) and _logit(share.inputs[1]) is gate:
                    if value is hidden:
                        yield _multiplied_out(gate), other
                    elif other is hidden:
                        yield _multiplied_out(gate).negated(), value


def _gru(hidden: Node, next_hidden: Node) -> Iterator[Cell | None]:
    for update, candidate in _mixtures(next_hidden, hidden):
        if not _activation(candidate):
            continue
        proposal = _multiplied_out(candidate.inputs[0])
        inside = [node for node in proposal.factors if node.loops]
        if len(inside) != 1 or inside[0].shape != hidden.shape or not (found := next(_gated(inside[0]), None)):
            continue
        reset, was_reset, factor = _multiplied_out(found[0]), _multiplied_out(found[1]), proposal.factors.pop(inside[0])
        # The reset comes before the state's product, or as in cuDNN after it.
        comes_after = factor.ndim == 1
        recurrent = was_reset.take(hidden) * factor if comes_after else (factor.T * was_reset.take_diagonal(hidden)).T
        if was_reset.factors or (was_reset.bias.any() and not comes_after):
            continue
        cell = _cell(
            "GRU",
            [update, reset, proposal],
            [update.take(hidden), reset.take(hidden), recurrent],
            (0,),
            activations=["Sigmoid", _activation(candidate)],
            linear_before_reset=int(comes_after),
        )
        if cell and comes_after:
            cell.weights["B"][-len(factor) :] = was_reset.bias * factor
        yield cell


def _plain(hidden: Node, next_hidden: Node) -> Iterator[Cell | None]:
    if activation := _activation(next_hidden):
        gate = _multiplied_out(next_hidden.inputs[0])
        yield _cell("RNN", [gate], [gate.take(hidden)], (0,), activations=[activation])


def recognise(recurrence: Recurrence) -> Cell | None:
    """ONNX Runtime has these ops for float32 only."""
    states, updates = recurrence.states, recurrence.updates
    if set(recurrence.delays) != {1} or any(x.dtype != FLOAT32 or not _width(x) for x in states):
        return None
    if len(states) == 1:
        found = [*_gru(*states, *updates), *_plain(*states, *updates)]
    elif len(states) == 2:
        found = [*_lstm(recurrence, (0, 1)), *_lstm(recurrence, (1, 0))]
    else:
        return None
    return next(filter(None, found), None)
