"""A recurrence: the host walks through time, and every value stays on the card."""

from collections.abc import Sequence

from graphmill_engine.compiler.plan import Plan, Run, SizeOf, StepInfo
from graphmill_engine.core.node import Array, Node
from graphmill_engine.targets.cuda.context import current_context
from graphmill_engine.targets.cuda.steps import DeviceStep, Sizes, is_host_scalar, shape_of
from graphmill_engine.targets.numpy import recurrence_bytes

CELL_ROWS = 8
"""The fused cell reads the weights once for each sequence. With more sequences than this, cuBLAS is used."""


class RecurrenceStep(DeviceStep):
    """`body` computes one time step. `cell`, where there is one, does the same in a single kernel."""

    def __init__(self, node: Node, body: Plan, cell: Plan | None) -> None:
        super().__init__([node], [node])
        self._body, self._cell = body, cell

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        context, (node,) = current_context(), self.nodes
        delays, cut = node["delays"], 1 + len(node["delays"]) + node["stepped"]
        starts = context.host(values[node.inputs[0]]).tolist()
        by_time = [context.device(values[operand]) for operand in node.inputs[1:cut]]
        initials, blocks = by_time[: len(delays)], by_time[len(delays) :]
        captured = [values[operand] for operand in node.inputs[cut:]]
        stored = [context.empty(shape_of(shape, known), dtype) for dtype, shape in node["results"]]
        outer_targets = context.targets
        for step in range(starts.index(starts[-1])):
            if run.cancellation:
                run.cancellation.check()
            here, count = slice(starts[step], starts[step + 1]), starts[step + 1] - starts[step]
            states = [
                update[starts[step - delay] : starts[step - delay] + count] if step >= delay else initial[here]
                for update, initial, delay in zip(stored, initials, delays, strict=False)
            ]
            plan = self._cell if self._cell and count <= CELL_ROWS else self._body
            targets = [array[here] for array in stored]
            context.targets = {
                output: target
                for output, target in zip(plan.outputs, targets, strict=True)
                if not is_host_scalar(output)
            }
            found = plan.run([count, *states, *(block[here] for block in blocks), *captured], run)
            for target, value in zip(targets, found, strict=True):
                context.copy(target, context.device(value))
        context.targets = outer_targets
        return [stored]

    def explain(self) -> list[StepInfo]:
        return [*super().explain(), *(self._cell or self._body).explain()]

    def scratch_bytes(self, size_of: SizeOf) -> int:
        return recurrence_bytes(self.nodes[0], size_of)
