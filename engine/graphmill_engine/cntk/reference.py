"""Writes the op reference: `python -m graphmill_engine.cntk.reference > docs/ops.md`."""

import json
from typing import Any

from graphmill_engine.cntk.catalogue import op_catalogue

_INTRODUCTION = """\
# Ops

<!-- Generated from the ops' declarations: python -m graphmill_engine.cntk.reference > docs/ops.md -->

These are the ops of [graph JSON](graph-json.md) and of the [Python builder](python.md); `GET /v1/ops` gives the same
list as JSON. It has all of CNTK's primitive ops, and layers and activations for graphs that people write.

- Operands, shapes and axes are in the order of CNTK's Python API, which is numpy's. An integer axis counts the sample's
  own axes, and a negative one counts from the end.
- `x?` is an optional operand, and `x...` stands for several.
- Where an attribute is a list, a single item means a list of one.
- An attribute marked *no effect* is accepted and kept, but cannot change a result. Any node may also carry
  `customAttributes`, an object of that kind.
"""


def op_reference() -> str:
    catalogue = op_catalogue()
    index = ", ".join(f"[{op['name']}](#{op['name'].lower()})" for op in catalogue)
    return "\n".join([_INTRODUCTION, index + "\n", *map(_section, catalogue)])


def _section(op: dict[str, Any]) -> str:
    operands = ", ".join(item["name"] + "..." * item["repeated"] + "?" * item["optional"] for item in op["operands"])
    outputs = f" -> {', '.join(op['outputs'])}" if len(op["outputs"]) > 1 else ""
    lines = [f"## {op['name']}", "", f"`{op['name']}({operands}){outputs}`", "", op["description"]]
    if attributes := [attribute for attribute in op["attributes"] if attribute["name"] != "customAttributes"]:
        lines += ["", "| Attribute | Type | Default | Meaning |", "| --- | --- | --- | --- |"]
        lines += map(_row, attributes)
    return "\n".join(lines) + "\n"


def _row(attribute: dict[str, Any]) -> str:
    optional = "none" if attribute["default"] is None else f"`{json.dumps(attribute['default'])}`"
    meaning = attribute["description"] + " *No effect.*" * attribute["inert"]
    cells = [f"`{attribute['name']}`", attribute["type"], "required" if attribute["required"] else optional, meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(op_reference(), end="")
