"""Python's operators on variables and functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphmill_engine.graph.variables import Variable


def _apply(op: str, *operands: Any) -> Variable:
    # The builder knows CNTK's ops, which are defined on top of this package.
    from graphmill_engine import builder

    return builder.op(op, *operands)


class Arithmetic:
    __array_ufunc__ = None  # So that `array * variable` comes to us.

    def __neg__(self) -> Variable:
        return _apply("Negate", self)

    def __add__(self, other: Any) -> Variable:
        return _apply("Plus", self, other)

    def __radd__(self, other: Any) -> Variable:
        return _apply("Plus", other, self)

    def __sub__(self, other: Any) -> Variable:
        return _apply("Minus", self, other)

    def __rsub__(self, other: Any) -> Variable:
        return _apply("Minus", other, self)

    def __mul__(self, other: Any) -> Variable:
        return _apply("ElementTimes", self, other)

    def __rmul__(self, other: Any) -> Variable:
        return _apply("ElementTimes", other, self)

    def __truediv__(self, other: Any) -> Variable:
        return _apply("ElementDivide", self, other)

    def __rtruediv__(self, other: Any) -> Variable:
        return _apply("ElementDivide", other, self)

    def __matmul__(self, other: Any) -> Variable:
        return _apply("Times", self, other)

    def __rmatmul__(self, other: Any) -> Variable:
        return _apply("Times", other, self)
