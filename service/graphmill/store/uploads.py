"""Files on their way into a store. They wait in a local folder, where a crash can leave them but never half a blob."""

import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from graphmill.store.failures import explained
from graphmill.store.records import Version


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
        self.version: Version | None = None
        """What it becomes. This is set before any record shows that version."""
        self._file = file

    @property
    def body(self) -> Blob:
        """What has been given to `write`."""
        return Blob(self.path, self.hash.hexdigest(), self.size)

    def keep(self, source: IO[bytes]) -> Blob:
        """Copy a further file into the upload. An error in reading it is the caller's to explain."""
        with explained("write"):
            self.path.with_suffix(".files").mkdir(exist_ok=True)
            path = self.path.with_suffix(".files") / uuid.uuid4().hex
            file = path.open("xb")
        copy = Upload(path, file)
        try:
            while piece := source.read(1 << 20):
                copy.write(piece)
            copy.finish()
        finally:
            with suppress(OSError):
                file.close()
        return self.kept.setdefault(copy.body.sha256, copy.body)

    def keep_bytes(self, content: bytes) -> Blob:
        return self.keep(io.BytesIO(content))

    def write(self, data: bytes | bytearray | memoryview) -> None:
        with explained("write"):
            self._file.write(data)
            self._file.flush()
        self.hash.update(data)
        self.size += len(data)

    def finish(self) -> Blob:
        """Sync and close the body. That is the slow part of storing it, so it comes before the store is locked."""
        with explained("write"):
            os.fsync(self._file.fileno())
            self._file.close()
        return self.body


@contextmanager
def new_upload(folder: Path) -> Iterator[Upload]:
    """A new file in the folder. It disappears, unless it has been moved away."""
    # The lock tells `sweep_uploads` in another process that this file's writer is alive.
    path = folder / f"{uuid.uuid4().hex}.part"
    lock = FileLock(path.with_suffix(".lock"), thread_local=False)
    file = None
    try:
        with explained("write"):
            folder.mkdir(parents=True, exist_ok=True)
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


def sweep_uploads(folder: Path) -> None:
    """Delete the files whose writers have died."""
    for stem in {path.with_suffix("") for path in folder.glob("*")}:
        with suppress(Timeout), FileLock(stem.with_suffix(".lock"), timeout=0):
            stem.with_suffix(".part").unlink(missing_ok=True)
            shutil.rmtree(stem.with_suffix(".files"), ignore_errors=True)
            with suppress(OSError):
                stem.with_suffix(".lock").unlink()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
