"""Walking decision trees.

A walk is a chain of loads that each wait for the last, and no processor can predict its turns. So a row goes down
several trees at once, and a turn is arithmetic on an address rather than a jump. A leaf leads to itself, which lets
the walks that have arrived wait for the others.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from graphmill_engine.compiler.forms import compiled_op
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import HOST, RESULT
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.forests import Forest, find_leaves
from graphmill_engine.core.node import INT32, INT64, Array, DType, Node, constant
from graphmill_engine.core.walk import rewrite
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, ceiling_divide
from graphmill_engine.targets.cpu.ir import Integer, Type, Value
from graphmill_engine.targets.cpu.operations import element_of
from graphmill_engine.targets.cpu.processor import Processor

WALK_TREES = compiled_op("walk_trees")
"""From rows, the nodes' records and the roots' offsets, to the leaf of each row in each tree."""

_TREES_AT_ONCE = 8
_ROWS_AT_ONCE = 256
"""These go through one group of trees while its records are in the cache."""
_STEPS_AT_ONCE = 2
_CYCLES_PER_STEP = 3
_OFFSET = Type("i32")


def _record(dtype: DType) -> DType:
    """A node. `children` are the offsets in bytes of their records."""
    return np.dtype([("children", INT32, 3), ("feature", INT32), ("threshold", dtype)])


def _records(forest: Forest, dtype: DType) -> Array:
    records = np.zeros(forest.branches + forest.leaves, _record(dtype))
    branches, leaves = records[: forest.branches], records[forest.branches :]
    branches["children"] = forest.children * records.itemsize
    branches["feature"], branches["threshold"] = forest.features, forest.thresholds
    leaves["children"] = np.arange(forest.branches, len(records))[:, None] * records.itemsize
    return records.view(INT32)


def use_tree_walks(outputs: Sequence[Node]) -> list[Node]:
    """A Forest has checked its children and roots, and the row's width is checked here: no index is left unchecked."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not RESULT or (call := node.inputs[0]).op is not HOST or call["function"] is not find_leaves:
            return None
        (rows,), forest = call.inputs, dict(call["parameters"])["forest"]
        size = _record(rows.dtype).itemsize
        if node.fixed or 0 in rows.shape or max((forest.branches + forest.leaves) * size, forest.width) >= 2**31:
            return None
        rows = checked(rows, checks=sizes.require(sizes.at_least(rows.shape[1], forest.width), "Too few features."))
        roots = np.pad(forest.roots * size, (0, -len(forest.roots) % _TREES_AT_ONCE), "edge")
        operands = rows, constant(_records(forest, rows.dtype)), constant(roots, INT64)
        layout = {"source": rows.shape, "first_leaf": forest.branches * size, "work": (*node.shape, forest.depth + 1)}
        return WALK_TREES(*operands, dtype=INT64, shape=node.shape, alone=True, label="trees", **layout)

    return rewrite(outputs, rule)


def write_tree_walks(kernel: Kernel, processor: Processor) -> Source:
    function, anchor = KernelFunction(), kernel.anchor
    assert anchor is not None and len(kernel.terms) == 1
    dtype, trees, first_leaf = anchor.inputs[0].dtype, anchor["work"][1], anchor["first_leaf"]
    number, record = Type(element_of(dtype)), _record(dtype)
    count, width = (function.size(size) for size in anchor["source"])
    rows, records, roots = (function.buffer(operand.buffer) for operand in kernel.operands)
    result, groups = function.buffer(kernel.store.buffer), -(-trees // _TREES_AT_ONCE)
    assert record.fields is not None
    feature_at, threshold_at = record.fields["feature"][1], record.fields["threshold"][1]

    def step(row: Value, offset: Value) -> Value:
        node = records + offset
        feature = function.load(_OFFSET, node + feature_at).convert("zext", "i64")
        value = function.load(number, row + feature * dtype.itemsize)
        threshold = function.load(number, node + threshold_at)
        # NaN is unordered, so it counts twice, and that is the column of the third child.
        above, missing = (value.compare(test, threshold).convert("zext", "i64") for test in ("ugt", "uno"))
        return function.load(_OFFSET, node + (above + missing) * INT32.itemsize).convert("zext", "i64")

    def walk(index: Integer, first_tree: Value) -> None:
        row = rows + index * (width * dtype.itemsize)

        def descend(*offsets: Value) -> tuple[Value, Sequence[Value]]:
            for _ in range(_STEPS_AT_ONCE):
                offsets = tuple(step(row, offset) for offset in offsets)
            return function.word(reduce(function.least, offsets)) < first_leaf, offsets  # type: ignore[arg-type]

        ends = function.repeat(descend, [function.field(roots, first_tree + tree) for tree in range(_TREES_AT_ONCE)])
        for tree, end in enumerate(ends):
            # The last group is filled up with copies of the last tree, which store the same leaf again.
            column = function.least(first_tree + tree, trees - 1)
            function.set_field(result, index * trees + column, (end - first_leaf) // record.itemsize)

    def unit(position: Value) -> None:
        start, first_tree = position // groups * _ROWS_AT_ONCE, position % groups * _TREES_AT_ONCE
        function.return_if(function.is_cancelled())
        function.loop(start, function.least(start + _ROWS_AT_ONCE, count), 1, lambda index: walk(index, first_tree))

    units, cycles = (
        ceiling_divide(count, _ROWS_AT_ONCE) * groups,
        count * (trees * anchor["work"][2] * _CYCLES_PER_STEP),
    )
    function.loop(*function.share(units, cycles), 1, unit)
    return function.source()
