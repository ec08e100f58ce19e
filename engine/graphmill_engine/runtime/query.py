"""What a request asks for, as core nodes: its outputs, reductions, gradients and new state."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from graphmill_engine.analysis.causality import require_causal
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked, equal, is_float
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.movement import broadcast
from graphmill_engine.core.node import INT64, PLACEHOLDER, Array, Node, constant, made_for, placeholder
from graphmill_engine.core.sequences import Packing
from graphmill_engine.core.tensor import SequenceAxis, Tensor
from graphmill_engine.core.values import NoSequences, shape_of
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.graph.dimensions import InputShapes, settle
from graphmill_engine.graph.graph import Graph, feeding
from graphmill_engine.graph.guesses import all_hold
from graphmill_engine.graph.lowering import Mode
from graphmill_engine.graph.reductions import reduce_tensor
from graphmill_engine.graph.variables import Variable
from graphmill_engine.passes.cleanup import clean_up
from graphmill_engine.runtime.feeding import Form, Slot
from graphmill_engine.runtime.request import Reduction, Request, Result
from graphmill_engine.support.errors import InputError, ModelError, RankError, UnsupportedError, listing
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
        _settled_shapes(graph, request.inputs) if graph._unsettled else frozenset(),
    )


def as_strings(texts: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if texts is None else (texts,) if isinstance(texts, str) else tuple(texts)


def _settled_shapes(graph: Graph, inputs: Mapping[str, Any]) -> InputShapes:
    values = {variable: variable.value for variable in graph._unsettled if variable.value is not None}
    values |= {graph.find(key): value for key, value in inputs.items()}
    return settle(graph._unsettled, {variable: shape_of(value) for variable, value in values.items()})


class _Answer(NamedTuple):
    """Where one of a plan's results goes. `lengths` indexes the result that splits it into sequences."""

    section: str
    key: str
    position: int
    lengths: int | None


@dataclass(frozen=True, eq=False)
class Target:
    """The core graph for a question whose inputs come in particular forms."""

    parameters: list[Node]
    outputs: list[Node]
    answers: list[_Answer]

    @cached_property
    def plain_keys(self) -> list[str] | None:
        """The answers' keys, if each of the plan's results is one answer as it stands."""
        places = [(answer.position, answer.lengths) for answer in self.answers]
        is_plain = places == [(position, None) for position in range(len(self.outputs))]
        return [answer.key for answer in self.answers] if is_plain else None

    def result(self, values: Sequence[Array]) -> Result:
        result = Result({}, {}, {}, {})
        for section, key, index, lengths in self.answers:
            value = values[index]
            if lengths is not None:
                bounds = pairwise([0, *values[lengths].cumsum().tolist()])
                value = [value[start:end] for start, end in bounds] or NoSequences(value)
            if section in ("outputs", "reductions", "gradients"):
                getattr(result, section)[key] = value
            else:
                result.state.setdefault(section, {})[key] = value
        return result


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
            self.lowering = graph._lowered(mode)
        except ModelError as error:
            if isinstance(error, UnsupportedError) or not (question.shapes or question.outcomes):
                raise
            raise InputError(f"The inputs do not fit the graph. {error}") from None
        asked = [*self._outputs.values(), *reduced, *self._wrt.values(), *([self._of] if self._of else [])]
        needed = set(feeding(asked))
        self.functions = functions = {variable.owner for variable in needed if variable.owner}
        self.required = [variable for variable in graph.inputs if variable in needed]
        for variable in asked:
            try:
                self.lowering.tensor(variable)  # A node without a kernel matters more than a missing input.
            except RankError:
                if question.inputs:
                    self.sources()  # But an input has no rank only because it is missing.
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

    def sources(self) -> list[str | None]:
        """For each slot, its key among the inputs; None for an input that is left at its default."""
        given: dict[Variable, str] = {}
        for text in self.question.inputs:
            variable = self.graph.find(text)
            if variable.kind not in ("input", "placeholder"):
                inputs = listing(map(self.graph.key, self.graph.inputs))
                raise InputError(f"{text!r} is not an input (its kind is {variable.kind}). The inputs are {inputs}.")
            if given.setdefault(variable, text) != text:
                raise InputError(f"The input {variable.label!r} is given twice, as {given[variable]!r} and {text!r}.")
        if missing := [variable for variable in self.required if variable not in given and variable.value is None]:
            names = listing(map(self.graph.key, missing))
            usable = [self.graph.key(variable) for variable in self._reachable_without(missing)]
            hint = f" Without {names}, you can ask for the outputs {listing(usable, 6)}." if usable else ""
            raise InputError(f"Missing the input{'s' * (len(missing) > 1)} {names}, which the outputs depend on.{hint}")
        return [given.get(variable) for variable in self.required]

    def _reachable_without(self, missing: Sequence[Variable]) -> list[Variable]:
        """The last values that can be computed from the other inputs: a model's predictions, if it lacks labels."""
        blocked = set(missing)
        fed = set(self.required) - blocked
        for component in self.graph._components:
            operands = {operand for function in component for operand in function.operands}
            for reached in blocked, fed:
                if not reached.isdisjoint(operands):
                    reached.update(output for function in component for output in function.outputs)
        # A loss is often a block, whose inner values would be no use.
        blocked |= {x for f in self.functions for x in f.outputs if any(b.outputs[0] in blocked for b in f.blocks)}
        stopped = [f for f in reversed(self.graph.functions) if f in self.functions and blocked.intersection(f.outputs)]
        last = [*self._outputs.values(), *(operand for function in stopped for operand in function.operands if operand)]
        fed -= blocked
        usable = [variable for variable in dict.fromkeys(last) if variable.owner and variable in fed]
        return sorted(usable, key=lambda variable: not variable.name)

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

    def target(self, forms: Sequence[Form]) -> Target:
        """`forms` has one for each slot, and then one for the weights if there are any."""
        slots = list(zip([*self.slots, *([self.weights] if self.weights else [])], forms, strict=True))
        plain = {slot.tensor.sequence for slot, form in slots if form.plain}
        plain -= {slot.tensor.sequence for slot, form in slots if not form.plain}
        nodes: dict[Node, int] = {all_hold(self.assumptions): 0} if self.assumptions else {}
        answers = []
        for section, key, tensor in self._tensors(plain, bool(self.weights) and forms[-1].plain):
            index, lengths = nodes.setdefault(tensor.node, len(nodes)), None
            if tensor.sequence and tensor.sequence not in plain:
                lengths = nodes.setdefault(tensor.sequence.packing.lengths, len(nodes))
            answers.append(_Answer(section, key, index, lengths))
        target = self.target_of(list(nodes), answers, forms)
        parameters = target.parameters
        for slot, form in slots[: len(self.slots)]:
            axis = slot.tensor.sequence
            if form.plain and axis and axis.packing.lengths in parameters and (axis in plain or self.acts_along(axis)):
                raise _ambiguous(slot)
        return target

    def target_of(self, nodes: Sequence[Node], answers: list[_Answer], forms: Sequence[Form]) -> Target:
        slots = zip([*self.slots, *([self.weights] if self.weights else [])], forms, strict=True)
        dense = {slot.tensor.node: slot.sparse_parts.dense for slot, form in slots if form.sparse}
        outputs = clean_up(substitute(nodes, dense))
        return Target([node for node in in_order(outputs) if node.op is PLACEHOLDER], outputs, answers)

    def tensors(self) -> list[tuple[str, str, Tensor]]:
        """Everything in the result, with its section and key."""
        return self._tensors(set(), False)

    def acts_along(self, axis: SequenceAxis) -> bool:
        return axis.packing.lengths in in_order(tensor.node for _, _, tensor in self.tensors())

    def _tensors(self, plain: set[SequenceAxis | None], plain_weights: bool) -> list[tuple[str, str, Tensor]]:
        found = [("outputs", key, self.lowering.tensor(variable)) for key, variable in self._outputs.items()]
        found += [("reductions", item.name, self._reduce(item, plain)) for item in self.question.reductions]
        found += [("gradients", key, tensor) for key, tensor in self._gradients(plain_weights).items()]
        for state in self._updated:
            if state.update is not None:
                found.append((state.kind, self.graph.key(state.variable), Tensor(state.update)))
        return found

    def _reduce(self, reduction: Reduction, plain: set[SequenceAxis | None]) -> Tensor:
        tensor = self.lowering.tensor(self.graph.find(reduction.of))
        axes: list[Any] = list(reduction.axis) if isinstance(reduction.axis, tuple) else [reduction.axis]
        if tensor.sequence in plain and "sequence" not in axes:
            tensor = Tensor(tensor.node, tensor.batched)
        if self.graph.format == "onnx":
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
                checks: list[Node] = []
                message = "Expected gradient weights of shape {}, but got {}."
                for size, other in zip(of.node.shape, given.node.shape, strict=True):
                    sizes.unify(size, other, checks, message, of.node.shape, given.node.shape)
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


def _ambiguous(slot: Slot) -> InputError:
    sample = "".join(f", {size if isinstance(size, int) else 'any'}" for size in slot.tensor.sample_shape)
    return InputError(
        f"{slot.subject}: the graph acts along its sequence axis, so a plain batch of shape [n{sample}] is ambiguous. "
        f"For one sequence of n steps, send shape [1, n{sample}] (or lengths [n]); "
        f"for n sequences of one step each, send [n, 1{sample}] (or lengths [1, 1, ...])."
    )
