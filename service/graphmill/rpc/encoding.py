"""Messages to and from bytes. Large fields go around the protobuf library, which would copy each of them twice."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from graphmill.errors import MalformedError
from graphmill.rpc.messages import CLASSES

Piece = bytes | memoryview

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_FIELDS = 100_000
_MALFORMED = "The request is not a protobuf message of the kind that this method takes."


def parse(kind: str, data: Piece) -> Any:
    try:
        return CLASSES[kind].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise MalformedError(_MALFORMED) from None


def serialize(kind: str, document: Mapping[str, Any]) -> bytes:
    """A message from the JSON that says the same over HTTP."""
    data: bytes = json_format.ParseDict(document, CLASSES[kind](), ignore_unknown_fields=True).SerializeToString()
    return data


def chosen_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A map of parameters as plain values. One that has no value is left out."""
    return {key: getattr(each, field) for key, each in parameters.items() if (field := each.WhichOneof("choice"))}


def take_field(data: bytes, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without a repeated field of bytes, and views of that field's values."""
    view, wanted = memoryview(data), number << 3 | _DELIMITED
    others: list[memoryview] = []
    values: list[memoryview] = []
    end = 0
    while end < len(data):
        if len(others) + len(values) >= _MOST_FIELDS:
            raise MalformedError(f"The request has more than {_MOST_FIELDS:,} inputs, outputs and parameters.")
        start = end
        tag, content = _read_varint(data, start)
        if (form := tag & 7) == _DELIMITED:
            size, content = _read_varint(data, content)
            end = content + size
        elif form == _VARINT:
            end = _read_varint(data, content)[1]
        elif form in _FIXED_BYTES:
            end = content + _FIXED_BYTES[form]
        else:
            raise MalformedError(_MALFORMED)
        if tag == wanted:
            values.append(view[content:end])
        else:
            others.append(view[start:end])
    if end > len(data):
        raise MalformedError(_MALFORMED)
    return b"".join(others), values


def as_field(number: int, pieces: Sequence[Piece]) -> list[Piece]:
    """A field of bytes, or one that holds a message, whose value is the pieces in a row."""
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, pieces))), *pieces]


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise MalformedError(_MALFORMED)


def _varint(value: int) -> bytes:
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)
    return bytes(data)
