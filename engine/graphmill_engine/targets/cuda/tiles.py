"""A contraction of any two views as a tiled matrix product. For a convolution, the patches are read in place."""

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.node import DType
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.printer import Point, Printer

DEPTH_STEP = 16
SIDE = 16
"""A block's threads form a square of this side."""

_MULTIPLY_SHARED = """if (base > start) {
      #pragma unroll
      for (int step = 0; step < STEP; ++step) {
        sum_t left[ROWS], right[COLUMNS];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) left[i] = lefts[step][i / 4 * 4 * SIDE + down * 4 + i % 4];
        #pragma unroll
        for (int j = 0; j < COLUMNS; ++j) right[j] = rights[step][j / 4 * 4 * SIDE + across * 4 + j % 4];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i)
          #pragma unroll
          for (int j = 0; j < COLUMNS; ++j) totals[i][j] = multiply_add<sum_t>(left[i], right[j], totals[i][j]);
      }
    }
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < ROWS; ++i) lefts[across][down + i * SIDE] = next_left[i];
    #pragma unroll
    for (int j = 0; j < COLUMNS; ++j) rights[down][across + j * SIDE] = next_right[j];
    __syncthreads();"""


def sum_type(dtype: DType) -> str:
    """Signed overflow is undefined in C, so integers are summed without a sign."""
    return C_TYPES[dtype].replace("signed", "unsigned") if dtype.kind == "i" else C_TYPES[dtype]


def print_tiles(kernel: Kernel, thread_rows: int, thread_columns: int) -> Printer:
    """Each thread sums so many outputs, in runs of four so that shared memory is read in whole vectors.

    The grid counts the tiles, and then the `splits` of the sums. With several, the parts are left in scratch memory.
    """
    printer, axes, (left, right) = Printer(), kernel.product_axes(), kernel.operands
    anchor = kernel.anchor_term()
    dtype = kernel.terms[anchor].dtype

    def at(counters: dict[int, str]) -> Point:
        return Point(kernel, counters, {})

    printer.line(
        f"typedef {sum_type(dtype)} sum_t;",
        f"const int ROWS = {thread_rows}, COLUMNS = {thread_columns}, SIDE = {SIDE}, STEP = {DEPTH_STEP};",
        "__shared__ __align__(16) sum_t lefts[STEP][ROWS * SIDE + 4];",
        "__shared__ __align__(16) sum_t rights[STEP][COLUMNS * SIDE];",
        f"const index_t batches = {printer.count(kernel, axes.batch)}, rows = {printer.count(kernel, axes.rows)};",
        f"const index_t columns = {printer.count(kernel, [axes.column])}, depth = {printer.count(kernel, axes.depth)};",
        "const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;",
        "const index_t high = (rows - 1) / (ROWS * SIDE) + 1, wide = (columns - 1) / (COLUMNS * SIDE) + 1;",
        "const index_t first_row = blockIdx.x % high * (ROWS * SIDE), batch = blockIdx.x / high / wide;",
        "const index_t first_column = blockIdx.x / high % wide * (COLUMNS * SIDE);",
        "const index_t share = ((depth + STEP - 1) / STEP + (int)splits - 1) / (int)splits * STEP;",
        "const index_t start = blockIdx.y * share, end = smaller(start + share, depth);",
        "index_t origins[ROWS];",
        "sum_t totals[ROWS][COLUMNS] = {}, next_left[ROWS], next_right[COLUMNS];",
    )
    batch = printer.coordinates(kernel, axes.batch, "batch")
    printer.line("#pragma unroll")
    with printer.scope("for (int i = 0; i < ROWS; ++i)"):  # A row past the end repeats the last.
        printer.line("const index_t row = smaller(first_row + down + i * SIDE, rows - 1);")
        row = printer.coordinates(kernel, axes.rows, "row")
        printer.line(f"origins[i] = {printer.position(at(batch | row), left.position)};")
    # Each turn fetches a step from global memory, while the step before it is multiplied out of shared memory.
    with printer.scope("for (index_t base = start; base < end + STEP && start < end; base += STEP)"):
        printer.line("const index_t left_step = base + across, right_step = base + down;")
        left_step, right_step = (printer.coordinates(kernel, axes.depth, name) for name in ("left_step", "right_step"))
        moved = printer.position(at(left_step), left.position, with_offset=False)
        from_left = printer.element(left.buffer, f"origins[i] + {moved}")
        from_right = printer.load(at(batch | right_step | {axes.column: "column"}), right)
        printer.line("#pragma unroll")
        printer.line(f"for (int i = 0; i < ROWS; ++i) next_left[i] = left_step < end ? (sum_t){from_left} : 0;")
        printer.line("#pragma unroll")
        with printer.scope("for (int j = 0; j < COLUMNS; ++j)"):
            printer.line("const index_t column = first_column + across + j * SIDE;")
            printer.line(f"next_right[j] = right_step < end && column < columns ? (sum_t){from_right} : 0;")
        printer.line(_MULTIPLY_SHARED)
    printer.line("#pragma unroll")
    with printer.scope("for (int i = 0; i < ROWS; ++i)"):
        printer.line(
            "const index_t row = first_row + i / 4 * 4 * SIDE + down * 4 + i % 4;", "if (row >= rows) continue;"
        )
        row = printer.coordinates(kernel, axes.rows, "row")
        printer.line("#pragma unroll")
        with printer.scope("for (int j = 0; j < COLUMNS; ++j)"):
            printer.line("const index_t column = first_column + j / 4 * 4 * SIDE + across * 4 + j % 4;")
            printer.line("if (column >= columns) continue;")
            place = "(((long long)blockIdx.y * batches + batch) * rows + row) * columns + column"
            printer.line(f"if (splits > 1) ((sum_t*)scratch)[{place}] = totals[i][j];")
            with printer.scope("else"):
                found = {anchor: f"({C_TYPES[dtype]})totals[i][j]"}
                printer.store(Point(kernel, batch | row | {axes.column: "column"}, found))
    return printer
