"""Limits, deadlines, disconnects, overload and draining."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphs import AFFINE, X, evaluate, graph, node, problem, slow, steps, upload
from servers import eventually, spawn_server, start_server

# Minutes of work, were it left to finish.
ENDLESS = {"inputs": steps(100_000)}


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    limits = {"max_nodes": 10, "max_rank": 4, "max_nesting": 8, "max_request_memory": "1MiB", "timeout": 0.5}
    with start_server(
        tmp_path_factory.mktemp("tight"), max_body_size="64KiB", max_upload_size="128KiB", **limits
    ) as server:
        yield server


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("busy"), max_queue=2, max_batch=1, max_buffered_size="8MiB") as server:
        upload(server.client, "slow", slow(2048))
        yield server


def device(server):
    return server.client.get("/v1/devices").json()["devices"][0]


def load(server):
    status = device(server)
    return status["running"] + status["queued"]


def send(server, body, declared=None, path="/v1/models/slow/evaluate"):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_bodies_are_limited_however_they_come(tight):
    body = json.dumps({"graph": AFFINE, "inputs": {"x": X}}).encode()
    assert tight.client.post("/v1/evaluate", content=body.ljust(65536)).status_code == 200
    for options in (
        {"content": body.ljust(65537)},
        {"content": iter([body, b" " * 65536])},
        {"content": gzip.compress(body.ljust(20 << 20)), "headers": {"content-encoding": "gzip"}},
    ):
        assert "--max-body-size (GRAPHMILL_MAX_BODY_SIZE)" in problem(tight.client.post("/v1/evaluate", **options), 413)
    model = json.dumps(AFFINE).encode()
    assert tight.client.put("/v1/models/m", content=model.ljust(128 << 10)).status_code == 201
    assert "--max-upload-size" in problem(
        tight.client.put("/v1/models/m", content=iter([model, b" " * (128 << 10)])), 413
    )


def test_a_declared_size_is_refused_before_the_body_comes(tight):
    with send(tight, b"", declared=10**12, path="/v1/evaluate") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_never_comes_times_out(tight):
    with send(tight, b"{", declared=100, path="/v1/evaluate") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def chain(length):
    nodes = [node(f"n{index + 1}", "Negate", f"n{index}") for index in range(length)]
    return graph([{"name": "n0", "shape": [1]}], *nodes)


OUTER_SUM = graph([{"name": "a", "shape": [2000, 1]}, {"name": "b", "shape": [1, 2000]}], node("y", "Plus", "a", "b"))


@pytest.mark.parametrize(
    ("request_", "setting"),
    [
        ({"graph": chain(11)}, "--max-nodes"),
        ({"graph": graph([{"name": "x", "shape": [1] * 5}], node("y", "Negate", "x"))}, "--max-rank"),
        ({"graph": AFFINE, "inputs": {"x": [[[[[[[1]]]]]]]}}, "--max-nesting"),
        ({"graph": OUTER_SUM, "inputs": {"a": [[[1]] * 2000], "b": [[[1] * 2000]]}}, "--max-request-memory"),
        ({"graph": OUTER_SUM, "inputs": {"a": [[]] * 15_000}}, "Parsing the JSON would take"),
        ({"graph": slow(400), "outputs": ["H"]}, "Ask for binary"),
        ({"graph": slow(100_000)}, "--max-request-memory"),
    ],
)
def test_a_limit_names_its_setting(tight, request_, setting):
    assert setting in problem(tight.client.post("/v1/evaluate", json=request_), 413)


def test_compile_time_is_limited(tmp_path):
    with start_server(tmp_path, max_compile_seconds=1e-9) as server:
        assert "--max-compile-seconds" in problem(server.client.put("/v1/models/m", json=chain(2000)), 413)
        assert server.client.get("/v1/models").json() == {"models": []}


@pytest.mark.slow
def test_the_longest_chain(client):
    upload(client, "chain", chain(100_000), timeout=170)
    assert evaluate(client, "chain", inputs={"n0": [[3]]})["outputs"]["n100000"]["data"] == [3]
    client.delete("/v1/models/chain")


def test_a_deadline_stops_running_work(busy):
    assert "deadline" in problem(busy.client.post("/v1/models/slow/evaluate", json=ENDLESS | {"timeout": 0.2}), 408)
    eventually(lambda: load(busy) == 0, 10)


def test_a_full_queue_refuses_and_disconnects_empty_it(busy):
    capacity = device(busy)["workers"] + 2
    body = json.dumps(ENDLESS).encode()
    connections = [send(busy, body) for _ in range(capacity)]
    eventually(lambda: load(busy) == capacity)
    refused = busy.client.post("/v1/models/slow/evaluate", content=body)
    assert "--max-queue" in problem(refused, 429)
    assert refused.headers["retry-after"] == "1"
    assert busy.client.get("/v2/health/ready").status_code == 200
    for connection in connections:
        connection.close()
    eventually(lambda: load(busy) == 0, 10)
    evaluate(busy.client, "slow", inputs=steps(2))


def test_buffered_bodies_are_bounded(busy):
    body = json.dumps({"inputs": steps(1)}).encode().ljust(5 << 20)

    def refused_beside_another():
        # If the two overlap, the one that is held may be refused instead. So each attempt holds a new one.
        with send(busy, body, declared=6 << 20):
            return busy.client.post("/v1/models/slow/evaluate", content=body).status_code == 429

    eventually(refused_beside_another)
    eventually(lambda: busy.client.post("/v1/models/slow/evaluate", content=body).status_code == 200)


def test_sigterm_drains(tmp_path):
    with spawn_server(tmp_path) as server, ThreadPoolExecutor(1) as threads:
        upload(server.client, "slow", slow())
        reply = threads.submit(evaluate, server.client, "slow", inputs=steps(4000))
        eventually(lambda: device(server)["running"])
        server.process.terminate()
        assert reply.result()["outputs"]["y"]["data"][0] > 0
        assert server.process.wait(30) == 0
    assert not list(tmp_path.glob("graphmill-*"))
