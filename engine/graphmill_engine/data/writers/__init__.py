"""`write`: from a writer's configuration to files.

A writer is a function that puts Blocks into StagedFiles, and WRITERS says which module has each.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.core.values import concatenated
from graphmill_engine.data.blocks import Block, Record, Rows, gather, width
from graphmill_engine.data.cntk_names import resolve_type
from graphmill_engine.data.config import Config
from graphmill_engine.data.writers import binary, speech, text
from graphmill_engine.data.writers.staging import StagedFiles
from graphmill_engine.support.errors import DataError, listing

Writer = Mapping[str, Any] | str | os.PathLike[str]
"""A configuration, or a path that stands for `{"file": path}`."""

WRITERS: dict[str, Callable[[Iterator[Block], Config, StagedFiles], None]] = {
    "ctf": text.write_ctf,
    "csv": text.write_csv,
    "jsonl": text.write_json_lines,
    "npz": binary.write_npz,
    "htk": speech.write_htk,
    "kaldi": speech.write_kaldi,
    "lmsequence": text.write_words,
    "lusequence": text.write_words,
    "binary": binary.write_sections,
}
_EXTENSIONS = {".ctf": "ctf", ".csv": "csv", ".jsonl": "jsonl", ".npz": "npz", ".scp": "htk", ".ark": "kaldi"}
CNTK_KALDI_OVERFLOW = 50.0


def write_blocks(writer: Writer, blocks: Iterator[Block], root: Path, being_read: Collection[Path] = ()) -> None:
    config = Config({"file": writer} if isinstance(writer, str | os.PathLike) else writer, "a writer")
    named = config.find("type", str) or _EXTENSIONS.get(PurePath(config.path("file")).suffix.lower())
    if named is None:
        raise DataError(f"{config.path('file')}: give the writer's 'type', or end the name in {listing(_EXTENSIONS)}.")
    kind = resolve_type(named, WRITERS, "writer")
    # CNTK's Kaldi writer replaces large values, so that is kept for those who ask for it by CNTK's name.
    options = {"overflow_value": CNTK_KALDI_OVERFLOW} if kind == "kaldi" and named.lower() != kind else {}
    options |= {name: value for name, value in config.options.items() if name != "type"}
    with StagedFiles(root, being_read) as output:
        blocks = blocks if kind in ("csv", "jsonl") else map(_without_strings, blocks)
        WRITERS[kind](blocks, Config(options, f"the {kind} writer"), output)


def _without_strings(block: Block) -> Block:
    for name, column in block.columns.items():
        if column.rows.dtype.hasobject:
            raise DataError(f"{name!r} holds strings, which only .csv and .jsonl files can keep.")
    return block


def _streams(sequence: Any, position: int) -> dict[str, Rows]:
    """Copies, since sequences wait in a block, and the caller may fill the same array again."""
    with suppress(ValueError):  # Ragged lists.
        if isinstance(sequence, Mapping) and sequence and all(isinstance(name, str) for name in sequence):
            streams = {
                name: deepcopy(rows) if isinstance(rows, Sparse) else concatenated([rows])
                for name, rows in sequence.items()
            }
            if all(rows.shape and width(rows) and rows.dtype.kind in "biuf" for rows in streams.values()):
                return streams
    raise DataError(f"Sequence {position}: expected a map from names to arrays of numbers, with the steps first.")


def write(writer: Writer, sequences: Iterable[Mapping[str, Any]], *, root: str | os.PathLike[str] = ".") -> None:
    """Write sequences, each a map from a stream's name to its steps. Those from `read` keep their keys."""

    def records() -> Iterator[Record]:
        layout = None
        for position, sequence in enumerate(sequences):
            streams = _streams(sequence, position)
            found = {name: (isinstance(rows, Sparse), rows.shape[1:]) for name, rows in streams.items()}
            if found != (layout := layout or found):
                raise DataError(f"Sequence {position}: its streams or their shapes differ from the first sequence's.")
            # A CSV file has one header, so every block must have the streams in one order.
            yield getattr(sequences, "key", None) or str(position), {name: streams[name] for name in layout}

    write_blocks(writer, gather(records()), Path(root))
