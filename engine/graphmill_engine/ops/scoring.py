"""The sequential algorithms behind the ranking, edit distance and CTC ops, on numpy arrays."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from graphmill_engine.core.blocks import block_size, blocks, spans
from graphmill_engine.core.node import Array
from graphmill_engine.core.sorting import ascending, inverted
from graphmill_engine.support.budget import checkpoint, require_room, reservations, reserve
from graphmill_engine.support.errors import InputError

_STARTS_LABEL = 2
_SAME_GAIN = 1e-7
_BYTES_PER_CELL = 128
"""What `_edits` needs for each cell of an anti-diagonal."""
_WORD = 8
"""The bytes of a float64 or an int64."""


def _group_bounds(group: Array) -> Array:
    """Each group's first row, and then the number of rows. It reserves the work on the largest group too."""
    require_room(3 * len(group) * _WORD, "the groups of a ranking")
    bounds = np.flatnonzero(np.diff(np.trunc(group), prepend=np.nan, append=np.nan) != 0)
    if len(bounds) < 2:
        return bounds[:0]
    reserve(3 * bounds.nbytes + 5 * _WORD * int(np.diff(bounds).max()), "the groups of a ranking")
    return bounds


def _discounts(score: Array, gain: Array, bounds: Array) -> Iterator[tuple[slice, Array, Array]]:
    """Each group's rows, and its samples' discounts in the order of their scores and in the ideal order."""
    for start, end in pairwise(bounds):
        checkpoint()
        rows, ideal = slice(start, end), 1 / np.log(2 + np.arange(end - start))
        with reservations():
            by_gain = ascending(gain[rows])
            ranked = ideal[inverted(by_gain[ascending(-score[rows][by_gain])])]
        yield rows, ranked, ideal


def _ratio(achieved: float, ideal: float) -> float:
    return achieved / ideal if ideal else 0.0


def _mean(ratios: Iterator[float]) -> Array:
    found = np.fromiter(ratios, np.float64)
    return found.mean() if found.size else np.float64(0)


def ndcg_at_one(score: Array, gain: Array, group: Array) -> Array:
    groups = _discounts(score, gain, _group_bounds(group))
    return 100 * len(score) * _mean(_ratio(gain[rows][ranked.argmax()], gain[rows][0]) for rows, ranked, _ in groups)


def lambda_rank(score: Array, gain: Array, group: Array) -> Array:
    groups = _discounts(score, gain, _group_bounds(group))
    mean = _mean(_ratio(gain[rows] @ ranked, gain[rows] @ ideal) for rows, ranked, ideal in groups)
    return 100 * len(score) * (1 - mean)


def _pairs(gains: Array) -> Iterator[tuple[Array, Array]]:
    """In order and in blocks, the upper and lower samples of a group's pairs whose upper gain is above the last."""
    for uppers, lowers in blocks((len(gains), len(gains))):
        upper, lower = np.arange(uppers.start, uppers.stop), np.arange(lowers.start, lowers.stop)
        down, across = np.nonzero((upper[:, None] < lower) & (gains[uppers, None] > gains[-1]))
        yield upper[down], lower[across]


def _slopes(score: Array, gain: Array, bounds: Array) -> Iterator[Array]:
    """A logistic loss's slope for every pair of every group, in blocks."""
    for start, end in pairwise(bounds):
        for upper, lower in _pairs(gain[start:end]):
            yield 1 / (1 + np.exp(score[start + upper] - score[start + lower]))


def lambdas(score: Array, gain: Array, group: Array) -> Array:
    """Each pair of a group pulls apart by a logistic loss's slope, times what swapping them changes in NDCG.

    CNTK lists a slope for every pair, but takes the next from that list only for pairs of unequal gain. So after a
    tie, a pair gets an earlier pair's slope; this does the same.
    """
    bounds = _group_bounds(group)
    reserve(len(score) * _WORD, "the gradient of a ranking")
    pulls, coming, slopes = np.zeros(len(score)), _slopes(score, gain, bounds), np.zeros(0)
    for rows, ranked, ideal in _discounts(score, gain, bounds):
        gains = gain[rows]
        scale = _ratio(1, gains @ ideal)
        for upper, lower in _pairs(gains):
            unequal = np.abs(gains[upper] - gains[lower]) >= _SAME_GAIN
            upper, lower = upper[unequal], lower[unequal]
            while len(slopes) < len(upper):
                slopes = np.append(slopes, next(coming))
            change = np.abs((gains[upper] - gains[lower]) * (ranked[upper] - ranked[lower]) * scale)
            force, slopes = change * slopes[: len(upper)], slopes[len(upper) :]
            np.add.at(pulls[rows], lower, force)
            np.subtract.at(pulls[rows], upper, force)
    return pulls


def _sequences(rows: Array, lengths: Array) -> Iterator[Array]:
    start = 0
    for length in lengths:
        checkpoint()
        yield rows[start : start + length]
        start += length


def _edits(first: Array, second: Array, substitution: float, insertion: float, deletion: float) -> int:
    """The number of edits in the cheapest alignment. Ties prefer a substitution, then an insertion.

    The table is filled one anti-diagonal at a time. Each holds a cost and a count for every prefix of `first`.
    """
    require_room(_BYTES_PER_CELL * len(first), "the table of an edit distance")
    older, old = np.zeros((2, 2, len(first) + 1), np.float32)
    steps = np.array([[[substitution], [1]], [[insertion], [1]], [[deletion], [1]]], np.float32)
    for total in range(1, len(first) + len(second) + 1):
        checkpoint()
        new = np.empty_like(old)
        new[:, 0], inner = total * steps[1, :, 0], np.arange(max(1, total - len(second)), min(total, len(first) + 1))
        if total <= len(first):
            new[:, total] = total * steps[2, :, 0]
        options = np.stack([older[:, inner - 1], old[:, inner], old[:, inner - 1]]) + steps
        best = options[options[:, 0].argmin(0), :, np.arange(len(inner))].T
        new[:, inner] = np.where(first[inner - 1] == second[total - inner - 1], older[:, inner - 1], best)
        older, old = old, new
    return int(old[1, -1])


def edit_distance_error(
    first: Array,
    second: Array,
    first_lengths: Array,
    second_lengths: Array,
    costs: tuple[float, float, float],
    squash: bool,
    ignored: tuple[int, ...],
) -> Array:
    def cleaned(tokens: Array) -> Array:
        reserve(3 * tokens.nbytes, "the tokens of an edit distance")
        tokens = tokens[np.diff(tokens, prepend=-1) != 0] if squash else tokens
        return tokens[~np.isin(tokens, ignored)]

    if len(first_lengths) != len(second_lengths):
        raise InputError(
            f"Expected as many hypotheses as references, but got {len(first_lengths)} and {len(second_lengths)}."
        )
    edits = reference_tokens = 0
    for pair in zip(_sequences(first[:, 0], first_lengths), _sequences(second[:, 0], second_lengths), strict=True):
        with reservations():
            hypothesis, reference = map(cleaned, pair)
            edits += _edits(hypothesis, reference, *costs)
        reference_tokens += len(reference)
    return np.float64(edits) * len(first) / reference_tokens


def _paths(emitted: Array, skips: Array) -> Array:
    """For each frame and state, the log probability of arriving there, before that frame's own emission."""
    arriving = np.full(emitted.shape, -np.inf)
    arriving[0, :2] = 0
    for frame in range(1, len(emitted)):
        checkpoint()
        before = np.concatenate([[-np.inf] * 2, arriving[frame - 1] + emitted[frame - 1]])
        arriving[frame] = np.logaddexp(np.logaddexp(before[2:], before[1:-1]), np.where(skips, before[:-2], -np.inf))
    return arriving


def _skips(states: Array) -> Array:
    """Whether a state may be reached from two before: a label that differs from the one before it."""
    return np.concatenate([[False] * 2, states[2:] != states[:-2]])[: len(states)]


def ctc(labels: Array, logs: Array, lengths: Array, blank: int, delay: int) -> tuple[Array, Array]:
    """The total loss, and for each frame the posterior of each class."""
    reserve(logs.size * _WORD, "the posteriors of CTC")
    loss, posteriors = np.float64(0), np.zeros(logs.shape)
    for marks, frames, posterior in zip(*(_sequences(x, lengths) for x in (labels, logs, posteriors)), strict=True):
        if len(frames):
            with reservations():
                loss -= _align(marks, frames, posterior, blank, delay)
    return loss, posteriors


def _align(marks: Array, frames: Array, posterior: Array, blank: int, delay: int) -> Array:
    """The log probability of one sequence's labels. It adds each frame's posteriors to `posterior`."""
    reserve(2 * len(marks) * _WORD, "the labels of CTC")
    starts = np.flatnonzero(marks.max(1) == _STARTS_LABEL)
    tables = 3 * len(frames) * (2 * len(starts) + 1) * _WORD
    reserve(tables + len(starts) * marks[0].nbytes, "the paths through one sequence in CTC")
    states = np.full(2 * len(starts) + 1, blank)
    states[1::2] = marks[starts].argmax(1)
    last = np.full(len(states), len(frames))
    if delay >= 0:
        last[1::2] = np.append(starts, len(frames))[1:] + delay
        last[:-1:2] = last[1::2] - 1
    emitted, together = np.empty((len(frames), len(states))), block_size() // len(states)
    for span in spans(len(frames), together):
        too_late = np.arange(span.start, span.stop)[:, None] > np.maximum(last, 0)
        emitted[span] = np.where(too_late, -np.inf, frames[span, states])
    forward = _paths(emitted, _skips(states))
    forward += emitted
    backward = _paths(emitted[::-1, ::-1], _skips(states[::-1]))[::-1, ::-1]
    total = np.logaddexp.reduce(forward[-1, -2:])
    for span in spans(len(frames), together):
        np.add.at(posterior[span].T, states, np.exp(forward[span] + backward[span] - total).T)
    return total
