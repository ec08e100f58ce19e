"""The composite: joins the streams of several readers by key, in the order of the first."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Block, Record, Rows, gather
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.text import shown
from graphmill_engine.support.errors import DataError, listing


class _Partner:
    """Finds sequences by key. Those that it passes over wait in a temporary file, so only their keys take memory."""

    def __init__(self, name: str, blocks: Iterator[Block], spill: IO[bytes], source: Source) -> None:
        self.name, self.spill, self.source = name, spill, source
        self.records = (record for block in blocks for record in block.records())
        self.waiting: dict[str, int] = {}
        self.dimensions: dict[str, int | None] = {}
        self.example: str | None = None

    def find(self, key: str) -> Mapping[str, Rows] | None:
        if key in self.waiting:
            self.spill.seek(self.waiting.pop(key))
            return {name: self._load(dimension) for name, dimension in self.dimensions.items()}
        for other, streams in self.records:
            self.example = self.example or other
            if other == key:
                return streams
            if other in self.waiting:
                raise DataError(f"{self.name}: the key {shown(other)} is there twice, so the join is ambiguous.")
            self.waiting[other] = self.spill.seek(0, 2)
            if self.source.confined:  # A small upload can stand for enough values to fill the disk.
                self.source.reserve(self.waiting[other], self.name)
            for name, rows in streams.items():
                self.dimensions[name] = rows.dimension if isinstance(rows, Sparse) else None
                for array in (rows.indices, rows.values, rows.starts) if isinstance(rows, Sparse) else (rows,):
                    np.save(self.spill, array, allow_pickle=False)
        return None

    def _load(self, dimension: int | None) -> Rows:
        first: Rows = np.load(self.spill)
        return (
            first
            if dimension is None
            else Sparse(np.asarray(first), np.load(self.spill), np.load(self.spill), dimension)
        )

    def unmatched(self) -> int:
        return len(self.waiting) + sum(1 for _ in self.records)


def join(readers: Sequence[tuple[str, Iterator[Block]]], source: Source) -> Iterator[Block]:
    """`readers` pairs each reader's blocks with a name for messages."""
    return gather(_joined(readers, source))


def _joined(readers: Sequence[tuple[str, Iterator[Block]]], source: Source) -> Iterator[Record]:
    (name, blocks), *others = readers
    with ExitStack() as stack:
        partners = [_Partner(*other, stack.enter_context(tempfile.TemporaryFile()), source) for other in others]
        matched, example = False, None
        for key, streams in (record for block in blocks for record in block.records()):
            example, joined = example or key, dict(streams)
            found = [partner.find(key) for partner in partners]
            for partner, more in zip(partners, found, strict=True):
                if more is None:
                    source.skipped[f"sequences of {name} whose key is not in {partner.name}"] += 1
                elif shared := joined.keys() & more.keys():
                    raise DataError(f"{partner.name}: another reader also has a stream called {listing(shared)}.")
                else:
                    joined |= more
            if all(more is not None for more in found):
                matched = True
                yield key, joined
        if example is not None and not matched:
            keys = ", ".join(f"{partner.name} has {shown(partner.example or '')}" for partner in partners)
            raise DataError(f"No key is in all the files: {name} has keys such as {shown(example)}, {keys}.")
        for partner in partners:
            if count := partner.unmatched():
                source.skipped[f"sequences of {partner.name} whose key is not in {name}"] += count
