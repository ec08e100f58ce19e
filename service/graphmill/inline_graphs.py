"""Graphs that came with a request. They are kept for a while, since a client tends to send the same one again."""

import asyncio
import hashlib
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import graphmill_engine as gm
from graphmill.problems import overloaded
from graphmill.settings import Settings

_MOST_GRAPHS = 64
_MOST_BYTES = 512 << 20
_NODE_BYTES = 2048


class InlineGraphs:
    """Belongs to the event loop."""

    def __init__(self, settings: Settings, pool: gm.Pool) -> None:
        self._settings = settings
        self._pool = pool
        self._entries: OrderedDict[bytes, Future[tuple[gm.PooledModel, int]]] = OrderedDict()
        self._loader = ThreadPoolExecutor(2, "graphmill-inline")

    async def get(self, content: bytes) -> gm.PooledModel:
        """The graph in a model file of any format. Call `trim` after using it."""
        key = _digest(content) if len(content) < 1 << 20 else await asyncio.to_thread(_digest, content)
        loading = self._entries.get(key)
        if loading is None:
            if sum(not other.done() for other in self._entries.values()) >= self._settings.max_queue:
                raise overloaded("max_queue", "Too many graphs are waiting to be loaded.")
            loading = self._entries[key] = self._loader.submit(self._load, content)
        self._entries.move_to_end(key)
        return (loading.result() if loading.done() else await asyncio.shield(asyncio.wrap_future(loading)))[0]

    def trim(self) -> None:
        """Forget the graphs that failed to load, and the least recently used of those that do not fit."""
        count = total = 0
        for key, loading in reversed(list(self._entries.items())):
            if not loading.done():
                continue
            if not loading.exception():
                model, size = loading.result()
                if count < _MOST_GRAPHS and total + size <= _MOST_BYTES:
                    count, total = count + 1, total + size
                    continue
                self._pool.remove(model)
            del self._entries[key]

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _load(self, content: bytes) -> tuple[gm.PooledModel, int]:
        """The model, and about how much memory it keeps."""
        graph = gm.load(content, limits=self._settings.limits)
        model = self._pool.add(graph, transient=True)
        return model, model.weight_bytes + _NODE_BYTES * len(graph.functions)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
