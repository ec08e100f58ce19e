"""The route that evaluates a stored model on an uploaded data set, and its streamed reply."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from starlette.types import Receive, Scope, Send

from graphmill.web.exchange import Exchange
from graphmill.web.gateway import failure
from graphmill.web.openapi import FILE_BODY
from graphmill.web.routes_v1 import Name, VersionQuery
from graphmill.wire import data_sets, json_text

router = APIRouter(tags=["evaluation"])

JSON_LINES = "application/x-ndjson"
_REPLY = {"model": data_sets.DataSummary, "content": {JSON_LINES: {"schema": {"type": "string"}}}}
_OUTPUT_HELP = "A node to send. Repeats. By default the model's own."
_repeated = partial(Query, max_length=1000)


@router.post("/v1/models/{name}/evaluate-data", responses={200: _REPLY}, openapi_extra=FILE_BODY)
async def evaluate_data(
    name: Name,
    request: Request,
    version: VersionQuery = None,
    stream: Annotated[bool, Query(description=f"Send the outputs, as `Accept: {JSON_LINES}` also asks.")] = False,
    output: Annotated[list[str] | None, _repeated(description=_OUTPUT_HELP)] = None,
    reduce: Annotated[list[str] | None, _repeated(description=data_sets.REDUCTION_HELP)] = None,
    bind: Annotated[list[str] | None, _repeated(description=data_sets.BIND_HELP)] = None,
    labels: Annotated[str | None, Query(description=data_sets.LABELS_HELP)] = None,
    prediction: Annotated[str | None, Query(description=data_sets.PREDICTION_HELP)] = None,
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
    # The engine's readers are slow to import.
    from graphmill.dataplane.data_sets import DataSetRun
    from graphmill_engine.hosting.data import Task

    exchange = Exchange.of(request)
    plane, ticket, settings = exchange.plane, exchange.ticket, exchange.plane.settings
    exchange.refuse_form("data", "--data-binary @FILE")
    exchange.supervise()
    model = await plane.find(ticket, name, version)
    stream = stream or JSON_LINES.encode() in exchange.headers.get(b"accept", b"").lower()
    reductions = [data_sets.decode_reduction(text) for text in reduce or ()]
    bindings, labelling = data_sets.decode_pairs(bind, "INPUT=STREAM"), data_sets.decode_labels(labels)
    task = Task(output, reductions, bindings, labelling, prediction, loss, batch_size, settings.options, writes=stream)
    if readers is not None:
        readers = json_text.loads(readers.encode(), settings.max_nesting, what="The parameter 'readers'")
    run = DataSetRun(plane, ticket, model.pooled, device, plane.cancellation(ticket, timeout))
    results = run.results(await exchange.body(), readers, task, max_errors)
    headers = {"graphmill-model-version": str(model.version.number)}
    # Whatever goes wrong up to the first batch still gets its own status.
    first = await anext(results)
    if stream:
        return _Lines(exchange, _as_lines(first), results, headers)
    await results.aclose()
    assert not isinstance(first, bytes)
    return Response(json_text.dumps(data_sets.encode_summary(first)), headers=headers, media_type="application/json")


def _as_lines(result: Any) -> bytes:
    """A batch's outputs are lines already, and the summary becomes the last."""
    if isinstance(result, bytes):
        return result
    return json_text.dumps({"summary": data_sets.encode_summary(result)}) + b"\n"


class _Lines(Response):
    """Once the status has been sent, an error can only be the last line."""

    def __init__(self, exchange: Exchange, first: bytes, rest: AsyncGenerator[Any], headers: dict[str, str]) -> None:
        super().__init__(headers=headers, media_type=JSON_LINES)
        del self.headers["content-length"]
        self.exchange, self.first, self.rest = exchange, first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        problem: Exception | None = None
        try:
            async with aclosing(self.rest):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                await send({"type": "http.response.body", "body": self.first, "more_body": True})
                async for result in self.rest:
                    await send({"type": "http.response.body", "body": _as_lines(result), "more_body": True})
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
