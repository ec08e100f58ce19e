"""Conditions that decide a rank.

Ranks are static in the core graph, but an ONNX `If` may give values of one rank or another. The lowering then guesses
the condition, keeps that branch, and has each run check the guess. After a wrong guess the program lowers the graph
again, with the outcome known.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

from graphmill_engine.core.elementwise import bitwise_and
from graphmill_engine.core.node import BOOL, Node, Op, Type, constant
from graphmill_engine.support.errors import InputError, ModelError

Value = TypeVar("Value")
_MOST_ATTEMPTS = 64


class WrongGuessError(InputError):
    """The condition that `key` stands for has turned out to be `outcome`."""

    def __init__(self, message: str, key: Hashable = None, outcome: bool = False) -> None:
        super().__init__(message)
        self.key, self.outcome = key, outcome


def _verify(xp: Any, condition: Any, *, key: Hashable, guess: bool) -> Any:
    if bool(condition) != guess:
        message = "Its branches give values of different ranks, so it must take the same one throughout a request."
        raise WrongGuessError(message, key, not guess)
    return xp.asarray(True)


VERIFY = Op("verify", lambda condition, key, guess: Type(BOOL, ()), _verify)
"""`VERIFY(condition, key=, guess=)` is true, or raises a WrongGuessError."""


def all_hold(checks: Sequence[Node]) -> Node:
    """One boolean scalar for several, which are evaluated in order."""
    return reduce(bitwise_and, checks) if checks else constant(True)


class Guesses:
    """Those of one lowering. `known` has the outcomes that runs have shown."""

    def __init__(self, known: Mapping[Hashable, bool] | None = None) -> None:
        self._known = known or {}
        self._made: list[Hashable] = []
        self._reversed: set[Hashable] = set()

    def guess(self, key: Hashable, likely: bool) -> bool:
        if key in self._known:
            return self._known[key]
        self._made.append(key)
        return likely != (key in self._reversed)

    def search(self, lower: Callable[[], Value]) -> Value:
        """Call `lower`. What follows a guess may fit only the other rank, so after a failure try other guesses.

        They are reversed like the digits of a counter, the latest first. If none helps, the first error stands.
        """
        earlier, failures = len(self._made), list[tuple[type[ModelError], str]]()
        for _ in range(_MOST_ATTEMPTS):
            try:
                return lower()
            except ModelError as error:
                if len(self._made) == earlier and not failures:
                    raise
                failures.append((type(error), str(error)))  # Not the error, whose traceback holds this frame.
            made, self._made = self._made[earlier:], self._made[:earlier]
            while made and made[-1] in self._reversed:
                self._reversed.remove(made.pop())
            if not made:
                break
            self._reversed.add(made[-1])
        kind, message = failures[0]
        raise kind(message)
