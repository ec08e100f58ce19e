"""The forward-backward pass: sums over all the paths through each utterance's lattice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill_engine.core.blocks import spans
from graphmill_engine.core.node import Array
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.ops.lattices.alignment import Alignment, align, realigned
from graphmill_engine.ops.lattices.parsing import Lattice, parse_lattice, taking_from
from graphmill_engine.ops.lattices.phones import Phones
from graphmill_engine.support.budget import checkpoint, reservations, reserve
from graphmill_engine.support.errors import InputError

_IMPOSSIBLE = -5e29
"""CNTK writes the logarithm of 0 as -1e30."""
_BYTES_PER_NODE, _BYTES_PER_EDGE, _BYTES_PER_UNIT = 32, 64, 32


@dataclass(frozen=True)
class Settings:
    acoustic_scale: float
    """It divides every score."""
    language_scale: float
    word_penalty: float
    boost: float
    minimum_risk: bool
    realign: bool


class _Frames(NamedTuple):
    """What a gradient needs to know of each frame."""

    reference: Array
    """The right senone, which may have been aligned again."""
    reference_posterior: Array
    signal: Array
    """Each senone's posterior, or with `minimum_risk` the expected correct frames' derivative for its likelihood."""


def score_lattices(
    likelihoods: Array,
    reference: Array,
    lengths: Array,
    lattices: Array,
    lattice_lengths: Array,
    phones: Phones,
    settings: Settings,
    with_gradient: bool,
) -> tuple[Array, ...]:
    """The criterion for a batch, and then its `_Frames`. Without a gradient their last two are empty."""
    check_lengths(lengths, len(likelihoods))
    check_lengths(lattice_lengths, len(lattices))
    if len(lengths) != len(lattice_lengths):
        raise InputError(
            f"Expected a lattice for each of the {len(lengths)} sequences, but got {len(lattice_lengths)}."
        )
    copied = 0 if lattices.flags.c_contiguous else lattices.nbytes
    reserve(copied + 2 * reference.nbytes + likelihoods.nbytes * with_gradient, "the posteriors of lattices")
    lattices, shape = np.ascontiguousarray(lattices), likelihoods.shape if with_gradient else (0, 0)
    frames = _Frames(reference.copy(), np.zeros(shape[0]), np.zeros(shape, likelihoods.dtype))
    total, rows, stored = np.float64(0), slice(0, 0), slice(0, 0)
    for index, (length, size) in enumerate(zip(lengths, lattice_lengths, strict=True)):
        rows, stored = slice(rows.stop, rows.stop + length), slice(stored.stop, stored.stop + size)
        with reservations():
            try:
                lattice = parse_lattice(taking_from(lattices[stored].reshape(-1).view(np.uint8).data))
            except ValueError as cause:
                raise InputError(f"The lattice of sequence {index} is damaged: {cause}.") from None
            try:
                total += _score(lattice, likelihoods[rows], _Frames(*(x[rows] for x in frames)), phones, settings)
            except ValueError as cause:
                raise InputError(f"Sequence {index} cannot be scored: {cause}.") from None
    return total, *frames


def _score(lattice: Lattice, likelihoods: Array, frames: _Frames, phones: Phones, settings: Settings) -> float:
    """One utterance's part of the criterion. It fills in the `frames`."""
    reference = frames.reference
    if lattice.frames != len(likelihoods):
        raise ValueError(f"it has {len(likelihoods)} frames, but its lattice has {lattice.frames}")
    if (symbol := lattice.unit_symbols.max(initial=-1)) >= len(phones.symbols):
        raise ValueError(f"its lattice has the symbol {symbol}, which is beyond the list of symbols")
    numerator = likelihoods[np.arange(len(reference)), reference].sum(dtype=np.float64) / settings.acoustic_scale
    if settings.realign:
        with reservations():
            reference[:] = realigned(phones, likelihoods, reference)

    reserve(_BYTES_PER_UNIT * len(lattice.unit_words), "the phones of a lattice")
    words = _Words(lattice, phones, likelihoods)
    reserve(_BYTES_PER_NODE * len(lattice.times) + _BYTES_PER_EDGE * len(lattice.words), "the paths of a lattice")
    correct = words.correct_frames(reference)
    language = lattice.language_scores
    scores = language * settings.language_scale + settings.word_penalty + words.total(words.alignment.scores)
    scores = np.where(language < _IMPOSSIBLE, -np.inf, scores / settings.acoustic_scale)
    scores -= settings.boost * np.where(words.are_silence, 0, correct)
    scores, correct = scores[lattice.words], correct[lattice.words]

    waves, last = _waves(lattice), len(lattice.times) - 1
    forward, correct_before = _sweep(waves, lattice.starts, lattice.ends, scores, correct, 0, last + 1)
    if forward[last] == -np.inf:
        raise ValueError("no path through its lattice is possible")
    if frames.signal.size:
        backward, correct_after = _sweep(waves[::-1], lattice.ends, lattice.starts, scores, correct, last, last + 1)
        weights = np.exp(forward[lattice.starts] + scores + backward[lattice.ends] - forward[last])
        words.add_to(frames.reference_posterior, weights, only_at=reference)
        if settings.minimum_risk:
            through = correct_before[lattice.starts] + correct + correct_after[lattice.ends]
            weights *= (through - correct_before[last]) / settings.acoustic_scale
        words.add_to(frames.signal, weights)
    return float(numerator - (correct_before if settings.minimum_risk else forward)[last])


class _Words:
    """A lattice's words, with their phones aligned. Most phones occur in many words, and are aligned only once."""

    def __init__(self, lattice: Lattice, phones: Phones, likelihoods: Array) -> None:
        self._count, self._unit_words = len(lattice.language_scores), lattice.unit_words
        self._edge_words = lattice.words
        units = phones.symbols[lattice.unit_symbols]
        keys = units << 32 | lattice.unit_starts << 16 | lattice.unit_frames
        segments, self._unit_segments = np.unique(keys, return_inverse=True)
        self.alignment: Alignment = align(
            phones, likelihoods, segments >> 32, segments >> 16 & 0xFFFF, segments & 0xFFFF
        )
        self.are_silence = self.total(np.ones(len(segments))) == 1
        self.are_silence &= self.total(segments >> 32 == phones.silence) == 1

    def total(self, values: Array) -> Array:
        """For each word, the sum of these values of its segments."""
        return np.bincount(self._unit_words, values[self._unit_segments], self._count)

    def correct_frames(self, reference: Array) -> Array:
        found, counts = self.alignment, np.zeros(len(self.alignment.scores))
        for span in spans(len(found.frames)):
            np.add.at(counts, found.segments[span], (found.senones[span] == reference[found.frames[span]]) * 1.0)
        return self.total(counts)

    def add_to(self, table: Array, weights: Array, only_at: Array | None = None) -> None:
        """Add each edge's weight at its senone in each of its frames. With `only_at`, a frame has just that senone."""
        found, word_weights = self.alignment, np.bincount(self._edge_words, weights, self._count)
        shares = np.bincount(self._unit_segments, word_weights[self._unit_words], len(found.scores)).astype(table.dtype)
        for span in spans(len(found.frames)):
            frames, senones, added = found.frames[span], found.senones[span], shares[found.segments[span]]
            if only_at is None:
                np.add.at(table, (frames, senones), added)
            else:
                np.add.at(table, frames, added * (senones == only_at[frames]))


def _waves(lattice: Lattice) -> list[Array]:
    """The edges, grouped by the time at which they end. No edge leads to another of its own or an earlier wave."""
    finishes = lattice.times[lattice.ends]
    finishes[finishes == lattice.times[lattice.starts]] = lattice.frames + 1
    order = np.argsort(finishes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(finishes[order])) + 1)


def _sweep(
    waves: Sequence[Array], origins: Array, targets: Array, scores: Array, correct: Array, first: int, count: int
) -> tuple[Array, Array]:
    """For each node, over the paths to it from `first`: their summed likelihood's logarithm and mean correct frames."""
    totals, means = np.full(count, -np.inf), np.zeros(count)
    totals[first] = 0
    for wave in waves:
        checkpoint()
        arriving = totals[origins[wave]] + scores[wave]
        possible = arriving != -np.inf
        edges, arriving = wave[possible], arriving[possible]
        reached = targets[edges]
        earlier = totals[reached]
        np.logaddexp.at(totals, reached, arriving)
        means[reached] *= np.exp(earlier - totals[reached])
        np.add.at(means, reached, np.exp(arriving - totals[reached]) * (means[origins[edges]] + correct[edges]))
    return totals, means
