"""Loads whose masks are partly known while compiling, which LLVM gets wrong for AVX2 unless they are fenced."""

import numpy as np
import pytest

from core_helpers import Feeds, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.movement import pad, slice_axis
from graphmill_engine.core.reductions import reduce
from guard_pages import guarded_target
from processors import processor_of_kind

DTYPES = ["float32", "float64", "int32", "int64"]


def assert_gives(output, feeds, expected):
    with processor_of_kind("avx2") as processor:
        for at_end in True, False:
            plan = guarded_target(at_end, 1, processor).plan(list(feeds), [output], Compilation())
            np.testing.assert_array_equal(run_plan(plan, feeds)[0], expected, strict=True)


def counting(feeds, rows, *shape, dtype):
    """An array of distinct values, and its node, whose rows are counted only at run time."""
    array = np.arange(10, 10 + rows * np.prod(shape), dtype=dtype).reshape(rows, *shape)
    return array, feeds.given(array, (feeds.size(rows), *shape))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_over_a_row_that_is_all_padding(dtype):
    feeds = Feeds()
    array, x = counting(feeds, 3, 16, 1, 2, dtype=dtype)
    before, after = [1, 0, 1, 0], [1, 0, 0, 0]
    padded = np.pad(array, list(zip(before, after, strict=True)), constant_values=5)
    expected = padded.sum((2, 3), dtype, keepdims=True)
    assert_gives(reduce(pad(x, before, after, 5), "sum", [2, 3]), feeds, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(("width", "left", "right"), [(1, 0, 7), (2, 6, 0), (3, 1, 1), (4, 0, 12), (5, 9, 2)])
def test_neighbours_in_a_row_that_is_mostly_padding(dtype, step, width, left, right):
    feeds = Feeds()
    array, x = counting(feeds, 3, width, dtype=dtype)
    padded, expected = pad(x, [1, left], [1, right], 5), np.pad(array, [(1, 1), (left, right)], constant_values=5)
    count = (expected.shape[1] - 2) // step + 1
    first, second = (slice_axis(padded, 1, start, count, step) for start in (0, 1))
    assert_gives(first + second, feeds, expected[:, :-1:step] + expected[:, 1::step])
