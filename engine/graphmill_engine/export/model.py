"""A graph's ONNX model: which inputs and outputs it has, and what they are called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from graphmill_engine.core.node import Node, Size, constant
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.export import bookkeeping, convolution, elementwise, layers, movement, recurrence
from graphmill_engine.export.translation import Rule, Translation, without_marks
from graphmill_engine.export.values import Input, Port, Value
from graphmill_engine.export.writing import write_model
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.runtime.query import Query, Question
from graphmill_engine.support.errors import UnsupportedError
from graphmill_engine.support.options import Options

LENGTHS = ".lengths"

_RULES: dict[str, list[Rule]] = {}
for _module in layers, convolution, recurrence, bookkeeping, movement, elementwise:  # The plain rules come last.
    for _op, _rules in _module.RULES.items():
        _RULES.setdefault(_op, []).extend(_rules)


@dataclass(frozen=True)
class Exported:
    """A model, and the graph's variables that its inputs and outputs stand for, by their keys."""

    model: ModelProto
    inputs: Mapping[str, Variable]
    outputs: Mapping[str, Variable]


def _refuse_effects(query: Query) -> None:
    lowering = query.lowering
    refused = {state.writer: "An ONNX model cannot change its own weights." for state in query.states if state.writer}
    refused |= {f: "What it computes depends on a size that is free." for f, x in lowering.assumptions.items() if x}
    for function, reason in refused.items():
        if function in query.functions:
            raise UnsupportedError(f"The graph cannot be written as ONNX. Node {function.label[:200]!r}: {reason}")


def _with_lengths(tensors: Mapping[str, Tensor], unused: set[Node], taken: set[str]) -> dict[str, Node]:
    nodes = {}
    for key, tensor in tensors.items():
        nodes[key] = tensor.node
        if tensor.sequence and tensor.sequence.packing.lengths not in unused:
            if key + LENGTHS in taken:
                raise UnsupportedError(
                    f"The name {key + LENGTHS!r} is needed for the lengths of {key!r}, but is taken."
                )
            nodes[key + LENGTHS] = tensor.sequence.packing.lengths
    return nodes


def model_of(
    inputs: Mapping[str, Node], outputs: Mapping[str, Node], names: Mapping[Node, str], title: str = ""
) -> ModelProto:
    """The model for a core graph. `names` are for its constants and free sizes."""
    nodes, size_names = without_marks(list(outputs.values())), dict(names)
    onnx = Translation(nodes, _RULES, names)

    def port(key: str, value: Value, node: Node) -> Port:
        def dimension(axis: int, size: Size) -> int | str:
            return size if isinstance(size, int) else size_names.setdefault(size, f"{key}.{axis}")

        return Port(value, node.dtype, tuple(map(dimension, range(node.rank), node.shape)))

    given, found = {}, {}
    for key, node in inputs.items():
        # Inputs may share their lengths or a size, which is then read from the first.
        onnx.origin, value = key, Input(key)
        onnx.values.setdefault(node, value)
        for axis, size in enumerate(node.shape):
            if isinstance(size, Node):
                onnx.values.setdefault(
                    size, onnx.reshape(onnx.apply("Shape", value, start=axis, end=axis + 1), (1,), ())
                )
        given[key] = port(key, value, node)
    for key, node in zip(outputs, nodes, strict=True):
        onnx.origin = key
        found[key] = given.get(key) or port(key, onnx[node], node)
    return write_model(title, given, found)


def export(graph: Graph, wanted: Sequence[Variable]) -> Exported:
    query = Query(graph, Question(Options(), outputs=tuple(variable.uid for variable in wanted)))
    _refuse_effects(query)
    lowering = query.lowering
    inputs, outputs = ({graph.key(variable): variable for variable in side} for side in (query.required, wanted))
    fed, found = ({key: lowering.tensor(x) for key, x in side.items()} for side in (inputs, outputs))

    # As in the service, an axis that no op acts along is a plain batch, and has no lengths.
    given_lengths = {tensor.sequence.packing.lengths for tensor in fed.values() if tensor.sequence}
    lengths = [tensor.sequence.packing.lengths for tensor in found.values() if tensor.sequence]
    roots = [*(tensor.node for tensor in found.values()), *(x for x in lengths if x not in given_lengths)]
    unused = given_lengths.difference(in_order(roots))
    given, results = (_with_lengths(side, unused, {*fed, *found}) for side in (fed, found))

    starting = {state.current: constant(state.initial) for state in lowering.states if state.kind == "assigned"}
    results = dict(zip(results, substitute(list(results.values()), starting), strict=True))
    names = {constant(x.value): graph.key(x) for x in (*graph.constants, *graph.parameters) if x.value is not None}
    names[lowering.batch] = "batch"
    for axis in (tensor.sequence for tensor in fed.values() if tensor.sequence):
        kind = "rows" if axis.packing.lengths in unused else "steps"
        names[axis.packing.rows] = kind + axis.name.removeprefix("sequence")
    return Exported(model_of(given, results, names, graph.name), inputs, outputs)
