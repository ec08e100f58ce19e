"""Protobuf's wire format, in which both CNTK and ONNX store models.

The protobuf library would copy every weight. This reader gives views of the file's bytes instead.
"""

from collections.abc import Iterator
from typing import Any

VARINT, DELIMITED = 0, 2
"""Wire types. A field's tag is its number, shifted left by three bits, and one of these."""
LONGEST_HEADER = 20
_FIXED_WIDTHS = {1: 8, 5: 4}


class WireError(Exception):
    """A message is damaged. `tag` is that of a field which is cut short, if that is the damage."""

    def __init__(self, reason: str, tag: int | None = None) -> None:
        super().__init__(reason)
        self.tag = tag


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number that starts there, and where it ends."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value & (2**64 - 1), position + count + 1
    raise WireError("a number has no end")


def varints(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = _varint(data, position)
        yield value


def field_header(data: memoryview, position: int) -> tuple[int, int, int]:
    """The tag of the field that starts there, its integer or else the number of its bytes, and where those start."""
    tag, position = _varint(data, position)
    if tag & 7 in (VARINT, DELIMITED):
        return tag, *_varint(data, position)
    if tag & 7 not in _FIXED_WIDTHS:
        raise WireError(f"a field has the unknown wire type {tag & 7}")
    return tag, _FIXED_WIDTHS[tag & 7], position


def fields(message: memoryview) -> Iterator[tuple[int, Any, int]]:
    """Each field's tag, its integer or its bytes, and where it ends."""
    position = 0
    while position < len(message):
        tag, size, position = field_header(message, position)
        if tag & 7 == VARINT:
            yield tag, size, position
            continue
        if size > (left := len(message) - position):
            raise WireError(f"a field of {size:,} bytes starts where only {left:,} are left", tag)
        position += size
        yield tag, message[position - size : position], position
