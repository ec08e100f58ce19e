"""LibSVM text."""

import itertools
from collections.abc import Iterator

import numpy as np

from graphmill_engine.data.blocks import Block, Column, sparse_rows, to_float
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.streams import Classes
from graphmill_engine.data.text import number, pairs


def read_libsvm(config: Config, source: Source) -> Iterator[Block]:
    """Lines of `[label] [qid:n] index:value ... [# comment]`."""
    config.allow("file", "streams", "zero_based", "precision")
    name, dtype, base = config.path("file"), config.dtype(source.hints.dtype), int(not config.get("zero_based", False))
    (features, options), *labels = config.features_and_labels()
    source.textual.update([features, *dict(labels)])
    indexed = Classes(features, options, source)

    def blocks() -> Iterator[Block]:
        stripped = ((at, line.partition("#")[0].split()) for at, line in source.lines(name, main=True))
        lines, labelled = enumerate((at, words) for at, words in stripped if words), None
        while group := list(itertools.islice(lines, 1024)):
            keys, counts, indices, values, targets = [], [], [], [], []
            for position, (line_number, words) in group:
                labelled = ":" not in words[0] if labelled is None else labelled
                try:
                    target = number(words[0]) if labelled else 0.0
                    items = [word for word in words[labelled:] if not word.startswith("qid:")]
                    row_indices, row_values = pairs(items, indexed.limit + base, indexed.advice)
                    if base and 0 in row_indices:
                        raise ValueError("indices start at 1, but one is 0; set 'zero_based' if they start at 0")
                except ValueError as cause:
                    source.reject(f"{name}, line {line_number}", cause)
                    continue
                keys.append(str(position))
                counts.append(len(items))
                targets.append([target])
                indices += row_indices
                values += row_values
            rows = sparse_rows(counts, np.array(indices, np.int64) - base, values, indexed.limit, dtype)
            columns = {features: Column.singles(rows)}
            if labels and labelled:
                columns[labels[0][0]] = Column.singles(to_float(targets, dtype))
            if keys:
                yield Block(keys, columns)

    return indexed.settle(blocks())
