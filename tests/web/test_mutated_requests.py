"""Valid requests with one part changed at random get an answer or a 4xx, never a 500."""

import copy
import json
import random

import numpy as np
import pytest

from graphs import RUNNING_SUM, X, npy

ODD = [
    *(None, True, 0, -1, 1, 2, 0.5, 2**31, 2**63, 2**64, 10**30, 1e308, float("nan")),
    *("", "x", "sum", "all", "batch", "NaN", "\0", "x.lengths", "x.indices", "bfloat16", "BOOL", "UINT64"),
    *([], [[]], [0], [0, 0], [-1], [2**62, 2**62], [[1], 2], [None], ["x", "x"], [1] * 70, {}, {"": []}, {"data": []}),
]
EVALUATION = {
    "inputs": {"x": {"dtype": "float32", "shape": [3, 2], "data": [1, 2, 3, 4, 5, 6], "lengths": [2, 1]}},
    "outputs": ["sum", "x"],
    "reductions": [{"name": "r", "of": "sum", "op": "Argmax", "axis": [0], "keepDimensions": True}],
    "gradients": {"of": "sum", "wrt": ["x"], "weights": [[[1, 1], [1, 1]], [[1, 1]]]},
    "options": {"training": False},
    "device": "cpu",
    "timeout": 60,
}
STREAM = {
    "inputs": {"x": {"indices": [0, [0, 1]], "values": [1, [2, 3]], "lengths": [2]}},
    "state": {"recurrent": {"before": {"shape": [1, 2], "data": [1, 2]}}, "rngOffset": {}},
}
INFERENCE = {
    "id": "1",
    "parameters": {"binary_data_output": True, "timeout": 60_000_000, "sequence_id": 1, "sequence_start": True},
    "inputs": [
        {"name": "x", "shape": [3, 2], "datatype": "FP32", "data": [1, 2, 3, 4, 5, 6], "parameters": {}},
        {"name": "x.lengths", "shape": [2], "datatype": "INT32", "data": [2, 1]},
    ],
    "outputs": [{"name": "sum", "parameters": {"classification": 1, "binary_data": False}}, {"name": "x.lengths"}],
}
ROUNDS = [pytest.param(60, id="short"), pytest.param(2500, id="long", marks=pytest.mark.slow)]


def mutated(document, chance):
    document = copy.deepcopy(document)
    places, pending = [], [document]
    for container in pending:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                pending.append(container[key])
    container, key = chance.choice(places)
    if chance.random() < 0.15:
        del container[key]
    else:
        container[key] = chance.choice(ODD)
    return document


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("/v1/models/running_sum/evaluate", EVALUATION),
        ("/v1/models/running_sum/evaluate", STREAM),
        ("/v2/models/running_sum/infer", INFERENCE),
        ("/v1/evaluate", {"graph": RUNNING_SUM, "inputs": {"x": [[[1, 2]]]}}),
    ],
    ids=["evaluation", "stream", "inference", "graph"],
)
def test_json(client, path, document, rounds):
    assert client.post(path, json=document).status_code == 200
    chance = random.Random(rounds)
    for _ in range(rounds):
        body = json.dumps(mutated(document, chance))
        assert client.post(path, content=body).status_code < 500, body


@pytest.mark.parametrize("rounds", ROUNDS)
def test_multipart(client, rounds):
    parts = {"request": '{"outputs": ["z"]}', "inputs/x": npy(np.float32(X))}
    headers = {"content-type": "multipart/form-data; boundary=edge"}
    whole = client.build_request("POST", "/", files=parts, headers=headers).read()
    assert client.post("/v1/models/affine/evaluate", content=whole, headers=headers).status_code == 200
    chance = random.Random(rounds)
    for _ in range(rounds):
        start = chance.randrange(len(whole))
        inserted = bytes([chance.choice(b"\0\r\n-'\"(){},:;<>019bcfiuOSUV\xff")])
        body = whole[:start] + inserted + whole[start + chance.choice([0, 1, 1, 1, 9]) :]
        assert client.post("/v1/models/affine/evaluate", content=body, headers=headers).status_code < 500, body
