"""The Open Inference Protocol and Triton's extensions of it, apart from inference itself."""

import asyncio
import base64
import binascii
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from importlib.metadata import version as installed_version
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from prometheus_client.samples import Sample

import graphmill_engine as gm
from graphmill.problems import Refusal, past_limit
from graphmill.registry import ServedModel
from graphmill.service import Service
from graphmill.web.evaluating import version_number
from graphmill.web.exchange import Exchange, ServiceDependency, compute
from graphmill.web.routes_v1 import Name
from graphmill.wire import inference, json_text, schemas
from graphmill.wire import inference_schemas as documents
from graphmill.wire.tensors import is_optional, is_sequence
from graphmill_engine.support.errors import listing

router = APIRouter(prefix="/v2", tags=["inference"])

VersionPath = Annotated[str, Path(examples=["1"])]
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "sequence",
    "sequence(string_id)",
    "statistics",
]
_STATES = {"ready": "READY", "loading": "LOADING", "unloaded": "UNAVAILABLE", "failed": "UNAVAILABLE"}
_ANY_BATCH_SIZE = (1 << 31) - 1


def _optional_body(schema: type) -> dict[str, Any]:
    """These bodies are read by hand, since clients send them empty, or without a Content-Type."""
    reference = {"$ref": f"#/components/schemas/{schema.__name__}"}
    return {"requestBody": {"required": False, "content": {"application/json": {"schema": reference}}}}


@router.get("")
async def get_server_metadata() -> documents.ServerMetadata:
    """The server's name and version, and the extensions that it implements."""
    return documents.ServerMetadata(name="graphmill", version=installed_version("graphmill"), extensions=_EXTENSIONS)


@router.get("/health/live")
async def check_live(service: ServiceDependency) -> documents.Health:
    """The liveness probe."""
    return documents.Health(live=True, ready=service.ready)


@router.get("/health/ready")
async def check_ready(service: ServiceDependency) -> documents.Health:
    """The readiness probe: 503 while the stored models load at the start, or if every device has failed."""
    if not service.ready:
        raise Refusal(503, "Every device has failed." if service.registry.warm else "The models are still loading.")
    return documents.Health(live=True, ready=True)


# This comes before the route with a model's name in the same place.
@router.get("/models/stats")
async def get_statistics(service: ServiceDependency) -> documents.Statistics:
    """Counts and times for every model, added up over the workers."""
    records = await asyncio.to_thread(service.registry.catalog.records)
    return await _statistics(service, [(record.name, each.number) for record in records for each in record.versions])


@router.get("/models/{name}")
async def get_model_metadata(name: Name, service: ServiceDependency) -> documents.ModelMetadata:
    """The inputs and outputs of the newest version."""
    return await _metadata(service, await service.registry.get(name))


@router.get("/models/{name}/versions/{version}")
async def get_version_metadata(name: Name, version: VersionPath, service: ServiceDependency) -> documents.ModelMetadata:
    """The inputs and outputs of one version."""
    return await _metadata(service, await service.registry.get(name, version_number(name, version)))


@router.get("/models/{name}/ready")
async def check_model_ready(name: Name, service: ServiceDependency) -> documents.ModelReadiness:
    """200 if the newest version can be evaluated."""
    await service.registry.check_ready(name)
    return documents.ModelReadiness(name=name, ready=True)


@router.get("/models/{name}/versions/{version}/ready")
async def check_version_ready(name: Name, version: VersionPath, service: ServiceDependency) -> documents.ModelReadiness:
    """200 if the version can be evaluated."""
    await service.registry.check_ready(name, version_number(name, version))
    return documents.ModelReadiness(name=name, ready=True)


@router.get("/models/{name}/config")
async def get_model_config(name: Name, service: ServiceDependency) -> documents.ModelConfig:
    """The newest version, described as a Triton model configuration."""
    return await _config(service, await service.registry.get(name))


@router.get("/models/{name}/versions/{version}/config")
async def get_version_config(name: Name, version: VersionPath, service: ServiceDependency) -> documents.ModelConfig:
    """One version, described as a Triton model configuration."""
    return await _config(service, await service.registry.get(name, version_number(name, version)))


@router.get("/models/{name}/stats")
async def get_model_statistics(name: Name, service: ServiceDependency) -> documents.Statistics:
    """Counts and times for each version of a model."""
    return await _statistics(service, [(name, each.number) for each in service.registry.catalog.record(name).versions])


@router.get("/models/{name}/versions/{version}/stats")
async def get_version_statistics(name: Name, version: VersionPath, service: ServiceDependency) -> documents.Statistics:
    """Counts and times for one version."""
    found = service.registry.catalog.record(name).version(version_number(name, version))
    return await _statistics(service, [(name, found.number)])


@router.post("/repository/index", openapi_extra=_optional_body(documents.IndexRequest))
async def list_repository(request: Request, service: ServiceDependency) -> list[documents.IndexEntry]:
    """Every version of every model, with its state."""
    asked = await _read(request, documents.IndexRequest)
    entries = []
    for record in await asyncio.to_thread(service.registry.catalog.records):
        for version in record.versions:
            state, reason = service.registry.state(record, version)
            reason = "unloaded" if state == "unloaded" else reason
            if state == "ready" or not asked.ready:
                number = str(version.number)
                entries.append(
                    documents.IndexEntry(name=record.name, version=number, state=_STATES[state], reason=reason)
                )
    return entries


@router.post(
    "/repository/models/{name}/load", response_class=Response, openapi_extra=_optional_body(documents.LoadRequest)
)
async def load_model(name: Name, request: Request, service: ServiceDependency) -> None:
    """Serve an unloaded model again. A file in the request is stored as the next version; a `config` is ignored."""
    parameters = (await _read(request, documents.LoadRequest)).parameters or {}
    files = {key: value for key, value in parameters.items() if key.startswith("file:")}
    if not files:
        await service.registry.load(name)
        return
    if len(files) > 1:
        raise gm.InputError(f"A model is one file, but the request has {listing(files)}.")
    ((key, encoded),) = files.items()
    try:
        content = await compute(True, lambda: base64.b64decode("".join(encoded.split()), validate=True))
    except (binascii.Error, ValueError, AttributeError):
        raise gm.InputError(f"The parameter {key[:80]!r} should be a file in base64.") from None
    if len(content) > (most := service.settings.max_upload_size):
        raise past_limit("max_upload_size", f"The file has {len(content):,} bytes, but the limit is {most:,}.")

    async def chunks() -> AsyncIterator[bytes]:
        yield content

    await service.registry.add(name, chunks())


@router.post("/repository/models/{name}/unload", response_class=Response)
async def unload_model(name: Name, service: ServiceDependency) -> None:
    """Stop serving a model, on every replica, and free its memory. It stays in the store."""
    await service.registry.unload(name)


async def _read(request: Request, schema: type[schemas.Document]) -> schemas.Document:
    exchange = Exchange.of(request)
    body, limits = await exchange.body(), exchange.service.settings.limits
    value = await compute(len(body) > 1 << 18, json_text.loads, body or b"{}", limits.nesting, limits.memory)
    return schemas.checked(schema, value)


async def _metadata(service: Service, model: ServedModel) -> documents.ModelMetadata:
    graph = model.graph

    def needing_lengths() -> list[gm.Variable]:
        program = gm.compile(graph, "numpy")
        return [each for each in graph.inputs if is_sequence(each) and not program.accepts_plain_batch(each)]

    sequences = [] if model.warnings else await asyncio.to_thread(needing_lengths)

    def described(key: str, variable: gm.Variable, lengths: bool) -> Iterable[documents.TensorMetadata]:
        datatype = inference.datatype_of(variable.dtype)
        yield documents.TensorMetadata(name=key, datatype=datatype, shape=inference.full_shape(graph, variable))
        if lengths:
            yield documents.TensorMetadata(name=key + inference.LENGTHS, datatype="INT64", shape=[-1])

    return documents.ModelMetadata(
        name=model.name,
        versions=[str(version.number) for version in service.registry.catalog.record(model.name).versions],
        platform=f"graphmill_{graph.format}",
        inputs=[tensor for each in graph.inputs for tensor in described(graph.key(each), each, each in sequences)],
        outputs=[
            tensor
            for key, each in zip(graph.output_keys, graph.outputs, strict=True)
            for tensor in described(key, each, bool(sequences) and is_sequence(each))
        ],
    )


async def _config(service: Service, model: ServedModel) -> documents.ModelConfig:
    """Triton leaves the batch axis out of `dims`, provided that every tensor has the same one."""
    metadata = await _metadata(service, model)
    with_default = {model.graph.key(each) for each in model.graph.inputs if is_optional(each)}
    tensors = (*metadata.inputs, *metadata.outputs)
    batched = all(tensor.shape[:1] == [-1] and not tensor.name.endswith(inference.LENGTHS) for tensor in tensors)

    def configured(tensor: documents.TensorMetadata, optional: bool = False) -> documents.TensorConfig:
        data_type, dims = "TYPE_" + tensor.datatype, tensor.shape[batched:]
        return documents.TensorConfig(name=tensor.name, data_type=data_type, dims=dims, optional=optional)

    return documents.ModelConfig(
        name=metadata.name,
        platform=metadata.platform,
        backend="graphmill",
        max_batch_size=_ANY_BATCH_SIZE if batched else 0,
        input=[configured(tensor, tensor.name in with_default) for tensor in metadata.inputs],
        output=[configured(tensor) for tensor in metadata.outputs],
    )


async def _statistics(service: Service, versions: list[tuple[str, int]]) -> documents.Statistics:
    by_version: defaultdict[tuple[str | None, str | None], list[Sample]] = defaultdict(list)
    for sample in await asyncio.to_thread(lambda: list(service.metrics.collect())):
        by_version[sample.labels.get("model"), sample.labels.get("version")].append(sample)
    return documents.Statistics(
        model_stats=[_version_statistics(name, str(number), by_version[name, str(number)]) for name, number in versions]
    )


def _version_statistics(name: str, version: str, samples: list[Sample]) -> documents.ModelStatistics:
    values = {(sample.name.removeprefix("graphmill_"), sample.labels.get("size")): sample.value for sample in samples}

    def value(metric: str, size: str | None = None) -> float:
        return values.get((metric, size), 0)

    def duration(metric: str, size: str | None = None) -> documents.Duration:
        count, seconds = value(f"{metric}_seconds_count", size), value(f"{metric}_seconds_sum", size)
        return documents.Duration(count=int(count), ns=int(seconds * 1e9))

    # Moving values to and from a device is part of the run, and is not timed apart.
    def phases(metric: str, size: str | None = None) -> dict[str, documents.Duration]:
        untimed = documents.Duration(count=duration(metric, size).count)
        return {"compute_input": untimed, "compute_infer": duration(metric, size), "compute_output": untimed}

    sizes = sorted({int(size) for _, size in values if size})
    return documents.ModelStatistics(
        name=name,
        version=version,
        last_inference=int(value("last_evaluation_timestamp_seconds") * 1000),
        inference_count=int(value("samples_total")),
        execution_count=int(value("batch_size_count")),
        inference_stats={
            "success": duration("request"),
            "fail": duration("failed"),
            "queue": duration("queue"),
            **phases("compute"),
            "cache_hit": documents.Duration(),
            "cache_miss": documents.Duration(),
        },
        response_stats={},
        batch_stats=[documents.BatchStatistics(batch_size=size, **phases("run", str(size))) for size in sizes],
        memory_usage=[],
    )
