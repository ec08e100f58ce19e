"""The `cpu` target. It prints each kernel as LLVM IR, and joins neighbouring kernels into one native call."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from graphmill_engine.compiler.attention import ATTEND
from graphmill_engine.compiler.cells import Cell
from graphmill_engine.compiler.control_steps import BranchStep, HostLoopStep, picks_of, reads_of
from graphmill_engine.compiler.forms import buffer_of, with_own_buffers
from graphmill_engine.compiler.loop_bodies import loop_body
from graphmill_engine.compiler.plan import Plan, Step
from graphmill_engine.compiler.products import CONTRACT, Multiplication, Product
from graphmill_engine.compiler.schedule import Schedule
from graphmill_engine.compiler.target import Compilation, CompiledTarget
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import RESULT
from graphmill_engine.core.control import BRANCH
from graphmill_engine.core.indexing import SCATTER, densify
from graphmill_engine.core.movement import fold
from graphmill_engine.core.node import BOOL, PLACEHOLDER, Node, nodes_in
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE, argreduce
from graphmill_engine.core.walk import in_order
from graphmill_engine.passes.branches import select_cheap_branches
from graphmill_engine.passes.constants import unfinished_folding
from graphmill_engine.passes.loops import LOOP
from graphmill_engine.support.machine import host_cores
from graphmill_engine.targets.cpu import jit, operations
from graphmill_engine.targets.cpu.alike import write_alike_once
from graphmill_engine.targets.cpu.attention import write_attention
from graphmill_engine.targets.cpu.block_products import QUANTISE_RUNS, use_block_products, write_quantising
from graphmill_engine.targets.cpu.forests import WALK_TREES, use_tree_walks, write_tree_walks
from graphmill_engine.targets.cpu.frame import Argument, Source
from graphmill_engine.targets.cpu.instructions import choose_multiplication
from graphmill_engine.targets.cpu.labels import Labelling, before_labels
from graphmill_engine.targets.cpu.lengths import RememberedSteps, work_on_lengths
from graphmill_engine.targets.cpu.line_kernels import LINE_WRITERS, use_line_kernels
from graphmill_engine.targets.cpu.loops import Iterations, NativeLoopStep, native_schedule
from graphmill_engine.targets.cpu.memory import Allocator
from graphmill_engine.targets.cpu.nests import write_nest
from graphmill_engine.targets.cpu.packing import pack_products
from graphmill_engine.targets.cpu.processor import Processor, host_processor
from graphmill_engine.targets.cpu.products import write_product
from graphmill_engine.targets.cpu.rows import Row, kernel_row, loop_rows
from graphmill_engine.targets.cpu.samples import loop_over_samples
from graphmill_engine.targets.cpu.segment import Segment
from graphmill_engine.targets.cpu.transposing import reading_axis, write_transposing
from graphmill_engine.targets.cpu.winograd import WINOGRAD_WRITERS, use_winograd

Needs = Callable[[Node], Sequence[Node]]
_OWN_WRITERS = {**WINOGRAD_WRITERS, QUANTISE_RUNS: write_quantising, WALK_TREES: write_tree_walks} | LINE_WRITERS


@dataclass
class NativeWork:
    """The rows that write a node, and what must be evaluated before them."""

    rows: list[Row]
    needs: Sequence[Node]
    own: set[Argument] = field(default_factory=set)
    """The arguments that a loop among the rows sets for itself."""


class CpuTarget(CompiledTarget):
    name = "cpu"
    own_ops = _OWN_WRITERS
    attends = True
    folds_later = True
    allocator = Allocator

    def __init__(self, threads: int | None, processor: Processor | None = None) -> None:
        super().__init__()
        self.threads, self.processor = threads or host_cores(), processor or host_processor()

    def prints(self, node: Node) -> bool:
        if not all(operations.has_dtype(part.dtype, self.processor) for part in (node, *node.inputs)):
            return False
        if node.op in (SCATTER, densify, fold):
            return node.dtype not in (BOOL, *operations.HALVES)
        if node.op in (matmul, convolution):
            return node.dtype.itemsize >= 4
        if node.op in (REDUCE, argreduce):
            return node.inputs[0].dtype not in operations.HALVES
        return not node.op.elementwise or operations.has_operation(node)

    def multiplication(self, product: Product) -> Multiplication:
        return choose_multiplication(product, self.processor)

    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        return super().optimise(select_cheap_branches(outputs, self.can_print), compilation)

    def restructure(self, outputs: Sequence[Node], compilation: Compilation) -> Sequence[Node]:
        return loop_over_samples(outputs, self.lower)

    def choose_algorithms(self, outputs: Sequence[Node]) -> Sequence[Node]:
        outputs = use_tree_walks(outputs)
        return use_line_kernels(use_block_products(use_winograd(outputs, self.processor), self.processor))

    def lay_out(self, outputs: Sequence[Node]) -> Sequence[Node]:
        return pack_products(outputs, self.processor)

    def native_work(self, schedule: Schedule, compilation: Compilation) -> dict[Node, NativeWork]:
        """The printed kernels and loops, by the node that they are for."""
        cells = [Cell(kernel, []) for node in schedule.order for kernel in schedule.kernels.get(node, ())]
        rows, found = iter(self._rows(cells, compilation)), {}
        for node in schedule.order:
            if kernels := schedule.kernels.get(node):
                found[node] = NativeWork([next(rows) for _ in kernels], schedule.needs(node))
            elif node.op is LOOP and (loop := self._native_loop(node, compilation)):
                found[node] = loop
        return found

    def _rows(self, cells: Sequence[Cell], compilation: Compilation) -> list[Row]:
        compilation.check()
        return list(map(kernel_row, cells, write_alike_once(cells, self._write, compilation.check)))

    def _write(self, cell: Cell) -> Source:
        kernel = cell.first
        if kernel.anchor is None:
            write = write_nest if reading_axis(kernel) is None else write_transposing
            return write(kernel, self.processor)
        if kernel.anchor.op is ATTEND:
            return write_attention(kernel, self.processor)
        if kernel.anchor.op is CONTRACT:
            return write_product(cell, self.processor)
        return _OWN_WRITERS[kernel.anchor.op](kernel, self.processor)

    def _native_loop(self, loop: Node, compilation: Compilation) -> NativeWork | None:
        """None if some part of the body needs the host. The loop then runs there, around a compiled body."""
        body = loop["body"]
        if not all(map(self.can_print, body.outputs)):
            return None
        outputs = with_own_buffers(self.constants.fold(body.outputs), self.has_kernel)
        schedule = self.schedule(outputs)
        if (cells := schedule.as_cells()) is None:
            return None
        rows = self._rows(cells, compilation)
        # The frame has a slot for each of the body's parameters, but no room for a size that is used as a number.
        numbers = [body.parameters[0], *(node for node in schedule.order if node.op is sizes.POLYNOMIAL)]
        for kind, subject in (argument for row in rows for argument in row.arguments):
            if (kind == "size" and subject not in body.parameters) or (kind == "buffer" and subject in numbers):
                return None
        rows, own = loop_rows(loop, outputs, rows)
        shapes = tuple(shape for row in rows for shape in (row.space, *row.writes.values()))
        return NativeWork(rows, [*loop.needs, *nodes_in(shapes)], own)

    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        numbers = before_labels(outputs)
        if numbers == list(outputs):
            return self._steps(outputs, compilation)
        steps = self._steps(numbers, compilation)
        if steps and type(steps[-1]) is Segment and list(steps[-1].writes) == numbers:
            return [*steps[:-1], Labelling(steps[-1], outputs)]
        return self._steps(outputs, compilation)

    def _steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        schedule = self.schedule(outputs)
        native, picks = self.native_work(schedule, compilation), picks_of(schedule.order)
        picked = {pick for nodes in picks.values() for pick in nodes}
        texts = [text for work in native.values() for row in work.rows for text in row.texts()]
        code = jit.load(texts, self.processor, compilation.check, unfinished_folding(outputs))

        def needs(node: Node) -> Sequence[Node]:
            if node in picks:
                return reads_of(node, picks[node])
            return native[node].needs if node in native else node.needs

        def host_step(node: Node) -> Step:
            if node in picks:
                return self._control_step(node, picks[node], outputs, compilation)
            return self.numpy_step(node, compilation)

        def steps_for(order: Sequence[Node], wanted: dict[Node, None]) -> list[Step]:
            """From the last step back, so that a segment knows which of its values are `wanted` afterwards."""
            steps: list[Step] = []
            for is_native, nodes in reversed(_stretches(order, native, needs)):
                made: list[Step]
                if is_native:
                    work, members = [native[node] for node in nodes if node in native], set(nodes)
                    made = [self._segment(work, [node for node in wanted if node in members], code, compilation)]
                else:
                    made = [host_step(node) for node in reversed(nodes) if node not in picked]
                wanted.update((node, None) for step in made for node in step.reads)
                steps += made
            return steps[::-1]

        order = in_order(outputs, needs=needs)
        computed = [node for node in order if not node.is_constant and node.op is not PLACEHOLDER]
        early, wanted = work_on_lengths(order, needs).intersection(computed), dict.fromkeys(outputs)
        steps = steps_for([node for node in computed if node not in early], wanted)
        if not early:
            return steps
        wanted.update(dict.fromkeys(nodes_in(tuple(node.shape for node in wanted))))
        results = [node for node in wanted if node in early]
        first = steps_for([node for node in computed if node in early], dict.fromkeys(results))
        return [RememberedSteps(first, results), *steps]

    def _control_step(self, call: Node, picks: list[Node], leaving: Sequence[Node], compilation: Compilation) -> Step:
        """For a conditional or a general loop."""

        def make_plan(parameters: Sequence[Node], outputs: Sequence[Node]) -> Plan:
            steps = self.steps(outputs, compilation)
            needed = (*outputs, *(node for step in steps for node in step.reads))
            constants = {node: node.value for node in needed if node.is_constant}
            keep_values = not compilation.options.share_node_value_matrices
            return Plan(parameters, outputs, constants, steps, copy=None, keep_values=keep_values)

        optimise = partial(self.optimise, compilation=compilation)
        if call.op is BRANCH:
            return BranchStep(call, picks, leaving, optimise, make_plan)
        body = loop_body(call, partial(select_cheap_branches, can_print=self.can_print, any_size=True), optimise)
        if call["varying"] or (found := native_schedule(self, body)) is None:
            return HostLoopStep(call, picks, leaving, body, make_plan)
        schedule, outputs, scalars = found
        rows = [row for work in self.native_work(schedule, compilation).values() for row in work.rows]
        loop = Iterations(body.own, outputs, rows)
        code = jit.load([text for row in loop.rows for text in row.texts()], self.processor, compilation.check)
        segment = self._segment([NativeWork(loop.rows, (), loop.own)], loop.writes, code, compilation)
        return NativeLoopStep(call, picks, leaving, body, loop, segment, scalars, make_plan)

    def _segment(
        self, work: Sequence[NativeWork], writes: Sequence[Node], code: dict[str, jit.Code], compilation: Compilation
    ) -> Segment:
        rows = [row for part in work for row in part.rows]
        own = {argument for part in work for argument in part.own}
        share = compilation.options.share_node_value_matrices
        return Segment(rows, writes, own, code, threads=self.threads, share=share, allocator=self.allocator)


def _stretches(order: Sequence[Node], native: Collection[Node], needs: Needs) -> list[tuple[bool, list[Node]]]:
    """The nodes in stretches, which are on the host and native (True) in turn.

    Each node joins the earliest stretch of its kind that has its needs, which makes as few native calls as possible.
    """
    numbers: defaultdict[Node, int] = defaultdict(int)
    members: defaultdict[int, list[Node]] = defaultdict(list)

    def is_native(number: int) -> bool:
        return number % 2 == 1

    for node in order:
        earliest = max((numbers[need] for need in needs(node)), default=0)
        # A loop's result or a reshape is only another name for memory, so it stays with what wrote that.
        is_alias = node.op is RESULT or buffer_of(node) is not node
        fits = is_native(earliest) == (node in native) or (is_alias and numbers[node.inputs[0]] == earliest)
        numbers[node] = earliest if fits else earliest + 1
        members[numbers[node]].append(node)
    return [(is_native(number), nodes) for number, nodes in sorted(members.items())]
