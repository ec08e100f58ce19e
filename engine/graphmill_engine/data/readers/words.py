"""Text of words: LMSequence (a sentence a line) and LUSequence (a step a line)."""

from collections.abc import Iterator, Mapping

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Block, Record, Rows, gather, sparse_rows
from graphmill_engine.data.config import LARGEST_DIMENSION, Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.text import natural, shown
from graphmill_engine.support.errors import DataError


def vocabulary(name: str, source: Source) -> dict[str, int]:
    """Read lines of `id count word class`, or of one word each."""
    words: dict[str, int] = {}
    expected = None
    for line_number, line in source.lines(name):
        columns = line.split()
        expected = expected or (1 if len(columns) == 1 else 4)
        try:
            if len(columns) != expected:
                raise ValueError(f"expected {'id count word class' if expected == 4 else 'one word'}: {shown(line)}")
            if (word := columns[expected // 2]) in words:
                raise ValueError(f"{shown(word)} is listed twice")
            words[word] = natural(columns[0], "an id", LARGEST_DIMENSION) if expected == 4 else len(words)
        except ValueError as cause:
            raise DataError(f"{name}, line {line_number}: {cause}.") from None
    if not words:
        raise DataError(f"{name}: the vocabulary is empty.")
    return words


def _identify(word: str, ids: Mapping[str, int], unknown: str) -> int:
    if (found := ids.get(word, ids.get(unknown))) is None:
        raise ValueError(f"neither {shown(word)} nor {shown(unknown)} is in the vocabulary")
    return found


def _dim(options: Config, needed: int) -> int:
    if (dim := options.count("dim") or needed) < needed:
        raise options.wrong("dim", f"at least {needed}, to hold the vocabulary")
    return dim


def read_lm_sequence(config: Config, source: Source) -> Iterator[Block]:
    config.allow("file", "vocabulary", "wordclass", "unk", "begin", "end", "label_type", "streams", "precision")
    name, ids = config.path("file"), vocabulary(config.path("vocabulary", "wordclass"), source)
    streams = [(key, _dim(options, max(ids.values()) + 1)) for key, options in config.features_and_labels()]
    next_word = config.choice("label_type", ("nextWord", "none"), "nextWord" if streams[1:] else "none") == "nextWord"
    unknown = config.get("unk", "<unk>")

    def records() -> Iterator[Record]:
        for position, (line_number, line) in enumerate(source.lines(name, main=True)):
            if len(words := line.split()) < 3:
                source.skipped[f"lines of {name} with fewer than three words"] += 1
                continue
            try:
                sentence = [_identify(word, ids, unknown) for word in words]
            except ValueError as cause:
                source.reject(f"{name}, line {line_number}", cause)
                continue
            parts = [sentence[:-1], sentence[1:]] if next_word else [sentence]
            yield str(position), {k: Sparse.one_hot(part, dim) for (k, dim), part in zip(streams, parts, strict=False)}

    return gather(records())


def _mapped(name: str, source: Source, ids: Mapping[str, int], unknown: str) -> dict[str, int]:
    """The ids of words by way of a file of `word replacement` lines."""
    mapped = {unknown: ids[unknown]} if unknown in ids else {}
    for line_number, line in source.lines(name):
        try:
            if len(words := line.split()) != 2:
                raise ValueError(f"expected 'word replacement', but got {shown(line)}")
            mapped[words[0]] = _identify(words[1], ids, unknown)
        except ValueError as cause:
            raise DataError(f"{name}, line {line_number}: {cause}.") from None
    return mapped


def _steps(name: str, source: Source, end: str, least: int) -> Iterator[list[tuple[int, list[str]]]]:
    """The numbered, split lines of each sequence. Unlike CNTK, this keeps a last line that has no line feed."""
    steps: list[tuple[int, list[str]]] = []
    for line_number, line in source.lines(name, main=True, blank=True):
        words = line.split()
        if len(words) >= least:
            steps.append((line_number, words))
        elif words:
            source.skipped[f"lines of {name} with one word"] += 1
        if steps and (not words or (len(words) >= least and end in (words[0], words[-1]))):
            yield steps
            steps = []
    if steps:
        yield steps


def read_lu_sequence(config: Config, source: Source) -> Iterator[Block]:
    config.allow(
        "file", "input_tokens", "output_tokens", "word_map", "unk", "begin", "end", "word_context", "labelled",
        "streams", "precision",
    )  # fmt: skip
    name, unknown, context = config.path("file"), config.get("unk", "<unk>"), config.integers("word_context", [0])
    ids = source.names(config.path("input_tokens"))
    words, labelled = len(ids), config.get("labelled", True)
    if "word_map" in config:
        ids = _mapped(config.path("word_map"), source, ids, unknown)
    (features, options), *others = config.features_and_labels()
    dim = _dim(options, words * len(context))
    labels = source.names(config.path("output_tokens")) if others and labelled and "output_tokens" in config else None
    label_dim = _dim(others[0][1], len(labels)) if labels else 0

    def records() -> Iterator[Record]:
        for position, steps in enumerate(_steps(name, source, config.get("end", "EOS"), 1 + labelled)):
            inputs, classes = [], []
            for line_number, line in steps:
                try:
                    inputs.append(sorted({_identify(word, ids, unknown) for word in (line[:-1] if labelled else line)}))
                    classes += [_identify(line[-1], labels, unknown)] if labels else []
                except ValueError as cause:
                    source.reject(f"{name}, line {line_number}", cause)
                    break
            else:
                source.reserve(64 * len(context) * sum(map(len, inputs)), f"{name}, line {steps[0][0]}")
                rows: dict[str, Rows] = {features: _in_context(inputs, context, dim)}
                if labels:
                    rows[others[0][0]] = Sparse.one_hot(classes, label_dim)
                yield str(position), rows

    return gather(records())


def _in_context(inputs: list[list[int]], context: list[int], dim: int) -> Sparse:
    """Join the multi-hot vectors at each offset from a step, clamped to the sequence."""
    stride, last = dim // len(context), len(inputs) - 1
    rows = [
        [
            slot * stride + word
            for slot, offset in enumerate(context)
            for word in inputs[min(max(step + offset, 0), last)]
        ]
        for step in range(len(inputs))
    ]
    indices = [index for row in rows for index in row]
    return sparse_rows([len(row) for row in rows], indices, np.ones(len(indices)), dim, np.dtype(np.float32))
