"""The protobuf `Dictionary` that a CNTK model file is, as Python values.

The schema is a dozen fields, so this reads the wire format directly.
"""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.formats import wire
from graphmill_engine.support.errors import ModelError, UnsupportedError

LARGE_FILE = b"ktnc"
"""Starts a file whose arrays follow the protobuf, because together they may pass its limit of 2 GB."""
DATA_TYPES = {1: "float32", 2: "float64", 4: "float16", 5: "int8", 6: "int16"}
_STORED_AS = {"float32": "<f4", "float64": "<f8", "float16": "<f4", "int8": "i1", "int16": "<i2"}
_START = re.compile(rb"(\x08[\x01-\x7f])?\x12[\x80-\xff]{0,4}[\x01-\x7f]\x0a[\x01-\x7f][ -~]{1,127}\x12")
_DEEPEST = 24
_MOST_AXES = 64


class FileShape(tuple[int, ...]):
    """Dimensions in file order, the reverse of numpy's. -1 is inferred, -3 free, and (-2,) an unknown rank."""


@dataclass(frozen=True)
class FileAxis:
    index: int
    name: str
    ordered: bool


@dataclass(eq=False)
class FileArray:
    """`values` is None until the data after a large file's protobuf has been read."""

    dtype: str
    shape: tuple[int, ...]
    values: NDArray[Any] | None = None

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_STORED_AS[self.dtype]).itemsize

    def fill(self, data: memoryview) -> None:
        if len(data) != self.stored_bytes:
            raise damaged(f"an array of shape {list(self.shape)} needs {self.stored_bytes} bytes, but has {len(data)}")
        with np.errstate(all="ignore"):
            # A copy is aligned, and does not keep the whole file alive.
            self.values = np.frombuffer(data, _STORED_AS[self.dtype]).astype(self.dtype).reshape(self.shape)


def damaged(reason: str) -> ModelError:
    return ModelError(f"The CNTK model file is damaged or cut short: {reason}.")


def _fields(message: Any) -> dict[int, Any]:
    """Each field's integer or bytes, by its number."""
    return {tag >> 3: value for tag, value, _ in wire.fields(_bytes(message))}


def _repeated(message: Any, number: int) -> Iterator[Any]:
    return (value for tag, value, _ in wire.fields(_bytes(message)) if tag >> 3 == number)


def _bytes(value: Any) -> memoryview:
    if isinstance(value, int):
        raise damaged("a number stands where text or a message belongs")
    return memoryview(b"") if value is None else value


def _integer(value: Any) -> int:
    if isinstance(value, memoryview):
        raise damaged("a message stands where a number belongs")
    return value or 0


def signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _text(value: Any) -> str:
    return str(_bytes(value), "utf-8", "replace")


def _float(value: Any, code: str) -> float:
    if value is not None and len(_bytes(value)) != struct.calcsize(code):
        raise damaged("a floating-point number has the wrong size")
    return 0.0 if value is None else float(struct.unpack(code, value)[0])


def _shape(data: memoryview) -> FileShape:
    sizes: list[int] = []
    for value in _repeated(data, 1):
        sizes += [value] if isinstance(value, int) else wire.varints(value[: 10 * (_MOST_AXES + 1)])
        if len(sizes) > _MOST_AXES:
            raise damaged(f"a shape has more than {_MOST_AXES} axes")
    return FileShape(map(signed, sizes))


def _array(data: memoryview) -> FileArray:
    fields = _fields(data)
    if (dtype := DATA_TYPES.get(code := _integer(fields.get(1)))) is None:
        raise damaged(f"an array has the unknown data type {code}")
    if _integer(fields.get(2)):
        raise UnsupportedError("The model holds a parameter in sparse storage, which CNTK does not write.")
    array = FileArray(dtype, _shape(_bytes(fields.get(3)))[::-1])
    if min(array.shape, default=0) < 0 or math.prod(size or 1 for size in array.shape) >= 2**56:
        raise damaged(f"an array has the shape {list(array.shape)}")
    for number in {4, 5, 6, 7} & set(fields):
        parts = [_bytes(part) for part in _repeated(fields[number], 1)]
        stored = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
        if number == 7:
            zigzag = np.fromiter(wire.varints(stored), np.uint64)
            stored = ((zigzag >> 1) ^ -(zigzag & 1)).astype("<i2").data.cast("B") if zigzag.size else stored
        if stored:
            array.fill(stored)
    if not array.stored_bytes:
        array.fill(memoryview(b""))
    return array


def _value(data: memoryview, depth: int) -> Any:
    if depth > _DEEPEST:  # This bounds the recursion.
        raise damaged(f"its values are nested more than {_DEEPEST} deep")
    fields = _fields(data)
    kind = _integer(fields.get(2))
    payload = fields.get(kind + 2)
    match kind:
        case 0:
            return None
        case 1:
            return bool(_integer(payload))
        case 2:
            return signed(_integer(payload))
        case 3:
            return _integer(payload)
        case 4 | 5:
            return _float(payload, "<f" if kind == 4 else "<d")
        case 6:
            return _text(payload)
        case 7:
            return _shape(_bytes(payload))
        case 8:
            axis = _fields(payload)
            return FileAxis(signed(_integer(axis.get(1))), _text(axis.get(2)), bool(_integer(axis.get(3))))
        case 9:
            return [_value(_bytes(item), depth + 1) for item in _repeated(payload, 1)]
        case 10:
            return _dictionary(_bytes(payload), depth + 1)
        case 11:
            return _array(_bytes(payload))
    raise damaged(f"a value has the unknown type {kind}")


def _dictionary(data: memoryview, depth: int) -> dict[str, Any]:
    entries = map(_fields, _repeated(data, 2))
    return {_text(entry.get(1)): _value(_bytes(entry.get(2)), depth) for entry in entries}


def is_dictionary(data: bytes) -> bool:
    """Whether a file starts as CNTK's do: a version, then an entry with a key and a value.

    An ONNX model also starts with a version and field 2, but that field is its producer's name.
    """
    return data.startswith(LARGE_FILE) or _START.match(data) is not None


def read_dictionary(data: bytes) -> tuple[dict[str, Any], memoryview | None]:
    """The file's dictionary, and for a large file the array data that follows it."""
    view, is_large = memoryview(data), data.startswith(LARGE_FILE)
    start, end = (8, 8 + int.from_bytes(view[4:8], "little")) if is_large else (0, len(view))
    if end > len(view):
        raise damaged(f"its header announces {end:,} bytes, but it has {len(view):,}")
    try:
        return _dictionary(view[start:end], 0), view[end:] if is_large else None
    except wire.WireError as error:
        raise damaged(str(error)) from None
