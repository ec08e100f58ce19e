"""One lattice in version 2 of CNTK's format. Every number is little-endian.

    "LAT " 2        a header of 32 bytes: see `_HEADER`
    "NODS" count    16 bits for each node: its time, in frames
    "EDGS" count    64 bits for each edge: start (19), unused (1), end (19), ends in a pause (1), first token (24)
    "ALNS" count    32 bits for each token: symbol (19), frames (11), unused (1), is its word's last (1)
    "END "

The token before a word's first is the language model's score, as a float. If the header says so, the one before that is
the acoustic score from when the lattice was made, which is of no use here. Edges may share their tokens.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.support.budget import checkpoint, reservations, reserve

Take = Callable[[int, str], bytes | memoryview]
"""`take(count, what)` gives the next bytes, or raises."""

_HEADER = struct.Struct("<II16xII")
"""Nodes, edges, frames, and the pause's symbol below a bit for acoustic scores. The scales between are not used."""
_BYTES_PER_EDGE = 110
_BYTES_PER_TOKEN = 12
_BYTES_PER_UNIT = 70
"""While a lattice is parsed. Less stays."""


@dataclass(frozen=True, eq=False)
class Lattice:
    """Paths lead from node 0 to the last. An edge is a word, and a word is a run of units: phones with their frames.

    Edges that differ only in their nodes have the same word.
    """

    frames: int
    times: Array
    """For each node."""
    starts: Array
    """For each edge, a node."""
    ends: Array
    words: Array
    """For each edge."""
    language_scores: Array
    """For each word."""
    unit_words: Array
    """For each unit, its word. This rises."""
    unit_symbols: Array
    unit_starts: Array
    unit_frames: Array


def taking_from(content: memoryview) -> Take:
    position = 0

    def take(count: int, what: str) -> memoryview:
        nonlocal position
        if count > len(content) - position:
            raise ValueError(f"expected {count} bytes for {what}, but only {len(content) - position} are left")
        position += count
        return content[position - count : position]

    return take


def parse_lattice(take: Take) -> Lattice:
    """Raises ValueError for a damaged one. Whatever follows its end is left alone."""
    with reservations():
        lattice = _parse(take)
    reserve(sum(part.nbytes for part in vars(lattice).values() if isinstance(part, np.ndarray)), "a lattice")
    return lattice


def _parse(take: Take) -> Lattice:
    # Lattices are packed more densely than floats align, so CNTK also takes one that lacks its first two bytes.
    tag = bytes(take(2, "the tag 'LAT '"))
    if tag != b"T " and (tag := tag + bytes(take(2, "the tag 'LAT '"))) != b"LAT ":
        raise ValueError(f"expected the tag 'LAT ', but got {tag!r}")
    if (version := int.from_bytes(take(4, "the version"), "little")) != 2:
        raise ValueError(f"expected version 2 of the format, but got {version}")
    node_count, edge_count, frames, flags = _HEADER.unpack(take(_HEADER.size, "the header"))
    times = _section(take, "NODS", "<u2", node_count)
    edges = _section(take, "EDGS", "<i8", edge_count)
    tokens = _section(take, "ALNS", "<u4")
    _expect(take, "END ")
    reserve(8 * len(times) + _BYTES_PER_EDGE * len(edges) + _BYTES_PER_TOKEN * len(tokens), "a lattice")
    times, starts, ends = times.astype(np.int64), _bits(edges, 0, 19), _bits(edges, 20, 19)
    _check_graph(frames, times, starts, ends)

    # The bits from 39 up say which tokens an edge has, and the times fit below them.
    keys = _bits(edges, 39, 25) << 32 | times[starts] << 16 | times[ends]
    distinct, words = np.unique(keys, return_inverse=True)
    checkpoint()
    firsts, has_pause = _bits(distinct, 33, 24), _bits(distinct, 32, 1)
    begins, finishes = _bits(distinct, 16, 16), _bits(distinct, 0, 16)
    counts = _token_counts(tokens, firsts, score_count=1 + (flags >> 31))
    scores = tokens[firsts - 1].view("<f4")
    if not (scores < np.inf).all():
        raise ValueError("a language model's score is not a number")
    units = _units(tokens, firsts, counts, has_pause, begins, finishes, pause=flags & 0x7FFFFFFF)
    return Lattice(frames, times, starts, ends, words, scores.astype(np.float64), *units)


def _expect(take: Take, tag: str) -> None:
    if (found := bytes(take(4, f"the tag {tag!r}"))) != tag.encode():
        raise ValueError(f"expected the tag {tag!r}, but got {found!r}")


def _section(take: Take, tag: str, dtype: str, expected: int | None = None) -> Array:
    _expect(take, tag)
    count = int.from_bytes(take(4, f"the size of {tag}"), "little")
    if expected not in (None, count):
        raise ValueError(f"{tag} has {count} entries, but the header says {expected}")
    return np.frombuffer(take(count * np.dtype(dtype).itemsize, tag), dtype)


def _bits(fields: Array, lowest: int, count: int) -> Array:
    return (fields.astype(np.int64) >> lowest) & ((1 << count) - 1)


def _check_graph(frames: int, times: Array, starts: Array, ends: Array) -> None:
    """What passes has no circle, since every edge moves on in time or is a step into the last node."""
    if len(times) < 2 or not len(starts):
        raise ValueError(f"it has only {len(times)} nodes and {len(starts)} edges")
    if times[0] != 0 or times[-1] != frames or times.max() > frames:
        raise ValueError(f"its nodes' times must run from 0 to its {frames} frames, but they do not")
    last = len(times) - 1
    _refuse_edges(np.maximum(starts, ends) > last, f"names a node beyond the {len(times)} that there are")
    durations = times[ends] - times[starts]
    _refuse_edges(durations < 0, "goes back in time")
    _refuse_edges((durations == 0) & ((ends != last) | (starts == last)), "takes no time, but is not the final step")


def _refuse_edges(wrong: Array, cause: str) -> None:
    if wrong.any():
        raise ValueError(f"edge {wrong.argmax()} {cause}")


def _token_counts(tokens: Array, firsts: Array, score_count: int) -> Array:
    """A word with no tokens at all has no last one either: the next word's scores follow at once, or the end."""
    if ((firsts < score_count) | (firsts > len(tokens))).any():
        raise ValueError(f"an edge points outside the {len(tokens)} tokens")
    limits = np.append(firsts - score_count, len(tokens))
    limits = limits[np.searchsorted(limits, firsts)]
    lasts = np.append(np.flatnonzero(tokens >> 31), len(tokens))
    lasts = lasts[np.searchsorted(lasts, firsts)]
    if ((lasts >= limits) & (limits > firsts)).any():
        raise ValueError("a word has no token that is marked as its last")
    return np.where(limits > firsts, lasts + 1 - firsts, 0)


def _units(
    tokens: Array, firsts: Array, counts: Array, has_pause: Array, begins: Array, finishes: Array, pause: int
) -> tuple[Array, Array, Array, Array]:
    """Each unit's word, symbol, first frame and number of frames. A final pause is not stored, and takes the rest."""
    sizes = counts + has_pause
    reserve(_BYTES_PER_UNIT * int(sizes.sum()), "the phones of a lattice")
    words = np.arange(len(sizes)).repeat(sizes)
    places = np.arange(len(words)) - (sizes.cumsum() - sizes)[words]
    is_stored = places < counts[words]
    stored = tokens[(firsts[words] + places)[is_stored]]
    symbols, frames = np.full(len(words), pause), np.zeros(len(words), np.int64)
    symbols[is_stored], frames[is_stored] = _bits(stored, 0, 19), _bits(stored, 19, 11)
    if _bits(stored, 30, 1).any():
        raise ValueError("a token's unused bit is set")
    durations = finishes - begins
    left = durations - np.bincount(words, frames, len(sizes)).astype(np.int64)
    if (wrong := (left < 0) | ((left > 0) & (has_pause == 0))).any():
        word = wrong.argmax()
        raise ValueError(
            f"an edge from frame {begins[word]} to {finishes[word]} has phones of {(durations - left)[word]} frames"
        )
    frames[~is_stored] = left[has_pause == 1]
    starts = frames.cumsum() - frames + (begins - (durations.cumsum() - durations))[words]
    return words, symbols, starts, frames
