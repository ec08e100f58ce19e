"""Models on disk, shared safely between processes.

    format.json            the store's format and its version
    blobs/<sha256>         a model's file or manifest (see `contents.py`), named by its content and never changed
    models/<sha256>.json   the record of one model, named by the hash of its name
    incoming/              files on their way in
    lock                   held while a record changes
    <sha256>.*.removed     an empty mark for a removed version, until its record can be written without it

A file is written under incoming/, synced and renamed into place, and a blob before the record that lists it. So a
reader needs no lock, and a crash leaves either the old state or the new.

Format 2 is format 1 with manifests. A store takes that number just before its first manifest, in one rename, since a
release that knows only format 1 would delete the blobs that a manifest lists.
"""

import errno
import hashlib
import io
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import IO, BinaryIO, Literal, NamedTuple

import orjson
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

import graphmill_engine as gm
from graphmill.contents import Content, Manifest, blobs_of
from graphmill.errors import StoreError, StoreFullError, UnknownModelError
from graphmill_engine.hosting import listing, publish, suggestion, sync_folder

_FORMAT, _FORMAT_VERSION = "graphmill-store", 2
_FOLDERS = ("blobs", "models", "incoming")
_MARK = re.compile(r"[0-9a-f]{64}\.[-0-9.]+\.removed")
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"


class Version(Content, frozen=True):
    number: int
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


class Blob(NamedTuple):
    """A file in an upload."""

    path: Path
    sha256: str
    size: int


class Upload:
    """A file on its way into the store, with any others that were unpacked from it or belong with it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = 0
        self.hash = hashlib.sha256()
        self.files: dict[str, Blob] = {}
        """By name, for a folder that came file by file and not as an archive."""
        self.kept: dict[str, Blob] = {}
        self._file = file

    @property
    def body(self) -> Blob:
        """What has been given to `write`."""
        return Blob(self.path, self.hash.hexdigest(), self.size)

    def keep(self, source: IO[bytes]) -> Blob:
        """Copy a further file into the upload. An error in reading it is the caller's to explain."""
        with _explained("write"):
            self.path.with_suffix(".files").mkdir(exist_ok=True)
            path = self.path.with_suffix(".files") / uuid.uuid4().hex
            file = path.open("xb")
        copy = Upload(path, file)
        try:
            while piece := source.read(1 << 20):
                copy.write(piece)
            copy.sync()
        finally:
            with suppress(OSError):
                file.close()
        return self.kept.setdefault(copy.body.sha256, copy.body)

    def keep_bytes(self, content: bytes) -> Blob:
        return self.keep(io.BytesIO(content))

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

    def checked_path(self, digest: str) -> Path:
        """Where a blob can be read, once it has been found whole."""
        path, found = self.folder / "blobs" / digest, None
        with _explained("read"), suppress(FileNotFoundError):
            found = file_digest(path)
        if found != digest:
            raise StoreError(
                f"The store's file blobs/{digest} is {'missing' if found is None else 'damaged'}. "
                "Upload the model again, or delete this version."
            )
        return path

    def content(self, content: Content) -> bytes:
        """Of a model that is one file."""
        with _explained("read"):
            return self.checked_path(content.sha256).read_bytes()

    def manifest(self, digest: str) -> Manifest:
        with _explained("read"):
            return Manifest.model_validate_json(self.checked_path(digest).read_bytes())

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        """A new file, which disappears unless it is given to `add`."""
        with _explained("write"):
            self._create()
        with self._incoming() as upload:
            yield upload

    def add(
        self, name: str, upload: Upload, origin: Literal["upload", "file"] = "upload", content: Content | None = None
    ) -> Version:
        """Make the model's next version, by default of the upload's body alone. It is on disk when this returns.

        Each blob of `content` must be in the upload or in the store.
        """
        check_name(name)
        content = content or Content(sha256=upload.body.sha256, size=upload.size)
        if content.sha256 == upload.body.sha256:
            upload.sync()
        with self._changing():
            old = self.find(name)
            number = old.last + 1 if old else 1
            version = Version(**dict(content), number=number, created=datetime.now(UTC), origin=origin)
            try:
                self._put_blobs(upload, content)
                self._write(Record(name=name, versions=(*(old.versions if old else ()), version), last=number))
            except (OSError, gm.GraphmillError):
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
                    shutil.rmtree(stem.with_suffix(".files"), ignore_errors=True)
                    with suppress(OSError):
                        stem.with_suffix(".lock").unlink()

    def _put_blobs(self, upload: Upload, content: Content) -> None:
        """One that the store has is replaced, which mends it if it was damaged."""
        blobs = self.folder / "blobs"
        if content.manifest and self._check_format() < _FORMAT_VERSION:
            self._write_format(_FORMAT_VERSION)
        if content.sha256 == upload.body.sha256:
            upload.move(blobs / content.sha256)
        for digest, blob in upload.kept.items():
            publish(blob.path, blobs / digest)

        def check_present(digest: str) -> str:
            if not (blobs / digest).exists():
                raise gm.InputError("A model that this graph calls was removed during the upload. Nothing was stored.")
            return digest

        for digest in blobs_of([content], lambda digest: self.manifest(check_present(digest))):
            check_present(digest)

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
        self._put(self._record_path(record.name), record.model_dump_json(indent=1, exclude_none=True).encode())

    def _put(self, target: Path, content: bytes) -> None:
        with self._incoming() as upload:
            upload.write(content + b"\n")
            upload.move(target)

    def _drop_unlisted_blobs(self) -> None:
        try:
            records = [self._read(file) for file in self._record_files()]
            listed = blobs_of([version for record in records if record for version in record.versions], self.manifest)
        except StoreError:
            return  # A record or manifest that cannot be read may list any of them.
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
            shutil.rmtree(path.with_suffix(".files"), ignore_errors=True)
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
                self._write_format(1)
                sync_folder(self.folder.parent)

    def _write_format(self, version: int) -> None:
        self._put(self.folder / "format.json", orjson.dumps({"format": _FORMAT, "version": version}))

    def _check_format(self) -> int:
        """The format's version, or 0 for a store that has not been made yet."""
        try:
            found = orjson.loads((self.folder / "format.json").read_bytes())
        except FileNotFoundError:
            return 0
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
        return version


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
