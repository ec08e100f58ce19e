"""CNTK's text format: lines of `[id] |name values |name values ...`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.core.sparse import join_rows
from graphmill_engine.data.blocks import Array, Block, Column, Rows, numbered, spans, sparse_rows, to_float
from graphmill_engine.data.config import LARGEST_DIMENSION, Config
from graphmill_engine.data.readers.ctf_scanner import Fields, Kind, scan
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.streams import GUESSED, field_of
from graphmill_engine.data.text import encoded, natural, numbers, pairs, shown
from graphmill_engine.support.errors import DataError, listing

CHUNK_BYTES = 1 << 20
# Short dense samples are padded, so a small chunk can stand for a great many values.
CHUNK_VALUES = 1 << 23
MOST_STREAMS = 256
_NO_ID = -1
_ENDS_NAME = np.isin(np.arange(256), list(b" \t\n\r\v\f|"))


@dataclass
class Stream:
    field: bytes
    dim: int
    sparse: bool
    guessed: bool = False


@dataclass
class Lines:
    """The lines of a chunk that hold data: their ids, which are damaged, and for each stream its lines and items."""

    ids: Array
    damaged: Array
    streams: list[tuple[Array, Fields]]


def read_ctf(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "streams", "skip_sequence_ids", "precision")
    name, dtype = config.path("file"), config.dtype(source.hints.dtype)
    chunks = source.chunks(name, CHUNK_BYTES)
    line_number = 1
    for first in chunks:
        if first.strip():
            break
        line_number += first.count(b"\n")
    else:
        return
    streams = _streams(config, source, first)
    source.textual.update(streams)
    wanted = list(streams.values())
    most_lines = max(1, CHUNK_VALUES // max(1, sum(stream.dim for stream in wanted if not stream.sparse)))
    grouper = _Grouper(config.get("skip_sequence_ids", False), source, name)
    unseen = dict(streams)
    for chunk in itertools.chain([first], chunks):
        for text, count in _pieces(chunk, most_lines):
            source.cancellation.check()
            lines = parse_quickly(text, wanted, dtype != np.float32) or parse(text, wanted, source, name, line_number)
            rows = {}
            for (key, stream), (at, fields) in zip(streams.items(), lines.streams, strict=True):
                source.reserve(0 if stream.sparse else len(at) * stream.dim * dtype.itemsize, name)
                rows[key] = at, _rows(stream, fields, dtype)
                if at.size:
                    unseen.pop(key, None)
            yield from grouper.add(lines, rows)
            line_number += count
    if unseen and not source.damaged:
        raise _missing(name, next(iter(unseen.values())).field, first)
    yield from grouper.finish()


def _fields(line: bytes) -> list[list[bytes]]:
    """The words of each field that is not a comment."""
    return [field.split() if field[:1].strip() else [] for field in line.split(b"|")[1:] if field[:1] != b"#"]


def _survey(text: bytes) -> dict[bytes, Stream]:
    """The streams in some text, each with the least dimension that holds it."""
    found: dict[bytes, Stream] = {}
    for line in text.split(b"\n"):
        for field, *items in filter(None, _fields(line)):
            if field not in found and len(found) == MOST_STREAMS:
                continue
            stream = found.setdefault(field, Stream(field, 0, False, guessed=True))
            if items and not stream.dim:
                stream.sparse = b":" in items[0]
            if stream.sparse:
                indices = (item.partition(b":")[0] for item in items)
                needed = max((int(index) + 1 for index in indices if index.isdigit() and len(index) < 10), default=1)
            stream.dim = max(stream.dim, needed if stream.sparse else len(items))
    return found


def _missing(name: str, field: bytes, start: bytes) -> DataError:
    present = listing(field.decode(errors="replace") for field in _survey(start))
    return DataError(f"{name}: there is no stream {shown(field)}. The file starts with the streams {present}.")


def _streams(config: Config, source: Source, start: bytes) -> dict[str, Stream]:
    """What the configuration leaves out comes from the model, or else from the start of the file."""
    configured, name = config.streams("field", "alias"), config.path("file")
    found = {} if configured and all("dim" in c and "sparse" in c for c in configured.values()) else _survey(start)
    if not configured:
        names = [field.decode(errors="surrogateescape") for field in found]
        configured = {key: Config({}, name) for key in [key for key in names if key in source.hints.dims] or names}
    if not configured:
        raise DataError(f"{name}, line 1: expected fields such as '|name 1 2 3', but got {shown(start.strip())}.")
    streams = {}
    for key, options in configured.items():
        field = encoded(field_of(key, options))
        if field.split() != [field] or b"|" in field or field.startswith(b"#"):
            raise options.wrong("field", "one word that has no '|' and does not start with '#'")
        seen, dim = found.get(field), options.count("dim") or source.hints.dims.get(key)
        if seen is None and dim is None:
            raise _missing(name, field, start)
        seen = seen or Stream(field, 1, False)
        streams[key] = Stream(field, dim or seen.dim or 1, options.get("sparse", seen.sparse), guessed=dim is None)
        if dim is None:
            source.guessed.add(key)
            if source.hints.open_ended and streams[key].sparse:
                streams[key].dim = LARGEST_DIMENSION
    return streams


def _pieces(chunk: bytes, most_lines: int) -> Iterator[tuple[bytes, int]]:
    """Parts of a chunk, each with its number of lines."""
    is_end = np.frombuffer(chunk, np.uint8) == ord("\n")
    if (count := int(np.count_nonzero(is_end))) <= most_lines:
        yield chunk, count
        return
    ends = np.flatnonzero(is_end) + 1
    for first in range(0, len(ends), most_lines):
        last = min(first + most_lines, len(ends))
        yield chunk[ends[first - 1] if first else 0 : ends[last - 1]], last - first


def _where(keep: Array, *arrays: Array) -> tuple[Array, ...]:
    return arrays if keep.all() else tuple(array.compress(keep) for array in arrays)


def parse_quickly(text: bytes, streams: list[Stream], exact: bool) -> Lines | None:
    """What `parse` gives, for text with no fault and no rare spelling; else nothing."""
    codes = np.frombuffer(text, np.uint8)
    marks = np.flatnonzero((codes == ord("\n")) | (codes == ord("|")))
    is_bar = codes.take(marks) == ord("|")
    bar_marks = np.flatnonzero(is_bar)
    # The marks before a bar are the bars before it and the ends of the lines above.
    line_ends, names, bar_lines = (
        marks.compress(~is_bar),
        marks.take(bar_marks) + 1,
        bar_marks - np.arange(len(bar_marks)),
    )
    ids = scan(text, np.concatenate([[0], line_ends[:-1] + 1]), Kind.INDICES)
    if ids is None or ids.counts.max() > 1:
        return None
    initials = codes.take(names)
    bare = ids.counts > 0
    bare[bar_lines] = False
    if bare.any() or _ENDS_NAME.take(initials).any():
        return None
    names, bar_lines = _where(initials != ord("#"), names, bar_lines)
    has_data = np.zeros(len(line_ends), bool)
    has_data[bar_lines] = True
    position = np.cumsum(has_data) - 1
    parsed = []
    for stream in streams:
        after, lines = names, bar_lines
        for code in stream.field:
            after, lines = _where(codes.take(after) == code, after + 1, lines)
        after, lines = _where(_ENDS_NAME.take(codes.take(after)), after, lines)
        fields = scan(text, after, Kind.PAIRS if stream.sparse else Kind.NUMBERS, exact)
        if fields is None or (lines[1:] == lines[:-1]).any():
            return None
        if (fields.indices + 1 if stream.sparse else fields.counts).max(initial=0) > stream.dim:
            return None
        parsed.append((position.take(lines), fields))
    line_ids = np.full(len(line_ends), _NO_ID)
    line_ids[ids.counts > 0] = ids.indices
    return Lines(line_ids[has_data], np.zeros(int(has_data.sum()), bool), parsed)


def parse(text: bytes, streams: list[Stream], source: Source, name: str, first_line: int) -> Lines:
    ids: list[int] = []
    damaged: list[bool] = []
    parsed: list[tuple[list[int], list[int], list[int], list[float]]] = [([], [], [], []) for _ in streams]
    for line_number, line in enumerate(text.split(b"\n"), first_line):
        prefix, bar, _ = line.partition(b"|")
        prefix, fields, line_id, samples = prefix.strip(), _fields(line), _NO_ID, None
        try:
            if prefix:
                line_id = natural(prefix.decode(errors="replace"), "a sequence id or '|'")
            if prefix and not bar:
                raise ValueError("the line has a sequence id but no '|'")
            if not fields:
                continue
            if not all(fields):
                raise ValueError("expected a stream's name straight after '|'")
            samples = [_sample(stream, fields) for stream in streams]
        except ValueError as cause:
            source.reject(f"{name}, line {line_number}", cause)
        for (lines, counts, indices, values), sample in zip(parsed, samples or (), strict=False):
            if sample is not None:
                lines.append(len(ids))
                counts.append(len(sample[1]))
                indices += sample[0]
                values += sample[1]
        ids.append(line_id)
        damaged.append(samples is None)
    arrays = [
        (np.array(lines, np.int64), Fields(np.array(counts, np.int64), np.array(indices, np.int64), np.array(values)))
        for lines, counts, indices, values in parsed
    ]
    return Lines(np.array(ids, np.int64), np.array(damaged, bool), arrays)


def _sample(stream: Stream, fields: list[list[bytes]]) -> tuple[list[int], list[float]] | None:
    mine = [field for field in fields if field[0] == stream.field]
    if not mine:
        return None
    items = [item.decode(errors="replace") for item in mine[0][1:]]
    try:
        if len(mine) > 1:
            raise ValueError("it is on the line twice")
        if stream.sparse:
            return pairs(items, stream.dim)
        if len(items) > stream.dim:
            raise ValueError(f"expected at most {stream.dim} numbers, but got {len(items)}")
        return [], numbers(items)
    except ValueError as cause:
        advice = GUESSED if stream.guessed else ""
        raise ValueError(f"in the stream {shown(stream.field)}{advice}, {cause}") from None


def _rows(stream: Stream, fields: Fields, dtype: np.dtype[Any]) -> Rows:
    if stream.sparse:
        return sparse_rows(*fields, stream.dim, dtype)
    values, shape = to_float(fields.values, dtype), (len(fields.counts), stream.dim)
    if values.size == shape[0] * shape[1]:
        return values.reshape(shape)
    padded = np.zeros(shape, dtype)
    padded.ravel()[spans(np.arange(shape[0]) * stream.dim, fields.counts)] = values
    return padded


class _Grouper:
    """Groups lines into sequences, holding back the last one, which the next chunk may continue.

    A damaged line takes its whole sequence with it: with a step missing, the sequence would give a wrong answer.
    """

    def __init__(self, skip_ids: bool, source: Source, name: str) -> None:
        self.source, self.name = source, name
        self.uses_ids = False if skip_ids else None
        self.position = 0
        self.last_id = _NO_ID
        self.held: list[Block] = []
        self.held_bytes = 0
        self.held_damaged = False

    def add(self, lines: Lines, rows: dict[str, tuple[Array, Rows]]) -> Iterator[Block]:
        ids = lines.ids
        if self.uses_ids is None and not lines.damaged.all():
            self.uses_ids = bool(ids[~lines.damaged][0] != _NO_ID)
        if not ids.size:
            return
        if self.uses_ids:
            # A line without an id continues the sequence above it.
            ids = np.concatenate([[self.last_id], ids])
            if (missing := ids == _NO_ID).any():
                ids = ids[np.maximum.accumulate(np.where(missing, 0, np.arange(len(ids))))]
            continued, self.last_id, ids = ids[0] == ids[1], ids[-1], ids[1:]
            opens = np.concatenate([[True], ids[1:] != ids[:-1]])
            keys, sequence = list(map(str, ids[opens].tolist())), np.cumsum(opens) - 1
        else:
            continued, keys, sequence = False, numbered(self.position, len(ids)), np.arange(len(ids))
            self.position += len(ids)
        count = len(keys)
        columns = {name: Column(data, np.bincount(sequence[at], minlength=count)) for name, (at, data) in rows.items()}
        block, damaged = Block(keys, columns), np.bincount(sequence[lines.damaged], minlength=count) > 0
        start = int(continued)
        if continued:
            self._hold(block.slice(0, 1), damaged[0])
        if start < count:
            yield from self.finish()
            complete, keep = block.slice(start, count - 1), ~damaged[start:-1]
            if keep.any():
                yield complete if keep.all() else complete.where(keep)
            self._hold(block.slice(count - 1, count), damaged[-1])

    def _hold(self, part: Block, damaged: bool) -> None:
        self.held.append(part)
        self.held_damaged |= bool(damaged)
        self.held_bytes += part.size
        self.source.reserve(self.held_bytes, f"{self.name}, sequence {part.keys[0]}")

    def finish(self) -> Iterator[Block]:
        parts, damaged = self.held, self.held_damaged
        self.held, self.held_bytes, self.held_damaged = [], 0, False
        if parts and not damaged:
            streams = {name: join_rows([part.columns[name].rows for part in parts]) for name in parts[0].columns}
            yield Block.of([(parts[0].keys[0], streams)])
