"""Reading the files of an uploaded zip or tar archive, one at a time and within the upload limit.

Nothing is extracted under its own name, so a name can reach no file of the server's.
"""

import bz2
import gzip
import io
import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import graphmill_engine as gm
from graphmill.errors import past_limit, valid_unicode
from graphmill_engine.hosting import MOST_FILES, is_litter

Kept = TypeVar("Kept")

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_MOST_INDEX_BYTES = 16 << 20
_LONGEST_NAME = 1024
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)
_UNREADABLE = (NotImplementedError, RecursionError, OverflowError, IndexError)


def is_packed(path: Path) -> bool:
    """Whether the file is an archive, or is compressed."""
    with path.open("rb") as file:
        start = file.read(512)
    return start.startswith(tuple(_DECOMPRESSORS)) or _kind(start) is not None


def unpack(path: Path, most_bytes: int, keep: Callable[[IO[bytes]], Kept]) -> dict[str, Kept] | Kept:
    """Give each of an archive's files to `keep`, and return the results by name, without any top folder.

    For a compressed file that is no archive, there is one result.
    """
    try:
        with _inflating(path) as file:
            kind = _kind(file.read(512))
            file.seek(0)
            metered = _Metered(file, most_bytes)
            if kind is None:
                with metered.reading_content():
                    return keep(metered)  # type: ignore[arg-type]
            entries = Entries(most_bytes)
            members = (_tar_members if kind == "tar" else _zip_members)(metered, entries)
            return without_top_folder({name: keep(member) for name, member in members})
    except (*_DAMAGE, *_UNREADABLE) as error:
        if isinstance(error, gm.GraphmillError):
            raise
        raise gm.ModelError(f"The archive is damaged or cut short: {str(error)[:200]}") from None


class Entries:
    """Checks the names and sizes of a folder's entries, before their content is read."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._names: set[str] = set()
        self._count = self._bytes = 0

    def admit(self, written: str, size: int, kind: Literal["file", "folder", "other"] = "file") -> str | None:
        """The name of a file to keep, or None for an entry to pass over."""
        parts = [part for part in re.split(r"[/\\]", valid_unicode(written)) if part not in ("", ".")]
        name, quoted = "/".join(parts), repr(written[:200])
        if re.match(r"[/\\]|[A-Za-z]:[/\\]", written) or ".." in parts:
            raise gm.ModelError(f"The path {quoted} leaves the model's folder.")
        if kind == "other":
            raise gm.ModelError(
                f"The entry {quoted} is a link or a special file. Put the file itself in the archive, "
                "as `tar --dereference --hard-dereference` does."
            )
        self._count += 1
        self._bytes += size
        if self._count > MOST_FILES:
            raise gm.LimitError(f"A model's folder may have {MOST_FILES:,} entries, but this one has more.")
        if self._bytes > self._most_bytes:
            raise _too_large(self._most_bytes)
        if kind == "folder" or is_litter(name):
            return None
        if size < 0 or not 0 < len(name) <= _LONGEST_NAME:
            raise gm.ModelError(f"The entry {quoted} has an impossible name or size.")
        if name in self._names:
            raise gm.ModelError(f"The file {quoted} comes twice.")
        self._names.add(name)
        return name


def without_top_folder(files: Mapping[str, Kept]) -> dict[str, Kept]:
    """So a model has the same manifest however it was packed."""
    while all("/" in name for name in files) and len({name.partition("/")[0] for name in files}) == 1:
        files = {name.partition("/")[2]: kept for name, kept in files.items()}
    return dict(files)


def _kind(start: bytes) -> Literal["zip", "tar"] | None:
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    try:
        tarfile.TarInfo.frombuf(start, "utf-8", "replace")  # It has a checksum, so no model passes for one.
    except tarfile.TarError:
        return None
    return "tar"


def _inflating(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(8)
    opener: Callable[..., Any] = next((x for magic, x in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    inflated: IO[bytes] = opener(path, "rb")
    return inflated


def _too_large(most_bytes: int) -> gm.LimitError:
    return past_limit("max_upload_size", f"The files, unpacked, are over {most_bytes:,} bytes.")


class _Metered:
    """The archive's bytes. The libraries keep its headers in memory, so they may read only a few megabytes of those."""

    def __init__(self, file: IO[bytes], most_bytes: int) -> None:
        self._file = file
        self._most_bytes = most_bytes
        self._index_bytes = 0
        self._in_content = False
        self.tell, self.seekable = file.tell, file.seekable

    @contextmanager
    def reading_content(self) -> Iterator[None]:
        self._in_content = True
        yield
        self._in_content = False

    def read(self, size: int = -1) -> bytes:
        if self._in_content:
            data = self._file.read(size)
        else:
            left = _MOST_INDEX_BYTES - self._index_bytes
            data = self._file.read(size if 0 <= size <= left else left + 1)
            self._index_bytes += len(data)
            if self._index_bytes > _MOST_INDEX_BYTES:
                raise gm.LimitError(f"The archive's headers take over {_MOST_INDEX_BYTES:,} bytes.")
        if self.tell() > self._most_bytes + self._index_bytes:
            raise _too_large(self._most_bytes)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:  # By reading, since a compressed file would inflate to its end unseen.
            with self.reading_content():
                while not isinstance(self._file, io.BufferedReader) and self.read(1 << 20):
                    pass
        elif offset > self._most_bytes + _MOST_INDEX_BYTES:
            raise _too_large(self._most_bytes)
        return self._file.seek(offset, whence)


def _tar_members(file: _Metered, entries: Entries) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:  # type: ignore[call-overload]
        for member in archive:
            kind: Any = "file" if member.isreg() else "folder" if member.isdir() else "other"
            if name := entries.admit(member.name, member.size, kind):
                with file.reading_content(), archive.extractfile(member) as content:
                    yield name, content
    file.read()  # A compressed stream's checksum is at its very end.


def _zip_members(file: _Metered, entries: Entries) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(file) as archive:
        named = {}
        for member in archive.infolist():
            is_special = stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR)
            kind: Any = "other" if is_special else "folder" if member.filename.endswith(("/", "\\")) else "file"
            if name := entries.admit(member.filename, member.file_size, kind):
                named[name] = member
        # In the order in which they lie, since going back in a compressed stream starts it again.
        for name, member in sorted(named.items(), key=lambda pair: pair[1].header_offset):
            # zipfile inflates the other methods without a bound on memory.
            if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise gm.ModelError(f"The zip entry {name[:200]!r} is encrypted, or is compressed but not by deflate.")
            with file.reading_content(), archive.open(member) as content:
                yield name, content
