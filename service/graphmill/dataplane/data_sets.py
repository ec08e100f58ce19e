"""Evaluating a stored model on an uploaded data set. The engine's readers are slow to import, so import this late.

The file is read in threads and evaluated in the pool, a batch at a time, so that other requests get their turn.
"""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import graphmill_engine as gm
from graphmill.dataplane.plane import DataPlane, Ticket
from graphmill.errors import past_limit
from graphmill_engine.hosting.data import Evaluation, Source, Task, json_lines, receive

Value = TypeVar("Value")

_BUSY_WAIT_SECONDS = 0.05


@dataclass(eq=False)
class DataSetRun:
    plane: DataPlane
    ticket: Ticket
    model: gm.PooledModel
    device: str | None
    cancellation: gm.Cancellation

    async def results(
        self, content: bytes, readers: Any, task: Task, max_errors: int
    ) -> AsyncGenerator[bytes | gm.data.Summary, None]:
        """Each batch's outputs as JSON Lines, if the task writes any, and then the summary."""
        settings = self.plane.settings
        folder = Path(tempfile.mkdtemp(prefix="graphmill-data-"))
        try:
            source = Source(folder, True, max_errors, settings.limits, self.cancellation)
            try:
                readers = await self._in_thread(receive, content, readers, source, settings.max_body_size)
            except gm.LimitError as error:
                raise past_limit("max_body_size", str(error)) from None
            del content
            evaluation = await self._in_thread(Evaluation, self.model.graph, readers, task, source)
            recipe = evaluation.recipe
            while (block := await self._in_thread(next, evaluation.batches, None)) is not None:
                results = [await self._evaluate(request) for request in recipe.requests(block, self.cancellation)]
                outputs, progress = await self._in_thread(recipe.collect, block, results)
                await self._in_thread(evaluation.add, progress)
                if task.writes and outputs.columns:
                    yield await self._in_thread(json_lines, outputs)
            summary = await self._in_thread(evaluation.summary)
            self.ticket.samples, self.ticket.evaluated = summary.samples, time.monotonic()
        finally:
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))
        yield summary

    async def _in_thread(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """If the request is cancelled, the thread stops before its files are removed."""
        work = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            self.cancellation.cancel()
            with suppress(Exception):
                await work
            raise

    async def _evaluate(self, request: gm.Request) -> gm.Result:
        """A full queue refuses the first batch, but a data set that has begun waits for room."""
        while True:
            try:
                self.ticket.outcome = await self.plane.pool.evaluate_async(self.model, request, device=self.device)
                return self.ticket.outcome.result
            except gm.BusyError:
                if self.ticket.outcome is None:
                    raise
                await asyncio.sleep(_BUSY_WAIT_SECONDS)
                self.cancellation.check()
