"""What a request asks for, as core nodes: its outputs, reductions, gradients and new state.

A `Question` is a request without its values. A `Query` looks its names up in a graph, lowers the graph in the mode
that it needs, and finds which inputs and states the answers depend on.
"""

from collections.abc import Container, Hashable, Mapping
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
from graphmill_engine.core.values import dtype_name
from graphmill_engine.core.walk import in_order
from graphmill_engine.graph.dimensions import InputShapes
from graphmill_engine.graph.graph import Graph, feeding, input_shapes, lowered
from graphmill_engine.graph.lowering import Literals, Mode
from graphmill_engine.graph.variables import Variable, provenance_of
from graphmill_engine.graph.wildcards import find_outputs
from graphmill_engine.runtime.feeding import Slot
from graphmill_engine.runtime.given import given_shapes, is_input, needed_only_for_sizes, require_outside_recurrences
from graphmill_engine.runtime.reducing import check_reduction, keys_of, reduced
from graphmill_engine.runtime.request import Reduction, Request, as_strings
from graphmill_engine.runtime.sources import find_sources, variables_named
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
    literals: Literals = frozenset()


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
        input_shapes(graph, request.inputs) | given_shapes(graph, request.inputs),
    )


class Query:
    """A question, resolved against a graph."""

    def __init__(self, graph: Graph, question: Question) -> None:
        self.graph, self.question = graph, question
        options = question.options
        if question.outputs is None:
            self._outputs = dict(zip(graph.output_keys, graph.outputs, strict=True))
        else:
            self._outputs = find_outputs(graph, question.outputs)
        self._wrt = {text: graph.find(text) for text in question.wrt}
        self._of = None if question.of is None else graph.find(question.of)
        self._check_reductions()
        reducible = [graph.find(item.gradient or item.of) for item in question.reductions]
        masks = [graph.find(item.mask) for item in question.reductions if item.mask is not None]
        self._reduced_gradients = [graph.find(item.gradient) for item in question.reductions if item.gradient]
        asked = [*self._outputs.values(), *reducible, *masks, *self._wrt.values(), *([self._of] if self._of else [])]
        self.asked = asked
        self.keys = variables_named(graph, question.inputs)
        """For each variable that the request has a value for, its key."""
        self._needed = needed = set(feeding(asked, stop_at=self.keys))
        self.given = given = frozenset(variable for variable in needed & self.keys.keys() if not is_input(variable))
        """The nodes, parameters and constants that the request's own values replace."""
        self.functions = functions = {variable.owner for variable in needed - given if variable.owner}
        if given:
            require_outside_recurrences(graph, given, needed)
        if question.streaming:
            self._require_streamable()
        probed = frozenset((*self._wrt.values(), *self._reduced_gradients))
        seeded = options.force_constant_random_seed
        mode = Mode(
            options.training,
            seeded,
            probed,
            question.streaming,
            question.shapes,
            question.outcomes,
            given,
            question.literals,
        )
        try:
            self.lowering = lowered(graph, mode)
        except ModelError as error:
            if isinstance(error, UnsupportedError) or not (question.shapes or question.outcomes or question.literals):
                raise
            raise InputError(f"The inputs do not fit the graph. {error}") from None
        self.required = [variable for variable in graph.inputs if variable in needed]
        """The variables that have a slot."""
        self.required += [variable for variable in self.keys if variable in given and variable in self.lowering.inputs]
        for variable in asked:
            try:
                self.lowering.tensor(variable)  # A node without a kernel matters more than a missing input.
            except RankError:
                if question.inputs:
                    self._sources()  # But an input has no rank only because it is missing.
                raise
        assumed = self.lowering.assumptions
        self.assumptions = [check for function in assumed if function in functions for check in assumed[function]]
        self.weights = self._weights_slot() if question.weighted else None
        self.states = {
            state: Slot(f"State {state.kind} of {state.variable.label!r}", Tensor(state.current))
            for state in self.lowering.states
            if (state.variable in needed and state.variable not in given)
            or (state.writer or state.variable.owner) in functions
        }
        self._updated = [state for state in self.states if (state.writer or state.variable.owner) in functions]
        if given:
            self._excuse_inputs()
        self.slots = [Slot(f"Input {v.label!r}", self.lowering.inputs[v]) for v in self.required]

    def _check_reductions(self) -> None:
        reductions = self.question.reductions
        for reduction in reductions:
            check_reduction(reduction)
            if bool(reduction.of) == bool(reduction.gradient):
                raise InputError(f"Reduction {reduction.name!r} needs either 'of' or 'gradient', and not both.")
            if reduction.gradient and self._of is None:
                raise InputError(
                    f"Reduction {reduction.name!r} reduces a gradient, but the request has no 'gradients'."
                )
        keys = [key for reduction in reductions for key in keys_of(reduction)]
        if len(set(keys)) < len(keys):
            raise InputError("Two reductions have the same name.")

    def _excuse_inputs(self) -> None:
        """Do without the missing inputs that only lend their sizes, where the given values have those too."""
        missing = [variable for variable in self.required if variable not in self.keys and variable.value is None]
        # Values that disagree about a size cannot speak for a missing input.
        if not missing or any(variable in self.given for variable, _ in self.question.shapes):
            return
        results = list(self.assumptions)
        for _, _, tensor in self.tensors():
            results += [tensor.node, *([tensor.sequence.packing.lengths] if tensor.sequence else [])]
        present = [variable for variable in self.required if variable not in missing]
        excused = needed_only_for_sizes(self.lowering, missing, present, results)
        self.required = [variable for variable in self.required if variable not in excused]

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
        return find_sources(self.graph, self.keys, self.required, self._needed, self._outputs.values())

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
        gradients = self._gradients(plain_weights)
        for item in self.question.reductions:
            results = zip(keys_of(item), self._reduce(item, gradients, plain), strict=True)
            found += [("reductions", key, tensor) for key, tensor in results]
        whole = {key: variable for key, variable in self._wrt.items() if variable not in self._reduced_gradients}
        found += [("gradients", key, gradients[variable]) for key, variable in whole.items()]
        for text, flags in self._truncations:
            found.append(("truncated", self.graph.key(text), self.lowering.tensor(flags)))
        for state in self._updated:
            if state.update is not None:
                found.append((state.kind, self.graph.key(state.variable), Tensor(state.update)))
        return found

    @cached_property
    def _truncations(self) -> list[tuple[Variable, Variable]]:
        """For each tokeniser with a limit: its text, and the flags that say which were cut."""
        limited = (f for f in self.functions if f.op == "Tokenize" and "maxLength" in f.attributes)
        return [(f.operands[0], f.outputs[-1]) for f in sorted(limited, key=lambda f: f.uid) if f.operands[0]]

    def _reduce(
        self, reduction: Reduction, gradients: Mapping[Variable, Tensor], plain: Container[SequenceAxis | None]
    ) -> list[Tensor]:
        variable = self.graph.find(subject := reduction.gradient or reduction.of)
        tensor = gradients[variable] if reduction.gradient else self.lowering.tensor(variable)
        axes: list[Any] = list(reduction.axis) if isinstance(reduction.axis, tuple) else [reduction.axis]
        if tensor.sequence in plain and "sequence" not in axes:
            tensor = Tensor(tensor.node, tensor.batched)
        mask = None if reduction.mask is None else self._mask(self.graph.find(reduction.mask), tensor, plain)
        if provenance_of(variable).batch_first:
            axes = [0 if axis == "batch" else axis for axis in axes]
        try:
            with made_for(reduction.name):
                return reduced(tensor, reduction, axes, mask)
        except (InputError, ModelError) as error:
            raise InputError(f"Reduction {reduction.name!r} of {subject!r}: {error}") from None

    def _mask(self, variable: Variable, masked: Tensor, plain: Container[SequenceAxis | None]) -> Tensor:
        mask = self.lowering.tensor(variable)
        if mask.sequence in plain and not masked.sequence:
            return Tensor(mask.node, batched=True)
        if provenance_of(variable).batch_first and not mask.batched and mask.node.shape:
            return Tensor(mask.node, masked.batched)
        return mask

    def _gradients(self, plain_weights: bool) -> dict[Variable, Tensor]:
        if self._of is None:
            return {}
        wrt = list(dict.fromkeys((*self._wrt.values(), *self._reduced_gradients)))
        for variable in self._of, *wrt:
            if not is_float(variable.dtype):
                raise InputError(
                    f"Gradients need floating-point values, but {variable.label!r} is {dtype_name(variable.dtype)}."
                )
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
        probes = [self.lowering.probes[variable] for variable in wrt]
        found = gradients(
            of.node, weights, probes, start_from_zeros=not self.question.options.optimize_gradient_accumulation
        )
        return {
            variable: self.lowering.tensor(variable).holding(node) for variable, node in zip(wrt, found, strict=True)
        }
