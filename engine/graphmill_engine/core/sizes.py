"""Arithmetic on sizes, and checks on them.

Sums and products of scalar int64 nodes are kept as polynomials in one canonical form. Two sizes that are
equal for that reason are therefore the same node, and `rows * 49 // 7` is `rows * 7`.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphmill_engine.core.node import (
    BOOL,
    INT64,
    OPS,
    PLACEHOLDER,
    Node,
    Op,
    Shape,
    Size,
    Type,
    as_node,
    as_size,
    show_shape,
)
from graphmill_engine.support.bulk import remembered
from graphmill_engine.support.errors import InputError, ShapeError, SizeError

Terms: TypeAlias = dict[tuple[Node, ...], int]
"""A polynomial: the coefficient of each product of factors."""

_MOST_TERMS = _MOST_FACTORS = 12


def _evaluate_polynomial(xp: Any, *factors: Any, terms: tuple[tuple[int, tuple[int, ...]], ...]) -> Any:
    values = [int(factor) for factor in factors]
    total = sum(coefficient * math.prod(values[index] for index in indices) for coefficient, indices in terms)
    if not -(2**63) <= total < 2**63:
        raise InputError(f"A size or index of {total} does not fit in 64 bits.")
    return xp.asarray(total, INT64)


def _expand(*factors: Node, terms: tuple[tuple[int, tuple[int, ...]], ...]) -> Node | None:
    """Keep the form canonical when a factor has been replaced."""
    if all(factor.op is not POLYNOMIAL and not factor.is_constant for factor in factors) and list(factors) == sorted(
        set(factors), key=id
    ):
        return None
    return as_node(total(coefficient * product(factors[index] for index in indices) for coefficient, indices in terms))


POLYNOMIAL = Op("polynomial", lambda *factors, terms: Type(INT64, ()), _evaluate_polynomial, simplify=_expand)

DISTINCT = Op("distinct", lambda size, key: Type(INT64, ()), lambda xp, size, key: size)


@dataclass(frozen=True)
class _Extent:
    """The key of a size that is never negative."""

    subject: object = field(default_factory=object)


def symbol() -> Node:
    """A new size, never negative, that is supplied for each run: an input's dimension, say."""
    return PLACEHOLDER(key=_Extent(), dtype=INT64, shape=())


def is_symbol(size: Node) -> bool:
    return size.op is PLACEHOLDER and isinstance(size["key"], _Extent)


def distinct(size: Size, subject: Node) -> Node:
    """A size equal to `size` (not negative), which can be told apart from it. There is one for each subject."""
    return DISTINCT(as_node(size), key=_Extent(subject))


def is_size(node: Node) -> bool:
    return not node.shape and node.dtype == INT64


def terms_of(size: Size) -> Terms:
    size = as_size(size)
    if isinstance(size, int):
        return {(): size} if size else {}
    if size.op is POLYNOMIAL:
        return {tuple(size.inputs[index] for index in indices): coefficient for coefficient, indices in size["terms"]}
    return {(size,): 1}


def _from_terms(terms: Terms) -> Node | None:
    """The node for a polynomial; None if it is too large to be worth keeping in this form."""
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    if len(terms) > _MOST_TERMS or any(len(key) > _MOST_FACTORS or abs(terms[key]) >= 2**63 for key in terms):
        return None
    factors = sorted({factor for key in terms for factor in key}, key=id)
    if not factors:
        return as_node(terms.get((), 0))
    if terms == {(factors[0],): 1}:
        return factors[0]
    listed = sorted((coefficient, tuple(map(factors.index, key))) for key, coefficient in terms.items())
    return POLYNOMIAL(*factors, terms=listed)


@remembered
def add_sizes(left: Node, right: Node, sign: int = 1) -> Node | None:
    terms = terms_of(left)
    for factors, coefficient in terms_of(right).items():
        terms[factors] = terms.get(factors, 0) + sign * coefficient
    return _from_terms(terms)


@remembered
def multiply_sizes(left: Node, right: Node) -> Node | None:
    terms: Terms = {}
    for left_factors, left_coefficient in terms_of(left).items():
        for right_factors, right_coefficient in terms_of(right).items():
            factors = tuple(sorted(left_factors + right_factors, key=id))
            terms[factors] = terms.get(factors, 0) + left_coefficient * right_coefficient
    return _from_terms(terms)


@remembered
def exact_quotient(dividend: Size, divisor: Size) -> "Size | None":
    """The quotient, if the divisor is a single term that divides every term of the dividend."""
    if as_size(dividend) is as_size(divisor) and isinstance(as_size(divisor), Node):
        return 1
    if len(by := terms_of(divisor)) != 1:
        return None
    ((divisor_factors, divisor_coefficient),) = by.items()
    terms: Terms = {}
    for factors, coefficient in terms_of(dividend).items():
        left = Counter(factors)
        left.subtract(divisor_factors)
        if coefficient % divisor_coefficient or any(count < 0 for count in left.values()):
            return None
        terms[tuple(left.elements())] = coefficient // divisor_coefficient
    quotient = _from_terms(terms)
    return None if quotient is None else as_size(quotient)


def product(sizes: Iterable[Size]) -> Size:
    return _product(*sizes)


@remembered
def _product(*sizes: Size) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return as_size(result)


def known_count(shape: Iterable[Size]) -> int | None:
    """The number of elements, if no size waits for run time."""
    count = 1
    for size in shape:
        if not isinstance(size, int):
            return None
        count *= size
    return count


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return as_size(result)


def never_negative(size: Size, assumed: Container[Node] = (), depth: int = 5) -> bool:
    """Whether its form shows that it is at least 0 on every run, if the sizes in `assumed` are.

    An assumption may choose between equivalent expressions, but must never drop a check: the node that justifies it
    may not be part of a later plan, and native code trusts the checks. So nothing that makes one takes `assumed`.
    """
    if isinstance(size := as_size(size), int):
        return size >= 0
    if size in assumed or isinstance(size.attributes.get("key"), _Extent):
        return True
    if not depth or not is_size(size):
        return False
    parts = (never_negative(operand, assumed, depth - 1) for operand in size.inputs)
    if size.op is POLYNOMIAL:
        return all(coefficient > 0 for coefficient, _ in size["terms"]) and all(parts)
    if size.op.name == "maximum":
        return any(parts)
    return size.op.name in ("minimum", "floor_divide", "remainder") and all(parts)


def known_at_least(left: Size, right: Size, assumed: Container[Node] = ()) -> bool:
    """Whether `left >= right` on every run, as far as their forms show."""
    return never_negative(left - right, assumed)


def larger(left: Size, right: Size, assumed: Container[Node] = ()) -> Size:
    if known_at_least(left, right, assumed):
        return as_size(left)
    return as_size(right if known_at_least(right, left, assumed) else OPS["maximum"](as_node(left), right))


def smaller(left: Size, right: Size, assumed: Container[Node] = ()) -> Size:
    if known_at_least(left, right, assumed):
        return as_size(right)
    return as_size(left if known_at_least(right, left, assumed) else OPS["minimum"](as_node(left), right))


def ceiling_divide(dividend: Size, divisor: Size) -> Size:
    return as_size((dividend + divisor - 1) // divisor)


def _enforce(xp: Any, condition: Any, *, message: str, shown: tuple[Any, ...]) -> Any:
    if not bool(condition.all()):
        raise SizeError(_fill(message, shown))
    return xp.asarray(True)


def _fill(message: str, shown: Sequence[Any]) -> str:
    # Not str.format: a message may hold a user's name, braces and all.
    for item in shown:
        text = show_shape(item) if isinstance(item, tuple) else "?" if isinstance(item, Node) else str(item)
        message = message.replace("{}", text, 1)
    return message


REQUIRE = Op("require", lambda condition, message, shown: Type(BOOL, ()), _enforce)


def require(condition: "Node | bool", message: str, *shown: "Size | Shape") -> tuple[Node, ...]:
    """The checks for a condition: none if it is known to hold, and a ModelError now if it is known not to.

    Each `{}` in the message stands for one of the sizes or shapes that follow it.
    """
    if isinstance(condition, Node) and not condition.is_constant:
        return (REQUIRE(condition, message=message, shown=shown),)
    if condition is not True and not np.all(condition.value if isinstance(condition, Node) else condition):
        raise ShapeError(_fill(message, shown), [item for item in shown if isinstance(item, tuple)])
    return ()


def equal_sizes(left: Size, right: Size) -> "Node | bool":
    left, right = as_size(left), as_size(right)
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    difference = as_size(left - right)
    return difference == 0 if isinstance(difference, int) else OPS["equal"](as_node(left), right)


def at_least(left: Size, right: Size) -> "Node | bool":
    if known_at_least(left, right):
        return True
    difference = as_size(left - right)
    return False if isinstance(difference, int) else difference >= 0


def require_shape(shape: Shape) -> tuple[Node, ...]:
    """The checks that no dimension is negative."""
    message = "The shape {} has a negative dimension."
    return tuple(check for size in shape for check in require(at_least(size, 0), message, shape))


def require_equal(
    left: Sequence[Size], right: Sequence[Size], message: str, *shown: "Size | Shape"
) -> tuple[Node, ...]:
    """The checks that two shapes are the same."""
    require(len(left) == len(right), message, *shown)
    return tuple(check for equal in map(equal_sizes, left, right) for check in require(equal, message, *shown))


def unify(left: Size, right: Size, checks: list[Node], message: str, *shown: "Size | Shape") -> Size:
    """One size for two that must be equal. Adds to `checks` whatever is left for run time."""
    if left is not right:
        checks += require(equal_sizes(left, right), message, *shown)
    return right if isinstance(right, int) else left


def broadcast_shapes(shapes: Sequence[Shape], checks: list[Node]) -> Shape:
    """As in numpy, except that only a dimension known to be 1 stretches."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    message = "The shapes " + " and ".join(["{}"] * len(shapes)) + " do not broadcast together."
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                result[axis] = unify(result[axis], size, checks, message, *shapes)
    return tuple(result)
