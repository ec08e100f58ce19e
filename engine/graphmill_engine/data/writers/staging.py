"""The files of one writer, which all appear at the end or not at all."""

import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from graphmill_engine.support.errors import DataError
from graphmill_engine.support.files import replacing


class StagedFiles(ExitStack):
    """Files are written under temporary names, and renamed only when the `with` block ends without an error.

    The first to be created is renamed last, so an index appears after the files that it lists.
    """

    def __init__(self, root: Path, being_read: Collection[Path] = ()) -> None:
        super().__init__()
        self.root, self._being_read = root, being_read
        self._staged: set[Path] = set()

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
        with _naming(name):
            self._staged.add(path := self._target(name))
            for folder in reversed(path.parents) if make_folder and not path.parent.exists() else ():
                if not folder.exists():
                    folder.mkdir()
                    self.callback(_remove_if_empty, folder)
            self.enter_context(_naming(name))  # The disk may turn out to be full only at the end.
            with self.enter_context(replacing(path)).open("xb") as file:
                yield file


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{name}: the file cannot be written: {error.strerror or error}.") from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
