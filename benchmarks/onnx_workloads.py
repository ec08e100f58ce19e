"""The CPU benchmark's ONNX networks, with seeded random weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Workload:
    """`target` is the most time allowed, over the peer's, on one thread and on several."""

    name: str
    model: Callable[[], bytes]
    inputs: Callable[[], dict[str, np.ndarray]]
    target: tuple[float, float]
    operations: float = 0
    """Floating-point operations of the plain algorithm, two for each multiply-add."""


class Builder:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes, self.initializers = [], []

    def constant(self, array) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def weights(self, *shape: int, scale: float, mean: float = 0) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean))

    def __call__(self, op: str, *inputs: str, **attributes) -> str:
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def finish(self, output: str, dtype: int = TensorProto.FLOAT, **inputs: list) -> bytes:
        types = {"lengths": TensorProto.INT32}
        declared = [
            helper.make_tensor_value_info(name, types.get(name, TensorProto.FLOAT), shape)
            for name, shape in inputs.items()
        ]
        result = helper.make_tensor_value_info(output, dtype, None)
        graph = helper.make_graph(self.nodes, "benchmark", declared, [result], self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self(
            "Gemm", x, self.weights(inputs, outputs, scale=(2 / inputs) ** 0.5), self.weights(outputs, scale=0.1)
        )

    def convolution(self, x: str, inputs: int, outputs: int, size: int, stride=1, groups=1, gain=2.0) -> str:
        """With batch normalisation."""
        depth = inputs // groups
        kernel = self.weights(outputs, depth, size, size, scale=(gain / (depth * size * size)) ** 0.5)
        x = self("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        return self("BatchNormalization", x, *(self.weights(outputs, scale=0.1, mean=mean) for mean in (1, 0, 0, 1)))

    def classifier(self, x: str, channels: int) -> bytes:
        scores = self.dense(self("Flatten", self("GlobalAveragePool", x)), channels, 1000)
        return self.finish(scores, x=["batch", 3, 224, 224])


def mlp() -> bytes:
    build = Builder()
    hidden = build("Relu", build.dense(build("Relu", build.dense("x", 784, 512)), 512, 512))
    return build.finish(build.dense(hidden, 512, 10), x=["batch", 784])


def resnet(depth: int) -> bytes:
    build = Builder()
    x = build("Relu", build.convolution("x", 3, 64, 7, 2))
    x, channels = build("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            outputs = width if depth == 18 else 4 * width
            skip = x if channels == outputs else build.convolution(x, channels, outputs, 1, stride, gain=1)
            if depth == 50:
                x, channels = build("Relu", build.convolution(x, channels, width, 1)), width
            x = build("Relu", build.convolution(x, channels, width, 3, stride))
            x = build.convolution(x, width, outputs, 3 if depth == 18 else 1, gain=0.5)
            x, channels = build("Relu", build("Add", x, skip)), outputs
    return build.classifier(x, channels)


def mobilenet() -> bytes:
    """MobileNetV2's layout."""
    build = Builder()
    clip = partial(lambda low, high, x: build("Clip", x, low, high), *map(build.constant, np.float32([0, 6])))
    x, channels = clip(build.convolution("x", 3, 32, 3, 2)), 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for growth, outputs, blocks, stride in stages:
        for block in range(blocks):
            width = channels * growth
            wide = clip(build.convolution(x, channels, width, 1)) if growth > 1 else x
            wide = clip(build.convolution(wide, width, width, 3, 1 if block else stride, groups=width))
            narrow = build.convolution(wide, width, outputs, 1, gain=1)
            x, channels = build("Add", x, narrow) if block else narrow, outputs
    return build.classifier(clip(build.convolution(x, channels, 1280, 1)), 1280)


def recurrent(op: str) -> bytes:
    build, x, width = Builder(), "x", {"LSTM": 4, "GRU": 3}[op] * 256
    for _ in range(2):
        weights = [build.weights(1, width, 256, scale=1 / 16) for _ in range(2)]
        extra = {"linear_before_reset": 1} if op == "GRU" else {}
        x = build(op, x, *weights, build.weights(1, 2 * width, scale=0.1), "lengths", hidden_size=256, **extra)
        x = build("Squeeze", x, build.constant([1]))
    return build.finish(x, x=["steps", "batch", 256], lengths=["batch"])


def on_a_matrix(op: str, axis: int) -> bytes:
    build, dtype = Builder(), TensorProto.FLOAT
    if op == "Softmax":
        result = build(op, "x", axis=axis)
    elif op == "LayerNormalization":
        result = build(op, "x", build.weights(4096, scale=0.1, mean=1), build.weights(4096, scale=0.1))
    elif op in ("ArgMax", "ArgMin"):
        result, dtype = build(op, "x", axis=axis), TensorProto.INT64
    elif op in ("All", "Any"):
        flags = build("Cast", build("Cast", "x", to=TensorProto.BOOL), to=TensorProto.UINT8)
        result, dtype = (
            build("ReduceMin" if op == "All" else "ReduceMax", flags, build.constant([axis])),
            TensorProto.UINT8,
        )
    elif op == "chain":
        line = build("Add", build("Mul", "x", build.constant(np.float32(0.7))), build.constant(np.float32(0.1)))
        result = build("ReduceSum", build("Mul", build("Tanh", line), build("Sigmoid", "x")), build.constant([axis]))
    else:
        result = build(op, "x", build.constant([axis]))
    return build.finish(result, dtype, x=[4096, 4096])


def normal(*shape: int, scale: float = 1, mean: float = 0) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)}


def sequence_lengths(batch: int, ragged: bool) -> np.ndarray:
    return np.append(50, np.random.default_rng(2).integers(5 if ragged else 50, 51, batch - 1)).astype(np.int32)


def tokens(batch: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(3).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def workloads(minilm: Path | None) -> Iterator[Workload]:
    for batch, target in (1, (0.8, 1.0)), (64, (1.0, 1.0)):
        yield Workload(f"MLP, batch {batch}", mlp, partial(normal, batch, 784), target, batch * 2 * 668_672)
    images = ("ResNet-18", partial(resnet, 18), 0.6, 3.63e9), ("ResNet-50", partial(resnet, 50), 0.85, 8.18e9)
    for name, model, target, operations in (*images, ("MobileNetV2", mobilenet, 1.0, 0.6e9)):
        for batch in 1, 8:
            inputs = partial(normal, batch, 3, 224, 224)
            yield Workload(f"{name}, batch {batch}", model, inputs, (target, target), batch * operations)
    for op, gates in ("LSTM", 4), ("GRU", 3):
        for batch, ragged, target in (1, False, 0.8), (32, True, 0.7), (32, False, 1.0):
            lengths = sequence_lengths(batch, ragged)
            yield Workload(
                f"{op}, batch {batch}{' ragged' * ragged}",
                partial(recurrent, op),
                lambda lengths=lengths: {**normal(50, len(lengths), 256), "lengths": lengths},
                (target, target),
                int(lengths.sum()) * 8 * gates * 256 * 256,
            )
    for batch, length in ((1, 128), (8, 32)) if minilm else ():
        operations = batch * length * 12 * 384 * (12 * 384 + 2 * length)
        yield Workload(
            f"MiniLM, {batch} x {length}", minilm.read_bytes, partial(tokens, batch, length), (1, 1), operations
        )
    matrix = partial(normal, 4096, 4096)
    yield Workload("LayerNormalization", partial(on_a_matrix, "LayerNormalization", 1), matrix, (1, 1))
    yield Workload("Elementwise chain into a sum", partial(on_a_matrix, "chain", 1), matrix, (0.6, 0.6))
    reductions = [f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "LogSumExp")]
    for op in "Softmax", *reductions, "ArgMax", "ArgMin", "All", "Any":
        inputs = partial(matrix, scale=0.01, mean=1) if op == "ReduceProd" else matrix
        target = 0.3 if op == "ReduceLogSumExp" else 1
        for axis in 1, 0:
            yield Workload(f"{op}, axis {axis}", partial(on_a_matrix, op, axis), inputs, (target, target))
