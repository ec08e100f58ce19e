"""Evaluations under /v1: from a JSON or multipart body to the engine's request, and from its result to a reply.

`parse` needs no graph, since the body may bring one. `decode` then fits the values to the graph's variables.
"""

import dataclasses
from typing import Any

import numpy as np

import graphmill_engine as gm
from graphmill.wire import binary, json_text, schemas, strings, tensors
from graphmill_engine.hosting import STRING, suggestion

_PARTS = (
    "request, graph, weights, state/KIND/NODE, and inputs/, lengths/, sizes/, indices/, values/ or starts/ with a name"
)
_STATE_PARTS = ("state/rngOffset/", "state/recurrent/", "state/assigned/")
_BY_INPUT = ("inputs", "lengths", "indices", "values", "starts")
_SIZES = "sizes/"


@dataclasses.dataclass(slots=True)
class Parsed:
    """A request that is well formed, but has not yet been fitted to a graph."""

    document: schemas.EvaluationRequest
    graph: bytes | dict[str, Any]
    """A model file, or parsed graph JSON. Empty for a stored model."""
    arrays: dict[str, tensors.Array]
    files: dict[str, list[memoryview]]
    """The parts `inputs/NAME` that are not .npy files. For an input of strings, each is one string."""


def parse(body: bytes, content_type: bytes, limits: gm.Limits, inline: bool) -> Parsed:
    """Whatever is not multipart is JSON: `curl -d` calls its body a form, and many clients call it nothing."""
    graph, arrays, files = None, {}, {}
    if content_type[:10].lower() == b"multipart/":
        repeated = binary.read_parts(body, content_type)
        files = {
            name: each for name, each in repeated.items() if name.startswith("inputs/") and not binary.is_npy(each[0])
        }
        parts = {name: binary.only_part(name, each) for name, each in repeated.items() if name not in files}
        body = bytes(parts.pop("request", b""))
        graph = bytes(parts.pop("graph")) if "graph" in parts else None
        for name, content in parts.items():
            if name != "weights" and not name.startswith((*(f"{kind}/" for kind in _BY_INPUT), _SIZES, *_STATE_PARTS)):
                hint = suggestion(name, ["request", "graph", f"inputs/{name.rpartition('/')[2]}"])
                raise gm.InputError(f"The request has the unknown part {name[:80]!r}. Parts are {_PARTS}.{hint}")
            arrays[name] = binary.read_npy(content, f"The part {name[:80]!r}")
        _read_strings(arrays, limits)
    value = json_text.loads(body, limits.nesting, limits.memory) if body else {}
    if not inline:
        if graph is not None:
            raise gm.InputError(schemas.NO_GRAPH_HERE)
        return Parsed(schemas.checked(schemas.EvaluationRequest, value), b"", arrays, files)
    if isinstance(value, dict) and "nodes" in value and "graph" not in value:
        raise gm.InputError('The body is a graph. Send it inside a request: {"graph": {...}, "inputs": {...}}.')
    document = schemas.checked(schemas.GraphEvaluationRequest, value)
    if (graph is None) == (document.graph is None):
        raise gm.InputError(
            "The request needs one graph: graph JSON under the key 'graph', or a file in the part 'graph'."
        )
    if graph is not None:
        return Parsed(document, graph, arrays, files)
    if not isinstance(document.graph, dict):
        raise gm.InputError("The request's graph should be an object in graph JSON. Nothing is fetched by name or URL.")
    return Parsed(document, document.graph, arrays, files)


def decode(parsed: Parsed, graph: gm.Graph, defaults: gm.Options) -> gm.Request:
    document = parsed.document
    inputs = {
        name: tensors.decode_value(value, graph.find(name), f"Input {name!r}")
        for name, value in (document.inputs or {}).items()
    }
    if parsed.arrays or parsed.files:
        files = {name: _as_strings(name, contents, graph) for name, contents in parsed.files.items()}
        _add_binary_inputs(inputs, parsed.arrays | files, graph)
    request = gm.Request(inputs, document.outputs, options=with_options(defaults, document.options))
    if document.reductions:
        request.reductions = [_reduction(reduction) for reduction in document.reductions]
    if gradients := document.gradients:
        weights: Any = parsed.arrays.get("weights")
        if gradients.weights is not None:
            if weights is not None:
                raise gm.InputError("The gradient's weights are given twice: in the request, and as a part.")
            weights = tensors.decode_value(gradients.weights, graph.find(gradients.of), "The gradient's 'weights'")
        elif weights is not None and "lengths/weights" in parsed.arrays:
            weights = tensors.with_lengths(weights, parsed.arrays["lengths/weights"], "The part 'weights'")
        request.gradients = gm.Gradients(gradients.of, gradients.wrt, weights=weights)
    elif "weights" in parsed.arrays:
        raise gm.InputError("The part 'weights' needs a request for 'gradients'.")
    if document.state or parsed.arrays:
        request.state = _state(document.state, parsed.arrays) or None
    return request


def with_options(defaults: gm.Options, options: schemas.Options | None) -> gm.Options:
    return dataclasses.replace(defaults, **options.model_dump(exclude_none=True)) if options else defaults


def size(result: gm.Result) -> int:
    """The numbers in a result, which is what writing it costs."""
    total = 0
    for values in (result.outputs, result.reductions, result.gradients):
        for value in values.values():
            total += sum([item.size + 8 for item in value]) if isinstance(value, list) else value.size
    return total


def count_truncated(result: gm.Result) -> int:
    """The texts that were too long for the model."""
    return sum([int(flags.sum()) for flags in result.truncated.values()]) if result.truncated else 0


def encode_json(result: gm.Result) -> bytes:
    reply: dict[str, Any] = {}
    for section, values in _sections(result).items():
        reply[section] = {name: tensors.encode_value(value) for name, value in values.items()}
    for kind, nodes in result.state.items():
        encode = int if kind == "rngOffset" else tensors.encode_value
        reply.setdefault("state", {})[kind] = {node: encode(value) for node, value in nodes.items()}
    return json_text.dumps(reply)


def encode_npz(result: gm.Result) -> memoryview:
    arrays = {}
    sections = _sections(result) | {f"state/{kind}": nodes for kind, nodes in result.state.items()}
    for section, values in sections.items():
        for name, value in values.items():
            arrays[f"{section}/{name}"], lengths = tensors.packed(value)
            if (array := arrays[f"{section}/{name}"]).dtype == STRING:
                arrays[f"{section}/{name}"], arrays[f"{_SIZES}{section}/{name}"] = strings.to_bytes_and_sizes(array)
            if lengths is not None:
                arrays[f"lengths/{section}/{name}"] = np.array(lengths, np.int64)
    return binary.write_npz(arrays)


def _sections(result: gm.Result) -> dict[str, dict[str, Any]]:
    sections = {"outputs": result.outputs, "reductions": result.reductions, "gradients": result.gradients}
    return sections | {"truncated": result.truncated} if count_truncated(result) else sections


def _reduction(reduction: schemas.Reduction) -> gm.Reduction:
    axis = "all" if reduction.axis is None else reduction.axis
    return gm.Reduction(
        reduction.name,
        reduction.of or "",
        reduction.op,
        axis,
        keep_dimensions=reduction.keep_dimensions,
        k=reduction.k,
        mask=reduction.mask,
        gradient=reduction.gradient,
    )


def _read_strings(arrays: dict[str, tensors.Array], limits: gm.Limits) -> None:
    """Make tensors of strings of the parts that have numpy's own strings, or that have sizes."""
    for part, array in list(arrays.items()):
        what = f"The part {part[:80]!r}"
        if part.startswith(_SIZES):
            if (name := part.replace(_SIZES, "inputs/", 1)) not in arrays:
                raise gm.InputError(f"{what} has the sizes of strings, but no part {name[:80]!r} has their bytes.")
            strings.check_count(array.size, limits, what)
            arrays[name] = strings.from_bytes_and_sizes(arrays[name], arrays.pop(part), what)
        elif array.dtype.kind in "SU":
            if not part.startswith("inputs/"):
                raise gm.InputError(f"{what} must hold numbers, but its dtype is {array.dtype}.")
            strings.check_count(array.size, limits, what)
            arrays[part] = strings.from_fixed_width(array, what)


def _as_strings(part: str, contents: list[memoryview], graph: gm.Graph) -> tensors.Array:
    variable = graph.find(part.removeprefix("inputs/"))
    if variable.dtype != STRING:
        return binary.read_npy(binary.only_part(part, contents), f"The part {part[:80]!r}")
    return strings.as_batch(contents, variable)


def _add_binary_inputs(inputs: dict[str, Any], arrays: dict[str, tensors.Array], graph: gm.Graph) -> None:
    by_input: dict[str, dict[str, tensors.Array]] = {}
    for part, array in arrays.items():
        kind, _, name = part.partition("/")
        if kind in _BY_INPUT and not (part == "lengths/weights" and "weights" in arrays):
            by_input.setdefault(name, {})[kind] = array
    for name, parts in by_input.items():
        what = f"Input {name[:80]!r}"
        if (name in inputs) + ("inputs" in parts) + ("indices" in parts) > 1:
            raise gm.InputError(f"{what} is given twice.")
        if "indices" in parts:
            values, starts = parts.get("values"), parts.get("starts")
            inputs[name] = tensors.sparse_rows(parts["indices"], values, starts, graph.find(name), what)
        elif "values" in parts or "starts" in parts:
            raise gm.InputError(f"{what} has sparse values or row starts, but no part {f'indices/{name[:80]}'!r}.")
        elif "inputs" in parts:
            inputs[name] = parts["inputs"]
        elif name not in inputs:
            hint = suggestion(name, [*inputs, *by_input.keys() - {name}])
            raise gm.InputError(f"{what} has lengths, but no value.{hint}")
        if "lengths" in parts:
            inputs[name] = tensors.with_lengths(inputs[name], parts["lengths"], what)


def _state(given: schemas.InitialState | None, arrays: dict[str, tensors.Array]) -> dict[str, dict[str, Any]]:
    state: dict[str, dict[str, Any]] = {}
    if given:
        for kind, values in (("recurrent", given.recurrent), ("assigned", given.assigned)):
            if values is not None:
                state[kind] = {
                    node: tensors.decode_value(value, None, f"The state of {node[:80]!r}")
                    for node, value in values.items()
                }
        if given.rng_offset is not None:
            state["rngOffset"] = dict(given.rng_offset)
    for part, array in arrays.items():
        if part.startswith(_STATE_PARTS):
            _, kind, node = part.split("/", 2)
            state.setdefault(kind, {})[node] = array
    return state
