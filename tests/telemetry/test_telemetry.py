"""Metrics, the log and traces."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

import graphmill_engine as gm
import grpc_peers
from graphmill.dataplane.plane import DataPlane
from graphmill.telemetry.metrics import Metrics
from graphs import AFFINE, X, evaluate, problem, upload
from servers import EXAMPLES, connect, eventually, spawn_server, start_server


def metric(client, name, **labels):
    samples = [
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    ]
    return sum(
        each.value for each in samples if each.name == f"graphmill_{name}" and labels.items() <= each.labels.items()
    )


def test_a_models_series_come_and_go_with_it(client):
    upload(client, "measured", AFFINE)
    for _ in range(3):
        evaluate(client, "measured", inputs={"x": X})
    counts = (
        "request_seconds_count",
        "queue_seconds_count",
        "compute_seconds_count",
        "batch_size_sum",
        "samples_total",
    )
    assert [metric(client, name, model="measured", version="1") for name in counts] == [3, 3, 3, 3, 6]
    assert metric(client, "device_memory_bytes", device="cpu") > 0
    client.delete("/v1/models/measured")
    client.post("/v1/models/measured/evaluate")
    client.get("/measured")
    assert "measured" not in client.get("/metrics").text


@pytest.mark.slow
def test_two_workers_count_and_log_as_one(tmp_path):
    with spawn_server(tmp_path, EXAMPLES / "affine.json", "--workers", "2") as server:
        eventually(lambda: metric(server.client, "device_up") == 2, 60)
        workers = [
            child
            for child in psutil.Process(server.process.pid).children()
            if "spawn_main" in " ".join(child.cmdline())
        ]
        # With one worker stopped, the other must take the request.
        for stopped in workers:
            stopped.suspend()
            try:
                with connect(server.url) as client:
                    evaluate(client, "affine", inputs={"x": X})
                    reply = client.post("/v1/models/affine/evaluate", json={}, headers={"x-request-id": "mine"})
            finally:
                stopped.resume()
        eventually(lambda: metric(server.client, "requests_total", route="/v1/models/{name}/evaluate") == 4)
        assert metric(server.client, "request_seconds_count", model="affine") == 2
        assert server.client.get("/v2/models/affine/stats").json()["model_stats"][0]["inference_count"] == 4

        assert reply.headers["x-request-id"] == reply.json()["requestId"] == "mine"
        line = eventually(lambda: [line for line in server.log_lines() if line.get("requestId") == "mine"])[0]
        assert (line["status"], line["model"], line["detail"]) == (422, "affine", reply.json()["detail"])

        server.process.kill()
        eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers))


def test_a_bug_is_logged_and_not_shown(client, monkeypatch, caplog):
    def fail(*_):
        raise KeyError("secret")

    monkeypatch.setattr(DataPlane, "cancellation", fail)
    reply = client.post("/v1/models/affine/evaluate", json={})
    assert "secret" not in problem(reply, 500)
    (record,) = [record for record in caplog.records if record.exc_info]
    assert (record.request_id, record.exc_info[0]) == (reply.headers["x-request-id"], KeyError)


def test_traces_reach_a_collector_under_the_callers_trace(tmp_path, monkeypatch):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{collector.server_port}/v1/traces")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with start_server(tmp_path, traces=True, grpc_port=0) as server:
            headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            server.client.post("/v1/evaluate", json={"graph": AFFINE, "inputs": {"x": X}}, headers=headers)
            with grpc_peers.connect(server) as peer:
                peer.get_server_metadata(headers)
        collector.shutdown()
    by_name = {span.name: span for span in spans}
    assert set(by_name) == {"POST /v1/evaluate", "queue", "compute", "inference.GRPCInferenceService/ServerMetadata"}
    assert {span.trace_id.hex() for span in spans} == {"ab" * 16}
    assert by_name["POST /v1/evaluate"].parent_span_id.hex() == "cd" * 8
    assert by_name["compute"].parent_span_id == by_name["POST /v1/evaluate"].span_id


def test_values_added_together_land_where_the_library_puts_each():
    ours, theirs = Metrics(), Metrics()
    model = ours.model("m", 1)
    for seconds in (0, 0.0001, 0.00011, 0.3, 0.3, 60, 61, 0.001):
        ours.answered("route", 200, model, seconds, gm.Outcome(None, "cpu", 0, 0, 1), 1)
        theirs.total.labels("m", "1").observe(seconds)
    ours.settle()

    def lines(metrics):
        kinds = tuple(b"graphmill_request_seconds_" + kind for kind in (b"bucket", b"count"))
        return [line for line in metrics.text().splitlines() if line.startswith(kinds) and b'"m"' in line]

    assert lines(ours) == lines(theirs) != []
    assert ours.values()["m", "1"]["request_seconds_sum", ""] == pytest.approx(121.60121)
