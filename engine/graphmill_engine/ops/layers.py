"""Layers and activations for graphs that people write. In CNTK these are blocks of other ops, with the same values."""

from collections.abc import Sequence

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import mean
from graphmill_engine.core.elementwise import absolute, cast, maximum, minimum, power, select, sigmoid, sqrt, tanh
from graphmill_engine.core.movement import broadcast, pad_axis, reshape, slice_axis, split, transpose, windows
from graphmill_engine.core.node import Node, Size, constant, show_shape
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import BOOLEAN, COUNT, NUMBER, POSITIVE, REQUIRED, Attribute, choice
from graphmill_engine.ops.declarations import Call, apply_op, declare
from graphmill_engine.ops.elementwise import plain_op
from graphmill_engine.ops.operands import align, floating, matching, require_static, sample_axes, widened
from graphmill_engine.ops.recurrence import recur
from graphmill_engine.support.errors import ModelError

_ACTIVATIONS = ("ReLU", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "ELU", "LeakyReLU", "SELU", "Softplus", "Swish")
_EPSILON = Attribute("epsilon", NUMBER, 1e-5, "Added to the standard deviation.")
_BLOCK_SIZE = Attribute("blockSize", POSITIVE, REQUIRED, "The height and width of a block.")
_BACKWARDS = Attribute("goBackwards", BOOLEAN, False, "Run from each sequence's last step to its first.")


def _scalar(value: float, like: Tensor) -> Tensor:
    return Tensor(constant(value, like.node.dtype))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x.holding(x.node * factor)


def _expect_shape(name: str, tensor: Tensor, shape: Sequence[Size]) -> None:
    if (actual := require_static(tensor, name).shape) != tuple(shape):
        hint = " That is the reverse: shapes are in numpy's order." if actual == tuple(shape)[::-1] else ""
        raise ModelError(f"Expected the shape {show_shape(shape)} for {name!r}, but got {show_shape(actual)}.{hint}")


@declare("ElementDivide", "x y", "`x / y`, with broadcasting. As in CNTK, dividing by 0 gives 0.")
def _divide(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return apply_op(call, "ElementTimes", x, apply_op(call, "Reciprocal", y))


plain_op("ElementMax", "x y", "The larger of `x` and `y`, with broadcasting.", maximum)
plain_op("ElementMin", "x y", "The smaller of `x` and `y`, with broadcasting.", minimum)
plain_op("Softsign", "x", "`x / (1 + abs(x))`.", lambda x: x / (absolute(x) + 1))
plain_op("Swish", "x", "`x * sigmoid(x)`.", lambda x: x * sigmoid(x))


@declare(
    "LeakyReLU",
    "x",
    "`x`, or `alpha * x` where it is negative.",
    Attribute("alpha", NUMBER, 0.01, "The slope below 0."),
)
def _leaky_relu(call: Call, x: Tensor) -> Tensor:
    node = floating(x)
    return x.holding(select(node < 0, node * call["alpha"], node))


@declare("PReLU", "alpha x", "`x`, or `alpha * x` where it is negative, with a learned `alpha`.")
def _parametric_relu(call: Call, alpha: Tensor, x: Tensor) -> Tensor:
    like, (slope, node) = align(alpha, x)
    return like.holding(select(node < 0, node * slope, node))


@declare(
    "SELU",
    "x",
    "`gamma * x`, or `gamma * alpha * (exp(x) - 1)` where `x` is negative.",
    Attribute("alpha", NUMBER, 1.6732632423543772, "The scale of the negative part."),
    Attribute("gamma", NUMBER, 1.0507009873554805, "The scale of the whole."),
)
def _selu(call: Call, x: Tensor) -> Tensor:
    node = floating(x)
    return x.holding(select(node < 0, apply_op(call, "ELU", x).node * call["alpha"], node) * call["gamma"])


@declare(
    "HardSigmoid",
    "x",
    "`alpha * x + beta`, clipped to the range from 0 to 1.",
    Attribute("alpha", NUMBER, 0.2, "The slope."),
    Attribute("beta", NUMBER, 0.5, "The value at 0."),
)
def _hard_sigmoid(call: Call, x: Tensor) -> Tensor:
    return x.holding(maximum(minimum(floating(x) * call["alpha"] + call["beta"], 1), 0))


@declare("Softplus", "x", "`log(1 + exp(x))`.")
def _softplus(call: Call, x: Tensor) -> Tensor:
    return apply_op(call, "LogPlus", x, _scalar(0, x))


@declare(
    "Dense",
    "x weights bias?",
    "`activation(x @ weights + bias)`. The weights have the shape of `x`, then the number of units.",
    Attribute("activation", choice(*_ACTIVATIONS), None, "An op to apply to the result, with its default attributes."),
)
def _dense(call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    result = apply_op(call, "Times", x, weights)
    if bias:
        result = apply_op(call, "Plus", result, bias)
    return apply_op(call, call["activation"], result) if call["activation"] else result


@declare(
    "Embedding",
    "x table",
    "The rows of `table` that the one-hot or sparse `x` picks: `x @ table`. For indices as numbers, use Gather.",
)
def _embedding(call: Call, x: Tensor, table: Tensor) -> Tensor:
    return apply_op(call, "Times", x, table, outputRank=max(1, len(table.sample_shape) - 1))


@declare(
    "Gemm",
    "a b c?",
    "`alpha * a @ b + beta * c` for each sample's matrices.",
    Attribute("alpha", NUMBER, 1.0, "The scale of the product."),
    Attribute("beta", NUMBER, 1.0, "The scale of `c`."),
    Attribute("transA", BOOLEAN, False, "Transpose `a` first."),
    Attribute("transB", BOOLEAN, False, "Transpose `b` first."),
)
def _gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if len(a.sample_shape) not in ((2,) if call["transA"] else (1, 2)) or len(b.sample_shape) != 2:
        raise ModelError(
            f"Expected two matrices, but got {show_shape(a.sample_shape)} and {show_shape(b.sample_shape)}."
        )
    left, right = (
        apply_op(call, "TransposeAxes", matrix, axis1=0, axis2=1) if call[flag] else matrix
        for matrix, flag in ((a, "transA"), (b, "transB"))
    )
    product = _scaled(apply_op(call, "Times", left, right), call["alpha"])
    return apply_op(call, "Plus", product, _scaled(c, call["beta"])) if c else product


def _standardize(x: Tensor, axes: Sequence[int], epsilon: float | None) -> Tensor:
    """Unlike the core's, this adds epsilon to the deviation, not the variance. With None, it only centres."""
    centred = widened(x) - mean(widened(x), axes)
    if epsilon is not None:
        spread = sqrt(mean(centred * centred, axes)) + epsilon
        # CNTK's division gives 0 for a constant sample, even with no epsilon.
        centred = centred * (1 / spread if epsilon > 0 else select(spread > 0, 1 / spread, 0))
    return x.holding(cast(centred, floating(x).dtype))


@declare(
    "LayerNormalization",
    "x scale? bias?",
    "`(x - mean) / (deviation + epsilon) * scale + bias`, with the statistics of each whole sample.",
    _EPSILON,
)
def _layer_normalization(call: Call, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    result = _standardize(x, sample_axes(x), call["epsilon"])
    if scale:
        result = apply_op(call, "ElementTimes", result, scale)
    return apply_op(call, "Plus", result, bias) if bias else result


@declare(
    "MeanVarianceNormalization",
    "x",
    "`(x - mean) / (deviation + epsilon)`, with the statistics of each channel (the first axis) of each sample.",
    _EPSILON,
    Attribute("useStatsAcrossChannels", BOOLEAN, False, "Take the statistics of the whole sample."),
    Attribute("doVarianceScaling", BOOLEAN, True, "If false, only subtract the mean."),
)
def _mean_variance_normalization(call: Call, x: Tensor) -> Tensor:
    axes = sample_axes(x)
    if not call["useStatsAcrossChannels"] and len(axes) > 1:
        axes = axes[1:]
    return _standardize(x, axes, call["epsilon"] if call["doVarianceScaling"] else None)


@declare(
    "LocalResponseNormalization",
    "x",
    "`x / (bias + alpha * s) ** beta`, where `s` is the mean square over a window of channels (the first axis). "
    "Channels beyond the edge count as 0.",
    Attribute("depthRadius", COUNT, REQUIRED, "The window reaches this many channels to each side."),
    Attribute("bias", NUMBER, 1.0, "Added to the scaled mean."),
    Attribute("alpha", NUMBER, 1e-4, "The scale of the mean."),
    Attribute("beta", NUMBER, 0.75, "The exponent."),
)
def _local_response_normalization(call: Call, x: Tensor) -> Tensor:
    if not x.sample_shape:
        raise ModelError("Expected a sample with an axis of channels, but got a scalar.")
    node, axis, channels = widened(x), int(x.batched), x.sample_shape[0]
    # Further out there are only zeros.
    reach = min(call["depthRadius"], channels) if isinstance(channels, int) else call["depthRadius"]
    squares = pad_axis(node * node, axis, reach, reach)
    spans = windows(squares, axes=[axis], window=[2 * reach + 1], strides=[1], dilations=[1])
    sums = reshape(reduce(spans, "sum", [spans.rank - 1]), node.shape)
    base = sums * (call["alpha"] / (2 * call["depthRadius"] + 1)) + call["bias"]
    return x.holding(cast(node * power(base, -call["beta"]), floating(x).dtype))


def _image(x: Tensor, divisors: Sequence[int]) -> tuple[tuple[Size, ...], list[Size]]:
    """The node's leading axes, and the channels, height and width, each divided by its divisor."""
    shape = x.sample_shape
    if len(shape) != 3 or any(isinstance(n, int) and n % d for n, d in zip(shape, divisors, strict=True)):
        expected = f"(channels, height, width) in multiples of {list(divisors)}"
        raise ModelError(f"Expected the shape {expected}, but got {show_shape(shape)}.")
    return x.node.shape[:-3], [size // divisor for size, divisor in zip(shape, divisors, strict=True)]


def _permute_sample(x: Node, order: Sequence[int]) -> Node:
    leading = x.rank - len(order)
    return transpose(x, [*range(leading), *(leading + axis for axis in order)])


@declare("DepthToSpace", "x", "Spread channels over blocks: (b * b * C, H, W) becomes (C, H * b, W * b).", _BLOCK_SIZE)
def _depth_to_space(call: Call, x: Tensor) -> Tensor:
    block = call["blockSize"]
    rows, (channels, height, width) = _image(x, (block * block, 1, 1))
    spread = _permute_sample(reshape(x.node, (*rows, block, block, channels, height, width)), (2, 3, 0, 4, 1))
    return x.holding(reshape(spread, (*rows, channels, height * block, width * block)))


@declare("SpaceToDepth", "x", "The inverse of DepthToSpace: (C, H * b, W * b) becomes (b * b * C, H, W).", _BLOCK_SIZE)
def _space_to_depth(call: Call, x: Tensor) -> Tensor:
    block = call["blockSize"]
    rows, (channels, height, width) = _image(x, (1, block, block))
    stacked = _permute_sample(reshape(x.node, (*rows, channels, height, block, width, block)), (2, 4, 0, 1, 3))
    return x.holding(reshape(stacked, (*rows, channels * block * block, height, width)))


def _gate_inputs(call: Call, x: Tensor, weights: Tensor, bias: Tensor, units: Size, gates: int) -> Tensor:
    """What the gates get from the input, for all steps at once."""
    if not x.sequence:
        raise ModelError(f"Expected a sequence, but the first operand's dynamic axes are {list(x.dynamic_axes)}.")
    _expect_shape("weights", weights, (*x.sample_shape, gates * units))
    _expect_shape("bias", bias, (gates * units,))
    return apply_op(call, "Plus", apply_op(call, "Times", x, weights), bias)


def _units(recurrent: Tensor, gates: int) -> Size:
    shape = recurrent.sample_shape
    if len(shape) != 2:
        raise ModelError(f"Expected a matrix for 'recurrentWeights', but got {show_shape(shape)}.")
    units = sizes.smaller(*shape)
    _expect_shape("recurrentWeights", recurrent, (units, gates * units))
    return units


def _initial_states(given: Sequence[Tensor], count: int, units: Size, like: Tensor) -> list[Tensor]:
    states = [*given, *[_scalar(0, like)] * (count - len(given))]
    for state in states:
        if state.sequence or state.sample_shape not in ((), (1,), (units,)):
            got = "a sequence" if state.sequence else show_shape(state.sample_shape)
            raise ModelError(f"Expected an initial state of shape {show_shape([units])} or a scalar, but got {got}.")
    vectors = [(state, state.node.shape[: state.batched]) for state in states]
    return [
        state.holding(broadcast(reshape(state.node, (*rows, *(state.sample_shape or (1,)))), (*rows, units)))
        for state, rows in vectors
    ]


@declare(
    "LSTM",
    "x weights recurrentWeights bias initialHidden? initialCell?",
    "CNTK's `Recurrence(LSTM(n))`: the hidden and cell states at every step. The weights have the shapes (input, 4n) "
    "and (n, 4n), with the gates in the order input, cell, forget, output. States start at 0 unless given.",
    _BACKWARDS,
    outputs="hidden cell",
)
def _lstm(call: Call, *operands: Tensor) -> list[Tensor]:
    x, weights, recurrent, bias, *initials = matching(*operands)
    units = _units(recurrent, 4)
    inputs = _gate_inputs(call, x, weights, bias, units, 4)

    def step(hidden: Node, cell: Node) -> list[Node]:
        admit, candidate, keep, emit = split(inputs.node + hidden @ recurrent.node, 1, [units] * 4)
        cell = sigmoid(keep) * cell + sigmoid(admit) * tanh(candidate)
        return [sigmoid(emit) * tanh(cell), cell]

    return recur(call, inputs, _initial_states(initials, 2, units, x), step, reverse=call["goBackwards"])


@declare(
    "GRU",
    "x weights recurrentWeights candidateWeights bias initialHidden?",
    "CNTK's `Recurrence(GRU(n))`: the state at every step. The weights have the shapes (input, 3n), (n, 2n) and "
    "(n, n), with the gates in the order update, reset, candidate. The reset comes before `candidateWeights`.",
    _BACKWARDS,
)
def _gru(call: Call, *operands: Tensor) -> list[Tensor]:
    x, weights, recurrent, candidate_weights, bias, *initials = matching(*operands)
    units = _units(recurrent, 2)
    _expect_shape("candidateWeights", candidate_weights, (units, units))
    inputs = _gate_inputs(call, x, weights, bias, units, 3)

    def step(hidden: Node) -> list[Node]:
        gates = sigmoid(slice_axis(inputs.node, 1, 0, 2 * units) + hidden @ recurrent.node)
        update, reset = split(gates, 1, [units] * 2)
        candidate = tanh(slice_axis(inputs.node, 1, 2 * units, units) + (hidden * reset) @ candidate_weights.node)
        return [(1 - update) * candidate + update * hidden]

    return recur(call, inputs, _initial_states(initials, 1, units, x), step, reverse=call["goBackwards"])
