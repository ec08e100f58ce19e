"""The candidates for a contraction whose operands are stacks of matrices: cuBLAS and cuBLASLt."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product as combinations
from typing import NamedTuple

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core.node import INT8, Node
from graphmill_engine.targets.cuda.blas import LARGEST_DIMENSION, SUM_TYPES, Addresses, Blas, Matrices, MatrixProduct
from graphmill_engine.targets.cuda.blas_lt import BlasLt
from graphmill_engine.targets.cuda.candidates import Candidate, Way
from graphmill_engine.targets.cuda.epilogues import Fused
from graphmill_engine.targets.cuda.launching import Values
from graphmill_engine.targets.cuda.steps import Sizes, shape_of, value_of
from graphmill_engine.targets.cuda.streams import current_stream
from graphmill_engine.targets.cuda.sums import Sums

_MOST_CALLS = 64

Axis = tuple[int, int, int]
"""Its size, and its steps in the two operands."""


class _Calls(NamedTuple):
    """cuBLAS steps through one axis of the batch, so any others take a call for each point."""

    product: MatrixProduct
    starts: list[tuple[int, int]]
    """For each call, the element at which each operand starts."""


def suits_blas(kernel: Kernel) -> bool:
    left, right = (access.buffer.dtype for access in kernel.operands)
    sums = kernel.terms[kernel.anchor_term()].dtype
    return left == right and SUM_TYPES.get(left.name) == sums.name and len(kernel.inner) <= 1


def address_of(values: Values, buffer: Node | None, offset: int = 0) -> int:
    return (
        0 if buffer is None else int(current_stream().device(values[buffer]).data.ptr + offset * buffer.dtype.itemsize)
    )


class _OnMatrices(Candidate):
    def __init__(self, kernel: Kernel, tf32: bool) -> None:
        self._kernel, self._tf32 = kernel, tf32

    def way(self, known: Sizes) -> Way | None:
        calls = _as_calls(self._kernel, known, self._tf32)
        return calls and partial(self._run, calls, known)

    @abstractmethod
    def _run(self, calls: _Calls, known: Sizes, values: Values) -> None: ...

    def _addresses(self, calls: _Calls, values: Values, whole: Addresses, itemsize: int) -> Iterator[Addresses]:
        """Those of each call, given those of the result and what is added to it."""
        product, (left, right) = calls.product, (access.buffer for access in self._kernel.operands)
        for number, (left_start, right_start) in enumerate(calls.starts):
            moved = number * product.products * product.rows * product.columns * itemsize
            operands = address_of(values, left, left_start), address_of(values, right, right_start)
            yield Addresses(*operands, whole.result + moved, whole.bias, whole.residual and whole.residual + moved)


class BlasProduct(_OnMatrices):
    """The sums alone. Any epilogue takes one more launch."""

    name, library = "cuBLAS", Blas

    def __init__(self, kernel: Kernel, tf32: bool, sums: Sums) -> None:
        super().__init__(kernel, tf32)
        self._sums = sums

    def _run(self, calls: _Calls, known: Sizes, values: Values) -> None:
        stream, sums = current_stream(), self._sums.place(values, known)
        for addresses in self._addresses(calls, values, Addresses(0, 0, sums.data.ptr), sums.dtype.itemsize):
            stream.call(stream.library(Blas).multiply, calls.product, addresses)
        if not self._sums.are_the_result:
            self._sums.finish(values, known, sums)


class FusedBlasProduct(_OnMatrices):
    name, library = "cuBLASLt", BlasLt

    def __init__(self, kernel: Kernel, tf32: bool, fused: Fused) -> None:
        super().__init__(kernel, tf32)
        self._fused = fused

    def _run(self, calls: _Calls, known: Sizes, values: Values) -> None:
        stream, (epilogue, bias, residual, _) = current_stream(), self._fused
        library = stream.library(BlasLt)
        whole = Addresses(0, 0, *(address_of(values, node) for node in (self._kernel.store.buffer, bias, residual)))
        for addresses in self._addresses(calls, values, whole, epilogue.dtype.itemsize):
            stream.call(library.multiply, library.set_up(calls.product, epilogue, addresses), addresses)


def _as_calls(kernel: Kernel, known: Sizes, tf32: bool) -> _Calls | None:
    """None if the views are not matrices, or would take too many calls."""
    (batch, rows, column, depth), operands = kernel.product_axes(), kernel.operands
    stacked, row_axes, depths = (merged(axes_of(kernel, axes, known)) for axes in (batch, rows, depth))
    *looped, (height, left_stride, right_stride) = stacked
    if len(row_axes) > 1 or math.prod(size for size, _, _ in looped) > _MOST_CALLS:
        return None
    ((row_count, row_step, _),), ((length, left_step, right_step),) = row_axes, depths
    ((columns, _, column_step),) = axes_of(kernel, [column], known)
    left = Matrices.laid_out((row_count, length), (row_step, left_step), left_stride)
    right = Matrices.laid_out((length, columns), (right_step, column_step), right_stride)
    if left is None or right is None or max(height, row_count, length, columns) > LARGEST_DIMENSION:
        return None
    starts = []
    for counters in combinations(*(range(size) for size, _, _ in looped)):
        moved = [sum(n * axis[side] for n, axis in zip(counters, looped, strict=True)) for side in (1, 2)]
        first, second = (value_of(x.position.offset, known) + by for x, by in zip(operands, moved, strict=True))
        starts.append((first, second))
    dtype = operands[0].buffer.dtype
    line_starts = [*left[1:], *right[1:], *(start for pair in starts for start in pair)]
    if dtype == INT8 and any(start % 4 for start in line_starts):  # It reads bytes in fours.
        return None
    return _Calls(MatrixProduct(height, row_count, length, columns, left, right, dtype, tf32), starts)


def axes_of(kernel: Kernel, axes: Iterable[int], known: Sizes) -> list[Axis]:
    shape, (left, right) = shape_of(kernel.shape, known), (access.position for access in kernel.operands)
    return [(shape[axis], value_of(left.step(axis), known), value_of(right.step(axis), known)) for axis in axes]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """With neighbours merged where both operands allow it. Never empty."""
    found: list[Axis] = []
    for size, left, right in axes:
        if found and found[-1][1:] == (left * size, right * size):
            size *= found.pop()[0]
        if size != 1:
            found.append((size, left, right))
    return found or [(1, 0, 0)]
