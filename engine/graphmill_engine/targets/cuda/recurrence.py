"""A recurrence: the host walks through time, and every value stays on the card."""

from collections.abc import Sequence

from graphmill_engine.compiler.array_steps import recurrence_bytes
from graphmill_engine.compiler.forms import buffer_of
from graphmill_engine.compiler.plan import Plan, Run, SizeOf, StepInfo, holds_a_size
from graphmill_engine.core.node import Array, Node
from graphmill_engine.passes.loops import time_steps
from graphmill_engine.targets.cuda.steps import NodeStep, Sizes, shape_of
from graphmill_engine.targets.cuda.streams import current_stream


class RecurrenceStep(NodeStep):
    """`body` computes one time step."""

    def __init__(self, node: Node, body: Plan) -> None:
        super().__init__(node)
        self._body = body

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        stream, node, body = current_stream(), self.node, self._body
        boundaries, *operands = (values[operand] for operand in node.inputs)
        count = len(node["delays"]) + node["stepped"]
        by_time, captured = list(map(stream.device, operands[:count])), operands[count:]
        stored = [stream.empty(shape_of(shape, known), dtype) for dtype, shape in node["results"]]
        outer_places = stream.places
        for rows, arguments, places in time_steps(stream.host(boundaries), node["delays"], by_time, stored):
            offered = zip(map(buffer_of, body.outputs), places, strict=True)
            stream.places = {output: place for output, place in offered if not holds_a_size(output)}
            for place, value in zip(places, body.run([rows, *arguments, *captured], run), strict=True):
                stream.copy(place, stream.device(value))
        stream.places = outer_places
        return [stored]

    def explain(self) -> list[StepInfo]:
        return [*super().explain(), *self._body.explain()]

    def scratch_bytes(self, size_of: SizeOf) -> int:
        return recurrence_bytes(self.node, size_of)
