"""The kernel that walks trees, and string labels behind a native call."""

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, compute, run_plan
from graphmill_engine.compiler.plan import Plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.calls import host
from graphmill_engine.core.forests import Forest, find_leaves
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.node import INT64, constant, placeholder
from guard_pages import guarded_target
from onnx_models import load
from table_models import EDGES, edge_rows, ml_node, random_trees, texts


def tangled_forest(trees, dtype, branches=60, leaves=40):
    """A branch leads to any later nodes, and a root may be a leaf."""
    random = np.random.default_rng(trees)
    children = random.integers(np.arange(1, branches + 1)[:, None], branches + leaves, (branches, 3))
    roots = np.append(random.integers(0, branches, trees - 1), branches + leaves - 1 if trees > 1 else 0)
    return Forest(
        roots, random.integers(0, 5, branches), random.choice(EDGES, branches).astype(dtype), children, leaves
    )


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(("rows", "trees", "dtype"), [(1, 1, "f4"), (0, 9, "f4"), (700, 19, "f4"), (257, 8, "f8")])
def test_walks_stay_within_their_buffers(rows, trees, dtype, at_end):
    feeds, forest = Feeds(), tangled_forest(trees, dtype)
    x = placeholder(dtype, (feeds.size(rows), feeds.size(5)))
    feeds[x] = edge_rows(rows).astype(dtype)
    leaves = host(find_leaves, INT64, (x.shape[0], trees), x, forest=forest)
    plan = guarded_target(at_end, 2).plan(list(feeds), [leaves], Compilation())
    assert [(step.op, step.backend) for step in plan.explain()] == [("trees", "cpu")]
    np.testing.assert_array_equal(run_plan(plan, feeds)[0], compute([leaves], feeds)[0], strict=True)


def test_a_row_that_is_too_short_never_reaches_the_kernel():
    feeds = Feeds()
    x = feeds.uniform(2, feeds.size(4))
    leaves = host(find_leaves, INT64, (2, 3), x, forest=tangled_forest(3, x.dtype))
    with pytest.raises(gm.InputError, match="Too few features"):
        run_plan(guarded_target(True).plan(list(feeds), [leaves], Compilation()), feeds)


@pytest.mark.parametrize("targets_of", [lambda tree: [0, 1, 2], lambda tree: [tree % 3]])
def test_a_classifier_with_string_labels_is_one_native_call(targets_of, monkeypatch):
    trees = random_trees("class", targets_of) | {"classlabels_strings": ["a", "b", "c"]}
    model, feeds = ml_node("TreeEnsembleClassifier", [edge_rows(20)], outputs=2, **trees)
    program = gm.compile(load(model), "cpu")
    labels, scores = program.run(feeds).values()
    assert labels.tolist() == ["abc"[best] for best in scores.argmax(1)]
    monkeypatch.delattr(Plan, "run")
    assert program.run({"x0": feeds["x0"][::-1].copy()})["y0"].tolist() == labels.tolist()[::-1]


@pytest.mark.parametrize("index", [-1, 2])
def test_the_index_of_a_label_is_checked(index):
    feeds = Feeds()
    labels = gather(constant(texts("a", "b")), feeds.given(np.full(100, index - 1)) + 1)
    with pytest.raises(gm.InputError, match=f"from 0 to 1, but got {index}"):
        compute([labels], feeds, "cpu")
