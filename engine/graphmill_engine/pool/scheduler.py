"""The pool's workers: they route requests to devices, batch what is queued, and survive a device's failure.

A job goes into the queue of the best lane. A worker takes it together with those that can share its run, and settles
their futures. `spares.py` says when a further worker joins in.
"""

import logging
import threading
import time
from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter

from graphmill_engine.pool.batching import text_length
from graphmill_engine.pool.jobs import Answer, Job, Outcome, run_batch
from graphmill_engine.pool.lanes import DeviceFullError, Lane, Stint
from graphmill_engine.pool.models import PooledModel, tenancy_of
from graphmill_engine.pool.spares import job_for_spare
from graphmill_engine.runtime.program import Program, prepare_like
from graphmill_engine.support import compiling, watcher
from graphmill_engine.support.devices import full_name
from graphmill_engine.support.errors import BusyError, DeviceError, InputError, LimitError, ModelError, listing
from graphmill_engine.support.limits import Cancellation
from graphmill_engine.support.options import Options

log = logging.getLogger("graphmill.pool")

_BATCH_SECONDS = 0.1
"""A batch stops growing at this estimate, since its first request waits for its last."""
_MOST_FAULTS = 2
"""A request that has brought down this many devices is not offered to another."""


class Scheduler:
    """`lock` is the one that the lanes share. `cores` are those that the host's devices divide."""

    def __init__(self, lanes: list[Lane], lock: threading.Lock, cores: int, max_batch: int) -> None:
        self.closed = False
        self._lanes = lanes
        self._lock = lock
        self._cores = self._free_cores = cores
        self._max_batch = max_batch
        self._jobs: set[Job] = set()  # queued or on a worker, and not yet answered
        self._drained = threading.Condition(lock)
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._work, args=(lane, spare), name=f"graphmill-{lane.device.name}", daemon=True)
            for lane in lanes
            for spare in [False] * lane.workers + [True] * lane.device.spare_workers
        ]
        for thread in self._threads:
            thread.start()

    def accept(self, job: Job) -> None:
        """Queue a job, or raise the reason why not."""
        with self._lock:
            self._check_open()
            self._enqueue(job)
            self._jobs.add(job)
            watcher.add(self._sweep)

    def prepare(
        self, model: PooledModel, device: str | None, options: Options | None, replacing: PooledModel | None
    ) -> None:
        """Runs on the caller's thread, and goes on to the next device if one fails."""

        def compile_ahead(program: Program) -> None:
            program.prepare(options=options)
            if replacing:
                self._prepare_like(program, replacing)

        while True:
            with self._lock:
                self._check_open()
                lane = self._candidates(model, device)[0]
            try:
                return lane.use(model, compile_ahead)
            except DeviceFullError:
                raise
            except DeviceError as error:
                self._fail(lane, error, [])
            finally:
                self.forget_if_removed(model)

    def _prepare_like(self, program: Program, replaced: PooledModel) -> None:
        residents = [resident for lane in self._lanes if (resident := lane.residents.get(replaced))]
        for question in tenancy_of(replaced).usual_questions():
            for earlier in (resident.program for resident in residents if resident.program):
                with suppress(InputError, ModelError, LimitError):  # The new model may have no answer to it.
                    prepare_like(program, earlier, question)

    def forget_if_removed(self, model: PooledModel) -> None:
        if not tenancy_of(model).removed:
            return
        with self._lock:
            if any(job.model is model for job in self._jobs):
                return
            holders = [lane for lane in self._lanes if model in lane.residents]
            residents = [lane.residents.pop(model) for lane in holders]
        residents.clear()  # Freeing a large model takes time, so it happens outside the lock.
        for lane in holders:
            lane.device.release()

    def close(self, timeout: float | None) -> None:
        with self._lock:
            self.closed = True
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
                lane.wake_spare.notify_all()
        patience = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(0, patience - time.monotonic()))
        for lane in self._lanes:
            with self._lock:
                lane.residents.clear()
            if not lane.error:
                lane.device.release()

    # Routing. The lock is held.

    def _check_open(self) -> None:
        if self.closed:
            raise DeviceError("The pool is closing, and takes no new work.")

    def _candidates(self, model: PooledModel, device: str | None, deterministic: bool = False) -> list[Lane]:
        """The working devices that may run this model, best first."""
        lanes = self._lanes
        if device not in (None, "auto"):
            lanes = [lane for lane in lanes if lane.device.name == full_name(str(device))]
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

        def drawbacks(lane: Lane) -> tuple[int, bool, bool, int, bool]:
            absent, used = model not in lane.residents, lane.memory_used
            evicts = absent and used + model.weight_bytes > lane.budget
            return lane.load // lane.workers, absent, evicts, lane.load, used > 0

        return sorted(roomy, key=drawbacks) if len(roomy) > 1 else roomy

    def _enqueue(self, job: Job, bounded: bool = True) -> None:
        lanes = self._candidates(job.model, job.device, job.deterministic)
        for lane in lanes:
            if not bounded or lane.load < lane.workers + lane.queue_limit:
                insort(lane.queue, job, key=attrgetter("rank"))
                lane.wake.notify()
                self._call_spare(lane, [job])
                return
        names = listing(lane.device.name for lane in lanes)
        raise BusyError(f"The queue of {names} is full: the limit 'max_queue' is {lanes[0].queue_limit:,} requests.")

    # Workers.

    def _work(self, lane: Lane, spare: bool) -> None:
        while self._work_once(lane, spare):
            pass

    def _work_once(self, lane: Lane, spare: bool) -> bool:
        with self._lock:
            while (first := job_for_spare(lane, lane.queue) if spare else next(iter(lane.queue), None)) is None:
                if self._stopped:
                    return False
                (lane.wake_spare if spare else lane.wake).wait()
            lane.queue.remove(first)
            lane.stints.append(stint := Stint(first, spare))
            stint.threads = self._take_cores() if lane.device.host else 0
            if tenancy_of(first.model).generates:
                self._call_spare(lane, lane.queue)
        jobs = [first]
        observing = compiling.observer.set(partial(self._stepping_aside, lane, stint))
        self._add_neighbours(lane, jobs)
        answers = run_batch(jobs, partial(self._attempt, lane, stint), self._finish)
        compiling.observer.reset(observing)
        # The counts come down first, so that a caller who has its answer finds the pool as it left it.
        with self._lock:
            lane.stints.remove(stint)
            self._free_cores += stint.threads
        if stint.compile_seconds:
            _log_compilation(first.model, lane, stint.compile_seconds)
        for answer in answers:
            self._finish(*answer)
        self.forget_if_removed(jobs[0].model)
        return True

    @contextmanager
    def _stepping_aside(self, lane: Lane, stint: Stint) -> Iterator[None]:
        """While a worker compiles, a spare may have its place, and others all but one of its cores."""
        started, worked, lent = time.perf_counter(), lane.clock(), max(0, stint.threads - 1)
        with self._lock:
            stint.compiling = True
            self._free_cores += lent
            self._call_spare(lane, lane.queue)
        try:
            yield
        finally:
            with self._lock:
                stint.compiling = False
                self._free_cores -= lent
            stint.compile_seconds += time.perf_counter() - started
            stint.compile_cost += lane.clock() - worked

    def _call_spare(self, lane: Lane, jobs: Iterable[Job]) -> None:
        """The lock is held."""
        if lane.running >= lane.workers and job_for_spare(lane, jobs):
            lane.wake_spare.notify()

    def _take_cores(self) -> int:
        """A run's share of the cores: all of them when it is alone."""
        active = sum(min(lane.load, lane.workers) for lane in self._lanes if lane.device.host)
        threads = max(1, min(self._free_cores, self._cores // active))
        self._free_cores -= threads
        return threads

    def _add_neighbours(self, lane: Lane, jobs: list[Job]) -> None:
        """Move the queued jobs that can share a run with the first one into `jobs`."""
        first = jobs[0]
        if self._max_batch == 1 or not lane.queue:
            return
        with self._lock:
            if not any(job.profile is first.profile for job in lane.queue):
                return
        if not first.profile.can_merge(first.model, first.request):
            return
        seconds = lane.estimate(first) or 0.0
        with self._lock:
            alike = [job for job in lane.queue if job.profile is first.profile]
            if own := text_length(first.request):  # Texts of about one length share a run with little padding.
                alike.sort(key=lambda job: abs(text_length(job.request) - own))
            for job in alike:
                if len(jobs) < self._max_batch and seconds + (cost := lane.estimate(job) or 0.0) <= _BATCH_SECONDS:
                    jobs.append(job)
                    seconds += cost
            taken = set(jobs)
            lane.queue = deque(job for job in lane.queue if job not in taken)

    def _attempt(self, lane: Lane, stint: Stint, jobs: list[Job]) -> list[Answer]:
        """The answers from one run. Jobs that are cancelled, or whose device has failed, are dealt with here."""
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
        try:
            return self._run(lane, stint, live, stop)
        except Exception as error:
            if isinstance(error, DeviceError) and not isinstance(error, DeviceFullError):
                self._fail(lane, error, live)
            elif stop.cancelled:
                for job in live:
                    self._stop(job)
            else:
                raise
        return []

    def _run(self, lane: Lane, stint: Stint, jobs: list[Job], stop: Cancellation) -> list[Answer]:
        for job in jobs:
            job.run = stop, jobs
        if all(job.stopped or job not in self._jobs for job in jobs):  # They went before they knew of this run.
            stop.cancel()
        try:
            return lane.run(jobs, stint.threads or 1, stop, stint)
        finally:
            for job in jobs:
                job.run = None

    def _fail(self, lane: Lane, error: DeviceError, running: list[Job]) -> None:
        """Take a device out, and give its work to the others."""
        with self._lock:
            if not lane.error:
                log.error("The device %s has failed, and is taken out of the pool: %s", lane.device.name, str(error))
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
            if self.closed and not self._jobs:
                self._drained.notify_all()
        self.forget_if_removed(job.model)
        if answer is not None:
            job.settle(answer)

    def _stop(self, job: Job) -> None:
        if job in self._jobs:
            self._finish(job, None)
            job.stop()

    def _sweep(self) -> None:
        """Answer cancelled and overdue jobs wherever they are. The watcher calls this while there are jobs."""
        with self._lock:
            if not self._jobs:
                watcher.remove(self._sweep)
            if stopped := {job for job in self._jobs if job.stopped}:
                for lane in self._lanes:
                    lane.queue = deque(job for job in lane.queue if job not in stopped)
            for lane in self._lanes:
                self._call_spare(lane, lane.queue)  # A run may have become long.
        for job in stopped:
            self._stop(job)


def _log_compilation(model: PooledModel, lane: Lane, seconds: float) -> None:
    name, device = model.name or "a graph", lane.device.name
    fields = {"model": model.name, "device": device, "compileSeconds": round(seconds, 6)}
    log.info("Compiled for a request to %s on %s in %.3f s.", name, device, seconds, extra={"fields": fields})
