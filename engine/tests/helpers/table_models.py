"""Models with strings and with the ops of ai.onnx.ml, made by hand as the converters write them."""

import numpy as np
import onnx.parser
from onnx import helper

import graphmill_engine as gm
from onnx_models import DEVICES, load, run_peer, single

ML = "ai.onnx.ml"
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
EDGES = np.float32([-np.inf, -1, -0.0, 0, 0.1, 1, 2, np.inf])
"""Thresholds and features both come from these, so that they are often equal."""


def texts(*cells):
    return np.array(cells, object)


def parse(text, opset=20):
    opsets = f'["": {opset}, "{ML}": 3, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: {opsets}> graph {text}")


def ml_node(op, inputs, stored=(), *, ml_opset=3, **keywords):
    model, feeds = single(op, inputs, stored, domain=ML, **keywords)
    model.opset_import.append(helper.make_opsetid(ML, ml_opset))
    return model, feeds


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    else:
        assert found.tolist() == expected.tolist()


def assert_matches_peer(model, feeds):
    expected = run_peer(model, feeds)
    for device in DEVICES:
        for found, wanted in zip(gm.compile(load(model), device).run(feeds).values(), expected, strict=True):
            assert_same(found, wanted)


def edge_rows(count, width=5):
    return np.random.default_rng(count).choice(np.float32([*EDGES, np.nan, 0.5]), (count, width))


def random_trees(prefix, targets_of, trees=11, lowest=-1, width=5):
    """The attributes of lopsided trees with every mode. `targets_of(tree)` are those that its leaves vote for."""
    random, nodes, votes = np.random.default_rng(trees), [], []
    for tree in range(trees):
        depths = [0]
        for node, depth in enumerate(depths):
            if depth == 6 or random.random() < 0.2:
                nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                votes += [(tree, node, target, random.uniform(lowest, 1) / 5) for target in targets_of(tree)]
                continue
            test = str(random.choice(MODES)), int(random.integers(width)), float(random.choice(EDGES))
            nodes.append((tree, node, *test, len(depths), len(depths) + 1, int(random.integers(2))))
            depths += [depth + 1] * 2
    names = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{name}" for name in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))
