"""Which nodes the host computes, and the rewrites that leave the rest in forms that the card has kernels for."""

from collections.abc import Collection, Sequence

from graphmill_engine.compiler.grouping import is_bookkeeping
from graphmill_engine.core.calls import HOST, RESULT
from graphmill_engine.core.elementwise import cast
from graphmill_engine.core.indexing import densify, scatter
from graphmill_engine.core.movement import CONCATENATE, concatenate, full, reshape
from graphmill_engine.core.node import INT64, SEVERAL, Node
from graphmill_engine.core.sizes import REQUIRE
from graphmill_engine.core.walk import rewrite
from graphmill_engine.passes.cleanup import first_of
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.products import as_blas_product, as_pointwise_product, as_tiled_convolution
from graphmill_engine.targets.cuda.steps import is_host_scalar

_MOST_PARTS = 32
"""Each part of a concatenation is a parameter of its kernel, and those are limited."""


def fits_a_card(node: Node) -> bool:
    return all(part.dtype in C_TYPES or part.dtype == SEVERAL for part in (node, *node.inputs))


def host_nodes(order: Sequence[Node]) -> set[Node]:
    """Sizes, host calls, dtypes that a card lacks, and the integer vectors from which the host's operands follow.

    Computing those vectors on the card would mean waiting for it, which also rules out a replay.
    """
    vectors: set[Node] = set()
    for node in order:
        from_vectors = node.inputs[0].op is HOST if node.op is RESULT else vectors.issuperset(node.inputs)
        if node.dtype.kind in "iub" and node.rank <= 1 and from_vectors:
            vectors.add(node)
    found: set[Node] = set()
    for node in reversed(order):
        steers = is_host_scalar(node) and node.op is not REQUIRE and node in vectors
        if node in found or steers or node.op is HOST or is_bookkeeping(node):
            found.update([node, *vectors.intersection(node.inputs)])
        elif not fits_a_card(node) or (node.op is RESULT and node.inputs[0].op is HOST):
            found.add(node)
    return found


def _densify_by_scatter(node: Node) -> Node | None:
    if node.op is not densify:
        return None
    (rows, columns, values), (height, width) = node.inputs, node.shape
    places = cast(rows, INT64) * width + columns  # A sparse value's indices are checked when it is fed.
    return reshape(scatter(full((height * width,), 0, node.dtype), places, values), node.shape)


def _concatenate_in_stages(node: Node) -> Node | None:
    if node.op is not CONCATENATE or len(parts := list(node.inputs)) <= _MOST_PARTS:
        return None
    while len(parts) > _MOST_PARTS:
        parts = [concatenate(parts[at : at + _MOST_PARTS], node["axis"]) for at in range(0, len(parts), _MOST_PARTS)]
    return concatenate(parts, node["axis"])


def to_card_forms(outputs: Sequence[Node], disabled: Collection[str]) -> list[Node]:
    rules = [_densify_by_scatter, _concatenate_in_stages]
    if "product" not in disabled:
        rules += [as_blas_product, as_pointwise_product]
    if "convolution" not in disabled:
        rules.append(as_tiled_convolution)
    return rewrite(outputs, first_of(rules))
