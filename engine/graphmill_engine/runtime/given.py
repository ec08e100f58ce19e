"""Values that a request gives in place of nodes, parameters and constants.

Each becomes one more input of the lowering. It keeps the sizes of what it replaces, so a tail that takes its shapes
from a cut-off input finds them in the given value.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from graphmill_engine.core.node import PLACEHOLDER, SMALL, Node, Shape, constant, nodes_in, show_shape
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.values import as_array, is_on_device, shape_of
from graphmill_engine.core.walk import in_order
from graphmill_engine.graph.dimensions import Dimensions, InputShapes
from graphmill_engine.graph.graph import Graph, components_of, lowered
from graphmill_engine.graph.lowering import Literals, Lowering, Mode, given_axes
from graphmill_engine.graph.ordering import is_cycle, untangled
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import InputError, UnavailableError, listing


def is_input(variable: Variable) -> bool:
    return variable.kind in ("input", "placeholder")


def given_shapes(graph: Graph, inputs: Mapping[str, Any]) -> InputShapes:
    """What must be declared for the given values that have no known rank, or whose sizes differ from their peers'."""
    values = {graph.find(key): value for key, value in inputs.items()}
    if all(map(is_input, values)):
        return frozenset()
    declared: dict[Variable, Dimensions] = {}
    expected: dict[Variable, Shape] = {}
    seen: defaultdict[Node, set[int]] = defaultdict(set)
    for variable, value in values.items():
        shape = shape_of(value)
        if variable.shape is None:
            declared[variable] = (None,) * max(len(shape) - len(given_axes(variable)), 0)
        elif not variable.dynamic_axes and len(shape) == len(variable.shape):
            with suppress(UnavailableError):
                expected[variable] = lowered(graph, Mode()).tensor(variable).node.shape
                for size, found in zip(expected[variable], shape, strict=False):
                    if isinstance(size, Node):
                        seen[size].add(found)
    disputed = {size for size, found in seen.items() if len(found) > 1}
    for variable, sizes in expected.items():
        if not disputed.isdisjoint(sizes):
            own_names = (f"{variable.uid}\0{axis}" if size in disputed else None for axis, size in enumerate(sizes))
            declared[variable] = tuple(own_names)
    return frozenset((variable, shape) for variable, shape in declared.items() if not is_input(variable))


def literals_of(graph: Graph, inputs: Mapping[str, Any]) -> Literals:
    """The given values that are small enough to be compiled in, as the axes of an ONNX op must be."""
    literals = set()
    for key, value in inputs.items():
        variable = graph.find(key)
        if is_input(variable) or variable.dynamic_axes or variable.shape is None or is_on_device(value):
            continue
        if (count := known_count(variable.shape)) is None or count > SMALL:  # type: ignore[arg-type]
            continue
        try:
            array = as_array(value, variable.dtype)
        except InputError as error:
            raise InputError(f"Input {variable.label!r}: {error}") from None
        if array.shape != variable.shape:
            shapes = show_shape(variable.shape), show_shape(array.shape)
            raise InputError(f"Input {variable.label!r}: Expected shape {shapes[0]}, but got {shapes[1]}.")
        literals.add((variable, constant(array)))
    return frozenset(literals)


def require_outside_recurrences(graph: Graph, given: Set[Variable], needed: Set[Variable]) -> None:
    """A node of a cycle can be given only to what comes after the cycle."""
    parts = (part for component in filter(is_cycle, components_of(graph)) for part in untangled(component))
    for cycle in filter(is_cycle, parts):
        outputs = [output for function in cycle for output in function.outputs]
        inside = [output for output in outputs if output in given]
        if inside and (rest := [x.label for x in outputs if x in needed and x not in given]):
            raise InputError(
                f"{inside[0].label!r} cannot be given here: it is inside a recurrence, where each step follows from "
                f"the one before, and the request needs {listing(rest, 3)} of that recurrence too. Give a node before "
                "the recurrence, or the one that leaves it."
            )


def needed_only_for_sizes(
    lowering: Lowering, missing: Collection[Variable], present: Collection[Variable], results: Sequence[Node]
) -> set[Variable]:
    """Those of the `missing` inputs of which the `results` use nothing but sizes that the `present` values have."""
    supplied = {node for variable in present for node in _placeholders(lowering.inputs[variable])}
    lacking = {node for node in in_order(results) if node.op is PLACEHOLDER} - supplied
    return {variable for variable in missing if lacking.isdisjoint(_placeholders(lowering.inputs[variable]))}


def _placeholders(tensor: Tensor) -> list[Node]:
    lengths = [tensor.sequence.packing.lengths] if tensor.sequence else []
    return [part for node in (tensor.node, *lengths) for part in (node, *nodes_in(node.shape))]
