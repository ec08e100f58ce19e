"""Recognising a model, and keeping its weights away from the protobuf parser.

The parser would copy every weight twice: once into its own memory, and once more out of it. Instead, the weights
are views of the one buffer that the file was read into.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from graphmill_engine.formats.wire import DELIMITED, VARINT, WireError, fields

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_ALIGNMENT = 8


def _fields(message: memoryview, most: int) -> Iterator[tuple[int, Any, int]]:
    """The first fields, up to any damage, which is the parser's to report. One that is cut short has None for bytes."""
    try:
        yield from islice(fields(message), most)
    except WireError as error:
        if error.tag is not None:
            yield error.tag, None, len(message)


def is_onnx(content: bytes | memoryview) -> bool:
    """Whether this starts with an IR version, as every writer's output does, and goes on to a graph."""
    tags = (tag for tag, *_ in _fields(memoryview(content), 1000))
    return next(tags, None) == 1 << 3 | VARINT and MODEL_GRAPH << 3 | DELIMITED in tags


def count_fields(message: memoryview, descriptor: Any, most: int) -> int:
    """The fields of a message and of all those inside it, counted up to just over `most`."""
    count, pending = 0, [(message, descriptor)]
    while pending and count <= most:
        message, descriptor = pending.pop()
        for tag, content, _ in _fields(message, most + 1 - count):
            count += 1
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type and isinstance(content, memoryview):
                pending.append((content, field.message_type))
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
    rest, found, kept_from, start = [], [], 0, 0
    for tag, content, end in _fields(message, most):
        if tag == number << 3 | DELIMITED and content is not None:
            rest.append(message[kept_from:start])
            found.append(content)
            kept_from = end
        start = end
    return b"".join([*rest, message[kept_from:]]), found
