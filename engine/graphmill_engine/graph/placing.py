"""Placing one graph inside another, as a copy of its functions under a prefix.

Nothing that a name or an identity ties together is shared between two copies: each has its own uids, names, free
dimensions, sequence axes and states. The weights are the same arrays, so the core graph holds them once.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from graphmill_engine.graph.graph import feeding
from graphmill_engine.graph.placeholders import note_uses, resolved
from graphmill_engine.graph.variables import Function, Variable, definition_of


def place(wanted: Iterable[Variable], prefix: str, replaced: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
    """Copy these variables and what feeds them, with `prefix/` before each uid and name. Gives each one's copy.

    The keys of `replaced` are inputs or any other variables. Their values take their place, and what fed only them is
    not copied. Making a Graph of the copies checks them against those values, and finds their types.
    """
    variables = [variable for variable in feeding(wanted, stop_at=replaced) if variable not in replaced]
    functions = {owner: _copy_function(owner, prefix) for owner in dict.fromkeys(x.owner for x in variables) if owner}
    copies = {variable: _copy_variable(variable, prefix, None) for variable in variables if not variable.owner}
    for function, copy in functions.items():
        copy.outputs = [_copy_variable(output, prefix, copy) for output in function.outputs]
        copies.update(zip(function.outputs, copy.outputs, strict=True))
    copies |= {variable: resolved(value) for variable, value in replaced.items()}
    for function, copy in functions.items():
        copy.operands = [operand and copies[operand] for operand in function.operands]
        copy.blocks = tuple(functions[block] for block in function.blocks if block in functions)
        note_uses(copy)
    return copies


def placed_axes(axes: Iterable[str], prefix: str) -> tuple[str, ...]:
    """All graphs share the batch axis, but "sequence:words" becomes "sequence:prefix/words"."""
    return tuple(axis if axis == "batch" else f"sequence:{prefix}/{axis.partition(':')[2]}" for axis in axes)


def _under(prefix: str, name: str) -> str:
    return name and f"{prefix}/{name}"


def _copy_function(function: Function, prefix: str) -> Function:
    uid, name, definition = _under(prefix, function.uid), _under(prefix, function.name), definition_of(function)
    return Function(function.op, uid, definition, name, attributes=definition.placed(function, prefix))


def _copy_variable(variable: Variable, prefix: str, owner: Function | None) -> Variable:
    return replace(
        variable,
        uid=_under(prefix, variable.uid),
        name=_under(prefix, variable.name),
        owner=owner,
        dynamic_axes=placed_axes(variable.dynamic_axes, prefix),
        dimension_names=tuple(name and _under(prefix, name) for name in variable.dimension_names),
    )
