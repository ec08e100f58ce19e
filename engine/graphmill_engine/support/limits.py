"""Bounds on the work that a graph or a request may cause, and the means to stop it early."""

import ctypes
import time
from dataclasses import dataclass

from graphmill_engine.support.errors import CancelledError, LimitError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Passing a limit raises a LimitError whose `limit` is the field's name."""

    nodes: int = 100_000
    nesting: int = 64
    """The depth of blocks, subgraphs and JSON."""
    rank: int = 32
    compile_seconds: float = 300.0
    memory: int = 8 << 30
    """Bytes for the values of one run, and for the parameters that a graph asks to have drawn."""

    def check(self, limit: str, amount: float, what: str) -> None:
        """Refuse an `amount` above the field called `limit`. `what` starts the sentence."""
        if amount > (most := getattr(self, limit)):
            raise LimitError(f"{what} is {amount:,}, but the limit {limit!r} is {most:,}.", limit)


class Cancellation:
    """Stops a run from another thread, or once `timeout` seconds have passed."""

    __slots__ = ("_flag", "deadline")

    def __init__(self, timeout: float | None = None) -> None:
        self.deadline = None if timeout is None else time.monotonic() + timeout
        """By `time.monotonic`."""
        self._flag = ctypes.c_int64(0)

    def cancel(self) -> None:
        self._flag.value = 1

    @property
    def expired(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    @property
    def cancelled(self) -> bool:
        return bool(self._flag.value) or self.expired

    def check(self) -> None:
        """Raise CancelledError if the work should stop."""
        if self.cancelled:
            raise CancelledError("The deadline passed." if self.expired else "The run was cancelled.")


def flag_address(cancellation: Cancellation) -> int:
    """Of the 64-bit word that native code polls. It is not 0 once `cancel` has been called."""
    return ctypes.addressof(cancellation._flag)
