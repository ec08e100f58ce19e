"""One device's share of the pool: its queue, its resident models, and how it runs a batch.

Jobs go in and their answers come out. A model is loaded on first use, and the least recently used make room for it.
"""

import gc
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from graphmill_engine.pool.devices import Device
from graphmill_engine.pool.jobs import Answer, Job, Outcome
from graphmill_engine.pool.models import PooledModel, Profile, Resident, tenancy_of
from graphmill_engine.runtime.program import Program, compile
from graphmill_engine.runtime.request import Request, Result
from graphmill_engine.support.compiling import compiling
from graphmill_engine.support.errors import CancelledError, DeviceError, LimitError
from graphmill_engine.support.limits import Cancellation, Limits

_Value = TypeVar("_Value")

BatchObserver = Callable[[str, str, int, float], None]
"""Is told the model's name, the device's name, the number of requests and the seconds of each run."""


class DeviceFullError(DeviceError):
    """The device works, but has no room for this run."""


@dataclass(frozen=True, kw_only=True)
class DeviceStatus:
    """One device of a pool, at one moment. Memory is in bytes."""

    name: str
    description: str
    state: Literal["ready", "failed", "closed"]
    error: str | None
    workers: int
    running: int
    queued: int
    queue_limit: int
    memory_used: int
    memory_budget: int
    models: tuple[str, ...]
    """The resident models, least recently used first."""
    disabled_kernels: tuple[str, ...]
    dropped_candidates: tuple[str, ...] = ()
    """For a GPU, a line for each library routine that lost a trial there, and why."""


@dataclass(eq=False, slots=True)
class Stint:
    """A worker's time on one batch."""

    first: Job
    spare: bool
    threads: int = 0
    """The cores that it has taken, on a host device."""
    started: float = field(default_factory=time.perf_counter)
    compiling: bool = False
    compile_seconds: float = 0.0
    compile_cost: float = 0.0
    """The same time, by the lane's `clock`."""


@dataclass(eq=False)
class Lane:
    """`lock` is the whole pool's. It guards the queue, the counts and the residents, and is never held during a run."""

    device: Device
    lock: threading.Lock
    workers: int
    queue_limit: int
    budget: int
    cores: int
    limits: Limits
    on_batch: BatchObserver | None

    def __post_init__(self) -> None:
        self.wake = threading.Condition(self.lock)
        self.queue: deque[Job] = deque()
        self.wake_spare = threading.Condition(self.lock)
        self.stints: list[Stint] = []
        # On a busy server a worker waits for the GIL, which would make a tiny request look slow for ever.
        self.clock = time.thread_time if self.device.host else time.perf_counter
        """What the cost of a run is measured by."""
        self.error: str | None = None
        self.residents: OrderedDict[PooledModel, Resident] = OrderedDict()

    @property
    def running(self) -> int:
        return len(self.stints)

    @property
    def load(self) -> int:
        return len(self.stints) + len(self.queue)

    @property
    def memory_used(self) -> int:
        return sum(resident.memory for resident in self.residents.values())

    def status(self, closed: bool) -> DeviceStatus:
        return DeviceStatus(
            name=self.device.name,
            description=self.device.description,
            state="failed" if self.error else "closed" if closed else "ready",
            error=self.error,
            workers=self.workers,
            running=self.running,
            queued=len(self.queue),
            queue_limit=self.queue_limit,
            memory_used=self.memory_used,
            memory_budget=self.budget,
            models=tuple(model.name for model in self.residents if not tenancy_of(model).transient),
            disabled_kernels=self.device.disabled_kernels,
            dropped_candidates=self.device.dropped_candidates,
        )

    def use(self, model: PooledModel, action: Callable[[Program], _Value]) -> _Value:
        """Act on the model's program, loading it if need be. Out of memory, evict the others and try once more."""
        with self.lock:
            resident = self.residents.get(model) or self.residents.setdefault(model, Resident(model.weight_bytes))
            self.residents.move_to_end(model)
            resident.users += 1
        try:
            try:
                return action(self._program(model, resident))
            except MemoryError:
                pass  # Leaving this block frees what the failed attempt still holds.
            self._evict(down_to=0)
            gc.collect()
            self.device.release()
            try:
                return action(self._program(model, resident))
            except MemoryError as error:
                raise DeviceFullError(f"The device {self.device.name!r} is out of memory. {error}".strip()) from None
        finally:
            self._leave(model, resident)

    def _program(self, model: PooledModel, resident: Resident) -> Program:
        if resident.program is None:
            with compiling(), resident.loading:
                if resident.program is None:
                    self._evict(down_to=self.budget)
                    resident.program = self.device.load(model.graph, self.cores, self.limits)
        return resident.program

    def _leave(self, model: PooledModel, resident: Resident) -> None:
        before = resident.memory
        if resident.program is not None:
            resident.memory = max(resident.program.memory, model.weight_bytes)
        grew = resident.memory > before
        with self.lock:
            resident.users -= 1
            if resident.program is None and not resident.users and self.residents.get(model) is resident:
                del self.residents[model]
        if grew:
            self._evict(down_to=self.budget, spare=model)

    def _evict(self, down_to: int, spare: PooledModel | None = None) -> None:
        """Drop idle models, least recently used first, until the rest fit in `down_to` bytes."""
        with self.lock:
            excess = self.memory_used - down_to
            idle = [model for model, resident in self.residents.items() if not resident.users and model is not spare]
            evicted = []
            for model in idle:
                if excess <= 0 and down_to:
                    break
                evicted.append(self.residents.pop(model))
                excess -= evicted[-1].memory
        if evicted:
            evicted.clear()
            self.device.release()

    def check_fits(self, model: PooledModel) -> None:
        if model.weight_bytes > self.budget:
            raise LimitError(
                f"The weights of {model.name!r} take {model.weight_bytes:,} bytes, but the limit 'device_memory' "
                f"of {self.device.name!r} is {self.budget:,}.",
                "device_memory",
            )

    def estimate(self, job: Job) -> float | None:
        return job.profile.estimate(self.residents.get(job.model), job.size)

    def run(self, jobs: list[Job], threads: int, stop: Cancellation, stint: Stint | None = None) -> list[Answer]:
        """Evaluate jobs of one profile in one run."""
        first, count, started = jobs[0], len(jobs), time.perf_counter()
        requests, size = [job.request for job in jobs], sum(job.size for job in jobs) / count
        results, seconds = self.compute(first.model, first.profile, requests, size, threads, stop, stint)
        return [
            (job, Outcome(result, self.device.name, started - job.submitted, seconds, count))
            for job, result in zip(jobs, results, strict=True)
        ]

    def compute(
        self,
        model: PooledModel,
        profile: Profile,
        requests: list[Request],
        size: float,
        threads: int,
        stop: Cancellation,
        stint: Stint | None = None,
    ) -> tuple[list[Result], float]:
        """Each request's result, and the run's seconds. For several, the profile must have a merger.

        `size` is the requests' mean. Without a `stint`, the caller is an event loop and not a worker.
        """
        count, started, worked = len(requests), time.perf_counter(), self._work_done(stint)
        merger = profile.merger if count > 1 else None
        asked, rows = merger.merge(requests) if merger else (requests[0], [])
        request = Request(
            asked.inputs,
            asked.outputs,
            reductions=asked.reductions,
            gradients=asked.gradients,
            options=asked.options,
            state=asked.state,
            cancellation=stop,
            profile=asked.profile,
        )
        if stint:
            result = self._evaluate(stint.first, request, threads)
        elif (resident := self.residents.get(model)) and resident.program:
            with self.lock:
                if model in self.residents:
                    self.residents.move_to_end(model)
            result = resident.program.evaluate(request, threads=threads)
        else:
            raise CancelledError("The model has just been evicted, and only a worker may load it.")
        results = merger.split(result, rows) if merger else [result]
        seconds, cost = time.perf_counter() - started, self._work_done(stint) - worked
        profile.note_run(model, requests[0], started)
        profile.record(self.residents.get(model), size, cost / count)
        if self.on_batch:
            self.on_batch(model.name, self.device.name, count, seconds)
        return results, seconds

    def _work_done(self, stint: Stint | None) -> float:
        """A clock that stands still during a compilation, which says nothing of how long the next run will take."""
        return self.clock() - (stint.compile_cost if stint else 0.0)

    def _evaluate(self, job: Job, request: Request, threads: int) -> Result:
        model, tenancy = job.model, tenancy_of(job.model)
        first_time, tenancy.evaluated = not tenancy.evaluated, True
        if first_time and tenancy.transient and self.device.name == "cpu" and _suits_the_reference(job):
            return compile(model.graph, "numpy", limits=self.limits).evaluate(request)
        return self.use(model, lambda program: program.evaluate(request, threads=threads))


def _suits_the_reference(job: Job) -> bool:
    """Whether interpreting a graph is quicker than compiling it, and nobody asked for one device's exact bits."""
    if job.device or job.deterministic:
        return False
    return len(job.model.graph.functions) <= 256 and job.model.weight_bytes <= 4 << 20 and job.size <= 1 << 16
