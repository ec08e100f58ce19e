"""A request on its way through the pool, and the rule for a shared run that fails."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from graphmill_engine.pool.batching import describe
from graphmill_engine.pool.failures import without_frames
from graphmill_engine.pool.models import PooledModel, tenancy_of
from graphmill_engine.runtime.request import Request, Result
from graphmill_engine.support.errors import CancelledError, GraphmillError, InputError
from graphmill_engine.support.limits import Cancellation


@dataclass(eq=False, slots=True)
class Outcome:
    """A result, and how it came about."""

    result: Result
    device: str
    queue_seconds: float
    compute_seconds: float
    batch_size: int
    """The number of requests that shared the run."""


class Job:
    __slots__ = (
        "device",
        "faults",
        "future",
        "model",
        "profile",
        "rank",
        "request",
        "run",
        "size",
        "submitted",
        "thread",
    )

    def __init__(
        self,
        model: PooledModel,
        request: Request,
        device: str | None,
        future: Future[Outcome] | asyncio.Future[Outcome],
        priority: int = 0,
    ) -> None:
        if priority < 0:
            raise InputError(f"A priority is 1 for the most urgent and more for the less, but this is {priority}.")
        self.rank = priority or math.inf
        """Queues keep their jobs in this order, and equals in that of their arrival."""
        self.model = model
        self.request = request
        self.device = device
        self.future = future
        signature, self.size = describe(request)
        self.profile = tenancy_of(model).profile(signature)
        """Jobs that have the same one are for the same model, and cost alike."""
        self.thread = threading.get_ident()
        self.submitted = time.perf_counter()
        self.faults = 0
        """How many devices have failed while running it."""
        self.run: tuple[Cancellation, list[Job]] | None = None
        """While it runs: what stops the run, and the jobs that share it."""

    @property
    def deterministic(self) -> bool:
        options = self.request.options
        return options is not None and options.force_deterministic_algorithms

    @property
    def stopped(self) -> bool:
        """Whether nobody waits for the answer any more."""
        cancellation = self.request.cancellation
        return self.future.done() or (cancellation is not None and cancellation.cancelled)

    def stop(self) -> None:
        """Answer that it was cancelled, and stop its run unless a neighbour still needs that."""
        cancellation = self.request.cancellation
        expired = cancellation is not None and cancellation.expired
        if (run := self.run) and all(job is self or job.stopped for job in run[1]):
            run[0].cancel()
        self.settle(CancelledError("The deadline passed." if expired else "The run was cancelled."))

    def settle(self, answer: Outcome | BaseException) -> None:
        """Deliver the answer, from any thread. The first answer wins."""
        if isinstance(answer, GraphmillError):  # A bug keeps its traceback, for whoever has to find it.
            answer = without_frames(answer)
        if threading.get_ident() == self.thread or not isinstance(self.future, asyncio.Future):
            self._deliver(answer)
        else:
            with suppress(RuntimeError):  # the caller's event loop has closed
                self.future.get_loop().call_soon_threadsafe(self._deliver, answer)

    def _deliver(self, answer: Outcome | BaseException) -> None:
        try:
            if isinstance(answer, Outcome):
                self.future.set_result(answer)
            else:
                self.future.set_exception(answer)
        except (InvalidStateError, asyncio.InvalidStateError):
            pass


Answer = tuple[Job, Outcome | BaseException]


def run_batch(
    jobs: list[Job], attempt: Callable[[list[Job]], list[Answer]], deliver: Callable[[Job, Any], None]
) -> list[Answer]:
    """The answers from one attempt at all the jobs.

    If it raises, each job is tried alone, so that an error stays with the request that caused it. Those answers go
    to `deliver` as they come.
    """
    try:
        return attempt(jobs)
    except Exception as error:
        if len(jobs) == 1:
            return [(jobs[0], error)]
    for job in jobs:
        for answer in run_batch([job], attempt, deliver):
            deliver(*answer)
    return []
