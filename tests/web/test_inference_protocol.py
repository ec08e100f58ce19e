"""The Open Inference Protocol, through Triton's own client."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_asyncio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from graphs import AFFINE, SEQUENCE, X, Z, embedding, graph, node, scaled, upload

INFER = "/v2/models/affine/infer"
JSON_INPUT = {"name": "x", "shape": [2, 3], "datatype": "FP32", "data": X}


@pytest.fixture
def peer(server):
    with triton.InferenceServerClient(server.address) as peer:
        yield peer


def tensor(name, array, dtype=np.float32, binary=True):
    array = np.asarray(array, dtype)
    result = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return result.set_data_from_numpy(array, binary_data=binary)


def test_health_and_metadata(peer, client):
    assert peer.is_server_live() and peer.is_server_ready()
    assert client.get("/v2/health/ready").json() == {"live": True, "ready": True}
    assert client.head("/v2/health/ready").status_code == 200
    assert peer.is_model_ready("affine") and peer.is_model_ready("affine", "1")
    assert not peer.is_model_ready("absent") and not peer.is_model_ready("affine", "2")
    assert "binary_tensor_data" in peer.get_server_metadata()["extensions"]
    metadata = peer.get_model_metadata("affine", "1")
    assert (metadata["name"], metadata["versions"]) == ("affine", ["1"])
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert metadata["outputs"] == [{"name": "z", "datatype": "FP32", "shape": [-1, 2]}]
    config = peer.get_model_config("affine")
    assert config["max_batch_size"] > 0
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_FP32", [3])


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_inference(peer, binary_in, binary_out, compression):
    result = peer.infer(
        "affine",
        [tensor("x", X, binary=binary_in)],
        outputs=[triton.InferRequestedOutput("z", binary_out), triton.InferRequestedOutput("xW")],
        request_id="abc",
        priority=1,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert (result.as_numpy("z").tolist(), result.as_numpy("xW").tolist()) == (Z, [[4, 5], [10, 11]])
    assert ("data" not in result.get_output("z")) == binary_out
    assert [result.get_response()[key] for key in ("id", "model_name", "model_version")] == ["abc", "affine", "1"]


def test_the_asyncio_client(server):
    async def ask():
        async with triton_asyncio.InferenceServerClient(server.address) as peer:
            assert await peer.is_model_ready("affine")
            calls = [peer.infer("affine", [tensor("x", [[n, 0, 0]], binary=n % 2 == 0)]) for n in range(40)]
            with pytest.raises(InferenceServerException, match="no model 'absent'"):
                await peer.infer("absent", [tensor("x", X)])
            return [result.as_numpy("z").tolist() for result in await asyncio.gather(*calls)]

    assert asyncio.run(ask()) == [[[n + 0.5, -0.5]] for n in range(40)]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_non_finite_values_in_each_float_type(peer, client, dtype, binary):
    upload(client, dtype, scaled(1, [4], dtype=dtype))
    x = np.array([[np.nan, np.inf, -np.inf, 0.1]], dtype)
    y = peer.infer(dtype, [tensor("x", x, dtype, binary)], outputs=[triton.InferRequestedOutput("y", binary)])
    np.testing.assert_array_equal(y.as_numpy("y"), x, strict=True)


def test_what_kserve_sends(client):
    request = {"id": "1", "model_name": "affine", "inputs": [{**JSON_INPUT, "data": [None, 2, 3, 4, 5, 6]}]}
    reply = client.post(INFER, json=request)
    assert reply.headers["content-type"] == "application/json"
    assert reply.json()["outputs"] == [
        {"name": "z", "datatype": "FP32", "shape": [2, 2], "data": ["NaN", "NaN", 10.5, 10.5]}
    ]


def test_a_raw_tensor(client):
    reply = client.post(INFER, content=np.float32(X[0]).tobytes(), headers={"inference-header-content-length": "0"})
    split = int(reply.headers["inference-header-content-length"])
    assert json.loads(reply.content[:split])["outputs"][0]["shape"] == [1, 2]
    assert np.frombuffer(reply.content[split:], np.float32).tolist() == Z[0]


@pytest.mark.parametrize("binary", [True, False])
def test_classification(peer, binary):
    outputs = [triton.InferRequestedOutput("x", binary, class_count=5)]
    classes = peer.infer("affine", [tensor("x", [[1, 3, 2], [-1, -1, -2.5]])], outputs=outputs).as_numpy("x")
    assert classes.astype(str).tolist() == [
        ["3.000000:1", "2.000000:2", "1.000000:0"],
        ["-1.000000:0", "-1.000000:1", "-2.500000:2"],
    ]


def test_sequences_travel_beside_their_lengths(peer):
    metadata = peer.get_model_metadata("running_sum")
    assert [each["name"] for each in metadata["inputs"] + metadata["outputs"]] == [
        "x",
        "x.lengths",
        "sum",
        "sum.lengths",
    ]
    inputs = [tensor("x", [[1, 1], [2, 2], [5, 0]]), tensor("x.lengths", [2, 1], np.int32)]
    for names in ([], ["sum"], ["sum.lengths", "sum"]):
        result = peer.infer("running_sum", inputs, outputs=[triton.InferRequestedOutput(name) for name in names])
        assert result.as_numpy("sum").tolist() == [[1, 1], [3, 3], [5, 0]]
        assert result.as_numpy("sum.lengths").tolist() == [2, 1]
        assert len(result.get_response()["outputs"]) == 2


def test_sparse_indices(peer, client):
    upload(client, "embedding", embedding(SEQUENCE))
    inputs = [tensor("x.indices", [4, 1], np.int64), tensor("x.lengths", [2], np.int64)]
    assert peer.infer("embedding", inputs).as_numpy("y").tolist() == [[4, 40], [1, 10]]


def test_streams_keep_apart_and_end(peer):
    def chunk(sequence_id, rows, **flags):
        return peer.infer("running_sum", [tensor("x", rows)], sequence_id=sequence_id, **flags).as_numpy("sum").tolist()

    assert chunk(7, [[1, 1], [2, 2]], sequence_start=True) == [[1, 1], [3, 3]]
    assert chunk("seven", [[100, 0]], sequence_start=True) == [[100, 0]]
    assert chunk(7, [[3, 4]], sequence_end=True) == [[6, 7]]
    assert chunk("seven", [[1, 1]], sequence_end=True) == [[101, 1]]
    with pytest.raises(InferenceServerException, match="sequence_start"):
        chunk(7, [[1, 1]])


def test_options_and_random_state_are_parameters(peer, client):
    upload(client, "drop", graph([{"name": "x", "shape": [64]}], node("y", "Dropout", "x", dropoutRate=0.5, rngSeed=1)))
    result = peer.infer("drop", [tensor("x", np.ones((1, 64)))], parameters={"training": True, "rngOffset.y": 10})
    assert set(result.as_numpy("y").ravel()) == {0, 2}
    assert result.get_response()["parameters"] == {"rngOffset.y": 74}


def test_the_repository(peer):
    def states():
        return [
            (each["version"], each["state"]) for each in peer.get_model_repository_index() if each["name"] == "repo"
        ]

    for number in (2, 3):
        peer.load_model("repo", config="{}", files={"file:../../model.json": json.dumps(scaled(number)).encode()})
    assert states() == [("1", "READY"), ("2", "READY")]
    assert [peer.infer("repo", [tensor("x", [[1]])], version).as_numpy("y").item() for version in ("", "1")] == [3, 2]
    peer.unload_model("repo")
    assert not peer.is_model_ready("repo")
    assert states() == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")]
    with pytest.raises(InferenceServerException, match="unloaded"):
        peer.infer("repo", [tensor("x", [[1]])])
    peer.load_model("repo")
    assert peer.infer("repo", [tensor("x", [[1]])]).as_numpy("y").item() == 3
    with pytest.raises(InferenceServerException, match="no model"):
        peer.load_model("absent")


def test_statistics(peer, client):
    upload(client, "counted", AFFINE)
    for _ in range(3):
        peer.infer("counted", [tensor("x", X)])
    with pytest.raises(InferenceServerException):
        peer.infer("counted", [tensor("x", [[1]])])
    (entry,) = peer.get_inference_statistics("counted")["model_stats"]
    assert (entry["inference_count"], entry["execution_count"]) == (6, 3)
    assert [entry["inference_stats"][key]["count"] for key in ("success", "fail", "queue")] == [3, 1, 3]
    assert entry["inference_stats"]["compute_infer"]["ns"] > 0 and entry["last_inference"] > 1.7e12
    assert [(each["batch_size"], each["compute_infer"]["count"]) for each in entry["batch_stats"]] == [(1, 3)]
    assert entry in peer.get_inference_statistics()["model_stats"]


@pytest.mark.parametrize(
    ("change", "tail", "message"),
    [
        ({"datatype": "FLOAT"}, b"", "datatype 'FLOAT', but needs one of"),
        ({"shape": [-1, 3]}, b"", "none negative"),
        ({"shape": [3, 3]}, b"", "needs 9 values"),
        ({"data": None}, b"", "neither"),
        ({"name": "y"}, b"", "no variable 'y'"),
        ({"parameters": {"binary_data_size": 24}}, bytes(23), "only 23 bytes"),
        ({"parameters": {"binary_data_size": 20}}, bytes(20), "needs 24 bytes"),
        ({"parameters": {"binary_data_size": 24}}, bytes(25), "1 bytes more"),
        ({"parameters": {"binary_data_size": -1}}, b"", "from 0 up"),
    ],
)
def test_errors_have_the_protocols_form(client, change, tail, message):
    head = json.dumps({"inputs": [JSON_INPUT | change]}).encode()
    reply = client.post(INFER, content=head + tail, headers={"inference-header-content-length": str(len(head))})
    assert (reply.status_code, reply.headers["content-type"], list(reply.json())) == (
        400,
        "application/json",
        ["error"],
    )
    assert message in reply.json()["error"]
