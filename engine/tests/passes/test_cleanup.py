import numpy as np

from core_helpers import compute
from graphmill_engine.core.elementwise import exp, tanh, with_gradient
from graphmill_engine.core.indexing import densify
from graphmill_engine.core.node import constant
from graphmill_engine.passes.cleanup import clean_up
from pass_helpers import ops_of, rewritten

# The reference cleans up too, so values are compared with numpy's own as well.


def test_gradient_marks_and_neutral_ops_go(feeds):
    x = feeds.uniform(feeds.size(2), 3)
    after = rewritten(clean_up, (0 + with_gradient(tanh(x), exp(x)) * 1 - 0) / 1, feeds)
    assert after is tanh(x)
    np.testing.assert_array_equal(compute([after], feeds)[0], np.tanh(feeds[x]))


def test_an_op_that_only_looks_neutral_stays(feeds):
    x = feeds.uniform(3)
    for output in 0 - x, 1 / x, x + constant([[0.0]]):
        assert rewritten(clean_up, output, feeds) is output


def test_small_constants_fold_so_that_other_rules_see_them(feeds):
    x = feeds.uniform(3)
    assert rewritten(clean_up, x * exp(constant(0.0)), feeds) is x
    assert rewritten(clean_up, x * (constant(2.0) + 1), feeds) is x * 3


def test_a_sparse_product_becomes_a_sum_of_rows(feeds):
    parts = [feeds.given(part) for part in ([0, 0, 2, 2], [4, 1, 3, 3], [0.5, 2, 1, -3])]
    table, dense = feeds.uniform(5, 2), np.array([[0, 2, 0, 0, 0.5], [0] * 5, [0, 0, 0, -2, 0]])
    after = rewritten(clean_up, densify(*parts, shape=(3, 5)) @ table, feeds)
    assert {"gather", "scatter"} <= set(ops_of(after)) and not {"densify", "matmul"} & set(ops_of(after))
    np.testing.assert_allclose(compute([after], feeds)[0], dense @ feeds[table])
