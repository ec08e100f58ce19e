"""Repeating a run that was one native call, for arrays of shapes and types that have been checked before."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.backends.plan import REMEMBERED_SIZES, Launch, Plan, Run
from graphmill_engine.caching import Recent
from graphmill_engine.core.node import Array, Node
from graphmill_engine.query import Target


class Shortcut(NamedTuple):
    launch: Launch
    operands: Sequence[Any]
    """Each is the key of an input, or an array that follows from the shapes and lengths."""
    target: Target

    def __call__(self, inputs: Mapping[str, Any], run: Run) -> list[Array]:
        return self.launch(run, [inputs[operand] if type(operand) is str else operand for operand in self.operands])


class Shortcuts:
    """Those for one question, whose inputs always come under the same keys and in the same order."""

    def __init__(self) -> None:
        self._known: Recent[Hashable, Shortcut] = Recent(REMEMBERED_SIZES)
        self._lengths: Sequence[str] = ()
        """The inputs whose values matter as well as their shapes."""

    def find(self, inputs: Mapping[str, Any]) -> Shortcut | None:
        return self._known.get(self._signature(inputs))

    def leave(
        self,
        inputs: Mapping[str, Any],
        keys: Mapping[Node, str],
        plan: Plan,
        arguments: Sequence[Array],
        target: Target,
    ) -> None:
        """After a run on the inputs just as they were given. `keys` says which of its parameters they were."""
        if (call := plan.as_one_call(arguments)) is None:
            return
        self._lengths = [keys[node] for node in call.decided_by if node in keys]
        if (signature := self._signature(inputs)) is not None:
            operands = [keys.get(node, value) for node, value in call.operands]
            self._known.remember(signature, Shortcut(call.launch, operands, target))

    def _signature(self, inputs: Mapping[str, Any]) -> Hashable:
        parts: list[Hashable] = []
        for key, value in inputs.items():
            if type(value) is not np.ndarray:
                return None
            parts += value.shape, value.dtype
            if key in self._lengths:
                parts.append(value.tobytes())
        return tuple(parts)
