"""Calling a body again and again, with as little Python as it allows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.compiler.plan import REMEMBERED_SIZES, Launch, Plan, Run, holds_a_size
from graphmill_engine.core.node import Array, Node
from graphmill_engine.support.budget import room
from graphmill_engine.support.caching import Recent

MakePlan = Callable[[Sequence[Node], Sequence[Node]], Plan]
"""From parameters and optimised outputs, a plan whose outputs may share memory with its arguments."""


class _Remembered(NamedTuple):
    launch: Launch
    operands: Sequence[tuple[int | None, Array]]
    """Each is the position of an argument, or else a value that follows from the sizes."""
    room: int
    """The free bytes with which the plan passed its check of memory."""


class BodyCall:
    """A body as a function. For sizes that it has seen, one that is a single step is called without its plan.

    An output that is a parameter or a constant is handed on as it is, and one that comes twice is one array.
    """

    def __init__(self, parameters: Sequence[Node], outputs: Sequence[Node], make_plan: MakePlan) -> None:
        self._positions = {node: position for position, node in enumerate(parameters)}
        constants = [node for node in outputs if node.is_constant]
        computed = [node for node in dict.fromkeys(outputs) if not node.is_constant and node not in self._positions]
        self.plan = make_plan(parameters, computed)
        fresh = {node for step in self.plan.steps if step.fresh for node in step.writes}
        self.is_new = [node in fresh and outputs.count(node) == 1 for node in outputs]
        """For each output, whether it is an array that nothing else uses."""
        sources = {node: position for position, node in enumerate((*parameters, *constants, *computed))}
        self._sources, self._constants = [sources[node] for node in outputs], [node.value for node in constants]
        self._sizes = [position for position, node in enumerate(parameters) if holds_a_size(node)]
        self._remembered: Recent[tuple[int, ...], _Remembered] = Recent(REMEMBERED_SIZES)

    def __call__(self, arguments: Sequence[Array], run: Run) -> list[Array]:
        key = tuple([int(arguments[position]) for position in self._sizes])
        if (known := self._remembered.get(key)) and room() >= known.room:
            computed = known.launch(run, [value if at is None else arguments[at] for at, value in known.operands])
        else:
            computed = self.plan.run(arguments, run)
            if not known:
                self._remember(key, arguments)
        values = [*arguments, *self._constants, *computed]
        return [np.asarray(values[source]) for source in self._sources]  # A size may be a Python integer.

    def _remember(self, key: tuple[int, ...], arguments: Sequence[Array]) -> None:
        if (call := self.plan.as_one_call(arguments)) and all(map(holds_a_size, call.decided_by)):
            operands = [
                (at := self._positions.get(node), value if at is None else None) for node, value in call.operands
            ]
            self._remembered.remember(key, _Remembered(call.launch, operands, room()))
