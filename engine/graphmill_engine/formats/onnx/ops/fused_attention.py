"""ONNX Runtime's attention ops."""

from collections.abc import Sequence

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, checked, maximum, minimum, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import (
    concatenate,
    drop_axes,
    expand_axes,
    full,
    iota,
    pad_axis,
    positions,
    reshape,
    slice_axis,
    split,
    transpose,
)
from graphmill_engine.core.node import FLOAT32, INT64, Node, Shape, Size, as_node, constant
from graphmill_engine.formats.onnx.broadcasting import aligned
from graphmill_engine.formats.onnx.ops.attention import (
    Attention,
    attend,
    join_heads,
    nearby_keys,
    per_sequence,
    split_heads,
    with_past,
)
from graphmill_engine.formats.onnx.ops.indexing import everywhere, flat
from graphmill_engine.formats.onnx.ops.products import summed_product
from graphmill_engine.formats.onnx.ops.quantized import scaled_integer_product
from graphmill_engine.formats.onnx.ops.rotary import rotate
from graphmill_engine.formats.onnx.registry import MICROSOFT, FloatTensor, IntegerTensor, one_of, op, refuse, unrounded
from graphmill_engine.formats.onnx.shapes import larger, pick, shaped, size_of
from graphmill_engine.support.errors import ModelError, UnsupportedError

_MASK_FILTER_VALUE = -10000.0


def _is(size: Size, other: Size) -> Node:
    same = sizes.equal_sizes(size, other)
    return same if isinstance(same, Node) else constant(same)


def _within_bounds(bounds: Node, batch: Size, keys: Size) -> Node:
    """`bounds` has each sequence's end. Twice as many add its start; 3 * batch + 2 add offsets that say no more."""
    (count,) = bounds.shape
    if count == batch:
        return iota(size=keys) < per_sequence(bounds, "the mask", batch)
    has_starts = _is(count, 2 * batch)
    any_fits = _is(count, batch) | has_starts | _is(count, 3 * batch + 2)
    message = "Expected a mask of one or two values for each of {} sequences, but got {}."
    bounds = checked(bounds, checks=sizes.require(any_fits, message, batch, count))
    ends = per_sequence(slice_axis(bounds, 0, 0, batch), "the mask", batch)
    starts = per_sequence(slice_axis(bounds, 0, pick(has_starts, batch, 0), batch), "the mask", batch)
    return (iota(size=keys) < ends) & (iota(size=keys) >= select(has_starts, starts, 0))


def _unmasked(mask: Node, shape: Shape) -> Node:
    """Which scores a padding mask keeps. It has bounds, or a flag for each key, or one for each query and key."""
    batch, _, queries, keys = shape
    if mask.rank == 1:
        return _within_bounds(mask, batch, keys)
    if mask.rank == 2:
        return expand_axes(mask, [1, 2]) > 0
    if mask.rank == 3:
        return expand_axes(shaped(mask, "the mask", batch, queries, keys), [1]) > 0
    raise UnsupportedError(f"A mask with {mask.rank} axes is not supported.")


def _attend_with_padding(
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None,
    bias: Node | None,
    first: Size | None,
    scale: float,
    mask_filter_value: float,
) -> Attention:
    """`first` makes it causal, and is the key at which query 0 lies. Padding only lowers a score."""
    shape = (*queries.shape[:3], keys.shape[2])
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(select(_unmasked(mask, shape), constant(0, FLOAT32), constant(mask_filter_value, FLOAT32)))
    conditions = [] if first is None else nearby_keys(shape[2], shape[3], first, None, 0)
    return attend(queries, keys, values, scale=scale or None, biases=biases, conditions=conditions)


def _self_attention(
    projected: Node,
    widths: Sequence[Size],
    mask: Node | None,
    past: Node | None,
    bias: Node | None,
    heads: int,
    unidirectional: int,
    scale: float,
    mask_filter_value: float,
) -> list[Node]:
    """`projected` has the queries, keys and values side by side. A cache has the keys stacked on the values."""
    one_of((0, 1), unidirectional, "unidirectional")
    widths = widths or [projected.shape[-1] // 3] * 3
    projected = shaped(projected, "the projected input", *projected.shape[:2], sizes.total(widths))
    queries, keys, values = (split_heads(part, heads, "the projection") for part in split(projected, 2, widths))
    first: Size = 0
    present = []
    if widths[1] == widths[2] or past is not None:
        cache = concatenate([expand_axes(keys, [0]), expand_axes(values, [0])], 0)
        if past is not None:
            first = past.shape[3]
            cache = concatenate([unrounded(shaped(past, "past", *cache.shape[:3], first, cache.shape[4])), cache], 3)
            keys, values = (drop_axes(half, [0]) for half in split(cache, 0, [1, 1]))
        present = [cache]
    causal_from = first if unidirectional else None
    found = _attend_with_padding(queries, keys, values, mask, bias, causal_from, scale, mask_filter_value)
    return [join_heads(found.output), *present]


@op("Attention", domain=MICROSOFT)
def projected_attention(
    x: FloatTensor,
    weights: FloatTensor,
    bias: FloatTensor | None = None,
    mask_index: IntegerTensor | None = None,
    past: FloatTensor | None = None,
    attention_bias: FloatTensor | None = None,
    past_sequence_length: IntegerTensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Node]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    refuse(rotary_embedding_dim=rotary_embedding_dim, past_sequence_length=past_sequence_length)
    projected = summed_product(x, weights)
    if bias is not None:
        projected = projected + shaped(unrounded(bias), "bias", projected.shape[-1])
    operands = projected, qkv_hidden_sizes, mask_index, past, attention_bias
    results = _self_attention(*operands, num_heads, unidirectional, scale, mask_filter_value)
    return [cast(result, x.dtype) for result in results]


@op("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: IntegerTensor,
    weights: IntegerTensor,
    bias: FloatTensor,
    x_scale: FloatTensor,
    weight_scale: FloatTensor,
    mask_index: IntegerTensor | None = None,
    x_zero: IntegerTensor | None = None,
    weight_zero: IntegerTensor | None = None,
    past: FloatTensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Node]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = scaled_integer_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    operands = unrounded(projected), (), mask_index, past, None
    results = _self_attention(*operands, num_heads, unidirectional, scale, mask_filter_value)
    return [cast(result, bias.dtype) for result in results]


def _unstacked(packed: Node, name: str, heads: int, count: int) -> list[Node]:
    """The parts of a tensor with the axes (batch, length, heads, part, size)."""
    packed = shaped(packed, name, *packed.shape[:2], heads, count, packed.shape[-1])
    return [transpose(drop_axes(part, [3]), (0, 2, 1, 3)) for part in split(packed, 3, [1] * count)]


def _operands_by_head(query: Node, key: Node | None, value: Node | None, heads: int) -> list[Node]:
    if key is None:
        if value is not None:
            raise ModelError("Expected a key to go with the value.")
        return _unstacked(query, "a packed query", heads, 3)
    if value is None:
        return [split_heads(query, heads, "query"), *_unstacked(key, "a packed key", heads, 2)]
    if key.rank == value.rank == 4:
        return [split_heads(query, heads, "query"), key, value]
    return [split_heads(query, heads, "query"), split_heads(key, heads, "key"), split_heads(value, heads, "value")]


@op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: FloatTensor,
    key: FloatTensor | None = None,
    value: FloatTensor | None = None,
    bias: FloatTensor | None = None,
    key_padding_mask: IntegerTensor | None = None,
    attention_bias: FloatTensor | None = None,
    past_key: FloatTensor | None = None,
    past_value: FloatTensor | None = None,
    past_sequence_length: IntegerTensor | None = None,
    cache_indirection: IntegerTensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
) -> list[Node]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    one_of((0, 1), unidirectional, "unidirectional")
    parts = _operands_by_head(query, key, value, num_heads)
    if bias is not None:
        widths = [num_heads * part.shape[3] for part in parts]
        biases = split(shaped(unrounded(bias), "bias", sizes.total(widths)), 0, widths)
        # Keys and values that come split into heads are a cache, which has had its bias.
        for index in range(1 if key is not None and key.rank == 4 else 3):
            own = reshape(biases[index], (num_heads, 1, parts[index].shape[3]))
            parts[index] = cast(unrounded(parts[index]) + own, query.dtype)
    queries, new_keys, new_values = parts
    keys, values = with_past(new_keys, new_values, past_key, past_value)
    length, first = queries.shape[2], None
    if unidirectional:
        fits = _is(length, new_keys.shape[2]) | _is(length, 1)
        message = "With unidirectional, expected one query or as many as the {} new keys, but got {}."
        queries = checked(queries, checks=sizes.require(fits, message, new_keys.shape[2], length))
        first = keys.shape[2] - length
    found = _attend_with_padding(
        queries, keys, values, key_padding_mask, attention_bias, first, scale, mask_filter_value
    )
    return [cast(join_heads(found.output), query.dtype), keys, values, cast(found.masked, query.dtype)]


def _written(past: Node | None, new: Node, first: Node, capacity: Size) -> Node:
    """A cache with each sequence's new rows from its own place `first` on, and zeros after them."""
    batch, heads, length, size = new.shape
    step = iota(size=capacity) - reshape(first, (batch, 1, 1))
    head_starts = reshape(iota(size=batch * heads), (batch, heads, 1)) * as_node(length)
    row = head_starts + maximum(minimum(step, as_node(length - 1)), 0)
    step = expand_axes(step, [3])
    cache = select(step < as_node(length), gather(reshape(new, (batch * heads * length, size)), row), 0)
    if past is None:
        return cache
    past = shaped(past, "the past", batch, heads, past.shape[2], size)
    return select(step < 0, pad_axis(past, 2, 0, capacity - past.shape[2]), cache)


def _given_places(position_ids: Node, length: Size, is_prompt: Node) -> Node:
    """A first prompt counts on from the first element, and reads no other."""
    given = cast(position_ids, INT64)
    counted = reshape(slice_axis(flat(given), 0, 0, 1), ()) + iota(size=length)
    return select(is_prompt, *aligned(counted, given))


@op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: FloatTensor,
    key: FloatTensor | None,
    value: FloatTensor | None,
    past_key: Node | None,
    past_value: Node | None,
    seqlens_k: IntegerTensor,
    total_sequence_length: IntegerTensor,
    cos_cache: FloatTensor | None = None,
    sin_cache: FloatTensor | None = None,
    position_ids: IntegerTensor | None = None,
    attention_bias: FloatTensor | None = None,
    head_sink: FloatTensor | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
    q_norm_weight: Node | None = None,
    k_norm_weight: Node | None = None,
    query_seqlens: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 0.0,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> list[Node]:
    """`seqlens_k` has the place of each sequence's last token. The cache grows only if it has no room to spare.

    The three epsilons matter only with the weights of the norms, which are refused.
    """
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE", k_scale=k_scale, v_scale=v_scale)
    refuse(kv_cache_bit_width=kv_cache_bit_width, sliding_window_cache=sliding_window_cache, qk_output=qk_output)
    refuse(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, query_seqlens=query_seqlens)
    one_of((0, 1), causal, "causal")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ModelError(f"Expected local_window_size to be -1, or positive if causal, but got {local_window_size}.")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ModelError("Expected keys and values to be given together.")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        queries, keys, values = split(split_heads(query, sum(counts), "a packed query"), 1, counts)
    else:
        queries = split_heads(query, num_heads, "query")
        keys, values = split_heads(key, kv_num_heads, "key"), split_heads(value, kv_num_heads, "value")
    batch, _, length, size = queries.shape
    keys, values = (shaped(x, "the keys and values", batch, kv_num_heads, length, size) for x in (keys, values))

    total = size_of(total_sequence_length, "total_sequence_length")
    kept = 0 if past_key is None else past_key.shape[2]
    capacity = larger(total, kept)
    ends = per_sequence(reshape(seqlens_k, (batch,)), "seqlens_k", batch) + 1
    fits = everywhere((ends > 0) & (ends <= as_node(total)) & (ends <= as_node(kept + length)))
    message = "Expected seqlens_k from 0 to below both total_sequence_length, {}, and the {} past and new keys."
    checks = sizes.require(fits, message, total, kept + length)
    checks += sizes.require(sizes.at_least(total, length), "Expected total_sequence_length to be at least {}.", length)
    ends = checked(ends, checks=checks)
    first = maximum(ends - as_node(length), 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("Expected cos_cache and sin_cache, since do_rotary is set.")
        places = reshape(first, (batch, 1)) + iota(size=length)
        if position_ids is not None:
            places = _given_places(position_ids, length, is_prompt=_is(total, length))
        queries, keys = (rotate(x, places, cos_cache, sin_cache, rotary_interleaved) for x in (queries, keys))
    keys, values = _written(past_key, keys, first, capacity), _written(past_value, values, first, capacity)

    # A query in the padding of a short prompt looks back from the prompt's end, so that it sees some key.
    latest = minimum(first + positions((length, 1), 0), ends - 1) if causal else ends - 1
    conditions = [iota(size=total) <= latest]
    if local_window_size > 0:
        conditions.append(latest - iota(size=total) < local_window_size)
    biases = [] if attention_bias is None else [slice_axis(attention_bias, attention_bias.rank - 1, 0, total)]
    sink = full((), 0, FLOAT32) if smooth_softmax == 1 else None
    if head_sink is not None:
        sink = reshape(shaped(unrounded(head_sink), "head_sink", num_heads), (num_heads, 1, 1))
    used = (slice_axis(x, 2, 0, total) for x in (keys, values))
    found = attend(
        queries, *used, scale=scale or None, softcap=softcap, biases=biases, conditions=conditions, sink=sink
    )
    return [cast(join_heads(found.output), query.dtype), keys, values]
