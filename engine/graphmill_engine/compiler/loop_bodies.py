"""Preparing the body of a general loop, so that an iteration does as little as it can."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from graphmill_engine.compiler.attention import ATTEND, computed_inside
from graphmill_engine.compiler.grouping import is_bookkeeping
from graphmill_engine.compiler.plan import holds_a_size
from graphmill_engine.compiler.views import VIEWS
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import PLACEHOLDER, Node, constant, is_scalar, placeholder
from graphmill_engine.core.sizes import POLYNOMIAL
from graphmill_engine.core.walk import in_order, rewrite

Rewrite = Callable[[Sequence[Node]], Sequence[Node]]


class LoopBody(NamedTuple):
    """That of a `REPEAT`, optimised. An integer or boolean scalar may have become a vector of one element."""

    own: Sequence[Node]
    """The iteration's number, the sizes that vary, and the carried values."""
    captured: Sequence[Node]
    hoisted: dict[Node, Node]
    """Placeholders for the arrays that no iteration changes, and how each follows from the captured values."""
    outputs: Sequence[Node]
    """Only the first can be a constant, which says to proceed."""


def loop_body(call: Node, simplify: Rewrite, optimise: Rewrite) -> LoopBody:
    body, count = call["body"], 1 + len(call["varying"]) + call["carried"]
    own, outputs = _scalars_as_vectors(body.parameters[:count], simplify(body.outputs), len(call["varying"]))
    hoisted, outputs = _hoist(own, optimise(outputs))
    for at, output in enumerate(outputs):
        # A kernel must be able to copy an output, and the copy of a small constant would be folded away.
        if output.is_constant and (at or not is_scalar(output, True)):
            outputs[at] = placeholder(output.dtype, output.shape)
            hoisted[outputs[at]] = output
    return LoopBody(own, body.parameters[count:], hoisted, outputs)


def changing_with(sources: Collection[Node], outputs: Sequence[Node]) -> set[Node]:
    """The sources, and all that follows from them on the way to the outputs."""
    changing = set(sources)
    for node in in_order(outputs):
        if not changing.isdisjoint(node.needs):
            changing.add(node)
    return changing


def _scalars_as_vectors(own: Sequence[Node], outputs: Sequence[Node], varying: int) -> tuple[list[Node], list[Node]]:
    """Counters and flags, unless a size or a check needs them.

    Arithmetic on scalars is left to the host, and a plan works its sizes out again for each new value of one.
    """
    changing = changing_with(own, outputs)
    sizes = [size for node in in_order(outputs) for size in node.needs[len(node.inputs) :]]
    changing -= {*in_order(sizes, holds_a_size), *own[1 : 1 + varying]}
    vectors = {node: placeholder(node.dtype, (1,)) for node in own if holds_a_size(node) and node in changing}

    def rule(node: Node, original: Node) -> Node | None:
        if original in vectors:
            return reshape(vectors[original], ())
        if original not in changing or not is_bookkeeping(node):
            return None
        operands = [reshape(x, (1,)) for x in node.inputs]
        if node.op is POLYNOMIAL:
            terms = [math.prod([operands[at] for at in factors], start=constant([by])) for by, factors in node["terms"]]
            return reshape(sum(terms[1:], terms[0]), ())
        return reshape(node.op(*operands, **node.attributes), ()) if node.op.elementwise else None

    own = [vectors.get(node, node) for node in own]
    proceed, *found = rewrite(outputs, rule)
    # A carried value comes back in the form in which it went in.
    pairs = zip(found, own[1 + varying :], strict=False)
    carried = [reshape(x, (1,)) if x.rank < like.rank else x for x, like in pairs]
    proceed, *collected = (reshape(x, (1,)) if holds_a_size(x) else x for x in (proceed, *found[len(carried) :]))
    return own, [proceed, *carried, *collected]


def _hoist(own: Collection[Node], outputs: Sequence[Node]) -> tuple[dict[Node, Node], list[Node]]:
    """Views stay, since they cost nothing inside a kernel. So do sizes, which a plan remembers by itself.

    So does what is never meant to be stored: an attention's scores, and fixed values that were not folded.
    """
    staying = changing_with(own, outputs)
    staying.update(*[computed_inside(node) for node in staying if node.op is ATTEND])

    def stays(node: Node) -> bool:
        return node in staying or ((node.op in VIEWS or node.fixed) and not holds_a_size(node))

    inside = in_order(outputs, stays)
    used = {*outputs, *(operand for node in inside for operand in node.inputs)}.difference(inside)
    hoisted: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if original not in used or node.is_constant or node.op is PLACEHOLDER or holds_a_size(node):
            return None
        hoisted[stand_in := placeholder(node.dtype, node.shape)] = original
        return stand_in

    return hoisted, rewrite(outputs, rule)
