"""Matches the streams of a data set with the inputs of a model: by a flag, by name, then by a unique dimension."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Block, Column, width
from graphmill_engine.data.evaluation.roles import Roles, has_sequences
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.table_cells import LABEL_NAME
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import InputError, listing, suggestion


@dataclass
class Seen:
    """A stream, going by the start of the data."""

    name: str
    column: Column
    guessed: bool
    """The file does not state the dimension."""
    textual: bool

    @property
    def open(self) -> bool:
        return self.guessed and isinstance(self.column.rows, Sparse)

    @property
    def dim(self) -> int:
        rows = self.column.rows
        return int(rows.indices.max(initial=0)) + 1 if self.guessed and isinstance(rows, Sparse) else width(rows)

    @property
    def looks_like_labels(self) -> bool:
        return LABEL_NAME.fullmatch(self.name) is not None or "label" in self.name.lower()

    @property
    def may_be_classes(self) -> bool:
        """One number for each sample, which can stand for a one-hot vector."""
        return self.dim == 1 and not isinstance(self.column.rows, Sparse)

    def fit(self, size: int | None) -> int:
        """From 3, the same dimension, to 0. Sparse indices give only a least dimension, but mostly come near it."""
        if size is None or self.dim == size:
            return 3
        return 0 if not self.open or self.dim > size else 2 if 2 * self.dim > size else 1

    def __str__(self) -> str:
        return f"{self.name[:80]!r} ({'at least ' * self.open}{self.dim})"


def _best(streams: list[Seen], size: int | None, least: int = 1) -> list[Seen]:
    top = max([least, *(stream.fit(size) for stream in streams)])
    return [stream for stream in streams if stream.fit(size) == top]


class Binding:
    def __init__(self, roles: Roles, start: Block, source: Source) -> None:
        self.roles = roles
        self.streams = {
            name: Seen(name, column, name in source.guessed, name in source.textual)
            for name, column in start.columns.items()
        }
        self.fed: dict[Variable, Seen] = {}

    def stream(self, name: str) -> Seen:
        if name not in self.streams:
            hint = suggestion(name, self.streams)
            raise InputError(f"The data has no stream {name[:80]!r}.{hint} It has {listing(self.streams)}.")
        return self.streams[name]

    def _free(self) -> list[Seen]:
        taken = {stream.name for stream in self.fed.values()}
        return [stream for name, stream in self.streams.items() if name not in taken]

    def bind(self, given: Mapping[str, str], labels: str | bool) -> None:
        """`labels` names the stream of labels, or says whether to look for one."""
        roles = self.roles
        for text, name in given.items():
            if (variable := roles.graph.find(text)).kind in ("parameter", "constant"):
                known = listing(each.label for each in roles.graph.inputs)
                raise InputError(
                    f"{text!r} is not an input or a node, so no stream can feed it. The inputs are {known}."
                )
            self.fed[variable] = self.stream(name)
        if isinstance(labels, str) and len(roles.predictions) == 1:
            self.fed.setdefault(next(iter(roles.predictions)), self.stream(labels))
        inputs = [variable for variable in roles.inputs if labels or variable not in roles.predictions]
        for spell in str, str.casefold:
            for variable in (*inputs, *roles.optional):
                named = [s for s in self._free() if spell(s.name) in (spell(variable.name), spell(variable.uid))]
                if variable not in self.fed and len(named) == 1:
                    self.fed[variable] = named[0]
        features = [variable for variable in inputs if variable not in self.fed and variable not in roles.predictions]
        free = [stream for stream in self._free() if stream.name != labels]
        options = {}
        for variable in features:
            fitting = _best([stream for stream in free if not stream.looks_like_labels], roles.size(variable))
            options[variable] = fitting or _best(free, roles.size(variable), least=3)
        claims = [stream.name for fitting in options.values() for stream in fitting]
        for variable, found in options.items():
            if len(found) == 1 and claims.count(found[0].name) == 1:
                self.fed[variable] = found[0]
        for variable in inputs:
            if variable in roles.predictions and variable not in self.fed and (stream := self.labels_for(variable)):
                self.fed[variable] = stream

    def labels_for(self, variable: Variable) -> Seen | None:
        """The one unbound stream that suits a prediction or an input of labels, by its name or its shape."""
        size, free = self.roles.size(variable), self._free()
        named = [s for s in free if s.looks_like_labels and (s.fit(size) or s.may_be_classes)]
        if len(named) == 1 or size is None or not self.fed:
            return named[0] if len(named) == 1 else None
        steps = [stream.column.lengths for stream in self.fed.values()]
        if not has_sequences(variable) and any(map(has_sequences, self.fed)):
            steps = [np.ones_like(steps[0])]
        aligned = [s for s in free if any(np.array_equal(s.column.lengths, lengths) for lengths in steps)]
        return found[0] if len(found := _best(aligned, size, least=2)) == 1 else None

    def require(self, needed: list[Variable]) -> None:
        for variable in needed:
            if variable not in self.fed:
                key, size = self.roles.graph.key(variable), self.roles.size(variable)
                streams = ", ".join(map(str, list(self.streams.values())[:20]))
                many = len(_best(self._free(), size)) > 0
                raise InputError(
                    f"{'It is not clear which stream feeds' if many else 'No stream fits'} the input {key!r} "
                    f"(dimension {size or 'free'}). The streams are {streams}. "
                    f"Bind one to it, as in --bind {key}=STREAM."
                )
