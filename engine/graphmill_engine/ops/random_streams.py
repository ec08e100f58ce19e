"""CNTK's random numbers: the 64-bit Mersenne Twister, and the distributions as its CPU code draws them."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphmill_engine.core.blocks import spans
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.caching import Recent

Words = NDArray[np.uint64]
Floats = NDArray[np.float64]

_SIZE, _MIDDLE, _DEGREE = 312, 156, 19937
_UPPER, _LOWER, _TWIST = map(np.uint64, (0xFFFFFFFF80000000, 0x7FFFFFFF, 0xB5026F5AA96619E9))
_ONE = np.uint64(1)
_FARTHEST_WALK = 1 << 21
"""Beyond this offset, jumping is faster than generating."""
_recent: Recent[tuple[int, int], Words] = Recent(1024)
"""States by seed and offset. Most draws start where another started or ended."""
_TAIL_START = 3.4426198558966521


def _extend(state: Words, count: int) -> Words:
    """The state's words, and the `count` that follow them."""
    words = np.empty(_SIZE + -(-count // _MIDDLE) * _MIDDLE, np.uint64)
    words[:_SIZE] = state
    for start in range(0, len(words) - _SIZE, _MIDDLE):
        mixed = (words[start : start + _MIDDLE] & _UPPER) | (words[start + 1 : start + _MIDDLE + 1] & _LOWER)
        twisted = (mixed >> _ONE) ^ ((mixed & _ONE) * _TWIST)
        words[start + _SIZE : start + _SIZE + _MIDDLE] = words[start + _MIDDLE : start + _SIZE] ^ twisted
    return words[: _SIZE + count]


def _seeded(seed: int) -> Words:
    words = [seed % 2**64]
    for index in range(1, _SIZE):
        words.append((6364136223846793005 * (words[-1] ^ (words[-1] >> 62)) + index) % 2**64)
    return np.array(words, np.uint64)


@cache
def _characteristic_terms() -> list[int]:
    """The exponents of the generator's polynomial over GF(2), by Berlekamp and Massey's algorithm on one bit."""
    bits = (_extend(_seeded(1), 2 * _DEGREE)[_SIZE:] & _ONE).tolist()
    current, previous, length, gap, history = 1, 1, 0, 1, 0
    for position, bit in enumerate(bits):
        history = (history << 1) | bit
        if (current & history).bit_count() % 2:
            corrected = current ^ (previous << gap)
            if 2 * length <= position:
                previous, length, gap = current, position + 1 - length, 0
            current = corrected
        gap += 1
    return [length - power for power in range(length + 1) if current >> power & 1]


def _jump(state: Words, distance: int) -> Words:
    """The state `distance` words on: a sum of nearby states, given by x ** distance modulo the polynomial."""
    modulus, multiples, remainder = sum(1 << power for power in _characteristic_terms()), [0], 1
    # The modulus's second term is far below its first, so subtracting multiples[b] clears a top byte b.
    for bit in range(8):
        multiples += [multiple ^ (modulus << bit) for multiple in multiples]
    for digit in f"{distance:b}":
        checkpoint()
        remainder = int("0".join(f"{remainder:b}"), 2) << int(digit)
        for shift in range((remainder.bit_length() - _DEGREE) // 8 * 8, -1, -8):
            remainder ^= multiples[remainder >> (_DEGREE + shift)] << shift
    chosen = [power for power, digit in enumerate(reversed(f"{remainder:b}")) if digit == "1"]
    nearby = np.lib.stride_tricks.sliding_window_view(_extend(state, _DEGREE), _SIZE)
    jumped = np.zeros(_SIZE, np.uint64)
    for power in chosen:
        jumped ^= nearby[power]
    return jumped


def _state_at(seed: int, offset: int) -> Words:
    if (state := _recent.get((seed, offset))) is None:
        nearby = offset % _FARTHEST_WALK
        state = _jump(_seeded(seed), offset - nearby) if offset > nearby else _seeded(seed)
        for span in spans(nearby):
            state = _extend(state, span.stop - span.start)[-_SIZE:]
        state = _recent.remember((seed, offset), state.copy())
    return state


class Stream:
    """The outputs of `mt19937_64(seed)` after the first `offset`, which advances as they are used."""

    def __init__(self, seed: int, offset: int = 0) -> None:
        self.seed, self.offset, self._words = seed, offset, _state_at(seed, offset)

    def _peek(self, count: int) -> Words:
        if (missing := _SIZE + count - len(self._words)) > 0:
            self._words = np.concatenate([self._words[:-_SIZE], _extend(self._words[-_SIZE:], missing)])
        words = self._words[_SIZE : _SIZE + count]
        words = words ^ ((words >> np.uint64(29)) & np.uint64(0x5555555555555555))
        words ^= (words << np.uint64(17)) & np.uint64(0x71D67FFFEDA60000)
        words ^= (words << np.uint64(37)) & np.uint64(0xFFF7EEE000000000)
        return words ^ (words >> np.uint64(43))

    def peek_uniform(self, count: int) -> Floats:
        return self._peek(count).astype(np.float64) * 2.0**-64

    def skip(self, count: int) -> None:
        """Use up outputs that have been peeked at."""
        self._words, self.offset = self._words[count:], self.offset + count
        if _recent.get((self.seed, self.offset)) is None:
            _recent.remember((self.seed, self.offset), self._words[:_SIZE].copy())

    def uniform(self, count: int) -> Floats:
        """In [0, 1)."""
        values = self.peek_uniform(count)
        self.skip(count)
        return values

    def normal(self, count: int) -> Floats:
        """With mean 0 and deviation 1."""
        spare = count // 16 + 64
        while (drawn := _ziggurat(self._peek(count + spare), count)) is None:
            spare *= 2
        self.skip(drawn[1])
        return drawn[0]


@cache
def _layers() -> tuple[Floats, Floats]:
    """The right edges of the ziggurat's 128 layers of equal area, and the density at each."""
    height = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    edges, heights = [area / height, _TAIL_START], [0, height]
    while len(edges) < 128:
        heights.append(heights[-1] + area / edges[-1])
        edges.append(math.sqrt(-2 * math.log(heights[-1])))
    return np.array([*edges, 0]), np.array([*heights, 1])


def _ziggurat(words: Words, count: int) -> tuple[Floats, int] | None:
    """Normal values, and how many words they took; None if the words run out.

    Every word is tried as a first draw at once. Only the three in a hundred that need more words are walked in turn.
    """
    edges, heights = _layers()
    layers, uniform = (words >> _ONE).astype(np.uint8) & 127, words * 2.0**-64
    values = (words >> np.uint64(8)) * 2.0**-56 * edges[layers]
    kept = values < edges[layers + 1]
    doubtful = np.flatnonzero(~kept[:-1])
    low, high = heights[layers[doubtful]], heights[layers[doubtful] + 1]
    under = low + uniform[doubtful + 1] * (high - low) < np.exp(-(values[doubtful] ** 2) / 2)
    free, extra = 0, np.zeros(len(words), np.int32)
    for index, accepted, layer in zip(doubtful.tolist(), under.tolist(), layers[doubtful].tolist(), strict=True):
        if index < free:
            continue
        free = index + 2
        if layer == 0:
            free, accepted = index + 1, False
            while not accepted and free + 2 <= len(words):
                beyond, test = -math.log(1 - uniform[free]) / _TAIL_START, -math.log(1 - uniform[free + 1])
                free, accepted, values[index] = free + 2, 2 * test > beyond * beyond, _TAIL_START + beyond
            free = free if accepted else len(words)
        kept[index], kept[index + 1 : free], extra[index] = accepted, False, free - index - 1
    chosen = np.flatnonzero(kept)[:count]
    if len(chosen) < count:
        return None
    used = int(chosen[-1] + 1 + extra[chosen[-1]]) if count else 0
    return np.where(words[chosen] & _ONE, values[chosen], -values[chosen]), used


def drawn_in_blocks(draw: Callable[[int], NDArray[Any]], shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """`draw(count)` gives the next values. Drawing takes far more memory than they do, so it is asked for few."""
    check_shape(shape)
    reserve(math.prod(shape) * np.dtype(dtype).itemsize, "random numbers")
    values = np.empty(math.prod(shape), dtype)
    for span in spans(len(values)):
        values[span] = draw(span.stop - span.start)
    return values.reshape(shape)


def uniform_parameter(shape: Sequence[int], limit: float, seed: int, dtype: DTypeLike) -> NDArray[Any]:
    """What CNTK's initialiser draws from [-limit, limit]."""
    limit, stream = float(np.asarray(limit, dtype)), Stream(seed)
    return drawn_in_blocks(lambda count: stream.uniform(count) * (2 * limit) - limit, shape, dtype)


def normal_parameter(shape: Sequence[int], deviation: float, seed: int, dtype: DTypeLike) -> NDArray[Any]:
    stream = Stream(seed)
    return drawn_in_blocks(lambda count: stream.normal(count) * deviation, shape, dtype)
