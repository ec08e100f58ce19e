"""Every error that bad input can cause. All but UnavailableError are exported.

GraphmillError
├── ModelError              a model file or graph is damaged or inconsistent
│   └── UnsupportedError    it is valid, but uses something that graphmill cannot evaluate
│       └── UnavailableError    only the values that depend on one node are affected
├── InputError              a value, name or option does not fit the graph
├── DataError               a data file or reader configuration is damaged or ambiguous
├── LimitError              the work would pass a configured limit
├── CancelledError          the run was cancelled, or its deadline passed
└── DeviceError             a device is missing or has failed
    └── BusyError           every suitable device's queue is full
"""

import difflib
from collections.abc import Iterable


class GraphmillError(Exception):
    """The root of every error that bad input can cause."""


class ModelError(GraphmillError):
    """A model file or graph is damaged or inconsistent."""


class UnsupportedError(ModelError):
    """A valid model uses something that graphmill cannot evaluate."""


class UnavailableError(UnsupportedError):
    """A node has no kernel here. Its graph still loads, and only what depends on the node is refused."""


class InputError(GraphmillError):
    """A value, name or option does not fit the graph."""


class DataError(GraphmillError):
    """A data file or reader configuration is damaged or ambiguous."""


class LimitError(GraphmillError):
    """The work would pass a limit. `limit` names it: a field of `Limits`, or a pool's `device_memory`."""

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class CancelledError(GraphmillError):
    """The run was cancelled, or its deadline passed."""


class DeviceError(GraphmillError):
    """A device is missing or has failed."""


class BusyError(DeviceError):
    """Every suitable device's queue is full."""


def listing(names: Iterable[str], most: int = 12) -> str:
    """Quote names for a message, leaving out the end of a long list."""
    quoted = [repr(name[:80]) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the candidate nearest to a mistyped name; or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name[:80].casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
