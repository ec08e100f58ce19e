"""From a document to a Graph."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from graphmill_engine.core.values import named_dtype
from graphmill_engine.formats.json.calls import Calls, Expansion, FindModel
from graphmill_engine.formats.json.fields import DOCUMENT, INPUT, NODE, PARAMETER, VERSION
from graphmill_engine.formats.json.text import check_tree, parse
from graphmill_engine.formats.json.values import read_value, wrong_shape
from graphmill_engine.formats.lattice_lists import LatticeLists
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Function, Kind, Variable, stored_variable
from graphmill_engine.ops.catalogue import make_named_function
from graphmill_engine.support.errors import ModelError, UnsupportedError, about, listing, suggestion
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits


def read_graph(
    source: bytes | Mapping[str, Any], limits: Limits, find_model: FindModel, folder: Folder | None = None
) -> Graph:
    document = source if isinstance(source, Mapping) else parse(source, limits)
    check_tree(document, limits)
    # Before anything else, since a later version's fields would be reported as typos.
    if isinstance(document, Mapping) and type(version := document.get("version")) is int and version > VERSION:
        raise UnsupportedError(f"The graph JSON has version {min(version, 10**9)}, but this release reads {VERSION}.")
    with about("The graph"):
        fields = DOCUMENT.read(document)
        if not fields["outputs"]:
            raise ModelError("Expected at least one name in 'outputs', but got none.")
    for section in ("nodes", "inputs", "parameters", "constants"):
        limits.check("nodes", len(fields[section]), f"The number of {section}")

    scope, leaves = _Scope(), Leaves(limits)
    kinds: tuple[Kind, ...] = ("input", "parameter", "constant")
    for kind in kinds:
        for index, entry in enumerate(fields[f"{kind}s"]):
            scope.add_leaf(leaves.read(kind, entry, index))
    calls = Calls(find_model, limits)
    waiting = [_read_node(entry, index, scope, calls) for index, entry in enumerate(fields["nodes"])]
    lists = LatticeLists(folder, limits)
    for function, references, expansion in waiting:
        with about(_subject(function)):
            operands = [scope.find(reference) for reference in references]
        if expansion:
            expansion.connect(operands)
        else:
            function.operands = list(operands)
            lists.fill(function)
    with about("The graph's 'outputs'"):
        outputs = [scope.find(reference) for reference in fields["outputs"]]
    stated = {function.outputs[0]: function.outputs[0].shape for function, _, _ in waiting}
    graph = Graph(outputs, declared=scope.variables, name=fields["name"], limits=limits)
    for output, shape in stated.items():
        if shape is not None and shape != output.shape:
            raise ModelError(f"Node {output.label[:80]!r}: {wrong_shape('the shape', shape, output.shape or ())}")
    return graph


class Leaves:
    """Reads inputs, parameters and constants, and counts the memory that they ask for."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._reserved = 0

    def read(self, kind: Kind, entry: Any, index: int = 0) -> Variable:
        with about(_describe(kind, entry, index)):
            fields = (INPUT if kind == "input" else PARAMETER).read(entry)
            uid, name, shape = _uid(fields), fields["name"], fields["shape"]
            self._limits.check("rank", len(shape or ()), f"The rank of {(name or uid)[:80]!r}")
            if kind == "input":
                dtype = named_dtype(fields["dtype"])
                return Variable(kind, uid, name, shape, dtype, fields["dynamicAxes"], fields["sparse"])
            value, initializer = read_value(fields, self._reserve)
        return stored_variable(kind, uid, name, value, initializer)

    def _reserve(self, size: int) -> None:
        self._reserved += size
        self._limits.check("memory", self._reserved, "The size in bytes of the values to be drawn or filled")


class _Scope:
    """What a reference can mean: a uid, else a name, either of them with `:index` for a node's other outputs."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self._by_uid: dict[str, Variable] = {}
        self._by_name: dict[str, list[Variable]] = defaultdict(list)
        self._outputs: dict[Variable, list[Variable]] = {}

    def add_leaf(self, variable: Variable) -> None:
        self._add(variable.uid, variable.name, [variable])

    def add_node(self, function: Function, outputs: list[Variable]) -> None:
        self._add(function.uid, function.name, outputs)
        self._outputs |= dict.fromkeys(outputs, outputs)

    def find(self, reference: str) -> Variable:
        if found := self._exact(reference):
            return found
        stem, _, index = reference.rpartition(":")
        if index.isdecimal() and len(index) < 10 and (first := self._exact(stem)):
            outputs = self._outputs.get(first) or (first.owner.outputs if first.owner else [first])
            if int(index) < len(outputs):
                return outputs[int(index)]
            raise ModelError(f"There is no {reference[:80]!r}: the last output is number {len(outputs) - 1}.")
        known = list(itertools.islice(dict.fromkeys((*self._by_name, *self._by_uid)), 5000))
        raise ModelError(f"Nothing is named {reference[:80]!r}.{suggestion(reference, known)}")

    def _add(self, uid: str, name: str, variables: list[Variable]) -> None:
        for key, variable in {uid: variables[0], **{variable.uid: variable for variable in variables}}.items():
            if self._by_uid.setdefault(key, variable) is not variable:
                raise ModelError(f"Two entries are called {key[:80]!r}; each needs a name or a uid of its own.")
        if name:
            self._by_name[name].append(variables[0])
        self.variables += variables

    def _exact(self, reference: str) -> Variable | None:
        if reference in self._by_uid:
            return self._by_uid[reference]
        found = self._by_name.get(reference, [])
        if len(found) > 1:
            uids = listing((variable.owner or variable).uid for variable in found)
            raise ModelError(f"The name {reference[:80]!r} is ambiguous; use one of the uids {uids}.")
        return found[0] if found else None


def _read_node(
    entry: Any, index: int, scope: _Scope, calls: Calls
) -> tuple[Function, tuple[str, ...], Expansion | None]:
    with about(_describe("node", entry, index)):
        fields = NODE.read(entry)
        _uid(fields)
    operands = [None] * len(fields["inputs"])
    function = make_named_function(fields["op"], operands, fields["attributes"], fields["name"], fields["uid"])
    outputs, expansion = function.outputs, None
    if function.op == "Call":
        with about(_subject(function)):
            expansion = calls.expand(function, fields["uid"])
        for variable in expansion.inner:
            scope.add_leaf(variable)
        outputs = expansion.results
        function = outputs[0].owner or function
    outputs[0].shape = fields["shape"]
    scope.add_node(function, outputs)
    return function, fields["inputs"], expansion


def _subject(function: Function) -> str:
    return f"Node {function.label[:80]!r} ({function.op})"


def _uid(fields: Mapping[str, Any]) -> str:
    if not (uid := fields["uid"] or fields["name"]):
        raise ModelError("Expected a 'name' or a 'uid', but got neither.")
    return str(uid)


def _describe(kind: str, entry: Any, index: int) -> str:
    label = (entry.get("name") or entry.get("uid")) if isinstance(entry, Mapping) else None
    return f"{kind.capitalize()} {label[:80]!r}" if label and isinstance(label, str) else f"Entry {index} of '{kind}s'"
