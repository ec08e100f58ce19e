"""HTK feature files, listed by an SCP file, and their labels in an MLF file, as text or binary."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Array, Block, Record, gather
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Bytes, Source
from graphmill_engine.data.readers.streams import Classes, Frames
from graphmill_engine.data.text import number, shown
from graphmill_engine.support.errors import DataError

COMPRESSED, VECTOR_QUANTISED, BASE_KIND, DISCRETE = 0o2000, 0o40000, 0o77, 10
FRAME_PERIOD = 100_000
"""10 ms, in HTK's unit of 100 ns."""
LONGEST_UTTERANCE = 1 << 22
"""Frames, over 11 hours: a few bytes of an MLF could otherwise stand for gigabytes."""
BINARY_MLF_STARTS = (b"MLF\1\0", b"MLF\2\0")
"""With the version. In 1 a key is a number, and in 2 it is text."""
_RANGE = re.compile(r"\[\s*(\d{1,18})\s*,\s*(\d{1,18})\s*\]$")


def utterance_key(name: str) -> str:
    return re.sub(r"\.[^./]*$", "", name.strip().strip('"').replace("\\", "/").removeprefix("*/"))


def read_htk(config: Config, source: Source) -> Iterator[Block]:
    config.allow("scp", "file", "streams", "precision")
    scp, frames = config.path("scp", "file"), Frames(config, source)

    def records() -> Iterator[Record]:
        for line_number, line in source.lines(scp, main=True):
            where, bounds = f"{scp}, line {line_number}", _RANGE.search(line)
            name, _, path = line[: bounds.start() if bounds else None].partition("=")
            with source.record(where), source.binary(path or name, beside=scp) as file:
                yield utterance_key(name), frames(_features(file, bounds and (int(bounds[1]), int(bounds[2]))), where)

    return gather(records())


def _features(file: Bytes, bounds: tuple[int, int] | None) -> Array:
    header = file.take(12, "the header of an HTK file")
    # Files come in both byte orders, and only the size of the period tells them apart.
    order = min("><", key=lambda order: struct.unpack(order + "I", header[4:8]))
    count, _, frame_bytes, kind = struct.unpack(order + "iiHH", header)
    if kind & VECTOR_QUANTISED or kind & BASE_KIND == DISCRETE:
        raise file.fault("vector-quantised HTK data is not supported")
    stored = np.dtype(order + ("i2" if kind & COMPRESSED else "f4"))
    dim, remainder = divmod(frame_bytes, stored.itemsize)
    if remainder or not dim:
        raise file.fault(f"expected HTK features, but a frame is said to have {frame_bytes} bytes")
    count -= 4 if kind & COMPRESSED else 0
    first, last = bounds or (0, count - 1)
    if not first <= last < count:
        raise file.fault(f"the frames [{first},{last}] are wanted, but the file has {count}")
    scales = file.array(order + "f4", 2 * dim, "the scales of compressed frames") if kind & COMPRESSED else None
    file.seek(file.file.tell() + first * frame_bytes, "the first frame")
    frames = file.array(stored, (last - first + 1) * dim, "the frames").reshape(-1, dim)
    with np.errstate(all="ignore"):
        return frames if scales is None else (frames + scales[dim:]) / scales[:dim]


def read_mlf(config: Config, source: Source) -> Iterator[Block]:
    config.allow("mlf", "file", "state_list", "streams", "precision")
    name, (stream, options) = config.path("mlf", "file"), config.only_stream("labels")
    states = source.names(config.path("state_list")) if "state_list" in config else None
    classes = Classes(stream, options, source, len(states) if states else None)

    def segment(words: list[str], position: int) -> tuple[int, int]:
        """The end of a segment, in frames, and its class."""
        if len(words) < 3:
            raise ValueError(f"expected 'start end state', but got {shown(' '.join(words))}")
        start, end = number(words[0]), number(words[1])
        if end - start >= FRAME_PERIOD - 1:
            start, end = start / FRAME_PERIOD, end / FRAME_PERIOD
        if not 0 <= start <= end <= LONGEST_UTTERANCE:
            raise ValueError(f"expected times that rise from 0 to at most {LONGEST_UTTERANCE} frames")
        if int(start + 0.5) != position:
            raise ValueError(f"the segment starts at frame {start:g}, but the one before ends at {position}")
        if states is None:
            if len(words) != 4:
                raise ValueError(f"expected a class in the last of 4 columns, or a 'state_list'; got {len(words)}")
            return int(end + 0.5), classes.parse(words[3])
        if words[2] not in states:
            raise ValueError(f"the state {shown(words[2])} is not in {config.path('state_list')}")
        return int(end + 0.5), states[words[2]]

    def records() -> Iterator[Record]:
        lines = source.lines(name, main=True)
        for position, (line_number, title) in enumerate(lines):
            if title == "#!MLF!#":
                continue
            if not position or not (len(title) > 2 and title[0] == title[-1] == '"'):
                expected = "an utterance's name in quotes" if position else "'#!MLF!#'"
                raise DataError(f"{name}, line {line_number}: expected {expected}, but got {shown(title)}.")
            ends, labels, damaged = [0], [], False
            for inner_number, line in lines:
                if line == ".":
                    break
                try:
                    end, label = (0, 0) if damaged else segment(line.split(), ends[-1])
                except ValueError as cause:
                    source.reject(f"{name}, line {inner_number}", cause)
                    damaged = True
                else:
                    ends.append(end)
                    labels.append(label)
            else:
                raise DataError(f"{name}, line {line_number}: the utterance {title[:80]} has no closing '.'.")
            if not damaged:
                frames = np.repeat(np.array(labels, np.int64), np.diff(ends))
                yield utterance_key(title), {stream: Sparse.one_hot(frames, classes.limit)}

    with source.open(name) as file:
        is_binary = file.read(3) == b"MLF"
    return classes.settle(gather(_binary_labels(name, stream, classes, source) if is_binary else records()))


def _binary_labels(name: str, stream: str, classes: Classes, source: Source) -> Iterator[Record]:
    """Each utterance is a key, its number of frames, and runs of 16 bits each for a class and for its frames."""
    with source.binary(name, main=True) as file:
        if (start := file.take(5, "the header of a binary MLF")) not in BINARY_MLF_STARTS:
            raise file.fault(f"expected version 1 or 2 of binary MLF, but got {int.from_bytes(start[3:], 'little')}")
        while file.left:
            if start == BINARY_MLF_STARTS[0]:
                key = str(file.integer("a key", "<I"))
            else:
                key = file.take(file.integer("the length of a key", "<H"), "a key").decode(errors="replace")
            frames, count = file.unpack("<IH", "the size of an utterance")
            labels, lengths = file.array("<u2", 2 * count, "the labels").astype(np.int64).reshape(count, 2).T
            if frames != lengths.sum() or frames > LONGEST_UTTERANCE:
                cause = f"expected runs that add up to {frames} frames, and at most {LONGEST_UTTERANCE}"
                source.reject(file.where, f"{cause}, but got {lengths.sum()}")
            elif (largest := labels.max(initial=0)) >= classes.limit:
                source.reject(file.where, f"expected a class{classes.advice} below {classes.limit}, but got {largest}")
            else:
                yield key, {stream: Sparse.one_hot(labels.repeat(lengths), classes.limit)}
