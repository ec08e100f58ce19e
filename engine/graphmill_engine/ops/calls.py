"""The edges of a called model: how an operand goes in, and how a result comes out.

The model itself is copied between them, by `formats/json/calls.py`. Where an operand already has the type that the
model expects, both edges lower to nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, checked, equal, is_float
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import DType, Node, Size, show_shape
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Definition, Function, Variable
from graphmill_engine.ops.attributes import POSITIVE, REQUIRED, TEXT, Attribute, list_of
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.support.errors import ModelError

SITE = "call"
"""The attribute by which the edges of one call know each other."""
_DROPS_AXES = "dropsDynamicAxes"


@declare(
    "Call",
    "operand...?",
    "A stored model of any format, as a node. Its inner nodes are `NODE/NAME`.",
    Attribute("model", TEXT, REQUIRED, "The model's name."),
    Attribute("version", POSITIVE, None, "Its version. Else the model's default, when the graph is loaded or stored."),
    Attribute("inputs", list_of(TEXT), None, "The variables that the operands stand for. By default its inputs."),
    Attribute("outputs", list_of(TEXT), None, "The variables that it yields. By default its outputs."),
)
def _unexpanded(call: Call, *operands: Tensor) -> NoReturn:
    raise ModelError("Only graph JSON can call a model. In Python, load the model and build on its variables.")


@dataclass(frozen=True)
class _Expected:
    """The type of the model's variable that an operand stands for."""

    label: str
    shape: tuple[int | None, ...] | None
    dtype: DType
    batched: bool


def entry_for(variable: Variable, uid: str, name: str, site: str) -> Function:
    """Takes an operand, and gives the value of this variable of the model. The caller adds both to it."""
    expected = _Expected(variable.label, variable.shape, variable.dtype, bool(variable.dynamic_axes))
    definition = Definition(partial(_enter, expected), placed=_placed)
    return Function("CallOperand", uid, definition, name, [None], {SITE: site, _DROPS_AXES: not expected.batched})


def check_calls_in_cycle(functions: Sequence[Function]) -> None:
    """A model that sees the steps as axis 0 could mix them, which a recurrence cannot do."""
    for function in functions:
        if function.attributes.get(_DROPS_AXES):
            raise ModelError(
                f"The call {function.attributes[SITE]!r} lies on a cycle, but {function.label!r} has no dynamic axes. "
                "Only a CNTK or JSON model can be a step of a recurrence."
            )


def _enter(expected: _Expected, lowering: Lowering, function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    (operand,) = operands
    tensor = operand
    if not expected.batched:
        tensor = Tensor(operand.node)
    elif not operand.batched and expected.shape is not None and operand.node.rank == len(expected.shape) + 1:
        tensor = Tensor(operand.node, batched=True)
    node = _with_dtype(_with_shape(tensor, expected, operand), expected)
    if operand.batched and not tensor.batched:
        _batches(lowering, function).append((node.shape[0], operand))
    return [tensor.holding(node)]


def _with_shape(tensor: Tensor, expected: _Expected, operand: Tensor) -> Node:
    """A size that the model fixes becomes fixed here too, so that the model compiles as it does alone."""
    if expected.shape is None:
        return tensor.node
    found = tensor.sample_shape
    if len(found) != len(expected.shape) or any(
        isinstance(size, int) and wanted not in (None, size) for size, wanted in zip(found, expected.shape, strict=True)
    ):
        rows = "the steps of its sequences" if operand.sequence else "its batch"
        axis = f", with {rows} as axis 0" if operand.batched and not tensor.batched else ""
        raise ModelError(
            f"Expected the shape {show_shape(expected.shape)} for the model's {expected.label!r}, "
            f"but the operand has {show_shape(found)}{axis}."
        )
    shape = tuple(size if wanted is None else wanted for size, wanted in zip(found, expected.shape, strict=True))
    checks: list[Node] = []
    for size, wanted in zip(found, shape, strict=True):
        sizes.unify(size, wanted, checks, "The called model expects the shape {}, but got {}.", shape, found)
    return reshape(checked(tensor.node, checks=checks), (*tensor.node.shape[: tensor.batched], *shape))


def _with_dtype(node: Node, expected: _Expected) -> Node:
    """Numbers are converted as those of a request are: floats may be rounded, but integers must be exact."""
    if node.dtype == expected.dtype:
        return node
    if not all(is_float(dtype) or dtype.kind in "iub" for dtype in (node.dtype, expected.dtype)):
        raise ModelError(f"Expected {expected.dtype} for the model's {expected.label!r}, but got {node.dtype}.")
    converted = cast(node, expected.dtype)
    if is_float(expected.dtype) or np.can_cast(node.dtype, expected.dtype):
        return converted
    message = f"The called model expects {expected.dtype}, but got a value that is not one."
    return checked(converted, checks=sizes.require(equal(cast(converted, node.dtype), node), message))


def _leave(lowering: Lowering, function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    (result,) = operands
    node = result.node
    if result.batched or not node.shape:
        return [result]
    for size, operand in _batches(lowering, function):
        if sizes.equal_sizes(node.shape[0], size) is True:
            return [operand.holding(reshape(node, (operand.node.shape[0], *node.shape[1:])))]
    # A value that a request gives inside the model has sizes of its own, but the graph has been typed with a batch.
    return [Tensor(node, batched=function.outputs[0].dynamic_axes == ("batch",))]


def _batches(lowering: Lowering, function: Function) -> list[tuple[Size, Tensor]]:
    """The call's operands whose dynamic axes became axis 0, each with the size that the model sees there."""
    batches: list[tuple[Size, Tensor]] = lowering.notes.setdefault((SITE, function.attributes[SITE]), [])
    return batches


def _placed(function: Function, prefix: str) -> Mapping[str, Any]:
    return {**function.attributes, SITE: f"{prefix}/{function.attributes[SITE]}"}


RESULT = Definition(_leave, placed=_placed)
"""Takes a variable of the model, and gives an output of the `Call` node."""
