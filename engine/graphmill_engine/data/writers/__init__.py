"""`write`: from a writer's configuration to files.

A writer is a function that puts Blocks into StagedFiles, and WRITERS says which module has each.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from graphmill_engine.data.blocks import Block, Record, gather
from graphmill_engine.data.cntk_names import resolve_type
from graphmill_engine.data.config import Config
from graphmill_engine.data.writers import binary, speech, text
from graphmill_engine.data.writers.staging import StagedFiles
from graphmill_engine.errors import DataError, listing
from graphmill_engine.sparse import Sparse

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


def write_blocks(writer: Writer, blocks: Iterator[Block], root: Path) -> None:
    config = Config({"file": writer} if isinstance(writer, str | os.PathLike) else writer, "a writer")
    named = config.find("type", str) or _EXTENSIONS.get(PurePath(config.path("file")).suffix.lower())
    if named is None:
        raise DataError(f"{config.path('file')}: give the writer's 'type', or end the name in {listing(_EXTENSIONS)}.")
    kind = resolve_type(named, WRITERS, "writer")
    # CNTK's Kaldi writer replaces large values, so that is kept for those who ask for it by CNTK's name.
    options = {"overflow_value": CNTK_KALDI_OVERFLOW} if kind == "kaldi" != named.lower() else {}
    options |= {name: value for name, value in config.options.items() if name != "type"}
    with StagedFiles(root) as output:
        WRITERS[kind](blocks, Config(options, f"the {kind} writer"), output)


def write(writer: Writer, sequences: Iterable[Mapping[str, Any]], root: str | os.PathLike[str] = ".") -> None:
    """Write sequences, each a map from a stream's name to its steps. Those from `read` keep their keys."""

    def records() -> Iterator[Record]:
        layout = None
        for position, sequence in enumerate(sequences):
            streams = {name: s if isinstance(s, Sparse) else np.asarray(s) for name, s in sequence.items()}
            found = {name: (isinstance(rows, Sparse), rows.shape[1:]) for name, rows in streams.items()}
            if not streams or any(not rows.shape or rows.dtype.kind not in "biuf" for rows in streams.values()):
                raise DataError(f"Sequence {position}: expected streams that are arrays of numbers, with steps first.")
            if found != (layout := layout or found):
                raise DataError(f"Sequence {position}: its streams or their shapes differ from the first sequence's.")
            yield getattr(sequences, "key", None) or str(position), streams

    write_blocks(writer, gather(records()), Path(root))
