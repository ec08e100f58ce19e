"""Data types, and stored tensors as arrays."""

import math
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from graphmill_engine.core.node import STRING, DType
from graphmill_engine.core.strings import cell_of, string_array
from graphmill_engine.support.errors import ModelError, UnsupportedError
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits
from graphmill_engine.support.mapping import Copier, Span

_NAMES = {code: name for name, code in TensorProto.DataType.items()}
_REFUSED = ("UNDEFINED", "COMPLEX64", "COMPLEX128")
_DTYPES = {code: np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in _NAMES if _NAMES[code] not in _REFUSED}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"The data type {_NAMES.get(code, code)} is not supported.")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return int(_CODES[dtype])


@dataclass
class TensorReader:
    """`folder` is where external data may be read from: that of the model's file, if it has one."""

    limits: Limits
    folder: Folder | None = None
    copier: Copier = field(default_factory=Copier)
    _unstored_bytes: int = 0

    def dense(self, tensor: TensorProto, raw: Span | None = None) -> NDArray[Any]:
        """`raw` stands in for the tensor's raw data, which has been kept from the parser."""
        dtype, shape = dtype_of(tensor.data_type), self._shape(tensor.dims, tensor.name)
        if dtype == STRING:  # Never from raw bytes, which would be taken for addresses.
            if len(tensor.string_data) != math.prod(shape):
                raise ModelError(f"The strings of the tensor {tensor.name!r} do not fill the shape {list(shape)}.")
            return np.asarray(string_array([cell_of(cell) for cell in tensor.string_data], shape))
        bits = _PACKED_BITS.get(_NAMES[tensor.data_type], 8 * dtype.itemsize)
        expected = (math.prod(shape) * bits + 7) // 8
        if tensor.data_location == TensorProto.EXTERNAL:
            content = self._external(tensor, expected)
        elif raw is not None:
            content = self.copier.copy(raw)
        elif tensor.HasField("raw_data"):
            content = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            return self._listed(tensor, shape)
        if content.size != expected:
            needs = f"{dtype} {list(shape)} takes {expected}"
            raise ModelError(f"The tensor {tensor.name!r} has {content.size} bytes, but {needs}.")
        if bits < 8:
            return self._listed(TensorProto(data_type=tensor.data_type, dims=shape, raw_data=content.tobytes()), shape)
        return (content != 0 if dtype == np.bool_ else content.view(dtype)).reshape(shape)

    def sparse(self, tensor: SparseTensorProto) -> NDArray[Any]:
        name = tensor.values.name
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), self._shape(tensor.dims, name)
        self._claim(math.prod(shape) * values.itemsize)
        array = np.full(shape, "", STRING) if values.dtype == STRING else np.zeros(shape, values.dtype)
        try:
            places = (indices, array.size) if indices.ndim == 1 else (indices.T, shape)
            array.flat[np.ravel_multi_index(tuple(np.atleast_2d(places[0])), places[1])] = values.reshape(len(indices))
        except (ValueError, TypeError):
            raise ModelError(f"The indices of the sparse tensor {name!r} do not fit its values and shape.") from None
        return array

    def _shape(self, dimensions: Sequence[int], name: str) -> tuple[int, ...]:
        self.limits.check("rank", len(dimensions), f"The rank of {name!r}")
        shape = tuple(dimensions)
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise ModelError(f"The tensor {name!r} has the impossible shape {list(shape)}.")
        return shape

    def _listed(self, tensor: TensorProto, shape: tuple[int, ...]) -> NDArray[Any]:
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, MemoryError):
            raise ModelError(f"The values of the tensor {tensor.name!r} do not fill the shape {list(shape)}.") from None

    def _claim(self, size: int) -> None:
        self._unstored_bytes += size
        self.limits.check("memory", self._unstored_bytes, "The size in bytes of the sparse and external tensors")

    def _external(self, tensor: TensorProto, size: int) -> NDArray[np.uint8]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        about = f"The tensor {tensor.name!r} keeps its data in the file {entries.get('location', '')[:200]!r}"
        if self.folder is None:
            raise UnsupportedError(
                f"{about}, but external data loads only for a model opened from a path. Send the model as one file, "
                "as written by onnx.save(onnx.load('model.onnx'), 'whole.onnx'), or upload its folder as an archive."
            )
        try:
            if not self.folder.holds(location := entries.get("location", "")):
                raise ModelError(f"{about}, which is outside the model's folder.")
            path = self.folder.file(location)
            if not stat.S_ISREG((status := path.stat()).st_mode):
                raise ModelError(f"{about}, which is not a regular file.")
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            if length != size or not 0 <= offset <= status.st_size - size:
                found = f"{length} at offset {offset} of its {status.st_size}"
                raise ModelError(f"{about}. It needs {size} bytes, but points to {found}.")
            self._claim(size)
            with path.open("rb") as file:
                return self.copier.copy(Span(file, offset, size))
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(f"{about}, which cannot be read: {getattr(error, 'strerror', error)}.") from None
