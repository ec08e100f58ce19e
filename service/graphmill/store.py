"""Models on disk, shared safely between processes.

    format.json            the store's format and its version
    blobs/<sha256>         a model file, named by its content and never changed
    models/<sha256>.json   the record of one model, named by the hash of its name
    incoming/              files on their way in
    lock                   held while a record changes
    <sha256>.*.removed     an empty mark for a removed version, until its record can be written without it

A file is written under incoming/, synced and renamed into place, and a blob before the record that lists it. So a
reader needs no lock, and a crash leaves either the old state or the new.
"""

import errno
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Literal

import orjson
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

import graphmill_engine as gm
from graphmill.errors import StoreError, StoreFullError, UnknownModelError
from graphmill_engine.hosting import listing, publish, suggestion, sync_folder

_FORMAT, _FORMAT_VERSION = "graphmill-store", 1
_FOLDERS = ("blobs", "models", "incoming")
_MARK = re.compile(r"[0-9a-f]{64}\.[-0-9.]+\.removed")
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"


class Version(BaseModel, frozen=True):
    number: int
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int
    created: datetime
    origin: Literal["upload", "file"] = "upload"


class Record(BaseModel, frozen=True):
    """A model's versions, oldest first. `last` stays when the newest is removed, so that no number is used twice."""

    name: str
    versions: tuple[Version, ...] = Field(min_length=1)
    last: int
    unloaded: bool = False

    def version(self, number: int | None) -> Version:
        """The version with this number, or the newest."""
        for version in reversed(self.versions):
            if number is None or version.number == number:
                return version
        known = listing(str(version.number) for version in reversed(self.versions))
        raise UnknownModelError(f"The model {self.name!r} has no version {number}. Its versions are {known}.")


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise gm.InputError(
            "A model's name has 1 to 128 ASCII letters, digits, '_', '-' or '.', and starts with neither of the "
            f"last two, but this one is {name[:200]!r}."
        )
    if name == "stats":
        raise gm.InputError("A model cannot be called 'stats', since /v2/models/stats is a route of its own.")


class Upload:
    """A file on its way into the store."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = 0
        self.hash = hashlib.sha256()
        self._file = file

    def write(self, data: bytes | bytearray) -> None:
        with _explained("write"):
            self._file.write(data)
            self._file.flush()
        self.hash.update(data)
        self.size += len(data)

    def move(self, target: Path) -> None:
        self._file.close()
        _stamp(self.path)
        publish(self.path, target)

    def sync(self) -> None:
        """Do the slow part of `move` early, before the store is locked."""
        with _explained("write"):
            os.fsync(self._file.fileno())


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._models = str(self.folder / "models") + os.sep
        self._cache: dict[str, tuple[tuple[int, ...], Record | None]] = {}
        with _explained("open"):
            self._check_format()

    def find(self, name: str) -> Record | None:
        """The record as it is on disk now. This costs one `stat`, so every request can afford it."""
        return self._read(_record_file(name), name)

    def record(self, name: str) -> Record:
        if record := self.find(name):
            return record
        raise unknown_model(name, self.names_seen())

    def names_seen(self) -> list[str]:
        """The models as of the last look at each, which is good enough for a suggestion."""
        return [record.name for _, record in list(self._cache.values()) if record]

    def records(self) -> list[Record]:
        """The records that can be read. A damaged one does not hide the others."""
        records = []
        files = self._record_files()
        for file in files:
            with suppress(StoreError):
                records.append(self._read(file))
        for file in set(self._cache) - set(files):
            self._cache.pop(file, None)
        return [record for record in records if record]

    def content(self, version: Version) -> bytes:
        content = None
        with _explained("read"), suppress(FileNotFoundError):
            content = (self.folder / "blobs" / version.sha256).read_bytes()
        if content is None or hashlib.sha256(content).hexdigest() != version.sha256:
            raise StoreError(
                f"The store's file blobs/{version.sha256} is {'missing' if content is None else 'damaged'}. "
                f"Upload the model again, or delete its version {version.number}."
            )
        return content

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        """A new file, which disappears unless it is given to `add`."""
        with _explained("write"):
            self._create()
        with self._incoming() as upload:
            yield upload

    def add(self, name: str, upload: Upload, origin: Literal["upload", "file"] = "upload") -> Version:
        """Make the upload the model's next version. It is on disk when this returns."""
        check_name(name)
        upload.sync()
        with self._changing():
            old = self.find(name)
            digest = upload.hash.hexdigest()
            number = old.last + 1 if old else 1
            version = Version(number=number, sha256=digest, size=upload.size, created=datetime.now(UTC), origin=origin)
            try:
                upload.move(self.folder / "blobs" / digest)
                self._write(Record(name=name, versions=(*(old.versions if old else ()), version), last=number))
            except (OSError, StoreError):
                self._drop_unlisted_blobs()
                raise
        return version

    def announce(self, name: str, version: Version) -> None:
        """List a model whose content is kept elsewhere."""
        with self._changing():
            self._write(Record(name=name, versions=(version,), last=version.number))

    def remove(self, name: str, number: int | None = None) -> None:
        """Remove one version, or all. Neither needs free space, and removing all needs no readable record."""
        path = self._record_path(name)
        with _explained("write"):
            if not path.exists():
                raise unknown_model(name, self.names_seen())
            with self._locked():
                if number is None or not self._remove_one_of_several(self.record(name), number):
                    path.unlink(missing_ok=True)
                    sync_folder(path.parent)
                self._drop_unlisted_blobs()
                self._apply_marks()

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        if self.record(name).unloaded != unloaded:
            with self._changing():
                self._write(self.record(name).model_copy(update={"unloaded": unloaded}))

    def sweep(self) -> None:
        """Delete what a crashed process left behind. A store that is only mounted for reading is left alone."""
        if not (self.folder / "format.json").exists():
            return
        with suppress(StoreError), self._changing():
            self._drop_unlisted_blobs()
            self._apply_marks()
            for stem in {path.with_suffix("") for path in (self.folder / "incoming").iterdir()}:
                with suppress(Timeout), FileLock(stem.with_suffix(".lock"), timeout=0):
                    stem.with_suffix(".part").unlink(missing_ok=True)
                    with suppress(OSError):
                        stem.with_suffix(".lock").unlink()

    def _remove_one_of_several(self, record: Record, number: int) -> bool:
        """Does nothing, and says so, if the version is the only one."""
        version = record.version(number)
        if not (kept := tuple(other for other in record.versions if other != version)):
            return False
        try:
            self._write(record.model_copy(update={"versions": kept}))
        except StoreFullError:
            # An empty file takes no space. Once it is on disk the version has gone, so its blob may make room.
            (self.folder / _mark(record, version)).touch()
            sync_folder(self.folder)
            _stamp(self._record_path(record.name))
        return True

    def _apply_marks(self) -> None:
        """Write the records without their marked versions. A mark stays while there is no room for that."""
        for mark in self._marks():
            file = mark.partition(".")[0] + ".json"
            self._cache.pop(file, None)  # After a crash, the record's time may not show the mark.
            with suppress(StoreError):
                if record := self._read(file):
                    self._write(record)
                else:
                    Path(self._models + file).unlink(missing_ok=True)
                (self.folder / mark).unlink()

    def _marks(self) -> set[str]:
        return {file for file in os.listdir(self.folder) if _MARK.fullmatch(file)}

    def _read(self, file: str, name: str | None = None) -> Record | None:
        """The record without its marked versions. `name` is the model's, if it is known."""
        try:
            status = os.stat(self._models + file)
            stamp = status.st_mtime_ns, status.st_ino, status.st_size
            cached = self._cache.get(file)
            if cached is None or cached[0] != stamp:
                cached = self._cache[file] = stamp, self._parse(file)
        except FileNotFoundError:
            self._cache.pop(file, None)
            return None
        except OSError as error:
            raise _store_error("read", error) from error
        except ValueError:
            raise StoreError(
                f"The store's file models/{file} is damaged, so the model's versions are unknown. Restore the file, "
                f"or remove the whole model: delete the file, or send DELETE /v1/models/{name or 'NAME'} "
                "with no version."
            ) from None
        return cached[1]

    def _parse(self, file: str) -> Record | None:
        marks = self._marks()  # Before the record, since a mark goes only after that has been written without it.
        record = Record.model_validate_json(Path(self._models + file).read_bytes())
        if _record_file(record.name) != file:
            raise ValueError("It is another model's record.")
        kept = tuple(version for version in record.versions if not marks or _mark(record, version) not in marks)
        return record.model_copy(update={"versions": kept}) if kept else None

    def _record_path(self, name: str) -> Path:
        return Path(self._models + _record_file(name))

    def _record_files(self) -> list[str]:
        with _explained("read"), suppress(FileNotFoundError):
            return [file for file in os.listdir(self._models) if file.endswith(".json")]
        return []

    def _write(self, record: Record) -> None:
        self._put(self._record_path(record.name), record.model_dump_json(indent=1).encode())

    def _put(self, target: Path, content: bytes) -> None:
        with self._incoming() as upload:
            upload.write(content + b"\n")
            upload.move(target)

    def _drop_unlisted_blobs(self) -> None:
        try:
            records = [self._read(file) for file in self._record_files()]
        except StoreError:
            return  # A record that cannot be read may list any of them.
        listed = {version.sha256 for record in records if record for version in record.versions}
        for blob in (self.folder / "blobs").glob("*"):
            if blob.name not in listed and re.fullmatch(r"[0-9a-f]{64}", blob.name):
                blob.unlink(missing_ok=True)

    @contextmanager
    def _incoming(self) -> Iterator[Upload]:
        # The lock tells `sweep` in another process that this file's writer is alive.
        path = self.folder / "incoming" / f"{uuid.uuid4().hex}.part"
        lock = FileLock(path.with_suffix(".lock"), thread_local=False)
        file = None
        try:
            with _explained("write"):
                path.parent.mkdir(exist_ok=True)
                lock.acquire()
                file = path.open("xb")
            yield Upload(path, file)
        finally:
            lock.release()
            with suppress(OSError):
                if file:
                    file.close()
            for leftover in (path, path.with_suffix(".lock")):
                with suppress(OSError):
                    leftover.unlink()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with _explained("write"):
            self._create()
            with self._locked():
                yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with FileLock(self.folder / "lock"):
            self._check_format()
            yield

    def _create(self) -> None:
        self._check_format()  # Before every change, since a later release may have taken over a shared store.
        if all((self.folder / part).exists() for part in (*_FOLDERS, "format.json")):
            return
        for part in _FOLDERS:
            (self.folder / part).mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            if not (self.folder / "format.json").exists():
                self._put(self.folder / "format.json", orjson.dumps({"format": _FORMAT, "version": _FORMAT_VERSION}))
                sync_folder(self.folder.parent)

    def _check_format(self) -> None:
        try:
            found = orjson.loads((self.folder / "format.json").read_bytes())
        except FileNotFoundError:
            return
        except orjson.JSONDecodeError:
            found = None
        version = found.get("version") if isinstance(found, dict) and found.get("format") == _FORMAT else None
        if type(version) is not int or version < 1:
            raise StoreError(f"{self.folder} is not a model store: its format.json is damaged, or another program's.")
        if version > _FORMAT_VERSION:
            raise StoreError(
                f"The model store {self.folder} has format version {version}, but this release reads only up to "
                f"version {_FORMAT_VERSION}. Upgrade graphmill, or use another store."
            )


def unknown_model(name: str, known: list[str]) -> UnknownModelError:
    return UnknownModelError(f"There is no model {name[:200]!r}.{suggestion(name, known)}")


@lru_cache(maxsize=1024)
def _record_file(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest() + ".json"


def _mark(record: Record, version: Version) -> str:
    """It has the time too, since a model that is removed and uploaded again uses the same numbers."""
    return f"{_record_file(record.name).removesuffix('json')}{version.number}.{version.created:%Y%m%d%H%M%S%f}.removed"


def _stamp(path: Path) -> None:
    """Readers know a record by its time, and the file system's own clock is too coarse for that."""
    os.utime(path, ns=(time.time_ns(),) * 2)


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _store_error(verb, error) from error


def _store_error(verb: str, error: OSError) -> StoreError:
    kind = StoreFullError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else StoreError
    return kind(f"Cannot {verb} the model store: {error.strerror}.")
