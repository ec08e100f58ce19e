"""What the Open Inference Protocol tells of a server and its models, and how it asks for a load.

Each function makes one of `inference_schemas`' documents from what the data plane knows, for any transport to send.
"""

import base64
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from importlib.metadata import version as installed_version
from typing import Any

import graphmill_engine as gm
from graphmill.models.compiled import ServedModel
from graphmill.models.registry import VersionStatus
from graphmill.models.repository.config import Config, batch_axis
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.models.rollouts import VersionPolicy
from graphmill.telemetry.metrics import Values
from graphmill.wire import inference_schemas as documents
from graphmill.wire.inference import LENGTHS, datatype_of, full_shape
from graphmill.wire.tensors import is_optional, is_sequence

_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "model_repository", "parameters"]
_EXTENSIONS += ["schedule_policy", "sequence", "sequence(string_id)", "statistics"]
_STATES = {"ready": "READY", "loading": "LOADING", "unloaded": "UNAVAILABLE", "failed": "UNAVAILABLE"}
_BACKENDS = {"onnxruntime_onnx": "onnxruntime", "ensemble": ""}
_ANY_BATCH_SIZE = (1 << 31) - 1


def server_metadata() -> documents.ServerMetadata:
    return documents.ServerMetadata(name="graphmill", version=installed_version("graphmill"), extensions=_EXTENSIONS)


def index(statuses: Iterable[VersionStatus], ready_only: bool) -> list[documents.IndexEntry]:
    return [
        documents.IndexEntry(name=record.name, version=str(version.number), state=_STATES[state], reason=reason)
        for record, version, state, reason in statuses
        if state == "ready" or not ready_only
    ]


def files_to_load(request: documents.LoadRequest) -> dict[str, bytes]:
    """By their paths. Of several version folders only one counts: the highest that the `version_policy` allows."""
    files = {}
    for key, encoded in (request.parameters or {}).items():
        try:
            if key.startswith("file:") and isinstance(encoded, bytes):  # As gRPC brings it.
                files[key.removeprefix("file:")] = encoded
            elif key.startswith("file:"):
                files[key.removeprefix("file:")] = base64.b64decode("".join(encoded.split()), validate=True)
        except (ValueError, AttributeError):
            raise gm.InputError(f"The parameter {key[:80]!r} should be a file in base64.") from None
    versions = {path: int(found[1]) for path in files if (found := re.match(r"([0-9]{1,18})/", path))}
    highest = 0
    if versions:
        highest = (VersionPolicy.of(config_to_load(request)) or VersionPolicy()).highest(set(versions.values()))
    return {path: content for path, content in files.items() if versions.get(path, highest) == highest}


def config_to_load(request: documents.LoadRequest) -> str | None:
    config = (request.parameters or {}).get("config")
    if config is not None and not isinstance(config, str):
        raise gm.InputError("The parameter 'config' should be a string, with JSON in it.")
    return config


def model_metadata(model: ServedModel, status: VersionStatus) -> documents.ModelMetadata:
    """This lowers the graph, to see which inputs need lengths, so call it off the event loop."""
    graph, sequences = model.graph, []
    if not model.warnings:
        program = gm.compile(graph, "numpy")
        sequences = [each for each in graph.inputs if is_sequence(each) and not program.accepts_plain_batch(each)]

    def described(variables: Iterable[tuple[str, gm.Variable]], with_lengths: Container[gm.Variable]) -> Iterator[Any]:
        for key, variable in variables:
            yield {"name": key, "datatype": datatype_of(variable.dtype), "shape": full_shape(graph, variable)}
            if variable in with_lengths:
                yield {"name": key + LENGTHS, "datatype": "INT64", "shape": [-1]}

    sequence_outputs = [each for each in graph.outputs if sequences and is_sequence(each)]
    inputs = list(described(((graph.key(each), each) for each in graph.inputs), sequences))
    outputs = list(described(zip(graph.output_keys, graph.outputs, strict=True), sequence_outputs))
    platform = f"graphmill_{graph.format}"
    if config := _written_config(model):
        inputs, outputs = _as_written(config, "input") or inputs, _as_written(config, "output") or outputs
        platform = _platform(config, graph)
    versions = [str(version.number) for version in status.record.versions]
    return documents.ModelMetadata(
        name=model.name, versions=versions, platform=platform, inputs=inputs, outputs=outputs
    )


def model_config(model: ServedModel, status: VersionStatus) -> documents.ModelConfig:
    """A repository's own, and for what that leaves out or any other model, what the graph implies.

    Triton leaves the batch axis out of `dims`, provided that every tensor has the same one.
    """
    metadata, written = model_metadata(model, status), _written_config(model)
    with_default = {model.graph.key(each) for each in model.graph.inputs if is_optional(each)}
    tensors = (*metadata.inputs, *metadata.outputs)
    batched = all(tensor.shape[:1] == [-1] and not tensor.name.endswith(LENGTHS) for tensor in tensors)
    if written and (written["max_batch_size"] or written["input"] or written["output"]):
        batched = written["max_batch_size"] > 0

    def configured(tensor: documents.TensorMetadata, optional: bool = False) -> documents.TensorConfig:
        data_type, dims = "TYPE_" + tensor.datatype.replace("BYTES", "STRING"), tensor.shape[batched:]
        return documents.TensorConfig(name=tensor.name, data_type=data_type, dims=dims, optional=optional)

    implied = documents.ModelConfig(
        name=metadata.name,
        platform=metadata.platform,
        backend="graphmill",
        max_batch_size=_ANY_BATCH_SIZE if batched else 0,
        input=[configured(tensor, tensor.name in with_default) for tensor in metadata.inputs],
        output=[configured(tensor) for tensor in metadata.outputs],
    )
    if not written:
        return implied
    # Triton's clients expect the fields that it fills in itself.
    defaults = {"version_policy": {"latest": {"num_versions": 1}}, "backend": _BACKENDS.get(metadata.platform)}
    filled = dict(implied) | {key: value for key, value in defaults.items() if value is not None}
    chosen = {key: written.get(key) or value for key, value in filled.items()}
    return documents.ModelConfig.model_validate(written | chosen | {"name": model.name})


def _written_config(model: ServedModel) -> Config | None:
    return model.version.config if isinstance(model.version, RepositoryVersion) else None


def _as_written(config: Config, side: str) -> list[Any]:
    return [
        {
            "name": tensor["name"],
            "datatype": tensor["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES"),
            "shape": batch_axis(config) + tensor["dims"],
        }
        for tensor in config[side]
    ]


def _platform(config: Config, graph: gm.Graph) -> str:
    if config["platform"] or "ensemble_scheduling" in config:
        return str(config["platform"] or "ensemble")
    onnx = config["backend"] == "onnxruntime" or graph.format == "onnx"
    return "onnxruntime_onnx" if onnx else f"graphmill_{graph.format}"


def statistics(versions: Mapping[tuple[str, str], Values]) -> documents.Statistics:
    return documents.Statistics(model_stats=[_version_statistics(*key, values) for key, values in versions.items()])


def _version_statistics(name: str, version: str, values: Values) -> documents.ModelStatistics:
    def value(metric: str, size: str = "") -> float:
        return values.get((metric, size), 0)

    def duration(metric: str, size: str = "") -> documents.Duration:
        count, seconds = value(f"{metric}_seconds_count", size), value(f"{metric}_seconds_sum", size)
        return documents.Duration(count=int(count), ns=int(seconds * 1e9))

    # Moving values to and from a device is part of the run, and is not timed apart.
    def phases(metric: str, size: str = "") -> dict[str, documents.Duration]:
        untimed = documents.Duration(count=duration(metric, size).count)
        return {"compute_input": untimed, "compute_infer": duration(metric, size), "compute_output": untimed}

    requests = {"success": duration("request"), "fail": duration("failed"), "queue": duration("queue")}
    no_cache = {"cache_hit": documents.Duration(), "cache_miss": documents.Duration()}
    sizes = sorted({int(size) for _, size in values if size})
    return documents.ModelStatistics(
        name=name,
        version=version,
        last_inference=int(value("last_evaluation_timestamp_seconds") * 1000),
        inference_count=int(value("samples_total")),
        execution_count=int(value("batch_size_count")),
        inference_stats=requests | phases("compute") | no_cache,
        response_stats={},
        batch_stats=[documents.BatchStatistics(batch_size=size, **phases("run", str(size))) for size in sizes],
        memory_usage=[],
    )
