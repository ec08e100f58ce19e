"""Which outputs to export when none are named: those that a trained model is run for."""

from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Function, Variable

_LOSSES = {
    "BinaryCrossEntropy",
    "ClassificationError",
    "CrossEntropyWithSoftmax",
    "EditDistanceError",
    "ForwardBackward",
    "LambdaRank",
    "LatticeSequenceWithSoftmax",
    "Logistic",
    "NCE",
    "NDCG",
    "SquaredError",
    "WeightedBinaryCrossEntropy",
}
"""Ops, and the blocks that CNTK's Python API builds in their place."""


def _is_loss(function: Function) -> bool:
    return any({part.op, part.attributes.get("blockOpName")} & _LOSSES for part in (function, *function.blocks))


def _downstream(graph: Graph, sources: set[Variable]) -> set[Variable]:
    users: dict[Variable | None, list[Variable]] = {}
    for function in graph.functions:
        for index, operand in enumerate(function.operands):
            passes_on = function.op in ("Block", "Combine")
            users.setdefault(operand, []).extend(function.outputs[index : index + 1] if passes_on else function.outputs)
    found, pending = set(sources), list(sources)
    while pending:
        new = set(users.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def without_losses(graph: Graph) -> list[Variable]:
    """The outputs that no loss feeds. If all are losses: what those judge, where that was learned."""
    losses = [function for function in graph.functions if _is_loss(function)]
    after = _downstream(graph, {output for function in losses for output in function.outputs})
    if kept := [output for output in graph.outputs if output not in after]:
        return kept
    learned = _downstream(graph, set(graph.parameters)) & _downstream(graph, set(graph.inputs))
    judged = (x for function in losses for x in function.operands if x and x in learned and x not in after)
    return list(dict.fromkeys(judged)) or list(graph.outputs)
