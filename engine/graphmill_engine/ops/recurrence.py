"""Delays along the sequence axis, and the cycles that they close."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import CAST, cast, checked, equal, maximum, minimum, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import BROADCAST, RESHAPE, broadcast, iota, reshape
from graphmill_engine.core.node import FLOAT32, DType, Node, Shape, constant, is_scalar, placeholder
from graphmill_engine.core.sequences import Recurrence, per_row, shift, state
from graphmill_engine.core.tensor import SequenceAxis, Tensor
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.ordering import cycle_without_delay, untangled
from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.ops.attributes import POSITIVE, Attribute
from graphmill_engine.ops.calls import check_calls_in_cycle
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.elementwise import BROADCASTING
from graphmill_engine.ops.lent_layouts import lower_with_lent_layouts
from graphmill_engine.ops.operands import along, floating, outside_loops, packing_of, reshape_samples
from graphmill_engine.support.errors import ModelError, UnavailableError, listing

DELAYS = ("PastValue", "FutureValue")
_MOST_ROUNDS = 40
_NODES_OF_A_CELL = 25
_NO_INITIAL = Tensor(constant(0, FLOAT32))


@dataclass
class _Edge:
    """What a delayed value is where the delay reaches outside its sequence: `rows`, which broadcasts to `like`.

    When streaming, a delay into the past reaches into the chunk before; `finish` then hands on this chunk's end.
    """

    call: Call
    like: Tensor
    initial: Tensor
    offset: int
    reverse: bool
    variable: Variable

    def __post_init__(self) -> None:
        shape, own = self.like.sample_shape, self.initial.sample_shape
        checks: list[Node] = []
        message = "The initial state's shape {} does not broadcast to {}."
        sizes.require(all(size == 1 for size in own[: max(len(own) - len(shape), 0)]), message, own, shape)
        own = ((1,) * len(shape) + own)[len(own) :]
        for size, target in zip(own, shape, strict=True):
            if size != 1:
                sizes.unify(size, target, checks, message, self.initial.sample_shape, shape)
        node = checked(cast(reshape_samples(self.initial, own), self.like.node.dtype), checks=checks)
        self.initial = self.initial.holding(node)
        self.packing = packing_of(self.like)
        # A query refuses to stream what looks ahead. But CNTK also writes `last` with a FutureValue, which is harmless.
        self.streams = self.call.lowering.mode.streaming and not self.reverse
        self.rows = self._streamed() if self.streams else self._from_initial()

    def _from_initial(self) -> Node:
        if self.initial.sequence is None:
            return along(self.initial, self.like).node
        steps = self.offset - 1 - self.packing.steps_left if self.reverse else self.packing.steps
        return gather(self.initial.node, self._initial_rows(self.packing.owners, steps))

    def _initial_rows(self, owners: Node, steps: Node) -> Node:
        """Rows of an initial sequence: `steps` counts among its last `offset`, or its first for a FutureValue."""
        own = packing_of(self.initial)
        enough = equal(own.lengths, 1) | (own.lengths >= self.offset)
        checks = sizes.require(enough, "An initial sequence needs one step, or at least {}.", self.offset)
        lengths = gather(checked(own.lengths, checks=checks), owners)
        steps = steps if self.reverse else lengths - self.offset + steps
        return gather(own.starts, owners) + minimum(maximum(steps, 0), lengths - 1)

    def _streamed(self) -> Node:
        batch, shape = self.packing.batch, self.like.sample_shape
        kept, dtype = shape if self.offset == 1 else (self.offset, *shape), self.like.node.dtype
        self.state, carried, continues = self.call.lowering.add_recurrent_state(self.variable, dtype, kept, batch)
        self.slots = iota(size=batch * self.offset)
        first = self.initial.node
        if self.initial.sequence:
            first = gather(first, self._initial_rows(self.slots // self.offset, self.slots % self.offset))
        elif self.initial.batched:
            first = gather(first, self.slots // self.offset)
        self.history = select(continues, reshape(carried, (batch * self.offset, *shape)), first)
        return gather(self.history, self.packing.owners * self.offset + minimum(self.packing.steps, self.offset - 1))

    def finish(self, steps: Node) -> None:
        """`steps` is the undelayed value, outside any loop."""
        if not self.streams:
            return
        owners = self.slots // self.offset
        lengths = gather(self.packing.lengths, owners)
        step = lengths - self.offset + self.slots % self.offset
        fresh = gather(steps, select(step < 0, 0, gather(self.packing.starts, owners) + step))
        older = gather(self.history, select(step < 0, self.slots + lengths, 0))
        kept = select(per_row(step < 0, steps.rank), older, fresh)
        self.state.update = reshape(kept, (self.packing.batch, *self.state.current.shape[1:]))


def _close(edges: Sequence[_Edge], updates: Sequence[Node]) -> Recurrence:
    states, first = tuple(edge.like.node for edge in edges), edges[0]
    offsets = tuple(edge.offset for edge in edges)
    loop = Recurrence(first.packing, states, tuple(e.rows for e in edges), tuple(updates), offsets, first.reverse)
    for edge, update in zip(edges, updates, strict=True):
        edge.finish(broadcast(loop.value(update), edge.like.node.shape))
    return loop


def recur(
    call: Call, like: Tensor, initials: Sequence[Tensor], step: Callable[..., Sequence[Node]], reverse: bool = False
) -> list[Tensor]:
    """The states after each step of `like`, for an op that is a recurrence by itself.

    The initials have the states' shapes, and `step(*states)` gives the next states.
    """
    outside_loops(like)
    call.lowering.spend(_NODES_OF_A_CELL)
    loop, rows, dtype = object(), packing_of(like).rows, floating(like).dtype
    edges = []
    for index, initial in enumerate(initials):
        previous = like.holding(state(loop, index, dtype, (rows, *initial.sample_shape)))
        counter = call.lowering.notes.setdefault(("states", call.function.uid), itertools.count())
        key = Variable("output", f"{call.function.uid}_State_{next(counter)}", owner=call.function)
        edges.append(_Edge(call, previous, initial, 1, reverse, key))
    updates = step(*(edge.like.node for edge in edges))
    recurrence = _close(edges, updates)
    return [like.holding(recurrence.value(update)) for update in updates]


def _is_filled_with(node: Node, value: float) -> bool:
    while node.op in (BROADCAST, RESHAPE, CAST):
        node = node.inputs[0]
    return is_scalar(node, value)


def _delay(call: Call, x: Tensor, initial: Tensor = _NO_INITIAL) -> Tensor:
    x, reverse = x.holding(floating(x)), call.function.op == "FutureValue"
    edge = _Edge(call, x, initial, call["offset"], reverse, call.function.outputs[0])
    edge.finish(x.node)
    shifted = shift(x.node, edge.rows, edge.packing, edge.offset, reverse)
    if edge.offset == 1 and _is_filled_with(x.node, 0) and _is_filled_with(edge.rows, 1):
        call.lowering.notes["marks last step", shifted] = reverse  # How CNTK writes `first` and `last`.
    return x.holding(shifted)


@dataclass(frozen=True)
class _Form:
    """What is believed about a delayed value in a cycle."""

    shape: Shape
    dtype: DType
    sequence: SequenceAxis

    def stand_in(self) -> Tensor:
        return Tensor(placeholder(self.dtype, (self.sequence.packing.rows, *self.shape)), True, self.sequence)


class _Cycle:
    """Lowers a cycle again and again, from a guess at each delay's form, until the guesses come back unchanged."""

    def __init__(self, lowering: Lowering, functions: Sequence[Function]) -> None:
        check_calls_in_cycle(functions)
        self.lowering = lowering
        self.delays = [function for function in functions if function.op in DELAYS]
        self.names = listing(function.label for function in self.delays)
        if len({function.op for function in self.delays}) > 1:
            raise ModelError(f"The cycle through {self.names} has both a PastValue and a FutureValue.")
        lowering.spend(len(self.delays) * len(functions) / 8)  # Each value of the body is tied to every delay.
        inside = {output: function for function in functions for output in function.outputs}
        operands = {function: [operand for operand in function.operands if operand] for function in functions}
        self.outer = {x: lowering.tensor(x) for listed in operands.values() for x in listed if x not in inside}
        needs = {
            function: [inside[x] for x in operands[function] if x in inside]
            for function in functions
            if function.op not in DELAYS
        }
        try:
            self.order = [function for function in TopologicalSorter(needs).static_order() if function in needs]
        except CycleError as error:
            raise cycle_without_delay(function.label for function in error.args[1][1:]) from None
        # An initial state and the first operand of a reconciliation may lie along another axis than the loop's.
        aside = {**dict.fromkeys(DELAYS, 1), "ReconcileDynamicAxis": 0}
        fed = [x for f in functions for place, x in enumerate(operands[f]) if place != aside.get(f.op)]
        driving = [self.outer[x] for x in (*fed, *self.outer) if x in self.outer and self.outer[x].sequence]
        if not driving:
            raise ModelError(f"Nothing in the cycle through {self.names} has a sequence axis to run along.")
        assert driving[0].sequence
        self.blank = _Form((), floating(driving[0]).dtype, driving[0].sequence)

    def lower(self) -> None:
        forms = [self._first_guess(delay) for delay in self.delays]
        known_states = len(self.lowering.states)
        for _ in range(_MOST_ROUNDS):
            self.lowering.spend((len(self.order) + len(self.delays)) / 2)
            del self.lowering.states[known_states:]
            loop = object()
            states = [
                Tensor(state(loop, index, form.dtype, (form.sequence.packing.rows, *form.shape)), True, form.sequence)
                for index, form in enumerate(forms)
            ]
            values, errors = self._attempt(states)
            updates = [values.get(_delayed(delay)) for delay in self.delays]
            found = [self._form_of(update, form) for update, form in zip(updates, forms, strict=True)]
            if found == forms:
                if errors:
                    kind, message = errors[0]
                    raise kind(message)
                return self._finish(states, values)
            forms = found
        raise ModelError(f"The shapes in the cycle through {self.names} change with every step.")

    def _first_guess(self, delay: Function) -> _Form:
        initial = self.outer.get(delay.operands[-1]) if delay.operands[-1] else None
        guesses = (_recorded(delay.outputs[0]), _recorded(_delayed(delay)), initial.sample_shape if initial else ())
        return replace(self.blank, shape=next(shape for shape in guesses if shape is not None))

    def _form_of(self, update: Tensor | None, guess: _Form) -> _Form:
        if update is None:
            return guess
        return _Form(update.sample_shape, floating(update).dtype, update.sequence or guess.sequence)

    def _attempt(self, states: Sequence[Tensor]) -> tuple[dict[Variable, Tensor], list[tuple[type, str]]]:
        values, errors = dict(self.outer), list[tuple[type, str]]()
        for delay, previous in zip(self.delays, states, strict=True):
            values[delay.outputs[0]] = self.lowering.probe(delay.outputs[0], previous)
        for function in self.order:
            operands = [values.get(operand) for operand in function.operands if operand]
            try:
                outputs = self.lowering.apply(function, operands) if all(operands) else None
            except UnavailableError:
                raise
            except ModelError as error:
                errors.append((type(error), str(error)))  # Not the error, whose traceback holds this frame.
                outputs = None
            if outputs is not None:
                values.update((x, self.lowering.probe(x, t)) for x, t in zip(function.outputs, outputs, strict=False))
            elif (shape := _likely_shape(function, operands)) is not None:
                values[function.outputs[0]] = replace(self.blank, shape=shape).stand_in()
        return values, errors

    def _finish(self, states: Sequence[Tensor], values: dict[Variable, Tensor]) -> None:
        edges, updates = [], []
        for delay, previous in zip(self.delays, states, strict=True):
            with self.lowering.blaming(delay):
                initial = values[delay.operands[1]] if delay.operands[1:] and delay.operands[1] else _NO_INITIAL
                if initial.node.loops:
                    raise ModelError("Its initial state depends on the recurrence itself.")
                if packing_of(previous) != packing_of(states[0]):
                    raise ModelError("It lies along another sequence axis than the rest of its cycle.")
                call, reverse = Call(self.lowering, delay), delay.op == "FutureValue"
                edges.append(_Edge(call, previous, initial, call["offset"], reverse, delay.outputs[0]))
                updates.append(cast(along(values[_delayed(delay)], previous).node, previous.node.dtype))
        with self.lowering.blaming(self.delays[0]):
            recurrence = _close(edges, updates)
            for variable, tensor in values.items():
                if variable not in self.outer:
                    self.lowering.bind(variable, tensor.holding(recurrence.value(tensor.node)))


def _lower_cycle(lowering: Lowering, functions: Sequence[Function]) -> None:
    known_states = len(lowering.states)
    try:
        return _Cycle(lowering, functions).lower()
    except UnavailableError:
        raise
    except ModelError:
        if len(parts := untangled(functions, values_only=True)) == 1:
            raise
    del lowering.states[known_states:]
    lower_with_lent_layouts(lowering, parts)


def _delayed(delay: Function) -> Variable:
    assert delay.operands[0]
    return delay.operands[0]


def _recorded(variable: Variable) -> Shape | None:
    """The shape that a model file or an earlier lowering gave, if it is complete."""
    if variable.shape is None or None in variable.shape:
        return None
    return tuple(size for size in variable.shape if size is not None)


def _likely_shape(function: Function, operands: Sequence[Tensor | None]) -> Shape | None:
    """For a node that a wrong guess has stopped: the shape that its other operands suggest."""
    if (recorded := _recorded(function.outputs[0])) is not None:
        return recorded
    if function.op in BROADCASTING:
        return max((operand.sample_shape for operand in operands if operand), key=_bulk, default=None)
    if function.op in ("Times", "TransposeTimes", "Dense") and (weights := operands[1]):
        shape, rank = weights.sample_shape, function.attributes.get("outputRank", 1)
        return shape[:1] if function.op == "TransposeTimes" else shape[max(len(shape) - rank, 0) :]
    if function.op == "Reshape" and all(size and size > 0 for size in function.attributes["newShape"]):
        return tuple(function.attributes["newShape"])
    return None


def _bulk(shape: Shape) -> tuple[int, int]:
    return sum(size != 1 for size in shape), len(shape)


for _name, _when in ("PastValue", "before"), ("FutureValue", "after"):
    declare(
        _name,
        "x initial?",
        f"At each step, x from some steps {_when}; outside the sequence, the initial state (0 by default). "
        "A cycle through it is a recurrence.",
        Attribute("offset", POSITIVE, 1, "How many steps."),
        lower_cycle=_lower_cycle,
    )(_delay)
