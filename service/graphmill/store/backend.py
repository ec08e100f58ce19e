"""What the store needs of the place where it lies. Both kinds of place have this layout:

    format.json            the store's format and its version
    blobs/<sha256>         a model's file or manifest (see `contents.py`), named by its content and never changed
    models/<sha256>.json   the record of one model, named by the hash of its name

Format 2 is format 1 with manifests and with records that have `defaults`. A store takes that number just before its
first of either, since a release that knows only format 1 would delete a manifest's blobs and serve a staged version.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import orjson

from graphmill.errors import StoreError
from graphmill.store.records import Record
from graphmill.store.uploads import Blob, Upload

NEWEST_FORMAT = 2
DIGEST = re.compile(r"[0-9a-f]{64}")
_FORMAT_NAME = "graphmill-store"

NeededBlobs = Callable[[Iterable[Record]], set[str]]


class Snapshot(NamedTuple):
    """A record as it was read, or None where there was none."""

    record: Record | None
    tag: str | None = None
    """Names this state of it, for a back end that cannot compare the records themselves."""


class Backend(ABC):
    """Records are known by their files' names. Every method is safe for threads, and fails with a StoreError."""

    @property
    def lags(self) -> bool:
        """Whether a `follow` now could tell `seen` of more."""
        return False

    @abstractmethod
    def require_format(self, version: int) -> None:
        """Make the store if there is none, and raise its format's number to at least this."""

    @abstractmethod
    def new_upload(self) -> AbstractContextManager[Upload]:
        """A local file. This waits for no network."""

    @abstractmethod
    def sweep(self, needed: NeededBlobs) -> None:
        """Delete what a crashed process left behind."""

    # Records.

    @abstractmethod
    def seen(self, file: str) -> Record | None:
        """The record, cheaply enough for every request. No change may be based on it."""

    @abstractmethod
    def names_seen(self) -> list[str]:
        """The models as of the last look at each."""

    @abstractmethod
    def follow(self) -> list[str]:
        """Look for what others have changed, and give the files of all the records."""

    @abstractmethod
    def read(self, file: str) -> Snapshot:
        """The record as it is now, past every cache."""

    @abstractmethod
    def swap(self, file: str, old: Snapshot, new: Record | None) -> bool:
        """Replace or delete the record, only if it is still `old`.

        False can also mean that it was replaced, but the confirmation was lost.
        """

    @abstractmethod
    def delete(self, file: str) -> None:
        """Delete the record, whatever it holds."""

    # Blobs.

    @abstractmethod
    def keeping(self, digests: Collection[str]) -> AbstractContextManager[None]:
        """During the block nobody deletes these blobs, although no record may list them yet."""

    @abstractmethod
    def put_blob(self, blob: Blob) -> None:
        """Take the file away into the store. It replaces one of the same name, which mends that if it was damaged."""

    @abstractmethod
    def has_blob(self, digest: str) -> bool: ...

    @abstractmethod
    def checked_path(self, digest: str) -> Path:
        """A local file with the blob, once that has been found whole."""

    @abstractmethod
    def delete_blobs_except(self, needed: NeededBlobs) -> None:
        """Delete the blobs that the records as they are now do not need, and that nobody is `keeping`."""


def format_file(version: int) -> bytes:
    return orjson.dumps({"format": _FORMAT_NAME, "version": version}) + b"\n"


def format_version(content: bytes, place: object) -> int:
    """What a format.json says, if this release can work with that."""
    try:
        found = orjson.loads(content)
    except orjson.JSONDecodeError:
        found = None
    version = found.get("version") if isinstance(found, dict) and found.get("format") == _FORMAT_NAME else None
    if type(version) is not int or version < 1:
        raise StoreError(f"{place} is not a model store: its format.json is damaged, or another program's.")
    if version > NEWEST_FORMAT:
        raise StoreError(
            f"The model store {place} has format version {version}, but this release reads only up to "
            f"version {NEWEST_FORMAT}. Upgrade graphmill, or use another store."
        )
    return version
