"""A store in a folder. Beside the layout in `backend.py` it has:

    incoming/              files on their way in
    lock                   held while a record changes, and while blobs come or go
    <sha256>.*.removed     an empty mark for a removed version, until its record can be written without it

A file is written under incoming/, synced and renamed into place. So a reader needs no lock, and a crash leaves either
the old state or the new.
"""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from graphmill.errors import StoreError, StoreFullError
from graphmill.store.backend import DIGEST, Backend, NeededBlobs, Snapshot, format_file, format_version
from graphmill.store.failures import DamagedRecordError, bad_blob, disk_error, explained
from graphmill.store.records import Record, Version, parse_record
from graphmill.store.uploads import Blob, Upload, file_digest, new_upload, sweep_uploads
from graphmill_engine.hosting import publish, sync_folder

_FOLDERS = ("blobs", "models", "incoming")
_MARK = re.compile(r"[0-9a-f]{64}\.[-0-9.]+\.removed")


class Disk(Backend):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._models = str(folder / "models") + os.sep
        self._lock = FileLock(folder / "lock")  # A thread that holds it may take it again.
        self._cache: dict[str, tuple[tuple[int, ...], Record | None]] = {}
        with explained("open"):
            self._format()

    def require_format(self, version: int) -> None:
        with explained("write"):
            found = self._format()
            for part in _FOLDERS:
                (self._folder / part).mkdir(parents=True, exist_ok=True)
            if found < version:
                with self._locked():
                    if self._format() < version:
                        self._put(self._folder / "format.json", format_file(version))
                        sync_folder(self._folder.parent)

    def new_upload(self) -> AbstractContextManager[Upload]:
        self.require_format(1)
        return new_upload(self._folder / "incoming")

    def sweep(self, needed: NeededBlobs) -> None:
        if (self._folder / "format.json").exists():
            self.require_format(1)
            with self._locked():
                sweep_uploads(self._folder / "incoming")
                self.delete_blobs_except(needed)

    def seen(self, file: str) -> Record | None:
        """This costs one `stat`. On NFS its answer can be some seconds old."""
        try:
            status = os.stat(self._models + file)
        except FileNotFoundError:
            self._cache.pop(file, None)
            return None
        except OSError as error:
            raise disk_error("read", error) from error
        stamp = status.st_mtime_ns, status.st_ino, status.st_size
        cached = self._cache.get(file)
        if cached is None or cached[0] != stamp:
            cached = self._cache[file] = stamp, self._parse(file)
        return cached[1]

    def names_seen(self) -> list[str]:
        return [record.name for _, record in list(self._cache.values()) if record]

    def follow(self) -> list[str]:
        files = self._record_files()
        for file in set(self._cache) - set(files):
            self._cache.pop(file, None)
        return files

    def read(self, file: str) -> Snapshot:
        # NFS answers `stat` from its cache, but asks the server whenever a folder or a file is opened.
        with explained("read"), suppress(FileNotFoundError):
            os.scandir(self._models).close()
        self._cache.pop(file, None)
        return Snapshot(self._parse(file))

    def swap(self, file: str, old: Snapshot, new: Record | None) -> bool:
        with self._locked():
            if self.read(file) != old:
                return False
            try:
                self._write(file, new)
            except StoreFullError:
                if not (old.record and new and (removed := set(old.record.versions) - set(new.versions))):
                    raise
                # An empty file takes no space. Once it is on disk the version has gone, so its blob may make room.
                for version in removed:
                    (self._folder / _mark(file, version)).touch()
                sync_folder(self._folder)
                _stamp(Path(self._models + file))
        return True

    def delete(self, file: str) -> None:
        with self._locked():
            self._write(file, None)

    def keeping(self, digests: Collection[str]) -> AbstractContextManager[None]:
        return self._locked()

    def put_blob(self, blob: Blob) -> None:
        with explained("write"):
            publish(blob.path, self._folder / "blobs" / blob.sha256)

    def has_blob(self, digest: str) -> bool:
        return (self._folder / "blobs" / digest).exists()

    def checked_path(self, digest: str) -> Path:
        path, found = self._folder / "blobs" / digest, None
        with explained("read"), suppress(FileNotFoundError):
            found = file_digest(path)
        if found != digest:
            raise bad_blob(digest, "missing" if found is None else "damaged")
        return path

    def delete_blobs_except(self, needed: NeededBlobs) -> None:
        with self._locked():
            try:
                listed = needed(filter(None, [self.read(file).record for file in self._record_files()]))
                for blob in (self._folder / "blobs").glob("*"):
                    if blob.name not in listed and DIGEST.fullmatch(blob.name):
                        blob.unlink(missing_ok=True)
            finally:
                self._apply_marks()

    def _apply_marks(self) -> None:
        """Write the records without their marked versions. A mark stays while there is no room for that."""
        for mark in self._marks():
            file = mark.partition(".")[0] + ".json"
            with suppress(StoreError):
                self._write(file, self.read(file).record)
                (self._folder / mark).unlink()

    def _marks(self) -> set[str]:
        return {file for file in os.listdir(self._folder) if _MARK.fullmatch(file)}

    def _parse(self, file: str) -> Record | None:
        """The record without its marked versions."""
        try:
            marks = self._marks()  # Before the record, since a mark goes only after that has been written without it.
            record = parse_record(file, Path(self._models + file).read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise disk_error("read", error) from error
        except ValueError:
            raise DamagedRecordError(file) from None
        return record.without([each for each in record.versions if _mark(file, each) in marks]) if marks else record

    def _record_files(self) -> list[str]:
        with explained("read"), suppress(FileNotFoundError):
            return [file for file in os.listdir(self._models) if file.endswith(".json")]
        return []

    def _write(self, file: str, record: Record | None) -> None:
        path = Path(self._models + file)
        if record:
            self._put(path, record.as_json())
        else:
            path.unlink(missing_ok=True)
            sync_folder(path.parent)
        self._cache.pop(file, None)

    def _put(self, target: Path, content: bytes) -> None:
        with explained("write"), new_upload(self._folder / "incoming") as upload:
            upload.write(content)
            _stamp(upload.finish().path)
            publish(upload.path, target)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with explained("write"), self._lock:
            self._format()  # Before every change, since a later release may have taken over a shared store.
            yield

    def _format(self) -> int:
        """The format's version, or 0 for a store that has not been made yet."""
        try:
            return format_version((self._folder / "format.json").read_bytes(), self._folder)
        except FileNotFoundError:
            return 0


def _mark(file: str, version: Version) -> str:
    """It has the time too, since a model that is removed and uploaded again uses the same numbers."""
    return f"{file.removesuffix('json')}{version.number}.{version.created:%Y%m%d%H%M%S%f}.removed"


def _stamp(path: Path) -> None:
    """Readers know a record by its time, and the file system's own clock is too coarse for that."""
    os.utime(path, ns=(time.time_ns(),) * 2)
