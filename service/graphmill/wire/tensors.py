"""Tensors in JSON: nested lists, {"dtype", "shape", "data"}, and sparse rows.

Each decoding function takes `what`, such as "Input 'x'", to begin its error messages.
"""

import math
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import graphmill_engine as gm
from graphmill.wire.schemas import whole
from graphmill_engine import hosting
from graphmill_engine.hosting import listing, shown, suggestion

Array = NDArray[Any]

_NATIVE = ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in (*_NATIVE, "float16")}
DTYPES |= {"bfloat16": np.dtype(ml_dtypes.bfloat16), "string": hosting.STRING}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WRITTEN_AS_IS = {DTYPES[name] for name in _NATIVE}
_INT64 = DTYPES["int64"]


def dtype_name(dtype: Any) -> str:
    return _NAMES.get(dtype) or np.dtype(dtype).name


def is_sequence(variable: gm.Variable) -> bool:
    return len(variable.dynamic_axes) > 1


def is_optional(variable: gm.Variable) -> bool:
    """Whether it is an input with a default."""
    return variable.kind == "input" and variable.value is not None


def count_numbers(variable: gm.Variable) -> int:
    """In one sample; 0 if a size is free."""
    return math.prod(size or 0 for size in variable.shape or ())


def main_inputs(graph: gm.Graph) -> list[gm.Variable]:
    """Those that a value with no name could be meant for: the required ones, or if there are none, the optional."""
    return [variable for variable in graph.inputs if not is_optional(variable)] or list(graph.inputs)


def decode_value(value: Any, variable: gm.Variable | None, what: str) -> Any:
    """A value in any of its JSON forms, as the engine takes it. The variable supplies what the JSON leaves out."""
    dtype = np.dtype(variable.dtype) if variable else DTYPES["float64"]
    if isinstance(value, dict):
        return _decode_object(value, variable, dtype, what)
    if variable and type(value) is list and not value:
        return value  # An empty batch, whose shape the engine knows.
    if not (variable and is_sequence(variable) and variable.shape is not None):
        return typed_array(value, dtype, what)
    try:
        array = typed_array(value, dtype, what)
    except hosting.RaggedError:
        return [typed_array(item, dtype, f"{what}, sequence {index}") for index, item in enumerate(value)]
    if array.shape[1:] == (0,):  # Sequences without steps cannot show a sample's shape.
        array = array.reshape(*array.shape, *(size or 0 for size in variable.shape))
    if array.ndim != len(variable.shape) + 2:
        return array
    # The engine would take the array as it is, but only packed can it share a run with sequences of other lengths.
    batch, steps, *sample = array.shape
    return gm.Sequences(array.reshape(batch * steps, *sample), np.full(batch, steps))


def typed_array(data: Any, dtype: np.dtype[Any], what: str) -> Array:
    """Nested lists or an array as `dtype`. Nothing changes on the way, except that floats are rounded."""
    try:
        array: Array = hosting.as_array(data, dtype, from_json=True)
    except gm.InputError as error:
        raise type(error)(f"{what}: {error}") from None
    return array


def shaped(array: Array, shape: Any, what: str) -> Array:
    """Give flat data its declared shape. Nested data must have that shape already."""
    shape = checked_shape(shape, what)
    if array.size != (needed := math.prod(shape)):
        raise gm.InputError(f"{what} has the shape {shape}, which needs {needed} values, but has {array.size}.")
    if array.ndim > 1 and array.size and list(array.shape) != shape:
        raise gm.InputError(f"{what} has the shape {shape}, but its data is nested as {list(array.shape)}.")
    return array.reshape(shape)


def checked_shape(shape: Any, what: str) -> list[int]:
    sizes: list[Any] = [whole(size) for size in shape] if type(shape) is list else [None]
    if not all(type(size) is int and size >= 0 for size in sizes):
        found = shown(shape, from_json=True)
        raise gm.InputError(f"{what} needs a list of sizes, none negative, as its shape, but has {found}.")
    # A zero would hide the other sizes from a comparison with the data.
    if len(sizes) > 64 or (0 in sizes and math.prod(size or 1 for size in sizes) >= 1 << 56):
        raise gm.InputError(f"{what} has the shape {shown(shape, from_json=True)}, which is too large for any array.")
    return sizes


def with_lengths(value: Any, lengths: Any, what: str) -> gm.Sequences:
    """Sequences from their concatenated steps."""
    if isinstance(value, list | gm.Sequences):
        raise gm.InputError(f"{what} is already split into sequences, so it takes no further lengths.")
    counts = _integers(lengths, f"{what}, in its lengths")
    steps = len(value) if value.shape else 0
    if counts.size and counts.min() < 0:
        raise gm.InputError(f"{what} has the negative length {counts.min()}.")
    if (total := sum(counts.tolist())) != steps or not value.shape:
        raise gm.InputError(f"{what} has {steps} steps on axis 0, but its lengths add up to {total}.")
    return gm.Sequences(value, counts)


def sparse_rows(indices: Any, values: Any, starts: Any, variable: gm.Variable | None, what: str) -> gm.Sparse:
    """Rows from flat indices. Without `values` they are ones, and without `starts` there is one in each row."""
    if variable is None or not variable.shape or None in variable.shape:
        raise gm.InputError(f"{what} has no fixed size, so it cannot be given in sparse form.")
    dtype = np.dtype(variable.dtype)
    indices = _integers(indices, f"{what}, in its indices")
    values = np.ones(indices.size, dtype) if values is None else typed_array(values, dtype, f"{what}, in its values")
    starts = np.arange(indices.size + 1) if starts is None else _integers(starts, f"{what}, in its row starts")
    sparse = gm.Sparse(indices, values, starts, count_numbers(variable))
    try:
        sparse.rows()
    except gm.InputError as error:
        raise gm.InputError(f"{what}: {error}") from None
    return sparse


def packed(value: Any) -> tuple[Array, list[int] | None]:
    """One of the engine's results as a single array, with the lengths if it is a batch of sequences."""
    if not isinstance(value, list):
        return np.asarray(value), None
    if isinstance(value, hosting.NoSequences):
        return value.rows, []
    return np.concatenate(value) if len(value) > 1 else np.asarray(value[0]), [len(item) for item in value]


def encode_value(value: Any) -> dict[str, Any]:
    """An array or a batch of sequences, ready for `json_text.dumps`."""
    array, lengths = packed(value)
    tensor = {"dtype": dtype_name(array.dtype), "shape": array.shape, "data": json_data(array)}
    if lengths is not None:
        tensor["lengths"] = lengths
    return tensor


def json_data(array: Array) -> Any:
    """The values in row-major order, ready for `json_text.dumps`."""
    if array.dtype == hosting.STRING:
        return hosting.json_cells(array)
    flat = array.ravel()
    if flat.dtype not in _WRITTEN_AS_IS:
        if flat.dtype.kind == "c":
            raise gm.UnsupportedError("JSON has no complex numbers. Ask for a binary reply.")
        flat = widened(flat)
        flat = flat.astype(np.float32) if flat.dtype == np.float16 else flat
    if flat.dtype.kind != "f" or 0 not in np.isfinite(flat).tobytes():
        return flat
    return hosting.with_names_for_non_finite(flat)


def widened(array: Array) -> Array:
    """The same values in a dtype of numpy's own, which every client can read."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _decode_object(value: dict[str, Any], variable: gm.Variable | None, dtype: np.dtype[Any], what: str) -> Any:
    keys = ("indices", "values", "lengths") if "indices" in value else ("dtype", "shape", "data", "lengths")
    for key in value:
        if key not in keys:
            hint = suggestion(key, {*keys, "indices"})
            raise gm.InputError(f"{what} has the unknown key {key[:80]!r}. Its keys may be {listing(keys)}.{hint}")
    decoded: Any
    if "indices" in value:
        decoded = _decode_sparse(value["indices"], value.get("values"), variable, what)
    elif "data" not in value:
        raise gm.InputError(f"{what} needs 'data', or else 'indices' if it is sparse.")
    else:
        if (name := value.get("dtype")) is not None and name != dtype_name(dtype):
            if type(name) is not str or name not in DTYPES:
                hint = suggestion(str(name), DTYPES)
                raise gm.InputError(f"{what} has the unknown dtype {shown(name)}. Known: {listing(DTYPES, 20)}.{hint}")
            dtype = DTYPES[name]
        decoded = typed_array(value["data"], dtype, what)
        if value.get("shape") is not None:
            decoded = shaped(decoded, value["shape"], what)
    return decoded if value.get("lengths") is None else with_lengths(decoded, value["lengths"], what)


def _decode_sparse(indices: Any, values: Any, variable: gm.Variable | None, what: str) -> gm.Sparse:
    if type(indices) is not list or not (values is None or type(values) is list):
        raise gm.InputError(f"{what} needs lists, with an entry for each row, as its indices and values.")
    rows = [row if type(row) is list else [row] for row in indices]
    counts = [len(row) for row in rows]
    if values is not None:
        value_rows = [row if type(row) is list else [row] for row in values]
        if list in map(type, values) and [len(row) for row in value_rows] != counts:
            raise gm.InputError(f"{what} needs one value for each index, row by row, but the rows differ in length.")
        values = list(chain.from_iterable(value_rows))
    return sparse_rows(list(chain.from_iterable(rows)), values, np.cumsum([0, *counts]), variable, what)


def _integers(data: Any, what: str) -> Array:
    if isinstance(data, np.ndarray) and data.dtype.kind not in "iuf":
        raise gm.InputError(f"{what}: Expected integers, but got {dtype_name(data.dtype)} values.")
    array = typed_array(data, _INT64, what)
    if array.ndim != 1:
        raise gm.InputError(f"{what}: Expected a flat list of integers, but got the shape {list(array.shape)}.")
    return array
