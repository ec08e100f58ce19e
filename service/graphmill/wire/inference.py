"""Inference in the Open Inference Protocol: JSON, which the bytes of binary tensors may follow.

`decode` gives an `Inference`: the engine's request, and how the reply is wanted. `encode` needs it and the result.
"""

import dataclasses
import math
from typing import Any

import numpy as np

import graphmill_engine as gm
from graphmill.dataplane.streams import Chunk
from graphmill.errors import UnknownModelError
from graphmill.models.compiled import ServedModel
from graphmill.models.repository.versions import RepositoryVersion
from graphmill.wire import binary, json_text, schemas, strings, tensors
from graphmill.wire.evaluation import count_truncated, with_options
from graphmill.wire.inference_schemas import InferenceInput, InferenceRequest
from graphmill.wire.tensors import Array
from graphmill_engine.hosting import STRING, expand_wildcards, listing

_SPECIAL = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16", "string": "BYTES"}
DTYPES = {_SPECIAL.get(name, name.upper()): dtype for name, dtype in tensors.DTYPES.items()}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_SWITCHES = frozenset(field.alias for field in schemas.Options.model_fields.values()) - {"precision"}
_RNG_OFFSET = "rngOffset."
_LENGTH_HEADER = "Inference-Header-Content-Length"
LENGTHS = ".lengths"
_INDICES = ".indices"


@dataclasses.dataclass(slots=True)
class Wanted:
    """One tensor of the reply: the value of the variable `source`, or if `name` differs, its lengths."""

    name: str
    source: str
    binary: bool
    classes: int = 0


@dataclasses.dataclass(slots=True)
class Inference:
    request: gm.Request
    id: str | None = None
    binary: bool = True
    wanted: list[Wanted] | None = None
    device: str | None = None
    timeout: float | None = None
    chunk: Chunk | None = None
    priority: int = 0


def datatype_of(dtype: Any) -> str:
    """A dtype that the protocol lacks goes as a wider one."""
    if datatype := _DATATYPES.get(np.dtype(dtype)):
        return datatype
    if np.dtype(dtype).kind == "c":
        raise gm.UnsupportedError("The Open Inference Protocol has no complex numbers.")
    return _DATATYPES[tensors.widened(np.zeros(0, dtype)).dtype]


def full_shape(graph: gm.Graph, variable: gm.Variable) -> list[int]:
    """The shape as it travels: the dynamic axes are one axis, and -1 is a size that may vary."""
    if (shape := graph.required_shape(variable)) is None:
        return [-1]
    return [-1] * bool(variable.dynamic_axes) + [-1 if size is None else size for size in shape]


def version_number(name: str, version: str | None) -> int | None:
    """The protocol's versions are strings, so one that is not a number is simply not there."""
    if version is not None and not (version.isascii() and version.isdigit() and len(version) < 19):
        raise UnknownModelError(f"The model {name[:200]!r} has no version {version[:40]!r}.")
    return None if version is None else int(version)


def json_length(header: bytes | None) -> int | None:
    if header is not None and not (header.isdigit() and len(header) < 19):
        raise gm.InputError(f"{_LENGTH_HEADER} should be a number of bytes, but is {header[:40].decode('latin-1')!r}.")
    return None if header is None else int(header)


def decode(body: memoryview, split: int | None, graph: gm.Graph, defaults: gm.Options, limits: gm.Limits) -> Inference:
    """`split` is the length of the JSON, if binary tensors follow it."""
    if split == 0:
        return Inference(gm.Request(_raw_input(body, graph), options=defaults))
    if split is None:
        split = len(body)
    elif split > len(body):
        raise gm.InputError(f"{_LENGTH_HEADER} is {split:,}, but the body has only {len(body):,} bytes.")
    document = schemas.checked(InferenceRequest, json_text.loads(bytes(body[:split]), limits.nesting, limits.memory))
    inputs: dict[str, Any] = {}
    rest = body[split:]
    for item in document.inputs:
        if item.name in inputs:
            raise gm.InputError(f"Input {item.name[:80]!r} is given twice.")
        inputs[item.name], rest = read_input(item, rest, limits)
    if rest:
        surplus = f"{len(rest):,} bytes more"
        raise gm.InputError(f"The body has {surplus} than the inputs' binary_data_size values add up to.")
    return interpret(document, inputs, graph, defaults)


def interpret(document: InferenceRequest, inputs: dict[str, Any], graph: gm.Graph, defaults: gm.Options) -> Inference:
    """What a request asks for, once its inputs have been read."""
    if any(name.endswith((LENGTHS, _INDICES)) for name in inputs):
        _join_companions(inputs, graph)

    inference = Inference(gm.Request(inputs, options=defaults), document.id, binary=False)
    if document.parameters:
        _apply_parameters(inference, document.parameters, graph, defaults)
    if document.outputs:
        inference.wanted = []
        for output in document.outputs:
            parameters = output.parameters or {}
            source = output.name.removesuffix(LENGTHS) if _is_companion(output.name, LENGTHS, graph) else output.name
            as_binary = _parameter(parameters, "binary_data", bool, inference.binary)
            classes = _parameter(parameters, "classification", int, 0)
            inference.wanted.append(Wanted(output.name, source, as_binary, classes))
        inference.wanted = _with_wildcards_expanded(inference.wanted, graph)
        inference.request.outputs = list(dict.fromkeys([wanted.source for wanted in inference.wanted]))
    return inference


def encode(inference: Inference, result: gm.Result, model: ServedModel) -> list[bytes | memoryview]:
    """The reply's JSON, followed by the bytes of each binary output."""
    reply, pieces = reply_to(inference, result, model)
    return [json_text.dumps(reply), *pieces]


def reply_to(
    inference: Inference, result: gm.Result, model: ServedModel
) -> tuple[dict[str, Any], list[bytes | memoryview]]:
    """The reply's document, and the bytes of each binary output."""
    outputs: list[dict[str, Any]] = []
    pieces: list[bytes | memoryview] = []

    def add(name: str, array: Array, as_binary: bool) -> None:
        datatype = _DATATYPES.get(array.dtype) or datatype_of(array.dtype)
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if as_binary:
            pieces.append(_bytes_of(array, datatype))
            output["parameters"] = {"binary_data_size": len(pieces[-1])}
        else:
            output["data"] = tensors.json_data(array)
        outputs.append(output)

    if inference.wanted:
        wanted = {item.name: item for item in inference.wanted}
    else:
        wanted = {name: Wanted(name, name, inference.binary) for name in result.outputs}
    for item in wanted.values():
        array, lengths = tensors.packed(result.outputs[item.source])
        if item.name != item.source:
            add(item.name, _lengths(item.source, array, lengths, model.graph), item.binary)
            continue
        add(item.name, _classes(item, array, model) if item.classes else array, item.binary)
        if lengths is not None and item.name + LENGTHS not in wanted:
            add(item.name + LENGTHS, np.array(lengths, np.int64), item.binary)

    reply: dict[str, Any] = {"model_name": model.name, "model_version": str(model.version.number), "outputs": outputs}
    if inference.id is not None:
        reply["id"] = inference.id
    if offsets := result.state.get("rngOffset"):
        reply["parameters"] = {_RNG_OFFSET + node: int(offset) for node, offset in offsets.items()}
    if truncated := count_truncated(result):
        reply.setdefault("parameters", {})["truncated"] = truncated
    return reply, pieces


def _with_wildcards_expanded(wanted: list[Wanted], graph: gm.Graph) -> list[Wanted]:
    matches = expand_wildcards(graph, [item.source for item in wanted])
    if not any(matches.values()):
        return wanted
    return [
        dataclasses.replace(item, name=key + item.name.removeprefix(item.source), source=key)
        for item in {item.name: item for item in wanted}.values()
        for key in matches[item.source] or [item.source]
    ]


def read_input(item: InferenceInput, rest: memoryview, limits: gm.Limits) -> tuple[Array, memoryview]:
    """Its value, and what is left of the binary data."""
    what = f"Input {item.name[:80]!r}"
    dtype = DTYPES.get(item.datatype)
    if dtype is None:
        raise gm.InputError(f"{what} has the datatype {item.datatype[:40]!r}, but needs one of {listing(DTYPES, 20)}.")
    size = _parameter(item.parameters, "binary_data_size", int, None) if item.parameters else None
    if size is None:
        if item.data is None:
            raise gm.InputError(f"{what} has neither 'data' nor a binary_data_size. Shared memory is not supported.")
        data = _nulls_as_nan(item.data) if type(item.data) is list and dtype.kind in "fV" else item.data
        return tensors.shaped(tensors.typed_array(data, dtype, what), item.shape, what), rest
    if size > len(rest):
        raise gm.InputError(f"{what} has a binary_data_size of {size:,}, but only {len(rest):,} bytes are left for it.")
    shape = tensors.checked_shape(item.shape, what)
    if dtype == STRING:
        strings.check_count(math.prod(shape), limits, what)
        return strings.from_prefixed(rest[:size], shape, what), rest[size:]
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise gm.InputError(f"{what} is {item.datatype} {shape}, which needs {needed:,} bytes, but has {size:,}.")
    return binary.usable(np.frombuffer(rest[:size], dtype).reshape(shape)), rest[size:]


def _nulls_as_nan(data: list[Any]) -> list[Any]:
    """KServe's client writes NaN as null. The depth of the lists has been checked."""
    return [math.nan if item is None else _nulls_as_nan(item) if type(item) is list else item for item in data]


def _raw_input(body: memoryview, graph: gm.Graph) -> dict[str, Array]:
    if len(inputs := tensors.main_inputs(graph)) != 1:
        raise gm.InputError(f"A body without JSON is one tensor, but the model takes {len(inputs)} inputs.")
    (variable,) = inputs
    name, shape = graph.key(variable), full_shape(graph, variable)
    if variable.dtype == STRING:
        return {name: strings.as_batch([body], variable)}
    if variable.dynamic_axes or (shape[:1] == [-1] and shape.count(-1) > 1):
        shape[0] = 1
    try:
        return {name: binary.usable(np.frombuffer(body, variable.dtype).reshape(shape))}
    except ValueError:
        expected = f"Input {name!r} is {datatype_of(variable.dtype)} {shape}"
        raise gm.InputError(f"{expected}, which a raw body of {len(body):,} bytes does not fit.") from None


def _is_companion(name: str, suffix: str, graph: gm.Graph) -> bool:
    """Whether the name is another's with a suffix, rather than a variable's own."""
    if not name.endswith(suffix):
        return False
    try:
        graph.find(name)
    except gm.InputError:
        return True
    return False


def _join_companions(inputs: dict[str, Any], graph: gm.Graph) -> None:
    for name in [name for name in inputs if _is_companion(name, _INDICES, graph)]:
        base = name.removesuffix(_INDICES)
        if base in inputs:
            raise gm.InputError(f"Input {base[:80]!r} is given twice.")
        values, starts = inputs.pop(f"{base}.values", None), inputs.pop(f"{base}.starts", None)
        inputs[base] = tensors.sparse_rows(inputs.pop(name), values, starts, graph.find(base), f"Input {base!r}")
    for name in [name for name in inputs if _is_companion(name, LENGTHS, graph)]:
        base = name.removesuffix(LENGTHS)
        if base not in inputs:
            raise gm.InputError(f"The request has {name[:80]!r}, but no input {base[:80]!r}.")
        inputs[base] = tensors.with_lengths(inputs[base], inputs.pop(name).ravel(), f"Input {base[:80]!r}")


def _parameter(parameters: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    value = schemas.whole(parameters.get(name))
    if value is None:
        return default
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 1 << 64):
        expected = {bool: "true or false", int: "an integer from 0 up", str: "a string"}[kind]
        raise gm.InputError(f"The parameter {name[:80]!r} should be {expected}, but is {repr(value)[:80]}.")
    return value


def _apply_parameters(inference: Inference, parameters: dict[str, Any], graph: gm.Graph, defaults: gm.Options) -> None:
    request = inference.request
    inference.binary = _parameter(parameters, "binary_data_output", bool, False)
    if len(parameters) == 1 and "binary_data_output" in parameters:
        return
    inference.device = _parameter(parameters, "device", str, None)
    inference.timeout = _parameter(parameters, "timeout", int, 0) / 1e6 or None
    inference.priority = _parameter(parameters, "priority", int, 0)
    if switches := {name: _parameter(parameters, name, bool, None) for name in parameters if name in _SWITCHES}:
        request.options = with_options(defaults, schemas.Options.model_validate(switches))
    if (precision := _parameter(parameters, "precision", str, None)) is not None:
        request.options = dataclasses.replace(request.options or defaults, precision=precision)
    if nodes := [name for name in parameters if name.startswith(_RNG_OFFSET)]:
        offsets = {name.removeprefix(_RNG_OFFSET): _parameter(parameters, name, int, 0) for name in nodes}
        request.state = {"rngOffset": offsets}

    id_kind = str if isinstance(parameters.get("sequence_id"), str) else int
    sequence_id = _parameter(parameters, "sequence_id", id_kind, None)
    start, end = (_parameter(parameters, name, bool, False) for name in ("sequence_start", "sequence_end"))
    if not sequence_id and (start or end):
        raise gm.InputError("sequence_start and sequence_end need a sequence_id.")
    if len(str(sequence_id)) > 256:
        raise gm.InputError("A sequence_id has at most 256 characters.")
    if sequence_id:
        inference.chunk = Chunk(sequence_id, start, end)
        request.inputs = {name: _as_steps(value, graph.find(name)) for name, value in request.inputs.items()}


def _as_steps(value: Any, variable: gm.Variable) -> Any:
    """In a stream, rows without lengths are the next steps of one sequence."""
    if isinstance(value, gm.Sequences) or not tensors.is_sequence(variable) or variable.shape is None:
        return value
    return gm.Sequences(value, np.array([len(value)])) if len(value.shape) == len(variable.shape) + 1 else value


def _lengths(name: str, array: Array, lengths: list[int] | None, graph: gm.Graph) -> Array:
    if lengths is not None:
        return np.array(lengths, np.int64)
    if not tensors.is_sequence(graph.find(name)):
        raise gm.InputError(f"{name!r} is not a sequence, so it has no lengths.")
    return np.ones(len(array), np.int64)


def _classes(wanted: Wanted, array: Array, model: ServedModel) -> Array:
    """The largest entries of each sample, as "value:index" or "value:index:label"."""
    if array.dtype.kind in "cO":
        raise gm.InputError(f"Classification needs real numbers, but {wanted.name!r} has none.")
    variable = model.graph.find(wanted.source)
    batched = bool(variable.dynamic_axes) or (array.ndim > 1 and full_shape(model.graph, variable)[0] == -1)
    labels: list[str] = []
    if isinstance(version := model.version, RepositoryVersion):
        labels = version.labels.get(wanted.source, [])
        if any(output["name"] == wanted.source for output in version.config["output"]):
            batched = version.config["max_batch_size"] > 0 and array.ndim > 0
    rows = tensors.widened(array).reshape((len(array), math.prod(array.shape[1:])) if batched else (1, array.size))
    # Inverting the bits reverses the order of integers without overflowing. NaN sorts last either way.
    floating = rows.dtype.kind == "f"
    order = np.argsort(-rows if floating else ~rows, axis=1, kind="stable")[:, : min(wanted.classes, rows.shape[1])]
    values = np.take_along_axis(rows, order, axis=1)
    pairs = zip(values.ravel().tolist(), order.ravel().tolist(), strict=True)

    def cell(value: float, index: int) -> str:
        label = labels[index] if index < len(labels) else ""
        return f"{value:{'f' if floating else 'd'}}:{index}" + (label and f":{label}")

    cells = np.array([cell(value, index) for value, index in pairs], object)
    return cells.reshape(order.shape) if batched else cells


def _bytes_of(array: Array, datatype: str) -> bytes | memoryview:
    if datatype == "BYTES":
        return strings.to_prefixed(array)
    return array.astype(DTYPES[datatype], copy=False).ravel().view(np.uint8).data
