"""Finding nodes by name, also inside the groups that a drawing has folded."""

from collections.abc import Iterator
from dataclasses import dataclass

import graphmill_engine as gm
from graphmill.console.outline import Group, outline

_MOST_MATCHES = 200


@dataclass(frozen=True)
class Match:
    """`groups` must be unfolded to see it. A node has the `uid` of its first result, and anything else a `box`."""

    groups: tuple[int, ...]
    box: str | None = None
    uid: str | None = None


def find(graph: gm.Graph, text: str) -> list[Match]:
    """Whatever has the text in its name, op or weights' names. Exact names come first."""
    wanted = text.strip().casefold()
    exact: list[Match] = []
    partial: list[Match] = []
    for match, names in _named_places(graph):
        folded = [name.strip().casefold() for name in names]
        if wanted and any(wanted in name for name in folded):
            (exact if wanted in folded else partial).append(match)
    return [*exact, *partial][:_MOST_MATCHES]


def _named_places(graph: gm.Graph) -> Iterator[tuple[Match, list[str]]]:
    for index, variable in enumerate(graph.inputs):
        yield Match((), box=f"input{index}"), [variable.name, variable.uid]
    pending: list[tuple[Group | gm.Function, tuple[int, ...]]] = [(each, ()) for each in outline(graph)[0].members]
    pending.reverse()
    while pending:
        member, groups = pending.pop()
        if isinstance(member, Group):
            results = map(graph.key, member.block.outputs) if member.block else ()
            yield Match(groups, box=f"group{member.number}"), [member.title, member.name, *results]
            pending += [(inner, (*groups, member.number)) for inner in reversed(member.members)]
        elif member.op != "Block" and member.outputs:
            weights = [each for each in member.operands if each and each.kind in ("parameter", "constant")]
            names = [member.op, member.label, *map(graph.key, [*member.outputs, *weights])]
            yield Match(groups, uid=member.outputs[0].uid), names
    for index, key in enumerate(graph.output_keys):
        yield Match((), box=f"output{index}"), [key]
