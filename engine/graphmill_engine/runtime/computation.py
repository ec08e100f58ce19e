"""The core graph that a plan is made for, and the way from the plan's results to a request's.

One query needs a computation for each set of forms that its inputs come in: a sparse input has other placeholders
than a dense one, and a plain batch in gives a plain batch out.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from graphmill_engine.core.node import PLACEHOLDER, Array, Node
from graphmill_engine.core.values import NoSequences
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.graph.guesses import all_hold
from graphmill_engine.passes.cleanup import clean_up
from graphmill_engine.passes.optimise import optimise
from graphmill_engine.runtime.feeding import Form, Slot
from graphmill_engine.runtime.query import Query
from graphmill_engine.runtime.request import Result
from graphmill_engine.support.errors import InputError

Forms = Sequence[tuple[Slot, Form]]


class _Answer(NamedTuple):
    """Where one of a plan's results goes. `lengths` indexes the result that splits it into sequences."""

    section: str
    key: str
    position: int
    lengths: int | None


class Computation:
    """`outputs` are the nodes to compute, from the placeholders `parameters`."""

    def __init__(self, nodes: Sequence[Node], forms: Forms, answers: Sequence[_Answer] = ()) -> None:
        dense = {slot.tensor.node: slot.sparse_parts.dense for slot, form in forms if form.sparse}
        self.outputs = optimise(substitute(nodes, dense), passes=[clean_up])
        self.parameters = [node for node in in_order(self.outputs) if node.op is PLACEHOLDER]
        self._answers = answers
        is_plain = [(answer.position, answer.lengths) for answer in answers] == [(at, None) for at in range(len(nodes))]
        self.plain_keys = [answer.key for answer in answers] if is_plain else None
        """The answers' keys, if each of the plan's results is one answer as it stands."""

    def result(self, values: Sequence[Array]) -> Result:
        result = Result({}, {}, {}, {})
        for section, key, position, lengths in self._answers:
            value = values[position]
            if lengths is not None:
                bounds = pairwise([0, *values[lengths].cumsum().tolist()])
                value = [value[start:end] for start, end in bounds] or NoSequences(value)
            if section in ("outputs", "reductions", "gradients", "truncated"):
                getattr(result, section)[key] = value
            else:
                result.state.setdefault(section, {})[key] = value
        return result


def computation_for(query: Query, forms: Forms) -> Computation:
    plain = {slot.tensor.sequence for slot, form in forms if form.plain}
    plain -= {slot.tensor.sequence for slot, form in forms if not form.plain}
    positions: dict[Node, int] = {all_hold(query.assumptions): 0} if query.assumptions else {}
    answers = []
    for section, key, tensor in query.tensors(plain, any(form.plain for slot, form in forms if slot is query.weights)):
        position, lengths = positions.setdefault(tensor.node, len(positions)), None
        if tensor.sequence and tensor.sequence not in plain:
            lengths = positions.setdefault(tensor.sequence.packing.lengths, len(positions))
        answers.append(_Answer(section, key, position, lengths))
    computation = Computation(list(positions), forms, answers)
    for slot, form in forms[: len(query.slots)]:
        axis = slot.tensor.sequence if form.plain else None
        if axis and axis.packing.lengths in computation.parameters and (axis in plain or query.acts_along(axis)):
            raise _ambiguous(slot)
    return computation


def _ambiguous(slot: Slot) -> InputError:
    sample = "".join(f", {'any' if size is None else size}" for size in slot.tensor.known_shape)
    return InputError(
        f"{slot.subject}: the graph acts along its sequence axis, so a plain batch of shape [n{sample}] is ambiguous. "
        f"For one sequence of n steps, send shape [1, n{sample}] (or lengths [n]); "
        f"for n sequences of one step each, send [n, 1{sample}] (or lengths [1, 1, ...])."
    )
