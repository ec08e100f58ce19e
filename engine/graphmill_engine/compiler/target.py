"""What a device's side of compiling looks like, and the stages that every compiled target goes through."""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphmill_engine.compiler.array_steps import ArrayStep
from graphmill_engine.compiler.attention import to_attention
from graphmill_engine.compiler.cells import mark_gates
from graphmill_engine.compiler.forms import buffer_of, to_fusable_forms, widen_narrow_floats, with_own_buffers
from graphmill_engine.compiler.grouping import is_bookkeeping, is_fusable
from graphmill_engine.compiler.plan import Plan, Run, Step
from graphmill_engine.compiler.products import Multiplication, Product, allow_rounding, to_contractions
from graphmill_engine.compiler.quantisation import skip_unused_bytes, work_on_levels
from graphmill_engine.compiler.schedule import Schedule
from graphmill_engine.core.calls import Body
from graphmill_engine.core.elementwise import primitives_of
from graphmill_engine.core.node import BFLOAT16, Array, Node, Op
from graphmill_engine.core.values import is_on_device
from graphmill_engine.passes.algebra import collapse_normalisations
from graphmill_engine.passes.constants import ConstantFolder
from graphmill_engine.passes.loops import close_loops
from graphmill_engine.passes.optimise import optimise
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


class Target(ABC):
    """Makes and runs the plans of one program on one device."""

    name: str

    def __init__(self) -> None:
        self.constants = ConstantFolder()
        self._body_plans: weakref.WeakValueDictionary[tuple[Body, Options], Plan] = weakref.WeakValueDictionary()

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

    @abstractmethod
    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        """The same outputs, with loops closed and constants folded, in the form that `steps` takes."""

    @abstractmethod
    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]: ...

    def numpy_step(self, node: Node, compilation: Compilation) -> Step:
        return ArrayStep(node, "numpy", np, self.plan_bodies(node, compilation))

    def plan_bodies(self, node: Node, compilation: Compilation) -> dict[str, Plan]:
        bodies = {name: value for name, value in node.attributes.items() if isinstance(value, Body)}
        return {name: self._plan_body(body, compilation) for name, body in bodies.items()}

    def _plan_body(self, body: Body, compilation: Compilation) -> Plan:
        """Plans for different outputs share it, since a body may be a whole decoder."""
        if (plan := self._body_plans.get(key := (body, compilation.options))) is None:
            plan = self._body_plans[key] = self.plan(body.parameters, body.outputs, compilation)
        return plan

    def hold(self, constant: Node) -> Array:
        """A constant, as this target's steps take it."""
        return constant.value

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def execute(self, plan: Plan, arguments: Sequence[Array], run: Run) -> list[Array]:
        """Run a whole request's plan: the place to move values to and from a device."""
        if any(map(is_on_device, arguments)):
            raise InputError(f"An input is on a GPU, but the program runs on {self.name}. Copy it to a numpy array.")
        return plan.run(arguments, run)


class CompiledTarget(Target):
    """One that prints kernels. It says what it can print and how it multiplies, and may add rewrites of its own."""

    own_ops: Collection[Op] = ()
    """Ops that its rewrites make, and for which it has hand-written kernels that take an epilogue."""
    folds_later = False
    """Whether `steps` finishes the folding of large constants, so as to do that while its kernels compile."""
    attends = False
    """Whether it has a kernel for attention."""

    @abstractmethod
    def prints(self, node: Node) -> bool:
        """Whether it has the types and the operation for a node. It is never asked about an op with a definition."""

    @abstractmethod
    def multiplication(self, product: Product) -> Multiplication:
        """The operand types that its instructions take for such a product."""

    def restructure(self, outputs: Sequence[Node], compilation: Compilation) -> Sequence[Node]:
        """Its rewrites of the whole graph, straight after the portable passes."""
        return outputs

    def choose_algorithms(self, outputs: Sequence[Node]) -> Sequence[Node]:
        """Its own ops in place of core ones, while convolutions are still whole."""
        return outputs

    def lay_out(self, outputs: Sequence[Node]) -> Sequence[Node]:
        """The contractions, with their operands arranged as its kernels read them."""
        return outputs

    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        outputs = optimise(outputs, compilation.check)
        if (on_levels := optimise(outputs, compilation.check, [work_on_levels])) != outputs:
            outputs = optimise(on_levels, compilation.check, [collapse_normalisations, skip_unused_bytes])
        if compilation.options.precision == "bfloat16":
            outputs = allow_rounding(outputs, BFLOAT16)
        outputs = self.restructure(outputs, compilation)
        outputs = self.constants.fold(close_loops(self.lower(outputs)), later=self.folds_later)
        # What no kernel writes is copied by the plan. What one does write must not be shared between outputs.
        written = [node for node in outputs if self.has_kernel(buffer_of(node))]
        owned = iter(with_own_buffers(written, self.has_kernel))
        return [next(owned) if self.has_kernel(buffer_of(node)) else node for node in outputs]

    def lower(self, outputs: Sequence[Node]) -> Sequence[Node]:
        """From core ops to those that fuse."""
        outputs = widen_narrow_floats(outputs)
        outputs = self.choose_algorithms(to_attention(outputs, self.can_print) if self.attends else outputs)
        outputs = to_contractions(outputs, self.can_print, self.multiplication)
        return self.lay_out(mark_gates(to_fusable_forms(outputs, self.can_print)))

    def can_print(self, node: Node) -> bool:
        if any(0 in part.shape for part in (node, *node.inputs)):
            return False
        return all(map(self.prints, primitives_of(node)))

    def has_kernel(self, node: Node) -> bool:
        """Whether a kernel computes this node of a lowered graph."""
        return (is_fusable(node) or node.op in self.own_ops) and not is_bookkeeping(node) and self.can_print(node)

    def schedule(self, outputs: Sequence[Node], has_kernel: Callable[[Node], bool] | None = None) -> Schedule:
        return Schedule(outputs, has_kernel or self.has_kernel, self.own_ops)
