"""Variables, and the functions that connect them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.links import Linked
from graphmill_engine.graph.operators import Arithmetic

if TYPE_CHECKING:
    from graphmill_engine.graph.lowering import Lowering

Kind = Literal["input", "parameter", "constant", "placeholder", "output"]


@dataclass(eq=False, repr=False)
class Variable(Arithmetic, Linked):
    """An input, parameter, constant, placeholder, or the output of its `owner`.

    `shape` is that of one sample, in numpy order, with None for a free dimension. An output's shape, dtype and
    dynamic axes are found when a graph is made of it; its shape stays None if its owner has no kernel.

    Users get variables from the builder or from a graph, and only read them. The constructor and the underscored
    members are for the formats.
    """

    _LINKS = ("owner",)

    kind: Kind
    uid: str
    name: str = ""
    shape: tuple[int | None, ...] | None = None
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))
    dynamic_axes: tuple[str, ...] = ()
    sparse: bool = False
    owner: Function | None = field(default_factory=lambda: None)  # A plain default would hide a recorded link.
    value: NDArray[Any] | None = None
    """What a parameter or constant holds, or what an input defaults to."""
    dimension_names: tuple[str | None, ...] = ()
    """Free dimensions of inputs that have the same name are expected to be equal, which gives a quicker plan."""
    _redraw: Callable[[int], NDArray[Any]] | None = None
    """For a parameter with a random initialiser: its value for another seed."""
    _format: str = "json"
    """That of the file that it came from."""
    _users: WeakSet[Function] | None = None
    """For a placeholder that may still be bound: the functions that must then be given its value."""

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.name or self.uid

    def _take_type(self, tensor: Tensor) -> None:
        self.shape = tuple(size if isinstance(size, int) else None for size in tensor.sample_shape)
        self.dtype, self.dynamic_axes = tensor.node.dtype, tensor.dynamic_axes

    def __repr__(self) -> str:
        shape = "unknown" if self.shape is None else list(self.shape)
        per = f" per {self.dynamic_axes[-1]}" if self.dynamic_axes else ""
        return f"<{self.kind} {self.label!r}: {self.dtype} {shape}{per}>"


def stored_variable(kind: Kind, uid: str, name: str, array: NDArray[Any]) -> Variable:
    """A parameter or constant. Its array is locked, since programs keep copies and would see only part of a change."""
    array.flags.writeable = False
    return Variable(kind, uid, name, array.shape, array.dtype, value=array)


@dataclass(frozen=True, eq=False)
class Definition:
    """What a format says that an op means.

    `lower(lowering, function, operands)` gives a tensor for each output; an omitted operand is None.
    `lower_cycle(lowering, functions)`, on an op that may close a cycle, lowers all the functions in one.
    `prepare(lowering, function)` runs before anything is lowered, for an op that changes what its operands mean.
    """

    lower: Callable[[Lowering, Function, Sequence[Any]], Sequence[Tensor]]
    lower_cycle: Callable[[Lowering, Sequence[Function]], None] | None = None
    prepare: Callable[[Lowering, Function], None] | None = None


@dataclass(eq=False, repr=False)
class Function(Arithmetic, Linked):
    """A node of the user's graph. It can stand wherever a variable can, and means its first output."""

    _LINKS = ("operands", "outputs", "blocks")

    op: str
    uid: str
    _definition: Definition
    name: str = ""
    operands: list[Variable | None] = field(default_factory=list)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: list[Variable] = field(default_factory=list)
    blocks: tuple[Function, ...] = field(default_factory=tuple)
    """The blocks that it lies in, outermost first."""

    @property
    def label(self) -> str:
        return self.name or self.uid

    def _add_output(self, uid: str, name: str = "") -> Variable:
        self.outputs.append(Variable("output", uid, name, owner=self))
        return self.outputs[-1]

    def __repr__(self) -> str:
        return f"<{self.op} {self.label!r}>"
