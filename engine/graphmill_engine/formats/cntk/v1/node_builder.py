"""The builder with which a translation makes CNTK's ops for one stored node."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphmill_engine.formats.cntk.v1.network import StoredNode
from graphmill_engine.graph.graph import Graph, feeding
from graphmill_engine.graph.inference import infer_types
from graphmill_engine.graph.variables import Kind, Variable, stored_variable
from graphmill_engine.ops.catalogue import make_named_function
from graphmill_engine.support.errors import ModelError
from graphmill_engine.support.limits import Limits

ANY_SEQUENCE = ("batch", "sequence")
"""While a model is translated, all sequence axes count as one: only shapes matter, and a delay stores no axis."""


@dataclass(eq=False)
class NodeBuilder:
    """Makes the ops and values that stand for one stored node. Index it for a stored field.

    `uid` is set only for a node that came from CNTK's v2 library; otherwise the name is the uid.
    """

    node: StoredNode
    name: str
    uid: str
    version: int
    limits: Limits
    _parts: int = 0

    def __getitem__(self, field: str) -> Any:
        return self.node.fields[field]

    def result(self, op: str, *operands: Variable | None, **attributes: Any) -> Variable:
        """The op that bears the node's name."""
        return self._make(op, operands, attributes, self.name, self.uid)

    def part(self, op: str, *operands: Variable, **attributes: Any) -> Variable:
        """An op without a name, on the way to the result."""
        return self._make(op, operands, attributes, "", self._part_uid())

    def leaf(self, kind: Kind, value: ArrayLike) -> Variable:
        """The node itself as a parameter or constant."""
        return stored_variable(kind, self.uid or self.name, self.name, np.asarray(value))

    def number(self, value: float) -> Variable:
        with np.errstate(over="ignore"):
            array = np.asarray(value, self.node.dtype)
        return stored_variable("constant", self._part_uid(), "", array)

    def reshaped(self, x: Variable, shape: Sequence[int]) -> Variable:
        return x if x.shape == tuple(shape) else self.part("Reshape", x, newShape=shape)

    def _part_uid(self) -> str:
        self._parts += 1
        return f"{self.uid or self.name}/{self._parts}"

    def _make(
        self, op: str, operands: Sequence[Variable | None], attributes: dict[str, Any], name: str, uid: str
    ) -> Variable:
        function = make_named_function(op, operands, attributes, name, uid)
        if all(operands):
            # What is really wrong is reported when the whole graph is made.
            with suppress(ModelError):
                infer_types(function, self.limits)
        for output in function.outputs:
            output.dynamic_axes = ANY_SEQUENCE[: len(output.dynamic_axes)]
        return function.outputs[0]


def shape_of(x: Variable) -> tuple[int | None, ...]:
    if x.shape is None:
        # Making a graph of what feeds it reports the node at fault, unless a delay is still open.
        if all(all(variable.owner.operands) for variable in feeding([x]) if variable.owner):
            Graph(x)
        if x.shape is None:
            raise ModelError(f"It needs the shape of {x.label[:80]!r}, whose own operands do not fit together.")
    return x.shape


def sizes_of(x: Variable) -> tuple[int, ...]:
    shape = shape_of(x)
    if not all(shape):
        raise ModelError(f"It needs every dimension of {x.label[:80]!r}, but got the shape {list(shape)}.")
    return tuple(size for size in shape if size)
