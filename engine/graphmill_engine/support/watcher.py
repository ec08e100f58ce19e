"""The one thread that enforces deadlines and cancellations, for native runs and for pools.

Native code cannot read a clock, and a cancellation's flag cannot call back, so this polls. It sleeps while there is
nothing to look at.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphmill_engine.support.limits import Cancellation

log = logging.getLogger("graphmill")

_INTERVAL_SECONDS = 0.01

_changed = threading.Condition()
_checks: set[Callable[[], None]] = set()
_thread: threading.Thread | None = None


def add(check: Callable[[], None]) -> None:
    """Call `check` every few milliseconds until it is removed. It must be quick, since the others wait for it."""
    global _thread
    if check in _checks:
        return
    with _changed:
        _checks.add(check)
        if _thread is None or not _thread.is_alive():  # A forked process has lost it.
            _thread = threading.Thread(target=_watch, name="graphmill-watcher", daemon=True)
            _thread.start()
        _changed.notify()


def remove(check: Callable[[], None]) -> None:
    with _changed:
        _checks.discard(check)


@contextmanager
def enforcing(cancellation: Cancellation) -> Iterator[None]:
    """Set the flag that native code polls, if the deadline passes during the block."""

    def check() -> None:
        if cancellation.expired:
            cancellation.cancel()

    add(check)
    try:
        yield
    finally:
        remove(check)


def _watch() -> None:
    while True:
        with _changed:
            _changed.wait_for(lambda: _checks)
        time.sleep(_INTERVAL_SECONDS)
        _run_checks()


def _run_checks() -> None:
    with _changed:
        checks = list(_checks)
    for check in checks:
        try:
            check()
        except Exception:  # The other deadlines must still hold.
            log.exception("A check for deadlines failed.")
