import math

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.data.blocks import Column
from graphmill_engine.data.evaluation.totals import Total

RANDOM = np.random.default_rng(0)


def total(op, values, batch):
    parts = [Total("t", op).of(Column.singles(values[at : at + batch])) for at in range(0, len(values), batch)]
    for part in parts[1:]:
        parts[0].extend(part)
    return parts[0].value()


@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_sums_are_correctly_rounded(batch):
    values = RANDOM.normal(size=150) * 10.0 ** RANDOM.integers(-320, 280, 150)
    values = RANDOM.permutation([*values, *-values, 0.1, 1e-17])
    assert total("Sum", values, batch) == math.fsum(values) == 0.1 + 1e-17
    assert total("Mean", values, batch) == math.fsum(values) / len(values)


@pytest.mark.parametrize("scale", [1, 60, 1e4, 1e30])
def test_log_sum_has_the_same_bits_for_any_batches(scale):
    values = RANDOM.normal(size=(100, 5)) * scale
    results = [total("LogSum", values, batch) for batch in (1, 9, 100)]
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])
    np.testing.assert_allclose(results[0], np.logaddexp.reduce(values), 1e-14)


@pytest.mark.parametrize("batch", [1, 2, 9])
@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [
        ("Sum", [1, np.inf, 2], np.inf),
        ("Sum", [np.inf, 1, -np.inf], np.nan),
        ("Sum", np.int8([100, 100, 100]), 300),
        ("Mean", np.int8([1, 2]), 1.5),
        ("LogSum", [-np.inf, -np.inf], -np.inf),
        ("LogSum", [-np.inf, 0, -np.inf], 0),
        ("LogSum", [np.inf, 0, 1000], np.inf),
        ("LogSum", [np.nan, 0, 1000], np.nan),
        ("Prod", np.float32([2, -3, 7]), -42),
        ("Prod", np.float32([2.0**100, 2.0**100, 2.0**-100, 2.0**-100]), 1),
        ("Prod", [5.0, 0], 0),
        ("Prod", [np.inf, 0], np.nan),
        ("Max", [1, np.nan, 2], np.nan),
        ("Argmax", [1, 5, 2, 5], 1),
        ("Argmin", [1, np.nan, 0, np.nan], 1),
        ("All", [1, np.nan, 0.5], True),
        ("Any", [0.0, 0, 0], False),
    ],
)
def test_edges(op, values, expected, batch):
    np.testing.assert_equal(total(op, np.array(values), batch), expected)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_total_of_integers_is_exact_or_refused(batch):
    assert total("Sum", np.array([2**62, 2**62, -(2**62), 1]), batch) == 2**62 + 1
    for op in "Sum", "Prod":
        with pytest.raises(gm.InputError, match="does not fit in int64"):
            total(op, np.array([2**62, 2**62, 5]), batch)
