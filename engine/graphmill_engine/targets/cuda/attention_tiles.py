"""The attention kernel. A block of queries passes over the keys a tile at a time, so the scores are never stored.

Each row keeps the greatest score so far, and its sums relative to that. When a later tile has a greater score, the
sums are scaled down to match.
"""

import math

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.node import FLOAT32
from graphmill_engine.targets.cuda.c_scalars import literal
from graphmill_engine.targets.cuda.printer import Point, Printer
from graphmill_engine.targets.cuda.tiles import SIDE

_EACH_ROW, _EACH_KEY, _EACH_COLUMN = (
    f"for (int {counter} = 0; {counter} < {count}; ++{counter})"
    for counter, count in (("i", "ROWS"), ("j", "KEYS"), ("j", "COLUMNS"))
)
_MULTIPLY_KEYS = f"""__syncthreads();
      #pragma unroll
      for (int step = 0; step < SIDE; ++step)
        #pragma unroll
        {_EACH_ROW}
          #pragma unroll
          {_EACH_KEY}
            scores[i][j] = fma(queries[step][down * ROWS + i], keys[step][across * KEYS + j], scores[i][j]);
      __syncthreads();"""
_WEIGH = f"""__syncthreads();
    #pragma unroll
    {_EACH_ROW} {{
      float top = tops[i];
      for (int other = 0; other < SIDE; ++other) top = larger(top, parts[down * ROWS + i][other]);
      const float base = top == -infinity ? 0.0f : top, factor = exp(tops[i] - base);
      tops[i] = top;
      totals[i] *= factor;
      #pragma unroll
      {_EACH_COLUMN} sums[i][j] *= factor;
      #pragma unroll
      {_EACH_KEY} {{
        const float weight = exp(scores[i][j] - base);
        totals[i] += weight;
        weights[across * KEYS + j][down * ROWS + i] = weight;
      }}
    }}"""
_MULTIPLY_VALUES = f"""__syncthreads();
      #pragma unroll
      for (int step = 0; step < SIDE; ++step)
        #pragma unroll
        {_EACH_ROW}
          #pragma unroll
          {_EACH_COLUMN}
            sums[i][j] = fma(weights[part + step][down * ROWS + i], values[step][across + j * SIDE], sums[i][j]);
      __syncthreads();"""


def score_terms(kernel: Kernel) -> tuple[int, int]:
    """The numbers of the term that is a query times a key, and of that score once modified."""
    (modified,) = kernel.terms[kernel.anchor_term()].operands
    return next(number for number, term in enumerate(kernel.terms) if term.op == "score"), modified


class _Attention:
    """A block's threads form a square. Each has ROWS queries, and for those KEYS of a tile and COLUMNS of the sums."""

    def __init__(self, kernel: Kernel, thread_rows: int) -> None:
        self._kernel, self.printer, self._axes = kernel, Printer(), kernel.product_axes()
        self._key_axis, self._depth_axis = self._axes.depth
        printer, columns = self.printer, kernel.outer[-1]
        assert isinstance(columns, int)
        printer.line(
            "if (only_if_flagged && !*(int*)scratch) return;",
            f"const int ROWS = {thread_rows}, KEYS = 4, COLUMNS = {-(-columns // SIDE)}, SIDE = {SIDE};",
            "__shared__ __align__(16) float queries[SIDE][ROWS * SIDE + 4], keys[SIDE][KEYS * SIDE + 4];",
            "__shared__ __align__(16) float weights[KEYS * SIDE][ROWS * SIDE + 4], values[SIDE][COLUMNS * SIDE];",
            "__shared__ float parts[ROWS * SIDE][SIDE + 1];",
            f"const float infinity = {literal(math.inf, FLOAT32)};",
            f"const index_t rows = {printer.count(kernel, self._axes.rows)}, columns = {columns};",
            f"const index_t key_count = {printer.count(kernel, [self._key_axis])};",
            f"const index_t depth = {printer.count(kernel, [self._depth_axis])};",
            "const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;",
            "const index_t high = (rows - 1) / (ROWS * SIDE) + 1, batch = blockIdx.x / high;",
            "const index_t first_row = blockIdx.x % high * (ROWS * SIDE) + down * ROWS;",
            "float tops[ROWS], totals[ROWS] = {}, sums[ROWS][COLUMNS] = {};",
            "#pragma unroll",
            f"{_EACH_ROW} tops[i] = -infinity;",
        )
        self._batch = printer.coordinates(kernel, self._axes.batch, "batch")
        with printer.scope("for (index_t first_key = 0; first_key < key_count; first_key += KEYS * SIDE)"):
            self._score()
            self._modify()
            printer.line(_WEIGH)
            self._add_values()
        self._store()

    def _row(self) -> dict[int, str]:
        """The counters of the thread's row `i`. One past the end repeats the last."""
        self.printer.line("const index_t row = smaller(first_row + i, rows - 1);")
        return self._batch | self.printer.coordinates(self._kernel, self._axes.rows, "row")

    def _load(self, operand: int, counters: dict[int, str]) -> str:
        return self.printer.load(Point(self._kernel, self._batch | counters, {}), self._kernel.operands[operand])

    def _score(self) -> None:
        printer, along = self.printer, {self._depth_axis: "place"}
        printer.line("float scores[ROWS][KEYS] = {};")
        with printer.scope("for (index_t part = 0; part < depth; part += SIDE)"):
            printer.line("const index_t place = part + across;", "#pragma unroll")
            with printer.scope(_EACH_ROW):
                query = self._load(0, self._row() | along)
                printer.line(f"queries[across][down * ROWS + i] = place < depth ? {query} : 0;")
            printer.line("#pragma unroll")
            with printer.scope(_EACH_KEY):
                printer.line("const index_t key = smaller(first_key + down * KEYS + j, key_count - 1);")
                key = self._load(1, along | {self._key_axis: "key"})
                printer.line(f"keys[across][down * KEYS + j] = place < depth ? {key} : 0;")
            printer.line(_MULTIPLY_KEYS)

    def _modify(self) -> None:
        """Apply the scales and masks, and share each thread's greatest score in each row."""
        printer, (score, modified) = self.printer, score_terms(self._kernel)
        printer.line("#pragma unroll")
        with printer.scope(_EACH_ROW):
            point = Point(self._kernel, self._row() | {self._key_axis: "key"}, {score: "scores[i][j]"})
            printer.line("float top = -infinity;", "#pragma unroll")
            with printer.scope(_EACH_KEY):
                printer.line("const index_t wanted = first_key + across * KEYS + j;")
                printer.line("const index_t key = smaller(wanted, key_count - 1);")
                printer.line(f"scores[i][j] = wanted == key ? {printer.term(point, modified)} : -infinity;")
                printer.line("top = larger(top, scores[i][j]);")
            printer.line("parts[down * ROWS + i][across] = top;")

    def _add_values(self) -> None:
        printer = self.printer
        with printer.scope("for (int part = 0; part < KEYS * SIDE && first_key + part < key_count; part += SIDE)"):
            printer.line("const index_t key = first_key + part + down;", "#pragma unroll")
            with printer.scope(_EACH_COLUMN):
                printer.line("const index_t column = across + j * SIDE;")
                value = self._load(2, {self._key_axis: "key", self._axes.column: "column"})
                printer.line(f"values[down][column] = key < key_count && column < columns ? {value} : 0;")
            printer.line(_MULTIPLY_VALUES)

    def _store(self) -> None:
        printer, kernel = self.printer, self._kernel
        assert kernel.anchor is not None
        is_zero = "!(total > 0)" if kernel.anchor["zero_if_undefined"] else "key_count == 0"
        printer.line("#pragma unroll", f"{_EACH_ROW} parts[down * ROWS + i][across] = totals[i];")
        printer.line("__syncthreads();", "#pragma unroll")
        with printer.scope(_EACH_ROW):
            printer.line("if (first_row + i >= rows) continue;", "float total = 0;")
            printer.line("for (int other = 0; other < SIDE; ++other) total += parts[down * ROWS + i][other];")
            row = self._row()
            printer.line("#pragma unroll")
            with printer.scope(_EACH_COLUMN):
                printer.line("const index_t column = across + j * SIDE;", "if (column >= columns) continue;")
                result = printer.variable("const float", f"{is_zero} ? 0.0f : sums[i][j] / total")
                printer.store(Point(kernel, row | {self._axes.column: "column"}, {kernel.anchor_term(): result}))


def print_attention(kernel: Kernel, thread_rows: int) -> Printer:
    """With the setting `only_if_flagged`, it does nothing unless the first word of scratch memory is set."""
    return _Attention(kernel, thread_rows).printer
