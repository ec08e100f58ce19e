"""A data set that arrives as one piece of bytes."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

from graphmill_engine.data.config import FILE_OPTIONS
from graphmill_engine.data.readers.format_detection import main_files
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.zips import ZIP_ERRORS, unpack
from graphmill_engine.support.errors import DataError

LONE_FILE = "data"


def _is_bundle(content: bytes) -> bool:
    """An .npz file is a zip too, but of nothing except arrays."""
    if not content.startswith(b"PK\x03\x04"):
        return False
    try:
        return not all(name.endswith(".npy") for name in zipfile.ZipFile(io.BytesIO(content)).namelist())
    except ZIP_ERRORS as error:
        raise DataError(f"The zip cannot be unpacked: {error}.") from None


def receive(content: bytes, readers: Any, source: Source, most_bytes: int) -> list[Any]:
    """Put the data into the source's folder, and return its readers. A reader that names no file gets the main one."""
    if bundled := _is_bundle(content):
        names = unpack(io.BytesIO(content), source.root, most_bytes, source.cancellation)
    else:
        (source.root / LONE_FILE).write_bytes(content)
    listed = [{}] if readers is None else readers if isinstance(readers, list) else [readers]
    if (
        len(listed) != 1
        or not isinstance(listed[0], Mapping)
        or {*FILE_OPTIONS, "readers", "deserializers"} & {*listed[0]}
    ):
        return listed
    main, *labels = main_files(names, source) if bundled else [LONE_FILE]
    return [{"file": main, **listed[0]}, *labels]
