"""CTF, CSV, JSON Lines, and the words of LMSequence and LUSequence."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill_engine.core.node import STRING
from graphmill_engine.core.sparse import Sparse
from graphmill_engine.core.strings import json_cells, string_array
from graphmill_engine.core.values import with_names_for_non_finite
from graphmill_engine.data.blocks import Array, Block, Rows, width
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.words import vocabulary
from graphmill_engine.data.text import encoded, is_natural
from graphmill_engine.data.writers.staging import StagedFiles
from graphmill_engine.data.writers.values import as_matrix, as_texts, only_output, require_steps
from graphmill_engine.support.errors import DataError, listing


def _word(name: str) -> str:
    return re.sub(r"^#|[\s|]", "_", name) or "_"


def write_ctf(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    """Keys that are whole numbers stay the ids. Others go into a comment, since CNTK takes only numbers."""
    config.allow("file")
    with output.create(config.path("file")) as file:
        previous, keeps_keys = -1, True
        for block in blocks:
            if len({_word(name) for name in block.columns}) < len(block.columns):
                raise DataError(f"The names {listing(block.columns)} are not distinct in CTF, which has no spaces.")
            require_steps(block, config)
            lines = []
            for key, streams in block.records():
                keeps_keys = keeps_keys and is_natural(key) and int(key) != previous
                previous = int(key) if keeps_keys else previous + 1
                comment = "" if keeps_keys else " |# " + " ".join(key.replace("|", "|#").split())
                for fields in itertools.zip_longest(*itertools.starmap(_ctf_fields, streams.items())):
                    lines.append(f"{previous} {' '.join(filter(None, fields))}{comment}\n")
                    comment = ""
            file.write(encoded("".join(lines)))


def _ctf_fields(name: str, rows: Rows) -> list[str]:
    if isinstance(rows, Sparse):
        items = [f"{index}:{value}" for index, value in zip(rows.indices.tolist(), as_texts(rows.values), strict=True)]
        samples = [items[start:stop] for start, stop in itertools.pairwise(rows.starts.tolist())]
    else:
        samples = as_texts(as_matrix(rows))
    field = f"|{_word(name)}"
    return [" ".join([field, *sample]) for sample in samples]


def _inert(text: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula, but not after an apostrophe."""
    return "'" + text if re.match(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]", text) else text


def write_csv(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    """A row for each step, under its sequence's key. A stream with fewer steps leaves its cells empty."""
    config.allow("file")
    with output.create(config.path("file")) as file:
        for index, block in enumerate(blocks):
            require_steps(block, config)
            widths = {name: width(column.rows) for name, column in block.columns.items()}
            text = io.StringIO()
            if not index:
                names = [name if dim == 1 else f"{name}[{at}]" for name, dim in widths.items() for at in range(dim)]
                text.write(",".join(map(_quoted, ["key", *names])) + "\r\n")
            for key, streams in block.records():
                for step in itertools.zip_longest(*(_cells(as_matrix(rows)) for rows in streams.values())):
                    cells = (",".join(cells or [""] * dim) for cells, dim in zip(step, widths.values(), strict=True))
                    text.write(",".join([_quoted(key), *cells]) + "\r\n")
            file.write(encoded(text.getvalue()))


def _cells(matrix: Array) -> list[list[str]]:
    return [list(map(_quoted, row)) for row in plain(matrix)] if matrix.dtype == STRING else as_texts(matrix)


def _quoted(text: str) -> str:
    """Some spreadsheets split at semicolons or tabs, so what follows one must be inert too."""
    text = "".join(map(_inert, re.split(r"(?<=[;\t\r\n])", text)))
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def plain(values: Any) -> Any:
    """Nested lists for JSON, with the shortest numbers that read back, and names for those that JSON lacks."""
    array = np.asarray(values)
    if array.dtype == STRING:
        return string_array(json_cells(array), array.shape).tolist()
    if array.dtype.kind in "biu":
        return array.tolist()
    array = array.astype(str).astype(np.float64) if array.dtype in (np.float16, np.float32) else array.astype(float)
    return array.tolist() if np.isfinite(array).all() else with_names_for_non_finite(array)


def json_lines(block: Block) -> bytes:
    """A line `{"key": ..., "outputs": {name: steps}}` for each sequence."""
    columns = {name: (plain(column.rows), column.starts.tolist()) for name, column in block.columns.items()}
    lines = (
        {"key": key, "outputs": {name: rows[starts[at] : starts[at + 1]] for name, (rows, starts) in columns.items()}}
        for at, key in enumerate(block.keys)
    )
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def write_json_lines(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    config.allow("file")
    with output.create(config.path("file")) as file:
        file.writelines(map(json_lines, blocks))


def write_words(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    """A line for each sequence, with the best word of each step, or the `nbest` best whose score is not 0."""
    config.allow("file", "vocabulary", "wordclass", "nbest")
    listed = config.path("vocabulary", "wordclass")
    words = {index: word for word, index in vocabulary(listed, Source(output.root)).items()}
    best = config.count("nbest") or 1
    with output.create(config.path("file")) as file:
        for _, streams in (record for block in blocks for record in block.records()):
            scores = as_matrix(only_output(streams, config))
            if best == 1:
                chosen = scores.argmax(1)
            else:
                order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :best]
                chosen = order[np.take_along_axis(scores, order, 1) != 0]
            if missing := set(chosen.tolist()) - words.keys():
                raise DataError(f"{listed}: there is no word with the id {min(missing)}.")
            file.write(encoded("".join(words[index] + " " for index in chosen.tolist()) + "\n"))
