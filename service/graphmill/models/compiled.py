"""The versions that this process has compiled, is compiling, or has failed to compile.

Nothing here owns a model. The devices that hold it do, and the requests that use it. So a model that is evicted from
its last device is freed, and its next request loads it from the catalog again.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import graphmill_engine as gm
from graphmill.errors import StoreError
from graphmill.models.catalog import Catalog
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.models.rollouts import misfits
from graphmill.models.threads import Threads
from graphmill.settings import Settings
from graphmill.store import Record, Upload, Version
from graphmill.telemetry.metrics import Metrics, ModelMetrics
from graphmill_engine.hosting import without_frames

logger = logging.getLogger("graphmill")

_OLD_VERSION_SECONDS = 60
_RETRY_SECONDS = 10


@dataclass(eq=False, slots=True)
class ServedModel:
    """A version that is in memory. It stays there for as long as this is kept."""

    name: str
    version: Version
    pooled: gm.PooledModel
    metrics: ModelMetrics
    warnings: list[str]
    identity: object
    """The same after an eviction, but not after the version has been unloaded or removed."""
    misfits: Sequence[str] = ()
    """For the reply to an upload or a promotion: how it differs from the default before it."""

    @property
    def graph(self) -> gm.Graph:
        return self.pooled.graph


@dataclass(eq=False)
class Entry:
    """What is known of a version, whether or not it is in memory."""

    name: str
    version: Version
    used: float = field(default_factory=time.monotonic)
    loading: "asyncio.Task[ServedModel | Exception] | None" = None
    loading_since: float = 0.0
    pooled: "weakref.ref[gm.PooledModel] | None" = None
    """None until it has been loaded once."""
    warnings: list[str] = field(default_factory=list)
    error: Exception | None = None
    """Why the last load failed."""
    retry_at: float = 0.0

    @property
    def in_memory(self) -> gm.PooledModel | None:
        return self.pooled() if self.pooled else None

    @property
    def evicted(self) -> bool:
        return self.pooled is not None and self.pooled() is None


@dataclass(eq=False)
class Arrival:
    """An upload that has been received, and has no entry yet."""

    name: str
    upload: Upload
    activate: bool
    pooled: gm.PooledModel | None = None
    """Set once it has compiled, which is before it is stored."""
    warnings: list[str] = field(default_factory=list)


class CompiledVersions:
    """Its methods belong to the event loop, apart from `read_and_compile`, `compile` and `misfits`, which take long."""

    def __init__(self, settings: Settings, catalog: Catalog, pool: gm.Pool, metrics: Metrics) -> None:
        self.released = False
        """Set when a model has gone, for whoever gives its memory back."""
        self.threads = Threads(2, "graphmill-load")
        self.arrivals: list[Arrival] = []
        self.answering: dict[str, Entry] = {}
        """For each model, the version that was last in memory as its default."""
        self._settings = settings
        self._catalog = catalog
        self._pool = pool
        self._metrics = metrics
        self._entries: dict[tuple[str, int, str], Entry] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def known(self, name: str, version: Version) -> Entry | None:
        return self._entries.get(_key(name, version))

    def entry(self, name: str, version: Version) -> Entry:
        key = _key(name, version)
        if entry := self._entries.get(key):
            return entry
        entry = self._entries[key] = Entry(name, version)
        # An upload's record can be read before its thread has returned, and must not be compiled a second time.
        for arrival in self.arrivals:
            if arrival.pooled and (arrival.name, arrival.upload.version) == (name, version):
                self.keep(entry, arrival.pooled, arrival.warnings)
        return entry

    def served(self, entry: Entry, pooled: gm.PooledModel) -> ServedModel:
        metrics = self._metrics.model(entry.name, entry.version.number)
        return ServedModel(entry.name, entry.version, pooled, metrics, entry.warnings, identity=entry)

    def keep(self, entry: Entry, pooled: gm.PooledModel, warnings: list[str]) -> ServedModel:
        entry.pooled, entry.warnings, entry.error = weakref.ref(pooled), warnings, None
        pooled.name = f"{entry.name}/{entry.version.number}"
        weakref.finalize(pooled, setattr, self, "released", True)
        if entry in self._entries.values():
            self.note_default(entry)
        return self.served(entry, pooled)

    def adopt(self, name: str, version: Version, pooled: gm.PooledModel, warnings: list[str]) -> ServedModel:
        """Keep a model that was compiled without an entry, in place of any other that the version has."""
        if (known := self.known(name, version)) and known.in_memory is not pooled:
            self._drop(_key(name, version), keep_metrics=True)
        return self.keep(self.entry(name, version), pooled, warnings)

    def note_default(self, entry: Entry) -> None:
        with suppress(StoreError):
            if (record := self._catalog.find(entry.name)) and record.default == entry.version:
                self.answering[entry.name] = entry

    async def load(self, entry: Entry) -> ServedModel | Exception:
        """The model, or why it cannot be loaded. Callers share one load, which goes on if they leave."""
        return await asyncio.shield(self.start_loading(entry))

    def start_loading(self, entry: Entry) -> "asyncio.Task[ServedModel | Exception]":
        if not entry.loading:
            entry.loading, entry.loading_since = asyncio.create_task(self._load_once(entry)), time.monotonic()
        return entry.loading

    async def _load_once(self, entry: Entry) -> ServedModel | Exception:
        try:
            pooled, warnings = await self.threads.run(self.read_and_compile, entry)
        except Exception as error:
            expected = isinstance(error, gm.GraphmillError)
            number = entry.version.number
            logger.error("Cannot load version %d of %r: %s", number, entry.name, error, exc_info=not expected)
            without_frames(error)
            entry.error, entry.retry_at, self.released = error, time.monotonic() + _RETRY_SECONDS, True
            return error
        finally:
            entry.loading = None
        if entry not in self._entries.values():  # It was dropped meanwhile.
            self._pool.remove(pooled)
        return self.keep(entry, pooled, warnings)

    def read_and_compile(self, entry: Entry) -> tuple[gm.PooledModel, list[str]]:
        started = time.perf_counter()
        graph = self._catalog.graph(entry.name, entry.version)
        read = time.perf_counter()
        pooled, warnings = self.compile(graph, entry.name, f"{entry.name}/{entry.version.number}")
        if warnings and isinstance(entry.version, RepositoryVersion):  # Its clients have no way to see a warning.
            self._pool.remove(pooled)
            raise gm.UnsupportedError(" ".join(warnings))
        log_load(entry.name, entry.version, read - started, time.perf_counter() - read)
        return pooled, warnings

    def compile(self, graph: gm.Graph, name: str, label: str) -> tuple[gm.PooledModel, list[str]]:
        pooled, default = self._pool.add(graph, name=label), self.answering.get(name)
        try:
            self._pool.prepare(pooled, options=self._settings.options, replacing=default.in_memory if default else None)
        except gm.UnsupportedError as error:
            # The nodes that do not depend on the missing op can still be asked for.
            return pooled, [str(error)]
        except BaseException:
            self._pool.remove(pooled)
            raise
        return pooled, []

    def misfits(self, name: str, graph: gm.Graph) -> list[str]:
        """How the graph would break the clients of the model's present default. One that cannot be read has none."""
        with suppress(gm.GraphmillError):
            if (record := self._catalog.find(name)) and (default := record.default):
                entry = self.known(name, default)
                pooled = entry.in_memory if entry else None
                return misfits(pooled.graph if pooled else self._catalog.graph(name, default), default.number, graph)
        return []

    def drop_unwanted(self) -> None:
        now = time.monotonic()
        # Dropping a version ends its streams, which may rest for longer.
        old_version_seconds = max(_OLD_VERSION_SECONDS, self._settings.sequence_idle_seconds)
        for key, entry in list(self._entries.items()):
            try:
                record = self._catalog.find(entry.name)
            except StoreError:
                continue
            if not record or all(_key(entry.name, version) != key for version in record.versions):
                self._drop(key)
                continue
            wanted = (record.default, next_default(record))
            superseded = all(not version or version.number != entry.version.number for version in wanted)
            superseded = superseded and not isinstance(entry.version, RepositoryVersion)
            if record.unloaded or (superseded and now - entry.used > old_version_seconds):
                self._drop(key, keep_metrics=True)

    def _drop(self, key: tuple[str, int, str], keep_metrics: bool = False) -> None:
        entry = self._entries.pop(key)
        if self.answering.get(entry.name) is entry:
            del self.answering[entry.name]
        if pooled := entry.in_memory:
            self._pool.remove(pooled)
        labels = entry.name, entry.version.number
        if not keep_metrics and labels not in {(name, number) for name, number, _ in self._entries}:
            self._metrics.forget(*labels)


def next_default(record: Record) -> Version | None:
    """The newest version, if it is staged. Every process keeps it compiled, so that promoting it takes no time."""
    return record.versions[-1] if record.is_staged(record.versions[-1]) else None


def log_load(name: str, version: Version, reading: float, compiling: float) -> None:
    fields = {"model": name, "version": version.number, "seconds": round(reading + compiling, 6)}
    fields |= {"readSeconds": round(reading, 6), "compileSeconds": round(compiling, 6)}
    logger.info(
        "Loaded version %d of %r in %.3f s.", version.number, name, reading + compiling, extra={"fields": fields}
    )


def _key(name: str, version: Version) -> tuple[str, int, str]:
    """It has the digest too, since a model that is removed and uploaded again uses the same numbers."""
    return name, version.number, version.root
