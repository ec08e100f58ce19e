"""From a graph of named nodes to the core graph. This is also how shapes and types are inferred."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from graphmill_engine.core.elementwise import with_gradient
from graphmill_engine.core.node import INT64, Node, Size, constant, made_for, placeholder
from graphmill_engine.core.sequences import Packing
from graphmill_engine.core.sizes import symbol
from graphmill_engine.errors import InputError, ModelError, UnavailableError, listing
from graphmill_engine.graph.ordering import is_cycle
from graphmill_engine.graph.tensor import SequenceAxis, Tensor
from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.limits import Limits


@dataclass(frozen=True)
class Mode:
    """Everything besides the graph that changes its lowering."""

    training: bool = False
    constant_seed: bool = False
    probed: frozenset[Variable] = frozenset()
    """The variables that gradients will be taken for."""
    streaming: bool = False
    """Whether recurrences take and return their state."""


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
    batch: Node = field(default_factory=symbol)
    inputs: dict[Variable, Tensor] = field(default_factory=dict)
    probes: dict[Variable, Node] = field(default_factory=dict)
    """For each probed variable, a placeholder whose gradient is the variable's."""
    states: list[State] = field(default_factory=list)
    notes: dict[Any, Any] = field(default_factory=dict)
    """What a format's lowerings need to tell each other."""
    _tensors: dict[Variable, Tensor | UnavailableError] = field(default_factory=dict)
    _sequences: dict[str, SequenceAxis] = field(default_factory=dict)
    _dimensions: dict[str, Node] = field(default_factory=dict)

    def lower(self, components: Iterable[list[Function]]) -> None:
        for function in self.functions:
            if function.definition.prepare:
                function.definition.prepare(self, function)
        for component in components:
            try:
                if is_cycle(component):
                    self._lower_cycle(component)
                    continue
                (function,) = component
                operands = [self.tensor(operand) if operand else None for operand in function.operands]
                for output, tensor in zip(function.outputs, self.apply(function, operands), strict=False):
                    self.bind(output, self.probe(output, tensor))
            except UnavailableError as error:
                self._tensors.update({output: error for function in component for output in function.outputs})

    def _lower_cycle(self, component: list[Function]) -> None:
        for function in component:
            if function.definition.lower_cycle:
                return function.definition.lower_cycle(self, component)
        names = listing(function.label for function in component)
        raise ModelError(f"The nodes {names} form a cycle with no delay (PastValue or FutureValue) in it.")

    def apply(self, function: Function, operands: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """A function's outputs for these operands."""
        with self.blaming(function):
            outputs = function.definition.lower(self, function, operands)
            if len(outputs) < len(function.outputs):
                raise ModelError(f"It has {len(outputs)} outputs, but {len(function.outputs)} are used.")
            for tensor in outputs:
                self.limits.check("rank", len(tensor.sample_shape), f"The rank of {function.label!r}")
        return outputs

    @contextmanager
    def blaming(self, function: Function) -> Iterator[None]:
        """Attribute the core nodes made in this block, and its errors, to a function."""
        try:
            with made_for(function.label):
                yield
        except (ModelError, InputError) as error:
            kind = type(error) if isinstance(error, ModelError) else ModelError
            raise kind(f"Node {function.label!r} ({function.op}): {error}") from None
        except OverflowError:
            raise ModelError(f"Node {function.label!r} ({function.op}): A size or a number overflows.") from None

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
        if variable not in self._tensors:
            assert variable.owner is None, f"{variable} has not been lowered."
            with made_for(variable.label):
                self.bind(variable, self.probe(variable, self._leaf(variable)))
        found = self._tensors[variable]
        if isinstance(found, UnavailableError):
            raise UnavailableError(str(found))
        return found

    def add_state(self, kind: str, variable: Variable, initial: Any, shape: Sequence[Size] | None = None) -> State:
        """Declare state that starts as the array `initial`. The caller sets its `update`."""
        current = placeholder(initial.dtype, initial.shape if shape is None else shape)
        self.states.append(State(kind, variable, current, initial))
        return self.states[-1]

    def initial_value(self, variable: Variable) -> Any:
        """A parameter's or constant's array."""
        return variable.redraw(1) if self.mode.constant_seed and variable.redraw else variable.value

    def _leaf(self, variable: Variable) -> Tensor:
        self.limits.check("rank", len(variable.shape or ()), f"The rank of {variable.label!r}")
        if variable.kind in ("parameter", "constant"):
            return Tensor(constant(self.initial_value(variable)))
        if variable.shape is None:
            raise ModelError(f"The input {variable.label!r} has no declared shape, not even a rank.")
        names = variable.dimension_names or (None,) * len(variable.shape)
        shape: list[Size] = [
            self._dimension(name) if size is None else size for size, name in zip(variable.shape, names, strict=True)
        ]
        sequence = self._sequence(variable.dynamic_axes[1]) if len(variable.dynamic_axes) > 1 else None
        if variable.dynamic_axes:
            shape.insert(0, sequence.packing.rows if sequence else self.batch)
        self.inputs[variable] = Tensor(placeholder(variable.dtype, shape), bool(variable.dynamic_axes), sequence)
        return self.inputs[variable]

    def _dimension(self, name: str | None) -> Node:
        return self._dimensions.setdefault(name, symbol()) if name else symbol()

    def _sequence(self, name: str) -> SequenceAxis:
        if name not in self._sequences:
            self._sequences[name] = SequenceAxis(name, Packing(placeholder(INT64, (self.batch,)), symbol()))
        return self._sequences[name]
