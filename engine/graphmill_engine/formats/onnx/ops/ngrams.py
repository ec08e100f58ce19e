"""TfIdfVectorizer: counting the n-grams of a vocabulary in rows of tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import minimum
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import FLOAT32, STRING, Array, Node, constant
from graphmill_engine.formats.onnx.registry import one_of, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import ModelError


@dataclass(frozen=True, eq=False)
class Vocabulary:
    columns: dict[int, dict[tuple[Any, ...], int]]
    """By the length of an n-gram and then by its tokens, its column in the result."""
    width: int
    most_skipped: int


@per_sequence
def count_ngrams(rows: Array, *, vocabulary: Vocabulary) -> Array:
    reserve(len(rows) * vocabulary.width * FLOAT32.itemsize, "the counts of n-grams")
    counts = np.zeros((len(rows), vocabulary.width), FLOAT32)
    for row, own in zip(rows, counts, strict=True):
        tokens, found = row.tolist(), Counter[int | None]()
        for length, columns in vocabulary.columns.items():
            widest = min(vocabulary.most_skipped + 1, (len(tokens) - 1) // (length - 1)) if length > 1 else 1
            for step in range(1, widest + 1):
                checkpoint()
                starts = len(tokens) - (length - 1) * step
                ngrams = (tuple(tokens[start : start + length * step : step]) for start in range(starts))
                found.update(map(columns.get, ngrams))
        found.pop(None, None)
        own[np.array(list(found), np.intp)] = list(found.values())
    return counts


@op("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Node,
    *,
    scope: Scope,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Node:
    one_of(("TF", "IDF", "TFIDF"), mode, "mode")
    pool = pool_strings if x.dtype == STRING else pool_int64s
    bounds = [*ngram_counts, len(pool)]
    if not pool or bounds != sorted(bounds) or min(*bounds, *ngram_indexes, max_skip_count) < 0:
        raise ModelError("Expected a pool of the input's type, rising 'ngram_counts' within it, and nothing negative.")
    ngrams = [
        tuple(pool[start : start + length])
        for length in range(1, len(bounds))
        for start in range(bounds[length - 1], bounds[length], length)
    ]
    if len(ngrams) != len(ngram_indexes):
        raise ModelError(f"The pool has {len(ngrams)} n-grams, but 'ngram_indexes' has {len(ngram_indexes)}.")
    columns: dict[int, dict[tuple[Any, ...], int]] = {}
    for ngram, column in zip(ngrams, ngram_indexes, strict=True):
        if min_gram_length <= len(ngram) <= max_gram_length:
            columns.setdefault(len(ngram), {})[ngram] = column
    vocabulary = Vocabulary(columns, max(ngram_indexes) + 1, max_skip_count)
    rows = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    count, _ = rows.shape
    counts = host(count_ngrams, FLOAT32, (count, vocabulary.width), rows, vocabulary=vocabulary)
    counts = minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":  # They are in the pool's order.
        scope.lowering.limits.check("memory", vocabulary.width * FLOAT32.itemsize, "The size in bytes of the weights")
        by_column = np.zeros(vocabulary.width, FLOAT32)
        by_column[list(ngram_indexes)] = weights
        counts = counts * constant(by_column)
    return reshape(counts, (*x.shape[:-1], vocabulary.width))
