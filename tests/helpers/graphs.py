"""Small graphs with answers that are easy to work out, and helpers for sending them."""

import io
import json

import numpy as np
import onnx.parser

from servers import EXAMPLES

AFFINE = json.loads((EXAMPLES / "affine.json").read_text())
RUNNING_SUM = json.loads((EXAMPLES / "running_sum.json").read_text())
X = [[1, 2, 3], [4, 5, 6]]
Z = [[4.5, 4.5], [10.5, 10.5]]
SEQUENCE = ["batch", "sequence"]


def node(name, op, *inputs, **attributes):
    return {"name": name, "op": op, "inputs": list(inputs), "attributes": attributes}


def graph(inputs, *nodes, **more):
    return {"version": 1, "inputs": inputs, "nodes": list(nodes), "outputs": [nodes[-1]["name"]], **more}


def onnx_model(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text).SerializeToString()


WITH_DEFAULT = onnx_model("g(float[N,1] x, float[N,1] w) => (float[N,1] y) <float[1,1] w = {10}> {y = Add(x, w)}")
DROPOUT = graph([{"name": "x", "shape": [64]}], node("y", "Dropout", "x", dropoutRate=0.5, rngSeed=7))


def scaled(factor, shape=(1,), **input):
    """y = factor * x"""
    inputs = [{"name": "x", "shape": list(shape), **input}]
    constant = {"name": "c", "value": factor, "dtype": input.get("dtype", "float32")}
    return graph(inputs, node("y", "ElementTimes", "x", "c"), constants=[constant])


def embedding(axes):
    """Row i of the table is [i, 10 i]."""
    inputs = [{"name": "x", "shape": [5], "sparse": True, "dynamicAxes": axes}]
    table = {"name": "table", "value": [[i, 10 * i] for i in range(5)]}
    return graph(inputs, node("y", "Times", "x", "table"), parameters=[table])


def slow(width=1024):
    """A recurrence that takes about 0.1 ms or more for each step of its input, which is one number."""
    square = {"name": "H", "shape": [width, width], "init": {"type": "uniform", "range": 0.01, "seed": 1}}
    return graph(
        [{"name": "x", "shape": [1], "dynamicAxes": SEQUENCE}],
        node("before", "PastValue", "h", "zero"),
        node("mixed", "Times", "before", "H"),
        node("sum", "Plus", "mixed", "x"),
        node("h", "Tanh", "sum"),
        node("y", "ReduceElements", "h", reductionOpName="Sum", axis="all"),
        parameters=[square],
        constants=[{"name": "zero", "shape": [width], "value": 0}],
    )


def steps(count):
    return {"x": {"shape": [count, 1], "data": [1] * count, "lengths": [count]}}


def upload(client, name, document, **options):
    reply = client.put(f"/v1/models/{name}", json=document, **options)
    assert reply.status_code == 201, reply.text
    return reply.json()


def evaluate(client, model, **request):
    """The reply's JSON. `model` is a name or a graph."""
    if isinstance(model, str):
        reply = client.post(f"/v1/models/{model}/evaluate", json=request)
    else:
        reply = client.post("/v1/evaluate", json={"graph": model, **request})
    assert reply.status_code == 200, reply.text
    return reply.json()


def factor(client, name, **query):
    """That of a stored `scaled` graph, or the status of the error."""
    reply = client.post(f"/v1/models/{name}/evaluate", json={"inputs": {"x": [[1]]}}, params=query)
    return reply.json()["outputs"]["y"]["data"][0] if reply.is_success else reply.status_code


def values(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"]).tolist()


def problem(reply, status):
    """The detail of an RFC 9457 reply with this status."""
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    assert reply.json()["status"] == status
    return reply.json()["detail"]


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()
