"""From the operands and attributes in a model file to those of the declarations.

A file lists shapes and axes in the reverse of numpy's order. Its axis k is numpy's -1 - k, whatever the rank.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphmill_engine.formats.cntk.protobuf import DATA_TYPES, FileArray, FileAxis, FileShape, damaged, signed
from graphmill_engine.ops.attributes import as_json
from graphmill_engine.ops.declarations import DECLARATIONS

OPS = """
    Negate Sigmoid Tanh ReLU Exp Log Sqrt Floor Abs Reciprocal
    Softmax Hardmax TransposeAxes Where Slice Dropout Reshape Pooling SumAll Plus
    Minus ElementTimes Equal NotEqual Less LessEqual Greater GreaterEqual PackedIndex GatherPacked
    ScatterPacked Times TransposeTimes Convolution SquaredError CrossEntropyWithSoftmax ClassificationError PastValue
    FutureValue ReduceElements
    BatchNormalization Clip Select Splice Combine RandomSample RandomSampleInclusionFrequency ROIPooling Logistic
    OptimizedRNNStack
    ReconcileDynamicAxis LogSoftmax LogPlus CosDistance Sin Cos Pass Block Unpooling LambdaRank
    NDCG EditDistanceError NoOp LabelsToGraph StopGradient ELU ForwardBackward CosDistanceWithNegativeSamples OneHot Pow
    ToSequence ToSequenceLike UnpackSequence Assign Gather StableSigmoid RandomDistribution Sinh Cosh UnpackBatch
    ToBatch Asin Acos Pad Crop Atanh Asinh TopK Squeeze ConstantOp
    LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough Tan Atan ConvolutionSequenceShape
""".split()  # noqa: SIM905
"""The ops by their numbers in a file."""
SWAPPED_OPERANDS = ("Times", "TransposeTimes", "Gather")

_DYNAMIC, _ALL_STATIC, _UNKNOWN, _END_OF_STATIC, _ALL = range(2**31 - 1, 2**31 - 6, -1)
_FREE, _UNKNOWN_RANK = -3, (-2,)
_PER_AXIS = ("strides", "dilation", "sharing", "autoPadding", "lowerPad", "upperPad")
_IGNORED_AXIS = ("Softmax", "LogSoftmax", "Hardmax", "Gather", "TopK")
"""CNTK records the axis that its API was given, but has already arranged the operand for the op's usual one."""


def numpy_shape(shape: FileShape) -> tuple[int | None, ...] | None:
    """A variable's shape: None for a free or inferred dimension, and for an unknown rank."""
    return None if shape == _UNKNOWN_RANK else tuple(None if size < 0 else size for size in reversed(shape))


def dynamic_axes(axes: Sequence[Any]) -> tuple[str, ...]:
    if not all(isinstance(axis, FileAxis) for axis in axes) or len(axes) > 2:
        raise damaged("a list of dynamic axes holds something else, or more than two")
    if any(axis.index == _UNKNOWN for axis in axes):
        return ("batch",)
    names = [axis.name for axis in axes if axis.ordered][:1]
    sequence = ["sequence" if name == "defaultDynamicAxis" else f"sequence:{name}" for name in names]
    return ("batch", *sequence) if axes else ()


def _axis(axis: FileAxis) -> int | str:
    if axis.index == _DYNAMIC:
        return "sequence" if axis.ordered else "batch"
    return {_ALL_STATIC: "static", _ALL: "all", _END_OF_STATIC: 0}.get(axis.index, -1 - axis.index)  # type: ignore[return-value]


def from_file(value: Any) -> Any:
    """A value as JSON holds it, with shapes and axes in numpy's order. The reader has bounded its depth."""
    match value:
        case FileShape():
            return None if value == _UNKNOWN_RANK else [None if size == _FREE else size for size in reversed(value)]
        case FileAxis():
            return _axis(value)
        case FileArray():
            return None if value.values is None else as_json(value.values.ravel())
        case list():
            return [from_file(item) for item in value]
        case dict():
            return {key: from_file(item) for key, item in value.items()}
    return as_json(value)


def _reverse(attributes: dict[str, Any], *names: str) -> None:
    attributes.update({name: attributes[name][::-1] for name in names if isinstance(attributes.get(name), list)})


def _boundary(axis: Any) -> Any:
    """A boundary between axes, which Reshape counts from the other end."""
    if not isinstance(axis, FileAxis):
        return axis
    return 0 if axis.index == _END_OF_STATIC else -axis.index or "end"


def _fit_lists(attributes: dict[str, Any], count: int | None) -> None:
    """Keep the entries for the last `count` axes. A list that is too short repeats its first."""
    _reverse(attributes, "sharing", "autoPadding")
    for name in _PER_AXIS:
        if count and isinstance(entries := attributes.get(name), list) and entries:
            attributes[name] = (entries[:1] * count + entries)[-count:]


def _convolution(attributes: dict[str, Any], stored: Mapping[str, Any], weights_rank: int | None) -> None:
    kernel = attributes.get("kernelShape")
    strides = attributes.get("strides")
    if isinstance(kernel, list) and kernel:
        count: int | None = len(kernel) - 1
    elif isinstance(strides, list) and len(strides) > 1:
        count = len(strides) - 1 if weights_rank in (None, len(strides)) else weights_rank - 2
    else:
        count = None
    _fit_lists(attributes, count if count is None else max(count, 0))
    if attributes.get("outputShape") == [0]:
        del attributes["outputShape"]


def _pooling(attributes: dict[str, Any], stored: Mapping[str, Any], weights_rank: int | None) -> None:
    name = "unpoolingWindowShape" if "unpoolingWindowShape" in attributes else "poolingWindowShape"
    window, strides = attributes.get(name), attributes.get("strides")
    if isinstance(window, list) and any(size is None or size == -1 for size in window):
        window = attributes[name] = None
    if isinstance(window, list) and isinstance(strides, list):
        while any(stride != 1 for stride in strides[: max(len(strides) - len(window), 0)]):
            window.insert(0, 1)
    _fit_lists(attributes, len(window) if isinstance(window, list) else None)


def _reshape(attributes: dict[str, Any], stored: Mapping[str, Any], weights_rank: int | None) -> None:
    attributes["beginAxis"] = _boundary(stored.get("endAxis"))
    attributes["endAxis"] = _boundary(stored.get("beginAxis"))


_ADJUSTMENTS: dict[str, Callable[[dict[str, Any], Mapping[str, Any], int | None], None]] = {
    "Convolution": _convolution,
    "ConvolutionSequenceShape": _convolution,
    "Pooling": _pooling,
    "Unpooling": _pooling,
    "Reshape": _reshape,
}
_REVERSED_LISTS = {"TransposeAxes": ["axisVec"], "Pad": ["paddingHead", "paddingFoot"], "Crop": ["offset"]}


def translate_attributes(op: str, stored: Mapping[str, Any], weights_rank: int | None = None) -> dict[str, Any]:
    """`weights_rank` is the rank of a convolution's first operand, where the file gives it."""
    attributes: dict[str, Any] = from_file(stored)
    _reverse(attributes, *_REVERSED_LISTS.get(op, ()))
    if op in _ADJUSTMENTS:
        _ADJUSTMENTS[op](attributes, stored, weights_rank)
    if op in _IGNORED_AXIS:
        attributes.pop("axis", None)
    if isinstance(axes := stored.get("newDynamicAxes"), list):
        attributes["newDynamicAxes"] = dynamic_axes(axes)
    elif [stored.get(f"newSequenceAxisLength{kind}Factor") for kind in ("Scaling", "Additive")] == [0, 1]:
        attributes["newDynamicAxes"] = ["batch"]
    if op == "ROIPooling" and "spatialScale" not in stored:
        attributes["relativeRegions"] = True
    if isinstance(code := stored.get("newDataType"), int):
        attributes["newDataType"] = DATA_TYPES.get(code, code) if code else None
    for name in "inferInputRankToMap", "DelayConstraint":
        if type(attributes.get(name)) is int:
            attributes[name] = signed(attributes[name])
    if op == "ReduceElements" and "reductionKeepDimensions" not in attributes:
        attributes["reductionKeepDimensions"] = attributes.get("axis") not in ("static", "all")
    # CNTK lets a program put any key beside an op's own, and ignores it.
    if foreign := [name for name in attributes if name not in (*DECLARATIONS[op].attributes, "customAttributes")]:
        custom = attributes.get("customAttributes")
        attributes["customAttributes"] = {name: attributes.pop(name) for name in foreign} | (
            custom if isinstance(custom, dict) else {}
        )
    return attributes
