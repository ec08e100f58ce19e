"""Graphs that came with a request, as pooled models.

A client tends to send the same graph again, so the last ones stay loaded, under a digest of their content. One that
calls stored models stays only while those calls mean the same versions.
"""

import asyncio
import hashlib
import marshal
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

import graphmill_engine as gm
from graphmill.errors import overloaded
from graphmill.models.catalog import Catalog
from graphmill.settings import Settings
from graphmill.store import Version

_MOST_GRAPHS = 64
_MOST_BYTES = 512 << 20
_MOST_BYTES_OFF_DEVICE = 4 << 20
"""A small graph is interpreted at first, so it is worth keeping while no device holds it. A large one was evicted."""
_NODE_BYTES = 2048


@dataclass(eq=False)
class _Entry:
    key: bytes
    loading: Future[gm.PooledModel]
    calls: list[tuple[str, int | None, Version]] = field(default_factory=list)
    """The name and number that each call asked for, and the version that it got."""
    users: int = 0
    size: int = 0


class InlineGraphs:
    """Belongs to the event loop. A graph is busy while it loads or is in use, and only an idle one is dropped."""

    def __init__(self, settings: Settings, pool: gm.Pool, catalog: Catalog) -> None:
        self._settings = settings
        self._catalog = catalog
        self._pool = pool
        self._busy: dict[bytes, _Entry] = {}
        most_bytes = min(_MOST_BYTES, max(device.memory_budget for device in pool.status()))
        self._idle: LRUCache[bytes, _Entry] = LRUCache(most_bytes, lambda entry: entry.size)
        self._loader = ThreadPoolExecutor(2, "graphmill-inline")

    @asynccontextmanager
    async def use(self, source: bytes | dict[str, Any], large: bool) -> AsyncIterator[gm.PooledModel]:
        """The graph in a model file of any format, or in parsed graph JSON. A `large` one is hashed in a thread."""
        key = await asyncio.to_thread(_digest, source) if large else _digest(source)
        entry = self._busy.get(key) or self._idle.pop(key, None)
        if entry and self._is_outdated(entry):
            self._retire(entry)
            entry = None
        entry = self._busy[key] = entry or self._start_loading(key, source)
        entry.users += 1
        try:
            loading = entry.loading
            yield loading.result() if loading.done() else await asyncio.shield(asyncio.wrap_future(loading))
        finally:
            entry.users -= 1
            self._put_aside(entry.key)

    def trim(self) -> None:
        """Look at every graph again, since the pool may have evicted it, or its request left while it was loading."""
        self._busy |= {key: self._idle.pop(key) for key in list(self._idle)}
        for key in list(self._busy):
            self._put_aside(key)

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _is_outdated(self, entry: _Entry) -> bool:
        try:
            return any(self._catalog.callable_version(name, number) != got for name, number, got in entry.calls)
        except gm.GraphmillError:
            return True

    def _retire(self, entry: _Entry) -> None:
        """Free its key. The requests that are using it finish, and no other finds it."""
        self._busy.pop(entry.key, None)
        entry.key = b"retired %d" % id(entry)
        self._busy[entry.key] = entry
        self._put_aside(entry.key)

    def _start_loading(self, key: bytes, source: bytes | dict[str, Any]) -> _Entry:
        if sum(not entry.loading.done() for entry in self._busy.values()) >= self._settings.max_queue:
            raise overloaded("max_queue", "Too many graphs are waiting to be loaded.")
        calls: list[tuple[str, int | None, Version]] = []

        def find_model(name: str, number: int | None) -> gm.Graph:
            calls.append((name, number, version := self._catalog.callable_version(name, number)))
            return self._catalog.graph(name, version)

        def load() -> gm.PooledModel:
            return self._pool.add(gm.load(source, limits=self._settings.limits, models=find_model), transient=True)

        return _Entry(key, self._loader.submit(load), calls)

    def _put_aside(self, key: bytes) -> None:
        """Once nobody uses a graph, keep it among the idle ones if it is worth that, and else forget it."""
        if self._busy[key].users or not self._busy[key].loading.done():
            return
        entry = self._busy.pop(key)
        if entry.loading.exception():
            return
        model = entry.loading.result()
        resident_bytes = self._pool.memory_of(model)
        evicted = resident_bytes is None and model.weight_bytes > _MOST_BYTES_OFF_DEVICE
        entry.size = (resident_bytes or model.weight_bytes) + _NODE_BYTES * len(model.graph.functions)
        if evicted or entry.size > self._idle.maxsize or self._is_outdated(entry):
            self._pool.remove(model)
            return
        # The cache would make room by itself, but what it drops must leave the devices too.
        while len(self._idle) >= _MOST_GRAPHS or self._idle.currsize + entry.size > self._idle.maxsize:
            self._pool.remove(self._idle.popitem()[1].loading.result())
        self._idle[key] = entry


def _digest(source: bytes | dict[str, Any]) -> bytes:
    if isinstance(source, bytes):
        return b"file" + hashlib.sha256(source).digest()
    # These bytes are never read back. They cost no printing of floats, and in version 2 depend on the values alone.
    return hashlib.sha256(marshal.dumps(source, 2)).digest()
