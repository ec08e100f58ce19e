"""A model's configuration: reading it, and what of it can be honoured.

It is held as the JSON that Triton gives for it: every field is there, apart from the messages that were not set.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format, text_format

import graphmill_engine as gm
from graphmill.models.repository.schema import model_config_class
from graphmill_engine.hosting import listing

Config = dict[str, Any]
Tensor = dict[str, Any]
"""An item of a configuration's `input` or `output`."""

_RUNNABLE = ("", "onnxruntime", "onnxruntime_onnx", "ensemble", "graphmill")
_HONOURED = {"name", "platform", "backend", "version_policy", "max_batch_size", "input", "output"}
_HONOURED |= {"ensemble_scheduling", "default_model_filename"}
_DTYPES = {"FP16": "float16", "FP32": "float32", "FP64": "float64", "BF16": "bfloat16"}


def from_text(text: str) -> Config:
    try:
        return _plain(text_format.Parse(text, model_config_class()()))
    except text_format.ParseError as error:
        raise gm.ModelError(f"Cannot read config.pbtxt, at line and column {str(error)[:300]}") from None


def from_json(text: str) -> Config:
    try:
        return _plain(json_format.Parse(text, model_config_class()()))
    except json_format.ParseError as error:
        reason = str(error).partition("\n")[0][:300]
        raise gm.InputError(f"The parameter 'config' should be a model configuration in JSON. {reason}") from None


def as_protobuf(config: Config) -> bytes:
    """Triton's ModelConfig message, as it travels in gRPC."""
    return bytes(json_format.ParseDict(config, model_config_class()(), ignore_unknown_fields=True).SerializeToString())


def check(config: Config) -> None:
    """Refuse what Triton would, and what cannot be ignored without changing the answers."""
    for key in ("backend", "platform"):
        if config[key] not in _RUNNABLE and not config[key].startswith("graphmill_"):
            raise gm.ModelError(
                f"Its {key} is {config[key][:80]!r}, but graphmill runs ONNX models, CNTK models, graph JSON and "
                "ensembles of those. Export it to ONNX."
            )
    sequences = config.get("sequence_batching", {})
    for key, value in {
        "sequence_batching.control_input": sequences.get("control_input"),
        "sequence_batching.state": sequences.get("state"),
        "batch_input": config["batch_input"],
        "batch_output": config["batch_output"],
        "allow_ragged_batch": any(tensor["allow_ragged_batch"] for tensor in config["input"]),
        "is_shape_tensor": any(tensor["is_shape_tensor"] for tensor in (*config["input"], *config["output"])),
    }.items():
        if value:
            raise gm.ModelError(f"Its configuration has {key}, which is not supported and would change the answers.")
    if config["max_batch_size"] < 0:
        raise gm.ModelError(f"Expected a max_batch_size from 0 up, but got {config['max_batch_size']}.")
    if (config["platform"] == "ensemble" or steps(config)) and not all(
        (steps(config), config["input"], config["output"])
    ):
        raise gm.ModelError("An ensemble needs an input, an output and a step in ensemble_scheduling.")
    for side in ("input", "output"):
        for tensor in config[side]:
            _check_tensor(tensor, f"The {side} {tensor['name'][:80]!r} in its configuration")
        if repeated := [name for name, count in Counter(each["name"] for each in config[side]).items() if count > 1]:
            raise gm.ModelError(f"Its configuration has the {side} {listing(repeated)} more than once.")


def ignored(config: Config, name: str) -> list[str]:
    """The fields that are set and have no effect, for a model that is served under this name."""
    fields = [key for key, value in config.items() if key not in _HONOURED and (value or _is_message(key))]
    return fields + ["name"] * (config["name"] not in ("", name))


def steps(config: Config) -> list[dict[str, Any]]:
    return list(config.get("ensemble_scheduling", {}).get("step", ()))


def chosen_versions(config: Config, numbers: Sequence[int]) -> list[int]:
    """Those that the version policy serves, in order."""
    policy, ordered = config.get("version_policy", {}), sorted(numbers)
    if "all" in policy:
        return ordered
    if "specific" in policy:
        return [number for number in ordered if number in policy["specific"]["versions"]]
    count = policy["latest"]["num_versions"] if "latest" in policy else 1
    return ordered[-count:] if count else []


def batch_axis(config: Config) -> list[int]:
    """What comes before a tensor's `dims` in its whole shape."""
    return [-1] if config["max_batch_size"] else []


def dtype_name(tensor: Tensor) -> str:
    name: str = tensor["data_type"].removeprefix("TYPE_")
    return _DTYPES.get(name, name.lower())


def fixed_runs(shape: Sequence[int]) -> list[list[int]]:
    """The sizes before, between and after the free ones. A reshape keeps the free sizes, and regroups each run."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return runs


def _check_tensor(tensor: Tensor, what: str) -> None:
    if not tensor["name"] or tensor["data_type"] == "TYPE_INVALID" or not tensor["dims"]:
        raise gm.ModelError(f"{what} needs a name, a data_type and dims. A scalar has dims: [1].")
    dims, reshaped = tensor["dims"], tensor.get("reshape", {"shape": tensor["dims"]})["shape"]
    if any(size < 1 and size != -1 for size in (*dims, *reshaped)):
        raise gm.ModelError(f"{what} has a size that is neither positive nor -1.")
    if list(map(math.prod, fixed_runs(dims))) != list(map(math.prod, fixed_runs(reshaped))):
        raise gm.ModelError(f"{what} has the dims {dims}, which cannot be reshaped to {reshaped}.")


def _is_message(key: str) -> bool:
    """Such a field counts even if it is empty, as in `dynamic_batching {}`."""
    return bool(model_config_class().DESCRIPTOR.fields_by_name[key].has_presence)


def _plain(message: Any) -> Config:
    """Protobuf's own JSON has 64-bit integers as strings, where Triton's has numbers."""

    def converted(field: Any, value: Any) -> Any:
        if field.enum_type:
            known = field.enum_type.values_by_number
            if value not in known:
                raise gm.ModelError(f"Its configuration has {value} for {field.name}, which means nothing.")
            return known[value].name
        return _plain(value) if field.message_type else value

    document: Config = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            item = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): converted(item, value[key]) for key in sorted(value)}
        elif field.has_presence:
            if message.HasField(field.name):
                document[field.name] = converted(field, value)
        elif isinstance(value, str | int | float):
            document[field.name] = converted(field, value)
        else:
            document[field.name] = [converted(field, item) for item in value]
    return document
