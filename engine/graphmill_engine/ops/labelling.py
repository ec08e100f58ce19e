"""From the scores of all classes to the names of the best."""

from graphmill_engine.core.elementwise import equal, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import expand_axes, iota, reshape
from graphmill_engine.core.node import constant, show_shape
from graphmill_engine.core.reductions import argsort, reduce
from graphmill_engine.core.strings import string_array
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import POSITIVE, REQUIRED, TEXT, Attribute, list_of
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import floating
from graphmill_engine.support.errors import ModelError


@declare(
    "TopLabels",
    "scores",
    "The labels of the largest scores along the last axis, best first, and those scores.",
    Attribute("labels", list_of(TEXT), REQUIRED, "One for each score."),
    Attribute("numItems", POSITIVE, 5, "How many, at most."),
    outputs="labels scores",
)
def _top_labels(call: Call, x: Tensor) -> list[Tensor]:
    scores, labels, last = floating(x), call["labels"], x.node.rank - 1
    if x.sample_shape[-1:] != (len(labels),):
        raise ModelError(f"Expected a score for each of {len(labels)} labels, but got {show_shape(x.sample_shape)}.")
    best = argsort(-scores, last, min(call["numItems"], len(labels)))
    # A gather would need positions in the whole batch, which would keep requests from being merged.
    chosen = select(equal(expand_axes(best, [last + 1]), iota(size=len(labels))), expand_axes(scores, [last]), 0)
    values = reshape(reduce(chosen, "sum", [last + 1]), best.shape)
    return [x.holding(gather(constant(string_array(labels)), best)), x.holding(values)]
