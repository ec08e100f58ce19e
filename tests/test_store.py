"""Storing models: versions, restarts, replicas, crashes and a full disk."""

import hashlib
import itertools
import json
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from graphmill.errors import StoreFullError
from graphmill.settings import Settings
from graphmill.store import Store, Upload
from graphs import AFFINE, evaluate, factor, graph, node, problem, scaled, upload
from servers import begin_upload, eventually, spawn_server, start_server


def put(store, name, content):
    with store.upload() as incoming:
        incoming.write(content)
        return store.add(name, incoming)


def test_versions(client):
    assert [upload(client, "versions", scaled(n))["version"] for n in (10, 20, 30)] == [1, 2, 3]
    assert [factor(client, "versions", version=n) for n in (1, 2, 3, 4, "x", "")] == [10, 20, 30, 404, 422, 422]
    assert factor(client, "versions") == 30
    assert client.delete("/v1/models/versions?version=3").status_code == 204
    assert factor(client, "versions") == 20
    assert upload(client, "versions", scaled(40))["version"] == 4
    assert client.delete("/v1/models/versions").status_code == 204
    assert factor(client, "versions") == client.delete("/v1/models/versions").status_code == 404


@pytest.mark.parametrize("query", ["verison=1", "version=", "version=1&version=2", "version=1&all=true"])
def test_a_mistyped_delete_removes_nothing(client, query):
    number = upload(client, "spared", scaled(2))["version"]
    problem(client.delete(f"/v1/models/spared?{query}"), 422)
    assert len(client.get("/v1/models/spared").json()["versions"]) == number


def test_description(client):
    content = json.dumps(AFFINE).encode("utf-16")
    client.put("/v1/models/described", content=content)
    model = client.get("/v1/models/described?nodes=true").json()
    assert (model["format"], model["parameterCount"], model["state"]) == ("json", 8, "ready")
    assert (model["sha256"], model["size"]) == (hashlib.sha256(content).hexdigest(), len(content))
    assert [(each["key"], each["shape"], each["dynamicAxes"]) for each in model["inputs"]] == [("x", [3], ["batch"])]
    assert [(each["key"], each["op"]) for each in model["nodes"]] == [("xW", "Times"), ("z", "Plus")]
    assert {"affine", "described"} <= {each["name"] for each in client.get("/v1/models").json()["models"]}


def test_a_bad_upload_leaves_the_old_version_serving(server):
    upload(server.client, "kept", scaled(2))
    for content in (b"", b"\x00\x01not a model", json.dumps(scaled(3)).encode()[:-9]):
        problem(server.client.put("/v1/models/kept", content=content), 422)
    assert "-T FILE" in problem(server.client.put("/v1/models/kept", files={"file": b"{}"}), 415)
    assert factor(server.client, "kept") == 2
    assert not list((server.store / "incoming").iterdir())


def test_a_model_with_a_missing_kernel_still_gives_its_other_nodes(client):
    nodes = node("minus", "Negate", "x"), node("y", "CustomProxyOp", "minus", customOp="Absent")
    (warning,) = upload(client, "custom", graph([{"name": "x", "shape": [1]}], *nodes))["warnings"]
    assert "Absent" in warning
    assert evaluate(client, "custom", inputs={"x": [[1]]}, outputs=["minus"])["outputs"]["minus"]["data"] == [-1]
    assert factor(client, "custom") == 422


@pytest.mark.parametrize("name", ["%2e%2e", ".hidden", "a%20b", "a%00", "a%0a", "%C3%A9", "a%5Cb", "stats", "n" * 129])
def test_bad_names(client, name):
    problem(client.put(f"/v1/models/{name}", json=AFFINE), 422)
    problem(client.get(f"/v1/models/{name}"), 404)


def test_names_are_not_paths_and_equal_content_is_kept_once(tmp_path):
    store = Store(tmp_path)
    for name in ("Model", "model", "CON"):
        version = put(store, name, b"same")
    assert not [path for path in tmp_path.rglob("*") if path.stem in ("Model", "model", "CON")]
    assert os.listdir(tmp_path / "blobs") == [version.sha256]
    store.remove("Model")
    store.remove("model")
    assert store.content(version) == b"same"
    store.remove("CON")
    assert os.listdir(tmp_path / "blobs") == []


def test_writers_never_take_the_same_number(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        versions = list(threads.map(lambda n: put(Store(tmp_path), "m", b"%d" % n), range(8)))
    assert sorted(version.number for version in versions) == list(range(1, 9))
    assert set(Store(tmp_path).record("m").versions) == set(versions)


@pytest.mark.parametrize("change", ["add", "promote", "unload", "remove"])
def test_a_stale_stat_loses_no_upload(tmp_path, monkeypatch, change):
    """As on NFS, one machine's `stat` of a record goes on giving its first answer."""
    stale, stat = Store(tmp_path), os.stat
    for content in b"one", b"two":
        put(stale, "m", content)
    path, first = str(record_path(tmp_path, "m")), stat(record_path(tmp_path, "m"))
    assert stale.record("m").last == 2
    acknowledged = put(Store(tmp_path), "m", b"three")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda asked, **more: first if str(asked) == path else stat(asked, **more))
        assert stale.record("m").last == 2
        {
            "add": lambda: put(stale, "m", b"four"),
            "promote": lambda: stale.promote("m", 1),
            "unload": lambda: stale.set_unloaded("m", True),
            "remove": lambda: stale.remove("m", 1),
        }[change]()
    assert Store(tmp_path).record("m").version(3) == acknowledged and stale.content(acknowledged) == b"three"


def test_the_store_is_a_folder_or_a_bucket():
    assert Settings(store="s3://bucket/a/b/").store == "s3://bucket/a/b" and Settings(store="s3").store == Path("s3")
    for url in "s3://", "gs://bucket":
        with pytest.raises(ValueError, match="s3://BUCKET/PREFIX"):
            Settings(store=url)


def test_a_sweep_spares_an_upload_in_progress(tmp_path):
    store = Store(tmp_path)
    with store.upload() as incoming:
        incoming.write(b"alive")
        (tmp_path / "incoming" / "dead.part").write_bytes(b"half")
        Store(tmp_path).sweep()
        assert store.content(store.add("m", incoming)) == b"alive"
    assert os.listdir(tmp_path / "incoming") == []


def test_a_restart_keeps_models_and_does_not_serve_a_damaged_one(tmp_path):
    with start_server(tmp_path) as server:
        upload(server.client, "good", scaled(2))
        blob = server.store / "blobs" / upload(server.client, "damaged", scaled(3))["sha256"]
    blob.write_bytes(blob.read_bytes().replace(b"3", b"4"))
    with start_server(tmp_path) as server:
        assert [factor(server.client, name) for name in ("good", "damaged")] == [2, 503]
        assert [model["state"] for model in server.client.get("/v1/models").json()["models"]] == ["failed", "ready"]
        upload(server.client, "damaged", scaled(3))
        assert factor(server.client, "damaged") == 3


def test_replicas_see_each_others_changes_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("graphmill.models.registry._PATIENCE_SECONDS", 100)  # However busy the machine is.
    with start_server(tmp_path) as one, start_server(tmp_path) as other:
        for number in (2, 3):
            upload(one.client, "m", scaled(number))
            assert factor(other.client, "m") == number
        one.client.delete("/v1/models/m")
        upload(one.client, "m", scaled(4))
        assert factor(other.client, "m") == factor(other.client, "m", version=1) == 4
        one.client.delete("/v1/models/m")
        assert factor(other.client, "m") == 404
        eventually(lambda: other.client.get("/v1/devices").json()["devices"][0]["memoryUsed"] == 0)


def test_a_served_file_joins_the_store_only_with_an_upload(tmp_path):
    file = tmp_path / "my model.json"
    file.write_text(json.dumps(scaled(2)))
    with start_server(tmp_path, files=[file]) as server:
        assert factor(server.client, "my_model") == 2
        assert not server.store.exists()
        assert upload(server.client, "my_model", scaled(3))["version"] == 2
        assert factor(server.client, "my_model", version=1) == 2
    with start_server(tmp_path, files=[file]) as server:
        assert factor(server.client, "my_model") == 3
    file.write_text(json.dumps(scaled(4)))
    with start_server(tmp_path, files=[file]) as server:
        assert factor(server.client, "my_model") == factor(server.client, "my_model", version=3) == 4


def test_an_abandoned_upload_leaves_nothing(server):
    upload(server.client, "abandoned", scaled(2))
    begin_upload(server, "abandoned", server.store / "incoming").close()
    eventually(lambda: not list((server.store / "incoming").iterdir()))
    assert factor(server.client, "abandoned") == 2


def test_a_write_error_and_a_kill_lose_nothing(tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))

    with spawn_server(tmp_path, preexec_fn=small_disk) as server:
        upload(server.client, "m", scaled(2))
        too_large = json.dumps(scaled(3)).encode().ljust(5 << 20)
        assert "Cannot write" in problem(server.client.put("/v1/models/m", content=too_large), 507)
        upload(server.client, "other", scaled(4))
        with begin_upload(server, "m", server.store / "incoming"):
            server.process.kill()
            server.process.wait()
    with start_server(tmp_path) as server:
        assert [factor(server.client, name) for name in ("m", "other")] == [2, 4]
        assert os.listdir(server.store / "incoming") == []


@pytest.mark.parametrize("failing_call", range(1, 6))
def test_a_full_disk_at_any_step_leaves_a_whole_store(tmp_path, monkeypatch, failing_call):
    store = Store(tmp_path)
    put(store, "m", b"old")
    calls = iter(range(1, 100))

    def fsync(descriptor):
        if next(calls) == failing_call:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StoreFullError, match="No space"):
        put(store, "m", b"new")
    versions = Store(tmp_path).record("m").versions
    assert [store.content(version) for version in versions] in ([b"old"], [b"old", b"new"])
    assert len(os.listdir(tmp_path / "blobs")) == len(versions)
    assert os.listdir(tmp_path / "incoming") == []


def record_path(folder, name):
    return folder / "models" / f"{hashlib.sha256(name.encode()).hexdigest()}.json"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:-40],
        lambda text: b"\xff" * len(text),
        lambda text: b'{"name": "m", "versions": [], "last": 1}',
        lambda text: text.replace(b'"m"', b'"other"'),
    ],
)
def test_a_model_with_a_damaged_record_can_only_be_removed_whole(tmp_path, damage):
    with start_server(tmp_path) as server:
        client, record = server.client, record_path(server.store, "m")
        for number in 2, 3:
            upload(client, "m", scaled(number))
        record.write_bytes(damaged := damage(record.read_bytes()))
        for reply in (
            client.get("/v1/models/m"),
            client.put("/v1/models/m", json=scaled(4)),
            client.delete("/v1/models/m?version=1"),
        ):
            assert "DELETE /v1/models/m with no version" in problem(reply, 503)
        assert record.read_bytes() == damaged and len(os.listdir(server.store / "blobs")) == 2
        assert client.delete("/v1/models/m").status_code == 204
        assert factor(client, "m") == 404 and os.listdir(server.store / "blobs") == []
        assert upload(client, "m", scaled(5))["version"] == 1 and factor(client, "m") == 5


def test_no_blob_goes_while_another_damaged_record_may_list_it(tmp_path):
    store = Store(tmp_path)
    version = put(store, "restored", b"shared")
    put(store, "removed", b"shared")
    backup = record_path(tmp_path, "restored").read_bytes()
    for name in "restored", "removed":
        record_path(tmp_path, name).write_bytes(b"")
    store.remove("removed")
    store.sweep()
    record_path(tmp_path, "restored").write_bytes(backup)
    assert store.record("restored").versions == (version,) and store.content(version) == b"shared"


@pytest.mark.parametrize("state", ["damaged", "missing"])
def test_a_version_with_a_bad_blob_can_be_removed(tmp_path, state):
    store = Store(tmp_path / "store")
    versions = [put(store, "m", json.dumps(scaled(number)).encode()) for number in (2, 3)]
    blob = store.folder / "blobs" / versions[1].sha256
    blob.write_bytes(b"?") if state == "damaged" else blob.unlink()
    with start_server(tmp_path) as server:
        assert f"is {state}" in problem(server.client.get("/v1/models/m"), 503)
        assert server.client.delete("/v1/models/m?version=2").status_code == 204
        assert factor(server.client, "m") == 2 and not blob.exists()
        shutil.rmtree(blob.parent)
        assert server.client.delete("/v1/models/m").status_code == 204
        assert upload(server.client, "m", scaled(4))["version"] == 1


def fill_disk(monkeypatch, folder, frees):
    """From now on nothing can be written: for ever, or if deleting `frees` space, until a blob has gone."""
    blobs, write = len(os.listdir(folder / "blobs")), Upload.write

    def limited(upload, data):
        if not frees or len(os.listdir(folder / "blobs")) >= blobs:
            raise StoreFullError("Cannot write the model store: No space left on device.")
        write(upload, data)

    monkeypatch.setattr(Upload, "write", limited)


def numbers_on_disk(folder):
    """As a release that knows nothing of marks reads them."""
    return [version["number"] for version in json.loads(record_path(folder, "m").read_bytes())["versions"]]


@pytest.mark.parametrize("frees", [True, False])
def test_a_version_can_be_removed_from_a_full_disk(tmp_path, monkeypatch, frees):
    with start_server(tmp_path) as server:
        client, replica = server.client, Store(server.store)
        for number in 10, 20, 30:
            upload(client, "m", scaled(number))
        assert replica.record("m").version(None).number == 3
        with monkeypatch.context() as patch:
            fill_disk(patch, server.store, frees)
            problem(client.put("/v1/models/m", json=scaled(40)), 507)
            for number in 3, 1:
                assert client.delete(f"/v1/models/m?version={number}").status_code == 204
            assert [factor(client, "m", version=number) for number in (1, 2, 3)] == [404, 20, 404]
            assert replica.record("m").version(None).number == 2 and len(os.listdir(server.store / "blobs")) == 1
            assert numbers_on_disk(server.store) == ([2] if frees else [1, 2, 3])
        assert upload(client, "m", scaled(40))["version"] == 4
        replica.sweep()
        assert numbers_on_disk(server.store) == [2, 4] and not list(server.store.glob("*.removed"))


def test_a_mark_does_not_outlast_its_model(tmp_path, monkeypatch):
    store = Store(tmp_path)
    for content in b"one", b"two":
        put(store, "m", content)
    with monkeypatch.context() as patch:
        fill_disk(patch, tmp_path, frees=False)
        store.remove("m", 1)
    record_path(tmp_path, "m").unlink()
    version = put(store, "m", b"again")
    assert Store(tmp_path).record("m").versions == (version,)


def test_a_crash_at_any_step_of_removing_from_a_full_disk_leaves_a_whole_store(tmp_path, monkeypatch):
    """Each copy is what a crash would leave, just before a change to the folder."""
    store, copies = Store(tmp_path / "store"), []
    for content in b"old", b"new":
        put(store, "m", content)

    def copying_first(change):
        def changed(*arguments, **options):
            copies.append(shutil.copytree(store.folder, tmp_path / str(len(copies))))
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        fill_disk(patch, store.folder, frees=True)
        for change in "fsync", "unlink", "replace":
            patch.setattr(os, change, copying_first(getattr(os, change)))
        store.remove("m", 2)
    found = []
    for survivor in map(Store, [*copies, store.folder]):
        found.append([survivor.content(version) for version in survivor.record("m").versions])
        survivor.sweep()
        assert len(os.listdir(survivor.folder / "blobs")) == len(numbers_on_disk(survivor.folder)) == len(found[-1])
    assert [state for state, _ in itertools.groupby(found)] == [[b"old", b"new"], [b"old"]]
