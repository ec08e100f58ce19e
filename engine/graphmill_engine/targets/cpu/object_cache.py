"""Compiled kernels on disk.

They are executable, so the folder is used only if it is the user's own and closed to others. Each entry starts with
a digest of its name and content; one that does not match is compiled again. Any failure here only costs time.
"""

import hashlib
import os
import stat
from contextlib import suppress
from itertools import count
from pathlib import Path

MOST_BYTES = 128 << 20
_WRITES_BETWEEN_TRIMS = 256
_BLOCK = 4096
_writes = count()


def _folder() -> Path | None:
    """`GRAPHMILL_KERNEL_CACHE` names the folder; set to nothing, it turns the cache off."""
    with suppress(OSError, RuntimeError):
        if (chosen := os.environ.get("GRAPHMILL_KERNEL_CACHE")) == "":
            return None
        folder = Path(
            chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graphmill", "kernels")
        )
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return folder
    return None


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    with suppress(OSError):
        if folder := _folder():
            entry = (folder / f"{name}.kernel").read_bytes()
            if entry[:32] == _digest(name, entry[32:]):
                os.utime(folder / f"{name}.kernel")
                return entry[32:]
    return None


def write(name: str, content: bytes) -> None:
    with suppress(OSError):
        if folder := _folder():
            (folder / f"{name}.kernel").write_bytes(_digest(name, content) + content)  # A torn one fails its digest.
            if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
                trim(folder)


def trim(folder: Path) -> None:
    """Remove the entries that were used longest ago, down to the bound."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(".kernel")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size + -status.st_size % _BLOCK
        if total > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
