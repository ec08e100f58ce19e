"""Taking apart the links between variables and functions, once the graph that owns them has gone.

An output and its function refer to each other, and so do the members of a recurrence or a block. Python frees such
circles only when its collector gets round to them, and until then they hold every weight of the model. So a graph
that is dropped moves those links into a `_Record`, which refers to no member in return. Whatever nobody else holds is
then freed at once. A variable that a caller did keep still works: it finds its links in the record, which makes any
member that has gone again.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar


class Linked:
    """A variable or a function. Each attribute named in `_LINKS` holds another, or None, or a list or tuple of them."""

    _LINKS: ClassVar[tuple[str, ...]]

    if not TYPE_CHECKING:  # Or else any misspelled attribute would pass for a link.

        def __getattr__(self, name: str) -> Any:
            if name in self._LINKS and "_recorded" in vars(self):
                record, number = self._recorded
                return record.follow(number, name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class _Record:
    """The contents of some members, with their links to each other as numbers."""

    def __init__(self, members: list[Linked]) -> None:
        numbers = {member: number for number, member in enumerate(members)}
        self._alive = weakref.WeakValueDictionary(enumerate(members))
        self._making = threading.RLock()
        self._contents: list[tuple[type[Linked], dict[str, Any], dict[str, Any]]] = []
        for member in members:
            fields = {name: value for name, value in vars(member).copy().items() if name not in member._LINKS}
            links = {name: _mapped(getattr(member, name), lambda x: numbers.get(x, x)) for name in member._LINKS}
            self._contents.append((type(member), fields, links))

    def follow(self, number: int, name: str) -> Any:
        _, _, links = self._contents[number]
        return _mapped(links[name], lambda item: self._member(item) if isinstance(item, int) else item)

    def _member(self, number: int) -> Linked:
        with self._making:
            if (member := self._alive.get(number)) is None:
                kind, fields, _ = self._contents[number]
                member = self._alive[number] = object.__new__(kind)
                vars(member).update(fields, _recorded=(self, number))
            return member


def unlink(roots: Iterable[Linked]) -> None:
    """Move the links of these, and of all that they lead to, into a record."""
    found: dict[Linked, None] = {}
    pending = list(roots)
    while pending:
        member = pending.pop()
        if member not in found and (neighbours := list(_own_links(member))):
            found[member] = None
            pending += neighbours
    record = _Record(list(found))
    for number, member in enumerate(found):
        vars(member)["_recorded"] = record, number
        for name in member._LINKS:
            vars(member).pop(name, None)


def _own_links(member: Linked) -> Iterator[Linked]:
    """Nothing for an input or a parameter, nor for a member whose links are in an earlier graph's record."""
    for name in member._LINKS:
        link = vars(member).get(name)
        yield from filter(None, link if isinstance(link, list | tuple) else [link])


def _mapped(link: Any, function: Any) -> Any:
    return type(link)(map(function, link)) if isinstance(link, list | tuple) else function(link)
