"""Plans for a card: which step computes each node, and how a request gets to the card and back."""

import threading
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from graphmill_engine.compiler.grouping import Fusion
from graphmill_engine.compiler.plan import Plan, Run, Step
from graphmill_engine.core.node import PLACEHOLDER, Array, Node
from graphmill_engine.core.values import is_on_device
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.loops import LOOP, close_loops
from graphmill_engine.passes.optimise import optimise
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.context import Context, Mirrored, current_context
from graphmill_engine.targets.cuda.fused import fuse
from graphmill_engine.targets.cuda.indexing import RequireStep, RunningSumStep, ScatterStep
from graphmill_engine.targets.cuda.placement import fits_a_card, host_nodes, to_card_forms
from graphmill_engine.targets.cuda.printer import UnfusableError, can_print
from graphmill_engine.targets.cuda.products import BLAS_PRODUCT, TILED_CONVOLUTION, ConvolutionStep, ProductStep
from graphmill_engine.targets.cuda.recurrence import RecurrenceStep
from graphmill_engine.targets.cuda.replay import Replayer
from graphmill_engine.targets.cuda.steps import CupyStep, DeviceStep, HostStep, ResultStep, ViewStep, is_host_scalar
from graphmill_engine.targets.numpy import Backend, Compilation

_FAMILY_OF = {
    "reduce": "reduction",
    "argreduce": "reduction",
    "scatter": "scatter",
    "cumulative_sum": "scatter",
    "matmul": "product",
    "convolution": "convolution",
}
"""Every other generated kernel is in the family "elementwise"."""
_MOST_CELL_NODES = 160


def _is_leaf(node: Node) -> bool:
    return node.is_constant or node.op is PLACEHOLDER


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, card: Card, disabled: Collection[str] | None = None) -> None:
        super().__init__()
        self.card, self.xp = card, card.cupy
        self._disabled = card.disabled if disabled is None else disabled
        self._replayer = Replayer(enabled="replay" not in self._disabled)
        self._held: weakref.WeakKeyDictionary[Node, Mirrored] = weakref.WeakKeyDictionary()
        self._holding = threading.Lock()

    @property
    def memory(self) -> int:
        return super().memory + self._replayer.memory

    def plan(self, parameters: Sequence[Node], outputs: Sequence[Node], compilation: Compilation) -> Plan:
        with self.card.current():
            return self._loaded(super().plan(parameters, outputs, compilation), compilation)

    def _loaded(self, plan: Plan, compilation: Compilation) -> Plan:
        kernels = [kernel for step in plan.steps if isinstance(step, DeviceStep) for kernel in step.kernels]
        self.card.compiler.load(kernels, compilation.check)
        return plan

    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        outputs = self.constants.fold(close_loops(optimise(outputs, compilation.check)))
        return to_card_forms(outputs, self._disabled)

    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        order = in_order(outputs)
        on_host, place = host_nodes(order), {node: number for number, node in enumerate(order)}
        fusion = Fusion(outputs, lambda node: node not in on_host and self._generates(node))
        wanted, steps = set(outputs), []
        for node in reversed(order):
            if node in wanted and not _is_leaf(node):
                compilation.check()
                members = {member for kernel in fusion.kernels.get(node, ()) for member in kernel.nodes} - on_host
                steps.append(self._step(node, sorted(members, key=place.__getitem__), on_host, compilation))
                wanted.update(steps[-1].reads)
        return steps[::-1]

    def _generates(self, node: Node) -> bool:
        return fits_a_card(node) and can_print(node) and self._enabled(node)

    def _enabled(self, node: Node) -> bool:
        return _FAMILY_OF.get(node.op.name, "elementwise") not in self._disabled

    def _step(self, node: Node, group: Sequence[Node], on_host: set[Node], compilation: Compilation) -> Step:
        name, card, options = node.op.name, self.card, compilation.options
        if name in ("result", "result_size"):
            return ResultStep(node)
        if node in on_host:
            return HostStep(node, self.plan_bodies(node, compilation))
        if len(group) > 1:
            with suppress(UnfusableError):
                return fuse(card, group, [node])
        if name in ("reshape", "checked"):
            return ViewStep(node)
        if node.op is LOOP:
            body = self.plan_bodies(node, compilation)["body"]
            return RecurrenceStep(node, body, self._cell(body, compilation))
        if node.op is BLAS_PRODUCT:
            return ProductStep(node, options.allow_tf32)
        if node.op is TILED_CONVOLUTION:
            return ConvolutionStep(card, node)
        if self._generates(node):
            return fuse(card, [node], [node])
        if self._enabled(node):
            if name == "scatter":
                return ScatterStep(card, node, host_indices=node.inputs[1] in on_host or node.inputs[1].is_constant)
            if name == "require":
                return RequireStep(card, node)
            if name == "cumulative_sum" and options.force_deterministic_algorithms:
                return RunningSumStep(card, node)
        # CuPy does these with atomics or in a varying order, and can scatter little but sums of floats.
        unordered = name in ("scatter", "cumulative_sum") and options.force_deterministic_algorithms
        if unordered or (name == "scatter" and (node["combine"] != "add" or node.dtype.kind != "f")):
            return HostStep(node, {})
        return CupyStep(node, card.cupy, self.plan_bodies(node, compilation))

    def _cell(self, body: Plan, compilation: Compilation) -> Plan | None:
        """A loop's body as one kernel, in which each thread computes the columns of the products that it needs."""
        order = [node for node in in_order(body.outputs) if not _is_leaf(node)]
        on_host = host_nodes(in_order(body.outputs))
        nodes = [node for node in order if node not in on_host]
        outputs = [node for node in dict.fromkeys(body.outputs) if node in nodes]
        fits = all(self._generates(node) and node.op.name not in ("reduce", "argreduce") for node in nodes)
        if "recurrence" in self._disabled or not fits or not outputs or len(nodes) > _MOST_CELL_NODES:
            return None
        steps: list[Step] = [HostStep(node, {}) for node in order if node in on_host]
        if not all(is_host_scalar(node) and not set(node.needs) & set(nodes) for node in order if node in on_host):
            return None
        try:
            steps.append(fuse(self.card, nodes, outputs))
        except UnfusableError:
            return None
        needed = (*body.outputs, *(node for step in steps for node in step.reads))
        constants = {node: self.hold(node) for node in needed if node.is_constant}
        return self._loaded(Plan(body.parameters, body.outputs, constants, steps, copy=self.copy), compilation)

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
        context = current_context()
        on_card = isinstance(array, self.xp.ndarray) or (isinstance(array, Mirrored) and array.device is not None)
        return context.device(array).copy() if context.on_device and on_card else array

    def execute(self, plan: Plan, arguments: Sequence[Array], run: Run) -> list[Array]:
        on_device = any(map(is_on_device, arguments))
        with self.card.context() as context, context.running(on_device):
            if not on_device:
                return self._replayer.run(context, plan, arguments, run)
            outputs = plan.run(
                [self._admit(context, *pair) for pair in zip(plan.parameters, arguments, strict=True)], run
            )
            outputs = [
                context.device(value) if node.dtype in C_TYPES else np.array(context.host(value))
                for node, value in zip(plan.outputs, outputs, strict=True)
            ]
            context.finish()
            return outputs

    def _admit(self, context: Context, parameter: Node, value: Array) -> Array:
        if not is_on_device(value):
            return value
        if isinstance(value, self.xp.ndarray) and value.device.id != self.card.index:
            raise InputError(f"The program runs on cuda:{self.card.index}, but an input is on cuda:{value.device.id}.")
        array = self.xp.asarray(value, order="C")
        return context.host(array) if is_host_scalar(parameter) else array
