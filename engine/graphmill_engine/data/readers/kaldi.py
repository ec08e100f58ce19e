"""Kaldi's archives of matrices, and of posteriors or alignments."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Array, Block, Record, gather, sparse_rows, to_float
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import LONGEST_LINE, Bytes, Source
from graphmill_engine.data.readers.streams import Classes, Frames
from graphmill_engine.data.text import is_natural, natural, numbers, shown
from graphmill_engine.support.errors import DataError

T = TypeVar("T")

BINARY_MARK = b"\0B"
BINARY_START = re.compile(rb"[^\s\0]+ \0B")
_FLOAT32 = np.dtype(np.float32)


def plain_path(specifier: str) -> str:
    """The file in a specifier such as `ark,t:file`. Kaldi would run one with a bar as a shell command."""
    path = re.sub(r"^(ark|scp)(,\w+)*:", "", specifier.strip()).strip()
    if "|" in path or path == "-":
        raise DataError(f"{shown(specifier)} is a pipe, and pipes are never run. Save its output and name that file.")
    return path


def _objects(
    config: Config, source: Source, binary: Callable[[Bytes], T], text: Callable[[Iterator[str], str], T]
) -> Iterator[tuple[str, str, T]]:
    """The key, place and value of each object, by the SCP file if there is one, or else through the archive."""
    if "rx" in config:
        specifier = next(source.lines(config.path("rx")), (0, ""))[1]
    else:
        specifier = config.path("scp", "ark", "file")
    name = plain_path(specifier)
    if "scp" in config or specifier.startswith(("scp:", "scp,")):
        for line_number, line in source.lines(name, main=True):
            where, (key, *rest) = f"{name}, line {line_number}", line.split(None, 1)
            with source.record(where):
                if not rest:
                    raise ValueError(f"expected 'key path:offset', but got {shown(line)}")
                path, _, offset = (target := plain_path(rest[0])).rpartition(":")
                with source.binary(path if is_natural(offset) else target, beside=name) as file:
                    file.seek(int(offset) if is_natural(offset) else 0, f"the object {shown(key)}")
                    yield key, where, _object(file, binary, text)
        return
    with source.open(name) as start:
        is_binary = BINARY_START.match(start.read(1024))
    if is_binary:
        with source.binary(name, main=True) as file:
            while file.left:
                key, where = _token(file), file.where
                yield key, where, _object(file, binary, text)
        return
    lines = source.lines(name, main=True)
    for line_number, line in lines:
        where, (key, *rest) = f"{name}, line {line_number}", line.split(None, 1)
        try:
            value = text((line for _, line in lines), "".join(rest))
        except ValueError as cause:
            source.reject(where, cause)
        else:
            yield key, where, value


def _object(file: Bytes, binary: Callable[[Bytes], T], text: Callable[[Iterator[str], str], T]) -> T:
    start = file.file.tell()
    if file.take(2, "an object") == BINARY_MARK:
        return binary(file)
    file.file.seek(start)
    lines = (line.decode(errors="replace").strip() for line in iter(lambda: file.file.readline(LONGEST_LINE), b""))
    try:
        return text(lines, next(lines))
    except ValueError as cause:
        raise file.fault(str(cause)) from None


def _token(file: Bytes) -> str:
    start = file.file.tell()
    token, space, _ = file.take(min(file.left, 1024), "a name").partition(b" ")
    if not space or not token.strip():
        raise file.fault("expected a name and a space")
    file.file.seek(start + len(token) + 1)
    return token.decode(errors="surrogateescape").strip()


def _count(file: Bytes, what: str) -> int:
    size, count = file.unpack("<bi", what)
    if size != 4 or count < 0:
        raise file.fault(f"expected {what}, but got {count} in {size} bytes")
    return int(count)


def _binary_matrix(file: Bytes) -> Array:
    kind = _token(file)
    if kind in ("FM", "DM", "FV", "DV"):
        rows = _count(file, "the number of rows") if kind[1] == "M" else 1
        columns = _count(file, "the number of columns")
        return file.array("<f4" if kind[0] == "F" else "<f8", rows * columns, "a matrix").reshape(rows, columns)
    if kind not in ("CM", "CM2", "CM3"):
        raise file.fault(f"expected a matrix (FM, DM, CM, CM2, CM3) or a vector (FV, DV), but got {shown(kind)}")
    least, extent, rows, columns = file.unpack("<ffii", "the header of a compressed matrix")
    if rows <= 0 or columns <= 0:
        raise file.fault(f"a compressed matrix has {rows} rows and {columns} columns")
    with np.errstate(all="ignore"):
        if kind != "CM":
            codes = file.array("<u2" if kind == "CM2" else "u1", rows * columns, "a matrix").reshape(rows, columns)
            return to_float(least + extent / np.iinfo(codes.dtype).max * codes, _FLOAT32)
        knots = least + extent / 65535 * file.array("<u2", 4 * columns, "the percentiles").reshape(columns, 4)
        codes = file.array("u1", rows * columns, "a matrix").reshape(columns, rows).T
        # The codes 0, 64, 192 and 255 stand for a column's four percentiles; those between are interpolated.
        interval, column = (codes > 64).astype(np.intp) + (codes > 192), np.arange(columns)
        share = (codes - np.array([0, 64, 192])[interval]) / np.array([64, 128, 63])[interval]
        low, high = knots[column, interval], knots[column, interval + 1]
        return np.ascontiguousarray(to_float(low + (high - low) * share, _FLOAT32))


def _text_matrix(lines: Iterator[str], first: str) -> Array:
    if not first.startswith("["):
        raise ValueError(f"expected a matrix that starts with '[', but got {shown(first)}")
    texts = [first[1:]]
    while not texts[-1].endswith("]"):
        if (line := next(lines, None)) is None:
            raise ValueError("the matrix has no closing ']'")
        texts.append(line)
    texts[-1] = texts[-1][:-1]
    rows: list[list[float]] = []
    for words in filter(None, map(str.split, texts)):
        try:
            rows.append(numbers(words))
            if len(words) != len(rows[0]):
                raise ValueError(f"expected {len(rows[0])} numbers, but got {len(rows.pop())}")
        except ValueError as cause:
            raise ValueError(f"in row {len(rows) + 1} of the matrix, {cause}") from None
    return np.array(rows)


def read_kaldi(config: Config, source: Source) -> Iterator[Block]:
    config.allow("ark", "scp", "rx", "file", "counts", "streams", "precision", "feature_transform")
    if config.get("feature_transform", "") not in ("", "NO_FEATURE_TRANSFORM"):
        raise config.wrong("feature_transform", "left out: apply the transform with Kaldi first")
    frames, dtype = Frames(config, source), config.dtype(source.hints.dtype)
    counts = _counts(config.path("counts"), source) if "counts" in config else None

    def text_matrix(lines: Iterator[str], first: str) -> Array:
        source.textual.add(frames.name)
        return _text_matrix(lines, first)

    def records() -> Iterator[Record]:
        for key, where, matrix in _objects(config, source, _binary_matrix, text_matrix):
            if counts is not None and key not in counts:
                source.skipped[f"utterances that {config.path('counts')} does not list"] += 1
                continue
            try:
                if counts is not None and (count := counts.pop(key)) != len(matrix):
                    raise ValueError(f"{shown(key)} has {len(matrix)} frames, but its count is {count}")
                streams = frames(to_float(matrix, dtype), where)
            except ValueError as cause:
                source.reject(where, cause)
            else:
                yield key, streams
        for key in counts or ():
            source.reject(config.path("counts"), f"there are no features for {shown(key)}")

    return gather(records())


def _counts(name: str, source: Source) -> dict[str, int]:
    counts = {}
    for line_number, line in source.lines(name):
        key, *rest = line.split()
        if len(rest) != 1 or not is_natural(rest[0]):
            raise DataError(f"{name}, line {line_number}: expected 'key frames', but got {shown(line)}.")
        counts[key] = int(rest[0])
    return counts


Posteriors = tuple[list[int], list[int], list[float]]
"""The number of states in each frame, the states, and their weights."""


def _binary_posteriors(file: Bytes) -> Posteriors:
    counts, states = [], []
    weights: list[float] = []
    for _ in range(_count(file, "the number of frames")):
        counts.append(_count(file, "the number of states in a frame"))
        for _ in range(counts[-1]):
            states.append(_count(file, "a state"))
            if (size := file.integer("the size of a weight", "b")) not in (4, 8):
                raise file.fault(f"expected a weight of 4 or 8 bytes, but got {size}")
            weights += file.unpack("<f" if size == 4 else "<d", "a weight")
    return counts, states, weights


def _text_posteriors(_: Iterator[str], line: str) -> Posteriors:
    if "[" not in line:
        alignment = [natural(word, "a state") for word in line.split()]
        return [1] * len(alignment), alignment, [1.0] * len(alignment)
    *frames, rest = line.split("]")
    if rest.strip():
        raise ValueError(f"expected '[ state weight ]', but got {shown(rest)}")
    counts, states, weights = [], [], []
    for frame in frames:
        before, bracket, inside = frame.partition("[")
        if before.strip() or not bracket or len(words := inside.split()) % 2:
            raise ValueError(f"expected '[ state weight ]', but got {shown(frame + ']')}")
        counts.append(len(words) // 2)
        states += [natural(word, "a state") for word in words[::2]]
        weights += numbers(words[1::2])
    return counts, states, weights


def read_kaldi_labels(config: Config, source: Source) -> Iterator[Block]:
    config.allow("ark", "scp", "rx", "file", "state_list", "streams", "precision")
    stream, options = config.only_stream("labels")
    listed = len(source.names(config.path("state_list"))) if "state_list" in config else None
    classes, dtype = Classes(stream, options, source, listed), config.dtype(source.hints.dtype)

    def records() -> Iterator[tuple[str, dict[str, Sparse]]]:
        for key, where, (counts, states, weights) in _objects(config, source, _binary_posteriors, _text_posteriors):
            if max(states, default=0) >= classes.limit:
                expected = f"states{classes.advice} from 0 to {classes.limit - 1}"
                source.reject(where, f"expected {expected}, but got {max(states)}")
            else:
                yield key, {stream: sparse_rows(counts, states, weights, classes.limit, dtype)}

    return classes.settle(gather(records()))
