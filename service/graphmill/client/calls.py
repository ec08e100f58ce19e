"""Each method of the clients, as a function that describes the HTTP call and how to read its reply.

Nothing here touches the network, so `sessions` makes both the blocking and the asyncio method from each function.
"""

import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import httpx
import numpy as np
from pydantic.alias_generators import to_camel

import graphmill_engine as gm
from graphmill.client.errors import ServiceError
from graphmill.wire import strings, tensors
from graphmill_engine.hosting import STRING, as_sparse, concatenated

Value = TypeVar("Value")
Document = dict[str, Any]
ModelFile = str | os.PathLike[str] | bytes | Mapping[str, Any]
"""A path, a file's content, or graph JSON."""


class Asking(TypedDict, total=False):
    """The keywords of an evaluation."""

    outputs: Sequence[str] | None
    reductions: Sequence[gm.Reduction | Mapping[str, Any]]
    gradients: gm.Gradients | Mapping[str, Any] | None
    options: gm.Options | Mapping[str, bool | str] | None
    state: Mapping[str, Mapping[str, Any]] | None
    device: str | None
    timeout: float | None


@dataclass(frozen=True)
class Call(Generic[Value]):
    method: str
    path: str
    read: Callable[[httpx.Response], Value]
    query: Mapping[str, Any] = field(default_factory=dict)
    content: bytes | Path | None = None
    parts: Mapping[str, bytes] | None = None

    def result(self, reply: httpx.Response) -> Value:
        """Read a successful reply, which need not be graphmill's: a proxy may have sent its page for signing in."""
        try:
            return self.read(reply)
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
            detail = f"The reply from {reply.url} is not a graphmill server's. It starts with {reply.content[:80]!r}."
            raise ServiceError(detail, status=reply.status_code) from error


def upload(name: str, model: ModelFile, *, activate: bool = True) -> Call[Document]:
    """Store a model as the next version, and describe it. `model` is a file or folder, bytes, or graph JSON.

    Without `activate` the version is staged: it answers only to its number, until it is promoted.
    """
    query = {} if activate else {"activate": False}  # Servers from before staging refuse the parameter.
    return Call("PUT", _path(name), httpx.Response.json, query, _content(model))


def promote(name: str, version: int) -> Call[Document]:
    """Make a staged or an earlier version the default, and describe it."""
    return Call("PUT", f"{_path(name)}/default", httpx.Response.json, content=_json({"version": version}))


def evaluate(
    name: str, inputs: Mapping[str, Any] | None = None, *, version: int | None = None, **asking: Unpack[Asking]
) -> Call[gm.Result]:
    """Evaluate a stored model. A list of arrays is a batch of sequences, in and out."""
    return Call("POST", f"{_path(name)}/evaluate", _result, {"version": version}, parts=_parts(inputs, asking))


def evaluate_graph(
    graph: ModelFile, inputs: Mapping[str, Any] | None = None, **asking: Unpack[Asking]
) -> Call[gm.Result]:
    """Evaluate a graph without storing it."""
    content = _content(graph)
    if isinstance(content, Path) and content.is_dir():
        raise ValueError(f"{content} is a folder, and a request holds one model file. Upload it, and evaluate that.")
    file = content.read_bytes() if isinstance(content, Path) else content
    return Call("POST", "v1/evaluate", _result, parts={"graph": file, **_parts(inputs, asking)})


def profile(
    name: str, inputs: Mapping[str, Any] | None = None, *, version: int | None = None, **asking: Unpack[Asking]
) -> Call[list[Document]]:
    """Evaluate a stored model once, and give each step's `seconds` with the `nodes` that it computes."""
    path, parts = f"{_path(name)}/profile", _parts(inputs, asking)
    return Call("POST", path, lambda reply: reply.json()["steps"], {"version": version}, parts=parts)


def describe(name: str, *, version: int | None = None, nodes: bool = False) -> Call[Document]:
    """A model's versions, inputs, outputs and parameters, and if asked every node."""
    return Call("GET", _path(name), httpx.Response.json, {"version": version, "nodes": nodes})


def delete(name: str, *, version: int | None = None) -> Call[None]:
    """Remove one version, or by default all of them."""
    return Call("DELETE", _path(name), lambda _: None, {"version": version})


def models() -> Call[list[Document]]:
    """Every stored model."""
    return Call("GET", "v1/models", lambda reply: reply.json()["models"])


def devices() -> Call[list[Document]]:
    """Each device's state, queue, memory and resident models."""
    return Call("GET", "v1/devices", lambda reply: reply.json()["devices"])


def _path(name: str) -> str:
    # Dots too, or the names "." and ".." would change the route.
    return f"v1/models/{quote(name, safe='').replace('.', '%2E')}"


def _content(model: ModelFile) -> bytes | Path:
    if isinstance(model, Mapping):
        return _json(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return Path(model)
    hint = " Save it, and send the file." if isinstance(model, gm.Graph) else ""
    raise TypeError(f"A model is a path, bytes or graph JSON, not a {type(model).__name__}.{hint}")


def _parts(inputs: Mapping[str, Any] | None, asking: Asking) -> dict[str, bytes]:
    if unknown := asking.keys() - Asking.__optional_keys__:
        raise TypeError(f"{min(unknown)!r} is not one of the keywords {', '.join(Asking.__annotations__)}.")
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"The inputs are a mapping from names to values, not a {type(inputs).__name__}.")
    document: Document = {key: asking.get(key) for key in ("outputs", "device", "timeout")}
    document["options"] = _keys(asking.get("options"))
    document["reductions"] = [_keys(each) for each in asking.get("reductions") or ()]
    arrays: dict[str, Any] = {}
    for name, value in (inputs or {}).items():
        if pieces := _arrays(value, f"Input {name!r}"):
            arrays |= {f"{kind}/{name}": array for kind, array in pieces.items()}
        else:
            document.setdefault("inputs", {})[name] = value
    if gradients := _keys(asking.get("gradients")):
        document["gradients"] = gradients
        if "inputs" in (pieces := _arrays(gradients.get("weights"), "The gradient's weights")):
            arrays |= {"weights" if kind == "inputs" else "lengths/weights": array for kind, array in pieces.items()}
            del gradients["weights"]
    for kind, nodes in (asking.get("state") or {}).items():
        binary = {node for node, value in nodes.items() if isinstance(value, np.ndarray) and kind != "rngOffset"}
        arrays |= {f"state/{kind}/{node}": nodes[node] for node in binary}
        document.setdefault("state", {})[kind] = {node: nodes[node] for node in nodes if node not in binary}
    return {"request": _json(document), **{name: _npy(array, name) for name, array in arrays.items()}}


def _keys(part: gm.Options | gm.Reduction | gm.Gradients | Mapping[str, Any] | None) -> Document | None:
    """Part of a request, from the engine's class for it or from its JSON."""
    if part is None or isinstance(part, Mapping):
        return None if part is None else dict(part)
    values = {to_camel(each.name): getattr(part, each.name) for each in fields(part)}
    return {key: value for key, value in values.items() if value is not None}


def _arrays(value: Any, what: str) -> dict[str, Any]:
    """A value as arrays, by the kind of part that carries each. Plain lists have none: they travel as JSON."""
    if isinstance(value, gm.Sequences):
        data = _arrays(value.data, what) or {"inputs": concatenated([value.data])}
        return {**data, "lengths": np.asarray(value.lengths)}
    if (rows := as_sparse(value)) is not None:
        return {"indices": rows.indices, "values": rows.values, "starts": rows.starts}
    if _holds_strings(value):
        content, sizes = strings.to_bytes_and_sizes(tensors.typed_array(value, STRING, what))
        return {"inputs": content, "sizes": sizes}
    if hasattr(value, "__array__"):
        return {"inputs": value}
    if not (isinstance(value, list | tuple) and value and all(getattr(item, "shape", ()) for item in value)):
        return {}
    value = [item if (rows := as_sparse(item)) is None else rows for item in value]
    sparse = all(isinstance(item, gm.Sparse) for item in value)
    try:
        joined = gm.Sparse.concatenate(value) if sparse else concatenated(value)
    except ValueError:
        shapes = sorted({tuple(item.shape[1:]) for item in value})
        raise gm.InputError(f"{what} needs one shape for the steps of all its sequences, but has {shapes}.") from None
    return _arrays(gm.Sequences(joined, [len(item) for item in value]), what)


def _holds_strings(value: Any) -> bool:
    """Lists of text alone travel as JSON, where they may also be the names of non-finite numbers."""
    if isinstance(value, list | tuple):
        return any(map(_holds_bytes, value))
    if isinstance(value, bytes):
        return True
    cells = np.asarray(value) if hasattr(value, "__array__") else np.zeros(0)
    return cells.dtype.kind in "OSTU" and all(isinstance(cell, str | bytes) for cell in cells.flat[:1])


def _holds_bytes(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, bytes)
    return bool(value) and not isinstance(value[0], int | float) and any(map(_holds_bytes, value))


def _npy(value: Any, name: str) -> bytes:
    array, file = np.asarray(value), io.BytesIO()
    if array.dtype.hasobject:
        raise gm.InputError(f"Expected an array of numbers for {name!r}, but got one of Python objects.")
    np.save(file, tensors.widened(array), allow_pickle=False)
    return file.getvalue()


def _json(document: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        raise TypeError(f"A request cannot hold a {type(value).__name__}.")

    return json.dumps(dict(document), default=plain).encode()


def _result(reply: httpx.Response) -> gm.Result:
    result = gm.Result()
    with np.load(io.BytesIO(reply.content), allow_pickle=False) as file:
        arrays = dict(file)
    for key, value in arrays.items():
        if (sizes := arrays.get(f"sizes/{key}")) is not None:
            value = strings.from_bytes_and_sizes(value, sizes, key)
        if (lengths := arrays.get(f"lengths/{key}")) is not None:
            value = np.split(value, lengths.cumsum())[:-1]
        kind, _, name = key.partition("/")
        if kind == "state":
            kind, _, node = name.partition("/")
            result.state.setdefault(kind, {})[node] = int(value) if kind == "rngOffset" else value
        elif kind in ("outputs", "reductions", "gradients", "truncated"):
            getattr(result, kind)[name] = value
    return result
