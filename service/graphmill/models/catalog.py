"""Which models exist: those in the store, and the files that the server was started with.

A file is served from where it lies, and leaves no trace in the store. Its record is kept in a scratch store, so that
all the workers see when it is unloaded or removed. Once its name gets an upload, the file becomes an ordinary version.
"""

import hashlib
import re
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

import graphmill_engine as gm
from graphmill.errors import StoreError
from graphmill.settings import Settings
from graphmill.store import Record, Store, Upload, Version, check_name, unknown_model


class Catalog:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.store = Store(settings.store)
        self._scratch = Store(scratch / "files")
        self._limits = settings.limits
        self.files: dict[str, Path] = {}
        for path in settings.files:
            name = served_name(path)
            check_name(name)
            if self.files.setdefault(name, path) != path:
                raise gm.InputError(f"Both {self.files[name]} and {path} would be served as {name!r}. Rename one.")

    def open(self) -> None:
        """Tidy the store and list the files. One process does this, before any worker starts."""
        self.store.sweep()
        for name, path in self.files.items():
            digest, status = _digest(path), path.stat()
            if record := self.store.find(name):
                # A file that is as it was must not take the place of the uploads that came after it.
                imported = [version.sha256 for version in record.versions if version.origin == "file"]
                if digest not in (*imported[-1:], record.versions[-1].sha256):
                    gm.load(path, limits=self._limits)
                    self._import(name)
            else:
                created = datetime.fromtimestamp(status.st_mtime, UTC)
                version = Version(number=1, sha256=digest, size=status.st_size, created=created, origin="file")
                self._scratch.announce(name, version)

    def find(self, name: str) -> Record | None:
        return (self._scratch.find(name) if name in self.files else None) or self.store.find(name)

    def record(self, name: str) -> Record:
        if record := self.find(name):
            return record
        raise unknown_model(name, [*self._scratch.names_seen(), *self.store.names_seen()])

    def records(self) -> list[Record]:
        by_name = {record.name: record for record in (*self.store.records(), *self._scratch.records())}
        return [by_name[name] for name in sorted(by_name)]

    def graph(self, name: str, version: Version) -> gm.Graph:
        # Only a file of the operator's is loaded by its path, from which it may refer to weights that lie beside it.
        path = self.files.get(name)
        if path and version.origin == "file" and path.exists() and _digest(path) == version.sha256:
            return gm.load(path, limits=self._limits)
        if self._holder(name) is self._scratch:
            detail = f"The file of {name!r} has changed or gone since the server started."
            raise gm.InputError(f"{detail} Restart the server.")
        return gm.load(self.store.content(version), limits=self._limits)

    def add(self, name: str, upload: Upload) -> Version:
        if self._holder(name) is self.store:
            return self.store.add(name, upload)
        with FileLock(self._scratch.folder / "import.lock"):
            if self._holder(name) is self._scratch and not self.store.find(name) and self.files[name].exists():
                self._import(name)
            version = self.store.add(name, upload)
            if self._scratch.find(name):
                self._scratch.remove(name)
        return version

    def remove(self, name: str, number: int | None) -> None:
        with suppress(StoreError):  # A model whose record cannot be read can still be removed.
            self.record(name)
        self._holder(name).remove(name, number)

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        self.record(name)
        self._holder(name).set_unloaded(name, unloaded)

    def _holder(self, name: str) -> Store:
        return self._scratch if name in self.files and self._scratch.find(name) else self.store

    def _import(self, name: str) -> None:
        with self.files[name].open("rb") as file, self.store.upload() as upload:
            shutil.copyfileobj(file, upload, 1 << 20)
            self.store.add(name, upload, "file")


def served_name(path: Path) -> str:
    """A file's stem, with an underscore for each character that a model's name cannot have."""
    return re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", path.stem)[:128]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
