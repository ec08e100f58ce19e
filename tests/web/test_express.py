"""The express lane gives the replies of the ordinary way, whatever a connection does."""

import http.client
import json
import socket
import time
from contextlib import ExitStack

import pytest

from graphmill.web import protocol
from graphmill.web.express import ExpressLane
from graphmill_engine.pool import inline
from graphs import AFFINE, scaled, upload
from servers import eventually, start_server

KEY = "X-API-Key: user\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("express")
    (folder / "keys").write_text("admin boss\nevaluate user\n")
    with start_server(folder, keys=folder / "keys") as server:
        server.client.headers["x-api-key"] = "boss"
        upload(server.client, "affine", AFFINE)
        yield server


@pytest.fixture
def answered(monkeypatch):
    """The batch size of each request that the lane answers. No machine is too slow for it, and it never pauses."""
    sizes, answer = [], ExpressLane._answer

    def noting(lane, waiting, asked, model, outcome):
        sizes.append(outcome.batch_size)
        answer(lane, waiting, asked, model, outcome)

    monkeypatch.setattr(ExpressLane, "_answer", noting)
    monkeypatch.setattr(ExpressLane, "_pause", lambda lane, path: None)
    monkeypatch.setattr(inline, "TINY_SECONDS", 60)
    monkeypatch.setattr(inline, "PATIENCE_SECONDS", 60)
    return sizes


def infer(x, headers=KEY, model="affine", **more):
    inputs = [{"name": "x", "shape": [1, len(x)], "datatype": "FP32", "data": x}]
    return post(f"/v2/models/{model}/infer", {"inputs": inputs, **more}, headers)


def post(path, document, headers=KEY):
    body = json.dumps(document).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Connection:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status, headers = int(self.file.readline().split()[1]), dict(http.client.parse_headers(self.file))
        del headers["date"]
        return status, headers, self.file.read(int(headers["content-length"]))

    def ask(self, request):
        self.socket.sendall(request)
        return self.reply()


def first_number(reply):
    return json.loads(reply[2])["outputs"][0]["data"][0]


NAMED = KEY + "X-Request-ID: mine\r\n"
EVALUATE = "/v1/models/affine/evaluate"


@pytest.mark.parametrize(
    ("request_", "status", "express"),
    [
        (infer([1, 2, 3], NAMED, id="a"), 200, True),
        (infer([1, 2, 3], NAMED, "affine/versions/1", parameters={"binary_data_output": True}), 200, True),
        (post(EVALUATE, {"inputs": {"x": [[1, 2, 3]]}, "outputs": ["xW"]}, NAMED), 200, True),
        (infer([1, 2, 3], NAMED, outputs=[{"name": "z.lengths"}]), 400, True),
        (infer([1, 2], NAMED), 400, False),
        (infer([1, 2, 3], "X-Request-ID: mine\r\n"), 401, False),
        (infer([1, 2, 3], NAMED + "Origin: http://elsewhere.test\r\n"), 403, False),
        (infer([1, 2, 3], NAMED, "absent"), 404, False),
        (infer([1, 2, 3], NAMED, parameters={"timeout": 1}), 408, False),
        (infer([1, 2, 3], NAMED, parameters={"device": "other"}), 400, False),
        (infer([1, 2, 3], NAMED + "Accept-Encoding: deflate\r\n"), 200, False),
        (post(EVALUATE + "?version=9", {"inputs": {"x": [[1, 2, 3]]}}, NAMED), 404, False),
    ],
)
def test_both_ways_give_the_same_reply(server, answered, monkeypatch, request_, status, express):
    with Connection(server) as connection:
        with monkeypatch.context() as closed:
            closed.setattr(ExpressLane, "head_of", lambda lane, data: None)
            ordinary = connection.ask(request_)
        assert connection.ask(request_) == ordinary
    assert (ordinary[0], bool(answered)) == (status, express)


@pytest.mark.parametrize("patience", [60, 0])
def test_requests_in_pieces_and_in_a_pipeline(server, answered, monkeypatch, patience):
    monkeypatch.setattr(protocol, "_REST_SECONDS", patience)
    with Connection(server) as connection:
        connection.ask(infer([0, 0, 0]))
        pair = infer([1, 0, 0]) + infer([2, 0, 0])
        for cut in range(0, len(pair), 13):
            connection.socket.sendall(pair[:cut])
            time.sleep(0.002)
            connection.socket.sendall(pair[cut:])
            assert [first_number(connection.reply()) for _ in range(2)] == [1.5, 2.5]


def test_a_body_that_looks_like_a_request_is_only_a_body(server, answered):
    inner = infer([1, 0, 0])
    with Connection(server) as connection:
        connection.ask(inner)
        # It is refused before its body arrives.
        head = f"POST /v1/evaluate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(inner)}\r\n\r\n"
        assert connection.ask(head.encode())[0] == 401
        connection.socket.sendall(inner)
        time.sleep(0.02)
        assert first_number(connection.ask(infer([2, 0, 0]))) == 2.5


def test_neighbours_share_a_run_are_counted_and_keep_their_errors(server, answered):
    upload(server.client, "shared", AFFINE)
    rounds = []
    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(server)) for _ in range(8)]

        def burst(bad=None):
            for index, connection in enumerate(connections):
                connection.socket.sendall(infer([index, 0, 0] if index != bad else [1], model="shared"))
            replies = [connection.reply() for connection in connections]
            assert [reply[0] == 400 or first_number(reply) for reply in replies] == [
                index == bad or index + 0.5 for index in range(8)
            ]
            rounds.append(bad)
            return max(answered, default=0) > 1

        eventually(burst)
        burst(bad=3)
    (counts,) = server.client.get("/v2/models/shared/stats").json()["model_stats"]
    assert (counts["inference_count"], counts["inference_stats"]["fail"]["count"]) == (8 * len(rounds) - 1, 1)
    assert counts["execution_count"] < counts["inference_count"]


def test_the_next_request_sees_a_new_version_and_an_unload(server, answered):
    request = infer([1], model="changing")
    with Connection(server) as connection:
        for factor in (2, 3):
            upload(server.client, "changing", scaled(factor))
            assert [first_number(connection.ask(request)) for _ in range(2)] == [factor] * 2
        assert len(answered) >= 2
        server.client.post("/v2/repository/models/changing/unload")
        assert connection.ask(request)[0] == 400


def test_a_connection_that_falls_idle_is_closed(server, answered, monkeypatch):
    with Connection(server) as connection:
        connection.ask(infer([1, 0, 0]))
    monkeypatch.setattr(protocol.HttpProtocol, "timeout_keep_alive", property(lambda _: 0.05, lambda *_: None), False)
    with Connection(server) as connection:
        assert first_number(connection.ask(infer([1, 0, 0]))) == 1.5 and answered
        assert connection.file.read() == b""
