"""The methods that take one message and give one. Apart from inference, each answers with a document of HTTP's."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import graphmill_engine as gm
from graphmill.dataplane.offloading import compute
from graphmill.dataplane.plane import DataPlane
from graphmill.errors import UnknownModelError
from graphmill.models.repository.config import as_protobuf
from graphmill.rpc import encoding, inference
from graphmill.rpc.calls import Call
from graphmill.wire import inference_metadata as metadata
from graphmill.wire.inference import version_number
from graphmill.wire.inference_schemas import LoadRequest

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"

Answer = Callable[[DataPlane, Any], Awaitable[Mapping[str, Any]]]


class Method(NamedTuple):
    answer: Callable[[Call, bytes], Awaitable[bytes]]
    scope: str | None
    """That of the key which it needs."""
    timed: bool = False
    """Whether the server's timeout covers the answer too, and not only the message's arrival."""


METHODS = {f"/{INFERENCE}/ModelInfer": Method(inference.infer, "evaluate", timed=True)}


def _method(name: str, takes: str, gives: str, scope: str | None = "evaluate") -> Callable[[Answer], Answer]:
    def register(function: Answer) -> Answer:
        async def answer(call: Call, data: bytes) -> bytes:
            request = await compute(len(data) > 1 << 20, encoding.parse, takes, data)
            return encoding.serialize(gives, await function(call.plane, request))

        METHODS[name if name.startswith("/") else f"/{INFERENCE}/{name}"] = Method(answer, scope)
        return function

    return register


def _version(request: Any) -> int | None:
    return version_number(request.name, request.version or None)


def health_of(plane: DataPlane, service: str) -> str:
    """The server and its inference service are serving when ready, and "liveness" unless it needs a restart."""
    if service not in ("", INFERENCE, "liveness"):
        return "SERVICE_UNKNOWN"
    return "SERVING" if (plane.live if service == "liveness" else plane.ready) else "NOT_SERVING"


@_method(f"/{HEALTH}/Check", "HealthRequest", "HealthResponse", scope=None)
async def check_health(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    if (status := health_of(plane, request.service)) == "SERVICE_UNKNOWN":
        raise UnknownModelError(f"There is no service {request.service[:80]!r}. Ask for '' or 'liveness'.")
    return {"status": status}


@_method("ServerLive", "Empty", "Liveness", scope=None)
async def check_live(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    return {"live": plane.live}


@_method("ServerReady", "Empty", "Readiness", scope=None)
async def check_ready(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    return {"ready": plane.ready}


@_method("ModelReady", "ModelRequest", "Readiness")
async def check_model_ready(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    try:
        await plane.check_model_ready(request.name, _version(request))
    except gm.GraphmillError:
        return {"ready": False}
    return {"ready": True}


@_method("ServerMetadata", "Empty", "ServerMetadata")
async def get_server_metadata(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    return metadata.server_metadata().model_dump()


@_method("ModelMetadata", "ModelRequest", "ModelMetadata")
async def get_model_metadata(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    model = await plane.models.get(request.name, _version(request))
    return (await asyncio.to_thread(metadata.model_metadata, model, plane.models.status_of(model))).model_dump()


@_method("ModelConfig", "ModelRequest", "ConfigResponse")
async def get_model_config(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    model = await plane.models.get(request.name, _version(request))
    config = await asyncio.to_thread(metadata.model_config, model, plane.models.status_of(model))
    return {"config": base64.b64encode(as_protobuf(config.model_dump())).decode()}


@_method("ModelStatistics", "ModelRequest", "Statistics")
async def get_statistics(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    versions = await (plane.statistics(request.name, _version(request)) if request.name else plane.statistics())
    return metadata.statistics(versions).model_dump()


@_method("RepositoryIndex", "IndexRequest", "Index")
async def list_repository(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    return {"models": [entry.model_dump() for entry in metadata.index(await plane.models.statuses(), request.ready)]}


@_method("RepositoryModelLoad", "RepositoryRequest", "Empty", scope="admin")
async def load_model(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    asked = LoadRequest(parameters=await asyncio.to_thread(encoding.chosen_values, request.parameters))
    files = await asyncio.to_thread(metadata.files_to_load, asked)
    await plane.models.load(request.model_name, files, metadata.config_to_load(asked))
    return {}


@_method("RepositoryModelUnload", "RepositoryRequest", "Empty", scope="admin")
async def unload_model(plane: DataPlane, request: Any) -> Mapping[str, Any]:
    await plane.models.unload(request.model_name)
    return {}
