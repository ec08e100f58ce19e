"""The pool: routes requests to devices, batches what is queued, and survives a device's failure."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Self

from graphmill_engine.errors import BusyError, CancelledError, DeviceError, InputError, listing
from graphmill_engine.graph.graph import Graph
from graphmill_engine.host import host_cores
from graphmill_engine.limits import Cancellation, Limits
from graphmill_engine.pool.batching import Merger
from graphmill_engine.pool.devices import Device, find_devices
from graphmill_engine.pool.inline import InlineRunner
from graphmill_engine.pool.jobs import Job, Outcome
from graphmill_engine.pool.lanes import BatchObserver, DeviceFullError, DeviceStatus, Lane
from graphmill_engine.pool.models import Model
from graphmill_engine.request import Request

log = logging.getLogger("graphmill.pool")

_BATCH_SECONDS = 0.1
"""A batch stops growing at this estimate, since its first request waits for its last."""
_WATCH_SECONDS = 0.01
_MOST_FAULTS = 2
"""A request that has brought down this many devices is not offered to another."""


class Pool:
    """Evaluates requests on a set of devices. Every method may be called from any thread.

    `workers`, `queue` (waiting requests) and `memory` (bytes of resident models) hold for each device. `threads` is
    the number of cores that host devices share, and `batch` the most requests in one run.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] = ("auto",),
        *,
        workers: int | None = None,
        threads: int | None = None,
        queue: int = 256,
        memory: int | None = None,
        batch: int = 64,
        limits: Limits | None = None,
        on_batch: BatchObserver | None = None,
    ) -> None:
        for name, value in {"workers": workers, "threads": threads, "memory": memory, "batch": batch}.items():
            if value is not None and value < 1:
                raise InputError(f"A pool's {name!r} must be at least 1, but it is {value}.")
        if queue < 0:
            raise InputError(f"A pool's 'queue' must be at least 0, but it is {queue}.")
        self._limits = limits or Limits()
        self._cores = self._free_cores = threads or host_cores()
        self._batch = batch
        self._lock = threading.Lock()
        self._lanes = [
            Lane(
                device,
                self._lock,
                workers or device.workers,
                queue,
                memory or device.memory,
                self._cores,
                self._limits,
                on_batch,
            )
            for device in find_devices([devices] if isinstance(devices, str) else devices, self._cores)
        ]
        self._jobs: set[Job] = set()  # queued or on a worker, and not yet answered
        self._inline = InlineRunner(self._lanes, batch, self._accept, self._forget_if_removed)
        self._drained = threading.Condition(self._lock)
        self._watching = threading.Event()
        self._closed = self._stopped = False
        self._threads = [threading.Thread(target=self._watch, name="graphmill-deadlines", daemon=True)] + [
            threading.Thread(target=self._work, args=(lane,), name=f"graphmill-{lane.device.name}", daemon=True)
            for lane in self._lanes
            for _ in range(lane.workers)
        ]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ready(self) -> bool:
        """Whether some device can take work."""
        return not self._closed and any(not lane.error for lane in self._lanes)

    def status(self) -> list[DeviceStatus]:
        with self._lock:
            return [lane.status(self._closed) for lane in self._lanes]

    def add(self, graph: Graph, name: str = "", *, transient: bool = False) -> Model:
        """Make a graph known. A small `transient` one is interpreted the first time, and compiled if it comes again."""
        return Model(graph, name, transient)

    def prepare(self, model: Model, device: str | None = None) -> None:
        """Load a model and compile its own outputs, on the named device or on the one that would get its work."""
        while True:
            with self._lock:
                lane = self._candidates(model, device)[0]
            try:
                return lane.use(model, lambda program: program.prepare())
            except DeviceFullError:
                raise
            except DeviceError as error:
                self._fail(lane, error, [])
            finally:
                self._forget_if_removed(model)

    def remove(self, model: Model) -> None:
        """Free a model's memory on every device, once the work already accepted for it is done."""
        model.removed = True
        self._forget_if_removed(model)

    def submit(self, model: Model, request: Request, device: str | None = None) -> Future[Outcome]:
        """Queue a request, or raise BusyError. Cancelling the future stops the work, queued or running."""
        future: Future[Outcome] = Future()
        self._accept(Job(model, request, device, future))
        return future

    def evaluate(self, model: Model, request: Request, device: str | None = None) -> Outcome:
        future = self.submit(model, request, device)
        try:
            return future.result()
        finally:
            future.cancel()  # for a KeyboardInterrupt

    async def evaluate_async(self, model: Model, request: Request, device: str | None = None) -> Outcome:
        """Evaluate from an event loop. Cancelling the task stops the work.

        A request known to be tiny runs on the loop itself, together with those that arrive in the same turn.
        """
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        job = Job(model, request, device, future)
        if self._closed or (lane := self._inline.lane_for(job)) is None:
            self._accept(job)
        else:
            await self._inline.join_turn(lane, job)
        try:
            return await future
        finally:
            # An error's traceback holds this frame, which must not hold the error: the cycle would keep the inputs.
            del future, job

    def close(self, timeout: float | None = None) -> None:
        """Refuse new work and wait for the rest. After `timeout` seconds, cancel what is left."""
        with self._lock:
            self._closed = True
            self._drained.wait_for(lambda: not self._jobs, timeout)
            late = list(self._jobs)
        for job in late:
            self._finish(job, DeviceError("The pool closed before this request was evaluated."))
        for job in late:
            if run := job.run:
                run[0].cancel()
        with self._lock:
            self._stopped = True
            for lane in self._lanes:
                lane.queue.clear()
                lane.wake.notify_all()
        self._watching.set()
        patience = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(0, patience - time.monotonic()))
        for lane in self._lanes:
            with self._lock:
                lane.residents.clear()
            if not lane.error:
                lane.device.release()

    # Routing. The lock is held.

    def _candidates(self, model: Model, device: str | None, deterministic: bool = False) -> list[Lane]:
        """The working devices that may run this model, best first."""
        lanes = self._lanes
        if device not in (None, "auto"):
            lanes = [lane for lane in lanes if lane.device.name == ("cuda:0" if device == "cuda" else device)]
            if not lanes:
                names = listing(lane.device.name for lane in self._lanes)
                raise InputError(f"There is no device {str(device)[:80]!r} in the pool. Its devices are {names}.")
        if not (working := [lane for lane in lanes if not lane.error]):
            raise DeviceError(f"The device {lanes[0].device.name!r} has failed: {lanes[0].error}")
        if not (roomy := [lane for lane in working if model.weight_bytes <= lane.budget]):
            max(working, key=lambda lane: lane.budget).check_fits(model)
        if deterministic:
            # Different kinds of device round differently, so the load must not choose between them.
            roomy = [lane for lane in roomy if lane.device.description == roomy[0].device.description]
        return sorted(
            roomy,
            key=lambda lane: (lane.load // lane.workers, model not in lane.residents, lane.load, lane.memory_used > 0),
        )

    def _enqueue(self, job: Job, bounded: bool = True) -> None:
        lanes = self._candidates(job.model, job.device, job.deterministic)
        for lane in lanes:
            if not bounded or lane.load < lane.workers + lane.queue_limit:
                lane.queue.append(job)
                lane.wake.notify()
                return
        names = listing(lane.device.name for lane in lanes)
        raise BusyError(f"The queue of {names} is full: the limit 'queue' is {lanes[0].queue_limit:,} requests.")

    def _accept(self, job: Job) -> None:
        with self._lock:
            if self._closed:
                raise DeviceError("The pool is closing, and takes no new work.")
            self._enqueue(job)
            self._jobs.add(job)
        if not self._watching.is_set():
            self._watching.set()

    # Workers.

    def _work(self, lane: Lane) -> None:
        while self._work_once(lane):
            pass

    def _work_once(self, lane: Lane) -> bool:
        with self._lock:
            while not lane.queue:
                if self._stopped:
                    return False
                lane.wake.wait()
            jobs = [lane.queue.popleft()]
            lane.running += 1
            threads = self._take_cores() if lane.device.host else 0
        model = jobs[0].model
        try:
            merger = self._add_neighbours(lane, jobs)
            answers = self._attempt(lane, jobs, merger, threads or 1)
            if answers is None:
                answers = []
                for job in jobs:
                    for answer in self._attempt(lane, [job], None, threads or 1) or ():
                        self._finish(*answer)
        except Exception as error:  # A bug must cost these requests, not the worker.
            answers = [(job, error) for job in jobs]
        # The counts come down first, so that a caller who has its answer finds the pool as it left it.
        with self._lock:
            lane.running -= 1
            self._free_cores += threads
        for answer in answers:
            self._finish(*answer)
        self._forget_if_removed(model)
        return True

    def _take_cores(self) -> int:
        """A run's share of the cores: all of them when it is alone."""
        active = sum(min(lane.load, lane.workers) for lane in self._lanes if lane.device.host)
        threads = max(1, min(self._free_cores, self._cores // active))
        self._free_cores -= threads
        return threads

    def _add_neighbours(self, lane: Lane, jobs: list[Job]) -> Merger | None:
        """Move the queued jobs that can share a run with the first one into `jobs`."""
        first = jobs[0]
        if self._batch == 1 or first.signature is None or not lane.queue:
            return None
        with self._lock:
            if not any(job.model is first.model and job.signature == first.signature for job in lane.queue):
                return None
        if (merger := first.model.merger(first.signature, first.request)) is None:
            return None
        resident = lane.residents.get(first.model)

        def cost(job: Job) -> float:
            return (resident and resident.estimate(job.signature, job.size)) or 0.0

        seconds = cost(first)
        with self._lock:
            rest: deque[Job] = deque()
            for job in lane.queue:
                alike = len(jobs) < self._batch and job.model is first.model and job.signature == first.signature
                if alike and seconds + cost(job) <= _BATCH_SECONDS:
                    jobs.append(job)
                    seconds += cost(job)
                else:
                    rest.append(job)
            lane.queue = rest
        return merger

    def _attempt(
        self, lane: Lane, jobs: list[Job], merger: Merger | None, threads: int
    ) -> list[tuple[Job, Outcome | BaseException]] | None:
        """The answers from one run, or None if it failed and each job must be tried alone to find whose error it is."""
        live = []
        for job in jobs:
            if job.stopped or job not in self._jobs:
                self._stop(job)
            else:
                live.append(job)
        if not live:
            return []
        if lane.error:
            self._move(live)
            return []
        stop = Cancellation()
        for job in live:
            job.run = stop, live
        if all(job.stopped or job not in self._jobs for job in live):  # They went before they knew of this run.
            stop.cancel()
        try:
            return list(zip(live, lane.run(live, merger, threads, stop), strict=True))
        except Exception as error:
            failure = error.with_traceback(None) if isinstance(error, CancelledError) else error
        finally:
            for job in live:
                job.run = None
        try:
            if isinstance(failure, DeviceError) and not isinstance(failure, DeviceFullError):
                self._fail(lane, failure, live)
                return []
            if stop.cancelled:
                for job in live:
                    self._stop(job)
                return []
            return [(live[0], failure)] if len(live) == 1 else None
        finally:
            del failure  # It refers to this frame.

    def _fail(self, lane: Lane, error: DeviceError, running: list[Job]) -> None:
        """Take a device out, and give its work to the others."""
        with self._lock:
            if not lane.error:
                log.error("The device %s has failed, and is taken out of the pool: %s", lane.device.name, error)
            lane.error = lane.error or str(error) or type(error).__name__
            waiting = list(lane.queue)
            lane.queue.clear()
            lane.residents.clear()
        for job in running:
            job.faults += 1
            if job.faults >= _MOST_FAULTS:
                self._finish(job, DeviceError(f"{job.faults} devices failed while running this request: {error}"))
        self._move([job for job in running if job.faults < _MOST_FAULTS] + waiting)

    def _move(self, jobs: list[Job]) -> None:
        for job in jobs:
            try:
                with self._lock:
                    self._enqueue(job, bounded=False)  # It was accepted, so it is not refused now.
            except Exception as error:
                self._finish(job, error)

    def _finish(self, job: Job, answer: Outcome | BaseException | None) -> None:
        with self._lock:
            self._jobs.discard(job)
            if self._closed and not self._jobs:
                self._drained.notify_all()
        self._forget_if_removed(job.model)
        if answer is not None:
            job.settle(answer)

    def _stop(self, job: Job) -> None:
        if job in self._jobs:
            self._finish(job, None)
            job.stop()

    def _forget_if_removed(self, model: Model) -> None:
        if not model.removed:
            return
        with self._lock:
            if any(job.model is model for job in self._jobs):
                return
            holders = [lane for lane in self._lanes if model in lane.residents]
            residents = [lane.residents.pop(model) for lane in holders]
        residents.clear()  # Freeing a large model takes time, so it happens outside the lock.
        for lane in holders:
            lane.device.release()

    def _watch(self) -> None:
        """Answer cancelled and overdue jobs wherever they are. A flag cannot call back, so this polls."""
        while self._watching.wait() and not self._stopped:
            time.sleep(_WATCH_SECONDS)
            self._sweep()

    def _sweep(self) -> None:
        with self._lock:
            if not self._jobs and not self._stopped:
                self._watching.clear()
            if stopped := {job for job in self._jobs if job.stopped}:
                for lane in self._lanes:
                    lane.queue = deque(job for job in lane.queue if job not in stopped)
        for job in stopped:
            self._stop(job)
