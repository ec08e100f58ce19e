"""Choosing the hand-written kernels that work along lines: sorts, running sums and pooling."""

from collections.abc import Callable, Sequence

from graphmill_engine.core.movement import SLICE
from graphmill_engine.core.node import Node, Op
from graphmill_engine.core.reductions import ARGSORT, REDUCE, cumulative_sum
from graphmill_engine.core.walk import rewrite
from graphmill_engine.targets.cpu.pooling import POOL, compiled_pooling, write_pooling
from graphmill_engine.targets.cpu.running_sums import (
    RUNNING_SUM,
    compiled_running_sum,
    without_flips,
    write_running_sum,
)
from graphmill_engine.targets.cpu.sorting import SORT, WORKSPACE, compiled_sort, write_sort, write_workspace

LINE_WRITERS = {SORT: write_sort, WORKSPACE: write_workspace, RUNNING_SUM: write_running_sum, POOL: write_pooling}
_RULES: dict[Op, Callable[[Node], Node | None]] = {
    ARGSORT: compiled_sort,
    cumulative_sum: compiled_running_sum,
    SLICE: without_flips,
    REDUCE: compiled_pooling,
}


def use_line_kernels(outputs: Sequence[Node]) -> list[Node]:
    """What is fixed is left to constant folding, and what is known to be empty to the host."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.op not in _RULES or node.fixed or 0 in node.shape or 0 in node.inputs[0].shape:
            return None
        return _RULES[node.op](node)

    return rewrite(outputs, rule)
