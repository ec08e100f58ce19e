"""A table of bounded size, for what is worked out from a request and is likely to be wanted again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Forgets what was used least recently. Threads may share it.

    Every request looks up several of these, and cachetools' LRUCache takes three Python calls for each.
    """

    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[Key, Value] = OrderedDict()
        self._capacity = capacity
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return value

    def remember(self, key: Key, value: Value) -> Value:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return value

    def values(self) -> list[Value]:
        with self._lock:
            return list(self._entries.values())
