"""The models that this process has loaded, kept in step with the catalog."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import graphmill_engine as gm
from graphmill.catalog import Catalog
from graphmill.problems import Refusal, overloaded
from graphmill.settings import Settings
from graphmill.store import Record, StoreError, Upload, Version, check_name
from graphmill.telemetry.metrics import Metrics, ModelMetrics

logger = logging.getLogger("graphmill")

_OLD_VERSION_SECONDS = 60
_RETRY_SECONDS = 10


@dataclass(eq=False)
class ServedModel:
    name: str
    version: Version
    pooled: gm.PooledModel
    metrics: ModelMetrics
    warnings: list[str]

    @property
    def graph(self) -> gm.Graph:
        return self.pooled.graph


@dataclass(eq=False)
class _Entry:
    loading: "Future[ServedModel]"
    started: float = field(default_factory=time.monotonic)
    used: float = field(default_factory=time.monotonic)

    @property
    def error(self) -> BaseException | None:
        return self.loading.exception() if self.loading.done() else None


class Registry:
    """Every lookup consults the catalog, so another process's change is seen by the very next request.

    Apart from `load_files`, the methods belong to the event loop.
    """

    def __init__(self, settings: Settings, catalog: Catalog, pool: gm.Pool, metrics: Metrics) -> None:
        self.catalog = catalog
        self.warm = False
        """Whether the models that were there at the start have been loaded."""
        self.released = False
        """Set when a model has gone, for whoever gives its memory back."""
        self._settings = settings
        self._pool = pool
        self._metrics = metrics
        self._entries: dict[tuple[str, int, str], _Entry] = {}
        self._loader = ThreadPoolExecutor(2, "graphmill-load")
        self._uploads = 0

    def load_files(self) -> None:
        """Load the files that the server was started with, and raise the error of one that is bad."""
        for name, path in self.catalog.files.items():
            if (record := self.catalog.find(name)) and not record.unloaded:
                try:
                    self._entry(name, record.version(None)).loading.result()
                except gm.GraphmillError as error:
                    raise gm.GraphmillError(f"{path}: {error}") from error

    async def get(self, name: str, number: int | None = None, *, even_unloaded: bool = False) -> ServedModel:
        """A version of a model, by default the newest. Waits while it is being compiled."""
        record = self.catalog.record(name)
        version = record.version(number)
        if record.unloaded and not even_unloaded:
            detail = f"The model {name!r} is unloaded. POST /v2/repository/models/{name}/load brings it back."
            raise Refusal(409, detail, "unloaded")
        entry = self._entry(name, version)
        entry.used = time.monotonic()
        try:
            if entry.loading.done():
                return entry.loading.result()
            return await asyncio.shield(asyncio.wrap_future(entry.loading))
        except (gm.GraphmillError, StoreError) as error:
            if self.catalog.record(name).version(number) != version:
                return await self.get(name, number, even_unloaded=even_unloaded)  # It was replaced meanwhile.
            raise Refusal(503, f"The stored model {name!r} cannot be loaded. {error}", "store") from None

    def state(self, record: Record, version: Version) -> tuple[str, str]:
        """One of "ready", "loading", "unloaded" and "failed", with the reason for the last."""
        entry = self._entries.get((record.name, version.number, version.sha256))
        if record.unloaded:
            return "unloaded", ""
        if entry and entry.error:
            return "failed", str(entry.error)
        # A version that is not in memory is loaded by its first request.
        return "loading" if entry and not entry.loading.done() else "ready", ""

    async def add(self, name: str, chunks: AsyncIterable[bytes]) -> ServedModel:
        """Store a file as the model's next version, but only once it has compiled."""
        check_name(name)
        self.catalog.find(name)  # A damaged record refuses the upload, which should not be sent and compiled first.
        if self._uploads >= self._settings.max_queue:
            raise overloaded("max_queue", "Too many uploads are in progress.")
        self._uploads += 1
        try:
            with self.catalog.store.upload() as upload:
                pending = bytearray()
                async for chunk in chunks:
                    pending += chunk
                    if len(pending) >= 1 << 20:
                        await asyncio.to_thread(upload.write, pending)
                        pending = bytearray()
                await asyncio.to_thread(upload.write, pending)
                loading = self._loader.submit(self._admit, name, upload)
                model = await asyncio.wrap_future(loading)
        except Exception:
            self.released = True
            raise
        finally:
            self._uploads -= 1
        key = name, model.version.number, model.version.sha256
        if key in self._entries:
            self._drop(key, keep_metrics=True)
        self._entries[key] = _Entry(loading)
        return model

    async def remove(self, name: str, number: int | None = None) -> None:
        await asyncio.to_thread(self.catalog.remove, name, number)
        self._drop_unwanted()

    async def unload(self, name: str) -> None:
        await asyncio.to_thread(self.catalog.set_unloaded, name, True)
        self._drop_unwanted()

    async def load(self, name: str) -> None:
        for key in [key for key, entry in self._entries.items() if key[0] == name and entry.error]:
            self._drop(key)
        await asyncio.to_thread(self.catalog.set_unloaded, name, False)
        await self.get(name)

    async def refresh(self) -> None:
        """Follow other processes' changes: free what they removed, and compile what they added."""
        records = await asyncio.to_thread(self.catalog.records)
        self._drop_unwanted()
        for record in records:
            if not record.unloaded:
                version = record.version(None)
                known = (record.name, version.number, version.sha256) in self._entries
                # One at a time, so that a request for some other model does not wait behind them all.
                if not known and self.catalog.find(record.name) == record:
                    with suppress(Exception):  # `_load` has logged it.
                        await asyncio.shield(asyncio.wrap_future(self._entry(record.name, version).loading))
        self.warm = True

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _entry(self, name: str, version: Version) -> _Entry:
        key = name, version.number, version.sha256
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = _Entry(self._loader.submit(self._load, name, version))
        return entry

    def _load(self, name: str, version: Version) -> ServedModel:
        try:
            pooled, warnings = self._compile(self.catalog.graph(name, version), f"{name}/{version.number}")
        except Exception as error:
            if name not in self.catalog.files or self.warm:
                expected = isinstance(error, gm.GraphmillError | StoreError)
                logger.error("Cannot load version %d of %r: %s", version.number, name, error, exc_info=not expected)
            raise
        return ServedModel(name, version, pooled, self._metrics.model(name, version.number), warnings)

    def _admit(self, name: str, upload: Upload) -> ServedModel:
        pooled, warnings = self._compile(gm.load(upload.path.read_bytes(), limits=self._settings.limits), name)
        try:
            version = self.catalog.add(name, upload)
        except BaseException:
            self._pool.remove(pooled)
            raise
        pooled.name = f"{name}/{version.number}"
        return ServedModel(name, version, pooled, self._metrics.model(name, version.number), warnings)

    def _compile(self, graph: gm.Graph, label: str) -> tuple[gm.PooledModel, list[str]]:
        pooled = self._pool.add(graph, name=label)
        try:
            self._pool.prepare(pooled)
        except gm.UnsupportedError as error:
            # The nodes that do not depend on the missing op can still be asked for.
            return pooled, [str(error)]
        except BaseException:
            self._pool.remove(pooled)
            raise
        return pooled, []

    def _drop_unwanted(self) -> None:
        now = time.monotonic()
        # Dropping a version ends its streams, which may rest for longer.
        old_version_seconds = max(_OLD_VERSION_SECONDS, self._settings.sequence_idle_seconds)
        for key, entry in list(self._entries.items()):
            name, number, digest = key
            try:
                record = self.catalog.find(name)
            except StoreError:
                continue
            if not record or not any(v.number == number and v.sha256 == digest for v in record.versions):
                self._drop(key)
            elif (
                record.unloaded
                or (number != record.version(None).number and now - entry.used > old_version_seconds)
                or (entry.error and now - entry.started > _RETRY_SECONDS)
            ):
                self._drop(key, keep_metrics=True)

    def _drop(self, key: tuple[str, int, str], keep_metrics: bool = False) -> None:
        def free(loading: "Future[ServedModel]") -> None:
            if not loading.cancelled() and not loading.exception():
                self._pool.remove(loading.result().pooled)
            self.released = True

        self._entries.pop(key).loading.add_done_callback(free)
        if not keep_metrics and not any(other[:2] == key[:2] for other in self._entries):
            self._metrics.forget(*key[:2])
