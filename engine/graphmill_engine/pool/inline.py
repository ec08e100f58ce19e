"""Running tiny requests on the caller's event loop, where handing them to a worker would cost more than the work."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from graphmill_engine.pool.batching import Merger
from graphmill_engine.pool.jobs import Job
from graphmill_engine.pool.lanes import Lane
from graphmill_engine.pool.models import PooledModel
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
        for lane in self.lanes:
            resident = lane.residents.get(job.model)
            if resident and lane.device.host and job.device in (None, lane.device.name):
                seconds = resident.estimate(job.signature, job.size)
                if seconds is not None and seconds <= TINY_SECONDS:
                    return lane
        return None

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

    def _run(self, turn: list[tuple[Lane, Job]]) -> None:
        groups: dict[tuple[Lane, PooledModel, Hashable], list[Job]] = {}
        for lane, job in turn:
            if job.stopped:
                job.stop()
            else:
                groups.setdefault((lane, job.model, job.signature), []).append(job)
        for (lane, model, signature), jobs in groups.items():
            # The proof that rows are independent holds up the loop, so it is made only where it is short and needed.
            provable = len(jobs) > 1 and len(model.graph.functions) <= _MOST_PROOF_NODES
            merger = model._merger(signature, jobs[0].request) if provable else None
            step = self.max_batch if merger else 1
            for start in range(0, len(jobs), step):
                if not self._attempt(lane, jobs[start : start + step], merger):
                    self._give_up(jobs[start : start + step])
            self.after_use(model)

    def _attempt(self, lane: Lane, jobs: list[Job], merger: Merger | None) -> bool:
        """Whether the jobs have been dealt with."""
        first = jobs[0]
        if self.lane_for(first) is not lane:  # An earlier run of this turn overstayed, or the model was evicted.
            return False
        try:
            outcomes = lane.run(jobs, merger, 1, Cancellation(PATIENCE_SECONDS), inline=True)
        except (CancelledError, DeviceError, MemoryError):
            if resident := lane.residents.get(first.model):
                resident.record(first.signature, first.size, PATIENCE_SECONDS)
            return False
        except Exception as error:
            if len(jobs) == 1:
                first.settle(error)
            else:
                self._give_up([job for job in jobs if not self._attempt(lane, [job], None)])
            return True
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.settle(outcome)
        return True

    def _give_up(self, jobs: list[Job]) -> None:
        for job in jobs:
            try:
                self.hand_over(job)
            except Exception as error:
                job.settle(error)
