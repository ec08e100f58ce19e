"""Tensors in binary: .npy parts of a multipart body in, an .npz file out. Nothing is ever unpickled."""

import io
import math
import tokenize
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

import graphmill_engine as gm
from graphmill.errors import MalformedError
from graphmill.wire.tensors import Array, checked_shape, widened

_MOST_PARTS = 10_000
_LONGEST_KEY = 65_535 - len(".npy")


def only_part(name: str, parts: list[memoryview]) -> memoryview:
    if len(parts) > 1:
        raise MalformedError(f"The multipart body has two parts called {name[:80]!r}.")
    return parts[0]


def is_npy(content: bytes | memoryview) -> bool:
    return content[:6] == b"\x93NUMPY"


def read_parts(body: bytes, content_type: bytes) -> dict[str, list[memoryview]]:
    """For each name, its parts of a multipart/form-data body: in order, and uncopied."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise MalformedError("The multipart Content-Type has no boundary. Let the HTTP client set it.")
    reader = _PartReader()
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: reader.field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: reader.value.extend(data[start:end]),
                "on_header_end": reader.end_header,
                "on_part_data": lambda data, start, end: reader.pieces.append(memoryview(data)[start:end]),
                "on_part_end": reader.end_part,
                "on_end": reader.end,
            },
        )
        parser.write(body)
    except FormParserError as error:
        raise MalformedError(f"The multipart body is malformed: {error}.") from None
    if body and not reader.complete:
        raise MalformedError("The multipart body stops before its closing boundary.")
    return reader.parts


class _PartReader:
    def __init__(self) -> None:
        self.parts: dict[str, list[memoryview]] = {}
        self._count = 0
        self.field, self.value = bytearray(), bytearray()
        self.pieces: list[memoryview] = []
        self.complete = False
        self._name = ""

    def end_header(self) -> None:
        if self.field.lower() == b"content-disposition":
            name = parse_options_header(bytes(self.value))[1].get(b"name", b"")
            self._name = name.decode(errors="replace").replace("%22", '"')
        self.field.clear()
        self.value.clear()

    def end_part(self) -> None:
        self._count += 1
        if self._count > _MOST_PARTS:
            raise gm.LimitError(f"The multipart body has more than {_MOST_PARTS:,} parts.")
        content = self.pieces[0] if len(self.pieces) == 1 else memoryview(b"".join(self.pieces))
        self.parts.setdefault(self._name, []).append(content)
        self._name, self.pieces = "", []

    def end(self) -> None:
        self.complete = True


def read_npy(content: bytes | memoryview, what: str) -> Array:
    """The array in an .npy file. Its size is checked against the bytes that came, before anything is allocated."""
    start = bytes(content[:12])
    if not is_npy(start) or len(start) < 12 or start[6] not in (1, 2, 3):
        raise gm.InputError(f"{what} must be an .npy file, as numpy.save writes, but it starts with {start!r}.")
    end = 10 + int.from_bytes(start[8:10], "little") if start[6] == 1 else 12 + int.from_bytes(start[8:], "little")
    try:
        shape, fortran, dtype = _npy_header(bytes(content[: min(end, 4096)]))
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError):
        raise gm.InputError(f"{what} is an .npy file with a damaged header.") from None
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise gm.InputError(f"{what} must hold numbers, but its dtype is {dtype}. Pickled objects are never read.")
    checked_shape(list(shape), what)
    needed, found = math.prod(shape) * dtype.itemsize, len(content) - end
    if needed != found:
        raise gm.InputError(f"{what} is {dtype.name} {list(shape)}, which needs {needed:,} bytes, but has {found:,}.")
    return usable(np.frombuffer(content[end:], dtype).reshape(shape, order="F" if fortran else "C"))


def usable(array: Array) -> Array:
    """An array over bytes from the network, as native code expects one."""
    if array.dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0)
    if array.flags.aligned and array.flags.c_contiguous and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def write_npz(arrays: Mapping[str, Array]) -> memoryview:
    for key in arrays:
        if "\0" in key or len(key.encode()) > _LONGEST_KEY:
            expected = f"has no NUL and at most {_LONGEST_KEY:,} bytes"
            raise gm.InputError(f"A key of an .npz reply {expected}, unlike {key[:80]!r}. Ask for JSON.")
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **{key: widened(array) for key, array in arrays.items()})
    return file.getbuffer()


@lru_cache(maxsize=256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(header[8:])
    read = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # numpy warns of files that Python 2 wrote.
        return read(file)
