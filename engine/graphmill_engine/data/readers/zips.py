"""Unpacking a zip that came from the network."""

import struct
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO

from graphmill_engine.data.text import shown
from graphmill_engine.support.errors import DataError, LimitError
from graphmill_engine.support.limits import Cancellation

# What the zipfile module raises for damaged, encrypted and exotic archives.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError)
MOST_MEMBERS = 1 << 20
MOST_DEPTH = 64
"""Of folders. Python removes a tree by recursion."""


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Python inflates a deflated member a piece at a time, but the other methods without any bound."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{shown(member.filename)} must be stored or deflated, but has method {member.compress_type}")
    return archive.open(member)


def unpack(content: IO[bytes], folder: Path, most_bytes: int, cancellation: Cancellation) -> list[str]:
    """Write a zip's members into `folder` as plain files, and return their names. A link becomes a file of text."""
    names = []
    try:
        with zipfile.ZipFile(content) as archive:
            members = archive.infolist()
            # A member is never read past its stated size, so the sum is a true bound.
            if (total := sum(member.file_size for member in members)) > most_bytes or len(members) > MOST_MEMBERS:
                raise LimitError(
                    f"The zip unpacks to {total:,} bytes in {len(members):,} files, "
                    f"but the limits are {most_bytes:,} and {MOST_MEMBERS:,}."
                )
            for member in members:
                name = PureWindowsPath(member.filename)
                if name.anchor or ".." in name.parts:
                    raise DataError(f"The path {shown(member.filename)} leads out of the upload.")
                if len(name.parts) > MOST_DEPTH:
                    raise DataError(f"The path {shown(member.filename)} has more than {MOST_DEPTH} parts.")
                if member.filename.endswith(("/", "\\")) or not name.parts or name.parts[0] == "__MACOSX":
                    continue
                target = folder.joinpath(*name.parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with open_member(archive, member) as packed, target.open("xb") as file:
                    cancellation.check()
                    while piece := packed.read(1 << 20):
                        cancellation.check()
                        file.write(piece)
                names.append(name.as_posix())
    except ZIP_ERRORS as error:
        raise DataError(f"The zip cannot be unpacked: {getattr(error, 'strerror', None) or error}.") from None
    return names
