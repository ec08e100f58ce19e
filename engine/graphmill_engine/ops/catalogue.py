"""Every op that a person can write: making a function of one, and their description for other programs."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.ops import (  # noqa: F401  (each declares its ops)
    audio,
    calls,
    convolution,
    custom,
    elementwise,
    images,
    labelling,
    layers,
    losses,
    padding,
    pictures,
    products,
    recurrence,
    reductions,
    rnn_stack,
    sequences,
    shapes,
    stateful,
    tokenizing,
)
from graphmill_engine.ops.attributes import REQUIRED, Attribute, as_json
from graphmill_engine.ops.declarations import CUSTOM_ATTRIBUTES, DECLARATIONS
from graphmill_engine.ops.lattices import criterion  # noqa: F401
from graphmill_engine.support.errors import ModelError, about, suggestion

_NAME_ENDINGS = {("TopK", 1): "_TopKIndexMask", ("UnpackSequence", 1): "_UnpackSequenceMask"}
"""What CNTK adds to a node's name for some second outputs."""


def make_function(
    op: str, operands: Sequence[Variable | None], attributes: Mapping[str, Any], uid: str, name: str = ""
) -> Function:
    """A validated function. Its outputs have the uids `<uid>_Output_<i>`, and its name.

    An operand that does not exist yet may be None, and be put into `operands` before a graph is made.
    """
    if (declaration := DECLARATIONS.get(op)) is None:
        raise ModelError(f"Node {name or uid!r}: there is no op {op[:80]!r}.{suggestion(op, DECLARATIONS)}")
    with about(f"Node {name or uid!r} ({op})"):
        declaration.check_operands(len(operands))
        parsed = declaration.parse_attributes(attributes)
    function = Function(op, uid, declaration.definition, name, list(operands), parsed)
    count = declaration.count_outputs
    for index in range(count(len(operands), parsed) if count else len(declaration.outputs)):
        output_name = name and name + _NAME_ENDINGS.get((op, index), "")
        function.outputs.append(Variable("output", f"{uid}_Output_{index}", output_name, owner=function))
    return function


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
