"""A graph as the pool knows it, and its presence on one device."""

import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

from graphmill_engine.graph.graph import Graph
from graphmill_engine.pool.batching import Merger, plan_merger
from graphmill_engine.runtime.program import Program
from graphmill_engine.runtime.request import Request
from graphmill_engine.support.caching import Recent

log = logging.getLogger("graphmill.pool")

# Clients choose the signatures, so what is remembered about them must be bounded.
_MOST_SIGNATURES = 256


class PooledModel:
    """A graph that a pool can evaluate. Only `Pool.add` makes one, and only the pool uses the underscored members."""

    def __init__(self, graph: Graph, name: str, transient: bool) -> None:
        self.graph = graph
        self.name = name
        self.weight_bytes = _weight_bytes(graph)
        self._transient = transient
        self._removed = False
        self._evaluated = False
        self._mergers: Recent[Hashable, tuple[Merger | None]] = Recent(_MOST_SIGNATURES)

    def __repr__(self) -> str:
        return f"PooledModel({self.name!r})"

    def _merger(self, signature: Hashable, request: Request) -> Merger | None:
        """How requests like this one merge into one run, or None if they must not."""
        if known := self._mergers.get(signature):
            return known[0]
        try:
            merger = plan_merger(self.graph, request)
        except Exception:  # Each request can still be answered alone, with its own error if it has one.
            log.exception("The requests for %r could not be examined for batching.", self.name)
            merger = None
        return self._mergers.remember(signature, (merger,))[0]


def _weight_bytes(graph: Graph) -> int:
    """Of parameters, constants and inputs' defaults, and of the arrays inside the bodies of branches and loops."""
    total = 0
    pending = [variable.value for variable in graph.variables]
    pending += [value for function in graph.functions for value in function.attributes.values()]
    while pending:
        value = pending.pop()
        total += getattr(value, "nbytes", 0)
        pending += getattr(value, "initializers", {}).values()
        pending += [attribute.value for step in getattr(value, "steps", ()) for attribute in step.attributes.values()]
    return total


@dataclass(eq=False)
class Resident:
    """A model's program on one device, and how long its requests have taken there."""

    memory: int
    program: Program | None = None
    users: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)
    _timings: Recent[Hashable, tuple[float, float]] = field(default_factory=lambda: Recent(_MOST_SIGNATURES))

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
        self._timings.remember(signature, (max(size, 1), seconds))
