"""The work that depends only on sizes and sequence lengths: their checks, and the order in which rows are visited.

It takes a dozen small steps on the host, which is much beside one short sequence. But short batches come again and
again, so their results are kept.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from graphmill_engine.compiler.plan import REMEMBERED_SIZES, Plan, Run, Step, StepInfo, holds_a_size
from graphmill_engine.core.calls import HOST, RESULT
from graphmill_engine.core.node import PLACEHOLDER, Array, Node
from graphmill_engine.core.walk import in_order
from graphmill_engine.support.caching import Recent

_MOST_KEPT_BYTES = 16 << 10


def work_on_lengths(order: Sequence[Node], needs: Callable[[Node], Sequence[Node]]) -> set[Node]:
    """The host calls and scalars that follow from integer scalars and vectors alone, with what they need.

    It is empty if that is only arithmetic on sizes, which every plan remembers by itself.
    """
    settled: set[Node] = set()
    for node in order:
        is_bookkeeping = node.op is HOST or (node.dtype.kind in "ib" and node.rank <= 1)
        if is_bookkeeping and all(need in settled for need in needs(node)):
            settled.add(node)
    ends = [node for node in order if node in settled and (holds_a_size(node) or node.op is RESULT)]
    found = in_order(ends, needs=needs)
    return set() if all(holds_a_size(node) or not node.needs for node in found) else set(found)


class RememberedSteps(Step):
    """Some steps as one, which is skipped when it has seen the same few numbers before."""

    keeps_buffers = True

    def __init__(self, steps: Sequence[Step], writes: Sequence[Node]) -> None:
        read = dict.fromkeys(node for step in steps for node in step.reads)
        self.reads, self.writes = tuple(node for node in read if node.op is PLACEHOLDER), tuple(writes)
        constants = {node: node.value for node in read if node.is_constant}
        self._plan = Plan(self.reads, writes, constants, steps, copy=None)
        self._known: Recent[Hashable, Sequence[Array]] = Recent(REMEMBERED_SIZES)

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        if run.timings is not None or (results := self.recall(*values)) is None:
            results = self._plan.run(values, run)
            if _bytes_in(values) + _bytes_in(results) <= _MOST_KEPT_BYTES:
                results = self._known.remember(_key(values), list(map(_copy, results)))
        return results

    def recall(self, *values: Array) -> Sequence[Array] | None:
        return self._known.get(_key(values)) if _bytes_in(values) <= _MOST_KEPT_BYTES else None

    def explain(self) -> list[StepInfo]:
        return self._plan.explain()

    def trim(self, most: int) -> int:
        return self._plan.trim(most)

    @property
    def held_bytes(self) -> int:
        return self._plan.held_bytes + sum(map(_bytes_in, list(self._known.values())))


def _key(values: Sequence[Array]) -> Hashable:
    return tuple([value if type(value) is int else value.tobytes() for value in values])


def _copy(value: Array) -> Array:
    """What is kept must not be the caller's own array, which may change. A host call's list may hold one."""
    return [np.array(part) for part in value] if type(value) is list else np.array(value)


def _bytes_in(values: Sequence[Array]) -> int:
    return sum(
        [0 if type(value) is int else _bytes_in(value) if type(value) is list else value.nbytes for value in values]
    )
