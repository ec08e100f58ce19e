"""The Open Inference Protocol over gRPC, through Triton's own client."""

import asyncio
import json

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_asyncio
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

from graphmill.rpc.messages import CLASSES
from graphs import AFFINE, DROPOUT, X, Z, onnx_model, scaled, upload
from grpc_peers import SERVICE_UNKNOWN, SERVING, check_health, connect, refused, streaming, stub, tensor
from servers import start_server
from triton_repository import example_files, write


@pytest.fixture
def peer(server):
    with connect(server) as peer:
        yield peer


def echo(client, kind):
    name = f"echo-{kind}"
    model = onnx_model(f"g({kind}[N] x) => ({kind}[N] y) {{y = Identity(x)}}")
    assert client.put(f"/v1/models/{name}", content=model).status_code == 201
    return name


def test_our_fields_are_those_of_tritons_messages():
    ours = {
        "ModelInfer": ("InferRequest", "InferResponse"),
        "ModelStreamInfer": ("InferRequest", "StreamResponse"),
        "ModelMetadata": ("ModelRequest", "ModelMetadata"),
        "ModelStatistics": ("ModelRequest", "Statistics"),
        "RepositoryIndex": ("IndexRequest", "Index"),
        "RepositoryModelLoad": ("RepositoryRequest", "Empty"),
    }

    def compare(our, their):
        for field in our.fields:
            other = their.fields_by_number[field.number]
            assert (field.name, field.type, field.is_repeated) == (other.name, other.type, other.is_repeated)
            if field.message_type:
                compare(field.message_type, other.message_type)

    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for name, (takes, gives) in ours.items():
        compare(CLASSES[takes].DESCRIPTOR, methods[name].input_type)
        compare(CLASSES[gives].DESCRIPTOR, methods[name].output_type)


def test_health_and_metadata(peer):
    assert peer.is_server_live() and peer.is_server_ready()
    assert peer.is_model_ready("affine") and peer.is_model_ready("affine", "1")
    assert not peer.is_model_ready("absent") and not peer.is_model_ready("affine", "2")
    assert "schedule_policy" in peer.get_server_metadata().extensions
    metadata = peer.get_model_metadata("affine", "1")
    assert (metadata.name, metadata.versions) == ("affine", ["1"])
    assert [(each.name, each.datatype, each.shape) for each in (*metadata.inputs, *metadata.outputs)] == [
        ("x", "FP32", [-1, 3]),
        ("z", "FP32", [-1, 2]),
    ]
    config = peer.get_model_config("affine", as_json=True)["config"]
    assert config["max_batch_size"] > 0
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": ["3"]}]
    with refused("NOT_FOUND", "no model 'absent'"):
        peer.get_model_metadata("absent")
    with refused("UNIMPLEMENTED"):
        peer.get_system_shared_memory_status()


def test_the_standard_health_service(server):
    for service in (b"", b"liveness", b"inference.GRPCInferenceService"):
        assert list(check_health(server, service)) == [SERVING]
    with refused("NOT_FOUND", "no service 'other'"):
        list(check_health(server, b"other"))
    assert next(check_health(server, b"other", "Watch")) == SERVICE_UNKNOWN


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_inference(peer, compression):
    outputs = [triton.InferRequestedOutput("z"), triton.InferRequestedOutput("xW")]
    result = peer.infer("affine", [tensor("x", X)], "1", outputs, "abc", compression_algorithm=compression)
    assert (result.as_numpy("z").tolist(), result.as_numpy("xW").tolist()) == (Z, [[4, 5], [10, 11]])
    reply = result.get_response()
    assert (reply.id, reply.model_name, reply.model_version) == ("abc", "affine", "1")


def test_the_asyncio_client(server):
    async def ask():
        async with triton_asyncio.InferenceServerClient(server.grpc_address) as peer:
            results = await asyncio.gather(*[peer.infer("affine", [tensor("x", [[n, 0, 0]])]) for n in range(40)])
            return [result.as_numpy("z").tolist() for result in results]

    assert asyncio.run(ask()) == [[[n + 0.5, -0.5]] for n in range(40)]


@pytest.mark.parametrize(
    ("kind", "datatype", "field", "values"),
    [
        ("bool", "BOOL", "bool_contents", [True, False]),
        ("int8", "INT8", "int_contents", [-128, 127]),
        ("uint16", "UINT16", "uint_contents", [0, 65535]),
        ("int64", "INT64", "int64_contents", [-(2**63), 2**53 + 1]),
        ("uint64", "UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("float", "FP32", "fp32_contents", [0.1, np.nan, -np.inf]),
        ("double", "FP64", "fp64_contents", [0.1, 1e300]),
        ("int32", "INT32", "int_contents", []),
        ("string", "BYTES", "bytes_contents", ["größe".encode(), b"", b"\xff\x00"]),
    ],
)
def test_raw_and_typed_contents(server, peer, kind, datatype, field, values):
    name, expected = echo(server.client, kind), np.array(values, triton_to_np_dtype(datatype))
    typed = {"name": "x", "datatype": datatype, "shape": [len(values)], "contents": {field: values}}
    with stub(server) as methods:
        reply = methods.ModelInfer(service_pb2.ModelInferRequest(model_name=name, inputs=[typed]))
    for result in (triton.InferResult(reply), peer.infer(name, [tensor("x", expected, expected.dtype)])):
        np.testing.assert_array_equal(result.as_numpy("y"), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats(peer, client, dtype):
    x = np.array([1.5, -3], dtype)
    y = peer.infer(echo(client, np.dtype(dtype).name), [tensor("x", x, dtype)]).as_numpy("y")
    np.testing.assert_array_equal(y, x, strict=True)


X_INPUT = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
TYPED = {**X_INPUT, "contents": {"fp32_contents": [1, 2, 3]}}


@pytest.mark.parametrize(
    ("inputs", "raw", "message"),
    [
        ([X_INPUT], [bytes(11)], "needs 12 bytes, but has 11"),
        ([X_INPUT], [bytes(12)] * 2, "1 inputs, but 2 raw_input_contents"),
        ([X_INPUT], [], "needs 3 values, but has 0"),
        ([TYPED], [bytes(12)], "raw_input_contents too"),
        ([TYPED, TYPED], [], "given twice"),
        ([{**TYPED, "datatype": "INT32"}], [], "goes in int_contents, but has fp32_contents"),
        ([{**TYPED, "datatype": "FP16"}], [], "only in raw_input_contents"),
        ([{**TYPED, "datatype": "REAL"}], [], "has the datatype"),
        ([{**TYPED, "shape": [-1, 3]}], [], "none negative"),
        ([{**TYPED, "name": "é" * 9000}], [], "é"),
        ([{**X_INPUT, "datatype": "INT8", "contents": {"int_contents": [1, 2, 300]}}], [], "300"),
        ([{**X_INPUT, "parameters": {"shared_memory_region": {"string_param": "a"}}}], [], "Shared memory"),
    ],
)
def test_a_bad_request_says_why(server, inputs, raw, message):
    with stub(server) as methods, refused("INVALID_ARGUMENT", message):
        methods.ModelInfer(service_pb2.ModelInferRequest(model_name="affine", inputs=inputs, raw_input_contents=raw))


def test_damaged_messages_meet_no_bug(server):
    request = service_pb2.ModelInferRequest(model_name="affine", inputs=[X_INPUT], raw_input_contents=[bytes(12)])
    request.parameters["priority"].uint64_param = 1
    whole, random, codes = request.SerializeToString(), np.random.default_rng(0), set()
    damaged = [whole[:end] for end in range(len(whole))] + [b"\x3a\x00" * 100_001]
    for place in random.integers(len(whole), size=150):
        damaged.append(whole[:place] + random.bytes(1) + whole[place + 1 :])
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        # Fields that the server does not know, of each wire type, are passed over.
        assert infer(whole + b"\x78\x81\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\x7a\x01a") == infer(whole)
        for message in damaged:
            codes.add(infer.future(message).code().name)
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_classification(peer):
    outputs = [triton.InferRequestedOutput("x", class_count=2)]
    classes = peer.infer("affine", [tensor("x", [[1, 3, 2]])], outputs=outputs).as_numpy("x")
    assert classes.tolist() == [[b"3.000000:1", b"2.000000:2"]]


def test_parameters_in_and_out(peer, client):
    upload(client, "dropout-over-grpc", DROPOUT)
    result = peer.infer("dropout-over-grpc", [tensor("x", np.ones((1, 64)))], parameters={"training": True})
    assert set(result.as_numpy("y").flat) == {0, 2}
    assert result.get_response().parameters["rngOffset.y"].int64_param == 64


def test_sequences(peer):
    def chunk(sequence_id, rows, **flags):
        return peer.infer("running_sum", [tensor("x", rows)], sequence_id=sequence_id, **flags).as_numpy("sum").tolist()

    assert chunk(17, [[1, 1], [2, 2]], sequence_start=True) == [[1, 1], [3, 3]]
    assert chunk("17", [[100, 0]], sequence_start=True, sequence_end=True) == [[100, 0]]
    assert chunk(17, [[3, 4]], sequence_end=True) == [[6, 7]]
    with refused("INVALID_ARGUMENT", "not open"):
        chunk(17, [[1, 1]])


def test_a_stream_keeps_its_order_and_outlives_an_error(peer):
    with streaming(peer) as reply:
        for step in range(200):
            flags = {"sequence_id": "long", "sequence_start": step == 0, "sequence_end": step == 199}
            peer.async_stream_infer("running_sum", [tensor("x", [[1, step]])], request_id=str(step), **flags)
            if step == 100:
                peer.async_stream_infer("absent", [tensor("x", X)])
                peer.async_stream_infer("affine", [tensor("x", [[1, 2]])])
        for step in range(200):
            result = reply()
            assert result.get_response().id == str(step)
            assert result.get_response().parameters["triton_final_response"].bool_param
            assert result.as_numpy("sum").tolist() == [[step + 1, step * (step + 1) / 2]]
            if step == 100:
                assert "no model 'absent'" in reply().message()
                assert "'x'" in reply().message()


def test_a_stream_ends_with_its_client_or_on_request_with_an_error(server):
    requests = [service_pb2.ModelInferRequest(model_name=name, id=name, inputs=[TYPED]) for name in ("no", "affine")]
    with stub(server) as methods:
        replies = list(methods.ModelStreamInfer(iter(requests)))
        assert [(each.infer_response.id, bool(each.error_message)) for each in replies] == [
            ("no", True),
            ("affine", False),
        ]
        with refused("NOT_FOUND"):
            list(methods.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")]))


def test_the_repository_and_statistics(peer):
    name = "loaded-over-grpc"

    def states():
        return [(each.version, each.state) for each in peer.get_model_repository_index().models if each.name == name]

    for model in (AFFINE, scaled(2, [3])):
        peer.load_model(name, config="{}", files={"file:1/model.json": json.dumps(model).encode()})
    assert states() == [("1", "READY"), ("2", "READY")]
    assert peer.infer(name, [tensor("x", X)]).as_numpy("y").tolist() == [[2, 4, 6], [8, 10, 12]]
    with refused("INVALID_ARGUMENT"):
        peer.infer(name, [tensor("other", X)])
    (counts,) = peer.get_inference_statistics(name, "2").model_stats
    assert (counts.inference_count, counts.execution_count, counts.batch_stats[0].batch_size) == (2, 1, 1)
    assert (counts.inference_stats.success.count, counts.inference_stats.fail.count) == (1, 1)
    assert {name, "affine"} <= {each.name for each in peer.get_inference_statistics().model_stats}
    peer.unload_model(name)
    assert states() == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")] and not peer.is_model_ready(name)
    with refused("FAILED_PRECONDITION", "unloaded"):
        peer.infer(name, [tensor("x", X)])
    peer.load_model(name)
    assert peer.infer(name, [tensor("x", X)], "1").as_numpy("z").tolist() == Z


def test_a_triton_repository_with_versions_labels_and_an_ensemble(tmp_path):
    repository = write(tmp_path / "repository", example_files())
    x, best = [tensor("x", [[1, 3, 2]])], [triton.InferRequestedOutput("scores", class_count=2)]
    with start_server(tmp_path, files=[repository], grpc_port=0) as server, connect(server) as peer:
        assert peer.get_model_metadata("classifier").versions == ["2", "10"]
        assert peer.infer("classifier", x, "2").as_numpy("scores").tolist() == [[2, 6, 4, -12]]
        assert peer.infer("classifier", x, outputs=best).as_numpy("scores").tolist() == [
            [b"30.000000:1:dog, small", "20.000000:2:émeu".encode()]
        ]
        result = peer.infer("pipeline", [tensor("RAW", [[1, 3, 2]], np.int16), tensor("GAIN", [[2]])])
        assert (result.as_numpy("SCORES").tolist(), result.as_numpy("TOTAL").tolist()) == ([[20, 60, 40, -120]], [[12]])

        config = peer.get_model_config("classifier").config
        assert (config.max_batch_size, config.version_policy.latest.num_versions) == (8, 2)
        assert config.output[0].label_filename == "labels.txt" and config.HasField("dynamic_batching")
        steps = peer.get_model_config("pipeline").config.ensemble_scheduling.step
        assert [dict(step.output_map) for step in steps] == [
            {"scores": "SCORES"},
            {"scaled": "features", "total": "TOTAL"},
        ]
        (tokeniser,) = [each for each in peer.get_model_repository_index().models if each.name == "tokeniser"]
        assert tokeniser.state == "UNAVAILABLE" and "python" in tokeniser.reason
        assert not peer.is_model_ready("tokeniser")

        changed = peer.get_model_config("classifier", as_json=True)["config"] | {"version_policy": {"all": {}}}
        peer.load_model("classifier", config=json.dumps(changed))
        assert peer.infer("classifier", x, "1").as_numpy("scores").tolist() == [[1, 3, 2, -6]]


@pytest.mark.slow
def test_a_message_of_100_megabytes(peer, client):
    x = np.arange(25_000_000, dtype=np.int32)
    assert np.array_equal(peer.infer(echo(client, "int32"), [tensor("x", x, np.int32)]).as_numpy("y"), x)
