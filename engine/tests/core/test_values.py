"""What callers give as values: nothing changes silently, and a mistake is an InputError."""

import ml_dtypes
import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.core.values import as_array, concatenated, with_names_for_non_finite


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([2**53 + 1, 1.0], "int64", [2**53 + 1, 1]),
        ([2**64 - 1, 2.0], "uint64", [2**64 - 1, 2]),
        ([1, -(2.0**53), 2**53 + 1], "int64", [1, -(2**53), 2**53 + 1]),
        (np.array([2.0**60, 1]), "int64", [2**60, 1]),
        (np.float32([2**63]), "uint64", [2**63]),
        ([np.array([2**53 + 1]), np.array([1.0])], "int64", [[2**53 + 1], [1]]),
        ([np.array([2**64 - 1], np.uint64), np.array([1])], "uint64", [[2**64 - 1], [1]]),
        (((True, 2), [np.float16(0.5), np.array(3)]), "float32", [[1, 2], [0.5, 3]]),
        ([np.arange(2), np.ones(2)], "int8", [[0, 1], [1, 1]]),
        ([np.arange(2), ["-Infinity", 3]], "float16", [[0, 1], [-np.inf, 3]]),
        (np.array(["Infinity"]), "float32", [np.inf]),
        ([ml_dtypes.bfloat16(2)], "int32", [2]),
        (np.array([1.5], ml_dtypes.bfloat16), "float32", [1.5]),
        ([-8, 7], ml_dtypes.int4, [-8, 7]),
        ([448, 0.5], ml_dtypes.float8_e4m3fn, [448, 0.5]),
        ([1j, 2], "complex64", [1j, 2]),
        (np.array([1j]), "complex64", [1j]),
        (range(3), "float32", [0, 1, 2]),
        (True, "float32", 1),
        ([], "int32", []),
    ],
)
def test_conversions(value, dtype, expected):
    array = as_array(value, np.dtype(dtype))
    assert (array.dtype, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.array([2**63], np.uint64), "int64", "but got 9223372036854775808"),
        (np.array([2.0**63]), "int64", "which are whole"),
        ([[1, 2], [3, None]], "float32", r"but got None\. It is at \[1\]\[1\]"),
        (np.array([0, np.nan]), "int32", "but got nan"),
        (np.array([0.5], ml_dtypes.bfloat16), "int32", "but got 0.5"),
        ([8], ml_dtypes.int4, "from -8 to 7, but got 8"),
        (np.array([70000]), "float16", "whose largest is 65504, but got 70000"),
        ([1e6], ml_dtypes.float8_e5m2, "whose largest is 57344"),
        (["NaN"], ml_dtypes.float4_e2m1fn, "but got nan"),
        ([1j], "int32", "but got 1j"),
        ({"data": [1]}, "float32", "but got {'data'"),
        (np.array([b"1"]), "float32", "but got b'1'"),
        (np.zeros(1, "datetime64[s]"), "int64", "but got datetime64"),
        ([np.zeros(2), np.zeros(3)], "float32", r"\[0\] has 2 items, but \[1\] has 3 items"),
        ([[1], 2], "float32", r"\[0\] has 1 items, but \[1\] is a single value"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_refusals(value, dtype, message):
    with pytest.raises(gm.InputError, match=message):
        as_array(value, np.dtype(dtype))


@pytest.mark.parametrize("declared", ["int64", "float64", "float32"])
def test_a_large_float_from_json_is_no_integer_whatever_type_it_passes_through(declared):
    with pytest.raises(gm.InputError, match="may have lost its last digits"):
        as_array(as_array([1, 2.0**53], np.dtype(declared), from_json=True).reshape(2, 1), np.dtype("int64"))


@pytest.mark.parametrize(
    ("parts", "dtype"),
    [([[2**53 + 1], [2.0**60]], "int64"), ([[2**64 - 1, 1.0]], "uint64"), ([[2.0**60], [1]], "float64")],
)
def test_joining_keeps_large_integers_whole_and_floats_floats(parts, dtype):
    joined = concatenated(parts)
    assert (joined.dtype, joined.tolist()) == (dtype, [number for part in parts for number in part])


def test_json_never_becomes_an_array_of_strings():
    """This one would take 4 TB."""
    with pytest.raises(gm.InputError, match="but got 'xxx"):
        as_array(["x" * 10**6] + [1] * 10**6, np.dtype("float32"), from_json=True)


def test_a_list_that_holds_itself():
    endless = []
    endless.append(endless)
    with pytest.raises(gm.InputError, match="deeper than any array"):
        as_array(endless, np.dtype("float32"))


def test_names_for_non_finite_numbers():
    array = np.array([[np.nan, np.inf], [-np.inf, 1]], np.float32)
    assert with_names_for_non_finite(array) == [["NaN", "Infinity"], ["-Infinity", 1]]
