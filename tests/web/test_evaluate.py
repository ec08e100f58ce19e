"""Evaluating under /v1."""

import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graphs import (
    AFFINE,
    DROPOUT,
    SEQUENCE,
    X,
    Z,
    embedding,
    evaluate,
    graph,
    node,
    npy,
    problem,
    scaled,
    upload,
    values,
)
from servers import start_server

AFFINE_URL = "/v1/models/affine/evaluate"
NPZ = {"accept": "application/x-npz"}
RAGGED = [[[1, 1], [2, 2], [3, 3]], [[5, 0]]]


def read_npz(reply):
    assert reply.headers["content-type"] == "application/x-npz", reply.text
    return {key: array.tolist() for key, array in np.load(io.BytesIO(reply.content), allow_pickle=False).items()}


def test_a_stored_model_and_an_inline_graph_give_the_same_reply(client):
    z = {"dtype": "float32", "shape": [2, 2], "data": [4.5, 4.5, 10.5, 10.5]}
    for model in ("affine", AFFINE, AFFINE):
        assert evaluate(client, model, inputs={"x": X}) == {"outputs": {"z": z}, "reductions": {}, "gradients": {}}


@pytest.mark.parametrize(
    "x",
    [{"shape": [2.0, 3], "data": [1, 2, 3, 4, 5, 6]}, {"dtype": "float32", "shape": [2, 3], "data": X}, {"data": X}],
)
def test_tensor_objects(client, x):
    assert values(evaluate(client, "affine", inputs={"x": x})["outputs"]["z"]) == Z


def test_any_node_is_an_output_and_needs_only_its_own_inputs(client):
    assert values(evaluate(client, "affine", outputs=["b"])["outputs"]["b"]) == [0.5, -0.5]
    assert values(evaluate(client, "affine", inputs={"x": X}, outputs=["xW"])["outputs"]["xW"]) == [[4, 5], [10, 11]]


def test_reductions_and_gradients(client):
    reductions = [
        {"name": "total", "of": "z", "op": "Sum"},
        {"name": "best", "of": "xW", "op": "Argmax", "axis": -1.0},
        {"name": "any", "of": "z", "op": "Any", "axis": ["batch", 0]},
        {"name": "most", "of": "z", "op": "Max", "axis": 0, "keepDimensions": True},
    ]
    gradients = {"of": "z", "wrt": ["W", "x"], "weights": [[1, 0], [0, 2]]}
    reply = evaluate(client, "affine", inputs={"x": X}, outputs=[], reductions=reductions, gradients=gradients)
    assert reply["outputs"] == {}
    assert {name: (tensor["dtype"], values(tensor)) for name, tensor in reply["reductions"].items()} == {
        "total": ("float32", 30),
        "best": ("int64", [1, 1]),
        "any": ("bool", True),
        "most": ("float32", [[4.5], [10.5]]),
    }
    assert values(reply["gradients"]["W"]) == [[1, 8], [2, 10], [3, 12]]
    assert values(reply["gradients"]["x"]) == [[1, 0, 1], [0, 2, 2]]


def test_non_finite_values_are_strings(client):
    reply = evaluate(client, scaled(1, [4]), inputs={"x": [["NaN", "Infinity", "-Infinity", 1]]})
    assert reply["outputs"]["y"]["data"] == ["NaN", "Infinity", "-Infinity", 1]


@pytest.mark.parametrize("x", [RAGGED, {"shape": [4, 2], "data": [1, 1, 2, 2, 3, 3, 5, 0], "lengths": [3, 1]}])
def test_sequences(client, x):
    expected = {"dtype": "float32", "shape": [4, 2], "data": [1, 1, 3, 3, 6, 6, 5, 0], "lengths": [3, 1]}
    assert evaluate(client, "running_sum", inputs={"x": x})["outputs"]["sum"] == expected


def test_sequences_of_one_length_and_empty_ones(client):
    same = evaluate(client, "running_sum", inputs={"x": [[[1, 1], [2, 2]], [[3, 3], [4, 4]]]})["outputs"]["sum"]
    assert (same["lengths"], same["data"]) == ([2, 2], [1, 1, 3, 3, 3, 3, 7, 7])
    empty = evaluate(client, "running_sum", inputs={"x": [[], [[1, 2]]]})["outputs"]["sum"]
    assert (empty["lengths"], empty["data"]) == ([0, 1], [1, 2])
    only_empty = evaluate(client, "running_sum", inputs={"x": [[], []]})["outputs"]["sum"]
    assert (only_empty["lengths"], only_empty["shape"]) == ([0, 0], [0, 2])


def test_an_empty_list_is_an_empty_batch(client):
    assert evaluate(client, "affine", inputs={"x": []})["outputs"]["z"]["shape"] == [0, 2]
    none = evaluate(client, "running_sum", inputs={"x": []})["outputs"]["sum"]
    assert none == {"dtype": "float32", "shape": [0, 2], "data": [], "lengths": []}


def test_a_plain_batch_only_where_the_sequence_axis_is_unused(client):
    reply = evaluate(client, scaled(2, dynamicAxes=SEQUENCE), inputs={"x": [[1], [2]]})
    assert reply["outputs"]["y"] == {"dtype": "float32", "shape": [2, 1], "data": [2, 4]}
    wrong = {"graph": scaled(2, dynamicAxes=SEQUENCE), "inputs": {"x": [[1, 2]]}}
    assert "or [batch, 1] if no op acts along" in problem(client.post("/v1/evaluate", json=wrong), 422)
    assert "'x'" in problem(client.post("/v1/models/running_sum/evaluate", json={"inputs": {"x": [[1, 2]]}}), 422)


def test_a_stream_continues_from_the_state_in_a_reply(client):
    first = evaluate(client, "running_sum", inputs={"x": [[[1, 1], [2, 2]]]}, state={"recurrent": {}})
    second = evaluate(client, "running_sum", inputs={"x": [[[3, 4]]]}, state=first["state"])
    assert second["outputs"]["sum"]["data"] == [6, 7]

    ((key, tensor),) = second["state"]["recurrent"].items()
    parts = {"inputs/x": npy(np.ones((1, 1, 2), "f4")), f"state/recurrent/{key}": npy(np.float32(values(tensor)))}
    third = read_npz(client.post("/v1/models/running_sum/evaluate", files=parts, headers=NPZ))
    assert third["outputs/sum"] == third[f"state/recurrent/{key}"] == [[7, 8]]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ({"indices": [1, 4]}, [[1, 10], [4, 40]]),
        ({"indices": [[1, 2], [], 3], "values": [[2, 0.5], [], -1]}, [[3, 30], [0, 0], [-3, -30]]),
        ([[0, 0, 1, 0, 0]], [[2, 20]]),
    ],
)
def test_sparse(client, x, y):
    assert values(evaluate(client, embedding(["batch"]), inputs={"x": x})["outputs"]["y"]) == y


def test_sparse_sequences_in_json_and_in_binary(client):
    y = evaluate(client, embedding(SEQUENCE), inputs={"x": {"indices": [1, 2, 4], "lengths": [2, 1]}})["outputs"]["y"]
    assert (values(y), y["lengths"]) == ([[1, 10], [2, 20], [4, 40]], [2, 1])
    parts = {"graph": json.dumps(embedding(SEQUENCE)), "indices/x": npy([1, 2, 4]), "lengths/x": npy([2, 1])}
    assert client.post("/v1/evaluate", files=parts).json()["outputs"]["y"] == y


def test_binary_in_and_out(client):
    request = {"reductions": [{"name": "total", "of": "sum", "op": "Sum"}], "gradients": {"of": "sum", "wrt": ["x"]}}
    parts = {"request": json.dumps(request), "inputs/x": npy(np.ones((3, 2), "f4")), "lengths/x": npy([2, 1])}
    assert read_npz(client.post("/v1/models/running_sum/evaluate", files=parts, headers=NPZ)) == {
        "outputs/sum": [[1, 1], [2, 2], [1, 1]],
        "lengths/outputs/sum": [2, 1],
        "reductions/total": 8,
        "gradients/x": [[2, 2], [1, 1], [1, 1]],
        "lengths/gradients/x": [2, 1],
    }


@pytest.mark.parametrize("name", ["a\0b", "é" * 40_000], ids=["NUL", "long"])
def test_a_name_that_a_zip_cannot_hold(client, name):
    request = {"inputs": {"x": X}, "reductions": [{"name": name, "of": "z", "op": "Sum"}]}
    assert "Ask for JSON" in problem(client.post(AFFINE_URL, json=request, headers=NPZ), 422)
    assert list(evaluate(client, "affine", **request)["reductions"]) == [name]


def test_large_values_in_both_forms(client):
    x = np.random.default_rng(0).random((300, 1000), np.float32)
    upload(client, "wide", scaled(2, [1000]))
    assert (np.float32(values(evaluate(client, "wide", inputs={"x": x.tolist()})["outputs"]["y"])) == 2 * x).all()
    reply = client.post("/v1/models/wide/evaluate", files={"inputs/x": npy(x)}, headers=NPZ)
    assert read_npz(reply) == {"outputs/y": (2 * x).tolist()}


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("*/*", "json"),
        ("application/json, application/x-npz", "json"),
        ("application/json;q=0.5, application/x-npz", "x-npz"),
        ("application/x-npz;q=0", "json"),
    ],
)
def test_accept(client, accept, kind):
    reply = client.post(AFFINE_URL, json={"inputs": {"x": X}}, headers={"accept": accept})
    assert reply.headers["content-type"] == f"application/{kind}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_json_as_windows_and_curl_send_it(client, encoding, content_type):
    body = json.dumps({"graph": AFFINE, "inputs": {"x": X}}, indent=1).replace("\n", "\r\n").encode(encoding)
    assert (
        values(client.post("/v1/evaluate", content=body, headers={"content-type": content_type}).json()["outputs"]["z"])
        == Z
    )


def test_compression_both_ways(client):
    body = gzip.compress(b'{"inputs": ') + gzip.compress(json.dumps({"x": X}).encode() + b"}")
    reply = client.post(AFFINE_URL, content=body, headers={"content-encoding": "gzip", "accept-encoding": "gzip"})
    assert (reply.headers["content-encoding"], values(reply.json()["outputs"]["z"])) == ("gzip", Z)
    assert "cut short" in problem(client.post(AFFINE_URL, content=body[:-5], headers={"content-encoding": "gzip"}), 400)
    assert "gzip or deflate" in problem(client.post(AFFINE_URL, content=body, headers={"content-encoding": "br"}), 415)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "'x'"),
        ({"inputs": {"x": [[1, 2]]}}, "[batch, 3], but got [1, 2]"),
        ({"inputs": {"x": [[1, 2, 3], [4, 5]]}}, "'x': The nesting is ragged: [0] has 3 items, but [1] has 2 items."),
        ({"inputs": {"x": [[1, 2, 1e39]]}}, "whose largest is 3.402823e+38, but got 1e+39"),
        ({"inputs": {"x": {"shape": [2, 3], "data": [1]}}}, "needs 6 values, but has 1"),
        ({"inputs": {"x": {"shape": [3, 2], "data": X}}}, "nested as [2, 3]"),
        ({"inputs": {"x": {"shape": [0, 10**18, 10**18], "data": []}}}, "too large"),
        ({"inputs": {"x": {"shap": [2, 3], "data": X}}}, "Did you mean 'shape'?"),
        ({"inputs": {"x": {"indices": [3]}}}, "from 0 to 2, but got 3"),
        ({"inputs": {"x": {"data": X, "lengths": [1, 2]}}}, "2 steps on axis 0, but its lengths add up to 3"),
        ({"inputs": {"X": X}}, "Did you mean 'x'?"),
        ({"inputs": {"x": X}, "outputs": ["xw"]}, "Did you mean 'xW'?"),
        ({"inputs": {"x": X}, "outputs": "z"}, "outputs should be a valid list, but is 'z'"),
        ({"input": {"x": X}}, "Did you mean 'inputs'?"),
        ({"inputs": {"x": X}, "options": {"trainng": True}}, "Did you mean 'training'?"),
        ({"inputs": {"x": X}, "options": {"training": "no"}}, "options.training should be a valid boolean"),
        ({"inputs": {"x": X}, "reductions": [{"name": "s", "of": "z"}]}, "reductions[0] needs the key 'op'"),
        ({"inputs": {"x": X}, "reductions": [{"name": "s", "of": "z", "op": "Summ"}]}, "'Sum'"),
        ({"reductions": [{"name": "s", "of": "z", "op": "Sum", "axis": 0.5}]}, "reductions[0].axis should be"),
        ({"inputs": {"x": X}, "device": "cuda:7"}, "no device 'cuda:7'"),
        ({"inputs": {"x": X}, "graph": AFFINE}, "/v1/evaluate"),
        ([1], "should be an object"),
        ({"inputs": [{"name": "x", "data": [1, 2, 3]}]}, "inputs should be an object, but is a list."),
    ],
)
def test_bad_requests_name_the_cause(client, request_, message):
    assert message in problem(client.post(AFFINE_URL, json=request_), 422)


def test_malformed_bodies(client):
    assert "line 2, column 1" in problem(client.post(AFFINE_URL, content='{"inputs":\n}'), 400)
    assert "multipart" in problem(client.post(AFFINE_URL, content=npy(np.zeros(3))), 400)
    problem(client.post(AFFINE_URL, content=r'{"outputs": ["\ud800"]}'), 400)
    assert "Did you mean 'inputs/x'?" in problem(client.post(AFFINE_URL, files={"input/x": npy(X)}), 422)
    assert "twice" in problem(client.post(AFFINE_URL, files={"inputs/x": npy(X), "indices/x": npy([1])}), 422)
    request = json.dumps({"inputs": {"x": X}, "gradients": {"of": "z", "wrt": ["b"], "weights": Z}})
    assert "twice" in problem(client.post(AFFINE_URL, files={"request": request, "weights": npy(Z)}), 422)
    whole = client.build_request("POST", AFFINE_URL, files={"inputs/x": npy(X)})
    cut = client.post(AFFINE_URL, content=whole.read()[:-20], headers={"content-type": whole.headers["content-type"]})
    assert "closing boundary" in problem(cut, 400)


def test_bad_graphs(client):
    assert "'graph'" in problem(client.post("/v1/evaluate", json={}), 422)
    assert "inside a request" in problem(client.post("/v1/evaluate", json=AFFINE), 422)
    assert "Nothing is fetched" in problem(client.post("/v1/evaluate", json={"graph": "examples/affine.json"}), 422)
    mistyped = graph([{"name": "x", "shape": [1]}], node("y", "Tanhh", "x"))
    assert "'Tanh'" in problem(client.post("/v1/evaluate", json={"graph": mistyped}), 422)


def test_unknown_routes_and_methods_are_problems_too(client):
    problem(client.get("/v1/nothing"), 404)
    assert "Did you mean 'affine'?" in problem(client.post("/v1/models/afine/evaluate", json={}), 404)
    for reply, allowed in (
        (client.get("/v1/evaluate"), "POST"),
        (client.post("/v1/models/affine"), "PUT, GET, DELETE"),
    ):
        problem(reply, 405)
        assert reply.headers["allow"] == allowed


def test_random_state_travels_in_the_request_and_never_leaks(client):
    upload(client, "dropout", DROPOUT)
    request = {"inputs": {"x": [[1] * 64]}, "options": {"training": True}}
    first = evaluate(client, "dropout", **request)
    assert set(first["outputs"]["y"]["data"]) == {0, 2}
    assert first["state"] == {"rngOffset": {"y": 64}}
    assert evaluate(client, "dropout", **request) == first
    second = evaluate(client, "dropout", **request, state=first["state"])
    assert second["state"] == {"rngOffset": {"y": 128}}
    assert second["outputs"] != first["outputs"]


def test_assign_changes_only_the_state_in_the_reply(client):
    stored = {"parameters": [{"name": "count", "value": [0]}], "constants": [{"name": "one", "value": [1]}]}
    upload(
        client,
        "counter",
        graph([], node("next", "Plus", "count", "one"), node("y", "Assign", "count", "next"), **stored),
    )
    first = evaluate(client, "counter")
    assert first == evaluate(client, "counter")
    assert first["outputs"]["y"]["data"] == first["state"]["assigned"]["count"]["data"] == [1]
    assert evaluate(client, "counter", state=first["state"])["outputs"]["y"]["data"] == [2]


def test_a_request_overrides_the_server_defaults(tmp_path):
    def drawn(seed):
        weights = {"name": "W", "shape": [4], "init": {"type": "uniform", "range": 1, "seed": seed}}
        return graph([], node("y", "Negate", "W"), parameters=[weights])

    with start_server(tmp_path, training=True, force_constant_random_seed=True) as server:
        client, inputs = server.client, {"x": [[1] * 64]}
        assert set(evaluate(client, DROPOUT, inputs=inputs)["outputs"]["y"]["data"]) == {0, 2}
        assert set(evaluate(client, DROPOUT, inputs=inputs, options={"training": False})["outputs"]["y"]["data"]) == {1}
        assert evaluate(client, drawn(5)) == evaluate(client, drawn(1))
        assert evaluate(client, drawn(5), options={"forceConstantRandomSeed": False}) != evaluate(client, drawn(1))


def test_a_request_names_its_device(tmp_path):
    with start_server(tmp_path, device=["cpu", "numpy"]) as server:
        upload(server.client, "m", AFFINE)
        for device in ("numpy", "cpu"):
            reply = server.client.post("/v1/models/m/evaluate", json={"inputs": {"x": X}, "device": device})
            assert (reply.headers["graphmill-device"], values(reply.json()["outputs"]["z"])) == (device, Z)
        devices = server.client.get("/v1/devices").json()["devices"]
        assert [(each["name"], each["state"], each["models"]) for each in devices] == [
            ("cpu", "ready", ["m/1"]),
            ("numpy", "ready", ["m/1"]),
        ]
        assert all(each["memoryUsed"] > 0 for each in devices)


def test_concurrent_requests_keep_their_own_answers_and_errors(client):
    def ask(number):
        x = [[[number, 1]] * (1 + number % 4)] if number % 5 else [[[1, 2, 3]]]
        reply = client.post("/v1/models/running_sum/evaluate", json={"inputs": {"x": x}})
        return reply.json()["outputs"]["sum"]["data"][-2:] if reply.is_success else reply.status_code

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(ask, range(100)))
    assert answers == [[n * (1 + n % 4), 1 + n % 4] if n % 5 else 422 for n in range(100)]


def test_ops(client):
    ops = {op["name"]: op for op in client.get("/v1/ops").json()["ops"]}
    assert len(ops) >= 98
    assert "outputRank" in [attribute["name"] for attribute in ops["Times"]["attributes"]]
