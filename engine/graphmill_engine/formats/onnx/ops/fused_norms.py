"""ONNX Runtime's normalisations, with the sums and the embeddings that come before them."""

from collections.abc import Sequence

from graphmill_engine.core.compositions import mean, standardize
from graphmill_engine.core.elementwise import cast, equal, sigmoid, sqrt
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import expand_axes, full, move_axis, reshape, slice_axis
from graphmill_engine.core.node import FLOAT32, INT32, INT64, Node
from graphmill_engine.core.reductions import reduce
from graphmill_engine.formats.onnx.broadcasting import fitted
from graphmill_engine.formats.onnx.ops.quantized import dequantize
from graphmill_engine.formats.onnx.registry import MICROSOFT, FloatTensor, IntegerTensor, one_of, op, unrounded
from graphmill_engine.formats.onnx.shapes import axis_in, shaped
from graphmill_engine.formats.onnx.tensors import dtype_of
from graphmill_engine.support.errors import ModelError

_EPSILON = 1e-12


def _per_feature(vector: Node, name: str, x: Node) -> Node:
    return cast(unrounded(shaped(vector, name, x.shape[-1])), x.dtype)


def _inverse_root_mean_square(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    return 1 / sqrt(mean(x * x, axes) + epsilon)


def _normalized(x: Node, gamma: Node, beta: Node | None, epsilon: float) -> Node:
    y = standardize(x, [x.rank - 1], epsilon) * _per_feature(gamma, "gamma", x)
    return y if beta is None else y + _per_feature(beta, "beta", x)


def _with_skip(x: Node, skip: Node, bias: Node | None) -> Node:
    """The bias comes first, where it can join the product that made `x`."""
    wide = unrounded(x)
    biased = wide if bias is None else wide + _per_feature(bias, "bias", wide)
    return biased + fitted(unrounded(skip), x.shape)


@op("SimplifiedLayerNormalization")
def root_mean_square_normalization(
    x: FloatTensor, scale: FloatTensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    """ONNX Runtime writes this op in the standard's domain."""
    wide = unrounded(x)
    factor = _inverse_root_mean_square(wide, range(axis_in(axis, x.rank), x.rank), epsilon)
    y = wide * factor * fitted(cast(unrounded(scale), wide.dtype), x.shape)
    return [cast(y, scale.dtype), cast(factor, dtype_of(stash_type))]


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_normalization(
    x: FloatTensor,
    skip: FloatTensor,
    gamma: FloatTensor,
    beta: FloatTensor | None = None,
    bias: FloatTensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Node]:
    total, axes = _with_skip(x, skip, bias), [x.rank - 1]
    centre = mean(total, axes)
    factor = _inverse_root_mean_square(total - centre, axes, epsilon)
    y = _normalized(total, gamma, beta, epsilon)
    return [cast(y, x.dtype), cast(centre, FLOAT32), cast(factor, FLOAT32), cast(total, x.dtype)]


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_root_mean_square_normalization(
    x: FloatTensor, skip: FloatTensor, gamma: FloatTensor, bias: FloatTensor | None = None, *, epsilon: float = _EPSILON
) -> list[Node]:
    total = _with_skip(x, skip, bias)
    factor = _inverse_root_mean_square(total, [x.rank - 1], epsilon)
    y = total * factor * _per_feature(gamma, "gamma", total)
    return [cast(y, x.dtype), full(factor.shape, 0, FLOAT32), cast(factor, FLOAT32), cast(total, x.dtype)]


def _token_counts(mask: Node | None, ids: Node) -> Node:
    """What the attention ops take as a mask, if the padding is at the end."""
    batch, _ = ids.shape
    if mask is None:
        return full((batch,), 0, INT32)
    return reshape(reduce(cast(equal(shaped(mask, "mask", *ids.shape), 1), INT32), "sum", [1]), (batch,))


def _embeddings(
    ids: Node,
    segment_ids: Node | None,
    position_ids: Node | None,
    words: Node,
    places: Node,
    segments: Node | None,
) -> list[Node]:
    """The tables' rows for each token's word, its position and, if there are segments, its segment."""
    _, length = ids.shape
    rows = [gather(words, cast(ids, INT64))]
    if position_ids is None:
        rows.append(slice_axis(places, 0, 0, length))
    else:
        rows.append(gather(places, cast(fitted(position_ids, ids.shape), INT64)))
    if segment_ids is not None and segments is not None:
        rows.append(gather(segments, cast(shaped(segment_ids, "segment_ids", *ids.shape), INT64)))
    elif segment_ids is not None or segments is not None:
        raise ModelError("Expected both segment_ids and segment_embedding, or neither.")
    return rows


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed(
    input_ids: IntegerTensor,
    segment_ids: IntegerTensor | None,
    words: FloatTensor,
    places: FloatTensor,
    segments: FloatTensor | None,
    gamma: FloatTensor,
    beta: FloatTensor,
    mask: IntegerTensor | None = None,
    position_ids: IntegerTensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Node]:
    """`mask_index_type` says only whether the second output is wanted."""
    first, *rest = map(unrounded, _embeddings(input_ids, segment_ids, position_ids, words, places, segments))
    total = sum(rest, first)
    y = _normalized(total, gamma, beta, epsilon)
    return [cast(y, words.dtype), _token_counts(mask, input_ids), cast(total, words.dtype)]


@op("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_quantized(
    input_ids: IntegerTensor,
    segment_ids: IntegerTensor | None,
    words: IntegerTensor,
    places: IntegerTensor,
    segments: IntegerTensor | None,
    gamma: IntegerTensor,
    beta: IntegerTensor,
    mask: IntegerTensor | None,
    word_scale: FloatTensor,
    place_scale: FloatTensor,
    segment_scale: FloatTensor | None,
    gamma_scale: FloatTensor,
    beta_scale: FloatTensor,
    word_zero: IntegerTensor,
    place_zero: IntegerTensor,
    segment_zero: IntegerTensor | None,
    gamma_zero: IntegerTensor,
    beta_zero: IntegerTensor,
    *,
    epsilon: float = _EPSILON,
) -> list[Node]:
    rows = _embeddings(input_ids, segment_ids, None, words, places, segments)
    total = dequantize(rows[0], word_scale, word_zero) + dequantize(rows[1], place_scale, place_zero)
    if segments is not None:
        if segment_scale is None:
            raise ModelError("The input 'segment_scale' is missing.")
        total = total + dequantize(rows[2], segment_scale, segment_zero)
    gamma, beta = dequantize(gamma, gamma_scale, gamma_zero), dequantize(beta, beta_scale, beta_zero)
    return [_normalized(total, gamma, beta, epsilon), _token_counts(mask, input_ids)]


def _by_groups(x: Node, gamma: Node, beta: Node, groups: int, epsilon: float, activation: int) -> Node:
    """`x` has its channels last. Activation 1 is SiLU."""
    one_of((0, 1), activation, "activation")
    batch, height, width, channels = x.shape
    grouped = reshape(x, (batch, height * width, groups, channels // groups))
    y = reshape(standardize(grouped, [1, 3], epsilon), x.shape)
    y = y * _per_feature(gamma, "gamma", x) + _per_feature(beta, "beta", x)
    return y * sigmoid(y) if activation else y


@op("GroupNorm", domain=MICROSOFT, widen=True)
def group_normalization(
    x: FloatTensor,
    gamma: FloatTensor,
    beta: FloatTensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Node:
    channels = -1 if channels_last else 1
    return move_axis(_by_groups(move_axis(x, channels, -1), gamma, beta, groups, epsilon, activation), -1, channels)


@op("SkipGroupNorm", domain=MICROSOFT, widen=True)
def skip_group_normalization(
    x: FloatTensor,
    gamma: FloatTensor,
    beta: FloatTensor,
    skip: FloatTensor,
    bias: FloatTensor | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Node]:
    channels = -1 if channels_last else 1
    skip = expand_axes(skip, [1, 2]) if skip.rank == 2 else move_axis(skip, channels, -1)
    total = _with_skip(move_axis(x, channels, -1), skip, bias)
    return [move_axis(y, -1, channels) for y in (_by_groups(total, gamma, beta, groups, epsilon, activation), total)]
