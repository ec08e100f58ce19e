"""Archives of lattices, as CNTK's LatticeDeserializer reads them.

An index lists tables of contents. Their lines are `key=archive[offset]`, or `key=[offset]` for the archive before.
"""

import os
import re
from collections.abc import Iterator

import numpy as np

from graphmill_engine.data.blocks import Array, Block, Record, gather
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Bytes, Source
from graphmill_engine.data.text import shown
from graphmill_engine.ops.lattices.parsing import parse_lattice
from graphmill_engine.support.budget import Budget

_ENTRY = re.compile(r"([^=]+)=([^\[]*)\[(\d{1,18})\]")


def read_lattices(config: Config, source: Source) -> Iterator[Block]:
    config.allow("lattice_index_file", "file", "streams")
    index, (stream, _) = config.path("file", "lattice_index_file"), config.only_stream("lattice")

    def records() -> Iterator[Record]:
        for table in _tables(index, source):
            archive = ""
            for line_number, line in source.lines(table):
                with source.record(f"{table}, line {line_number}"):
                    if not (entry := _ENTRY.fullmatch(line)) or not (archive := entry[2] or archive):
                        raise ValueError(f"expected 'key=archive[offset]', but got {shown(line)}")
                    with source.binary(archive, beside=table) as file:
                        floats = _floats(file, int(entry[3]), source)
                    yield entry[1], {stream: floats}

    return gather(records())


def _tables(index: str, source: Source) -> Iterator[str]:
    """A table of contents may also stand in the place of the index."""
    for position, (_, line) in enumerate(source.lines(index, main=True)):
        if not position and _ENTRY.fullmatch(line):
            yield index
            return
        yield os.path.relpath(source.resolve(line, beside=index), source.root)


def _floats(file: Bytes, offset: int, source: Source) -> Array:
    """A lattice's bytes, four to a sample. Only parsing it shows where it ends, and whether it is whole."""
    file.seek(offset, "a lattice")
    with Budget(source.limits, source.cancellation.check):
        parse_lattice(file.take)
    size = file.file.tell() - offset
    file.seek(offset, "a lattice")
    return np.frombuffer(file.take(size, "a lattice") + bytes(-size % 4), np.float32).reshape(-1, 1)
