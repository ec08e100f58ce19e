"""Ops whose meaning is not in the model: installed kernels.

A kernel is an object under the entry-point group `graphmill.kernels`; docs/from-cntk.md describes its methods.
A model only ever picks among those, by name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.node import FLOAT32, Array, Node, constant
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import DATA_TYPE, REQUIRED, SHAPE, TEXT, Attribute, integer
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.gradients import with_rule
from graphmill_engine.ops.operands import along, floating, widest
from graphmill_engine.support.errors import GraphmillError, InputError, ModelError, UnavailableError, suggestion

ENTRY_POINT_GROUP = "graphmill.kernels"


@cache
def installed_kernels() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


@dataclass(frozen=True, eq=False)
class _Use:
    """A kernel, with the attributes of one node."""

    name: str
    kernel: Any
    attributes: Mapping[str, Any]

    def _call(self, method: str, blame: type[GraphmillError], *arguments: Any) -> list[Any]:
        try:
            return list(getattr(self.kernel, method)(*arguments, self.attributes))
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise blame(f"The kernel {self.name!r} failed in {method}: {type(error).__name__}: {error}") from error

    def shapes(self, operands: Sequence[Tensor]) -> list[Any]:
        return self._call("shapes", ModelError, [operand.known_shape for operand in operands])

    def forward(self, *arrays: Array) -> list[Array]:
        return self._call("forward", InputError, [_read_only(array) for array in arrays])

    def _backward(self, cotangent: Array, *arrays: Array, index: int) -> list[Array]:
        return self._call("backward", InputError, [_read_only(array) for array in arrays], index, _read_only(cotangent))

    def gradients(self, index: int, cotangent: Node, *operands: Node) -> list[Node]:
        found = host_call(self._backward, cotangent, *operands, index=index)
        return [result(found, place, operand.dtype, operand.shape) for place, operand in enumerate(operands)]


def _read_only(array: Array) -> Array:
    """Weights are shared between requests, so a kernel must not be able to change them by accident."""
    view = array.view()
    view.flags.writeable = False
    return view


@declare(
    "CustomProxyOp",
    "operands...?",
    "An installed kernel, which is also what a user-defined function in a model file becomes. "
    "Without the kernel the graph loads, and only what depends on this node is an error.",
    Attribute("customOp", TEXT, REQUIRED, "The kernel's name. For a user-defined function, `module.Class`."),
    Attribute("outputShape", SHAPE, None, "The shape of each output, if the kernel has no `shapes` method."),
    Attribute("newDataType", DATA_TYPE, None, "The data type of the outputs: by default the first operand's."),
    Attribute("outputCount", integer(1, 100), 1, "The number of outputs."),
    outputs="outputs...",
    count_outputs=lambda _, attributes: attributes["outputCount"],
)
def _custom(call: Call, *operands: Tensor) -> list[Tensor]:
    name = call["customOp"]
    if name not in installed_kernels():
        raise UnavailableError(
            f"No kernel named {name[:200]!r} is installed (entry-point group {ENTRY_POINT_GROUP!r})."
            f"{suggestion(name, installed_kernels())}"
        )
    use = _Use(name, installed_kernels()[name].load(), call["customAttributes"] or {})
    if hasattr(use.kernel, "shapes"):
        shapes = use.shapes(operands)
    elif call["outputShape"] is not None or operands:
        each = operands[0].sample_shape if call["outputShape"] is None else call["outputShape"]
        shapes = [each] * call["outputCount"]
    else:
        raise ModelError("Expected an operand or the attribute 'outputShape', but got neither.")
    like = widest(operands or [Tensor(constant(0, FLOAT32))])
    dtype = call["newDataType"] or floating(operands[0] if operands else like).dtype
    nodes = [along(operand, like).node for operand in operands]
    found, outputs = host_call(use.forward, *nodes), []
    for index, shape in enumerate(shapes):
        sample = [None if size == -1 else size for size in shape]
        value = result(found, index, dtype, (*like.node.shape[: like.batched], *sample))
        if hasattr(use.kernel, "backward"):
            value = with_rule(call, value, nodes, partial(use.gradients, index))
        outputs.append(like.holding(value))
    return outputs
