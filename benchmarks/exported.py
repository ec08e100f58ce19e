"""Time ONNX Runtime on exported models, beside ONNX models that were written directly with the same weights.

    python benchmarks/exported.py [--threads 1 2] [--ops] [-k TEXT]

The target is at most 1.5 times the direct model's time. A direct recurrent model takes and gives padded steps, so only
the exported one is timed with its packing. `--ops` times nothing, and lists the ops that ONNX Runtime makes of each.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from measuring import alternate, timer
from networks import check, session_for
from onnx_workloads import Builder, normal

import graphmill_engine as gm

TARGET = 1.5
RANDOM = np.random.default_rng(0)


class Comparison(NamedTuple):
    """`rows` picks the exported model's rows from the direct one's result."""

    name: str
    exported: bytes
    direct: bytes
    exported_inputs: dict
    direct_inputs: dict
    rows: tuple = ()


def weights(*shape: int, scale: float, mean: float = 0) -> np.ndarray:
    return (RANDOM.standard_normal(shape) * scale + mean).astype(np.float32)


def exported(output: gm.Variable) -> bytes:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        gm.Graph(output).save(path := Path(folder, "model.onnx"))
        return path.read_bytes()


def resnet20() -> tuple[bytes, bytes]:
    """Each layer is made twice: a value here is a graphmill variable and the name of its ONNX twin."""
    build = Builder()

    def convolution(x, inputs, outputs, size=3, stride=1):
        kernel = weights(outputs, inputs, size, size, scale=(1 / (inputs * size * size)) ** 0.5)
        statistics = [weights(outputs, scale=0.1, mean=mean) for mean in (1, 0, 0, 1)]
        ours = gm.op("Convolution", kernel, x[0], strides=[stride] * 2, autoPadding=[True, True])
        theirs = build("Conv", x[1], build.constant(kernel), strides=[stride] * 2, pads=[size // 2] * 4)
        return (
            gm.op("BatchNormalization", ours, *statistics, spatial=True),
            build("BatchNormalization", theirs, *map(build.constant, statistics)),
        )

    def relu(x):
        return gm.op("ReLU", x[0]), build("Relu", x[1])

    x, channels = relu(convolution((gm.input((3, 32, 32), name="x"), "x"), 3, 16)), 16
    for width in [16] * 3 + [32] * 3 + [64] * 3:
        stride = width // channels
        skip = x if stride == 1 else convolution(x, channels, width, 1, stride)
        y = convolution(relu(convolution(x, channels, width, 3, stride)), width, width)
        x, channels = relu((y[0] + skip[0], build("Add", y[1], skip[1]))), width
    matrix, bias = weights(64, 10, scale=0.1), weights(10, scale=0.1)
    pooled = gm.op("Pooling", x[0], poolingType="average", poolingWindowShape=[8, 8])
    flat = build("Flatten", build("GlobalAveragePool", x[1]))
    scores = build("Gemm", flat, build.constant(matrix), build.constant(bias))
    return exported(gm.op("Dense", pooled, matrix.reshape(64, 1, 1, 10), bias)), build.finish(
        scores, x=["batch", 3, 32, 32]
    )


def lstm(width: int, layers: int) -> tuple[bytes, bytes]:
    def in_onnx_order(array):
        admit, candidate, forget, emit = np.split(array.T, 4)
        return np.concatenate([admit, emit, forget, candidate])[None]

    build, ours, theirs = Builder(), gm.input(width, name="x", dynamic_axes=["batch", "sequence"]), "x"
    for _ in range(layers):
        matrices, bias = [weights(width, 4 * width, scale=width**-0.5) for _ in range(2)], weights(4 * width, scale=0.1)
        ours = gm.op("LSTM", ours, *matrices, bias)
        arrays = [*map(in_onnx_order, matrices), np.pad(in_onnx_order(bias), [(0, 0), (0, 4 * width)])]
        theirs = build("LSTM", theirs, *map(build.constant, arrays), "lengths", hidden_size=width)
        theirs = build("Squeeze", theirs, build.constant([1]))
    return exported(ours), build.finish(theirs, x=["steps", "batch", width], lengths=["batch"])


def comparisons() -> Iterator[Comparison]:
    models = resnet20()
    for batch in 1, 32:
        images = normal(batch, 3, 32, 32)
        yield Comparison(f"ResNet-20, batch {batch}", *models, images, images)
    for width, layers, steps in (256, 2, 100), (128, 1, 20):
        models = lstm(width, layers)
        for batch, ragged in (1, False), (32, False), (32, True):
            lengths = RANDOM.integers(steps // 5, steps + 1, batch) if ragged else np.full(batch, steps)
            padded = normal(lengths.max(), batch, width)["x"]
            rows = np.nonzero(np.arange(lengths.max()) < lengths[:, None])[::-1]
            name = f"LSTM, {layers} x {width}, {'up to ' * ragged}{steps} steps, batch {batch}"
            inputs = {"x": padded[rows], "x.lengths": lengths}, {"x": padded, "lengths": lengths.astype(np.int32)}
            yield Comparison(name, *models, *inputs, rows)


def optimised_ops(model: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(Path(folder, "optimised.onnx")), 3
        onnxruntime.InferenceSession(model, options)
        counts = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    return ", ".join(f"{count} {op}" for op, count in counts.most_common())


def timed(comparison: Comparison, threads: int) -> tuple[str, str]:
    ours, theirs = (session_for(model, threads) for model in (comparison.exported, comparison.direct))
    runs = lambda: ours.run(None, comparison.exported_inputs), lambda: theirs.run(None, comparison.direct_inputs)
    check(comparison.name, runs[0]()[0], runs[1]()[0][comparison.rows])
    seconds, direct_seconds = alternate(*map(timer, runs))
    ratio = seconds / direct_seconds
    return f"{direct_seconds * 1e3:.3g}", f"{ratio:.2f}{' (missed)' * (ratio > TARGET)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--ops", action="store_true")
    parser.add_argument("-k", default="", help="only comparisons whose name holds this text")
    arguments = parser.parse_args()
    chosen = (comparison for comparison in comparisons() if arguments.k in comparison.name)
    if arguments.ops:
        for comparison in {comparison.exported: comparison for comparison in chosen}.values():
            print(comparison.name.partition(", batch")[0])
            print(f"  exported: {optimised_ops(comparison.exported)}\n  direct: {optimised_ops(comparison.direct)}")
        return
    print(f"Cells are for {' / '.join(map(str, arguments.threads))} threads.\n")
    print("| Model | Written directly, ms | Exported, over that |\n" + "| --- " * 3 + "|")
    for comparison in chosen:
        cells = [timed(comparison, threads) for threads in arguments.threads]
        print("|", " | ".join([comparison.name, *map(" / ".join, zip(*cells, strict=True))]), "|", flush=True)


if __name__ == "__main__":
    main()
