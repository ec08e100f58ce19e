"""Planning for the CPU: what is compiled, in which order, and where native runs begin and end."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from graphmill_engine.compiler.forms import CONTRACT, buffer_of, to_fusable_forms, with_own_buffers
from graphmill_engine.compiler.grouping import Fusion, is_bookkeeping, is_fusable
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.plan import Step
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import RESULT
from graphmill_engine.core.elementwise import CAST, cast, select
from graphmill_engine.core.indexing import SCATTER, densify
from graphmill_engine.core.movement import fold
from graphmill_engine.core.node import BOOL, FLOAT32, PLACEHOLDER, Node, nodes_in
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE, argreduce
from graphmill_engine.core.walk import in_order, rewrite
from graphmill_engine.passes.loops import LOOP, close_loops
from graphmill_engine.passes.optimise import optimise
from graphmill_engine.support.machine import host_cores
from graphmill_engine.targets.cpu import jit, operations
from graphmill_engine.targets.cpu.cells import join_cells
from graphmill_engine.targets.cpu.frame import Argument
from graphmill_engine.targets.cpu.lengths import RememberedSteps, work_on_lengths
from graphmill_engine.targets.cpu.memory import Allocator
from graphmill_engine.targets.cpu.nests import write_nest
from graphmill_engine.targets.cpu.packing import pack_products
from graphmill_engine.targets.cpu.products import write_product
from graphmill_engine.targets.cpu.rows import Row, kernel_row, loop_rows
from graphmill_engine.targets.cpu.samples import loop_over_samples
from graphmill_engine.targets.cpu.segment import Segment
from graphmill_engine.targets.cpu.target import Target, host_target
from graphmill_engine.targets.cpu.transposing import reading_axis, write_transposing
from graphmill_engine.targets.cpu.winograd import WINOGRAD_WRITERS, use_winograd
from graphmill_engine.targets.numpy import Backend, Compilation

_WRITERS = {CONTRACT: write_product, **WINOGRAD_WRITERS}
_WIDENED = (REDUCE, argreduce, convolution, matmul)


def is_compiled(node: Node) -> bool:
    """Whether the generators can handle a node's types and sizes."""
    if not all(operations.has_dtype(part.dtype) and 0 not in part.shape for part in (node, *node.inputs)):
        return False
    if node.op in (SCATTER, densify, fold) and node.dtype in (BOOL, operations.HALF):
        return False
    if node.op in _WIDENED and node.inputs[0].dtype == operations.HALF:
        return False
    return not node.op.elementwise or operations.has_operation(node)


def _widen_halves(node: Node, original: Node) -> Node | None:
    """Arithmetic on float16 is done in float32 and rounded after each op, as numpy does it."""
    computes = node.op in _WIDENED or (node.op.elementwise and node.op not in (CAST, select))
    if not computes or node.fixed or node.inputs[-1].dtype != operations.HALF:
        return None
    return cast(node.op(*(cast(x, FLOAT32) for x in node.inputs), **node.attributes), node.dtype)


def _is_written(node: Node) -> bool:
    return (is_fusable(node) or node.op in _WRITERS) and is_compiled(node) and not is_bookkeeping(node)


@dataclass
class _Native:
    """The rows that write some nodes, and what must be evaluated before them."""

    rows: list[Row]
    needs: list[Node]
    own: set[Argument] = field(default_factory=set)


class CpuBackend(Backend):
    name = "cpu"
    allocator = Allocator

    def __init__(self, threads: int | None, target: Target | None = None) -> None:
        super().__init__()
        self.threads, self.target = threads or host_cores(), target or host_target()

    def optimise(self, outputs: Sequence[Node], compilation: Compilation) -> list[Node]:
        outputs = self._lower(loop_over_samples(optimise(outputs, compilation.check), self._lower))
        outputs = self.constants.fold(close_loops(outputs))
        # What no kernel writes is copied by the plan; what one does must not be shared between outputs.
        written = [node for node in outputs if _is_written(buffer_of(node))]
        owned = iter(with_own_buffers(written, _is_written))
        return [next(owned) if _is_written(buffer_of(node)) else node for node in outputs]

    def _lower(self, outputs: Sequence[Node]) -> list[Node]:
        outputs = use_winograd(rewrite(outputs, _widen_halves), self.target)
        return pack_products(to_fusable_forms(outputs, is_compiled), self.target)

    def natives(self, outputs: Sequence[Node], compilation: Compilation) -> dict[Node, _Native]:
        """The compiled work, by the node that it is for."""
        fusion = Fusion(outputs, is_compiled, WINOGRAD_WRITERS)
        found = {}
        for node, kernels in fusion.kernels.items():
            compilation.check()
            found[node] = _Native([self._row(kernel) for kernel in kernels], _needs(kernels))
        for node in fusion.others:
            if node.op is LOOP and (native := self._native_loop(node, compilation)):
                found[node] = native
        return found

    def _row(self, kernel: Kernel, followers: Sequence[Kernel] = ()) -> Row:
        if followers:
            return kernel_row([kernel, *followers], write_product(kernel, self.target, followers))
        if kernel.anchor is not None:
            write = _WRITERS[kernel.anchor.op]
        else:
            write = write_nest if reading_axis(kernel) is None else write_transposing
        return kernel_row([kernel], write(kernel, self.target))

    def _native_loop(self, loop: Node, compilation: Compilation) -> _Native | None:
        """None if some part of the body needs the host; the loop then runs there, around a compiled body."""
        body = loop["body"]
        if not all(map(is_compiled, body.outputs)):
            return None
        outputs = with_own_buffers(self.constants.fold(body.outputs), _is_written)
        kernels = Fusion(outputs, is_compiled, WINOGRAD_WRITERS).kernels
        order = in_order(outputs, needs=lambda node: _needs(kernels[node]) if node in kernels else node.needs)
        for node in order:
            is_free = not node.needs or node.op in (PLACEHOLDER, sizes.POLYNOMIAL) or buffer_of(node) is not node
            if node not in kernels and not is_free:
                return None
        rows = []
        for cell in join_cells([kernel for node in order for kernel in kernels.get(node, ())]):
            compilation.check()
            rows.append(self._row(*cell))
        # The frame has a slot for each of the body's parameters, but no room for a size that is used as a number.
        numbers = [body.parameters[0], *(node for node in order if node.op is sizes.POLYNOMIAL)]
        for kind, subject in (argument for row in rows for argument in row.arguments):
            if (kind == "size" and subject not in body.parameters) or (kind == "buffer" and subject in numbers):
                return None
        rows, own = loop_rows(loop, outputs, rows)
        shapes = tuple(shape for row in rows for shape in (row.space, *row.writes.values()))
        return _Native(rows, [*loop.needs, *nodes_in(shapes)], own)

    def steps(self, outputs: Sequence[Node], compilation: Compilation) -> list[Step]:
        natives = self.natives(outputs, compilation)
        texts = [text for native in natives.values() for row in native.rows for text in row.texts()]
        code = jit.load(texts, self.target, compilation.check)

        def needs(node: Node) -> Sequence[Node]:
            return natives[node].needs if node in natives else node.needs

        def steps_for(order: Sequence[Node], wanted: dict[Node, None]) -> list[Step]:
            """From the last step back, so that a segment knows which of its values are needed afterwards."""
            steps: list[Step] = []
            for is_native, nodes in reversed(_stages(order, natives, needs)):
                made: list[Step]
                if is_native:
                    work, members = [natives[node] for node in nodes if node in natives], set(nodes)
                    made = [self._segment(work, [node for node in wanted if node in members], code, compilation)]
                else:
                    made = [self.array_step(node, compilation) for node in reversed(nodes)]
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

    def _segment(
        self, work: Sequence[_Native], writes: Sequence[Node], code: dict[str, jit.Code], compilation: Compilation
    ) -> Segment:
        rows = [row for native in work for row in native.rows]
        own = {argument for native in work for argument in native.own}
        share = compilation.options.share_node_value_matrices
        return Segment(rows, writes, own, code, threads=self.threads, share=share, allocator=self.allocator)


def _stages(
    order: Sequence[Node], natives: Collection[Node], needs: Callable[[Node], Sequence[Node]]
) -> list[tuple[bool, list[Node]]]:
    """The nodes as stretches of host work and of native work (True) in turn.

    Everything runs as early as it can, which makes as few native calls as possible.
    """
    stages: defaultdict[Node, int] = defaultdict(int)  # Even on the host.
    by_stage: defaultdict[int, list[Node]] = defaultdict(list)
    for node in order:
        stage = max((stages[need] for need in needs(node)), default=0)
        only_names = (node.op is RESULT or buffer_of(node) is not node) and stages[node.inputs[0]] == stage
        stages[node] = stage if only_names else stage + (stage % 2 != (node in natives))
        by_stage[stages[node]].append(node)
    return [(stage % 2 == 1, nodes) for stage, nodes in sorted(by_stage.items())]


def _needs(kernels: Sequence[Kernel]) -> list[Node]:
    """The buffers that the kernels read, and every size and check of the nodes in them."""
    found: list[Node] = []
    for kernel in kernels:
        found += [access.buffer for access in kernel.reads()]
        found += [need for node in kernel.nodes for need in node.needs[len(node.inputs) :]]
        found += [*kernel.atoms(), *nodes_in(kernel.shape)]
    return found
