"""Runs of consecutive sequences: the unit in which data moves from readers, through a model, to writers."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.core.sparse import Sparse, join_rows
from graphmill_engine.core.strings import string_bytes

T = TypeVar("T")
Array = NDArray[Any]
Rows = Array | Sparse
"""Samples along axis 0."""
Record = tuple[str, Mapping[str, Rows]]
"""One sequence: its key, and its samples in each stream."""

BLOCK_BYTES = 4 << 20
BLOCK_RECORDS = 1024
BATCH_BYTES = 256 << 20


def offsets(counts: Any) -> Array:
    """Where each of some consecutive runs starts, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def spans(starts: Array, counts: Array) -> Array:
    """The integers of each range [start, start + count), one range after another."""
    ends = offsets(counts)
    positions: Array = np.arange(ends[-1]) + np.repeat(starts - ends[:-1], counts)
    return positions


def width(rows: Rows) -> int:
    return math.prod(rows.shape[1:])


def size(rows: Rows) -> int:
    """The bytes held."""
    if not isinstance(rows, Sparse) and rows.dtype.hasobject:
        return string_bytes(rows.flat)
    return rows.values.nbytes + rows.indices.nbytes + rows.starts.nbytes if isinstance(rows, Sparse) else rows.nbytes


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    if not isinstance(rows, Sparse):
        return rows[start:stop]
    first, last = rows.starts[start], rows.starts[stop]
    starts = rows.starts[start : stop + 1] - first
    return Sparse(rows.indices[first:last], rows.values[first:last], starts, rows.dimension)


def take_rows(rows: Rows, which: Array) -> Rows:
    if not isinstance(rows, Sparse):
        return rows[which]
    counts = np.diff(rows.starts)[which]
    stored = spans(rows.starts[which], counts)
    return Sparse(rows.indices[stored], rows.values[stored], offsets(counts), rows.dimension)


def sparse_rows(counts: Any, indices: Any, values: Any, dimension: int, dtype: np.dtype[Any]) -> Sparse:
    return Sparse(np.asarray(indices, np.int64), to_float(values, dtype), offsets(counts), dimension)


def to_float(values: Any, dtype: np.dtype[Any]) -> Array:
    """As in CNTK, a number too large for the type becomes infinite.

    Long doubles are slow, so where they are asked for, only values that hold one stay that wide.
    """
    if dtype.itemsize > 8:
        values = np.asarray(values)
        dtype = np.promote_types(values.dtype, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, dtype)


@dataclass(frozen=True, eq=False)
class Column:
    """One stream of a block: the samples of all its sequences, and how many belong to each."""

    rows: Rows
    lengths: Array

    @classmethod
    def singles(cls, rows: Rows) -> "Column":
        """Each sample is a sequence of its own."""
        return cls(rows, np.ones(len(rows), np.int64))

    @classmethod
    def of(cls, sequences: Sequence[Rows]) -> "Column":
        return cls(join_rows(sequences), np.array([len(sequence) for sequence in sequences], np.int64))

    @cached_property
    def starts(self) -> Array:
        return offsets(self.lengths)

    def __iter__(self) -> Iterator[Rows]:
        starts = self.starts.tolist()
        return (slice_rows(self.rows, *bounds) for bounds in itertools.pairwise(starts))

    def slice(self, start: int, stop: int) -> "Column":
        return Column(slice_rows(self.rows, self.starts[start], self.starts[stop]), self.lengths[start:stop])

    def take(self, which: Array) -> "Column":
        lengths = self.lengths[which]
        return Column(take_rows(self.rows, spans(self.starts[which], lengths)), lengths)


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive sequences. Where a format has no keys, a sequence's key is its position in the file, from 0."""

    keys: list[str]
    columns: dict[str, Column]

    @classmethod
    def join(cls, parts: Sequence["Block"]) -> "Block":
        if len(parts) == 1:
            return parts[0]
        columns = {
            name: Column(
                join_rows([part.columns[name].rows for part in parts]),
                np.concatenate([part.columns[name].lengths for part in parts]),
            )
            for name in parts[0].columns
        }
        return cls([key for part in parts for key in part.keys], columns)

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Block":
        columns = {name: Column.of([streams[name] for _, streams in records]) for name in records[0][1]}
        return cls([key for key, _ in records], columns)

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def size(self) -> int:
        return sum(size(column.rows) for column in self.columns.values())

    def records(self) -> Iterator[Record]:
        for key, *sequences in zip(self.keys, *self.columns.values(), strict=True):
            yield key, dict(zip(self.columns, sequences, strict=True))

    def slice(self, start: int, stop: int) -> "Block":
        return Block(self.keys[start:stop], {name: column.slice(start, stop) for name, column in self.columns.items()})

    def where(self, keep: Array) -> "Block":
        which = np.flatnonzero(keep)
        columns = {name: column.take(which) for name, column in self.columns.items()}
        return Block([self.keys[index] for index in which.tolist()], columns)


def numbered(start: int, count: int) -> list[str]:
    return list(map(str, range(start, start + count)))


def groups(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Lists of consecutive items, each of a few megabytes or of `most` items."""
    held: list[T] = []
    held_bytes = 0
    for item in items:
        held.append(item)
        held_bytes += size_of(item)
        if held_bytes >= BLOCK_BYTES or len(held) == most:
            yield held
            held, held_bytes = [], 0
    if held:
        yield held


def gather(records: Iterable[Record]) -> Iterator[Block]:
    return map(Block.of, groups(records, lambda record: sum(map(size, record[1].values())), BLOCK_RECORDS))


def batches(blocks: Iterable[Block], samples: int) -> Iterator[Block]:
    """Regroup whole sequences so that no batch has more than `samples` samples, unless one sequence has."""
    held: list[Block] = []
    room = samples
    for block in blocks:
        ends = offsets(np.maximum.reduce([np.ones(len(block), np.int64), *(c.lengths for c in block.columns.values())]))
        start = 0
        while start < len(block):
            stop = int(np.searchsorted(ends, ends[start] + room, "right")) - 1
            if stop <= start and not held:
                stop = start + 1
            if stop > start:
                held.append(block.slice(start, stop))
                room -= int(ends[stop] - ends[start])
                start = stop
            if start < len(block) or room <= 0 or sum(part.size for part in held) > BATCH_BYTES:
                yield Block.join(held)
                held, room = [], samples
    if held:
        yield Block.join(held)
