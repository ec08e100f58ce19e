"""The documents of /v1. They check requests, and they are the schemas of the OpenAPI document."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError, WithJsonSchema
from pydantic.alias_generators import to_camel

import graphmill_engine as gm
from graphmill_engine.hosting import EXACT_BELOW, REQUEST_REDUCTIONS, Precision, listing, shown, suggestion


def whole(value: Any) -> Any:
    """JSON has one kind of number, and some languages write the integer 2 as 2.0. A large one may be rounded."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < EXACT_BELOW else value


# Tensors are checked by `wire.tensors`, far faster than item by item, so here they are only described.
Element = Annotated[Any, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string"}, {"type": "boolean"}]})]
Size = Annotated[int, Field(ge=0, json_schema_extra={"format": "int64"})]
Offset = Annotated[int, Field(ge=0, lt=1 << 63, json_schema_extra={"format": "int64"}), BeforeValidator(whole)]
Axis = Annotated[int | str, BeforeValidator(whole)]
_DATA = (
    'Flat, in row-major order. Non-finite numbers are the strings "NaN", "Infinity" and "-Infinity". '
    "With the dtype string, each is text, or an encoded file in base64."
)
_LENGTHS = "Only for sequences, which are concatenated on axis 0: the steps in each."


class Asked(BaseModel):
    """Part of a request. A key that is not known is a mistake, and no value is converted to another type."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)


class Told(BaseModel):
    """Part of a reply. Later releases may add keys."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Tensor(Told):
    """A dense value, or a batch of sequences."""

    dtype: str = Field(examples=["float32"])
    shape: list[Size]
    data: list[Element] = Field(description=_DATA)
    lengths: list[Size] | None = Field(None, description=_LENGTHS)


class DenseInput(Asked):
    """A dense value, or a batch of sequences. A tensor from a reply is one."""

    dtype: str | None = Field(None, description="By default the input's own.", examples=["float32"])
    shape: list[Size] | None = Field(None, description="By default the nesting of the data.")
    data: list[Element] = Field(description=_DATA)
    lengths: list[Size] | None = Field(None, description=_LENGTHS)


class SparseInput(Asked):
    """Rows that are mostly zeros."""

    indices: list[Size | list[Size]] = Field(description="For each row, one index (one-hot) or a list of them.")
    values: list[float | list[float]] | None = Field(None, description="One for each index; by default ones.")
    lengths: list[Size] | None = Field(None, description=_LENGTHS)


Input = SkipValidation[DenseInput | SparseInput | list[Any]]


class Reduction(Asked):
    """Reduce a variable on the device, so that only the result travels."""

    name: str = Field(description="The result's key in the reply.")
    of: str | None = Field(None, description="The variable to reduce. Give either this or `gradient`.")
    op: str = Field(json_schema_extra={"enum": [*REQUEST_REDUCTIONS]})
    axis: Axis | list[Axis] | None = Field(
        None, description="One or several of: an axis of the sample, batch, sequence, static, and all (the default)."
    )
    keep_dimensions: bool = False
    k: Annotated[int, BeforeValidator(whole)] | None = Field(
        None, description="For TopK: how many. The reply has the values under NAME, and NAME.indices."
    )
    mask: str | None = Field(
        None, description="A variable whose axes are the value's leading axes. Where it is zero, elements are left out."
    )
    gradient: str | None = Field(
        None, description="Reduce the request's gradient with respect to this variable, which then is not sent whole."
    )


class Gradients(Asked):
    """The gradient of the sum of `of` times `weights`, for each variable in `wrt`."""

    of: str
    wrt: list[str]
    weights: SkipValidation[DenseInput | list[Any] | float | None] = Field(None, description="By default ones.")


class Options(Asked):
    """What is left out is as the server's settings have it."""

    force_deterministic_algorithms: bool | None = Field(None, description="The same request gives the same bits.")
    force_constant_random_seed: bool | None = Field(None, description="Every parameter initialiser uses seed 1.")
    share_node_value_matrices: bool | None = Field(None, description="Reuse a buffer once nothing needs it.")
    optimize_gradient_accumulation: bool | None = Field(None, description="Leave out additions of zero in gradients.")
    training: bool | None = Field(None, description="Dropout draws; BatchNormalization uses the batch's statistics.")
    allow_tf32: bool | None = Field(None, description="Let a GPU multiply float32 values in TF32.")
    precision: Precision | None = Field(None, description="bfloat16 lets a device round the operands of products.")


class InitialState(Asked):
    """Where to start from, by node: the `state` of an earlier reply. The server keeps none between requests."""

    rng_offset: dict[str, Offset] | None = Field(None, description="How far each random node's stream has advanced.")
    recurrent: dict[str, SkipValidation[DenseInput | list[Any]]] | None = Field(
        None, description="An empty object starts new sequences, and asks for their state in the reply."
    )
    assigned: dict[str, SkipValidation[DenseInput | list[Any] | float]] | None = Field(
        None, description="The values of the parameters that Assign changes."
    )


class FinalState(Told):
    """Pass this back as a request's `state` to continue where this evaluation ended."""

    rng_offset: dict[str, Offset] | None = None
    recurrent: dict[str, Tensor] | None = None
    assigned: dict[str, Tensor] | None = None


class EvaluationRequest(Asked):
    """Variables are named by uid or by name."""

    inputs: dict[str, Input] | None = Field(
        None, description="Only those that the results depend on are needed. Any node or parameter may be given too."
    )
    outputs: list[str] | None = Field(
        None, description="Any nodes, with * and ? as wildcards. By default the graph's own; [] asks for none."
    )
    reductions: list[Reduction] | None = None
    gradients: Gradients | None = None
    options: Options | None = None
    state: InitialState | None = None
    device: str | None = Field(None, description="One of /v1/devices. By default the least loaded.")
    timeout: float | None = Field(None, gt=0, description="Seconds, up to the server's own limit.")


class GraphEvaluationRequest(EvaluationRequest):
    """A graph, and what to evaluate in it."""

    graph: Annotated[dict[str, Any] | None, SkipValidation] = None


class Evaluation(Told):
    """Results under the names asked for."""

    outputs: dict[str, Tensor]
    reductions: dict[str, Tensor]
    gradients: dict[str, Tensor]
    state: FinalState | None = None
    truncated: dict[str, Tensor] | None = Field(
        None, description="Only if a text was cut to the model's length: for each input of text, which ones were."
    )


class Variable(Told):
    key: str = Field(description="What to call it in a request: its name if that is unambiguous, or else its uid.")
    name: str
    uid: str
    dtype: str
    shape: list[int | None] | None = Field(description="Of one sample. null is a free size, or an unknown rank.")
    dynamic_axes: list[str]
    sparse: bool
    op: str | None = Field(None, description="The op that makes it, or the kind of CNTK block.")
    optional: bool = Field(False, description="It is an input with a default, which a request may leave out.")
    classes: list[str] | None = Field(None, description="For the scores from an ONNX ZipMap, each column's class.")


class ModelVersion(Told):
    version: int
    sha256: str
    size: Size = Field(description="Bytes in the file.")
    created: datetime
    staged: bool = Field(False, description="It has never been the default, so it answers only to its number.")


class ModelSummary(ModelVersion):
    """A model, as of one version."""

    name: str
    state: Literal["ready", "loading", "unloaded", "failed"]
    versions: list[ModelVersion]
    default_version: int | None = Field(None, description="What answers by default. null if every version is staged.")


class ModelDescription(ModelSummary):
    format: str = Field(examples=["cntk", "cntk-v1", "json", "onnx"])
    inputs: list[Variable]
    outputs: list[Variable]
    parameters: list[Variable]
    parameter_count: Size = Field(description="The numbers in all the parameters.")
    nodes: list[Variable] | None = Field(None, description="Every node's outputs, if they were asked for.")
    warnings: list[str] = Field(
        description="Why the graph's own outputs cannot be evaluated, though others can. After an upload or a choice "
        "of the default, also how the inputs and outputs differ from those of the default before."
    )


class DefaultChoice(Asked):
    version: Annotated[int, Field(ge=1), BeforeValidator(whole)]


class ProfiledStep(Told):
    op: str = Field(description="The core op that the step is built around.")
    backend: str = Field(examples=["cpu", "cuda", "numpy"])
    nodes: list[str] = Field(description="The model's own nodes that it computes, wholly or in part.")
    fused: list[str] = Field(description="All of its core ops.")
    seconds: float


class Profile(Told):
    version: int
    device: str
    steps: list[ProfiledStep] = Field(description="In the order in which they ran.")


class ModelList(Told):
    models: list[ModelSummary]


class Device(Told):
    name: str
    description: str
    state: str = Field(examples=["ready", "failed", "closed"])
    error: str | None
    workers: int
    running: int
    queued: int
    queue_limit: int
    memory_used: Size
    memory_budget: Size
    models: list[str] = Field(description="The resident ones, as name/version.")
    disabled_kernels: list[str] = Field(description="Tuned GPU kernels that failed the self-test.")
    dropped_candidates: list[str] = Field([], description="GPU library routines that lost a trial, and why.")


class DeviceList(Told):
    devices: list[Device]


class Operand(Told):
    name: str
    optional: bool
    repeated: bool


class Attribute(Told):
    name: str
    description: str
    type: str = Field(description="What it takes, in words.")
    json_schema: dict[str, Any] = Field(alias="schema", description="What it takes, as a JSON Schema.")
    required: bool
    default: Any
    inert: bool = Field(description="It is accepted and kept, but cannot change a result.")


class Op(Told):
    name: str
    description: str
    operands: list[Operand]
    attributes: list[Attribute]
    outputs: list[str]


class OpList(Told):
    ops: list[Op]


class Problem(Told):
    """An error, as in RFC 9457."""

    type: str = Field(examples=["about:blank"])
    title: str
    status: int
    detail: str = Field(description="Names the node or input, what was expected and what arrived.")
    code: str = Field(description="The kind of problem.", examples=["input", "model", "limit", "busy", "not-found"])
    request_id: str


NO_GRAPH_HERE = "A stored model takes no 'graph'. Send a graph to /v1/evaluate."
Document = TypeVar("Document", bound=BaseModel)
_PARTS = {"reductions": Reduction, "gradients": Gradients, "options": Options, "state": InitialState}


def checked(schema: type[Document], value: Any) -> Document:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise gm.InputError(explained(error.errors(include_url=False), schema)) from None


def explained(errors: Iterable[Mapping[str, Any]], schema: type[BaseModel] | None = None) -> str:
    """pydantic's findings as a message. An unknown key comes first, since it is often why another is missing."""
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    # For a choice of types, pydantic adds the names of those that it tried.
    steps = [step for step in error["loc"] if step not in ("int", "str") and not str(step).endswith("]")]
    if error["type"] == "extra_forbidden" and schema:
        *parents, key = error["loc"]
        owner: Any = _PARTS.get(parents[0], schema) if parents else schema
        known = [field.alias or name for name, field in owner.model_fields.items()]
        if key == "graph":
            return NO_GRAPH_HERE
        hint = suggestion(key, known)
        return f"{_place(parents)} has the unknown key {key[:80]!r}. Its keys are {listing(known)}.{hint}"
    if error["type"] == "missing":
        return f"{_place(steps[:-1])} needs the key {steps[-1]!r}."
    expected = "should be an object" if error["type"] in ("model_type", "dict_type") else error["msg"]
    value = error["input"]
    is_list = isinstance(value, list | np.ndarray)  # The parser makes arrays of some lists.
    found = "a list" if is_list else "an object" if isinstance(value, dict) else shown(value, from_json=True)
    return f"{_place(steps)} {expected.removeprefix('Input ')}, but is {found}."


def _place(steps: list[Any]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in steps)
    return f"The request's {path.lstrip('.')}" if path else "The request"
