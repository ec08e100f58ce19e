"""Putting a copy of the called model in the place of each `Call` node.

The copy lies between one function for each operand and one for each result: see `ops/calls.py`. So the layers above
see one ordinary graph, in which a result depends on no more than it does in the model.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from graphmill_engine.graph.graph import Graph, feeding
from graphmill_engine.graph.placing import place
from graphmill_engine.graph.variables import Function, Provenance, Variable, provenance_of, set_provenance
from graphmill_engine.ops.calls import RESULT, SITE, entry_for
from graphmill_engine.support.errors import InputError, ModelError, listing
from graphmill_engine.support.limits import Limits

FindModel = Callable[[str, int | None], Graph]
"""Gives the model of this name and version, or raises a ModelError."""


@dataclass(eq=False)
class Site:
    """One `Call` node as it was written. Every variable that came of it has this as its provenance's `call`."""

    uid: str
    name: str
    attributes: Mapping[str, Any]
    """With `inputs` and `outputs` filled in."""
    model: Graph
    depth: int
    operands: list[Variable] = field(default_factory=list)


def site_of(variable: Variable) -> Site | None:
    site: Site | None = provenance_of(variable).call
    return site


@dataclass
class Expansion:
    site: Site
    results: list[Variable]
    inner: list[Variable]
    _entries: list[tuple[Function, Variable]]
    """For each operand: the function that takes it, and the model's variable that it stands for."""

    def connect(self, operands: Sequence[Variable]) -> None:
        self.site.operands += operands
        for operand, (entry, variable) in zip(operands, self._entries, strict=True):
            entry.operands = [operand]
            if operand.kind == "input":
                _pass_on_declarations(variable, operand, entry.attributes[SITE])


class Calls:
    """Expands the calls of one document, and counts what they add to it."""

    def __init__(self, find_model: FindModel, limits: Limits) -> None:
        self._find_model = cache(find_model)
        self._limits = limits
        self._prefixes: set[str] = set()
        self._nodes = 0

    def expand(self, node: Function, own_uid: str) -> Expansion:
        """`node` has the checked attributes, and None for each operand. `own_uid` is empty if it goes by its name."""
        model = self._find_model(node.attributes["model"], node.attributes.get("version"))
        self._nodes += len(model.functions) + len(model.constants) + len(model.parameters)
        self._limits.check("nodes", self._nodes, "The number of nodes in the models that are called")
        depth = 1 + max((site.depth for site in map(site_of, model.variables) if site), default=0)
        self._limits.check("nesting", depth, "The depth of calls within calls")
        wanted = _named(model, node.attributes["outputs"]) if "outputs" in node.attributes else list(model.outputs)
        if not wanted:
            raise ModelError("Expected at least one name in the attribute 'outputs', but got none.")
        fed = _fed_variables(model, wanted, node)

        prefix = node.name if node.name and node.name not in self._prefixes else node.uid
        self._prefixes.add(prefix)
        entries = {variable: _entry(variable, prefix) for variable in fed}
        replaced = {variable: entry.outputs[0] for variable, entry in entries.items()}
        copies = place([*wanted, *_computable_outputs(model, replaced)], prefix, replaced)
        _hide_shadowed_names(model, copies)
        results = [_result(node, own_uid, index, copies[variable], prefix) for index, variable in enumerate(wanted)]

        keys = {"inputs": tuple(map(model.key, fed)), "outputs": tuple(map(model.key, wanted))}
        site = Site(own_uid, node.name, {**node.attributes, **keys}, model, depth)
        for variable in (*copies.values(), *results):
            set_provenance([variable], replace(provenance_of(variable), call=site))
        return Expansion(site, results, list(copies.values()), [(entries[variable], variable) for variable in fed])


def _named(model: Graph, keys: Sequence[str]) -> list[Variable]:
    try:
        return [model.find(key) for key in keys]
    except InputError as error:
        raise ModelError(f"In the model that it calls: {error}") from None


def _required_inputs(variables: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in variables if not variable.owner and variable.value is None]


def _fed_variables(model: Graph, wanted: Sequence[Variable], node: Function) -> list[Variable]:
    """Those that the operands stand for. They must be enough to compute what is wanted."""
    if "inputs" in node.attributes:
        choices = [_named(model, node.attributes["inputs"])]
    else:
        needed, required = set(feeding(wanted)), _required_inputs(model.inputs)
        choices = [list(model.inputs), required, [variable for variable in required if variable in needed]]
    fed = next((choice for choice in choices if len(choice) == len(node.operands)), None)
    if fed is None:
        names = listing(map(model.key, choices[0]))
        raise ModelError(f"Expected one operand for each of the model's {names}, but got {len(node.operands)}.")
    given = set(fed)
    if len(given) < len(fed):
        raise ModelError(f"Expected different variables in 'inputs', but got {listing(map(model.key, fed))}.")
    if missing := [variable for variable in _required_inputs(feeding(wanted, given)) if variable not in given]:
        raise ModelError(f"Its outputs need the model's {listing(map(model.key, missing))}, which no operand gives.")
    return fed


def _computable_outputs(model: Graph, fed: Collection[Variable]) -> list[Variable]:
    """The model's own outputs that need no other input. They are copied too, so that a request can read them."""
    users: defaultdict[Variable | None, list[Function]] = defaultdict(list)
    for function in model.functions:
        for operand in function.operands:
            users[operand].append(function)
    pending = _required_inputs(model.inputs)
    starved: set[Variable] = set()
    while pending:
        if (variable := pending.pop()) not in fed and variable not in starved:
            starved.add(variable)
            pending += [output for function in users[variable] for output in function.outputs]
    return [output for output in model.outputs if output not in starved]


def _entry(variable: Variable, prefix: str) -> Function:
    # One output of several may be fed, and the others then keep their uids.
    uid = f"{prefix}/{variable.uid}" + ":fed" * bool(variable.owner and len(variable.owner.outputs) > 1)
    name = variable.name and f"{prefix}/{variable.name}"
    function = entry_for(variable, uid, name, prefix)
    function.outputs = [Variable("output", uid, name, owner=function)]
    set_provenance(function.outputs, replace(provenance_of(variable), redraw=None))
    return function


def _result(node: Function, own_uid: str, index: int, inner: Variable, prefix: str) -> Variable:
    """Named as the outputs of any other node are."""
    uid = f"{node.uid}:{index}" if index else node.uid
    function = Function(node.op, uid, RESULT, node.name, [inner], {**node.attributes, SITE: prefix})
    identity = (f"{own_uid}_Output_{index}", node.name) if own_uid else (uid, uid)
    function.outputs = [Variable("output", *identity, owner=function)]
    return function.outputs[0]


def _hide_shadowed_names(model: Graph, copies: Mapping[Variable, Variable]) -> None:
    """In the model, a name finds an input or output before an inner node. In the caller, all of them are inner."""
    outer = {*model.inputs, *model.outputs}
    names = {variable.name for variable in outer}
    for variable, copy in copies.items():
        if variable.name in names and variable not in outer:
            copy.name = ""


def _pass_on_declarations(variable: Variable, operand: Variable, prefix: str) -> None:
    """An input of the caller takes on what the model declares and graph JSON cannot, so the plan is the model's own."""
    if operand.shape is None or operand.sparse or len(operand.dynamic_axes) > 1:
        return
    if provenance_of(variable).batch_first and not operand.dynamic_axes and not site_of(operand):
        set_provenance([operand], Provenance(batch_first=True))
    names = variable.dimension_names[bool(operand.dynamic_axes and not variable.dynamic_axes) :]
    if not operand.dimension_names and len(names) == len(operand.shape):
        operand.dimension_names = tuple(name and f"{prefix}/{name}" for name in names)
