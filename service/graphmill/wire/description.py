"""What a graph and a stored model look like from outside, for /v1/models, the console and `graphmill inspect`."""

from typing import TYPE_CHECKING, Any

import graphmill_engine as gm
from graphmill.wire import schemas
from graphmill.wire.tensors import count_numbers, dtype_name, is_optional

if TYPE_CHECKING:  # The command line starts without the registry and its metrics.
    from graphmill.models.compiled import ServedModel
    from graphmill.models.registry import VersionStatus
    from graphmill.store import Version


def summarise(status: "VersionStatus") -> schemas.ModelSummary:
    def fields(version: "Version") -> dict[str, Any]:
        stored = {"sha256": version.sha256, "size": version.size, "created": version.created}
        return {"version": version.number, "staged": record.is_staged(version), **stored}

    record = status.record
    return schemas.ModelSummary(
        name=record.name,
        state=status.state,
        versions=[schemas.ModelVersion(**fields(each)) for each in record.versions],
        default_version=record.default.number if record.default else None,
        **fields(status.version),
    )


def describe_model(model: "ServedModel", status: "VersionStatus", nodes: bool) -> schemas.ModelDescription:
    details = describe_graph(model.graph, nodes)
    return schemas.ModelDescription(**dict(summarise(status)), **details, warnings=[*model.warnings, *model.misfits])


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
        classes=_classes(variable),
    )


def _classes(variable: gm.Variable) -> list[str] | None:
    while (owner := variable.owner) and owner.op == "Identity" and owner.operands[0]:
        variable = owner.operands[0]
    if not owner or owner.op != "ZipMap":
        return None
    return [str(label) for labels in owner.attributes.values() for label in labels]


def describe_graph(graph: gm.Graph, nodes: bool) -> dict[str, Any]:
    """The fields of a `schemas.ModelDescription` that come from the graph."""
    outputs = zip(graph.outputs, graph.output_keys, strict=True)
    return {
        "format": graph.format,
        "inputs": [describe_variable(graph, variable) for variable in graph.inputs],
        "outputs": [describe_variable(graph, variable, key) for variable, key in outputs],
        "parameters": [describe_variable(graph, variable) for variable in graph.parameters],
        "parameter_count": sum(map(count_numbers, graph.parameters)),
        "nodes": [describe_variable(graph, variable) for variable in node_outputs(graph)] if nodes else None,
    }


def node_outputs(graph: gm.Graph) -> list[gm.Variable]:
    return [variable for function in graph.functions for variable in function.outputs]
