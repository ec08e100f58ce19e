"""A library is a candidate for some work, and never a requirement: a generated kernel, the plain way, can do it all.

The first time that a step meets sizes of some magnitude, it holds a trial on made-up arrays. A candidate that fails,
or whose result differs from the plain way's, is dropped. Of the rest and the plain way, the fastest is kept. Where
results must be repeatable nothing is timed: each exact size gets the first candidate that is right.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from graphmill_engine.compiler.plan import holds_a_size
from graphmill_engine.core.node import Array, DType, Node
from graphmill_engine.support.caching import Recent
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.launching import Values
from graphmill_engine.targets.cuda.libraries import Library, LibraryError, NoKernelError
from graphmill_engine.targets.cuda.steps import Sizes, shape_of
from graphmill_engine.targets.cuda.streams import Stream, Trace, current_stream
from graphmill_engine.targets.cuda.trial_data import Recipe, TrialData
from graphmill_engine.targets.cuda.verdicts import DIFFERED, FAILED, NO_KERNEL, SLOWER

Way = Callable[[Values], None]
"""Queues the work for one set of sizes."""

PLAIN = "the generated kernel"
_TOLERANCES = {"float64": 1e-12, "float32": 5e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""By the type of a result, as a fraction of its largest value. TF32 misses that of float32, and Winograd meets it."""
_TIMED_RUNS = 3
_MOST_SIZES = 512


def tolerance_of(dtype: DType) -> float:
    return _TOLERANCES.get(dtype.name, 0.0)


class Candidate(ABC):
    name: str
    library: type[Library]

    @abstractmethod
    def way(self, known: Sizes) -> Way | None:
        """None if it cannot take these sizes."""


class Work(NamedTuple):
    """What a trial needs to know of a step."""

    label: str
    identity: Hashable
    """Steps with the same one share their verdicts, in any program."""
    recipes: Mapping[Node, Recipe | None]
    """For every array that any of the ways reads. With None, the request's own is used."""
    output: Node
    tolerance: float


class Contest:
    """Runs one step's work in the way that won its trial."""

    def __init__(self, card: Card, work: Work, candidates: Sequence[Candidate], deterministic: bool) -> None:
        self._card, self._work, self._candidates, self._deterministic = card, work, candidates, deterministic
        self._chosen: Recent[tuple[int, ...], tuple[str, Way | None]] = Recent(_MOST_SIZES)

    def run(self, values: Values, known: Sizes, extent: tuple[int, ...], plain: Way) -> None:
        """`extent` is what the time of the work depends on."""
        sizes = tuple(known.values())
        name, way = self._chosen.get(sizes) or self._chosen.remember(sizes, self._choose(values, known, extent, plain))
        if way is not None:
            try:
                return way(values)
            except LibraryError as error:  # It won its trial on other sizes, or at other addresses.
                self._drop(name, error, extent)
                self._chosen.remember(sizes, (PLAIN, None))
        return plain(values)

    def _choose(self, values: Values, known: Sizes, extent: tuple[int, ...], plain: Way) -> tuple[str, Way | None]:
        ways = {candidate.name: way for candidate in self._candidates if (way := candidate.way(known))}
        if not ways:
            return PLAIN, None
        magnitude = extent if self._deterministic else tuple(size.bit_length() for size in extent)
        key, verdicts = (self._work.identity, self._deterministic, magnitude, *ways), self._card.verdicts
        if (winner := verdicts.winners.get(key)) is None:
            for node in [node for node, recipe in self._work.recipes.items() if recipe is None]:
                current_stream().device(values[node])  # The run needs this copy too, so it is not made aside.
            try:
                with verdicts.trying, current_stream().aside():
                    winner = verdicts.winners.get(key) or self._hold_trial(values, known, extent, plain, ways)
                    verdicts.winners.remember(key, winner)
            except MemoryError:
                if self._deterministic:  # The result must not depend on how full the card was.
                    raise
                winner = PLAIN
        return winner, ways.get(winner)

    def _hold_trial(
        self, values: Values, known: Sizes, extent: tuple[int, ...], plain: Way, ways: Mapping[str, Way]
    ) -> str:
        work, stream, data = self._work, current_stream(), TrialData(self._card)
        made_up = dict(values)
        for node, recipe in work.recipes.items():
            if recipe and not holds_a_size(node):
                made_up[node] = data.made_up(shape_of(node.shape, known), node.dtype, recipe)

        def attempt(way: Way) -> tuple[Array, Trace]:
            # A step may write only a part of its buffer, so the rest starts the same each time.
            output = data.made_up(shape_of(work.output.shape, known), work.output.dtype, Recipe(seed=0))
            trace = stream.trace = Trace()
            way({**made_up, work.output: output})
            stream.trace = None
            return output, trace

        expected, trace = attempt(plain)
        seconds, as_graph = {PLAIN: math.inf}, "replay" not in self._card.disabled
        if not self._deterministic:
            try:
                seconds[PLAIN] = _seconds(stream, trace, as_graph)
            except RuntimeError:  # If no graph can be captured, that is no fault of the candidates.
                seconds[PLAIN], as_graph = _seconds(stream, trace, False), False
        for name, way in ways.items():
            try:
                found, trace = attempt(way)
                if not (difference := data.difference(found, expected)) <= work.tolerance:
                    how = "in its NaNs" if math.isinf(difference) else f"by {difference:.1e} of the largest value"
                    self._card.verdicts.drop(name, DIFFERED, f"{self._described(extent)}, {how}.")
                elif self._deterministic:
                    return name
                else:
                    seconds[name] = _seconds(stream, trace, as_graph)
            except MemoryError:
                raise
            except Exception as error:
                stream.trace = None
                self._drop(name, error, extent)
                stream.handle.synchronize()  # If it has brought the card down, this says so.
        winner = min(seconds, key=seconds.__getitem__)
        for name in [name for name in seconds if name not in (winner, PLAIN)]:
            times = f"{seconds[name] * 1e6:.0f} us, against {seconds[winner] * 1e6:.0f} us for {winner}"
            self._card.verdicts.drop(name, SLOWER, f"{self._described(extent)} took {times}.")
        return winner

    def _described(self, extent: tuple[int, ...]) -> str:
        return f"{self._work.label} of {' x '.join(map(str, extent))}"

    def _drop(self, name: str, error: Exception, extent: tuple[int, ...]) -> None:
        reason = NO_KERNEL if isinstance(error, NoKernelError) else FAILED
        self._card.verdicts.drop(name, reason, f"{self._described(extent)}. {error}")


def _seconds(stream: Stream, trace: Trace, as_graph: bool) -> float:
    """The card's own time. As a CUDA graph, the work shows no delay from Python, and proves fit to be recorded."""
    handle = stream.handle
    actions = [stream.capture(trace.actions).launch] if as_graph else trace.actions
    events = [handle.record()]
    for _ in range(_TIMED_RUNS):
        for action in actions:
            action(handle)
        events.append(handle.record())
    handle.synchronize()
    return float(min(map(stream.cupy.cuda.get_elapsed_time, events, events[1:]))) / 1000
