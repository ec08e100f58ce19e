"""The op LatticeSequenceWithSoftmax."""

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.compositions import log_softmax, softmax
from graphmill_engine.core.elementwise import absolute, cast, checked, equal, select, stop_gradient
from graphmill_engine.core.indexing import gather_along
from graphmill_engine.core.movement import full, positions, reshape
from graphmill_engine.core.node import FLOAT32, INT64, Node
from graphmill_engine.core.reductions import argreduce
from graphmill_engine.core.sequences import per_row
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import BOOLEAN, NUMBER, TEXT, Attribute, Kind
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.gradients import with_rule
from graphmill_engine.ops.lattices.paths import Settings, score_lattices
from graphmill_engine.ops.lattices.phones import LISTS, Phones, read_phones
from graphmill_engine.ops.losses import as_matrices
from graphmill_engine.ops.operands import flat_rows, outside_loops, packing_of, widened
from graphmill_engine.support.errors import ModelError, UnavailableError, listing

LATTICE_OP = "LatticeSequenceWithSoftmax"
_NUMBERS = {
    "HSmoothingWeight": (0.95, "The lattice's share of the gradient. The rest is that of the cross-entropy"),
    "FrameDropThresh": (1e-10, "A frame whose label has a lower posterior gets no gradient"),
    "SeqGammarAMF": (14.0, "Every score of a path is divided by this"),
    "SeqGammarLMF": (14.0, "The factor of the language model's scores"),
    "SeqGammarBMMIFactor": (0.0, "Boosting: what a path's score loses for each correct frame"),
    "SeqGammarWordPen": (0.0, "Added to the score of each edge"),
}
"""With CNTK's defaults. A graph is saved without them, since they are applied only when it is lowered."""
_read: WeakValueDictionary[tuple[str, ...], Phones] = WeakValueDictionary()
"""A graph is lowered once for each kind of request, and its lists have up to a million lines."""


def base_name(path: str) -> str:
    """Of a path from any system."""
    return path.strip().replace("\\", "/").rpartition("/")[2]


def _parse_lists(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(key in LISTS and isinstance(value[key], str) for key in value):
        raise ValueError
    return dict(value)


_LISTS = Kind(
    f"an object with strings for {listing(LISTS)}",
    {"type": "object", "properties": {name: {"type": "string"} for name in LISTS}, "additionalProperties": False},
    _parse_lists,
)


def _phones(call: Call) -> Phones:
    lists = call["lists"] or {}
    if missing := [name for name in LISTS if name not in lists]:
        files = [f"{name} ({base_name(call[LISTS[name]] or '')[:100] or 'no file is named'})" for name in missing]
        raise UnavailableError(
            f"It lacks its lists of {', '.join(files)}. Put them in one folder with the model, and load that folder."
        )
    key = tuple(lists[name] for name in LISTS)
    try:
        phones = _read[key] = _read.get(key) or read_phones(lists)
    except ModelError as error:
        raise UnavailableError(str(error)) from None
    return phones


def _number(call: Call, name: str) -> float:
    value: float = _NUMBERS[name][0] if call[name] is None else call[name]
    if (
        math.isnan(value)
        or (math.isinf(value) and name != "FrameDropThresh")
        or (name == "SeqGammarAMF" and value <= 0)
    ):
        raise ModelError(f"Expected a finite{', positive' * (name == 'SeqGammarAMF')} {name}, but got {value}.")
    return value


def _settings(call: Call) -> Settings:
    return Settings(
        acoustic_scale=_number(call, "SeqGammarAMF"),
        language_scale=_number(call, "SeqGammarLMF"),
        word_penalty=_number(call, "SeqGammarWordPen"),
        boost=_number(call, "SeqGammarBMMIFactor"),
        minimum_risk=bool(call["SeqGammarUsesMBR"]),
        realign=bool(call["DoReferenceAlign"]),
    )


def _stored(lattice: Tensor) -> tuple[Node, Node]:
    """The rows that hold the lattices' bytes, and how many belong to each."""
    if not lattice.batched or lattice.node.dtype not in (FLOAT32, np.dtype(np.uint8)):
        raise ModelError("Expected the bytes of a lattice for each sequence, as float32 or uint8 with a batch axis.")
    return flat_rows(lattice), lattice.sequence.packing.lengths if lattice.sequence else full(
        (lattice.batch,), 1, INT64
    )


@declare(
    LATTICE_OP,
    "labels prediction likelihoods lattice",
    "CNTK's sequence criterion over word lattices, summed over the batch: MMI, boosted MMI or sMBR. "
    "Without its lists the graph loads, and only what depends on this node is an error.",
    *(
        Attribute(path, TEXT, None, f"Its base name finds the list of {name} in the model's folder.")
        for name, path in LISTS.items()
    ),
    Attribute(
        "LatticeConfigPath", TEXT, None, "If the folder has this base name, that file's four lines replace the paths."
    ),
    Attribute("lists", _LISTS, None, "The text of each list. Loading fills in those that the model's folder has."),
    *(Attribute(name, NUMBER, None, f"{doc}; {default:g} if left out.") for name, (default, doc) in _NUMBERS.items()),
    Attribute("DoReferenceAlign", BOOLEAN, None, "Whether the labels' states are aligned again inside their phones."),
    Attribute("SeqGammarUsesMBR", BOOLEAN, None, "Whether the criterion is sMBR rather than MMI."),
)
def _lattice_criterion(call: Call, *operands: Tensor) -> Tensor:
    phones, settings = _phones(call), _settings(call)
    smoothing, least_posterior = _number(call, "HSmoothingWeight"), _number(call, "FrameDropThresh")
    outside_loops(*operands)
    like, (labels, prediction, likelihoods) = as_matrices(*(x.holding(widened(x)) for x in operands[:3]))
    classes, message = labels.shape[1], "The list has {} states, but the labels have only {}."
    if isinstance(classes, int) and classes < phones.senone_count:
        raise UnavailableError(message.format(phones.senone_count, classes))
    checks = sizes.require(sizes.at_least(classes, phones.senone_count), message, phones.senone_count, classes)
    found = host_call(
        score_lattices,
        checked(likelihoods, checks=checks),
        reshape(argreduce(labels, kind="max", axis=1), labels.shape[:1]),
        packing_of(like, "labels").lengths,
        *_stored(operands[3]),
        phones=phones,
        settings=settings,
        with_gradient=bool(call.lowering.mode.probed),
    )

    def gradients(cotangent: Node, labels: Node, prediction: Node) -> list[Node]:
        reference, posterior = (
            per_row(result(found, index, dtype, labels.shape[:1]), 2) for index, dtype in ((1, INT64), (2, np.float64))
        )
        signal = result(found, 3, labels.dtype, labels.shape)
        if settings.realign:
            labels = cast(equal(positions(labels.shape, 1), reference), labels.dtype)
        is_certain = absolute(gather_along(labels, reference, 1) - 1) < 0.1
        is_dropped = is_certain & (posterior < least_posterior)
        # CNTK treats sMBR's signal as if it were posteriors, which gives the derivative of nothing.
        of_lattice = -signal if settings.minimum_risk else signal - labels
        slopes = of_lattice * smoothing + (softmax(prediction, [1]) - labels) * (1 - smoothing)
        return [-cotangent * log_softmax(prediction, [1]), cotangent * select(is_dropped, 0, slopes)]

    value = stop_gradient(result(found, 0, labels.dtype, ()))
    return Tensor(with_rule(call, value, (labels, prediction), gradients))
