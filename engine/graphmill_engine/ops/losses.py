"""Losses and metrics. All but the cosines are summed over the whole batch, into a scalar."""

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host, host_call, result
from graphmill_engine.core.compositions import log_softmax, mean, softmax
from graphmill_engine.core.elementwise import cast, checked, equal, sqrt, stop_gradient
from graphmill_engine.core.indexing import gather, gather_along
from graphmill_engine.core.movement import broadcast, concatenate, full, iota, positions, reshape
from graphmill_engine.core.node import INT64, Node
from graphmill_engine.core.reductions import argreduce, argsort, reduce
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops import scoring
from graphmill_engine.ops.attributes import BOOLEAN, COUNT, COUNTS, INTEGER, NUMBER, REQUIRED, Attribute
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.elementwise import clamped_log
from graphmill_engine.ops.gradients import differentiated_as, with_rule
from graphmill_engine.ops.operands import (
    along,
    as_rows,
    flat_rows,
    from_rows,
    matching,
    outside_loops,
    packing_of,
    spread,
    widened,
    widest,
)
from graphmill_engine.ops.sequences import minibatch_columns
from graphmill_engine.support.errors import ModelError


def as_matrices(*tensors: Tensor) -> tuple[Tensor, list[Node]]:
    """Operands with samples of one size, each as a matrix with a row for each sample."""
    like = widest(tensors)
    first, *rest = (flat_rows(spread(tensor, like)) for tensor in matching(*tensors))
    checks: list[Node] = []
    for tensor, node in zip(tensors[1:], rest, strict=True):
        message = "Expected samples of one size, but got the shapes {} and {}."
        sizes.unify(first.shape[1], node.shape[1], checks, message, tensors[0].sample_shape, tensor.sample_shape)
    return like, [checked(first, checks=checks), *rest]


def _total(x: Node) -> Node:
    outside_loops(Tensor(x))
    return reshape(reduce(x, "sum", range(x.rank)), ())


@declare("SquaredError", "prediction target", "The sum of squared differences over the whole batch.")
def _squared_error(call: Call, *operands: Tensor) -> Tensor:
    _, (prediction, target) = as_matrices(*operands)
    return Tensor(_total((prediction - target) * (prediction - target)))


@declare(
    "CrossEntropyWithSoftmax",
    "prediction target",
    "The sum of -target * LogSoftmax(prediction) over the whole batch. Its gradient takes each target to sum to 1.",
)
def _cross_entropy(call: Call, *operands: Tensor) -> Tensor:
    _, (prediction, target) = as_matrices(*operands)
    logs = log_softmax(prediction, [1])

    def linear() -> Node:
        return _total(prediction * stop_gradient(softmax(prediction, [1]) - target) - target * stop_gradient(logs))

    return Tensor(differentiated_as(call, -_total(target * logs), linear))


def _whole_number(operand: Tensor, what: str, least: int, most: int = 2**31) -> int:
    """An operand that CNTK uses as an attribute."""
    if not operand.node.is_constant or operand.node.value.size != 1:
        raise ModelError(f"Expected its {what} to be a constant with one element.")
    if not least <= (value := operand.node.value.item()) <= most:
        raise ModelError(f"Expected its {what} to be from {least} to {most}, but got {value}.")
    return int(value)


@declare(
    "ClassificationError",
    "prediction target topN?",
    "How many samples of the batch do not have the target's largest class among the prediction's topN (1) largest.",
)
def _classification_error(call: Call, predicted: Tensor, wanted: Tensor, top: Tensor | None = None) -> Tensor:
    _, (prediction, target) = as_matrices(predicted, wanted)
    label = argreduce(target, kind="max", axis=1)
    if top is None:
        return Tensor(_total(cast(~equal(argreduce(prediction, kind="max", axis=1), label), prediction.dtype)))
    score = gather_along(prediction, label, 1)
    ahead = (prediction > score) | (equal(prediction, score) & (positions(prediction.shape, 1) < label))
    missed = reduce(cast(ahead, "int64"), "sum", [1]) >= _whole_number(top, "topN", 1)
    return Tensor(_total(cast(missed, prediction.dtype)))


@declare(
    "Logistic",
    "prediction target weight?",
    "The binary cross entropy, summed over the whole batch. With weights, the sum is divided by their mean.",
)
def _logistic(call: Call, *operands: Tensor) -> Tensor:
    like, (prediction, target) = as_matrices(*operands[:2])
    losses = -clamped_log(call, target * prediction + (1 - target) * (1 - prediction))
    if len(operands) == 2:
        return Tensor(_total(losses))
    weight = broadcast(cast(flat_rows(along(operands[2], like)), losses.dtype), losses.shape)
    return Tensor(_total(losses * weight) / reshape(mean(weight, [0, 1]), ()))


def _unit(x: Node) -> Node:
    wide = widened(Tensor(x))
    return cast(wide / sqrt(reduce(wide * wide, "sum", [1])), x.dtype)


@declare("CosDistance", "left right", "The cosine of the angle between two samples.")
def _cosine(call: Call, *operands: Tensor) -> Tensor:
    like, (left, right) = as_matrices(*operands)
    return from_rows(like, reshape(reduce(_unit(left) * _unit(right), "sum", [1]), left.shape[:1]))


@declare(
    "CosDistanceWithNegativeSamples",
    "left right shift count",
    "The cosine of sample i of the left with sample i of the right, then with `count` samples from i + shift on, "
    "counting round the batch.",
)
def _cosine_with_negatives(call: Call, first: Tensor, second: Tensor, shift: Tensor, count: Tensor) -> Tensor:
    outside_loops(first, second)
    like, (left, right) = as_matrices(first, second)
    rows, width = left.shape
    distances = concatenate(
        [iota(size=1), iota(size=_whole_number(count, "count", 0)) + _whole_number(shift, "shift", 0)], 0
    )
    order = argsort(minibatch_columns(like.sequence.packing)[0], axis=0) if like.sequence else iota(size=rows)
    others = gather(_unit(right), gather(order, (reshape(argsort(order, axis=0), (rows, 1)) + distances) % rows))
    cosines = reduce(reshape(_unit(left), (rows, 1, width)) * others, "sum", [2])
    return from_rows(like, reshape(cosines, cosines.shape[:2]))


def _ranking(operands: tuple[Tensor, ...]) -> list[Node]:
    outside_loops(*operands)
    return [reshape(node, node.shape[:1]) for node in as_matrices(*operands)[1]]


@declare(
    "NDCG",
    "score gain group",
    "100 * samples * the mean NDCG at 1. A group is a run of samples with one number, in order of falling gain.",
)
def _ndcg(call: Call, *operands: Tensor) -> Tensor:
    score, gain, group = _ranking(operands)
    return Tensor(stop_gradient(host(scoring.ndcg_at_one, score.dtype, (), score, gain, group)))


@declare(
    "LambdaRank",
    "score gain group",
    "100 * samples * (1 - the mean NDCG), for groups as in NDCG. The scores' gradient is LambdaRank's surrogate, "
    "which, as in CNTK, is not scaled by what is done with the result.",
)
def _lambda_rank(call: Call, *operands: Tensor) -> Tensor:
    score, gain, group = _ranking(operands)

    def pulls(cotangent: Node, *nodes: Node) -> list[Node | None]:
        return [host(scoring.lambdas, score.dtype, nodes[0].shape, *nodes), None, None]

    value = host(scoring.lambda_rank, score.dtype, (), score, gain, group)
    return Tensor(with_rule(call, value, (score, gain, group), pulls))


@declare(
    "EditDistanceError",
    "hypothesis reference",
    "The edits between two sequences of largest classes, times the batch's steps over the references' total length.",
    Attribute("SubstitutionPenalty", NUMBER, 1.0, "A substitution's cost in choosing the alignment."),
    Attribute("DeletionPenalty", NUMBER, 1.0, "A deletion's cost in choosing the alignment."),
    Attribute("InsertionPenalty", NUMBER, 1.0, "An insertion's cost in choosing the alignment."),
    Attribute("SquashInputs", BOOLEAN, False, "Whether a run of one class counts once."),
    Attribute("TokensToIgnore", COUNTS, (), "Classes that are left out, after squashing."),
)
def _edit_distance(call: Call, *operands: Tensor) -> Tensor:
    outside_loops(*operands)
    tokens = [argreduce(flat_rows(operand), kind="max", axis=1) for operand in operands]
    lengths = [x.sequence.packing.lengths if x.sequence else full(as_rows(x).shape[:1], 1, INT64) for x in operands]
    costs = tuple(call[name + "Penalty"] for name in ("Substitution", "Insertion", "Deletion"))
    settings = {"costs": costs, "squash": call["SquashInputs"], "ignored": call["TokensToIgnore"]}
    dtype = matching(*operands)[0].node.dtype
    return Tensor(stop_gradient(host(scoring.edit_distance_error, dtype, (), *tokens, *lengths, **settings)))


@declare(
    "ForwardBackward",
    "labels logits",
    "The CTC loss, summed over the batch. A frame of the labels whose largest value is 2 starts that label.",
    Attribute("BlankTokenId", COUNT, REQUIRED, "The blank's class."),
    Attribute("DelayConstraint", INTEGER, -1, "How many frames a label may last after the next one starts; -1 is any."),
)
def _forward_backward(call: Call, *operands: Tensor) -> Tensor:
    outside_loops(*operands)
    like, (labels, logits) = as_matrices(*operands)
    blank, classes = call["BlankTokenId"], logits.shape[1]
    checks = sizes.require(sizes.at_least(classes, blank + 1), "The blank {} is not among {} classes.", blank, classes)
    logs = log_softmax(checked(logits, checks=checks), [1])
    settings = {"blank": blank, "delay": call["DelayConstraint"]}
    found = host_call(scoring.ctc, labels, logs, packing_of(like).lengths, **settings)

    def linear() -> Node:
        return _total(logits * stop_gradient(softmax(logits, [1]) - result(found, 1, logits.dtype, logits.shape)))

    return Tensor(differentiated_as(call, result(found, 0, logits.dtype, ()), linear))
