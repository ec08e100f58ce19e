"""NumPy's .npz, and the sectioned files of CNTK's BinaryWriter. Both state their sizes before their values."""

import json
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from graphmill_engine.data.blocks import Array, Block, to_float
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers import binary
from graphmill_engine.data.readers.arrays import KEYS, LENGTHS_SUFFIX
from graphmill_engine.data.text import encoded
from graphmill_engine.data.writers.staging import StagedFiles
from graphmill_engine.data.writers.values import as_matrix
from graphmill_engine.support.errors import DataError

SECTION_ALIGNMENT = 1 << 16


@dataclass
class _Spool:
    """The rows of one array, kept on disk until their number is known."""

    file: IO[bytes]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    count: int = 0

    def append(self, rows: Array, name: str) -> None:
        if rows.shape[1:] != self.shape:
            raise DataError(f"The samples of {name!r} have the shapes {self.shape} and {rows.shape[1:]}.")
        with np.errstate(all="ignore"):
            stored = rows.astype(self.dtype, copy=False)
        if stored is not rows and not np.array_equal(stored, rows, equal_nan=rows.dtype.kind == "f"):
            raise DataError(
                f"The samples of {name!r} start as {self.dtype}, which cannot hold later {rows.dtype} ones."
            )
        self.file.write(stored.tobytes())
        self.count += len(rows)

    def copy_to(self, file: IO[bytes]) -> None:
        self.file.seek(0)
        shutil.copyfileobj(self.file, file)


def _spool(arrays: Iterator[tuple[str, Array]], stack: ExitStack) -> dict[str, _Spool]:
    spools: dict[str, _Spool] = {}
    for name, rows in arrays:
        if name not in spools:
            file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            spools[name] = _Spool(file, rows.dtype.newbyteorder("<"), rows.shape[1:])
        spools[name].append(rows, name)
    return spools


def write_npz(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    config.allow("file")
    longest = 1

    def arrays(keys: IO[str]) -> Iterator[tuple[str, Array]]:
        nonlocal longest
        for block in blocks:
            longest = max(longest, *map(len, block.keys))
            keys.write(json.dumps(block.keys) + "\n")
            for name, column in block.columns.items():
                if name == KEYS or name.endswith(LENGTHS_SUFFIX):
                    raise DataError(f"An .npz file keeps the name {name!r} for the keys or lengths of its sequences.")
                yield name, np.asarray(column.rows)
                yield name + LENGTHS_SUFFIX, column.lengths

    with ExitStack() as stack:
        file = stack.enter_context(output.create(config.path("file")))
        keys = stack.enter_context(tempfile.TemporaryFile("w+"))
        spools = _spool(arrays(keys), stack)
        keys.seek(0)
        spools |= _spool(((KEYS, np.array(json.loads(line), f"U{longest}")) for line in keys), stack)
        archive = stack.enter_context(zipfile.ZipFile(file, "w"))
        for name, spool in spools.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                header = {"descr": spool.dtype.str, "fortran_order": False, "shape": (spool.count, *spool.shape)}
                np.lib.format.write_array_header_1_0(member, header)
                spool.copy_to(member)


def write_sections(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    """Each step is a record: the format has no sequences."""
    config.allow("file", "wrecords", "precision")
    dtype = config.dtype(np.dtype(np.float32))
    arrays = ((name, to_float(as_matrix(c.rows), dtype)) for block in blocks for name, c in block.columns.items())

    def header(magic: int, name: str, kind: int, count: int, dim: int, sizes: list[int], children: list[int]) -> bytes:
        data, element = (binary.FLOAT_DATA, dtype.itemsize) if dim else (0, 0)
        size = -(-(binary.SECTION_HEADER.size + 8 * len(children)) // 64) * 64
        fields = magic, binary.SECTION_VERSION, size, len(children), kind, data, element, 0, dim, 0, 1, count, 0, 0
        packed = binary.SECTION_HEADER.pack(*fields, encoded(name + ":"), *(size + extra for extra in sizes))
        return (packed + struct.pack(f"<{len(children)}Q", *children)).ljust(size, b"\0")

    with ExitStack() as stack:
        file = stack.enter_context(output.create(config.path("file")))
        spools = _spool(arrays, stack)
        counts = {spool.count for spool in spools.values()} | {config.count("wrecords", 0)}
        if len(counts := counts - {None}) > 1:
            raise DataError(f"The outputs and 'wrecords' must agree on the number of records, but they have {counts}.")
        children, end = [], 1
        for name, spool in spools.items():
            if spool.shape[0] > 0xFFFF or ":" in name or len(encoded(name)) > 126:
                raise DataError(f"A section has a short name with no ':' and at most 65535 values; {name!r} does not.")
            children.append(file.seek(-(-end // SECTION_ALIGNMENT) * SECTION_ALIGNMENT))
            elements = spool.count * spool.shape[0]
            sizes = [elements * dtype.itemsize] * 2
            file.write(header(binary.SECTION_MAGIC, name, binary.DATA_SECTION, elements, spool.shape[0], sizes, []))
            spool.copy_to(file)
            end = file.tell()
        file.seek(0)
        start = len(header(0, "", 0, 0, 0, [0, 0], children))
        records = next((spool.count for spool in spools.values()), 0)
        file.write(
            header(binary.FILE_MAGIC, "file", binary.FILE_SECTION, records, 0, [0, max(end - start, 0)], children)
        )
