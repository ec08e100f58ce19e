"""The forms in which a caller may give an input, and binding it to the graph's placeholders.

A value arrives as an array, nested lists, a Sparse, a list of sequences or Sequences. A `Slot` normalises it to rows,
which are an array or a Sparse, or to Sequences of such rows. Everything else works on those.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.indexing import densify
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import INT64, Array, Node, Size, placeholder, show_shape
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.core.sparse import Sparse, as_sparse, join_rows
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.values import as_array, depth_of, is_on_device
from graphmill_engine.runtime.request import Sequences
from graphmill_engine.support.errors import InputError

Bound = dict[Node, Array]


class Form(NamedTuple):
    """The ways of giving an input that need different plans."""

    sparse: bool
    plain: bool
    """A batch of samples, for an input that has a sequence axis."""


DENSE = Form(sparse=False, plain=False)


class SparseParts(NamedTuple):
    """The placeholders for an input that is given sparse, and the dense value in terms of them."""

    rows: Node
    columns: Node
    values: Node
    dense: Node


class Slot:
    """One input of a plan. `subject` names it in messages."""

    def __init__(self, subject: str, tensor: Tensor) -> None:
        self.subject, self.tensor = subject, tensor
        self._node, self._packing = tensor.node, tensor.sequence and tensor.sequence.packing
        self._free = [(axis, size) for axis, size in enumerate(tensor.node.shape) if isinstance(size, Node)]

    @cached_property
    def sparse_parts(self) -> SparseParts:
        node, count = self._node, (sizes.symbol(),)
        parts = placeholder(INT64, count), placeholder(INT64, count), placeholder(node.dtype, count)
        matrix = (sizes.product(node.shape[: self._row_axes]), sizes.product(node.shape[self._row_axes :]))
        return SparseParts(*parts, reshape(densify(*parts, shape=matrix), node.shape))

    @property
    def _row_axes(self) -> int:
        return 1 if self.tensor.batched else max(self._node.rank - 1, 0)

    def normalised(self, value: Any) -> Array | Sequences:
        """Rows of the input's dtype, or Sequences of them. Where there is a sequence axis, rows are a plain batch."""
        if not self._packing:
            # An array of objects may hold anything, so strings are always looked at.
            is_ready = type(value) is np.ndarray and value.dtype == self._node.dtype and not value.dtype.hasobject
            return value if is_ready else self._convert(value)
        rank = self._node.rank
        if isinstance(value, Sequences):
            lengths = as_array(value.lengths, INT64)
            if lengths.ndim != 1:
                raise InputError(f"Expected a list of sequence lengths, but got shape {show_shape(lengths.shape)}.")
            return Sequences(self._convert(value.data), lengths)
        if isinstance(value, list | tuple) and max(map(depth_of, value), default=rank) >= rank:
            parts = [self._convert(part) for part in value] or [self._convert([])]
            return Sequences(self._join(parts), np.array([len(part) for part in parts[: len(value)]], INT64))
        data = self._convert(value)
        if len(data.shape) == rank + 1:
            batch, steps, *sample = data.shape
            return Sequences(data.reshape(batch * steps, *sample), np.full(batch, steps, INT64))
        return data

    def bind(self, value: Any, bound: Bound) -> Form:
        """Add the value, and the sizes that it fixes, to `bound`."""
        try:
            value = self.normalised(value)
            if self._packing:
                return self._bind_sequences(value, bound)
            self._bind_rows(value, bound)
        except InputError as error:
            raise InputError(f"{self.subject}: {error}") from None
        return Form(sparse=True, plain=False) if type(value) is Sparse else DENSE

    def _convert(self, value: Any) -> Array:
        if isinstance(value, Sequences):
            raise InputError("It has no sequence axis, but got sequences.")
        if (sparse := as_sparse(value)) is not None:
            return sparse
        array = as_array(value, self._node.dtype)
        if array.shape == (0,) and self.tensor.batched:  # An empty list cannot show the sample's shape.
            return array.reshape(0, *(size if isinstance(size, int) else 0 for size in self.tensor.sample_shape))
        return array

    def _bind_rows(self, value: Array, bound: Bound) -> None:
        if type(value) is Sparse:
            shape = self._bind_sparse(value, bound)
        else:
            bound[self._node], shape = value, value.shape
        self._check_shape(shape)
        for axis, size in self._free:
            if bound.setdefault(size, shape[axis]) != shape[axis]:
                what = f"axis {axis}" if axis or not self.tensor.batched else "steps" if self._packing else "the batch"
                raise InputError(f"Expected {bound[size]} for {what}, as in the other inputs, but got {shape[axis]}.")

    def _bind_sparse(self, value: Sparse, bound: Bound) -> tuple[int, ...]:
        parts, shape = self.sparse_parts, self._node.shape
        sample = shape[self._row_axes :]
        if len(sample) > 1 and sizes.product(sample) == value.dimension:
            given = (len(value), *sample)
        else:
            given = (value.dimension,) if len(shape) == len(value) == 1 and not self.tensor.batched else value.shape
        bound[parts.rows], bound[parts.columns] = value.rows(), value.indices.astype(INT64, copy=False)
        bound[parts.values] = as_array(value.values, self._node.dtype)
        bound[parts.rows.shape[0]] = len(value.indices)  # type: ignore[index]
        return given  # type: ignore[return-value]

    def _bind_sequences(self, value: Any, bound: Bound) -> Form:
        assert self._packing
        data, lengths = (value.data, np.asarray(value.lengths)) if type(value) is Sequences else (value, None)
        form = Form(sparse=type(data) is Sparse, plain=lengths is None)
        if not form.sparse:
            self._check_shape(data.shape, plain=form.plain)
        if lengths is None:
            lengths = np.ones(len(data), INT64)
        check_lengths(lengths, len(data))
        batch = self._packing.batch
        if isinstance(batch, Node) and bound.setdefault(batch, len(lengths)) != len(lengths):
            raise InputError(f"Expected a batch of {bound[batch]}, as in the other inputs, but got {len(lengths)}.")
        known: Array = bound.setdefault(self._packing.lengths, lengths)
        if known is not lengths and not np.array_equal(known, lengths):
            index = int(np.argmax(known != lengths))
            raise InputError(
                f"It shares its sequence axis with another input, whose sequence {index} has {known[index]} steps; "
                f"this one's has {lengths[index]}."
            )
        self._bind_rows(data, bound)
        return form

    def _join(self, parts: Sequence[Array]) -> Array:
        if all(type(part) is Sparse for part in parts):
            return Sparse.concatenate(parts)
        parts = [np.asarray(part, self._node.dtype) if type(part) is Sparse else part for part in parts]
        for index, part in enumerate(parts):
            if part.shape[1:] != parts[0].shape[1:] or not part.ndim:
                self._check_shape(parts[0].shape)
                self._check_shape(part.shape)
                shapes = show_shape(parts[0].shape[1:]), show_shape(part.shape[1:])
                raise InputError(f"Sequence 0 has samples of shape {shapes[0]}, but sequence {index} has {shapes[1]}.")
        if len({is_on_device(part) for part in parts}) > 1:
            raise InputError("Some sequences are on a GPU and some are not.")
        return join_rows(parts)

    def _check_shape(self, shape: tuple[int, ...], plain: bool = False) -> None:
        if _fits(shape, self._node.shape):
            return
        sample, batched = self.tensor.sample_shape, self.tensor.batched
        sample_text = [str(size) if isinstance(size, int) else "any" for size in sample]
        leading = ["steps"] if self._packing else ["batch"] if batched else []
        each = " for each sequence" if self._packing else ""
        if plain:
            each += f", or [{', '.join(['batch', *sample_text])}] if no op acts along the sequence"
        message = f"Expected shape [{', '.join(leading + sample_text)}]{each}, but got {show_shape(shape)}."
        if len(sample) > 1 and any(_fits(part[::-1], sample) for part in (shape[batched:], shape)):
            message += " That is the reverse: shapes here are row-major, the other way round from CNTK's C# and C++."
        elif batched and sample and _fits(shape[::-1], self._node.shape):
            message += " That is the reverse: the batch comes first, the other way round from CNTK's C# and C++."
        elif batched and _fits(shape, sample):
            message += " That is one sample: wrap it in a batch of one."
        raise InputError(message)


def _fits(shape: Sequence[int], expected: Sequence[Size]) -> bool:
    if len(shape) != len(expected):
        return False
    for axis, wanted in enumerate(expected):  # noqa: SIM110 (every run comes here, and `all` takes twice as long)
        if shape[axis] != wanted and type(wanted) is int:
            return False
    return True


def joined(values: Sequence[Array | Sequences]) -> Array | Sequences:
    """One batch of several normalised ones of the same form."""
    if isinstance(values[0], Sequences):
        return Sequences(join_rows([value.data for value in values]), join_rows([value.lengths for value in values]))
    return join_rows(values)


def outline(value: Any, nested: bool = False) -> tuple[Hashable, int]:
    """A value's form apart from its batch, and its number of elements. The form is None if it is not plain to see."""
    kind = type(value)
    if kind is np.ndarray:
        return (value.dtype, value.ndim, value.shape[1:]), value.size
    if kind is Sparse:
        return (value.dtype, "sparse", value.dimension), value.indices.size + value.starts.size
    if kind is Sequences and not nested:
        form, size = outline(value.data, nested=True)
        return form and ("packed", form), size
    if kind is list and value and not nested:
        forms, counts = zip(*(outline(item, nested=True) for item in value), strict=True)
        if forms[0] is not None and len(set(forms)) == 1:
            return ("list", forms[0]), sum(counts)
    return None, 0
