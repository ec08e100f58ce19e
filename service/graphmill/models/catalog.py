"""Which models exist: those in the store, and the files and folders that the server was started with.

A file is served from where it lies, and leaves no trace in the store. Its record is kept in a scratch store, so that
all the workers see when it is unloaded or removed. Once its name gets an upload, the file becomes an ordinary version.

A repository's models never enter the store. They hide any stored model of the same name.
"""

import logging
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from filelock import FileLock

import graphmill_engine as gm
from graphmill.contents import Content
from graphmill.errors import StoreError, UnknownModelError
from graphmill.models.loading import Loaded, Loader
from graphmill.models.repository import versions as repository_versions
from graphmill.models.repository.folders import is_repository
from graphmill.models.repository.repositories import Repositories
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.models.served import Served
from graphmill.settings import Settings
from graphmill.store import Record, Store, Upload, Version, check_name, file_digest, unknown_model
from graphmill_engine.hosting import Folder, model_file

logger = logging.getLogger("graphmill")


class Catalog:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.store = Store(settings.store, settings.store_cache)
        self._scratch = Store(scratch / "files")
        self._loader = Loader(settings, self.store)
        self.files: dict[str, Served] = {}
        paths = list(map(Served.parse, settings.files))
        repositories = [served for served in paths if is_repository(served.path)]
        self.repositories = Repositories(repositories, scratch, settings.max_nesting)
        for served in (served for served in paths if served not in repositories):
            check_name(served.name)
            if (other := self.files.setdefault(served.name, served)) != served:
                detail = f"Both {other.path} and {served.path} would be served as {served.name!r}."
                raise gm.InputError(f"{detail} Rename one, or give it as NAME=PATH.")

    def open(self) -> None:
        """Tidy the store and list the files. One process does this, before any worker starts."""
        self.store.sweep()
        self.repositories.open(self.files)
        for name in (record.name for record in self.repositories.records() if self.store.find(record.name)):
            logger.warning("The stored model %r is hidden by a repository's model of that name.", name)
        stored = {name: record for name in self.files if (record := self.store.find(name))}
        for name in (name for name in self.files if name not in stored):
            file = self.files[name].file()
            digest, status = file_digest(file), file.stat()
            created = datetime.fromtimestamp(status.st_mtime, UTC)
            version = Version(number=1, sha256=digest, size=status.st_size, created=created, origin="file")
            self._scratch.announce(name, version)
        for name, record in stored.items():
            # A file that is as it was must not take the place of the uploads that came after it.
            imported = [version for version in record.versions if version.origin == "file"]
            if not any(self._lies_at(self.files[name], version) for version in (*imported[-1:], record.versions[-1])):
                self._import(name)

    def find(self, name: str) -> Record | None:
        if record := self.repositories.find(name):
            return record
        return (self._scratch.find(name) if name in self.files else None) or self.store.find(name)

    def record(self, name: str) -> Record:
        if record := self.find(name):
            return record
        raise unknown_model(name, [*self.repositories.names(), *self._scratch.names_seen(), *self.store.names_seen()])

    def records(self) -> list[Record]:
        found = *self.store.records(), *self._scratch.records(), *self.repositories.records()
        by_name = {record.name: record for record in found}
        return [by_name[name] for name in sorted(by_name)]

    def listed(self) -> list[Record]:
        """The records, and the repositories' new folders. Looking for those is too slow to do every second."""
        by_name = {record.name: record for record in (*self.repositories.newcomers(), *self.records())}
        return [by_name[name] for name in sorted(by_name)]

    def in_repository(self, name: str) -> bool:
        """Whether a request to load this name means a repository's folder, which may be a new one."""
        return bool(self.repositories.find(name)) or (not self.find(name) and self.repositories.has_folder(name))

    def graph(self, name: str, version: Version) -> gm.Graph:
        return self._load(name, version, ()).graph

    def callable_version(self, name: str, number: int | None) -> Version:
        """What a `Call` node means now. If there is none, the fault is the calling graph's."""
        try:
            record = self.record(name)
            version = record.version(number)
        except UnknownModelError as error:
            raise gm.ModelError(str(error)) from None
        if record.unloaded:
            raise gm.ModelError(f"The model {name!r} is unloaded, so it cannot be called.")
        return version

    def read(self, name: str, upload: Upload) -> tuple[gm.Graph, Content]:
        """The graph in an upload for this name, bound to the versions that are current."""
        return self._loader.uploaded(upload, partial(self._called, (name,)))

    def add(self, name: str, upload: Upload, graph: gm.Graph, content: Content, activate: bool = True) -> Version:
        if self._holder(name) is self.store:
            version = self.store.add(name, upload, content=content, activate=activate)
        else:
            with FileLock(self._scratch.folder / "import.lock"):
                if self._holder(name) is self._scratch and not self.store.find(name):
                    with suppress(gm.ModelError, gm.InputError, FileNotFoundError):  # The file has changed or gone.
                        self._import(name)
                version = self.store.add(name, upload, content=content, activate=activate)
                if self._scratch.find(name):
                    self._scratch.remove(name)
        self._loader.share(content, graph)
        return version

    def remove(self, name: str, number: int | None) -> None:
        self.repositories.check_writable(name)
        with suppress(StoreError):  # A model whose record cannot be read can still be removed.
            self.record(name)
        self._holder(name).remove(name, number)

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        self.record(name)
        if unloaded and self.repositories.find(name):
            self.repositories.unload(name)
        else:
            self._holder(name).set_unloaded(name, unloaded)

    def promote(self, name: str, number: int) -> None:
        self.record(name)
        self._holder(name).promote(name, number)

    def _holder(self, name: str) -> Store:
        return self._scratch if name in self.files and self._scratch.find(name) else self.store

    def _load(self, name: str, version: Version, callers: tuple[str, ...]) -> Loaded:
        if isinstance(version, RepositoryVersion):
            return repository_versions.load(version, self._loader, partial(self._called, (*callers, name)))
        # A file that was stored without a manifest may refer to weights that still lie only beside it.
        served = self.files.get(name)
        if served and version.origin == "file" and not version.manifest and served.has(version.sha256):
            return self._loader.served(served.path, version.sha256, partial(self._called, (*callers, name)))
        if self._holder(name) is self._scratch:
            detail = f"The file of {name!r} has changed or gone since the server started."
            raise gm.InputError(f"{detail} Restart the server.")
        return self._loader.stored(version)

    def _called(self, callers: tuple[str, ...], name: str, number: int | None) -> Loaded:
        """A model that the last of `callers` calls.

        Binding would make sense of a cycle, by ending it at an older version. But each upload would then wrap the one
        before, which nobody means unless they give that version's number.
        """
        if name in callers and (number is None or self._holder(name) is self._scratch or self.repositories.find(name)):
            raise _cycle([*callers[callers.index(name) :], name])
        version = self.callable_version(name, number)
        if number is None and (path := self._path_to(callers[0], version)):
            raise _cycle([*callers, name, *path])
        return self._load(name, version, callers)

    def _path_to(self, name: str, content: Content) -> list[str] | None:
        """The names of the calls by which a stored content comes to the model `name`, if it does."""
        pending: list[tuple[Content, list[str]]] = [(content, [])]
        visited = set()
        while pending:
            content, path = pending.pop()
            if content.manifest and content.manifest not in visited:
                visited.add(content.manifest)
                for binding in self.store.manifest(content.manifest).calls:
                    if binding.version is None and binding.model == name:
                        return [*path, name]
                    if binding.version is None:
                        pending.append((binding.content, [*path, binding.model]))
        return None

    def _lies_at(self, served: Served, version: Version) -> bool:
        """Whether the served path holds this stored version."""
        if not version.manifest:
            return served.digest() == version.sha256
        folder, manifest = Folder.at(served.path), self.store.manifest(version.manifest)
        if manifest.main and list(manifest.files) == [manifest.main]:  # Its name may differ.
            return served.digest() == manifest.files[manifest.main]
        with suppress(FileNotFoundError):
            return model_file(folder) in manifest.files and all(
                file_digest(folder.file(name)) == digest for name, digest in manifest.files.items()
            )
        return False

    def _import(self, name: str) -> None:
        served = self.files[name]
        loaded = self._loader.served(served.path, served.digest(), partial(self._called, (name,)))
        with self.store.upload() as upload:
            version = self.store.add(name, upload, "file", loaded.keep(upload))
        self._loader.share(version, loaded.graph)


def _cycle(names: list[str]) -> gm.ModelError:
    detail = f"The calls form a cycle: {' -> '.join(names)}."
    return gm.ModelError(f"{detail} To call an earlier version of the same model, give its 'version'.")
