"""Writing a file so that it appears whole or not at all, even after a crash."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SYNC_ACCESS = os.O_RDONLY if os.name == "posix" else os.O_RDWR


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A new name beside `target`. The file written there takes its place, unless the block raises."""
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        publish(partial, target)
    finally:
        with suppress(OSError):
            partial.unlink()


def publish(finished: Path, target: Path) -> None:
    """Put a file that has been written and closed in the place of `target`, on the same file system."""
    _sync(finished, _SYNC_ACCESS)
    os.replace(finished, target)
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Make the folder's new and removed names last."""
    with suppress(PermissionError):  # Windows opens no folder, and elsewhere one may be writable but not readable.
        _sync(folder, os.O_RDONLY)


def sync_tree(folder: Path) -> None:
    """Make a new folder and all that is in it last."""
    for path in (*folder.rglob("*"), folder):
        if path.is_dir():
            sync_folder(path)
        else:
            _sync(path, _SYNC_ACCESS)


def _sync(path: Path, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
