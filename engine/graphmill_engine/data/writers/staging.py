"""Files that appear whole or not at all."""

import os
import secrets
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from graphmill_engine.support.errors import DataError


class StagedFiles:
    """Files are written under temporary names, and renamed only when the `with` block ends without an error."""

    def __init__(self, root: Path, being_read: Collection[Path] = ()) -> None:
        self.root, self._being_read = root, being_read
        self._staged: dict[Path, Path] = {}
        self._folders: list[Path] = []

    def __enter__(self) -> "StagedFiles":
        return self

    def _target(self, name: str) -> Path:
        if "\0" in name:
            raise DataError(f"The name {name[:300]!r} has a zero byte.")
        path = (self.root / name).resolve()
        if path in self._staged:
            raise DataError(f"{name}: the file would be written twice.")
        if path in self._being_read:
            raise DataError(f"{name}: the outputs would replace the data. Save them under another name.")
        # Not `exists`, which since Python 3.14 hides errors such as a name that is too long.
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise DataError(f"{name}: output can replace a file, but this is a folder or a device.")
        return path

    @contextmanager
    def create(self, name: str, make_folder: bool = False) -> Iterator[IO[bytes]]:
        try:
            path = self._target(name)
            temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
            for folder in reversed(path.parents) if make_folder and not path.parent.exists() else ():
                if not folder.exists():
                    folder.mkdir()
                    self._folders.append(folder)
            with temporary.open("xb") as file:
                self._staged[path] = temporary
                yield file
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise DataError(f"{name}: the file cannot be written: {error.strerror or error}.") from error

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            # An index is created before the files that it lists, so it appears after them.
            while kind is None and self._staged:
                path = next(reversed(self._staged))
                self._staged[path].replace(path)
                del self._staged[path]
        finally:
            for temporary in self._staged.values():
                temporary.unlink(missing_ok=True)
            for folder in reversed(self._folders):
                with suppress(OSError):
                    folder.rmdir()
