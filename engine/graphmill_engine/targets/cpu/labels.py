"""A segment and the look-up of its string labels as one step, so that a classifier's run stays one native call."""

from collections.abc import Sequence
from functools import partial

from graphmill_engine.compiler.plan import Launch, Run, SizeOf, Step, StepInfo, blamed
from graphmill_engine.core.indexing import GATHER, index_error
from graphmill_engine.core.node import STRING, Array, Node

_LONGEST_LABEL = 1024


def _is_label(node: Node) -> bool:
    if node.op is not GATHER or node.dtype != STRING or not node.rank:
        return False
    labels = node.inputs[0]
    return labels.is_constant and labels.rank == 1 and max(map(len, labels.value), default=0) <= _LONGEST_LABEL


def before_labels(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, with its indices in place of each that only picks from a list of strings."""
    return [node.inputs[1] if _is_label(node) else node for node in outputs]


class Labelling(Step):
    """`inner` writes `before_labels(outputs)`, in that order."""

    fresh = keeps_buffers = True

    def __init__(self, inner: Step, outputs: Sequence[Node]) -> None:
        self._inner, self.reads, self.writes = inner, inner.reads, tuple(outputs)
        self._labels = [(at, node.inputs[0].value) for at, node in enumerate(outputs) if _is_label(node)]

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        return self._launch(lambda run, values: list(self._inner(run, *values)), run, values)

    def for_sizes(self, size_of: SizeOf) -> tuple[Launch, Sequence[Node]] | None:
        found = self._inner.for_sizes(size_of)
        return found and (partial(self._launch, found[0]), found[1])

    def _launch(self, launch: Launch, run: Run, values: Sequence[Array]) -> list[Array]:
        results = launch(run, values)
        for position, labels in self._labels:
            indices = results[position]
            try:
                # numpy would count a negative index from the end. `argmin` is several times quicker than `min`.
                if indices.size and indices.item(indices.argmin()) < 0:
                    raise IndexError
                results[position] = labels[indices]
            except IndexError:
                wrong = int(indices[(indices < 0) | (indices >= len(labels))][0])
                raise blamed(index_error(wrong, len(labels)), self.writes[position].origin) from None
        return results

    def explain(self) -> list[StepInfo]:
        origins = (self.writes[position].origin for position, _ in self._labels)
        return [*self._inner.explain(), *(StepInfo("gather", "numpy", (origin,), ("gather",)) for origin in origins)]

    def scratch_bytes(self, size_of: SizeOf) -> int:
        indices = sum(self.kept_bytes(self.writes[position], size_of) for position, _ in self._labels)
        return self._inner.scratch_bytes(size_of) + indices

    def trim(self, most: int) -> int:
        return self._inner.trim(most)

    @property
    def held_bytes(self) -> int:
        return self._inner.held_bytes
