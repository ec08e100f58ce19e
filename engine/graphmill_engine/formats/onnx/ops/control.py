"""If, Loop and Scan; and sequences and optionals, which exist only while a model is being lowered."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.control import Iteration, branch, repeat
from graphmill_engine.core.elementwise import cast, checked
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import concatenate, drop_axes, expand_axes, move_axis, reshape, slice_axis
from graphmill_engine.core.node import BOOL, INT64, PLACEHOLDER, Array, Node, Size, constant
from graphmill_engine.core.reductions import flip
from graphmill_engine.core.walk import evaluate, in_order
from graphmill_engine.formats.onnx.model import Subgraph
from graphmill_engine.formats.onnx.ops.movement import join, lengths_of, split_exactly
from graphmill_engine.formats.onnx.registry import Empty, Value, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import axis_in, integers_of, known, scalar, settled, size_of
from graphmill_engine.graph.guesses import VERIFY, all_hold
from graphmill_engine.support.errors import ModelError, UnsupportedError

Items = tuple[Node, ...]
_ITEMS_PER_NODE = 64
"""Copying a sequence counts towards the limit on nodes."""
_FOR_EVER = 2**63 - 1


def _tensors(values: Sequence[Value | None]) -> list[Node]:
    found = [value for value in values if isinstance(value, Node)]
    if len(found) < len(values):
        raise UnsupportedError("Only tensors can pass through a loop, or a condition that is decided at run time.")
    return found


def _outer(scope: Scope) -> list[Node]:
    values = map(scope.find, scope.operation.captures)
    return [x for value in values for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, Node)]


def _flag(value: Node, name: str) -> Node:
    return settled(cast(scalar(value, name), BOOL))


def _usual_outcome(condition: Node) -> bool | None:
    """A condition's value when no free dimension is small. None if it depends on more than dimensions."""
    steps = in_order([condition])
    if any(step.shape or step.dtype.kind not in "ib" for step in steps):
        return None
    return bool(evaluate(condition, {step: np.asarray(64, step.dtype) for step in steps if step.op is PLACEHOLDER}))


@op("If")
def conditional(condition: Node, *, then_branch: Subgraph, else_branch: Subgraph, scope: Scope) -> list[Any]:
    condition = _flag(condition, "cond")
    if (decided := known(condition)) is not None:
        return scope.run(then_branch if decided else else_branch, ())
    # A branch may make no sense for the shapes that the model declares, and then it must never be taken.
    scopes = {side: scope.apart() for side in (True, False)}
    sides: dict[bool, list[Node]] = {}
    for side, graph in (True, then_branch), (False, else_branch):
        try:
            sides[side] = _tensors(scopes[side].run(graph, ()))
        except ModelError as error:
            if isinstance(error, UnsupportedError) or not (side or sides):
                raise
            reason = f"It takes a branch that cannot be evaluated: {error}".replace("{}", "{ }")
    assumptions, ranks = scope.assumptions, {side: [x.rank for x in values] for side, values in sides.items()}
    if len(sides) == 1:
        (side,) = sides
        assumptions += sizes.require(condition if side else ~condition, reason)
    elif ranks[True] != ranks[False]:
        # PyTorch exports the squeezing of a free dimension like this.
        usual = _usual_outcome(condition)
        key = scope.function.uid, scope.path  # Copies of a model have the same paths.
        side = scope.lowering.guesses.guess(key, ranks[True] > ranks[False] if usual is None else usual)
        assumptions.append(VERIFY(condition, key=key, guess=side))
    elif any(inner.assumptions for inner in scopes.values()):
        bodies = ([all_hold(scopes[side].assumptions), *sides[side]] for side in (True, False))
        held, *values = branch(condition, next(bodies), next(bodies), _outer(scope))
        assumptions.append(held)
        return values
    else:
        return branch(condition, sides[True], sides[False], _outer(scope))
    assumptions += scopes[side].assumptions
    return sides[side]


def _has_run(result: Array) -> bool:
    return True


def _repeat(
    scope: Scope,
    most: Size,
    proceed: Node,
    initials: Sequence[Node],
    advance: Callable[[Scope, Node, list[Node]], Iteration],
    outer: Sequence[Node] = (),
) -> list[Node]:
    """The core's `repeat`, with what the body assumes checked in each iteration."""
    inner = scope.apart()

    def advance_with_checks(number: Node, carried: list[Node]) -> Iteration:
        inner.assumptions.clear()  # The body may be built several times.
        found = advance(inner, number, carried)
        return found._replace(proceed=all_hold([*inner.assumptions, found.proceed]))

    results = repeat(most, proceed, initials, advance_with_checks, [*_outer(scope), *outer])
    if inner.assumptions and results:
        scope.assumptions.append(host(_has_run, BOOL, (), results[0]))
    return results


@op("Loop")
def loop(
    most: Node | None = None, start: Node | None = None, *initials: Value, body: Subgraph, scope: Scope
) -> list[Node]:
    def advance(inner: Scope, number: Node, carried: list[Node]) -> Iteration:
        # The body gets its two flags in the shape that it declares: exporters often write [1].
        ranks = (len(body.declared[name].shape or ()) for name in body.inputs[:2])
        own = [reshape(x, (1,) * rank) for x, rank in zip((number, constant(True)), ranks, strict=True)]
        proceed, *found = _tensors(inner.run(body, [*own, *carried], as_loop=True))
        proceed = constant(True) if start is None else _flag(proceed, "the body's condition")
        return Iteration(proceed, found[: len(carried)], found[len(carried) :])

    count = _FOR_EVER if most is None else size_of(most, "M")
    proceed = constant(True) if start is None else _flag(start, "cond")
    return _repeat(scope, count, proceed, _tensors(initials), advance)


def _scan(scope: Scope, body: Subgraph, initials: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """Forwards along the first axis."""
    checks: list[Node] = []
    count = inputs[0].shape[0]
    for x in inputs:
        count = sizes.unify(count, x.shape[0], checks, "Cannot scan {} and {} steps together.", count, x.shape[0])
    inputs = [checked(x, checks=checks) for x in inputs]

    def advance(inner: Scope, number: Node, carried: list[Node]) -> Iteration:
        found = _tensors(inner.run(body, [*carried, *(gather(x, number) for x in inputs)], as_loop=True))
        return Iteration(constant(True), found[: len(carried)], found[len(carried) :])

    found = _repeat(scope, count, constant(True), initials, advance, inputs)
    return found[: len(initials)] + [reshape(x, (count, *x.shape[1:])) for x in found[len(initials) :]]


@op("Scan")
def scan(
    *operands: Node | None, body: Subgraph, num_scan_inputs: int, scope: Scope, **lists: Sequence[int]
) -> list[Node]:
    if scope.opset < 9 and operands[0] is not None:
        raise UnsupportedError("The sequence_lens of opset 8 are not supported.")
    given = _tensors(operands[scope.opset < 9 :])
    if not 0 < num_scan_inputs <= len(given):
        raise ModelError(f"Expected num_scan_inputs from 1 to {len(given)}, but got {num_scan_inputs}.")
    carried = len(given) - num_scan_inputs

    def settings(values: Sequence[Node], *names: str) -> Any:
        return zip(values, *(lists.get(name) or [0] * len(values) for name in names), strict=True)

    def scan_one(scope: Scope, values: Sequence[Node]) -> list[Node]:
        directions = "directions" if scope.opset < 9 else "scan_input_directions"
        inputs = []
        for x, axis, backwards in settings(values[carried:], "scan_input_axes", directions):
            x = move_axis(x, axis_in(axis, x.rank), 0)
            inputs.append(flip(x, 0) if backwards else x)
        found = _scan(scope, body, values[:carried], inputs)
        return found[:carried] + [
            move_axis(flip(x, 0) if backwards else x, 0, axis_in(axis, x.rank))
            for x, axis, backwards in settings(found[carried:], "scan_output_axes", "scan_output_directions")
        ]

    if scope.opset >= 9:
        return scan_one(scope, given)

    def advance(inner: Scope, entry: Node, nothing: list[Node]) -> Iteration:
        return Iteration(constant(True), (), scan_one(inner, [gather(x, entry) for x in given]))

    # In opset 8 everything has a batch axis.
    return _repeat(scope, given[0].shape[0], constant(True), (), advance, given)


def _position(position: Node, count: int, extra: int = 0) -> int:
    (index,) = integers_of(scalar(position, "position"), "position")
    if not -count <= index < count + extra:
        raise ModelError(f"Expected a position from {-count} to {count + extra - 1}, but got {index}.")
    return index + count if index < 0 else index


@op("SequenceEmpty")
def no_items(*, dtype: int = 0) -> Items:
    return ()


@op("SequenceConstruct")
def items_of(*items: Node) -> Items:
    return items


@op("SequenceInsert")
def insert_item(items: Items, item: Node, position: Node | None = None, *, scope: Scope) -> Items:
    scope.lowering.spend(len(items) // _ITEMS_PER_NODE)
    index = len(items) if position is None else _position(position, len(items), 1)
    return (*items[:index], item, *items[index:])


@op("SequenceErase")
def erase_item(items: Items, position: Node | None = None, *, scope: Scope) -> Items:
    scope.lowering.spend(len(items) // _ITEMS_PER_NODE)
    index = _position(constant(-1) if position is None else position, len(items))
    return items[:index] + items[index + 1 :]


@op("SequenceAt")
def item_at(items: Items, position: Node, *, scope: Scope) -> Node:
    if known(position) is None and len({item.shape for item in items}) == 1:
        index = cast(scalar(position, "position"), INT64)
        return gather(join_items(items, axis=0, new_axis=1, scope=scope), index + cast(index < 0, INT64) * len(items))
    return items[_position(position, len(items))]


@op("SequenceLength")
def item_count(items: Items) -> Node:
    return constant(len(items), INT64)


@op("ConcatFromSequence")
def join_items(items: Items, *, axis: int, new_axis: int, scope: Scope) -> Node:
    scope.lowering.spend(len(items))
    if not new_axis:
        return join(*items, axis=axis)
    axis = axis_in(axis, items[0].rank + 1)
    return concatenate([expand_axes(item, [axis]) for item in items], axis)


@op("SplitToSequence")
def split_into_items(x: Node, split: Node | None = None, *, axis: int, keepdims: int, scope: Scope) -> Items:
    axis = axis_in(axis, x.rank)
    if split is not None and split.rank:
        return tuple(split_exactly(x, axis, lengths_of(split)))
    size = x.shape[axis]
    each: Size = 1 if split is None else size_of(split, "split")
    count = sizes.ceiling_divide(size, each) if isinstance(each, int) else sizes.exact_quotient(size, each)
    if not isinstance(count, int):
        raise UnsupportedError("A sequence's length must be known at load, but it depends on the model's inputs.")
    scope.lowering.spend(count)
    starts = [index * each for index in range(count)]
    items = [slice_axis(x, axis, start, sizes.smaller(each, size - start)) for start in starts]
    return tuple(items if keepdims or split is not None else (drop_axes(item, [axis]) for item in items))


@op("SequenceMap")
def map_items(*operands: Items | Node, body: Subgraph, scope: Scope) -> list[Items]:
    count = len(operands[0])  # type: ignore[arg-type]
    columns = [operand if isinstance(operand, tuple) else (operand,) * count for operand in operands]
    rows = [_tensors(scope.run(body, row)) for row in zip(*columns, strict=True)]
    return [tuple(row[index] for row in rows) for index in range(len(body.outputs))]


@op("Optional")
def optional(value: Value | None = None, *, type: Any = None) -> Value:
    return Empty() if value is None else value


@op("OptionalHasElement")
def has_element(value: Value | None = None) -> Node:
    return constant(value is not None and not isinstance(value, Empty))


@op("OptionalGetElement")
def get_element(value: Value) -> Value:
    if isinstance(value, Empty):
        raise ModelError("The optional value is empty.")
    return value
