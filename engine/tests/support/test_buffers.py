import numpy as np
import pytest

from graphmill_engine.support.buffers import copy_into, has_short_rows


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "i8"])
@pytest.mark.parametrize("row", [2, 3, 4])
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)])
def test_short_rows_are_copied_as_numpy_copies_them(dtype, row, order):
    shape = np.take((30, 40, row), order)
    source = np.random.default_rng(0).integers(-2, 3, shape).astype(dtype).transpose(order)[::-1]
    assert has_short_rows(source)
    copy_into(target := np.empty(source.shape, dtype), source)
    np.testing.assert_array_equal(target, source)
