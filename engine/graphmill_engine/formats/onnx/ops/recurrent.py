"""RNN, GRU and LSTM, as recurrences over packed sequences: steps beyond a sequence's length are never computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import relu
from graphmill_engine.core.elementwise import cast, checked, maximum, minimum, select, sigmoid, tanh
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import (
    concatenate,
    drop_axes,
    expand_axes,
    full,
    pad_axis,
    reshape,
    slice_axis,
    split,
    swap_last_axes,
    transpose,
)
from graphmill_engine.core.node import INT64, Node, Size, as_node, constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sequences import Packing, Recurrence, state
from graphmill_engine.formats.onnx.ops import arithmetic, withdrawn
from graphmill_engine.formats.onnx.registry import choose, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import shaped
from graphmill_engine.graph.lowering import State
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import ModelError, UnavailableError

Activation = Callable[[Node], Node]

ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[str, ...]]] = {
    "affine": (withdrawn.affine, ("alpha", "beta")),
    "elu": (arithmetic.exponential_linear, ("alpha",)),
    "hardsigmoid": (arithmetic.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (arithmetic.leaky_relu, ("alpha",)),
    "relu": (relu, ()),
    "scaledtanh": (withdrawn.scaled_tanh, ("alpha", "beta")),
    "sigmoid": (sigmoid, ()),
    "softplus": (arithmetic.softplus, ()),
    "softsign": (arithmetic.softsign, ()),
    "tanh": (tanh, ()),
    "thresholdedrelu": (arithmetic.thresholded_relu, ("alpha",)),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function takes the next alpha and beta only if it has a use for them."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    found: list[Activation] = []
    for name in names:
        function, parameters = choose(ACTIVATIONS, name.lower(), "an activation")
        found.append(partial(function, **{key: left[key].pop(0) for key in parameters if left[key]}))
    return found


class _Batch:
    """A padded batch of shape (batch, steps, features), and the packed rows of its real steps."""

    def __init__(self, x: Node, lengths: Node | None) -> None:
        self.size, self.steps, features = x.shape
        self.places: Node | None = None
        """For a ragged batch, where each row lies in the padded one."""
        if lengths is None:
            self.packing = Packing.of(full((self.size,), 0, INT64) + as_node(self.steps), self.size * self.steps)
            self.rows = reshape(x, (self.packing.rows, features))
            return
        lengths = reshape(cast(lengths, INT64), (self.size,))
        valid = (lengths >= 0) & (lengths <= as_node(self.steps))
        lengths = checked(lengths, checks=sizes.require(valid, "Expected sequence_lens from 0 to {}.", self.steps))
        self.packing = Packing.of(lengths, reshape(reduce(lengths, "sum", [0]), ()))
        self.places = self.packing.owners * as_node(self.steps) + self.packing.steps
        self.rows = gather(reshape(x, (self.size * self.steps, features)), self.places)

    def padded(self, rows: Node) -> Node:
        if self.places is not None:
            zeros = full((self.size * self.steps, rows.shape[1]), 0, rows.dtype)
            rows = scatter(zeros, self.places, rows, 0, "replace", distinct=True)
        return reshape(rows, (self.size, self.steps, rows.shape[1]))

    def final(self, rows: Node, reverse: bool) -> Node:
        """Each sequence's last computed row; zeros for an empty sequence."""
        if self.places is None:
            return drop_axes(slice_axis(self.padded(rows), 1, 0 if reverse else self.steps - 1, 1), [1])
        starts, lengths = self.packing.starts, self.packing.lengths
        last = select(lengths > 0, starts if reverse else starts + lengths - 1, self.packing.rows)
        return gather(pad_axis(rows, 0, 0, 1), last)


@dataclass(frozen=True)
class Cell:
    """One direction's weights, and its input."""

    direction: int
    rows: Node
    input_weights: Node
    weights: Node
    biases: tuple[Node, Node] | None
    """For the input and for the state."""
    activations: Sequence[Activation]
    clip: float | None

    @property
    def width(self) -> Size:
        return self.weights.shape[1]

    def from_input(self, state_bias: Node | None = None) -> Node:
        """The part of all gates that does not depend on the state, with both biases."""
        return self.biased(self.rows @ swap_last_axes(self.input_weights), state_bias)

    def biased(self, product: Node, state_bias: Node | None = None) -> Node:
        if self.biases is None:
            return product
        return product + (self.biases[0] + (self.biases[1] if state_bias is None else state_bias))

    def gates(self, joined: Node, count: int) -> list[Node]:
        return split(joined, joined.rank - 1, [self.width] * count)

    def activate(self, index: int, x: Node) -> Node:
        return self.activations[index](x if self.clip is None else minimum(maximum(x, -self.clip), self.clip))


def _run(
    advance: Callable[..., Sequence[Node]],
    gate_count: int,
    default_activations: Sequence[str],
    operands: Sequence[Any],
    initials: Sequence[Node | None],
    *,
    scope: Scope,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Node]:
    """All steps' outputs, then each final state. `advance(cell, *states)` gives the next states."""
    x, input_weights, weights, bias, lengths = operands
    reversals = choose({"forward": [False], "reverse": [True], "bidirectional": [False, True]}, direction, "direction")
    count, each = len(reversals), len(default_activations)
    functions = _activations(activations or [*default_activations] * count, activation_alpha, activation_beta)
    if len(functions) < count * each:
        raise ModelError(f"Expected {count * each} activations, but got {len(functions)}.")
    batch = _Batch(x if layout else transpose(x, (1, 0, 2)), lengths)
    width = hidden_size or weights.shape[-1]
    input_weights = shaped(input_weights, "W", count, gate_count * width, x.shape[2])
    weights = shaped(weights, "R", count, gate_count * width, width)
    bias = None if bias is None else shaped(bias, "B", count, 2 * gate_count * width)
    starts = [
        None if s is None else shaped(transpose(s, (1, 0, 2)) if layout else s, "a state", count, batch.size, width)
        for s in initials
    ]
    outputs, finals = [], []
    for index, reverse in enumerate(reversals):
        biases: Any = None if bias is None else tuple(split(_part(bias, index), 0, [gate_count * width] * 2))
        own = functions[index * each : (index + 1) * each]
        cell = Cell(index, batch.rows, _part(input_weights, index), _part(weights, index), biases, own, clip)
        loop = object()
        states = tuple(state(loop, number, x.dtype, (batch.packing.rows, width)) for number in range(len(starts)))
        firsts = tuple(
            constant(0, x.dtype) if start is None else gather(_part(start, index), batch.packing.owners)
            for start in starts
        )
        carried: Sequence[State] = ()
        if scope.lowering.mode.streaming and not reverse:
            carried, firsts = _streamed(scope, batch, firsts, width)
        updates = tuple(advance(cell, *states))
        recurrence = Recurrence(batch.packing, states, firsts, updates, (1,) * len(states), reverse)
        outputs.append(batch.padded(recurrence.value(updates[0])))
        finals.append([batch.final(recurrence.value(update), reverse) for update in updates])
        for kept, final in zip(carried, finals[-1], strict=False):
            kept.update = final
    y = _stack(outputs, 2)
    return [
        y if layout else transpose(y, (1, 2, 0, 3)),
        *(_stack(parts, int(layout != 0)) for parts in zip(*finals, strict=True)),
    ]


def _streamed(scope: Scope, batch: _Batch, firsts: Sequence[Node], width: Size) -> tuple[list[State], tuple[Node, ...]]:
    """The states that a stream carries, and each row's initial ones: what the chunk before left, or else `firsts`."""
    if scope.depth:
        raise UnavailableError("A recurrence inside a subgraph or function cannot be streamed.")
    states, initials = [], []
    for number, first in enumerate(firsts):
        key = Variable("output", f"{scope.function.uid}_State_{number}", owner=scope.function)
        kept, carried, continues = scope.lowering.add_recurrent_state(key, batch.rows.dtype, [width], batch.size)
        states.append(kept)
        initials.append(select(continues, gather(carried, batch.packing.owners), first))
    return states, tuple(initials)


def _part(x: Node, index: int) -> Node:
    return drop_axes(slice_axis(x, 0, index, 1), [0])


def _stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([expand_axes(part, [axis]) for part in parts], axis)


def _padded(operands: Sequence[Node | None], count: int) -> list[Node | None]:
    return [*operands, *[None] * (count - len(operands))]


@op("RNN", widen=True)
def simple(*given: Node | None, scope: Scope, **attributes: Any) -> list[Node]:
    def advance(cell: Cell, hidden: Node) -> list[Node]:
        return [cell.activate(0, cell.from_input() + hidden @ swap_last_axes(cell.weights))]

    operands = _padded(given, 6)
    return _run(advance, 1, ["Tanh"], operands[:5], operands[5:], scope=scope, **attributes)


@op("GRU", widen=True)
def gated(*given: Node | None, scope: Scope, linear_before_reset: int, **attributes: Any) -> list[Node]:
    def advance(cell: Cell, hidden: Node) -> list[Node]:
        if linear_before_reset:
            inputs = cell.gates(cell.from_input(constant(0, hidden.dtype)), 3)
            product = hidden @ swap_last_axes(cell.weights)
            states = cell.gates(product if cell.biases is None else product + cell.biases[1], 3)
        else:
            inputs = cell.gates(cell.from_input(), 3)
            for_gates, for_candidate = split(cell.weights, 0, [2 * cell.width, cell.width])
            states = cell.gates(hidden @ swap_last_axes(for_gates), 2)
        keep, reset = (cell.activate(0, inputs[gate] + states[gate]) for gate in (0, 1))
        recalled = reset * states[2] if linear_before_reset else (reset * hidden) @ swap_last_axes(for_candidate)
        return [(1 - keep) * cell.activate(1, inputs[2] + recalled) + keep * hidden]

    operands = _padded(given, 6)
    return _run(advance, 3, ["Sigmoid", "Tanh"], operands[:5], operands[5:], scope=scope, **attributes)


@op("LSTM", widen=True)
def long_short_term(*given: Node | None, scope: Scope, **attributes: Any) -> list[Node]:
    def gate_sums(cell: Cell, hidden: Node) -> Node:
        return cell.from_input() + hidden @ swap_last_axes(cell.weights)

    return run_long_short_term(gate_sums, given, scope=scope, **attributes)


def run_long_short_term(
    gate_sums: Callable[[Cell, Node], Node], given: Sequence[Node | None], *, input_forget: int, **attributes: Any
) -> list[Node]:
    """`gate_sums(cell, hidden)` gives what all four gates get from the input, the state and the biases."""
    *operands, peepholes = _padded(given, 8)

    def advance(cell: Cell, hidden: Node, memory: Node) -> list[Node]:
        gates = cell.gates(gate_sums(cell, hidden), 4)

        def gate(index: int, seen: Node) -> Node:
            if peepholes is None:
                return cell.activate(0, gates[index])
            weights = reshape(_part(peepholes, cell.direction), (3 * cell.width,))
            return cell.activate(0, gates[index] + cell.gates(weights, 3)[index] * seen)

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * cell.activate(1, gates[3])
        return [gate(1, memory) * cell.activations[2](memory), memory]

    return _run(advance, 4, ["Sigmoid", "Tanh", "Tanh"], operands[:5], operands[5:], **attributes)
