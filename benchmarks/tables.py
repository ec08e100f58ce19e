"""A forest of 100 trees of depth 10 against ONNX Runtime, on one thread, at 1 and at 1,000 rows."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import onnxruntime
from measuring import alternate, relative_error, timer
from onnx import TensorProto, helper

import graphmill_engine as gm

TREES, DEPTH, FEATURES = 100, 10, 30
CLASSES = {"regressor": [], "2 classes": ["no", "yes"], "3 classes": ["low", "middle", "high"]}
TARGET = 0.7


def forest(classes: list[str]) -> bytes:
    """Full trees with even splits, laid out as skl2onnx does, but without ZipMap, which would only slow the peer."""
    random, size = np.random.default_rng(0), 2 ** (DEPTH + 1) - 1
    trees, nodes = np.divmod(np.arange(TREES * size), size)
    is_leaf, targets = nodes >= size // 2, len(classes) if len(classes) > 2 else 1
    prefix = "class" if classes else "target"
    lists = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": np.where(is_leaf, 0, random.integers(FEATURES, size=len(nodes))),
        "nodes_values": random.normal(0, 0.5, len(nodes)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * nodes + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * nodes + 2),
        f"{prefix}_treeids": trees[is_leaf].repeat(targets),
        f"{prefix}_nodeids": nodes[is_leaf].repeat(targets),
        f"{prefix}_ids": np.tile(np.arange(targets), is_leaf.sum()),
        f"{prefix}_weights": random.random(is_leaf.sum() * targets) / TREES,
    }
    attributes = {name: values.tolist() for name, values in lists.items()}
    attributes |= {"classlabels_strings": classes} if classes else {"n_targets": 1}
    outputs = [helper.make_tensor_value_info("label", TensorProto.STRING, [None])] if classes else []
    outputs.append(helper.make_tensor_value_info("scores", TensorProto.FLOAT, [None, len(classes) or 1]))
    op = "TreeEnsembleClassifier" if classes else "TreeEnsembleRegressor"
    node = helper.make_node(op, ["x"], [output.name for output in outputs], domain="ai.onnx.ml", **attributes)
    rows = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, FEATURES])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph([node], "forest", [rows], outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print(f"| Forest | Rows | graphmill, µs | ONNX Runtime, µs | Ratio (target {TARGET}) |\n{'| --- ' * 5}|")
    for name, classes in CLASSES.items():
        model = forest(classes)
        program, session = gm.compile(gm.load(model), "cpu", threads=1), onnxruntime.InferenceSession(model, options)
        for count in 1, 1000:
            # Different rows for each call: a processor would learn the peer's branches for a single one by heart.
            batches = np.random.default_rng(1).standard_normal((4000 // count, count, FEATURES), np.float32)
            feeds = [{"x": batch} for batch in batches]
            if (error := relative_error(program.run(feeds[0])["scores"], session.run(None, feeds[0])[-1])) > 1e-5:
                raise SystemExit(f"{name}: the scores differ by {error:.1e}.")
            runs = program.run, partial(session.run, None)
            ours, theirs = alternate(*(timer(partial(on_next, run, cycle(feeds))) for run in runs))
            print(f"| {name} | {count:,} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {ours / theirs:.2f} |")


def on_next(run: Callable[[Any], object], feeds: Iterator[Any]) -> object:
    return run(next(feeds))


if __name__ == "__main__":
    main()
