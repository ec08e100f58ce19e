"""The models that this process knows, kept in step with the catalog.

The registry does not own a model. The devices that hold it do, and the requests that use it. So a model that is evicted
from its last device is freed, and its next request loads it from the catalog again.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import graphmill_engine as gm
from graphmill.errors import StoreError, UnavailableModelError, UnloadedError, overloaded
from graphmill.models import archives
from graphmill.models.catalog import Catalog
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.settings import Settings
from graphmill.store import Record, Upload, Version, check_name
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

    @property
    def graph(self) -> gm.Graph:
        return self.pooled.graph


class VersionStatus(NamedTuple):
    record: Record
    version: Version
    state: Literal["ready", "loading", "unloaded", "failed"]
    reason: str = ""
    """Why it cannot be evaluated."""


@dataclass(eq=False)
class _Entry:
    """What is known of a version, whether or not it is in memory."""

    name: str
    version: Version
    used: float = field(default_factory=time.monotonic)
    loading: "asyncio.Task[ServedModel | Exception] | None" = None
    pooled: "weakref.ref[gm.PooledModel] | None" = None
    """None until it has been loaded once."""
    warnings: list[str] = field(default_factory=list)
    error: Exception | None = None
    """Why the last load failed."""
    retry_at: float = 0.0

    @property
    def evicted(self) -> bool:
        return self.pooled is not None and self.pooled() is None


class Registry:
    """Every lookup consults the catalog, so another process's change is seen by the very next request.

    Apart from `load_files`, the methods belong to the event loop.
    """

    def __init__(self, settings: Settings, catalog: Catalog, pool: gm.Pool, metrics: Metrics) -> None:
        self.warm = False
        """Whether the models that were there at the start have been loaded, as far as they fit."""
        self.released = False
        """Set when a model has gone, for whoever gives its memory back."""
        self._settings = settings
        self._catalog = catalog
        self._pool = pool
        self._metrics = metrics
        self._entries: dict[tuple[str, int, str], _Entry] = {}
        self._loader = ThreadPoolExecutor(2, "graphmill-load")
        self._uploads = 0

    def load_files(self) -> None:
        """Load the files that the server was started with, and raise the error of one that is bad."""
        for name, served in self._catalog.files.items():
            if (record := self._catalog.find(name)) and not record.unloaded:
                entry = self._entry(name, record.version(None))
                try:
                    self._keep(entry, *self._read_and_compile(entry))
                except StoreError:
                    raise  # The file is not at fault.
                except gm.GraphmillError as error:
                    raise gm.GraphmillError(f"{served.path}: {error}") from error

    async def get(self, name: str, number: int | None = None, *, even_unloaded: bool = False) -> ServedModel:
        """A version of a model, by default the newest. Waits while it is being compiled."""
        entry = self._find(name, number, even_unloaded)
        if entry.pooled and (pooled := entry.pooled()):
            return self._served(entry, pooled)
        loaded = entry.error if entry.error and time.monotonic() < entry.retry_at else await self._load(entry)
        if isinstance(loaded, ServedModel):
            return loaded
        if self._find(name, number, even_unloaded) is not entry:
            return await self.get(name, number, even_unloaded=even_unloaded)  # It was replaced meanwhile.
        if isinstance(loaded, gm.GraphmillError) and isinstance(entry.version, RepositoryVersion):
            raise UnavailableModelError(f"The model {name!r} is unavailable. {loaded}")
        if isinstance(loaded, gm.GraphmillError):
            raise StoreError(f"The stored model {name!r} cannot be loaded. {loaded}")
        raise loaded

    async def check_ready(self, name: str, number: int | None = None) -> None:
        """Raise what a request for this version would. Probes come often, so an evicted one is not brought back."""
        entry = self._find(name, number, even_unloaded=False)
        if entry.error or not entry.pooled:
            await self.get(name, number)

    async def statuses(self, name: str | None = None, number: int | None = None) -> list[VersionStatus]:
        """Of every version of every model, or of the model and the version that are named. Nothing is loaded."""
        records = await asyncio.to_thread(self._catalog.listed) if name is None else [self._catalog.record(name)]
        return [
            self._status(record, version)
            for record in records
            for version in (record.versions if number is None else [record.version(number)])
        ]

    def status_of(self, model: ServedModel) -> VersionStatus:
        # Another request may have removed the model by now.
        record = self._catalog.find(model.name) or Record(name=model.name, versions=(model.version,), last=0)
        return self._status(record, model.version)

    async def add(self, name: str, pieces: AsyncIterable[bytes]) -> ServedModel:
        """Store a file or an archive as the model's next version, but only once it has compiled."""

        async def receive(upload: Upload) -> None:
            pending = bytearray()
            async for piece in pieces:
                pending += piece
                if len(pending) >= 1 << 20:
                    await asyncio.to_thread(upload.write, pending)
                    pending = bytearray()
            await asyncio.to_thread(upload.write, pending)

        return await self._add(name, receive)

    async def add_files(self, name: str, files: Mapping[str, bytes]) -> ServedModel:
        """The same, for the files of a folder by their paths. The path of a file that comes alone is ignored."""

        def receive(upload: Upload) -> None:
            entries = archives.Entries(self._settings.max_upload_size)
            if len(files) == 1:
                (content,) = files.values()
                entries.admit("model", len(content))
                upload.write(content)
                return
            named = {path: content for key, content in files.items() if (path := entries.admit(key, len(content)))}
            upload.files = {path: upload.keep_bytes(each) for path, each in archives.without_top_folder(named).items()}

        return await self._add(name, lambda upload: asyncio.to_thread(receive, upload))

    async def _add(self, name: str, receive: Callable[[Upload], Awaitable[None]]) -> ServedModel:
        check_name(name)
        self._catalog.repositories.check_writable(name)
        self._catalog.find(name)  # A damaged record refuses the upload, which should not be sent and compiled first.
        if self._uploads >= self._settings.max_queue:
            raise overloaded("max_queue", "Too many uploads are in progress.")
        self._uploads += 1
        try:
            with self._catalog.store.upload() as upload:
                await receive(upload)
                version, pooled, warnings = await asyncio.wrap_future(self._loader.submit(self._admit, name, upload))
        except Exception:
            self.released = True
            raise
        finally:
            self._uploads -= 1
        if (key := _key(name, version)) in self._entries:
            self._drop(key, keep_metrics=True)
        return self._keep(self._entry(name, version), pooled, warnings)

    async def remove(self, name: str, number: int | None = None) -> None:
        await asyncio.to_thread(self._catalog.remove, name, number)
        self._drop_unwanted()

    async def unload(self, name: str) -> None:
        await asyncio.to_thread(self._catalog.set_unloaded, name, True)
        self._drop_unwanted()

    async def load(self, name: str, files: Mapping[str, bytes] | None = None, config: str | None = None) -> None:
        """Serve a model that was unloaded or has failed again, or else store some files as its next version.

        A repository's model is read again, with the JSON `config` in place of its own configuration.
        """
        if not files and await asyncio.to_thread(self._catalog.in_repository, name):
            await self._reread(name, config)
            return
        if files:
            await self.add_files(name, files)
            return
        for entry in self._entries.values():
            if entry.name == name:
                entry.retry_at = 0.0
        await asyncio.to_thread(self._catalog.set_unloaded, name, False)
        await self.get(name)

    async def _reread(self, name: str, config: str | None) -> None:
        """All that changes is compiled before it is served. If the model itself fails, nothing changes."""
        change = await asyncio.to_thread(self._catalog.repositories.reread, name, config)
        compiled: list[tuple[_Entry, gm.PooledModel]] = []
        try:
            for entry in (_Entry(record.name, version) for record in change.records for version in record.versions):
                if (known := self._entries.get(_key(entry.name, entry.version))) and known.pooled and not known.error:
                    continue
                try:
                    pooled, _ = await asyncio.wrap_future(self._loader.submit(self._read_and_compile, entry))
                    compiled.append((entry, pooled))
                except gm.GraphmillError as error:
                    if entry.name == name:
                        raise gm.ModelError(
                            f"Cannot load version {entry.version.number} of {name!r}. {error}"
                        ) from None
            # Not on a thread, so that no request finds the new versions before their compiled forms.
            self._catalog.repositories.commit(change.models)
        except BaseException:
            for _, pooled in compiled:
                self._pool.remove(pooled)
            raise
        for entry, pooled in compiled:
            if (key := _key(entry.name, entry.version)) in self._entries:
                self._drop(key, keep_metrics=True)
            self._keep(self._entry(entry.name, entry.version), pooled, [])
        self._drop_unwanted()

    async def refresh(self) -> None:
        """Follow other processes' changes: free what they removed, and compile what they added."""
        records = await asyncio.to_thread(self._catalog.records)
        self._drop_unwanted()
        for record in records:
            if not record.unloaded and self._is_due(record) and self._catalog.find(record.name) == record:
                # Once the devices are full, each further model of the start would only evict an earlier one.
                full = not self.warm and any(entry.evicted for entry in self._entries.values())
                entry = self._entry(record.name, record.version(None))
                if not full:
                    # One at a time, so that a request for some other model does not wait behind them all.
                    await self._load(entry)
        for record in self._catalog.repositories.records():
            # As in Triton, all that a version policy chooses is loaded, so the index can tell which of it works.
            for version in () if record.unloaded else record.versions:
                full = not self.warm and any(entry.evicted for entry in self._entries.values())
                if _key(record.name, version) not in self._entries and self._catalog.find(record.name) == record:
                    entry = self._entry(record.name, version)
                    if not full:
                        await self._load(entry)
        self.warm = True

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _status(self, record: Record, version: Version) -> VersionStatus:
        entry = self._entries.get(_key(record.name, version))
        if record.unloaded:
            return VersionStatus(record, version, "unloaded", "unloaded")
        if isinstance(version, RepositoryVersion) and version.problem:
            return VersionStatus(record, version, "failed", version.problem)
        if entry and entry.error:
            return VersionStatus(record, version, "failed", str(entry.error))
        # A version that is not in memory is loaded by its next request.
        return VersionStatus(record, version, "loading" if entry and entry.loading and not entry.pooled else "ready")

    def _is_due(self, record: Record) -> bool:
        """Whether its newest version is new here, or failed because of the store, which may have been mended since."""
        entry = self._entries.get(_key(record.name, record.version(None)))
        return entry is None or (isinstance(entry.error, StoreError) and time.monotonic() >= entry.retry_at)

    def _find(self, name: str, number: int | None, even_unloaded: bool) -> _Entry:
        record = self._catalog.record(name)
        version = record.version(number)
        if record.unloaded and not even_unloaded:
            remedy = f"POST /v2/repository/models/{name}/load brings it back."
            raise UnloadedError(f"The model {name!r} is unloaded. {remedy}")
        entry = self._entry(name, version)
        entry.used = time.monotonic()
        return entry

    def _entry(self, name: str, version: Version) -> _Entry:
        key = _key(name, version)
        return self._entries.get(key) or self._entries.setdefault(key, _Entry(name, version))

    def _served(self, entry: _Entry, pooled: gm.PooledModel) -> ServedModel:
        metrics = self._metrics.model(entry.name, entry.version.number)
        return ServedModel(entry.name, entry.version, pooled, metrics, entry.warnings, identity=entry)

    def _keep(self, entry: _Entry, pooled: gm.PooledModel, warnings: list[str]) -> ServedModel:
        entry.pooled, entry.warnings, entry.error = weakref.ref(pooled), warnings, None
        weakref.finalize(pooled, setattr, self, "released", True)
        return self._served(entry, pooled)

    async def _load(self, entry: _Entry) -> ServedModel | Exception:
        """The model, or why it cannot be loaded. Callers share one load, which goes on if they leave."""
        entry.loading = entry.loading or asyncio.create_task(self._load_once(entry))
        return await asyncio.shield(entry.loading)

    async def _load_once(self, entry: _Entry) -> ServedModel | Exception:
        try:
            pooled, warnings = await asyncio.wrap_future(self._loader.submit(self._read_and_compile, entry))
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
        return self._keep(entry, pooled, warnings)

    def _read_and_compile(self, entry: _Entry) -> tuple[gm.PooledModel, list[str]]:
        label = f"{entry.name}/{entry.version.number}"
        pooled, warnings = self._compile(self._catalog.graph(entry.name, entry.version), label)
        if warnings and isinstance(entry.version, RepositoryVersion):  # Its clients have no way to see a warning.
            self._pool.remove(pooled)
            raise gm.UnsupportedError(" ".join(warnings))
        return pooled, warnings

    def _admit(self, name: str, upload: Upload) -> tuple[Version, gm.PooledModel, list[str]]:
        graph, content = self._catalog.read(name, upload)
        pooled, warnings = self._compile(graph, name)
        try:
            version = self._catalog.add(name, upload, graph, content)
        except BaseException:
            self._pool.remove(pooled)
            raise
        pooled.name = f"{name}/{version.number}"
        return version, pooled, warnings

    def _compile(self, graph: gm.Graph, label: str) -> tuple[gm.PooledModel, list[str]]:
        pooled = self._pool.add(graph, name=label)
        try:
            self._pool.prepare(pooled, options=self._settings.options)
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
            try:
                record = self._catalog.find(entry.name)
            except StoreError:
                continue
            if not record or all(_key(entry.name, version) != key for version in record.versions):
                self._drop(key)
                continue
            superseded = entry.version.number != record.version(None).number
            superseded = superseded and not isinstance(entry.version, RepositoryVersion)
            if record.unloaded or (superseded and now - entry.used > old_version_seconds):
                self._drop(key, keep_metrics=True)

    def _drop(self, key: tuple[str, int, str], keep_metrics: bool = False) -> None:
        entry = self._entries.pop(key)
        if entry.pooled and (pooled := entry.pooled()):
            self._pool.remove(pooled)
        labels = entry.name, entry.version.number
        if not keep_metrics and labels not in {(name, number) for name, number, _ in self._entries}:
            self._metrics.forget(*labels)


def _key(name: str, version: Version) -> tuple[str, int, str]:
    """It has the digest too, since a model that is removed and uploaded again uses the same numbers."""
    return name, version.number, version.root
