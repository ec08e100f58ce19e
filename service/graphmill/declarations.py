"""Protobuf classes from short tables, in descriptor pools of their own.

Only numbers and types travel. So a process can hold these beside those of Triton's client or KServe's, which claim
their names in the default pool.

A field is `number:name:TYPE`. A list's type is `[TYPE]`, and a map's `{KEY,VALUE}`.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def declare(
    messages: Mapping[str, str], enums: Mapping[str, str], alternatives: Mapping[str, Container[str]]
) -> dict[str, Any]:
    """A class for each message. An enum's values count from 0. `alternatives` are fields that exclude each other."""
    file = descriptor_pb2.FileDescriptorProto(name="graphmill.proto", syntax="proto3")
    for name, values in enums.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)

    def add_field(message: Any, number: str, name: str, kind: str) -> None:
        label = _Field.LABEL_REPEATED if kind[0] in "[{" else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=int(number), label=label)
        if name in alternatives.get(message.name, ()):
            field.oneof_index = 0
        if pair := re.fullmatch(r"{(\w+),(\w+)}", kind):
            entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
            entry.options.map_entry = True
            add_field(entry, "1", "key", pair[1])
            add_field(entry, "2", "value", pair[2])
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
        elif (kind := kind.strip("[]")) in messages or kind in enums:
            field.type, field.type_name = _Field.TYPE_ENUM if kind in enums else _Field.TYPE_MESSAGE, f".{kind}"
        else:
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")

    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        if name in alternatives:
            message.oneof_decl.add(name="choice")
        for field in fields.split():
            add_field(message, *field.split(":"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}
