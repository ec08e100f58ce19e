"""cuBLAS, called directly: CuPy's own binding refuses to run while a CUDA graph is being captured."""

import ctypes
import functools
import weakref
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from graphmill_engine.core.node import FLOAT32, DType
from graphmill_engine.targets.cuda.libraries import Library, LibraryError, NoKernelError, bind, locate

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
SUM_TYPES = {"float32": "float32", "float64": "float64", "float16": "float32", "bfloat16": "float32", "int8": "int32"}
"""For each type of operand that cuBLAS takes, the type of its sums."""
LARGEST_DIMENSION = 2**31 - 1
WORKSPACE_BYTES = 32 << 20
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}
_COMPUTE_TF32 = 77
_DEFAULT_ALGORITHM = -1
_ERRORS: dict[int, type[Exception]] = {3: MemoryError, 8: NoKernelError, 15: NoKernelError}
"""By status: ALLOC_FAILED, ARCH_MISMATCH and NOT_SUPPORTED."""
_NO_REDUCED_PRECISION_SUMS = 16

_SIZES = [c_void_p, c_int, c_int, c_int, c_int, c_int]  # handle, two transposes, m, n, k
_MATRIX = [c_void_p, c_int, c_int]  # address, type, leading dimension
_STACK = [*_MATRIX, c_longlong]
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [ctypes.POINTER(c_void_p)],
    "cublasDestroy_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_SIZES, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_SIZES, c_void_p, *_STACK, *_STACK, c_void_p, *_STACK, c_int, c_int, c_int],
}
_FACTORS = {
    name: (kind(0), kind(1))
    for name, kind in (("float32", ctypes.c_float), ("float64", ctypes.c_double), ("int32", ctypes.c_int32))
}


def zero_and_one(operands: DType) -> tuple[int, int]:
    """The addresses of those factors, in the type of the sums."""
    zero, one = _FACTORS[SUM_TYPES[operands.name]]
    return ctypes.addressof(zero), ctypes.addressof(one)


def compute_type(operands: DType, tf32: bool) -> int:
    return _COMPUTE_TF32 if tf32 and operands == FLOAT32 else _COMPUTE_TYPES[SUM_TYPES[operands.name]]


def call(library: Any, name: str, *arguments: Any) -> None:
    """A function of cuBLAS or cuBLASLt, which share their statuses."""
    if status := getattr(library, name)(*arguments):
        raise _ERRORS.get(status, LibraryError)(f"{name} gave status {status}.")


class Matrices(NamedTuple):
    """A stack of row-major matrices. Transposed ones are stored with their two axes swapped. Steps count elements."""

    transposed: bool
    line_step: int
    stack_step: int

    @classmethod
    def laid_out(cls, shape: tuple[int, int], steps: tuple[int, int], stack_step: int) -> "Matrices | None":
        """None unless the rows or the columns are contiguous, and do not overlap."""
        for transposed in False, True:
            (lines, length), (line_step, step) = (shape[::-1], steps[::-1]) if transposed else (shape, steps)
            line_step = length if lines == 1 else line_step
            if (step == 1 or length == 1) and length <= line_step <= LARGEST_DIMENSION and stack_step >= 0:
                return cls(transposed, line_step, stack_step)
        return None


class MatrixProduct(NamedTuple):
    """Some products of matrices of one `dtype`, into contiguous results. No size is 0."""

    products: int
    rows: int
    depth: int
    columns: int
    left: Matrices
    right: Matrices
    dtype: DType
    tf32: bool


class Addresses(NamedTuple):
    """Where a product's arrays start. 0 is for one that it does not have."""

    left: int
    right: int
    result: int
    bias: int = 0
    residual: int = 0


@functools.cache
def load_library() -> Any:
    return bind(locate("cublas"), SIGNATURES)


class Blas(Library):
    """A handle with a workspace of its own, so that it allocates nothing in a call and its sums are repeatable."""

    name = "cuBLAS"

    def __init__(self, cupy: Any) -> None:
        self._library, self._handle = load_library(), c_void_p()
        call(self._library, "cublasCreate_v2", ctypes.pointer(self._handle))
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        self._call("cublasSetMathMode", _NO_REDUCED_PRECISION_SUMS)
        self._workspace = cupy.empty(WORKSPACE_BYTES, "uint8")
        self._stream: int | None = None

    def _call(self, name: str, *arguments: Any) -> None:
        call(self._library, name, self._handle, *arguments)

    def multiply(self, product: MatrixProduct, addresses: Addresses, stream: int) -> None:
        """The result has the type of the sums."""
        if stream != self._stream:
            self._call("cublasSetStream_v2", stream)
            # Setting the stream resets the workspace.
            self._call("cublasSetWorkspace_v2", self._workspace.data.ptr, WORKSPACE_BYTES)
            self._stream = stream
        count, rows, depth, columns, left, right, dtype, tf32 = product
        kind, (zero, one) = DATA_TYPES[dtype.name], zero_and_one(dtype)
        # cuBLAS is column-major, so it sees every matrix transposed, and computes result' = right' @ left'.
        head = (int(right.transposed), int(left.transposed), columns, rows, depth, one)
        first = (addresses.right, kind, right.line_step)
        second = (addresses.left, kind, left.line_step)
        third = (addresses.result, DATA_TYPES[SUM_TYPES[dtype.name]], columns)
        tail = (compute_type(dtype, tf32), _DEFAULT_ALGORITHM)
        if count == 1:
            self._call("cublasGemmEx", *head, *first, *second, zero, *third, *tail)
        else:
            stacks = (*first, right.stack_step, *second, left.stack_step, zero, *third, rows * columns, count)
            self._call("cublasGemmStridedBatchedEx", *head, *stacks, *tail)
