"""From core nodes to ONNX values: the walk, and what all rules need.

A rule takes a node and gives a value, or an equivalent core node, or None if it does not apply. Each op has a plain
rule that always applies. The others see a whole layer that ends in the node, and ask only for that layer's operands;
the values of the nodes in between are then never written.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked, with_gradient
from graphmill_engine.core.node import INT64, SEVERAL, SMALL, Node, Shape, Size, as_node, made_for
from graphmill_engine.core.walk import evaluate, in_order, rewrite, users_of
from graphmill_engine.export.values import Applied, Refusal, Stored, Value

Rule = Callable[["Translation", Node], Value | Node | None]
Rules = Mapping[str, Sequence[Rule]]
"""For the name of each core op, the rules to try in turn."""


def without_marks(outputs: Sequence[Node]) -> list[Node]:
    """ONNX has neither gradients nor a way to fail a check."""
    return rewrite(outputs, lambda node, _: node.inputs[0] if node.op in (with_gradient, checked) else None)


class Translation:
    """`translation[node]` is a node's value. `names` has the user's names for constants."""

    def __init__(self, outputs: Sequence[Node], rules: Rules, names: Mapping[Node, str]) -> None:
        self.users = users_of(in_order(outputs))
        self.values: dict[Node, Value] = {}
        self.origin = ""
        self._rules, self._names = rules, dict(names)
        self._applied: dict[Hashable, Applied] = {}
        self._reshaped: dict[Value, tuple[Value, Shape]] = {}
        self._stored: dict[Hashable, Stored] = {}
        self._source_size: defaultdict[Node, int] = defaultdict(int)
        """For a node that is stored: the elements of the constants that it is computed from."""

    def __getitem__(self, wanted: Size) -> Value:
        wanted, outer = as_node(wanted), self.origin
        # Sizes are translated when a rule asks for them, and a recurrence's body by the rule for its scan.
        for node in in_order([wanted], lambda node: node not in self.values, lambda node: node.inputs):
            if node not in self.values and not node.loops:
                self.origin = node.origin or outer
                with made_for(self.origin):
                    self.values[node] = self._folded(node) or self._by_rules(node)
        self.origin = outer
        return self.values[wanted]

    def _folded(self, node: Node) -> Value | None:
        """What follows from constants is stored, unless that takes more room than they do."""
        if node.is_constant:
            self._source_size[node] = sizes.known_count(node.shape) or 0
            return Stored(self._names.get(node, ""), lambda: node.value)
        count = sizes.known_count(node.shape)
        if not node.fixed or count is None or not all(isinstance(self.values[x], Stored) for x in node.inputs):
            return None
        available = sum(self._source_size[x] for x in set(node.inputs))
        if count > max(available, 16 * SMALL) or (node.dtype == SEVERAL and node.op.name != "host"):
            return None
        self._source_size[node] = available
        largest = max(node.inputs, key=self._source_size.__getitem__, default=None)
        return Stored("" if largest is None else self.values[largest].origin, partial(evaluate, node))

    def _by_rules(self, node: Node) -> Value:
        for rule in self._rules.get(node.op.name, ()):
            if (found := rule(self, node)) is not None:
                return self[found] if isinstance(found, Node) else found
        if node.op.definition:
            return self[node.op.definition(*node.inputs)]
        return self.refuse(f"The export has no form for its {node.op.name!r} step.")

    def refuse(self, reason: str) -> Value:
        return Refusal(self.origin, reason)

    def apply(self, op: str, *operands: Value | Node | None, outputs: int = 1, **attributes: Any) -> Applied:
        values = [self[operand] if isinstance(operand, Node) else operand for operand in operands]
        while values and values[-1] is None:
            values.pop()
        key = (op, *values, repr(attributes))
        return self._applied.setdefault(key, Applied(self.origin, op, values, attributes, outputs))

    def store(self, array: Any, role: str) -> Value:
        """Weights that a rule has computed."""
        return Stored(f"{self.origin}/{role}", lambda: array)

    def vector(self, items: Sequence[Size]) -> Value:
        """Sizes or axes, as a vector."""
        if not all(isinstance(item, int) for item in items):
            parts = [self.vector([item]) if isinstance(item, int) else self.reshaped(item, (1,)) for item in items]
            return self.apply("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        return self._stored.setdefault(tuple(items), Stored("", partial(np.array, items, INT64)))

    def reshape(self, value: Value, old: Shape, new: Shape) -> Value:
        value, old = self._reshaped.get(value, (value, old))
        if old == new:
            return value
        free = [size for size in new if isinstance(size, Node)]
        if len(free) == 1 and 0 not in new:
            result = self.apply("Reshape", value, self.vector([size if isinstance(size, int) else -1 for size in new]))
        elif (added := _added_ones(old, new)) is not None:
            result = self.apply("Unsqueeze", value, self.vector(added))
        elif (dropped := _added_ones(new, old)) is not None:
            result = self.apply("Squeeze", value, self.vector(dropped))
        else:
            result = self.apply("Reshape", value, self.vector(new), allowzero=1)
        self._reshaped.setdefault(result, (value, old))
        return result

    def reshaped(self, node: Node, shape: Sequence[Size]) -> Value:
        return self.reshape(self[node], node.shape, tuple(shape))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        value, earlier = untransposed(value, len(order))
        order = [earlier[axis] for axis in order]
        return value if order == sorted(order) else self.apply("Transpose", value, perm=order)


def untransposed(value: Value, rank: int) -> tuple[Value, Sequence[int]]:
    """A value, and the order in which its axes give this one."""
    if isinstance(value, Applied) and value.op == "Transpose":
        return value.needs[0], value.attributes["perm"]
    return value, range(rank)


def _added_ones(old: Shape, new: Shape) -> list[int] | None:
    """The axes of `new` that `old` lacks, if they all have size 1."""
    added, rest = [], list(old)
    for axis, size in enumerate(new):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added
