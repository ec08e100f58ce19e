"""What is done with each batch. A recipe holds no graph, so it can travel to another machine."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.core.values import marked_as_text
from graphmill_engine.data.blocks import Array, Block, Column, Rows, take_rows
from graphmill_engine.data.evaluation.losses import score
from graphmill_engine.data.evaluation.totals import Subtotal, Total
from graphmill_engine.runtime.request import Reduction, Request, Result, Sequences
from graphmill_engine.support.errors import InputError
from graphmill_engine.support.limits import Cancellation
from graphmill_engine.support.options import Options


@dataclass(frozen=True)
class Feed:
    """How a stream becomes an input. `axis` names the input's sequence axis, if it has one."""

    key: str
    stream: str
    shape: tuple[int | None, ...]
    axis: str | None
    whole: bool
    """The input has a free dimension, which takes up the steps of a sequence."""
    from_text: bool
    """The input takes integers, and the stream's floats may have lost digits."""
    has_samples: bool = True
    """False for lattices, whose steps are only bytes."""

    def value(self, column: Column, padded_to: int) -> Any:
        rows = column.rows
        if self.whole:
            known = math.prod(size for size in self.shape if size is not None)
            if (dense := np.asarray(rows)).size % max(known, 1):
                raise InputError(f"Input {self.key!r}: {dense.size} values do not fill the shape {list(self.shape)}.")
            rows = dense.reshape(1, *(-1 if size is None else size for size in self.shape))
        elif len(rows) < padded_to:
            rows = take_rows(rows, np.arange(padded_to).clip(max=len(rows) - 1))
        if None not in self.shape and not (isinstance(rows, Sparse) and self.shape):
            rows = np.asarray(rows).reshape(len(rows), *self.shape)
        if self.from_text and isinstance(rows, Sparse):
            rows = replace(rows, values=marked_as_text(rows.values))
        elif self.from_text:
            rows = marked_as_text(rows)
        return Sequences(rows, column.lengths) if self.axis else rows


@dataclass(frozen=True)
class Tally:
    """A total of the node `of`, or of a score that compares it with another node or with a stream."""

    total: Total
    of: str
    score: str | None = None
    node: str | None = None
    stream: str | None = None
    mask: str | None = None

    @property
    def nodes(self) -> list[str]:
        """Those whose values it needs."""
        return [key for key in (self.of, self.node, self.mask) if key]


@dataclass
class Progress:
    """The totals of some consecutive batches."""

    sequences: int = 0
    samples: int = 0
    subtotals: list[Subtotal] = field(default_factory=list)
    truncated: int = 0
    """The texts that were too long for the model."""

    def extend(self, later: "Progress") -> None:
        for mine, theirs in zip(self.subtotals, later.subtotals, strict=False):
            mine.extend(theirs)
        self.subtotals = self.subtotals or later.subtotals
        self.sequences += later.sequences
        self.samples += later.samples
        self.truncated += later.truncated


@dataclass(frozen=True)
class Recipe:
    """Makes requests of a block, and of their results the block to write and the totals."""

    feeds: list[Feed]
    outputs: dict[str, str]
    """The nodes to write, by the names to write them under."""
    reductions: list[Reduction]
    """Those that stay within a sequence, and so are written like outputs."""
    tallies: list[Tally]
    options: Options
    fixed_batch: int = 0
    """Set if the model takes only batches of this size."""

    @property
    def frames(self) -> bool:
        """Whether the model takes each step as a sample of its own, as acoustic models do."""
        return not any(feed.axis or feed.whole for feed in self.feeds)

    @property
    def _counted(self) -> list[Feed]:
        return [feed for feed in self.feeds if feed.has_samples] or self.feeds

    def requests(self, block: Block, cancellation: Cancellation | None) -> Iterable[Request]:
        """Usually one. A long sequence of frames needs several if the model's batch size is fixed."""
        nodes = [*self.outputs.values(), *(key for tally in self.tallies for key in tally.nodes)]
        parts = [block.columns]
        if self.fixed_batch and self.frames:
            columns = {feed.stream: Column.singles(block.columns[feed.stream].rows) for feed in self.feeds}
            count, step = len(columns[self.feeds[0].stream].rows), self.fixed_batch
            parts = [
                {name: column.slice(start, min(start + step, count)) for name, column in columns.items()}
                for start in range(0, count, step)
            ]
        for part in parts:
            inputs = {feed.key: feed.value(part[feed.stream], self.fixed_batch) for feed in self.feeds}
            outputs = list(dict.fromkeys(nodes))
            yield Request(inputs, outputs, reductions=self.reductions, options=self.options, cancellation=cancellation)

    def collect(self, block: Block, results: list[Result]) -> tuple[Block, Progress]:
        """The outputs and the totals of a batch."""
        steps = np.maximum.reduce([block.columns[feed.stream].lengths for feed in self._counted])
        lengths = steps if self.frames else np.ones(len(block), np.int64)
        nodes = {key: self._column(key, [r.outputs[key] for r in results], lengths) for key in results[0].outputs}
        written = {name: nodes[key] for name, key in self.outputs.items()}
        for name in results[0].reductions:
            written[name] = self._column(name, [result.reductions[name] for result in results], lengths)
        subtotals = []
        for tally in self.tallies:
            column = nodes[tally.of]
            if tally.score:
                labels = nodes[tally.node] if tally.node else block.columns[tally.stream or ""]
                column = Column(score(tally.score, *_paired(block, tally.of, column, labels)), column.lengths)
            subtotals.append(tally.total.of(column, nodes[tally.mask] if tally.mask else None))
        truncated = sum(int(flags.sum()) for result in results for flags in result.truncated.values())
        return Block(block.keys, written), Progress(len(block), int(steps.sum()), subtotals, truncated)

    def run(
        self, block: Block, evaluate: Callable[[Request], Result], cancellation: Cancellation | None = None
    ) -> tuple[Block, Progress]:
        return self.collect(block, [evaluate(request) for request in self.requests(block, cancellation)])

    def _column(self, key: str, values: list[Any], lengths: Array) -> Column:
        if isinstance(values[0], list):
            return Column.of([np.asarray(sequence) for sequence in values[0]])
        count, parts = int(lengths.sum()), [np.asarray(value) for value in values]
        if self.fixed_batch == 1:
            parts = [part if part.shape[:1] == (1,) else part[None] for part in parts]
        if parts[0].shape[:1] != (self.fixed_batch or count,):
            raise InputError(f"Expected {key!r} to have a row for each of {count} samples, but it is {parts[0].shape}.")
        return Column((parts[0] if len(parts) == 1 else np.concatenate(parts))[:count], lengths)


def _paired(block: Block, key: str, predictions: Column, labels: Column) -> tuple[Array, Array]:
    if (differ := np.flatnonzero(predictions.lengths != labels.lengths)).size:
        at = differ[0]
        raise InputError(
            f"Sequence {block.keys[at]!r} has {labels.lengths[at]} labels, but {predictions.lengths[at]} predictions."
        )
    pair: list[Rows] = [predictions.rows, labels.rows]
    if len({math.prod(rows.shape[1:]) for rows in pair}) > 1:
        raise InputError(f"The labels have the shape {pair[1].shape[1:]}, but {key!r} has {pair[0].shape[1:]}.")
    return np.asarray(pair[0]), np.asarray(pair[1])
