"""What a fused kernel computes, in terms that any target can print."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graphmill_engine.core import sizes
from graphmill_engine.core.indexing import GATHER, SCATTER, densify
from graphmill_engine.core.node import DType, Node, Size, as_size


class Index(NamedTuple):
    """`offset + sum(variable * step)`. Variable v >= 0 counts along loop axis v; v < 0 is the value of term ~v."""

    offset: Size = 0
    steps: tuple[tuple[int, Size], ...] = ()

    @classmethod
    def of(cls, variable: int) -> Index:
        return cls(0, ((variable, 1),))

    @classmethod
    def combination(cls, parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
        """The sum of some indices, each times a factor."""
        steps: dict[int, Size] = {}
        for index, factor in parts:
            if index.offset != 0:
                offset = offset + index.offset * factor
            for variable, step in index.steps:
                scaled = factor if step == 1 else step * factor
                steps[variable] = as_size(steps[variable] + scaled if variable in steps else scaled)
        return cls(as_size(offset), tuple((key, steps[key]) for key in sorted(steps) if steps[key] != 0))

    def step(self, variable: int) -> Size:
        return next((step for other, step in self.steps if other == variable), 0)

    def renumbered(self, numbers: dict[int, int]) -> Index:
        """With other names for its variables. One that has no new name is dropped."""
        steps = {numbers[variable]: step for variable, step in self.steps if variable in numbers}
        return Index(self.offset, tuple((variable, steps[variable]) for variable in sorted(steps)))


def row_major(indices: Sequence[Index], shape: Sequence[Size]) -> Index:
    """The position of an element in a contiguous array."""
    parts = []
    stride: Size = 1
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        parts.append((index, stride))
        stride = stride * size
    return Index.combination(parts)


class Access(NamedTuple):
    """The element at `position` of a contiguous buffer; but `fill` unless `0 <= index < size` for each guard."""

    buffer: Node
    position: Index
    guards: tuple[tuple[Index, Size], ...] = ()
    fill: float = 0

    def indices(self) -> Iterator[Index]:
        return iter((self.position, *(index for index, _ in self.guards)))

    def mapped(self, function: Callable[[Index], Index]) -> Access:
        guards = tuple((function(index), size) for index, size in self.guards)
        return Access(self.buffer, function(self.position), guards, self.fill)


class Term(NamedTuple):
    """One value inside a kernel. `operands` are the numbers of earlier terms.

    `op` is the name of an elementwise core op that has no definition, or one of these, with its `detail`:
      load      an Access
      literal   a Python number
      index     an Index, whose value this is
      lookup    a size: the operand, used as an index below that size; outside it, an error is reported and it is 0
      reduce    sum, prod, max or min of the operand over all inner axes
      score     a query times a key, in the kernel of an attention
      anchor    the element of the kernel's anchor
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None

    def indices(self) -> Iterator[Index]:
        return self.detail.indices() if self.op == "load" else iter([self.detail] if self.op == "index" else [])

    def with_indices(self, function: Callable[[Index], Index]) -> Term:
        if self.op == "load":
            return self._replace(detail=self.detail.mapped(function))
        return self._replace(detail=function(self.detail)) if self.op == "index" else self

    def needs(self) -> list[int]:
        """Its operands, and the terms that its indices use."""
        return [*self.operands, *(~variable for index in self.indices() for variable, _ in index.steps if variable < 0)]


class ProductAxes(NamedTuple):
    """A contraction's loop axes, as those of a stack of matrix products."""

    batch: list[int]
    """Those along which the right operand changes too."""
    rows: list[int]
    column: int
    depth: list[int]
    """Those that are summed over."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """For each point of the `outer` axes, stores the last term. The `inner` axes are numbered after the outer ones.

    Without an anchor, reduce terms run over the inner axes. If `store` uses those too, as in a softmax, a value is
    stored for each inner point once the reductions are known.

    With a `contract` anchor, the anchor term is the sum of `operands[0] * operands[1]` over the inner axes, and the
    other terms are its epilogue. `product_axes` sorts the axes. The `attend` anchor is described in `attention`. Any
    other is a target's own op: the outer axes are that node's, and `operands` are whole buffers.

    With `combine` (add, multiply, maximum, minimum, replace), the value is combined into what the buffer holds, and
    several points may hit one element. Kernels that write to one buffer must run in the order given.
    """

    outer: tuple[Size, ...]
    inner: tuple[Size, ...]
    terms: tuple[Term, ...]
    store: Access
    combine: str | None = None
    anchor: Node | None = None
    operands: tuple[Access, ...] = ()
    nodes: tuple[Node, ...] = ()
    """The core nodes that it computes, root first. Their sizes and checks must be evaluated before it runs."""

    @property
    def shape(self) -> tuple[Size, ...]:
        return (*self.outer, *self.inner)

    @property
    def work(self) -> tuple[Size, ...]:
        """Its cost, as a shape. An attention's depth and columns are gone through in turn, not one inside the other."""
        if self.anchor is not None and "work" in self.anchor.attributes:  # Such as the first few of a long sort.
            return tuple(self.anchor["work"])
        return self.shape[:-1] if any(term.op == "score" for term in self.terms) else self.shape

    def product_axes(self) -> ProductAxes:
        column = len(self.outer) - 1
        rows = [axis for axis in range(column) if all(right.position.step(axis) == 0 for right in self.operands[1:])]
        batch = [axis for axis in range(column) if axis not in rows]
        return ProductAxes(batch, rows, column, list(range(len(self.outer), len(self.shape))))

    def anchor_term(self) -> int:
        return next(number for number, term in enumerate(self.terms) if term.op == "anchor")

    def lookup_origin(self) -> str:
        """The user's nodes that a bad index in it may come from."""
        origins = (node.origin for node in self.nodes if node.op in (GATHER, SCATTER, densify) and node.origin)
        return ", ".join(list(dict.fromkeys(origins))[:3])

    def reads(self) -> list[Access]:
        return [*self.operands, *(term.detail for term in self.terms if term.op == "load")]

    def indices(self) -> list[Index]:
        own = [index for access in (self.store, *self.operands) for index in access.indices()]
        return own + [index for term in self.terms for index in term.indices()]

    def atoms(self) -> list[Node]:
        """The run-time sizes of which all its sizes and steps are polynomials (`core.sizes.terms_of`)."""
        used = [*self.shape, *(size for access in self.reads() for _, size in access.guards)]
        used += [term.detail for term in self.terms if term.op == "lookup"]
        used += [size for index in self.indices() for size in (index.offset, *(step for _, step in index.steps))]
        return atoms_of(used)

    def axes_of_terms(self) -> list[frozenset[int]]:
        """For each term, the loop axes along which it varies."""
        outer = frozenset(range(len(self.outer)))
        found: list[frozenset[int]] = []
        for term in self.terms:
            own = [variable for index in term.indices() for variable, _ in index.steps if variable >= 0]
            axes = frozenset(own).union(*(found[need] for need in term.needs()))
            if term.op == "score":
                axes = outer | {len(self.outer)}
            found.append(outer if term.op in ("anchor", "reduce") else axes)
        return found

    def simplified(self) -> Kernel:
        """Without axes of size 1, and with neighbouring axes merged wherever every index allows it."""
        count, indices = len(self.outer), self.indices()
        column = count - 1 if self.anchor is not None else None
        kept: list[tuple[int, Size]] = []
        for axis, size in enumerate(self.shape):
            if size == 1 and axis != column:
                continue
            if kept and axis != column and (kept[-1][0] < count) == (axis < count):
                before, together = kept[-1]
                if all(index.step(before) == as_size(index.step(axis) * size) for index in indices):
                    size = as_size(together * size)
                    kept.pop()
            kept.append((axis, size))
        numbers = {axis: number for number, (axis, _) in enumerate(kept)} | {~n: ~n for n in range(len(self.terms))}
        outer = tuple(size for axis, size in kept if axis < count)
        inner = tuple(size for axis, size in kept if axis >= count)
        return replace(self.with_indices(lambda index: index.renumbered(numbers)), outer=outer, inner=inner)

    def with_indices(self, function: Callable[[Index], Index]) -> Kernel:
        terms = tuple(term.with_indices(function) for term in self.terms)
        operands = tuple(access.mapped(function) for access in self.operands)
        return replace(self, terms=terms, store=self.store.mapped(function), operands=operands)


def atoms_of(polynomials: Iterable[Size]) -> list[Node]:
    nodes = (size for size in polynomials if isinstance(size, Node))
    return list(dict.fromkeys(factor for size in nodes for factors in sizes.terms_of(size) for factor in factors))
