"""The names and dimensions of streams, for the formats that find them in the same way."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Array, Block, Column
from graphmill_engine.data.config import LARGEST_DIMENSION, Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.text import natural
from graphmill_engine.support.errors import DataError, listing, suggestion

GUESSED = " (no 'dim' is configured, so the start of the file set it)"


def field_of(stream: str, options: Config) -> str:
    """The stream's name in the file."""
    return options.get("field", options.get("alias", stream))


def select(config: Config, dims: Mapping[str, int]) -> dict[str, str]:
    """For a file that describes its own streams: the stored name of each stream that is wanted."""
    name, chosen = config.path("file"), {}
    for key, options in config.streams("field", "alias").items():
        field = chosen[key] = field_of(key, options)
        if field not in dims:
            raise DataError(f"{name}: there is no stream {field!r}.{suggestion(field, dims)} It has {listing(dims)}.")
        if options.count("dim") not in (None, dims[field]):
            raise options.wrong("dim", f"{dims[field]}, as in {name}")
    return chosen or {field: field for field in dims}


class Frames:
    """Gives a stream of frames its context, and checks that they keep one width.

    As in CNTK, a dimension that is an odd multiple of the frames' width implies a context of equal sides.
    """

    def __init__(self, config: Config, source: Source) -> None:
        self.name, options = config.only_stream("features", "context")
        self.source, self.dim = source, options.count("dim")
        self.width: int | None = None
        self.context = options.integers("context", []) if "context" in options else None
        if self.context is not None and (len(self.context) != 2 or min(self.context) < 0):
            raise options.wrong("context", "the numbers of frames on the left and on the right")

    def _settle(self, width: int) -> None:
        if self.context is None:
            dims = [self.dim] if self.dim else [math.prod(shape) for shape in self.source.hints.inputs.values()]
            odd = [dim // width for dim in dims if dim % (2 * width) == width and dim // width <= 2001]
            self.context = [min(odd, default=1) // 2] * 2
        if self.dim not in (None, width, width * (sum(self.context) + 1)):
            raise ValueError(f"expected {self.dim} values in each frame, but got {width}")
        self.width = width

    def __call__(self, frames: Array, where: str) -> dict[str, Array]:
        """Raises ValueError for frames of the wrong width."""
        if not frames.size:
            raise ValueError("the utterance has no frames")
        if self.width is None:
            self._settle(frames.shape[1])
        if frames.shape[1] != self.width:
            raise ValueError(f"expected {self.width} values in each frame, but got {frames.shape[1]}")
        left, right = self.context or (0, 0)
        if left or right:
            self.source.reserve((frames.nbytes + 8 * len(frames)) * (left + right + 1), where)
            neighbours = np.arange(len(frames))[:, None] + np.arange(-left, right + 1)
            frames = frames[neighbours.clip(0, len(frames) - 1)].reshape(len(frames), -1)
        return {self.name: frames}


class Classes:
    """The dimension of a stream of labels: from the configuration, a list, the model, or else the labels so far."""

    def __init__(self, name: str, options: Config, source: Source, listed: int | None = None) -> None:
        self.name, self._open_ended = name, source.hints.open_ended
        self.dim = options.count("dim") or listed or source.hints.dims.get(name)
        if listed and self.dim and listed > self.dim:
            raise options.wrong("dim", f"at least {listed}, the length of the list of labels")
        self.limit = self.dim or LARGEST_DIMENSION
        self.advice = ""
        """What to add to the message for an index past the limit."""
        if self.dim is None:
            source.guessed.add(name)

    def parse(self, text: str) -> int:
        """Raises ValueError for what is not one of the classes."""
        return natural(text, f"a class{self.advice}", self.limit)

    def settle(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """With no known dimension, the first block sets it. Until then, rows have the dimension `limit`."""
        for block in blocks:
            column = block.columns[self.name]
            if self.dim is None and not self._open_ended and isinstance(rows := column.rows, Sparse):
                self.dim = self.limit = int(rows.indices.max(initial=0)) + 1
                self.advice = GUESSED
                block.columns[self.name] = Column(
                    Sparse(rows.indices, rows.values, rows.starts, self.dim), column.lengths
                )
            yield block
