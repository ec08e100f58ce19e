"""Keeping a model's weights out of memory until they are read.

Most weights are read once, to be packed. They are mapped from a copy in a temporary file that has no name. The
model's own file will not do: its owner may overwrite it, which would change answers, or cut it short, which would
crash the process.
"""

import io
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.support.buffers import ALIGNMENT

_LEAST_MAPPED_BYTES = 64 << 10
_BYTES_IN_MEMORY = 4 << 20
"""The first so many stay in memory, so that a small model needs no file."""
_FIRST_FILE_BYTES = 32 << 20


class Span(NamedTuple):
    """Some bytes of an open file."""

    file: BinaryIO
    start: int
    size: int

    @classmethod
    def whole(cls, file: BinaryIO) -> "Span":
        return cls(file, 0, file.seek(0, os.SEEK_END))

    def read(self) -> bytes:
        self.file.seek(self.start)
        if len(content := self.file.read(self.size)) < self.size:
            raise _cut_short()
        return content


def _cut_short() -> OSError:
    return OSError(0, "the file became shorter while it was being read")


class _Mapping(mmap.mmap):
    """One of ours. Dropping the pages of a caller's own mapping could lose what was written to them."""


class Copier:
    """Makes the copies for one model. They outlive it, and each file goes with the last array that lies in it."""

    def __init__(self) -> None:
        self._copied = 0
        self._can_map = sys.platform == "linux"
        self._file: BinaryIO | None = None
        self._mapping: _Mapping | bytes = b""
        self._used = 0

    def close(self) -> None:
        if self._file:
            self._file.close()

    def copy(self, span: Span) -> NDArray[np.uint8]:
        """The bytes, on an address that suits any dtype. They are in memory if there is no room for them on disk."""
        self._copied += span.size
        if self._can_map and span.size >= _LEAST_MAPPED_BYTES and self._copied > _BYTES_IN_MEMORY:
            with suppress(OSError):
                return self._mapped(span)
            self._can_map = False
        array = np.empty(span.size, np.uint8)
        span.file.seek(span.start)
        if span.file.readinto(array.data) < span.size:  # type: ignore[attr-defined]
            raise _cut_short()
        return array

    def _mapped(self, span: Span) -> NDArray[np.uint8]:
        if self._file is None or self._used + span.size > len(self._mapping):
            # A mapping holds a file descriptor, so the files double. What is not written takes no room.
            size = max(span.size, 2 * len(self._mapping), _FIRST_FILE_BYTES)
            self.close()
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.truncate(size)
            self._mapping, self._used = _Mapping(self._file.fileno(), size, access=mmap.ACCESS_READ), 0
        start = self._file.seek(self._used)
        _append(span, self._file)
        self._used += span.size + -span.size % ALIGNMENT
        return np.frombuffer(self._mapping, np.uint8, span.size, start)


def _append(span: Span, target: BinaryIO) -> None:
    """By system calls, since writing to a mapping would crash on a full disk."""
    position, end = span.start, span.start + span.size
    while position < end:
        if isinstance(span.file, io.BytesIO):
            count = target.write(memoryview(span.file.getvalue())[position:end])
        else:
            count = os.sendfile(target.fileno(), span.file.fileno(), position, end - position)
        if not count:
            raise _cut_short()
        position += count


class MappedPages:
    """The memory of those arrays that are mapped, and of the others in their files."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self._mappings = {owner for owner in map(_owner, arrays) if owner is not None}

    def drop(self) -> None:
        """Give it back to the system. What is read afterwards comes from the file again."""
        for mapping in self._mappings:
            with suppress(OSError):  # The process may have locked its memory.
                mapping.madvise(mmap.MADV_DONTNEED)


def _owner(array: object) -> _Mapping | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return array if isinstance(array, _Mapping) else None
