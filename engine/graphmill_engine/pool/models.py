"""A graph as the pool knows it, and its presence on one device."""

import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.pool.batching import Merger, plan_merger
from graphmill_engine.program import Program, compile
from graphmill_engine.request import Request

log = logging.getLogger("graphmill.pool")

_Value = TypeVar("_Value")

# Clients choose the signatures, so what is remembered about them must be bounded.
_MOST_SIGNATURES = 256


def _remember(table: dict[Hashable, _Value], signature: Hashable, value: _Value) -> None:
    if len(table) >= _MOST_SIGNATURES:
        table.clear()
    table[signature] = value


class Model:
    """A graph that a pool can evaluate. Made by `Pool.add`."""

    def __init__(self, graph: Graph, name: str, transient: bool) -> None:
        self.graph = graph
        self.name = name
        self.token = object()
        """Stands for this model in tables that must not keep it alive."""
        self.transient = transient
        self.removed = False
        self.evaluated = False
        stored = (*graph.parameters, *graph.constants)
        self.weight_bytes: int = sum(getattr(variable.value, "nbytes", 0) for variable in stored)
        self._mergers: dict[Hashable, Merger | None] = {}

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def accepts_plain_batch(self, variable: Variable) -> bool:
        return compile(self.graph, "numpy").accepts_plain_batch(variable)

    def merger(self, signature: Hashable, request: Request) -> Merger | None:
        """How requests like this one merge into one run, or None if they must not."""
        try:
            return self._mergers[signature]
        except KeyError:
            pass
        try:
            merger = plan_merger(self.graph, request)
        except Exception:  # Each request can still be answered alone, with its own error if it has one.
            log.exception("The requests for %r could not be examined for batching.", self.name)
            merger = None
        _remember(self._mergers, signature, merger)
        return merger


@dataclass(eq=False)
class Resident:
    """A model's program on one device, and how long its requests have taken there."""

    memory: int
    program: Program | None = None
    users: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)
    _timings: dict[Hashable, tuple[float, float]] = field(default_factory=dict)

    def estimate(self, signature: Hashable, size: float) -> float | None:
        """The seconds that a request of `size` input elements should take, if one like it has run."""
        if (timing := self._timings.get(signature)) is None:
            return None
        known_size, seconds = timing
        return seconds * size / known_size if size > known_size else seconds

    def record(self, signature: Hashable, size: float, seconds: float) -> None:
        if signature is None:
            return
        # Noise only ever adds time, so a fast run is believed at once and a slow one by degrees.
        if (expected := self.estimate(signature, size)) is not None and seconds > expected:
            seconds = 0.9 * expected + 0.1 * seconds
        _remember(self._timings, signature, (max(size, 1), seconds))
