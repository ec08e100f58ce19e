"""cuBLAS, called directly: CuPy's own binding refuses to run while a CUDA graph is being captured."""

import ctypes
import functools
import importlib
import weakref
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from graphmill_engine.core.node import FLOAT64, DType

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2}
LARGEST_DIMENSION = 2**31 - 1
_COMPUTE_FLOAT32, _COMPUTE_FLOAT64, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3
_NO_REDUCED_PRECISION_SUMS = 16
_WORKSPACE_BYTES = 32 << 20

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
_SINGLES = ctypes.c_float(1), ctypes.c_float(0)
_DOUBLES = ctypes.c_double(1), ctypes.c_double(0)


class BlasError(RuntimeError):
    """A cuBLAS call has failed."""


class Matrices(NamedTuple):
    """A stack of row-major matrices. Transposed ones are stored with their two axes swapped. Steps count elements."""

    address: int
    transposed: bool
    line_step: int
    stack_step: int

    @classmethod
    def laid_out(cls, shape: tuple[int, int], steps: tuple[int, int], stack_step: int) -> "Matrices | None":
        """At address 0. None unless the rows or the columns are contiguous, and do not overlap."""
        for transposed in False, True:
            (lines, length), (line_step, step) = (shape[::-1], steps[::-1]) if transposed else (shape, steps)
            line_step = length if lines == 1 else line_step
            if (step == 1 or length == 1) and length <= line_step <= LARGEST_DIMENSION and stack_step >= 0:
                return cls(0, transposed, line_step, stack_step)
        return None


@functools.cache
def load_library() -> Any:
    path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path
    library = ctypes.CDLL(path)
    for name, types in SIGNATURES.items():
        getattr(library, name).argtypes = types
    return library


class Blas:
    """A handle with a workspace of its own, so that it allocates nothing in a call and its sums are repeatable."""

    def __init__(self, cupy: Any) -> None:
        self._library, self._handle = load_library(), c_void_p()
        self._call("cublasCreate_v2", ctypes.pointer(self._handle))
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        self._call("cublasSetMathMode", self._handle, _NO_REDUCED_PRECISION_SUMS)
        self._workspace = cupy.empty(_WORKSPACE_BYTES, "uint8")
        self._stream: int | None = None

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            kind = MemoryError if status == _ALLOCATION_FAILED else BlasError
            raise kind(f"{name} failed with status {status}.")

    def use_stream(self, stream: int) -> None:
        if stream != self._stream:
            self._call("cublasSetStream_v2", self._handle, stream)
            # Setting the stream resets the workspace.
            self._call("cublasSetWorkspace_v2", self._handle, self._workspace.data.ptr, _WORKSPACE_BYTES)
            self._stream = stream

    def multiply(
        self, left: Matrices, right: Matrices, result: int, sizes: tuple[int, int, int, int], dtype: DType, tf32: bool
    ) -> None:
        """`result = left @ right`, for `sizes` (count, rows, depth, columns), none of them 0.

        The operands have the `dtype`, and so has the result, except that the sums of float16 stay float32.
        """
        count, rows, depth, columns = sizes
        kind = DATA_TYPES[dtype.name]
        one, zero = map(ctypes.addressof, _DOUBLES if dtype == FLOAT64 else _SINGLES)
        compute = _COMPUTE_FLOAT64 if dtype == FLOAT64 else _COMPUTE_TF32 if tf32 and not kind else _COMPUTE_FLOAT32
        # cuBLAS is column-major, so it sees every matrix transposed, and computes result' = right' @ left'.
        head = (self._handle, int(right.transposed), int(left.transposed), columns, rows, depth, one)
        first = (right.address, kind, right.line_step)
        second = (left.address, kind, left.line_step)
        third = (result, DATA_TYPES["float64" if dtype == FLOAT64 else "float32"], columns)
        if count == 1:
            self._call("cublasGemmEx", *head, *first, *second, zero, *third, compute, _DEFAULT_ALGORITHM)
        else:
            stacks = (*first, right.stack_step, *second, left.stack_step, zero, *third, rows * columns, count)
            self._call("cublasGemmStridedBatchedEx", *head, *stacks, compute, _DEFAULT_ALGORITHM)
