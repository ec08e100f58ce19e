"""Writing a file so that it appears whole or not at all, even after a crash."""

import os
from pathlib import Path


def publish(finished: Path, target: Path) -> None:
    """Put a file that has been written and closed in the place of `target`, on the same file system."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(finished, target)
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Make the folder's new and removed names last."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
