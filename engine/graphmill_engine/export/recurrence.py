"""The rule for recurrences: ONNX's LSTM, GRU or RNN where the cell is one of those, and else a Scan.

Either runs on the sequences side by side, padded to the longest, with time on axis 0.
"""

from collections.abc import Sequence

from graphmill_engine.core.elementwise import cast, maximum, minimum, select
from graphmill_engine.core.indexing import GATHER, SCATTER, gather
from graphmill_engine.core.movement import (
    BROADCAST,
    RESHAPE,
    broadcast,
    concatenate,
    expand_axes,
    iota,
    reshape,
    slice_axis,
)
from graphmill_engine.core.node import BOOL, INT32, Node, Shape, Size, as_node, placeholder
from graphmill_engine.core.sequences import SCAN, Packing, Recurrence, per_row
from graphmill_engine.core.walk import in_order
from graphmill_engine.export.bookkeeping import longest
from graphmill_engine.export.cells import Cell, recognise
from graphmill_engine.export.translation import Rules, Translation
from graphmill_engine.export.values import Applied, Body, Parameter, Picked, Port, Value
from graphmill_engine.passes.loops import Closer


def _counting(count: Size) -> Node:
    """Times from 0 on, as a column."""
    return reshape(iota(size=count), (count, 1))


class _Padding:
    """Between packed rows and (steps, batch, ...). With `reverse`, each sequence starts from its last step."""

    def __init__(self, packing: Packing, reverse: bool) -> None:
        self.packing, self.reverse = packing, reverse
        self.longest = longest(packing.lengths)
        self.times = _counting(self.longest)

    def rows_at(self, times: Node) -> Node:
        """A sequence that has ended repeats its end. An empty one borrows a neighbour's row."""
        last = self.packing.lengths - 1
        steps = minimum(times, last)
        rows = self.packing.starts + (last - steps if self.reverse else steps)
        return minimum(maximum(rows, 0), self.packing.rows - 1)

    def padded(self, x: Node) -> Node:
        return gather(x, self.rows_at(self.times))

    def at(self, x: Node, times: Node) -> Node:
        """Some steps of an initial state, which is usually the same in every row."""
        rows = self.rows_at(times)
        if x.op is BROADCAST and (x.inputs[0].rank < x.rank or x.inputs[0].shape[0] == 1):
            return broadcast(x.inputs[0], (*rows.shape, *x.shape[1:]))
        return gather(x, rows)

    def packed(self, onnx: Translation, padded: Value, like: Node, between: Shape = ()) -> Value:
        """The rows of a padded value. `between` are any axes between its steps and its batch."""
        packing, sample = self.packing, like.shape[1:]
        places = (packing.steps_left if self.reverse else packing.steps) * packing.batch + packing.owners
        shape = (self.longest, *between, packing.batch, *sample)
        return onnx.apply(
            "Gather", onnx.reshape(padded, shape, (self.longest * packing.batch, *sample)), places, axis=0
        )


def _is_zero(node: Node) -> bool:
    while node.op in (BROADCAST, RESHAPE):
        node = node.inputs[0]
    return node.is_constant and not node.value.any()


def _as_cell(onnx: Translation, recurrence: Recurrence, cell: Cell) -> tuple[Value, Value]:
    """The hidden state's rows, and an LSTM's last cell state."""
    padding, lengths = _Padding(recurrence.packing, reverse=False), recurrence.packing.lengths
    # These ops are told the lengths, so any row will do for padding.
    rows = select(padding.times < lengths, recurrence.packing.starts + padding.times, 0)
    first = _Padding(recurrence.packing, recurrence.reverse)
    initials = [recurrence.initials[index] for index in cell.states]
    states = [None if _is_zero(initial) else first.at(initial, _counting(1)) for initial in initials]
    weights = {role: onnx.store(array[None], role) for role, array in cell.weights.items()}
    hidden = recurrence.updates[cell.states[0]]
    steps = onnx.apply(
        cell.op,
        gather(cell.source, rows),
        *(weights[role] for role in "WRB"),
        cast(lengths, INT32),
        *states,
        weights.get("P"),
        hidden_size=hidden.shape[1],
        direction="reverse" if recurrence.reverse else "forward",
        outputs=3 if cell.op == "LSTM" else 1,
        **cell.attributes,
    )
    last = (recurrence.packing.batch, hidden.shape[1])
    last_cell = onnx.reshape(Picked(onnx.origin, steps, 2), (1, *last), last)
    return padding.packed(onnx, steps, hidden, between=(1,)), last_cell


def _port(value: Value, like: Node) -> Port:
    return Port(value, like.dtype, tuple(size if isinstance(size, int) else None for size in like.shape))


def _uses_indices(recurrence: Recurrence, wanted: Sequence[Node]) -> bool:
    return any(node.op in (GATHER, SCATTER) for node in in_order([*recurrence.updates, *wanted], recurrence.holds))


def _as_scan(onnx: Translation, recurrence: Recurrence, wanted: Sequence[Node]) -> list[Value]:
    padding, closer = _Padding(recurrence.packing, recurrence.reverse), Closer(recurrence, onnx.users)
    updates, results = closer.step(recurrence.updates), closer.step(wanted)
    states = closer.step(recurrence.states)
    onnx.values[closer.live] = onnx[recurrence.packing.batch]
    sliced = {block: padding.padded(whole) for block, whole in closer.stepped.items()}
    """For each value that the body gets one step of, all its steps. A Scan needs at least one."""
    if not sliced or _uses_indices(recurrence, wanted):
        # A state that ran on past its sequence's end could become an index outside its table, so it stops there.
        goes_on = placeholder(BOOL, (closer.live,))
        sliced[goes_on] = padding.times < recurrence.packing.lengths - 1
        updates = [select(per_row(goes_on, old.rank), new, old) for new, old in zip(updates, states, strict=True)]

    carried: dict[Node, tuple[Node, Node]] = {}
    """For each value that one step hands to the next: its first value, and its next."""
    for state, initial, update, delay in zip(states, recurrence.initials, updates, recurrence.delays, strict=True):
        if delay == 1:
            carried[state] = padding.at(initial, as_node(0)), update
        else:
            queue = placeholder(state.dtype, (delay, *state.shape))
            moved_on = concatenate([slice_axis(queue, 0, 1, delay - 1), expand_axes(update, [0])], 0)
            carried[queue] = padding.at(initial, _counting(delay)), moved_on
            onnx.values[queue] = Parameter(f"{onnx.origin}/states")
            onnx.values[state] = onnx[gather(queue, as_node(0))]
    for node in (*carried, *sliced):
        onnx.values.setdefault(node, Parameter(f"{onnx.origin}/{'state' if node in carried else 'step'}"))

    outputs = [*(following for _, following in carried.values()), *results]
    body = Body([_port(onnx[x], x) for x in (*carried, *sliced)], [_port(onnx[x], x) for x in outputs])
    operands = [onnx[x] for x in (*(first for first, _ in carried.values()), *sliced.values())]
    scan = Applied(onnx.origin, "Scan", operands, {"num_scan_inputs": len(sliced)}, len(outputs), body)
    return [padding.packed(onnx, Picked(onnx.origin, scan, at), x) for at, x in enumerate(wanted, len(carried))]


def _is_final_step(node: Node, recurrence: Recurrence) -> bool:
    """Whether the node picks the step at which each sequence's recurrence ends, as `first` and `last` spell that."""
    starts, lengths, is_last = recurrence.packing.starts, recurrence.packing.lengths, int(not recurrence.reverse)
    spellings = starts + (lengths - 1) * is_last, starts + lengths * is_last + -is_last
    return node.op is GATHER and node["axis"] == 0 and node.inputs[1] in spellings


def _scan(onnx: Translation, node: Node) -> Value:
    """All the scans of one recurrence are translated together, so that it runs once."""
    recurrence = Recurrence.of(node)
    others = [x for x in onnx.users[recurrence.states[0]] if x.op is SCAN and Recurrence.of(x) == recurrence]
    scans = {scan.inputs[0]: scan for scan in (node, *others)}
    onnx.values.update(zip(scans.values(), _as_scan(onnx, recurrence, list(scans)), strict=True))
    if cell := recognise(recurrence):
        hidden, *cell_state = (scans.pop(recurrence.updates[index], None) for index in cell.states)
        # ONNX's LSTM gives its cell state only at the end.
        uses = [onnx.users[scan] for scan in cell_state if scan is not None]
        if not scans and all(users and all(_is_final_step(x, recurrence) for x in users) for users in uses):
            rows, last_cell = _as_cell(onnx, recurrence, cell)
            onnx.values.update({user: last_cell for users in uses for user in users})
            onnx.values.update({} if hidden is None else {hidden: rows})
    return onnx.values[node]


def _rows_of_scan(onnx: Translation, node: Node) -> Value | None:
    """The next layer, or a sequence's last step, is picked straight from the padded steps."""
    rows, indices = node.inputs
    if rows.op is not SCAN or node["axis"] or not isinstance(packed := onnx[rows], Applied) or packed.op != "Gather":
        return None
    padded, places = packed.operands
    return onnx.apply("Gather", padded, onnx.apply("Gather", places, indices, axis=0), axis=0)


RULES: Rules = {"scan": [_scan], "gather": [_rows_of_scan]}
