"""From a Graph to a document, with one entry on each line."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from graphmill_engine.formats.json.fields import VERSION
from graphmill_engine.formats.json.values import Initializer, written_value
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Function, Variable, definition_of, provenance_of
from graphmill_engine.ops.attributes import FLOAT_TYPES, as_json
from graphmill_engine.ops.declarations import DECLARATIONS
from graphmill_engine.support.errors import UnsupportedError
from graphmill_engine.support.files import replacing


def save_graph(graph: Graph, path: str | os.PathLike[str]) -> None:
    """The file appears whole or not at all, and one that is already there is lost only to a complete new one."""
    _check_writable(graph)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
            with open(path, "w", encoding="utf-8", newline="\n") as file:
                file.writelines(_pieces(graph))
        else:
            _replace(Path(os.path.realpath(path)), _pieces(graph))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _check_writable(graph: Graph) -> None:
    """Whatever is saved must load again, and what came from another format might not."""
    for variable in graph.variables:
        if owner := variable.owner:
            if owner.op in DECLARATIONS and definition_of(owner) is DECLARATIONS[owner.op].definition:
                continue
            foreign = f"the {provenance_of(variable).format.upper()} op {owner.op}"
            raise UnsupportedError(f"Graph JSON holds CNTK's ops only, but {owner.label!r} is {foreign}.")
        if variable.dtype.name not in FLOAT_TYPES or variable.shape is None or 0 in variable.shape:
            raise UnsupportedError(f"Graph JSON holds floats with a rank and no empty axis, but got {variable}.")
        if variable.kind == "input" and variable.value is not None:
            raise UnsupportedError(f"Graph JSON holds no defaults, but the input {variable.label!r} has one.")


def _replace(target: Path, pieces: Iterable[str]) -> None:
    with replacing(target) as partial, partial.open("x", encoding="utf-8", newline="\n") as file:
        if target.exists():
            shutil.copymode(target, partial)
        file.writelines(pieces)


def _pieces(graph: Graph) -> Iterator[str]:
    yield f'{{"version": {VERSION},\n'
    if graph.name:
        yield f' "name": {_dumps(graph.name)},\n'
    yield from _section("inputs", map(_input, graph.inputs))
    yield from _section("parameters", map(_parameter, graph.parameters))
    yield from _section("constants", map(_parameter, graph.constants))
    yield from _section("nodes", map(_node, graph.functions))
    yield f' "outputs": {_dumps([_reference(output) for output in graph.outputs])}}}\n'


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
    return {**identity, "shape": variable.shape, "dtype": variable.dtype.name}


def _input(variable: Variable) -> dict[str, Any]:
    return {**_leaf(variable), "dynamicAxes": variable.dynamic_axes, **({"sparse": True} if variable.sparse else {})}


def _parameter(variable: Variable) -> dict[str, Any]:
    assert variable.value is not None
    if isinstance(initializer := provenance_of(variable).redraw, Initializer):
        return {**_leaf(variable), "init": initializer.fields}
    return {**_leaf(variable), "value": written_value(variable.value)}


def _node(function: Function) -> dict[str, Any]:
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
        "inputs": [_reference(operand) for operand in function.operands if operand],
        **({"attributes": attributes} if attributes else {}),
        # A cycle can have several consistent shapes, and a model file says which it means.
        **({"shape": first.shape} if definition_of(function).lower_cycle and first.shape and all(first.shape) else {}),
    }


def _reference(variable: Variable) -> str:
    return variable.owner.uid if variable.owner and variable is variable.owner.outputs[0] else variable.uid
