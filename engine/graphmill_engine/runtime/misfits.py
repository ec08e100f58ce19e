"""What to make of a check on sizes that fails in a run.

The check may be one that lowering or a pass brought in, so its message would mean nothing to the user. The graph is
therefore lowered once more, for exactly the shapes that arrived. That stops at the first of the user's nodes that
cannot take them, or else finds that they are a special case which deserves a plan of its own.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from graphmill_engine.core.node import SMALL, Array, Node, Shape, constant, show_shape
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.dimensions import InputShapes, SizeChecks
from graphmill_engine.graph.graph import components_of, feeding
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Function
from graphmill_engine.runtime.query import Query
from graphmill_engine.support.errors import GraphmillError, InputError, ModelError

_MOST_INPUTS = 4


def exact_shapes(query: Query, bound: Mapping[Node, Array]) -> InputShapes:
    """Those of the inputs' samples. `bound` has the values of the query's placeholders."""
    tensors = query.lowering.inputs
    return frozenset((x, _resolved(tensors[x].sample_shape, bound)) for x in query.required)


def explain_misfit(error: InputError, query: Query, bound: Mapping[Node, Array]) -> str | None:
    """The message in the user's terms, or None if a plan for the `exact_shapes` would take these inputs."""
    general, exact = query.lowering, exact_shapes(query, bound)
    lowering = Lowering(replace(general.mode, shapes=exact), general.limits, general.functions)
    message, suspects = str(error), query.required
    with suppress(GraphmillError):
        if found := _first_misfit(lowering, query, bound):
            function, message = found
            upstream = set(feeding(filter(None, function.operands), stop_at=query.given))
            suspects = [variable for variable in suspects if variable in upstream]
        elif lowering.is_special_case and exact != general.mode.shapes:
            return None
    tensors = general.inputs
    shapes = {variable: _resolved(tensors[variable].node.shape, bound) for variable in suspects}
    checks = SizeChecks(tensor.node for _, _, tensor in query.tensors())
    suspects = [variable for variable in suspects if shapes[variable] != tensors[variable].node.shape]
    needs = {variable: _what_it_needs(checks, tensors[variable], shapes[variable]) for variable in suspects}
    shown = [variable for variable in suspects if needs[variable]] or suspects
    for variable in shown[:_MOST_INPUTS]:
        message += f" The input {variable.label!r} has the shape {show_shape(shapes[variable])}{needs[variable]}."
    return message


def _resolved(shape: Shape, bound: Mapping[Node, Array]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else int(bound[size]) for size in shape)


def _first_misfit(lowering: Lowering, query: Query, bound: Mapping[Node, Array]) -> tuple[Function, str] | None:
    for variable in query.required:
        # Shapes and flags come as inputs too.
        value: Array = bound.get(query.lowering.inputs[variable].node)
        is_list = isinstance(value, np.ndarray) and value.ndim < 2 and not variable.dynamic_axes
        if is_list and value.dtype.kind in "ib" and value.size <= SMALL:
            lowering.bind(variable, Tensor(constant(value)))
    lowering.prepare()
    for component in components_of(query.graph):
        if component[0] in query.functions:
            try:
                lowering.lower_component(component)
            except ModelError as error:
                return component[0], str(error)
    return None


def _what_it_needs(checks: SizeChecks, tensor: Tensor, shape: Sequence[int]) -> str:
    """The end of a sentence about an input, if the checks show which of its sizes is wrong."""
    given_sizes = {size: given for size, given in zip(tensor.node.shape, shape, strict=True) if isinstance(size, Node)}
    # A size that is wrong whatever the others are comes first.
    for settled, size in product(({}, given_sizes), given_sizes):
        axis, given = tensor.node.shape.index(size), given_sizes[size]
        allowed = checks.allowed([size], settled, near=given)
        if allowed is None or not allowed.size or given in allowed:
            continue
        least, most = int(allowed[0]), int(allowed[-1])
        if least == most:
            channels_last = axis == 1 and len(shape) > 2 and shape[-1] == least
            return f", but axis {axis} must be {least}" + ": put the channels before the other axes" * channels_last
        if given > most:
            return f", but axis {axis} may be at most {most}"
        if 0 < given < least:
            return f", but axis {axis} must be at least {least}"
    return ""
