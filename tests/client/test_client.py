"""graphmill.Client and AsyncClient, against a real server and against one that fails to order."""

import asyncio
import inspect
import json
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphmill
import graphmill_engine as gm
from graphmill.client import retries, sessions
from graphs import DROPOUT
from servers import EXAMPLES, start_server

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
Z = [[4.5, 4.5], [10.5, 10.5]]


@pytest.fixture(scope="module")
def api(server):
    with graphmill.Client(server.url) as client:
        yield client


def one_op(op, name="x", **input):
    nodes = [{"name": "y", "op": op, "inputs": [name]}]
    return {"version": 1, "inputs": [{"name": name, "shape": [3], **input}], "nodes": nodes, "outputs": ["y"]}


@pytest.mark.parametrize("x", [X, X.tolist(), np.asfortranarray(X, float), X.astype(ml_dtypes.bfloat16), X.astype(int)])
def test_values_reductions_and_gradients(api, x):
    result = api.evaluate(
        "affine",
        {"x": x},
        reductions=[gm.Reduction("rows", "z", "Sum", (0,), keep_dimensions=True)],
        gradients=gm.Gradients("z", ["b"], weights=np.array([[1, 2], [3, 4]], np.float32)),
        options={"forceDeterministicAlgorithms": True},
    )
    assert_array_equal(result.outputs["z"], np.array(Z, np.float32), strict=True)
    assert_array_equal(result.reductions["rows"], [[9], [21]])
    assert_array_equal(result.gradients["b"], [4, 6])


def test_sequences_and_their_state(api):
    steps = [np.ones((2, 2), np.float32), np.full((1, 2), 5, np.float32)]
    first = api.evaluate("running_sum", {"x": steps}, state={"recurrent": {}})
    second = api.evaluate("running_sum", {"x": gm.Sequences(np.concatenate(steps), [2, 1])}, state=first.state)
    assert [each.tolist() for each in second.outputs["sum"]] == [[[3, 3], [4, 4]], [[10, 10]]]
    slopes = api.evaluate("running_sum", {"x": steps}, gradients=gm.Gradients("sum", ["x"], weights=steps)).gradients
    assert [each.tolist() for each in slopes["x"]] == [[[2, 2], [1, 1]], [[5, 5]]]
    with pytest.raises(gm.InputError, match="one shape"):
        api.evaluate("running_sum", {"x": [np.ones((1, 2)), np.ones((1, 3))]})


def test_a_random_stream_continues(api):
    graph = one_op("Dropout")
    graph["nodes"][0]["attributes"] = {"dropoutRate": 0.5}
    asked = {"graph": graph, "inputs": {"x": np.ones((20, 3))}, "options": {"training": True}}
    first = api.evaluate_graph(**asked)
    second = api.evaluate_graph(**asked, state=first.state)
    assert second.state["rngOffset"]["y"] > first.state["rngOffset"]["y"]
    assert (first.outputs["y"] != second.outputs["y"]).any()


def test_sparse_sequences(api):
    graph = one_op("Negate", sparse=True, dynamicAxes=["batch", "sequence"])
    result = api.evaluate_graph(graph, {"x": [gm.Sparse.one_hot([2, 0], 3), gm.Sparse.one_hot([1], 3)]})
    assert [each.tolist() for each in result.outputs["y"]] == [[[0, 0, -1], [-1, 0, 0]], [[0, -1, 0]]]


@pytest.mark.parametrize("name", ['a "b"', "a/b;c", "größe", "back\\slash"])
@pytest.mark.parametrize("form", [list, np.array])
def test_odd_names_and_numbers(api, name, form):
    result = api.evaluate_graph(one_op("Negate", name), {name: form([[np.nan, np.inf, 1]])}, outputs=["y", name])
    assert_array_equal(result.outputs["y"], [[np.nan, -np.inf, -1]])
    assert name in result.outputs


def test_the_store(api):
    path = EXAMPLES / "affine.json"
    for version, model in enumerate([path, str(path), path.read_bytes(), one_op("Negate")], 1):
        assert api.upload("client.1", model)["version"] == version
    assert_array_equal(api.evaluate("client.1", {"x": X}, version=2).outputs["z"], Z)
    api.delete("client.1", version=4)
    assert [node["name"] for node in api.describe("client.1", nodes=True)["nodes"]] == ["xW", "z"]
    api.delete("client.1")
    assert "client.1" not in [model["name"] for model in api.models()]
    assert api.devices()[0]["state"] == "ready"


def test_errors(api):
    with pytest.raises(graphmill.RequestError, match=r"Input 'x'.*\[1, 2\]") as caught:
        api.evaluate("affine", {"x": np.ones((1, 2))})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.code, bool(error.request_id)) == (422, "input", True)
    with pytest.raises(graphmill.NotFoundError):
        api.describe("absent")
    for name in ("affine?version=1", "affine#", "x/../affine", "..", ""):
        with pytest.raises((graphmill.NotFoundError, graphmill.RequestError)):
            api.describe(name)
    with pytest.raises(TypeError, match="'output'"):
        api.evaluate("affine", {"x": X}, output=["z"])
    with pytest.raises(gm.InputError, match="'inputs/x'"):
        api.evaluate("affine", {"x": np.array([[None]])})


@pytest.mark.parametrize("options", [{"training": True}, gm.Options(training=True)])
def test_options(api, options):
    assert set(api.evaluate_graph(DROPOUT, {"x": np.ones((1, 64))}, options=options).outputs["y"][0]) == {0, 2}


def test_reductions_and_gradients_as_json(api):
    reductions, gradients = [{"name": "total", "of": "z", "op": "Sum"}], {"of": "z", "wrt": ["b"], "weights": X[:, :2]}
    result = api.evaluate("affine", {"x": X}, reductions=reductions, gradients=gradients)
    assert (result.reductions["total"], result.gradients["b"].tolist()) == (30, [5, 7])
    assert "weights" in gradients


def test_scipy_matrices(api):
    matrix = pytest.importorskip("scipy.sparse").coo_matrix
    assert_array_equal(api.evaluate("affine", {"x": matrix(X)}).outputs["z"], Z)
    sums = api.evaluate("running_sum", {"x": [matrix([[1, 0], [0, 2]]), matrix([[3, 0]])]}).outputs["sum"]
    assert [each.tolist() for each in sums] == [[[1, 0], [1, 2]], [[3, 0]]]


def test_arguments_of_the_wrong_type(api):
    with pytest.raises(TypeError, match="from names to values"):
        api.evaluate("affine", X)
    with pytest.raises(TypeError, match="Save it"):
        api.upload("graph", gm.load(EXAMPLES / "affine.json"))


def test_keys(tmp_path):
    (tmp_path / "keys").write_text("evaluate reader-key\n")
    with start_server(tmp_path, keys=tmp_path / "keys") as server:
        with graphmill.Client(server.url, key="reader-key\n") as client:
            assert client.models() == []
            with pytest.raises(graphmill.AccessError, match="admin"):
                client.upload("model", EXAMPLES / "affine.json")
        with graphmill.Client(server.url) as client, pytest.raises(graphmill.AccessError):
            client.models()


def test_the_async_client(server):
    async def use():
        async with graphmill.AsyncClient(server.url) as client:
            await client.upload("async", EXAMPLES / "affine.json")
            results = await asyncio.gather(*(client.evaluate("async", {"x": X * scale}) for scale in range(8)))
            await client.delete("async")
            with pytest.raises(graphmill.NotFoundError):
                await client.describe("async")
            return [result.outputs["z"][0, 0] for result in results]

    assert asyncio.run(use()) == [4 * scale + 0.5 for scale in range(8)]


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name: inspect.signature(each) for name, each in vars(kind).items() if not name.startswith("_")}

    assert methods(graphmill.Client) == methods(graphmill.AsyncClient)
    assert inspect.signature(graphmill.Client) == inspect.signature(graphmill.AsyncClient)


@contextmanager
def scripted(*replies):
    """A server that gives these (status, headers) in turn, or hangs up for None. It notes the bodies that it gets."""
    pending, bodies = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
            if reply := pending.pop(0):
                self.send_response_only(reply[0])
                for header in reply[1].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps({"models": []}).encode())

        do_PUT = do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with graphmill.Client(f"http://127.0.0.1:{server.server_port}", retries=2) as client:
                yield client, bodies
        finally:
            server.shutdown()


def test_a_reply_from_something_else():
    with scripted((200, {}), (200, {})) as (client, _):
        for call in client.devices, lambda: client.evaluate("affine", {"x": X}):
            with pytest.raises(graphmill.ServiceError, match="not a graphmill server's"):
                call()


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(sessions, "time", SimpleNamespace(sleep=asked.append))
    monkeypatch.setattr(retries, "time", SimpleNamespace(time=lambda: 1000))
    return asked


def test_retry_after_is_honoured_and_the_file_is_sent_again(waits):
    path = EXAMPLES / "affine.json"
    refusals = (429, {"retry-after": "3"}), (503, {"retry-after": formatdate(1020, usegmt=True)})
    with scripted(*refusals, (201, {})) as (client, bodies):
        client.upload("model", path)
    assert bodies == [path.read_bytes()] * 3
    assert 3 <= waits[0] < 4 and 20 <= waits[1] <= 25


@pytest.mark.parametrize(
    ("reply", "error", "attempts"),
    [
        ((429, {"retry-after": "soon"}), graphmill.BusyError, 3),
        ((503, {"retry-after": "3600"}), graphmill.BusyError, 1),
        ((408, {}), graphmill.DeadlineError, 1),
        ((500, {}), graphmill.ServiceError, 1),
        (None, graphmill.UnreachableError, 3),
    ],
)
def test_when_it_gives_up(waits, reply, error, attempts):
    with scripted(*[reply] * 3) as (client, bodies), pytest.raises(error):
        client.models()
    assert len(bodies) == attempts


def test_an_upload_that_may_have_happened_is_not_repeated(waits):
    with scripted(None, (201, {})) as (client, bodies), pytest.raises(graphmill.UnreachableError):
        client.upload("model", b"model")
    assert len(bodies) == 1


def test_no_server(waits):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with graphmill.Client(url) as client, pytest.raises(graphmill.UnreachableError, match=r"127\.0\.0\.1"):
            client.models()
    assert len(waits) == 4


def test_the_client_does_not_import_the_server():
    code = "import sys; from graphmill import Client; print(*{'fastapi', 'starlette', 'uvicorn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
