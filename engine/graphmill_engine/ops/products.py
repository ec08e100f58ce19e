"""Matrix products."""

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked, maximum, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import reshape, swap_last_axes
from graphmill_engine.core.node import Node, Shape, show_shape
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import COUNT, Attribute, integer
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import along, matching, reshape_samples, widest
from graphmill_engine.ops.reductions import reduce_as_cntk
from graphmill_engine.support.errors import ModelError

_SUM_OVER_SEQUENCE = -2


def _contracted(left: Shape, right: Shape, output_rank: int, checks: list[Node]) -> tuple[Shape, Shape, Shape]:
    """The axes that only the left operand has, the shared ones, and those that only the right one has."""
    count = len(right) - output_rank
    if count < 0:
        raise ModelError(f"An outputRank of {output_rank} is more than the rank of {show_shape(right)}.")
    padded = (1,) * (count - len(left)) + left
    own, shared = padded[: len(padded) - count], padded[len(padded) - count :]
    message = "Cannot multiply {} by {}: the first must end as the second begins, with {}."
    if shared != right[:count] and shared == right[::-1][:count]:
        message += " The second has its axes in reverse order: shapes are in numpy order, as in CNTK's Python API."
    pairs = zip(shared, right, strict=False)
    return own, tuple(sizes.unify(*pair, checks, message, left, right, right[:count]) for pair in pairs), right[count:]


def _product(call: Call, x: Tensor, weights: Tensor, output_rank: int) -> Tensor:
    like = widest([x, weights])
    x, weights = (along(operand, like) for operand in matching(x, weights))
    checks: list[Node] = []
    left, shared, right = _contracted(x.sample_shape, weights.sample_shape, output_rank, checks)
    x = x.holding(checked(x.node, checks=checks))
    depth, width = sizes.product(shared), sizes.product(right)
    matrix = reshape_samples(weights, (depth, width))
    if weights.batched:
        rows = reshape_samples(x, (sizes.product(left), depth))
        product = reduce(rows * swap_last_axes(matrix), "sum", [2]) if width == 1 else rows @ matrix
    elif len(shared) == 1 and (indices := call.lowering.notes.get(("one-hot indices", x.node))) is not None:
        product = select(reshape(indices, (*indices.shape, 1)) < 0, 0, gather(matrix, maximum(indices, 0)))
    else:
        product = reshape_samples(x, (*left, depth) if x.batched else (sizes.product(left), depth)) @ matrix
    return like.holding(reshape(product, (*product.shape[: like.batched], *left, *right)))


@declare(
    "Times",
    "x weights",
    "The matrix product of each sample: the last axes of x meet all but the last outputRank axes of the weights.",
    Attribute("outputRank", COUNT, 1, "How many axes of the weights stay in the result."),
    Attribute("inferInputRankToMap", integer(-2), -1, "-2 sums the products over the sequence; all else is ignored."),
)
def _times(call: Call, x: Tensor, weights: Tensor) -> Tensor:
    product = _product(call, x, weights, call["outputRank"])
    if call["inferInputRankToMap"] == _SUM_OVER_SEQUENCE:
        return reduce_as_cntk(product, "Sum", ["sequence"], keep=False)
    return product


@declare(
    "TransposeTimes",
    "x weights",
    "x times the transpose of the weights: a matrix, or a vector that is taken as one row.",
    Attribute("outputRank", integer(1, 1), 1, "CNTK allows only 1.", inert=True),
)
def _transpose_times(call: Call, x: Tensor, weights: Tensor) -> Tensor:
    shape = weights.sample_shape
    if len(shape) > 2:
        raise ModelError(f"Expected weights with at most two axes, but got {show_shape(shape)}.")
    if len(shape) < 2:
        return _product(call, x, weights.holding(reshape_samples(weights, (sizes.product(shape), 1))), 1)
    return _product(call, x, weights.holding(swap_last_axes(weights.node)), 1)
