"""cuBLASLt: a product whose bias, residual, ReLU and rounding happen in the same kernel."""

import ctypes
import functools
import weakref
from ctypes import POINTER, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from graphmill_engine.core.node import DType
from graphmill_engine.support.caching import Recent
from graphmill_engine.targets.cuda.blas import (
    DATA_TYPES,
    SUM_TYPES,
    WORKSPACE_BYTES,
    Addresses,
    Matrices,
    MatrixProduct,
    call,
    compute_type,
    zero_and_one,
)
from graphmill_engine.targets.cuda.libraries import Epilogue, Library, NoKernelError, bind, locate

# The numbers of cublasLt.h.
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND, _EPILOGUE, _BIAS_ADDRESS = 3, 4, 7, 8
_NO_EPILOGUE, _RELU, _BIAS = 1, 2, 4
_BATCH_COUNT, _BATCH_STEP = 5, 6
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2
"""The other ways to split a sum round its parts to the type of the result."""

_BEST_ALIGNMENT = 256
_MOST_SETUPS = 1024


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_NEW, _ATTRIBUTE = POINTER(c_void_p), [c_void_p, c_int, c_void_p, c_size_t]
SIGNATURES: dict[str, list[Any]] = {
    "cublasLtCreate": [_NEW],
    "cublasLtDestroy": [c_void_p],
    "cublasLtMatmulDescCreate": [_NEW, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulDescDestroy": [c_void_p],
    "cublasLtMatrixLayoutCreate": [_NEW, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatrixLayoutSetAttribute": _ATTRIBUTE,
    "cublasLtMatrixLayoutDestroy": [c_void_p],
    "cublasLtMatmulPreferenceCreate": [_NEW],
    "cublasLtMatmulPreferenceSetAttribute": _ATTRIBUTE,
    "cublasLtMatmulPreferenceDestroy": [c_void_p],
    "cublasLtMatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, POINTER(Heuristic), POINTER(c_int)],
    "cublasLtMatmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


@functools.cache
def load_library() -> Any:
    return bind(locate("cublasLt"), SIGNATURES)


class _Opaque:
    """One of the library's objects. The names of its functions all start with `prefix`."""

    def __init__(self, library: Any, prefix: str, *arguments: int) -> None:
        self.library, self._prefix, self.pointer = library, prefix, c_void_p()
        call(library, f"{prefix}Create", ctypes.pointer(self.pointer), *arguments)
        weakref.finalize(self, getattr(library, f"{prefix}Destroy"), self.pointer).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        place = ctypes.addressof(value), ctypes.sizeof(value)
        call(self.library, f"{self._prefix}SetAttribute", self.pointer, attribute, *place)


class Setup:
    """The descriptors of one product, and the algorithm that the library expects to be fastest for it."""

    def __init__(self, handle: _Opaque, product: MatrixProduct, epilogue: Epilogue, alignment: int) -> None:
        library, (count, rows, depth, columns, left, right, self.dtype, tf32) = handle.library, product

        def layout(dtype: DType, matrices: Matrices, shape: tuple[int, int]) -> _Opaque:
            """The library is column-major, so each of our lines is one of its columns."""
            lines, length = shape[::-1] if matrices.transposed else shape
            made = _Opaque(library, "cublasLtMatrixLayout", DATA_TYPES[dtype.name], length, lines, matrices.line_step)
            if count > 1:
                made.set(_BATCH_COUNT, c_int32(count))
                made.set(_BATCH_STEP, c_int64(matrices.stack_step))
            return made

        # As with cuBLAS, it computes result' = right' @ left'. Its bias goes by its rows, which are our columns.
        self.first, self.second = layout(self.dtype, right, (depth, columns)), layout(self.dtype, left, (rows, depth))
        self.result = layout(epilogue.dtype, Matrices(False, columns, rows * columns), (rows, columns))
        sums = DATA_TYPES[SUM_TYPES[self.dtype.name]]
        self.operation = _Opaque(library, "cublasLtMatmulDesc", compute_type(self.dtype, tf32), sums)
        self.operation.set(_TRANSPOSE_FIRST, c_int32(right.transposed))
        self.operation.set(_TRANSPOSE_SECOND, c_int32(left.transposed))
        has_bias = epilogue.bias is not None
        self.operation.set(_EPILOGUE, c_uint32(_BIAS * has_bias + _RELU * epilogue.relu or _NO_EPILOGUE))
        if has_bias:  # The search only looks at how this address is aligned. Each call sets the real one.
            self.operation.set(_BIAS_ADDRESS, c_void_p(alignment))
        self.heuristic = self._search(handle, alignment)

    def _search(self, handle: _Opaque, alignment: int) -> Heuristic:
        preference = _Opaque(handle.library, "cublasLtMatmulPreference")
        preference.set(_MOST_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        preference.set(_REDUCTION_SCHEMES, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute in _ALIGNMENTS:
            preference.set(attribute, c_uint32(alignment))
        best, found = Heuristic(), c_int()
        parts = handle, self.operation, self.first, self.second, self.result, self.result, preference
        answers = ctypes.pointer(best), ctypes.pointer(found)
        call(handle.library, "cublasLtMatmulAlgoGetHeuristic", *(part.pointer for part in parts), 1, *answers)
        if not found.value or best.status:
            raise NoKernelError("It found no algorithm.")
        return best


class BlasLt(Library):
    name = "cuBLASLt"

    def __init__(self, cupy: Any) -> None:
        self._handle = _Opaque(load_library(), "cublasLt")
        self._workspace = cupy.empty(WORKSPACE_BYTES, "uint8")
        self._setups: Recent[tuple[MatrixProduct, Epilogue, int], Setup] = Recent(_MOST_SETUPS)

    def set_up(self, product: MatrixProduct, epilogue: Epilogue, addresses: Addresses) -> Setup:
        key = product, epilogue, min(_BEST_ALIGNMENT, *(address & -address for address in addresses if address))
        return self._setups.get(key) or self._setups.remember(key, Setup(self._handle, *key))

    def multiply(self, setup: Setup, addresses: Addresses, stream: int) -> None:
        """The bias and the residual have the type of the result."""
        zero, one = zero_and_one(setup.dtype)
        if addresses.bias:
            setup.operation.set(_BIAS_ADDRESS, c_void_p(addresses.bias))
        operands = addresses.right, setup.first.pointer, addresses.left, setup.second.pointer
        added = one if addresses.residual else zero, addresses.residual or addresses.result, setup.result.pointer
        result = addresses.result, setup.result.pointer
        means = ctypes.addressof(setup.heuristic.algorithm), self._workspace.data.ptr, WORKSPACE_BYTES, stream
        head = self._handle.pointer, setup.operation.pointer
        call(self._handle.library, "cublasLtMatmul", *head, one, *operands, *added, *result, *means)
