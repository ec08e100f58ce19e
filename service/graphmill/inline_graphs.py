"""Graphs that came with a request. They are kept for a while, since a client tends to send the same one again."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

import graphmill_engine as gm
from graphmill.problems import overloaded
from graphmill.settings import Settings

_MOST_GRAPHS = 64
_MOST_BYTES = 512 << 20
_MOST_BYTES_OFF_DEVICE = 4 << 20
"""A small graph is interpreted at first, so it is worth keeping while no device holds it. A large one was evicted."""
_NODE_BYTES = 2048


@dataclass(eq=False)
class _Entry:
    loading: Future[gm.PooledModel]
    users: int = 0


class InlineGraphs:
    """Belongs to the event loop."""

    def __init__(self, settings: Settings, pool: gm.Pool) -> None:
        self._settings = settings
        self._pool = pool
        self._most_bytes = min(_MOST_BYTES, max(device.memory_budget for device in pool.status()))
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._loader = ThreadPoolExecutor(2, "graphmill-inline")

    @asynccontextmanager
    async def use(self, content: bytes) -> AsyncIterator[gm.PooledModel]:
        """The graph in a model file of any format."""
        key = _digest(content) if len(content) < 1 << 20 else await asyncio.to_thread(_digest, content)
        if key not in self._entries:
            if sum(not other.loading.done() for other in self._entries.values()) >= self._settings.max_queue:
                raise overloaded("max_queue", "Too many graphs are waiting to be loaded.")
            self._entries[key] = _Entry(self._loader.submit(self._load, content))
        self._entries.move_to_end(key)
        entry = self._entries[key]
        entry.users += 1
        try:
            loading = entry.loading
            yield loading.result() if loading.done() else await asyncio.shield(asyncio.wrap_future(loading))
        finally:
            entry.users -= 1
            self.trim()

    def trim(self) -> None:
        """Forget the graphs that failed to load or were evicted, and the least recently used that do not fit."""
        count = total = 0
        for key, entry in reversed(list(self._entries.items())):
            if entry.users or not entry.loading.done():
                continue
            if not entry.loading.exception():
                model = entry.loading.result()
                resident_bytes = self._pool.memory_of(model)
                evicted = resident_bytes is None and model.weight_bytes > _MOST_BYTES_OFF_DEVICE
                size = (resident_bytes or model.weight_bytes) + _NODE_BYTES * len(model.graph.functions)
                if not evicted and count < _MOST_GRAPHS and total + size <= self._most_bytes:
                    count, total = count + 1, total + size
                    continue
                self._pool.remove(model)
            del self._entries[key]

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _load(self, content: bytes) -> gm.PooledModel:
        return self._pool.add(gm.load(content, limits=self._settings.limits), transient=True)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
