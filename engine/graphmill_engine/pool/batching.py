"""Merging requests into one run, and splitting its result, where the graph proves that no answer can change."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import COUNT, MOST_ROWS, SHARED, Fact, Joined, Proof
from graphmill_engine.core.node import INT64, Array, Node, nodes_in
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.core.sparse import Sparse
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.walk import evaluate, in_order
from graphmill_engine.graph.graph import Graph
from graphmill_engine.runtime.query import Query, question_of
from graphmill_engine.runtime.request import Request, Result, Sequences
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.errors import GraphmillError
from graphmill_engine.support.options import Options

_UNKNOWN_SIZE = 1 << 14
"""The elements that nested lists are taken to hold. Counting them would cost as much as converting them."""


class UnmergeableError(Exception):
    """One of the requests is malformed, or is a special case: they must run one by one."""


def describe(request: Request) -> tuple[Hashable, int]:
    """What requests must share to cost alike and to merge (None if this one is like no other), and its size."""
    forms, size = [], 0
    for key, value in request.inputs.items():
        form, elements = _form(value)
        if form is None:
            return None, _UNKNOWN_SIZE
        forms.append((key, form))
        size += elements
    outputs, wanted = request.outputs, request.gradients
    asked = outputs if outputs is None or isinstance(outputs, str) else tuple(outputs)
    gradients = wanted and (wanted.of, tuple(wanted.wrt))
    state = tuple((kind, *values) for kind, values in request.state.items()) if request.state else None
    return (tuple(forms), asked, tuple(request.reductions), gradients, request.options, state), size


def _form(value: Any, nested: bool = False) -> tuple[Hashable, int]:
    kind = type(value)
    if kind is np.ndarray:
        return (value.dtype, value.ndim, value.shape[1:]), value.size
    if kind is Sparse:
        return (value.dtype, "sparse", value.dimension), value.indices.size + value.starts.size
    if kind is Sequences and not nested:
        form, size = _form(value.data, nested=True)
        return form and ("packed", form), size
    if kind is list and value and not nested:
        forms, sizes = zip(*(_form(item, nested=True) for item in value), strict=True)
        if forms[0] is not None and len(set(forms)) == 1:
            return ("list", forms[0]), sum(sizes)
    return None, 0


@dataclass(eq=False)
class Merger:
    """Merges the requests that have one signature."""

    inputs: dict[str, Tensor]
    results: list[tuple[str, str, int | None]]
    """Each result's section and key, and the axis on which requests lie side by side (None if they all share it)."""
    checks: list[Node]
    _passed: Recent[Hashable, bool] = field(default_factory=lambda: Recent(1024))
    """The inputs' shapes that have passed the checks."""

    def merge(self, requests: Sequence[Request]) -> tuple[Request, Sequence[int]]:
        """One request for them all, and each one's number of batch entries."""
        first = requests[0]
        counts, rows = zip(*map(self._count, requests), strict=True)
        if sum(rows) >= MOST_ROWS:
            raise UnmergeableError
        inputs = {key: _join([request.inputs[key] for request in requests]) for key in self.inputs}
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

    def _count(self, request: Request) -> tuple[int, int]:
        """A request's batch entries and rows. Its flaws could cancel a neighbour's, so they are sought here."""
        shapes = [_measure(request.inputs[key], tensor) for key, tensor in self.inputs.items()]
        count = shapes[0][0]
        if not count or any(other != count for other, _ in shapes):
            raise UnmergeableError
        if self.checks and not self._passed.get(key := tuple(shapes)):
            sizes: dict[Node, Array] = {}
            for tensor, (_, shape) in zip(self.inputs.values(), shapes, strict=True):
                for size, value in zip((tensor.batch, *tensor.node.shape), (count, *shape), strict=True):
                    if isinstance(size, Node):
                        sizes[size] = np.asarray(value, INT64)
            if not all(evaluate(check, sizes).all() for check in self.checks):
                raise UnmergeableError
            self._passed.remember(key, True)
        return count, max(shape[0] for _, shape in shapes)


def _measure(value: Any, tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """An input's batch entries, and its shape once its sequences are packed into rows."""
    rank = tensor.node.rank
    if type(value) is np.ndarray and value.ndim == rank:
        return len(value), value.shape
    if type(value) is Sparse and rank == 2:
        value.rows()
        return len(value), value.shape
    if type(value) is list and not tensor.sequence and type(value[0]) is np.ndarray and value[0].ndim == rank - 1:
        return len(value), (len(value), *value[0].shape)
    if not tensor.sequence:
        raise UnmergeableError
    if type(value) is Sequences:
        lengths = np.asarray(value.lengths)
        rows, shape = _measure(value.data, Tensor(tensor.node))
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or not lengths.all() or lengths.max(initial=0) > rows:
            raise UnmergeableError
        check_lengths(lengths, rows)
        return len(lengths), shape
    # An empty sequence has no row of its own, so its first and last would be a neighbour's.
    shapes = [_measure(item, Tensor(tensor.node))[1] for item in value] if type(value) is not Sparse else []
    if not shapes or not all(shape[0] for shape in shapes):
        raise UnmergeableError
    return len(shapes), (sum(shape[0] for shape in shapes), *shapes[0][1:])


def _join(values: Sequence[Any]) -> Any:
    kind = type(values[0])
    if kind is Sequences:
        lengths = np.concatenate([np.asarray(value.lengths, INT64) for value in values])
        return Sequences(_join([value.data for value in values]), lengths)
    if kind is list:
        return [item for value in values for item in value]
    return Sparse.concatenate(values) if kind is Sparse else np.concatenate(values)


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
        sources, answers = query.sources(), query.tensors()
    except GraphmillError:
        return None
    inputs = {key: slot.tensor for key, slot in zip(sources, query.slots, strict=True) if key is not None}
    if (
        query.states
        or query.assumptions
        or not inputs
        or len(inputs) < len(sources)
        or (given := _input_facts(list(inputs.values()))) is None
    ):
        return None
    proof = Proof(given, [tensor.sequence.packing.rows for tensor in inputs.values() if tensor.sequence])
    batches = {tensor.batch for tensor in inputs.values()}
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
    return Merger(inputs, results, proof.checks)


def _input_facts(inputs: Sequence[Tensor]) -> dict[Node, Fact] | None:
    """What merging does to the inputs; None unless each has a free axis 0 whose size no other axis shares."""
    facts: dict[Node, Fact] = {size: SHARED for tensor in inputs for size in nodes_in(tensor.node.shape[1:])}
    for tensor in inputs:
        if not tensor.node.shape or (not tensor.batched and any(other.batched for other in inputs)):
            return None
        for size in tensor.batch, tensor.node.shape[0]:
            if not isinstance(size, Node) or facts.setdefault(size, COUNT) is not COUNT:
                return None
        facts[tensor.node] = Joined(0)
        if tensor.sequence:
            facts[tensor.sequence.packing.lengths] = Joined(0)
    return facts
