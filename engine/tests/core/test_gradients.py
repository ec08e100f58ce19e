"""Every gradient rule against central differences, in float64."""

import numpy as np
import pytest

from core_helpers import Feeds, assert_gradients_match_differences, compute
from graphmill_engine.core import compositions, elementwise, movement, sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.indexing import gather, gather_along, scatter
from graphmill_engine.core.node import OPS, constant
from graphmill_engine.core.products import convolution, transposed_convolution
from graphmill_engine.core.reductions import cumulative_sum, reduce
from graphmill_engine.core.walk import in_order
from graphmill_engine.support.errors import UnsupportedError

UNARY = "negate absolute sqrt exp expm1 log log1p sigmoid tanh erf sin cos tan arcsin arccos arctan sinh cosh arcsinh"
BINARY = "add subtract multiply divide remainder power maximum minimum"
WINDOWS = {"axes": (1, 2), "window": (2, 3), "strides": (2, 1), "dilations": (1, 2)}
ROWS = constant(np.array([[2, 0], [2, 3]]))
GEOMETRY = {"strides": (2, 1), "dilations": (1, 2), "groups": 2}

CASES = {
    **{name: (OPS[name], (2, 3)) for name in [*UNARY.split(), "arctanh"]},
    **{name: (OPS[name], (2, 1, 3), (4, 1)) for name in BINARY.split()},
    "arccosh": (lambda x: elementwise.arccosh(x + 1), (5,)),
    "select": (lambda x, y: elementwise.select(x > 0.5, x, y), (2, 3), (3,)),
    "reshape and transpose": (lambda x: movement.transpose(movement.reshape(x, (2, 3, 4)), (2, 0, 1)), (6, 4)),
    "broadcast": (lambda x: movement.broadcast(x, (2, 3, 4)), (3, 1)),
    "slice": (lambda x: movement.slice_axis(movement.slice_axis(x, 0, 1, 2), 1, 6, 3, -2), (4, 7)),
    "pad and crop": (lambda x: movement.pad(x, (1, -1), (2, 1), 3.0), (2, 3)),
    "concatenate": (lambda x, y: movement.concatenate([x, y, x], 1), (2, 3), (2, 1)),
    "windows": (lambda x: movement.windows(x, **WINDOWS), (2, 5, 6)),
    "fold": (lambda x: movement.fold(x, shape=(2, 5, 6), **WINDOWS), (2, 2, 2, 2, 3)),
    "gather": (lambda x: gather(x, ROWS, 1), (2, 4, 3)),
    "gather along": (lambda x: gather_along(x, ROWS, 1), (2, 4)),
    **{
        f"scatter {how}": (lambda x, y, how=how: scatter(x, ROWS, y, 0, how), (4, 3), (2, 2, 3))
        for how in ("add", "multiply", "maximum", "minimum")
    },
    "scatter replace": (lambda x, y: scatter(x, constant([3, 1]), y, 0, "replace"), (4, 3), (2, 3)),
    **{kind: (lambda x, kind=kind: reduce(x, kind, [0, 2]), (2, 3, 2)) for kind in ("sum", "prod", "max", "min")},
    "cumulative sum": (lambda x: cumulative_sum(x, axis=1), (2, 4)),
    "matmul": (lambda x, y: x @ y, (2, 3, 4), (4, 2)),
    "batched matmul": (lambda x, y: x @ y, (2, 1, 3, 4), (3, 4, 2)),
    "convolution": (lambda x, w: convolution(x, w, **GEOMETRY), (2, 6, 5, 4), (3, 2, 2, 6)),
    "transposed": (lambda y, w: transposed_convolution(y, w, (1, 6, 5, 4), **GEOMETRY), (1, 2, 3, 6), (3, 2, 2, 6)),
    "softmax": (lambda x: compositions.softmax(x, [1]), (2, 4)),
    "log softmax": (lambda x: compositions.log_softmax(x, [0]), (3, 2)),
    "log sum exp": (lambda x: compositions.log_sum_exp(x, [0, 1]), (3, 2)),
    "standardize": (lambda x: compositions.standardize(x, [1], 1e-3), (2, 5)),
    "checked": (lambda x: elementwise.checked(x, checks=sizes.require(x > 0, "Positive.")), (3,)),
}


def build(case):
    function, *shapes = CASES[case]
    feeds = Feeds()
    operands = [feeds.uniform(*shape, low=0.1, high=0.9) for shape in shapes]
    return function(*operands), operands, feeds


@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    assert_gradients_match_differences(*build(case))


def test_a_cast_passes_the_gradient_in_the_operands_type():
    feeds = Feeds()
    x = feeds.uniform(3)
    (found,) = compute(gradients(elementwise.cast(x, np.float32), constant([1, 2, 3], np.float32), [x]), feeds)
    np.testing.assert_array_equal(found, np.array([1.0, 2.0, 3.0]), strict=True)


def test_no_rule_is_left_out():
    covered = {node.op.name for case in CASES for node in in_order([build(case)[0]])}
    rules = {name: op.gradient for name, op in OPS.items() if op.gradient}
    assert {name for name, rule in rules.items() if ".core." in rule.__module__} <= covered


@pytest.mark.parametrize("size", [1, 4])
def test_a_broadcast_that_only_the_run_decides(size):
    feeds = Feeds()
    x = feeds.uniform(feeds.size(size), 2)
    assert_gradients_match_differences(movement.broadcast(x, (3, feeds.size(4), 2)), [x], feeds)


def test_a_product_with_zeros():
    feeds = Feeds()
    x = feeds.given([[2.0, 0.0, 3.0], [0.0, 5.0, 0.0]])
    assert_gradients_match_differences(reduce(x, "prod", [1]), [x], feeds)


def test_a_host_function_has_no_gradient_rather_than_zero():
    x = Feeds().uniform(3)
    with pytest.raises(UnsupportedError, match="has no gradient"):
        gradients(host(np.sort, x.dtype, x.shape, x), constant(1.0), [x])
