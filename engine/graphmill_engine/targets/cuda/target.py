"""The `cuda` target: which step computes each node of a schedule, and how a request gets to the card and back."""

import threading
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from graphmill_engine.compiler.attention import ATTEND
from graphmill_engine.compiler.cells import Cell
from graphmill_engine.compiler.forms import buffer_of
from graphmill_engine.compiler.grouping import is_bookkeeping
from graphmill_engine.compiler.plan import Plan, Run, Step, holds_a_size
from graphmill_engine.compiler.products import Multiplication, Product
from graphmill_engine.compiler.target import Compilation, CompiledTarget
from graphmill_engine.core.generation import WRITE_ROWS
from graphmill_engine.core.indexing import SCATTER, densify
from graphmill_engine.core.movement import fold
from graphmill_engine.core.node import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, PLACEHOLDER, Array, Node
from graphmill_engine.core.values import is_on_device
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.loops import LOOP
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.attention import AttentionLauncher
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, has_elementwise
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.indexing import RequireStep, RunningSumStep, ScatterStep
from graphmill_engine.targets.cuda.launching import KernelStep, Launcher
from graphmill_engine.targets.cuda.nests import PointLauncher, RowLauncher
from graphmill_engine.targets.cuda.placement import (
    fits_a_card,
    host_nodes,
    with_scalars_on_the_card,
    without_collisions,
)
from graphmill_engine.targets.cuda.products import ProductLauncher
from graphmill_engine.targets.cuda.recurrence import RecurrenceStep
from graphmill_engine.targets.cuda.replay import Replayer
from graphmill_engine.targets.cuda.steps import CupyStep, DeviceStep, HostStep, ResultStep, ViewStep
from graphmill_engine.targets.cuda.streams import Mirrored, Stream, current_stream

_FAMILY_OF = {
    "reduce": "reduction",
    "argreduce": "reduction",
    "scatter": "scatter",
    "cumulative_sum": "scatter",
    "matmul": "product",
    "convolution": "convolution",
    "attention": "attention",
}
"""Every other generated kernel is in the family "elementwise"."""


class CudaTarget(CompiledTarget):
    name = "cuda"

    def __init__(self, card: Card, disabled: Collection[str] | None = None) -> None:
        super().__init__()
        self.card, self.xp = card, card.cupy
        self._disabled = card.disabled if disabled is None else disabled
        self.replayer = Replayer(card.verdicts, enabled="replay" not in self._disabled)
        self._has_bfloat16 = not {"bfloat16", "elementwise"} & set(self._disabled)
        self.attends = "attention" not in self._disabled
        self._held: weakref.WeakKeyDictionary[Node, Mirrored] = weakref.WeakKeyDictionary()
        self._holding = threading.Lock()

    @property
    def memory(self) -> int:
        return super().memory + self.replayer.memory

    def plan(self, parameters: Sequence[Node], outputs: Sequence[Node], compilation: Compilation) -> Plan:
        with self.card.current():
            plan = super().plan(parameters, outputs, compilation)
            entries = [entry for step in plan.steps if isinstance(step, DeviceStep) for entry in step.entries]
            self.card.compiler.load(entries, compilation.check)
            return plan

    def prints(self, node: Node) -> bool:
        if node.op is WRITE_ROWS:  # Its array kernel writes in place, and a kernel would get a new buffer.
            return False
        if not fits_a_card(node, self._has_bfloat16) or not self._enabled(node) or node.op in (densify, fold):
            return False
        if node.op is SCATTER:
            return bool(node["distinct"]) and node["combine"] == "replace"
        if node.op.name in ("matmul", "convolution"):
            return node.dtype.itemsize >= 4
        return not node.op.elementwise or has_elementwise(node.op.name, node.inputs[-1].dtype)

    def _enabled(self, node: Node) -> bool:
        return _FAMILY_OF.get(node.attributes.get("label", node.op.name), "elementwise") not in self._disabled

    def multiplication(self, product: Product) -> Multiplication:
        """The libraries take two operands of one type. Our own kernels read any types, and convert as they do."""
        if product.sums == FLOAT32:
            for narrow in (FLOAT16, BFLOAT16) if self._has_bfloat16 else (FLOAT16,):
                if product.left == product.right == narrow:
                    return Multiplication(narrow, narrow)
            if product.precision == FLOAT16 and product.has_weights:
                return Multiplication(FLOAT16, FLOAT16)
            if product.precision == BFLOAT16 and self._has_bfloat16 and self.card.has_modern_cores:
                return Multiplication(BFLOAT16, BFLOAT16)
        if product.sums.kind == "f":
            return Multiplication(product.sums, product.sums)
        left_bytes = product.left == INT8 or product.left_shifts
        right_bytes = product.right == INT8 or product.right_shifts
        if product.sums == INT32 and left_bytes and right_bytes:
            return Multiplication(INT8, INT8, group=4)
        return Multiplication(product.left, product.right)

    def restructure(self, outputs: Sequence[Node], compilation: Compilation) -> Sequence[Node]:
        return outputs if "elementwise" in self._disabled else without_collisions(outputs)

    def lay_out(self, outputs: Sequence[Node]) -> Sequence[Node]:
        return with_scalars_on_the_card(outputs)

    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        on_host = host_nodes(in_order(outputs), self._has_bfloat16)
        schedule = self.schedule(outputs, lambda node: node not in on_host and self.has_kernel(node))
        computed = [node for node in schedule.order if not node.is_constant and node.op is not PLACEHOLDER]
        cells = None if "recurrence" in self._disabled else schedule.as_cells()
        if cells and any(cell.followers for cell in cells):
            others = [self._step(node, on_host, compilation) for node in computed if node not in schedule.kernels]
            return [
                *(step for step in others if not isinstance(step, ViewStep)),
                *self._kernel_steps(cells, compilation),
                *(step for step in others if isinstance(step, ViewStep)),
            ]
        steps: list[Step] = []
        for node in computed:
            compilation.check()
            if kernels := schedule.kernels.get(node):
                steps += self._kernel_steps([Cell(kernel, []) for kernel in kernels], compilation)
            else:
                steps.append(self._step(node, on_host, compilation))
        return steps

    def _kernel_steps(self, cells: Sequence[Cell], compilation: Compilation) -> list[Step]:
        """One for each cell, but those that write parts of one buffer share a step."""
        groups: dict[Node, list[Launcher]] = {}
        for cell in cells:
            kernel, launcher = cell.first, self._launcher(cell, compilation)
            groups.setdefault(kernel.store.buffer, []).append(launcher)
        return [KernelStep(launchers) for launchers in groups.values()]

    def _launcher(self, cell: Cell, compilation: Compilation) -> Launcher:
        if cell.first.anchor is not None and cell.first.anchor.op is ATTEND:
            return AttentionLauncher(self.card, cell.first, compilation.options)
        if cell.first.anchor is not None:
            return ProductLauncher(self.card, cell, compilation.options)
        reduces = any(term.op == "reduce" for term in cell.first.terms)
        return (RowLauncher if reduces else PointLauncher)(self.card, cell.first)

    def _step(self, node: Node, on_host: set[Node], compilation: Compilation) -> Step:
        """For a node without a kernel."""
        name, card, deterministic = node.op.name, self.card, compilation.options.force_deterministic_algorithms
        if name in ("result", "result_size"):
            return ResultStep(node)
        if node in on_host or is_bookkeeping(node):  # Kernels bring sizes of their own.
            return HostStep(node, self.plan_bodies(node, compilation))
        if buffer_of(node) is not node:
            return ViewStep(node)
        if node.op is LOOP:
            return RecurrenceStep(node, self.plan_bodies(node, compilation)["body"])
        if self._enabled(node):
            if name == "scatter":
                return ScatterStep(card, node, host_indices=node.inputs[1] in on_host or node.inputs[1].is_constant)
            if name == "require":
                return RequireStep(card, node)
            if name == "cumulative_sum" and deterministic:
                return RunningSumStep(card, node)
        # CuPy does these with atomics or in a varying order, and can scatter little but sums of floats.
        unordered = name in ("scatter", "cumulative_sum") and deterministic
        if unordered or (name == "scatter" and (node["combine"] != "add" or node.dtype.kind != "f")):
            return HostStep(node, {})
        return CupyStep(node, card.cupy, self.plan_bodies(node, compilation))

    def hold(self, constant: Node) -> Array:
        """Weights go to the card once, for all of the program's plans."""
        if not constant.shape or constant.dtype not in C_TYPES:
            return constant.value
        with self._holding:
            if constant not in self._held:
                array = self.xp.empty(constant.shape, constant.dtype)
                array.set(np.ascontiguousarray(constant.value))
                self.xp.cuda.get_current_stream().synchronize()  # Other streams will read it.
                self._held[constant] = Mirrored(constant.value, array)
            return self._held[constant]

    def copy(self, array: Array) -> Array:
        """No step changes its operands, and a download is a copy. So only a caller's own CuPy array needs one."""
        stream = current_stream()
        on_card = isinstance(array, self.xp.ndarray) or (isinstance(array, Mirrored) and array.device is not None)
        if not (stream.on_device and on_card):
            return array
        source = stream.device(array)
        copy = stream.empty(source.shape, source.dtype)
        stream.copy(copy, source)
        return copy

    def execute(self, plan: Plan, arguments: Sequence[Array], run: Run) -> list[Array]:
        on_device = any(map(is_on_device, arguments))
        with self.card.stream() as stream, stream.running(on_device):
            if on_device:
                arguments = [self._admit(stream, *pair) for pair in zip(plan.parameters, arguments, strict=True)]
            return self.replayer.run(stream, plan, arguments, run)

    def _admit(self, stream: Stream, parameter: Node, value: Array) -> Array:
        if not is_on_device(value):
            return value
        if isinstance(value, self.xp.ndarray) and value.device.id != self.card.index:
            raise InputError(f"The program runs on cuda:{self.card.index}, but an input is on cuda:{value.device.id}.")
        array = self.xp.asarray(value, order="C")
        return array.get(stream.handle) if holds_a_size(parameter) else array
