"""Conditionals and general loops. Only the chosen branch runs, and a loop can be cancelled between iterations.

A target hands each kernel its bodies as compiled functions, which check for cancellation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import Body, enclose, opened, result
from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import full, reshape
from graphmill_engine.core.node import (
    INT64,
    SEVERAL,
    Array,
    DType,
    Node,
    Op,
    Size,
    Type,
    as_node,
    constant,
    placeholder,
    show_shape,
)
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.support.budget import ARRAY_OVERHEAD, release, reserve
from graphmill_engine.support.errors import InputError, UnsupportedError

Compiled = Callable[..., Sequence[Array]]
Differentiate = Callable[[Node, Node, Sequence[Node]], list[Node]]


def _branch(xp: Any, condition: Array, *captured: Array, chosen: Compiled, otherwise: Compiled, split: int) -> Any:
    return chosen(*captured[:split]) if bool(condition) else otherwise(*captured[split:])


BRANCH = Op("branch", lambda *operands, **attributes: Type(SEVERAL, ()), _branch)
"""Operands: the condition, `split` values for the body `chosen`, and those for `otherwise`."""


def _require_alike(first: Node, second: Node, what: str) -> None:
    if (first.dtype, first.rank) != (second.dtype, second.rank):
        types = " and ".join(f"{node.dtype} {show_shape(node.shape)}" for node in (first, second))
        raise UnsupportedError(f"{what} must agree in data type and rank, but they are {types}.")


def branch(condition: Node, chosen: Sequence[Node], otherwise: Sequence[Node], outer: Sequence[Node]) -> list[Node]:
    """`chosen` if a boolean scalar holds, else `otherwise`. Both are built on `outer`, which is computed anyway."""
    first, for_first = enclose((), outer, chosen)
    second, for_second = enclose((), outer, otherwise)
    call = BRANCH(condition, *for_first, *for_second, chosen=first, otherwise=second, split=len(for_first))
    results = []
    for index, (one, other) in enumerate(zip(chosen, otherwise, strict=True)):
        _require_alike(one, other, "The results of two branches")
        shape = [size if size == twin else None for size, twin in zip(one.shape, other.shape, strict=True)]
        results.append(result(call, index, one.dtype, shape))
    return results


def _repeat(
    xp: Any,
    most: Array,
    proceed: Array,
    *operands: Array,
    body: Compiled,
    carried: int,
    varying: tuple[tuple[int, int], ...],
    empty: tuple[tuple[DType, tuple[int, ...]], ...],
) -> list[Array]:
    values, captured = operands[:carried], operands[carried:]
    collected: list[list[Array]] = [[] for _ in empty]
    for iteration in range(int(most)):
        if not bool(proceed):
            break
        own = [np.asarray(size, INT64) for size in (iteration, *(values[at].shape[axis] for at, axis in varying))]
        # The run already counts the first iteration's values.
        held = sum([value.nbytes for value in values]) if iteration else 0
        reserve(held, "the values that a loop carries")
        proceed, *found = body(*own, *values, *captured)
        release(held)
        values = tuple(found[:carried])
        for parts, part in zip(collected, map(xp.asarray, found[carried:]), strict=True):
            if parts and part.shape != parts[0].shape:
                shapes = f"{show_shape(parts[0].shape)} and then {show_shape(part.shape)}"
                raise InputError(f"A loop collects values of one shape, but got {shapes}.")
            parts.append(part)
            reserve(2 * part.nbytes + ARRAY_OVERHEAD, "what a loop has collected")  # Stacking copies them.
    for parts in filter(None, collected):
        check_shape((len(parts), *parts[0].shape))
    stacked = [
        xp.stack(parts) if parts else xp.empty(shape, dtype)
        for parts, (dtype, shape) in zip(collected, empty, strict=True)
    ]
    return [*values, *stacked]


REPEAT = Op("loop", lambda *operands, **attributes: Type(SEVERAL, ()), _repeat)
"""Operands: the most iterations, whether to start, the `carried` values, and the captured ones.

The body takes the iteration's number, the carried values' sizes along their `varying` axes, then the operands from
the third on. It gives a flat `Iteration`. `empty` describes what is collected if the body never runs.
"""


class Iteration(NamedTuple):
    """What one pass through a loop's body gives."""

    proceed: Node
    carried: Sequence[Node]
    collected: Sequence[Node] = ()


def repeat(
    most: Size,
    proceed: Node,
    initials: Sequence[Node],
    advance: Callable[[Node, list[Node]], Iteration],
    outer: Sequence[Node],
) -> list[Node]:
    """The last carried values, then the collected ones, each stacked on a new first axis.

    `advance(number, carried)` builds the body on `outer`. If a carried value comes back with other dimensions, it
    is called again with those free.
    """
    varying: dict[tuple[int, int], Node] = {}
    number = sizes.symbol()
    while True:
        shapes = [[varying.get((at, axis), size) for axis, size in enumerate(x.shape)] for at, x in enumerate(initials)]
        carried = [placeholder(x.dtype, shape) for x, shape in zip(initials, shapes, strict=True)]
        found = advance(number, carried)
        changed = []
        for at, (before, after) in enumerate(zip(carried, found.carried, strict=True)):
            _require_alike(before, after, "A loop's values before and after an iteration")
            changed += [(at, axis) for axis, size in enumerate(before.shape) if size != after.shape[axis]]
        if not (new := [place for place in changed if place not in varying]):
            break
        varying |= {place: sizes.symbol() for place in new}
    own = [number, *varying.values(), *carried]
    outputs = [found.proceed, *found.carried, *found.collected]
    inside, outside = set(own), {*outer, *initials}
    for node in in_order(outputs, lambda node: node not in outside):
        if not inside.isdisjoint(node.needs):
            inside.add(node)
    steady = [[None if size in inside else size for size in x.shape] for x in (*carried, *found.collected)]
    empty = [
        (x.dtype, (0, *(0 if size in inside else sizes.larger(size, 0) for size in x.shape))) for x in found.collected
    ]
    # The carried values are outputs too while the body is cut out, so that the sizes in their shapes are captured.
    body, captured = enclose(own, [*outer, *initials], [*outputs, *carried])
    body = Body(body.parameters, body.outputs[: len(outputs)])
    attributes = {"body": body, "carried": len(carried), "varying": list(varying), "empty": empty}
    call = REPEAT(as_node(most), proceed, *initials, *captured, **attributes)
    results = [result(call, at, x.dtype, steady[at]) for at, x in enumerate(carried)]
    for at, x in enumerate(found.collected, len(carried)):
        count = results[len(carried)].shape[0] if at > len(carried) else None
        results.append(result(call, at, x.dtype, (count, *steady[at])))
    return results


def _pull_back(
    body: Body, arguments: Sequence[Node], wanted: Sequence[int], seeds: dict[int, Node], differentiate: Differentiate
) -> list[Node]:
    """The cotangents of some of a body's arguments, from those of some of its outputs."""
    # An argument may be computed from another, or be the same node: stand-ins keep their cotangents apart.
    stand_ins = {at: placeholder(arguments[at].dtype, arguments[at].shape) for at in wanted}
    outputs = opened(body, [stand_ins.get(at, argument) for at, argument in enumerate(arguments)])
    totals = [full(x.shape, 0, x.dtype) for x in stand_ins.values()]
    for at, seed in seeds.items():
        parts = differentiate(outputs[at], reshape(seed, outputs[at].shape), list(stand_ins.values()))
        totals = [total + part for total, part in zip(totals, parts, strict=True)]
    return substitute(totals, {stand_in: arguments[at] for at, stand_in in stand_ins.items()})


def _through_branch(
    picked: Node, seed: Node, reached: set[Node], differentiate: Differentiate
) -> list[tuple[Node, Node]]:
    call = picked.inputs[0]
    condition, *captured = call.inputs
    targets = [node for node in dict.fromkeys(captured) if node in reached and is_float(node.dtype)]
    sides = []
    for body, arguments in (call["chosen"], captured[: call["split"]]), (call["otherwise"], captured[call["split"] :]):
        wanted = [at for at, argument in enumerate(arguments) if argument in targets]
        parts = _pull_back(body, arguments, wanted, {picked["index"]: seed}, differentiate)
        found = {node: full(node.shape, 0, node.dtype) for node in targets}
        for at, part in zip(wanted, parts, strict=True):
            found[arguments[at]] += part
        sides.append(list(found.values()))
    parts = branch(condition, sides[0], sides[1], [*captured, seed])
    return [(node, reshape(part, node.shape)) for node, part in zip(targets, parts, strict=True)]


def _through_loop(
    picked: Node, seed: Node, reached: set[Node], differentiate: Differentiate
) -> list[tuple[Node, Node]]:
    """Run the loop again to keep each iteration's carried values, then go back through them."""
    call, index = picked.inputs[0], picked["index"]
    if call["varying"]:
        raise UnsupportedError(f"The loop {picked.origin!r} has no gradient, because its values change shape.")
    most, proceed, *operands = call.inputs
    body, count = call["body"], call["carried"]
    captured = operands[count:]

    def record(number: Node, carried: list[Node]) -> Iteration:
        proceed, *found = opened(body, [number, *carried, *captured])
        return Iteration(
            proceed, [reshape(x, like.shape) for x, like in zip(found, carried, strict=False)], [*carried, number]
        )

    *history, numbers = repeat(most, proceed, operands[:count], record, captured)[count:]
    wanted = [at for at, x in enumerate(operands) if is_float(x.dtype) and (at < count or x in reached)]

    def go_back(done: Node, totals: list[Node]) -> Iteration:
        number = as_node(numbers.shape[0] - 1 - done)
        seeds = {at + 1: total for at, total in zip(wanted, totals, strict=True) if at < count}
        if index >= count:
            seeds[index + 1] = gather(seed, number)
        arguments = [number, *(gather(values, number) for values in history), *captured]
        parts = _pull_back(body, arguments, [at + 1 for at in wanted], seeds, differentiate)
        summed = [part if at < count else total + part for at, total, part in zip(wanted, totals, parts, strict=True)]
        return Iteration(constant(True), [reshape(x, like.shape) for x, like in zip(summed, totals, strict=True)])

    starts = [seed if at == index < count else full(operands[at].shape, 0, operands[at].dtype) for at in wanted]
    totals = repeat(numbers.shape[0], constant(True), starts, go_back, [*captured, *history, numbers, seed])
    return [(operands[at], total) for at, total in zip(wanted, totals, strict=True)]


GRADIENTS = {BRANCH: _through_branch, REPEAT: _through_loop}
"""For the op of a call: contributions to its operands, from the cotangent of one of its results."""
