"""Repeating a run that was one native call, for arrays of shapes and types that have been checked before."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.compiler.plan import REMEMBERED_SIZES, Launch, Plan, Run
from graphmill_engine.core.node import Array, Node
from graphmill_engine.runtime.computation import Computation
from graphmill_engine.runtime.request import Request, asked_of
from graphmill_engine.support.caching import Recent


class Shortcut(NamedTuple):
    launch: Launch
    operands: Sequence[Any]
    """Each is the key of an input, or an array that follows from the shapes and lengths."""
    computation: Computation
    plan: Plan
    """Held, so that the plan that is used most is never the one to be dropped."""

    def __call__(self, inputs: Mapping[str, Any], run: Run) -> list[Array]:
        return self.launch(run, [inputs[operand] if type(operand) is str else operand for operand in self.operands])


class Shortcuts:
    """Those of one program. `asked` is what `asked_of` gives for a request."""

    def __init__(self) -> None:
        self._known: Recent[Hashable, Shortcut | list[str]] = Recent(REMEMBERED_SIZES)
        """By the shapes. If the values of some inputs matter too, those are listed there, for a second look."""

    def find(self, asked: Hashable, inputs: Mapping[str, Any]) -> Shortcut | None:
        found = self._known.get(signature := _signature(asked, inputs))
        if type(found) is list:
            found = self._known.get((signature, *[inputs[key].tobytes() for key in found]))
        return found if type(found) is Shortcut else None

    def leave(
        self, request: Request, keys: Mapping[Node, str], plan: Plan, arguments: list[Array], computation: Computation
    ) -> None:
        """After a run on the inputs just as they were given. `keys` says which of its parameters they were."""
        signature = _signature(asked_of(request), inputs := request.inputs)
        if signature is None or (call := plan.as_one_call(arguments)) is None:
            return
        if deciding := [keys[node] for node in call.decided_by if node in keys]:
            self._known.remember(signature, deciding)
            signature = (signature, *[inputs[key].tobytes() for key in deciding])
        operands = [keys.get(node, value) for node, value in call.operands]
        self._known.remember(signature, Shortcut(call.launch, operands, computation, plan))


def _signature(asked: Hashable, inputs: Mapping[str, Any]) -> Hashable:
    parts = [asked]
    for key, value in inputs.items():
        if type(value) is not np.ndarray:
            return None
        parts += key, value.shape, value.dtype
    return tuple(parts)
