"""The documents of the Open Inference Protocol. Its clients add keys of their own, so unknown ones are passed over."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, WithJsonSchema

from graphmill.wire.schemas import Element, Size

Parameters = Annotated[dict[str, Any] | None, WithJsonSchema({"type": "object", "additionalProperties": True})]


class _Document(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), strict=True)


class InferenceInput(_Document):
    name: str
    shape: SkipValidation[list[Size]]
    datatype: str = Field(examples=["FP32"])
    parameters: Parameters = None
    data: SkipValidation[list[Any] | None] = Field(None, description="Flat or nested; absent if the tensor is binary.")


class RequestedOutput(_Document):
    name: str = Field(description="Any node.")
    parameters: Parameters = None


class InferenceRequest(_Document):
    id: str | None = None
    parameters: Parameters = None
    inputs: list[InferenceInput]
    outputs: list[RequestedOutput] | None = None


class InferenceOutput(_Document):
    name: str
    shape: list[Size]
    datatype: str
    parameters: Parameters = None
    data: list[Element] | None = None


class InferenceResponse(_Document):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: Parameters = None
    outputs: list[InferenceOutput]


class InferenceError(_Document):
    error: str


class ServerMetadata(_Document):
    name: str
    version: str
    extensions: list[str]


class Health(_Document):
    live: bool
    ready: bool


class ModelReadiness(_Document):
    name: str
    ready: bool


class TensorMetadata(_Document):
    name: str
    datatype: str
    shape: list[int] = Field(description="-1 is a size that may vary.")


class ModelMetadata(_Document):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(_Document, extra="allow"):
    name: str
    data_type: str
    dims: list[int]
    format: str = "FORMAT_NONE"
    optional: bool = False


class ModelConfig(_Document, extra="allow"):
    """For a model in a repository, this has the other fields of its config.pbtxt too."""

    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]


class Duration(_Document):
    count: Size = 0
    ns: Size = 0


class BatchStatistics(_Document):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(_Document):
    name: str
    version: str
    last_inference: Size
    inference_count: Size
    execution_count: Size
    inference_stats: dict[str, Duration]
    response_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]
    memory_usage: list[Size]


class Statistics(_Document):
    model_stats: list[ModelStatistics]


class IndexRequest(_Document):
    ready: bool = Field(False, description="List only the models that are ready.")


class IndexEntry(_Document):
    name: str
    version: str
    state: str
    reason: str


class LoadRequest(_Document):
    parameters: Parameters = Field(None, description="One key such as file:1/model.onnx may hold a model, in base64.")
