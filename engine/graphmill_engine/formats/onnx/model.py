"""A model's protobuf messages as plain values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import AttributeProto

from graphmill_engine.formats.onnx import protobuf
from graphmill_engine.formats.onnx.tensors import TensorReader
from graphmill_engine.support.errors import ModelError, UnsupportedError
from graphmill_engine.support.limits import Limits
from graphmill_engine.support.mapping import Span

M = TypeVar("M", onnx.ModelProto, onnx.GraphProto, onnx.TensorProto)
_FIELDS_PER_NODE = 40
_OPERANDS_PER_NODE = 16


class Declared(NamedTuple):
    """What a model says of a value. A dimension is a number, a name or None; the shape is None if it has no rank."""

    kind: str = "tensor"
    element_type: int = 0
    shape: tuple[int | str | None, ...] | None = None
    map_values: int = 0
    """For a map, which travels as a string for each sample, the type of its values."""


class Attribute(NamedTuple):
    """In a function's body, `reference` names the attribute of the call that this one stands for."""

    type: int
    value: Any
    reference: str = ""


@dataclass(frozen=True, eq=False)
class Operation:
    """A node of the file. An omitted input or output has an empty name."""

    op: str
    domain: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), self.op)

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [value for _, value, _ in self.attributes.values() if isinstance(value, Subgraph)]

    @property
    def captures(self) -> tuple[str, ...]:
        """The values that its subgraphs take from outside."""
        if not (subgraphs := self.subgraphs):
            return ()
        return tuple(dict.fromkeys(name for subgraph in subgraphs for name in subgraph.captures))

    def arrays(self) -> Iterator[NDArray[Any]]:
        """Those among its attributes, and inside its subgraphs."""
        yield from (value for _, value, _ in self.attributes.values() if isinstance(value, np.ndarray))
        for subgraph in self.subgraphs:
            yield from subgraph.initializers.values()
            yield from (array for operation in subgraph.operations for array in operation.arrays())


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph:
    """The main graph, a branch or loop body, or the body of a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    initializers: dict[str, NDArray[Any]] = field(default_factory=dict)
    declared: Mapping[str, Declared] = field(default_factory=dict)
    message: Any = None
    """What it was read from, for the schemas that build a function's body around it."""

    @cached_property
    def captures(self) -> tuple[str, ...]:
        own, used = {"", *self.inputs, *self.initializers}, list[str]()
        for operation in self.operations:
            own.update(operation.outputs)
            used += *operation.inputs, *operation.captures
        return tuple(name for name in dict.fromkeys((*used, *self.outputs)) if name not in own)

    def __repr__(self) -> str:
        return f"<subgraph of {len(self.operations)} nodes>"


@dataclass(frozen=True, eq=False)
class Routine:
    """A function: one of the model's own, or the definition of a standard op."""

    body: Subgraph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Attribute]


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    ir_version: int
    graph: Subgraph
    opsets: Mapping[str, int]
    routines: Mapping[tuple[str, str, str], Routine]
    """By domain, name and overload."""
    message: onnx.ModelProto
    """What it was read from, without the main graph's initialisers."""


def _merge(message: M, content: bytes, limits: Limits) -> M:
    """Two bytes of a file can cost the parser a hundred, so the fields of a large message are counted first."""
    if len(content) > (most := _FIELDS_PER_NODE * limits.nodes):
        count = protobuf.count_fields(memoryview(content), message.DESCRIPTOR, most)
        limits.check("nodes", -(-count // _FIELDS_PER_NODE), "The number of nodes that the model's fields amount to")
    message.MergeFromString(content)
    return message


def read_model(content: Span, tensors: TensorReader) -> Model:
    try:
        rest, graphs = protobuf.extract(content, protobuf.MODEL_GRAPH, 1000)
        model = _merge(onnx.ModelProto(), rest, tensors.limits)
        weights = {}
        for part in graphs:
            rest, initializers = protobuf.extract(part, protobuf.GRAPH_INITIALIZER, 4 * tensors.limits.nodes)
            _merge(model.graph, rest, tensors.limits)
            tensors.limits.check("nodes", len(initializers), "The number of initialisers")
            for initializer in initializers:
                rest, raw = protobuf.extract(initializer, protobuf.TENSOR_RAW_DATA, 64)
                tensor = _merge(onnx.TensorProto(), rest, tensors.limits)
                weights[_text(tensor.name)] = tensors.dense(tensor, raw[-1] if raw else None)
    except DecodeError:
        raise ModelError("The ONNX model is damaged or cut short: it is not a valid protobuf message.") from None
    reader = Reader(tensors)
    graph = reader.graph(model.graph)
    graph.initializers.update(weights)
    routines = {(_domain(f.domain), _text(f.name), _text(f.overload)): reader.routine(f) for f in model.functions}
    return Model(_text(model.graph.name), model.ir_version, graph, _opsets(model.opset_import), routines, model)


@dataclass
class Reader:
    """It recurses into subgraphs, but the protobuf parser has already bounded their depth."""

    tensors: TensorReader
    _nodes: int = 0

    def graph(self, graph: onnx.GraphProto) -> Subgraph:
        self.tensors.limits.check("nodes", len(graph.input) + len(graph.output), "The number of inputs and outputs")
        initializers = {_text(tensor.name): self.tensors.dense(tensor) for tensor in graph.initializer}
        initializers |= {_text(tensor.values.name): self.tensors.sparse(tensor) for tensor in graph.sparse_initializer}
        declared = {_text(value.name): _declared(value.type) for value in (*graph.output, *graph.input)}
        inputs, outputs = (_names(value.name for value in side) for side in (graph.input, graph.output))
        return Subgraph(inputs, outputs, self._operations(graph.node), initializers, declared, graph)

    def routine(self, function: onnx.FunctionProto) -> Routine:
        body = Subgraph(_names(function.input), _names(function.output), self._operations(function.node))
        return Routine(body, _opsets(function.opset_import), self.attributes(function.attribute_proto))

    def attributes(self, attributes: Iterable[AttributeProto]) -> dict[str, Attribute]:
        return {
            _text(item.name): Attribute(
                item.type, None if item.ref_attr_name else self._value(item), item.ref_attr_name
            )
            for item in attributes
        }

    def _operations(self, nodes: Sequence[onnx.NodeProto]) -> tuple[Operation, ...]:
        self._nodes += sum(1 + (len(node.input) + len(node.output)) // _OPERANDS_PER_NODE for node in nodes)
        self.tensors.limits.check("nodes", self._nodes, "The number of nodes")
        return tuple(
            Operation(
                _text(node.op_type),
                _domain(node.domain),
                _text(node.overload),
                _text(node.name),
                _names(node.input),
                _names(node.output),
                self.attributes(node.attribute),
            )
            for node in nodes
        )

    def _value(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.STRINGS:
                return _names(attribute.strings)
            case AttributeProto.TENSOR:
                return self.tensors.dense(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g)
            case AttributeProto.TYPE_PROTO:
                return _declared(attribute.tp)
        kind = AttributeProto.AttributeType.Name(attribute.type)
        raise UnsupportedError(f"The attribute {attribute.name!r} has the type {kind}, which is not supported.")


def _text(text: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def _names(names: Iterable[str | bytes]) -> tuple[str, ...]:
    return tuple(map(_text, names))


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else _text(domain)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(item.domain): item.version for item in imports}


def _declared(type: onnx.TypeProto) -> Declared:
    kind = (type.WhichOneof("value") or "tensor").removesuffix("_type")
    if kind == "map":
        return Declared("tensor", onnx.TensorProto.STRING, (None,), type.map_type.value_type.tensor_type.elem_type)
    if type.sequence_type.elem_type.HasField("map_type"):  # What ZipMap gives, which stays a tensor.
        return Declared("tensor", onnx.TensorProto.FLOAT)
    tensor = type.tensor_type
    if not tensor.HasField("shape"):
        return Declared(kind, tensor.elem_type)
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else _text(size.dim_param) or None
        for size in tensor.shape.dim
    )
    return Declared(kind, tensor.elem_type, shape)
