"""What a graph looks like from outside, for GET /v1/models/{name} and `graphmill inspect`."""

import math
from typing import Any

import graphmill_engine as gm
from graphmill.wire import schemas
from graphmill.wire.tensors import dtype_name, is_optional


def describe_variable(graph: gm.Graph, variable: gm.Variable, key: str | None = None) -> schemas.Variable:
    return schemas.Variable(
        key=graph.key(variable) if key is None else key,
        name=variable.name,
        uid=variable.uid,
        dtype=dtype_name(variable.dtype),
        shape=None if (shape := graph.required_shape(variable)) is None else list(shape),
        dynamic_axes=list(variable.dynamic_axes),
        sparse=variable.sparse,
        optional=is_optional(variable),
        op=(owner.attributes.get("blockOpName") or owner.op) if (owner := variable.owner) else None,
    )


def describe_graph(graph: gm.Graph, nodes: bool) -> dict[str, Any]:
    """The fields of a `schemas.ModelDescription` that come from the graph."""
    outputs = zip(graph.outputs, graph.output_keys, strict=True)
    return {
        "format": graph.format,
        "inputs": [describe_variable(graph, variable) for variable in graph.inputs],
        "outputs": [describe_variable(graph, variable, key) for variable, key in outputs],
        "parameters": [describe_variable(graph, variable) for variable in graph.parameters],
        "parameter_count": count_parameters(graph),
        "nodes": [describe_variable(graph, variable) for variable in node_outputs(graph)] if nodes else None,
    }


def node_outputs(graph: gm.Graph) -> list[gm.Variable]:
    return [variable for function in graph.functions for variable in function.outputs]


def count_parameters(graph: gm.Graph) -> int:
    return sum(math.prod(size or 0 for size in parameter.shape or ()) for parameter in graph.parameters)
