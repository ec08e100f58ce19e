"""What the routes call: one process's devices, models and metrics."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

import graphmill_engine as gm
from graphmill import allocator
from graphmill.catalog import Catalog
from graphmill.inline_graphs import InlineGraphs
from graphmill.registry import Registry
from graphmill.settings import Settings
from graphmill.streams import Streams
from graphmill.telemetry.metrics import Metrics
from graphmill_engine.pool.devices import find_devices
from graphmill_engine.support.machine import host_cores

logger = logging.getLogger("graphmill")


class Service:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        """Open the devices and compile the settings' files. `scratch` is shared by the workers of one server."""
        self.settings = settings
        self.metrics = Metrics()
        self.pool = gm.Pool(
            settings.device,
            threads=settings.threads or (max(1, host_cores() // settings.workers) if settings.workers > 1 else None),
            max_queue=settings.max_queue,
            device_memory=settings.device_memory,
            max_batch=settings.max_batch,
            limits=settings.limits,
            on_batch=self.metrics.batch,
        )
        if settings.device == ["auto"] and find_spec("cupy"):
            _warn_without_gpu()
        self.streams = Streams(idle_seconds=settings.sequence_idle_seconds, most=settings.max_sequences)
        self.inline = InlineGraphs(settings, self.pool)
        self.buffered = 0
        """Bytes in the bodies of the requests in progress."""
        try:
            self.registry = Registry(settings, Catalog(settings, scratch), self.pool, self.metrics)
            self.registry.load_files()
        except BaseException:
            self.pool.close()
            raise

    @property
    def ready(self) -> bool:
        return self.registry.warm and self.pool.ready

    def cancellation(self, started: float, timeout: float | None = None) -> gm.Cancellation:
        """The deadline of a request that arrived at `started` (by `time.monotonic`) and asked for `timeout` seconds."""
        allowed = min(timeout or self.settings.timeout, self.settings.timeout)
        return gm.Cancellation(started + allowed - time.monotonic())

    def measure(self) -> None:
        """Bring the gauges up to date."""
        self.metrics.gauge(self.pool.status(), len(self.streams))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        upkeep = asyncio.create_task(self._keep_up())
        # With little to load, the server is ready by the time that it accepts a connection.
        waited = time.monotonic() + 0.5
        while not self.registry.warm and time.monotonic() < waited:
            await asyncio.sleep(0.005)
        try:
            yield
        finally:
            upkeep.cancel()
            self.registry.close()
            self.inline.close()
            await asyncio.to_thread(self.pool.close, timeout=0)

    async def _keep_up(self) -> None:
        while True:
            try:
                await self.registry.refresh()
                self.inline.trim()
                self.measure()
                if self.registry.released:
                    self.registry.released = False
                    await asyncio.to_thread(allocator.release_memory)
            except Exception:
                logger.exception("Cannot follow the model store.")
            await asyncio.sleep(1)


def _warn_without_gpu() -> None:
    """Whoever installed CuPy expects a GPU, and may have forgotten to give the container one."""
    try:
        find_devices(["cuda:0"], cores=1)
    except gm.DeviceError as error:
        logger.warning("Serving from the CPU. %s", error)
