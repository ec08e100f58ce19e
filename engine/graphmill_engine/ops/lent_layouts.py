"""Cycles that are closed by operands which only lend their layout: their shape, type and dynamic axes.

The values on such a cycle can be computed part after part, but an early part needs the layout of a late one. So that
layout is guessed, and the parts are lowered again until every guess comes back unchanged.
"""

from collections.abc import Mapping, Sequence

from graphmill_engine.core.node import placeholder
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.ops.operands import floating
from graphmill_engine.support.errors import ModelError, listing

_MOST_ROUNDS = 8
_AXES_FROM = {
    "PastValue": 0,
    "FutureValue": 0,
    "ReconcileDynamicAxis": 1,
    "PackedIndex": 1,
    "GatherPacked": 1,
    "ToSequenceLike": 1,
    "ScatterPacked": 2,
}
"""For an op whose operands may lie along different sequence axes, the place of the one that its result follows."""
_CHANGE_AXES = ("Where", "ToSequence", "UnpackSequence")


def lower_with_lent_layouts(lowering: Lowering, parts: Sequence[list[Function]]) -> None:
    """`parts` are in an order in which each comes after those whose values it uses."""
    makers = {output: function for part in parts for function in part for output in function.outputs}
    guesses = {lender: _first_guess(lowering, lender, makers) for lender in _late_operands(parts)}
    known_states = len(lowering.states)
    for _ in range(_MOST_ROUNDS):
        lowering.spend(len(makers))
        del lowering.states[known_states:]
        for lender, guess in guesses.items():
            lowering.bind(lender, guess.holding(placeholder(guess.node.dtype, guess.node.shape)))
        for part in parts:
            lowering.lower_component(part)
        found = {lender: lowering.tensor(lender) for lender in guesses}
        if all(_layout(found[lender]) == _layout(guess) for lender, guess in guesses.items()):
            return
        guesses = found
    raise ModelError(f"The shapes or axes of {listing(lender.label for lender in guesses)} depend on themselves.")


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.node.dtype, x.node.shape, x.batched, x.sequence


def _late_operands(parts: Sequence[list[Function]]) -> list[Variable]:
    """Those that are made in a later part than one that uses them."""
    places = {output: place for place, part in enumerate(parts) for function in part for output in function.outputs}
    used = ((x, place) for place, part in enumerate(parts) for function in part for x in function.operands if x)
    return list(dict.fromkeys(x for x, place in used if places.get(x, -1) > place))


def _first_guess(lowering: Lowering, lender: Variable, makers: Mapping[Variable, Function]) -> Tensor:
    """Along the nearest sequence outside the cycle that hands its axis on to the lender."""
    shape = [size or 1 for size in lender.shape or ()]
    pending, seen = [lender], {lender}
    for variable in pending:
        lowering.spend(1 / 16)
        if variable in makers:
            new = [source for source in _axis_sources(makers[variable]) if source and source not in seen]
            seen.update(new)
            pending += new
        elif (outer := lowering.tensor(variable)).sequence:
            return outer.holding(placeholder(floating(outer).dtype, (outer.node.shape[0], *shape)))
    return Tensor(placeholder(lender.dtype, (lowering.batch, *shape)), batched=True)


def _axis_sources(function: Function) -> Sequence[Variable | None]:
    if function.op in _AXES_FROM:
        return [function.operands[_AXES_FROM[function.op]]]
    if function.op in _CHANGE_AXES or function.attributes.get("axis") == "sequence":
        return []
    return function.operands
