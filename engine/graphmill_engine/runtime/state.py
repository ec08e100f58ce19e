"""The state that one evaluation hands to the next: random offsets, assigned values and the ends of recurrences."""

from collections.abc import Mapping
from typing import Any

from graphmill_engine.runtime.feeding import Bound
from graphmill_engine.runtime.query import Query
from graphmill_engine.support.errors import InputError, listing


class KeptState(dict[str, dict[str, Any]]):
    """What a program's own calls have left. Unlike a request's state, it may hold more than one query has a use for."""


def bind_state(query: Query, given: Mapping[str, Mapping[str, Any]], bound: Bound) -> None:
    graph, states = query.graph, query.lowering.states
    # An op that is a recurrence by itself keeps its state in variables that are not the graph's.
    hidden = {state.variable.uid: state.variable for state in states}
    values = {(kind, hidden.get(key) or graph.find(key)): value for kind in given for key, value in given[kind].items()}
    known = {(state.kind, state.variable) for state in states}
    for kind, variable in values:
        if (kind, variable) not in known and not isinstance(given, KeptState):
            holders = listing(graph.key(holder) for other, holder in known if other == kind)
            raise InputError(f"{variable.label!r} has no state of the kind {kind!r}. These have: {holders}.")
    for state, slot in query.states.items():
        if state.kind == "recurrent" and given["recurrent"] and (state.kind, state.variable) not in values:
            raise InputError(
                f"The recurrent state lacks {graph.key(state.variable)!r}. Pass back all that the chunk "
                "before returned, and ask for the same outputs in every chunk."
            )
        slot.bind(values.get((state.kind, state.variable), state.initial), bound)
