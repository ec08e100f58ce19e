"""The order of a plan's work: a lowered graph goes in, and its kernels come out among the nodes that have none."""

from collections.abc import Callable, Collection, Sequence

from graphmill_engine.compiler.cells import Cell, join_cells
from graphmill_engine.compiler.forms import buffer_of
from graphmill_engine.compiler.grouping import Fusion
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.plan import StepInfo
from graphmill_engine.compiler.views import VIEWS
from graphmill_engine.core.node import PLACEHOLDER, Node, Op, nodes_in
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.sizes import POLYNOMIAL
from graphmill_engine.core.walk import in_order


class Schedule:
    def __init__(self, outputs: Sequence[Node], has_kernel: Callable[[Node], bool], anchors: Collection[Op]) -> None:
        self.kernels = Fusion(outputs, has_kernel, anchors).kernels
        """For each node that kernels store, those kernels, in order."""
        self._needs = {node: needs_of(kernels) for node, kernels in self.kernels.items()}
        self.order = in_order(outputs, needs=self.needs)
        """The leaves, the stored nodes and those without a kernel, each after its needs."""

    def needs(self, node: Node) -> Sequence[Node]:
        """What must be evaluated before a node. What its kernels compute on the way is not among them."""
        return self._needs.get(node, node.needs)

    def as_cells(self) -> list[Cell] | None:
        """For a loop's body: its kernels, joined into cells. None if it needs the host for more than its sizes."""
        for node in self.order:
            is_free = node.is_constant or node.op in (PLACEHOLDER, POLYNOMIAL) or buffer_of(node) is not node
            if node not in self.kernels and not is_free:
                return None
        return join_cells([kernel for node in self.order for kernel in self.kernels.get(node, ())])


def needs_of(kernels: Sequence[Kernel]) -> list[Node]:
    """The buffers that the kernels read, and every size and check of the nodes in them."""
    found: list[Node] = []
    for kernel in kernels:
        found += [access.buffer for access in kernel.reads()]
        found += [need for node in kernel.nodes for need in node.needs[len(node.inputs) :]]
        found += [*kernel.atoms(), *nodes_in(kernel.shape)]
    return found


def describe(kernels: Sequence[Kernel], target: str) -> StepInfo:
    """The line of `explain` for kernels that run as one. It is named after their product or reduction, if any."""
    nodes = [node for kernel in kernels for node in reversed(kernel.nodes)]
    working = [node for node in nodes if node.op not in VIEWS] or nodes[-1:]
    names = {node: node.attributes.get("label", node.op.name) for node in working}
    main = next((node for node in working if node is kernels[0].anchor or node.op is REDUCE), working[-1])
    origins = tuple(dict.fromkeys(node.origin for node in working if node.origin))
    return StepInfo(names[main], target, origins, tuple(names[node] for node in working))
