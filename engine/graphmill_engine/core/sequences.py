"""Packed sequences, and recurrences over them.

A batch of sequences is one array with all their steps as rows, one sequence after another. A recurrence is
written on such whole arrays: `state` nodes stand for delayed values, and `scan` ties each to the node that it
delays. The body is simply every node that depends on a state, so what does not is hoisted by construction, and
passes rewrite bodies like any other graph. Only planning turns a scan into a loop (`passes/loops.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.elementwise import select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import broadcast, iota, reshape
from graphmill_engine.core.node import INT64, STATE, Array, Node, Op, Size, Type
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import InputError


def check_lengths(lengths: Array, rows: int) -> None:
    # Read as unsigned, one bound refuses both negative lengths and those whose sum would overflow.
    if (lengths.size and lengths.view(np.uint64).max() > rows) or lengths.sum() != rows:
        raise InputError(f"The sequence lengths {lengths[:8].tolist()} do not add up to the {rows} steps given.")


def locate_rows(lengths: Array, rows: int) -> tuple[Array, ...]:
    check_lengths(lengths, rows)
    reserve((4 * rows + 2 * len(lengths)) * INT64.itemsize, "the places of the sequences' steps")
    starts = lengths.cumsum() - lengths
    owners = np.arange(len(lengths)).repeat(lengths)
    steps = np.arange(rows) - starts[owners]
    return starts, owners, steps, lengths[owners] - 1 - steps


@dataclass(frozen=True)
class Packing:
    """How rows divide into sequences.

    `rows` is the sum of the `lengths`, as a size of its own (a `symbol`, or see `of`): that is how a recurrence
    tells a value with a row for each step from one that merely has as many rows.
    """

    lengths: Node
    rows: Node

    @classmethod
    def of(cls, lengths: Node, rows: Size) -> "Packing":
        """For computed lengths that add up to `rows`."""
        return cls(lengths, sizes.distinct(rows, lengths))

    @property
    def batch(self) -> Size:
        return self.lengths.shape[0]

    def _located(self, index: int, size: Size) -> Node:
        return result(host_call(locate_rows, self.lengths, rows=self.rows), index, INT64, (size,))

    @property
    def starts(self) -> Node:
        """For each sequence, its first row."""
        return self._located(0, self.batch)

    @property
    def owners(self) -> Node:
        """For each row, its sequence."""
        return self._located(1, self.rows)

    @property
    def steps(self) -> Node:
        """For each row, how many steps of its sequence come before it."""
        return self._located(2, self.rows)

    @property
    def steps_left(self) -> Node:
        """For each row, how many steps of its sequence come after it."""
        return self._located(3, self.rows)


def per_row(vector: Node, rank: int) -> Node:
    """A vector with an element for each row, shaped to broadcast over a value of this rank."""
    return reshape(vector, (*vector.shape, *[1] * (rank - 1)))


def at_edge(packing: Packing, delay: int, reverse: bool) -> Node:
    """The rows that have no step `delay` before them (after them, if `reverse`)."""
    return (packing.steps_left if reverse else packing.steps) < delay


def shift(x: Node, initial: Node, packing: Packing, delay: int, reverse: bool) -> Node:
    """Each row's value from `delay` steps before (after, if `reverse`); `initial`, which broadcasts, at the edge."""
    edge, row = at_edge(packing, delay, reverse), iota(size=packing.rows)
    moved = gather(x, select(edge, row, row + (delay if reverse else -delay)))
    return select(per_row(edge, x.rank), initial, moved)


def state(loop: object, index: int, dtype: Any, shape: Sequence[Size]) -> Node:
    """Delayed value number `index` of the recurrence `loop`, which is any new object. Axis 0 is the rows."""
    return STATE(loop=loop, index=index, dtype=np.dtype(dtype), shape=shape)


@dataclass(frozen=True)
class Recurrence:
    """For each i, `states[i]` is `shift(updates[i], initials[i], packing, delays[i], reverse)`.

    Every node between the states and the updates must treat each row on its own, with the rows on axis 0.
    """

    packing: Packing
    states: tuple[Node, ...]
    initials: tuple[Node, ...]
    updates: tuple[Node, ...]
    delays: tuple[int, ...]
    reverse: bool = False

    @property
    def loop(self) -> object:
        return self.states[0]["loop"]

    def holds(self, node: Node) -> bool:
        """Whether a node is in the body."""
        return self.loop in node.loops

    def value(self, node: Node) -> Node:
        """A node of the body, at every step, for use outside."""
        if not self.holds(node):
            return node
        pairs = zip(self.initials + self.updates, self.states * 2, strict=True)
        whole = [broadcast(value, like.shape) for value, like in pairs]
        attributes = {"loop": self.loop, "rows": self.packing.rows, "delays": self.delays, "reverse": self.reverse}
        return SCAN(node, self.packing.lengths, *self.states, *whole, **attributes)

    @classmethod
    def of(cls, scan: Node) -> "Recurrence":
        """The recurrence that a scan node takes its first operand from."""
        _, lengths, *rest = scan.inputs
        count = len(scan["delays"])
        states, initials, updates = (tuple(rest[start : start + count]) for start in (0, count, 2 * count))
        return cls(Packing(lengths, scan["rows"]), states, initials, updates, scan["delays"], scan["reverse"])


def _infer_scan(output: Node, lengths: Node, *rest: Node, rows: Node, delays: tuple[int, ...], **_: Any) -> Type:
    count = len(delays)
    checks = sizes.require(min(delays) >= 1, "A recurrence needs a delay of at least 1, but has {}.", min(delays))
    for value, like in zip(rest[count:], rest[:count] * 2, strict=True):
        message = f"A recurrence's state is {like.dtype}, but is given {value.dtype}."
        checks += sizes.require(value.dtype == like.dtype, message)
    return Type(output.dtype, output.shape, checks)


def _needs_planning(xp: Any, *operands: Array, **attributes: Any) -> Array:
    raise AssertionError("A scan becomes a loop before it is run.")


SCAN = Op("scan", _infer_scan, _needs_planning)
