"""The free dimensions of a graph's inputs: which a request unties, and which sizes the graph's own checks allow."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.core.node import INT64, PLACEHOLDER, Node
from graphmill_engine.core.sizes import DISTINCT, POLYNOMIAL, REQUIRE
from graphmill_engine.core.walk import in_order
from graphmill_engine.graph.variables import Variable

Dimensions = tuple[int | str | None, ...]
"""The shape of an input's sample. A free dimension is a name, which others may share, or None."""
InputShapes = frozenset[tuple[Variable, Dimensions]]
"""Shapes that take the place of the declared ones."""

_SIZES_TRIED = 1 << 14


def declared_dimensions(variable: Variable) -> Dimensions | None:
    if variable.shape is None:
        return None
    names = variable.dimension_names or (None,) * len(variable.shape)
    return tuple(name if size is None else size for size, name in zip(variable.shape, names, strict=True))


def unsettled_inputs(inputs: Sequence[Variable]) -> dict[Variable, Dimensions | None]:
    """The inputs whose declarations a request may refine or contradict: they have no rank, or share a name."""
    declared = {variable: declared_dimensions(variable) for variable in inputs}
    uses = Counter(name for shape in declared.values() for name in shape or () if isinstance(name, str))
    shared = {name for name, count in uses.items() if count > 1}
    return {variable: shape for variable, shape in declared.items() if shape is None or shared.intersection(shape)}


def settle(declared: Mapping[Variable, Dimensions | None], given: Mapping[Variable, tuple[int, ...]]) -> InputShapes:
    """What to declare differently for inputs of the `given` shapes. Usually nothing.

    Exporters name dimensions carelessly. Where those of one name differ, each further size gets a name of its own.
    """
    sizes_by_name: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def name_for(name: str, size: int) -> str:
        names = sizes_by_name[name]
        return names.setdefault(size, f"{name}\0{len(names)}" if names else name)

    changed: list[tuple[Variable, Dimensions]] = []
    for variable, dimensions in declared.items():
        if (shape := given.get(variable)) is None:
            continue
        if dimensions is None:
            changed.append((variable, (None,) * len(shape)))
        elif len(shape) == len(dimensions):
            pairs = zip(dimensions, shape, strict=True)
            renamed: Dimensions = tuple([name_for(name, size) if type(name) is str else name for name, size in pairs])
            if renamed != dimensions:
                changed.append((variable, renamed))
    return frozenset(changed)


class SizeChecks:
    """The checks, among all that some nodes need, which depend on the sizes of the inputs alone."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        symbols: dict[Node, frozenset[Node]] = {}
        self._conditions: dict[Node, frozenset[Node]] = {}
        for node in in_order(nodes):
            if node.op is REQUIRE and node.inputs[0] in symbols:
                self._conditions[node.inputs[0]] = symbols[node.inputs[0]]
            elif not node.shape and node.op is PLACEHOLDER:
                symbols[node] = frozenset([node])
            elif not node.shape and _is_arithmetic(node) and all(operand in symbols for operand in node.inputs):
                symbols[node] = frozenset().union(*(symbols[operand] for operand in node.inputs))

    def allowed(
        self, varied: Iterable[Node], settled: Mapping[Node, int] | None = None, near: int = 1
    ) -> NDArray[np.int64] | None:
        """The positive sizes that the `varied` symbols could all have, rising. None if no check limits them.

        It tries every small size, and large ones around `near` and around the numbers that the checks mention.
        """
        varied, settled = set(varied), settled or {}
        known = varied | settled.keys()
        conditions = [node for node, symbols in self._conditions.items() if symbols & varied and symbols <= known]
        order = in_order(conditions)
        mentioned = {near, *(abs(number) for node in order for number in _numbers_in(node))}
        large = [size for n in mentioned if 1 < n < 1 << 40 for size in (n - 1, n, n + 1, 2 * n)]
        tried = np.union1d(np.arange(1, _SIZES_TRIED), np.array(large, INT64))
        values: dict[Node, Any] = {**settled, **dict.fromkeys(varied, tried)}
        with np.errstate(all="ignore"):
            for node in order:
                if node not in values:
                    values[node] = _for_many_sizes(node, [np.asarray(values[operand]) for operand in node.inputs])
        passing = np.logical_and.reduce([np.broadcast_to(values[node], tried.shape) for node in conditions])
        return None if passing.all() else tried[passing]


def _is_arithmetic(node: Node) -> bool:
    return node.is_constant or node.op.elementwise or node.op in (POLYNOMIAL, DISTINCT)


def _numbers_in(node: Node) -> list[int]:
    if node.op is POLYNOMIAL:
        return [coefficient for coefficient, _ in node["terms"]]
    return [int(node.value)] if node.is_constant and node.dtype == INT64 else []


def _for_many_sizes(node: Node, operands: Sequence[Any]) -> Any:
    if node.op is POLYNOMIAL:
        return sum(math.prod((operands[at] for at in factors), start=factor) for factor, factors in node["terms"])
    return node.op.kernel(np, *operands, **node.attributes)
