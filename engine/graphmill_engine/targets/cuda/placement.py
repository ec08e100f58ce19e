"""Which nodes the host computes, and the rewrites that leave the rest in forms that the card has kernels for."""

from collections.abc import Sequence

from graphmill_engine.compiler.forms import checks_of
from graphmill_engine.compiler.grouping import is_bookkeeping, is_fusable
from graphmill_engine.compiler.plan import holds_a_size
from graphmill_engine.compiler.products import CONTRACT
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import HOST, RESULT
from graphmill_engine.core.elementwise import cast, checked, equal, select
from graphmill_engine.core.indexing import SCATTER, densify, gather, scatter
from graphmill_engine.core.movement import RESHAPE, fold, full, positions, reshape
from graphmill_engine.core.node import BFLOAT16, INT64, SEVERAL, Node, as_node, constant
from graphmill_engine.core.reductions import REDUCE, reduce
from graphmill_engine.core.sizes import REQUIRE
from graphmill_engine.core.walk import rewrite
from graphmill_engine.passes.cleanup import first_of
from graphmill_engine.targets.cuda.c_scalars import C_TYPES


def fits_a_card(node: Node, has_bfloat16: bool) -> bool:
    """bfloat16 values are moved, mapped and multiplied there, but nothing is summed in that type."""
    dtypes = {part.dtype for part in (node, *node.inputs)}
    if BFLOAT16 in dtypes and not (has_bfloat16 and _takes_bfloat16(node)):
        return False
    return all(dtype in C_TYPES or dtype == SEVERAL for dtype in dtypes)


def _takes_bfloat16(node: Node) -> bool:
    if any(0 in part.shape for part in (node, *node.inputs)):  # It has no kernel, and CuPy has few for the type.
        return False
    return is_fusable(node) and node.op not in (REDUCE, SCATTER, densify, fold)


def host_nodes(order: Sequence[Node], has_bfloat16: bool) -> set[Node]:
    """Sizes, host calls, dtypes that a card lacks, and the small integer arrays from which the host's operands follow.

    Those are vectors such as sequence lengths, and the masks that they may be counted from. Computing them on the card
    would mean waiting for it, which also rules out a replay.
    """
    small: set[Node] = set()
    for node in order:
        from_small = node.inputs[0].op is HOST if node.op is RESULT else small.issuperset(node.inputs)
        if node.dtype.kind in "iub" and (node.rank <= 1 or (node.rank == 2 and node.op is not CONTRACT)) and from_small:
            small.add(node)
    found: set[Node] = set()
    for node in reversed(order):
        steers = holds_a_size(node) and node.op is not REQUIRE and node in small
        if node in found or steers or node.op is HOST or is_bookkeeping(node):
            found.update([node, *small.intersection(node.inputs)])
        elif not fits_a_card(node, has_bfloat16) or (node.op is RESULT and node.inputs[0].op is HOST):
            found.add(node)
    return found


def _densify_by_scatter(node: Node) -> Node | None:
    if node.op is not densify:
        return None
    (rows, columns, values), (height, width) = node.inputs, node.shape
    places = cast(rows, INT64) * width + columns  # A sparse value's indices are checked when it is fed.
    return reshape(scatter(full((height * width,), 0, node.dtype), places, values), node.shape)


def _fold_by_gathering(node: Node) -> Node | None:
    """Each element collects from the windows that cover it, so that no two threads write to one place.

    Inside a recurrence this waits until the body has been cut out, and is planned by itself.
    """
    if node.op is not fold or node.loops or 0 in node.inputs[0].shape:
        return None
    x, shape = checked(node.inputs[0], checks=checks_of(node)), (*node.shape, *node["window"])
    places, covered = [positions(shape, axis) for axis in range(x.rank)], constant(True)
    for tap, axis, stride, dilation in zip(
        places[node.rank :], node["axes"], node["strides"], node["dilations"], strict=True
    ):
        start = places[axis] - tap * dilation
        is_window = (start >= 0) & equal(start % stride, 0) & (start // stride < as_node(x.shape[axis]))
        places[axis], covered = select(is_window, start // stride, 0), covered & is_window
    flat = constant(0, INT64)
    for place, size in zip(places, x.shape, strict=True):
        flat = flat * as_node(size) + place
    terms = select(covered, gather(reshape(x, (sizes.product(x.shape),)), flat), 0)
    return reshape(reduce(terms, "sum", range(node.rank, x.rank)), node.shape)


def without_collisions(outputs: Sequence[Node]) -> list[Node]:
    """Adding into one place from many threads would need atomics, whose order varies. `scatter` sorts instead."""
    return rewrite(outputs, first_of([_densify_by_scatter, _fold_by_gathering]))


def with_scalars_on_the_card(outputs: Sequence[Node]) -> list[Node]:
    """An integer scalar counts as a size, which the host would wait for. One that comes from data, such as a zero
    point found as the model runs, is given an axis wherever arithmetic on arrays uses it."""
    with_axis: dict[Node, Node] = {}

    def lifted(x: Node) -> Node:
        return with_axis.get(x, x) if holds_a_size(x) else reshape(x, (1,))

    def rule(node: Node, original: Node) -> Node | None:
        if node.fixed or not (node.op.elementwise or node.op is RESHAPE) or node.op is checked:
            return None
        if holds_a_size(node):
            if any(x in with_axis or not (x.fixed or x.dtype.kind in "ib") for x in node.inputs):
                operands = [lifted(x) for x in node.inputs]
                with_axis[node] = operands[0] if node.op is RESHAPE else node.op(*operands, **node.attributes)
        elif node.shape and any(x in with_axis for x in node.inputs):
            return node.op(*(with_axis.get(x, x) for x in node.inputs), **node.attributes)
        return None

    return rewrite(outputs, rule)
