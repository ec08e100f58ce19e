"""How the evaluation of a data set is asked for and reported, on the command line and over HTTP."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydantic import Field

import graphmill_engine as gm
from graphmill.errors import valid_unicode
from graphmill.wire import schemas, tensors
from graphmill_engine.hosting import REQUEST_REDUCTIONS

REDUCTION_HELP = (
    "A reduction, as [NAME=]OP[(k=N,mask=NODE)][:NODE][@AXIS,...]: Mean, Max:z@batch, TopK(k=5)@-1. Repeats. "
    "Over the batch axis, or by default all axes, it covers the whole set; any other is written like an output."
)
BIND_HELP = "INPUT=STREAM, where neither a name nor a dimension settles it. Repeats."
LABELS_HELP = "The stream of labels, or 'none'. By default one is found by its name or its shape."
PREDICTION_HELP = "The node to compare with the labels."
LOSS_HELP = "CrossEntropyWithSoftmax, CrossEntropy, Logistic or SquaredError. By default the model suggests one."
_REDUCTION = re.compile(r"(?:([^=:@]+)=)?([A-Za-z]\w*)(?:\(([^()]*)\))?(?::(.+?))?(?:@([-\w, ]+))?", re.ASCII)


class DataSummary(schemas.Told):
    """What a whole data set comes to."""

    sequences: schemas.Size
    samples: schemas.Size
    bindings: dict[str, str] = Field(description="The stream that fed each input.")
    reductions: dict[str, schemas.Tensor] = Field(description="Those over the whole set, and the model's own totals.")
    labels: str | None = Field(None, description="The stream of labels, if there is one.")
    loss_name: str | None = None
    loss: schemas.Element = Field(None, description="The mean over the labelled samples.")
    error_rate: float | None = Field(None, description="From 0 to 1, if the labels are classes.")
    skipped: dict[str, int] = Field(description="How many records were left out, for each cause.")
    warnings: list[str]


def decode_reduction(text: str) -> gm.Reduction:
    if not (found := _REDUCTION.fullmatch(text)):
        raise gm.InputError(f"Expected a reduction such as Mean, Max:z@batch or best=Argmax@-1, but got {text[:80]!r}.")
    name, op, listed, node, axes = found.groups()
    options = decode_pairs([item.strip() for item in listed.split(",")] if listed else (), "k=N or mask=NODE")
    if options.keys() - {"k", "mask"} or not re.fullmatch(r"[0-9]{1,9}", options.get("k", "1")):
        raise gm.InputError(f"Expected k=N or mask=NODE in a reduction's brackets, but got {listed[:80]!r}.")
    k = int(options["k"]) if "k" in options else None
    words = [axis.strip() for axis in (axes or "all").split(",")]
    axis = tuple(int(word) if re.fullmatch(r"-?\d{1,9}", word) else word for word in words)
    known = {reduction.lower(): reduction for reduction in REQUEST_REDUCTIONS}
    return gm.Reduction(name or text, node or "", known.get(op.lower(), op), axis, k=k, mask=options.get("mask"))


def decode_pairs(texts: Iterable[str] | None, form: str) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or not name or name in pairs:
            raise gm.InputError(f"Expected {form}, once for each name, but got {text[:80]!r}.")
        pairs[name] = value
    return pairs


def decode_labels(text: str | None) -> str | bool:
    """A stream's name, or else whether to look for one."""
    return True if text is None else False if text == "none" else text


def encode_summary(summary: "gm.data.Summary") -> dict[str, Any]:
    """A DataSummary, ready for `json_text.dumps`."""
    document = {
        "sequences": summary.sequences,
        "samples": summary.samples,
        "bindings": {key: valid_unicode(stream) for key, stream in summary.bindings.items()},
        "reductions": {name: tensors.encode_value(value) for name, value in summary.reductions.items()},
        "labels": summary.labels and valid_unicode(summary.labels),
        "lossName": summary.loss_name,
        "loss": None if summary.loss is None else tensors.json_data(np.array(summary.loss))[0],
        "errorRate": summary.error_rate,
        "skipped": {valid_unicode(cause): count for cause, count in summary.skipped.items()},
        "warnings": list(map(valid_unicode, summary.warnings)),
    }
    return {key: value for key, value in document.items() if value is not None}
