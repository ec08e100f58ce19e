"""Which `Call` nodes a graph is written with: its own, and one for each ONNX model that it was built on."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphmill_engine.formats.json.calls import Site, site_of
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Function, Variable, definition_of

WriteModel = Callable[[Path], None]
MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
"""What a model in a folder may be called, since that is also the name of its subfolder."""


@dataclass
class Bundle:
    """A graph, divided into what its document spells out and what comes from other models."""

    graph: Graph
    leaves: list[Variable] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Entries of `nodes`."""
    references: dict[Variable, str] = field(default_factory=dict)
    """For the variables that come from other models."""
    models: dict[str, Graph | WriteModel] = field(default_factory=dict)

    def reference(self, variable: Variable) -> str:
        if variable in self.references:
            return self.references[variable]
        return variable.owner.uid if variable.owner and variable is variable.owner.outputs[0] else variable.uid


def bundle(graph: Graph, *, as_folder: bool) -> Bundle:
    """In a folder, a model goes by the name of its subfolder and has no version."""
    graph = _with_all_operands(graph)
    bundled = Bundle(graph)
    bundled.references = {variable: variable.uid for variable in graph.variables if site_of(variable)}
    own = [function for function in graph.functions if not any(map(site_of, function.outputs))]
    foreign: defaultdict[WriteModel, list[Function]] = defaultdict(list)
    for function in own:
        write_model = definition_of(function).write_model if as_folder else None
        (foreign[write_model] if write_model else bundled.functions).append(function)
    sites = _sites(graph)
    used = {*graph.outputs, *(x for function in bundled.functions for x in function.operands)}
    for write_model, functions in foreign.items():
        _call_foreign(bundled, write_model, functions, used)
    for site in sites:
        _call_again(bundled, site, as_folder)
    bundled.leaves = [x for x in graph.variables if not x.owner and x not in bundled.references]
    return bundled


def only_foreign_model(graph: Graph) -> WriteModel | None:
    """How to write the model that all the graph's nodes are from, if there is one."""
    writers = {definition_of(function).write_model for function in graph.functions}
    return writers.pop() if len(writers) == 1 else None


def needs_other_models(graph: Graph) -> bool:
    return bool(_sites(graph)) or any(definition_of(function).write_model for function in graph.functions)


def _sites(graph: Graph) -> list[Site]:
    return [site for site in dict.fromkeys(map(site_of, graph.variables)) if site]


def _with_all_operands(graph: Graph) -> Graph:
    """A graph of a part of a called model may lack some of the call's operands, but its document needs them."""
    while missing := {x for site in _sites(graph) for x in site.operands}.difference(graph.variables):
        declared = [*graph.variables, *sorted(missing, key=lambda variable: variable.uid)]
        graph = Graph(graph.outputs, declared=declared, name=graph.name)
    return graph


def _call_again(bundled: Bundle, site: Site, as_folder: bool) -> None:
    attributes = dict(site.attributes)
    if as_folder:
        known = (name for name, model in bundled.models.items() if model is site.model)
        wished = attributes["model"] if MODEL_NAME.fullmatch(attributes["model"]) else "model"
        attributes["model"] = next(known, None) or _unused(wished, bundled.models)
        attributes.pop("version", None)
        bundled.models[attributes["model"]] = site.model
    identity = {key: value for key, value in {"name": site.name, "uid": site.uid}.items() if value}
    operands = list(map(bundled.reference, site.operands))
    bundled.calls.append({**identity, "op": "Call", "inputs": operands, "attributes": attributes})


def _call_foreign(
    bundled: Bundle, write_model: WriteModel, functions: list[Function], used: set[Variable | None]
) -> None:
    """The model's inputs become the document's, and the values that others use keep their names."""
    taken = [variable.uid.partition("/")[0] for variable in bundled.graph.variables]
    name = _unused("model", [*taken, *bundled.models])
    bundled.models[name] = write_model
    variables = list(dict.fromkeys(x for function in functions for x in (*function.operands, *function.outputs) if x))
    inputs = [x for x in variables if x.kind == "input" and x.value is None]
    bundled.references |= {x: f"{name}/{x.uid}" for x in variables if x not in inputs}
    consumed = {x for function in functions for x in function.operands}
    results = [x for x in variables if x.owner and (x in used or x not in consumed)]
    keys = {"inputs": [x.uid for x in inputs], "outputs": [x.uid for x in results]}
    bundled.calls.append({"name": name, "op": "Call", "inputs": keys["inputs"], "attributes": {"model": name, **keys}})
    for result in (x for x in results if x in used):
        bundled.calls.append({"name": result.uid, "op": "NoOp", "inputs": [bundled.references[result]]})
        bundled.references[result] = result.uid


def _unused(name: str, taken: Iterable[str]) -> str:
    """Some file systems do not tell capitals from small letters."""
    known = {each.lower() for each in taken}
    choices = (name, *(f"{name[:100]}_{number}" for number in range(2, len(known) + 2)))
    return next(choice for choice in choices if choice.lower() not in known)
