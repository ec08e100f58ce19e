"""Tree ensembles, from ai.onnx.ml. Each row finds its leaves, and ordinary array ops then combine their weights."""

from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import absolute, cast, checked, select
from graphmill_engine.core.forests import Forest, find_leaves
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import reshape, transpose
from graphmill_engine.core.node import FLOAT32, FLOAT64, INT64, Array, Node, constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.formats.onnx.ops.branches import MEMBER, MODES, Branches, as_forest
from graphmill_engine.formats.onnx.ops.features import listed
from graphmill_engine.formats.onnx.ops.scores import TRANSFORMS, as_rows, best_label, both_sides, label_at, transformed
from graphmill_engine.formats.onnx.registry import ML, choose, one_of, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.support.errors import ModelError

Attributes = dict[str, Any]
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order of the numbers that TreeEnsemble has for them."""
_LEAF = -1

per_sequence(find_leaves)


class _Votes(NamedTuple):
    """An array of each: a leaf adds a weight to a target. `trees` are the leaves' own, if the file tells them."""

    leaves: Array
    targets: Array
    weights: Array
    trees: Array | None = None


def _integers(attributes: Attributes, name: str) -> Array:
    return np.array(attributes.get(name, ()), INT64).ravel()


def _floats(attributes: Attributes, name: str) -> Array:
    return np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), FLOAT64).ravel()


def _missing_is_true(attributes: Attributes, count: int) -> Array:
    given = _integers(attributes, "nodes_missing_value_tracks_true")
    return given if given.size else np.zeros(count, INT64)


def _read_nodes(attributes: Attributes, prefix: str, rows: Node) -> tuple[Forest, _Votes]:
    """The older ops list branches and leaves together, and name each by a tree's id and its own."""
    names = attributes.get("nodes_modes", ())
    numbers = {name: number for number, name in enumerate(MODES[:MEMBER])} | {"LEAF": _LEAF}
    for name in set(names):
        choose(numbers, name, "nodes_modes")
    modes = np.array([numbers[name] for name in names], INT64)
    trees, ids = _integers(attributes, "nodes_treeids"), _integers(attributes, "nodes_nodeids")
    if not len(trees) == len(ids) == len(modes) > 0:
        raise ModelError("Expected 'nodes_treeids', 'nodes_nodeids' and 'nodes_modes' to have an entry for each node.")
    is_branch = modes != _LEAF
    own_numbers = np.where(is_branch, is_branch.cumsum() - 1, ~((~is_branch).cumsum() - 1))
    keys = (trees << 32) + ids
    order = np.argsort(keys, kind="stable")

    def find(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        places = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        if (lost := np.flatnonzero(keys[places] != wanted)).size:
            raise ModelError(f"The tree {tree_ids[lost[0]]} has no node {node_ids[lost[0]]}.")
        return own_numbers[places]

    branches = Branches(
        modes[is_branch],
        _integers(attributes, "nodes_featureids")[is_branch],
        _floats(attributes, "nodes_values")[is_branch],
        find(trees[is_branch], _integers(attributes, "nodes_truenodeids")[is_branch]),
        find(trees[is_branch], _integers(attributes, "nodes_falsenodeids")[is_branch]),
        _missing_is_true(attributes, len(modes))[is_branch],
    )
    tree_ids, firsts = np.unique(trees, return_index=True)
    forest = as_forest(branches, (), own_numbers[firsts], int((~is_branch).sum()), rows.dtype)
    voting_trees = _integers(attributes, f"{prefix}_treeids")
    voters = find(voting_trees, _integers(attributes, f"{prefix}_nodeids"))
    targets, weights = _integers(attributes, f"{prefix}_ids"), _floats(attributes, f"{prefix}_weights")
    counted = voters < 0  # Some converters also give weights to branches.
    owners: Array = np.searchsorted(tree_ids, voting_trees)
    return forest, _Votes(~voters[counted], targets[counted], weights[counted], owners[counted])


def _scores(scope: Scope, rows: Node, forest: Forest, votes: _Votes, targets: int, aggregate: str) -> Node:
    """For each row and target, what its leaves' weights come to."""
    one_of(_AGGREGATES, aggregate, "aggregate_function")
    if not 0 <= votes.targets.min(initial=0) <= votes.targets.max(initial=0) < targets:
        raise ModelError(f"Expected the leaves' targets to be from 0 to {targets - 1}.")
    message = f"Expected at least {forest.width} features in each row, but the shape is {{}}."
    rows = checked(rows, checks=sizes.require(sizes.at_least(rows.shape[1], forest.width), message, rows.shape))
    count, trees = rows.shape[0], len(forest.roots)
    leaves = host(find_leaves, INT64, (count, trees), rows, forest=forest)

    def table(height: int, width: int, fill: float) -> Array:
        scope.lowering.limits.check("memory", height * width * rows.dtype.itemsize, "The size in bytes of the leaves")
        return np.full((height, width), fill, rows.dtype)

    def over_trees(weights: Array, kind: str) -> Node:
        found = reduce(gather(constant(weights), leaves, 1), kind, [2])
        return transpose(reshape(found, (targets, count)), (1, 0))

    if aggregate in ("MIN", "MAX"):
        weights = table(targets, forest.leaves, np.inf if aggregate == "MIN" else -np.inf)
        (np.minimum if aggregate == "MIN" else np.maximum).at(weights, (votes.targets, votes.leaves), votes.weights)
        found = over_trees(weights, aggregate.lower())
        return select(absolute(found) < np.inf, found, 0)
    owned = table(trees, targets, 0)
    if votes.trees is not None:
        owned[votes.trees, votes.targets] = 1
    if targets > 1 and owned.sum(1).max() == 1:
        # Boosting gives each tree one target, so a weight for every leaf and target would be mostly zeros.
        weights = np.bincount(votes.leaves, votes.weights, forest.leaves)
        total = gather(constant(weights, rows.dtype), leaves) @ constant(owned)
    else:
        np.add.at(weights := table(targets, forest.leaves, 0), (votes.targets, votes.leaves), votes.weights)
        total = over_trees(weights, "sum")
    return total / trees if aggregate == "AVERAGE" else total


def _with_base(scores: Node, base: Array) -> Node:
    if base.size not in (0, 1, scores.shape[1]):
        raise ModelError(f"Expected {scores.shape[1]} base values, but got {base.size}.")
    return scores + constant(base, scores.dtype) if base.size else scores


@op("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    x: Node, *, scope: Scope, aggregate_function: str, post_transform: str, n_targets: int = 1, **attributes: Any
) -> Node:
    rows = as_rows(x)
    scores = _scores(scope, rows, *_read_nodes(attributes, "target", rows), n_targets, aggregate_function)
    return cast(transformed(_with_base(scores, _floats(attributes, "base_values")), post_transform), FLOAT32)


@op("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(x: Node, *, scope: Scope, post_transform: str, **attributes: Any) -> list[Node]:
    rows, labels, base = as_rows(x), listed(attributes, "classlabels"), _floats(attributes, "base_values")
    forest, votes = _read_nodes(attributes, "class", rows)
    if len(labels) != 2 or len(np.unique(votes.targets)) != 1:
        scores = _with_base(_scores(scope, rows, forest, votes, len(labels), "SUM"), base)
        return [best_label(labels, scores), cast(transformed(scores, post_transform), FLOAT32)]
    # For two classes, converters write only the second's score: a probability, or a margin that may be negative.
    votes = votes._replace(targets=np.zeros_like(votes.targets))
    score = _with_base(_scores(scope, rows, forest, votes, 1, "SUM"), base[:1])
    if post_transform in ("NONE", "PROBIT") and votes.weights.min() >= 0:
        second, scores = score > 0.5, both_sides(score) + constant([1, 0], score.dtype)
    else:
        second, scores = score > 0, both_sides(score)
    return [label_at(labels, second), cast(transformed(scores, post_transform), FLOAT32)]


@op("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Node, *, scope: Scope, aggregate_function: int, post_transform: int, n_targets: int = 1, **attributes: Any
) -> Node:
    def children(side: str) -> Array:
        numbers = _integers(attributes, f"nodes_{side}nodeids")
        if numbers.min(initial=0) < 0:
            raise ModelError("A tree refers to a node that it does not have.")
        return np.where(_integers(attributes, f"nodes_{side}leafs") != 0, ~numbers, numbers)

    rows, modes = as_rows(x), _integers(attributes, "nodes_modes")
    features, splits = _integers(attributes, "nodes_featureids"), _floats(attributes, "nodes_splits")
    missing_is_true = _missing_is_true(attributes, len(modes))
    branches = Branches(modes, features, splits, children("true"), children("false"), missing_is_true)
    # NaN ends each set, though the last may lack it.
    listing = _floats(attributes, "membership_values")
    members = np.split(listing, np.flatnonzero(np.isnan(listing)))[: np.count_nonzero(modes == MEMBER)]
    weights = _floats(attributes, "leaf_weights")
    forest = as_forest(branches, members, _integers(attributes, "tree_roots"), len(weights), rows.dtype)
    votes = _Votes(np.arange(len(weights)), _integers(attributes, "leaf_targetids"), weights)
    aggregate = choose(dict(enumerate(_AGGREGATES)), aggregate_function, "aggregate_function")
    transform = choose(dict(enumerate(TRANSFORMS.values())), post_transform, "post_transform")
    return cast(transform(_scores(scope, rows, forest, votes, n_targets, aggregate)), x.dtype)
