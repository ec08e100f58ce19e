"""From a Graph to a document, with one entry on each line."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from graphmill_engine.core.values import dtype_name
from graphmill_engine.formats.json.bundling import Bundle
from graphmill_engine.formats.json.fields import INPUT_TYPES, VERSION
from graphmill_engine.formats.json.values import Initializer, written_value
from graphmill_engine.graph.variables import Function, Variable, definition_of, provenance_of
from graphmill_engine.ops.attributes import FLOAT_TYPES, as_json
from graphmill_engine.ops.declarations import DECLARATIONS
from graphmill_engine.support.errors import UnsupportedError
from graphmill_engine.support.files import replacing


def save_document(bundle: Bundle, path: str | os.PathLike[str]) -> None:
    """The file appears whole or not at all, and one that is already there is lost only to a complete new one."""
    _check_writable(bundle)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
            with open(path, "w", encoding="utf-8", newline="\n") as file:
                file.writelines(_pieces(bundle))
        else:
            _replace(Path(os.path.realpath(path)), _pieces(bundle))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _check_writable(bundle: Bundle) -> None:
    """Whatever is saved must load again, and what came from another format might not."""
    if any(function.op == "Generate" for function in bundle.functions):
        raise UnsupportedError("A graph that generates text cannot be saved. Keep the folder that it was loaded from.")
    for function in bundle.functions:
        if function.op not in DECLARATIONS or definition_of(function) is not DECLARATIONS[function.op].definition:
            foreign = f"the {provenance_of(function.outputs[0]).format.upper()} op {function.op}"
            raise UnsupportedError(
                f"Graph JSON holds CNTK's ops only, but {function.label!r} is {foreign}. "
                "To save the graph as a folder, give a path that ends in neither .json nor .onnx."
            )
    for variable in bundle.leaves:
        types = INPUT_TYPES if variable.kind == "input" else FLOAT_TYPES
        if dtype_name(variable.dtype) not in types or variable.shape is None or 0 in variable.shape:
            raise UnsupportedError(f"Graph JSON holds floats with a rank and no empty axis, but got {variable}.")
        if variable.kind == "input" and variable.value is not None:
            raise UnsupportedError(f"Graph JSON holds no defaults, but the input {variable.label!r} has one.")


def _replace(target: Path, pieces: Iterable[str]) -> None:
    with replacing(target) as partial, partial.open("x", encoding="utf-8", newline="\n") as file:
        if target.exists():
            shutil.copymode(target, partial)
        file.writelines(pieces)


def _pieces(bundle: Bundle) -> Iterator[str]:
    graph, own = bundle.graph, set(bundle.leaves).__contains__
    yield f'{{"version": {VERSION},\n'
    if graph.name:
        yield f' "name": {_dumps(graph.name)},\n'
    yield from _section("inputs", map(_input, filter(own, graph.inputs)))
    yield from _section("parameters", map(_parameter, filter(own, graph.parameters)))
    yield from _section("constants", map(_parameter, filter(own, graph.constants)))
    yield from _section("nodes", [*bundle.calls, *(_node(function, bundle) for function in bundle.functions)])
    yield f' "outputs": {_dumps([bundle.reference(output) for output in graph.outputs])}}}\n'


def _section(name: str, entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield f' "{name}": ['
    for index, entry in enumerate(entries):
        yield ",\n  " if index else "\n  "
        yield _dumps(entry)
    yield "],\n"


def _dumps(value: Any) -> str:
    return json.dumps(value, allow_nan=False, default=_refuse)


def _refuse(value: Any) -> NoReturn:
    raise UnsupportedError(f"Graph JSON cannot hold the {type(value).__name__} that is among a node's attributes.")


def _identity(name: str, uid: str | None) -> dict[str, Any]:
    return {key: value for key, value in {"name": name, "uid": uid}.items() if value}


def _leaf(variable: Variable) -> dict[str, Any]:
    identity = _identity(variable.name, None if variable.uid == variable.name else variable.uid)
    return {**identity, "shape": variable.shape, "dtype": dtype_name(variable.dtype)}


def _input(variable: Variable) -> dict[str, Any]:
    return {**_leaf(variable), "dynamicAxes": variable.dynamic_axes, **({"sparse": True} if variable.sparse else {})}


def _parameter(variable: Variable) -> dict[str, Any]:
    assert variable.value is not None
    if isinstance(initializer := provenance_of(variable).redraw, Initializer):
        return {**_leaf(variable), "init": initializer.fields}
    return {**_leaf(variable), "value": written_value(variable.value)}


def _node(function: Function, bundle: Bundle) -> dict[str, Any]:
    declared = DECLARATIONS[function.op].attributes
    attributes = {
        name: as_json(value)
        for name, value in function.attributes.items()
        if name not in declared or as_json(value) != as_json(declared[name].default)
    }
    first = function.outputs[0]
    return {
        **_identity(first.name, None if first.uid == first.name else function.uid),
        "op": function.op,
        "inputs": [bundle.reference(operand) for operand in function.operands if operand],
        **({"attributes": attributes} if attributes else {}),
        # A cycle can have several consistent shapes, and a model file says which it means.
        **({"shape": first.shape} if definition_of(function).lower_cycle and first.shape and all(first.shape) else {}),
    }
