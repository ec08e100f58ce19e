"""Printing alike kernels once. Most of a model's layers differ only in the buffers that they read and write.

A kernel is printed with stand-ins for its buffers, which tell a type and whether the values are fixed, and nothing
else. Its text therefore suits every kernel that looks the same with stand-ins.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import fields, replace
from operator import attrgetter

from graphmill_engine.compiler.cells import Cell
from graphmill_engine.compiler.forms import compiled_op
from graphmill_engine.compiler.kernels import Access, Index, Kernel, Term
from graphmill_engine.core.node import PLACEHOLDER, DType, Node, Shape, Type, constant
from graphmill_engine.support.bulk import bulk_work, remembered
from graphmill_engine.targets.cpu.frame import Argument, Source

_FIXED_STAND_IN = compiled_op("stand_in")
_TAKE_ANY_NUMBER = ("add", "subtract", "multiply", "divide", "cast")
"""Their code is no quicker for a literal than for a number in memory."""
_MOST_VARIANTS = 2
"""Where more kernels than this differ only in their numbers, as quantised layers do in their scales, they load them."""
_contents = attrgetter(*(field.name for field in fields(Kernel)))

Place = tuple[int, int]
"""The number of a kernel in its cell, and that of a term."""


@remembered
def _stand_in(number: int, fixed: bool, dtype: DType, shape: Shape) -> Node:
    """It is not made by calling its op, which would try to compute a small fixed one."""
    return Node(_FIXED_STAND_IN if fixed else PLACEHOLDER, (), {"key": number}, Type(dtype, shape))


class _Pattern:
    """A cell with stand-ins for its buffers. Cells with equal `form` and `numbers` have the same text."""

    def __init__(self, original: Cell) -> None:
        self.original = original
        self._stand_ins: dict[Node, Node] = {}
        first, *followers = kernels = [self._kernel(kernel) for kernel in original.kernels]
        self.cell = Cell(first, followers)
        self.numbers: dict[Place, str] = {}
        """The literals that could as well be loaded."""
        self.form = tuple(self._form(kernel, number) for number, kernel in enumerate(kernels))

    def for_original(self, source: Source) -> Source:
        """What was printed for a pattern like this one, taking this cell's own buffers."""
        buffers = {Argument("buffer", stand_in): Argument("buffer", node) for node, stand_in in self._stand_ins.items()}
        return replace(source, arguments=[buffers.get(argument, argument) for argument in source.arguments])

    def _kernel(self, kernel: Kernel) -> Kernel:
        if (anchor := kernel.anchor) is not None:
            anchor = anchor.op.make(tuple(map(self._stand_in, anchor.inputs)), anchor.attributes, like=anchor)
        terms = [
            Term("load", term.dtype, term.operands, self._access(term.detail)) if term.op == "load" else term
            for term in kernel.terms
        ]
        store, operands = self._access(kernel.store), tuple(map(self._access, kernel.operands))
        return replace(kernel, terms=tuple(terms), store=store, anchor=anchor, operands=operands, nodes=())

    def _access(self, access: Access) -> Access:
        return access._replace(buffer=self._stand_in(access.buffer))

    def _stand_in(self, node: Node) -> Node:
        if node not in self._stand_ins:
            self._stand_ins[node] = _stand_in(len(self._stand_ins), node.fixed, node.dtype, node.shape)
        return self._stand_ins[node]

    def _form(self, kernel: Kernel, number: int) -> Hashable:
        """Numbers are compared as text, which tells 0 from -0."""
        needed = {operand for term in kernel.terms if term.op not in _TAKE_ANY_NUMBER for operand in term.operands}
        terms = list(kernel.terms)
        for position, term in enumerate(terms):
            if term.op == "literal" and position not in needed:
                self.numbers[number, position], terms[position] = repr(term.detail), Term(term.op, term.dtype)
            elif term.op == "literal":
                terms[position] = Term(term.op, term.dtype, (), repr(term.detail))
        return _contents(replace(kernel, terms=tuple(terms))), *(repr(access.fill) for access in kernel.reads())


def _loading(cell: Cell, places: Collection[Place]) -> Cell:
    """The cell with loads for some of its literals."""

    def load(literal: Term) -> Term:
        return Term("load", literal.dtype, (), Access(constant([literal.detail], literal.dtype), Index()))

    kernels = []
    for number, kernel in enumerate(cell.kernels):
        terms = [load(term) if (number, position) in places else term for position, term in enumerate(kernel.terms)]
        kernels.append(replace(kernel, terms=tuple(terms)))
    return Cell(kernels[0], kernels[1:])


def _places_to_load(family: Sequence[_Pattern]) -> set[Place]:
    if len({tuple(pattern.numbers.values()) for pattern in family}) <= _MOST_VARIANTS:
        return set()
    return {place for pattern in family for place, text in pattern.numbers.items() if text != family[0].numbers[place]}


@bulk_work()
def write_alike_once(cells: Sequence[Cell], write: Callable[[Cell], Source], check: Callable[[], None]) -> list[Source]:
    """Each cell's source. Only the first of those that are alike is given to `write`. `check` may raise."""
    patterns = list(map(_Pattern, cells))
    families: defaultdict[Hashable, list[_Pattern]] = defaultdict(list)
    for pattern in patterns:
        families[pattern.form].append(pattern)
    sources: dict[_Pattern, Source] = {}
    for family in families.values():
        places = _places_to_load(family)
        written: dict[Hashable, Source] = {}
        for member in family:
            check()
            pattern = _Pattern(_loading(member.original, places)) if places else member
            if (key := (pattern.form, *pattern.numbers.values())) not in written:
                written[key] = write(pattern.cell)
            sources[member] = pattern.for_original(written[key])
    return [sources[pattern] for pattern in patterns]
