"""A graph as the pool knows it, its presence on one device, and what its requests have shown."""

import logging
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from graphmill_engine.graph.graph import Graph, weight_bytes
from graphmill_engine.pool.batching import Merger, plan_merger
from graphmill_engine.runtime.program import Program
from graphmill_engine.runtime.query import Question, question_of
from graphmill_engine.runtime.request import Request
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.compiling import compiling
from graphmill_engine.support.options import Options

log = logging.getLogger("graphmill.pool")

# Clients choose the signatures, so what is remembered about them must be bounded.
_MOST_SIGNATURES = 256
_MOST_USUAL_QUESTIONS = 4
_USUAL_SECONDS = 300


@dataclass(eq=False)
class Resident:
    """A model's program on one device."""

    memory: int
    program: Program | None = None
    users: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)


class Profile:
    """What is known of a model's requests that share a signature: how they merge, and how long they take."""

    def __init__(self) -> None:
        self.merger: Merger | None = None
        self.question: Question | None = None
        """Known from its second run on. What is asked only once is not worth compiling ahead."""
        self.runs = 0
        self.last_run = 0.0
        self._examined = False
        self._timings: WeakKeyDictionary[Resident, tuple[float, float]] = WeakKeyDictionary()

    def can_merge(self, model: "PooledModel", request: Request) -> bool:
        """Find the `merger`, if that has not been tried."""
        if not self._examined:
            try:
                with compiling():
                    self.merger = plan_merger(model.graph, request)
            except Exception:  # Each request can still be answered alone, with its own error if it has one.
                log.exception("The requests for %r could not be examined for batching.", model.name)
            self._examined = True
        return self.merger is not None

    def note_run(self, model: "PooledModel", request: Request, started: float) -> None:
        self.runs += 1
        self.last_run = started
        if self.question is None and self.runs > 1:
            self.question = question_of(request, model.graph, Options())

    def estimate(self, resident: Resident | None, size: float) -> float | None:
        """The seconds that a request of `size` input elements should take, if one like it has run there."""
        if resident is None or (timing := self._timings.get(resident)) is None:
            return None
        known_size, seconds = timing
        return seconds * size / known_size if size > known_size else seconds

    def record(self, resident: Resident | None, size: float, seconds: float) -> None:
        # Noise only ever adds time, so a fast run is believed at once and a slow one by degrees.
        if (expected := self.estimate(resident, size)) is not None and seconds > expected:
            seconds = 0.9 * expected + 0.1 * seconds
        if resident:
            self._timings[resident] = max(size, 1), seconds


@dataclass(eq=False)
class Tenancy:
    """The pool's own notes on a model."""

    transient: bool
    generates: bool
    removed: bool = False
    evaluated: bool = False
    _profiles: Recent[Hashable, Profile] = field(default_factory=lambda: Recent(_MOST_SIGNATURES))

    def profile(self, signature: Hashable) -> Profile:
        if signature is None:  # A request that is like no other.
            return Profile()
        return self._profiles.get(signature) or self._profiles.remember(signature, Profile())

    def usual_questions(self) -> list[Question]:
        """Those of the last minutes that have been asked most."""
        since = time.perf_counter() - _USUAL_SECONDS
        recent = sorted(
            (each for each in self._profiles.values() if each.last_run > since), key=lambda each: -each.runs
        )
        return list(dict.fromkeys(each.question for each in recent if each.question))[:_MOST_USUAL_QUESTIONS]


class PooledModel:
    """A graph that a pool can evaluate. Only `Pool.add` makes one."""

    def __init__(self, graph: Graph, name: str, transient: bool) -> None:
        self.graph = graph
        self.name = name
        self.weight_bytes = weight_bytes(graph)
        self._tenancy = Tenancy(transient, any(function.op == "Generate" for function in graph.functions))

    def __repr__(self) -> str:
        return f"PooledModel({self.name!r})"


def tenancy_of(model: PooledModel) -> Tenancy:
    return model._tenancy
