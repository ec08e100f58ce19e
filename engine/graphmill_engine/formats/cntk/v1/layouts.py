"""What each type of node stores, in each of the file versions 1 to 31.

A layout returns the node's fields under the names of CNTK's attributes, with shapes, lists and axes in numpy order.
The file counts axes from 1 and from the other end, so its axis k is numpy's axis -k.
"""

import math
from collections.abc import Callable
from typing import Any

from graphmill_engine.formats.cntk.v1.stream import Stream
from graphmill_engine.support.errors import UnsupportedError

Fields = dict[str, Any]
NEWEST_VERSION = 31
_REDUCED_AXES = {0: "static", -1: "all", -2: "sequence", -3: "batch"}
_OLD_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_RELU": "rnnReLU", "RNN_TANH": "rnnTanh"}


def _axis(stream: Stream, index: int) -> int:
    if not 1 <= index <= stream.limits.rank:
        raise stream.damaged("an axis")
    return -index


def dynamic_axes(name: str) -> tuple[str, ...]:
    if name.startswith("__noSequenceAxis"):
        return ("batch",)
    return "batch", "sequence" if not name or name.startswith("*") else f"sequence:{name}"


def _input(stream: Stream) -> Fields:
    rows, _ = stream.numbers("Q", 2)
    shape = stream.shape(maybe_image=True)
    axis = stream.text() if stream.since(8, "I", 0) else ""
    stream.since(10, "f", 0)
    return {"shape": (rows,) if rows and rows != math.prod(shape) else shape, "dynamicAxes": dynamic_axes(axis)}


def _parameter(stream: Stream) -> Fields:
    if stream.version >= 3:
        learned, shape = stream.number("f") != 0, stream.shape()
    else:
        learned, (rows, columns) = stream.number("?"), stream.numbers("Q", 2)
        shape = (columns, rows) if rows else (columns,) * (columns > 1) + stream.shape(maybe_image=True)
    value = stream.matrix()
    if value.size != math.prod(shape) or not value.size:
        raise stream.damaged(f"the end of a value of shape {list(shape)}, not of one with {value.size:,} elements,")
    return {"learned": learned, "value": value.reshape(shape)}


def _statistic(stream: Stream) -> Fields:
    return {"computed": stream.number("?"), "value": stream.matrix()}


def _times(stream: Stream) -> Fields:
    return {"outputRank": stream.since(3, "Q", 1), "inferInputRankToMap": stream.since(12, "i", -1)}


def _transposition(stream: Stream) -> Fields:
    first, second = stream.numbers("i", 2) if stream.version >= 3 else (1, 2)
    if stream.version >= 25 and first == second == 0:
        order = stream.vector("Q")
        return {"axisVec": [len(order) - 1 - axis for axis in reversed(order)]}
    return {"axis1": _axis(stream, first), "axis2": _axis(stream, second)}


def _reshape(stream: Stream) -> Fields:
    begin, end = stream.numbers("i", 2)
    return {"begin": begin, "end": end, "newShape": [size or -1 for size in stream.shape()]}


def _slice(stream: Stream) -> Fields:
    fields: Fields = {"beginIndexVec": [], "endIndexVec": [], "axisVec": [], "sliceStridesVec": []}
    for _ in range(stream.since(22, "I", 1)):
        begin, count = stream.numbers("q", 2)
        found = (begin, begin + count, _axis(stream, stream.since(3, "i", 1)), stream.since(27, "i", 1))
        for items, item in zip(fields.values(), found, strict=True):
            items.append(item)
    return fields


def _reduction(stream: Stream) -> Fields:
    indices = stream.numbers("i", stream.since(27, "i", 1))
    axes = [_REDUCED_AXES.get(index) or _axis(stream, index) for index in indices]
    name = stream.text()
    keep = stream.since(24, "?", "static" not in axes and "all" not in axes)
    return {"axisVec": axes, "reductionOpName": "Sum" if name == "Plus" else name, "reductionKeepDimensions": keep}


def _delay(stream: Stream) -> Fields:
    offset = stream.number("i")
    shape = stream.shape() if stream.version >= 4 else stream.numbers("Q", 2)[:1]
    return {"offset": offset, "shape": shape, "initial": stream.element() if stream.version >= 2 else 0.1}


def _random_state(stream: Stream) -> Fields:
    if stream.version < 16:
        return {}
    # Version 16 wrote the seed as a long, which has 4 bytes on Windows; the next node's type tells which it was.
    short = stream.version == 16 and stream.content.startswith((b"f\0l", b"d\0o", b"E\0N"), stream.position + 12)
    return {"rngSeed": stream.number("I" if short else "Q"), "rngOffset": stream.number("Q")}


def _sampling(stream: Stream) -> Fields:
    return {"allowDuplicates": stream.number("?"), "numSamples": stream.number("Q"), **_random_state(stream)}


def _windows(stream: Stream) -> Fields:
    return {
        "kernel": stream.shape(),
        "maps": stream.shape(),
        "strides": stream.shape(),
        "sharing": stream.vector("?")[::-1],
        "autoPadding": stream.vector("?")[::-1],
        "lowerPad": stream.shape(),
        "upperPad": stream.shape(),
        "poolingType": "average" if stream.number("i") == 2 else "max",
        "channelsLast": stream.number("i") == 0,
        "maxTempMemSizeInSamples": stream.number("Q"),
        "transpose": stream.since(9, "?", False),
        "outputShape": stream.shape() if stream.version >= 20 else (0,),
        "ceilOutDim": stream.since(21, "?", False),
        "includePad": stream.since(23, "?", False),
    }


def _convolution(stream: Stream) -> Fields:
    if stream.version >= 5:
        fields = {**_windows(stream), "planar": stream.number("?")}
        return {**fields, "dilation": stream.shape() if stream.version >= 18 else (1,)}
    width, height, across, down = stream.numbers("Q", 4)
    maps, layout = stream.numbers("I", 2)
    padded, _ = stream.number("?"), stream.number("Q")
    return {
        "kernel": (1, height, width),
        "maps": (maps,),
        "strides": (1, down, across),
        "autoPadding": (padded,),
        "channelsLast": layout == 0,
        "transpose": False,
        "planar": True,
    }


def _old_pooling(stream: Stream) -> Fields:
    width, layout = stream.numbers("I", 2)
    height, across, down = stream.numbers("Q", 3)
    return {"window": (height, width), "strides": (down, across), "channelsLast": layout == 0}


def _roi_pooling(stream: Stream) -> Fields:
    shape, _ = stream.shape(), stream.since(26, "i", 1)
    return {"roiOutputShape": shape, "spatialScale": stream.since(26, "d", 1 / 16)}


def _batch_normalization(stream: Stream) -> Fields:
    fields: Fields = {"epsilon": 0.0}
    if stream.version >= 6:
        fields["spatial"] = stream.number("?")
        fields["normalizationTimeConstant"], fields["blendTimeConstant"] = stream.numbers("d", 2)
        revision = 4
    else:
        # Until then the node had a version of its own.
        revision = stream.numbers("i", 2)[0] - 0x10000
        fields["spatial"] = stream.numbers("?", 2)[1]
        stream.number("d")
    if revision >= 2:
        # The layout, and the count of samples seen.
        stream.number("i")
        stream.number("?" if stream.version == 19 else "Q")
    if revision >= 3:
        fields["epsilon"], fields["useCuDNNEngine"] = stream.number("d"), not stream.number("?")
    return fields


def _rnn_stack(stream: Stream) -> Fields:
    bidirectional, layers, size = stream.numbers("Q", 3)
    cell = stream.text()
    if stream.since(14, "i", -1) != -1:
        raise UnsupportedError("An OptimizedRNNStack recurs along a static axis; only the sequence axis is supported.")
    fields = {"bidirectional": bool(bidirectional), "numLayers": layers, "hiddenSize": size}
    return {**fields, "recurrentOp": _OLD_CELLS.get(cell, cell)}


def _edit_distance(stream: Stream) -> Fields:
    penalties = zip(("SubstitutionPenalty", "DeletionPenalty", "InsertionPenalty"), stream.numbers("f", 3), strict=True)
    return {**dict(penalties), "SquashInputs": stream.number("?"), "TokensToIgnore": stream.vector("Q")}


def _crop(stream: Stream) -> Fields:
    offsets = stream.numbers("d", 2)
    # The largest double marks offsets that have not been worked out.
    return {"offset": [int(offset) for offset in offsets[::-1]]} if all(0 <= x < 2**31 for x in offsets) else {}


def _lattice_criterion(stream: Stream) -> Fields:
    paths = "SymListPath", "PhonePath", "StateListPath", "TransProbPath", "LatticeConfigPath"
    numbers = "FrameDropThresh HSmoothingWeight SeqGammarAMF SeqGammarLMF SeqGammarWordPen SeqGammarBMMIFactor"
    return {
        **{name: stream.text() for name in paths},
        **{name: stream.number("d") for name in numbers.split()},
        **{name: stream.number("?") for name in ("SeqGammarUsesMBR", "DoReferenceAlign")},
    }


LAYOUTS: dict[str, Callable[[Stream], Fields]] = {
    "InputValue": _input,
    "SparseInputValue": _input,
    "LearnableParameter": _parameter,
    "EnvironmentInput": lambda stream: {"property": stream.text()},
    "Mean": _statistic,
    "InvStdDev": _statistic,
    "Times": _times,
    "TransposeTimes": lambda stream: {"outputRank": _times(stream)["outputRank"]},
    "TransposeDimensions": _transposition,
    "Reshape": _reshape,
    "LegacyReshape": lambda stream: {"rows": stream.number("Q"), "shape": stream.shape(maybe_image=True)},
    "Slice": _slice,
    "RowStack": lambda stream: {"axis": _axis(stream, stream.since(3, "i", 1))},
    "RowRepeat": lambda stream: {"count": stream.number("Q")},
    "ReduceElements": _reduction,
    "PastValue": _delay,
    "FutureValue": _delay,
    "Where": lambda stream: {
        "newDynamicAxes": dynamic_axes(stream.text() if stream.version >= 11 else "WhereNodeAxis")
    },
    "ToSequence": lambda stream: {"newDynamicAxes": dynamic_axes(stream.text())},
    "UnpackSequence": lambda stream: {
        "sequenceUnpackPaddingValue": stream.element(),
        "sequenceUnpackSuppressMaskOutput": stream.number("?"),
    },
    "EyeLikeOp": lambda stream: {"OutputSparse": stream.number("?")},
    "Dropout": _random_state,
    "RandomSample": _sampling,
    "RandomSampleInclusionFrequency": _sampling,
    "Convolution": _convolution,
    "Pooling": _windows,
    "MaxUnpooling": _windows,
    "MaxPooling": _old_pooling,
    "AveragePooling": _old_pooling,
    "ROIPooling": _roi_pooling,
    "BatchNormalization": _batch_normalization,
    "Crop": _crop,
    "OptimizedRNNStack": _rnn_stack,
    "EditDistanceError": _edit_distance,
    "ForwardBackward": lambda stream: {"DelayConstraint": stream.number("i"), "BlankTokenId": stream.number("Q")},
    "LatticeSequenceWithSoftmax": _lattice_criterion,
}
"""The types that store something."""
