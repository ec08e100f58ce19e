"""`read`: from reader configurations to blocks and sequences.

A reader is a function from a Config and a Source to Blocks, and READERS says which module has each. Beside those:

    source            the files, limits and counts that the readers of one data set share
    streams           the names and dimensions of streams
    format_detection  the reader for a file that comes with no `type`
    join              several readers as one, by key
    uploads, zips     a data set that arrives over the network
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graphmill_engine.data.blocks import Block, Record, Rows
from graphmill_engine.data.cntk_names import logger, resolve_type
from graphmill_engine.data.config import FILE_OPTIONS, Config
from graphmill_engine.data.readers import (
    arrays,
    binary,
    ctf,
    htk,
    images,
    kaldi,
    lattices,
    libsvm,
    picture_files,
    tables,
    words,
)
from graphmill_engine.data.readers.format_detection import detect
from graphmill_engine.data.readers.join import join
from graphmill_engine.data.readers.source import Source
from graphmill_engine.support.errors import DataError

Reader = Mapping[str, Any] | str | os.PathLike[str]
Readers = Reader | Sequence[Reader]
"""Each is a configuration, or a path that stands for `{"file": path}`."""

READERS: dict[str, Callable[[Config, Source], Iterator[Block]]] = {
    "ctf": ctf.read_ctf,
    "cbf": binary.read_cbf,
    "htk": htk.read_htk,
    "mlf": htk.read_mlf,
    "lattice": lattices.read_lattices,
    "kaldi": kaldi.read_kaldi,
    "kaldi_labels": kaldi.read_kaldi_labels,
    "uci": tables.read_table,
    "csv": tables.read_table,
    "libsvm": libsvm.read_libsvm,
    "libsvm_binary": binary.read_libsvm_binary,
    "sparse_pc": binary.read_sparse_pc,
    "binary": binary.read_sections,
    "lmsequence": words.read_lm_sequence,
    "lusequence": words.read_lu_sequence,
    "image": images.read_images,
    "base64_image": partial(images.read_images, is_base64=True),
    "pictures": picture_files.read_picture_files,
    "npy": arrays.read_npy,
    "npz": arrays.read_npz,
}
MOST_READERS = 64


def _expand(readers: Readers, source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """The type and the options of each single reader."""
    pending: list[Any] = list(readers) if isinstance(readers, list | tuple) else [readers]
    for _ in range(MOST_READERS):
        if not pending:
            return
        reader = pending.pop(0)
        config = Config({"file": reader} if isinstance(reader, str | os.PathLike) else reader, "a reader")
        named = config.find("type", str)
        options = {name: value for name, value in config.options.items() if name != "type"}
        if named is None:
            options = detect(config.path(*FILE_OPTIONS), source, "state_list" not in config) | options
            named = options.pop("type")
        kind = resolve_type(named, [*READERS, "composite"], "reader")
        if kind == "composite":
            parts = config.allow("type", "readers", "deserializers")
            pending[:0] = parts.find("deserializers", list) or parts.need("readers", list)
        elif named != kind:
            yield from _family(kind, options, source)
        else:
            yield kind, options
    raise DataError(f"At most {MOST_READERS - 1} readers can be joined.")


def _family(kind: str, options: dict[str, Any], source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """One CNTK module can hold several of our readers: the options, or else the file, say which is meant."""
    if kind == "htk" and "mlf" in options and "scp" in options:
        streams = Config(options, "the htk reader").features_and_labels("context")
        features, *labels = ({"streams": {name: stream.options}} for name, stream in streams)
        yield "htk", {k: v for k, v in options.items() if k not in ("mlf", "state_list")} | features
        if labels:
            yield "mlf", {k: v for k, v in options.items() if k != "scp"} | labels[0]
    elif kind in ("htk", "kaldi") and ("mlf" in options or "state_list" in options):
        yield {"htk": "mlf", "kaldi": "kaldi_labels"}[kind], options
    elif kind == "image" and detect(Config(options, "the image reader").path("file"), source)["type"] == "base64_image":
        yield "base64_image", options
    else:
        yield kind, options


def read_blocks(readers: Readers, source: Source) -> Iterator[Block]:
    opened = []
    for kind, options in _expand(readers, source):
        config = Config(options, f"the {kind} reader")
        opened.append((config.path(*FILE_OPTIONS), READERS[kind](config, source)))
    if not opened:
        raise DataError("Expected at least one reader, but the list is empty.")
    return opened[0][1] if len(opened) == 1 else join(opened, source)


class _Reading(Iterator[dict[str, Rows]]):
    """The sequences of a data set, each as a map from a stream's name to its samples."""

    def __init__(self, blocks: Iterator[Block], source: Source) -> None:
        self._source, self._records = source, _records(blocks, source)
        self.key: str | None = None
        """The key of the sequence that came last."""

    @property
    def skipped(self) -> dict[str, int]:
        """How many records have been left out so far, for each cause."""
        return dict(self._source.skipped)

    def __next__(self) -> dict[str, Rows]:
        self.key, streams = next(self._records)
        return dict(streams)


def _records(blocks: Iterator[Block], source: Source) -> Iterator[Record]:
    """Not a method: a cycle would keep the files of an abandoned reading open until the next collection."""
    for block in blocks:
        yield from block.records()
    for message in source.errors:
        logger.warning("%s", message)
    for cause, count in source.skipped.items():
        logger.warning("Left out %s: %d.", cause, count)


def read(readers: Readers, *, root: str | os.PathLike[str] = ".", max_errors: int = 0) -> _Reading:
    """Stream the sequences of a data set, in file order. Several readers are joined by key.

    Paths are relative to `root`. Up to `max_errors` damaged records are left out, logged and counted.
    """
    source = Source(Path(root), max_errors=max_errors)
    return _Reading(read_blocks(readers, source), source)
