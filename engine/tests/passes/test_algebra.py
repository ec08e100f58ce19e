import numpy as np
import pytest

from graphmill_engine.core.elementwise import power, sigmoid, tanh
from graphmill_engine.core.movement import concatenate, pad, pad_axis, swap_last_axes, windows
from graphmill_engine.core.node import constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sequences import Recurrence, state
from graphmill_engine.passes import algebra
from pass_helpers import ops_of, rewritten


@pytest.mark.parametrize(("exponent", "ops"), [(2, ["multiply"]), (3, ["multiply"] * 2), (4, ["power"])])
def test_squares_and_cubes_become_products(feeds, exponent, ops):
    assert ops_of(rewritten(algebra.expand_powers, power(feeds.uniform(2, 3), exponent), feeds)) == ops


def test_padded_parts_that_fill_the_whole_are_joined(feeds):
    rows = feeds.size(2)
    a, b, c = (feeds.uniform(rows, width) for width in (1, 2, 3))
    total = pad_axis(c, 1, 3, 0) + pad_axis(a, 1, 0, 5) + pad_axis(b, 1, 1, 3)
    assert rewritten(algebra.join_padded_parts, total, feeds) is concatenate([a, b, c], 1)


@pytest.mark.parametrize(("width", "fill"), [(1, 0), (3, 0), (2, 1)], ids=["gap", "overlap", "not zeros"])
def test_other_padded_parts_stay_a_sum(feeds, width, fill):
    total = pad_axis(feeds.uniform(2), 0, 0, 2, fill) + pad_axis(feeds.uniform(width), 0, 4 - width, 0)
    assert rewritten(algebra.join_padded_parts, total, feeds) is total


def test_the_gradient_of_transposed_weights_is_made_the_right_way_round(feeds):
    x, g = feeds.uniform(4, 3), feeds.uniform(4, 2)
    gradient = swap_last_axes(swap_last_axes(x) @ g)
    assert rewritten(algebra.turn_weight_gradients, gradient, feeds) is swap_last_axes(g) @ x


def test_a_product_that_is_also_used_as_it_stands_is_not_made_twice(feeds):
    product = swap_last_axes(feeds.uniform(4, 3)) @ feeds.uniform(4, 3)
    both = swap_last_axes(product) + product
    assert rewritten(algebra.turn_weight_gradients, both, feeds) is both


@pytest.mark.parametrize(
    ("kind", "fill", "window"), [("sum", 0, (4, 4)), ("max", -np.inf, (4, 4)), ("sum", 1, (9, 8)), ("max", 0, (9, 8))]
)
def test_a_window_is_cut_to_its_image_if_the_padding_adds_nothing(feeds, kind, fill, window):
    padded = pad(feeds.uniform(2, 3, 4, high=0), (0, 1, 0), (0, 5, 4), fill)
    view = windows(padded, axes=(1, 2), window=(9, 8), strides=(9, 8), dilations=(1, 1))
    assert rewritten(algebra.trim_oversized_windows, reduce(view, kind, (3, 4)), feeds).inputs[0]["window"] == window


def normalised(feeds, deviation):
    product = feeds.uniform(feeds.size(5), 3) @ constant(feeds.array(3, 2))
    bias, mean, scale, shift = (constant(feeds.array(2)) for _ in range(4))
    return (product + bias - mean) / constant(deviation) * scale + shift


def test_a_normalisation_after_a_product_becomes_one_scale_and_one_shift(feeds):
    after = rewritten(algebra.collapse_normalisations, normalised(feeds, [0.5, 3.0]), feeds)
    assert ops_of(after) == ["matmul", "multiply", "add"]


def test_a_division_by_zero_is_not_folded_into_a_scale(feeds):
    assert "divide" in ops_of(rewritten(algebra.collapse_normalisations, normalised(feeds, [0.0, 3.0]), feeds))


def test_the_gates_of_a_recurrence_share_one_product(feeds):
    packing = feeds.packing([3, 1, 2])
    x, before = feeds.uniform(packing.rows, 2), state(object(), 0, np.float64, (packing.rows, 2))
    gate, candidate = (x + before @ constant(feeds.array(2, 2)) for _ in range(2))
    update = sigmoid(gate) * tanh(candidate)
    output = Recurrence(packing, (before,), (constant(0.5),), (update,), (1,)).value(update)
    after = rewritten(algebra.merge_gate_products, output, feeds)
    assert [ops_of(node).count("matmul") for node in (output, after)] == [2, 1]
