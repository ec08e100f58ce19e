"""ONNX Runtime's rotary embedding, which turns pairs of a head's features by an angle for each position."""

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import concatenate, expand_axes, iota, reshape, slice_axis
from graphmill_engine.core.node import INT64, Node
from graphmill_engine.formats.onnx.broadcasting import fitted
from graphmill_engine.formats.onnx.ops.attention import join_heads, split_heads
from graphmill_engine.formats.onnx.registry import MICROSOFT, FloatTensor, IntegerTensor, op, refuse, unrounded
from graphmill_engine.formats.onnx.shapes import scalar, shaped


def rotate(x: Node, places: Node, cosines: Node, sines: Node, interleaved: int) -> Node:
    """`x` is (batch, heads, length, size) and `places` (batch, length). The tables have a column for each pair."""
    _, pairs = cosines.shape
    places = fitted(places, (x.shape[0], x.shape[2]))
    tables = cosines, shaped(sines, "sin_cache", *cosines.shape)
    cosine, sine = (expand_axes(unrounded(gather(table, places)), [places.rank - 1]) for table in tables)
    wide = unrounded(x)
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (slice_axis(wide, 3, start, pairs, step) for start in starts)
    parts = [real * cosine - imaginary * sine, imaginary * cosine + real * sine]
    if interleaved:
        parts = [reshape(concatenate([expand_axes(part, [4]) for part in parts], 4), (*x.shape[:3], 2 * pairs))]
    if (rest := x.shape[3] - 2 * pairs) != 0:
        parts.append(slice_axis(wide, 3, 2 * pairs, rest))
    return cast(reshape(concatenate(parts, 3), x.shape), x.dtype)


@op("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: FloatTensor,
    position_ids: IntegerTensor,
    cos_cache: FloatTensor,
    sin_cache: FloatTensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Node:
    """`position_ids` has each token's position, or else only the first one's."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    count, pairs = cos_cache.shape
    if rotary_embedding_dim:
        cos_cache = shaped(cos_cache, "cos_cache", count, sizes.ceiling_divide(rotary_embedding_dim, 2))
    heads = x
    if x.rank != 4:
        heads = split_heads(x, num_heads if num_heads or rotary_embedding_dim else x.shape[-1] // (2 * pairs), "input")
    places = cast(position_ids, INT64)
    if places.rank < 2:
        places = iota(size=heads.shape[2]) + scalar(places, "position_ids")
    y = rotate(heads, places, cos_cache, sin_cache, interleaved)
    return y if x.rank == 4 else reshape(join_heads(y), x.shape)
