"""One generated kernel for a group of nodes: elementwise ops and views, around reductions or small products."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphmill_engine.compiler.plan import Run
from graphmill_engine.core import sizes
from graphmill_engine.core.node import Array, Node, Shape, nodes_in
from graphmill_engine.core.reductions import identity_of
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, HALF, literal, storage_type, stored
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.compiler import THREADS, Kernel
from graphmill_engine.targets.cuda.context import current_context
from graphmill_engine.targets.cuda.printer import Index, Printer, UnfusableError
from graphmill_engine.targets.cuda.steps import DeviceStep, Sizes, bad_index, shape_of

NARROW_LIMIT = 1 << 30
"""Below this many elements indices are 32-bit, whose divisions are several times faster."""
_MOST_PARAMETERS = 400
_PARTIAL_BYTES = 16
_PRODUCTS = ("matmul", "blas_product")
_REDUCTIONS = ("reduce", "argreduce")


class _Launch(NamedTuple):
    """How a kernel runs for some sizes. It is launched once for each of `settings`."""

    grid: tuple[int, ...]
    settings: Sequence[tuple[int, ...]]
    scratch_bytes: int = 0


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


class _FusedStep(DeviceStep):
    settings: tuple[str, ...] = ()
    """The kernel's last parameters, which `_launch` chooses."""

    def __init__(self, card: Card, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        super().__init__(nodes, outputs)
        self._card = card
        printer = self._printer = Printer(set(nodes))
        self._print(printer)
        self._parameters = [
            *(f"const {storage_type(node.dtype)}* __restrict__ {name}" for node, name in printer.arrays.items()),
            *(f"{storage_type(node.dtype)}* __restrict__ output{number}" for number, node in enumerate(self.writes)),
            "char* scratch",
            "bits64* errors",
            *(f"long long {name}" for name in (*printer.scalars.values(), *printer.checks.values(), *self.settings)),
        ]
        if len(self._parameters) > _MOST_PARAMETERS:
            raise UnfusableError
        self._shapes = {node.shape for node in (*nodes, *printer.arrays)}
        self._variants = {"int": self._kernel("int")}
        self.kernels = (self._variants["int"],)
        self._launches: dict[tuple[int, ...], tuple[Kernel, _Launch]] = {}

    @abstractmethod
    def _print(self, printer: Printer) -> None: ...

    @abstractmethod
    def _launch(self, known: Sizes) -> _Launch: ...

    def _kernel(self, index_type: str) -> Kernel:
        body = "\n".join([f"  typedef {index_type} index_t;", *self._printer.lines])
        return self._card.compiler.kernel(self._parameters, body)

    def _store(self, printer: Printer, node: Node, flat: str, index: Index, when: str = "") -> None:
        value = stored(printer.value(node, index), node.dtype)
        printer.line(f"{when and f'if ({when}) '}output{self.writes.index(node)}[{flat}] = {value};")

    def _prepare(self, known: Sizes) -> tuple[Kernel, _Launch]:
        largest = max(math.prod(max(size, 1) for size in shape_of(shape, known)) for shape in self._shapes)
        index_type = "int" if largest < NARROW_LIMIT else "long long"
        if index_type not in self._variants:
            self._variants[index_type] = self._kernel(index_type)
        self._card.compiler.load([self._variants[index_type]])
        return self._variants[index_type], self._launch(known)

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        context, printer, key = current_context(), self._printer, tuple(known.values())
        if (prepared := self._launches.get(key)) is None:
            if len(self._launches) >= 256:
                self._launches.clear()
            prepared = self._launches[key] = self._prepare(known)
        kernel, launch = prepared
        inputs = [context.device(values[node]) for node in printer.arrays]
        outputs = [context.empty(shape_of(node.shape, known), node.dtype, node) for node in self.writes]
        scratch = context.empty((launch.scratch_bytes,), np.dtype("uint8")) if launch.scratch_bytes else context.errors
        arguments = [array.data.ptr for array in (*inputs, *outputs, scratch, context.errors)]
        arguments += [known[node] for node in printer.scalars]
        arguments += [context.check_number(origin, partial(bad_index, origin)) for origin in printer.checks]
        for settings in launch.settings:
            context.launch(kernel, launch.grid, (*arguments, *settings))
        return outputs

    def _outputs_by_shape(self) -> dict[Shape, list[Node]]:
        groups: dict[Shape, list[Node]] = {}
        for node in self.writes:
            groups.setdefault(node.shape, []).append(node)
        return groups

    def _most_elements(self, known: Sizes) -> int:
        return max(math.prod(shape_of(node.shape, known)) for node in self.writes)


class _ElementwiseStep(_FusedStep):
    """A thread for each element."""

    def _print(self, printer: Printer) -> None:
        for shape, nodes in self._outputs_by_shape().items():
            start, stride = "(index_t)blockIdx.x * THREADS + threadIdx.x", "(index_t)gridDim.x * THREADS"
            with printer.scope(f"for (index_t item = {start}; item < {printer.count(shape)}; item += {stride})"):
                index = printer.unflatten("item", shape)
                for node in nodes:
                    self._store(printer, node, "item", index)

    def _launch(self, known: Sizes) -> _Launch:
        return _Launch((min(-(-self._most_elements(known) // THREADS), 64 * self._card.processors),), [()])


class _ProductStep(_FusedStep):
    """A team of threads for each element, which shares the sums of its products. This is a fused recurrent cell."""

    settings = ("team_size",)

    def _print(self, printer: Printer) -> None:
        printer.line("const int team = team_size, width = THREADS / team, member = threadIdx.x / width;")
        for shape, nodes in self._outputs_by_shape().items():
            count = printer.count(shape)
            start, stride = "(index_t)blockIdx.x * width", "(index_t)gridDim.x * width"
            with printer.scope(f"for (index_t first = {start}; first < {count}; first += {stride})"):
                # A team past the end repeats the last element, since the whole block must reach each barrier.
                printer.line("const index_t wanted = first + threadIdx.x % width;")
                printer.line(f"const index_t item = wanted < {count} ? wanted : {count} - 1;")
                printer.team_depth = printer.depth
                index = printer.unflatten("item", shape)
                for node in nodes:
                    self._store(printer, node, "item", index, "member == 0 && item == wanted")

    def _launch(self, known: Sizes) -> _Launch:
        count = self._most_elements(known)
        # Teams are for filling the card. With 32 in each, a block still reads 8 adjacent columns of the weights.
        team = min(32, _power_of_two(self._card.processors * 2048 // max(count, 1)))
        return _Launch((min(-(-count * team // THREADS), 64 * self._card.processors),), [(team,)])


class _ReductionStep(_FusedStep):
    """A team of threads for each row: all that is reduced to one element.

    The reductions run in stages, such as a softmax's maximum and then its sum, and a last pass writes the outputs.
    When the rows are too few to fill the card they are cut into chunks. Then each stage is a launch of its own, its
    `phase`, and leaves a partial result for each chunk, which the later launches combine.
    """

    settings = ("team_size", "chunk_size", "phase")

    def __init__(self, card: Card, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._reductions = [node for node in nodes if node.op.name in _REDUCTIONS]
        forms = {(node.inputs[0].shape, node.attributes.get("axes") or (node["axis"],)) for node in self._reductions}
        if len(forms) > 1:
            raise UnfusableError
        ((self._shape, self._axes),) = forms
        self._kept = tuple(size for axis, size in enumerate(self._shape) if axis not in self._axes)
        self._gone = tuple(self._shape[axis] for axis in self._axes)
        # Neighbouring threads should read neighbouring memory: along a row, or else across rows.
        self._along = max((axis for axis, size in enumerate(self._shape) if size != 1), default=0) in self._axes
        after: dict[Node, int] = {}
        self._stages: dict[int, list[Node]] = {}
        for node in nodes:
            after[node] = max((after.get(operand, 0) for operand in node.inputs), default=0)
            if node.op.name in _REDUCTIONS:
                self._stages.setdefault(after[node], []).append(node)
                after[node] += 1
        super().__init__(card, nodes, outputs)

    def _index(self, row: Index, within: Index) -> Index:
        kept, gone = iter(row), iter(within)
        return tuple(next(gone if axis in self._axes else kept) for axis in range(len(self._shape)))

    def _print(self, printer: Printer) -> None:
        member, lane = ("% team", "/ team") if self._along else ("/ width", "% width")
        for line in (
            f"const int team = team_size, width = THREADS / team, stride = {'1' if self._along else 'width'};",
            f"const int member = threadIdx.x {member}, chunk = blockIdx.y, chunks = gridDim.y;",
            f"const index_t rows = {printer.count(self._kept)}, length = {printer.count(self._gone)};",
            f"const index_t wanted = (index_t)blockIdx.x * width + threadIdx.x {lane};",
            # A team past the end repeats the last row, since the whole block must reach each barrier.
            "const index_t row = wanted < rows ? wanted : rows - 1;",
            "const index_t start = chunk * (index_t)chunk_size;",
            "const index_t end = start + (index_t)chunk_size < length ? start + (index_t)chunk_size : length;",
        ):
            printer.line(line)
        row = printer.unflatten("row", self._kept)
        for stage in sorted(self._stages):
            self._print_stage(printer, stage, row)
        printer.line("if (row != wanted) return;")
        by_row = [node for node in self.writes if sizes.product(node.shape) == sizes.product(self._kept)]
        with printer.scope("if (member == 0 && chunk == 0)"):
            for node in by_row:
                self._store(printer, node, "row", printer.unflatten("row", node.shape))
        if whole := [node for node in self.writes if node not in by_row]:
            if any(sizes.product(node.shape) != sizes.product(self._shape) for node in whole):
                raise UnfusableError
            printer.line("#pragma unroll 4")
            with printer.scope("for (index_t item = start + member; item < end; item += team)"):
                index = self._index(row, printer.unflatten("item", self._gone))
                flat = printer.flatten(index, self._shape)
                for node in whole:
                    own = index if node.shape == self._shape else printer.unflatten(flat, node.shape)
                    self._store(printer, node, flat, own)

    def _print_stage(self, printer: Printer, stage: int, row: Index) -> None:
        nodes = self._stages[stage]
        kinds, ways, starts = zip(*map(_accumulator, nodes), strict=True)
        totals = [printer.variable(kind, start) for kind, start in zip(kinds, starts, strict=True)]
        partials = [
            f"(({kind}*)(scratch + {self._reductions.index(node) * _PARTIAL_BYTES}LL * rows * chunks) + row * chunks)"
            for node, kind in zip(nodes, kinds, strict=True)
        ]
        with printer.scope(f"if (chunks == 1 || phase == {stage})"):
            printer.line("#pragma unroll 8")
            with printer.scope("for (index_t item = start + member; item < end; item += team)"):
                index = self._index(row, printer.unflatten("item", self._gone))
                for node, kind, way, total in zip(nodes, kinds, ways, totals, strict=True):
                    value = printer.value(node.inputs[0], index)
                    term = f"{kind}{{{value}, item}}" if node.op.name == "argreduce" else f"({kind}){value}"
                    printer.line(f"{total} = {way}::of({total}, {term});")
        with printer.scope("else for (int part = member; part < chunks; part += team)"):
            for way, total, partial_results in zip(ways, totals, partials, strict=True):
                printer.line(f"{total} = {way}::of({total}, {partial_results}[part]);")
        for way, total in zip(ways, totals, strict=True):
            printer.line(f"{total} = combine<{way}>({total}, member, team, stride);")
        with printer.scope(f"if (chunks > 1 && phase == {stage})"):
            for total, partial_results in zip(totals, partials, strict=True):
                printer.line(f"if (member == 0 && row == wanted) {partial_results}[chunk] = {total};")
            printer.line("return;")
        for node, total in zip(nodes, totals, strict=True):
            found = f"{total}.place" if node.op.name == "argreduce" else f"({C_TYPES[node.dtype]}){total}"
            found = f"from_half(to_half({found}))" if node.dtype == HALF else found
            name = printer.variable(f"const {C_TYPES[node.dtype]}", found)
            printer.reduced[node] = self._index(row, ("0",) * len(self._axes)), name

    def _launch(self, known: Sizes) -> _Launch:
        rows, length = (math.prod(shape_of(shape, known)) for shape in (self._kept, self._gone))
        if self._along:
            team = 1 if length <= 32 else min(THREADS, _power_of_two(length // 4))
        else:  # A warp reads across 32 rows, where there are that many.
            team = min(max(8, _power_of_two(THREADS // max(rows, 1))), _power_of_two(length // 8))
        blocks = -(-rows * team // THREADS)
        # Chunks also keep each thread's running sum short, and so its rounding error small.
        wanted = max(8 * self._card.processors // max(blocks, 1), length // (team * 4096))
        chunks = max(1, min(wanted, length // (team * 32), 1024))
        chunk_size = -(-length // (chunks * team)) * team
        if chunks == 1:
            return _Launch((blocks, 1), [(team, chunk_size, -1)])
        phases = [(team, chunk_size, phase) for phase in (*sorted(self._stages), -1)]
        return _Launch((blocks, chunks), phases, len(self._reductions) * _PARTIAL_BYTES * rows * chunks)


def _accumulator(node: Node) -> tuple[str, str, str]:
    """A reduction's running value: its C type, how two are combined, and what it starts as."""
    dtype, kind = node.inputs[0].dtype, node["kind"]
    if node.op.name == "argreduce":
        best = f"Best<{C_TYPES[dtype]}>"
        return best, "Arg<true>" if kind == "max" else "Arg<false>", best + "{0, -1}"
    wraps = dtype.kind != "f" and kind in ("sum", "prod")
    return "bits64" if wraps else C_TYPES[dtype], kind.capitalize(), literal(identity_of(kind, dtype), dtype)


def fuse(card: Card, nodes: Sequence[Node], outputs: Sequence[Node]) -> DeviceStep:
    """One step for these nodes, each given after its operands. Raises UnfusableError if they make no one kernel."""
    if any(size in nodes for node in nodes for size in nodes_in((node.shape, *node.attributes.values()))):
        raise UnfusableError
    names = {node.op.name for node in nodes}
    kind = (
        _ReductionStep if names.intersection(_REDUCTIONS) else _ProductStep if names.intersection(_PRODUCTS) else None
    )
    return (kind or _ElementwiseStep)(card, nodes, outputs)
