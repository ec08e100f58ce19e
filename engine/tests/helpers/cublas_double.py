"""Strict stand-ins for cuBLAS and cuBLASLt, after cublas_api.h, cublasLt.h and the cuBLAS manual.

Matrices are column-major. Arguments must also fit the signatures that the target declares to ctypes.
"""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np

from card_double import BFLOAT16, as_tf32, library_relu, machine, strided, submit_library_work
from graphmill_engine.targets.cuda import blas, blas_lt

SUCCESS, NOT_INITIALIZED, INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 0, 1, 7, 13, 15
R_32F, R_64F, R_16F, R_8I, R_32I, R_16BF = 0, 1, 2, 3, 10, 14
DTYPES = {R_32F: "float32", R_64F: "float64", R_16F: "float16", R_8I: "int8", R_32I: "int32", R_16BF: BFLOAT16}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32I, COMPUTE_TF32 = 68, 70, 72, 77
SCALES = {COMPUTE_32F: R_32F, COMPUTE_TF32: R_32F, COMPUTE_64F: R_64F, COMPUTE_32I: R_32I}
SUPPORTED = {
    (COMPUTE_32F, R_32F, R_32F),
    (COMPUTE_32F, R_16F, R_16F),
    (COMPUTE_32F, R_16F, R_32F),
    (COMPUTE_32F, R_16BF, R_16BF),
    (COMPUTE_32F, R_16BF, R_32F),
    (COMPUTE_TF32, R_32F, R_32F),
    (COMPUTE_64F, R_64F, R_64F),
    (COMPUTE_32I, R_8I, R_32I),
}
"""The type to compute in, that of A and B, and that of C."""


class _Status(Exception):
    pass


def _require(condition, status):
    if not condition:
        raise _Status(status)


def _read(address, dtype):
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0].item()


def _stack(address, kind, leading, stride, rows, columns, count):
    _require(leading >= rows, INVALID_VALUE)
    return strided(address, DTYPES[kind], (count, rows, columns), (stride, 1, leading))


class _Library:
    def __init__(self, name, signatures):
        self.name, self.signatures = name, signatures
        self.objects, self.numbers = {}, itertools.count(1)

    def __getattr__(self, name):
        def call(*arguments):
            for kind, argument in zip(self.signatures[name], arguments, strict=True):
                kind.from_param(argument)
            try:
                function = getattr(type(self), "destroy" if "Destroy" in name else f"_{name}")
                function(self, *(x.value if isinstance(x, ctypes.c_void_p) else x for x in arguments))
            except _Status as status:
                return status.args[0]
            return SUCCESS

        return call

    def create(self, pointer, **fields):
        pointer[0] = number = next(self.numbers)
        self.objects[number] = SimpleNamespace(**fields)

    def destroy(self, number):
        del self.objects[number]

    def check_types(self, compute, a, b, c):
        _require(a == b and (compute, a, c) in SUPPORTED, NOT_SUPPORTED)
        _require(a != R_16BF or machine.capability >= 80, NOT_SUPPORTED)
        _require(machine.faults.get(self.name) != "has no kernel", NOT_SUPPORTED)

    def product(self, compute, left, right):
        if compute == COMPUTE_TF32 or (machine.faults.get(self.name) == "uses TF32" and left.dtype == np.float32):
            left, right = as_tf32(left), as_tf32(right)
        return left.astype(DTYPES[SCALES[compute]]) @ right.astype(DTYPES[SCALES[compute]])

    def submit(self, stream, compute, words, find, work):
        _require(machine.faults.get(self.name) != "fails", EXECUTION_FAILED)
        machine.compute_types.add(compute)
        submit_library_work(self.name, stream, words, find, work)


class Cublas(_Library):
    def __init__(self):
        super().__init__("cuBLAS", blas.SIGNATURES)

    def _cublasCreate_v2(self, pointer):
        _require(machine.faults.get(self.name) != "missing", NOT_INITIALIZED)
        self.create(pointer, stream=0, workspace=None)

    def _cublasSetMathMode(self, handle, mode):
        _require(mode & ~16 in (0, 2, 3), INVALID_VALUE)

    def _cublasSetStream_v2(self, handle, stream):
        self.objects[handle].stream, self.objects[handle].workspace = stream, None

    def _cublasSetWorkspace_v2(self, handle, address, size):
        _require(address % 256 == 0, INVALID_VALUE)
        self.objects[handle].workspace = strided(address, "uint8", (size,), (1,))

    def _cublasGemmEx(self, *given):
        self._cublasGemmStridedBatchedEx(*given[:10], 0, *given[10:13], 0, *given[13:17], 0, 1, *given[17:])

    def _cublasGemmStridedBatchedEx(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert self.objects[handle].workspace is not None, "It would allocate one, which a graph must not."
        self.check_types(compute, a[1], b[1], c[1])
        if compute == COMPUTE_32I:
            _require(not any(number % 4 for number in (a[0], a[2], b[0], b[2])), NOT_SUPPORTED)
        assert [_read(factor, DTYPES[SCALES[compute]]) for factor in (alpha, beta)] == [1, 0]

        def find():
            left = _stack(*a, k, m, count).mT if flip_a else _stack(*a, m, k, count)
            right = _stack(*b, n, k, count).mT if flip_b else _stack(*b, k, n, count)
            return _stack(*c, m, n, count), left, right

        words = [np.dtype(DTYPES[a[1]]).name]
        self.submit(self.objects[handle].stream, compute, words, find, lambda *both: self.product(compute, *both))


class CublasLt(_Library):
    def __init__(self):
        super().__init__("cuBLASLt", blas_lt.SIGNATURES)

    def _set(self, attributes, number, attribute, address, size):
        name, dtype = attributes[attribute]
        _require(size == np.dtype(dtype).itemsize, INVALID_VALUE)
        setattr(self.objects[number], name, _read(address, dtype))

    def _cublasLtCreate(self, pointer):
        _require(machine.faults.get(self.name) != "missing", NOT_INITIALIZED)
        self.create(pointer)

    def _cublasLtMatmulDescCreate(self, pointer, compute, scale):
        _require(SCALES[compute] == scale, INVALID_VALUE)
        self.create(pointer, compute=compute, flip_a=0, flip_b=0, epilogue=1, bias=0)

    def _cublasLtMatmulDescSetAttribute(self, *given):
        self._set({3: ("flip_a", "i4"), 4: ("flip_b", "i4"), 7: ("epilogue", "u4"), 8: ("bias", "u8")}, *given)

    def _cublasLtMatrixLayoutCreate(self, pointer, kind, rows, columns, leading):
        self.create(pointer, kind=kind, rows=rows, columns=columns, leading=leading, count=1, stride=0)

    def _cublasLtMatrixLayoutSetAttribute(self, *given):
        self._set({5: ("count", "i4"), 6: ("stride", "i8")}, *given)

    def _cublasLtMatmulPreferenceCreate(self, pointer):
        self.create(pointer, workspace=0, schemes=7, a=256, b=256, c=256, d=256)

    def _cublasLtMatmulPreferenceSetAttribute(self, *given):
        alignments = {number: (name, "u4") for number, name in enumerate("abcd", 5)}
        self._set({1: ("workspace", "u8"), 3: ("schemes", "u4"), **alignments}, *given)

    def _check(self, operation, a, b, c, d):
        self.check_types(operation.compute, a.kind, b.kind, c.kind)
        (m, k), (depth, n) = (
            (x.rows, x.columns)[:: -1 if flip else 1] for x, flip in ((a, operation.flip_a), (b, operation.flip_b))
        )
        _require(k == depth and (m, n) == (c.rows, c.columns) == (d.rows, d.columns), INVALID_VALUE)
        _require(a.count == b.count == c.count == d.count and c.kind == d.kind, INVALID_VALUE)
        _require(operation.epilogue in (1, 2, 4, 6) and (operation.bias or not operation.epilogue & 4), INVALID_VALUE)
        _require(operation.epilogue == 1 or a.kind != R_8I, NOT_SUPPORTED)

    def _cublasLtMatmulAlgoGetHeuristic(self, handle, *given):
        operation, *layouts, preference = (self.objects[number] for number in given[:6])
        wanted, results, found = given[6:]
        assert wanted == 1 and not preference.schemes & 5, "It may then split a sum in the type of the result."
        self._check(operation, *layouts)
        # An algorithm, its workspace and its status, at their places in the structure.
        fields = (ctypes.c_uint64 * 12).from_address(ctypes.addressof(results.contents))
        assert ctypes.sizeof(results.contents) == ctypes.sizeof(fields)
        bias_alignment = operation.bias & -operation.bias or 1
        fields[:10] = [
            preference.a,
            preference.b,
            preference.c,
            preference.d,
            bias_alignment,
            preference.workspace,
            0,
            0,
            preference.workspace,
            0,
        ]
        found[0] = 1

    def _cublasLtMatmul(self, handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, *rest):
        algorithm, workspace, workspace_bytes, stream = rest
        operation, *layouts = (SimpleNamespace(**vars(self.objects[x])) for x in (operation, of_a, of_b, of_c, of_d))
        self._check(operation, *layouts)
        *alignments, needed = (ctypes.c_uint64 * 6).from_address(algorithm)
        _require(not any(x % by for x, by in zip((a, b, c, d, operation.bias), alignments, strict=True)), NOT_SUPPORTED)
        _require(workspace % 256 == 0 and workspace_bytes >= needed, INVALID_VALUE)
        strided(workspace, "uint8", (workspace_bytes,), (1,))
        scale = DTYPES[SCALES[operation.compute]]
        alpha, beta, has_bias, has_relu = (
            _read(alpha, scale),
            _read(beta, scale),
            operation.epilogue & 4,
            operation.epilogue & 2,
        )

        def find():
            left, right, added, result = (
                _stack(address, x.kind, x.leading, x.stride, x.rows, x.columns, x.count)
                for address, x in zip((a, b, c, d), layouts, strict=True)
            )
            # The bias has the type of D, and one element for each of its rows.
            bias = strided(operation.bias, result.dtype, (result.shape[1], 1), (1, 0)) if has_bias else np.zeros(1)
            return result, left.mT if operation.flip_a else left, right.mT if operation.flip_b else right, added, bias

        def work(left, right, added, bias):
            values = alpha * self.product(operation.compute, left, right) + (beta and beta * added.astype(scale))
            return library_relu(self.name, values + bias.astype(scale)) if has_relu else values + bias.astype(scale)

        words = [np.dtype(DTYPES[layouts[0].kind]).name]
        words += [word for word, used in (("bias", has_bias), ("residual", beta), ("relu", has_relu)) if used]
        self.submit(stream, operation.compute, words, find, work)
