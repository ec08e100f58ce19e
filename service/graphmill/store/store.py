"""The store's rules, which are the same wherever it lies.

A blob never changes, and is stored before the record that lists it. A record changes by compare-and-swap: it is read
afresh, and replaced only if nobody else has replaced it meanwhile. So writers lose none of each other's changes.
"""

import random
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import graphmill_engine as gm
from graphmill.contents import Content, Manifest, blobs_of
from graphmill.errors import StoreError
from graphmill.store.backend import NEWEST_FORMAT, Backend
from graphmill.store.disk import Disk
from graphmill.store.failures import DamagedRecordError, explained
from graphmill.store.records import Record, Version, check_name, record_file, unknown_model
from graphmill.store.uploads import Upload

_MOST_SWAPS = 100


class Store:
    """`place` is a folder, or s3://BUCKET/PREFIX. `cache` is the local folder for a bucket's blobs."""

    def __init__(self, place: Path | str, cache: Path | None = None) -> None:
        self._backend: Backend
        if isinstance(place, Path):
            self.folder = place.absolute()
            self._backend = Disk(self.folder)
        else:
            try:
                from graphmill.store.bucket import Bucket  # obstore is optional.
            except ImportError:
                raise StoreError("A store in S3 needs obstore: pip install 'graphmill[s3]'.") from None
            self._backend = bucket = Bucket(place, cache)
            self.folder = bucket.cache

    @property
    def lags(self) -> bool:
        """Whether `find` may know more after `records`. That is so for a bucket, unless it is out of reach."""
        return self._backend.lags

    def find(self, name: str) -> Record | None:
        """This waits for no network, so every request can afford it."""
        try:
            return self._backend.seen(record_file(name))
        except DamagedRecordError:
            raise DamagedRecordError(record_file(name), name) from None

    def find_afresh(self, name: str) -> Record | None:
        try:
            return self._backend.read(record_file(name)).record
        except DamagedRecordError:
            raise DamagedRecordError(record_file(name), name) from None

    def record(self, name: str) -> Record:
        return self._existing(name, self.find(name))

    def names_seen(self) -> list[str]:
        """The models as of the last look at each, which is good enough for a suggestion."""
        return self._backend.names_seen()

    def records(self) -> list[Record]:
        """The records that can be read. A damaged one does not hide the others."""
        records = []
        for file in self._backend.follow():
            with suppress(StoreError):
                records.append(self._backend.seen(file))
        return [record for record in records if record]

    def checked_path(self, digest: str) -> Path:
        """Where a blob can be read, once it has been found whole."""
        return self._backend.checked_path(digest)

    def content(self, content: Content) -> bytes:
        """Of a model that is one file."""
        with explained("read"):
            return self.checked_path(content.sha256).read_bytes()

    def manifest(self, digest: str) -> Manifest:
        with explained("read"):
            return Manifest.model_validate_json(self.checked_path(digest).read_bytes())

    def upload(self) -> AbstractContextManager[Upload]:
        """A new file, which disappears unless it is given to `add`."""
        return self._backend.new_upload()

    def add(
        self,
        name: str,
        upload: Upload,
        origin: Literal["upload", "file"] = "upload",
        content: Content | None = None,
        *,
        activate: bool = True,
    ) -> Version:
        """Make the model's next version, by default of the upload's body alone. It is durable when this returns.

        Each blob of `content` must be in the upload or in the store. Without `activate` the version is staged.
        """
        check_name(name)
        content = content or Content(sha256=upload.body.sha256, size=upload.size)
        brought = dict(upload.kept)
        if content.sha256 == upload.body.sha256:
            brought[content.sha256] = upload.finish()

        def stored(digest: str) -> str:
            if not self._backend.has_blob(digest):
                raise gm.InputError("A model that this graph calls was removed during the upload. Nothing was stored.")
            return digest

        def read_manifest(digest: str) -> Manifest:
            if digest not in brought:
                return self.manifest(stored(digest))
            with explained("read"):
                return Manifest.model_validate_json(brought[digest].path.read_bytes())

        def with_version(old: Record | None) -> Record:
            if old and upload.version in old.versions:
                return old  # The last swap worked, and only its confirmation was lost.
            number = old.last + 1 if old else 1
            upload.version = version = Version(**dict(content), number=number, created=datetime.now(UTC), origin=origin)
            return old.adding(version, activate) if old else Record.first(name, version, activate)

        needed = blobs_of([content], read_manifest)
        self._backend.require_format(NEWEST_FORMAT if content.manifest else 1)
        try:
            with self._backend.keeping(needed):
                for digest in needed - brought.keys():
                    stored(digest)
                for digest in needed & brought.keys():
                    self._backend.put_blob(brought[digest])
                self._change(name, with_version)
        except gm.GraphmillError:
            self._delete_unlisted_blobs()
            raise
        assert upload.version
        return upload.version

    def announce(self, name: str, version: Version) -> None:
        """List a model whose content is kept elsewhere."""
        self._backend.require_format(1)
        self._change(name, lambda _: Record.first(name, version, activate=True))

    def promote(self, name: str, number: int) -> None:
        """Make a version the default."""
        self._change(name, lambda old: self._existing(name, old).promoting(number))

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        self._change(name, lambda old: self._existing(name, old).model_copy(update={"unloaded": unloaded}))

    def remove(self, name: str, number: int | None = None) -> None:
        """Remove one version, or all. Neither needs free space, and removing all needs no readable record."""
        if number is None:
            with suppress(DamagedRecordError):
                self._existing(name, self.find_afresh(name))
            self._backend.delete(record_file(name))
        else:
            version = self._existing(name, self.find_afresh(name)).version(number)
            self._change(name, lambda old: old.without([version]) if old else None)
        self._delete_unlisted_blobs()

    def sweep(self) -> None:
        """Delete what a crashed process left behind. A store that may only be read is left alone."""
        with suppress(StoreError):
            self._backend.sweep(self._needed_blobs)

    def _change(self, name: str, change: Callable[[Record | None], Record | None]) -> None:
        file = record_file(name)
        for attempt in range(_MOST_SWAPS):
            old = self._backend.read(file)
            if (new := change(old.record)) == old.record:
                return
            if new and new.defaults is not None:
                self._backend.require_format(NEWEST_FORMAT)
            if self._backend.swap(file, old, new):
                return
            time.sleep(random.uniform(0, min(0.01 * attempt, 0.2)))  # So that the losers do not meet again.
        raise StoreError(f"The record of {name!r} changed {_MOST_SWAPS} times during this change. Try again.")

    def _existing(self, name: str, record: Record | None) -> Record:
        if record is None:
            raise unknown_model(name, self.names_seen())
        return record

    def _delete_unlisted_blobs(self) -> None:
        # A record or manifest that cannot be read may list any of them. What is left goes at a later removal or start.
        with suppress(StoreError):
            self._backend.delete_blobs_except(self._needed_blobs)

    def _needed_blobs(self, records: Iterable[Record]) -> set[str]:
        return blobs_of([version for record in records for version in record.versions], self.manifest)
