import pytest

from graphmill_engine.core.elementwise import tanh
from graphmill_engine.core.movement import concatenate, pad_axis, reshape, slice_axis, transpose, windows
from graphmill_engine.core.node import constant
from graphmill_engine.core.reductions import argreduce, reduce
from graphmill_engine.passes.layout import sink_transposes
from pass_helpers import ops_of, rewritten


def pooled(x):
    view = windows(x, axes=(2, 3), window=(2, 2), strides=(1, 2), dilations=(1, 1))
    return reshape(reduce(view, "max", (4, 5)), view.shape[:4])


BETWEEN = {
    "activation": tanh,
    "scale for each channel": lambda x: x * constant([[[1.0]], [[2.0]], [[3.0]]]),
    "residual": lambda x: tanh(x) + x,
    "padding": lambda x: pad_axis(x, 2, 1, 2),
    "slice": lambda x: slice_axis(x, 3, 1, 2, 2),
    "join": lambda x: concatenate([x, tanh(x)], 1),
    "search": lambda x: argreduce(x, kind="max", axis=2),
    "pooling": pooled,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_transpose_sinks_until_it_meets_its_inverse(feeds, name):
    channels_first = transpose(feeds.uniform(feeds.size(2), 4, 6, 3), (0, 3, 1, 2))
    output = transpose(BETWEEN[name](channels_first), (0, 2, 3, 1))
    assert ops_of(output).count("transpose") == 2
    assert "transpose" not in ops_of(rewritten(sink_transposes, output, feeds))


def test_a_transpose_stays_on_the_smaller_operand(feeds):
    output = transpose(feeds.uniform(1, 3, 2), (0, 2, 1)) + feeds.uniform(4, 2, 3)
    assert rewritten(sink_transposes, output, feeds) is output


def test_a_scaling_moves_before_a_reshape(feeds):
    x = feeds.uniform(2, 6)
    assert rewritten(sink_transposes, reshape(x, (3, 4)) * 2, feeds) is reshape(x * 2, (3, 4))
