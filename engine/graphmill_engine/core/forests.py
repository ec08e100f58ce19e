"""Decision trees in one normal form, and the reference for finding the leaf that a row reaches in each."""

from dataclasses import dataclass, field

import numpy as np

from graphmill_engine.core.blocks import block_size, blocks
from graphmill_engine.core.node import INT64, Array
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import ModelError

MOST_DEPTH = 4096
"""A walk down one tree cannot be cancelled, so it must be short."""
AT_MOST, ABOVE, MISSING = range(3)
"""The columns of `Forest.children`: for a feature that is at most the threshold, above it, or NaN."""


@dataclass(frozen=True, eq=False)
class Forest:
    """The branches are numbered from 0, and the leaves after them. Making one checks its indices and its depth."""

    roots: Array
    features: Array
    thresholds: Array
    children: Array
    leaves: int
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        if not len(self.roots):
            raise ModelError("Expected at least one tree.")
        for numbers in self.roots, self.children:
            if numbers.min(initial=0) < 0 or numbers.max(initial=0) >= self.branches + self.leaves:
                raise ModelError("A tree refers to a node that it does not have.")
        if self.features.min(initial=0) < 0:
            raise ModelError(f"A tree tests the feature {self.features.min()}, but features count from 0.")
        assert not np.isnan(self.thresholds).any(), "The compiled walk would take that for a missing value."
        object.__setattr__(self, "depth", self._checked_depth())

    @property
    def branches(self) -> int:
        return len(self.features)

    @property
    def width(self) -> int:
        """The features that a row must have."""
        return int(self.features.max(initial=0)) + 1

    def _checked_depth(self) -> int:
        """Peel off the branches that have no parent left, a level at a time. Those of a cycle never come off."""
        parents = np.bincount(self.children.ravel(), minlength=self.branches)[: self.branches]
        level = np.flatnonzero(parents == 0)
        depth = 0
        while level.size and depth < MOST_DEPTH:
            depth += 1
            checkpoint()
            below, counts = np.unique(self.children[level], return_counts=True)
            below, counts = below[below < self.branches], counts[below < self.branches]
            parents[below] -= counts
            level = below[parents[below] == 0]
        if level.size or parents.any():
            raise ModelError(f"A tree has a cycle, or is more than {MOST_DEPTH} levels deep.")
        return depth


def find_leaves(rows: Array, *, forest: Forest) -> Array:
    """For each row and tree, the number of its leaf, counted among the leaves."""
    shape = (len(rows), len(forest.roots))
    reserve(shape[0] * shape[1] * INT64.itemsize, "the leaves of a tree ensemble")
    found = np.empty(shape, INT64)
    for some_rows, some_trees in blocks(shape, block_size()):
        nodes = np.tile(forest.roots[some_trees], (some_rows.stop - some_rows.start, 1))
        while (walking := np.nonzero(nodes < forest.branches))[0].size:
            checkpoint()
            here = nodes[walking]
            values = rows[some_rows][walking[0], forest.features[here]]
            ways = np.where(np.isnan(values), MISSING, values > forest.thresholds[here])
            nodes[walking] = forest.children[here, ways]
        found[some_rows, some_trees] = nodes - forest.branches
    return found
