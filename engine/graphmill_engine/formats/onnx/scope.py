"""Lowering ONNX nodes to the core: by a rule, or by expanding the function that defines the op.

A node names its inputs, so it is lowered in a `Scope`, which holds the values of its graph and of those around it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

from graphmill_engine.core.node import Node, constant
from graphmill_engine.formats.onnx.model import Attribute, Declared, Model, Operation, Routine, Subgraph
from graphmill_engine.formats.onnx.registry import RULES, Value
from graphmill_engine.formats.onnx.schemas import find_schema
from graphmill_engine.formats.onnx.shapes import noting_dimensions, settled
from graphmill_engine.graph.lowering import Lowering, reworded, unfit
from graphmill_engine.graph.variables import Function
from graphmill_engine.support.errors import InputError, ModelError, UnsupportedError


@dataclass(frozen=True)
class Scope:
    """The values that a node can name, and the call that it is part of."""

    model: Model
    lowering: Lowering
    function: Function
    """The node of the main graph that all this is part of."""
    opsets: Mapping[str, int]
    declared: Mapping[str, Declared]
    values: MutableMapping[str, Value]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    depth: int = 0
    in_loop: bool = False
    path: tuple[Operation, ...] = ()
    """From the main graph's node inwards. In the scope that a rule is given, the last is the node that it lowers."""
    assumptions: list[Node] = field(default_factory=list)
    """Checks that must pass whenever this scope is evaluated, and before all else."""

    @property
    def operation(self) -> Operation:
        return self.path[-1]

    @property
    def opset(self) -> int:
        return self.opsets[self.operation.domain]

    def wants(self, output: int) -> bool:
        return any(self.operation.outputs[output : output + 1])

    def find(self, name: str) -> Value:
        if name not in self.values:
            raise ModelError(f"The value {name!r} is used, but nothing before that defines it.")
        return self.values[name]

    def run(self, graph: Subgraph, arguments: Sequence[Value | None], *, as_loop: bool = False) -> list[Value]:
        """The outputs of a subgraph, which can see this scope's values."""
        if len(arguments) != len(graph.inputs):
            raise ModelError(f"Expected a subgraph with {len(arguments)} inputs, but it has {len(graph.inputs)}.")

        def attempt() -> tuple[Scope, list[Value]]:
            with noting_dimensions():
                inner = replace(self, in_loop=self.in_loop or as_loop, assumptions=[])
                inner = inner.enter(graph, arguments, self.values)
            return inner, [inner.find(name) for name in graph.outputs]

        inner, outputs = self.lowering.guesses.search(attempt)
        self.assumptions.extend(inner.assumptions)
        return outputs

    def apart(self) -> Scope:
        """This scope with assumptions of its own, for a subgraph that may not run."""
        return replace(self, assumptions=[])

    def apply(self, operation: Operation, operands: Sequence[Value | None]) -> list[Value | None]:
        """A value for each of the node's outputs; None for an omitted one."""
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        attributes = {
            name: self.attributes[attribute.reference] if attribute.reference else attribute
            for name, attribute in operation.attributes.items()
            if not attribute.reference or attribute.reference in self.attributes
        }
        results = self._results(operation, operands, attributes)
        results += [None] * (len(operation.outputs) - len(results))
        for name, result in zip(operation.outputs, results, strict=False):
            if name and result is None:
                raise ModelError(f"With these inputs and attributes it has no output for {name!r}.")
            if isinstance(result, Node):
                self.lowering.limits.check("rank", result.rank, f"The rank of {name!r}")
        return [settled(result) if isinstance(result, Node) else result for result in results[: len(operation.outputs)]]

    def _results(
        self, operation: Operation, operands: list[Value | None], given: dict[str, Attribute]
    ) -> list[Value | None]:
        if routine := self.model.routines.get((operation.domain, operation.op, operation.overload)):
            return self._within(operation).call(routine, operands, given)
        opset = self.opsets.get(operation.domain, 0)
        schema, rule = find_schema(operation.domain, operation.op, opset), RULES.get((operation.domain, operation.op))
        if schema is None or not (rule or schema.has_body):
            raise UnsupportedError(f"The op {operation.op} is not supported.")
        schema.check(operands, given, len(operation.outputs))
        attributes = schema.defaults | given
        if rule is None:
            return self._within(operation).call(schema.routine(operation, operands, attributes), operands, attributes)
        arguments = {name: attribute.value for name, attribute in attributes.items()}
        if rule.takes_scope:
            arguments["scope"] = self._within(operation)
        try:
            found = rule.lower(*operands, **arguments)
        except (ValueError, IndexError, ArithmeticError) as error:
            # Lowerings unpack shapes and zip per-axis lists strictly, rather than test each rank and length.
            raise ModelError(unfit([x.shape for x in operands if isinstance(x, Node)])) from error
        return found if isinstance(found, list) else [found]

    def _within(self, operation: Operation) -> Scope:
        return replace(self, path=(*self.path, operation))

    def call(self, routine: Routine, operands: list[Value | None], given: dict[str, Attribute]) -> list[Value | None]:
        if len(operands) > len(routine.body.inputs):
            raise ModelError(f"Expected at most {len(routine.body.inputs)} inputs, but got {len(operands)}.")
        caller = replace(self, opsets={**self.opsets, **routine.opsets}, attributes={**routine.defaults, **given})
        scope = caller.enter(routine.body, operands + [None] * (len(routine.body.inputs) - len(operands)), {})
        return [scope.values.get(name) for name in routine.body.outputs]

    def enter(self, graph: Subgraph, arguments: Sequence[Value | None], outer: MutableMapping[str, Value]) -> Scope:
        """Lower a body's nodes in a new scope."""
        self.lowering.limits.check("nesting", self.depth + 1, "The depth of subgraphs and function calls")
        self.lowering.spend(len(graph.operations) + 1)
        values: dict[str, Value] = {name: constant(array) for name, array in graph.initializers.items()}
        values.update(zip(graph.inputs, arguments, strict=True))  # type: ignore[arg-type]
        scope = replace(self, values=ChainMap(values, outer), declared=graph.declared, depth=self.depth + 1)
        for operation in graph.operations:
            try:
                results = scope.apply(operation, [scope.find(name) if name else None for name in operation.inputs])
            except (ModelError, InputError) as error:
                shapes = [x.shape for x in map(scope.values.get, operation.inputs) if isinstance(x, Node)]
                raise reworded(error, f"in {operation.label!r}", operation.op, shapes) from error.__cause__
            values |= {name: x for name, x in zip(operation.outputs, results, strict=True) if name and x is not None}
        return scope


def missing_ops(model: Model) -> list[str]:
    """Every op that the model uses and that cannot be lowered."""
    missing: dict[str, None] = {}
    pending, seen = [(model.graph, model.opsets)], set()
    while pending:
        graph, opsets = pending.pop()
        for operation in graph.operations:
            pending += [(subgraph, opsets) for subgraph in operation.subgraphs]
            if routine := model.routines.get((operation.domain, operation.op, operation.overload)):
                if routine not in seen:
                    seen.add(routine)
                    pending.append((routine.body, {**opsets, **routine.opsets}))
                continue
            opset, known = opsets.get(operation.domain, 0), (operation.domain, operation.op) in RULES
            schema = find_schema(operation.domain, operation.op, opset)
            if schema is None or not (known or schema.has_body):
                name = f"{operation.domain}.{operation.op}".lstrip(".")[:80]
                missing[f"{name} (in opset {opset})" if known else name] = None
    return sorted(missing)
