"""Inference over gRPC: its messages are translated to and from those of HTTP, and `wire.inference` does the rest."""

from typing import Any, NamedTuple

import numpy as np

import graphmill_engine as gm
from graphmill.dataplane.offloading import compute
from graphmill.errors import past_limit
from graphmill.models.compiled import ServedModel
from graphmill.rpc import encoding
from graphmill.rpc.calls import Call
from graphmill.rpc.encoding import Piece, chosen_values
from graphmill.rpc.messages import CLASSES
from graphmill.settings import Settings
from graphmill.wire import evaluation, inference
from graphmill.wire.inference_schemas import InferenceInput, InferenceRequest, RequestedOutput

_RAW_INPUTS, _RAW_OUTPUTS = 7, 6
# The field of the typed contents for each datatype, and the type of its values. The 16-bit floats have none.
_CONTENTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", bytes),
}
# Past these sizes, decoding and encoding take milliseconds.
_LARGE_MESSAGE = 1 << 22
_LARGE_TYPED = 1 << 16
_LARGE_RESULT = 1 << 20
_PARSED_BYTES = 16
"""About the most that a byte of typed contents takes once it is parsed."""
_MOST_REPLY_BYTES = (1 << 31) - 1024
"""The limit of protobuf, less room for a stream's envelope."""


class Received(NamedTuple):
    message: Any
    raw: list[memoryview]
    large: bool


async def receive(data: bytes, settings: Settings) -> Received:
    return await compute(len(data) > _LARGE_MESSAGE, _parse, data, settings)


async def prepare(call: Call, received: Received) -> inference.Inference:
    """Find the model, and decode the request against it."""
    name, version = received.message.model_name, received.message.model_version
    model = await call.plane.find(call.ticket, name, inference.version_number(name, version or None))
    return await compute(received.large, _decode, received, model, call.plane.settings)


async def answer(call: Call, asked: inference.Inference, **parameters: bool) -> list[Piece]:
    """Evaluate, and return the pieces of the reply, which carries the `parameters` too."""
    model = call.ticket.model
    assert model
    outcome = await call.plane.evaluate(
        call.ticket, model.pooled, asked.request, asked.device, asked.timeout, asked.chunk, asked.priority
    )
    return await compute(evaluation.size(outcome.result) > _LARGE_RESULT, _encode, asked, outcome, model, parameters)


async def joined(pieces: list[Piece]) -> bytes:
    return await compute(sum(map(len, pieces)) > _LARGE_MESSAGE, b"".join, pieces)


async def infer(call: Call, data: bytes) -> bytes:
    asked = await prepare(call, await receive(data, call.plane.settings))
    return await joined(await answer(call, asked))


def _parse(data: bytes, settings: Settings) -> Received:
    rest, raw = encoding.take_field(data, _RAW_INPUTS)
    if (needed := len(rest) * _PARSED_BYTES) > (most := settings.max_request_memory):
        detail = f"Parsing the message could take {needed:,} bytes, but the limit is {most:,}. Raw contents take less."
        raise past_limit("max_request_memory", detail)
    return Received(encoding.parse("InferRequest", rest), raw, len(data) > _LARGE_MESSAGE or len(rest) > _LARGE_TYPED)


def _decode(received: Received, model: ServedModel, settings: Settings) -> inference.Inference:
    message, raw, _ = received
    if raw and len(raw) != len(message.inputs):
        raise gm.InputError(f"The request has {len(message.inputs)} inputs, but {len(raw)} raw_input_contents.")
    inputs: dict[str, Any] = {}
    for index, tensor in enumerate(message.inputs):
        if tensor.name in inputs:
            raise gm.InputError(f"Input {tensor.name[:80]!r} is given twice.")
        inputs[tensor.name] = _input(tensor, raw[index] if raw else None, settings.limits)
    outputs = [RequestedOutput(name=each.name, parameters=_parameters_of(each)) for each in message.outputs]
    document = InferenceRequest(id=message.id, parameters=_parameters_of(message), inputs=[], outputs=outputs)
    asked = inference.interpret(document, inputs, model.graph, settings.options)
    asked.binary = True  # As with Triton, every output goes in raw_output_contents.
    for wanted in asked.wanted or ():
        wanted.binary = True
    return asked


def _parameters_of(message: Any) -> dict[str, Any]:
    parameters = chosen_values(message.parameters)
    if "shared_memory_region" in parameters:
        raise gm.InputError("Shared memory is not supported. Send the tensors in the messages.")
    return parameters


def _input(tensor: Any, raw: memoryview | None, limits: gm.Limits) -> Any:
    what = f"Input {tensor.name[:80]!r}"
    _parameters_of(tensor)
    item = InferenceInput(name=tensor.name, shape=tensor.shape[:], datatype=tensor.datatype, data=None)
    given = {field.name: values for field, values in tensor.contents.ListFields()}
    if raw is not None and given:
        raise gm.InputError(f"{what} has typed contents, but the request has raw_input_contents too.")
    if raw is None and tensor.datatype in inference.DTYPES:
        if tensor.datatype not in _CONTENTS:
            raise gm.InputError(f"{what} is {tensor.datatype}, which travels only in raw_input_contents.")
        field, kind = _CONTENTS[tensor.datatype]
        values = given.pop(field, ())
        if given:
            raise gm.InputError(f"{what} is {tensor.datatype}, which goes in {field}, but has {next(iter(given))}.")
        if kind is bytes:
            raw = memoryview(b"".join([len(value).to_bytes(4, "little") + value for value in values]))
        else:
            item.data = np.array(values, kind)  # type: ignore[assignment]
    if raw is not None:
        item.parameters = {"binary_data_size": len(raw)}
    return inference.read_input(item, raw or memoryview(b""), limits)[0]


def _encode(
    asked: inference.Inference, outcome: gm.Outcome, model: ServedModel, parameters: dict[str, bool]
) -> list[Piece]:
    document, contents = inference.reply_to(asked, outcome.result, model)
    reply = CLASSES["InferResponse"](model_name=model.name, model_version=document["model_version"], id=asked.id)
    for output in document["outputs"]:
        reply.outputs.add(name=output["name"], datatype=output["datatype"], shape=output["shape"])
    for name, flag in parameters.items():
        reply.parameters[name].bool_param = flag
    for name, number in document.get("parameters", {}).items():
        setattr(reply.parameters[name], "int64_param" if number < 1 << 63 else "uint64_param", number)
    pieces: list[Piece] = [reply.SerializeToString()]
    for content in contents:
        pieces += encoding.as_field(_RAW_OUTPUTS, [content])
    if (size := sum(map(len, pieces))) > _MOST_REPLY_BYTES:
        raise gm.LimitError(f"The reply would have {size:,} bytes, but a gRPC message holds 2 GiB. Use HTTP.")
    return pieces
