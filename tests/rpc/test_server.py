"""gRPC under the server's settings: limits, deadlines, priorities, keys, TLS, workers and draining."""

import queue
import socket
import threading

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.http as triton_http
import trustme

import graphmill_engine as gm
from graphmill.settings import Settings
from graphmill.web.server import with_grpc_port
from graphs import X, Z, slow, upload
from grpc_peers import NOT_SERVING, SERVING, check_health, connect, refused, steps, streaming, tensor
from servers import EXAMPLES, eventually, spawn_server, start_server

AFFINE = EXAMPLES / "affine.json"
ENDLESS = steps(100_000)  # Minutes of work, were it left to finish.


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    settings = {"max_body_size": "1MiB", "max_queue": 4, "max_batch": 1, "threads": 1}
    with start_server(tmp_path_factory.mktemp("tight"), files=[AFFINE], grpc_port=0, **settings) as server:
        upload(server.client, "slow", slow(2048))
        yield server


def device(server):
    return server.client.get("/v1/devices").json()["devices"][0]


def load(server):
    status = device(server)
    return status["running"] + status["queued"]


def occupy(server, peer, waiting=0):
    """Keep every worker busy until the calls are cancelled."""
    count = device(server)["workers"] + waiting
    calls = [peer.async_infer("slow", ENDLESS, lambda result, error: None) for _ in range(count)]
    eventually(lambda: load(server) == count)
    return calls


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_message_past_the_limit(tight, compression):
    with connect(tight) as peer:
        with refused("RESOURCE_EXHAUSTED", "--max-body-size"):
            peer.infer("affine", [tensor("x", np.zeros((100_000, 3)))], compression_algorithm=compression)
        with refused("RESOURCE_EXHAUSTED", "(?i)larger than max|too large"):
            peer.infer("affine", [tensor("x", np.zeros((6_000_000, 3)))], compression_algorithm=compression)
        with streaming(peer) as reply:
            for rows in (100_000, 80_000):
                peer.async_stream_infer("affine", [tensor("x", np.zeros((rows, 3)))])
            assert "--max-body-size" in reply().message()
            assert reply().as_numpy("z").shape == (80_000, 2)


@pytest.mark.parametrize("deadline", [{"client_timeout": 0.2}, {"timeout": 200_000}])
def test_a_deadline_stops_running_work(tight, deadline):
    with connect(tight) as peer:
        with refused("DEADLINE_EXCEEDED"):
            peer.infer("slow", ENDLESS, **deadline)
        eventually(lambda: load(tight) == 0, 10)


def test_a_message_that_never_comes_times_out(tmp_path):
    done = threading.Event()
    with start_server(tmp_path, grpc_port=0, timeout=0.1) as server, grpc.insecure_channel(server.grpc_address) as to:
        with refused("DEADLINE_EXCEEDED", "--timeout"):
            to.stream_unary("/inference.GRPCInferenceService/ModelInfer")(iter(done.wait, True))
        done.set()


def test_a_full_queue_refuses_and_cancelling_empties_it(tight):
    with connect(tight) as peer:
        calls = occupy(tight, peer, waiting=3)
        with streaming(peer):
            peer.async_stream_infer("slow", ENDLESS)
            eventually(lambda: device(tight)["queued"] == 4)
            with refused("UNAVAILABLE", "--max-queue"):
                peer.infer("slow", ENDLESS)
        for call in calls:
            call.cancel()
        eventually(lambda: load(tight) == 0, 10)


def test_an_urgent_request_overtakes_over_either_transport(tight):
    """The two that came first never end, so the others are answered only if they go ahead of them."""
    answers = queue.Queue()

    def over_http():
        inputs = [triton_http.InferInput("x", [300, 1], "FP32"), triton_http.InferInput("x.lengths", [1], "INT64")]
        for each, array in zip(inputs, (np.ones((300, 1), np.float32), np.array([300])), strict=True):
            each.set_data_from_numpy(array)
        with triton_http.InferenceServerClient(tight.address) as other:
            answers.put(("http", other.infer("slow", inputs, priority=1).as_numpy("y") > 0))

    with connect(tight) as peer:
        calls = occupy(tight, peer, waiting=1)
        calls.append(peer.async_infer("slow", ENDLESS, lambda result, error: None, priority=3))
        peer.async_infer("slow", steps(300), lambda result, error: answers.put(("grpc", error)), priority=2)
        threading.Thread(target=over_http).start()
        eventually(lambda: device(tight)["queued"] == 4)
        try:
            calls[0].cancel()
            assert [answers.get(timeout=60) for _ in range(2)] == [("http", True), ("grpc", None)]
        finally:
            for call in calls:
                call.cancel()
        eventually(lambda: load(tight) == 0, 10)


def test_keys(tmp_path):
    (tmp_path / "keys").write_text("admin boss\nevaluate user\n")
    user, boss = {"authorization": "Bearer user"}, {"x-api-key": "boss"}
    with start_server(tmp_path, files=[AFFINE], keys=tmp_path / "keys", grpc_port=0) as server, connect(server) as peer:
        assert peer.is_server_ready() and list(check_health(server)) == [SERVING]
        for headers in (None, {"x-api-key": "other"}):
            with refused("UNAUTHENTICATED"):
                peer.infer("affine", [tensor("x", X)], headers=headers)
        with refused("UNAUTHENTICATED"):
            peer.get_model_repository_index()
        with streaming(peer) as reply:
            assert reply().status() == "StatusCode.UNAUTHENTICATED"
        assert peer.infer("affine", [tensor("x", X)], headers=user).as_numpy("z").tolist() == Z
        for change in (peer.unload_model, peer.load_model):
            with refused("PERMISSION_DENIED"):
                change("affine", headers=user)
            change("affine", headers=boss)
        with streaming(peer, headers=user) as reply:
            peer.async_stream_infer("affine", [tensor("x", X)])
            assert reply().as_numpy("z").tolist() == Z
            (tmp_path / "keys").write_text("admin boss\n")
            peer.async_stream_infer("affine", [tensor("x", X)])
            assert "not one of this server's" in reply().message()


def test_tls_with_client_certificates(tmp_path):
    authority, files = trustme.CA(), {name: tmp_path / f"{name}.pem" for name in ("ca", "server", "client")}
    authority.cert_pem.write_to_path(files["ca"])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files["server"])
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(files["client"])
    trusting = {"ssl": True, "root_certificates": files["ca"]}
    with start_server(tmp_path, grpc_port=0, tls_certificate=files["server"], tls_client_ca=files["ca"]) as server:
        with connect(server, **trusting, private_key=files["client"], certificate_chain=files["client"]) as peer:
            assert peer.is_server_live()
        for options in ({}, trusting):
            with connect(server, **options) as peer, refused("UNAVAILABLE"):
                peer.is_server_live()


def test_another_servers_port_is_not_shared(tight):
    taken = Settings(grpc_port=tight.grpc_address.rpartition(":")[2])
    with pytest.raises(gm.InputError, match="Choose another with --grpc-port"), with_grpc_port(taken):
        pass


@pytest.mark.slow
def test_sigterm_drains_calls_and_streams_beside_http(tmp_path):
    answers = queue.Queue()
    with spawn_server(tmp_path, "--grpc-port", 0) as server, connect(server) as peer, streaming(peer) as reply:
        upload(server.client, "slow", slow())
        watch = check_health(server, method="Watch")
        assert next(watch) == SERVING
        # This request keeps HTTP draining for as long as it is open.
        with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
            unfinished.sendall(b"POST /v1/evaluate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
            peer.async_infer("slow", steps(3000), lambda result, error: answers.put(error or result))
            peer.async_stream_infer("slow", steps(3000))
            eventually(lambda: load(server) == 2)
            server.process.terminate()
            assert list(watch) == [NOT_SERVING]
            assert answers.get(timeout=60).as_numpy("y") > 0
            assert reply().as_numpy("y") > 0
            assert "The server is stopping" in reply().message()
            assert server.process.poll() is None
        assert server.process.wait(30) == 0
    lines = [line for line in server.log_lines() if line.get("method") == "gRPC"]
    assert sorted((line["route"].rpartition("/")[2], line["status"], line["model"]) for line in lines) == [
        ("ModelInfer", "OK", "slow"),
        ("ModelStreamInfer", "OK", "slow"),
    ]
    assert {line["level"] for line in server.log_lines()} == {"info"}


@pytest.mark.slow
def test_workers_share_the_port_and_the_metrics(tmp_path):
    with spawn_server(tmp_path, AFFINE, "--grpc-port", 0, "--workers", 2) as server:
        port, workers = int(server.grpc_address.rpartition(":")[2]), psutil.Process(server.process.pid).children()

        def holders(status):
            return {
                worker.pid
                for worker in workers
                for each in worker.net_connections()
                if each.laddr.port == port and each.status == status
            }

        eventually(lambda: len(holders("LISTEN")) == 2)
        peers = [connect(server, channel_args=[("grpc.use_local_subchannel_pool", 1)]) for _ in range(30)]
        for peer in peers:
            assert peer.infer("affine", [tensor("x", X)]).as_numpy("z").tolist() == Z
        assert len(holders("ESTABLISHED")) == 2
        counted = 'graphmill_requests_total{route="/inference.GRPCInferenceService/ModelInfer",status="OK"} 30.0'
        eventually(lambda: counted in server.client.get("/metrics").text)
        for peer in peers:
            peer.close()
        server.process.terminate()
        assert server.process.wait(30) == 0
