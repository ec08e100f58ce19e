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

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from graphmill_engine.compiler.forms import COPY, checks_of, compiled_op
from graphmill_engine.compiler.views import step_along
from graphmill_engine.core.elementwise import checked, divide, equal, exp, invert, multiply, select, subtract
from graphmill_engine.core.movement import BROADCAST, RESHAPE, TRANSPOSE, broadcast, reshape, swap_last_axes
from graphmill_engine.core.node import FLOAT32, Node, Shape, is_scalar
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.walk import in_order, rewrite, users_of

SCORE = compiled_op("score")
"""`queries @ keys.T`, which exists only inside the kernel of an ATTEND."""
ATTEND = compiled_op("attend")
"""`ATTEND(queries, keys, values, modified scores)`. With no keys, the result is zero.

A row's softmax is undefined if all its scores are -inf, or one is +inf or NaN. Its result is then NaN, or with
`zero_if_undefined`, zero.
"""
_LARGEST_HEAD = 256
_LONGEST_CHAIN = 16
_LARGEST_MASK = 12
"""In nodes, for one that the kernel computes for itself."""


class _Found(NamedTuple):
    """The nodes of one attention, from the first product up to the weights."""

    scores: Node
    modifiers: list[Node]
    """Those between the scores and the softmax, each after its operands."""
    softmax: list[Node]
    after: list[Node]
    """Those between the softmax and the second product, last first."""

    def nodes(self) -> list[Node]:
        return [self.scores, *self.modifiers, *self.softmax, *self.after]


def _reduces_rows(node: Node, kind: str, operand: Node) -> bool:
    return node.op is REDUCE and node.inputs[0] is operand and (node["kind"], node["axes"]) == (kind, (node.rank - 1,))


def _softmax_nodes(weights: Node) -> list[Node] | None:
    """If it is a softmax over the last axis, its nodes. The first of them is its operand's maximum."""
    if weights.op not in (multiply, divide):
        return None
    raised, total = weights.inputs
    nodes = [weights]
    if weights.op is multiply:
        if total.op is not divide or not is_scalar(total.inputs[0], 1):
            return None
        nodes, total = [total, weights], total.inputs[1]
    if raised.op is not exp or (shifted := raised.inputs[0]).op is not subtract:
        return None
    x, top = shifted.inputs
    is_softmax = _reduces_rows(top, "max", x) and _reduces_rows(total, "sum", raised)
    return [top, shifted, raised, total, *nodes] if is_softmax else None


def _is_nan_of(condition: Node, x: Node) -> bool:
    return condition.op is invert and condition.inputs[0].op is equal and condition.inputs[0].inputs == (x, x)


def _moves_only_the_batch(node: Node) -> bool:
    return node.op in (RESHAPE, BROADCAST) and node.shape[-2:] == node.inputs[0].shape[-2:]


def _beneath_weights(weights: Node) -> tuple[Node, list[Node]]:
    """Exporters reshape the softmax, and zero the rows that a mask leaves undefined. This passes over those nodes."""
    passed: list[Node] = []
    while len(passed) < _LONGEST_CHAIN:
        if _moves_only_the_batch(weights):
            passed, weights = [*passed, weights], weights.inputs[0]
        elif weights.op is select and is_scalar(weights.inputs[1], 0) and weights.inputs[2].shape == weights.shape:
            condition, _, kept = weights.inputs
            if _is_nan_of(condition, kept):
                passed, weights = [*passed, weights, condition, condition.inputs[0]], kept
            elif condition.shape[-1:] == (1,):
                passed, weights = [*passed, weights], kept
            else:
                break
        else:
            break
    return weights, passed


def _modified_product(modified: Node) -> tuple[Node, list[Node]] | None:
    """The nearest product that a value follows from element by element, and the nodes on the way from it."""
    near = [modified]
    for node in near:
        if node.op is matmul and not node.fixed:
            following = {node: None}
            for other in in_order([modified], set(near).__contains__):
                if any(operand in following for operand in other.inputs):
                    following[other] = None
            return node, list(following)[1:]
        if len(near) < 4 * _LONGEST_CHAIN and (
            node.op.elementwise or node.op is BROADCAST or _moves_only_the_batch(node)
        ):
            near += [x for x in node.inputs if not x.fixed and (x.shape == node.shape or not node.op.elementwise)]
    return None


def _find(product: Node, users: Mapping[Node, Sequence[Node]]) -> _Found | None:
    weights, after = _beneath_weights(product.inputs[0])
    if not (softmax := _softmax_nodes(weights)) or not (chain := _modified_product(softmax[0].inputs[0])):
        return None
    found = _Found(*chain, softmax, after)
    inside = {*found.nodes()}
    if product.inputs[1] in inside or any(
        user not in inside and user is not product for x in inside for user in users[x]
    ):
        return None
    sizes = found.scores.inputs[0].shape[-1], product.shape[-1]
    fits = all(isinstance(size, int) and size <= _LARGEST_HEAD for size in sizes)
    return found if fits and found.scores.dtype == FLOAT32 and len(found.modifiers) <= _LONGEST_CHAIN else None


def _without_scale(x: Node) -> tuple[Node, list[Node]]:
    """A value without a scalar factor that would take a pass of its own, as on a cache; and that factor, if any."""
    views: list[Node] = []
    source = x
    while source.op in (TRANSPOSE, RESHAPE, BROADCAST) and len(views) < _LONGEST_CHAIN:
        views, source = [*views, source], source.inputs[0]
    if source.op is not multiply:
        return x, []
    unscaled, scale = source.inputs
    if unscaled.shape != source.shape or set(scale.shape) - {1} or unscaled.op.elementwise or unscaled.op is matmul:
        return x, []
    for view in reversed(views):
        unscaled = view.op(unscaled, **view.attributes)
    return unscaled, [reshape(scale, ())]


def _stretched(x: Node, shape: Shape) -> Node:
    """With the rank of `shape`, and along each axis either its size or 1."""
    padded = (1,) * (len(shape) - x.rank) + x.shape
    return broadcast(reshape(x, padded), [1 if own == 1 else size for own, size in zip(padded, shape, strict=True)])


def _shared_heads(x: Node) -> Node | None:
    """If each of its heads is a repeat of one of fewer, the value as (..., groups, repeats, keys, size)."""
    if x.op is not RESHAPE or (repeated := x.inputs[0]).op is not BROADCAST or x.rank < 3:
        return None
    is_merged = repeated.rank == x.rank + 1 and (repeated.shape[:-4], repeated.shape[-2:]) == (
        x.shape[:-3],
        x.shape[-2:],
    )
    return repeated if is_merged and all(isinstance(size, int) for size in repeated.shape[-4:-2]) else None


class _Builder:
    """Makes one ATTEND. All its operands are brought to one batch shape: the finest that the scores take."""

    def __init__(self, found: _Found, product: Node, current: Callable[[Node], Node]) -> None:
        self.found, self.product, self.current = found, current(product), current
        chain = [found.scores, *found.modifiers, found.softmax[-1], *reversed(found.after), product.inputs[0]]
        self.shapes = [current(node).shape for node in chain]
        rank = max(map(len, self.shapes))
        self.first, *_, self.space = [shape for shape in self.shapes if len(shape) == rank] * 2
        self.batch = self.space[:-2]
        keys, self.scales = _without_scale(current(found.scores.inputs[1]))
        self.keys, self.values = swap_last_axes(keys), self.product.inputs[1]
        shared = [_shared_heads(x) for x in (self.keys, self.values)]
        if shared[0] is not None and shared[1] is not None and self.keys.shape[:-2] == self.batch:
            self.batch = shared[0].shape[:-2]

    def is_possible(self) -> bool:
        """The scores may be split into heads and merged again, but only masks and biases need them split."""
        reshapes = [self.current(node) for node in self.found.nodes() if node.op is RESHAPE]
        changes = [node.rank - node.inputs[0].rank for node in reshapes]
        before, after = self.shapes[0], self.shapes[-1]
        expected = [change for change in (len(self.space) - len(before), len(after) - len(self.space)) if change]
        if changes != expected or self.product.shape[:-2] != after[:-2]:
            return False
        inside = {*self.found.nodes()}
        coarse = (node for node in (*self.found.modifiers, *self.found.after) if node.rank < len(self.space))
        return all(x in inside or set(x.shape) <= {1} for node in coarse for x in node.inputs)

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
        if node.op is not matmul or node.loops or not can_print(node) or not (found := _find(original, users)):
            return None
        if any(part in wanted or not can_print(part) for part in found.nodes()):
            return None
        if (builder := _Builder(found, original, current.__getitem__)).is_possible():
            current[original] = builder.build()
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
        return (
            ()
            if node.op is SCORE
            else [x for x in node.inputs if x.shape == attention.inputs[-1].shape or _is_matrix(x)]
        )

    order = in_order(attention.inputs[-1:], is_pointwise, operands)
    inside: set[Node] = set()
    for node in order:
        if node.op is SCORE or any(x in inside for x in node.inputs):
            inside.add(node)
    masks = [node for node in order if node not in inside]
    reads_no_matrix = all(is_pointwise(x) for node in masks for x in operands(node))
    if len(masks) <= _LARGEST_MASK and reads_no_matrix:
        inside.update(node for node in masks if node.op.elementwise and _is_matrix(node))
    return inside
