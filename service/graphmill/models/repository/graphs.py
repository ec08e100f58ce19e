"""The graph JSON that a configuration stands for.

An ensemble is a `Call` node for each step. A model whose tensors are reshaped, or which shows only some of its outputs,
is an ensemble of one step.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import graphmill_engine as gm
from graphmill.models.repository import config as configs
from graphmill.models.repository.config import Config, Tensor
from graphmill_engine.hosting import listing

# Graph JSON has no inputs of these types. A call converts a wider one, and checks that each value fits.
_WIDER = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_WIDER |= {"bfloat16": "float32"}


def adapter(name: str, config: Config, model: gm.Graph) -> dict[str, Any] | None:
    """A graph that calls `name` and has the configured inputs and outputs, or None if the model itself has."""
    config = _completed(config, model)
    inputs, outputs = config["input"], config["output"]
    reshaped = any(_model_dims(tensor) != tensor["dims"] for tensor in (*inputs, *outputs))
    if not reshaped and {model.find(tensor["name"]) for tensor in outputs} == set(model.outputs):
        return None
    document = _Document(config, batch_is_dynamic=bool(config["max_batch_size"]))
    operands = [document.reshaped(tensor["name"], tensor["dims"], _model_dims(tensor)) for tensor in inputs]
    keys = {"inputs": _names(inputs), "outputs": _names(outputs)}
    call = document.add("model", "Call", operands, model=name, **keys)
    for index, tensor in enumerate(outputs):
        document.define(tensor["name"], document.reshaped(f"{call}:{index}", _model_dims(tensor), tensor["dims"]))
    return document.json


def ensemble(config: Config, steps: Sequence[tuple[int, Config, gm.Graph]]) -> dict[str, Any]:
    """`steps` has the number, the configuration and the graph of the version that each step calls."""
    batch = configs.batch_axis(config)
    all_batch = bool(batch) and all(_is_batching(step_config, model) for _, step_config, model in steps)
    document = _Document(config, batch_is_dynamic=all_batch)
    # The ensemble's own tensors can be reshaped too, so the steps may see other values than the clients do.
    values = {
        each["name"]: document.reshaped(each["name"], each["dims"], _model_dims(each)) for each in config["input"]
    }
    ranks: dict[str, int | None] = {each["name"]: len(batch + _model_dims(each)) for each in config["input"]}
    batching = dict.fromkeys(values, bool(batch))
    calls = []
    for step, (_, step_config, model) in zip(configs.steps(config), steps, strict=True):
        calls.append(call := document.unused(step["model_name"]))
        for index, (key, tensor) in enumerate(step["output_map"].items()):
            if tensor in values:
                raise gm.ModelError(f"The ensemble's tensor {tensor[:80]!r} has more than one source.")
            variable = _find(model, key, step)
            values[tensor], ranks[tensor] = f"{call}:{index}", _rank(variable)
            if variable.dynamic_axes == ("batch",) and not all_batch:
                values[tensor] = document.add("unpacked", "UnpackBatch", [values[tensor]])
            batching[tensor] = _is_batching(step_config, model)
            if tensor not in _names(config["output"]):
                values[tensor] = document.define(tensor, values[tensor])

    def taken(tensor: str, rank: int | None, batched: bool) -> str:
        """Between a model that batches and one that does not, a batch of one is added or dropped."""
        if tensor not in values:
            raise gm.ModelError(f"The ensemble's tensor {tensor[:80]!r} is neither an input nor a step's output.")
        found = ranks[tensor]
        if rank is None or found is None or batched == batching[tensor] or rank - found != (1 if batched else -1):
            return values[tensor]
        added = [1] if batched else []
        return document.add("batch", "Reshape", [values[tensor]], newShape=added, endAxis=1 - len(added))

    for call, step, (number, step_config, model) in zip(calls, configs.steps(config), steps, strict=True):
        batched, fed = _is_batching(step_config, model), step["input_map"]
        operands = [taken(tensor, _rank(_find(model, key, step)), batched) for key, tensor in fed.items()]
        keys = {"inputs": list(fed), "outputs": list(step["output_map"])}
        document.define(call, *operands, op="Call", model=step["model_name"], version=number, **keys)
    for output in config["output"]:
        value = taken(output["name"], len(batch + _model_dims(output)), bool(batch))
        document.define(output["name"], document.reshaped(value, _model_dims(output), output["dims"]))
    return document.json


def check_outputs(config: Config, graph: gm.Graph) -> None:
    """An ensemble's outputs have their steps' types, which must be those that its clients are told of."""
    for tensor in config["output"]:
        _check_dtype(tensor, graph.find(tensor["name"]), "output")


class _Document:
    def __init__(self, config: Config, batch_is_dynamic: bool) -> None:
        """With a dynamic axis, the inputs are known to share their batch, which lets requests be merged.

        Otherwise the batch is an ordinary axis 0, which can be dropped for a step that has none.
        """
        batch = [] if batch_is_dynamic else configs.batch_axis(config)
        inputs = [
            {
                "name": tensor["name"],
                "shape": [None if size == -1 else size for size in batch + tensor["dims"]],
                "dtype": _WIDER.get(configs.dtype_name(tensor), configs.dtype_name(tensor)),
                "dynamicAxes": ["batch"] if batch_is_dynamic else [],
            }
            for tensor in config["input"]
        ]
        self.json: dict[str, Any] = {"version": 1, "inputs": inputs, "nodes": [], "outputs": _names(config["output"])}
        self._taken = {*_names(config["input"]), *_names(config["output"])}
        self._taken.update(tensor for step in configs.steps(config) for tensor in step["output_map"].values())

    def unused(self, wished: str) -> str:
        name = _first_unused(wished, self._taken)
        self._taken.add(name)
        return name

    def define(self, name: str, /, *operands: str, op: str = "NoOp", **attributes: Any) -> str:
        self.json["nodes"].append({"name": name, "op": op, "inputs": list(operands), "attributes": attributes})
        return name

    def add(self, wished: str, op: str, operands: Sequence[str], /, **attributes: Any) -> str:
        return self.define(self.unused(wished), *operands, op=op, **attributes)

    def reshaped(self, value: str, old: Sequence[int], new: Sequence[int]) -> str:
        """Axes are counted from the last, so it does not matter whether a batch comes before them."""
        left = len(old)
        for before, after in zip(configs.fixed_runs(old), configs.fixed_runs(new), strict=True):
            if before != after:
                begin, end = -left or "end", len(before) - left or "end"
                value = self.add("reshape", "Reshape", [value], newShape=after, beginAxis=begin, endAxis=end)
            left -= len(before) + 1
        return value


def _completed(config: Config, model: gm.Graph) -> Config:
    """With the inputs or outputs that it leaves out, as Triton works them out. Those that it has are checked."""
    batch = [-1] if _is_batching(config, model) else []
    required = [variable for variable in model.inputs if variable.value is None]
    completed = {**config, "max_batch_size": len(batch)}
    for side, variables in (("input", required), ("output", model.outputs)):
        keys = model.output_keys if side == "output" else list(map(model.key, variables))
        completed[side] = [_checked(tensor, side, batch, model) for tensor in config[side]] or [
            _described(key, variable, batch, model) for key, variable in zip(keys, variables, strict=True)
        ]
    given = {model.find(tensor["name"]) for tensor in completed["input"]}
    if missing := [model.key(variable) for variable in required if variable not in given]:
        raise gm.ModelError(f"The model needs the input {listing(missing)}, which its configuration lacks.")
    return completed


def _is_batching(config: Config, model: gm.Graph) -> bool:
    if config["max_batch_size"] or config["input"] or config["output"]:
        return bool(config["max_batch_size"])
    required = [variable for variable in model.inputs if variable.value is None]
    return all(_shape(variable)[:1] == [-1] for variable in (*required, *model.outputs))


def _described(key: str, variable: gm.Variable, batch: list[int], model: gm.Graph) -> Tensor:
    tensor = {"name": key, "data_type": _dtype_name(variable), "dims": _shape(variable)[len(batch) :]}
    # Triton has no tensor without dims. It would not serve the other formats, so no client expects that of them.
    if not tensor["dims"] and model.format == "onnx" and variable.shape is not None:
        return {**tensor, "dims": [1], "reshape": {"shape": []}}
    return tensor


def _checked(tensor: Tensor, side: str, batch: list[int], model: gm.Graph) -> Tensor:
    try:
        variable = model.find(tensor["name"])
    except gm.InputError as error:
        raise gm.ModelError(f"Its configuration has the {side} {tensor['name'][:80]!r}. {error}") from None
    _check_dtype(tensor, variable, side)
    if variable.shape is None:
        return tensor
    found = _shape(variable)
    if not found and not batch and tensor["dims"] == [1]:
        return {"reshape": {"shape": []}, **tensor}
    wanted = batch + _model_dims(tensor)
    # Triton knows only the sizes that a file declares for its outputs, which may be wrong.
    pairs = zip(found, wanted, strict=False) if side == "input" else ()
    if len(found) != len(wanted) or any(-1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise gm.ModelError(
            f"Its configuration gives the {side} {tensor['name'][:80]!r} the shape {wanted}, but the model has {found}."
            + " With a max_batch_size, dims leaves the batch axis out." * bool(batch)
        )
    return tensor


def _check_dtype(tensor: Tensor, variable: gm.Variable, side: str) -> None:
    if configs.dtype_name(tensor) != _dtype_name(variable):
        raise gm.ModelError(
            f"Its configuration gives the {side} {tensor['name'][:80]!r} the type {tensor['data_type']}, "
            f"but the model has {_dtype_name(variable)}."
        )


def _find(model: gm.Graph, key: str, step: Mapping[str, Any]) -> gm.Variable:
    try:
        return model.find(key)
    except gm.InputError as error:
        raise gm.ModelError(f"In its step {step['model_name']!r}: {error}") from None


def _model_dims(tensor: Tensor) -> list[int]:
    return list(tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])


def _shape(variable: gm.Variable) -> list[int]:
    if variable.shape is None:
        return [-1]
    return [-1] * bool(variable.dynamic_axes) + [-1 if size is None else size for size in variable.shape]


def _rank(variable: gm.Variable) -> int | None:
    return None if variable.shape is None else len(_shape(variable))


def _dtype_name(variable: gm.Variable) -> str:
    return "string" if variable.dtype.kind == "O" else variable.dtype.name


def _names(tensors: Iterable[Tensor]) -> list[str]:
    return [tensor["name"] for tensor in tensors]


def _first_unused(wished: str, taken: Container[str]) -> str:
    name, number = wished, 1
    while name in taken:
        number += 1
        name = f"{wished}_{number}"
    return name
