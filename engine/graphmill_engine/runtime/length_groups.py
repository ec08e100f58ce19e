"""Running texts in groups of about one length, so that little work goes to padding.

What lies between a `PadTokens` node and the `PerText` nodes after it is a model of one text. A request that sees the
padding only through those is answered in three stages, each a request to the same graph with given values: the
padded tokens, the model on each group with its padding trimmed, and whatever follows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill_engine.analysis.independence import COUNT, SHARED, Fact, Joined, Proof
from graphmill_engine.core.node import Array, Node, nodes_in
from graphmill_engine.graph.graph import feeding
from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.ops.padding import PAD_TOKENS, PER_TEXT
from graphmill_engine.runtime.query import Query, Question
from graphmill_engine.runtime.request import Request, Result
from graphmill_engine.support.errors import GraphmillError

_MASK = 1
"""Its place among the outputs of `PadTokens`."""


class Costs(NamedTuple):
    """Of a run on some device, in tokens."""

    start: int
    """The tokens that take as long as starting one more run does. A group may have so much padding."""
    most: int
    """More tokens than this at once are no quicker, and take more memory."""


HOST_COSTS, GPU_COSTS = Costs(start=24, most=2048), Costs(start=2048, most=32768)


def groups_of(lengths: Array, costs: Costs) -> Iterator[list[int]]:
    """The numbers of the texts in each group, longest first. No texts are one empty group."""
    group: list[int] = []
    width = padding = 0
    order = np.argsort(-lengths, kind="stable")
    for text, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        padding += width - length
        if group and (padding > costs.start or width * (len(group) + 1) > costs.most):
            yield group
            group = []
        if not group:
            width, padding = length, 0
        group.append(text)
    yield group


def _functions(query: Query, op: str) -> list[Function]:
    return sorted((function for function in query.functions if function.op == op), key=lambda function: function.uid)


def _sealed(query: Query) -> tuple[list[Function], list[Function], set[Variable]] | None:
    """The `PadTokens` nodes, the `PerText` nodes and what is needed beyond those; if no padding is seen there."""
    padders, marks = _functions(query, PAD_TOKENS), _functions(query, PER_TEXT)
    if not padders:
        return None
    beyond = set(feeding(query.asked, stop_at={*query.keys, *(mark.outputs[0] for mark in marks)}))
    return None if any(variable.owner in padders for variable in beyond) else (padders, marks, beyond)


def ignored_widths(query: Query) -> list[Node]:
    """The lengths to which texts are padded, if the graph states that they change none of the answers."""
    if (found := _sealed(query)) is None or not all(mark.attributes["ignoresPadding"] for mark in found[1]):
        return []
    shapes = tuple(query.lowering.tensor(padder.outputs[0]).sample_shape for padder in found[0])
    return list(nodes_in(shapes))


@dataclass(frozen=True)
class Stages:
    first: Question
    model: Question
    last: Question
    mask: str
    trims: bool
    """Whether the model takes rows of any length."""
    same_length: bool
    alone: bool
    """Whether one text could change another's answer, as with a quantisation whose range is that of the batch."""

    def answer(self, request: Request, costs: Costs, evaluate: Callable[[Request], Result]) -> Result:
        options = request.options
        first = evaluate(Request(request.inputs, self.first.outputs, options=options))
        padded = {key: first.outputs[key] for key in self.model.inputs}
        mask = first.outputs[self.mask]
        lengths = mask.sum(1).clip(1) if self.trims else np.full(len(mask), mask.shape[1])
        if self.alone or self.same_length:
            costs = Costs(start=0, most=0 if self.alone else costs.most)

        known = {**request.inputs, **first.outputs}
        joined: dict[str, Array] = {}
        for group in groups_of(lengths, costs):
            width = lengths[group[0]] if group else None
            inputs = {key: rows[group, :width] for key, rows in padded.items()}
            for key, rows in evaluate(Request(inputs, self.model.outputs, options=options)).outputs.items():
                if key not in joined:
                    known[key] = joined[key] = np.empty((len(mask), *rows.shape[1:]), rows.dtype)
                joined[key][group] = rows

        inputs = {key: known[key] for key in self.last.inputs}
        result = evaluate(Request(inputs, request.outputs, reductions=request.reductions, options=options))
        result.truncated |= first.truncated
        return result


def stages_of(query: Query) -> Stages | None:
    """None if the request must be answered in one run, on all its texts padded alike."""
    graph, question = query.graph, query.question
    if question.of is not None or query.states or question.streaming or (found := _sealed(query)) is None:
        return None
    (padder, *other_padders), marks, beyond = found
    results = [mark.outputs[0] for mark in marks]
    inside = feeding(results, stop_at={*query.keys, *padder.outputs})
    has_other_inputs = any(variable in query.keys or variable.kind == "input" for variable in inside)
    if other_padders or has_other_inputs or not all(map(_is_a_fixed_row, results)):
        return None
    cut = tuple(variable.uid for variable in padder.outputs if variable in inside)
    model = Question(question.options, cut, _uids(results))
    try:
        alone = not _treats_rows_alone(Query(graph, model))
    except GraphmillError:
        return None

    # What the last stage needs of the tokeniser is handed on, so that no text is tokenised twice.
    counts = [x for function in _functions(query, "Tokenize") for x in function.outputs[2:] if x in beyond]
    counts = [variable for variable in counts if variable not in query.keys]
    needed = set(feeding(query.asked, stop_at={*query.keys, *results, *counts}))
    own = [key for variable, key in query.keys.items() if variable in needed]
    mask = padder.outputs[_MASK].uid
    return Stages(
        Question(question.options, question.inputs, tuple(dict.fromkeys((*cut, mask, *_uids(counts))))),
        model,
        question._replace(inputs=(*own, *_uids(results), *_uids(counts))),
        mask,
        trims="length" not in padder.attributes,
        # Padding changes the order of sums, and so the last bits.
        same_length=question.options.force_deterministic_algorithms
        or not all(mark.attributes["ignoresPadding"] for mark in marks),
        alone=alone,
    )


def _uids(variables: Sequence[Variable]) -> tuple[str, ...]:
    return tuple(variable.uid for variable in variables)


def _is_a_fixed_row(variable: Variable) -> bool:
    return variable.dynamic_axes == ("batch",) and variable.shape is not None and None not in variable.shape


def _treats_rows_alone(query: Query) -> bool:
    facts: dict[Node, Fact] = {}
    for slot in query.slots:
        batch, *others = slot.tensor.node.shape
        facts |= dict.fromkeys(nodes_in(tuple(others)), SHARED) | dict.fromkeys(nodes_in(batch), COUNT)
        facts[slot.tensor.node] = Joined(0)
    proof, nodes = Proof(facts), [tensor.node for _, _, tensor in query.tensors()]
    proof.extend(nodes)
    return not query.assumptions and all(proof.facts[node] == Joined(0) for node in nodes)
