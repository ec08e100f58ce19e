"""Fills in the lists of a lattice criterion from the model's folder.

The paths in a model are those of the machine that trained it, and come from whoever sent the model. So only their base
names are used. The texts become an attribute, which is why a graph that is saved, called or sent needs no files.
"""

from graphmill_engine.graph.variables import Function
from graphmill_engine.ops.lattices.criterion import LATTICE_OP, base_name
from graphmill_engine.ops.lattices.phones import LISTS
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits

_BYTES_PER_CHARACTER = 20
"""While a list is parsed."""


class LatticeLists:
    """For one model. Each file is read once, however many nodes name it."""

    def __init__(self, folder: Folder | None, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._texts: dict[str, str | None] = {}
        self._bytes = 0

    def fill(self, function: Function) -> None:
        if function.op != LATTICE_OP or len(lists := dict(function.attributes.get("lists", {}))) == len(LISTS):
            return
        paths = {name: function.attributes.get(attribute, "") for name, attribute in LISTS.items()}
        if configuration := self._text(function.attributes.get("LatticeConfigPath", "")):
            paths.update(zip(LISTS, configuration.splitlines(), strict=False))
        for name, path in paths.items():
            if name not in lists and (text := self._text(path)) is not None:
                lists[name] = text
        if lists:
            function.attributes = {**function.attributes, "lists": lists}

    def _text(self, path: str) -> str | None:
        if (name := base_name(path)) not in self._texts:
            self._texts[name] = None
            if self._folder and (found := self._folder.by_base_name(name)):
                self._bytes += found.stat().st_size
                self._limits.check(
                    "memory", _BYTES_PER_CHARACTER * self._bytes, "The bytes that a lattice's lists need"
                )
                self._texts[name] = found.read_text("utf-8-sig", "replace")
        return self._texts[name]
