"""Compare graphmill with ONNX Runtime on whole networks, at several batch sizes and lengths.

    python scripts/compare_onnx_networks.py [FOLDER] [--device cpu] [-k TEXT]

It runs the nine networks of the onnx package's `light` folder with seeded random weights, and every model in FOLDER,
such as those that export_onnx_networks.py writes. It fails if any differs by more than 1e-4 of its largest output.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import graphmill_engine as gm

TOLERANCE = 1e-4
FREE_SIZES = [(1, 1), (1, 12), (3, 7), (2, 64)]
"""For an input's first and second free dimensions."""


def light_network(path: Path) -> bytes:
    """The network up to its softmax, with random weights in place of the constant ones."""
    model, random = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    scales = {node.input[1] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        name, shape = node.output[0], stored[node.input[0]]
        values = random.random(shape, np.float32)
        if name in variances | scales:
            values += 0.5
        else:
            values = (2 * values - 1) * np.float32(np.sqrt(6 / (shape[1:].prod() if len(shape) > 1 else 600)))
        graph.initializer.append(numpy_helper.from_array(values, name))
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape.tolist()))
        graph.node.remove(node)
    if (last := graph.node[-1]).op_type == "Softmax":
        last.op_type = "Identity"
        last.ClearField("attribute")
    return model.SerializeToString()


def inputs_for(graph: gm.Graph) -> Iterator[dict[str, np.ndarray]]:
    random, seen = np.random.default_rng(1), []
    for free in FREE_SIZES:
        shapes = {}
        for variable in graph.inputs:
            sizes = iter(free)
            shapes[variable] = tuple(next(sizes) if size is None else size for size in variable.shape)
        if shapes not in seen:
            seen.append(shapes)
            yield {variable.name: value_for(variable, shape, random) for variable, shape in shapes.items()}


def value_for(variable: gm.Variable, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if variable.dtype.kind == "f":
        return random.standard_normal(shape).astype(variable.dtype)
    if "mask" in variable.name:
        return (np.arange(shape[1]) < random.integers(1, shape[1] + 1, (shape[0], 1))).astype(variable.dtype)
    return random.integers(2 if "type" in variable.name else 30_000, size=shape).astype(variable.dtype)


def compare(name: str, source: bytes | str, device: str) -> bool | None:
    graph = gm.load(source)
    if any(function.op == "DynamicQuantizeLinear" for function in graph.functions):
        print(f"{name:24}not compared: one value rounded the other way grows to the size of the quantisation error")
        return None
    program, peer = gm.compile(graph, device), onnxruntime.InferenceSession(source)
    agrees = True
    for inputs in inputs_for(graph):
        found = program.run(inputs)
        error = 0.0
        for key, expected in zip(found, peer.run(list(found), inputs), strict=True):
            difference = np.abs(found[key] - expected).max() if found[key].shape == expected.shape else np.inf
            error = np.maximum(error, difference / np.abs(expected).max())
        agrees &= bool(error <= TOLERANCE)
        shape = str(list(next(iter(inputs.values())).shape))
        print(f"{name:24}{shape:20}{error:8.1e}  {'agrees' if error <= TOLERANCE else 'DIFFERS'}", flush=True)
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-k", default="", help="only networks whose name holds this text")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    light = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
    own = sorted(arguments.folder.glob("*.onnx")) if arguments.folder else []
    verdicts = [
        compare(path.stem, light_network(path) if path in light else str(path), arguments.device)
        for path in own + light
        if arguments.k in path.stem
    ]
    verdicts = [verdict for verdict in verdicts if verdict is not None]
    print(f"{sum(verdicts)} of {len(verdicts)} networks agree to {TOLERANCE} of their largest output")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
