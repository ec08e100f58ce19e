"""Alike kernels are printed once, and each still computes its own result."""

import numpy as np
import pytest

from core_helpers import Feeds, compute
from graphmill_engine.core.elementwise import cast, maximum, tanh
from graphmill_engine.core.movement import pad_axis
from graphmill_engine.core.node import INT32, constant
from graphmill_engine.targets.cpu.target import CpuTarget


@pytest.fixture
def feeds():
    return Feeds(dtype=np.float32)


@pytest.fixture
def printed(monkeypatch):
    cells, write = [], CpuTarget._write
    monkeypatch.setattr(CpuTarget, "_write", lambda target, cell: cells.append(cell) or write(target, cell))
    return cells


def assert_agrees_with_numpy(outputs, feeds):
    for found, expected in zip(compute(outputs, feeds, "cpu"), compute(outputs, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_layers_with_their_own_weights_and_scales_are_printed_once(feeds, printed):
    node = feeds.uniform(feeds.size(5), 40)
    for layer in range(12):
        node = tanh(node @ constant(feeds.array(40, 40)) * (0.2 + layer / 100) + constant(feeds.array(40)))
    assert_agrees_with_numpy([node], feeds)
    assert len(printed) == 1


def test_integers_that_differ_are_loaded_too(feeds, printed):
    x = cast(feeds.uniform(37) * 100, INT32)
    assert_agrees_with_numpy([x - zero for zero in (3, -128, 77, 5)], feeds)
    assert len(printed) == 2


def test_a_number_that_makes_the_code_quicker_stays_in_it(feeds, printed):
    x = feeds.given(np.arange(-20, 20, dtype=np.int32))
    assert_agrees_with_numpy([x // divisor for divisor in (2, 3, 5, 7)], feeds)
    assert len(printed) == 4


def test_kernels_that_read_one_buffer_twice_differ_from_those_that_read_two(feeds):
    x, y, z = (feeds.uniform(30) for _ in range(3))
    assert_agrees_with_numpy([maximum(x, y) - x, maximum(x, y * 1.5) - y, maximum(z, x) - x, maximum(y, z) - x], feeds)


def test_zeros_keep_their_signs(feeds):
    x, y = feeds.given(np.ones(9, np.float32)), feeds.given(np.ones(9, np.float32))
    outputs = [x * 0.0, y * -0.0, pad_axis(x, 0, 1, 0, 0.0), pad_axis(y, 0, 1, 0, -0.0)]
    assert [np.signbit(value[0]) for value in compute(outputs, feeds, "cpu")] == [False, True, False, True]
