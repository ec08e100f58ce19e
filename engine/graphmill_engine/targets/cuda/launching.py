"""From printed lines to a launch: the function around them, its arguments, and the step that launches kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.plan import Run, SizeOf, StepInfo, holds_a_size
from graphmill_engine.compiler.schedule import describe, needs_of
from graphmill_engine.core.node import Array, Node, nodes_in
from graphmill_engine.targets.cuda.c_scalars import storage_type
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.nvrtc import Entry
from graphmill_engine.targets.cuda.printer import Printer
from graphmill_engine.targets.cuda.steps import DeviceStep, Sizes, bad_index, shape_of
from graphmill_engine.targets.cuda.streams import current_stream

NARROW_LIMIT = 1 << 30
"""Below this many elements indices are 32-bit, whose divisions are several times faster."""
Values = Mapping[Node, Array]


class Printed:
    """A printer's lines as a function. After its buffers and sizes it takes `scratch`, then the named `settings`."""

    def __init__(self, card: Card, printer: Printer, kernels: Sequence[Kernel], settings: Sequence[str] = ()) -> None:
        self._card, self._printer, self._settings = card, printer, settings
        nodes = [*printer.buffers, *(node for kernel in kernels for node in kernel.nodes)]
        self._shapes = {*(node.shape for node in nodes), *(kernel.outer for kernel in kernels)}
        self._shapes |= {kernel.inner for kernel in kernels}
        self.entry = self._entry("int")
        self._wide: Entry | None = None

    def _entry(self, index_type: str) -> Entry:
        printer = self._printer
        parameters = [
            f"{storage_type(node.dtype)}* {name}"
            if node in printer.written
            else f"const {storage_type(node.dtype)}* __restrict__ {name}"
            for node, name in printer.buffers.items()
        ]
        numbers = (*printer.scalars.values(), *printer.checks.values(), *self._settings)
        parameters += ["char* scratch", "bits64* errors", *(f"long long {name}" for name in numbers)]
        return self._card.compiler.entry(parameters, "\n".join([f"  typedef {index_type} index_t;", *printer.lines]))

    def launch(
        self, values: Values, known: Sizes, grid: tuple[int, ...], *settings: int, scratch: Array = None
    ) -> None:
        stream, printer, entry = current_stream(), self._printer, self.entry
        if max(math.prod(filter(None, shape_of(shape, known))) for shape in self._shapes) >= NARROW_LIMIT:
            entry = self._wide = self._wide or self._entry("long long")
        self._card.compiler.load([entry])
        arrays = [
            *(stream.device(values[node]) for node in printer.buffers),
            stream.errors if scratch is None else scratch,
        ]
        arguments = [array.data.ptr for array in (*arrays, stream.errors)]
        arguments += [int(values[node]) for node in printer.scalars]
        arguments += [stream.check_number(origin, partial(bad_index, origin)) for origin in printer.checks]
        stream.launch(entry, grid, (*arguments, *settings))


class Launcher(ABC):
    """Runs a kernel, or a cell of them, on buffers that exist already."""

    kernels: Sequence[Kernel]
    entries: Sequence[Entry]
    """Those that it is likely to launch, which are compiled with the plan. Others are when they are first needed."""
    needs: Sequence[Node] = ()
    """Constants and sizes that it reads, besides those of its kernels."""

    @abstractmethod
    def __call__(self, values: Values, known: Sizes) -> None: ...

    def scratch_bytes(self, known: Sizes) -> int:
        return 0


class KernelStep(DeviceStep):
    """Allocates the buffers that some kernels write, and launches those in order."""

    def __init__(self, launchers: Sequence[Launcher]) -> None:
        self._launchers = launchers
        kernels = [kernel for launcher in launchers for kernel in launcher.kernels]
        written = list(dict.fromkeys(kernel.store.buffer for kernel in kernels))
        needs = [*needs_of(kernels), *(node for launcher in launchers for node in launcher.needs)]
        super().__init__([*needs, *nodes_in(tuple(node.shape for node in (*needs, *written)))], written)
        self.entries = [entry for launcher in launchers for entry in launcher.entries]

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        stream = current_stream()
        for node in self.writes:
            values[node] = stream.empty(shape_of(node.shape, known), node.dtype, node)
        for launcher in self._launchers:
            launcher(values, known)
        return [values[node] for node in self.writes]

    def explain(self) -> list[StepInfo]:
        return [describe([kernel for launcher in self._launchers for kernel in launcher.kernels], "cuda")]

    def scratch_bytes(self, size_of: SizeOf) -> int:
        known = {node: size_of(node) for node in self.reads if holds_a_size(node)}
        return max(launcher.scratch_bytes(known) for launcher in self._launchers)
