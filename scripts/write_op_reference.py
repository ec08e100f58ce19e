"""Write docs/ops.md from the ops' declarations. With --check, only fail if it is stale."""

import json
import sys
from pathlib import Path
from typing import Any

from graphmill_engine import op_catalogue

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
_INTRODUCTION = """\
# Ops

<!-- This page is written by scripts/write_op_reference.py. -->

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


def main() -> int:
    if "--check" in sys.argv:
        return int(PAGE.read_text(encoding="utf-8") != op_reference())
    PAGE.write_text(op_reference(), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
