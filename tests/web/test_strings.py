"""Strings on every way in and out."""

import base64
import io

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper

import graphmill

CELLS = ["é", "", "NaN", "a\0", b"\xff\0\xd8"]
ECHO = {"version": 1, "inputs": [{"name": "x", "shape": [], "dtype": "string"}], "nodes": [], "outputs": ["x"]}
V1, V2 = "/v1/models/echo/evaluate", "/v2/models/echo/infer"


@pytest.fixture(scope="module", autouse=True)
def echo(server):
    server.client.put("/v1/models/echo", json=ECHO).raise_for_status()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_json(client):
    tensor = {"dtype": "string", "shape": [4], "data": CELLS[:4]}
    for value in tensor, CELLS[:4]:
        assert client.post(V1, json={"inputs": {"x": value}}).json()["outputs"]["x"] == tensor
    assert client.get("/v1/models/echo").json()["inputs"][0]["dtype"] == "string"
    for wrong in [1, 2], ["a", None]:
        assert "Expected strings" in client.post(V1, json={"inputs": {"x": wrong}}).json()["detail"]


def test_a_part_for_each_file(client):
    reply = client.post(V1, files=[("inputs/x", b"text"), ("inputs/x", CELLS[-1])])
    assert reply.json()["outputs"]["x"]["data"] == ["text", base64.b64encode(CELLS[-1]).decode()]


def test_numpys_own_strings(client):
    reply = client.post(V1, files={"inputs/x": npy(["é", "bc"])}, headers={"accept": "application/x-npz"})
    arrays = np.load(io.BytesIO(reply.content))
    assert (arrays["outputs/x"].tobytes(), arrays["sizes/outputs/x"].tolist()) == ("ébc".encode(), [2, 2])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"inputs/x": np.uint8([1, 2]), "sizes/x": [3, -1]}, "negative"),
        ({"inputs/x": np.uint8([1, 2]), "sizes/x": [1]}, "add up"),
        ({"inputs/x": [1.5], "sizes/x": [8]}, "uint8"),
        ({"sizes/x": [1]}, "no part"),
        ({"inputs/x": np.uint32([1 << 30]).view("U1")}, "not Unicode"),
        ({"inputs/x": np.array(["a"], object)}, "Pickled"),
    ],
)
def test_damaged_parts(client, parts, message):
    reply = client.post(V1, files={name: npy(array) for name, array in parts.items()})
    assert reply.is_client_error and message in reply.json()["detail"]


@pytest.mark.parametrize("value", [CELLS, np.array(CELLS, object), CELLS[:3], np.array(CELLS[:3])])
def test_the_python_client(server, value):
    with graphmill.Client(f"http://{server.address}") as client:
        found = client.evaluate("echo", {"x": value}).outputs["x"]
    assert (found.dtype, found.tolist()) == (object, list(value))


def test_tritons_client(server):
    http = pytest.importorskip("tritonclient.http")
    contents = np.array([cell if isinstance(cell, bytes) else cell.encode() for cell in CELLS], object)
    with http.InferenceServerClient(server.address) as client:
        assert client.get_model_metadata("echo")["inputs"][0]["datatype"] == "BYTES"
        assert client.get_model_config("echo")["input"][0]["data_type"] == "TYPE_STRING"
        given = http.InferInput("x", [5], "BYTES").set_data_from_numpy(contents)
        assert client.infer("echo", [given]).as_numpy("x").tolist() == contents.tolist()


def test_bytes_in_json_and_as_a_raw_body(client):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [4], "data": CELLS[:4]}
    assert client.post(V2, json={"inputs": [tensor]}).json()["outputs"] == [tensor]
    reply = client.post(V2, content=CELLS[-1], headers={"inference-header-content-length": "0"})
    assert reply.content.endswith(b"\3\0\0\0" + CELLS[-1])


@pytest.mark.parametrize("content", [b"\5\0\0\0ab", b"\1\0\0\0ab", b"\0\0", b""])
def test_damaged_bytes(client, content):
    head = b'{"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": %d}}]}'
    head %= len(content)
    reply = client.post(V2, content=head + content, headers={"inference-header-content-length": str(len(head))})
    assert reply.status_code == 400 and "each after its size" in reply.json()["error"]


@pytest.mark.parametrize(("dtype", "value"), [("int32", -3), ("int64", 2**60 + 1), ("uint8", 200), ("bool", True)])
def test_other_types_of_input_in_graph_json(client, dtype, value):
    graph = ECHO | {"inputs": [{"name": "x", "shape": [], "dtype": dtype}], "outputs": ["x", "y"]}
    graph["nodes"] = [{"name": "y", "op": "Negate", "inputs": ["x"]}]
    outputs = client.post("/v1/evaluate", json={"graph": graph, "inputs": {"x": [value]}}).json()["outputs"]
    assert outputs["x"] == {"dtype": dtype, "shape": [1], "data": [value]}
    assert outputs["y"]["data"] == [pytest.approx(-value)]


def test_arithmetic_on_strings_is_refused(client):
    graph = ECHO | {"nodes": [{"name": "y", "op": "Negate", "inputs": ["x"]}], "outputs": ["y"]}
    reply = client.post("/v1/evaluate", json={"graph": graph, "inputs": {"x": ["a"]}})
    assert reply.is_client_error and "got strings" in reply.json()["detail"]


def test_zip_map_gives_a_tensor_and_names_its_classes(client):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
        g(float[N, 2] x) => (float[N, 2] y) {y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)}""")
    maps = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(maps))
    (output,) = client.put("/v1/models/zipped", content=model.SerializeToString()).json()["outputs"]
    assert output["classes"] == ["no", "yes"]
    reply = client.post("/v1/models/zipped/evaluate", json={"inputs": {"x": [[0.25, 0.75]]}})
    assert reply.json()["outputs"]["y"] == {"dtype": "float32", "shape": [1, 2], "data": [0.25, 0.75]}


def test_strings_pass_through_a_call(client):
    call = {"name": "y", "op": "Call", "inputs": ["x"], "attributes": {"model": "echo"}}
    request = {"graph": ECHO | {"nodes": [call], "outputs": ["y"]}, "inputs": {"x": ["é"]}}
    assert client.post("/v1/evaluate", json=request).json()["outputs"]["y"]["data"] == ["é"]
