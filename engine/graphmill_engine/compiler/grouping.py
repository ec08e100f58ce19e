"""Deciding which nodes are stored in memory, and which are computed inside the kernel that uses them.

One sweep runs from the outputs back. When it reaches a node, every use of it is known: the kernel that wants it,
and at which indices. A view passes its uses on. Anything else joins its user's kernel if that repeats no work, and
is otherwise stored by a kernel of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphmill_engine.compiler.attention import ATTEND, SCORE, computed_inside
from graphmill_engine.compiler.forms import COPY, buffer_of
from graphmill_engine.compiler.kernels import Access, Index, Kernel, Term, row_major
from graphmill_engine.compiler.plan import holds_a_size
from graphmill_engine.compiler.products import CONTRACT
from graphmill_engine.compiler.views import VIEWS, Indices, broadcast_indices, source_indices, window_indices
from graphmill_engine.core.elementwise import expansion
from graphmill_engine.core.generation import WRITE_ROWS
from graphmill_engine.core.indexing import GATHER, SCATTER, densify
from graphmill_engine.core.movement import CONCATENATE, PAD, fold, inverse_order, iota, windows
from graphmill_engine.core.node import INT64, OPS, Node, Op, Size
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.walk import in_order, users_of

_WRITERS = (CONCATENATE, COPY, SCATTER, WRITE_ROWS, densify, fold)
"""Ops that are always stored, by one kernel or several."""
_MOST_NODES = 96
"""Bounds a kernel's size, since compile time grows faster than that."""


def is_fusable(node: Node) -> bool:
    return node.op.elementwise or node.op in (*VIEWS, *_WRITERS, ATTEND, CONTRACT, SCORE, GATHER, REDUCE, iota)


def is_bookkeeping(node: Node) -> bool:
    """Arithmetic on sizes, and checks: the host does these."""
    return all(map(holds_a_size, (node, *node.inputs)))


class _Use(NamedTuple):
    """An element of a node that a kernel wants."""

    group: _Group
    node: Node
    indices: Indices
    guards: tuple[tuple[Index, Size], ...] = ()
    fill: float = 0
    repeats: bool = False
    """Whether one element may be wanted at several points, in a way that the indices do not show."""
    direct: bool = False
    """Whether it must be a plain read of memory."""


@dataclass(eq=False)
class _Group:
    """A kernel in the making."""

    root: Node
    shape: list[Size]
    combine: str | None = None
    position: Index = field(default_factory=Index)
    value: _Use | None = None
    inner: list[int] = field(default_factory=list)
    anchor: Node | None = None
    operands: Sequence[_Use] = ()
    recomputed: Collection[Node] = ()
    """Nodes that it computes even if that repeats work, since they are too large to store."""
    lookups: list[tuple[_Use, Size]] = field(default_factory=list)
    """Index variable ~k is the value of the k-th use, which must lie below the size."""
    members: dict[Node, None] = field(default_factory=dict)
    recipes: dict[_Use, _Use | tuple[Term, Sequence[_Use]]] = field(default_factory=dict)
    """Each use is another one, or a term of some others; users come before what they use."""

    def variables(self, first: int = 0) -> Indices:
        return tuple(Index() if size == 1 else Index.of(axis) for axis, size in enumerate(self.shape))[first:]

    def add_inner(self, shape: Sequence[Size]) -> None:
        self.inner = list(range(len(self.shape), len(self.shape) + len(shape)))
        self.shape += shape

    def unused(self, use: _Use) -> list[int]:
        """The loop axes along which a use stays the same."""
        used = {variable for index in use.indices for variable, _ in index.steps}
        return [axis for axis, size in enumerate(self.shape) if size != 1 and axis not in used]


class Fusion:
    """The kernels that compute some outputs.

    `has_kernel(node)` says whether a node is for a kernel; the others are the target's own business, and their
    operands are stored. `anchors` are the target's own ops, which take an elementwise epilogue unless they are `alone`.
    """

    def __init__(self, outputs: Sequence[Node], has_kernel: Callable[[Node], bool], anchors: Collection[Op]) -> None:
        order = in_order(outputs)
        self._anchors = {ATTEND, CONTRACT, *anchors}
        self._stored = set(outputs)
        self._uses: defaultdict[Node, dict[_Use, None]] = defaultdict(dict)
        self._after_reduce: set[Node] = set()
        """Reductions, and the elementwise work on their results."""
        self._after_anchor: set[Node] = set()
        """Anchors, and their epilogues: the elementwise work that alone uses their results."""
        users = users_of(order)
        for node in order:
            alike = [x for x in node.inputs if x.shape == node.shape] if node.op.elementwise else []
            if node.op is REDUCE or any(x in self._after_reduce for x in alike):
                self._after_reduce.add(node)
            takes_epilogue = node.op in self._anchors and not node.attributes.get("alone")
            if takes_epilogue or any(x in self._after_anchor and len(users[x]) == 1 for x in alike):
                self._after_anchor.add(node)
        groups: dict[Node, list[_Group]] = {}
        for node in reversed(order):
            self._stored.update(node.needs[len(node.inputs) :])
            if has_kernel(node):
                if made := self._place(node):
                    groups[node] = made
            else:
                self._leave(node)
        self.kernels = {node: [_finish(group) for group in groups[node]] for node in order if node in groups}
        """For each node that is stored, the kernels that write it."""

    def _want(self, use: _Use) -> _Use:
        self._uses[use.node][use] = None
        return use

    def _leave(self, node: Node) -> None:
        """No kernel computes it: it is a leaf, an op that is not compiled, or a reshape of a stored node."""
        self._stored.update(node.inputs)
        for use in self._uses.pop(node, ()):
            if node.is_constant and set(node.shape) <= {1} and not use.guards and not use.direct:
                use.group.recipes[use] = _literal(node), ()
            else:
                _load(use)

    def _place(self, node: Node) -> list[_Group]:
        uses = list(self._uses[node])
        if node not in self._stored and all(self._can_join(use, len(uses)) for use in uses):
            for use in self._uses.pop(node):
                self._join(use)
            return []
        if buffer_of(node) is not node:
            self._leave(node)
            return []
        for use in self._uses.pop(node):
            _load(use)
        if node.op in _WRITERS:
            return self._writers(node)
        group = _Group(node, list(node.shape))
        group.position = row_major(group.variables(), node.shape)
        group.value = _Use(group, node, group.variables())
        self._join(group.value)
        return [group]

    def _can_join(self, use: _Use, count: int) -> bool:
        """Whether a node that has `count` uses in all can be computed inside the kernel of this one."""
        node, group = use.node, use.group
        if node in group.recomputed and not use.direct and not use.guards:
            return True
        room = 2 * _MOST_NODES if node.op in VIEWS else _MOST_NODES
        if node.op in _WRITERS or node.attributes.get("alone") or len(group.members) >= room:
            return False
        must_be_read = bool(use.guards) or use.direct
        if node.op in VIEWS:
            if node.op is PAD and must_be_read:
                return False
            return count <= _MOST_NODES and source_indices(node, use.indices) is not None
        if must_be_read:
            return False
        if node.op is iota:
            return True
        return count == 1 and not use.repeats and self._fits_the_loops(use)

    def _fits_the_loops(self, use: _Use) -> bool:
        """Whether the kernel's loops can compute the node without doing any of its work twice."""
        node, group = use.node, use.group
        repeating_axes = group.unused(use)
        is_plain = group.anchor is None and not group.combine
        if node in self._after_anchor:  # An epilogue stays with its anchor, here or in a kernel of their own.
            return is_plain and not group.inner and not repeating_axes and _is_aligned(use)
        if node.op is REDUCE:
            # The axes along which the kernel reuses the result must be the very ones that it reduces, as in a softmax.
            reduced = [node.inputs[0].shape[axis] for axis in node["axes"]]
            if not is_plain or (group.inner and repeating_axes != group.inner):
                return False
            return not repeating_axes or [group.shape[axis] for axis in repeating_axes] == reduced
        if node.op is GATHER and group.anchor is not None:
            return False
        is_computed_once = repeating_axes in ([], group.inner)  # What only the inner loops repeat is hoisted.
        return is_computed_once or node in self._after_reduce or all(size == 1 for size in node.shape)

    def _join(self, use: _Use) -> None:
        """Compute a node inside the kernel that uses it."""
        node, group, indices = use.node, use.group, use.indices
        group.members[node] = None
        if node.op in VIEWS:
            group.recipes[use] = self._want(_through_view(use))
        elif node.op is GATHER:
            (table, chosen), axis = node.inputs, node["axis"]
            after = axis + chosen.rank
            row = self._look_up(_Use(group, chosen, indices[axis:after]), table.shape[axis])
            group.recipes[use] = self._want(_Use(group, table, (*indices[:axis], row, *indices[after:]), repeats=True))
        elif node.op is iota:
            group.recipes[use] = Term("index", INT64, (), indices[0]), ()
        elif node.op is SCORE:
            group.recipes[use] = Term("score", node.dtype), ()
        elif node.op is REDUCE:
            group.inner = group.inner or group.unused(use)
            if not group.inner:
                group.add_inner([node.inputs[0].shape[axis] for axis in node["axes"]])
            along = dict(zip(node["axes"], map(Index.of, group.inner), strict=True))
            source = _Use(group, node.inputs[0], tuple(along.get(axis, index) for axis, index in enumerate(indices)))
            group.recipes[use] = Term("reduce", node.dtype, (), node["kind"]), [self._want(source)]
        elif node.op in self._anchors:
            self._anchor(use)
        else:
            operands = [self._want(_Use(group, x, broadcast_indices(indices, x.shape))) for x in node.inputs]
            group.recipes[use] = Term(node.op.name, node.dtype), operands

    def _look_up(self, use: _Use, size: Size) -> Index:
        use.group.lookups.append((self._want(use), size))
        return Index.of(-len(use.group.lookups))

    def _anchor(self, use: _Use) -> None:
        node, group = use.node, use.group
        group.anchor = node
        group.recipes[use] = Term("anchor", node.dtype), ()
        if node.op is ATTEND:
            return self._attention(use)
        if node.op is not CONTRACT:
            self._stored.update(node.inputs)
            group.operands = [self._want(_Use(group, x, (Index(),) * x.rank, direct=True)) for x in node.inputs]
            return
        left, right = node.inputs
        group.add_inner(left.shape[left.rank - node["depth"] :])
        indices = (*use.indices, *group.variables(group.inner[0]))
        packed = (*indices, Index()) if node["panel"] else indices
        group.operands = [
            self._want(_Use(group, x, broadcast_indices(wanted, x.shape), direct=True))
            for x, wanted in ((left, indices), (right, packed))
        ]

    def _attention(self, use: _Use) -> None:
        node, group = use.node, use.group
        queries, keys, values, scores = node.inputs
        group.add_inner([scores.shape[-1], queries.shape[-1]])
        group.recomputed = computed_inside(node)
        (*batch, query, column), (key, depth) = use.indices, group.variables(group.inner[0])
        group.operands = [
            self._want(_Use(group, x, broadcast_indices((*batch, *matrix), x.shape), direct=True))
            for x, matrix in ((queries, (query, depth)), (keys, (key, depth)), (values, (key, column)))
        ]
        group.recipes[use] = Term("anchor", node.dtype), [self._want(_Use(group, scores, (*batch, query, key)))]

    def _writer(
        self, root: Node, source: Node, place: Callable[[_Group], Indices], combine: str | None = None
    ) -> _Group:
        """A kernel that puts each element of `source` at some indices of `root`."""
        group = _Group(root, list(source.shape), combine, members={root: None})
        group.value = self._want(_Use(group, source, group.variables()))
        group.position = row_major(place(group), root.shape)
        return group

    def _writers(self, node: Node) -> list[_Group]:
        first = node.inputs[0]
        offsets: list[Size] = [0] * node.rank

        def shifted(group: _Group) -> Indices:
            return tuple(Index(by, index.steps) for index, by in zip(group.variables(), offsets, strict=True))

        if node.op is WRITE_ROWS:  # A target that prints it gives it the buffer of its first operand.
            offsets[node["axis"]] = node["start"]
            return [self._writer(node, node.inputs[1], shifted)]
        if node.op is CONCATENATE:
            groups = []
            for part in node.inputs:
                groups.append(self._writer(node, part, shifted))
                offsets[node["axis"]] += part.shape[node["axis"]]
            return groups
        if node.op is COPY:
            return [self._writer(node, first, _Group.variables)]
        if node.op is SCATTER:
            _, chosen, updates = node.inputs
            axis, after = node["axis"], node["axis"] + chosen.rank

            def scattered(group: _Group) -> Indices:
                indices = group.variables()
                row = self._look_up(_Use(group, chosen, indices[axis:after]), node.shape[axis])
                return (*indices[:axis], row, *indices[after:])

            combine = None if node["distinct"] and node["combine"] == "replace" else node["combine"]
            return [self._writer(node, first, _Group.variables), self._writer(node, updates, scattered, combine)]

        if node.op is fold:
            return [_zeros(node), self._folding(node)]

        def place(group: _Group) -> Indices:
            pairs = zip(node.inputs, node.shape, strict=False)
            return tuple(self._look_up(_Use(group, chosen, group.variables()), size) for chosen, size in pairs)

        return [_zeros(node), self._writer(node, node.inputs[-1], place, "add")]

    def _folding(self, node: Node) -> _Group:
        """Its loops go through each window before the axes that follow the windows' own, such as the channels."""
        (source,), split = node.inputs, max(node["axes"], default=-1) + 1
        order = [*range(split), *range(node.rank, source.rank), *range(split, node.rank)]
        group = _Group(node, [source.shape[axis] for axis in order], "add", members={node: None})
        indices = tuple(group.variables()[axis] for axis in inverse_order(order))
        group.value = self._want(_Use(group, source, indices))
        group.position = row_major(window_indices(indices, **node.attributes), node.shape)
        return group


def _literal(constant: Node) -> Term:
    return Term("literal", constant.dtype, (), constant.value.item())


def _zeros(node: Node) -> _Group:
    group = _Group(node, list(node.shape), members={node: None})
    group.position = row_major(group.variables(), node.shape)
    group.value = _Use(group, node, ())
    group.recipes[group.value] = Term("literal", node.dtype, (), 0), ()
    return group


def _load(use: _Use) -> None:
    buffer = use.node
    while buffer_of(buffer) is not buffer:  # A reshape moves nothing, but its checks still come first.
        use.group.members[buffer] = None
        buffer = buffer.inputs[0]
    access = Access(buffer, row_major(use.indices, use.node.shape), use.guards, use.fill)
    use.group.recipes[use] = Term("load", use.node.dtype, (), access), ()


def _through_view(use: _Use) -> _Use:
    view, (source,) = use.node, use.node.inputs
    indices = source_indices(view, use.indices)
    assert indices is not None
    use = use._replace(node=source, indices=indices)
    if view.op is PAD:
        sides = zip(indices, source.shape, view["before"], view["after"], strict=True)
        guards = tuple((index, size) for index, size, before, after in sides if before != 0 or after != 0)
        return use._replace(guards=guards, fill=view["fill"])
    overlaps = view.op is windows and any(size > by for size, by in zip(view["window"], view["strides"], strict=True))
    return use._replace(repeats=True) if overlaps else use


def _is_aligned(use: _Use) -> bool:
    """Whether the kernel's axes are the anchor's own: in any order for a product, but with the column last."""
    node, shape = use.node, use.group.shape
    if node.op not in (ATTEND, CONTRACT) and not node.op.elementwise:
        return tuple(shape) == node.shape and use.indices == use.group.variables()
    own = list(zip(use.group.variables(), shape, strict=True))
    wanted = list(zip(use.indices, node.shape, strict=True))
    return wanted[-1:] == own[-1:] and all(pair[1] == 1 or pair in own for pair in wanted)


class _Numbering:
    """Numbers a group's terms, each after those that it needs."""

    def __init__(self, group: _Group, axes: Sequence[int]) -> None:
        self.terms: dict[Term, int] = {}
        self._group = group
        self._variables = {axis: number for number, axis in enumerate(axes)}
        self._done: dict[_Use, int] = {}

    def index(self, index: Index) -> Index:
        for variable, _ in index.steps:
            if variable not in self._variables:
                use, size = self._group.lookups[~variable]
                lookup = Term("lookup", INT64, (self.term(use),), size)
                self._variables[variable] = ~self.terms.setdefault(lookup, len(self.terms))
        return index.renumbered(self._variables)

    def recipe(self, use: _Use) -> tuple[Term, Sequence[_Use]]:
        found = self._group.recipes[use]
        while isinstance(found, _Use):
            found = self._group.recipes[found]
        return found

    def term(self, use: _Use) -> int:
        # The recursion is bounded by the size of a kernel.
        if use not in self._done:
            term, operands = self.recipe(use)
            self._done[use] = self._add(term.with_indices(self.index), [self.term(x) for x in operands])
        return self._done[use]

    def _add(self, term: Term, operands: Sequence[int]) -> int:
        """The number of a term. One whose op has a definition is replaced by the terms of that."""
        if term.op not in OPS or (definition := OPS[term.op].definition) is None:
            return self.terms.setdefault(term._replace(operands=tuple(operands)), len(self.terms))
        parameters, steps = expansion(definition, term.dtype, len(operands))
        numbers = dict(zip(parameters, operands, strict=True))
        for step in steps:
            inner = _literal(step) if step.is_constant else Term(step.op.name, step.dtype)
            numbers[step] = self._add(inner, [numbers[x] for x in step.inputs])
        return numbers[steps[-1]]


def _finish(group: _Group) -> Kernel:
    assert group.value
    outer = [axis for axis in range(len(group.shape)) if axis not in group.inner]
    numbering = _Numbering(group, outer + group.inner)
    store = Access(group.root, numbering.index(group.position))
    operands = tuple(numbering.recipe(use)[0].detail.mapped(numbering.index) for use in group.operands)
    value = numbering.term(group.value)
    # A group and its uses refer to each other. Left so, they would keep the weights until the collector came by.
    group.value, group.operands, group.lookups, group.recipes = None, (), [], {}
    terms = list(numbering.terms)
    if value != len(terms) - 1:
        terms.append(Term("cast", terms[value].dtype, (value,)))
    outer_shape, inner_shape = (tuple(group.shape[axis] for axis in axes) for axes in (outer, group.inner))
    members = tuple(group.members)
    kernel = Kernel(outer_shape, inner_shape, tuple(terms), store, group.combine, group.anchor, operands, members)
    return kernel.simplified() if group.anchor is None or group.anchor.op is CONTRACT else kernel
