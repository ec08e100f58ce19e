"""One declaration for each op, which drives validation, lowering and the catalogue.

Operands, shapes and axes are in the order of CNTK's Python API, as in graph JSON.
"""

import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.placing import placed_axes
from graphmill_engine.graph.variables import Definition, Function
from graphmill_engine.ops.attributes import OBJECT, Attribute, parse_all
from graphmill_engine.support.errors import ModelError

CUSTOM_ATTRIBUTES = Attribute("customAttributes", OBJECT, None, "Free-form data, which any node may carry.", inert=True)


@dataclass(frozen=True)
class Call:
    """What an op's lowering is given besides its operands. Index it for an attribute."""

    lowering: Lowering
    function: Function

    def __getitem__(self, name: str) -> Any:
        return self.function.attributes.get(name)


@dataclass(frozen=True, eq=False)
class Declaration:
    """An operand's name ends in `?` if it is optional, and in `...` if there may be any number from one up."""

    name: str
    doc: str
    operands: tuple[str, ...]
    attributes: Mapping[str, Attribute]
    outputs: tuple[str, ...]
    definition: Definition
    count_outputs: Callable[[int, Mapping[str, Any]], int] | None = None
    """From the number of operands and the attributes, for an op that does not always have all its `outputs`."""

    @property
    def fewest_operands(self) -> int:
        return sum(not name.endswith("?") for name in self.operands)

    @property
    def most_operands(self) -> int | None:
        return None if any("..." in name for name in self.operands) else len(self.operands)

    def check_operands(self, count: int) -> None:
        if not self.fewest_operands <= count <= (count if self.most_operands is None else self.most_operands):
            raise ModelError(f"Expected the operands ({', '.join(self.operands)}), but got {count}.")

    def parse_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are given or have a default. The builder may give numpy's numbers and arrays."""
        plain = {name: x.tolist() if isinstance(x, np.ndarray | np.generic) else x for name, x in given.items()}
        parsed = parse_all({**self.attributes, CUSTOM_ATTRIBUTES.name: CUSTOM_ATTRIBUTES}, plain, "attribute")
        return {name: value for name, value in parsed.items() if value is not None}


DECLARATIONS: dict[str, Declaration] = {}
"""Every op by name. It is complete once `catalogue` has been imported."""
Rule = TypeVar("Rule", bound=Callable[..., "Tensor | Sequence[Tensor]"])


def declare(
    name: str,
    operands: str,
    doc: str,
    *attributes: Attribute,
    outputs: str = "output",
    count_outputs: Callable[[int, Mapping[str, Any]], int] | None = None,
    lower_cycle: Callable[[Lowering, Sequence[Function]], None] | None = None,
    prepare: Callable[[Lowering, Function], None] | None = None,
    layout_operands: Container[int] = (),
    is_bundle: bool = False,
) -> Callable[[Rule], Rule]:
    """Declare the op that the decorated `rule(call, *operand_tensors)` lowers. Names are separated by spaces."""

    def register(rule: Rule) -> Rule:
        def lower(lowering: Lowering, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            found = rule(Call(lowering, function), *tensors)
            return [found] if isinstance(found, Tensor) else found

        assert name not in DECLARATIONS, f"{name} is declared twice."
        by_name = {attribute.name: attribute for attribute in attributes}
        definition = Definition(lower, lower_cycle, prepare, _placed, (), layout_operands, is_bundle)
        DECLARATIONS[name] = Declaration(
            name, doc, tuple(operands.split()), by_name, tuple(outputs.split()), definition, count_outputs
        )
        return rule

    return register


def seed_of(function: Function) -> int:
    """For a random op."""
    return int(function.attributes.get("rngSeed", zlib.crc32(function.uid.encode(errors="replace"))))


def _placed(function: Function, prefix: str) -> dict[str, Any]:
    """A copy draws the numbers that the original would, although its uid differs, and names its own sequence axis."""
    attributes = dict(function.attributes)
    if "rngSeed" in DECLARATIONS[function.op].attributes:
        attributes["rngSeed"] = seed_of(function)
    if "newDynamicAxes" in attributes:
        attributes["newDynamicAxes"] = placed_axes(attributes["newDynamicAxes"], prefix)
    return attributes


def apply_op(call: Call, op: str, *operands: Tensor, **attributes: Any) -> Tensor:
    """Another op's first output, for an op that is defined in terms of others."""
    declaration = DECLARATIONS[op]
    outer, parsed = call.function, declaration.parse_attributes(attributes)
    inner = Function(op, outer.uid, declaration.definition, outer.name, [], parsed, outer.outputs)
    return declaration.definition.lower(call.lowering, inner, operands)[0]
