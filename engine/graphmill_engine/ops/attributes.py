"""The attributes of ops, and the kinds of value that they take."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.core.values import EXACT_BELOW, NON_FINITE, shown
from graphmill_engine.graph.reductions import NAMED_AXES
from graphmill_engine.support.errors import ModelError, listing, suggestion

REQUIRED: Any = object()
"""The default of an attribute that must be given."""
_LARGEST = 2**31 - 1
_DEEPEST = 32


@dataclass(frozen=True, eq=False)
class Kind:
    """`parse` gives a value's one spelling (tuples for lists), and raises ValueError for one that does not fit.

    The error's text, if it has any, is a hint.
    """

    description: str
    schema: Mapping[str, Any]
    parse: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Attribute:
    """A default of None means that the attribute may be left out. An `inert` one is kept, but changes no result."""

    name: str
    kind: Kind
    default: Any
    doc: str
    inert: bool = False


def parse_all(known: Mapping[str, Attribute], given: Mapping[Any, Any], noun: str) -> dict[str, Any]:
    """Each value checked and in its one spelling, with the defaults filled in. None is the same as leaving one out."""
    for name in map(str, given):
        if name not in known:
            hint = suggestion(name, known)
            raise ModelError(f"There is no {noun} {name[:80]!r}.{hint} The {noun}s are {listing(known, 20)}.")
    parsed = {}
    for name, attribute in known.items():
        value, kind = attribute.default if given.get(name) is None else given[name], attribute.kind
        if value is REQUIRED:
            raise ModelError(f"The {noun} {name!r} is missing; expected {kind.description}.")
        try:
            parsed[name] = None if value is None else kind.parse(value)
        except (ValueError, OverflowError) as error:
            hint = str(error) if isinstance(error, ValueError) else ""
            got = shown(value) if _is_shallow(value) else "a deeply nested value"
            raise ModelError(f"Expected {kind.description} for the {noun} {name!r}, but got {got}.{hint}") from None
    return parsed


def as_json(value: Any) -> Any:
    """An attribute as strict JSON has it: lists for tuples, and names for the numbers that are not finite."""
    if isinstance(value, np.ndarray | np.generic):
        return as_json(value.tolist())
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        nested = (item.values() if isinstance(item, Mapping) else item for item in level if _is_nested(item))
        if not (level := [item for items in nested for item in items]):
            return True
    return False


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _instance(description: str, json_type: str, python_type: type) -> Kind:
    def parse(value: Any) -> Any:
        if not isinstance(value, python_type) or (python_type is Mapping and not _is_shallow(value)):
            raise ValueError
        return value

    return Kind(description, {"type": json_type}, parse)


def integer(least: int = -_LARGEST, most: int = _LARGEST) -> Kind:
    def parse(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int | float | np.integer) or not least <= value <= most:
            raise ValueError
        if value != int(value) or (isinstance(value, float) and abs(value) >= EXACT_BELOW):
            raise ValueError
        return int(value)

    description = "a 32-bit integer" if least == -_LARGEST else f"an integer from {least} to {most}"
    return Kind(description, {"type": "integer", "minimum": least, "maximum": most}, parse)


def _parse_number(value: Any) -> float:
    if isinstance(value, str) and value in NON_FINITE:
        return NON_FINITE[value]
    if isinstance(value, bool) or not isinstance(value, int | float | np.number):
        raise ValueError
    return float(value)


def choice(*names: str, numbered: bool = False) -> Kind:
    """One of some names. If `numbered`, a name's position may stand for it, as it does in CNTK's files."""

    def parse(value: Any) -> str:
        if numbered and type(value) is int and 0 <= value < len(names):
            return names[value]
        if not isinstance(value, str) or value not in names:
            raise ValueError(suggestion(value, names) if isinstance(value, str) else "")
        return value

    return Kind(f"one of {listing(names)}", {"enum": [*names, *range(len(names) * numbered)]}, parse)


def either(first: Kind, second: Kind) -> Kind:
    def parse(value: Any) -> Any:
        try:
            return first.parse(value)
        except ValueError:
            return second.parse(value)

    return Kind(f"{first.description} or {second.description}", {"anyOf": [first.schema, second.schema]}, parse)


def list_of(kind: Kind) -> Kind:
    """A single item stands for a list of one."""

    def parse(value: Any) -> tuple[Any, ...]:
        items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
        return tuple(kind.parse(item) for item in items)

    schema = {"anyOf": [{"type": "array", "items": kind.schema}, kind.schema]}
    return Kind(f"a list (each item {kind.description})", schema, parse)


BOOLEAN = _instance("true or false", "boolean", bool)
TEXT = _instance("a string", "string", str)
OBJECT = _instance("an object", "object", Mapping)
NULL = _instance("null", "null", type(None))
NUMBER = Kind("a number", {"anyOf": [{"type": "number"}, {"enum": list(NON_FINITE)}]}, _parse_number)
INTEGER, COUNT, POSITIVE, UNSIGNED_64 = integer(), integer(0), integer(1), integer(0, 2**64 - 1)
BOOLEANS, INTEGERS, COUNTS, POSITIVES = map(list_of, (BOOLEAN, INTEGER, COUNT, POSITIVE))
AXIS = either(INTEGER, choice(*NAMED_AXES))
SHAPE = list_of(either(integer(-1), NULL))
"""-1 is a dimension to be inferred, and null a free one."""
FLOAT_TYPES = ("float32", "float64", "float16")
DATA_TYPE = choice(*FLOAT_TYPES)
