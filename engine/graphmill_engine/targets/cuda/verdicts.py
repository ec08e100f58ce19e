"""What a card's trials have found: which candidate won for which work, and which were dropped and why."""

import logging
import threading
from collections import Counter
from collections.abc import Hashable

from graphmill_engine.support.caching import Recent

log = logging.getLogger("graphmill.cuda")

UNAVAILABLE, FAILED, DIFFERED, NO_KERNEL, SLOWER = "is unavailable", "failed", "differed", "had no kernel", "was slower"
_MOST_WINNERS = 8192


class Verdicts:
    def __init__(self, device: str) -> None:
        self.winners: Recent[Hashable, str] = Recent(_MOST_WINNERS)
        self.trying = threading.Lock()
        """Held for a trial, since two at once would slow each other down."""
        self._device = device
        self._counts: Counter[tuple[str, str]] = Counter()
        self._lines: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()

    def drop(self, candidate: str, reason: str, detail: str) -> None:
        """Losing a trial is ordinary. Anything else is a warning, the first time that it happens."""
        key, detail = (candidate, reason), " ".join(detail.split())[:300]
        with self._lock:
            self._counts[key] += 1
            count = self._counts[key]
            self._lines[key] = f"{candidate} {reason}{f' {count} times, last' * (count > 1)}: {detail}"
        level = logging.WARNING if count == 1 and reason not in (NO_KERNEL, SLOWER) else logging.INFO
        log.log(level, "Dropped on %s: %s %s: %s", self._device, candidate, reason, detail)

    @property
    def dropped(self) -> tuple[str, ...]:
        """A line for each candidate and reason."""
        with self._lock:
            return tuple(sorted(self._lines.values()))
