"""The wire formats by themselves, without a server."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphmill_engine as gm
from graphmill.problems import Refusal
from graphmill.wire import binary, json_text, tensors
from graphs import npy

NESTED = st.recursive(st.integers(-9, 9) | st.sampled_from([0.5, "[", None]), lambda inner: st.lists(inner, max_size=3))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (
        value.tolist() if isinstance(value, np.ndarray) else list(map(plain, value)) if type(value) is list else value
    )


@given(NESTED, NESTED)
@settings(derandomize=True, max_examples=150, deadline=None)
def test_the_fast_parser_keeps_any_nesting(first, second):
    document = {"inputs": {"a": first, "b": {"data": second}}, "outputs": ["z"]}
    assert plain(json_text.loads(json.dumps(document).encode(), 64)) == document


@pytest.mark.parametrize("value", [[1, [2]], [[1, 2], [3, [4]]], [[1, 2, 3], [4]], [[1], 2], [[1, []], [2, [3, 4]]]])
def test_raggedness_that_keeps_the_count_is_still_seen(value):
    parsed = json_text.loads(json.dumps({"inputs": {"x": value}}).encode(), 64)["inputs"]["x"]
    with pytest.raises(gm.InputError, match="Input 'x': The nesting is ragged"):
        tensors.typed_array(parsed, np.dtype("float32"), "Input 'x'")


@pytest.mark.parametrize("text", [r'{"\u0000": 1}', r'{"inputs": {"x": [1], "x\u0000": [2]}}', '{"a": 1, "a": 2}'])
def test_odd_keys_read_as_in_any_parser(text):
    assert plain(json_text.loads(text.encode(), 64)) == json.loads(text)


def test_json_is_read_without_simdjson_too(monkeypatch):
    monkeypatch.setattr(json_text, "simdjson", None)
    assert json_text.loads(b'{"inputs": {"x": [[1, 2.5]]}}', 64) == {"inputs": {"x": [[1, 2.5]]}}


@pytest.mark.skipif(json_text.simdjson is None, reason="needs simdjson")
def test_rectangular_numbers_come_as_arrays():
    inputs = json_text.loads(b'{"inputs": {"x": [[1, 2.5]], "y": {"shape": [1], "data": [7]}}}', 64)["inputs"]
    assert inputs["x"].dtype == np.float64
    assert inputs["y"]["data"].dtype == np.int64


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


@pytest.mark.parametrize("depth", [65, 2000, 100_000])
@pytest.mark.parametrize("start", ['{"inputs": {"x": %s}}', '{"graph": %s}', "%s"])
def test_deep_json_is_refused(start, depth):
    with pytest.raises(Refusal, match="--max-nesting"):
        json_text.loads((start % ("[" * depth + "1" + "]" * depth)).encode(), 64)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">f4").reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(3),
        np.array(True),
        np.zeros((0, 3), np.float16),
    ],
)
def test_npy_in_any_layout(array):
    read = binary.read_npy(memoryview(b"x" + npy(array))[1:], "x")
    assert read.tolist() == array.tolist()
    assert read.shape == array.shape
    assert read.flags.c_contiguous and read.flags.aligned and read.dtype.isnative


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([{}]), allow_pickle=True), "Pickled objects are never read"),
        (npy(np.zeros(4))[:-1], "needs 32 bytes, but has 31"),
        (npy(np.zeros(4)).replace(b"(4,), }          ", b"(40000000000,), }"), "needs 320,000,000,000 bytes"),
        (npy(np.zeros(4)).replace(b"(4,), } ", b"(-4,), }"), "none negative|damaged"),
        (npy(np.zeros(4))[:30], "damaged header"),
        (b"PK\x03\x04", "must be an .npy file"),
    ],
    ids=["pickle", "cut", "huge", "negative", "header", "zip"],
)
def test_bad_npy(content, message):
    with pytest.raises(gm.InputError, match=message):
        binary.read_npy(content, "x")
