"""From the seven tests that an ONNX tree can make to the one that a `Forest` has."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.core.forests import Forest
from graphmill_engine.core.node import INT64, Array, DType
from graphmill_engine.support.errors import ModelError

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))


class Branches(NamedTuple):
    """An array of each, by branch. A child is a branch's number, or the complement (~) of a leaf's."""

    modes: Array
    features: Array
    values: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array


def _at_most(values: Array, dtype: DType, strictly: Array | bool) -> Array:
    """The largest number of the dtype that is at most each value, or else strictly below it."""
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
        return np.where((near > values) | ((near == values) & strictly), np.nextafter(near, dtype.type(-np.inf)), near)


def as_forest(branches: Branches, members: Sequence[Array], roots: Array, leaves: int, dtype: DType) -> Forest:
    """`members` has the set of each MEMBER branch. Features of the dtype take the ways that the exact tests give."""
    modes, features, values, if_true, if_false, missing_is_true = branches
    if len({len(array) for array in branches}) > 1 or len(members) != np.count_nonzero(modes == MEMBER):
        raise ModelError("Expected the attributes that describe the nodes to have one entry for each.")
    if modes.max(initial=0) > MEMBER or any(x.max(initial=-1) >= len(modes) for x in (if_true, if_false, roots)):
        raise ModelError("A tree has an unknown mode, or refers to a node that it does not have.")
    strictly: Array = np.isin(modes, (LT, GTE))
    flipped: Array = np.isin(modes, (GTE, GT))
    low: Array = np.where(flipped, if_false, if_true)
    high: Array = np.where(flipped, if_true, if_false)
    low = np.where(strictly & (values == -np.inf), high, low)
    low, high = np.where(np.isnan(values), if_false, low), np.where(np.isnan(values), if_false, high)
    missing = np.where((missing_is_true != 0) | (modes == NEQ), if_true, if_false)
    thresholds = _at_most(np.where(np.isnan(values), 0, values), dtype, strictly)
    children = np.stack([low, high, missing], 1)

    added: list[tuple[int, float, int, int]] = []

    def search(feature: int, bounds: list[float], ends: list[int]) -> int:
        """Add the branches of a binary search, which reaches the end of the first bound that a value is at most."""
        if not bounds:
            return ends[0]
        half = len(bounds) // 2
        below = search(feature, bounds[:half], ends[: half + 1])
        above = search(feature, bounds[half + 1 :], ends[half + 1 :])
        added.append((feature, bounds[half], below, above))
        return len(modes) + len(added) - 1

    sets = iter(members)
    for branch in np.flatnonzero(modes >= EQ).tolist():
        wanted = np.unique(next(sets) if modes[branch] == MEMBER else values[branch])
        wanted = wanted[~np.isnan(wanted)]
        inside, outside = (if_true[branch], if_false[branch])[:: -1 if modes[branch] == NEQ else 1]
        bounds = np.stack([_at_most(wanted, dtype, True), _at_most(wanted, dtype, False)], 1).ravel().tolist()
        ends = [outside, inside] * len(wanted) + [outside]
        skipped = int(bool(len(wanted)) and wanted[0] == -np.inf)  # Nothing is below that.
        # The branch itself is left to divert NaN.
        children[branch, :2] = search(features[branch], bounds[skipped:], ends[skipped:])
    if added:
        more_features, more_thresholds, below, above = map(np.array, zip(*added, strict=True))
        features, thresholds = np.append(features, more_features), np.append(thresholds, more_thresholds)
        children = np.concatenate([children, np.stack([below, above, below], 1)])

    def numbered(nodes: Array) -> Array:
        return np.where(nodes < 0, len(features) + ~nodes, nodes).astype(INT64)

    return Forest(numbered(roots), features, thresholds.astype(dtype), numbered(children), leaves)
