"""The output formats. A writer is a function that puts blocks into the files of an Output."""

import io
import itertools
import json
import math
import re
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePath, PureWindowsPath
from typing import IO, Any

import numpy as np

from graphmill_engine.data.blocks import Array, Block, Rows, to_float, width
from graphmill_engine.data.config import Config
from graphmill_engine.data.names import logger
from graphmill_engine.data.output import Output
from graphmill_engine.data.readers import binary
from graphmill_engine.data.readers.arrays import KEYS, LENGTHS_SUFFIX
from graphmill_engine.data.readers.htk import FRAME_PERIOD
from graphmill_engine.data.readers.kaldi import BINARY_MARK, plain_path
from graphmill_engine.data.readers.words import vocabulary
from graphmill_engine.data.source import Source, encoded, is_natural
from graphmill_engine.errors import DataError, listing
from graphmill_engine.sparse import Sparse

HTK_USER_KIND = 9
SECTION_ALIGNMENT = 1 << 16
_FLOAT32 = np.dtype(np.float32)


def _matrix(rows: Rows) -> Array:
    return np.asarray(rows).reshape(len(rows), width(rows))


def _texts(values: Array) -> list[Any]:
    """The shortest text that reads back as the same number."""
    texts: list[Any] = (values.astype(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    return texts


def _word(name: str) -> str:
    return re.sub(r"^#|[\s|]", "_", name) or "_"


def _only(streams: Any, config: Config) -> Any:
    if len(streams) != 1:
        raise DataError(f"One output can be written by {config.owner}, but there are {listing(streams)}. Choose one.")
    return next(iter(streams.values()))


def write_ctf(blocks: Iterator[Block], config: Config, output: Output) -> None:
    """Keys that are whole numbers stay the ids. Others go into a comment, since CNTK takes only numbers."""
    config.allow("file")
    with output.create(config.path("file")) as file:
        previous, keeps_keys = -1, True
        for block in blocks:
            if len({_word(name) for name in block.columns}) < len(block.columns):
                raise DataError(f"The names {listing(block.columns)} are not distinct in CTF, which has no spaces.")
            lines = []
            for key, streams in block.records():
                keeps_keys = keeps_keys and is_natural(key) and int(key) != previous
                previous = int(key) if keeps_keys else previous + 1
                comment = "" if keeps_keys else " |# " + " ".join(key.replace("|", "|#").split())
                for fields in itertools.zip_longest(*itertools.starmap(_ctf_fields, streams.items())):
                    lines.append(f"{previous} {' '.join(filter(None, fields))}{comment}\n")
                    comment = ""
            file.write(encoded("".join(lines)))


def _ctf_fields(name: str, rows: Rows) -> list[str]:
    if isinstance(rows, Sparse):
        items = [f"{index}:{value}" for index, value in zip(rows.indices.tolist(), _texts(rows.values), strict=True)]
        samples = [items[start:stop] for start, stop in itertools.pairwise(rows.starts.tolist())]
    else:
        samples = _texts(_matrix(rows))
    field = f"|{_word(name)}"
    return [" ".join([field, *sample]) for sample in samples]


def _inert(text: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula, but not after an apostrophe."""
    return "'" + text if re.match(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]", text) else text


def write_csv(blocks: Iterator[Block], config: Config, output: Output) -> None:
    """A row for each step, under its sequence's key. A stream with fewer steps leaves its cells empty."""
    config.allow("file")
    with output.create(config.path("file")) as file:
        for index, block in enumerate(blocks):
            widths = {name: width(column.rows) for name, column in block.columns.items()}
            text = io.StringIO()
            if not index:
                names = [name if dim == 1 else f"{name}[{at}]" for name, dim in widths.items() for at in range(dim)]
                text.write(",".join(map(_quoted, ["key", *names])) + "\r\n")
            for key, streams in block.records():
                for step in itertools.zip_longest(*(_texts(_matrix(rows)) for rows in streams.values())):
                    cells = (",".join(cells or [""] * dim) for cells, dim in zip(step, widths.values(), strict=True))
                    text.write(",".join([_quoted(key), *cells]) + "\r\n")
            file.write(encoded(text.getvalue()))


def _quoted(text: str) -> str:
    """Some spreadsheets split at semicolons or tabs, so what follows one must be inert too."""
    text = "".join(map(_inert, re.split(r"(?<=[;\t\r\n])", text)))
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def plain(values: Any) -> Any:
    """Nested lists for JSON, with the shortest numbers that read back, and names for those that JSON lacks."""
    array = np.asarray(values)
    if array.dtype.kind in "biu":
        return array.tolist()
    array = array.astype(str).astype(np.float64) if array.dtype in (np.float16, np.float32) else array.astype(float)
    if np.isfinite(array).all():
        return array.tolist()
    named = array.astype(object)
    named[np.isnan(array)], named[array == np.inf], named[array == -np.inf] = "NaN", "Infinity", "-Infinity"
    return named.tolist()


def json_lines(block: Block) -> bytes:
    """A line `{"key": ..., "outputs": {name: steps}}` for each sequence."""
    columns = {name: (plain(column.rows), column.starts.tolist()) for name, column in block.columns.items()}
    lines = (
        {"key": key, "outputs": {name: rows[starts[at] : starts[at + 1]] for name, (rows, starts) in columns.items()}}
        for at, key in enumerate(block.keys)
    )
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def write_json_lines(blocks: Iterator[Block], config: Config, output: Output) -> None:
    config.allow("file")
    with output.create(config.path("file")) as file:
        file.writelines(map(json_lines, blocks))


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
        self.file.write(rows.astype(self.dtype).tobytes())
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


def write_npz(blocks: Iterator[Block], config: Config, output: Output) -> None:
    config.allow("file")
    longest = 1

    def arrays(keys: IO[str]) -> Iterator[tuple[str, Array]]:
        nonlocal longest
        for block in blocks:
            longest = max(longest, *map(len, block.keys))
            keys.write(json.dumps(block.keys) + "\n")
            for name, column in block.columns.items():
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


def write_sections(blocks: Iterator[Block], config: Config, output: Output) -> None:
    """Each step is a record: the format has no sequences."""
    config.allow("file", "wrecords", "precision")
    dtype = config.dtype(_FLOAT32)
    arrays = ((name, to_float(_matrix(c.rows), dtype)) for block in blocks for name, c in block.columns.items())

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


def _listed(name: str, output: Output) -> Callable[[], str]:
    """Gives the lines of an output SCP file in turn."""
    lines = Source(output.root).lines(name)

    def following() -> str:
        if (line := next(lines, None)) is None:
            raise DataError(f"{name}: there are more sequences than it has paths.")
        return line[1].replace("\\", "/")

    return following


def _htk_file(frames: Array) -> bytes:
    if frames.shape[1] * 4 > 0xFFFF:
        raise DataError(f"An HTK frame has at most 16383 values, but the output has {frames.shape[1]}.")
    header = struct.pack(">iiHH", len(frames), FRAME_PERIOD, frames.shape[1] * 4, HTK_USER_KIND)
    return header + to_float(frames, _FLOAT32).astype(">f4").tobytes()


def write_htk(blocks: Iterator[Block], config: Config, output: Output) -> None:
    """One file for each utterance and output: at the paths that `scp` lists, or else in a folder beside `file`."""
    config.allow("file", "scp", "streams")
    lists = {name: _listed(options.path("scp"), output) for name, options in config.streams("scp").items()}
    shared = _listed(config.path("scp"), output) if "scp" in config else None
    indexes: dict[str, tuple[PurePath, IO[bytes]]] = {}
    with ExitStack() as stack:
        for position, (key, streams) in enumerate(record for block in blocks for record in block.records()):
            if shared:
                _only(streams, config)
            for name, rows in streams.items():
                if following := lists.get(name, shared):
                    path = following()
                else:
                    if name not in indexes:
                        index = PurePath(config.path("file"))
                        suffix = "." + re.sub(r"\W", "_", name) if len(streams) > 1 else ""
                        index = index.with_name(index.stem + suffix + ".scp")
                        indexes[name] = index, stack.enter_context(output.create(str(index)))
                    # Keys come from the data, so files are named by position. CNTK reads '...' as the SCP's folder.
                    index, file = indexes[name]
                    member = f"{index.stem}/{position}.htk"
                    path, logical = str(index.parent / member), re.sub(r"[\s=\[\]]", "_", key)
                    file.write(encoded(f"{logical}.htk=.../{member}[0,{len(rows) - 1}]\n"))
                with output.create(path, make_folder=True) as file:
                    file.write(_htk_file(_matrix(rows)))


def write_kaldi(blocks: Iterator[Block], config: Config, output: Output) -> None:
    """One archive, `file`; or one for each line of `scp`. With both, the lines of `scp` give the keys."""
    config.allow("file", "kaldicmd", "scp", "overflow_value")
    following = _listed(config.path("scp"), output) if "scp" in config else None
    single = "file" in config or "kaldicmd" in config or not following
    specifier = config.path("file", "kaldicmd") if single else ""
    if re.match(r"(\w+,)*scp[,:]", specifier):
        raise DataError(f"Only an archive can be written, as in 'ark:out.ark', but the specifier is {specifier!r}.")
    as_text, limit, replaced = re.match(r"ark(,\w+)*,t[,:]", specifier), config.get("overflow_value", math.inf), 0
    with ExitStack() as stack:
        archive = stack.enter_context(output.create(plain_path(specifier))) if single else None
        for key, streams in (record for block in blocks for record in block.records()):
            frames = to_float(_matrix(_only(streams, config)), _FLOAT32)
            if (large := frames > limit).any():
                replaced += int(large.sum())
                frames = np.where(large, np.float32(math.log(frames.shape[0 if single else 1])), frames)
            path = following() if following else None
            record = encoded(re.sub(r"\s", "_", PureWindowsPath(path).stem if path else key) or "_") + b" "
            if as_text:
                record += (" [" + "".join("\n  " + " ".join(row) for row in _texts(frames)) + " ]\n").encode()
            else:
                record += BINARY_MARK + b"FM " + struct.pack("<bibi", 4, len(frames), 4, frames.shape[1])
                record += frames.astype("<f4").tobytes()
            if archive is not None:
                archive.write(record)
            elif path:
                with output.create(plain_path(path), make_folder=True) as file:
                    file.write(record)
    if replaced:
        logger.warning(
            "As in CNTK, %d values above %g were replaced. Set 'overflow_value' to keep them.", replaced, limit
        )


def write_words(blocks: Iterator[Block], config: Config, output: Output) -> None:
    """A line for each sequence, with the best word of each step, or the `nbest` best whose score is not 0."""
    config.allow("file", "vocabulary", "wordclass", "tokens", "nbest")
    listed = config.path("vocabulary", "wordclass", "tokens")
    words = {index: word for word, index in vocabulary(listed, Source(output.root)).items()}
    best = config.count("nbest") or 1
    with output.create(config.path("file")) as file:
        for _, streams in (record for block in blocks for record in block.records()):
            scores = _matrix(_only(streams, config))
            if best == 1:
                chosen = scores.argmax(1)
            else:
                order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :best]
                chosen = order[np.take_along_axis(scores, order, 1) != 0]
            if missing := set(chosen.tolist()) - words.keys():
                raise DataError(f"{listed}: there is no word with the id {min(missing)}.")
            file.write(encoded("".join(words[index] + " " for index in chosen.tolist()) + "\n"))


WRITERS: dict[str, Callable[[Iterator[Block], Config, Output], None]] = {
    "ctf": write_ctf,
    "csv": write_csv,
    "jsonl": write_json_lines,
    "npz": write_npz,
    "htk": write_htk,
    "kaldi": write_kaldi,
    "lmsequence": write_words,
    "lusequence": write_words,
    "binary": write_sections,
}
