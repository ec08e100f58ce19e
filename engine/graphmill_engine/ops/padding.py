"""From sequences of tokens to the padded batch that a transformer takes, and from its result to a row for each text."""

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import RESULT_SIZE, host_call, result
from graphmill_engine.core.compositions import nonzero
from graphmill_engine.core.elementwise import cast, equal, maximum, select, sqrt
from graphmill_engine.core.movement import iota, reshape
from graphmill_engine.core.node import FLOAT32, INT64, Array, show_shape
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import BOOLEAN, COUNT, POSITIVE, Attribute, choice
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import packing_of
from graphmill_engine.ops.tokenizing import token_numbers
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import InputError, ModelError

PAD_TOKENS, PER_TEXT = "PadTokens", "PerText"


@per_sequence
def pad_tokens(lengths: Array, ids: Array, *types: Array, fill: int, width: int | None) -> tuple[Array, ...]:
    """The ids, the mask, the types and the positions."""
    check_lengths(lengths, len(ids))
    longest = int(lengths.max(initial=1))
    if longest > (width := width or longest):
        raise InputError(f"Expected at most {width} tokens, but a sequence has {longest}.")
    reserve((4 * INT64.itemsize + 1) * len(lengths) * width, "the padded tokens")
    steps = np.arange(width)
    inside = steps < lengths[:, None]
    padded, padded_types = np.full(inside.shape, fill, INT64), np.zeros(inside.shape, INT64)
    padded[inside] = ids
    if types:
        padded_types[inside] = types[0]
    return padded, inside.astype(INT64), padded_types, steps * inside


@declare(
    PAD_TOKENS,
    "ids types?",
    "Sequences of tokens as rows of one length: their ids, a mask of 1 and 0, their types and their positions.",
    Attribute("padId", COUNT, 0, "The id that fills the rows up at their ends."),
    Attribute("length", POSITIVE, None, "That of the rows. By default that of the longest sequence."),
    outputs="ids mask types positions",
)
def _pad_tokens(call: Call, ids: Tensor, types: Tensor | None = None) -> list[Tensor]:
    columns, packing = [token_numbers(x) for x in (ids, types) if x], packing_of(ids)
    if types and packing_of(types) != packing:
        raise ModelError("Expected the ids and the types to have the same sequence axis.")
    found = host_call(pad_tokens, packing.lengths, *columns, fill=call["padId"], width=call["length"])
    width = call["length"] or sizes.distinct(RESULT_SIZE(found, index=0, axis=1), found)
    return [Tensor(result(found, index, INT64, (packing.batch, width)), batched=True) for index in range(4)]


@declare(
    "PoolTokens",
    "states mask",
    "One float32 vector for each text, from those of its tokens. Tokens whose mask is 0 are left out.",
    Attribute(
        "mode",
        choice("mean", "first", "last", "max", "meanSqrtLength", "weightedMean"),
        "mean",
        "meanSqrtLength divides the sum by the root of the count, and weightedMean weighs a token by its position.",
    ),
)
def _pool_tokens(call: Call, states: Tensor, mask: Tensor) -> Tensor:
    if states.node.rank != 3 or mask.node.rank != 2 or states.sequence or mask.sequence:
        shapes = f"{show_shape(states.node.shape)} and {show_shape(mask.node.shape)}"
        raise ModelError(f"Expected the shapes [batch, tokens, size] and [batch, tokens], but got {shapes}.")
    x, mode, (batch, width) = cast(states.node, FLOAT32), call["mode"], mask.node.shape
    kept = reshape(nonzero(mask.node), (batch, width, 1))
    numbers = reshape(cast(iota(size=width) + 1, FLOAT32), (1, width, 1))
    if mode in ("first", "last"):
        order = numbers if mode == "last" else -numbers
        kept = kept & equal(order, reduce(select(kept, order, -np.inf), "max", [1]))
    if mode == "max":
        pooled = reduce(select(kept, x, -1e9), "max", [1])
    else:
        weights = select(kept, numbers, 0) if mode == "weightedMean" else cast(kept, FLOAT32)
        total = maximum(reduce(weights, "sum", [1]), 1)
        pooled = reduce(select(kept, x * weights, 0), "sum", [1]) / (sqrt(total) if mode == "meanSqrtLength" else total)
    return Tensor(reshape(pooled, (pooled.shape[0], pooled.shape[2])), states.batched or mask.batched)


@declare(
    PER_TEXT,
    "x",
    "x itself. It states that each row belongs to one text of a PadTokens alone, so texts may be run in groups.",
    Attribute("ignoresPadding", BOOLEAN, True, "Whether padding changes nothing. If it does, a group has one length."),
)
def _per_text(call: Call, x: Tensor) -> Tensor:
    return x
