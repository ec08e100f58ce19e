"""Native code cannot read a clock, so a thread sets the flag of each run whose deadline passes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from graphmill_engine.limits import Cancellation

_changed = threading.Condition()
_watched: list[Cancellation] = []
_watcher: threading.Thread | None = None
_wakes_at = float("inf")


def _watch() -> None:
    global _wakes_at
    with _changed:
        while True:
            # It sleeps on until then even if that run has ended, so that later runs need not wake it.
            if time.monotonic() >= _wakes_at:
                for cancellation in _watched:
                    if cancellation.expired:
                        cancellation.cancel()
                _wakes_at = min((run.deadline or 0 for run in _watched if not run.flag.value), default=float("inf"))
            _changed.wait(min(_wakes_at - time.monotonic(), threading.TIMEOUT_MAX))


@contextmanager
def enforcing(cancellation: Cancellation) -> Iterator[None]:
    global _watcher, _wakes_at
    assert cancellation.deadline is not None
    with _changed:
        _watched.append(cancellation)
        if _watcher is None or not _watcher.is_alive():
            _watcher = threading.Thread(target=_watch, name="graphmill-deadlines", daemon=True)
            _watcher.start()
        if cancellation.deadline < _wakes_at:
            _wakes_at = cancellation.deadline
            _changed.notify()
    try:
        yield
    finally:
        with _changed:
            _watched.remove(cancellation)
