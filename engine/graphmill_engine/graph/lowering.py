"""From a graph of named nodes to the core graph. This is also how shapes and types are inferred.

Functions and a `Mode` go in, and each variable comes out as a Tensor. What an op means is in its `Definition`.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphmill_engine.core.elementwise import checked, equal, with_gradient
from graphmill_engine.core.movement import pad_axis
from graphmill_engine.core.node import (
    INT64,
    PLACEHOLDER,
    DType,
    Node,
    Shape,
    Size,
    as_node,
    constant,
    made_for,
    placeholder,
    show_shape,
)
from graphmill_engine.core.sequences import Packing
from graphmill_engine.core.sizes import is_symbol, larger, require, symbol
from graphmill_engine.core.tensor import SequenceAxis, Tensor
from graphmill_engine.graph.dimensions import Dimensions, InputShapes, declared_dimensions
from graphmill_engine.graph.guesses import Guesses
from graphmill_engine.graph.ordering import cycle_without_delay, is_cycle, untangled
from graphmill_engine.graph.variables import Function, Variable, definition_of, provenance_of
from graphmill_engine.support.errors import InputError, ModelError, RankError, ShapeError, UnavailableError
from graphmill_engine.support.limits import Limits

Literals = frozenset[tuple[Variable, Node]]
"""Given variables, each with the constant that takes its place."""


@dataclass(frozen=True)
class Mode:
    """Everything besides the graph that changes its lowering."""

    training: bool = False
    constant_seed: bool = False
    probed: frozenset[Variable] = frozenset()
    """The variables that gradients will be taken for."""
    streaming: bool = False
    """Whether recurrences take and return their state."""
    shapes: InputShapes = frozenset()
    outcomes: frozenset[tuple[Hashable, bool]] = frozenset()
    """Those of conditions that were guessed wrong before."""
    given: frozenset[Variable] = frozenset()
    """The nodes, parameters and constants whose values come with the request. They are lowered as inputs."""
    literals: Literals = frozenset()
    """Those of them whose values are compiled in."""


@dataclass(eq=False)
class State:
    """A value that one evaluation hands to the next. A request finds it by `kind` and `variable`."""

    kind: str
    variable: Variable
    current: Node
    """A placeholder."""
    initial: Any
    """The array that it starts from when a request gives none."""
    update: Node | None = None
    writer: Function | None = None
    """The update happens only when this function is evaluated. The default is the variable's owner."""


@dataclass(eq=False)
class Lowering:
    """The core graph for some functions, and the placeholders that feed it."""

    mode: Mode = field(default_factory=Mode)
    limits: Limits = field(default_factory=Limits)
    functions: Sequence[Function] = ()
    """All that will be lowered, for an op whose presence changes how others are lowered."""
    guesses: Guesses = field(default_factory=Guesses)
    batch: Node = field(default_factory=symbol)
    inputs: dict[Variable, Tensor] = field(default_factory=dict)
    probes: dict[Variable, Node] = field(default_factory=dict)
    """For each probed variable, a placeholder whose gradient is the variable's."""
    states: list[State] = field(default_factory=list)
    notes: dict[Any, Any] = field(default_factory=dict)
    """What a format's lowerings need to tell each other."""
    assumptions: dict[Function, list[Node]] = field(default_factory=dict)
    """Checks that a run must pass before it computes a function's values, or even relies on their shapes."""
    is_special_case: bool = False
    """Set by an op that can take these fixed sizes, but whose lowering for free sizes would refuse them."""
    _tensors: dict[Variable, Tensor | UnavailableError] = field(default_factory=dict)
    _sequences: dict[str, SequenceAxis] = field(default_factory=dict)
    _dimensions: dict[str, Node] = field(default_factory=dict)
    _given_sizes: dict[Node, Node] = field(default_factory=dict)
    _given_packings: dict[Packing, Packing] = field(default_factory=dict)
    _spent: float = 0

    def __post_init__(self) -> None:
        self._shapes = dict(self.mode.shapes)

    def lower(self, components: Iterable[list[Function]]) -> None:
        self.prepare()
        for component in components:
            self.lower_component(component)

    def prepare(self) -> None:
        for function in self.functions:
            if prepare := definition_of(function).prepare:
                prepare(self, function)
        for variable in self.mode.given:
            if not variable.owner:
                self._give(variable)

    def lower_component(self, component: list[Function]) -> None:
        """One function, or all those of a cycle."""
        for part in untangled(component) if is_cycle(component) else [component]:
            self._lower_functions(part)
            for output in (output for function in part for output in function.outputs if output in self.mode.given):
                self._give(output)

    def _lower_functions(self, component: list[Function]) -> None:
        try:
            if is_cycle(component):
                return self._lower_cycle(component)
            (function,) = component
            operands = [self.tensor(operand) if operand else None for operand in function.operands]
            for output, tensor in zip(function.outputs, self.apply(function, operands), strict=False):
                self.bind(output, self.probe(output, tensor))
        except UnavailableError as error:
            reason = type(error)(str(error))  # Without the traceback, which holds this lowering.
            self._tensors.update({output: reason for function in component for output in function.outputs})

    def _lower_cycle(self, component: list[Function]) -> None:
        for function in component:
            if lower_cycle := definition_of(function).lower_cycle:
                return lower_cycle(self, component)
        raise cycle_without_delay(function.label for function in component)

    def apply(self, function: Function, operands: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """A function's outputs for these operands."""
        with self.blaming(function, [x.node.shape for x in operands if x]):
            outputs = definition_of(function).lower(self, function, operands)
            if len(outputs) < len(function.outputs):
                raise ModelError(f"It has {len(outputs)} outputs, but {len(function.outputs)} are used.")
            for tensor in outputs:
                self.limits.check("rank", len(tensor.sample_shape), f"The rank of {function.label!r}")
        return outputs

    @contextmanager
    def blaming(self, function: Function, operand_shapes: Sequence[Shape] | None = None) -> Iterator[None]:
        """Attribute the core nodes made in this block, and its errors, to a function."""
        try:
            with made_for(function.label):
                yield
        except (ModelError, InputError) as error:
            raise reworded(error, f"Node {function.label!r}", function.op, operand_shapes) from None
        except OverflowError:
            raise ModelError(f"Node {function.label!r} ({function.op}): A size or a number overflows.") from None

    def spend(self, nodes: float) -> None:
        """Count work that the graph's own size does not bound against its limit, in units of one plain node's."""
        self._spent += nodes
        self.limits.check("nodes", int(self._spent), "The number of nodes that the graph expands to")

    def bind(self, variable: Variable, tensor: Tensor) -> None:
        self._tensors[variable] = tensor

    def probe(self, variable: Variable, tensor: Tensor) -> Tensor:
        """The tensor, marked so that a gradient can be taken for this variable alone, if one is wanted.

        Equal computations are one core node, so the variable's own node would also collect its twins' gradients.
        """
        if variable not in self.mode.probed:
            return tensor
        node = tensor.node
        self.probes[variable] = placeholder(node.dtype, node.shape)
        return tensor.holding(with_gradient(node, node + self.probes[variable]))

    def tensor(self, variable: Variable) -> Tensor:
        """A variable's value. Raises UnavailableError if it depends on a node without a kernel."""
        if variable not in self._tensors and variable in self.mode.given:
            self._give(variable)
        if variable not in self._tensors:
            assert variable.owner is None, f"{variable} has not been lowered."
            with made_for(variable.label):
                self.bind(variable, self.probe(variable, self._leaf(variable)))
        found = self._tensors[variable]
        if isinstance(found, UnavailableError):
            raise type(found)(str(found))
        return found

    def add_state(self, kind: str, variable: Variable, initial: Any, shape: Sequence[Size] | None = None) -> State:
        """Declare state that starts as the array `initial`. The caller sets its `update`."""
        current = placeholder(initial.dtype, initial.shape if shape is None else shape)
        self.states.append(State(kind, variable, current, initial))
        return self.states[-1]

    def add_recurrent_state(
        self, variable: Variable, dtype: DType, shape: Sequence[Size], batch: Size
    ) -> tuple[State, Node, Node]:
        """Declare what a recurrence carries from one chunk of a stream to the next: `shape` for each sequence.

        Also gives the carried values, with a row for each sequence, and whether there are any: a first chunk has none.
        """
        fixed = [size for size in shape if isinstance(size, int)]
        if len(fixed) < len(shape):
            raise UnavailableError("Its state has a free dimension, so it cannot be streamed.")
        given = symbol()
        state = self.add_state("recurrent", variable, np.zeros((0, *fixed), dtype), (given, *fixed))
        message = "Expected the recurrent state of {} sequences, but got that of {}."
        checks = require(equal(given, 0) | equal(given, as_node(batch)), message, batch, given)
        return state, pad_axis(checked(state.current, checks=checks), 0, 0, larger(batch - given, 0)), given > 0

    def initial_value(self, variable: Variable) -> Any:
        """A parameter's or constant's array."""
        redraw = provenance_of(variable).redraw
        return redraw(1) if self.mode.constant_seed and redraw else variable.value

    def _leaf(self, variable: Variable) -> Tensor:
        if variable.kind in ("parameter", "constant"):
            self.limits.check("rank", len(variable.shape or ()), f"The rank of {variable.label!r}")
            return Tensor(constant(self.initial_value(variable)))
        return self._input(variable, variable.dynamic_axes)

    def _input(self, variable: Variable, dynamic_axes: Sequence[str]) -> Tensor:
        dimensions = self._shapes.get(variable, declared_dimensions(variable))
        if dimensions is None:
            raise RankError(f"The input {variable.label!r} has no declared rank, so only a request can give it one.")
        self.limits.check("rank", len(dimensions), f"The rank of {variable.label!r}")
        shape: list[Size] = [size if isinstance(size, int) else self._dimension(size) for size in dimensions]
        sequence = self._sequence(dynamic_axes[1]) if len(dynamic_axes) > 1 else None
        if dynamic_axes:
            shape.insert(0, sequence.packing.rows if sequence else self.batch)
        self.inputs[variable] = Tensor(placeholder(variable.dtype, shape), bool(dynamic_axes), sequence)
        return self.inputs[variable]

    def _give(self, variable: Variable) -> None:
        """Put the request's value in the place of the one that has been lowered, if one could be."""
        computed = self._tensors.get(variable)
        with made_for(variable.label):
            if (literal := dict(self.mode.literals).get(variable)) is not None:
                tensor = Tensor(literal)
            elif not isinstance(computed, Tensor):
                tensor = self._input(variable, given_axes(variable))
            elif type(computed) is Tensor:
                tensor = self.inputs[variable] = self._input_like(computed, self._shapes.get(variable, ()))
            else:
                raise InputError(f"{variable.label!r} cannot be given: it is a list of tensors or an empty optional.")
            self.bind(variable, self.probe(variable, tensor))

    def _input_like(self, computed: Tensor, declared: Dimensions) -> Tensor:
        """A placeholder with the sizes of a computed value, but for those that are `declared` otherwise."""
        shape = [self._given_size(size) for size in computed.node.shape]
        for axis, size in zip(range(computed.batched, len(shape)), declared, strict=False):
            if size is not None:
                shape[axis] = size if isinstance(size, int) else self._dimension(size)
        sequence = computed.sequence
        if sequence and not (sequence.packing.lengths.op is PLACEHOLDER and is_symbol(sequence.packing.rows)):
            own = Packing(placeholder(INT64, (self._given_size(sequence.packing.batch),)), symbol())
            sequence = SequenceAxis(sequence.name, self._given_packings.setdefault(sequence.packing, own))
        if sequence:
            shape[0] = sequence.packing.rows
        return Tensor(placeholder(computed.node.dtype, shape), computed.batched, sequence)

    def _given_size(self, size: Size) -> Size:
        """An input's own size is shared with it. One that was computed now comes with the request."""
        return size if isinstance(size, int) or is_symbol(size) else self._given_sizes.setdefault(size, symbol())

    def _dimension(self, name: str | None) -> Node:
        return self._dimensions.setdefault(name, symbol()) if name else symbol()

    def _sequence(self, name: str) -> SequenceAxis:
        if name not in self._sequences:
            self._sequences[name] = SequenceAxis(name, Packing(placeholder(INT64, (self.batch,)), symbol()))
        return self._sequences[name]


def given_axes(variable: Variable) -> tuple[str, ...]:
    """The dynamic axes of a value that is given for it. A node without a kernel has those of its operands."""
    if variable.shape is not None or not variable.owner or provenance_of(variable).batch_first:
        return variable.dynamic_axes
    operands = [operand for operand in variable.owner.operands if operand]
    if any(operand.shape is None for operand in operands):
        raise InputError(
            f"{variable.label!r} cannot be given: it comes after a node without a kernel, so its axes are not known. "
            "Give that node's value instead."
        )
    return max((operand.dynamic_axes for operand in operands), key=len, default=())


def reworded(error: ModelError | InputError, subject: str, op: str, shapes: Sequence[Shape] | None) -> ModelError:
    """An error from lowering one of the user's nodes, whose operands have these shapes, as its author should see it."""
    reason = str(error)
    if isinstance(error, ShapeError) and shapes and _speaks_of_lowering(error, op, shapes):
        reason = unfit(shapes)
    kind = type(error) if isinstance(error, ModelError) and not isinstance(error, ShapeError) else ModelError
    return kind(f"{subject} ({op}): {reason}")


def unfit(operand_shapes: Sequence[Shape]) -> str:
    listed = ", ".join(map(show_shape, operand_shapes[:8]))
    return f"Its attributes and its inputs, of shapes {listed}, do not fit together."


def _speaks_of_lowering(error: ShapeError, op: str, operand_shapes: Sequence[Shape]) -> bool:
    """Whether the message is about a core op, or shows shapes, that the user's graph does not have."""
    if not error.core_op or not error.shapes:
        return False
    if error.core_op in op.lower():
        return not any(shape in operand_shapes for shape in error.shapes)
    return error.core_op == "reshape" or not all(shape in operand_shapes for shape in error.shapes)
