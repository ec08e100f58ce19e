"""NumPy's .npy and .npz."""

import io
import math
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from graphmill_engine.data.blocks import BLOCK_BYTES, Array, Block, Column, numbered, offsets
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.streams import field_of, select
from graphmill_engine.data.readers.zips import ZIP_ERRORS, open_member
from graphmill_engine.support.errors import DataError

LENGTHS_SUFFIX = ".lengths"
KEYS = ".keys"
_NPY_ERRORS = (*ZIP_ERRORS, SyntaxError, TypeError, tokenize.TokenError)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """numpy would allocate whatever length the header claims."""
    old = np.lib.format.read_magic(file) == (1, 0)
    length = file.read(2 if old else 4)
    header = io.BytesIO(length + file.read(min(int.from_bytes(length, "little"), 1 << 16)))
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(header)


class _Stored:
    """An array in .npy form that is read a few rows at a time, and never unpickled."""

    def __init__(self, file: IO[bytes], size: int, name: str, source: Source, kinds: str = "biuf") -> None:
        self.file, self.name, self.source, self.position = file, name, source, 0
        self.shape, by_column, self.dtype = _header(file)
        if self.dtype.kind not in kinds or not self.shape or self.shape[0] < 0 or min(self.shape[1:], default=1) < 1:
            raise DataError(f"{name}: expected rows of numbers, but got {self.dtype} of shape {self.shape}.")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not self.row_bytes or len(self) * self.row_bytes > size - file.tell():
            raise DataError(f"{name}, offset {size}: the file ends before its array of shape {self.shape} does.")
        self.whole = self._read(len(self)).reshape(self.shape, order="F") if by_column else None

    def __len__(self) -> int:
        return self.shape[0]

    def _read(self, count: int) -> Array:
        self.source.reserve(count * self.row_bytes, self.name)
        return np.frombuffer(bytearray(self.file.read(count * self.row_bytes)), self.dtype)

    def take(self, count: int) -> Array:
        self.position += count
        if self.position > len(self):
            raise DataError(f"{self.name}: the lengths add up to more than its {len(self)} rows.")
        rows = self._read(count) if self.whole is None else self.whole[self.position - count : self.position]
        return np.ascontiguousarray(rows.reshape(count, *(self.shape[1:] or (1,))), self.dtype.newbyteorder("="))


def read_npy(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "streams", "precision")
    name, (stream, options) = config.path("file"), config.only_stream("features")
    with source.binary(name, main=True) as file:
        try:
            stored = _Stored(file.file, file.size, name, source)
            if options.count("dim") not in (None, math.prod(stored.shape[1:])):
                raise options.wrong("dim", f"{math.prod(stored.shape[1:])}, as in {name}")
            yield from _blocks({stream: (stored, None)}, None, source)
        except _NPY_ERRORS as error:
            raise DataError(f"{name}: the .npy file cannot be read: {error}.") from None


def read_npz(config: Config, source: Source) -> Iterator[Block]:
    """Each array is a stream. `<stream>.lengths` divides one into sequences, and `.keys` names them."""
    config.allow("file", "streams", "precision")
    name = config.path("file")
    with source.open(name, main=True) as file, ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

            def stored(key: str, kinds: str = "biuf") -> _Stored:
                content = stack.enter_context(open_member(archive, members[key]))
                return _Stored(content, members[key].file_size, f"{name}, array {key!r}", source, kinds)

            def beside(key: str, kinds: str) -> _Stored | None:
                return stored(key, kinds) if key in members else None

            wanted = {field_of(key, options) for key, options in config.streams("field", "alias").items()}
            fields = [key for key in members if key != KEYS and not key.endswith(LENGTHS_SUFFIX)]
            fields = [key for key in fields if key in wanted] if wanted and wanted <= set(fields) else fields
            chosen = select(config, {key: math.prod(stored(key).shape[1:]) for key in fields})
            if not chosen:
                raise DataError(f"{name}: the file has no arrays.")
            streams = {key: (stored(field), beside(field + LENGTHS_SUFFIX, "iu")) for key, field in chosen.items()}
            yield from _blocks(streams, beside(KEYS, "U"), source)
        except _NPY_ERRORS as error:
            raise DataError(f"{name}: the .npz file cannot be read: {error}.") from None


def _blocks(
    streams: dict[str, tuple[_Stored, _Stored | None]], keys: _Stored | None, source: Source
) -> Iterator[Block]:
    counted = [rows if lengths is None else lengths for rows, lengths in streams.values()]
    total = len(counted[0])
    for other in counted if keys is None else [*counted, keys]:
        if len(other) != total:
            raise DataError(f"{other.name}: it has {len(other)} sequences, but {counted[0].name} has {total}.")
    average = sum(rows.row_bytes * len(rows) for rows, _ in streams.values()) // max(total, 1)
    step = min(max(1, BLOCK_BYTES // max(average, 1)), 1 << 16)
    for first in range(0, total, step):
        source.cancellation.check()
        count, columns = min(step, total - first), {}
        for name, (rows, stored_lengths) in streams.items():
            lengths = np.ones(count, np.int64) if stored_lengths is None else stored_lengths.take(count).ravel()
            if lengths.size != count or lengths.min() < 0 or lengths.max() > len(rows):
                raise DataError(f"{rows.name}: its lengths must be a list of numbers from 0 to {len(rows)}.")
            columns[name] = Column(rows.take(int(offsets(lengths)[-1])), lengths.astype(np.int64))
        yield Block(numbered(first, count) if keys is None else _keys(keys, count), columns)
    for rows, _ in streams.values():
        if rows.position != len(rows):
            raise DataError(f"{rows.name}: it has {len(rows)} rows, but its lengths add up to {rows.position}.")


def _keys(stored: _Stored, count: int) -> list[str]:
    keys = stored.take(count)
    if keys.size != count or keys.view(np.uint32).max() > 0x10FFFF:
        raise DataError(f"{stored.name}: expected a list of strings.")
    return [str(key) for key in keys.ravel()]
