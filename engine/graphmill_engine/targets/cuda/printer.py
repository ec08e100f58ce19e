"""Prints C for one element of a node. Views become index arithmetic, so a chain of them costs no memory.

Only numbers and names of our own reach the source.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from graphmill_engine.core.node import Node, Shape, Size
from graphmill_engine.core.sizes import is_size
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, HALF, apply_elementwise, has_elementwise, literal, loaded

Index = tuple[str, ...]
"""A C expression for each axis."""

_MOST_LINES = 6000
_MOST_DEPTH = 100


class UnfusableError(Exception):
    """These nodes do not make one kernel."""


def can_print(node: Node) -> bool:
    if node.op.elementwise:
        return has_elementwise(node.op.name, node.inputs[-1].dtype)
    return node.op.name in _RULES


class Printer:
    """Writes statements that compute the nodes `inside`. Any other node becomes a parameter of the kernel."""

    def __init__(self, inside: Collection[Node]) -> None:
        self.inside = inside
        self.lines: list[str] = []
        self.arrays: dict[Node, str] = {}
        self.scalars: dict[Node, str] = {}
        self.checks: dict[str, str] = {}
        """For each of the user's nodes that may report a bad index, the parameter that numbers its check."""
        self.reduced: dict[Node, tuple[Index, str]] = {}
        """The reductions done so far, each for one index only."""
        self.team_depth: int | None = None
        """The depth of the scope, if any, that a team of threads runs in step and can share a product's sum in."""
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._names = self._calls = self._sums = 0

    @property
    def depth(self) -> int:
        return len(self._known.maps)

    def line(self, text: str) -> None:
        if len(self.lines) > _MOST_LINES:
            raise UnfusableError
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line("}")

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def variable(self, kind: str, start: str) -> str:
        name = self.name("v")
        self.line(f"{kind} {name} = {start};")
        return name

    def size(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else f"(index_t){self._scalar(size)}"

    def count(self, shape: Shape) -> str:
        return " * ".join(["(index_t)1", *(self.size(size) for size in shape if size != 1)])

    def _scalar(self, node: Node) -> str:
        return self.scalars.setdefault(node, f"size{len(self.scalars)}")

    def position(self, *terms: tuple[str, Size]) -> str:
        """A name for the sum of some positions, each times a factor."""
        parts = [
            term if factor == 1 else f"{term} * {self.size(factor)}"
            for term, factor in terms
            if term != "0" and factor != 0
        ]
        return self._named(" + ".join(parts) or "0")

    def _named(self, expression: str) -> str:
        if expression.isalnum():
            return expression
        if expression not in self._known:
            self._known[expression] = self.variable("const index_t", expression)
        return self._known[expression]  # type: ignore[no-any-return]

    def unflatten(self, flat: str, shape: Shape) -> Index:
        """The index of a row-major position, which must lie inside the shape."""
        sizes = [size for size in shape if size != 1]
        parts, rest = [], flat
        for size in reversed(sizes[1:]):
            divisor = self.size(size) if size != 0 else "1"
            parts.append(self._named(f"{rest} % {divisor}"))
            rest = self._named(f"{rest} / {divisor}")
        parts = [rest, *reversed(parts)][: len(sizes)]
        # Most indices are only flattened again. Remembering their source lets the compiler drop the divisions.
        self._known[tuple(zip(parts, sizes, strict=True))] = flat
        remaining = iter(parts)
        return tuple("0" if size == 1 else next(remaining) for size in shape)

    def flatten(self, index: Index, shape: Shape) -> str:
        axes = tuple((place, size) for place, size in zip(index, shape, strict=True) if size != 1)
        flat = "0"
        while axes:
            run = next((axes[:end] for end in range(len(axes), 1, -1) if axes[:end] in self._known), axes[:1])
            place = self._known[run] if len(run) > 1 else run[0][0]
            if flat != "0":
                place = self._named(" * ".join([flat, *(self.size(size) for _, size in run)]) + f" + {place}")
            flat, axes = place, axes[len(run) :]
        return flat

    def value(self, node: Node, index: Index) -> str:
        """An expression for one element. The index may have more axes than the node, which then broadcasts."""
        own = index[len(index) - node.rank :]
        index = tuple("0" if size == 1 else place for place, size in zip(own, node.shape, strict=True))
        if node.is_constant and node.value.size == 1:
            return literal(node.value.reshape(()), node.dtype)
        if node not in self.inside and is_size(node):
            return self._scalar(node)
        if (node, index) not in self._known:
            self._calls += 1
            if self._calls > _MOST_DEPTH:
                raise UnfusableError
            found = self._compute(node, index)
            self._calls -= 1
            self._known[node, index] = (
                found if found.isalnum() else self.variable(f"const {C_TYPES[node.dtype]}", found)
            )
        return self._known[node, index]  # type: ignore[no-any-return]

    def _compute(self, node: Node, index: Index) -> str:
        if node not in self.inside:
            array = self.arrays.setdefault(node, f"input{len(self.arrays)}")
            return loaded(f"{array}[{self.flatten(index, node.shape)}]", node.dtype)
        if not node.op.elementwise:
            return _RULES[node.op.name](self, node, index)
        operands = [self.value(operand, index) for operand in node.inputs]
        found = apply_elementwise(node.op.name, operands, node.inputs[-1].dtype)
        if node.dtype == HALF:
            return f"from_half(to_half(({'double' if node.op.name == 'cast' else 'float'})({found})))"
        return f"({C_TYPES[node.dtype]})({found})"

    @contextmanager
    def summing(self) -> Iterator[None]:
        """A loop that computes one element. One inside another would repeat work without bound."""
        if self._sums:
            raise UnfusableError
        self._sums += 1
        yield
        self._sums -= 1


def _with(index: Index, axis: int, *places: str) -> Index:
    return (*index[:axis], *places, *index[axis + 1 :])


def _reshape(printer: Printer, node: Node, index: Index) -> str:
    (x,) = node.inputs
    if [size for size in x.shape if size != 1] == [size for size in node.shape if size != 1]:
        places = iter(place for place, size in zip(index, node.shape, strict=True) if size != 1)
        return printer.value(x, tuple("0" if size == 1 else next(places) for size in x.shape))
    return printer.value(x, printer.unflatten(printer.flatten(index, node.shape), x.shape))


def _transpose(printer: Printer, node: Node, index: Index) -> str:
    return printer.value(node.inputs[0], tuple(index[node["order"].index(axis)] for axis in range(node.rank)))


def _broadcast(printer: Printer, node: Node, index: Index) -> str:
    (x,) = node.inputs
    extra = node.rank - x.rank
    places = [
        place
        if isinstance(size, int) or size is whole
        else printer.position((f"({printer.size(size)} > 1) * {place}", 1))
        for place, size, whole in zip(index[extra:], x.shape, node.shape[extra:], strict=True)
    ]
    return printer.value(x, tuple(places))


def _slice(printer: Printer, node: Node, index: Index) -> str:
    geometry = zip(index, node["starts"], node["steps"], strict=True)
    places = [printer.position((place, step), (printer.size(start), 1)) for place, start, step in geometry]
    return printer.value(node.inputs[0], tuple(places))


def _windows(printer: Printer, node: Node, index: Index) -> str:
    (x,) = node.inputs
    places = list(index[: x.rank])
    for axis, tap, stride, dilation in zip(
        node["axes"], index[x.rank :], node["strides"], node["dilations"], strict=True
    ):
        places[axis] = printer.position((places[axis], stride), (tap, dilation))
    return printer.value(x, tuple(places))


def _pad(printer: Printer, node: Node, index: Index) -> str:
    (x,) = node.inputs
    places, tests = list(index), []
    for axis, (size, before, after) in enumerate(zip(x.shape, node["before"], node["after"], strict=True)):
        if (before, after) != (0, 0):
            places[axis] = printer.position((index[axis], 1), (printer.size(before), -1))
            tests.append(f"{places[axis]} >= 0 && {places[axis]} < {printer.size(size)}")
    result = printer.variable(C_TYPES[node.dtype], literal(node["fill"], node.dtype))
    with printer.scope(f"if ({' && '.join(tests)})"):
        printer.line(f"{result} = {printer.value(x, tuple(places))};")
    return result


def _concatenate(printer: Printer, node: Node, index: Index) -> str:
    axis = node["axis"]
    result, place = printer.variable(C_TYPES[node.dtype], "0"), index[axis]
    for part in node.inputs:
        size = printer.size(part.shape[axis])
        with printer.scope(f"if ({place} >= 0 && {place} < {size})"):
            printer.line(f"{result} = {printer.value(part, _with(index, axis, place))};")
        place = printer.position((place, 1), (size, -1))
    return result


def _gather(printer: Printer, node: Node, index: Index) -> str:
    (x, indices), axis = node.inputs, node["axis"]
    chosen, size = printer.value(indices, index[axis : axis + indices.rank]), printer.size(x.shape[axis])
    result = printer.variable(C_TYPES[node.dtype], "0")
    with printer.scope(f"if ({chosen} >= 0 && {chosen} < {size})"):
        place = printer.position((f"(index_t){chosen}", 1))
        printer.line(f"{result} = {printer.value(x, (*index[:axis], place, *index[axis + indices.rank :]))};")
    check = printer.checks.setdefault(node.origin, f"check{len(printer.checks)}")
    printer.line(f"else report(errors, {check}, {chosen}, {size});")
    return result


def _sum_of(
    printer: Printer, node: Node, shape: Shape, term: Callable[[str, Index], None], shared: bool = False
) -> str:
    """A sum over the indices of `shape`. `term(total, index)` prints the statement that adds one term."""
    kind = C_TYPES[node.dtype] if node.dtype.kind == "f" else "bits64"
    shared = shared and printer.depth == printer.team_depth
    total, step = printer.variable(kind, "0"), printer.name("k")
    start, stride = ("member", "team") if shared else ("0", "1")
    with printer.summing():
        printer.line("#pragma unroll 4")
        with printer.scope(f"for (index_t {step} = {start}; {step} < {printer.count(shape)}; {step} += {stride})"):
            term(total, printer.unflatten(step, shape))
    found = f"combine<Sum>({total}, member, team, THREADS / team)" if shared else total
    return f"from_half(to_half({found}))" if node.dtype == HALF else f"({C_TYPES[node.dtype]}){found}"


def _add_product(printer: Printer, node: Node, total: str, left: str, right: str) -> None:
    if node.dtype.kind == "f":
        printer.line(f"{total} = fma({left}, {right}, {total});")
    else:
        printer.line(f"{total} += {apply_elementwise('multiply', (left, right), node.dtype)};")


def _fold(printer: Printer, node: Node, index: Index) -> str:
    """Each element collects from the windows that cover it, so no two threads write to one place."""
    (x,) = node.inputs

    def term(total: str, taps: Index) -> None:
        places, tests = list(index), []
        for axis, tap, stride, dilation in zip(node["axes"], taps, node["strides"], node["dilations"], strict=True):
            start = printer.position((index[axis], 1), (tap, -dilation))
            places[axis] = printer.position((f"{start} / {stride}", 1))
            tests.append(f"{start} >= 0 && {start} % {stride} == 0 && {places[axis]} < {printer.size(x.shape[axis])}")
        with printer.scope(f"if ({' && '.join(tests) or 'true'})"):
            printer.line(f"{total} += {printer.value(x, (*places, *taps))};")

    return _sum_of(printer, node, node["window"], term)


def _product(printer: Printer, node: Node, index: Index) -> str:
    left, right = node.inputs
    flips = node.attributes.get("transposed", (False, False))

    def term(total: str, inner: Index) -> None:
        corners = (index[-2], *inner), (*inner, index[-1])
        factors = [
            printer.value(x, (*index[:-2], *corner[:: -1 if flip else 1]))
            for x, corner, flip in zip((left, right), corners, flips, strict=True)
        ]
        _add_product(printer, node, total, *factors)

    return _sum_of(printer, node, (right.shape[-1 if flips[1] else -2],), term, shared=True)


def _convolution(printer: Printer, node: Node, index: Index) -> str:
    """The direct form, for what the tiled kernel does not suit: depthwise convolution above all."""
    x, weights = node.inputs
    depth, features = weights.shape[-2:]
    group = printer.position((f"{index[-1]} / {features // node['groups'] or 1}", 1))

    def term(total: str, tap: Index) -> None:
        geometry = zip(index[1:-1], tap[:-1], node["strides"], node["dilations"], strict=True)
        places = [printer.position((place, stride), (offset, dilation)) for place, offset, stride, dilation in geometry]
        pixel = printer.value(x, (index[0], *places, printer.position((group, depth), (tap[-1], 1))))
        _add_product(printer, node, total, pixel, printer.value(weights, (*tap, index[-1])))

    return _sum_of(printer, node, weights.shape[:-1], term)


def _reduced(printer: Printer, node: Node, index: Index) -> str:
    known, name = printer.reduced.get(node, (None, ""))
    if index != known:  # Another thread has that row.
        raise UnfusableError
    return name


_RULES: dict[str, Callable[[Printer, Node, Index], str]] = {
    "iota": lambda printer, node, index: f"(long long){index[0]}",
    "checked": lambda printer, node, index: printer.value(node.inputs[0], index),
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "windows": _windows,
    "pad": _pad,
    "concatenate": _concatenate,
    "gather": _gather,
    "fold": _fold,
    "matmul": _product,
    "blas_product": _product,
    "convolution": _convolution,
    "reduce": _reduced,
    "argreduce": _reduced,
}
