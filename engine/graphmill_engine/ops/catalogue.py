"""Every op that a person can write, and their description for other programs."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphmill_engine import ops  # noqa: F401  (it fills DECLARATIONS)
from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.ops.attributes import REQUIRED, Attribute, as_json
from graphmill_engine.ops.declarations import CUSTOM_ATTRIBUTES, DECLARATIONS, make_function


def make_named_function(
    op: str, operands: Sequence[Variable | None], attributes: Mapping[str, Any], name: str, uid: str = ""
) -> Function:
    """Like `make_function`, but with no uid the outputs go by the name alone: `name`, `name:1` and so on."""
    function = make_function(op, operands, attributes, uid or name, name)
    if not uid:
        for index, output in enumerate(function.outputs):
            output.uid = output.name = f"{name}:{index}" if index else name
    return function


def op_catalogue() -> list[dict[str, Any]]:
    """The ops of graph JSON with their operands, attributes and outputs, as JSON values, by name."""
    return [
        {
            "name": name,
            "description": declaration.doc,
            "operands": [
                {"name": operand.rstrip(".?"), "optional": operand.endswith("?"), "repeated": "..." in operand}
                for operand in declaration.operands
            ],
            "attributes": [_describe(attribute) for attribute in (*declaration.attributes.values(), CUSTOM_ATTRIBUTES)],
            "outputs": list(declaration.outputs),
        }
        for name, declaration in sorted(DECLARATIONS.items())
    ]


def _describe(attribute: Attribute) -> dict[str, Any]:
    required = attribute.default is REQUIRED
    return {
        "name": attribute.name,
        "description": attribute.doc,
        "type": attribute.kind.description,
        "schema": as_json(attribute.kind.schema),
        "required": required,
        "default": None if required else as_json(attribute.default),
        "inert": attribute.inert,
    }
