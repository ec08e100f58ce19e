"""`evaluate`: a model on a whole data set. In the order of the work:

roles     which of the model's inputs are labels, and which node predicts them
binding   which stream feeds each input
planning  what was asked for, checked and made into a recipe
recipe    one batch: its requests, and from their results its outputs and subtotals
losses    each sample's loss and error
totals    reductions that merge exactly across batches
cluster   the same recipe on Dask
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphmill_engine.core.node import STRING
from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Array, Block, Column, batches
from graphmill_engine.data.evaluation.binding import Binding
from graphmill_engine.data.evaluation.cluster import Placement, run_on_cluster
from graphmill_engine.data.evaluation.planning import Arrangement, Task
from graphmill_engine.data.evaluation.recipe import Progress
from graphmill_engine.data.evaluation.roles import Roles
from graphmill_engine.data.readers import Readers, read_blocks
from graphmill_engine.data.readers.source import Hints, Source
from graphmill_engine.data.writers import Writer, write_blocks
from graphmill_engine.data.writers.text import json_lines
from graphmill_engine.formats.loading import load
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.runtime.program import compile
from graphmill_engine.runtime.request import Reduction
from graphmill_engine.support.errors import DataError, InputError
from graphmill_engine.support.limits import Cancellation, Limits
from graphmill_engine.support.options import Options


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a whole data set comes to. The loss and the error rate are means over the labelled samples."""

    sequences: int
    samples: int
    bindings: dict[str, str]
    """The stream that fed each input."""
    reductions: dict[str, Array]
    labels: str | None
    loss_name: str | None
    loss: float | None
    error_rate: float | None
    skipped: dict[str, int]
    """How many records were left out, for each cause."""
    warnings: list[str]


class Evaluation:
    """One pass over a data set. The caller runs the recipe `job` on each of `batches`, and gives `add` the totals."""

    def __init__(self, graph: Graph, readers: Readers, task: Task, source: Source) -> None:
        roles = Roles(graph)
        prediction = graph.find(task.prediction) if task.prediction else roles.prediction()
        shapes = {graph.key(v): roles.shape(v) for v in roles.inputs if v not in roles.predictions and roles.size(v)}
        hints = Hints(
            {key: tuple(size or 0 for size in shape) for key, shape in shapes.items()},
            roles.size(prediction) if prediction else None,
            dtype=_dtype_of_text(graph.inputs),
            # A stream that is not used, such as labels sorted by class, must not fail on a late, large index.
            open_ended=True,
            optional={graph.key(variable): size for variable in roles.optional if (size := roles.size(variable))},
            columns=roles.columns(task.bind),
            labels=task.labels if isinstance(task.labels, str) else None,
            missing=roles.takes_missing_values,
            optional_columns=roles.optional_columns(task.bind),
            takes_files=bool(roles.pictures),
            preparation_unknown=graph.format == "onnx",
        )
        probe = dataclasses.replace(source, hints=hints)
        if not (start := list(itertools.islice(read_blocks(readers, probe), 2))):
            raise _empty(probe)
        self._arrangement = Arrangement(roles, Binding(roles, Block.join(start), probe), task)
        self.source = dataclasses.replace(source, hints=dataclasses.replace(hints, dims=self._arrangement.dims))
        self.main_files = probe.main_files
        self.recipe, self.progress = self._arrangement.recipe, Progress()
        self.batches = batches(map(self._screen, read_blocks(readers, self.source)), self._arrangement.batch_size)

    def _screen(self, block: Block) -> Block:
        """Keep the streams that the recipe uses, and reject the sequences that it cannot take."""
        columns = {name: block.columns[name] for name in self._arrangement.dims}
        faults: dict[int, str] = {}
        first_on_axis: dict[str | None, str] = {}
        for name, column in columns.items():
            for at in np.flatnonzero(column.lengths == 0).tolist():
                faults.setdefault(at, f"it has no sample of the stream {name!r}")
        for feed in self.recipe.feeds:
            if feed.whole:
                self.source.reserve(8 * math.prod(columns[feed.stream].rows.shape), f"The stream {feed.stream!r}")
                continue
            lengths = columns[feed.stream].lengths
            other = first_on_axis.setdefault(feed.axis, feed.stream)
            expected = columns[other].lengths if feed.axis or self.recipe.frames else np.ones_like(lengths)
            for at in np.flatnonzero(lengths != expected).tolist():
                faults.setdefault(at, f"expected {expected[at]} samples of {feed.stream!r}, but got {lengths[at]}")
        for name, count in self._arrangement.classes.items():
            columns[name] = _as_labels(name, columns[name], count, faults)
        for at in sorted(faults):
            self.source.reject(f"Sequence {block.keys[at][:80]!r}", faults[at])
        block = Block(block.keys, columns)
        return block.where(~np.isin(np.arange(len(block)), list(faults))) if faults else block

    def add(self, progress: Progress) -> None:
        self.progress.extend(progress)

    def summary(self) -> Summary:
        if not self.progress.sequences:
            raise _empty(self.source)
        arrangement, source, subtotals = self._arrangement, self.source, self.progress.subtotals
        scores = [float(subtotal.value()) for subtotal in subtotals[arrangement.reduction_count :]]
        cut = self.progress.truncated
        truncation = [f"Texts that were cut to the model's length: {cut:,}."] if cut else []
        return Summary(
            sequences=self.progress.sequences,
            samples=self.progress.samples,
            bindings={feed.key: feed.stream for feed in self.recipe.feeds},
            reductions={subtotal.total.name: subtotal.value() for subtotal in subtotals[: arrangement.reduction_count]},
            labels=arrangement.labels,
            loss_name=arrangement.loss,
            loss=scores[0] if scores else None,
            error_rate=scores[1] if scores[1:] else None,
            skipped=dict(source.skipped),
            warnings=[*arrangement.notes, *source.notes, *truncation, *source.errors],
        )


def _dtype_of_text(inputs: Sequence[Variable]) -> np.dtype[Any]:
    """The float in which readers of text can hold every value of these inputs."""
    inputs = [variable for variable in inputs if variable.dtype != STRING]
    if any(variable.dtype in (np.int64, np.uint64) for variable in inputs):
        return np.dtype(np.longdouble)
    return np.dtype(np.float32 if all(np.can_cast(variable.dtype, np.float32) for variable in inputs) else np.float64)


def _empty(source: Source) -> DataError:
    causes = [f"Left out {cause}: {count}." for cause, count in source.skipped.items()]
    return DataError(" ".join(["The data has no sequences.", *causes, *source.errors[:1]]))


def _as_labels(name: str, column: Column, count: int, faults: dict[int, str]) -> Column:
    """Make class numbers one-hot. Two classes may be -1 and 1, as in LibSVM's files."""
    numbers = np.asarray(column.rows).ravel()
    numbers = np.where(numbers == -1, 0, numbers) if count <= 2 else numbers
    valid = (numbers >= 0) & (numbers < max(count, 2)) & (numbers == np.floor(numbers))
    for row in np.flatnonzero(~valid).tolist():
        cause = f"expected a class from 0 to {max(count, 2) - 1} in the stream {name!r}, but got {numbers[row]:g}"
        faults.setdefault(int(np.searchsorted(column.starts, row, "right")) - 1, cause)
    classes = np.where(valid, numbers, 0).astype(np.int64)
    return Column(Sparse.one_hot(classes, count) if count > 1 else classes[:, None].astype(np.float32), column.lengths)


def evaluate(
    model: Graph | bytes | str | os.PathLike[str] | Mapping[str, Any],
    readers: Readers,
    *,
    root: str | os.PathLike[str] = ".",
    outputs: Sequence[str] | None = None,
    reductions: Sequence[Reduction] = (),
    write: Writer | Callable[[bytes], object] | None = None,
    bind: Mapping[str, str] | None = None,
    labels: str | bool = True,
    prediction: str | None = None,
    loss: str | None = None,
    batch_size: int | None = None,
    max_errors: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    dask: str | None = None,
    options: Options | None = None,
    limits: Limits | None = None,
    cancellation: Cancellation | None = None,
    progress: Callable[[float, int], object] | None = None,
) -> Summary:
    """Evaluate a model on every sequence that `readers` give.

    `outputs`, and the `reductions` that stay within a sequence, go to `write` in input order: a writer, or a function
    that takes JSON Lines. Reductions over the batch axis cover the whole set; one with an empty `of` reduces the
    prediction. `bind` maps inputs to streams. `labels` names the stream to compare with the node `prediction`, or says
    whether to look for one. `dask` is a scheduler's address. `progress` gets the share read and the sequences done.
    """
    limits, cancellation = limits or Limits(), cancellation or Cancellation()
    if dask and isinstance(model, Graph | Mapping):
        raise InputError("Dask's workers load the model themselves, so give its path or its bytes.")
    graph = model if isinstance(model, Graph) else load(model, limits=limits)
    task = Task(
        outputs, reductions, bind or {}, labels, prediction, loss, batch_size, options or Options(), write is not None
    )
    evaluation = Evaluation(graph, readers, task, Source(Path(root), False, max_errors, limits, cancellation))
    recipe, summaries = evaluation.recipe, []

    def results() -> Iterable[tuple[Block, Progress]]:
        if dask and not isinstance(model, Graph | Mapping):
            content = Path(model).read_bytes() if isinstance(model, str | os.PathLike) else bytes(model)
            return run_on_cluster(
                dask, content, Placement(device, threads, limits), recipe, evaluation.batches, cancellation
            )
        program = compile(graph, device, threads, limits=limits)
        return (recipe.run(block, program.evaluate, cancellation) for block in evaluation.batches)

    def blocks() -> Generator[Block, None, None]:
        for block, totals in results():
            evaluation.add(totals)
            if progress:
                progress(evaluation.source.progress(), evaluation.progress.sequences)
            if block.columns:
                yield block
        # Still inside the writer, so that an error here leaves no file.
        summaries.append(evaluation.summary())

    with closing(blocks()) as pending:
        if write is None or callable(write):
            for block in pending:
                write(json_lines(block))  # type: ignore[misc]
        elif recipe.outputs or recipe.reductions:
            write_blocks(write, pending, Path(), evaluation.main_files)
        else:
            raise InputError("There is nothing to write: no output has a value for each sequence.")
    return summaries[0]
