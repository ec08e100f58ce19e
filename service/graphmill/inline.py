"""Graphs that came with a request. They are kept for a while, since a client tends to send the same one again."""

import asyncio
import hashlib
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import graphmill_engine as gm
from graphmill.description import count_parameters
from graphmill.problems import overloaded
from graphmill.settings import Settings
from graphmill_engine.pool import Model, Pool

_MOST_GRAPHS = 64
_MOST_BYTES = 512 << 20


@dataclass(eq=False)
class _Entry:
    loading: "Future[Model]"
    size: int = 0


class InlineGraphs:
    """Belongs to the event loop."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings = settings
        self._pool = pool
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._loader = ThreadPoolExecutor(2, "graphmill-inline")

    async def get(self, content: bytes) -> Model:
        """The graph in a model file of any format. Call `trim` after using it."""
        key = _digest(content) if len(content) < 1 << 20 else await asyncio.to_thread(_digest, content)
        entry = self._entries.get(key)
        if entry is None:
            if sum(not entry.loading.done() for entry in self._entries.values()) >= self._settings.max_queue:
                raise overloaded("max_queue", "Too many graphs are waiting to be loaded.")
            entry = self._entries[key] = _Entry(self._loader.submit(self._load, content))
        self._entries.move_to_end(key)
        if not entry.loading.done():
            await asyncio.shield(asyncio.wrap_future(entry.loading))
        model = entry.loading.result()
        entry.size = entry.size or len(content) + _weight_bytes(model.graph)
        return model

    def trim(self) -> None:
        """Forget the graphs that failed to load, and the least recently used of those that do not fit."""
        count = size = 0
        for key, entry in reversed(list(self._entries.items())):
            if not entry.loading.done():
                continue
            if entry.loading.exception():
                del self._entries[key]
            elif count < _MOST_GRAPHS and size + entry.size <= _MOST_BYTES:
                count, size = count + 1, size + entry.size
            else:
                self._pool.remove(self._entries.pop(key).loading.result())

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _load(self, content: bytes) -> Model:
        return self._pool.add(gm.load(content, limits=self._settings.limits), name="", transient=True)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _weight_bytes(graph: gm.Graph) -> int:
    # A few bytes of JSON can ask for a huge parameter to be drawn.
    return 8 * count_parameters(graph)
