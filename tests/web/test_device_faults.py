"""What a server says and does once its devices have failed, and how it shares and describes them."""

import sys

import pytest

import graphmill_engine as gm
from graphmill.dataplane.plane import DataPlane
from graphmill.settings import Settings
from graphmill_engine.pool.devices import Device
from graphs import AFFINE, X, upload
from servers import EXAMPLES, connect, eventually, spawn_server, start_server

PROBES = ("/v2/health/live", "/v2/health/ready", "/v2/models/affine/ready")


@pytest.mark.parametrize(("failing", "status"), [(["cpu"], 200), (["cpu", "numpy"], 503)])
def test_the_probes_fail_only_when_no_device_is_left(tmp_path, monkeypatch, failing, status):
    evaluate = gm.Program.evaluate

    def faulty(program, *arguments, **keywords):
        if program.device in failing:
            raise gm.DeviceError("It fell off the bus.")
        return evaluate(program, *arguments, **keywords)

    with start_server(tmp_path, device=["cpu", "numpy"]) as server:
        upload(server.client, "affine", AFFINE)
        assert [server.client.get(path).status_code for path in PROBES] == [200] * 3
        monkeypatch.setattr(gm.Program, "evaluate", faulty)
        assert server.client.post("/v1/models/affine/evaluate", json={"inputs": {"x": X}}).status_code == status
        assert [server.client.get(path).status_code for path in PROBES] == [status] * 3


FAULTY_START = """
import graphmill_engine as gm

evaluate = gm.Program.evaluate


def faulty(program, request, **keywords):
    if request.options and request.options.training:
        raise gm.DeviceError("It fell off the bus.")
    return evaluate(program, request, **keywords)


gm.Program.evaluate = faulty
"""


@pytest.mark.slow
def test_a_worker_without_a_device_is_replaced(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_START)
    environment = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}
    with spawn_server(tmp_path, EXAMPLES / "affine.json", "--workers", 2, environment=environment) as server:

        def status(**request):
            with connect(server.url) as client:
                return client.post("/v1/models/affine/evaluate", json={"inputs": {"x": X}, **request}).status_code

        # Both workers in turn, so that only a replacement can answer at the end.
        def both_have_stopped():
            assert status(options={"training": True}) == 503
            return server.log.read_text().count("so it stops") >= 2

        eventually(both_have_stopped, 90)
        eventually(lambda: status() == 200, 90)
        assert server.process.poll() is None


def test_workers_divide_the_memory_of_a_device(tmp_path):
    def budget(**settings):
        plane = DataPlane(Settings(store=tmp_path / "store", device=["numpy"], **settings), tmp_path)
        with plane.pool as pool:
            return pool.status()[0].memory_budget

    assert budget(workers=4) == budget() // 4
    assert budget(workers=4, device_memory=1 << 20) == 1 << 20


def test_dropped_candidates_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "dropped_candidates", ("cuDNN is unavailable: It is missing.",))
    with start_server(tmp_path) as server:
        (device,) = server.client.get("/v1/devices").json()["devices"]
    assert device["droppedCandidates"] == ["cuDNN is unavailable: It is missing."]
