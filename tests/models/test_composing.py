"""Stored models that are several files, and graphs that call stored models."""

import base64
import gzip
import io
import json
import os
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphmill
import graphmill_engine as gm
from cntk_files import nested_blocks
from graphmill.models import archives
from graphmill.models.catalog import Catalog
from graphmill.settings import Settings
from graphmill.store import Store
from graphs import evaluate, graph, node, problem, scaled, upload, values
from onnx_models import normal, parse
from servers import start_server

WEIGHTS = normal(4, 300)
EYE = {"x": np.eye(4).tolist()}


def write_folder(folder, op="Identity", weights=WEIGHTS):
    """A model with external data, and its files by name."""
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx.data").unlink(missing_ok=True)
    model = parse(f"(float[n, 4] x) => (float[] y) {{ xW = MatMul(x, W)  y = {op}(xW) }}", W=weights)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def zipped(files, **modes):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = modes.get(name, 0) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(files, mode="w", **types):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type = len(content), types.get(name, tarfile.REGTYPE)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


def answer(client, model, **request):
    return values(evaluate(client, model, **{"inputs": EYE, **request})["outputs"]["y"])


def calling(model, width=1, **attributes):
    return graph([{"name": "x", "shape": [width]}], node("y", "Call", "x", model=model, **attributes))


def factor(client, model):
    return answer(client, model, inputs={"x": [[1]]})[0][0]


def blobs(server):
    return set(os.listdir(server.store / "blobs"))


def catalog_in(folder, **settings):
    catalog = Catalog(Settings(store=folder / "store", **settings), folder / "scratch")
    catalog.open()
    return catalog


def put(catalog, name, content, meanwhile=lambda: None):
    with catalog.store.upload() as incoming:
        incoming.write(content if isinstance(content, bytes) else json.dumps(content).encode())
        loaded = catalog.read(name, incoming)
        meanwhile()
        return catalog.add(name, incoming, *loaded)


def test_archives_as_people_make_them_are_one_model(client, tmp_path):
    files = write_folder(tmp_path)
    litter = {"__MACOSX/top/._model.onnx": b"x", "top/._model.onnx": b"x", "top/.DS_Store": b"x"}
    packed = [
        zipped(files),
        zipped({"top/": b"", **under("top/", files), **litter}),
        zipped(under("top\\", files)),
        gzip.compress(zipped(files)),
        tarred(under("./", files)),
        tarred({**under("a/b/", files), "._a": b"x"}, "w:gz"),
        tarred(files, "w:xz"),
        tarred(files, "w:bz2"),
    ]
    replies = [client.put("/v1/models/packed", content=archive) for archive in packed]
    assert [reply.status_code for reply in replies] == [201] * len(packed), [reply.text for reply in replies]
    assert len({reply.json()["sha256"] for reply in replies}) == 1
    assert replies[0].json()["size"] == sum(map(len, files.values()))
    assert answer(client, "packed") == WEIGHTS.tolist()
    client.put("/v1/models/packed", content=gzip.compress(json.dumps(scaled(3)).encode())).raise_for_status()
    assert factor(client, "packed") == 3


def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path):
    files, zeros = write_folder(tmp_path / "model"), bytes(2 << 20)
    damaged = bytearray(tarred(files, "w:gz"))
    damaged[-6] ^= 1
    cases = [
        (tarred({**files, "link": b""}, link=tarfile.SYMTYPE), 422, "is a link"),
        (tarred({**files, "link": b""}, link=tarfile.LNKTYPE), 422, "is a link"),
        (zipped({**files, "link": b"model.onnx"}, link=stat.S_IFLNK), 422, "is a link"),
        (tarred({**files, "../outside": b"x"}), 422, "leaves the model's folder"),
        (zipped({**files, "a\\..\\..\\outside": b"x"}), 422, "leaves the model's folder"),
        (tarred({**files, str(tmp_path / "outside"): b"x"}), 422, "leaves the model's folder"),
        (tarred({**files, "./model.onnx": b"x"}), 422, "comes twice"),
        (zipped({**files, "zeros": zeros}), 413, "--max-upload-size"),
        (tarred({**files, "._zeros": zeros}, "w:gz"), 413, "--max-upload-size"),
        (gzip.compress(zeros), 413, "--max-upload-size"),
        (gzip.compress(b"PK\x03\x04" + zeros), 413, "--max-upload-size"),
        (tarred({"n" * (17 << 20): b""}, "w:gz"), 413, "headers"),
        (tarred(files)[:3000], 422, "cut short"),
        (zipped(files)[:-30], 422, "cut short"),
        (bytes(damaged), 422, "damaged"),
        (zipped({}), 422, "no CNTK model"),
        (zipped({"model.onnx": files["model.onnx"], "other": b""}), 422, "model.onnx.data"),
        (files["model.onnx"], 422, "zip or tar"),
    ]
    with start_server(tmp_path, max_upload_size=1 << 20) as server:
        for content, status, message in cases:
            assert message in problem(server.client.put("/v1/models/m", content=content), status)
        assert not list(server.store.glob("*/*")) and not (tmp_path / "outside").exists()


def test_a_mutated_archive_is_read_or_refused(tmp_path):
    files, random = {"top/model": b"model" * 9, "top/" + "n" * 120: b"weights" * 9}, np.random.default_rng(0)
    originals = zipped(files), tarred(files)[:3584], *(tarred(files, f"w:{kind}") for kind in ("gz", "xz", "bz2"))
    outcomes = set()
    for original in originals * 100:
        mutated = np.frombuffer(original, np.uint8).copy()
        mutated[random.integers(len(mutated), size=2)] = random.choice([0, 1, 8, 0x7F, 0x80, 0xFF], 2)
        (tmp_path / "archive").write_bytes(mutated.tobytes())
        try:
            outcomes.add(type(archives.unpack(tmp_path / "archive", 1 << 20, lambda file: file.read(1 << 20))))
        except gm.GraphmillError as error:
            outcomes.add(type(error))
    assert {dict, gm.ModelError} <= outcomes


def test_versions_share_their_files(tmp_path):
    with start_server(tmp_path) as server, graphmill.Client(server.url) as client:
        for op in "Identity", "Neg":
            write_folder(tmp_path / op, op)
            client.upload("m", tmp_path / op)
        assert len(blobs(server)) == 5  # Two models, two manifests and the weights.
        client.delete("m", version=1)
        assert len(blobs(server)) == 3
    with start_server(tmp_path) as server:
        assert answer(server.client, "m") == (-WEIGHTS).tolist()
        server.client.delete("/v1/models/m")
        assert not blobs(server)


def test_tritons_load_request_takes_several_files(client, tmp_path):
    files = under("file:1/", write_folder(tmp_path)) | under("file:2/", write_folder(tmp_path, "Neg"))
    parameters = {key: base64.b64encode(content).decode() for key, content in files.items()}
    path = "/v2/repository/models/loaded/load"
    client.post(path, json={"parameters": {"config": "{}", **parameters}}).raise_for_status()
    assert answer(client, "loaded") == (-WEIGHTS).tolist()
    reply = client.post(path, json={"parameters": {"file:../x": "", **parameters}})
    assert reply.is_client_error and "leaves the model's folder" in reply.text


def test_a_served_folder_joins_the_store_whole(tmp_path):
    folder = tmp_path / "net.v2"
    write_folder(folder)
    files = [folder, Path(f"named={folder / 'model.onnx'}")]
    with start_server(tmp_path, files=files) as server:
        assert answer(server.client, "net.v2") == answer(server.client, "named") == WEIGHTS.tolist()
        assert not server.store.exists()
        upload(server.client, "caller", calling("named", 4))
        assert upload(server.client, "net.v2", scaled(3))["version"] == 2
    assert catalog_in(tmp_path, files=files).record("net.v2").last == 2
    write_folder(folder, weights=2 * WEIGHTS)
    assert catalog_in(tmp_path, files=files).record("net.v2").last == 3
    shutil.rmtree(folder)
    with start_server(tmp_path) as server:
        assert answer(server.client, "caller") == WEIGHTS.tolist()
        assert answer(server.client, "net.v2") == (2 * WEIGHTS).tolist()


def test_a_pipeline_outlives_its_models_and_a_restart(tmp_path):
    first = parse("(float[n, 4] a) => (float[] y) { aW = MatMul(a, W)  y = Tanh(aW) }", W=normal(4, 3))
    contents = {"encoder": first.SerializeToString(), "head": nested_blocks().content()}
    encoder, head = (gm.compile(gm.load(content), "numpy") for content in contents.values())
    x = normal(5, 4)
    features = encoder.run({"a": x})["y"]
    weights = head.gradients({"x": features}, of="z", wrt=["x"])["x"]
    gradient = encoder.gradients({"a": x}, of="y", wrt=["a"], weights=weights)["a"]
    nodes = node("features", "Call", "x", model="encoder"), node("y", "Call", "features", model="head")
    pipeline = graph([{"name": "x", "shape": [4]}], *nodes)

    def check(client, model):
        asked = {"outputs": ["y", "features/y"], "gradients": {"of": "y", "wrt": ["x"]}}
        reply = evaluate(client, model, inputs={"x": x.tolist()}, **asked)
        np.testing.assert_allclose(values(reply["outputs"]["y"]), head.run({"x": features})["z"], atol=1e-5)
        np.testing.assert_allclose(values(reply["outputs"]["features/y"]), features, atol=1e-5)
        np.testing.assert_allclose(values(reply["gradients"]["x"]), gradient, atol=1e-4)

    with start_server(tmp_path) as server:
        for name, content in contents.items():
            server.client.put(f"/v1/models/{name}", content=content).raise_for_status()
        check(server.client, pipeline)
        upload(server.client, "pipeline", pipeline)
        for name in contents:
            server.client.delete(f"/v1/models/{name}").raise_for_status()
        check(server.client, "pipeline")
    with start_server(tmp_path) as server:
        check(server.client, "pipeline")
        server.client.delete("/v1/models/pipeline")
        assert not blobs(server)


def test_a_stored_graph_is_bound_and_an_inline_one_follows(client):
    upload(client, "callee", scaled(2))
    upload(client, "bound", calling("callee"))
    assert factor(client, calling("callee")) == 2
    upload(client, "callee", scaled(3))
    found = [factor(client, model) for model in ("bound", calling("callee"), calling("callee", version=1))]
    assert found == [2, 3, 2]
    upload(client, "bound", calling("callee"))
    client.delete("/v1/models/callee")
    assert factor(client, calling("bound")) == 3
    reply = client.post("/v1/evaluate", json={"graph": calling("callee"), "inputs": {"x": [[1]]}})
    assert "Node 'y' (Call): There is no model 'callee'" in problem(reply, 422)


def test_cycles_are_refused(client):
    upload(client, "first", scaled(2))
    upload(client, "second", calling("first"))
    for callee, cycle in ("first", "first -> first"), ("second", "first -> second -> first"):
        assert f"cycle: {cycle}." in problem(client.put("/v1/models/first", json=calling(callee)), 422)
    upload(client, "first", calling("first", version=1))
    assert factor(client, "first") == 2


def test_served_files_that_call_each_other_are_refused(tmp_path):
    for name, callee in "ab", "ba":
        (tmp_path / f"{name}.json").write_text(json.dumps(calling(callee)))
    catalog = catalog_in(tmp_path, files=[tmp_path / "a.json", tmp_path / "b.json"])
    with pytest.raises(gm.ModelError, match="a -> b -> a"):
        catalog.graph("a", catalog.record("a").version(None))


def test_a_model_and_its_callers_hold_the_same_arrays(tmp_path):
    catalog = catalog_in(tmp_path)
    versions = {"m": put(catalog, "m", zipped(write_folder(tmp_path / "m")))}
    versions |= {name: put(catalog, name, calling("m", 4) | {"name": name}) for name in ("one", "two")}
    restarted = catalog_in(tmp_path)
    graphs = [restarted.graph(name, version) for name, version in reversed(versions.items())]
    assert len({id(each.parameters[0].value) for each in graphs}) == 1


def test_a_graph_whose_model_goes_during_its_upload_is_not_stored(tmp_path):
    catalog = catalog_in(tmp_path)
    put(catalog, "m", scaled(2))
    with pytest.raises(gm.InputError, match="removed during the upload"):
        put(catalog, "caller", calling("m"), meanwhile=lambda: catalog.remove("m", None))
    assert not catalog.records() and not os.listdir(tmp_path / "store" / "blobs")


def test_a_crash_at_any_step_of_the_first_manifest_leaves_a_whole_store(tmp_path, monkeypatch):
    """Each copy is what a kill would leave, just before a change to the folder."""
    catalog, copies = catalog_in(tmp_path), []
    put(catalog, "m", scaled(2))
    archive = zipped(write_folder(tmp_path / "m"))

    def copying_first(change):
        def changed(*arguments, **options):
            copies.append(tmp_path / str(len(copies)))
            shutil.copytree(tmp_path / "store", copies[-1] / "store")
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for change in "fsync", "unlink", "replace":
            patch.setattr(os, change, copying_first(getattr(os, change)))
        put(catalog, "m", archive)
    states = []
    for folder in copies:
        survivor = catalog_in(folder)
        formats = [survivor.graph("m", version).format for version in survivor.record("m").versions]
        states.append((json.loads((folder / "store" / "format.json").read_text())["version"], *formats))
        assert len(os.listdir(folder / "store" / "blobs")) == (4 if "onnx" in formats else 1)
        assert not os.listdir(folder / "store" / "incoming")
    assert list(dict.fromkeys(states)) == [(1, "json"), (2, "json"), (2, "json", "onnx")]


def test_no_blob_goes_while_a_damaged_manifest_may_list_it(tmp_path):
    catalog = catalog_in(tmp_path)
    version = put(catalog, "m", zipped(write_folder(tmp_path / "m")))
    (tmp_path / "store" / "blobs" / version.manifest).write_bytes(b"{}")
    store = Store(tmp_path / "store")
    store.sweep()
    assert len(os.listdir(store.folder / "blobs")) == 3
    store.remove("m")
    assert not os.listdir(store.folder / "blobs")
