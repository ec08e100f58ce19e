"""Reductions over a whole data set. They merge without rounding, so no division into batches can change a bit."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from graphmill_engine.core.reductions import identity_of
from graphmill_engine.data.blocks import Array, Column
from graphmill_engine.support.errors import InputError

_HUGE = 2.0**960
_MOST_TERMS = 32
_BAND = 128.0


class _State(Protocol):
    """The reduction of each column of a matrix."""

    def merged(self, later: Self, offset: int) -> Self:
        """`offset` is the position at which the later matrix begins."""

    def value(self) -> Array: ...


def _condense(rest: Array) -> Array:
    """A few rows whose exact sum is that of the given finite rows.

    Adding and subtracting a large power of two rounds each number to a grid coarse enough that their sum is exact.
    What the rounding left over is exact too, and goes round again.
    """
    terms = [np.zeros(rest.shape[1])]
    while (largest := np.abs(rest).max(0, initial=0)).any():
        grid = np.ldexp(1.0, np.frexp(largest)[1] + len(rest).bit_length() + 1)
        rounded = (rest + grid) - grid
        terms.append(rounded.sum(0))
        rest = rest - rounded
    return np.array(terms)


@dataclass
class _Sum:
    terms: Array
    outliers: Array
    """The plain sum of NaNs, infinities, and numbers so near to overflow that they have no grid."""
    count: int

    @classmethod
    def of(cls, matrix: Array) -> "_Sum":
        matrix = matrix.astype(np.float64)
        if (ordinary := np.abs(matrix) < _HUGE).all():
            return cls(_condense(matrix), np.zeros(matrix.shape[1]), len(matrix))
        return cls(_condense(np.where(ordinary, matrix, 0)), np.where(ordinary, 0, matrix).sum(0), len(matrix))

    def merged(self, later: "_Sum", offset: int = 0) -> "_Sum":
        terms = np.concatenate([self.terms, later.terms])
        terms = _condense(terms) if len(terms) > _MOST_TERMS else terms
        return type(self)(terms, self.outliers + later.outliers, self.count + later.count)

    def where(self, keep: Array) -> "_Sum":
        return _Sum(np.where(keep, self.terms, 0), np.where(keep, self.outliers, 0), self.count)

    def value(self) -> Array:
        total: Array = np.array([math.fsum(column) for column in self.terms.T.tolist()]) + self.outliers
        return total


class _Mean(_Sum):
    def value(self) -> Array:
        return super().value() / self.count


class _Norm(_Sum):
    """Of squares."""

    def value(self) -> Array:
        return np.sqrt(super().value())


@dataclass
class _MaskedMean:
    total: _Sum
    counts: Array

    def merged(self, later: "_MaskedMean", offset: int) -> "_MaskedMean":
        return _MaskedMean(self.total.merged(later.total), self.counts + later.counts)

    def value(self) -> Array:
        return self.total.value() / self.counts


@dataclass
class _LogSum:
    """Each number is shifted by the multiple of _BAND nearest to it, and so independently of its neighbours.

    Only the highest two bands are kept: what is lower adds less than e^-128 of the sum.
    """

    band: Array
    upper: _Sum
    lower: _Sum

    @classmethod
    def of(cls, matrix: Array) -> "_LogSum":
        matrix = matrix.astype(np.float64)
        bands = np.where(np.isfinite(matrix), np.rint(matrix / _BAND), -np.inf)
        top, finite = bands.max(0), np.isfinite(matrix)
        powers = np.exp(matrix - np.where(finite, bands, 0) * _BAND)
        upper = (bands == top) | ~finite
        return cls(top, _Sum.of(np.where(upper, powers, 0)), _Sum.of(np.where(~upper & (bands == top - 1), powers, 0)))

    def merged(self, later: "_LogSum", offset: int) -> "_LogSum":
        top = np.maximum(self.band, later.band)
        uppers, lowers = [], []
        for part in self, later:
            same = part.band == top
            uppers.append(_Sum(np.where(same, part.upper.terms, 0), part.upper.outliers, 0))
            lowers.append(part.lower.where(same).merged(part.upper.where(~same & (part.band == top - 1))))
        return _LogSum(top, uppers[0].merged(uppers[1]), lowers[0].merged(lowers[1]))

    def value(self) -> Array:
        total = self.upper.value() + self.lower.value() * math.exp(-_BAND)
        result: Array = np.where(np.isfinite(self.band), self.band, 0) * _BAND + np.log(total)
        return result


@dataclass
class _Product:
    """The exact sum of logarithms, each taken in the widest type, beside the product of the signs."""

    logarithms: _Sum
    sign: Array

    @classmethod
    def of(cls, matrix: Array) -> "_Product":
        wide = np.log2(np.abs(matrix.astype(np.longdouble)))
        high = wide.astype(np.float64)
        low = np.where(np.isfinite(high), wide - high, 0)
        return cls(_Sum.of(np.concatenate([high, low])), np.where(np.signbit(matrix), -1, 1).prod(0))

    def merged(self, later: "_Product", offset: int) -> "_Product":
        return _Product(self.logarithms.merged(later.logarithms), self.sign * later.sign)

    def value(self) -> Array:
        high = self.logarithms.value()
        low = self.logarithms.merged(_Sum.of(-np.where(np.isfinite(high), high, 0)[None])).value()
        product: Array = self.sign * np.exp2(high.astype(np.longdouble) + np.where(np.isfinite(high), low, 0))
        return product


@dataclass
class _Folded:
    """A reduction that never rounds."""

    combine: np.ufunc
    values: Array

    def merged(self, later: "_Folded", offset: int) -> "_Folded":
        return _Folded(self.combine, self.combine(self.values, later.values))

    def value(self) -> Array:
        return self.values


@dataclass
class _Position:
    """Of equals the first wins, and a NaN beats any number, as in numpy."""

    op: str
    values: Array
    positions: Array

    @classmethod
    def of(cls, op: str, matrix: Array, positions: Array) -> "_Position":
        rows = matrix.argmax(0) if op == "Argmax" else matrix.argmin(0)
        columns = np.arange(matrix.shape[1])
        return cls(op, matrix[rows, columns], np.broadcast_to(positions, matrix.shape)[rows, columns])

    def merged(self, later: "_Position", offset: int) -> "_Position":
        positions = np.stack([self.positions, later.positions + offset])
        return _Position.of(self.op, np.stack([self.values, later.values]), positions)

    def value(self) -> Array:
        return self.positions


@dataclass
class _Ranking:
    """The best `k` of each column, for TopK and for a masked Argmax or Argmin. What is left out has the position -1."""

    op: str
    k: int
    values: Array
    positions: Array

    @classmethod
    def of(cls, op: str, k: int, matrix: Array, positions: Array) -> "_Ranking":
        whole = matrix.dtype.kind in "biu"
        numbers: Array = matrix if whole else matrix.astype(np.float64)
        keys = numbers if op == "Argmin" else ~numbers if whole else -numbers
        # A NaN beats any number for Argmax and Argmin, and comes last for TopK.
        later = np.isnan(numbers) != op.startswith("Arg")
        order = np.lexsort((positions, keys, later, positions < 0), axis=0)[:k]
        return cls(op, k, np.take_along_axis(matrix, order, 0), np.take_along_axis(positions, order, 0))

    def moved(self, offset: int) -> "_Ranking":
        return replace(self, positions=np.where(self.positions < 0, -1, self.positions + offset))

    def merged(self, later: "_Ranking", offset: int) -> "_Ranking":
        positions = np.concatenate([self.positions, later.moved(offset).positions])
        return _Ranking.of(self.op, self.k, np.concatenate([self.values, later.values]), positions)

    def value(self) -> Array:
        if len(self.values) < self.k:
            raise InputError(f"Cannot take the top {self.k} of {len(self.values)} samples.")
        return _filled(self.values, self.positions >= 0, "max") if self.op == "TopK" else self.positions


def _filled(matrix: Array, kept: Array, kind: str) -> Array:
    """With what changes no reduction of this kind in the place of the elements that are left out."""
    return np.where(kept, matrix, np.array(identity_of(kind, matrix.dtype), matrix.dtype))


@dataclass
class _WholeTotal:
    """A sum or product of integers, beside the same in floats, which shows whether it has wrapped."""

    wrapped: _Folded
    estimate: _Folded

    def merged(self, later: "_WholeTotal", offset: int) -> "_WholeTotal":
        return _WholeTotal(self.wrapped.merged(later.wrapped, offset), self.estimate.merged(later.estimate, offset))

    def value(self) -> Array:
        total = self.wrapped.value()
        if (np.abs(self.estimate.value() - total) >= 2.0**63).any():
            raise InputError(f"A sum or product over the data set does not fit in {total.dtype}.")
        return total


def _state(op: str, k: int | None, matrix: Array, kept: Array | None, owners: Array, within: int) -> _State:
    """The matrix has `within` rows for each of `owners`, which number the samples or sequences."""
    if k or op in ("Argmax", "Argmin"):
        positions = (owners[:, None] * within + np.arange(within)).reshape(-1, 1)
        if not k and kept is None:
            return _Position.of(op, matrix, positions)
        positions = np.broadcast_to(positions, matrix.shape) if kept is None else np.where(kept, positions, -1)
        return _Ranking.of(op, k or 1, matrix, positions)
    if kept is not None:
        neutral = {"Prod": "prod", "All": "prod", "Max": "max", "LogSum": "max", "Min": "min"}.get(op, "sum")
        matrix = _filled(matrix.astype(np.float64) if op == "LogSum" else matrix, kept, neutral)
        if op == "Mean":
            return _MaskedMean(_Sum.of(matrix), kept.sum(0))
    if op == "L2":
        return _Norm.of(np.square(matrix.astype(np.float64)))
    folds: dict[str, np.ufunc] = {"Max": np.maximum, "Min": np.minimum, "All": np.logical_and, "Any": np.logical_or}
    if matrix.dtype.kind in "biu" and op in ("Sum", "Prod"):
        fold = np.add if op == "Sum" else np.multiply
        return _WholeTotal(_Folded(fold, fold.reduce(matrix)), _Folded(fold, fold.reduce(matrix, dtype=np.float64)))
    if op in folds:
        return _Folded(folds[op], folds[op].reduce(matrix != 0 if op in ("All", "Any") else matrix, axis=0))
    kinds: dict[str, Any] = {"Sum": _Sum, "Mean": _Mean, "LogSum": _LogSum, "Prod": _Product}
    state: _State = kinds[op].of(matrix)
    return state


@dataclass(frozen=True)
class Total:
    """A reduction over all the rows of a data set, and over the sample's axes in `static`.

    With `by_step`, the sequence axis stays: each step is reduced over the sequences that are long enough.
    """

    name: str
    op: str
    static: tuple[int, ...] = ()
    by_step: bool = False
    keep_leading: int = 0
    keep_static: bool = False
    k: int | None = None
    """For the ops "TopK" and "TopK indices", which rank the rows."""

    def of(self, column: Column, mask: Column | None = None) -> "Subtotal":
        rows = np.asarray(column.rows)
        if rows.dtype.kind not in "biufV" or not rows.size:
            raise InputError(f"Reduction {self.name!r}: expected numbers, but got {rows.dtype} of shape {rows.shape}.")
        sample, kept = rows.shape[1:], [axis for axis in range(rows.ndim - 1) if axis not in self.static]
        within = math.prod(sample[axis] for axis in self.static)
        order = (0, *(axis + 1 for axis in (*self.static, *kept)))
        ordered, counted = rows.transpose(order), None if mask is None else self._counted(column, mask).transpose(order)
        if self.k and self.by_step and column.lengths.max() > 1:
            raise InputError(f"Reduction {self.name!r}: TopK cannot work along the batch axis of sequences.")
        groups: list[tuple[Array | slice, Array]]
        if self.by_step:
            owners = [np.flatnonzero(column.lengths > step) for step in range(column.lengths.max())]
            groups = [(column.starts[mine] + step, mine) for step, mine in enumerate(owners)]
        else:
            groups = [(slice(None), np.arange(len(rows)))]
        states = []
        for chosen, mine in groups:
            matrix = ordered[chosen].reshape(len(mine) * within, -1)
            flags = None if counted is None else counted[chosen].reshape(matrix.shape)
            with np.errstate(all="ignore"):
                states.append(_state(self.op, self.k, matrix, flags, mine, within))
        shape = [1 if axis in self.static else size for axis, size in enumerate(sample)]
        shape = shape if self.keep_static else [shape[axis] for axis in kept]
        shape = [self.k, *shape] if self.k else shape
        return Subtotal(self, states, within * len(column.lengths if self.by_step else rows), tuple(shape), rows.dtype)

    def _counted(self, column: Column, mask: Column) -> Array:
        """For each element of the column, whether the mask keeps it."""
        flags, shape = np.asarray(mask.rows) != 0, column.rows.shape
        if not np.array_equal(mask.lengths, column.lengths):
            if (mask.lengths != 1).any():
                raise InputError(f"Reduction {self.name!r}: The mask has other sequence lengths than the value.")
            flags = flags.repeat(column.lengths, 0)
        if flags.ndim > len(shape) or any(
            size not in (1, wanted) for size, wanted in zip(flags.shape, shape, strict=False)
        ):
            raise InputError(
                f"Reduction {self.name!r}: The mask's axes must be the leading axes of the value, but their samples "
                f"have the shapes {list(flags.shape[1:])} and {list(shape[1:])}."
            )
        return np.broadcast_to(flags.reshape(*flags.shape, *[1] * (len(shape) - flags.ndim)), shape)


@dataclass
class Subtotal:
    """A total over some consecutive batches."""

    total: Total
    states: list[_State]
    span: int
    """How many positions they cover, for Argmax and Argmin."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def extend(self, later: "Subtotal") -> None:
        if later.shape != self.shape:
            raise InputError(f"Reduction {self.total.name!r}: the shape changes from {self.shape} to {later.shape}.")
        with np.errstate(all="ignore"):
            for step, state in enumerate(later.states):
                if step < len(self.states):
                    self.states[step] = self.states[step].merged(state, self.span)
                elif isinstance(state, _Position):
                    self.states.append(_Position(state.op, state.values, state.positions + self.span))
                elif isinstance(state, _Ranking):
                    self.states.append(state.moved(self.span))
                else:
                    self.states.append(state)
        self.span += later.span

    def value(self) -> Array:
        """Where every sequence has one step, the sequence axis is dropped, as for a plain batch."""
        steps = (len(self.states),) if len(self.states) > 1 else ()
        with np.errstate(all="ignore"):
            values = np.stack([state.value() for state in self.states])
            if values.dtype.kind == "f":
                values = values.astype(np.float64 if self.dtype.kind in "biu" else self.dtype)
        return values.reshape((1,) * self.total.keep_leading + steps + self.shape)
