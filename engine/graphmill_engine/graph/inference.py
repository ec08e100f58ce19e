"""The types of one function's outputs, for code that needs them before there is a whole graph."""

from dataclasses import replace

from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Function, Variable, take_type
from graphmill_engine.support.limits import Limits


def infer_types(function: Function, limits: Limits) -> None:
    """Set the shape, dtype and dynamic axes of the outputs from those of the operands alone.

    An op that looks further back than its operands may raise a ModelError here and still be fine in its graph.
    """
    lowering = Lowering(limits=limits, functions=[function])
    stand_ins: dict[Variable, Variable] = {
        operand: replace(operand, kind="input", owner=None) if operand.owner else operand
        for operand in function.operands
        if operand
    }
    operands = [lowering.tensor(stand_ins[operand]) if operand else None for operand in function.operands]
    for output, tensor in zip(function.outputs, lowering.apply(function, operands), strict=False):
        take_type(output, tensor)
