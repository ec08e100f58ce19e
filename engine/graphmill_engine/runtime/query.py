"""What a request asks for, as core nodes: its outputs, reductions, gradients and new state.

A `Question` is a request without its values. A `Query` looks its names up in a graph, lowers the graph in the mode
that it needs, and finds which inputs and states the answers depend on.
"""

from collections.abc import Container, Hashable
from functools import cached_property
from typing import Any, NamedTuple

from graphmill_engine.analysis.causality import require_causal
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked, equal, is_float
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.movement import broadcast
from graphmill_engine.core.node import INT64, constant, made_for, placeholder
from graphmill_engine.core.sequences import Packing
from graphmill_engine.core.tensor import SequenceAxis, Tensor
from graphmill_engine.core.walk import in_order
from graphmill_engine.graph.dimensions import InputShapes
from graphmill_engine.graph.graph import Graph, feeding, input_shapes, lowered
from graphmill_engine.graph.lowering import Mode
from graphmill_engine.graph.reductions import reduce_tensor
from graphmill_engine.graph.variables import provenance_of
from graphmill_engine.runtime.feeding import Slot
from graphmill_engine.runtime.request import Reduction, Request, as_strings
from graphmill_engine.runtime.sources import find_sources
from graphmill_engine.support.errors import InputError, ModelError, RankError, UnsupportedError
from graphmill_engine.support.options import Options


class Question(NamedTuple):
    """A request without its values."""

    options: Options
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] | None = None
    reductions: tuple[Reduction, ...] = ()
    of: str | None = None
    wrt: tuple[str, ...] = ()
    weighted: bool = False
    streaming: bool = False
    shapes: InputShapes = frozenset()
    outcomes: frozenset[tuple[Hashable, bool]] = frozenset()


def question_of(request: Request, graph: Graph, defaults: Options) -> Question:
    wanted = request.gradients
    return Question(
        request.options or defaults,
        tuple(request.inputs),
        as_strings(request.outputs),
        tuple(request.reductions),
        wanted.of if wanted else None,
        (wanted and as_strings(wanted.wrt)) or (),
        wanted is not None and wanted.weights is not None,
        request.state is not None and "recurrent" in request.state,
        input_shapes(graph, request.inputs),
    )


class Query:
    """A question, resolved against a graph."""

    def __init__(self, graph: Graph, question: Question) -> None:
        self.graph, self.question = graph, question
        options = question.options
        if question.outputs is None:
            self._outputs = dict(zip(graph.output_keys, graph.outputs, strict=True))
        else:
            self._outputs = {text: graph.find(text) for text in question.outputs}
        self._wrt = {text: graph.find(text) for text in question.wrt}
        self._of = None if question.of is None else graph.find(question.of)
        reduced = [graph.find(reduction.of) for reduction in question.reductions]
        if len({reduction.name for reduction in question.reductions}) < len(reduced):
            raise InputError("Two reductions have the same name.")
        if question.streaming:
            self._require_streamable()
        probed = frozenset(self._wrt.values())
        seeded = options.force_constant_random_seed
        mode = Mode(options.training, seeded, probed, question.streaming, question.shapes, question.outcomes)
        try:
            self.lowering = lowered(graph, mode)
        except ModelError as error:
            if isinstance(error, UnsupportedError) or not (question.shapes or question.outcomes):
                raise
            raise InputError(f"The inputs do not fit the graph. {error}") from None
        asked = [*self._outputs.values(), *reduced, *self._wrt.values(), *([self._of] if self._of else [])]
        self._needed = needed = set(feeding(asked))
        self.functions = functions = {variable.owner for variable in needed if variable.owner}
        self.required = [variable for variable in graph.inputs if variable in needed]
        for variable in asked:
            try:
                self.lowering.tensor(variable)  # A node without a kernel matters more than a missing input.
            except RankError:
                if question.inputs:
                    self._sources()  # But an input has no rank only because it is missing.
                raise
        assumed = self.lowering.assumptions
        self.assumptions = [check for function in assumed if function in functions for check in assumed[function]]
        self.slots = [Slot(f"Input {v.label!r}", self.lowering.inputs[v]) for v in self.required]
        self.weights = self._weights_slot() if question.weighted else None
        self.states = {
            state: Slot(f"State {state.kind} of {state.variable.label!r}", Tensor(state.current))
            for state in self.lowering.states
            if state.variable in needed or (state.writer or state.variable.owner) in functions
        }
        self._updated = [state for state in self.states if (state.writer or state.variable.owner) in functions]

    def _require_streamable(self) -> None:
        if self._of is not None:
            raise InputError("Gradients need whole sequences, so they cannot be asked for with recurrent state.")
        whole = Query(self.graph, self.question._replace(streaming=False))
        require_causal([slot.tensor for slot in whole.slots], [(key, tensor) for _, key, tensor in whole.tensors()])

    @cached_property
    def feeds(self) -> list[tuple[Slot, str | None, Any]]:
        """Each slot with its key among the inputs, which is None if it is left at its default, and that default."""
        return list(zip(self.slots, self._sources(), (variable.value for variable in self.required), strict=True))

    def _sources(self) -> list[str | None]:
        return find_sources(self.graph, self.question.inputs, self._needed, self._outputs.values())

    def _weights_slot(self) -> Slot:
        assert self._of
        like = self.lowering.tensor(self._of)
        shape = [size if isinstance(size, int) else sizes.symbol() for size in like.node.shape]
        sequence = None
        if like.sequence:
            shape[0] = sizes.symbol()
            packing = Packing(placeholder(INT64, (sizes.symbol(),)), shape[0])  # type: ignore[arg-type]
            sequence = SequenceAxis("weights", packing)
        return Slot("The gradient's weights", Tensor(placeholder(like.node.dtype, shape), like.batched, sequence))

    def acts_along(self, axis: SequenceAxis) -> bool:
        return axis.packing.lengths in in_order(tensor.node for _, _, tensor in self.tensors())

    def tensors(
        self, plain: Container[SequenceAxis | None] = (), plain_weights: bool = False
    ) -> list[tuple[str, str, Tensor]]:
        """Everything in the result, with its section and key. `plain` has the axes that were given as plain batches."""
        found = [("outputs", key, self.lowering.tensor(variable)) for key, variable in self._outputs.items()]
        found += [("reductions", item.name, self._reduce(item, plain)) for item in self.question.reductions]
        found += [("gradients", key, tensor) for key, tensor in self._gradients(plain_weights).items()]
        for state in self._updated:
            if state.update is not None:
                found.append((state.kind, self.graph.key(state.variable), Tensor(state.update)))
        return found

    def _reduce(self, reduction: Reduction, plain: Container[SequenceAxis | None]) -> Tensor:
        tensor = self.lowering.tensor(variable := self.graph.find(reduction.of))
        axes: list[Any] = list(reduction.axis) if isinstance(reduction.axis, tuple) else [reduction.axis]
        if tensor.sequence in plain and "sequence" not in axes:
            tensor = Tensor(tensor.node, tensor.batched)
        if provenance_of(variable).batch_first:
            axes = [0 if axis == "batch" else axis for axis in axes]
        try:
            with made_for(reduction.name):
                return reduce_tensor(tensor, reduction.op, axes, reduction.keep_dimensions)
        except (InputError, ModelError) as error:
            raise InputError(f"Reduction {reduction.name!r} of {reduction.of!r}: {error}") from None

    def _gradients(self, plain_weights: bool) -> dict[str, Tensor]:
        if self._of is None:
            return {}
        for variable in self._of, *self._wrt.values():
            if not is_float(variable.dtype):
                raise InputError(f"Gradients need floating-point values, but {variable.label!r} is {variable.dtype}.")
        of = self.lowering.tensor(self._of)
        weights = constant(1, of.node.dtype)
        if self.weights:
            given = self.weights.tensor
            with made_for(self._of.label):
                message = "Expected gradient weights of shape {}, but got {}."
                checks = sizes.require_equal(of.node.shape, given.node.shape, message, of.node.shape, given.node.shape)
                if of.sequence and given.sequence and not plain_weights:
                    same = equal(of.sequence.packing.lengths, given.sequence.packing.lengths)
                    checks += sizes.require(same, "The gradient's weights have other sequence lengths than the value.")
                weights = broadcast(checked(given.node, checks=checks), of.node.shape)
        probes = [self.lowering.probes[variable] for variable in self._wrt.values()]
        found = gradients(
            of.node, weights, probes, start_from_zeros=not self.question.options.optimize_gradient_accumulation
        )
        pairs = zip(self._wrt.items(), found, strict=True)
        return {key: self.lowering.tensor(variable).holding(node) for (key, variable), node in pairs}
