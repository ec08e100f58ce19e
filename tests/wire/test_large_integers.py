"""An integer that no float64 can hold keeps its digits, by whichever way it comes and whatever stands beside it."""

import io
import json

import numpy as np
import pytest

import graphmill
import graphmill_engine as gm
from graphmill.client import calls
from graphmill.commands.inputs import read_inputs
from graphmill.settings import Settings
from graphs import DROPOUT, embedding, onnx_model, problem

BIG = 2**53 + 1
EXACT = [
    ("int64", [[BIG, 1.0]]),
    ("int64", [[1.0, BIG]]),
    ("int64", [[-BIG, 2e0], [-(2**63), 2**63 - 1]]),
    ("int64", [[1, BIG], [2.0, 3.0]]),
    ("int64", [[BIG - 1, float(BIG - 2)]]),
    ("uint64", [[2**64 - 1, 1.0]]),
    ("uint64", [[0.0, 1], [BIG, 2**63 + 1]]),
]
UNCLEAR = ["9007199254740993.0", "-9007199254740993.0", "9.007199254740993e15"]


def identity(dtype):
    return onnx_model(f"g({dtype}[N,2] x) => ({dtype}[N,2] y) {{y = Identity(x)}}")


def flat(rows):
    return [number for row in rows for number in row]


def assert_exact(found, rows):
    assert [(type(number), number) for number in found] == [(int, number) for number in flat(rows)]


@pytest.fixture(scope="module", autouse=True)
def models(server):
    for dtype in "int64", "uint64":
        server.client.put(f"/v1/models/{dtype}", content=identity(dtype)).raise_for_status()


@pytest.mark.parametrize(("dtype", "rows"), EXACT)
def test_in_every_form_of_json(client, dtype, rows):
    shape = [len(rows), 2]
    for x in rows, {"data": rows}, {"dtype": dtype, "shape": shape, "data": flat(rows)}:
        reply = client.post(f"/v1/models/{dtype}/evaluate", json={"inputs": {"x": x}})
        assert_exact(reply.json()["outputs"]["y"]["data"], rows)
    for data in rows, flat(rows):
        x = {"name": "x", "datatype": dtype.upper(), "shape": shape, "data": data}
        reply = client.post(f"/v2/models/{dtype}/infer", json={"inputs": [x]})
        assert_exact(reply.json()["outputs"][0]["data"], rows)
    from_command_line = read_inputs(gm.load(identity(dtype)), [json.dumps(rows)], None, Settings())
    assert_exact(from_command_line["x"].ravel().tolist(), rows)


@pytest.mark.parametrize("number", UNCLEAR)
def test_a_float_that_stands_for_several_integers_is_refused(client, number):
    for x in "[[N, 1]]", "[[1.0, N]]", '{"dtype": "float64", "data": [[N, 1]]}':
        reply = client.post("/v1/models/int64/evaluate", content=f'{{"inputs": {{"x": {x}}}}}'.replace("N", number))
        assert "lost its last digits" in problem(reply, 422)
    for datatype in "INT64", "FP64":
        x = f'{{"name": "x", "datatype": "{datatype}", "shape": [1, 2], "data": [1, {number}]}}'
        reply = client.post("/v2/models/int64/infer", content=f'{{"inputs": [{x}]}}')
        assert "lost its last digits" in reply.json()["error"]


def test_indices_lengths_and_offsets_are_not_rounded_either(client):
    def refusal(graph, **request):
        return problem(client.post("/v1/evaluate", json={"graph": graph, **request}), 422)

    sequences = embedding(["batch", "sequence"])
    assert str(BIG) in refusal(sequences, inputs={"x": {"indices": [BIG, 1.0], "lengths": [2]}})
    assert str(BIG + 2) in refusal(sequences, inputs={"x": {"indices": [1], "lengths": [BIG, 2.0]}})
    state = {"rngOffset": {"y": float(BIG)}}
    assert "should be a valid integer" in refusal(DROPOUT, inputs={"x": [[1] * 64]}, state=state)


def test_large_floats_are_still_floats(client):
    model = onnx_model("g(double[N] x) => (double[N] y) {y = Identity(x)}")
    for x in [1e17, 0.5, BIG], [-3e38, 0.5]:
        reply = client.post("/v1/evaluate", files={"graph": model, "request": json.dumps({"inputs": {"x": x}})})
        assert reply.json()["outputs"]["y"]["data"] == list(map(float, x))


@pytest.mark.parametrize(("dtype", "rows"), EXACT)
def test_through_the_python_client(server, dtype, rows):
    with graphmill.Client(server.url) as api:
        assert_exact(api.evaluate(dtype, {"x": rows}).outputs["y"].ravel().tolist(), rows)


@pytest.mark.parametrize("x", [gm.Sequences([[BIG], [1.0]], [1, 1]), [np.array([[BIG]]), np.array([[1.0]])]])
def test_the_client_joins_sequences_without_rounding(x):
    call = calls.evaluate("m", {"x": x})
    assert np.load(io.BytesIO(call.parts["inputs/x"])).tolist() == [[BIG], [1]]


TEXT_FORMATS = {
    "csv": "a,b\n1,2.0\n{},{}\n",
    "decimal commas": "1;2,0\n{};{}\n",
    "ctf": "|x 1 2.0\n|x {} {}\n",
    "sparse ctf": "|x 0:1 1:2.0\n|x 0:{} 1:{}\n",
    "libsvm": "1:1 2:2.0\n1:{} 2:{}\n",
    "kaldi": "a [\n1 2.0 ]\nb [\n{} {} ]\n",
}


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a long double that holds 64 bits")
@pytest.mark.parametrize("text", TEXT_FORMATS.values(), ids=TEXT_FORMATS)
@pytest.mark.parametrize(
    ("dtype", "cells", "expected"),
    [
        ("int64", [BIG, 1 - 2**63], [BIG, 1 - 2**63]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("int64", ["900719925474099e3", 1], [900719925474099000, 1]),
    ],
)
def test_in_data_files(client, text, dtype, cells, expected):
    reply = client.post(f"/v1/models/{dtype}/evaluate-data?stream=true&labels=none", content=text.format(*cells))
    *lines, _ = map(json.loads, reply.text.splitlines())
    assert [line["outputs"]["y"] for line in lines] == [[[1, 2]], [expected]], reply.text


def test_in_a_data_file_that_is_written(tmp_path):
    gm.data.write("d.ctf", [{"x": [[BIG, 1.0]]}], root=tmp_path)
    assert (tmp_path / "d.ctf").read_text() == f"0 |x {BIG} 1\n"
