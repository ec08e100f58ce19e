"""From scans to loops with closed bodies.

The sequences are sorted by falling length and their rows regrouped by time, so that step t works on one block of
rows: those of the sequences that are still running. No work is done on padding. Each result is stored for all
steps, which makes a state just an earlier block of its own update.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import enclose, host_call, result
from graphmill_engine.core.indexing import GATHER, gather
from graphmill_engine.core.movement import BROADCAST, RESHAPE, SLICE, broadcast, move_axis, reshape
from graphmill_engine.core.node import (
    INT64,
    SEVERAL,
    Array,
    DType,
    Node,
    Op,
    Size,
    Type,
    made_for,
    map_nodes,
    nodes_in,
    placeholder,
)
from graphmill_engine.core.sequences import SCAN, Recurrence, check_lengths
from graphmill_engine.core.sorting import ascending, inverted
from graphmill_engine.core.walk import in_order, rebuild, substitute, users_of
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import UnsupportedError


def _schedule(lengths: Array, rows: int, reverse: bool) -> tuple[Array, ...]:
    """Each step's first row (then `rows`, repeated), the rows in order of time, and that order's inverse."""
    arrays_of_rows = 2 if len(lengths) == 1 else 5
    reserve((arrays_of_rows * rows + 3 * len(lengths)) * INT64.itemsize, "the order of a recurrence's steps")
    check_lengths(lengths, rows)
    counting = np.arange(rows + 1)
    if len(lengths) == 1:
        order = counting[:rows][::-1].copy() if reverse else counting[:rows]
        return counting, order, order
    steps = counting[:rows] - (lengths.cumsum() - lengths).repeat(lengths)
    starts = np.bincount(steps + 1, minlength=rows + 1).cumsum()
    if reverse:
        steps = (lengths - 1).repeat(lengths) - steps
    inverse = starts[steps]
    inverse += inverted(ascending(-lengths)).repeat(lengths)
    order = np.empty(rows, INT64)
    order[inverse] = counting[:rows]
    return starts, order, inverse


def time_steps(
    boundaries: Array, delays: Sequence[int], by_time: Sequence[Array], stored: Sequence[Array]
) -> Iterator[tuple[int, list[Array], list[Array]]]:
    """Walk through a loop. Each step gives its number of rows, the body's arguments, and where its outputs belong.

    `by_time` are the initial states and then the stepped values. `stored` are the loop's results, updates first.
    """
    initials, blocks, start_of = by_time[: len(delays)], by_time[len(delays) :], boundaries.item
    for step in range(boundaries.searchsorted(boundaries[-1])):
        here, count = slice(start_of(step), start_of(step + 1)), start_of(step + 1) - start_of(step)
        states = [
            update[start_of(step - delay) :][:count] if step >= delay else initial[here]
            for update, initial, delay in zip(stored, initials, delays, strict=False)
        ]
        yield count, [*states, *(block[here] for block in blocks)], [result[here] for result in stored]


def _loop(
    xp: Any,
    boundaries: Array,
    *operands: Array,
    body: Callable[..., Sequence[Array]],
    delays: tuple[int, ...],
    stepped: int,
    widest: int,
    results: tuple[tuple[DType, tuple[int, ...]], ...],
) -> list[Array]:
    by_time, captured = operands[: len(delays) + stepped], operands[len(delays) + stepped :]
    reserve(sum(math.prod(shape) * dtype.itemsize for dtype, shape in results), "the steps of a recurrence")
    stored = [xp.empty(shape, dtype) for dtype, shape in results]
    for count, arguments, places in time_steps(boundaries, delays, by_time, stored):
        for place, value in zip(places, body(np.asarray(count, INT64), *arguments, *captured), strict=True):
            place[...] = value
    return stored


LOOP = Op("recurrence", lambda *operands, **attributes: Type(SEVERAL, ()), _loop)
"""Operands: each step's first row, the initial states, `stepped` values that are cut into steps, the captured ones.

The body takes a step's number of rows (at most `widest`), the states, then the rest. Its first outputs are the updates.
"""


class Closer:
    """Builds the loop for one recurrence."""

    def __init__(self, recurrence: Recurrence, users: Mapping[Node, Sequence[Node]]) -> None:
        self.recurrence, self.users = recurrence, users
        self.rows, self.live = recurrence.packing.rows, sizes.symbol()
        schedule = host_call(_schedule, recurrence.packing.lengths, rows=self.rows, reverse=recurrence.reverse)
        self.starts = result(schedule, 0, INT64, (self.rows + 1,))
        self.order, self.inverse = (result(schedule, index, INT64, (self.rows,)) for index in (1, 2))
        self.stepped: dict[Node, Node] = {}
        """For each of the body's placeholders that is cut into steps, the whole value."""
        self.outer: list[Node] = []
        self.moved_in: set[Node] = set()
        """Nodes that do not depend on a state, but are computed in the body all the same."""
        self.inside = {like: placeholder(like.dtype, self.per_step(like.shape)) for like in recurrence.states}

    def counts_rows(self, size: Size) -> bool:
        return any(self.rows in factors for factors in sizes.terms_of(size))

    def per_step(self, attribute: Any) -> Any:
        """An attribute or shape, with a step's number of rows in place of the total."""

        def convert(size: Node) -> Node:
            factors = [factor for factors in sizes.terms_of(size) for factor in factors]
            self.outer += [factor for factor in factors if factor is not self.rows]
            return substitute([size], {self.rows: self.live}, lambda node: node.op is sizes.POLYNOMIAL)[0]

        return map_nodes(attribute, convert)

    def row_operands(self, node: Node) -> list[Node]:
        """The operands that have rows, if each of the node's rows comes from the same row of those. Else none."""
        moving = [x for x in node.inputs if any(map(self.counts_rows, x.shape))]
        if not all(x.shape[0] is self.rows and not any(map(self.counts_rows, x.shape[1:])) for x in moving):
            return []
        if node.op is RESHAPE:
            by_rows = True
        elif node.op is SLICE:
            by_rows = node["steps"][0] == 1 and node.needs[1:] == (self.rows,)
        elif node.op.elementwise:
            others = [x for x in node.inputs if x not in moving]
            by_rows = all(x.rank == node.rank for x in moving) and all(
                x.rank < node.rank or x.shape[0] == 1 for x in others
            )
        else:
            by_rows = node.op.name in ("matmul", "contract") and moving == [node.inputs[0]] and node.inputs[1].fixed
        return moving if by_rows else []

    def by_time(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes with their rows in order of time.

        What only this loop uses is computed in that order from the start. So an input is moved, and not its wider
        projection.
        """
        order = in_order(nodes, needs=self.row_operands)
        private = set(self.moved_in)
        for node in reversed(order):
            if self.row_operands(node) and all(self.recurrence.holds(x) or x in private for x in self.users[node]):
                private.add(node)
        moved: dict[Node, Node] = {}
        for node in order:
            if node in private:
                moved[node] = rebuild(node, {x: moved[x] for x in self.row_operands(node)})
            else:
                moved[node] = node if self.repeats_over_rows(node) else gather(node, self.order)
        return [moved[node] for node in nodes]

    def repeats_over_rows(self, node: Node) -> bool:
        """Whether it is a broadcast with the same value in every row. Its source may have rows under another size."""
        pairs = zip(reversed(node.inputs[0].shape), reversed(node.shape), strict=False) if node.inputs else ()
        return node.op is BROADCAST and all(own == 1 or not self.counts_rows(size) for own, size in pairs)

    def enter(self, node: Node) -> Node:
        """The body's view of a value from outside: one step's rows of it, or all of it if it has no rows."""
        axes = [axis for axis, size in enumerate(node.shape) if self.counts_rows(size)]
        if not axes:
            self.outer.append(node)
            return node
        if self.repeats_over_rows(node):
            return broadcast(self.enter(node.inputs[0]), self.per_step(node.shape))
        if node.op is SLICE and node.inputs[0].op is not SLICE and axes == [0] and self.row_operands(node):
            # Inside, it is only a view. Outside, it would be a copy.
            self.moved_in.add(node)
            return SLICE(self.operand(node.inputs[0]), **{**node.attributes, "shape": self.per_step(node.shape)})
        front = move_axis(node, axes[0], 0)
        each = sizes.exact_quotient(front.shape[0], self.rows)
        if len(axes) > 1 or each is None:
            raise _mixes_steps(node)
        whole = front if each == 1 else reshape(front, (self.rows, each, *front.shape[1:]))
        block = placeholder(node.dtype, self.per_step(whole.shape))
        self.stepped[block] = whole
        return move_axis(reshape(block, self.per_step(front.shape)), 0, axes[0])

    def operand(self, node: Node) -> Node:
        if node not in self.inside:
            self.inside[node] = self.enter(node)
        return self.inside[node]

    def copy(self, node: Node) -> Node:
        """A node of the body, for one step."""
        if any(self.recurrence.holds(size) for size in nodes_in(node.shape)) or node.op is SCAN:
            raise _mixes_steps(node)
        operands = list(node.inputs)
        along = [*node.attributes.get("axes", ()), *([node["axis"]] if "axis" in node.attributes else [])]
        if node.op is GATHER and not self.recurrence.holds(operands[0]) and node["axis"] == 0:
            self.outer.append(operands[0])
            return gather(operands[0], self.operand(operands[1]))
        if operands[0].shape and any(self.counts_rows(operands[0].shape[axis]) for axis in along):
            raise _mixes_steps(node)
        attributes = {name: self.per_step(value) for name, value in node.attributes.items()}
        with made_for(node.origin):
            return node.op(*map(self.operand, operands), **attributes)

    def step(self, outputs: Sequence[Node]) -> list[Node]:
        """Nodes of the body, for one step."""
        for node in in_order(outputs, self.recurrence.holds):
            if node not in self.inside:
                self.inside[node] = self.copy(node)
        return [self.operand(node) for node in outputs]

    def close(self, wanted: Sequence[Node]) -> list[Node]:
        recurrence = self.recurrence
        outputs = [*recurrence.updates, *(node for node in dict.fromkeys(wanted) if node not in recurrence.updates)]
        inner = self.step(outputs)
        own = [self.live, *(self.inside[like] for like in recurrence.states), *self.stepped]
        body, captured = enclose(own, self.outer, inner)
        loop = LOOP(
            self.starts,
            *self.by_time([*recurrence.initials, *self.stepped.values()]),
            *captured,
            body=body,
            delays=recurrence.delays,
            stepped=len(self.stepped),
            widest=recurrence.packing.batch,
            results=[(node.dtype, node.shape) for node in outputs],
        )
        return [gather(result(loop, outputs.index(node), node.dtype, node.shape), self.inverse) for node in wanted]


def _mixes_steps(node: Node) -> UnsupportedError:
    return UnsupportedError(f"Node {node.origin!r} is inside a recurrence, but needs more than the current step.")


def _reordered(x: Node, order: Node, inverse: Node | None) -> Node:
    """`gather(x, order)`, without moving the rows twice. Between stacked layers they stay in order of time."""
    while x.op is GATHER and x["axis"] == 0 and x.inputs[1].rank == 1:
        x, indices = x.inputs
        if indices is inverse:
            return x
        order, inverse = gather(indices, order), None
    return gather(x, order)


def close_loops(outputs: Sequence[Node]) -> list[Node]:
    """Replace the scans of each recurrence with the results of one loop."""
    order = in_order(outputs)
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in order:
        if node.op is SCAN:
            groups[node.inputs[1:], node["delays"], node["reverse"]].append(node)
    if not groups:
        return list(outputs)
    # Close each loop on its original operands; the rewrite below then swaps in the loops that feed it.
    closed: dict[Node, Node] = {}
    inverses: dict[Node, Node] = {}
    users = users_of(order)
    for scans in groups.values():
        with made_for(scans[0].origin):
            closer = Closer(Recurrence.of(scans[0]), users)
            values = closer.close([scan.inputs[0] for scan in scans])
        inverses[closer.order] = closer.inverse
        closed.update(zip(scans, values, strict=True))
    replaced: dict[Node, Node] = {}
    for node in in_order(outputs, needs=lambda node: (closed[node],) if node in closed else node.needs):
        replaced[node] = replaced[closed[node]] if node in closed else rebuild(node, replaced)
        if node.op is GATHER and node.inputs[1] in inverses:
            with made_for(node.origin):
                x, order_now = (replaced[operand] for operand in node.inputs)
                replaced[node] = _reordered(x, order_now, replaced.get(inverses[node.inputs[1]]))
    return [replaced[output] for output in outputs]
