"""Attention as one kernel: `softmax(modify(queries @ keys.T)) @ values`, whose matrix of scores is never stored.

It is found by its structure, so exporters' separate ops and the fused ones come to the same. `modify` is any short
chain of elementwise ops: scales, caps, biases and masks. If anything else uses a value on the way, as a request for
an inner node or a gradient does, the ops stay as they are.

A target opts in with `CompiledTarget.attends`. It is then given kernels whose anchor is ATTEND:

- The outer axes are the result's, in the order of the stored value, with the values' column last. `product_axes`
  sorts them: a row is a query, or a head that shares its keys and values with others.
- The inner axes are the key, and the depth over which a query and a key are multiplied.
- The operands are the queries, the keys and the values, all float32. The depth and the columns are known numbers.
- The term `score` is the sum of a query times a key. The anchor term has one operand: that score, modified. The terms
  after the anchor are an epilogue, as for a product.
"""

from collections.abc import Callable, Sequence

from graphmill_engine.compiler.attention_pattern import Pattern, attention_before
from graphmill_engine.compiler.forms import COPY, checks_of, compiled_op
from graphmill_engine.compiler.operands import through_views
from graphmill_engine.compiler.views import step_along
from graphmill_engine.core.elementwise import checked, exp, multiply, select
from graphmill_engine.core.movement import BROADCAST, RESHAPE, TRANSPOSE, broadcast, reshape, swap_last_axes
from graphmill_engine.core.node import FLOAT32, Node, Shape
from graphmill_engine.core.products import matmul
from graphmill_engine.core.walk import in_order, rewrite, users_of

SCORE = compiled_op("score")
"""`queries @ keys.T`, which exists only inside the kernel of an ATTEND."""
ATTEND = compiled_op("attend")
"""`ATTEND(queries, keys, values, modified scores)`. With no keys, the result is zero.

A row's softmax is undefined if all its scores are -inf, or one is +inf or NaN. Its result is then NaN, or with
`zero_if_undefined`, zero.
"""
_LARGEST_HEAD = 256
_LARGEST_MASK = 12
"""In nodes, for one that the kernel computes for itself."""


def _without_scale(x: Node) -> tuple[Node, list[Node]]:
    """A value without a scalar factor that would take a pass of its own, as on a cache; and that factor, if any."""
    views: list[Node] = []
    source = x
    while source.op in (TRANSPOSE, RESHAPE, BROADCAST):
        views.append(source)
        source = source.inputs[0]
    if source.op is not multiply:
        return x, []
    unscaled, scale = source.inputs
    if unscaled.shape != source.shape or set(scale.shape) - {1} or unscaled.op.elementwise or unscaled.op is matmul:
        return x, []
    return through_views(unscaled, views), [reshape(scale, ())]


def _stretched(x: Node, shape: Shape) -> Node:
    """With the rank of `shape`, and along each axis either its size or 1."""
    padded = (1,) * (len(shape) - x.rank) + x.shape
    return broadcast(reshape(x, padded), [1 if own == 1 else size for own, size in zip(padded, shape, strict=True)])


def _grouped_batch(x: Node) -> Shape | None:
    """If its heads are repeats of fewer, its batch with the heads as two axes: the groups, and the repeats."""
    if x.op is not RESHAPE or (repeated := x.inputs[0]).op is not BROADCAST or not 3 <= x.rank == repeated.rank - 1:
        return None
    *batch, groups, repeats, key_count, size = repeated.shape
    is_merged = (
        isinstance(groups, int) and isinstance(repeats, int) and x.shape == (*batch, groups * repeats, key_count, size)
    )
    return repeated.shape[:-2] if is_merged else None


class _Builder:
    """Makes one ATTEND. `current` gives each of the pattern's nodes on its rewritten operands."""

    def __init__(self, found: Pattern, product: Node, current: Callable[[Node], Node]) -> None:
        self.found, self.product, self.current = found, current(product), current
        chain = [found.scores, *found.modifiers, found.softmax[-1], *found.after]
        self.shapes = [current(node).shape for node in chain]
        finest = [shape for shape in self.shapes if len(shape) == max(map(len, self.shapes))]
        self.first, self.space = finest[0], finest[-1]
        """The shape of the scores once they are split into heads, and once they have been stretched too."""
        keys, self.scales = _without_scale(current(found.scores.inputs[1]))
        self.keys, self.values = swap_last_axes(keys), self.product.inputs[1]
        grouped = _grouped_batch(self.keys) if self.keys.shape[:-2] == self.space[:-2] else None
        self.batch = grouped or self.space[:-2]
        """That of all the operands."""

    def _regrouped(self, x: Node, own_batch: Shape, finer_batch: Shape) -> Node:
        if len(own_batch) == len(finer_batch):
            return x
        return reshape(broadcast(x, (*own_batch, *x.shape[-2:])), (*finer_batch, *x.shape[-2:]))

    def _fitted(self, x: Node, matrix: Shape) -> Node:
        x = _stretched(x, (*self.space[:-2], *matrix))
        if len(self.batch) == x.rank - 2:
            return x
        heads = (1, 1) if x.shape[-3] == 1 else self.batch[-2:]
        return reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))

    def _side_operand(self, x: Node) -> Node:
        if set(x.shape) <= {1}:
            return reshape(x, ())
        x = self._fitted(x, self.space[-2:])
        return x if step_along(x, x.rank - 1) in (0, 1) else COPY(x, key=0)

    def build(self) -> Node:
        found, current, (query_count, key_count) = self.found, self.current, self.space[-2:]
        queries, scales = _without_scale(current(found.scores.inputs[0]))
        depth, columns = queries.shape[-1], self.product.shape[-1]
        queries, keys = (self._regrouped(x, self.shapes[0][:-2], self.first[:-2]) for x in (queries, self.keys))
        values = self._regrouped(self.values, self.shapes[-1][:-2], self.space[:-2])
        queries = self._fitted(queries, (query_count, depth))
        keys = self._fitted(reshape(keys, (*keys.shape[:-1], depth)), (key_count, depth))
        values = self._fitted(reshape(values, (*values.shape[:-2], key_count, columns)), (key_count, columns))

        scores = SCORE(queries, keys, dtype=FLOAT32, shape=(*self.batch, query_count, key_count))
        if scales := scales + self.scales:
            scores = scores * (scales[0] * scales[1] if len(scales) == 2 else scales[0])
        made = {found.scores: scores}
        for node in found.modifiers:
            operands = [made[x] if x in made else self._side_operand(current(x)) for x in node.inputs]
            made[node] = scores = node.op(*operands, **node.attributes) if node.op.elementwise else operands[0]

        conditions = [node.inputs[0] for node in found.after if node.op is select]
        row_conditions = [current(condition) for condition in conditions if condition not in found.after]
        checks = [check for node in (*map(current, found.nodes()), self.product) for check in checks_of(node)]
        result = ATTEND(
            checked(queries, checks=list(dict.fromkeys(checks))),
            keys,
            values,
            scores,
            dtype=FLOAT32,
            shape=(*self.batch, query_count, columns),
            label="attention",
            precision=self.product.attributes.get("precision"),
            zero_if_undefined=len(row_conditions) < len(conditions),
        )
        for condition in row_conditions:
            result = select(self._side_operand(condition), 0, result)
        return reshape(result, self.product.shape)


def to_attention(outputs: Sequence[Node], can_print: Callable[[Node], bool]) -> list[Node]:
    order = in_order(outputs)
    if not any(node.op is exp for node in order):
        return list(outputs)
    users = users_of(order)
    wanted = set(outputs)
    current: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        current[original] = node
        if node.op is not matmul or node.dtype != FLOAT32 or node.loops or not can_print(node):
            return None
        if not (found := attention_before(original, users)) or found.scores.dtype != FLOAT32:
            return None
        head_sizes = found.scores.inputs[0].shape[-1], node.shape[-1]
        if not all(isinstance(size, int) and size <= _LARGEST_HEAD for size in head_sizes):
            return None
        if all(part not in wanted and can_print(part) for part in found.nodes()):
            current[original] = _Builder(found, original, current.__getitem__).build()
        return current[original]

    return rewrite(outputs, rule)


def _is_matrix(node: Node) -> bool:
    return node.rank > 1 and 1 not in node.shape[-2:]


def computed_inside(attention: Node) -> set[Node]:
    """The nodes that an ATTEND's kernel computes for each score, however many others use them too.

    They are the modified scores, and the masks that follow cheaply from positions and paddings.
    """

    def is_pointwise(node: Node) -> bool:
        return node.op is SCORE or node.op.elementwise or node.op in (RESHAPE, BROADCAST)

    def operands(node: Node) -> Sequence[Node]:
        large = [x for x in node.inputs if x.shape == modified.shape or _is_matrix(x)]
        return () if node.op is SCORE else large

    modified = attention.inputs[-1]
    order = in_order([modified], is_pointwise, operands)
    inside: set[Node] = set()
    for node in order:
        if node.op is SCORE or any(x in inside for x in node.inputs):
            inside.add(node)
    masks = [node for node in order if node not in inside]
    reads_no_matrix = all(is_pointwise(x) for node in masks for x in operands(node))
    if len(masks) <= _LARGEST_MASK and reads_no_matrix:
        inside.update(node for node in masks if node.op.elementwise and _is_matrix(node))
    return inside
