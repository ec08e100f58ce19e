"""From values to ONNX's protobuf: their order, their names, and the body that each belongs in."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphmill_engine.export.values import Applied, Body, Picked, Port, Refusal, Stored, Value
from graphmill_engine.support.errors import UnsupportedError

OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**24
"""What protobuf holds in one message, less some room for the nodes."""


def _in_order(outputs: Iterable[Value]) -> list[Value]:
    done: dict[Value, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        if waiting := [need for need in pending[-1].needs if need not in done]:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def _declared(name: str, port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(port.dtype), port.shape)


class _Writer:
    def __init__(self, order: Sequence[Value], names: Mapping[Value, str], taken: Iterable[str]) -> None:
        self.order, self.names, self.taken = order, dict(names), set(taken)
        self.counts = Counter[str]()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name

    def name(self, value: Value | None) -> str:
        if value is None:
            return ""
        if value not in self.names:
            parts = value.origin, value.op if isinstance(value, Applied) else ""
            self.names[value] = self.fresh("/".join(filter(None, parts)) or "constant")
        return self.names[value]

    def nodes(self, values: Iterable[Value]) -> list[onnx.NodeProto]:
        nodes, outputs = [], dict[Value, list[str]]()
        for value in values:
            if isinstance(value, Applied):
                name = self.name(value)
                outputs[value] = [name, *(self.fresh(name) for _ in range(1, value.output_count))]
                attributes = {**value.attributes, **({"body": self.body(name, value.body)} if value.body else {})}
                operands = list(map(self.name, value.operands))
                nodes.append(helper.make_node(value.op, operands, outputs[value], name, **attributes))
            elif isinstance(value, Picked):
                self.names[value] = outputs[value.source][value.index]
        return nodes

    def body(self, name: str, body: Body) -> onnx.GraphProto:
        own = {port.value for port in body.inputs}
        inputs = [_declared(self.name(port.value), port) for port in body.inputs]
        nodes = self.nodes(value for value in self.order if not own.isdisjoint(value.parameters))
        outputs = []
        for port in body.outputs:  # Each needs a name of its own, which is made inside the body.
            outputs.append(_declared(self.fresh(f"{name}/next"), port))
            nodes.append(helper.make_node("Identity", [self.name(port.value)], [outputs[-1].name]))
        return helper.make_graph(nodes, name, inputs, outputs)

    def initializers(self) -> list[onnx.TensorProto]:
        arrays = {self.name(value): np.asarray(value.compute()) for value in self.order if isinstance(value, Stored)}
        if (size := sum(array.nbytes for array in arrays.values())) > _MOST_BYTES:
            raise UnsupportedError(f"One ONNX file holds 2 GiB, but the weights take {size / 2**30:.1f} GiB.")
        return [numpy_helper.from_array(array, name) for name, array in arrays.items()]


def write_model(name: str, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> onnx.ModelProto:
    order = _in_order(port.value for port in outputs.values())
    refusals = [f"Node {value.origin[:200]!r}: {value.reason}" for value in order if isinstance(value, Refusal)]
    if refusals:
        raise UnsupportedError("The graph cannot be written as ONNX. " + " ".join(list(dict.fromkeys(refusals))[:5]))
    names = {port.value: key for key, port in inputs.items()}
    for key, port in outputs.items():
        if isinstance(port.value, Applied):
            names.setdefault(port.value, key)
    writer = _Writer(order, names, [*inputs, *outputs])
    nodes = writer.nodes(value for value in order if not value.parameters)
    for key, port in outputs.items():
        if writer.name(port.value) != key:
            nodes.append(helper.make_node("Identity", [writer.name(port.value)], [key]))
    sides = ([_declared(key, port) for key, port in side.items()] for side in (inputs, outputs))
    graph = helper.make_graph(nodes, name or "graph", next(sides), next(sides), writer.initializers())
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="graphmill")
