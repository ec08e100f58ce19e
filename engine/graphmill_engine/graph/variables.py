"""Variables, and the functions that connect them.

Users get both from the builder or from a graph, and only read them. What the engine keeps in them besides is
underscored, and the functions at the end of this file are the only way to it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph import hooks
from graphmill_engine.graph.links import Linked

Kind = Literal["input", "parameter", "constant", "placeholder", "output"]
Redraw = Callable[[int], NDArray[Any]]
_Operator = Callable[[Any, Any], "Variable"]


def _operator(op: str) -> tuple[_Operator, _Operator]:
    """The method for `self <op> other`, and that for `other <op> self`."""
    return lambda self, other: hooks.make_op(op, self, other), lambda self, other: hooks.make_op(op, other, self)


class Arithmetic:
    """Python's operators on variables and functions."""

    __array_ufunc__ = None  # So that `array * variable` comes to us.
    __add__, __radd__ = _operator("Plus")
    __sub__, __rsub__ = _operator("Minus")
    __mul__, __rmul__ = _operator("ElementTimes")
    __truediv__, __rtruediv__ = _operator("ElementDivide")
    __matmul__, __rmatmul__ = _operator("Times")

    def __neg__(self) -> Variable:
        negated: Variable = hooks.make_op("Negate", self)
        return negated


@dataclass(frozen=True)
class Provenance:
    """What an importer states about a variable besides its type."""

    format: str = "json"
    batch_first: bool = False
    """Whether the format has no dynamic axes, so that axis 0 of the shape serves as the batch."""
    redraw: Redraw | None = None
    """For a parameter with a random initialiser: its value for another seed."""
    call: Any = None
    """For a variable that came of a `Call` node: that node's `Site`, the outermost if there are several."""


@dataclass(eq=False, repr=False)
class Variable(Arithmetic, Linked):
    """An input, parameter, constant, placeholder, or the output of its `owner`.

    `shape` is that of one sample, in numpy order, with None for a free dimension. An output's shape, dtype and
    dynamic axes are found when a graph is made of it; its shape stays None if its owner has no kernel.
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
    _provenance: Provenance = field(default=Provenance())

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.name or self.uid

    def __repr__(self) -> str:
        shape = "unknown" if self.shape is None else list(self.shape)
        per = f" per {self.dynamic_axes[-1]}" if self.dynamic_axes else ""
        return f"<{self.kind} {self.label!r}: {self.dtype} {shape}{per}>"


@dataclass(frozen=True, eq=False)
class Definition:
    """What a format says that an op means. Each `lowering` is the `Lowering` that is in progress."""

    lower: Callable[[Any, Function, Sequence[Any]], Sequence[Tensor]]
    """`lower(lowering, function, operands)` gives a tensor for each output. An omitted operand is None."""
    lower_cycle: Callable[[Any, Sequence[Function]], None] | None = None
    """On an op that may close a cycle: `lower_cycle(lowering, functions)` lowers all the functions in one."""
    prepare: Callable[[Any, Function], None] | None = None
    """On an op that changes what its operands mean: `prepare(lowering, function)` runs before all lowering."""
    placed: Callable[[Function, str], Mapping[str, Any]] = field(default=lambda function, prefix: function.attributes)
    """`placed(function, prefix)` gives the attributes for a copy under a prefix: see `placing.py`."""
    weights: Sequence[NDArray[Any]] = ()
    """The arrays that the op holds itself, such as those inside a loop's body."""
    layout_operands: Container[int] = ()
    """The places of the operands of which the op uses the shape, type and dynamic axes, but never the values."""
    is_bundle: bool = False
    """Whether each output depends only on the operand in the same place."""
    write_model: Callable[[Path], None] | None = None
    """On an op that graph JSON cannot hold: writes its whole model into a folder. A model's ops share one of these."""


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

    def __repr__(self) -> str:
        return f"<{self.op} {self.label!r}>"


def stored_variable(kind: Kind, uid: str, name: str, array: NDArray[Any], redraw: Redraw | None = None) -> Variable:
    """A parameter or constant. Its array is locked, since programs keep copies and would see only part of a change."""
    array.flags.writeable = False
    return Variable(kind, uid, name, array.shape, array.dtype, value=array, _provenance=Provenance(redraw=redraw))


def take_type(variable: Variable, tensor: Tensor) -> None:
    variable.shape, variable.dtype, variable.dynamic_axes = tensor.known_shape, tensor.node.dtype, tensor.dynamic_axes


def definition_of(function: Function) -> Definition:
    return function._definition


def provenance_of(variable: Variable) -> Provenance:
    return variable._provenance


def set_provenance(variables: Iterable[Variable], provenance: Provenance) -> None:
    for variable in variables:
        variable._provenance = provenance
