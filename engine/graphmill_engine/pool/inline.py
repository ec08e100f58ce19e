"""Running tiny requests on the caller's event loop, where handing them to a worker would cost more than the work."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from graphmill_engine.pool.batching import describe
from graphmill_engine.pool.jobs import Answer, Job, Outcome, run_batch
from graphmill_engine.pool.lanes import Lane
from graphmill_engine.pool.models import PooledModel, Profile, tenancy_of
from graphmill_engine.runtime.request import Request
from graphmill_engine.support.errors import CancelledError, DeviceError
from graphmill_engine.support.limits import Cancellation

TINY_SECONDS = 500e-6
PATIENCE_SECONDS = 0.05
"""Work can depend on the data. A run that takes this long is stopped, and goes to a worker."""
_MOST_PROOF_NODES = 1000


@dataclass(eq=False)
class InlineRunner:
    lanes: Sequence[Lane]
    max_batch: int
    hand_over: Callable[[Job], None]
    """Queues a job for the workers."""
    after_use: Callable[[PooledModel], None]
    _turns: dict[asyncio.AbstractEventLoop, list[tuple[Lane, Job]]] = field(default_factory=dict)

    def lane_for(self, job: Job) -> Lane | None:
        """A host device on which requests like this one have been tiny."""
        if job.deterministic and len(self.lanes) > 1:
            return None
        return self._tiny_on(job.model, job.profile, job.size, job.device)

    async def join_turn(self, lane: Lane, job: Job) -> None:
        """The first job of a turn of the loop lets the other ready tasks add theirs, and then runs them all."""
        loop = asyncio.get_running_loop()
        if turn := self._turns.get(loop):
            turn.append((lane, job))
            return
        self._turns[loop] = [(lane, job)]
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            job.future.cancel()
            raise
        finally:
            self._run(self._turns.pop(loop))

    def run_now(self, model: PooledModel, requests: Sequence[Request]) -> list[Outcome | None]:
        """For a caller that has gathered a turn's requests itself. Those that are not tiny, or that fail, get None."""
        outcomes: list[Outcome | None] = [None] * len(requests)
        for (signature, size), indices in _by_description(requests):
            profile, first = tenancy_of(model).profile(signature), requests[indices[0]]
            if len(self.lanes) > 1 and first.options and first.options.force_deterministic_algorithms:
                continue
            while indices and (lane := self._tiny_on(model, profile, size)):
                count = self._batch_size(model, profile, first) if len(indices) > 1 else 1
                batch, indices = indices[:count], indices[count:]
                together = [requests[index] for index in batch]
                try:
                    results, seconds = lane.compute(model, profile, together, size, 1, Cancellation(PATIENCE_SECONDS))
                except Exception as error:
                    if isinstance(error, CancelledError | DeviceError | MemoryError):
                        profile.record(lane.residents.get(model), size, PATIENCE_SECONDS)
                    continue
                for place, index in enumerate(batch):
                    outcomes[index] = Outcome(results[place], lane.device.name, 0.0, seconds, len(batch))
        self.after_use(model)
        return outcomes

    def _tiny_on(self, model: PooledModel, profile: Profile, size: int, device: str | None = None) -> Lane | None:
        for lane in self.lanes:
            if lane.device.host and device in (None, lane.device.name):
                seconds = profile.estimate(lane.residents.get(model), size)
                if seconds is not None and seconds <= TINY_SECONDS:
                    return lane
        return None

    def _batch_size(self, model: PooledModel, profile: Profile, request: Request) -> int:
        """The proof that rows are independent holds up the loop, so it is made only where it is short."""
        provable = len(model.graph.functions) <= _MOST_PROOF_NODES
        return self.max_batch if provable and profile.can_merge(model, request) else 1

    def _run(self, turn: list[tuple[Lane, Job]]) -> None:
        groups: dict[tuple[Lane, Profile], list[Job]] = {}
        for lane, job in turn:
            if job.stopped:
                job.stop()
            else:
                groups.setdefault((lane, job.profile), []).append(job)
        for (lane, profile), jobs in groups.items():
            model = jobs[0].model
            step = self._batch_size(model, profile, jobs[0].request) if len(jobs) > 1 else 1
            for start in range(0, len(jobs), step):
                for job, answer in run_batch(jobs[start : start + step], partial(self._attempt, lane), Job.settle):
                    job.settle(answer)
            self.after_use(model)

    def _attempt(self, lane: Lane, jobs: list[Job]) -> list[Answer]:
        """What cannot be answered on the loop goes to the workers."""
        first = jobs[0]
        if self.lane_for(first) is lane:  # An earlier run of this turn may have overstayed, or the model been evicted.
            try:
                return lane.run(jobs, 1, Cancellation(PATIENCE_SECONDS))
            except (CancelledError, DeviceError, MemoryError):
                first.profile.record(lane.residents.get(first.model), first.size, PATIENCE_SECONDS)
        for job in jobs:
            try:
                self.hand_over(job)
            except Exception as error:
                job.settle(error)
        return []


def _by_description(requests: Sequence[Request]) -> Iterable[tuple[tuple[Hashable, int], list[int]]]:
    """Each signature and size, with the indices of the requests that have them."""
    if len(requests) == 1:
        return [(describe(requests[0]), [0])]
    groups: dict[tuple[Hashable, int], list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(describe(request), []).append(index)
    return groups.items()
