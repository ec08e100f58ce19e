"""Prints a kernel's terms as C, at a point of its loops. Only numbers and names of our own reach the source.

`nests` and `products` print the loops, and so decide which thread is at which point.
"""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphmill_engine.compiler.kernels import Access, Index, Kernel, Term
from graphmill_engine.compiler.plan import holds_a_size
from graphmill_engine.core import sizes
from graphmill_engine.core.node import BFLOAT16, FLOAT16, Node, Size
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, apply_elementwise, literal, loaded, stored


class Point(NamedTuple):
    """A C expression for each of the kernel's loop axes that the code is inside of, and for terms that it has found."""

    kernel: Kernel
    counters: Mapping[int, str]
    found: Mapping[int, str]


class Printer:
    """Collects the lines of one function, and the buffers and numbers that they use."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.buffers: dict[Node, str] = {}
        self.written: set[Node] = set()
        self.scalars: dict[Node, str] = {}
        self.checks: dict[str, str] = {}
        """For each of the user's nodes that may report a bad index, the parameter that numbers its check."""
        self._terms: ChainMap[Hashable, str] = ChainMap()
        self._variables = 0

    def line(self, *lines: str) -> None:
        self.lines += ["  " * len(self._terms.maps) + text for text in lines]

    @contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._terms = self._terms.new_child()
        yield
        self._terms = self._terms.parents
        self.line("}")

    def variable(self, kind: str, start: str) -> str:
        self._variables += 1
        self.line(f"{kind} v{self._variables} = {start};")
        return f"v{self._variables}"

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"(index_t){size}LL" if abs(size) >= 1 << 31 else str(size)
        terms = sorted(sizes.terms_of(size).items(), key=lambda term: (len(term[0]), term[1]))
        products = (" * ".join([f"{factor}LL", *map(self._scalar, nodes)]) for nodes, factor in terms)
        return f"(index_t)({' + '.join(products)})"

    def count(self, kernel: Kernel, axes: Sequence[int]) -> str:
        """The number of points along some axes."""
        return "(" + " * ".join(["(index_t)1", *(self.size(kernel.shape[axis]) for axis in axes)]) + ")"

    def coordinates(self, kernel: Kernel, axes: Sequence[int], flat: str) -> dict[int, str]:
        """The counters of some axes, for a row-major position among their points."""
        counters = {}
        for axis in reversed(axes[1:]):
            size = self.size(kernel.shape[axis])
            counters[axis] = self.variable("const index_t", f"{flat} % {size}")
            flat = self.variable("const index_t", f"{flat} / {size}")
        return counters | dict.fromkeys(axes[:1], flat)

    def position(self, point: Point, index: Index, *, with_offset: bool = True) -> str:
        """An index at the point. Axes that the point is not inside of count as 0."""
        parts = [self.size(index.offset)] if with_offset and index.offset != 0 else []
        for variable, step in index.steps:
            counter = point.counters.get(variable) if variable >= 0 else f"(index_t){self.term(point, ~variable)}"
            if counter is not None:
                parts.append(counter if step == 1 else f"{counter} * {self.size(step)}")
        return "(" + (" + ".join(parts) or "0") + ")"

    def buffer(self, node: Node) -> str:
        return self.buffers.setdefault(node, f"buffer{len(self.buffers)}")

    def _scalar(self, node: Node) -> str:
        return self.scalars.setdefault(node, f"size{len(self.scalars)}")

    def element(self, buffer: Node, position: str) -> str:
        """A size or a condition is on the host, so it is passed by value."""
        if holds_a_size(buffer):
            return f"({C_TYPES[buffer.dtype]}){self._scalar(buffer)}"
        return loaded(f"{self.buffer(buffer)}[{position}]", buffer.dtype)

    def load(self, point: Point, access: Access) -> str:
        element = self.element(access.buffer, self.position(point, access.position))
        if not access.guards:
            return element
        tests = [f"inside({self.position(point, index)}, {self.size(size)})" for index, size in access.guards]
        return f"{' && '.join(tests)} ? {element} : {literal(access.fill, access.buffer.dtype)}"

    def store(self, point: Point) -> None:
        """Store the kernel's last term."""
        access, value = point.kernel.store, self.term(point, len(point.kernel.terms) - 1)
        self.written.add(access.buffer)
        place = f"{self.buffer(access.buffer)}[{self.position(point, access.position)}]"
        self.line(f"{place} = {stored(value, access.buffer.dtype)};")

    def term(self, point: Point, number: int) -> str:
        """The name of a variable that holds a term. It is printed once for each point and scope."""
        if number in point.found:
            return point.found[number]
        key = (point.kernel, number, *point.counters.items())
        if key not in self._terms:
            term = point.kernel.terms[number]
            self._terms[key] = self.variable(f"const {C_TYPES[term.dtype]}", self._expression(point, term))
        return self._terms[key]

    def _expression(self, point: Point, term: Term) -> str:
        if term.op == "literal":
            return literal(term.detail, term.dtype)
        if term.op == "load":
            return self.load(point, term.detail)
        if term.op == "index":
            return self.position(point, term.detail)
        operands = [self.term(point, operand) for operand in term.operands]
        if term.op == "lookup":
            origin = point.kernel.lookup_origin()
            check = self.checks.setdefault(origin, f"check{len(self.checks)}")
            return f"look_up({operands[0]}, {self.size(term.detail)}, errors, {check})"
        found = apply_elementwise(term.op, operands, point.kernel.terms[term.operands[-1]].dtype)
        if term.dtype == FLOAT16 and term.op == "cast":
            source = point.kernel.terms[term.operands[0]].dtype  # By way of a float, a double would round twice.
            return f"from_half(to_half(({'float' if source.itemsize <= 4 else 'double'})({found})))"
        if term.dtype == BFLOAT16 and term.op == "cast":
            return f"from_bfloat(to_bfloat((float)({found})))"
        return f"({C_TYPES[term.dtype]})({found})"
