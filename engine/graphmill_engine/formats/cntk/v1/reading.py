"""From a v1 file to a Graph."""

import graphlib
import inspect
import re

from graphmill_engine.formats.cntk.v1.network import Network, StoredNode, read_network
from graphmill_engine.formats.cntk.v1.node_builder import NodeBuilder
from graphmill_engine.formats.cntk.v1.translations import TRANSLATIONS, delay
from graphmill_engine.formats.lattice_lists import LatticeLists
from graphmill_engine.graph.graph import Graph, read_from
from graphmill_engine.graph.ordering import cycle_without_delay
from graphmill_engine.graph.variables import Provenance, Variable
from graphmill_engine.support.errors import ModelError
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits

_V2_NAME = re.compile(r"__v2libuid__(.+?)__v2libname__(.*)", re.DOTALL)
"""How CNTK's v2 library keeps a uid and a name when it saves in this format."""
_SIGNATURES = {name: inspect.signature(translation) for name, translation in TRANSLATIONS.items()}


def read_v1_model(content: bytes, limits: Limits, folder: Folder | None = None) -> Graph:
    network = read_network(content, {*TRANSLATIONS, "DynamicAxis"}, limits)
    # An axis is a node that nothing takes as an operand: inputs name it.
    nodes = {name: node for name, node in network.nodes.items() if node.type != "DynamicAxis"}
    for node in nodes.values():
        if any(name not in nodes for name in node.inputs):
            raise ModelError(f"Node {node.name[:80]!r} ({node.type}): a dynamic axis cannot be an operand.")

    variables: dict[str, Variable] = {}
    identities = _identities(nodes)
    for node in _in_order(nodes):
        variables[node.name] = _translate(NodeBuilder(node, *identities[node.name], network.version, limits), variables)
    lists = LatticeLists(folder, limits)
    for node in nodes.values():
        variable = variables[node.name]
        if variable.owner:
            lists.fill(variable.owner)
        if variable.owner and _is_delay(node):
            variable.owner.operands[: len(node.inputs)] = [variables[name] for name in node.inputs]
        elif variable.kind == "input":
            variable.dynamic_axes = node.fields["dynamicAxes"]
    outputs = [variables[name] for name in _roots(network) if name in variables and variables[name].owner]
    if not outputs:
        raise ModelError("The CNTK v1 model has no node that computes anything.")
    return read_from(Provenance("cntk-v1"), Graph(outputs, declared=[variables[name] for name in nodes], limits=limits))


def _is_delay(node: StoredNode) -> bool:
    return TRANSLATIONS[node.type] is delay


def _identities(nodes: dict[str, StoredNode]) -> dict[str, tuple[str, str]]:
    """Each node's name, and its uid if it has one. Helper nodes repeat their owner's uid, with a longer name."""
    identities: dict[str, tuple[str, str]] = {}
    taken: set[str] = set()
    for stored in sorted(nodes, key=len):
        if not stored:
            raise ModelError("The CNTK v1 file is damaged: a node has no name.")
        match = _V2_NAME.fullmatch(stored)
        identities[stored] = (match[2], match[1]) if match and match[1] not in taken else (stored, "")
        taken.add(identities[stored][1])
    return identities


def _in_order(nodes: dict[str, StoredNode]) -> list[StoredNode]:
    needs = {name: () if _is_delay(node) else node.inputs for name, node in nodes.items()}
    try:
        return [nodes[name] for name in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise cycle_without_delay(error.args[1][1:]) from None


def _translate(builder: NodeBuilder, variables: dict[str, Variable]) -> Variable:
    node = builder.node
    subject = f"Node {(builder.name or builder.uid)[:80]!r} ({node.type})"
    operands = [] if _is_delay(node) else [variables[name] for name in node.inputs]
    try:
        _SIGNATURES[node.type].bind(builder, *operands)
        fits = not _is_delay(node) or len(node.inputs) in (1, 2)
    except TypeError:
        fits = False
    if not fits:
        raise ModelError(f"{subject}: A node of this type cannot have {len(node.inputs)} operands.")
    try:
        return TRANSLATIONS[node.type](builder, *operands)
    except ModelError as error:
        if str(error).startswith("Node "):
            raise
        raise type(error)(f"{subject}: {error}") from None


def _roots(network: Network) -> list[str]:
    """As in CNTK: the tagged nodes and those that nothing uses, by name."""
    used = {name for node in network.nodes.values() for name in node.inputs}
    return sorted({*network.results, *(name for name in network.nodes if name not in used)})
