"""The forms in which several writers need their values."""

from typing import Any

import numpy as np

from graphmill_engine.data.blocks import Array, Rows, width
from graphmill_engine.data.config import Config
from graphmill_engine.errors import DataError, listing


def as_matrix(rows: Rows) -> Array:
    return np.asarray(rows).reshape(len(rows), width(rows))


def as_texts(values: Array) -> list[Any]:
    """The shortest text that reads back as the same number."""
    texts: list[Any] = (values.astype(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    return texts


def only_output(streams: Any, config: Config) -> Any:
    if len(streams) != 1:
        raise DataError(f"One output can be written by {config.owner}, but there are {listing(streams)}. Choose one.")
    return next(iter(streams.values()))
