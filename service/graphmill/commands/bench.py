"""`graphmill bench`: a model's latency, throughput and profile."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Option

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.inputs import made_up, read_inputs
from graphmill.commands.shared import first_device, load_model, local_settings, printable
from graphmill.wire.tensors import is_optional

_PROFILED_RUNS = 5


def bench(
    model: arguments.Model,
    batch_sizes: Annotated[
        list[int] | None, Option("--batch-size", "-b", metavar="N", min=1, help="Repeats. By default 1.")
    ] = None,
    steps: Annotated[
        int, Option(metavar="N", min=1, help="The length of a made-up sequence, and of any other free dimension.")
    ] = 32,
    inputs: arguments.Inputs = None,
    lengths: arguments.Lengths = None,
    outputs: arguments.Outputs = None,
    seconds: Annotated[float, Option("--seconds", metavar="SECONDS", min=0, help="For each batch size.")] = 2.0,
    top: Annotated[int, Option(metavar="N", min=0, help="How many of the slowest kernels to show.")] = 15,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    precision: arguments.Precision = None,
) -> None:
    """Time a model, and show which nodes take the time.

    Inputs that are not given are made up, unless they have a default. With --precision bfloat16, also shows what that
    gains over float32, and how far the outputs move.
    """
    settings, console = local_settings(device=device, threads=threads, precision=precision), Console(highlight=False)
    device, started = first_device(settings), time.perf_counter()
    graph = load_model(model, settings)
    program = gm.compile(graph, device, settings.threads, options=settings.options, limits=settings.limits)
    program.prepare(outputs)
    console.print(f"Loaded and compiled for {device} in {time.perf_counter() - started:.2f} s.", markup=False)
    given = {graph.find(name): value for name, value in read_inputs(graph, inputs, lengths, settings).items()}

    table = Table("Batch", "Median, ms", "99th percentile, ms", "Runs a second", "Samples a second", box=None)
    gains = Table("Batch", "float32, ms", "Speed-up", Column("Output", overflow="fold"), "Moves by", box=None)
    exact = None
    if settings.precision != "float32":
        options = replace(settings.options, precision="float32")
        exact = gm.compile(graph, device, settings.threads, options=options, limits=settings.limits)
    for size in batch_sizes or [1]:
        values = {
            variable.uid: given[variable] if variable in given else made_up(variable, program, size, steps)
            for variable in graph.inputs
            if variable in given or not is_optional(variable)
        }
        times = _time(partial(program.run, values, outputs), seconds)
        rate, samples = len(times) / sum(times), _batch_size(values, size)
        latencies = (f"{1e3 * duration:.3g}" for duration in np.percentile(times, [50, 99]))
        table.add_row(str(samples), *latencies, f"{rate:,.1f}", f"{rate * samples:,.1f}")
        if exact:
            before = statistics.median(_time(partial(exact.run, values, outputs), seconds))
            cells = [str(samples), f"{1e3 * before:.3g}", f"{before / statistics.median(times):.2f}"]
            name, change = _largest_change(program, exact, gm.Request(values, outputs))
            gains.add_row(*cells, Text(printable(name)), f"{change:.2g}")
    console.print(table)
    if gains.rows:
        console.print("\nAgainst float32, with the output that moves most, relative to its largest value:")
        console.print(gains)
    if top:
        console.print(f"\nThe slowest kernels at batch {samples}:")
        console.print(_profile([program.profile(values, outputs) for _ in range(_PROFILED_RUNS)], top))


def _batch_size(values: dict[str, Any], asked: int) -> int:
    """That of the inputs, which differs from the one asked for if they were given or the model fixes it."""
    counts: list[int] = []
    for value in values.values():
        if isinstance(value, gm.Sequences):
            value = np.asarray(value.lengths)
        counts += [len(value)] if isinstance(value, list) else getattr(value, "shape", ())
    return asked if asked in counts or not counts else int(counts[0])


def _time(call: Callable[[], object], seconds: float) -> list[float]:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def _largest_change(program: gm.Program, exact: gm.Program, request: gm.Request) -> tuple[str, float]:
    """Unlike `run`, `evaluate` carries no state on, so both answers draw the same random numbers."""
    found, expected = program.evaluate(request).outputs, exact.evaluate(request).outputs
    changes = {name: _change(_elements(found[name]), _elements(expected[name])) for name in expected}
    return max(changes.items(), key=lambda item: item[1])


def _elements(value: Any) -> NDArray[np.float64]:
    if isinstance(value, gm.Sequences):
        value = value.data
    parts = value if isinstance(value, list) else [value]
    return np.concatenate([np.zeros(0), *(np.asarray(part).astype(np.float64).ravel() for part in parts)])


def _change(found: NDArray[np.float64], expected: NDArray[np.float64]) -> float:
    """Infinite if the size differs, or a value that is not finite."""
    if found.size != expected.size:
        return np.inf
    finite = np.isfinite(found) & np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(found[finite] - expected[finite]).max(initial=0)
    return float(difference / (np.abs(expected[finite]).max(initial=0) or 1))


def _profile(runs: Sequence[Sequence[Any]], top: int) -> Table:
    by_step: defaultdict[tuple[str, str, tuple[str, ...]], list[float]] = defaultdict(lambda: [0.0] * len(runs))
    for number, steps in enumerate(runs):
        for step in steps:
            by_step[step.op, step.backend, step.nodes][number] += step.seconds
    medians = {step: statistics.median(seconds) for step, seconds in by_step.items()}
    table = Table("ms", "Share", "Op", "Back end", Column("Nodes", overflow="fold"), box=None)
    for (op, backend, nodes), seconds in sorted(medians.items(), key=lambda item: -item[1])[:top]:
        names = ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")
        share = seconds / sum(medians.values())
        table.add_row(f"{1e3 * seconds:.3f}", f"{share:.0%}", op, backend, Text(printable(names)))
    return table
