"""Matrix products on cuBLAS, and convolution as an implicit matrix product.

Each is first rewritten into an op of its own, which takes in the transpose or the padding of its operands.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from graphmill_engine.compiler.plan import Run, SizeOf, bytes_of
from graphmill_engine.core import sizes
from graphmill_engine.core.movement import PAD, TRANSPOSE, broadcast, pad, reshape, swap_last_axes
from graphmill_engine.core.node import FLOAT32, Array, Node, Op, Type
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.support.errors import LimitError
from graphmill_engine.targets.cuda.blas import DATA_TYPES, Matrices
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.compiler import THREADS, Kernel
from graphmill_engine.targets.cuda.context import current_context
from graphmill_engine.targets.cuda.steps import DeviceStep, Sizes, shape_of

_LARGEST_DIMENSION = 2**31 - 1
_DEPTH_STEP = 16
_SIDE = 16
"""A block's threads form a square of this side."""
_MOST_SPLITS = 16
_MOST_FEATURES = 65535 * 4 * _SIDE
"""A grid's second side has at most 65535 blocks."""


def _only_on_a_card(xp: Any, *operands: Array, **attributes: Any) -> Array:
    raise AssertionError("This op is made after constants are folded, and has a step of its own.")


def _infer_product(*operands: Node, transposed: tuple[bool, bool]) -> Type:
    return matmul.infer(*(swap_last_axes(x) if flip else x for x, flip in zip(operands, transposed, strict=True)))


def _infer_convolution(x: Node, weights: Node, before: Sequence[int], after: Sequence[int], **geometry: Any) -> Type:
    return convolution.infer(pad(x, before, after), weights, **geometry)


BLAS_PRODUCT = Op("blas_product", _infer_product, _only_on_a_card)
TILED_CONVOLUTION = Op("tiled_convolution", _infer_convolution, _only_on_a_card)


def as_blas_product(node: Node) -> Node | None:
    if node.op is not matmul or node.dtype.name not in DATA_TYPES:
        return None
    operands, flips = [], []
    for x in node.inputs:
        # cuBLAS steps through a stack of matrices by one stride, which may be 0.
        if sizes.product(x.shape[:-2]) not in (1, sizes.product(node.shape[:-2])):
            x = broadcast(x, (*node.shape[:-2], *x.shape[-2:]))
        flips.append(x.op is TRANSPOSE and x["order"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2))
        operands.append(x.inputs[0] if flips[-1] else x)
    return BLAS_PRODUCT(*operands, transposed=flips)


def as_pointwise_product(node: Node) -> Node | None:
    """A 1x1 convolution is a plain product."""
    if node.op is not convolution or node["groups"] != 1:
        return None
    x, weights = node.inputs
    if set(weights.shape[:-2]) | set(node["strides"]) != {1}:
        return None
    return as_blas_product(x @ reshape(weights, weights.shape[-2:]))


def as_tiled_convolution(node: Node) -> Node | None:
    if node.op is not convolution or node.dtype != FLOAT32:
        return None
    x, weights = node.inputs
    # Few features in a group would leave most of a tile empty.
    if weights.shape[-1] // node["groups"] < 8 or node["groups"] > 1024 or 0 in weights.shape:
        return None
    if weights.shape[-1] > _MOST_FEATURES:
        return None
    before = after = (0,) * x.rank
    if x.op is PAD and x["fill"] == 0:
        amounts = x["before"], x["after"]
        if all(side[0] == side[-1] == 0 and all(isinstance(size, int) for size in side) for side in amounts):
            (before, after), x = amounts, x.inputs[0]
    if max(before + after + node["strides"] + node["dilations"]) >= 1 << 15 or sizes.product(weights.shape) >= 1 << 30:
        return None
    return TILED_CONVOLUTION(x, weights, before=before, after=after, **node.attributes)


def _check_dimensions(node: Node, dimensions: Sequence[int], most: int) -> None:
    if (largest := max(dimensions)) > most:
        raise LimitError(f"Node {node.origin!r} has a dimension of {largest:,}; a GPU takes {most:,}.", "memory")


class ProductStep(DeviceStep):
    def __init__(self, node: Node, tf32: bool) -> None:
        super().__init__([node], [node])
        self._tf32 = tf32

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        context, (node,) = current_context(), self.nodes
        arrays = [context.device(values[operand]) for operand in node.inputs]
        output = context.empty(shape_of(node.shape, known), node.dtype, node)
        *stack, rows, columns = output.shape
        count, depth = math.prod(stack), arrays[0].shape[-2 if node["transposed"][0] else -1]
        if not output.size:
            return [output]
        if not depth:
            context.act(partial(output.data.memset_async, 0, output.nbytes, context.stream))
            return [output]
        left, right = (
            Matrices(array.data.ptr, flip, math.prod(array.shape[-2:]) if math.prod(array.shape[:-2]) > 1 else 0)
            for array, flip in zip(arrays, node["transposed"], strict=True)
        )
        if not right.stride and not left.transposed:  # One large product, rather than many small ones.
            count, rows = 1, count * rows
        dimensions = count, rows, depth, columns
        _check_dimensions(node, dimensions, _LARGEST_DIMENSION)
        context.blas.use_stream(context.stream.ptr)
        context.act(partial(context.blas.multiply, left, right, output.data.ptr, dimensions, node.dtype, self._tf32))
        return [output]


class ConvolutionStep(DeviceStep):
    """Output pixels times features, summed over taps and channels, with the patches read in place.

    Large tiles reuse the most. When they would not fill the card, small ones are used, and the sum is split between
    blocks too; a second kernel then adds the parts in a fixed order.
    """

    def __init__(self, card: Card, node: Node) -> None:
        super().__init__([node], [node])
        *window, channels, features = shape_of(node.inputs[1].shape, {})
        self._processors = card.processors
        self._features, self._depth = features // node["groups"], math.prod(window) * channels
        self._tiles = [(8, 8 if self._features >= 128 else 4), (4, 4)]
        adder = card.compiler.kernel(
            ["const float* parts", "float* output", "long long items", "long long splits"], _ADD
        )
        self.kernels = (*(_convolution_kernel(card, node, *tile) for tile in self._tiles), adder)

    def _arrange(self, pixels: int) -> tuple[Kernel, tuple[int, int, int], int]:
        """The kernel, its grid, and the number of parts that each sum is split into."""
        groups = self.nodes[0]["groups"]
        for kernel, (rows, columns) in zip(self.kernels, self._tiles, strict=False):  # noqa: B007
            across, down = -(-pixels // (rows * _SIDE)), -(-self._features // (columns * _SIDE))
            if across * down * groups >= self._processors:
                break
        wanted = 2 * self._processors // max(across * down * groups, 1)
        splits = max(1, min(wanted, self._depth // (4 * _DEPTH_STEP), _MOST_SPLITS))
        return kernel, (across, down, groups * splits), splits

    def scratch_bytes(self, size_of: SizeOf) -> int:
        (node,) = self.nodes
        splits = self._arrange(bytes_of(node, size_of) // (4 * self._features * node["groups"]))[2]
        return splits * bytes_of(node, size_of) if splits > 1 else 0

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        context, (node,) = current_context(), self.nodes
        x, weights = (context.device(values[operand]) for operand in node.inputs)
        output = context.empty(shape_of(node.shape, known), node.dtype, node)
        pixels = math.prod(output.shape[:-1])
        _check_dimensions(node, (pixels, *x.shape), 1 << 30)
        kernel, grid, splits = self._arrange(pixels)
        parts = output if splits == 1 else context.empty((splits, output.size), node.dtype)
        geometry = (pixels, splits, *x.shape[1:-1], *output.shape[1:-1])
        context.launch(kernel, grid, (x.data.ptr, weights.data.ptr, parts.data.ptr, *geometry))
        if splits > 1:
            arguments = (parts.data.ptr, output.data.ptr, output.size, splits)
            context.launch(self.kernels[-1], (-(-output.size // THREADS),), arguments)
        return [output]


_ADD = """
  const long long item = (long long)blockIdx.x * THREADS + threadIdx.x;
  if (item >= items) return;
  float total = 0;
  for (int split = 0; split < splits; ++split) total += parts[split * items + item];
  output[item] = total;"""


def _convolution_kernel(card: Card, node: Node, rows: int, columns: int) -> Kernel:
    """Each thread sums `rows` by `columns` outputs, in runs of four so that shared memory is read in whole vectors."""
    *window, channels, features = shape_of(node.inputs[1].shape, {})
    axes, groups = range(len(window)), node["groups"]
    corners = "".join(
        f"corner{axis}[i] = rest % (int)count{axis} * {node['strides'][axis]} - {node['before'][axis + 1]}; "
        f"rest /= (int)count{axis}; "
        for axis in reversed(axes)
    )
    first_pixel = "".join(f"pixel = pixel * size{axis} + corner{axis}[i]; " for axis in axes)
    taps = "".join(
        f"const int tap{axis} = k / {channels * math.prod(window[axis + 1 :])} % {window[axis]} "
        f"* {node['dilations'][axis]}; offset = offset * size{axis} + tap{axis}; "
        for axis in axes
    )
    inside = "".join(f" && (unsigned)(corner{axis}[i] + tap{axis}) < (unsigned)size{axis}" for axis in axes)
    body = f"""
  const int ROWS = {rows}, COLUMNS = {columns}, SIDE = {_SIDE}, STEP = {_DEPTH_STEP};
  const int FEATURES = {features // groups}, DEPTH = {math.prod(window) * channels};
  __shared__ __align__(16) float patches[STEP][ROWS * SIDE + 4];
  __shared__ __align__(16) float filters[STEP][COLUMNS * SIDE];
  const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
  const int group = blockIdx.z % {groups}, split = blockIdx.z / {groups};
  const int first_row = blockIdx.x * ROWS * SIDE, first_column = blockIdx.y * COLUMNS * SIDE;
  const int share = ((DEPTH + STEP - 1) / STEP + (int)splits - 1) / (int)splits * STEP;
  const int start = split * share, end = start + share < DEPTH ? start + share : DEPTH;

  // This thread loads tap `across` of each step for ROWS pixels. A row past the end repeats the last.
  long long origin[ROWS];
  {"".join(f"int corner{axis}[ROWS]; " for axis in axes)}
  #pragma unroll
  for (int i = 0; i < ROWS; ++i) {{
    int rest = smaller(first_row + down + i * SIDE, (int)pixels - 1);
    {corners}
    long long pixel = rest;
    {first_pixel}
    origin[i] = pixel * {channels * groups} + group * {channels};
  }}

  float totals[ROWS][COLUMNS] = {{}}, next_patches[ROWS], next_filters[COLUMNS];
  for (int base = start; base < end + STEP; base += STEP) {{
    // Fetch this step from global memory while the step before it is multiplied out of shared memory.
    const int k = base + across;
    long long offset = 0;
    {taps}
    offset = offset * {channels * groups} + k % {channels};
    #pragma unroll
    for (int i = 0; i < ROWS; ++i) next_patches[i] = k < end{inside} ? x[origin[i] + offset] : 0.0f;
    #pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {{
      const int column = first_column + across + j * SIDE;
      const bool wanted = base + down < end && column < FEATURES;
      next_filters[j] = wanted ? weights[(base + down) * {features} + group * FEATURES + column] : 0.0f;
    }}
    if (base > start) {{
      #pragma unroll
      for (int step = 0; step < STEP; ++step) {{
        float left[ROWS], right[COLUMNS];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) left[i] = patches[step][i / 4 * 4 * SIDE + down * 4 + i % 4];
        #pragma unroll
        for (int j = 0; j < COLUMNS; ++j) right[j] = filters[step][j / 4 * 4 * SIDE + across * 4 + j % 4];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i)
          #pragma unroll
          for (int j = 0; j < COLUMNS; ++j) totals[i][j] = fma(left[i], right[j], totals[i][j]);
      }}
    }}
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < ROWS; ++i) patches[across][down + i * SIDE] = next_patches[i];
    #pragma unroll
    for (int j = 0; j < COLUMNS; ++j) filters[down][across + j * SIDE] = next_filters[j];
    __syncthreads();
  }}

  #pragma unroll
  for (int i = 0; i < ROWS; ++i) {{
    const int row = first_row + i / 4 * 4 * SIDE + down * 4 + i % 4;
    #pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {{
      const int column = first_column + j / 4 * 4 * SIDE + across * 4 + j % 4;
      if (row < pixels && column < FEATURES)
        output[(split * pixels + row) * {features} + group * FEATURES + column] = totals[i][j];
    }}
  }}"""
    integers = ["pixels", "splits", *(f"size{axis}" for axis in axes), *(f"count{axis}" for axis in axes)]
    arrays = ["const float* __restrict__ x", "const float* __restrict__ weights", "float* __restrict__ output"]
    return card.compiler.kernel([*arrays, *(f"long long {name}" for name in integers)], body)
