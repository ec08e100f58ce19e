"""Merging requests into one run, and splitting its result, where the graph proves that no answer can change.

`plan_merger` makes that proof once for each signature. The `Merger` that it gives then joins the inputs of the
requests that wait together, and cuts the result into theirs.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import COUNT, MOST_ROWS, SHARED, Fact, Joined, Proof
from graphmill_engine.core.node import INT64, STRING, Array, Node, nodes_in
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.core.sparse import Sparse
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.walk import evaluate, in_order
from graphmill_engine.graph.graph import Graph
from graphmill_engine.runtime.feeding import Slot, joined, outline
from graphmill_engine.runtime.length_groups import ignored_widths
from graphmill_engine.runtime.query import Query, question_of
from graphmill_engine.runtime.request import Request, Result, Sequences, asked_of
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.errors import GraphmillError
from graphmill_engine.support.options import Options

_UNKNOWN_SIZE = 1 << 14
"""The elements that nested lists are taken to hold. Counting them would cost as much as converting them."""


class UnmergeableError(Exception):
    """One of the requests is malformed, or is a special case: they must run one by one."""


def describe(request: Request) -> tuple[Hashable, int]:
    """Its signature, which requests must share to cost alike and to merge (None if it is like no other), and size."""
    if request.profile:
        return None, _UNKNOWN_SIZE
    signature, size = [asked_of(request)], 0
    for key, value in request.inputs.items():
        form, elements = outline(value)
        if form is None:
            return None, _UNKNOWN_SIZE
        signature += key, form
        size += elements
    return tuple(signature), size


def text_length(request: Request) -> int:
    """The characters of the request's first sample, if that has text."""
    firsts = [value.flat[0] for value in request.inputs.values() if type(value) is np.ndarray and value.size]
    return sum([len(first) for first in firsts if type(first) is str])


@dataclass(eq=False)
class Merger:
    """Merges the requests that have one signature."""

    slots: dict[str, Slot]
    results: list[tuple[str, str, int | None]]
    """Each result's section and key, and the axis on which requests lie side by side (None if they all share it)."""
    checks: list[Node]
    """Those on sizes that each request must pass by itself."""
    _measured: Recent[Hashable, tuple[int, int]] = field(default_factory=lambda: Recent(1024))
    """By the inputs' shapes. The checks take longer than a small run does."""

    def merge(self, requests: Sequence[Request]) -> tuple[Request, Sequence[int]]:
        """One request for them all, and each one's number of batch entries."""
        first = requests[0]
        columns = [[slot.normalised(request.inputs[key]) for request in requests] for key, slot in self.slots.items()]
        if all(map(_of_one_shape, columns)):
            measures = [self._measure([column[0] for column in columns])] * len(requests)
        else:
            measures = [self._measure(values) for values in zip(*columns, strict=True)]
        counts, rows = zip(*measures, strict=True)
        if sum(rows) >= MOST_ROWS:
            raise UnmergeableError
        inputs = dict(zip(self.slots, map(joined, columns), strict=True))
        state = {"recurrent": _join_states(requests, counts)} if first.state else None
        return Request(inputs, first.outputs, reductions=first.reductions, options=first.options, state=state), counts

    def split(self, result: Result, counts: Sequence[int]) -> list[Result]:
        results = [Result({}, {}, {}, {}) for _ in counts]
        spans = [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]
        for section, key, axis in self.results:
            whole = getattr(result, section)[key]
            for own, span in zip(results, spans, strict=True):
                if axis is None:
                    part = whole.copy()
                else:
                    part = whole[span] if axis == 0 else whole[(*[slice(None)] * axis, span)].copy()
                getattr(own, section)[key] = part
        if carried := result.state.get("recurrent"):
            for own, span in zip(results, spans, strict=True):
                # Copies, since a stream's state may be kept for long.
                own.state["recurrent"] = {key: whole[span].copy() for key, whole in carried.items()}
        return results

    def _measure(self, values: Sequence[Any]) -> tuple[int, int]:
        """A request's batch entries and rows. Its flaws could cancel a neighbour's, so they are sought here."""
        if known := self._measured.get(shapes := tuple(map(_sound_shape, values))):
            return known
        bound: dict[Any, Array] = {}
        for slot, value in zip(self.slots.values(), values, strict=True):
            if slot.bind(value, bound).sparse and slot.tensor.node.rank < 2:
                raise UnmergeableError
        count, *others = {bound[slot.tensor.batch] for slot in self.slots.values()}
        sizes = {node: np.asarray(size, INT64) for node, size in bound.items() if not node.shape}
        if not count or others or not all(evaluate(check, sizes).all() for check in self.checks):
            raise UnmergeableError
        rows = max(bound[slot.tensor.node.shape[0]] for slot in self.slots.values())
        return self._measured.remember(shapes, (count, rows))


def _of_one_shape(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {np.ndarray} and len({value.shape for value in values}) == 1


def _sound_shape(value: Any) -> Hashable:
    """The shape of a normalised value, once its own parts are known to fit together."""
    if type(value) is Sequences:
        lengths: Array = value.lengths
        check_lengths(lengths, len(value.data))
        if not lengths.all():  # An empty sequence has no row of its own, so its first and last would be a neighbour's.
            raise UnmergeableError
        return len(lengths), _sound_shape(value.data)
    if type(value) is Sparse:
        value.rows()
    return tuple(value.shape)


def _join_states(requests: Sequence[Request], counts: Sequence[int]) -> dict[str, Array]:
    """Recurrent state has a row for each sequence, and is as much that sequence's own as its steps are."""
    states = [(request.state or {})["recurrent"] for request in requests]
    for state, count in zip(states, counts, strict=True):
        for key, value in state.items():
            if type(value) is not np.ndarray or value.shape[:1] != (count,) or value.dtype != states[0][key].dtype:
                raise UnmergeableError
    return {key: np.concatenate([state[key] for state in states]) for key in states[0]}


def plan_merger(graph: Graph, request: Request) -> Merger | None:
    """A merger for requests with this one's signature, if each one's answer is proved to be its own."""
    options = request.options or Options()
    # The kernels may round differently for another number of rows, which the deterministic option rules out.
    if request.gradients or set(request.state or ()) - {"recurrent"} or options.force_deterministic_algorithms:
        return None
    try:
        query = Query(graph, question_of(request, graph, options)._replace(streaming=False))
        slots, answers = {key: slot for slot, key, _ in query.feeds if key is not None}, query.tensors()
    except GraphmillError:
        return None
    inputs = [slot.tensor for slot in slots.values()]
    defaults = [(slot.tensor.node, default) for slot, key, default in query.feeds if key is None]
    if query.states or query.assumptions or not slots or (given := _input_facts(inputs)) is None:
        return None
    if any(default.size or not given.keys().isdisjoint(nodes_in(node.shape)) for node, default in defaults):
        return None
    absent = [node for node, _ in defaults]
    shared = dict.fromkeys([*absent, *nodes_in(tuple(node.shape for node in absent)), *ignored_widths(query)], SHARED)
    proof = Proof(given | shared, [tensor.sequence.packing.rows for tensor in inputs if tensor.sequence], absent)
    batches = {tensor.batch for tensor in inputs}
    results: list[tuple[str, str, int | None]] = []
    for section, key, tensor in answers:
        proof.extend([tensor.node, *([tensor.sequence.packing.lengths] if tensor.sequence else [])])
        fact = proof.facts[tensor.node]
        if fact is SHARED and not tensor.sequence:
            results.append((section, key, None))
            continue
        if not isinstance(fact, Joined) or fact.offset is not None:
            return None
        if tensor.sequence and (fact.axis or proof.facts[tensor.sequence.packing.lengths] != Joined(0)):
            return None
        if (tensor.batch if tensor.sequence else tensor.node.shape[fact.axis]) not in batches:
            return None
        results.append((section, key, fact.axis))
    if any(node.shape and node in given for node in in_order(proof.checks)):
        return None  # A check on sizes that only the run will know.
    return Merger(slots, results, proof.checks)


def _input_facts(inputs: Sequence[Tensor]) -> dict[Node, Fact] | None:
    """What merging does to the inputs; None unless each has a free axis 0 whose size no other axis shares."""
    facts: dict[Node, Fact] = {size: SHARED for tensor in inputs for size in nodes_in(tensor.node.shape[1:])}
    for tensor in inputs:
        # An optional input of text has no batch axis, since it may be empty.
        has_rows = tensor.batched or tensor.node.dtype == STRING or not any(other.batched for other in inputs)
        if not tensor.node.shape or not has_rows:
            return None
        for size in tensor.batch, tensor.node.shape[0]:
            if not isinstance(size, Node) or facts.setdefault(size, COUNT) is not COUNT:
                return None
        facts[tensor.node] = Joined(0)
        if tensor.sequence:
            facts[tensor.sequence.packing.lengths] = Joined(0)
    return facts
