"""How work on the host keeps to the memory limit and the cancellation of the run that it is part of.

A kernel calls `reserve` before it allocates much, and `checkpoint` every few tens of milliseconds. `core/blocks.py`
cuts arrays into pieces of that length. With no run or compilation in progress, these functions do nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphmill_engine.support.limits import Limits

ARRAY_OVERHEAD = 384
"""The bytes that a small array takes besides its elements, while a list of such arrays is made and joined."""

_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


class Budget:
    """Binds the work inside a `with` block. One inside another, as for a loop's body, starts from what that holds."""

    __slots__ = ("_token", "check", "held", "limits")

    def __init__(self, limits: Limits, check: Callable[[], None] | None = None) -> None:
        self.limits = limits
        self.check = check
        """Raises if the work should stop."""
        self.held = 0
        """The bytes in use. A plan sets this before each step, which ends the reservations of the step before."""

    def __enter__(self) -> Budget:
        if outer := _current.get():
            self.held = outer.held
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def checkpoint() -> None:
    """Raise if the work should stop."""
    if (budget := _current.get()) and budget.check:
        budget.check()


def room() -> int:
    """The bytes that can still be reserved."""
    return budget.limits.memory - budget.held if (budget := _current.get()) else Limits.memory


def require_room(count: int, purpose: str) -> None:
    """Raise a LimitError unless so many more bytes fit."""
    if (budget := _current.get()) and budget.held + count > budget.limits.memory:
        what = f"The number of bytes that this evaluation needs, with {purpose},"
        budget.limits.check("memory", budget.held + count, what)


def reserve(count: int, purpose: str) -> None:
    """Count bytes as in use until the step ends, or raise a LimitError. A kernel's result counts too."""
    if budget := _current.get():
        require_room(count, purpose)
        budget.held += count


def release(count: int) -> None:
    """Give back bytes that were reserved."""
    if budget := _current.get():
        budget.held -= count


@contextmanager
def reservations() -> Iterator[None]:
    """What is reserved inside the block is given back at its end."""
    budget = _current.get()
    before = budget.held if budget else 0
    try:
        yield
    finally:
        if budget:
            budget.held = before
