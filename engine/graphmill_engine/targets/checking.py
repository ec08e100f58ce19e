"""Running the probes on a device against the reference, for `graphmill check`."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.node import Array
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.opening import open_target
from graphmill_engine.targets.probes import LARGE_PROBES, SMALL_PROBES, Feeds, Probe, difference

RUNS = 3
"""A card records the second run and replays the third."""
_TIMED_RUNS, _TIMED_SECONDS = 20, 0.25


class Finding(NamedTuple):
    """`difference` is from the reference, as a fraction of the largest value. `seconds` is the time of one run."""

    name: str
    difference: float
    tolerance: float
    seconds: float


Evaluate = Callable[[int], Sequence[Array]]
"""Gives the outputs of the run with that number."""


def compare(name: str, tolerance: float, on_device: Evaluate, on_reference: Evaluate) -> Finding:
    pairs = (pair for run in range(RUNS) for pair in zip(on_device(run), on_reference(run), strict=True))
    worst = max((difference(*pair) for pair in pairs), default=0.0)
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS:
        started = time.perf_counter()
        on_device(0)
        times.append(time.perf_counter() - started)
    return Finding(name, worst, tolerance, statistics.median(times))


def kernel_checks(device: str, threads: int | None) -> Iterator[tuple[str, Callable[[], Finding]]]:
    """Each probe's name, and a function that runs it."""
    for name, probe in (SMALL_PROBES | LARGE_PROBES).items():
        yield name, partial(_check, name, probe, device, threads)


def _check(name: str, probe: Probe, device: str, threads: int | None) -> Finding:
    feeds = Feeds()
    outputs, arguments = probe.build(feeds), [feeds.varied(run) for run in range(RUNS)]

    def evaluator(device: str) -> Evaluate:
        target = open_target(device, threads)
        plan = target.plan(list(feeds), outputs, Compilation(probe.options))
        return lambda run: target.execute(plan, arguments[run], Run(Limits()))

    return compare(name, probe.tolerance, evaluator(device), evaluator("numpy"))
