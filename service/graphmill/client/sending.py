"""A file or a folder as the body of an upload, a megabyte at a time. A folder goes as a tar archive."""

import tarfile
from collections.abc import Iterator
from pathlib import Path

from graphmill_engine.hosting import Folder


def length(path: Path) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.stat().st_size for part in _parts(path))


def chunks(path: Path) -> Iterator[bytes]:
    """None of them is empty."""
    for part in _parts(path):
        if isinstance(part, Path):
            with part.open("rb") as file:
                while chunk := file.read(1 << 20):
                    yield chunk
        elif part:
            yield part


def _parts(path: Path) -> Iterator[bytes | Path]:
    """A link to a file goes as that file, since the folders in Hugging Face's cache hold nothing but links."""
    if not path.is_dir():
        yield path
        return
    for name, file in Folder(path).listed().items():
        header = tarfile.TarInfo(name)
        header.size = file.stat().st_size
        yield from (header.tobuf(tarfile.PAX_FORMAT), file, bytes(-header.size % tarfile.BLOCKSIZE))
    yield bytes(2 * tarfile.BLOCKSIZE)
