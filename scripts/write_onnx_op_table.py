"""Write the table of supported ops into docs/onnx.md. With --check, only fail if it is stale."""

import sys
from collections import defaultdict
from pathlib import Path

from onnx import defs

import graphmill_engine.formats.onnx.importer  # noqa: F401  (it fills RULES)
from graphmill_engine.formats.onnx.registry import RULES
from graphmill_engine.formats.onnx.schemas import NEWEST_OPSET, find_schema

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
MARKER = "<!-- The rest of this page is written by scripts/write_onnx_op_table.py. -->\n"
TITLES = {
    "arithmetic": "Arithmetic, logic and activations",
    "attention": "Attention",
    "casts": "Conversions",
    "control": "Control flow, sequences and optionals",
    "convolution": "Convolutions",
    "detection": "Detection (no gradients)",
    "fused_norms": "ONNX Runtime's, in the standard's domain",
    "indexing": "Indexing and sorting",
    "layers": "Pooling, normalisation and softmax",
    "movement": "Shapes and rearranging",
    "ngrams": "Counting n-grams",
    "pictures": "Decoding pictures",
    "products": "Products",
    "quantized": "Quantisation",
    "random": "Random",
    "recurrent": "Recurrent",
    "reductions": "Reductions",
    "resampling": "Resampling",
    "signals": "Signals",
    "strings": "Strings",
    "withdrawn": "Withdrawn from the standard",
}


def table() -> str:
    rows = defaultdict(list, {title: [] for title in TITLES.values()})
    for (domain, op), rule in sorted(RULES.items()):
        rows[f"`{domain}`" if domain else TITLES[rule.lower.__module__.rpartition(".")[2]]].append(op)
    missing = []
    for domain, op in sorted({(schema.domain, schema.name) for schema in defs.get_all_schemas()} - RULES.keys()):
        schema = find_schema(domain, op, NEWEST_OPSET)
        if schema and schema.has_body:
            rows["Expanded from the standard's functions"].append(op)
        else:
            missing.append(f"all of `{domain}`" if domain else op)
    lines = [f"| {title} | {', '.join(ops)} |" for title, ops in rows.items()]
    refused = ", ".join(dict.fromkeys(missing))
    return "\n".join(["", "| Family | Ops |", "| --- | --- |", *lines, "", f"Not supported: {refused}.", ""])


def main() -> int:
    text = PAGE.read_text()
    fresh = text[: text.index(MARKER)] + MARKER + table()
    if "--check" in sys.argv:
        return int(fresh != text)
    PAGE.write_text(fresh)
    return 0


if __name__ == "__main__":
    sys.exit(main())
