"""JSON reads the same with the fast path and without it."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphmill_engine as gm
from graphmill.wire import json_arrays, json_text, tensors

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
    monkeypatch.setattr(json_arrays, "simdjson", None)
    assert json_text.loads(b'{"inputs": {"x": [[1, 2.5]]}}', 64) == {"inputs": {"x": [[1, 2.5]]}}


@pytest.mark.skipif(json_arrays.simdjson is None, reason="needs simdjson")
def test_rectangular_numbers_come_as_arrays():
    inputs = json_text.loads(b'{"inputs": {"x": [[1, 2.5]], "y": {"shape": [1], "data": [7]}}}', 64)["inputs"]
    assert inputs["x"].dtype == np.float64
    assert inputs["y"]["data"].dtype == np.int64


@pytest.mark.parametrize("depth", [65, 2000, 100_000])
@pytest.mark.parametrize("start", ['{"inputs": {"x": %s}}', '{"graph": %s}', "%s"])
def test_deep_json_is_refused(start, depth):
    with pytest.raises(gm.LimitError, match="--max-nesting"):
        json_text.loads((start % ("[" * depth + "1" + "]" * depth)).encode(), 64)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("start", ['{"inputs": {"x": %s}}', '{"inputs": [{"data": %s}]}', '{"graph": %s}', "%s"])
@pytest.mark.parametrize("innermost", ["[1]", "[]", "{}", '["["]'])
def test_the_limit_on_nesting_is_exact(monkeypatch, fast, start, innermost):
    if not fast:
        monkeypatch.setattr(json_arrays, "simdjson", None)
    text, depth = start % f"[[{innermost}]]", start.count("{") + start.count("[") + 3
    assert plain(json_text.loads(text.encode(), depth)) == json.loads(text)
    with pytest.raises(gm.LimitError, match="--max-nesting"):
        json_text.loads(text.encode(), depth - 1)
