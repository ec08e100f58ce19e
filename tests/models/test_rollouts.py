"""Staging, promoting and going back. Whatever could stall a request is held still here while the request is sent."""

import base64
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

import graphmill
import graphmill_engine as gm
from graphmill.cli import app
from graphmill.models import registry
from graphmill.models.catalog import Catalog
from graphmill.models.rollouts import misfits
from graphmill.store import Store
from graphs import evaluate, factor, onnx_model, problem, scaled, upload
from servers import eventually, start_server

STAGED = {"activate": "false"}


def promote(client, name, number):
    reply = client.put(f"/v1/models/{name}/default", json={"version": number})
    assert reply.status_code == 200, reply.text
    return reply.json()


def roles(client, name):
    """The default version and the staged ones, on which the list and the description agree."""
    (listed,) = (model for model in client.get("/v1/models").json()["models"] if model["name"] == name)
    assert listed.items() <= client.get(f"/v1/models/{name}").json().items()
    return listed["defaultVersion"], [each["version"] for each in listed["versions"] if each["staged"]]


@contextmanager
def pausing(monkeypatch, owner, method):
    """Calls of the method do their work, set the event that this yields, and return only after the block."""
    reached, resume, original = threading.Event(), threading.Event(), getattr(owner, method)

    def paused(*arguments, **keywords):
        result = original(*arguments, **keywords)
        reached.set()
        assert resume.wait(100)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, paused)
        try:
            yield reached
        finally:
            resume.set()


@pytest.fixture
def loads(monkeypatch):
    """The name of each model that a pool is given."""
    names, add = [], gm.Pool.add
    monkeypatch.setattr(gm.Pool, "add", lambda pool, graph, name: names.append(name) or add(pool, graph, name=name))
    return names


def test_stage_try_promote_and_go_back_on_every_replica_and_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_PATIENCE_SECONDS", 100)
    with start_server(tmp_path) as one, start_server(tmp_path) as other:
        upload(one.client, "m", scaled(10))
        assert json.loads((one.store / "format.json").read_text())["version"] == 1
        assert upload(one.client, "m", scaled(20), params=STAGED)["staged"]
        assert json.loads((one.store / "format.json").read_text())["version"] == 2
        assert (factor(other.client, "m"), factor(other.client, "m", version=2)) == (10, 20)
        assert roles(other.client, "m") == (1, [2])
        for number, promoting, asking in (2, one, other), (1, other, one):
            assert promote(promoting.client, "m", number)["defaultVersion"] == number
            assert factor(asking.client, "m") == 10 * number
    with start_server(tmp_path) as server:
        assert factor(server.client, "m") == 10 and roles(server.client, "m") == (1, [])
        upload(server.client, "m", scaled(30))
        assert factor(server.client, "m") == 30
        server.client.delete("/v1/models/m?version=3")
        assert factor(server.client, "m") == 10, "The version that was rolled back must not return."


def test_a_model_with_only_staged_versions_has_no_default(client):
    upload(client, "unborn", scaled(2), params=STAGED)
    assert "only the staged '1'" in problem(client.post("/v1/models/unborn/evaluate", json={}), 404)
    assert factor(client, "unborn", version=1) == 2 and roles(client, "unborn") == (None, [1])
    assert [client.get(f"/v2/models/unborn{path}/ready").status_code for path in ("", "/versions/1")] == [404, 200]
    upload(client, "unborn", scaled(3))
    client.delete("/v1/models/unborn?version=2")
    assert factor(client, "unborn") == 404


def test_only_a_new_default_undoes_an_unload(client):
    upload(client, "resting", scaled(2))
    client.post("/v2/repository/models/resting/unload").raise_for_status()
    upload(client, "resting", scaled(3), params=STAGED)
    assert factor(client, "resting") == 409
    upload(client, "resting", scaled(4))
    assert factor(client, "resting") == 4
    client.delete("/v1/models/resting")


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("affine", {"version": 2}, 404),
        ("absent", {"version": 1}, 404),
        ("affine", {}, 422),
        ("affine", {"version": "1"}, 422),
        ("affine", {"version": 0}, 422),
        ("affine", {"version": 1, "force": True}, 422),
    ],
)
def test_bad_choices_of_the_default(client, name, body, status):
    problem(client.put(f"/v1/models/{name}/default", json=body), status)


def test_a_version_that_cannot_be_loaded_does_not_become_the_default(tmp_path):
    with start_server(tmp_path) as server:
        blob = server.store / "blobs" / upload(server.client, "m", scaled(2))["sha256"]
        upload(server.client, "m", scaled(3))
    blob.write_bytes(b"?")
    with start_server(tmp_path) as server:
        assert "damaged" in problem(server.client.put("/v1/models/m/default", json={"version": 1}), 503)
        assert factor(server.client, "m") == 3


def test_a_served_file_stays_the_default_beside_a_staged_upload(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(scaled(2)))
    for _ in range(2):
        with start_server(tmp_path, files=[tmp_path / "m.json"]) as server:
            assert factor(server.client, "m") == 2
            upload(server.client, "m", scaled(3), params=STAGED)
            assert factor(server.client, "m") == 2


def test_a_version_policy_chooses_the_default(client):
    def load(config, **files):
        encoded = {
            f"file:{path}/m": base64.b64encode(json.dumps(each).encode()).decode() for path, each in files.items()
        }
        text = config if isinstance(config, str) else json.dumps({"version_policy": config})
        return client.post("/v2/repository/models/policy/load", json={"parameters": {"config": text, **encoded}})

    for number in 10, 20, 30:
        upload(client, "policy", scaled(number))
    for config, expected in [
        ({"specific": {"versions": [1, "2"]}}, 20),
        ('{"max_batch_size": 4}', 20),
        ({"latest": {"num_versions": 1}}, 30),
        ('{"versionPolicy": {"specific": {"versions": [1]}}}', 10),
        ({"all": {}}, 30),
    ]:
        assert load(config).status_code == 200 and factor(client, "policy") == expected
    for config in {"specific": {"versions": [1, 4]}}, {"specific": {}}, {"newest": {}}, {"all": {}, "latest": {}}, "{":
        assert load(config).status_code == 400 and factor(client, "policy") == 30
    assert load({"specific": {"versions": [7]}}, **{"7": scaled(70), "8": scaled(80)}).status_code == 200
    assert factor(client, "policy") == 70


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("g(float[N,2] x) => (float[N,2] y) {y = Abs(x)}", []),
        ("g(float[N,M] x) => (float[N,M] y, float[N,M] z) {y = Neg(x) z = Abs(x)}", []),
        ("g(float[N,2] x, float[1] w) => (float[N,2] y) <float[1] w = {1}> {y = Add(x, w)}", []),
        ("g(float[N,2] x, float[1] w) => (float[N,2] y) {y = Add(x, w)}", ["input 'w' is required"]),
        ("g(float[N,2] a) => (float[N,2] b) {b = Neg(a)}", ["'x' of version 4 is gone", "'a' is required", "'y' of"]),
        ("g(float[1,2] x) => (float[1,2] y) {y = Neg(x)}", ["float32 [1, 2], but in version 4 it is float32 [?, 2]"]),
        ("g(float[N,2] x) => (float[N,4] y) {y = Concat<axis = 1>(x, x)}", ["output 'y' is float32 [?, 4]"]),
        ("g(double[N,2] x) => (double[N,2] y) {y = Neg(x)}", ["input 'x' is float64", "output 'y' is float64"]),
    ],
)
def test_misfits(new, expected):
    old = gm.load(onnx_model("g(float[N,2] x) => (float[N,2] y) {y = Neg(x)}"))
    found = misfits(old, 4, gm.load(onnx_model(new)))
    assert len(found) == len(expected) and all(words in line for words, line in zip(expected, found, strict=True))


def test_an_upload_and_a_promotion_warn_of_misfits_with_the_default(tmp_path):
    with start_server(tmp_path) as server:
        assert upload(server.client, "m", scaled(1))["warnings"] == []
        warnings = upload(server.client, "m", scaled(2, shape=[3]), params=STAGED)["warnings"]
        assert "The input 'x' is float32 [batch, 3], but in version 1 it is float32 [batch, 1]." in warnings
        assert upload(server.client, "m", scaled(3), params=STAGED)["warnings"] == []
        assert promote(server.client, "m", 2)["warnings"] == warnings
        assert server.client.get("/v1/models/m").json()["warnings"] == []


def test_an_upload_that_is_visible_before_its_reply_is_not_compiled_again(client, monkeypatch, loads):
    upload(client, "visible", scaled(2))
    with ThreadPoolExecutor(1) as thread:
        with pausing(monkeypatch, Store, "add") as stored:
            uploading = thread.submit(upload, client, "visible", scaled(3))
            assert stored.wait(100)
            assert factor(client, "visible") == factor(client, "visible", version=2) == 3
        assert uploading.result()["version"] == 2
    assert factor(client, "visible") == 3 and loads == ["visible", "visible"]
    assert "visible/2" in client.get("/v1/devices").json()["devices"][0]["models"]


def test_a_promotion_shows_only_once_its_version_has_compiled(tmp_path, monkeypatch):
    with start_server(tmp_path) as server:
        for number in 10, 20:
            upload(server.client, "m", scaled(number))
    with start_server(tmp_path) as server, ThreadPoolExecutor(1) as thread:
        assert factor(server.client, "m") == 20
        with pausing(monkeypatch, gm.Pool, "prepare") as compiling:
            promoting = thread.submit(promote, server.client, "m", 1)
            assert compiling.wait(100)
            assert Store(server.store).record("m").default.number == 2 and factor(server.client, "m") == 20
        promoting.result()
        assert factor(server.client, "m") == 10


def test_another_replica_answers_from_the_old_default_until_it_has_the_new(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_PATIENCE_SECONDS", 0)
    with start_server(tmp_path) as one, start_server(tmp_path) as other:
        upload(other.client, "m", scaled(10))
        with pausing(monkeypatch, Catalog, "graph") as loading:
            other_store = Store(other.store)
            with other_store.upload() as incoming:
                incoming.write(json.dumps(scaled(20)).encode())
                other_store.add("m", incoming)
            reply = other.client.post("/v1/models/m/evaluate", json={"inputs": {"x": [[1]]}})
            assert loading.wait(100) and reply.headers["graphmill-model-version"] == "1"
            assert factor(other.client, "m") == 10 and other.client.get("/v2/models/m/ready").is_success
        eventually(lambda: factor(other.client, "m") == factor(one.client, "m") == 20)


def test_a_removed_version_stands_in_for_none(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_PATIENCE_SECONDS", 0)
    with start_server(tmp_path) as server:
        upload(server.client, "m", scaled(10))
        store = Store(server.store)
        with store.upload() as incoming:
            incoming.write(json.dumps(scaled(20)).encode())
            store.add("m", incoming)
        store.remove("m", 1)
        assert factor(server.client, "m") == 20


def test_every_replica_compiles_a_staged_version_ahead_and_logs_it(tmp_path, loads, caplog):
    caplog.set_level(logging.INFO, "graphmill")
    with start_server(tmp_path) as one, start_server(tmp_path) as other:
        upload(one.client, "m", scaled(10))
        upload(one.client, "m", scaled(20), params=STAGED)
        eventually(lambda: [each.fields["version"] for each in caplog.records if "Loaded" in each.msg].count(2) == 2)
        assert factor(other.client, "m", version=2) == 20
        before = len(loads)
        promote(one.client, "m", 2)
        assert factor(other.client, "m") == 20 and len(loads) == before
    last = [each.fields for each in caplog.records if "Loaded" in each.msg][-1]
    assert last["model"] == "m" and last["seconds"] >= last["compileSeconds"] > 0


@pytest.mark.slow
def test_twenty_rollouts_and_rollbacks_under_load_give_no_error_and_compile_once(tmp_path, loads):
    def keep_asking():
        while not done.is_set():
            reply = client.post("/v1/models/m/evaluate", json={"inputs": {"x": [[1]]}})
            assert reply.json()["outputs"]["y"]["data"] == [int(reply.headers["graphmill-model-version"])]

    done = threading.Event()
    with start_server(tmp_path, device=["numpy"]) as server, ThreadPoolExecutor(3) as threads:
        client = server.client
        upload(client, "m", scaled(1))
        askers = [threads.submit(keep_asking) for _ in range(3)]
        try:
            for number in range(2, 22):
                upload(client, "m", scaled(number), params={"activate": number % 2 == 0})
                for default in number, number - 1:
                    promote(client, "m", default)
                    assert factor(client, "m") == default
        finally:
            done.set()
        for asker in askers:
            asker.result()
    assert len(loads) == 21


def test_the_client_and_the_commands(server, tmp_path):
    def command(*words):
        return CliRunner().invoke(app, [*map(str, words), "--url", server.url], catch_exceptions=False)

    def listed():
        return [line.split()[:3] for line in command("list", "managed").stdout.splitlines()[1:]]

    (tmp_path / "m.json").write_text(json.dumps(scaled(2, shape=[3])))
    with graphmill.Client(server.url) as client:
        client.upload("managed", scaled(1))
        assert client.upload("managed", scaled(1), activate=False)["staged"]
        assert client.promote("managed", 2)["defaultVersion"] == 2
    staged = command("upload", "managed", tmp_path / "m.json", "--stage")
    assert staged.stdout == "Version 3 of managed is staged.\n" and "Warning: The input 'x'" in staged.stderr
    assert listed() == [["managed", "1", "-"], ["managed", "2", "default"], ["managed", "3", "staged"]]
    assert command("promote", "managed", 1).stdout == "Version 1 of managed is the default.\n"
    with pytest.raises(gm.InputError, match="--all"):
        command("remove", "managed")
    command("remove", "managed", 2)
    assert listed() == [["managed", "1", "default"], ["managed", "3", "staged"]]
    command("remove", "managed", "--all")
    with pytest.raises(graphmill.NotFoundError):
        command("list", "managed")


def test_a_new_version_is_compiled_for_its_traffic_before_it_gets_any(client, precisions_compiled):
    asked = {"inputs": {"x": [[1]]}, "gradients": {"of": "y", "wrt": ["x"]}}
    upload(client, "warmed", scaled(2))
    for _ in range(2):
        evaluate(client, "warmed", **asked)
    upload(client, "warmed", scaled(3))
    precisions_compiled.clear()
    assert evaluate(client, "warmed", **asked)["gradients"]["x"]["data"] == [3] and not precisions_compiled
