"""A folder of pictures, or one picture. A picture's key is its path in the folder."""

import os
import posixpath
from collections.abc import Iterator

from graphmill_engine.data.blocks import Block, Record, gather
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.images import IMAGE_OPTIONS, picture_reader
from graphmill_engine.data.readers.source import Source
from graphmill_engine.support.errors import DataError
from graphmill_engine.support.folders import is_litter

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pbm", ".pgm", ".ppm")


def _names(top: str, source: Source) -> Iterator[tuple[str, str]]:
    """Each picture's key and path, in the order of their names."""
    if (folder := source.folder(top)) is None:
        yield posixpath.basename(top), top
        return
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_litter(name))
        for name in sorted(name for name in files if not is_litter(name)):
            source.cancellation.check()
            key = os.path.relpath(os.path.join(parent, name), folder).replace(os.sep, "/")
            if name.lower().endswith(SUFFIXES):
                yield key, posixpath.join(top, key)
            else:
                source.skipped["files that are not named like pictures"] += 1


def read_picture_files(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", *IMAGE_OPTIONS)
    top, read_picture = config.path("file"), picture_reader(config, source)

    def records() -> Iterator[Record]:
        for key, path in _names(top, source):
            try:
                with source.open(path) as file:
                    rows = read_picture(file)
            except (DataError, ValueError) as cause:
                source.reject(path, str(cause).rstrip("."))
            else:
                yield key, {"image": rows}

    return gather(records())
