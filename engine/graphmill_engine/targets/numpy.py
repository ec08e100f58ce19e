"""The `numpy` back end: each core op's own array kernel, one after another. Other back ends build on it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from graphmill_engine.compiler.plan import Plan, Run, SizeOf, Step, StepInfo, blamed, bytes_of, holds_a_size
from graphmill_engine.core.calls import RESULT, Body
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.footprint import is_view
from graphmill_engine.core.node import INT64, PLACEHOLDER, Array, Node, Type, map_nodes, nodes_in
from graphmill_engine.core.values import is_on_device
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.cleanup import clean_up
from graphmill_engine.passes.constants import ConstantFolder
from graphmill_engine.passes.loops import LOOP, close_loops
from graphmill_engine.support.budget import Budget
from graphmill_engine.support.errors import InputError
from graphmill_engine.support.limits import Cancellation, Limits
from graphmill_engine.support.options import Options


@dataclass(frozen=True)
class Compilation:
    """What the making of one plan must respect."""

    options: Options = field(default_factory=Options)
    limits: Limits = field(default_factory=Limits)
    cancellation: Cancellation | None = None
    started: float = field(default_factory=time.monotonic)

    def check(self) -> None:
        if self.cancellation:
            self.cancellation.check()
        self.limits.check("compile_seconds", round(time.monotonic() - self.started, 3), "The time spent compiling")


def op_name(node: Node) -> str:
    return "scan" if node.op is LOOP else node.op.name


def recurrence_bytes(loop: Node, size_of: SizeOf) -> int:
    """What a recurrence stores. Once it has run, each result that is picked counts for itself."""
    return sum(bytes_of(Type(*result), size_of) for result in loop["results"])


class ArrayStep(Step):
    """One node, by its array kernel on the module `xp`."""

    def __init__(self, node: Node, backend: str, xp: Any, bodies: dict[str, Plan]) -> None:
        self.node, self.backend, self.xp, self.bodies = node, backend, xp, bodies
        self.reads, self.writes, self.keeps_buffers = node.needs, (node,), bool(bodies)
        self._sized = [name for name, value in node.attributes.items() if any(True for _ in nodes_in(value))]

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        node = self.node
        if node.op is checked:  # Its checks are steps of their own.
            return values[:1]
        attributes = dict(node.attributes)
        if self._sized:
            known = dict(zip(node.needs, values, strict=True))
            for name in self._sized:
                attributes[name] = map_nodes(attributes[name], lambda size: int(known[size]))
        for name, plan in self.bodies.items():
            attributes[name] = partial(_run_body, plan, run._replace(timings=None))
        # Sizes travel as Python integers.
        operands = [np.asarray(value, INT64) if type(value) is int else value for value in values[: len(node.inputs)]]
        started = time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                value = node.op.kernel(self.xp, *operands, **attributes)
        except InputError as error:
            raise blamed(error, node.origin) from None
        if run.timings is not None:
            run.timings.extend(replace(info, seconds=time.perf_counter() - started) for info in self.explain()[:1])
        return (value,)

    def explain(self) -> list[StepInfo]:
        node = self.node
        if node.op in (RESULT, checked) or (holds_a_size(node) and not self._reads_arrays()):
            return []  # Bookkeeping, such as arithmetic on sizes.
        own = StepInfo(op_name(node), self.backend, (node.origin,) if node.origin else (), (op_name(node),))
        return [own, *(info for plan in self.bodies.values() for info in plan.explain())]

    def _reads_arrays(self) -> bool:
        return any(operand.shape for operand in self.node.inputs)

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        return 0 if is_view(node) else bytes_of(node, size_of)

    def scratch_bytes(self, size_of: SizeOf) -> int:
        return recurrence_bytes(self.node, size_of) if self.node.op is LOOP else 0

    def trim(self, most: int) -> int:
        kept = 0
        for plan in self.bodies.values():
            kept += plan.trim(most - kept)
        return kept

    @property
    def held_bytes(self) -> int:
        return sum(plan.held_bytes for plan in self.bodies.values())


def _run_body(plan: Plan, run: Run, *arguments: Array) -> list[Array]:
    if run.cancellation:
        run.cancellation.check()
    return plan.run(arguments, run)


class Backend:
    """Makes plans for one program on one device."""

    name = "numpy"
    xp: Any = np

    def __init__(self) -> None:
        self.constants = ConstantFolder()

    @property
    def memory(self) -> int:
        """The bytes that it holds between runs, besides its plans' own."""
        return self.constants.memory

    def plan(self, parameters: Sequence[Node], outputs: Sequence[Node], compilation: Compilation) -> Plan:
        """A plan that computes the outputs from values for the placeholders `parameters`."""
        with Budget(compilation.limits, compilation.check):
            outputs = self.optimise(outputs, compilation)
            steps = self.steps(outputs, compilation)
        needed = dict.fromkeys((*outputs, *(node for step in steps for node in step.reads)))
        constants = {node: self.hold(node) for node in needed if node.is_constant}
        keep_values = not compilation.options.share_node_value_matrices
        return Plan(parameters, outputs, constants, steps, copy=self.copy, keep_values=keep_values)

    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        return self.constants.fold(close_loops(clean_up(outputs)))

    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        computed = [node for node in in_order(outputs) if not node.is_constant and node.op is not PLACEHOLDER]
        return [self.array_step(node, compilation) for node in computed]

    def array_step(self, node: Node, compilation: Compilation) -> Step:
        return ArrayStep(node, "numpy", np, self.plan_bodies(node, compilation))

    def plan_bodies(self, node: Node, compilation: Compilation) -> dict[str, Plan]:
        bodies = {name: value for name, value in node.attributes.items() if isinstance(value, Body)}
        return {name: self.plan(body.parameters, body.outputs, compilation) for name, body in bodies.items()}

    def hold(self, constant: Node) -> Array:
        """A constant, as this back end's steps take it."""
        return constant.value

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def execute(self, plan: Plan, arguments: Sequence[Array], run: Run) -> list[Array]:
        """Run a whole request's plan: the place to move values to and from a device."""
        if any(map(is_on_device, arguments)):
            raise InputError(f"An input is on a GPU, but the program runs on {self.name}. Copy it to a numpy array.")
        return plan.run(arguments, run)
