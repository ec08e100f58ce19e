"""Evaluating a stored model on an uploaded data set."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response
from starlette.types import Receive, Scope, Send

import graphmill_engine as gm
from graphmill.problems import Refusal, past_limit
from graphmill.registry import ServedModel
from graphmill.web.exchange import Exchange
from graphmill.web.gateway import failure
from graphmill.web.routes_v1 import FILE_BODY, Name, VersionQuery
from graphmill.wire import data_sets, json_text

if TYPE_CHECKING:
    from graphmill_engine.data.evaluation.planning import Task

Value = TypeVar("Value")

router = APIRouter(tags=["evaluation"])

JSON_LINES = "application/x-ndjson"
_BUSY_WAIT_SECONDS = 0.05
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"model": data_sets.DataSummary, "content": {JSON_LINES: {"schema": {"type": "string"}}}}
}


def _repeated(description: str) -> Any:
    return Query(description=description, max_length=1000)


@router.post("/v1/models/{name}/evaluate-data", responses=_REPLIES, openapi_extra={"requestBody": FILE_BODY})
async def evaluate_data(
    name: Name,
    request: Request,
    version: VersionQuery = None,
    stream: Annotated[bool, Query(description=f"Send the outputs, as `Accept: {JSON_LINES}` also asks.")] = False,
    output: Annotated[list[str] | None, _repeated("A node to send. Repeats. By default the model's own.")] = None,
    reduce: Annotated[list[str] | None, _repeated(data_sets.REDUCTION_HELP)] = None,
    bind: Annotated[list[str] | None, _repeated(data_sets.BIND_HELP)] = None,
    labels: Annotated[str | None, Query(description=data_sets.LABELS_HELP)] = None,
    prediction: Annotated[str | None, Query(description="The node to compare with the labels.")] = None,
    loss: Annotated[str | None, Query(description=data_sets.LOSS_HELP)] = None,
    readers: Annotated[str | None, Query(description="Reader configurations in JSON. A lone file is `data`.")] = None,
    batch_size: Annotated[int | None, Query(alias="batchSize", ge=1, le=1 << 24, description="In samples.")] = None,
    max_errors: Annotated[int, Query(alias="maxErrors", ge=0, description="Damaged records to leave out.")] = 0,
    device: Annotated[str | None, Query(description="By default any.")] = None,
    timeout: Annotated[float | None, Query(gt=0, allow_inf_nan=False, description="Seconds.")] = None,
) -> Response:
    """Evaluate a model on a data file, or on a zip for formats of several files.

    The reply is a summary. A streamed reply is JSON Lines: `{"key", "outputs"}` for each sequence, in order, and then
    one last line, `{"summary"}` or `{"error"}`.
    """
    from graphmill_engine.data.evaluation.planning import Task

    exchange = Exchange.of(request)
    service = exchange.service
    if exchange.headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        raise Refusal(415, "The body should be the data file itself, not a form. With curl, use --data-binary @FILE.")
    exchange.supervise()
    model = exchange.model = await service.registry.get(name, version)
    exchange.metrics = model.metrics
    stream = stream or JSON_LINES.encode() in exchange.headers.get(b"accept", b"").lower()
    task = Task(
        output,
        [data_sets.decode_reduction(text) for text in reduce or ()],
        data_sets.decode_pairs(bind, "INPUT=STREAM"),
        data_sets.decode_labels(labels),
        prediction,
        loss,
        batch_size,
        service.settings.options,
        writes=stream,
    )
    try:
        configured = None if readers is None else json_text.loads(readers.encode(), service.settings.max_nesting)
    except Refusal as error:
        raise Refusal(400, error.detail.replace("The body", "The parameter 'readers'"), error.code) from None
    run = _Run(exchange, model, device, service.cancellation(exchange.started, timeout))
    pieces = run.pieces(configured, task, max_errors)
    headers = {"graphmill-model-version": str(model.version.number)}
    # Whatever goes wrong up to the first batch still gets its own status.
    first = await anext(pieces)
    if stream:
        return _Lines(exchange, first, pieces, headers)
    await pieces.aclose()
    return Response(first, headers=headers, media_type="application/json")


class _Run:
    """Reads in threads and evaluates in the pool, a batch at a time, so other requests get their turn."""

    def __init__(
        self, exchange: Exchange, model: ServedModel, device: str | None, cancellation: gm.Cancellation
    ) -> None:
        self.exchange, self.model, self.device, self.cancellation = exchange, model, device, cancellation

    async def pieces(self, readers: Any, task: "Task", max_errors: int) -> AsyncGenerator[bytes, None]:
        """The lines of each batch, if the task writes any, and then the summary."""
        from graphmill_engine.data.evaluation import Evaluation
        from graphmill_engine.data.readers.source import Source
        from graphmill_engine.data.readers.uploads import receive
        from graphmill_engine.data.writers.text import json_lines

        settings = self.exchange.service.settings
        body = await self.exchange.body()
        folder = Path(tempfile.mkdtemp(prefix="graphmill-data-"))
        try:
            source = Source(folder, True, max_errors, settings.limits, self.cancellation)
            try:
                readers = await self._in_thread(receive, body, readers, source, settings.max_body_size)
            except gm.LimitError as error:
                raise past_limit("max_body_size", str(error)) from None
            del body
            evaluation = await self._in_thread(Evaluation, self.model.graph, readers, task, source)
            job = evaluation.job
            while (block := await self._in_thread(next, evaluation.batches, None)) is not None:
                results = [await self._evaluate(request) for request in job.requests(block, self.cancellation)]
                outputs, progress = await self._in_thread(job.collect, block, results)
                await self._in_thread(evaluation.add, progress)
                if task.writes and outputs.columns:
                    yield await self._in_thread(json_lines, outputs)
            summary = data_sets.encode_summary(await self._in_thread(evaluation.summary))
            self.exchange.samples, self.exchange.evaluated = evaluation.progress.samples, time.monotonic()
        finally:
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))
        yield json_text.dumps({"summary": summary}) + b"\n" if task.writes else json_text.dumps(summary)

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
        """A full queue refuses a new request, but one that has begun waits for room."""
        exchange, pool = self.exchange, self.exchange.service.pool
        while True:
            try:
                exchange.outcome = await pool.evaluate_async(self.model.pooled, request, device=self.device)
                return exchange.outcome.result
            except gm.BusyError:
                if exchange.outcome is None:
                    raise
                await asyncio.sleep(_BUSY_WAIT_SECONDS)
                self.cancellation.check()


class _Lines(Response):
    """Once the status has been sent, an error can only be the last line."""

    media_type = JSON_LINES

    def __init__(
        self, exchange: Exchange, first: bytes, rest: AsyncGenerator[bytes, None], headers: dict[str, str]
    ) -> None:
        super().__init__(headers=headers)
        del self.headers["content-length"]
        self.exchange, self.first, self.rest = exchange, first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        problem: Exception | None = None
        try:
            async with aclosing(self.rest):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                await send({"type": "http.response.body", "body": self.first, "more_body": True})
                async for piece in self.rest:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
        except asyncio.CancelledError:
            if not (problem := self.exchange.interruption):
                raise
        except Exception as error:
            problem = error
        if problem:
            reply = failure(self.exchange, problem)
            self.exchange.status = reply.status
            last = b'{"error":' + b"".join(reply.pieces) + b"}\n"
        # A client that has stopped reading must not hold the request open.
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if problem else None):
                await send({"type": "http.response.body", "body": last})
