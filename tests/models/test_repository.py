"""Triton's repositories, through Triton's own client."""

import json
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import graphmill_engine as gm
from graphmill.models.catalog import Catalog
from graphmill.models.served import wait_for
from graphmill.settings import Settings
from graphmill_engine.pool.batching import plan_merger
from onnx_models import parse
from servers import EXAMPLES, eventually, spawn_server, start_server
from triton_repository import CLASSIFIER, PIPELINE, WEIGHTS, classifier, example_files, scaler, write

X = np.float32([[1, 3, 2], [6, 5, 4]])
RAW, GAIN = X.astype(np.int16), np.float32([[2], [0.5]])


def tensors(side, **shapes):
    return "".join(f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} }}\n' for name, dims in shapes.items())


def step(model, inputs, outputs, version=-1):
    maps = [f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in inputs.items()]
    maps += [f'output_map {{ key: "{key}" value: "{value}" }}' for key, value in outputs.items()]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def ensemble(*steps, batch=4, x="[3]", y="[4]"):
    scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
    return f'platform: "ensemble" max_batch_size: {batch} {tensors("input", x=x)} {tensors("output", y=y)} {scheduling}'


def classifying(model="classifier", version=-1):
    return step(model, {"x": "x"}, {"scores": "y"}, version)


def configured(name, config):
    return {f"{name}/config.pbtxt": config, f"{name}/1/model.onnx": classifier(1)}


UNAVAILABLE = {
    "tokeniser": "backend is 'python'",
    "misspelled": 'no field named "max_batchsize"',
    "unversioned": "no version",
    "unchosen": "version_policy chooses none",
    "unlabelled": "labels.txt: No such file",
    "escaping": "not inside its folder",
    "renamed": "has the input 'x2'",
    "retyped": "TYPE_INT64, but the model has float32",
    "misshapen": "dims leaves the batch axis out",
    "stateful": "sequence_batching.state",
    "truncated": "ONNX",
    "exotic": "Frobnicate",
    "torch": "model.pt",
    "stats": "cannot be called 'stats'",
    "on_python": "step 'tokeniser' is unavailable. Its backend is 'python'",
    "on_nothing": "step 'absent' is in no repository",
    "on_retired": "no version 1",
    "on_itself": "cycle: on_itself -> on_itself",
    "unwired": "'missing' is neither an input nor a step's output",
}


def further_files():
    regroup = "(float[2, A, B, 1] x, float gain) => (float[2, A, B, 1] y) { y = Mul(x, gain) }"
    return {
        "nested/config.pbtxt": PIPELINE.partition("ensemble_scheduling")[0].replace('"pipeline"', '"nested"')
        + "ensemble_scheduling {"
        + step("pipeline", {"RAW": "RAW", "GAIN": "GAIN"}, {"TOTAL": "first"})
        + step("pipeline", {"RAW": "RAW", "GAIN": "first"}, {"SCORES": "SCORES", "TOTAL": "TOTAL"})
        + "}",
        "pinned/config.pbtxt": ensemble(classifying(version=2)),
        "single/config.pbtxt": ensemble(classifying(), batch=0),
        "single_nested/config.pbtxt": ensemble(step("pinned", {"x": "x"}, {"y": "y"}), batch=0),
        "batch_of_one/config.pbtxt": ensemble(step("single", {"x": "x"}, {"y": "y"}), batch=1),
        "mixed/config.pbtxt": ensemble(step("affine", {"x": "x"}, {"z": "y"}), y="[2]"),
        "affine/7/graph.json": (EXAMPLES / "affine.json").read_bytes(),
        "unconfigured/3/model.onnx": scaler(),
        "unconfigured/03/model.onnx": "Triton passes over this folder.",
        "regrouped/1/model.onnx": parse(regroup),
        "regrouped/config.pbtxt": tensors("input", x="[1, 2, -1, -1] reshape { shape: [2, -1, -1, 1] }", gain="[1]")
        + tensors("output", y="[2, -1, 1, -1] reshape { shape: [2, -1, -1, 1] }"),
        "partial/1/model.onnx/model.onnx": parse("(float[2] x) => (float[2] y, float[2] z) {y = Neg(x) z = Abs(x)}"),
        "partial/config.pbtxt": tensors("input", x="[2]") + tensors("output", y="[2]"),
        **configured("unbatched", tensors("input", x="[-1, 3]") + tensors("output", scores="[-1, 4]")),
        "words/1/model.onnx": parse("(string[N] x) => (string[N] y) { y = Identity(x) }"),
        "README.md": "Our models",
        "scripts/export.py": "",
        **configured("misspelled", "max_batchsize: 8"),
        "unversioned/config.pbtxt": "",
        **configured("unchosen", "version_policy { specific { versions: [5] } }"),
        **configured("unlabelled", CLASSIFIER),
        **configured("escaping", 'default_model_filename: "../../classifier/1/model.onnx"'),
        **configured("renamed", tensors("input", x2="[-1, 3]")),
        **configured("retyped", tensors("input", x="[-1, 3]").replace("FP32", "INT64")),
        **configured("misshapen", "max_batch_size: 4 " + tensors("input", x="[-1, 3]")),
        **configured("stateful", 'sequence_batching { state [ { input_name: "x" output_name: "scores" } ] }'),
        "truncated/1/model.onnx": classifier(1).SerializeToString()[:100],
        "exotic/1/model.onnx": parse("(float[2] x) => (float[2] y) { y = com.microsoft.Frobnicate(x) }"),
        "torch/1/model.pt": b"PK\3\4",
        **configured("stats", ""),
        "on_python/config.pbtxt": ensemble(classifying("tokeniser")),
        "on_nothing/config.pbtxt": ensemble(classifying("absent")),
        "on_retired/config.pbtxt": ensemble(classifying(version=1)),
        "on_itself/config.pbtxt": ensemble(classifying("on_itself")),
        "unwired/config.pbtxt": ensemble(step("classifier", {"x": "missing"}, {"scores": "y"})),
    }


@contextmanager
def serving(folder, *paths):
    with start_server(folder, files=list(paths)) as server, triton.InferenceServerClient(server.address) as peer:
        eventually(peer.is_server_ready)
        yield server, peer


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    repository = write(folder / "models", example_files() | further_files())
    before = contents(repository)
    with serving(folder, repository) as running:
        yield running
    assert contents(repository) == before


@pytest.fixture
def peer(running):
    return running[1]


def infer(peer, model, version="", outputs=None, **arrays):
    inputs = [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    return peer.infer(model, inputs, model_version=version, outputs=outputs)


def classes(peer, model, output, count, **arrays):
    wanted = [triton.InferRequestedOutput(output, class_count=count)]
    return np.char.decode(infer(peer, model, outputs=wanted, **arrays).as_numpy(output).astype(bytes)).tolist()


def index(peer):
    return {(entry["name"], entry["version"]): entry for entry in peer.get_model_repository_index()}


def test_the_version_policy_chooses_among_the_folders_own_numbers(peer):
    assert peer.get_model_metadata("classifier")["versions"] == ["2", "10"]
    for asked, number in (("", 10), ("10", 10), ("2", 2)):
        result = infer(peer, "classifier", asked, x=X)
        assert result.get_response()["model_version"] == str(number)
        np.testing.assert_array_equal(result.as_numpy("scores"), number * X @ WEIGHTS)
    assert not peer.is_model_ready("classifier", "1")
    assert peer.get_model_metadata("unconfigured")["versions"] == ["3"]


def test_metadata_and_config_are_as_written(peer):
    metadata = peer.get_model_metadata("scaler")
    assert metadata["platform"] == "onnxruntime_onnx"
    assert metadata["inputs"] == [
        {"name": "raw", "datatype": "INT16", "shape": [-1, 3]},
        {"name": "gain", "datatype": "FP32", "shape": [-1, 1]},
    ]
    config = peer.get_model_config("classifier")
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("classifier", "onnxruntime", 8)
    assert (config["input"][0]["dims"], config["input"][0]["format"]) == ([3], "FORMAT_NONE")
    assert config["output"][0]["label_filename"] == "labels.txt"
    assert config["parameters"] == {"intra_op_thread_count": {"string_value": "1"}}
    assert peer.get_model_config("scaler")["version_policy"] == {"latest": {"num_versions": 1}}
    config = peer.get_model_config("pipeline")
    assert (config["platform"], config["backend"]) == ("ensemble", "")
    assert [each["model_version"] for each in config["ensemble_scheduling"]["step"]] == [-1, 1]
    config = peer.get_model_config("unbatched")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 3])


def test_classes_have_their_labels(peer):
    assert classes(peer, "classifier", "scores", 4, x=X)[0] == [
        "30.000000:1:dog, small",
        "20.000000:2:émeu",
        "10.000000:0:cat",
        "-60.000000:3",
    ]
    assert classes(peer, "nested", "SCORES", 1, RAW=RAW[:1], GAIN=GAIN[:1]) == [["360.000000:1:dog, small"]]


def test_without_a_max_batch_size_classes_are_of_the_whole_tensor(peer):
    assert classes(peer, "unbatched", "scores", 2, x=X) == ["6.000000:4", "5.000000:5"]


@pytest.mark.parametrize("model", ["scaler", "unconfigured"])
def test_scalars_travel_with_an_axis(peer, model):
    assert infer(peer, model, raw=RAW, gain=GAIN).as_numpy("total").tolist() == [[12], [7.5]]
    config = peer.get_model_config(model)
    assert config["max_batch_size"] > 0 and [each["dims"] for each in config["output"]] == [[3], [1]]


def test_strings_are_reshaped_too(peer):
    assert infer(peer, "words", x=np.array([[b"a"], [b"bc"]], object)).as_numpy("y").tolist() == [[b"a"], [b"bc"]]


def test_a_reshape_keeps_several_free_sizes(peer):
    x = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    y = infer(peer, "regrouped", x=x, gain=np.float32([2])).as_numpy("y")
    np.testing.assert_array_equal(y, 2 * x.reshape(2, 3, 1, 4))


def test_only_the_configured_outputs_come_back_unasked(peer):
    x = np.float32([1, -2])
    assert [each["name"] for each in infer(peer, "partial", x=x).get_response()["outputs"]] == ["y"]
    wanted = [triton.InferRequestedOutput("model/z")]
    assert infer(peer, "partial", outputs=wanted, x=x).as_numpy("model/z").tolist() == [1, 2]


def test_ensembles(peer):
    wanted = [triton.InferRequestedOutput(name) for name in ("SCORES", "TOTAL", "features")]
    result = infer(peer, "pipeline", outputs=wanted, RAW=RAW, GAIN=GAIN)
    np.testing.assert_array_equal(result.as_numpy("features"), X * GAIN)
    np.testing.assert_array_equal(result.as_numpy("SCORES"), 10 * (X * GAIN) @ WEIGHTS)
    total = result.as_numpy("TOTAL")
    assert total.tolist() == [[12], [7.5]]
    np.testing.assert_array_equal(
        infer(peer, "nested", RAW=RAW, GAIN=GAIN).as_numpy("SCORES"), 10 * X * total @ WEIGHTS
    )
    np.testing.assert_array_equal(infer(peer, "pinned", x=X).as_numpy("y"), 2 * X @ WEIGHTS)
    assert infer(peer, "mixed", x=np.float32([[1, 2, 3]])).as_numpy("y").tolist() == [[4.5, 4.5]]


def test_a_batch_of_one_is_added_or_dropped_where_only_one_side_batches(peer):
    assert infer(peer, "single_nested", x=X[0]).as_numpy("y").tolist() == [2, 6, 4, -12]
    assert infer(peer, "batch_of_one", x=X[:1]).as_numpy("y").tolist() == [[10, 30, 20, -60]]
    with pytest.raises(InferenceServerException, match="Cannot reshape"):
        infer(peer, "batch_of_one", x=X)
    assert infer(peer, "single", x=X[0]).as_numpy("y").tolist() == [10, 30, 20, -60]


@pytest.mark.parametrize(("name", "reason"), UNAVAILABLE.items())
def test_a_model_that_cannot_run_is_listed_with_the_reason(peer, name, reason):
    entry = index(peer)[name, "1"]
    assert entry["state"] == "UNAVAILABLE" and reason in entry["reason"]
    assert not peer.is_model_ready(name)
    with pytest.raises(InferenceServerException) as refused:
        infer(peer, name, x=X)
    assert refused.value.status() == "400" and reason in refused.value.message()


def test_the_rest_are_ready(peer):
    assert {name for (name, _), entry in index(peer).items() if entry["state"] != "READY"} == UNAVAILABLE.keys()
    assert ("scripts", "1") not in index(peer)


def test_a_repository_is_read_only(running, peer):
    client, model = running[0].client, classifier(1).SerializeToString()
    for reply in client.put("/v1/models/classifier", content=model), client.delete("/v1/models/classifier?version=2"):
        assert reply.status_code == 403 and "only reads" in reply.json()["detail"]
    with pytest.raises(InferenceServerException, match="only reads"):
        peer.load_model("classifier", config="{}", files={"file:11/model.onnx": model})


def test_loading_and_unloading(tmp_path):
    repository = write(tmp_path / "models", example_files())

    def factor():
        return infer(peer, "pipeline", RAW=RAW, GAIN=GAIN).as_numpy("SCORES")[0, 0] / 2

    with serving(tmp_path, repository) as (_, peer):
        write(repository, {"classifier/11/model.onnx": classifier(11), "new/4/model.onnx": classifier(4)})
        assert factor() == 10 and index(peer)["new", "4"]["state"] == "UNAVAILABLE"
        peer.load_model("classifier")
        peer.load_model("new")
        assert factor() == 11 and peer.get_model_metadata("classifier")["versions"] == ["10", "11"]
        assert infer(peer, "new", x=X).as_numpy("scores")[0, 0] == 4

        write(repository, {"classifier/12/model.onnx": "half a file"})
        with pytest.raises(InferenceServerException, match="Cannot load version 12"):
            peer.load_model("classifier")
        assert factor() == 11

        peer.load_model("classifier", config=json.dumps({"version_policy": {"specific": {"versions": [1]}}}))
        assert factor() == 1
        with pytest.raises(InferenceServerException, match="max_batchsize"):
            peer.load_model("classifier", config='{"max_batchsize": 1}')

        peer.unload_model("scaler")
        assert not peer.is_model_ready("scaler") and not peer.is_model_ready("pipeline")
        assert index(peer)["pipeline", "1"]["reason"] == "Its step 'scaler' is unloaded."
        peer.load_model("pipeline")
        assert peer.is_model_ready("scaler") and factor() == 1

        shutil.rmtree(repository / "new")
        with pytest.raises(InferenceServerException, match="has gone"):
            peer.load_model("new")


def test_loading_notices_new_labels_and_external_weights(tmp_path):
    folder = write(tmp_path / "models" / "classifier", {"config.pbtxt": CLASSIFIER, "labels.txt": "a\nb", "1": None})

    def save(factor):
        (folder / "1" / "weights").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(classifier(factor), folder / "1" / "model.onnx", **options)

    save(1)
    with serving(tmp_path, folder) as (_, peer):
        assert classes(peer, "classifier", "scores", 1, x=X[:1]) == [["3.000000:1:b"]]
        save(2)
        write(folder, {"labels.txt": "\ufeffc\r\n\r\nd\r\n"})
        peer.load_model("classifier")
        assert classes(peer, "classifier", "scores", 3, x=X[:1]) == [["6.000000:1", "4.000000:2:d", "2.000000:0:c"]]


def test_a_stored_graph_keeps_the_ensemble_that_it_calls(tmp_path):
    inputs = [{"name": "raw", "shape": [3], "dtype": "int32"}, {"name": "gain", "shape": [1]}]
    call = {"name": "y", "op": "Call", "inputs": ["raw", "gain"], "attributes": {"model": "pipeline"}}
    with serving(tmp_path, write(tmp_path / "models", example_files())) as (server, _):
        graph = {"version": 1, "inputs": inputs, "nodes": [call], "outputs": ["y:1"]}
        server.client.put("/v1/models/caller", json=graph).raise_for_status()
    shutil.rmtree(tmp_path / "models")
    with serving(tmp_path) as (_, peer):
        assert infer(peer, "caller", raw=RAW.astype(np.int32), gain=GAIN).as_numpy("y:1").tolist() == [[12], [7.5]]


def test_two_models_cannot_have_one_name(tmp_path):
    paths = [write(tmp_path / name, configured("twin", "")) for name in "ab"]
    with pytest.raises(gm.InputError, match="would be served as 'twin'"):
        Catalog(Settings(files=paths, store=tmp_path / "store"), tmp_path).open()


@pytest.mark.slow
def test_workers_agree_and_what_is_ignored_is_logged_once(tmp_path):
    repository = write(tmp_path / "models", example_files())
    with spawn_server(tmp_path, repository, "--workers", "2") as server:

        def versions():
            headers = {"connection": "close"}
            return {
                server.client.get("/v2/models/classifier", headers=headers).json()["versions"][-1] for _ in range(30)
            }

        assert versions() == {"10"}
        assert [line["message"] for line in server.log_lines() if "Ignoring" in line.get("message", "")] == [
            "Ignoring instance_group, dynamic_batching, optimization, parameters in the configuration of 'classifier'."
        ]
        write(repository, {"classifier/11/model.onnx": classifier(11)})
        server.client.post("/v2/repository/models/classifier/load").raise_for_status()
        assert versions() == {"11"}


@pytest.mark.parametrize(("name", "inputs"), [("scaler", ("raw", "gain")), ("pipeline", ("RAW", "GAIN"))])
def test_reshapes_and_ensembles_do_not_prevent_batching(tmp_path, name, inputs):
    catalog = Catalog(Settings(files=[write(tmp_path / "models", example_files())], store=tmp_path / "store"), tmp_path)
    catalog.open()
    graph = catalog.graph(name, catalog.record(name).version(None))
    assert plan_merger(graph, gm.Request(dict(zip(inputs, (RAW, GAIN), strict=True))))


def test_waiting_for_a_folder_that_is_filled_late(tmp_path):
    argument = [Path(f"late={tmp_path}")]
    with pytest.raises(gm.InputError, match="still missing or empty"):
        wait_for(argument, 0.01)
    threading.Timer(0.05, write, (tmp_path, {"model.onnx": ""})).start()
    wait_for(argument, 60)
    assert (tmp_path / "model.onnx").exists()
