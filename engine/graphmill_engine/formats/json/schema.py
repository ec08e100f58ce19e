"""The JSON Schema of graph JSON."""

import copy
from typing import Any

from graphmill_engine.formats.json.fields import DOCUMENT
from graphmill_engine.ops.attributes import REQUIRED
from graphmill_engine.ops.declarations import CUSTOM_ATTRIBUTES, DECLARATIONS, Declaration


def graph_schema() -> dict[str, Any]:
    """The JSON Schema (2020-12) of graph JSON. It holds no references, so it can be put inside another document."""
    schema = copy.deepcopy({"title": "Graph", "description": "Graph JSON, version 1.", **DOCUMENT.schema})
    node = schema["properties"]["nodes"]["items"]
    node["properties"]["op"]["enum"] = sorted(DECLARATIONS)
    # Validators honour this keyword and SDK generators skip it, so that an SDK gets one node type, not one for each op.
    node["dependentSchemas"] = {"op": {"allOf": [_rule(DECLARATIONS[name]) for name in sorted(DECLARATIONS)]}}
    return schema


def _rule(declaration: Declaration) -> dict[str, Any]:
    attributes = [*declaration.attributes.values(), CUSTOM_ATTRIBUTES]
    required = [attribute.name for attribute in attributes if attribute.default is REQUIRED]
    counts = {"minItems": declaration.fewest_operands, "maxItems": declaration.most_operands}
    fields = {
        "inputs": {key: count for key, count in counts.items() if count is not None},
        "attributes": {
            "properties": {attribute.name: copy.deepcopy(attribute.kind.schema) for attribute in attributes},
            "required": required,
            "additionalProperties": False,
        },
    }
    needed = ["inputs"] * bool(declaration.fewest_operands) + ["attributes"] * bool(required)
    return {
        "if": {"properties": {"op": {"const": declaration.name}}},
        "then": {"properties": fields, "required": needed},
    }
