"""The pool as its users see it."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Self

from graphmill_engine.graph.graph import Graph
from graphmill_engine.pool.devices import Device, find_devices
from graphmill_engine.pool.inline import InlineRunner
from graphmill_engine.pool.jobs import Job, Outcome
from graphmill_engine.pool.lanes import BatchObserver, DeviceStatus, Lane
from graphmill_engine.pool.models import PooledModel, tenancy_of
from graphmill_engine.pool.scheduler import Scheduler
from graphmill_engine.runtime.request import Request
from graphmill_engine.support.errors import InputError
from graphmill_engine.support.limits import Limits
from graphmill_engine.support.machine import host_cores
from graphmill_engine.support.options import Options


class Pool:
    """Evaluates requests on a set of devices. Every method may be called from any thread.

    `workers`, `max_queue` (waiting requests) and `device_memory` (bytes of resident models) hold for each device.
    `threads` is the number of cores that host devices share, and `max_batch` the most requests in one run.
    Devices are given by name. `Device` is not public: it is how the tests bring in their own.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] = ("auto",),
        *,
        workers: int | None = None,
        threads: int | None = None,
        device_memory: int | None = None,
        max_queue: int = 256,
        max_batch: int = 64,
        limits: Limits | None = None,
        on_batch: BatchObserver | None = None,
    ) -> None:
        counts = {"workers": workers, "threads": threads, "device_memory": device_memory, "max_batch": max_batch}
        for name, value in counts.items():
            if value is not None and value < 1:
                raise InputError(f"A pool's {name!r} must be at least 1, but it is {value}.")
        if max_queue < 0:
            raise InputError(f"A pool's 'max_queue' must be at least 0, but it is {max_queue}.")
        cores = threads or host_cores()
        self._lock = threading.Lock()
        self._lanes = [
            Lane(
                device,
                self._lock,
                workers=workers or device.workers,
                queue_limit=max_queue,
                budget=device_memory or device.memory,
                cores=cores,
                limits=limits or Limits(),
                on_batch=on_batch,
            )
            for device in find_devices([devices] if isinstance(devices, str) else devices, cores)
        ]
        self._scheduler = Scheduler(self._lanes, self._lock, cores, max_batch)
        self._inline = InlineRunner(self._lanes, max_batch, self._scheduler.accept, self._scheduler.forget_if_removed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ready(self) -> bool:
        """Whether some device can take work."""
        return not self._scheduler.closed and any(not lane.error for lane in self._lanes)

    def status(self) -> list[DeviceStatus]:
        with self._lock:
            return [lane.status(self._scheduler.closed) for lane in self._lanes]

    def add(self, graph: Graph, *, name: str = "", transient: bool = False) -> PooledModel:
        """Make a graph known. A small `transient` one is interpreted the first time, and compiled if it comes again.

        The pool holds a model only while a device does or a request waits for it. After that it is the caller's alone.
        """
        return PooledModel(graph, name, transient)

    def memory_of(self, model: PooledModel) -> int | None:
        """The bytes that its programs hold on all the devices, weights included; None if it is on no device."""
        held = [resident.memory for lane in self._lanes if (resident := lane.residents.get(model))]
        return sum(held) if held else None

    def prepare(
        self,
        model: PooledModel,
        *,
        device: str | None = None,
        options: Options | None = None,
        replacing: PooledModel | None = None,
    ) -> None:
        """Load a model and compile its own outputs, on the named device or on the one that would get its work.

        If it is `replacing` another, what that one has lately been asked most is compiled too.
        """
        self._scheduler.prepare(model, device, options, replacing)

    def remove(self, model: PooledModel) -> None:
        """Free a model's memory on every device, once the work already accepted for it is done."""
        tenancy_of(model).removed = True
        self._scheduler.forget_if_removed(model)

    def submit(
        self, model: PooledModel, request: Request, *, device: str | None = None, priority: int = 0
    ) -> Future[Outcome]:
        """Queue a request, or raise BusyError. Cancelling the future stops the work, queued or running.

        Waiting requests run by `priority`: first 1, then 2 and so on, and last those that have none.
        """
        future: Future[Outcome] = Future()
        future.add_done_callback(_announce_if_cancelled)
        self._scheduler.accept(Job(model, request, device, future, priority))
        return future

    def evaluate(
        self, model: PooledModel, request: Request, *, device: str | None = None, priority: int = 0
    ) -> Outcome:
        """Submit a request, and wait for its outcome."""
        future = self.submit(model, request, device=device, priority=priority)
        try:
            return future.result()
        finally:
            future.cancel()  # for a KeyboardInterrupt
            del future  # An error's traceback holds this frame, which must not hold the error.

    async def evaluate_async(
        self, model: PooledModel, request: Request, *, device: str | None = None, priority: int = 0
    ) -> Outcome:
        """Evaluate from an event loop. Cancelling the task stops the work.

        A request known to be tiny runs on the loop itself, together with those that arrive in the same turn.
        """
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        job = Job(model, request, device, future, priority)
        if self._scheduler.closed or (lane := self._inline.lane_for(job)) is None:
            self._scheduler.accept(job)
        else:
            await self._inline.join_turn(lane, job)
        try:
            return await future
        finally:
            # An error's traceback holds this frame, which must not hold the error: the cycle would keep the inputs.
            del future, job

    def close(self, *, timeout: float | None = None) -> None:
        """Refuse new work and wait for the rest. After `timeout` seconds, cancel what is left."""
        self._scheduler.close(timeout)


def evaluate_tiny(pool: Pool, model: PooledModel, requests: Sequence[Request]) -> list[Outcome | None]:
    """Evaluate on this thread the requests that are known to be tiny, with no job and no future.

    The others get None, and so does any that fails: `evaluate_async` will run those, and tell what is wrong.
    """
    if pool._scheduler.closed:  # noqa: SLF001
        return [None] * len(requests)
    return pool._inline.run_now(model, requests)  # noqa: SLF001


def _announce_if_cancelled(future: Future[Outcome]) -> None:
    """`concurrent.futures.wait` and `as_completed` count a cancelled future as done only after this."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
