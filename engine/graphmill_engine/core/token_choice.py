"""Choosing the next token from a model's logits: what is forced, what is ruled out, and how the rest is sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill_engine.core.node import FLOAT64, Array
from graphmill_engine.support.errors import InputError

Tokens = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a model's authors ask of its answers. A position or a length counts the prompt too."""

    stop: Tokens = ()
    keeps_stop: bool = True
    """Whether the token that ends an answer is part of it."""
    start: int | None = None
    """Stands in for an empty prompt."""
    opening: tuple[Tokens, ...] = ()
    """By position, the tokens among which the likeliest is taken to complete a shorter prompt."""
    forced: tuple[tuple[int, int], ...] = ()
    """Positions, each with its token."""
    forced_last: Tokens = ()
    """An answer that reaches its greatest length ends in one of these."""
    suppressed: Tokens = ()
    suppressed_first: Tokens = ()
    banned: tuple[Tokens, ...] = ()
    """Runs of tokens that are never completed."""
    unique_runs: int = 0
    """No run of so many tokens comes twice."""
    repetition_penalty: float = 1.0
    least_length: int = 0
    least_new: int = 0
    top_k: int = 0
    positions: int | None = None
    """The most tokens that the model can read."""

    def named_tokens(self) -> list[int]:
        runs = (self.stop, self.forced_last, self.suppressed, self.suppressed_first, *self.opening, *self.banned)
        return [*(token for run in runs for token in run), *(token for _, token in self.forced)]


class Wishes(NamedTuple):
    """What a request asks of its answers."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    def check(self) -> None:
        for name, fits, expected in (
            ("max_new_tokens", self.max_new_tokens >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < np.inf, "a finite number, 0 or more,"),
            ("top_p", 0 < self.top_p <= 1, "a number above 0 and at most 1"),
            ("seed", self.seed >= 0, "0 or more"),
        ):
            if not fits:
                raise InputError(f"Expected {expected} for {name!r}, but got {getattr(self, name)}.")


class Answer:
    """One prompt's tokens, to which `add` appends until it `is_over`."""

    def __init__(self, prompt: Sequence[int], rules: Rules, wishes: Wishes) -> None:
        if not prompt and rules.start is None:
            raise InputError("The prompt has no tokens, and the model names no token to start from.")
        self.tokens = list(prompt) or [rules.start or 0]
        if rules.positions and len(self.tokens) > rules.positions:
            raise InputError(f"The prompt has {len(self.tokens)} tokens, but the model takes {rules.positions}.")
        self.has_stopped = False
        self._rules, self._wishes, self._forced = rules, wishes, dict(rules.forced)
        self._first = max(len(self.tokens), len(rules.opening))
        self.longest = self._first + wishes.max_new_tokens
        if rules.positions:  # The last token is never read.
            self.longest = min(self.longest, rules.positions + 1)
        self._suppressed = np.array(rules.suppressed, np.intp)
        self._random = np.random.default_rng(wishes.seed)

    @property
    def is_over(self) -> bool:
        return self.has_stopped or max(len(self.tokens), self._first) >= self.longest

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self._first : -1 if self.has_stopped and not self._rules.keeps_stop else None]

    def add(self, logits: Array) -> None:
        """`logits` is a vector of float32, which this changes."""
        rules, position = self._rules, len(self.tokens)
        if position < self._first:
            self.tokens.append(_likeliest_of(rules.opening[position], logits))
            return
        if position == self.longest - 1 and rules.forced_last:
            token = rules.forced_last[0]
        elif position in self._forced:
            token = self._forced[position]
        else:
            self._penalise(logits)
            token = self._draw(logits)
        self.tokens.append(token)
        self.has_stopped = token in rules.stop

    def _penalise(self, logits: Array) -> None:
        rules, tokens = self._rules, self.tokens
        if (penalty := rules.repetition_penalty) != 1:
            seen = [token for token in set(tokens) if token < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        logits[self._suppressed] = -np.inf
        if ruled_out := [token for token in self._ruled_out() if token < len(logits)]:
            logits[ruled_out] = -np.inf

    def _ruled_out(self) -> list[int]:
        rules, tokens, position = self._rules, self.tokens, len(self.tokens)
        found = [last for *before, last in rules.banned if not before or tokens[-len(before) :] == before]
        if position == self._first + (self._first in self._forced):
            found += rules.suppressed_first
        if position < max(rules.least_length, self._first + rules.least_new):
            found += rules.stop
        if 0 < (size := rules.unique_runs) <= position:
            latest = tokens[position - size + 1 :]
            found += [tokens[at] for at in range(size - 1, position) if tokens[at - size + 1 : at] == latest]
        return found

    def _draw(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InputError(f"No token can be chosen at position {len(self.tokens)}: the logit is {logits[best]}.")
        if not self._wishes.temperature:
            return best
        weights = np.exp((logits.astype(FLOAT64) - logits[best]) / self._wishes.temperature)
        if 0 < (count := self._rules.top_k) < len(weights):
            weights[weights < np.partition(weights, -count)[-count]] = 0
        if self._wishes.top_p < 1:
            falling = np.sort(weights)[::-1]
            sums = falling.cumsum()
            weights[weights < falling[sums.searchsorted(self._wishes.top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        # A number below 1 times the total is below the total, so a token of weight 0 is never drawn.
        return int(sums.searchsorted(self._random.random() * sums[-1], side="right"))


def _likeliest_of(tokens: Tokens, logits: Array) -> int:
    return tokens[int(logits[list(tokens)].argmax())]
