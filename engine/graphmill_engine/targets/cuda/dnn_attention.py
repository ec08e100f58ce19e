"""cuDNN's attention as a candidate. It takes narrow floats, and scores that are only scaled and biased.

Small kernels round the operands into scratch memory, work out the bias, and apply the epilogue. cuDNN does not treat
a row that is wholly masked, or a NaN, as the reference does. So those kernels set a flag when they meet one, and the
generated kernel then does all of the work again.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate

from graphmill_engine.compiler.kernels import Kernel, Term
from graphmill_engine.compiler.operands import narrowest_type
from graphmill_engine.core.node import FLOAT32, UINT8, Array, DType
from graphmill_engine.targets.cuda.attention_tiles import score_terms
from graphmill_engine.targets.cuda.c_scalars import NARROW_FLOATS, literal, loaded, stored
from graphmill_engine.targets.cuda.candidates import Candidate, Way
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.dnn import Attention, Dnn
from graphmill_engine.targets.cuda.launching import Printed, Values
from graphmill_engine.targets.cuda.nests import each_item, grid_for, print_each_point
from graphmill_engine.targets.cuda.nvrtc import THREADS
from graphmill_engine.targets.cuda.printer import Point, Printer
from graphmill_engine.targets.cuda.steps import Sizes, shape_of
from graphmill_engine.targets.cuda.streams import current_stream

FEWEST_PLACES = 32
"""With fewer queries or keys, its six launches cannot win. A decoder would also have it build a graph for each step."""
_MASKED = -6e4
"""A score replaced by a number below this counts for nothing, and so does one that has it added."""
_LARGEST_BIAS = 1000
"""A row whose greatest bias is further than this from 0 has lost digits of its scores to rounding."""
_ALIGNMENT = 256
_SET_FLAG = "*(int*)scratch = 1;"
Fallback = Callable[[Sizes, Values, Array], None]


def _scale_of(terms: Sequence[Term], number: int) -> float | None:
    """The positive factor by which a term grows with the score; 0 if it does not use that, and None if it curves."""
    scales: list[float | None] = []
    for term in terms[: number + 1]:
        operands = [scales[operand] for operand in term.operands]
        moving = [place for place, scale in enumerate(operands) if scale != 0]
        if term.op == "score" or not moving:
            scales.append(float(term.op == "score"))
        elif len(moving) > 1 or (scale := operands[moving[0]]) is None:
            scales.append(None)
        else:
            others = [terms[operand] for place, operand in enumerate(term.operands) if place != moving[0]]
            factor = _factor(term, moving[0], others)
            scales.append(factor and factor * scale)
    return scales[number]


def _factor(term: Term, place: int, others: Sequence[Term]) -> float | None:
    """For a term whose operand at `place` alone follows from the score."""
    number = others[-1].detail if others and others[-1].op == "literal" else math.nan
    is_kept = term.op == "add" or (term.op == "subtract" and place == 0)
    if is_kept or (term.op == "cast" and term.dtype in (FLOAT32, *NARROW_FLOATS)):
        return 1
    if term.op == "select" and place > 0 and number <= _MASKED:
        return 1
    if 0 < number < math.inf and (term.op == "multiply" or (term.op == "divide" and place == 0)):
        return float(number if term.op == "multiply" else 1 / number)
    return None


class DnnAttention(Candidate):
    name, library = "cuDNN's attention", Dnn

    @classmethod
    def of(cls, card: Card, kernel: Kernel, fallback: Fallback) -> "DnnAttention | None":
        """None unless the model or the options allow the rounding, and the card and cuDNN can take the work."""
        assert kernel.anchor is not None
        types = {narrowest_type(operand) for operand in kernel.anchor.inputs[:3]}
        dtype = types.pop() if len(types) == 1 and types <= NARROW_FLOATS.keys() else kernel.anchor["precision"]
        scale, depth, columns = _scale_of(kernel.terms, score_terms(kernel)[1]), kernel.inner[-1], kernel.outer[-1]
        if dtype not in NARROW_FLOATS or not scale or not card.has_modern_cores or depth % 8 != 0 or columns % 8 != 0:
            return None
        return cls(card, kernel, dtype, scale, fallback)

    def __init__(self, card: Card, kernel: Kernel, dtype: DType, scale: float, fallback: Fallback) -> None:
        self._card, self._kernel, self.dtype, self._scale, self._fallback = card, kernel, dtype, scale, fallback
        batch, rows, column, (key, depth) = kernel.product_axes()
        modified = score_terms(kernel)[1]
        self._has_bias = any(term.op in ("add", "subtract", "select") for term in _leading_to(kernel, modified))
        used = {axis for term in _leading_to(kernel, modified) for x in term.indices() for axis, _ in x.steps}
        # cuDNN's heads are the axes of the batch that share a bias.
        self._batch, self._heads = [x for x in batch if x in used], [x for x in batch if x not in used]
        self._rows, self._key, self._bias_rows = rows, key, rows if used.intersection(rows) else []
        whole = [*self._batch, *self._heads]
        self._arrays = [[*whole, *matrix] for matrix in ([*rows, depth], [key, depth], [key, column], [*rows, column])]
        """The axes of the queries, the keys, the values and the result, in scratch memory."""

    def _count(self, axes: Sequence[int], known: Sizes) -> int:
        return math.prod(shape_of([self._kernel.shape[axis] for axis in axes], known))

    def starts(self, known: Sizes) -> list[int]:
        """Where each array starts in scratch memory, after the flag. The bias is last, and then comes the end."""
        sizes = [self._count(axes, known) * self.dtype.itemsize for axes in self._arrays]
        sizes.append(self._has_bias * self._count([*self._batch, *self._bias_rows, self._key], known) * 4)
        return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=_ALIGNMENT))

    def way(self, known: Sizes) -> Way | None:
        parts = self._batch, self._heads, self._rows, [self._key], self._arrays[0][-1:], self._arrays[2][-1:]
        bias_rows = self._count(self._bias_rows, known) * self._has_bias
        problem = Attention(self.dtype, self._scale, bias_rows, *(self._count(axes, known) for axes in parts))
        if min(problem.queries, problem.keys) < FEWEST_PLACES:
            return None
        return partial(self._run, problem, self.starts(known), known)

    def _run(self, problem: Attention, starts: Sequence[int], known: Sizes, values: Values) -> None:
        stream = current_stream()
        library = stream.library(Dnn)
        built = library.attention(problem)
        scratch, workspace = (stream.empty((size,), UINT8) for size in (starts[-1], built.workspace_bytes))

        def launch(printed: Printed, threads: int, start: int) -> None:
            printed.launch(values, known, grid_for(self._card, threads), start, scratch=scratch)

        for printed, axes, start in zip(self._rounding, self._arrays, starts, strict=False):
            launch(printed, self._count(axes, known), start)
        if self._has_bias:
            launch(self._biasing, problem.batch * problem.bias_rows * THREADS, starts[4])
        addresses = [scratch.data.ptr + start for start in starts[: 4 + self._has_bias]]
        stream.call(library.execute, built, addresses, workspace.data.ptr)
        launch(self._finishing, self._count(self._arrays[3], known), starts[3])
        self._fallback(known, values, scratch)

    def _printed(self, printer: Printer) -> Printed:
        return Printed(self._card, printer, [self._kernel], ["start"])

    @cached_property
    def _rounding(self) -> list[Printed]:
        """A kernel for each operand. They also clear the flag."""
        found = []
        for access, axes in zip(self._kernel.operands, self._arrays, strict=False):
            printer = Printer()
            with each_item(printer, self._kernel, axes) as counters:
                value = stored(printer.load(Point(self._kernel, counters, {}), access), self.dtype)
                printer.line(f"((unsigned short*)(scratch + start))[item] = {value};")
                printer.line("if (item == 0) *(int*)scratch = 0;")
            found.append(self._printed(printer))
        return found

    @cached_property
    def _biasing(self) -> Printed:
        """The bias is what the modifications make of a score of 0. A block takes a row at a time."""
        printer, kernel, (score, modified) = Printer(), self._kernel, score_terms(self._kernel)
        axes, keys = [*self._batch, *self._bias_rows], printer.count(kernel, [self._key])
        with printer.scope(f"for (index_t row = blockIdx.x; row < {printer.count(kernel, axes)}; row += gridDim.x)"):
            point = Point(kernel, printer.coordinates(kernel, axes, "row") | {self._key: "key"}, {score: "0.0f"})
            printer.line(f"float top = {literal(-math.inf, FLOAT32)};")
            with printer.scope(f"for (index_t key = threadIdx.x; key < {keys}; key += THREADS)"):
                bias = printer.term(point, modified)
                printer.line(f"((float*)(scratch + start))[(long long)row * {keys} + key] = {bias};")
                printer.line(f"top = larger(top, {bias});")
            printer.line(f"if (!(fabs(combine<Max>(top, threadIdx.x, THREADS, 1)) < {_LARGEST_BIAS})) {_SET_FLAG}")
        return self._printed(printer)

    @cached_property
    def _finishing(self) -> Printed:
        printer = Printer()

        def read() -> dict[int, str]:
            result = printer.variable("const float", loaded("((unsigned short*)(scratch + start))[item]", self.dtype))
            printer.line(f"if (!(fabs({result}) < {literal(math.inf, FLOAT32)})) {_SET_FLAG}")
            return {self._kernel.anchor_term(): result}

        print_each_point(printer, self._kernel, self._arrays[3], read)
        return self._printed(printer)


def _leading_to(kernel: Kernel, last: int) -> list[Term]:
    """A term, and all that it follows from."""
    wanted = {last}
    for number in reversed(range(last + 1)):
        if number in wanted:
            wanted.update(kernel.terms[number].needs())
    return [kernel.terms[number] for number in wanted]
