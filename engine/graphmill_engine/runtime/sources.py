"""Which of a request's keys gives each input, and what to suggest when one is missing."""

from collections.abc import Iterable, Mapping, Sequence, Set

from graphmill_engine.graph.graph import Graph, components_of
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import InputError, listing


def variables_named(graph: Graph, keys: Iterable[str]) -> dict[Variable, str]:
    """Each variable that a request gives a value for, with its key."""
    given: dict[Variable, str] = {}
    for key in keys:
        variable = graph.find(key)
        if given.setdefault(variable, key) != key:
            raise InputError(f"The input {variable.label!r} is given twice, as {given[variable]!r} and {key!r}.")
    return given


def find_sources(
    graph: Graph,
    given: Mapping[Variable, str],
    required: Sequence[Variable],
    needed: Set[Variable],
    outputs: Iterable[Variable],
) -> list[str | None]:
    """The key for each `required` variable, or None if it is left at its default."""
    if missing := [variable for variable in required if variable not in given and variable.value is None]:
        names = listing(map(graph.key, missing))
        usable = [graph.key(variable) for variable in _reachable_without(missing, given, graph, needed, outputs)]
        hint = f" Without {names}, you can ask for the outputs {listing(usable, 6)}." if usable else ""
        raise InputError(f"Missing the input{'s' * (len(missing) > 1)} {names}, which the outputs depend on.{hint}")
    return [given.get(variable) for variable in required]


def _reachable_without(
    missing: Iterable[Variable],
    given: Iterable[Variable],
    graph: Graph,
    needed: Set[Variable],
    outputs: Iterable[Variable],
) -> list[Variable]:
    """The last values that can be computed from the other inputs: a model's predictions, if it lacks labels."""
    functions = [function for function in graph.functions if not needed.isdisjoint(function.outputs)]
    given = set(given)
    blocked, fed = set(missing), {*graph.inputs, *given} & needed
    for component in components_of(graph):
        operands = {operand for function in component for operand in function.operands}
        for reached in blocked, fed:
            if not reached.isdisjoint(operands):
                reached.update(output for function in component for output in function.outputs if output not in given)
    # A loss is often a block, whose inner values would be no use.
    blocked |= {x for f in functions for x in f.outputs if any(block.outputs[0] in blocked for block in f.blocks)}
    fed -= blocked
    stopped = [function for function in reversed(functions) if blocked.intersection(function.outputs)]
    last = [*outputs, *(operand for function in stopped for operand in function.operands if operand)]
    usable = [
        variable for variable in dict.fromkeys(last) if variable.owner and variable in fed and variable not in given
    ]
    return sorted(usable, key=lambda variable: not variable.name)
