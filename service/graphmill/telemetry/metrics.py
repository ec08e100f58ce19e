"""Prometheus metrics. With several workers each writes to files in one folder, and a scrape adds them up.

Updating a series takes a lock, and a request would update a dozen. So requests and runs are only noted at first, and
`settle` adds many up before it touches the series.
"""

import os
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest, multiprocess

import graphmill_engine as gm

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MODEL = ("model", "version")
_MOST_NOTED = 256

Metric = TypeVar("Metric", Counter, Gauge, Histogram, Summary)
Values = dict[tuple[str, str], float]
"""One version's series, by their name and their label "size", which most lack."""
_Kind = tuple[str, int | str, "ModelMetrics | None", bool]
"""A request's route, status and model, and whether it was evaluated."""
_Answer = tuple[float, float, float, int]
"""A request's seconds in all, in the queue and in its run, and its samples."""


class Metrics:
    """Any thread may call `batch`, `model`, `text` and `values`. The last two show what has been settled."""

    def __init__(self) -> None:
        self.shared = SHARED_FOLDER_VARIABLE in os.environ
        """Whether another worker may be asked for this one's counts, which then should be settled promptly."""
        self._registry = CollectorRegistry()
        self._answers: defaultdict[_Kind, list[_Answer]] = defaultdict(list)
        self._noted = 0
        self._runs: deque[tuple[str, int, float, float]] = deque()

        def metric(kind: type[Metric], name: str, text: str, labels: Iterable[str] = _MODEL, **options: Any) -> Metric:
            return kind(f"graphmill_{name}", text, labels, registry=self._registry, **options)

        def seconds(name: str, text: str) -> Histogram:
            return metric(Histogram, f"{name}_seconds", text, buckets=_SECONDS)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return metric(Gauge, name, text, labels, multiprocess_mode="livesum")

        self._requests = cache(metric(Counter, "requests", "Requests answered.", ("route", "status")).labels)
        self.total = seconds("request", "Time from the arrival of a successful evaluation to its reply.")
        self.queue = seconds("queue", "Time that an evaluation waited for a device.")
        self.compute = seconds("compute", "Time of the run that an evaluation was part of.")
        self.failed = metric(Summary, "failed_seconds", "Time of failed evaluations.")
        self.samples = metric(Counter, "samples", "Samples or sequences evaluated.")
        self.last = metric(
            Gauge, "last_evaluation_timestamp_seconds", "When a model was last evaluated.", multiprocess_mode="max"
        )
        self.batch_size = metric(Histogram, "batch_size", "Requests merged into one run.", buckets=_BATCH_SIZES)
        self.runs = metric(Summary, "run_seconds", "Time of runs, by the requests in them.", (*_MODEL, "size"))
        self._memory = gauge("device_memory_bytes", "Memory of the resident models.", "device")
        self._budget = gauge("device_memory_budget_bytes", "Memory that resident models may take.", "device")
        self._queued = gauge("device_queued_requests", "Requests waiting.", "device")
        self._running = gauge("device_running_requests", "Requests running.", "device")
        self._up = gauge("device_up", "Workers for which the device can take work.", "device")
        self._streams = gauge("open_sequences", "Streams whose state the server holds.")
        self.inline = ModelMetrics(self, "", "")
        self._models = {"": self.inline}

    def model(self, name: str, version: int) -> "ModelMetrics":
        label = f"{name}/{version}"
        return self._models.get(label) or self._models.setdefault(label, ModelMetrics(self, name, str(version)))

    def forget(self, name: str, version: int) -> None:
        """Drop a removed model's series, unless they are in the workers' shared files, which only grow."""
        self.settle()
        model = self._models.pop(f"{name}/{version}", None)
        if model and not self.shared:
            for metric in (self.total, self.queue, self.compute, self.failed, self.samples, self.last, self.batch_size):
                metric.remove(*model.labels)
            for size in list(model.runs):
                self.runs.remove(*model.labels, size)

    def batch(self, label: str, device: str, requests: int, seconds: float) -> None:
        self._runs.append((label, requests, seconds, time.time()))

    def answered(
        self,
        route: str,
        status: int | str,
        model: "ModelMetrics | None",
        seconds: float,
        outcome: gm.Outcome | None,
        samples: int,
    ) -> None:
        """Note a request. One for a model has failed, unless it has an `outcome`."""
        answer = (seconds, outcome.queue_seconds, outcome.compute_seconds, samples) if outcome else (seconds, 0, 0, 0)
        self._answers[route, status, model, outcome is not None].append(answer)
        self._noted += 1
        if self._noted >= _MOST_NOTED:
            self.settle()

    def settle(self) -> None:
        """Put what has been noted into the series."""
        answers, self._answers, self._noted = self._answers, defaultdict(list), 0
        for (route, status, model, evaluated), alike in answers.items():
            self._requests(route, status).inc(len(alike))
            if model:
                model.count(alike, evaluated)
        runs: defaultdict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
        for _ in range(len(self._runs)):
            label, requests, seconds, when = self._runs.popleft()
            runs[label, requests].append((seconds, when))
        for (label, requests), times in runs.items():
            if model := self._models.get(label):
                model.ran(requests, times)

    def gauge(self, devices: Iterable[gm.DeviceStatus], streams: int) -> None:
        for device in devices:
            self._memory.labels(device.name).set(device.memory_used)
            self._budget.labels(device.name).set(device.memory_budget)
            self._queued.labels(device.name).set(device.queued)
            self._running.labels(device.name).set(device.running)
            self._up.labels(device.name).set(device.state == "ready")
        self._streams.set(streams)

    def text(self) -> bytes:
        return generate_latest(self._all_workers())

    def values(self) -> dict[tuple[str, ...], Values]:
        """By the labels "model" and "version"."""
        found: dict[tuple[str, ...], Values] = {}
        for sample in (sample for metric in self._all_workers().collect() for sample in metric.samples):
            of_version = found.setdefault(tuple(sample.labels.get(label, "") for label in _MODEL), {})
            of_version[sample.name.removeprefix("graphmill_"), sample.labels.get("size", "")] = sample.value
        return found

    def _all_workers(self) -> CollectorRegistry:
        if not self.shared:
            return self._registry
        _forget_dead_workers(Path(os.environ[SHARED_FOLDER_VARIABLE]))
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return registry


class ModelMetrics:
    """The series of one version of a model, looked up once."""

    def __init__(self, metrics: Metrics, name: str, version: str) -> None:
        self.labels = labels = name, version
        self.runs: dict[int, Summary] = {}
        self._all_runs = metrics.runs
        self._total = metrics.total.labels(*labels)
        self._queue = metrics.queue.labels(*labels)
        self._compute = metrics.compute.labels(*labels)
        self._failed = metrics.failed.labels(*labels)
        self._latest = 0.0
        self._samples = metrics.samples.labels(*labels)
        self._last = metrics.last.labels(*labels)
        self._batch_size = metrics.batch_size.labels(*labels)

    def count(self, answers: Sequence[_Answer], evaluated: bool) -> None:
        total, queue, compute, samples = zip(*answers, strict=True)
        if not evaluated:
            _summarise(self._failed, total)
            return
        _sort_into(self._total, _SECONDS, total)
        _sort_into(self._queue, _SECONDS, queue)
        _sort_into(self._compute, _SECONDS, compute)
        self._samples.inc(sum(samples))

    def ran(self, requests: int, times: Sequence[tuple[float, float]]) -> None:
        """Runs of this many requests: the seconds that each took, and when it ended."""
        seconds, ends = zip(*times, strict=True)
        _sort_into(self._batch_size, _BATCH_SIZES, [requests] * len(times))
        self._latest = max(self._latest, ends[-1])
        self._last.set(self._latest)
        if requests not in self.runs:
            self.runs[requests] = self._all_runs.labels(*self.labels, requests)
        _summarise(self.runs[requests], seconds)


# prometheus_client can only observe one value at a time, so these two reach for the counters inside its series.


def _summarise(series: Summary, values: Sequence[float]) -> None:
    series._count.inc(len(values))  # noqa: SLF001
    series._sum.inc(sum(values))  # noqa: SLF001


def _sort_into(series: Histogram, bounds: Sequence[float], values: Sequence[float]) -> None:
    series._sum.inc(sum(values))  # noqa: SLF001
    values, start = sorted(values), 0
    while start < len(values):
        bucket = bisect_left(bounds, values[start])
        end = bisect_right(values, bounds[bucket]) if bucket < len(bounds) else len(values)
        series._buckets[bucket].inc(end - start)  # noqa: SLF001
        start = end


def _forget_dead_workers(folder: Path) -> None:
    """A killed worker's counts still hold, but its memory and its queue went with it."""
    if os.name != "posix":
        return
    for file in folder.glob("gauge_livesum_*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except OSError:
            with suppress(FileNotFoundError):
                file.unlink()
