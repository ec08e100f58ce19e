"""The sequential algorithms behind the ranking, edit distance and CTC ops, on numpy arrays."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.errors import InputError
from graphmill_engine.limits import Limits

_STARTS_LABEL = 2
_SAME_GAIN = 1e-7


def _groups(score: Array, gain: Array, group: Array) -> Iterator[tuple[slice, Array, Array]]:
    """Each group's rows, and its samples' discounts in the order of their scores and in the ideal order."""
    bounds = [0, *(np.flatnonzero(np.diff(np.trunc(group))) + 1).tolist(), len(group)]
    for start, end in pairwise(bounds if len(group) else ()):
        rows, ideal = slice(start, end), 1 / np.log(2 + np.arange(end - start))
        yield rows, ideal[np.lexsort((gain[rows], -score[rows])).argsort()], ideal


def _ratio(achieved: float, ideal: float) -> float:
    return achieved / ideal if ideal else 0.0


def ndcg_at_one(score: Array, gain: Array, group: Array) -> Array:
    ratios = [_ratio(gain[rows][ranked.argmax()], gain[rows][0]) for rows, ranked, _ in _groups(score, gain, group)]
    return 100 * len(score) * np.mean(ratios or 0)


def lambda_rank(score: Array, gain: Array, group: Array) -> Array:
    ratios = [_ratio(gain[rows] @ ranked, gain[rows] @ ideal) for rows, ranked, ideal in _groups(score, gain, group)]
    return 100 * len(score) * (1 - np.mean(ratios or 0))


def lambdas(score: Array, gain: Array, group: Array, limits: Limits) -> Array:
    """Each pair of a group pulls apart by a logistic loss's slope, times what swapping them changes in NDCG.

    CNTK lists a slope for every pair, but takes the next from that list only for pairs of unequal gain. So after a
    tie, a pair gets an earlier pair's slope; this does the same.
    """
    pulls, slopes = np.zeros(len(score)), np.zeros(0)
    for rows, ranked, ideal in _groups(score, gain, group):
        limits.check("memory", 50 * len(ideal) ** 2 + slopes.nbytes, "The memory in bytes for the pairs of one group")
        scores, gains = score[rows], gain[rows]
        pairs = np.stack(np.triu_indices(len(ideal), 1))
        upper, lower = pairs = pairs[:, gains[pairs[0]] > gains[-1]]
        slopes = np.append(slopes, 1 / (1 + np.exp(scores[upper] - scores[lower])))
        upper, lower = pairs[:, np.abs(gains[upper] - gains[lower]) >= _SAME_GAIN]
        change = np.abs((gains[upper] - gains[lower]) * (ranked[upper] - ranked[lower]) * _ratio(1, gains @ ideal))
        force, slopes = change * slopes[: len(upper)], slopes[len(upper) :]
        pulls[rows] = np.bincount(lower, force, len(ideal)) - np.bincount(upper, force, len(ideal))
    return pulls


def _sequences(rows: Array, lengths: Array) -> list[Array]:
    return [rows[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]


def _edits(first: Array, second: Array, substitution: float, insertion: float, deletion: float) -> int:
    """The number of edits in the cheapest alignment. Ties prefer a substitution, then an insertion.

    The table is filled one anti-diagonal at a time. Each holds a cost and a count for every prefix of `first`.
    """
    older, old = np.zeros((2, 2, len(first) + 1), np.float32)
    steps = np.array([[[substitution], [1]], [[insertion], [1]], [[deletion], [1]]], np.float32)
    for total in range(1, len(first) + len(second) + 1):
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
        tokens = tokens[np.diff(tokens, prepend=-1) != 0] if squash else tokens
        return tokens[~np.isin(tokens, ignored)]

    if len(first_lengths) != len(second_lengths):
        raise InputError(
            f"Expected as many hypotheses as references, but got {len(first_lengths)} and {len(second_lengths)}."
        )
    hypotheses = [cleaned(tokens) for tokens in _sequences(first.ravel(), first_lengths)]
    references = [cleaned(tokens) for tokens in _sequences(second.ravel(), second_lengths)]
    edits = sum(_edits(*pair, *costs) for pair in zip(hypotheses, references, strict=True))
    return np.float64(edits) * len(first) / sum(map(len, references))


def _paths(emitted: Array, skips: Array) -> Array:
    """For each frame and state, the log probability of arriving there, before that frame's own emission."""
    arriving = np.full(emitted.shape, -np.inf)
    arriving[0, :2] = 0
    for frame in range(1, len(emitted)):
        before = np.concatenate([[-np.inf] * 2, arriving[frame - 1] + emitted[frame - 1]])
        arriving[frame] = np.logaddexp(np.logaddexp(before[2:], before[1:-1]), np.where(skips, before[:-2], -np.inf))
    return arriving


def _skips(states: Array) -> Array:
    """Whether a state may be reached from two before: a label that differs from the one before it."""
    return np.concatenate([[False] * 2, states[2:] != states[:-2]])[: len(states)]


def ctc(labels: Array, logs: Array, lengths: Array, blank: int, delay: int, limits: Limits) -> tuple[Array, Array]:
    """The total loss, and for each frame the posterior of each class."""
    loss, posteriors = np.float64(0), np.zeros(logs.shape)
    for marks, frames, posterior in zip(*(_sequences(x, lengths) for x in (labels, logs, posteriors)), strict=True):
        if not len(frames):
            continue
        starts = np.flatnonzero(marks.max(1) == _STARTS_LABEL)
        states = np.full(2 * len(starts) + 1, blank)
        states[1::2] = marks[starts].argmax(1)
        limits.check("memory", 40 * len(frames) * len(states), "The memory in bytes for one sequence's CTC")
        emitted = frames[:, states].astype(np.float64)
        if delay >= 0:
            last = np.full(len(states), len(frames))
            last[1::2] = np.append(starts, len(frames))[1:] + delay
            last[:-1:2] = last[1::2] - 1
            emitted[np.arange(len(frames))[:, None] > np.maximum(last, 0)] = -np.inf
        forward = _paths(emitted, _skips(states)) + emitted
        backward = _paths(emitted[::-1, ::-1], _skips(states[::-1]))[::-1, ::-1]
        total = np.logaddexp.reduce(forward[-1, -2:])
        np.add.at(posterior.T, states, np.exp(forward + backward - total).T)
        loss -= total
    return loss, posteriors
