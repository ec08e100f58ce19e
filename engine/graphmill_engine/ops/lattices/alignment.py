"""Viterbi's algorithm inside phones whose first and last frames are fixed."""

from dataclasses import dataclass

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.ops.lattices.phones import MOST_STATES, Phones
from graphmill_engine.support.budget import ARRAY_OVERHEAD, checkpoint, require_room, reserve

_BYTES_PER_FRAME = 3 * 8 + MOST_STATES
_BYTES_PER_SEGMENT = 240
_ENTERED = -1


@dataclass(frozen=True, eq=False)
class Alignment:
    """The best states for some segments, each of which is a phone between two frames."""

    scores: Array
    """For each segment, the best path's log likelihood. It is -inf if the phone cannot last that long."""
    segments: Array
    """For each frame of each segment, in no particular order: the segment."""
    frames: Array
    senones: Array


def align(phones: Phones, likelihoods: Array, which: Array, starts: Array, lengths: Array) -> Alignment:
    """All segments advance together. They are sorted by length, so those that are still running come first."""
    total = int(lengths.sum())
    reserve(_BYTES_PER_FRAME * total + 8 * len(which), "the alignment of phones")
    require_room(_BYTES_PER_SEGMENT * len(which), "the alignment of phones")
    order = np.argsort(-lengths, kind="stable")
    which, starts, lengths = which[order], starts[order], lengths[order]
    running = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0)))
    offsets = running.cumsum() - running

    senones, best = phones.senones[which], phones.entering[which]
    origins = np.zeros((total, MOST_STATES), np.int8)
    for step, (offset, count) in enumerate(zip(offsets, running, strict=True)):
        checkpoint()
        if step:
            ways = best[:count, :, None] + phones.moving[which[:count]]
            origins[offset : offset + count], best[:count] = ways.argmax(1), ways.max(1)
        best[:count] += likelihoods[starts[:count, None] + step, senones[:count]]
    best += phones.leaving[which]

    found = Alignment(np.empty(len(which)), *np.empty((3, total), np.int64))
    found.scores[order] = np.where(lengths > 0, best.max(1), phones.skipping[which])
    states = best.argmax(1)
    for step in reversed(range(len(running))):
        checkpoint()
        rows = np.arange(running[step])
        places = offsets[step] + rows
        found.segments[places], found.frames[places] = order[rows], starts[rows] + step
        found.senones[places] = senones[rows, states[rows]]
        states[rows] = origins[places, states[rows]]
    return found


def realigned(phones: Phones, likelihoods: Array, reference: Array) -> Array:
    """The reference's phones between the same frames, with the senones that now suit them best."""
    which, starts = _phones_of(phones, reference)
    found = align(phones, likelihoods, which, starts, np.diff(starts, append=len(reference)))
    senones = np.empty_like(reference)
    senones[found.frames] = found.senones
    return senones


def _phones_of(phones: Phones, reference: Array) -> tuple[Array, Array]:
    """The phones, and their first frames, whose transitions make these senones most likely.

    Raises ValueError if no phones pass through them.
    """
    require_room(phones.senones.nbytes, "the phones of a reference")
    owners: dict[int, Array] = {}
    trail = []
    before, best, left = np.zeros(0, np.int64), np.zeros((0, MOST_STATES)), 0.0
    for frame, senone in enumerate(reference.tolist()):
        checkpoint()
        if senone not in owners:
            owners[senone] = np.flatnonzero((phones.senones == senone).any(1))
            reserve(ARRAY_OVERHEAD + owners[senone].nbytes, "the phones of a reference")
        now = owners[senone]
        reserve(ARRAY_OVERHEAD + MOST_STATES * len(now), "the phones of a reference")
        carried = np.full((len(now), MOST_STATES), -np.inf)
        _, here, there = np.intersect1d(now, before, assume_unique=True, return_indices=True)
        carried[here] = best[there]
        ways, entering = carried[:, :, None] + phones.moving[now], left + phones.entering[now]
        origins = np.where(entering > ways.max(1), _ENTERED, ways.argmax(1)).astype(np.int8)
        best = np.where(phones.senones[now] == senone, np.maximum(entering, ways.max(1)), -np.inf)
        if not (best > -np.inf).any():
            raise ValueError(f"its labels follow no phone's transitions at frame {frame}, so they cannot be aligned")
        leaving = best + phones.leaving[now]
        row, state = np.unravel_index(leaving.argmax(), leaving.shape)
        before, left = now, leaving[row, state]
        trail.append((now, origins, now[row], state))
    if left == -np.inf:
        raise ValueError("its labels end in the middle of a phone, so they cannot be aligned")

    found, phone, state = [], 0, _ENTERED
    for frame, (now, origins, *best_to_leave) in reversed(list(enumerate(trail))):
        if state == _ENTERED:
            phone, state = best_to_leave
        if (state := origins[np.searchsorted(now, phone), state]) == _ENTERED:
            found.append((phone, frame))
    which, starts = np.array(found[::-1], np.int64).reshape(-1, 2).T
    return which, starts
