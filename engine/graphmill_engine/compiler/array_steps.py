"""A step that computes one node by its op's array kernel. `numpy` runs everything so, and the others the rest."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphmill_engine.compiler.plan import Plan, Run, SizeOf, Step, StepInfo, blamed, bytes_of, holds_a_size, trim_all
from graphmill_engine.core.calls import RESULT
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.footprint import is_view
from graphmill_engine.core.node import INT64, Array, Node, Type, map_nodes, nodes_in
from graphmill_engine.passes.loops import LOOP
from graphmill_engine.support.errors import InputError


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
        if type(value) in (str, bytes):  # For one element of an array of objects, numpy gives the object itself.
            value = np.array(value, node.dtype)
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
        return trim_all(self.bodies.values(), most)

    @property
    def held_bytes(self) -> int:
        return sum(plan.held_bytes for plan in self.bodies.values())


def _run_body(plan: Plan, run: Run, *arguments: Array) -> list[Array]:
    if run.cancellation:
        run.cancellation.check()
    return plan.run(arguments, run)
