"""Receiving a model, compiling it, and only then storing it as a new version."""

import asyncio
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping

import graphmill_engine as gm
from graphmill.errors import overloaded
from graphmill.models import archives
from graphmill.models.catalog import Catalog
from graphmill.models.compiled import Arrival, CompiledVersions, ServedModel, log_load
from graphmill.models.threads import Threads
from graphmill.settings import Settings
from graphmill.store import Upload, Version, check_name


class Uploads:
    def __init__(
        self, settings: Settings, catalog: Catalog, pool: gm.Pool, compiled: CompiledVersions, store_threads: Threads
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._pool = pool
        self._compiled = compiled
        self._store_threads = store_threads
        self._in_progress = 0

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
        if self._in_progress >= self._settings.max_queue:
            raise overloaded("max_queue", "Too many uploads are in progress.")
        self._in_progress += 1
        try:
            # A damaged record or a store out of reach refuses the upload, which should not be sent and compiled first.
            await self._store_threads.run(self._catalog.store.find_afresh, name)
            with self._catalog.store.upload() as upload:
                await receive(upload)
                self._compiled.arrivals.append(arrival := Arrival(name, upload, activate))
                try:
                    version, pooled, changes = await self._compiled.threads.run(self._admit, arrival)
                finally:
                    self._compiled.arrivals.remove(arrival)
        except Exception:
            self._compiled.released = True
            raise
        finally:
            self._in_progress -= 1
        model = self._compiled.adopt(name, version, pooled, arrival.warnings)
        model.misfits = changes
        return model

    def _admit(self, arrival: Arrival) -> tuple[Version, gm.PooledModel, list[str]]:
        """Compile and store an upload. Gives its misfits too."""
        name, upload, started = arrival.name, arrival.upload, time.perf_counter()
        graph, content = self._catalog.read(name, upload)
        read = time.perf_counter()
        pooled, arrival.warnings = self._compiled.compile(graph, name, name)
        arrival.pooled = pooled
        compiled = time.perf_counter()
        try:
            changes = self._compiled.misfits(name, graph)
            version = self._catalog.add(name, upload, graph, content, arrival.activate)
        except BaseException:
            self._pool.remove(pooled)
            raise
        log_load(name, version, read - started, compiled - read)
        return version, pooled, changes
