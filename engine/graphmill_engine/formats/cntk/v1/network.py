"""The sections of a v1 file: its nodes, then their operands, then the groups of root nodes."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphmill_engine.formats.cntk.v1.layouts import LAYOUTS, NEWEST_VERSION, Fields
from graphmill_engine.formats.cntk.v1.stream import ELEMENT_TYPES, Stream, encoded
from graphmill_engine.support.errors import ModelError, UnsupportedError, about, listing
from graphmill_engine.support.limits import Limits

_PRECISIONS = {"half": ELEMENT_TYPES[2], "float": ELEMENT_TYPES[4], "double": ELEMENT_TYPES[8]}
_OLD_NAMES = {
    "ColumnElementTimes": "ElementTimes",
    "Delay": "PastValue",
    "ErrorPrediction": "ClassificationError",
    "PerDimMeanVarDeNormalizationNode": "PerDimMeanVarDeNormalization",
    "PerDimMeanVarNormalizationNode": "PerDimMeanVarNormalization",
    "RNN": "OptimizedRNNStack",
    "ReconcileMBLayout": "ReconcileDynamicAxis",
    "RowElementTimes": "ElementTimes",
    "RowSlice": "Slice",
    "Scale": "ElementTimes",
    "Transpose": "TransposeDimensions",
}
_RESULT_GROUPS = ("CriterionNodes", "CriteriaNodes", "EvalNodes", "OutputNodes")
_OTHER_GROUPS = ("FeatureNodes", "LabelNodes", "NodesReqMultiSeqHandling", "PairNodes")
_TYPE_AT_END = re.compile(rb"[A-Z]\0(?:\w\0)*\Z")


@dataclass(eq=False)
class StoredNode:
    """`type` is the name that CNTK last gave to it."""

    type: str
    name: str
    dtype: np.dtype[Any]
    inputs: list[str]
    fields: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class Network:
    """`results` are the nodes that were tagged as criteria, metrics or outputs."""

    version: int
    nodes: dict[str, StoredNode]
    results: list[str]


def is_v1_model(content: bytes) -> bool:
    return content.startswith(encoded("BCN"))


def read_network(content: bytes, supported: Collection[str], limits: Limits) -> Network:
    stream = Stream(content, limits)
    stream.expect("BCN")
    if stream.accept("BVersion"):
        stream.version = stream.number("Q")
        stream.expect("EVersion")
    if stream.version > NEWEST_VERSION:
        raise UnsupportedError(f"The CNTK v1 file has version {stream.version}; CNTK's last was {NEWEST_VERSION}.")
    count = stream.number("Q")
    stream.expect("BNodeList")
    limits.check("nodes", count, "The number of nodes")

    # A node does not say how long it is. The later sections give the names, by which an unknown one can be skipped.
    start, end = stream.position, content.rfind(encoded("ENodeList") + encoded("BRelation"))
    if end < start:
        stream.position = len(content)
        raise stream.damaged("the section that connects the nodes")
    stream.position = end + len(encoded("ENodeList") + encoded("BRelation"))
    relations = [(stream.text(), stream.texts()) for _ in range(count)]
    stream.expect("ERelation")
    results = _read_groups(stream)

    stream.position = start
    nodes = _read_nodes(stream, relations, supported, end)
    for name in (*results, *(name for node in nodes.values() for name in node.inputs)):
        if name not in nodes:
            raise ModelError(f"The CNTK v1 file is damaged: it refers to a node {name[:80]!r} that it does not hold.")
    return Network(stream.version, nodes, results)


def _read_groups(stream: Stream) -> list[str]:
    results: list[str] = []
    stream.expect("BRootNodes")
    while not stream.accept("ERootNodes"):
        group = next((group for group in (*_RESULT_GROUPS, *_OTHER_GROUPS) if stream.accept(f"B{group}")), None)
        if group is None:
            raise stream.damaged("a group of root nodes")
        names = stream.texts()
        stream.text()
        if group in _RESULT_GROUPS:
            results += names
    stream.expect("ECN")
    return results


def _read_nodes(
    stream: Stream, relations: list[tuple[str, list[str]]], supported: Collection[str], end: int
) -> dict[str, StoredNode]:
    nodes: dict[str, StoredNode] = {}
    unsupported: set[str] = set()
    stream.dtype = _first_matrix_type(stream.content)
    for index, (name, inputs) in enumerate(relations):
        # After a skip the stream is past the precision, which only matters to a node that stores a number in it.
        if stream.version >= 7:
            stream.dtype = next((dtype for tag, dtype in _PRECISIONS.items() if stream.accept(tag)), stream.dtype)
        stored = stream.text()
        if "," in stored:  # A Cast has two precisions.
            stored = stream.text()
        if name in nodes or not stream.accept(name):
            raise stream.damaged(f"the node {name[:80]!r}")
        node = nodes[name] = StoredNode(_OLD_NAMES.get(stored, stored), name, stream.dtype.newbyteorder("="), inputs)
        if node.type not in supported:
            unsupported.add(node.type)
        if node.type in unsupported or node.type == "Trace":
            _skip_to(stream, relations[index + 1][0] if index + 1 < len(relations) else None, end)
        elif layout := LAYOUTS.get(node.type):
            with about(f"Node {name[:80]!r} ({stored})"):
                node.fields = layout(stream)
    if unsupported:
        names = listing(sorted(unsupported), 200)
        raise UnsupportedError(f"The CNTK v1 model has node types that are not supported: {names}.")
    if stream.position != end:
        raise stream.damaged("the marker 'ENodeList'")
    return nodes


def _first_matrix_type(content: bytes) -> np.dtype[Any]:
    """Before version 7, only its matrices tell a model's precision."""
    start = content.find(encoded("BMAT")) + len(encoded("BMAT"))
    return ELEMENT_TYPES[8 if content[start : start + 1] == b"\x08" else 4]


def _skip_to(stream: Stream, name: str | None, end: int) -> None:
    """Move to the type of the node with this name, or else to the end of the nodes."""
    if name is None:
        stream.position = end
        return
    found = stream.position - 1
    while (found := stream.content.find(b"\0\0" + encoded(name), found + 1, end)) >= 0:
        if match := _TYPE_AT_END.search(stream.content, max(stream.position, found - 200), found):
            stream.position = match.start()
            return
    raise stream.damaged(f"a later node {name[:80]!r}")
