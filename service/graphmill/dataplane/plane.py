"""One process's devices, models, keys and metrics, behind the calls that the routes of every transport make.

A transport opens a `Ticket` for each request, finds the model, decodes against its graph, calls `evaluate`, and at last
hands the ticket to `account`. Batching, limits, deadlines and metrics follow from that. `models` manages the models.
"""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import graphmill_engine as gm
from graphmill.dataplane import allocator
from graphmill.dataplane.keys import Keys
from graphmill.dataplane.streams import Chunk, Streams
from graphmill.errors import ForbiddenError, NotReadyError, overloaded
from graphmill.models.catalog import Catalog
from graphmill.models.compiled import ServedModel
from graphmill.models.inline_graphs import InlineGraphs
from graphmill.models.registry import Registry
from graphmill.settings import Settings, spelled
from graphmill.telemetry.metrics import Metrics, ModelMetrics, Values
from graphmill_engine.hosting import evaluate_tiny, find_devices, host_cores

logger = logging.getLogger("graphmill")


@dataclass(eq=False, slots=True)
class Ticket:
    """What one request has used so far, for the limits, the metrics and the log. Times are by `time.monotonic`."""

    started: float = field(default_factory=time.monotonic)
    buffered: int = 0
    model: ServedModel | None = None
    metrics: ModelMetrics | None = None
    outcome: gm.Outcome | None = None
    samples: int = 0
    evaluated: float = 0.0

    def note(self, model: ServedModel, request: gm.Request, outcome: gm.Outcome) -> None:
        """What `find` and `evaluate` would have, for a request that `evaluate_tiny` ran."""
        self.model, self.metrics, self.outcome = model, model.metrics, outcome
        self.samples, self.evaluated = _count_samples(request.inputs), time.monotonic()

    def describe(self, line: dict[str, Any]) -> None:
        """Add to the request's line in the log."""
        if model := self.model:
            line["model"], line["version"] = model.name, model.version.number
        if outcome := self.outcome:
            line["device"], line["batchSize"] = outcome.device, outcome.batch_size


class DataPlane:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        """Open the devices and compile the settings' files. `scratch` is shared by the workers of one server."""
        self.settings = settings
        self.keys = Keys(settings.keys) if settings.keys else None
        self.metrics = Metrics()
        cores = settings.threads or max(1, host_cores() // settings.workers)
        self.pool = gm.Pool(
            find_devices(settings.device, cores, processes=settings.workers),
            threads=cores,
            max_queue=settings.max_queue,
            device_memory=settings.device_memory,
            max_batch=settings.max_batch,
            limits=settings.limits,
            on_batch=self.metrics.batch,
        )
        if settings.device == ["auto"] and self.pool.status()[0].name == "cpu" and find_spec("cupy"):
            _warn_without_gpu()
        self._streams = Streams(settings.sequence_idle_seconds, settings.max_sequences)
        self._buffered = 0
        self._settling = False
        try:
            catalog = Catalog(settings, scratch)
            self.inline_graphs = InlineGraphs(settings, self.pool, catalog)
            self.models = Registry(settings, catalog, self.pool, self.metrics)
            self.models.load_files()
        except BaseException:
            self.pool.close()
            raise

    @property
    def ready(self) -> bool:
        return self.models.warm and self.pool.ready

    @property
    def live(self) -> bool:
        """A device that has failed stays so until the process ends, so with none left only a restart helps."""
        return self.pool.ready or any(status.state != "failed" for status in self.pool.status())

    def check_live(self) -> None:
        if not self.live:
            raise NotReadyError("Every device has failed.")

    def check_ready(self) -> None:
        self.check_live()
        if not self.ready:
            raise NotReadyError("The server is stopping." if self.models.warm else "The models are still loading.")

    async def check_model_ready(self, name: str, number: int | None) -> None:
        await self.models.check_ready(name, number)
        self.check_live()

    def reserve(self, ticket: Ticket, size: int) -> None:
        """Count bytes that a request holds in memory, until `release`."""
        ticket.buffered += size
        self._buffered += size
        # A request that is alone is never refused here, since trying again could not help it.
        if self._buffered > max(self.settings.max_buffered_size, ticket.buffered):
            raise overloaded("max_buffered_size", "The requests in progress fill the server's buffers.")

    def release(self, ticket: Ticket) -> None:
        self._buffered -= ticket.buffered
        ticket.buffered = 0

    async def find(self, ticket: Ticket, name: str, number: int | None) -> ServedModel:
        """The stored model that a request is about to evaluate."""
        model = ticket.model = await self.models.get(name, number)
        ticket.metrics = model.metrics
        return model

    def admit_inline(self, ticket: Ticket) -> None:
        """For a request that brings its own graph, to give to `inline_graphs`. Call it before reading that."""
        if not self.settings.inline_graphs:
            setting = spelled("inline_graphs")
            raise ForbiddenError(f"This server evaluates stored models only. Its setting is {setting}.")
        ticket.metrics = self.metrics.inline

    def cancellation(self, ticket: Ticket, timeout: float | None) -> gm.Cancellation:
        """The deadline of a request that asked for `timeout` seconds from its arrival."""
        allowed = min(timeout or self.settings.timeout, self.settings.timeout)
        return gm.Cancellation(ticket.started + allowed - time.monotonic())

    async def evaluate(
        self,
        ticket: Ticket,
        model: gm.PooledModel,
        request: gm.Request,
        device: str | None,
        timeout: float | None,
        chunk: Chunk | None = None,
        priority: int = 0,
    ) -> gm.Outcome:
        """Cancelling the task stops the work. Only a request that `find` gave its model can be a stream's `chunk`."""
        request.cancellation = self.cancellation(ticket, timeout)
        if chunk is None:
            outcome = await self.pool.evaluate_async(model, request, device=device, priority=priority)
        else:
            assert ticket.model
            run = partial(self.pool.evaluate_async, model, device=device, priority=priority)
            outcome = await self._streams.evaluate(ticket.model.identity, chunk, request, run)
        ticket.outcome, ticket.samples, ticket.evaluated = outcome, _count_samples(request.inputs), time.monotonic()
        return outcome

    def evaluate_tiny(self, model: ServedModel, requests: list[gm.Request]) -> list[gm.Outcome | None]:
        """Evaluate at once those that are known to take less than handing them over would. None for the others."""
        return evaluate_tiny(self.pool, model.pooled, requests)

    def account(self, ticket: Ticket, route: str, status: int | str, succeeded: bool) -> float:
        """Count a request that has been answered, and return its seconds. `route` and `status` are only labels."""
        seconds = time.monotonic() - ticket.started
        outcome = ticket.outcome if succeeded else None
        self.metrics.answered(route, status, ticket.metrics, seconds, outcome, ticket.samples)
        if self.metrics.shared and not self._settling:
            self._settling = True
            asyncio.get_running_loop().call_soon(self._settle_metrics)
        return seconds

    def _settle_metrics(self) -> None:
        self._settling = False
        self.metrics.settle()

    async def statistics(self, name: str | None = None, number: int | None = None) -> dict[tuple[str, str], Values]:
        """The metrics of the versions that `Registry.statuses` lists, by name and version."""
        versions = [(each.record.name, str(each.version.number)) for each in await self.models.statuses(name, number)]
        self.metrics.settle()
        values = await asyncio.to_thread(self.metrics.values)
        return {version: values.get(version, {}) for version in versions}

    async def metrics_text(self) -> bytes:
        self.metrics.settle()
        self.metrics.gauge(self.pool.status(), len(self._streams))
        return await asyncio.to_thread(self.metrics.text)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follow the store while requests are served. Transports drain first, since leaving cancels what is left."""
        upkeep = asyncio.create_task(self._keep_up())
        # With little to load, the server is ready by the time that it accepts a connection.
        waited = time.monotonic() + 0.5
        while not self.models.warm and time.monotonic() < waited:
            await asyncio.sleep(0.005)
        try:
            yield
        finally:
            upkeep.cancel()
            self.models.close()
            self.inline_graphs.close()
            await asyncio.to_thread(self.pool.close, timeout=0)

    async def _keep_up(self) -> None:
        while True:
            try:
                await self.models.refresh()
                self.inline_graphs.trim()
                self.metrics.settle()
                self.metrics.gauge(self.pool.status(), len(self._streams))
                if self.models.take_released():
                    await asyncio.to_thread(allocator.release_memory)
            except Exception:
                logger.exception("Cannot follow the model store.")
            if self.settings.workers > 1 and not self.live:
                # The probes reach the other workers too, so they would never see this. The first process replaces us.
                logger.error("Every device of this worker has failed, so it stops.")
                return signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(1)


def _count_samples(inputs: Mapping[str, Any]) -> int:
    """The size of a request's batch, going by its first input."""
    for value in inputs.values():
        if isinstance(value, gm.Sequences):
            return int(np.size(value.lengths))
        return len(value) if isinstance(value, list) or value.shape else 1
    return 1


def _warn_without_gpu() -> None:
    """Whoever installed CuPy expects a GPU, and may have forgotten to give the container one."""
    try:
        gm.Pool(["cuda:0"]).close()
    except gm.DeviceError as error:
        logger.warning("Serving from the CPU. %s", error)
