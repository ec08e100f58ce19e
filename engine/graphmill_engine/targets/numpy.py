"""The plain reference: each core op's own array kernel, one after another. The other targets are tested against it."""

from collections.abc import Sequence

from graphmill_engine.compiler.plan import Step
from graphmill_engine.compiler.target import Compilation, Target
from graphmill_engine.core.node import PLACEHOLDER, Node
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.cleanup import clean_up
from graphmill_engine.passes.loops import close_loops


class NumpyTarget(Target):
    name = "numpy"

    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        return self.constants.fold(close_loops(clean_up(outputs)))

    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        computed = [node for node in in_order(outputs) if not node.is_constant and node.op is not PLACEHOLDER]
        return [self.numpy_step(node, compilation) for node in computed]
