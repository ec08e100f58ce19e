"""The models that this process knows, kept in step with the catalog.

The registry does not own a model. The devices that hold it do, and the requests that use it. So a model that is evicted
from its last device is freed, and its next request loads it from the catalog again.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar, TypeVarTuple

import graphmill_engine as gm
from graphmill.errors import StoreError, UnavailableModelError, UnknownModelError, UnloadedError, overloaded
from graphmill.models import archives
from graphmill.models.catalog import Catalog
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.models.rollouts import VersionPolicy, misfits
from graphmill.settings import Settings
from graphmill.store import Record, Upload, Version, check_name
from graphmill.telemetry.metrics import Metrics, ModelMetrics
from graphmill_engine.hosting import without_frames

logger = logging.getLogger("graphmill")

_Arguments = TypeVarTuple("_Arguments")
_Value = TypeVar("_Value")

_OLD_VERSION_SECONDS = 60
_RETRY_SECONDS = 10
_PATIENCE_SECONDS = 0.5
"""For this long after a new default starts to load, requests wait for it. Then the one before it answers them."""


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
class _Arrival:
    """An upload that has been received, and has no entry yet."""

    name: str
    upload: Upload
    activate: bool
    pooled: gm.PooledModel | None = None
    """Set once it has compiled, which is before it is stored."""
    warnings: list[str] = field(default_factory=list)


class Registry:
    """Every lookup consults the catalog, so another process's change is seen by the very next request.

    A change of the default stalls nobody. The process that makes it compiles the version first. In any other, the
    default before it stands in while it compiles.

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
        # Not the loop's own threads: large requests are decoded there, and must not wait for a store that hangs.
        self._store_threads = ThreadPoolExecutor(8, "graphmill-store")
        self._upload_count = 0
        self._arrivals: list[_Arrival] = []
        self._answering: dict[str, _Entry] = {}
        """For each model, the version that was last in memory as its default."""
        self._following = asyncio.Lock()
        self._followed = 0.0

    def load_files(self) -> None:
        """Load the files that the server was started with, and raise the error of one that is bad."""
        for name, served in self._catalog.files.items():
            if (record := self._catalog.find(name)) and record.default and not record.unloaded:
                entry = self._entry(name, record.version(None))
                try:
                    self._keep(entry, *self._read_and_compile(entry))
                except StoreError:
                    raise  # The file is not at fault.
                except gm.GraphmillError as error:
                    raise gm.GraphmillError(f"{served.path}: {error}") from error

    async def get(self, name: str, number: int | None = None, *, even_unloaded: bool = False) -> ServedModel:
        """A version of a model, or its default. Waits while it is being compiled, unless another can stand in.

        `even_unloaded` is for describing a model: nothing stands in, and without a default it is the newest version.
        """
        try:
            entry = self._find(name, number, even_unloaded)
        except (UnknownModelError, UnloadedError):
            await self._catch_up()
            entry = self._find(name, number, even_unloaded)
        by_default = number is None and not even_unloaded
        if by_default and not entry.in_memory and (stand_in := await self._stand_in(entry)):
            return stand_in
        if pooled := entry.in_memory:
            if by_default:
                self._answering[name] = entry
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

    def at_hand(self, name: str, number: int | None) -> ServedModel | None:
        """What `get` would return without waiting, or else None."""
        try:
            entry = self._find(name, number, even_unloaded=False)
        except gm.GraphmillError:
            return None
        if not (pooled := entry.in_memory):
            return None
        if number is None:
            self._answering[name] = entry
        return self._served(entry, pooled)

    async def check_ready(self, name: str, number: int | None = None) -> None:
        """Raise what a request for this version would. Probes come often, so an evicted one is not brought back."""
        entry = self._find(name, number, even_unloaded=False)
        if entry.error or not entry.pooled:
            await self.get(name, number)

    async def statuses(self, name: str | None = None, number: int | None = None) -> list[VersionStatus]:
        """Of every version of every model, or of the model and the version that are named. Nothing is loaded."""
        records = await self._in_store(self._catalog.listed) if name is None else [self._catalog.record(name)]
        return [
            self._status(record, version)
            for record in records
            for version in (record.versions if number is None else [record.version(number)])
        ]

    def status_of(self, model: ServedModel) -> VersionStatus:
        # Another request may have removed the model by now.
        record = self._catalog.find(model.name) or Record(name=model.name, versions=(model.version,), last=0)
        return self._status(record, model.version)

    async def add(self, name: str, pieces: AsyncIterable[bytes], activate: bool = True) -> ServedModel:
        """Store a file or an archive as the model's next version, but only once it has compiled.

        Without `activate` it is staged: it answers only to its number.
        """

        async def receive(upload: Upload) -> None:
            pending = bytearray()
            async for piece in pieces:
                pending += piece
                if len(pending) >= 1 << 20:
                    await asyncio.to_thread(upload.write, pending)
                    pending = bytearray()
            await asyncio.to_thread(upload.write, pending)

        return await self._add(name, receive, activate)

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

    async def _add(self, name: str, receive: Callable[[Upload], Awaitable[None]], activate: bool = True) -> ServedModel:
        check_name(name)
        self._catalog.repositories.check_writable(name)
        if self._upload_count >= self._settings.max_queue:
            raise overloaded("max_queue", "Too many uploads are in progress.")
        self._upload_count += 1
        try:
            # A damaged record or a store out of reach refuses the upload, which should not be sent and compiled first.
            await self._in_store(self._catalog.store.find_afresh, name)
            with self._catalog.store.upload() as upload:
                await receive(upload)
                self._arrivals.append(arrival := _Arrival(name, upload, activate))
                try:
                    version, pooled, changes = await asyncio.wrap_future(self._loader.submit(self._admit, arrival))
                finally:
                    self._arrivals.remove(arrival)
        except Exception:
            self.released = True
            raise
        finally:
            self._upload_count -= 1
        if (known := self._entries.get(key := _key(name, version))) and known.in_memory is not pooled:
            self._drop(key, keep_metrics=True)
        model = self._keep(self._entry(name, version), pooled, arrival.warnings)
        model.misfits = changes
        return model

    async def promote(self, name: str, number: int) -> ServedModel:
        """Make a version the default, but only once it has compiled."""
        self._catalog.repositories.check_writable(name)
        await self._catch_up()
        model = await self.get(name, number, even_unloaded=True)
        model.misfits = await self._in_store(self._misfits, name, model.graph)
        await self._in_store(self._catalog.promote, name, number)
        self._note_default(self._entry(name, model.version))
        return model

    async def remove(self, name: str, number: int | None = None) -> None:
        await self._catch_up()
        await self._in_store(self._catalog.remove, name, number)
        self._drop_unwanted()

    async def unload(self, name: str) -> None:
        await self._catch_up()
        await self._in_store(self._catalog.set_unloaded, name, True)
        self._drop_unwanted()

    async def load(self, name: str, files: Mapping[str, bytes] | None = None, config: str | None = None) -> None:
        """Serve a model that was unloaded or has failed again, or else store some files as its next version.

        A `version_policy` in the JSON `config` chooses a stored model's default. A repository's model is read again,
        with `config` in place of its own configuration.
        """
        if not files and await self._in_store(self._catalog.in_repository, name):
            await self._reread(name, config)
            return
        if files:
            await self.add_files(name, files)
            return
        for entry in self._entries.values():
            if entry.name == name:
                entry.retry_at = 0.0
        await self._catch_up()
        if policy := VersionPolicy.of(config):
            await self.promote(name, policy.highest([each.number for each in self._catalog.record(name).versions]))
        await self._in_store(self._catalog.set_unloaded, name, False)
        await self.get(name, even_unloaded=True)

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
        records = await self._in_store(self._catalog.records)
        self._drop_unwanted()
        defaults = [(record, record.default) for record in records if record.default]
        staged = [(record, version) for record in records if (version := _next_default(record))]
        for record, version in (*defaults, *staged):
            if not record.unloaded and self._is_due(record.name, version) and self._catalog.find(record.name) == record:
                # Once the devices are full, each further model of the start would only evict an earlier one.
                full = not self.warm and any(entry.evicted for entry in self._entries.values())
                entry = self._entry(record.name, version)
                if not full and not entry.in_memory:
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
        for threads in self._loader, self._store_threads:
            threads.shutdown(wait=False, cancel_futures=True)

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

    async def _in_store(self, call: Callable[[*_Arguments], _Value], *arguments: *_Arguments) -> _Value:
        return await asyncio.wrap_future(self._store_threads.submit(call, *arguments))

    async def _catch_up(self) -> None:
        """Learn now what the next `refresh` would of a store in S3. Those who wait together share one look at it."""
        asked = time.monotonic()
        async with self._following:
            if self._catalog.store.lags and self._followed < asked:
                self._followed = time.monotonic()
                await self._in_store(self._catalog.records)

    async def _stand_in(self, default: _Entry) -> ServedModel | None:
        """The default before this one, if it is still in memory, and this one is slow to load or cannot be loaded."""
        if not (before := self._predecessor(default)) or not before.in_memory:
            return None
        if not default.error or time.monotonic() >= default.retry_at:
            loading = self._start_loading(default)
            if (patience := default.loading_since + _PATIENCE_SECONDS - time.monotonic()) > 0:
                await asyncio.wait([loading], timeout=patience)
        if default.in_memory or not (before := self._predecessor(default)) or not (pooled := before.in_memory):
            return None
        before.used = time.monotonic()
        return self._served(before, pooled)

    def _predecessor(self, default: _Entry) -> _Entry | None:
        before, record = self._answering.get(default.name), self._catalog.find(default.name)
        if before is None or before is default or record is None:
            return None
        return before if before.version in record.versions else None

    def _note_default(self, entry: _Entry) -> None:
        with suppress(StoreError):
            if (record := self._catalog.find(entry.name)) and record.default == entry.version:
                self._answering[entry.name] = entry

    def _is_due(self, name: str, version: Version) -> bool:
        """Whether the version is new here, or failed because of the store, which may have been mended since."""
        entry = self._entries.get(_key(name, version))
        return entry is None or (isinstance(entry.error, StoreError) and time.monotonic() >= entry.retry_at)

    def _find(self, name: str, number: int | None, even_unloaded: bool) -> _Entry:
        record = self._catalog.record(name)
        only_staged = even_unloaded and number is None and not record.default
        version = record.versions[-1] if only_staged else record.version(number)
        if record.unloaded and not even_unloaded:
            remedy = f"POST /v2/repository/models/{name}/load brings it back."
            raise UnloadedError(f"The model {name!r} is unloaded. {remedy}")
        entry = self._entry(name, version)
        entry.used = time.monotonic()
        return entry

    def _entry(self, name: str, version: Version) -> _Entry:
        key = _key(name, version)
        if entry := self._entries.get(key):
            return entry
        entry = self._entries[key] = _Entry(name, version)
        # An upload's record can be read before its thread has returned, and must not be compiled a second time.
        for arrival in self._arrivals:
            if arrival.pooled and (arrival.name, arrival.upload.version) == (name, version):
                self._keep(entry, arrival.pooled, arrival.warnings)
        return entry

    def _served(self, entry: _Entry, pooled: gm.PooledModel) -> ServedModel:
        metrics = self._metrics.model(entry.name, entry.version.number)
        return ServedModel(entry.name, entry.version, pooled, metrics, entry.warnings, identity=entry)

    def _keep(self, entry: _Entry, pooled: gm.PooledModel, warnings: list[str]) -> ServedModel:
        entry.pooled, entry.warnings, entry.error = weakref.ref(pooled), warnings, None
        pooled.name = f"{entry.name}/{entry.version.number}"
        weakref.finalize(pooled, setattr, self, "released", True)
        if entry in self._entries.values():
            self._note_default(entry)
        return self._served(entry, pooled)

    async def _load(self, entry: _Entry) -> ServedModel | Exception:
        """The model, or why it cannot be loaded. Callers share one load, which goes on if they leave."""
        return await asyncio.shield(self._start_loading(entry))

    def _start_loading(self, entry: _Entry) -> "asyncio.Task[ServedModel | Exception]":
        if not entry.loading:
            entry.loading, entry.loading_since = asyncio.create_task(self._load_once(entry)), time.monotonic()
        return entry.loading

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
        started = time.perf_counter()
        graph = self._catalog.graph(entry.name, entry.version)
        read = time.perf_counter()
        pooled, warnings = self._compile(graph, entry.name, f"{entry.name}/{entry.version.number}")
        if warnings and isinstance(entry.version, RepositoryVersion):  # Its clients have no way to see a warning.
            self._pool.remove(pooled)
            raise gm.UnsupportedError(" ".join(warnings))
        _log_load(entry.name, entry.version, read - started, time.perf_counter() - read)
        return pooled, warnings

    def _admit(self, arrival: _Arrival) -> tuple[Version, gm.PooledModel, list[str]]:
        """Compile and store an upload. Gives its misfits too."""
        name, upload, started = arrival.name, arrival.upload, time.perf_counter()
        graph, content = self._catalog.read(name, upload)
        read = time.perf_counter()
        pooled, arrival.warnings = self._compile(graph, name, name)
        arrival.pooled = pooled
        compiled = time.perf_counter()
        try:
            changes = self._misfits(name, graph)
            version = self._catalog.add(name, upload, graph, content, arrival.activate)
        except BaseException:
            self._pool.remove(pooled)
            raise
        _log_load(name, version, read - started, compiled - read)
        return version, pooled, changes

    def _misfits(self, name: str, graph: gm.Graph) -> list[str]:
        """How the graph would break the clients of the model's present default. One that cannot be read has none."""
        with suppress(gm.GraphmillError):
            if (record := self._catalog.find(name)) and (default := record.default):
                entry = self._entries.get(_key(name, default))
                pooled = entry.in_memory if entry else None
                return misfits(pooled.graph if pooled else self._catalog.graph(name, default), default.number, graph)
        return []

    def _compile(self, graph: gm.Graph, name: str, label: str) -> tuple[gm.PooledModel, list[str]]:
        pooled, default = self._pool.add(graph, name=label), self._answering.get(name)
        try:
            self._pool.prepare(pooled, options=self._settings.options, replacing=default.in_memory if default else None)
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
            wanted = (record.default, _next_default(record))
            superseded = all(not version or version.number != entry.version.number for version in wanted)
            superseded = superseded and not isinstance(entry.version, RepositoryVersion)
            if record.unloaded or (superseded and now - entry.used > old_version_seconds):
                self._drop(key, keep_metrics=True)

    def _drop(self, key: tuple[str, int, str], keep_metrics: bool = False) -> None:
        entry = self._entries.pop(key)
        if self._answering.get(entry.name) is entry:
            del self._answering[entry.name]
        if pooled := entry.in_memory:
            self._pool.remove(pooled)
        labels = entry.name, entry.version.number
        if not keep_metrics and labels not in {(name, number) for name, number, _ in self._entries}:
            self._metrics.forget(*labels)


def _next_default(record: Record) -> Version | None:
    """The newest version, if it is staged. Every process keeps it compiled, so that promoting it takes no time."""
    return record.versions[-1] if record.is_staged(record.versions[-1]) else None


def _log_load(name: str, version: Version, reading: float, compiling: float) -> None:
    fields = {"model": name, "version": version.number, "seconds": round(reading + compiling, 6)}
    fields |= {"readSeconds": round(reading, 6), "compileSeconds": round(compiling, 6)}
    logger.info(
        "Loaded version %d of %r in %.3f s.", version.number, name, reading + compiling, extra={"fields": fields}
    )


def _key(name: str, version: Version) -> tuple[str, int, str]:
    """It has the digest too, since a model that is removed and uploaded again uses the same numbers."""
    return name, version.number, version.root
