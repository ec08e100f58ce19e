"""Attention in the one form that the compiler looks for, and the standard's op.

Queries, keys and values have the axes (batch, heads, length, size), and scores (batch, heads, queries, keys).
"""

from dataclasses import dataclass
from functools import reduce as fold_left

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import number, softmax
from graphmill_engine.core.elementwise import (
    bitwise_and,
    cast,
    checked,
    exp,
    maximum,
    select,
    sqrt,
    stop_gradient,
    tanh,
)
from graphmill_engine.core.movement import (
    PAD,
    broadcast,
    concatenate,
    expand_axes,
    iota,
    replace,
    reshape,
    swap_last_axes,
    transpose,
)
from graphmill_engine.core.node import BOOL, FLOAT64, INT64, Node, Shape, Size, as_node
from graphmill_engine.core.reductions import reduce
from graphmill_engine.formats.onnx.broadcasting import fitted
from graphmill_engine.formats.onnx.registry import one_of, op, unrounded
from graphmill_engine.formats.onnx.shapes import shaped
from graphmill_engine.formats.onnx.tensors import dtype_of
from graphmill_engine.support.errors import ModelError


def split_heads(x: Node, heads: Size, name: str) -> Node:
    """From the axes (batch, length, heads * size)."""
    sizes.require(x.rank == 3, f"Expected {name} to have 3 axes, but got the shape {{}}.", x.shape)
    sizes.require(not isinstance(heads, int) or heads > 0, "Expected a positive number of heads, but got {}.", heads)
    batch, length, width = x.shape
    size = width // heads
    message = f"The {{}} features of {name} do not divide into {{}} heads."
    x = checked(x, checks=sizes.require(sizes.equal_sizes(size * heads, width), message, width, heads))
    return transpose(reshape(x, (batch, length, heads, size)), (0, 2, 1, 3))


def join_heads(x: Node) -> Node:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def with_past(keys: Node, values: Node, past_keys: Node | None, past_values: Node | None) -> tuple[Node, Node]:
    if past_keys is None and past_values is None:
        return keys, values
    if past_keys is None or past_values is None:
        raise ModelError("Expected both past_key and past_value, or neither.")
    return concatenate([past_keys, keys], 2), concatenate([past_values, values], 2)


def per_sequence(vector: Node, name: str, batch: Size) -> Node:
    """An integer for each sequence, shaped to broadcast over the scores."""
    return reshape(cast(shaped(vector, name, batch), INT64), (batch, 1, 1, 1))


def nearby_keys(queries: Size, keys: Size, first: Size, before: int | None, after: int | None) -> list[Node]:
    """The conditions that a key lies at most so far before and after a query, if query 0 is at the key `first`."""
    query_places, key_places = expand_axes(iota(size=queries), [1]) + as_node(first), iota(size=keys)
    conditions = [] if before is None else [query_places - key_places <= before]
    if after is not None:
        conditions.append(key_places - query_places <= after if after else key_places <= query_places)
    return conditions


def _for_each_head(x: Node, heads: Size) -> Node:
    """Keys or values, each head of which serves a group of neighbouring query heads."""
    batch, groups, length, size = x.shape
    if groups == heads:
        return x
    each = heads // groups
    message = "Expected the {} query heads to be a multiple of the {} key and value heads."
    x = checked(x, checks=sizes.require(sizes.equal_sizes(each * groups, heads), message, heads, groups))
    return reshape(broadcast(expand_axes(x, [2]), (batch, groups, each, length, size)), (batch, heads, length, size))


@dataclass(frozen=True)
class Attention:
    """The result and the stages on the way to it, in float32 or wider."""

    scaled: Node
    capped: Node
    masked: Node
    shares: Node
    output: Node


def attend(
    queries: Node,
    keys: Node,
    values: Node,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    biases: list[Node],
    conditions: list[Node],
    sink: Node | None = None,
) -> Attention:
    """`biases` are added to the scores, and a query sees the keys for which all `conditions` hold.

    `sink` is the score of one more key, whose value is zero.
    """
    queries = unrounded(queries)
    keys, values = (_for_each_head(cast(unrounded(x), queries.dtype), queries.shape[1]) for x in (keys, values))
    scaled = (queries @ swap_last_axes(keys)) * (
        1 / sqrt(number(queries.shape[3], queries)) if scale is None else scale
    )
    masked = capped = tanh(scaled * (1 / softcap)) * softcap if softcap > 0 else scaled
    for bias in biases:
        masked = masked + fitted(cast(unrounded(bias), masked.dtype), masked.shape)
    if conditions:
        masked = select(_all_of(conditions, masked.shape), masked, -np.inf)
    if sink is None:
        shares = softmax(masked, [3])
    else:
        top = stop_gradient(maximum(reduce(masked, "max", [3]), sink))
        raised = exp(masked - top)
        shares = raised * (1 / (reduce(raised, "sum", [3]) + exp(sink - top)))
    return Attention(scaled, capped, masked, shares, shares @ values)


def _all_of(conditions: list[Node], shape: Shape) -> Node:
    return fold_left(bitwise_and, [fitted(condition, shape) for condition in conditions])


def _over_all_keys(mask: Node, shape: Shape) -> Node:
    """A mask may stop short of the last keys, which are then hidden."""
    sizes.require(mask.rank > 0, "Expected attn_mask to have an axis for the keys.")
    none = (0,) * mask.rank
    after = replace(none, mask.rank - 1, shape[-1] - mask.shape[-1])
    return fitted(PAD(mask, before=none, after=after, fill=0 if mask.dtype == BOOL else -np.inf), shape)


@op("Attention")
def standard_attention(
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    key_counts: Node | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Node]:
    one_of(range(4), qk_matmul_output_mode, "qk_matmul_output_mode")
    if min(left_window_size, right_window_size) < -1:
        raise ModelError(f"Expected window sizes from -1 up, but got {left_window_size} and {right_window_size}.")
    dtype, is_joined = queries.dtype, queries.rank == 3
    if is_joined:
        queries = split_heads(queries, q_num_heads, "Q")
        keys, values = split_heads(keys, kv_num_heads, "K"), split_heads(values, kv_num_heads, "V")
    batch, heads, length, size = queries.shape
    queries = shaped(queries, "Q", batch, q_num_heads or heads, length, size)
    keys = shaped(keys, "K", batch, kv_num_heads or keys.shape[1], keys.shape[2], size)
    keys, values = with_past(keys, shaped(values, "V", *keys.shape[:3], values.shape[3]), past_keys, past_values)
    shape = (*queries.shape[:3], keys.shape[2])

    first: Size = 0 if past_keys is None else past_keys.shape[2]
    biases, conditions = list[Node](), list[Node]()
    if key_counts is not None:
        if past_keys is not None:
            raise ModelError("Expected either past_key or nonpad_kv_seqlen, but got both.")
        counts = per_sequence(key_counts, "nonpad_kv_seqlen", batch)
        first = counts - as_node(length)
        conditions.append(iota(size=shape[3]) < counts)
    before, after = (None if reach < 0 else reach for reach in (left_window_size, right_window_size))
    conditions += nearby_keys(length, shape[3], first, before, 0 if is_causal else after)
    wide = (
        cast(queries, FLOAT64) if softmax_precision and dtype_of(softmax_precision) == FLOAT64 else unrounded(queries)
    )
    if mask is not None and mask.dtype == BOOL:
        conditions.append(_over_all_keys(mask, shape))
    elif mask is not None:
        biases.append(_over_all_keys(cast(unrounded(mask), wide.dtype), shape))

    found = attend(wide, keys, values, scale=scale, softcap=softcap, biases=biases, conditions=conditions)
    output, stages = found.output, [found.scaled, found.capped, found.masked, found.shares]
    if mask is not None or key_counts is not None or before is not None:
        # A query that sees no key gives zeros. It is shown every key first, so that no NaN reaches a gradient.
        visible = _all_of([*conditions, *(~(bias <= -np.inf) for bias in biases)], shape)
        sees = reduce(visible, "max", [visible.rank - 1])
        biases, conditions = [select(sees, bias, 0) for bias in biases], [each | ~sees for each in conditions]
        found = attend(wide, keys, values, scale=scale, softcap=softcap, biases=biases, conditions=conditions)
        output, stages[3] = select(sees, found.output, 0), select(sees, found.shares, 0)
    output = join_heads(output) if is_joined else output
    return [cast(output, dtype), keys, values, cast(stages[qk_matmul_output_mode], dtype)]
