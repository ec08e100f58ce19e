"""Writes CNTK v1 files of any version, for tests and for the fuzzer. Shapes here are in the file's order."""

import struct

import numpy as np

HWC, CHW = 0, 1


def text(value):
    return (value + "\0").encode("utf-16-le")


def pack(codes, *values):
    return struct.pack(f"<{codes}", *values)


def shape(*sizes):
    return pack(f"{len(sizes) + 1}I", len(sizes), *sizes)


def flags(*values):
    return pack(f"Q{len(values)}?", len(values), *values)


class V1File:
    def __init__(self, version, dtype="float32"):
        self.version, self.dtype = version, np.dtype(dtype)
        self.nodes = {}

    def since(self, version, content):
        return content if self.version >= version else b""

    def add(self, kind, name, *inputs, stored=b""):
        self.nodes[name] = (kind, inputs, stored)
        return name

    def matrix(self, value):
        value = np.asarray(value, self.dtype)
        rows = value.shape[-1] if value.shape else 1
        head = (
            b"d" + text("BMAT") + pack("Q", value.itemsize) + text("unnamed") + pack("iQQ", 0, rows, value.size // rows)
        )
        return head + value.tobytes() + text("EMAT")

    def input(self, name, *sizes, axis="", kind="InputValue"):
        stored = (
            pack("QQ", 0, 0) + shape(*sizes) + self.since(8, pack("I", 1) + text(axis)) + self.since(10, pack("f", 0))
        )
        return self.add(kind, name, stored=stored)

    def parameter(self, name, value):
        """`value` is in numpy order."""
        sizes = np.shape(value)[::-1]
        head = pack("f", 1) + shape(*sizes) if self.version >= 3 else pack("?QQ", True, 0, 1) + shape(*sizes)
        return self.add("LearnableParameter", name, stored=head + self.matrix(value))

    def times(self, name, weights, x):
        return self.add("Times", name, weights, x, stored=self.since(3, pack("Q", 1)) + self.since(12, pack("i", -1)))

    def delay(self, name, x, size, initial, kind="PastValue"):
        sizes = shape(size) if self.version >= 4 else pack("QQ", size, 0)
        return self.add(kind, name, x, stored=pack("i", 1) + sizes + self.since(2, pack(self.dtype.char, initial)))

    def windows(self, kernel, maps, strides, padding, pooling=0, layout=CHW):
        lists = shape(*kernel) + shape(maps) + shape(*strides) + flags(True) + flags(*padding) + shape(0) + shape(0)
        late = self.since(9, b"\0") + self.since(20, shape(0)) + self.since(21, b"\0") + self.since(23, b"\0")
        return lists + pack("iiQ", pooling, layout, 0) + late

    def convolution(self, name, weights, x, kernel, maps, strides, padded, layout=CHW):
        """NDL's convolution over two axes; `kernel` and `strides` are (width, height)."""
        if self.version < 5:
            stored = pack("4Q2I?Q", *kernel, *strides, maps, layout, padded, 0)
        else:
            stored = self.windows((*kernel, 1), maps, (*strides, 1), (padded, padded, False), layout=layout)
            stored += b"\1" + self.since(18, shape(1))
        return self.add("Convolution", name, weights, x, stored=stored)

    def old_pooling(self, kind, name, x, window, strides, layout=CHW):
        return self.add(kind, name, x, stored=pack("2I3Q", window[0], layout, window[1], *strides))

    def batch_normalization(self, name, *inputs, epsilon):
        count = pack("?" if self.version == 19 else "Q", 1)
        head = pack("?dd", True, 0, 0) if self.version >= 6 else pack("ii??d", 0x10004, 0x10004, True, True, 0)
        return self.add(
            "BatchNormalization", name, *inputs, stored=head + pack("i", CHW) + count + pack("d?", epsilon, True)
        )

    def content(self, *outputs):
        names = sorted(self.nodes)
        parts = [text("BCN"), self.since(2, text("BVersion") + pack("Q", self.version) + text("EVersion"))]
        parts += [pack("Q", len(names)), text("BNodeList")]
        precision = self.since(7, text("float" if self.dtype == "float32" else "double"))
        parts += [precision + text(self.nodes[name][0]) + text(name) + self.nodes[name][2] for name in names]
        parts += [text("ENodeList"), text("BRelation")]
        for name in names:
            parts += [text(name), pack("Q", len(self.nodes[name][1])), *map(text, self.nodes[name][1])]
        parts += [text("ERelation"), text("BRootNodes")]
        criteria = "CriterionNodes" if self.version > 1 else "CriteriaNodes"
        for group, members in {"FeatureNodes": (), "LabelNodes": (), criteria: (), "OutputNodes": outputs}.items():
            parts += [text(f"B{group}"), pack("Q", len(members)), *map(text, members), text(f"E{group}")]
        return b"".join([*parts, text("ERootNodes"), text("ECN")])


def recurrent_tagger(version, dtype="float32"):
    """The file, and its weights: `h = tanh(table[words] + past(h) @ U)`."""
    random = np.random.default_rng(0)
    table, recurrent = random.normal(size=(5, 3)), random.normal(size=(3, 3))
    file = V1File(version, dtype)
    words = file.input("words", 5, kind="SparseInputValue")
    embedded = file.add("LookupTable", "embedded", file.parameter("table", table), words)
    past = file.delay("past", "h", 3, 0.25, "PastValue" if version > 1 else "Delay")
    file.add(
        "Tanh", "h", file.add("Plus", "sum", embedded, file.times("carried", file.parameter("U", recurrent), past))
    )
    return file, table, recurrent


def image_classifier(version, layout=CHW):
    """Normalisation, convolution, pooling and a flat matrix over an image of width 6, height 4 and 2 channels."""
    random = np.random.default_rng(1)
    sizes = {"mean": 48, "spread": 48, "kernels": (12, 3), "W": (18, 2)}
    weights = {name: random.normal(size=size) for name, size in sizes.items()}
    file = V1File(version)
    image = file.input("image", *((6, 4, 2) if layout == CHW else (2, 6, 4)))
    mean = file.add("Mean", "mean", image, stored=b"\1" + file.matrix(weights["mean"]))
    spread = file.add("InvStdDev", "spread", image, stored=b"\1" + file.matrix(weights["spread"]))
    normal = file.add("PerDimMeanVarNormalization", "normal", image, mean, spread)
    file.convolution("features", file.parameter("kernels", weights["kernels"]), normal, (3, 2), 3, (1, 1), True, layout)
    pooled = file.old_pooling("MaxPooling", "pooled", "features", (2, 2), (2, 2), layout)
    file.times("scores", file.parameter("W", weights["W"]), pooled)
    return file, weights


def assorted(version):
    """Many small nodes over the inputs `x` (6) and `y` (2)."""
    file = V1File(version)
    x, y = file.input("x", 6), file.input("y", 2)
    ranges = pack("qq", 1, 3) + file.since(3, pack("i", 1)) + file.since(27, pack("i", 1))
    file.add("Slice" if version >= 3 else "RowSlice", "sliced", x, stored=file.since(22, pack("i", 1)) + ranges)
    file.add("RowStack", "stacked", x, y, stored=file.since(3, pack("i", 1)))
    file.add("RowRepeat", "repeated", y, stored=pack("Q", 3))
    grid = file.add("Reshape", "grid", x, stored=pack("ii", 0, 0) + shape(2, 0))
    file.add("TransposeDimensions", "turned", grid, stored=file.since(3, pack("ii", 1, 2)))
    reduction = file.since(27, pack("i", 1)) + pack("i", 2) + text("Max") + file.since(24, b"\1")
    file.add("ReduceElements", "largest", grid, stored=reduction)
    file.add("LegacyReshape", "image", x, stored=pack("Q", 6) + shape(1, 2, 3))
    file.add("KhatriRaoProduct", "outer", x, y)
    file.add("DiagTimes", "scaled", file.parameter("diagonal", [[2, 3]]), y)
    file.add("SumColumnElements", "summed", x)
    matrix = file.parameter("matrix", [[1, -2], [2, 4]])
    file.add("Diagonal", "trace", matrix)
    file.add("MatrixL1Reg", "l1", matrix)
    file.add("MatrixL2Reg", "l2", matrix)
    file.add("CrossEntropy", "entropy", y, file.add("Softmax", "softmax", y))
    file.add("Clip", "clipped", file.parameter("low", [1]), file.parameter("high", [3]), x)
    seed = pack("I" if version == 16 else "Q", 5)
    file.add("Dropout", "dropped", x, stored=file.since(16, seed + pack("Q", 0)))
    file.add("Trace", "traced", y, stored=text("a message") + bytes(61))
    file.add("LookupTable", "looked", file.parameter("table", [[1, 0], [0, 2], [3, 0]]), x)
    file.add("PerDimMeanVarDeNormalization", "restored", y, "diagonal", "diagonal")
    statistics = [file.parameter(f"bn{index}", [[value] * 3]) for index, value in enumerate((2, 1, 3, 4))]
    count = [file.parameter("count", [1])] if version >= 19 else []
    file.batch_normalization("normalized", grid, *statistics, *count, epsilon=0.5)
    return file
