"""Writes CNTK v2 model files, for tests and for the fuzzer. Everything here is in the file's own order."""

import struct
from dataclasses import dataclass

import numpy as np

# The numbers that CNTK gives its ops, written out again so that the reader's table is checked.
NUMBERS = {
    "Tanh": 2,
    "ReLU": 3,
    "Exp": 4,
    "Softmax": 10,
    "TransposeAxes": 12,
    "Where": 13,
    "Slice": 14,
    "Dropout": 15,
    "Reshape": 16,
    "Pooling": 17,
    "Plus": 19,
    "ElementTimes": 21,
    "PackedIndex": 28,
    "GatherPacked": 29,
    "Times": 31,
    "Convolution": 33,
    "PastValue": 37,
    "FutureValue": 38,
    "ReduceElements": 39,
    "Splice": 43,
    "BatchNormalization": 40,
    "Combine": 44,
    "ReconcileDynamicAxis": 50,
    "Block": 57,
    "OneHot": 68,
    "Gather": 74,
    "ToSequence": 70,
    "UnpackSequence": 72,
    "RandomDistribution": 76,
    "Pad": 83,
    "Crop": 84,
    "TopK": 87,
    "LatticeSequenceWithSoftmax": 90,
    "Cast": 91,
    "CustomProxyOp": 93,
}
TYPES = {"float32": 1, "float64": 2, "float16": 4, "int8": 5, "int16": 6}


class Shape(tuple):
    pass


@dataclass(frozen=True)
class Axis:
    index: int
    name: str = ""
    ordered: bool = False


BATCH, SEQUENCE = Axis(2**31 - 1, "defaultBatchAxis"), Axis(2**31 - 1, "defaultDynamicAxis", True)
ALL_STATIC, END_OF_STATIC, ALL = Axis(2**31 - 2), Axis(2**31 - 4), Axis(2**31 - 5)


def varint(number):
    number %= 2**64
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def stored_bytes(array):
    return array.astype("float32" if array.dtype == "float16" else array.dtype).tobytes()


def _array(array, empty):
    head = field(1, TYPES[array.dtype.name]) + field(3, field(1, b"".join(map(varint, array.shape[::-1]))))
    if empty:
        return head
    if array.dtype == "int16":
        return head + field(7, field(1, b"".join(varint(n << 1 ^ n >> 31) for n in array.ravel().tolist())))
    return head + field({"float64": 5, "int8": 6}.get(array.dtype.name, 4), field(1, stored_bytes(array)))


def _value(value, empty):
    match value:
        case None:
            return b""
        case bool():
            kind, payload = 1, int(value)
        case int():
            kind, payload = (2 if value < 0 else 3), value
        case float():
            return field(2, 5) + varint(7 << 3 | 1) + struct.pack("<d", value)
        case str():
            kind, payload = 6, value.encode()
        case Shape():
            kind, payload = 7, field(1, b"".join(map(varint, value)))
        case Axis():
            kind, payload = 8, field(1, value.index) + field(2, value.name.encode()) + field(3, int(value.ordered))
        case list():
            kind, payload = 9, b"".join(field(1, _value(item, empty)) for item in value)
        case dict():
            kind, payload = 10, encode(value, empty)
        case _:
            kind, payload = 11, _array(value, empty)
    return field(1, 1) + field(2, kind) + field(kind + 2, payload)


def encode(entries, empty=False):
    """With `empty`, arrays are left without their values."""
    pairs = (field(1, key.encode()) + field(2, _value(value, empty)) for key, value in entries.items())
    return field(1, 1) + b"".join(field(2, pair) for pair in pairs)


class ModelFile:
    """Each method adds to the model, and returns the uid of the new variable."""

    def __init__(self):
        self.variables, self.functions = [], []

    def variable(self, uid, kind, shape, axes, dtype="float32", **rest):
        entries = {"uid": uid, "kind": kind, "data_type": TYPES.get(dtype, 0), "shape": Shape(shape)}
        self.variables.append({**entries, "dynamic_axis": list(axes), "is_sparse": False, **rest})
        return uid

    def input(self, name, *shape, axes=(BATCH,), **rest):
        return self.variable(f"Input_{name}", 0, shape, axes, name=name, **rest)

    def placeholder(self, uid, *shape, axes=(BATCH,)):
        return self.variable(uid, 4, shape, axes, dtype=None)

    def parameter(self, name, value, dtype="float32", kind=2):
        value = np.asarray(value, dtype)
        return self.variable(f"Parameter_{name}", kind, value.shape[::-1], (), dtype, name=name, value=value)

    def add(self, op, uid, *inputs, name="", **attributes):
        function = {"type": "PrimitiveFunction", "uid": uid, "name": name, "op": NUMBERS[op]}
        self.functions.append({**function, "attributes": attributes, "inputs": list(inputs)})
        return f"{uid}_Output_0"

    def block(self, uid, root, arguments, name="", **attributes):
        """`arguments` maps the body's placeholders to what they are bound to."""
        output = self.add("Block", uid, *arguments.values(), name=name, **attributes)
        self.functions[-1] |= {
            "block_function_op_name": "Layer",
            "block_function_composite": {"root": root},
            "block_function_composite_arguments_map_keys": list(arguments),
            "block_function_composite_arguments_map_values": list(arguments.values()),
        }
        return output

    def entries(self):
        """The last function is the root."""
        top = {"type": "CompositeFunction", "version": 3, "uid": "Model", "root": self.functions[-1]["uid"]}
        return {**top, "inputs": self.variables, "primitive_functions": self.functions}

    def content(self):
        return encode(self.entries())

    def large_content(self):
        head = encode(self.entries(), empty=True)
        arrays = [stored_bytes(variable["value"]) for variable in self.variables if "value" in variable]
        return b"ktnc" + struct.pack("<I", len(head)) + head + b"".join(arrays)


def nested_blocks(dtype="float32"):
    """z = relu(x @ W + b), as a block inside a block."""
    file = ModelFile()
    x, weights = file.input("x", 3, dtype=dtype), file.parameter("W", [[1, 2], [3, -4], [5, -6]], dtype)
    product = file.add("Times", "Times1", weights, file.placeholder("Inner", 3), outputRank=1, inferInputRankToMap=-1)
    file.add("Plus", "Plus2", product, file.parameter("b", [0.5, -0.5], dtype))
    dense = file.block("Block3", "Plus2", {"Inner": file.placeholder("Outer", 3)}, name="dense", alpha=0.5)
    file.add("ReLU", "ReLU4", dense)
    file.block("Block5", "ReLU4", {"Outer": x}, name="z")
    return file


def running_sum():
    """The sum so far, from 10, through a cycle that crosses a block; and its last step, as CNTK writes `last`."""
    file, axes = ModelFile(), (SEQUENCE, BATCH)
    x, ahead = file.input("x", 2, axes=axes), file.placeholder("Block3_Output_0", 2, axes=axes)
    before = file.add("PastValue", "PastValue1", ahead, file.parameter("start", 10, kind=3), offset=1)
    file.add("Plus", "Plus2", file.placeholder("State", 2, axes=axes), file.placeholder("Step", 2, axes=axes))
    total = file.block("Block3", "Plus2", {"State": before, "Step": x}, name="total")
    zeros = file.add("ReconcileDynamicAxis", "Zeros4", file.parameter("zero", 0, kind=3), total)
    is_last = file.add("FutureValue", "FutureValue5", zeros, file.parameter("one", 1, kind=3), offset=1)
    steps = file.add("Where", "Where6", is_last, newDynamicAxes=[BATCH])
    last = file.add("GatherPacked", "Gather8", total, file.add("PackedIndex", "Index7", total, steps), name="last")
    file.add("Combine", "Combine9", total, last, x)
    return file


def image_network():
    """On images 4 high and 6 wide. Its lists have entries for the channels, and some are cut short."""
    file = ModelFile()
    x, weights = file.input("x", 6, 4, 2), file.parameter("W", np.arange(18).reshape(3, 2, 1, 3))
    lists = {"strides": Shape((2, 1, 2)), "autoPadding": [True, False], "sharing": [True], "lowerPad": Shape((0,))}
    features = file.add("Convolution", "Convolution1", weights, x, outputShape=Shape((0,)), **lists)
    statistics = [file.parameter(name, [value] * 3) for name, value in {"s": 2, "b": 1, "m": 3, "v": 4}.items()]
    normal = file.add("BatchNormalization", "Norm2", features, *statistics, spatial=True, epsilon=0.0)
    window = {"poolingWindowShape": Shape((1, 2)), "strides": Shape((1, 2)), "autoPadding": [False]}
    file.add("Pooling", "Pooling3", normal, name="z", poolingType=1, **window)
    return file


def assorted():
    """Many ops on one input of numpy shape (2, 3, 4), each named for its test."""
    file = ModelFile()
    x, table = file.input("x", 4, 3, 2), file.parameter("table", np.arange(48).reshape(24, 2))
    reduced = {"reductionOpName": "Sum", "reductionKeepDimensions": False}
    nodes = {
        "sliced": ("Slice", [x], {"axis": Axis(0), "beginIndex": 1, "endIndex": -1}),
        "permuted": ("TransposeAxes", [x], {"axisVec": [Axis(1), Axis(2), Axis(0)]}),
        "merged": ("Reshape", [x], {"newShape": Shape((-1,)), "beginAxis": Axis(1), "endAxis": END_OF_STATIC}),
        "split": ("Reshape", [x], {"newShape": Shape((1, 4)), "beginAxis": Axis(0), "endAxis": Axis(1)}),
        "stacked": ("Splice", [x, x], {"axis": Axis(3)}),
        "padded": ("Pad", [x], {"paddingHead": [1, 0, 0], "paddingFoot": [0, 2, 0], "paddingMode": 1}),
        "first": ("ReduceElements", [x], {"axisVec": [Axis(-1), BATCH], **reduced}),
        "static": ("ReduceElements", [x], {"axis": ALL_STATIC, "reductionOpName": "Max"}),
        "all": ("ReduceElements", [x], {"axis": ALL, **reduced}),
        "softmax": ("Softmax", [x], {"axis": Axis(0), "unheardOf": 3}),
        "gathered": ("Gather", [x, table], {"axis": Axis(-1)}),
        "cropped": ("Crop", [x, file.parameter("like", np.zeros((2, 2, 1)))], {"offset": [3, 1]}),
        "hot": ("OneHot", [x], {"numClass": 5, "onehotAxis": Axis(1)}),
        "wide": ("Cast", [x], {"newDataType": 2}),
        "top": ("TopK", [x], {"numItems": 2, "axis": Axis(0)}),
        "steps": ("ToSequence", [x], {"newDynamicAxes": [Axis(2**31 - 1, "own", True), BATCH]}),
        "mask": ("UnpackSequence", ["Node_steps_Output_0"], {"sequenceUnpackPaddingValue": float("-inf")}),
    }
    outputs = [file.add(op, f"Node_{name}", *inputs, name=name, **rest) for name, (op, inputs, rest) in nodes.items()]
    file.add("Combine", "Root", *outputs[:-1], "Node_mask_Output_1")
    return file
