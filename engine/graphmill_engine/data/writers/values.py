"""The forms in which several writers need their values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill_engine.data.blocks import Array, Block, Rows, width
from graphmill_engine.data.config import Config
from graphmill_engine.support.errors import DataError, listing


def as_matrix(rows: Rows) -> Array:
    return np.asarray(rows).reshape(len(rows), width(rows))


def as_texts(values: Array) -> list[Any]:
    """The shortest text that reads back as the same number."""
    texts: list[Any] = (values.astype(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    return texts


def require_steps(block: Block, config: Config) -> None:
    """For a format in which a sequence with no steps would vanish."""
    if (empty := np.flatnonzero(sum(column.lengths for column in block.columns.values()) == 0)).size:
        key = block.keys[empty[0]]
        raise DataError(f"Sequence {key[:80]!r} has no steps, so {config.owner} cannot keep it. Use .jsonl or .npz.")


def only_output(streams: Mapping[str, Rows], config: Config) -> Rows:
    if len(streams) != 1:
        raise DataError(f"One output can be written by {config.owner}, but there are {listing(streams)}. Choose one.")
    return next(iter(streams.values()))
