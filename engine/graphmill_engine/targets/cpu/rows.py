"""The rows of a native table: one for each kernel, and two around the body of a recurrence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphmill_engine.compiler.cells import Cell
from graphmill_engine.compiler.forms import buffer_of
from graphmill_engine.compiler.plan import StepInfo
from graphmill_engine.compiler.schedule import describe
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import result
from graphmill_engine.core.generation import WRITE_ROWS
from graphmill_engine.core.node import Node, Shape, Size, as_node, as_size, map_nodes
from graphmill_engine.core.walk import substitute
from graphmill_engine.targets.cpu.frame import Argument, Header, KernelFunction, Source
from graphmill_engine.targets.cpu.ir import Value


@dataclass(frozen=True)
class Row:
    """`arguments` name the nodes whose buffers and values the code takes."""

    text: str
    arguments: Sequence[Argument]
    info: StepInfo | None
    writes: Mapping[Node, Shape] = field(default_factory=dict)
    """The buffers that it writes, with the largest shape that each takes."""
    space: Shape = ()
    """The points of its loops, over all the steps of a recurrence."""
    jump: int = 0

    def texts(self) -> list[str]:
        """Its own code, and all that this calls."""
        return [self.text, *(subject for kind, subject in self.arguments if kind == "code")]


def kernel_row(cell: Cell, source: Source) -> Row:
    stored = [kernel.store.buffer for kernel in cell.kernels]
    writes = {node: node.shape for node in stored if node.op is not WRITE_ROWS}
    arguments = list(map(_in_place, source.arguments))
    return Row(source.text, arguments, describe(cell.kernels, "cpu"), writes, cell.first.work)


def _in_place(argument: Argument) -> Argument:
    """A cache with new rows is in the memory of the cache itself."""
    is_written = argument.kind == "buffer" and argument.subject.op is WRITE_ROWS
    return Argument("buffer", argument.subject.inputs[0]) if is_written else argument


def loop_results(loop: Node) -> list[Node]:
    return [result(loop, index, dtype, shape) for index, (dtype, shape) in enumerate(loop["results"])]


def _write_control(loop: Node, outputs: Sequence[Node], *, entering: bool) -> Source:
    """`passes.loops.time_steps` as native code: it points the body's buffers at the next step's rows.

    It returns 1 to make the runner jump: past a loop without steps when `entering`, else back while there are more.
    """
    function, delays = KernelFunction(), loop["delays"]
    live, *parameters = loop["body"].parameters
    starts, *operands = loop.inputs
    results = loop_results(loop)
    step = function.word(0) if entering else function.field(function.frame, Header.STEP.value) + 1

    def start_of(index: Value) -> Value:
        return function.field(function.buffer(buffer_of(starts)), index)

    def block(whole: Node, first: Value) -> Value:
        return function.buffer(buffer_of(whole)) + first * function.size(
            sizes.product(whole.shape[1:]) * whole.dtype.itemsize
        )

    def assign(argument: Argument, value: Value) -> None:
        function.set_field(function.frame, function.slot(argument), value)

    first = start_of(step)
    finished = first.compare("eq", function.size(results[0].shape[0]))
    function.set_field(function.frame, Header.STEP.value, function.select(finished, 0, step))
    function.return_if(finished, int(entering))
    assign(Argument("size", live), start_of(step + 1) - first)
    for number in range(len(delays) + loop["stepped"]):
        address = block(operands[number], first)
        if number < len(delays):
            earlier = start_of(function.word(function.greatest(step - delays[number], 0)))
            address = function.select(step < delays[number], address, block(results[number], earlier))
        assign(Argument("buffer", parameters[number]), address)
    for output, whole in zip(outputs, results, strict=True):
        assign(Argument("buffer", buffer_of(output)), block(whole, first))
    return function.source(int(not entering))


def loop_rows(loop: Node, outputs: Sequence[Node], body: Sequence[Row]) -> tuple[list[Row], set[Argument]]:
    """A recurrence's rows, given its body's outputs and rows; and the arguments that the loop itself sets."""
    live, *parameters = loop["body"].parameters
    own = len(loop["delays"]) + loop["stepped"]
    captured = dict(zip(parameters[own:], loop.inputs[1 + own :], strict=True))
    results = loop_results(loop)
    moving = {Argument("buffer", node) for node in (*parameters[:own], *map(buffer_of, outputs))}

    def outer_shape(shape: Shape, rows: Size) -> Shape:
        replacements = captured | {live: as_node(rows)}
        return map_nodes(shape, lambda size: as_size(substitute([size], replacements)[0]))  # type: ignore[no-any-return]

    def outer_argument(argument: Argument) -> Argument:
        if argument.kind == "code" or argument.subject not in captured:
            return argument
        outer = captured[argument.subject]
        return Argument(argument.kind, buffer_of(outer) if argument.kind == "buffer" else outer)

    inner = [
        replace(
            row,
            arguments=[outer_argument(argument) for argument in row.arguments],
            writes={
                node: outer_shape(shape, loop["widest"])
                for node, shape in row.writes.items()
                if Argument("buffer", node) not in moving
            },
            space=outer_shape(row.space, results[0].shape[0]),
        )
        for row in body
    ]
    enter, advance = (_write_control(loop, outputs, entering=entering) for entering in (True, False))
    info = StepInfo("scan", "cpu", (loop.origin,), ("scan",)) if loop["delays"] else None
    # Naming what the body captures keeps it alive until the loop has ended.
    used = {argument for row in inner for argument in row.arguments}
    held = [argument for node in captured.values() if (argument := Argument("buffer", buffer_of(node))) in used]
    rows = [
        Row(enter.text, enter.arguments, info, {node: node.shape for node in results}, jump=len(inner) + 2),
        *inner,
        Row(advance.text, [*advance.arguments, *held], None, jump=-len(inner)),
    ]
    return rows, {*moving, Argument("size", live)}
