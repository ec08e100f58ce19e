"""CNTK's binary formats: CBF, LibSVM binary, SparsePC, and the sectioned files of BinaryReader."""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.core.sparse import Sparse, join_rows
from graphmill_engine.data.blocks import BLOCK_BYTES, Block, Column, Record, Rows, gather, numbered, sparse_rows
from graphmill_engine.data.config import LARGEST_DIMENSION, Config
from graphmill_engine.data.readers.source import Bytes, Source
from graphmill_engine.data.readers.streams import select
from graphmill_engine.data.text import shown
from graphmill_engine.support.errors import DataError

CBF_MAGIC = b"nib_ktnc"

# Magic, version, header size, children, type, data kind, bytes per element, struct id, elements per record, flags,
# writer id; element count, label kind, label dimension; name; size, size with children. The children's offsets follow.
SECTION_HEADER = struct.Struct("<11H10xQ2H84x128s2Q")
FILE_MAGIC, SECTION_MAGIC, UNFINISHED_MAGIC, SECTION_VERSION = 0xACE9, 0x4ACE, 0xBAD1, 0x0100
FILE_SECTION, DATA_SECTION, LABEL_SECTION, ONE_HOT_SECTION = 1, 2, 3, 6
FLOAT_DATA, INTEGER_DATA = 1, 3


def _describe(file: Bytes, dims: dict[str, int], name: bytes, dim: int) -> str:
    """Add a stream to `dims`."""
    text = name.decode(errors="replace")
    if not 0 < dim <= LARGEST_DIMENSION:
        raise file.fault(f"the stream {shown(text)} has the dimension {dim}")
    if text in dims:
        raise file.fault(f"there are two streams called {shown(text)}")
    dims[text] = dim
    return text


def read_cbf(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "streams", "precision")
    with source.binary(config.path("file"), main=True) as file:
        magic, version = file.unpack("<8sI", "the start of a CBF file")
        if magic != CBF_MAGIC or version != 1:
            raise file.fault(f"expected a CBF file of version 1, but it starts with {shown(magic)}, version {version}")
        file.seek(file.size - 8, "the header's offset")
        file.seek(file.integer("the header's offset", "<q"), "the header")
        magic, chunk_count, stream_count = file.unpack("<8sII", "the header")
        if magic != CBF_MAGIC or not stream_count:
            raise file.fault("the header is not where the last 8 bytes say; the file may have been cut short")
        dims: dict[str, int] = {}
        kinds = {}
        for _ in range(stream_count):
            storage, length = file.unpack("<BI", "a stream's description")
            name = file.take(length, "a stream's name")
            element, dim = file.unpack("<BI", "a stream's description")
            if storage > 1 or element > 1:
                raise file.fault(f"the stream {shown(name)} has the unknown storage {storage} or type {element}")
            kinds[_describe(file, dims, name, dim)] = bool(storage), np.dtype("<f8" if element else "<f4")
        chosen, position, end = select(config, dims), 0, 0
        for offset, count, _ in struct.iter_unpack("<qII", file.take(16 * chunk_count, "the table of chunks")):
            if offset < end:
                raise file.fault(f"the chunk at offset {offset} overlaps the one before it")
            file.seek(offset, "a chunk")
            file.take(4 * count, "the lengths of a chunk's sequences")
            stored = {name: [_cbf_sequence(file, dims[name], *kinds[name]) for _ in range(count)] for name in dims}
            end = file.file.tell()
            if count:
                yield Block(numbered(position, count), {key: Column.of(stored[name]) for key, name in chosen.items()})
            position += count


def _cbf_sequence(file: Bytes, dim: int, sparse: bool, dtype: np.dtype[Any]) -> Rows:
    length = file.integer("a sequence's length", "<I")
    if not sparse:
        return file.array(dtype, length * dim, "a dense sequence").reshape(length, dim)
    stored = file.integer("the number of sparse values", "<I")
    values, indices = file.array(dtype, stored, "sparse values"), file.indices(stored, dim)
    counts = file.array("<i4", length, "the counts of sparse values")
    if counts.min(initial=0) < 0 or counts.sum(dtype=np.int64) != stored:
        raise file.fault(f"the samples' counts do not add up to the sequence's {stored} values")
    return sparse_rows(counts, indices, values, dim, values.dtype)


def read_libsvm_binary(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "streams", "precision")
    dtype = config.dtype(np.dtype(np.float32))
    with source.binary(config.path("file"), main=True) as file:
        samples, batches, features, labels = file.unpack("<qqii", "the header")
        if min(samples, batches, features, labels) < 0 or not features + labels:
            raise file.fault(f"the header has {samples} samples, {batches} batches and {features} + {labels} streams")
        dims: dict[str, int] = {}
        for _ in range(features + labels):
            name = file.take(file.integer("the length of a stream's name"), "a stream's name")
            _describe(file, dims, name, file.integer("a stream's dimension"))
        chosen, position = select(config, dims), 0
        starts = file.array("<i8", batches, "the table of batches").tolist()
        base = file.file.tell()
        for start, stop in itertools.pairwise([*starts, file.size - base]):
            file.seek(base + start, "a batch")
            try:
                count = file.integer("the size of a batch")
                stored = {
                    name: _libsvm_rows(file, count, dim, dtype, sparse=index < features)
                    for index, (name, dim) in enumerate(dims.items())
                }
                if (end := file.file.tell()) != base + stop:
                    raise file.fault(f"the batch ends at offset {end}, not at {base + stop}")
            except DataError as error:
                raise DataError(f"{error} The file is read as {dtype}: check the option 'precision'.") from None
            if count:
                yield Block(numbered(position, count), {k: Column.singles(stored[name]) for k, name in chosen.items()})
            position += count
        if position != samples:
            raise DataError(f"{file.name}, offset 0: the header has {samples} samples, but the batches {position}.")


def _libsvm_rows(file: Bytes, count: int, dim: int, dtype: np.dtype[Any], sparse: bool) -> Rows:
    if not sparse:
        return file.array(dtype.newbyteorder("<"), count * dim, "labels").reshape(count, dim)
    stored = file.integer("the number of sparse values")
    values, indices = file.array(dtype.newbyteorder("<"), stored, "sparse values"), file.indices(stored, dim)
    starts = file.array("<i4", count + 1, "the samples' starts").astype(np.int64)
    if count < 0 or starts[0] != 0 or starts[-1] != stored or (np.diff(starts) < 0).any():
        raise file.fault(f"the samples' starts do not rise from 0 to {stored}")
    return sparse_rows(np.diff(starts), indices, values, dim, dtype)


def read_sparse_pc(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "streams", "precision", "label", "verification_code", "microbatch_size", "sparseness_factor")
    streams, label = config.streams(), config.get("label", "labels")
    # CNTK enumerates the streams by name, ignoring case, and stores them in reverse.
    names = sorted((name for name in streams if name != label), key=str.lower, reverse=True)
    if not names:
        raise config.wrong("streams", "a map that gives the 'dim' of each feature stream")
    dims = {name: streams[name].count("dim") or streams[name].need("dim", int) for name in names}
    dtype, code = config.dtype(np.dtype(np.float32)), config.get("verification_code", 0)
    factor, length = config.count("sparseness_factor") or 50, config.count("microbatch_size") or 1

    def sample(file: Bytes) -> dict[str, Rows]:
        rows: dict[str, Rows] = {}
        for name, dim in dims.items():
            if (stored := file.integer("the number of sparse values")) > dim // factor:
                raise file.fault(f"{name!r} has {stored} values, more than dim / sparseness_factor = {dim // factor}")
            values = file.array(dtype.newbyteorder("<"), stored, "sparse values")
            rows[name] = sparse_rows([stored], file.indices(stored, dim), values, dim, dtype)
        rows[label] = file.array(dtype.newbyteorder("<"), 1, "the label").reshape(1, 1)
        if code and (found := file.integer("the verification code")) % 2**32 != code % 2**32:
            raise file.fault(f"expected the verification code {code}, but got {found}")
        return rows

    def records() -> Iterator[Record]:
        with source.binary(config.path("file"), main=True) as file:
            for position in itertools.takewhile(lambda _: file.left, itertools.count()):
                steps = [sample(file) for _ in range(length)]
                yield str(position), {name: join_rows([step[name] for step in steps]) for name in steps[0]}

    return gather(records())


@dataclass
class _Section:
    offset: int
    dtype: np.dtype[Any]
    per_record: int
    classes: int
    """Set if the elements are class ids."""

    def rows(self, file: Bytes, first: int, count: int) -> Rows:
        file.seek(self.offset + first * self.per_record * self.dtype.itemsize, "a section's data")
        values = file.array(self.dtype, count * self.per_record, "a section's data")
        if not self.classes:
            return values.reshape(count, self.per_record)
        if values.max() >= self.classes:
            raise file.fault(f"expected label ids from 0 to {self.classes - 1}, but got {values.max()}")
        return Sparse.one_hot(values, self.classes)


def _sections(file: Bytes) -> tuple[int, dict[str, int], dict[str, _Section]]:
    """The number of records, and the dimension and place of each section that has a value for every record."""
    dims: dict[str, int] = {}
    seen: set[int] = set()
    sections, pending, records = {}, [0], 0
    while pending:
        if (offset := pending.pop()) in seen or len(seen) > 1000:
            raise file.fault("the sections form a cycle, or there are over 1000")
        seen.add(offset)
        file.seek(offset, "a section")
        header = file.unpack(SECTION_HEADER.format, "a section's header")
        magic, version, header_size, children, kind, data, element, _, per_record, _, _, count, _, classes = header[:14]
        if magic == UNFINISHED_MAGIC:
            raise file.fault("the file's writer never finished it")
        if magic != (SECTION_MAGIC if offset else FILE_MAGIC) or version != SECTION_VERSION:
            raise file.fault(f"expected a section's header, but got the magic {magic:#x} and version {version:#x}")
        name = header[14].partition(b"\0")[0].partition(b":")[0].strip()
        if not offset:
            records = count
        elif kind in (DATA_SECTION, LABEL_SECTION, ONE_HOT_SECTION):
            are_ids, per_record = kind == LABEL_SECTION and data == INTEGER_DATA, per_record or 1
            if not ((data == FLOAT_DATA and element in (4, 8)) or (are_ids and element == 4 and per_record == 1)):
                raise file.fault(f"the section {shown(name)} has data of kind {data}, {element} bytes each")
            if count < records * per_record or header_size + records * per_record * element > header[15]:
                raise file.fault(f"the section {shown(name)} is too small for the file's {records} records")
            dtype = np.dtype("<u4" if are_ids else f"<f{element}")
            key = _describe(file, dims, name, classes if are_ids else per_record)
            sections[key] = _Section(offset + header_size, dtype, per_record, classes if are_ids else 0)
        pending += reversed(file.array("<u8", children, "the offsets of a section's children").tolist())
    if not sections:
        raise file.fault("the file has no data section")
    return records, dims, sections


def read_sections(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "streams", "precision")
    with source.binary(config.path("file"), main=True) as file:
        records, dims, sections = _sections(file)
        chosen = select(config, dims)
        step = max(1, min(BLOCK_BYTES // (8 * sum(sections[name].per_record for name in chosen.values())), 1 << 16))
        for first in range(0, records, step):
            count = min(step, records - first)
            columns = {key: Column.singles(sections[name].rows(file, first, count)) for key, name in chosen.items()}
            yield Block(numbered(first, count), columns)
