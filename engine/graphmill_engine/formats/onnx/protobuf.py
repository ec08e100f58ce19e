"""Recognising a model, and keeping its weights away from the protobuf parser.

The parser would copy every weight twice: once into its own memory, and once more out of it. Instead, they are
left in the file until the rest has been parsed.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from graphmill_engine.formats.wire import DELIMITED, LONGEST_HEADER, VARINT, WireError, field_header, fields
from graphmill_engine.support.mapping import Span

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_ENTRIES = re.compile(
    rb"""(?: \x3d.{4}                                      # An entry of an attribute's floats,
    | \x40[\x80-\xff]{0,9}[\x00-\x7f]                      # of its ints,
    | \x4a(?:\x04LEAF|\x09BRANCH_..|\x0aBRANCH_...) )*+    # or of the modes of a tree's nodes.
    """,
    re.DOTALL | re.VERBOSE,
)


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


def _past_entries(attribute: memoryview) -> memoryview:
    """Skip the list that follows an attribute's name. A tree ensemble's have millions of entries, which cost little."""
    for tag, _, end in _fields(attribute, 1):
        if tag == 1 << 3 | DELIMITED and (entries := _ENTRIES.match(attribute, end)):
            return attribute[entries.end() :]
    return attribute


def count_fields(message: memoryview, descriptor: Any, most: int) -> int:
    """The fields of a message and of all those inside it, counted up to just over `most`."""
    count, pending = 0, [(message, descriptor)]
    while pending and count <= most:
        message, descriptor = pending.pop()
        if descriptor.name == "AttributeProto":
            message = _past_entries(message)
        for tag, content, _ in _fields(message, most + 1 - count):
            count += 1
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type and isinstance(content, memoryview):
                pending.append((content, field.message_type))
    return count


def extract(message: Span, number: int, most: int) -> tuple[bytes, list[Span]]:
    """The message without the fields of this number, and their contents.

    Only the first `most` fields are seen, and none after any damage, which is the parser's to report.
    """
    file, position, end = message.file, message.start, message.start + message.size
    rest, found, kept_from = [], [], position
    for _ in range(most):
        try:
            header = Span(file, position, min(LONGEST_HEADER, end - position)).read()
            tag, size, length = field_header(memoryview(header), 0)
        except WireError:  # Or the message has ended.
            break
        content = Span(file, position + length, 0 if tag & 7 == VARINT else size)
        if (following := content.start + content.size) > end:
            break
        if tag == number << 3 | DELIMITED:
            rest.append(Span(file, kept_from, position - kept_from))
            found.append(content)
            kept_from = following
        position = following
    rest.append(Span(file, kept_from, end - kept_from))
    return b"".join([span.read() for span in rest if span.size]), found
