"""Attention: the generated kernel, and cuDNN as a candidate where the operands may be float16 or bfloat16."""

import math
from functools import partial

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.plan import holds_a_size
from graphmill_engine.core.node import Array, Node
from graphmill_engine.support.errors import LimitError
from graphmill_engine.support.options import Options
from graphmill_engine.targets.cuda.attention_tiles import print_attention
from graphmill_engine.targets.cuda.blas import LARGEST_DIMENSION
from graphmill_engine.targets.cuda.candidates import Contest, Work, tolerance_of
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.dnn import Dnn
from graphmill_engine.targets.cuda.dnn_attention import DnnAttention
from graphmill_engine.targets.cuda.launching import Launcher, Printed, Values
from graphmill_engine.targets.cuda.steps import Sizes, shape_of
from graphmill_engine.targets.cuda.tiles import SIDE
from graphmill_engine.targets.cuda.trial_data import Recipe

_MANY_ROWS = 4
"""The queries of each thread, where there are enough to fill the card. Otherwise it has one."""


class _Generated:
    def __init__(self, card: Card, kernel: Kernel) -> None:
        self._card, self._kernel = card, kernel
        self._printed: dict[int, Printed] = {}

    def printed(self, thread_rows: int) -> Printed:
        if thread_rows not in self._printed:
            printer = print_attention(self._kernel, thread_rows)
            self._printed[thread_rows] = Printed(self._card, printer, [self._kernel], ["only_if_flagged"])
        return self._printed[thread_rows]

    def extent(self, known: Sizes) -> tuple[int, ...]:
        """The batch, the rows, the keys and the depth."""
        shape, (batch, rows, _, (key, depth)) = shape_of(self._kernel.shape, known), self._kernel.product_axes()
        return tuple(math.prod(shape[axis] for axis in axes) for axes in (batch, rows, [key], [depth]))

    def run(self, known: Sizes, values: Values, flag: Array = None) -> None:
        batch, rows, *_ = self.extent(known)
        is_many = rows > 2 * SIDE and batch * -(-rows // (_MANY_ROWS * SIDE)) >= self._card.processors
        thread_rows = _MANY_ROWS if is_many else 1
        if (blocks := batch * -(-rows // (thread_rows * SIDE))) > LARGEST_DIMENSION:
            raise LimitError(f"An attention of {batch * rows:,} queries is too large for a GPU.", "memory")
        self.printed(thread_rows).launch(values, known, (blocks,), int(flag is not None), scratch=flag)


class AttentionLauncher(Launcher):
    def __init__(self, card: Card, kernel: Kernel, options: Options) -> None:
        self.kernels, self._generated = [kernel], _Generated(card, kernel)
        self.entries = [self._generated.printed(1).entry]
        # cuDNN's turn includes the generated kernel at times, so only timing shows whether it did the work itself.
        may_try = Dnn in card.libraries and not options.force_deterministic_algorithms
        self._candidate = DnnAttention.of(card, kernel, self._generated.run) if may_try else None
        if self._candidate:
            output, dtype = kernel.store.buffer, self._candidate.dtype
            # Made-up masks would mostly leave rows empty, so the request's own are used.
            recipes: dict[Node, Recipe | None] = {x.buffer: None for x in kernel.reads() if not holds_a_size(x.buffer)}
            recipes |= {x.buffer: Recipe(seed) for seed, x in enumerate(kernel.operands, 1)}
            tolerance = max(tolerance_of(output.dtype), 2 * tolerance_of(dtype))
            work = Work(f"{dtype} attention", (self.entries[0].name, dtype), recipes, output, tolerance)
            self._contest = Contest(card, work, [self._candidate], deterministic=False)

    def scratch_bytes(self, known: Sizes) -> int:
        return self._candidate.starts(known)[-1] if self._candidate else 0

    def __call__(self, values: Values, known: Sizes) -> None:
        extent, plain = self._generated.extent(known), partial(self._generated.run, known)
        if self._candidate and all(extent):
            self._contest.run(values, known, extent, plain)
        elif extent[0] and extent[1]:
            plain(values)
