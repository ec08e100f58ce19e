"""Reading .npy files, without a server."""

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill.wire import binary
from graphs import npy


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
