"""A table of bounded size, for what is worked out from a request and is likely to be wanted again."""

from collections.abc import Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Recent(dict[Key, Value]):
    """Keeps the last `capacity` entries that were remembered. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def remember(self, key: Key, value: Value) -> Value:
        self[key] = value
        if len(self) > self.capacity:
            self.pop(list(self)[0], None)  # noqa: RUF015 (an iterator would fail if another thread added a key)
        return value
