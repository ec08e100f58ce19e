"""The routes of /v1 that do not evaluate, and /metrics."""

import asyncio
import dataclasses
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse

import graphmill_engine as gm
from graphmill.description import describe_graph
from graphmill.problems import Refusal
from graphmill.registry import Registry, ServedModel
from graphmill.store import NAME_PATTERN, Record, Version
from graphmill.web.exchange import Exchange, ServiceDependency
from graphmill.wire import schemas

router = APIRouter()

Name = Annotated[str, Path(description="The model's name.", json_schema_extra={"pattern": NAME_PATTERN})]
VersionQuery = Annotated[int | None, Query(ge=1, description="By default the newest.")]
FILE_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


@router.get("/v1/models", tags=["models"])
async def list_models(service: ServiceDependency) -> schemas.ModelList:
    """Every model, as of its newest version."""
    registry = service.registry
    records = await asyncio.to_thread(registry.catalog.records)
    return schemas.ModelList(
        models=[schemas.ModelSummary(**_summary(registry, record, record.version(None))) for record in records]
    )


@router.put("/v1/models/{name}", tags=["models"], status_code=201, openapi_extra={"requestBody": FILE_BODY})
async def upload_model(name: Name, request: Request, response: Response) -> schemas.ModelDescription:
    """Store a model file (CNTK, ONNX or graph JSON) as the next version.

    The reply comes once the version is compiled and on disk. A bad file changes nothing.
    """
    exchange = Exchange.of(request)
    if exchange.headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        raise Refusal(415, "The body should be the model file itself, not a form. With curl, use -T FILE.")
    registry = exchange.service.registry
    model = exchange.model = await registry.add(name, exchange.chunks("max_upload_size"))
    response.headers["location"] = f"/v1/models/{name}?version={model.version.number}"
    return await _description(registry, model, nodes=False)


@router.get("/v1/models/{name}", tags=["models"])
async def describe_model(
    name: Name,
    service: ServiceDependency,
    version: VersionQuery = None,
    nodes: Annotated[bool, Query(description="List every node too.")] = False,
) -> schemas.ModelDescription:
    """A model's versions, and the inputs, outputs and parameters of one."""
    model = await service.registry.get(name, version, even_unloaded=True)
    return await _description(service.registry, model, nodes)


@router.delete("/v1/models/{name}", tags=["models"], status_code=204, response_class=Response)
async def delete_model(
    name: Name,
    service: ServiceDependency,
    version: Annotated[int | None, Query(ge=1, description="By default all of them.")] = None,
) -> None:
    """Remove a model, or one version. Evaluations in progress finish."""
    await service.registry.remove(name, version)


@router.get("/v1/devices", tags=["server"])
async def list_devices(service: ServiceDependency) -> schemas.DeviceList:
    """The devices of the process that answers: state, queue, memory and resident models."""
    return schemas.DeviceList(
        devices=[schemas.Device(**dataclasses.asdict(status)) for status in service.pool.status()]
    )


@router.get("/v1/ops", tags=["server"])
def list_ops() -> schemas.OpList:
    """The ops of graph JSON, with their operands and attributes."""
    return schemas.OpList.model_validate({"ops": gm.op_catalogue()})


@router.get("/metrics", tags=["server"], response_class=PlainTextResponse)
async def get_metrics(service: ServiceDependency) -> PlainTextResponse:
    """Prometheus metrics, added up over the workers."""
    service.measure()
    return PlainTextResponse(await asyncio.to_thread(service.metrics.text), media_type="text/plain; version=0.0.4")


def _version(version: Version) -> dict[str, Any]:
    return {"version": version.number, "sha256": version.sha256, "size": version.size, "created": version.created}


def _summary(registry: Registry, record: Record, version: Version) -> dict[str, Any]:
    versions = [_version(each) for each in record.versions]
    return {"name": record.name, "state": registry.state(record, version)[0], "versions": versions, **_version(version)}


async def _description(registry: Registry, model: ServedModel, nodes: bool) -> schemas.ModelDescription:
    # Another request may have removed the model by now.
    record = registry.catalog.find(model.name) or Record(name=model.name, versions=(model.version,), last=0)
    details = await asyncio.to_thread(describe_graph, model.graph, nodes)
    return schemas.ModelDescription(**_summary(registry, record, model.version), **details, warnings=model.warnings)
