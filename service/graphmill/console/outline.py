"""A graph's nodes in nested groups, so that a large one can be drawn with most of it folded.

A group is a CNTK block, a scope in names such as "/encoder/layer.0/MatMul", or a stretch of a long list of nodes.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import graphmill_engine as gm

_MOST_MEMBERS = 120
_SHORTEST_STRETCH = 24
_DEEPEST_SCOPE = 16


@dataclass(eq=False)
class Group:
    title: str
    name: str = ""
    block: gm.Function | None = None
    members: list[Group | gm.Function] = field(default_factory=list)
    number: int = 0
    """Its place in the outline, which is the same for the same model."""

    def functions(self) -> Iterator[gm.Function]:
        """Every node inside, at any depth."""
        pending = self.members[::-1]
        while pending:
            member = pending.pop()
            if isinstance(member, Group):
                pending += member.members[::-1]
            else:
                yield member

    def size(self) -> int:
        return sum(function.op != "Block" for function in self.functions())


def outline(graph: gm.Graph) -> list[Group]:
    """Every group, by number. The first is the whole graph."""
    groups = [_nest(graph)]
    for number, group in enumerate(groups):
        group.number = number
        group.members = [_unwrapped(member) for member in group.members]
        if len(group.members) > _MOST_MEMBERS:
            group.members = _stretches(group.members)
        groups += [member for member in group.members if isinstance(member, Group)]
    return groups


def first_opened(root: Group) -> set[int]:
    """The groups to show unfolded at first: those that would otherwise hide most of the graph in one box."""
    opened, group, total = set(), root, root.size()
    shown = len(root.members)
    while inner := [member for member in group.members if isinstance(member, Group)]:
        group = max(inner, key=Group.size)
        if group.size() <= total * 0.6 or (group.block and shown > 1):
            break
        opened.add(group.number)
        shown += len(group.members) - 1
    return opened


def _nest(graph: gm.Graph) -> Group:
    root = Group("")
    found: dict[tuple[Group, Hashable], Group] = {}
    for function in graph.functions:
        path: list[gm.Function | str] = [*function.blocks, *[function] * (function.op == "Block")]
        if not path:
            path += [scope for scope in function.name.split("/", _DEEPEST_SCOPE)[:-1] if scope]
        group = root
        for step in path:
            if (group, step) not in found:
                found[group, step] = Group(step) if isinstance(step, str) else _block(step)
                group.members.append(found[group, step])
            group = found[group, step]
        group.members.append(function)
    return root


def _block(function: gm.Function) -> Group:
    return Group(function.attributes.get("blockOpName") or "Block", function.name, function)


def _unwrapped(member: Group | gm.Function) -> Group | gm.Function:
    """A group of one would only be another thing to click through."""
    while isinstance(member, Group) and len(member.members) == 1:
        (inner,) = member.members
        if isinstance(inner, Group) and not inner.block:
            inner.title = f"{member.title}/{inner.title}"
        member = inner
    return member


def _stretches(members: list[Group | gm.Function]) -> list[Group | gm.Function]:
    """Cut members that are in running order into some dozens of groups, at the places that the fewest values cross."""
    held = [list(member.functions()) if isinstance(member, Group) else [member] for member in members]
    place = {function: index for index, functions in enumerate(held) for function in functions}
    spans: dict[gm.Variable, tuple[int, int]] = {}
    for function, index in place.items():
        for operand in function.operands:
            if operand and operand.owner in place:
                first, last = spans.get(operand, (place[operand.owner],) * 2)
                spans[operand] = min(first, index), max(last, index)
    changes = [0] * (len(members) + 1)
    for first, last in spans.values():
        changes[first + 1] += 1
        changes[last + 1] -= 1
    crossing = list(itertools.accumulate(changes))

    length, cuts = max(_SHORTEST_STRETCH, len(members) // 20), [0]
    while len(members) - cuts[-1] > 2 * length:
        choices = range(cuts[-1] + length * 2 // 3, cuts[-1] + length * 5 // 3)
        cuts.append(min(choices, key=crossing.__getitem__))
    bounds = itertools.pairwise([*cuts, len(members)])
    return [Group(f"Part {part}", members=members[start:end]) for part, (start, end) in enumerate(bounds, 1)]
