"""The objects of graph JSON and their fields. Both the reader and the JSON Schema come from these tables."""

import math
from collections.abc import Mapping
from typing import Any

from graphmill_engine.core.values import shown
from graphmill_engine.ops.attributes import (
    BOOLEAN,
    DATA_TYPE,
    FLOAT_TYPES,
    NULL,
    NUMBER,
    OBJECT,
    POSITIVE,
    REQUIRED,
    TEXT,
    UNSIGNED_64,
    Attribute,
    Kind,
    choice,
    either,
    list_of,
    parse_all,
)
from graphmill_engine.support.errors import ModelError, listing

VERSION = 1
INPUT_TYPES = (*FLOAT_TYPES, "int32", "int64", "uint8", "bool", "string")


class Record:
    """A kind of object."""

    def __init__(self, *fields: Attribute) -> None:
        self.fields = {field.name: field for field in fields}

    @property
    def schema(self) -> dict[str, Any]:
        properties = {name: {**field.kind.schema, "description": field.doc} for name, field in self.fields.items()}
        required = [name for name, field in self.fields.items() if field.default is REQUIRED]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def read(self, given: Any) -> dict[str, Any]:
        """Every field, checked. Null is the same as leaving one out."""
        if not isinstance(given, Mapping):
            raise ModelError(f"Expected an object with fields among {listing(self.fields)}, but got {shown(given)}.")
        return parse_all(self.fields, given, "field")


def _entries(record: Record) -> Kind:
    """A list whose objects are read one by one, so that an error can name the one at fault."""

    def parse(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            raise ValueError
        return value

    return Kind("a list of objects", {"type": "array", "items": record.schema}, parse)


def _parse_dynamic_axes(value: Any) -> tuple[str, ...]:
    match value:
        case [] | ["batch"]:
            return tuple(value)
        case ["batch", str(name)] if name == "sequence" or (name.startswith("sequence:") and name != "sequence:"):
            return ("batch", name)
    raise ValueError


def _parse_spread(value: Any) -> float:
    if not 0 <= (number := NUMBER.parse(value)) < math.inf:
        raise ValueError
    return float(number)


def _later(description: str, *schemas: Mapping[str, Any]) -> Kind:
    """A value that is checked once the fields beside it are known."""
    return Kind(description, {"anyOf": list(schemas)}, lambda value: value)


_REFERENCES = Kind("a list of names", {"type": "array", "items": TEXT.schema}, list_of(TEXT).parse)
_SIZES = Kind("a list of positive integers", {"type": "array", "items": POSITIVE.schema}, list_of(POSITIVE).parse)
_FREE_SIZES = Kind(
    "a list of positive integers, with null for a free dimension",
    {"type": "array", "items": {**POSITIVE.schema, "type": ["integer", "null"]}},
    list_of(either(POSITIVE, NULL)).parse,
)
_DYNAMIC_AXES = Kind(
    '[], ["batch"], ["batch", "sequence"] or ["batch", "sequence:<name>"]',
    {"type": "array", "items": {"type": "string", "pattern": "^(batch|sequence(:.+)?)$"}, "maxItems": 2},
    _parse_dynamic_axes,
)
_SPREAD = Kind("a finite number that is not negative", {"type": "number", "minimum": 0}, _parse_spread)
_SEED = Attribute("seed", UNSIGNED_64, 1, "The seed of CNTK's random stream.")
_IDENTITY = (
    Attribute("name", TEXT, "", "What people call it. Without a uid it must be unique."),
    Attribute("uid", TEXT, "", "A unique identifier. It defaults to the name."),
)

DISTRIBUTIONS = {
    "uniform": Record(
        Attribute("type", choice("uniform"), REQUIRED, "The distribution."),
        Attribute("range", _SPREAD, REQUIRED, "Values lie between minus this and this."),
        _SEED,
    ),
    "normal": Record(
        Attribute("type", choice("normal"), REQUIRED, "The distribution."),
        Attribute("stdDev", _SPREAD, REQUIRED, "The standard deviation, around a mean of 0."),
        _SEED,
    ),
}
BINARY = Record(
    Attribute("dtype", DATA_TYPE, REQUIRED, "The type of the elements."),
    Attribute("shape", _SIZES, REQUIRED, "The shape."),
    Attribute("base64", TEXT, REQUIRED, "The elements: row-major, little-endian."),
)
INPUT = Record(
    *_IDENTITY,
    Attribute("shape", _FREE_SIZES, REQUIRED, "The shape of one sample, without the dynamic axes."),
    Attribute("dtype", choice(*INPUT_TYPES), "float32", "The type of the elements."),
    Attribute("dynamicAxes", _DYNAMIC_AXES, ("batch",), "The axes that come before the sample's own."),
    Attribute("sparse", BOOLEAN, False, "Whether values usually come as indices."),
)
PARAMETER = Record(
    *_IDENTITY,
    Attribute("shape", _SIZES, None, "The shape. It defaults to that of the value."),
    Attribute("dtype", DATA_TYPE, None, "The type of the elements: float32, unless a binary value says otherwise."),
    Attribute(
        "value",
        _later("numbers", NUMBER.schema, {"type": "array", "items": {}}, BINARY.schema),
        None,
        "A number that fills the shape, nested lists, or binary data.",
    ),
    Attribute(
        "init",
        _later("an initialiser", *(record.schema for record in DISTRIBUTIONS.values())),
        None,
        "How to draw the value.",
    ),
)
NODE = Record(
    *_IDENTITY,
    Attribute("op", TEXT, REQUIRED, "The op."),
    Attribute("inputs", _REFERENCES, (), 'The operands, each a uid or a name. "node:1" is a node\'s second output.'),
    Attribute("attributes", OBJECT, {}, "The op's attributes."),
    Attribute("shape", _FREE_SIZES, None, "The shape that the first output must have. It guides inference in a cycle."),
)
DOCUMENT = Record(
    Attribute("version", Kind("1", {"type": "integer", "enum": [VERSION]}, POSITIVE.parse), REQUIRED, "Always 1."),
    Attribute("name", TEXT, "", "The graph's name."),
    Attribute("inputs", _entries(INPUT), (), "The values that each request supplies."),
    Attribute("parameters", _entries(PARAMETER), (), "Learned values."),
    Attribute("constants", _entries(PARAMETER), (), "Fixed values."),
    Attribute("nodes", _entries(NODE), (), "The computation, in any order."),
    Attribute("outputs", _REFERENCES, REQUIRED, "What comes back when a request names no outputs."),
)
