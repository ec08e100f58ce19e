"""Tensors in JSON, without a server."""

import json

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill.wire import json_text, tensors


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("int64", [2**63 - 1, -(2**63), 2**53 + 1]),
        ("uint64", [2**64 - 1, 0]),
        ("int8", [-128, 127]),
        ("bool", [True, False]),
        ("float64", [0.1, 5e-324, 1.7976931348623157e308, "NaN", "Infinity", "-Infinity"]),
        ("float16", [0.5, 65504.0, "NaN"]),
        ("bfloat16", [0.5, "-Infinity"]),
    ],
)
def test_values_survive_the_round_trip(dtype, data):
    tensor = {"dtype": dtype, "shape": [len(data)], "data": data}
    parsed = json_text.loads(json.dumps({"inputs": {"x": tensor}}).encode(), 64)["inputs"]["x"]
    assert json.loads(json_text.dumps(tensors.encode_value(tensors.decode_value(parsed, None, "x")))) == tensor


def test_float32_is_written_with_enough_digits():
    array = np.random.default_rng(0).integers(0, 0x7F800000, 1000, np.uint32).view(np.float32)
    assert (np.array(json.loads(json_text.dumps(tensors.json_data(array))), np.float32) == array).all()


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("float32", "[1, 1e39]", r"float32 numbers, whose largest is 3.402823e\+38, but got 1e\+39"),
        ("float32", '["NaN", -1e39]', r"but got -1e\+39"),
        ("float16", "[70000]", "whose largest is 65504, but got 70000"),
        ("bfloat16", "[1e39]", r"bfloat16 numbers, .* but got 1e\+39"),
        ("float64", "[1e999]", "beyond 1e308"),
        ("int8", "[128]", "from -128 to 127, but got 128"),
        ("uint8", "[-1]", "but got -1"),
        ("int64", "[9223372036854775808]", "but got 9223372036854775808"),
        ("int64", "[9.223372036854775808e18]", "which are whole"),
        ("int32", "[1.5]", "but got 1.5"),
        ("int32", '["NaN"]', "but got nan"),
        ("bool", "[2]", "from 0 to 1"),
        ("float32", "[true]", "but got true"),
        ("float32", "true", "but got true"),
        ("float32", "[1, null]", "but got null"),
        ("float32", '["1.5"]', "but got '1.5'"),
        ("float", "[1]", "unknown dtype 'float'"),
    ],
)
def test_a_number_never_changes_silently(dtype, data, message):
    parsed = json_text.loads(f'{{"inputs": {{"x": {{"dtype": "{dtype}", "data": {data}}}}}}}'.encode(), 64)
    with pytest.raises(gm.InputError, match=message):
        tensors.decode_value(parsed["inputs"]["x"], None, "x")
