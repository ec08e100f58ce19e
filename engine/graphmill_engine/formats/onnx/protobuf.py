"""Just enough of protobuf's wire format to recognise a model, and to keep its weights away from the parser.

The parser would copy every weight twice: once into its own memory, and once more out of it. Instead, the weights
are views of the one buffer that the file was read into.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_ALIGNMENT = 8
_FIXED_WIDTHS = {1: 8, 5: 4}


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    return 0, len(message) + 1


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, start, start of content and end, up to the first damaged one. The last may be cut short."""
    start = 0
    while start < len(message):
        tag, content = _varint(message, start)
        if tag & 7 == _VARINT:
            end = _varint(message, content)[1]
        elif tag & 7 == _DELIMITED:
            length, content = _varint(message, content)
            end = content + length
        elif tag & 7 in _FIXED_WIDTHS:
            end = content + _FIXED_WIDTHS[tag & 7]
        else:
            return
        yield tag, start, content, end
        start = end


def is_onnx(content: bytes | memoryview) -> bool:
    """Whether this starts with an IR version, as every writer's output does, and goes on to a graph."""
    tags = (tag for tag, *_ in islice(_fields(memoryview(content)), 1000))
    return next(tags, None) == 1 << 3 | _VARINT and MODEL_GRAPH << 3 | _DELIMITED in tags


def count_fields(message: memoryview, descriptor: Any, most: int) -> int:
    """The fields of a message and of all those inside it, counted up to just over `most`."""
    count, pending = 0, [(message, descriptor)]
    while pending and count <= most:
        message, descriptor = pending.pop()
        for tag, _, content, end in islice(_fields(message), most + 1 - count):
            count += 1
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type and end > content:
                pending.append((message[content:end], field.message_type))
    return count


def aligned(message: memoryview, content: memoryview) -> memoryview:
    """A field's content on an address that suits any dtype: moved over the start of its message, if there is room."""
    first, start = (np.frombuffer(part, np.uint8).ctypes.data for part in (message, content))
    offset = start - start % _ALIGNMENT - first
    if offset < 0 or not content:
        return np.frombuffer(content, np.uint8).copy().data
    moved = message[offset : offset + len(content)]
    if start % _ALIGNMENT:
        moved[:] = content
    return moved


def extract(message: memoryview, number: int, most: int) -> tuple[bytes, list[memoryview]]:
    """The message without the fields of this number, and their contents. Only the first `most` fields are seen."""
    rest, found, kept_from = [], [], 0
    for tag, start, content, end in islice(_fields(message), most):
        if tag == number << 3 | _DELIMITED and end <= len(message):
            rest.append(message[kept_from:start])
            found.append(message[content:end])
            kept_from = end
    return b"".join([*rest, message[kept_from:]]), found
