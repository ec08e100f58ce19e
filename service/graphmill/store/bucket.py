"""A store in S3. Beside the layout in `backend.py` it has those of `claims.py`.

Records are kept in memory and blobs in a local folder, so evaluating makes no call to S3, and goes on without it.
A deleted record is an object that holds `null`, since not every server can delete on a condition.
"""

import hashlib
import os
import threading
import time
import uuid
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from graphmill.errors import StoreError
from graphmill.store.backend import DIGEST, NEWEST_FORMAT, Backend, NeededBlobs, Snapshot, format_file, format_version
from graphmill.store.claims import DELETING_SECONDS, Claims
from graphmill.store.failures import DamagedRecordError, bad_blob, explained
from graphmill.store.records import Record, parse_record
from graphmill.store.s3 import S3
from graphmill.store.uploads import Blob, Upload, file_digest, new_upload, sweep_uploads

_DELETED = b"null\n"
_BLOBS_IN_ONE_DELETE = 100


class Bucket(Backend):
    def __init__(self, url: str, cache: Path | None) -> None:
        self._s3 = S3(url)
        self._claims = Claims(self._s3)
        caches = cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphmill" / "stores"
        self.cache = caches.absolute() / hashlib.sha256(f"{self._s3.endpoint} {url}".encode()).hexdigest()[:16]
        self._known: dict[str, Snapshot] = {}
        self._damaged: set[str] = set()
        # One is held from a call about a record until its answer is noted, or an old answer could be noted last.
        self._locks = [threading.Lock() for _ in range(16)]
        self._following = threading.Lock()
        self._swaps_work = False
        self._format()
        self._catch_up()

    @property
    def lags(self) -> bool:
        return not self._s3.failure

    def require_format(self, version: int) -> None:
        if not self._swaps_work:
            self._check_swaps()
        # A bucket gets the newest format at once, since no release that needs an older one can read it anyway.
        found, tag = self._format()
        if found < NEWEST_FORMAT and not self._s3.swap("format.json", format_file(NEWEST_FORMAT), tag):
            self._format()  # Another process wrote it first.

    def new_upload(self) -> AbstractContextManager[Upload]:
        return new_upload(self.cache / "incoming")

    def sweep(self, needed: NeededBlobs) -> None:
        with explained("write"):
            sweep_uploads(self.cache / "incoming")
        if self._format()[0]:
            self.delete_blobs_except(needed)

    def seen(self, file: str) -> Record | None:
        if file in self._damaged:
            raise DamagedRecordError(file)
        known = self._known.get(file)
        return known.record if known else None

    def names_seen(self) -> list[str]:
        return [known.record.name for known in list(self._known.values()) if known.record]

    def follow(self) -> list[str]:
        """While S3 is down, what was last seen of it holds, and only one caller at a time waits to find it back."""
        if self._following.acquire(blocking=not self._s3.failure):
            try:
                with suppress(StoreError):
                    if self._catch_up():
                        self._trim_cache()
            finally:
                self._following.release()
        return list(self._known)

    def read(self, file: str) -> Snapshot:
        with self._lock_for(file):
            content, tag = self._s3.get(f"models/{file}") or (_DELETED, None)
            try:
                snapshot = Snapshot(None if content == _DELETED else parse_record(file, content), tag)
            except ValueError:
                self._damaged.add(file)
                self._known[file] = Snapshot(None, tag)
                raise DamagedRecordError(file) from None
            self._note(file, snapshot)
        return snapshot

    def swap(self, file: str, old: Snapshot, new: Record | None) -> bool:
        self.require_format(1)
        with self._lock_for(file):
            if tag := self._s3.swap(f"models/{file}", new.as_json() if new else _DELETED, old.tag):
                self._note(file, Snapshot(new, tag))
        return tag is not None

    def delete(self, file: str) -> None:
        self.require_format(1)
        with self._lock_for(file):
            self._note(file, Snapshot(None, self._s3.put(f"models/{file}", _DELETED)))

    def keeping(self, digests: Collection[str]) -> AbstractContextManager[None]:
        return self._claims.keeping(digests)

    def put_blob(self, blob: Blob) -> None:
        self._s3.upload(f"blobs/{blob.sha256}", blob.path)
        self._cache_blob(blob)

    def has_blob(self, digest: str) -> bool:
        return self._s3.exists(f"blobs/{digest}")

    def checked_path(self, digest: str) -> Path:
        path = self.cache / "blobs" / digest
        with suppress(OSError):
            if file_digest(path) == digest:
                return path
        with self.new_upload() as download:
            if not self._s3.download(f"blobs/{digest}", download.write):
                raise bad_blob(digest, "missing")
            if download.body.sha256 != digest:
                raise bad_blob(digest, "damaged")
            self._cache_blob(download.finish())
        return path

    def delete_blobs_except(self, needed: NeededBlobs) -> None:
        stored = set(filter(DIGEST.fullmatch, self._s3.list("blobs")))
        if unlisted := stored - needed(self._present_records()):
            deadline = time.monotonic() + DELETING_SECONDS
            with self._claims.deleting(unlisted) as unclaimed:
                keys = [f"blobs/{digest}" for digest in unclaimed - needed(self._present_records())]
                while keys and time.monotonic() < deadline:
                    self._s3.delete(keys[:_BLOBS_IN_ONE_DELETE])
                    del keys[:_BLOBS_IN_ONE_DELETE]
        self._trim_cache()

    def _catch_up(self) -> bool:
        """Read the records whose tags are not the known ones, and say whether there were any."""
        known = {file: snapshot.tag for file, snapshot in self._known.copy().items()}
        listed = {file: found.tag for file, found in self._s3.list("models").items() if file.endswith(".json")}
        changed = [file for file in {*known, *listed} if _bare(known.get(file)) != _bare(listed.get(file))]
        for file in changed:
            with suppress(DamagedRecordError):
                self.read(file)
        return bool(changed)

    def _present_records(self) -> list[Record]:
        self._catch_up()
        return [record for file in list(self._known) if (record := self.seen(file))]

    def _note(self, file: str, snapshot: Snapshot) -> None:
        if snapshot.tag:
            self._known[file] = snapshot
        else:
            self._known.pop(file, None)
        self._damaged.discard(file)

    def _lock_for(self, file: str) -> threading.Lock:
        return self._locks[hash(file) % len(self._locks)]

    def _cache_blob(self, blob: Blob) -> None:
        with explained("write"):
            (self.cache / "blobs").mkdir(exist_ok=True)
            blob.path.replace(self.cache / "blobs" / blob.sha256)

    def _trim_cache(self) -> None:
        """Delete the copies of blobs that the bucket no longer has."""
        if copies := list((self.cache / "blobs").glob("*")):
            stored = self._s3.list("blobs")
            for copy in (copy for copy in copies if copy.name not in stored):
                with suppress(OSError):
                    copy.unlink()

    def _format(self) -> tuple[int, str | None]:
        """The format's version and its file's tag. A store that has not been made yet has version 0."""
        found = self._s3.get("format.json")
        return (format_version(found[0], self._s3.url), found[1]) if found else (0, None)

    def _check_swaps(self) -> None:
        """Some servers accept a conditional write and ignore the condition, which would lose uploads."""
        # A key of its own, since some servers make writers of one key wait for each other, for seconds.
        key = f"claims/{uuid.uuid4().hex}.probe"
        self._s3.put(key, b"")
        is_ignored = self._s3.swap(key, b"", None) or self._s3.swap(key, b"", f'"{uuid.uuid4().hex}"')
        with suppress(StoreError):
            self._s3.delete([key])
        if is_ignored:
            raise StoreError("The S3 server ignores If-Match or If-None-Match, without which it cannot hold a store.")
        self._swaps_work = True


def _bare(tag: str | None) -> str | None:
    """Some servers quote a tag in a header but not in a listing."""
    return tag and tag.strip('"')
