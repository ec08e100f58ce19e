"""The routes of /v1 that do not evaluate, and /metrics."""

import asyncio
import dataclasses
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse

import graphmill_engine as gm
from graphmill.store import NAME_PATTERN
from graphmill.web.documents import read_document
from graphmill.web.exchange import Exchange, Plane
from graphmill.web.openapi import FILE_BODY, required_body
from graphmill.wire import description, evaluation, schemas

router = APIRouter()

Name = Annotated[str, Path(description="The model's name.", json_schema_extra={"pattern": NAME_PATTERN})]
VersionQuery = Annotated[int | None, Query(ge=1, description="If left out, the default version.")]


@router.get("/v1/models", tags=["models"])
async def list_models(plane: Plane) -> schemas.ModelList:
    """Every model, as of its default version, or without one its newest."""
    statuses = await plane.models.statuses()
    shown = [each for each in statuses if each.version == (each.record.default or each.record.versions[-1])]
    return schemas.ModelList(models=[description.summarise(status) for status in shown])


@router.put("/v1/models/{name}", tags=["models"], status_code=201, openapi_extra=FILE_BODY)
async def upload_model(
    name: Name,
    plane: Plane,
    request: Request,
    response: Response,
    activate: Annotated[bool, Query(description="If false, it is staged: it answers only to its number.")] = True,
) -> schemas.ModelDescription:
    """Store a model file (CNTK, ONNX or graph JSON), or a folder as a zip or tar archive, as the next version.

    The reply comes once the version is compiled and stored. A bad file changes nothing.
    """
    exchange = Exchange.of(request)
    exchange.refuse_form("model", "-T FILE")
    pieces = exchange.body_pieces("max_upload_size")
    model = exchange.ticket.model = await plane.models.uploads.add(name, pieces, activate)
    response.headers["location"] = f"/v1/models/{name}?version={model.version.number}"
    return await asyncio.to_thread(description.describe_model, model, plane.models.status_of(model), False)


@router.put("/v1/models/{name}/default", tags=["models"], openapi_extra=required_body(schemas.DefaultChoice))
async def promote_model(name: Name, plane: Plane, request: Request) -> schemas.ModelDescription:
    """Choose the version that answers by default, on every replica, until an upload activates another.

    It may be a staged version or an earlier one. The reply comes once it is compiled. Nothing is deleted.
    """
    choice = await read_document(request, schemas.DefaultChoice)
    model = Exchange.of(request).ticket.model = await plane.models.promote(name, choice.version)
    return await asyncio.to_thread(description.describe_model, model, plane.models.status_of(model), False)


@router.get("/v1/models/{name}", tags=["models"])
async def describe_model(
    name: Name,
    plane: Plane,
    version: VersionQuery = None,
    nodes: Annotated[bool, Query(description="List every node too.")] = False,
) -> schemas.ModelDescription:
    """A model's versions, and the inputs, outputs and parameters of one."""
    model = await plane.models.get(name, version, even_unloaded=True)
    return await asyncio.to_thread(description.describe_model, model, plane.models.status_of(model), nodes)


@router.post("/v1/models/{name}/profile", tags=["evaluation"], openapi_extra=required_body(schemas.EvaluationRequest))
async def profile_model(name: Name, plane: Plane, request: Request, version: VersionQuery = None) -> schemas.Profile:
    """Evaluate a request by itself, and give the time of each step, with the model's nodes that it computes.

    The body is that of an evaluation, as JSON or multipart. Its results are not sent.
    """
    exchange = Exchange.of(request)
    exchange.supervise()
    model = await plane.find(exchange.ticket, name, version)
    body, content_type = await exchange.body(), exchange.headers.get(b"content-type", b"")
    parsed = await asyncio.to_thread(evaluation.parse, body, content_type, plane.settings.limits, False)
    asked = await asyncio.to_thread(evaluation.decode, parsed, model.graph, plane.settings.options)
    asked.profile = True
    outcome = await plane.evaluate(
        exchange.ticket, model.pooled, asked, parsed.document.device, parsed.document.timeout
    )
    steps = [schemas.ProfiledStep(**dataclasses.asdict(step)) for step in outcome.result.profile]
    return schemas.Profile(version=model.version.number, device=outcome.device, steps=steps)


@router.delete("/v1/models/{name}", tags=["models"], status_code=204, response_class=Response)
async def delete_model(
    name: Name, plane: Plane, version: Annotated[int | None, Query(ge=1, description="By default all of them.")] = None
) -> None:
    """Remove a model, or one version. Evaluations in progress finish."""
    await plane.models.remove(name, version)


@router.get("/v1/devices", tags=["server"])
async def list_devices(plane: Plane) -> schemas.DeviceList:
    """The devices of the process that answers: state, queue, memory and resident models."""
    return schemas.DeviceList(devices=[schemas.Device(**dataclasses.asdict(status)) for status in plane.pool.status()])


@router.get("/v1/ops", tags=["server"])
def list_ops() -> schemas.OpList:
    """The ops of graph JSON, with their operands and attributes."""
    return schemas.OpList.model_validate({"ops": gm.op_catalogue()})


@router.get("/metrics", tags=["server"], response_class=PlainTextResponse)
async def get_metrics(plane: Plane) -> PlainTextResponse:
    """Prometheus metrics, added up over the workers."""
    return PlainTextResponse(await plane.metrics_text(), media_type="text/plain; version=0.0.4")
