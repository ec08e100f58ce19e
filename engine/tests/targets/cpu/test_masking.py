"""Loads whose masks are partly known while compiling, which LLVM gets wrong for AVX2 unless they are fenced."""

import numpy as np
import pytest

from core_helpers import Feeds, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.movement import pad, slice_axis
from graphmill_engine.core.reductions import reduce
from guard_pages import guarded_target
from processors import processor_of_kind


def assert_gives(output, feeds, expected):
    with processor_of_kind("avx2") as processor:
        for at_end in True, False:
            plan = guarded_target(at_end, 1, processor).plan(list(feeds), [output], Compilation())
            np.testing.assert_array_equal(run_plan(plan, feeds)[0], expected, strict=True)


def padded_counts(feeds, dtype, shape, before, after):
    """A node of distinct values, padded with fives, and what it should hold."""
    array = np.arange(10, 10 + np.prod(shape), dtype=dtype).reshape(shape)
    expected = np.pad(array, list(zip(before, after, strict=True)), constant_values=5)
    return pad(feeds.given(array), before, after, 5), expected


@pytest.mark.parametrize(
    ("dtype", "shape", "before", "after", "axes"),
    [
        ("float32", [3, 16, 1, 2], [1, 0, 1, 0], [1, 0, 0, 0], (2, 3)),
        ("float64", [3, 16, 1, 2], [1, 0, 1, 0], [1, 0, 0, 0], (2, 3)),
        ("int32", [8, 2], [2, 0], [5, 2], (1,)),
    ],
)
def test_a_sum_that_takes_in_padding(dtype, shape, before, after, axes):
    feeds = Feeds()
    padded, expected = padded_counts(feeds, dtype, shape, before, after)
    assert_gives(reduce(padded, "sum", axes), feeds, expected.sum(axes, dtype, keepdims=True))


@pytest.mark.parametrize(
    ("dtype", "shape", "before", "after", "axis", "step"),
    [
        ("float32", [8, 8], [2, 5], [2, 5], 1, 2),
        ("float32", [1, 4], [0, 2], [0, 0], 1, 2),
        ("float64", [16, 1, 16], [0, 5, 0], [1, 5, 5], 2, 2),
        ("int32", [2, 9], [1, 5], [0, 5], 1, 2),
        ("int64", [5, 16], [0, 4], [1, 0], 0, 1),
    ],
)
def test_neighbours_in_a_padded_value(dtype, shape, before, after, axis, step):
    feeds = Feeds()
    padded, expected = padded_counts(feeds, dtype, shape, before, after)
    starts = np.arange(0, expected.shape[axis] - 1, step)
    first, second = (slice_axis(padded, axis, start, len(starts), step) for start in (0, 1))
    assert_gives(first + second, feeds, expected.take(starts, axis) + expected.take(starts + 1, axis))
