"""A request that follows a remembered layout must mean exactly what it would have meant as the first."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill.settings import Settings
from graphmill.wire import inference
from graphmill.wire.layouts import Layouts
from graphs import AFFINE

SETTINGS = Settings()
MODEL = SimpleNamespace(graph=gm.load(AFFINE), identity=object())
LISTS = [
    "[1, 2]",
    "[0.1, -2.5e-50]",
    "[ -0.0 , -0 ]",
    "[1, 2.0]",
    "[1]",
    "[1, 2, 3]",
    "[]",
    "[1, 2",
    "[1,, 2]",
    "[[1, 2]]",
    "[1, [2]]",
    "[300, -1]",
    "[65520, 1]",
    "[1e39, 1]",
    "[1e999, 1]",
    "[16777217, 9007199254740993]",
    "[9007199254740993, 0.5]",
    "[18446744073709551615, 0]",
    "[true, false]",
    "[null, NaN]",
    '["NaN", 1]',
    '["]", 1]',
    "[{}, 1]",
]


def meaning(decode, body, split=None):
    try:
        asked = decode(body, split)
    except gm.GraphmillError as error:
        return str(error)
    request = asked.request
    inputs = {
        name: (type(value), value.dtype, value.shape, repr(value.tolist())) for name, value in request.inputs.items()
    }
    rest = {name: getattr(asked, name) for name in asked.__dataclass_fields__ if name != "request"}
    return inputs, request.outputs, request.options, request.state, rest


def in_full(body, split):
    return inference.decode(memoryview(body), split, MODEL.graph, SETTINGS.options, SETTINGS.limits)


def check(bodies):
    """Each body after each other one."""
    for first in bodies:
        layouts = Layouts(SETTINGS)
        for body in (first, *bodies):
            body, split = body if isinstance(body, tuple) else (body.encode(), None)
            found = meaning(lambda text, split, known=layouts: known.decode(text, 0, split, MODEL), body, split)
            assert found == meaning(in_full, body, split), (first, body)


def tensor(data, datatype="FP32", name="x"):
    return f'{{"name": "{name}", "shape": [1, 2], "datatype": "{datatype}", "data": {data}}}'


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64", "UINT8", "INT64", "UINT64", "BOOL", "BYTES"])
def test_any_numbers(datatype):
    check([f'{{"inputs": [{tensor(data, datatype)}]}}' for data in LISTS])


def test_keys_in_other_places():
    outlines = [
        '{"id": "ID", "inputs": [X, W]}',
        '{"inputs": [W, X], "id": "ID", "parameters": {"priority": 2, "training": true, "rngOffset.z": 3}}',
        '{"inputs": [X], "outputs": [{"name": "xW", "parameters": {"classification": 1}}], "id": "é\\nID"}',
        '{"parameters": {"id": "ID"}, "inputs": [X]}',
        '{"parameters": {"id": "ID"}, "id": "a", "inputs": [X]}',
        '{"id": "ID", "id": "a", "inputs": [X]}',
        '{"parameters": {"id": "ID"}, "\\u0069d": "a", "inputs": [X]}',
        '{"data": LIST, "inputs": [' + tensor("[[7, 8]]") + "]}",
        '{"data": LIST, "inputs": [' + tensor("[7, 8]").replace("data", "d\\u0061ta") + "]}",
        '{"inputs": [X], "inputs": [' + tensor("[7, 8]") + "]}",
        '{"inputs": [X], "other": "' + "x" * 5000 + 'ID"}',
    ]
    bodies = [
        outline.replace("X", tensor("LIST"))
        .replace(" W", f" {tensor('[5, 6]', name='b')}")
        .replace("[W", f"[{tensor('[5, 6]', name='b')}")
        for outline in outlines
    ]
    check(
        [
            body.replace("ID", id_).replace("LIST", data)
            for body in bodies
            for id_, data in (("a", "[1, 2]"), ("b", "[3, 4]"))
        ]
    )


def test_binary_tensors():
    def body(content, request_id, flag=b"\x02", extra=0):
        inputs = [
            {"name": "flag", "shape": [], "datatype": "BOOL", "parameters": {"binary_data_size": 1}},
            {"name": "x", "shape": [1, 2], "datatype": "FP32", "parameters": {"binary_data_size": 8}},
        ]
        head = json.dumps({"id": request_id, "inputs": inputs}).encode()
        return head + flag + np.float32(content).tobytes(), len(head) + extra

    raw = np.float32([1, 2, 3]).tobytes(), 0
    check(
        [
            body([1, 2], "a"),
            body([3, 4], "bb", b"\0"),
            body([1], "a"),
            body([1, 2, 3], "a"),
            body([], "a", extra=9),
            raw,
        ]
    )


def test_a_known_outline_is_not_decoded_in_full(monkeypatch):
    layouts = Layouts(SETTINGS)
    layouts.decode(f'{{"id": "a", "inputs": [{tensor([1, 2])}]}}'.encode(), 0, None, MODEL)
    monkeypatch.delattr(inference, "decode")
    asked = layouts.decode(f'{{"id": "other", "inputs": [{tensor([3.5, 4])}]}}'.encode(), 0, None, MODEL)
    assert (asked.id, asked.request.inputs["x"].tolist()) == ("other", [[3.5, 4]])
