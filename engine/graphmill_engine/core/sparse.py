"""Sparse values, as they enter a program or leave a reader."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from graphmill_engine.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Sparse:
    """Rows of `dimension` numbers, mostly zeros, in compressed sparse row form.

    Row i holds `values[starts[i]:starts[i + 1]]` at the same slice of `indices`. Repeated indices add up.
    `numpy.asarray` makes it dense.
    """

    indices: NDArray[np.integer[Any]]
    values: NDArray[Any]
    starts: NDArray[np.integer[Any]]
    dimension: int

    def __post_init__(self) -> None:
        for field in "indices", "values", "starts":
            if not isinstance(given := getattr(self, field), np.ndarray):
                try:
                    array = np.asarray(given)
                except ValueError:
                    raise InputError(f"The {field} of a sparse value must be one flat list of numbers.") from None
                # numpy takes an empty list for floats.
                object.__setattr__(self, field, array if array.size or field == "values" else array.astype(np.int64))

    @classmethod
    def one_hot(cls, indices: ArrayLike, dimension: int, *, dtype: DTypeLike = np.float32) -> "Sparse":
        """One row for each index, with a 1 there."""
        flat = np.asarray(indices).ravel()
        if flat.size and flat.dtype.kind not in "iu":
            raise InputError(f"One-hot indices must be integers, but they are {flat.dtype}.")
        return cls(flat.astype(np.int64), np.ones(flat.size, dtype), np.arange(flat.size + 1), dimension)

    @classmethod
    def concatenate(cls, parts: Sequence["Sparse"]) -> "Sparse":
        """The rows of all the parts, in order."""
        if len(parts) == 1:
            return parts[0]
        if len({part.dimension for part in parts}) != 1:
            raise InputError("Sparse values can be joined only if they have the same dimension.")
        for part in parts:
            # Joining would hide these flaws, and move values to other rows.
            ends = part.starts[:1].tolist(), part.starts[-1:].tolist()
            if ends != ([0], [part.indices.size]) or not part.indices.shape == part.values.shape == (part.values.size,):
                part.rows()
        counts = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        indices = np.concatenate([part.indices for part in parts])
        return cls(indices, np.concatenate([part.values for part in parts]), counts.cumsum(), parts[0].dimension)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.dimension

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.starts) - 1

    def rows(self) -> NDArray[np.int64]:
        """The row of each stored value. Raises InputError if the parts do not fit together."""
        indices, starts = self.indices, self.starts
        if indices.dtype.kind not in "iu" or starts.dtype.kind not in "iu":
            raise InputError("The indices and row starts of a sparse value must be integers.")
        if indices.ndim != 1 or indices.shape != self.values.shape:
            raise InputError(
                f"A sparse value needs flat indices and a value for each, but their shapes are {list(indices.shape)} "
                f"and {list(self.values.shape)}."
            )
        counts = np.diff(starts.astype(np.int64).ravel())
        if starts.ndim != 1 or not starts.size or starts[0] != 0 or starts[-1] != indices.size or (counts < 0).any():
            raise InputError("The row starts of a sparse value must rise from 0 to the number of indices.")
        if indices.size and (indices.min() < 0 or indices.max() >= self.dimension):
            wrong = indices[(indices < 0) | (indices >= self.dimension)][0]
            raise InputError(f"Expected sparse indices from 0 to {self.dimension - 1}, but got {wrong}.")
        return np.repeat(np.arange(len(counts)), counts)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        dense = np.zeros(self.shape, dtype or self.dtype)
        np.add.at(dense, (self.rows(), self.indices), self.values)
        return dense


def join_rows(parts: Sequence[Any]) -> Any:
    """The rows of some arrays, or of some sparse values, in order."""
    if len(parts) == 1:
        return parts[0]
    return Sparse.concatenate(parts) if isinstance(parts[0], Sparse) else np.concatenate(parts)


def as_sparse(value: Any) -> Sparse | None:
    if hasattr(value, "tocsr"):  # SciPy's matrices, which CNTK's Python users have.
        matrix = value.tocsr()
        return Sparse(matrix.indices, matrix.data, matrix.indptr, matrix.shape[-1])
    return value if isinstance(value, Sparse) else None
