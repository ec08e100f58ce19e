"""A table of bounded size, for what is worked out from a request and is likely to be wanted again."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """An LRUCache that threads may share.

    cachetools' own `cachedmethod` ties its object into a reference cycle, which would keep a dropped model in memory.
    """

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[Key, Value] = LRUCache(capacity)
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            try:
                return self._entries[key]
            except KeyError:
                return None

    def remember(self, key: Key, value: Value) -> Value:
        with self._lock:
            self._entries[key] = value
        return value

    def values(self) -> list[Value]:
        with self._lock:
            return list(self._entries.values())
