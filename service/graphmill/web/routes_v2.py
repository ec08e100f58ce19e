"""The routes of the Open Inference Protocol and of Triton's extensions to it, apart from inference itself.

Most come in pairs, with and without a version in the path. One function answers both.
"""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from graphmill.web.documents import read_document
from graphmill.web.exchange import Plane
from graphmill.web.openapi import optional_body
from graphmill.web.routes_v1 import Name
from graphmill.wire import inference_metadata as metadata
from graphmill.wire import inference_schemas as documents
from graphmill.wire.inference import version_number

router = APIRouter(prefix="/v2", tags=["inference"])


async def _version_in_path(request: Request) -> int | None:
    return version_number(request.path_params["name"], request.path_params.get("version"))


Version = Annotated[int | None, Depends(_version_in_path)]


def _with_version(suffix: str, name: str, description: str) -> Callable[[Any], Any]:
    version = {"name": "version", "in": "path", "required": True, "schema": {"type": "string", "examples": ["1"]}}
    path = "/models/{name}/versions/{version}" + suffix
    return router.get(path, name=name, description=description, openapi_extra={"parameters": [version]})


@router.get("")
async def get_server_metadata() -> documents.ServerMetadata:
    """The server's name and version, and the extensions that it implements."""
    return metadata.server_metadata()


@router.get("/health/live")
async def check_live(plane: Plane) -> documents.Health:
    """The liveness probe: 503 if every device has failed, which only a restart mends."""
    plane.check_live()
    return documents.Health(live=True, ready=plane.ready)


@router.get("/health/ready")
async def check_ready(plane: Plane) -> documents.Health:
    """The readiness probe: 503 while the stored models load at the start, or if every device has failed."""
    plane.check_ready()
    return documents.Health(live=True, ready=True)


# This comes before the route with a model's name in the same place.
@router.get("/models/stats")
async def get_statistics(plane: Plane) -> documents.Statistics:
    """Counts and times for every model, added up over the workers."""
    return metadata.statistics(await plane.statistics())


@_with_version("", "get_version_metadata", "The inputs and outputs of one version.")
@router.get("/models/{name}")
async def get_model_metadata(name: Name, version: Version, plane: Plane) -> documents.ModelMetadata:
    """The inputs and outputs of the default version."""
    model = await plane.models.get(name, version)
    return await asyncio.to_thread(metadata.model_metadata, model, plane.models.status_of(model))


@_with_version("/ready", "check_version_ready", "200 if the version can be evaluated.")
@router.get("/models/{name}/ready")
async def check_model_ready(name: Name, version: Version, plane: Plane) -> documents.ModelReadiness:
    """200 if the default version can be evaluated."""
    await plane.check_model_ready(name, version)
    return documents.ModelReadiness(name=name, ready=True)


@_with_version("/config", "get_version_config", "One version, described as a Triton model configuration.")
@router.get("/models/{name}/config")
async def get_model_config(name: Name, version: Version, plane: Plane) -> documents.ModelConfig:
    """The default version, described as a Triton model configuration."""
    model = await plane.models.get(name, version)
    return await asyncio.to_thread(metadata.model_config, model, plane.models.status_of(model))


@_with_version("/stats", "get_version_statistics", "Counts and times for one version.")
@router.get("/models/{name}/stats")
async def get_model_statistics(name: Name, version: Version, plane: Plane) -> documents.Statistics:
    """Counts and times for each version of a model."""
    return metadata.statistics(await plane.statistics(name, version))


@router.post("/repository/index", openapi_extra=optional_body(documents.IndexRequest))
async def list_repository(request: Request, plane: Plane) -> list[documents.IndexEntry]:
    """Every version of every model, with its state."""
    asked = await read_document(request, documents.IndexRequest)
    return metadata.index(await plane.models.statuses(), asked.ready)


@router.post(
    "/repository/models/{name}/load", response_class=Response, openapi_extra=optional_body(documents.LoadRequest)
)
async def load_model(name: Name, request: Request, plane: Plane) -> None:
    """Serve an unloaded model again. Files in the request are stored as the next version.

    For a stored model, the highest version that the `version_policy` in `config` allows becomes the default. A
    repository's model is read again, with the request's `config`, if it has one, in place of its config.pbtxt.
    """
    asked = await read_document(request, documents.LoadRequest)
    files = await asyncio.to_thread(metadata.files_to_load, asked)
    await plane.models.load(name, files, metadata.config_to_load(asked))


@router.post("/repository/models/{name}/unload", response_class=Response)
async def unload_model(name: Name, plane: Plane) -> None:
    """Stop serving a model, on every replica, and free its memory. It stays in the store."""
    await plane.models.unload(name)
