"""Given values, wildcards and the reductions with further keys, through each way in."""

import numpy as np
import pytest

import graphmill
import graphmill_engine as gm
from graphmill.wire.data_sets import decode_reduction
from graphs import X, Z


def evaluate(client, model="affine", **request):
    return client.post(f"/v1/models/{model}/evaluate", json=request)


def test_json(client):
    assert evaluate(client, inputs={"xW": [[1, 2]]}).json()["outputs"]["z"]["data"] == [1.5, 1.5]
    assert evaluate(client, inputs={"x": X, "b": [0, 0]}).json()["outputs"]["z"]["data"] == [4, 5, 10, 11]
    assert evaluate(client, inputs={"x": X}).json()["outputs"]["z"]["data"] == np.ravel(Z).tolist()


def test_the_python_client(server):
    reductions = [
        gm.Reduction("top", "z", "TopK", -1, k=1),
        gm.Reduction("mean", "z", "Mean", mask="xW"),
        gm.Reduction("norm", op="L2", gradient="xW"),
    ]
    with graphmill.Client(f"http://{server.address}") as remote:
        result = remote.evaluate(
            "affine",
            {"xW": np.float32([[0, 2], [4, 0]]), "b": np.float32([1, 1])},
            outputs=["?W"],
            reductions=reductions,
            gradients=gm.Gradients("z", ["xW", "b"]),
        )
    assert (list(result.outputs), list(result.gradients)) == (["xW"], ["b"])
    found = {key: value.tolist() for key, value in result.reductions.items()}
    assert found == {"top": [[3], [5]], "top.indices": [[1], [0]], "mean": 4, "norm": 2}


def test_the_inference_protocol(client):
    inputs = [
        {"name": "xW", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
        {"name": "b", "datatype": "FP32", "shape": [2], "data": [10, 20]},
    ]
    reply = client.post("/v2/models/affine/infer", json={"inputs": inputs, "outputs": [{"name": "z*"}, {"name": "?W"}]})
    assert {each["name"]: each["data"] for each in reply.json()["outputs"]} == {"z": [11, 22], "xW": [1, 2]}


@pytest.mark.parametrize(
    ("model", "asked", "detail"),
    [
        ("running_sum", {"inputs": {"x": [[[1, 2]]], "before": [[[1, 2]]]}}, "inside a recurrence"),
        ("affine", {"inputs": {"x": X, "b": [1]}}, "'b': Expected shape [2], but got [1]"),
        ("affine", {"inputs": {"x": X}, "reductions": [{"name": "r", "op": "Sum"}]}, "either 'of' or 'gradient'"),
        ("affine", {"inputs": {"x": X}, "outputs": ["q*"]}, "No variable matches"),
    ],
)
def test_refusals(client, model, asked, detail):
    reply = evaluate(client, model, **asked)
    assert reply.status_code == 422 and detail in reply.json()["detail"]


def test_reductions_of_a_data_set(client):
    asked = {"reduce": ["best=topk(k=1):z@batch", "n=L2(mask=xW):z"]}
    reply = client.post("/v1/models/affine/evaluate-data", params=asked, content="|x 0 0 0\n|x 2.5 4.5 0\n")
    found = {key: tensor["data"] for key, tensor in reply.json()["reductions"].items()}
    assert found == {"best": [3, 4], "best.indices": [1, 1], "n": [5]}
    assert decode_reduction("Mean(mask=m):z@1") == gm.Reduction("Mean(mask=m):z@1", "z", "Mean", (1,), mask="m")
    with pytest.raises(gm.InputError, match="k=N or mask=NODE"):
        decode_reduction("TopK(k=five)")
