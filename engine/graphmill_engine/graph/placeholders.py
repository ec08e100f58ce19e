"""Placeholders that stand for a variable which does not exist yet, as in a recurrence.

Each knows the functions that use it, so that binding can put the variable in its place.
"""

from weakref import WeakKeyDictionary, WeakSet

from graphmill_engine.graph.variables import Function, Variable

_users: WeakKeyDictionary[Variable, WeakSet[Function]] = WeakKeyDictionary()
_bound: WeakKeyDictionary[Variable, Variable] = WeakKeyDictionary()


def make_placeholder(variable: Variable) -> Variable:
    variable.kind, _users[variable] = "placeholder", WeakSet()
    return variable


def open_placeholders(function: Function) -> list[Variable]:
    """Its operands that may still be bound."""
    return [operand for operand in function.operands if operand and operand in _users]


def note_uses(function: Function) -> None:
    for placeholder in open_placeholders(function):
        _users[placeholder].add(function)


def resolved(variable: Variable) -> Variable:
    """The variable itself, or what it has been bound to."""
    while variable in _bound:
        variable = _bound[variable]
    return variable


def bind_placeholder(placeholder: Variable, variable: Variable) -> None:
    _bound[placeholder] = variable
    for function in _users.get(placeholder, ()):
        function.operands = [variable if operand is placeholder else operand for operand in function.operands]
        note_uses(function)
