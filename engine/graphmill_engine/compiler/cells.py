"""A recurrent cell as one kernel: the product that makes the gates, and the elementwise work that joins them.

Whichever thread sums some units of every gate can finish those units too. The gates then never leave it, and a step
needs one meeting of the threads, or one launch, rather than three.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphmill_engine.compiler.kernels import Index, Kernel
from graphmill_engine.compiler.products import CONTRACT
from graphmill_engine.core.movement import RESHAPE, SLICE
from graphmill_engine.core.node import FLOAT64, Node, Size, as_size
from graphmill_engine.core.walk import in_order, rewrite, users_of

_MOST_GATES = 4
_MOST_TERMS = 160


def mark_gates(outputs: Sequence[Node]) -> list[Node]:
    """Tell each product of a state and weights how many gates it makes."""
    users = users_of(in_order(outputs))

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not CONTRACT or not node.loops or node.inputs[1].loops:
            return None
        return CONTRACT(*node.inputs, **{**node.attributes, "gates": _count_gates(original, users)})

    return rewrite(outputs, rule)


def _count_gates(product: Node, users: Mapping[Node, Sequence[Node]]) -> int:
    """Into how many equal ranges of columns a recurrence cuts a product, after any elementwise work on the whole."""
    columns = product.shape[-1]
    if not isinstance(columns, int):
        return 1
    cuts: set[tuple[Size, Size]] = set()
    pending, seen = [product], {product}
    while pending:
        for user in users.get(pending.pop(), ()):
            if user.op is SLICE:
                cuts.add((user["starts"][-1], user.shape[-1]))
            elif (user.op.elementwise or user.op is RESHAPE) and user.shape[-1:] == (columns,) and user not in seen:
                seen.add(user)
                pending.append(user)
    gates = len(cuts)
    if not 2 <= gates <= _MOST_GATES or columns % gates:
        return 1
    return gates if cuts == {(gate * columns // gates, columns // gates) for gate in range(gates)} else 1


class Cell(NamedTuple):
    """A kernel, and those that are done with it, which have the axes (row, unit). Most kernels have no followers."""

    first: Kernel
    followers: list[Kernel]

    @property
    def kernels(self) -> list[Kernel]:
        return [self.first, *self.followers]


def gate_position(product: Kernel, gate: int) -> Index:
    """Where the product stores a gate of the point (row, unit)."""
    assert product.anchor is not None
    position = product.store.position
    return Index(as_size(position.offset + gate * (product.outer[-1] // product.anchor["gates"])), position.steps)


def _as_follower(kernel: Kernel, cell: Cell) -> Kernel | None:
    """The kernel over (row, unit), if each of its points needs nothing from the cell but the same point."""
    product, anchor = cell.first, cell.first.anchor
    if anchor is None or anchor.op is not CONTRACT or anchor["gates"] == 1 or len(product.outer) != 2:
        return None
    if kernel.anchor is not None or kernel.inner or kernel.combine or any(t.op == "lookup" for t in kernel.terms):
        return None
    if anchor.dtype != FLOAT64 and any(term.dtype == FLOAT64 for term in kernel.terms):
        return None
    if sum(len(member.terms) for member in (kernel, *cell.followers)) > _MOST_TERMS:
        return None
    rows, units = product.outer[0], as_size(product.outer[1] // anchor["gates"])
    if kernel.outer == (as_size(rows * units),):
        point = Index(0, ((0, units), (1, 1)))
        kernel = kernel.with_indices(lambda index: Index.combination([(point, index.step(0))], index.offset))
        kernel = replace(kernel, outer=(rows, units))
    known = {(product.store.buffer, gate_position(product, gate)) for gate in range(anchor["gates"])}
    known |= {(follower.store.buffer, follower.store.position) for follower in cell.followers}
    written = {buffer for buffer, _ in known}
    inner = [access for access in kernel.reads() if access.buffer in written]
    in_step = all((access.buffer, access.position) in known and not access.guards for access in inner)
    return kernel if in_step and kernel.outer == (rows, units) else None


def join_cells(kernels: Sequence[Kernel]) -> list[Cell]:
    """A loop body's kernels, in their order, with each product of gates followed by all that can follow it."""
    cells: list[Cell] = []
    for kernel in kernels:
        if cells and (follower := _as_follower(kernel, cells[-1])):
            cells[-1].followers.append(follower)
        else:
            cells.append(Cell(kernel, []))
    return cells
