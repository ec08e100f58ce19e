"""An ONNX graph in the making. Only the values that an output needs are written, so making a spare one is harmless."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphmill_engine.core.node import Array, DType


@dataclass(eq=False)
class Value:
    """`origin` is the user's name for the node that it was made for."""

    origin: str

    def __post_init__(self) -> None:
        self.parameters: frozenset[Value] = frozenset()
        """The parameters of loops' bodies that it depends on. They decide in which body it is written."""

    @property
    def needs(self) -> Sequence["Value"]:
        return ()


@dataclass(eq=False)
class Input(Value):
    """An input of the model."""


@dataclass(eq=False)
class Parameter(Value):
    """An input of a loop's body."""

    def __post_init__(self) -> None:
        self.parameters = frozenset([self])


@dataclass(eq=False)
class Stored(Value):
    """An initializer, which is computed only if it is written."""

    compute: Callable[[], Array]


@dataclass(eq=False)
class Refusal(Value):
    """What ONNX cannot express."""

    reason: str


@dataclass(frozen=True)
class Port:
    """An input or output of a model or of a body. A dimension is a number, a name, or None."""

    value: Value
    dtype: DType
    shape: tuple[int | str | None, ...]


@dataclass(frozen=True)
class Body:
    inputs: Sequence[Port]
    outputs: Sequence[Port]


@dataclass(eq=False)
class Applied(Value):
    """An ONNX node, and its first output. An operand of None is omitted."""

    op: str
    operands: Sequence[Value | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1
    body: Body | None = None

    def __post_init__(self) -> None:
        own = {port.value for port in self.body.inputs} if self.body else set()
        self.parameters = frozenset().union(*(need.parameters for need in self.needs)) - own

    @property
    def needs(self) -> Sequence[Value]:
        inner = [port.value for port in self.body.outputs] if self.body else []
        return [*filter(None, self.operands), *inner]


@dataclass(eq=False)
class Picked(Value):
    """One of the outputs of an ONNX node."""

    source: Applied
    index: int

    def __post_init__(self) -> None:
        self.parameters = self.source.parameters

    @property
    def needs(self) -> Sequence[Value]:
        return (self.source,)
