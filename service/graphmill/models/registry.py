"""Finding the version that answers a request, and keeping this process in step with the catalog."""

import asyncio
import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

import graphmill_engine as gm
from graphmill.errors import StoreError, UnavailableModelError, UnknownModelError, UnloadedError
from graphmill.models.catalog import Catalog
from graphmill.models.compiled import CompiledVersions, Entry, ServedModel, next_default
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.models.rollouts import VersionPolicy
from graphmill.models.threads import Threads
from graphmill.models.uploads import Uploads
from graphmill.settings import Settings
from graphmill.store import Record, Version
from graphmill.telemetry.metrics import Metrics

_PATIENCE_SECONDS = 0.5
"""For this long after a new default starts to load, requests wait for it. Then the one before it answers them."""


class VersionStatus(NamedTuple):
    record: Record
    version: Version
    state: Literal["ready", "loading", "unloaded", "failed"]
    reason: str = ""
    """Why it cannot be evaluated."""


class Registry:
    """Every lookup consults the catalog, so another process's change is seen by the very next request.

    A change of the default stalls nobody. The process that makes it compiles the version first. In any other, the
    default before it stands in while it compiles.

    Apart from `load_files`, the methods belong to the event loop.
    """

    def __init__(self, settings: Settings, catalog: Catalog, pool: gm.Pool, metrics: Metrics) -> None:
        self.warm = False
        """Whether the models that were there at the start have been loaded, as far as they fit."""
        self._catalog = catalog
        self._pool = pool
        self._compiled = CompiledVersions(settings, catalog, pool, metrics)
        # Not the loop's own threads: large requests are decoded there, and must not wait for a store that hangs.
        self._store_threads = Threads(8, "graphmill-store")
        self.uploads = Uploads(settings, catalog, pool, self._compiled, self._store_threads)
        self._following = asyncio.Lock()
        self._followed = 0.0

    def load_files(self) -> None:
        """Load the files that the server was started with, and raise the error of one that is bad."""
        for name, served in self._catalog.files.items():
            if (record := self._catalog.find(name)) and record.default and not record.unloaded:
                entry = self._compiled.entry(name, record.version(None))
                try:
                    self._compiled.keep(entry, *self._compiled.read_and_compile(entry))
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
                self._compiled.answering[name] = entry
            return self._compiled.served(entry, pooled)
        loaded = entry.error if entry.error and time.monotonic() < entry.retry_at else await self._compiled.load(entry)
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
            self._compiled.answering[name] = entry
        return self._compiled.served(entry, pooled)

    async def check_ready(self, name: str, number: int | None = None) -> None:
        """Raise what a request for this version would. Probes come often, so an evicted one is not brought back."""
        entry = self._find(name, number, even_unloaded=False)
        if entry.error or not entry.pooled:
            await self.get(name, number)

    async def statuses(self, name: str | None = None, number: int | None = None) -> list[VersionStatus]:
        """Of every version of every model, or of the model and the version that are named. Nothing is loaded."""
        records = await self._store_threads.run(self._catalog.listed) if name is None else [self._catalog.record(name)]
        return [
            self._status(record, version)
            for record in records
            for version in (record.versions if number is None else [record.version(number)])
        ]

    def status_of(self, model: ServedModel) -> VersionStatus:
        # Another request may have removed the model by now.
        record = self._catalog.find(model.name) or Record(name=model.name, versions=(model.version,), last=0)
        return self._status(record, model.version)

    async def promote(self, name: str, number: int) -> ServedModel:
        """Make a version the default, but only once it has compiled."""
        self._catalog.repositories.check_writable(name)
        await self._catch_up()
        model = await self.get(name, number, even_unloaded=True)
        model.misfits = await self._store_threads.run(self._compiled.misfits, name, model.graph)
        await self._store_threads.run(self._catalog.promote, name, number)
        self._compiled.note_default(self._compiled.entry(name, model.version))
        return model

    async def remove(self, name: str, number: int | None = None) -> None:
        await self._catch_up()
        await self._store_threads.run(self._catalog.remove, name, number)
        self._compiled.drop_unwanted()

    async def unload(self, name: str) -> None:
        await self._catch_up()
        await self._store_threads.run(self._catalog.set_unloaded, name, True)
        self._compiled.drop_unwanted()

    async def load(self, name: str, files: Mapping[str, bytes] | None = None, config: str | None = None) -> None:
        """Serve a model that was unloaded or has failed again, or else store some files as its next version.

        A `version_policy` in the JSON `config` chooses a stored model's default. A repository's model is read again,
        with `config` in place of its own configuration.
        """
        if not files and await self._store_threads.run(self._catalog.in_repository, name):
            await self._reread(name, config)
            return
        if files:
            await self.uploads.add_files(name, files)
            return
        for entry in self._compiled:
            if entry.name == name:
                entry.retry_at = 0.0
        await self._catch_up()
        if policy := VersionPolicy.of(config):
            await self.promote(name, policy.highest([each.number for each in self._catalog.record(name).versions]))
        await self._store_threads.run(self._catalog.set_unloaded, name, False)
        await self.get(name, even_unloaded=True)

    async def _reread(self, name: str, config: str | None) -> None:
        """All that changes is compiled before it is served. If the model itself fails, nothing changes."""
        change = await asyncio.to_thread(self._catalog.repositories.reread, name, config)
        compiled: list[tuple[Entry, gm.PooledModel]] = []
        try:
            for entry in (Entry(record.name, version) for record in change.records for version in record.versions):
                if (known := self._compiled.known(entry.name, entry.version)) and known.pooled and not known.error:
                    continue
                try:
                    pooled, _ = await self._compiled.threads.run(self._compiled.read_and_compile, entry)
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
            self._compiled.adopt(entry.name, entry.version, pooled, [])
        self._compiled.drop_unwanted()

    async def refresh(self) -> None:
        """Follow other processes' changes: free what they removed, and compile what they added."""
        records = await self._store_threads.run(self._catalog.records)
        self._compiled.drop_unwanted()
        defaults = [(record, record.default) for record in records if record.default]
        staged = [(record, version) for record in records if (version := next_default(record))]
        for record, version in (*defaults, *staged):
            if not record.unloaded and self._is_due(record.name, version) and self._catalog.find(record.name) == record:
                entry = self._compiled.entry(record.name, version)
                if not self._devices_are_full() and not entry.in_memory:
                    # One at a time, so that a request for some other model does not wait behind them all.
                    await self._compiled.load(entry)
        for record in self._catalog.repositories.records():
            # As in Triton, all that a version policy chooses is loaded, so the index can tell which of it works.
            for version in () if record.unloaded else record.versions:
                if not self._compiled.known(record.name, version) and self._catalog.find(record.name) == record:
                    entry = self._compiled.entry(record.name, version)
                    if not self._devices_are_full():
                        await self._compiled.load(entry)
        self.warm = True

    def take_released(self) -> bool:
        """Whether a model has gone since the last call, so that its memory can be given back."""
        released, self._compiled.released = self._compiled.released, False
        return released

    def close(self) -> None:
        self._compiled.threads.close()
        self._store_threads.close()

    def _status(self, record: Record, version: Version) -> VersionStatus:
        entry = self._compiled.known(record.name, version)
        if record.unloaded:
            return VersionStatus(record, version, "unloaded", "unloaded")
        if isinstance(version, RepositoryVersion) and version.problem:
            return VersionStatus(record, version, "failed", version.problem)
        if entry and entry.error:
            return VersionStatus(record, version, "failed", str(entry.error))
        # A version that is not in memory is loaded by its next request.
        return VersionStatus(record, version, "loading" if entry and entry.loading and not entry.pooled else "ready")

    async def _catch_up(self) -> None:
        """Learn now what the next `refresh` would of a store in S3. Those who wait together share one look at it."""
        asked = time.monotonic()
        async with self._following:
            if self._catalog.store.lags and self._followed < asked:
                self._followed = time.monotonic()
                await self._store_threads.run(self._catalog.records)

    async def _stand_in(self, default: Entry) -> ServedModel | None:
        """The default before this one, if it is still in memory, and this one is slow to load or cannot be loaded."""
        if not (before := self._predecessor(default)) or not before.in_memory:
            return None
        if not default.error or time.monotonic() >= default.retry_at:
            loading = self._compiled.start_loading(default)
            if (patience := default.loading_since + _PATIENCE_SECONDS - time.monotonic()) > 0:
                await asyncio.wait([loading], timeout=patience)
        if default.in_memory or not (before := self._predecessor(default)) or not (pooled := before.in_memory):
            return None
        before.used = time.monotonic()
        return self._compiled.served(before, pooled)

    def _predecessor(self, default: Entry) -> Entry | None:
        before, record = self._compiled.answering.get(default.name), self._catalog.find(default.name)
        if before is None or before is default or record is None:
            return None
        return before if before.version in record.versions else None

    def _is_due(self, name: str, version: Version) -> bool:
        """Whether the version is new here, or failed because of the store, which may have been mended since."""
        entry = self._compiled.known(name, version)
        return entry is None or (isinstance(entry.error, StoreError) and time.monotonic() >= entry.retry_at)

    def _devices_are_full(self) -> bool:
        """Then each further model of the start would only evict an earlier one."""
        return not self.warm and any(entry.evicted for entry in self._compiled)

    def _find(self, name: str, number: int | None, even_unloaded: bool) -> Entry:
        record = self._catalog.record(name)
        only_staged = even_unloaded and number is None and not record.default
        version = record.versions[-1] if only_staged else record.version(number)
        if record.unloaded and not even_unloaded:
            remedy = f"POST /v2/repository/models/{name}/load brings it back."
            raise UnloadedError(f"The model {name!r} is unloaded. {remedy}")
        entry = self._compiled.entry(name, version)
        entry.used = time.monotonic()
        return entry
