"""Every error that bad input can cause. Those in brackets are not exported.

GraphmillError
├── ModelError              a model file or graph is damaged or inconsistent
│   ├── (ShapeError)        a check on sizes fails whatever the inputs are
│   └── UnsupportedError    it is valid, but uses something that graphmill cannot evaluate
│       └── (UnavailableError)  only the values that depend on one node are affected
│           └── (RankError)     they depend on an input whose rank only a request gives
├── InputError              a value, name or option does not fit the graph
│   └── (SizeError)         a check on sizes fails for these inputs
├── DataError               a data file or reader configuration is damaged or ambiguous
├── LimitError              the work would pass a configured limit
├── CancelledError          the run was cancelled, or its deadline passed
└── DeviceError             a device is missing or has failed
    └── BusyError           every suitable device's queue is full
"""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class GraphmillError(Exception):
    """The root of every error that bad input can cause."""


class ModelError(GraphmillError):
    """A model file or graph is damaged or inconsistent."""


class ShapeError(ModelError):
    """A check on sizes fails whatever the inputs are. `shapes` are those that the message shows."""

    def __init__(self, message: str, shapes: Iterable[object] = ()) -> None:
        super().__init__(message)
        self.shapes = list(shapes)
        self.core_op = ""
        """The core op whose own check it is, if it is not that of a format's op."""


class UnsupportedError(ModelError):
    """A valid model uses something that graphmill cannot evaluate."""


class UnavailableError(UnsupportedError):
    """A node has no kernel here. Its graph still loads, and only what depends on the node is refused."""


class RankError(UnavailableError):
    """An input has no declared rank, so what depends on it is lowered only once a request has given one."""


class InputError(GraphmillError):
    """A value, name or option does not fit the graph."""


class SizeError(InputError):
    """A check on sizes fails for these inputs."""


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


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Start the message of a ModelError in this block with what it is about."""
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{subject}: {error}") from None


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
