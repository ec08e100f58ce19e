"""The values of parameters and constants: lists, binary data and initialisers."""

import base64
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.core.node import show_shape
from graphmill_engine.core.values import as_array, shown
from graphmill_engine.formats.json.fields import BINARY, DISTRIBUTIONS
from graphmill_engine.ops.attributes import as_json
from graphmill_engine.ops.random_streams import normal_parameter, uniform_parameter
from graphmill_engine.support.errors import InputError, ModelError, listing, suggestion

_MOST_DECIMALS = 32
"""A value with more elements is written in binary."""
_DEEPEST = 64
"""No numpy array has more axes."""


@dataclass(frozen=True)
class Initializer:
    """Draws a value from a seed. `fields` is the checked `init` object, so that it can be written again."""

    fields: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __call__(self, seed: int) -> NDArray[Any]:
        uniform = self.fields["type"] == "uniform"
        draw, spread = (uniform_parameter, "range") if uniform else (normal_parameter, "stdDev")
        with np.errstate(all="ignore"):
            value: NDArray[Any] = draw(self.shape, self.fields[spread], seed, self.dtype)
        if not np.isfinite([value.min(), value.max()]).all():
            raise ModelError(f"Values drawn with the {spread} {self.fields[spread]} overflow {self.dtype}.")
        return value


def read_value(fields: Mapping[str, Any], reserve: Callable[[int], None]) -> tuple[NDArray[Any], Initializer | None]:
    """A parameter's value, and its initialiser if it has one. `reserve` may refuse bytes that are to be made up."""
    shape, value, init = fields["shape"], fields["value"], fields["init"]
    dtype = np.dtype(fields["dtype"] or "float32")
    if (value is None) == (init is None):
        raise ModelError(f"Expected either 'value' or 'init', but got {'neither' if init is None else 'both'}.")
    if init is not None:
        initializer = _initializer(init, shape, dtype)
        reserve(math.prod(shape) * dtype.itemsize)
        return initializer(initializer.fields["seed"]), initializer
    array = _from_binary(value, fields["dtype"]) if isinstance(value, Mapping) else _from_lists(value, dtype)
    if shape is None or shape == array.shape:
        return array, None
    if not array.shape:
        reserve(math.prod(shape) * array.itemsize)
        return np.full(shape, array), None
    if array.shape == (math.prod(shape),):
        return array.reshape(shape), None
    raise ModelError(wrong_shape("a value of shape", shape, array.shape))


def wrong_shape(what: str, expected: tuple[int | None, ...], actual: tuple[int | None, ...]) -> str:
    hint = " That is the reverse: shapes are in numpy's order." if actual == expected[::-1] else ""
    return f"Expected {what} {show_shape(expected)}, but got {show_shape(actual)}.{hint}"


def written_value(array: NDArray[Any]) -> Any:
    """The `value` that reads back as the same bits."""
    if array.size <= _MOST_DECIMALS:
        # numpy prints the fewest digits that tell the value from its neighbours in its own type.
        lists = as_json(array.astype(str).astype(np.float64).tolist())
        if _from_lists(lists, array.dtype).tobytes() == array.tobytes():
            return lists
    data = base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": data.decode()}


def _initializer(init: Any, shape: tuple[int, ...] | None, dtype: np.dtype[Any]) -> Initializer:
    kind = init.get("type") if isinstance(init, Mapping) else None
    if not isinstance(kind, str) or kind not in DISTRIBUTIONS:
        hint = suggestion(kind, DISTRIBUTIONS) if isinstance(kind, str) else ""
        raise ModelError(f"Expected an 'init' with a 'type' of {listing(DISTRIBUTIONS)}, but got {shown(init)}.{hint}")
    if shape is None:
        raise ModelError("The field 'shape' is missing, and 'init' needs it.")
    if dtype not in (np.float32, np.float64):
        raise ModelError(f"Values can be drawn as float32 or float64, but not as {dtype}.")
    return Initializer(DISTRIBUTIONS[kind].read(init), shape, dtype)


def _from_binary(value: Mapping[str, Any], declared: str | None) -> NDArray[Any]:
    fields = BINARY.read(value)
    dtype, shape = np.dtype(fields["dtype"]), fields["shape"]
    if declared not in (None, dtype.name):
        raise ModelError(f"Expected a value of dtype {declared}, but the binary data is {dtype}.")
    if len(shape) > _DEEPEST:
        raise ModelError(f"Expected at most {_DEEPEST} axes, but the binary data has {len(shape)}.")
    try:
        # Many encoders break their lines.
        data = base64.b64decode("".join(fields["base64"].split()), validate=True)
    except ValueError as error:
        raise ModelError(f"The 'base64' text is damaged: {error}.") from None
    if len(data) != (expected := math.prod(shape) * dtype.itemsize):
        raise ModelError(f"Expected {expected:,} bytes for {dtype} {list(shape)}, but the base64 holds {len(data):,}.")
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(shape)


def _from_lists(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.array(as_array(value, dtype, from_json=True))  # A copy, since it is locked afterwards.
    except InputError as error:
        raise ModelError(str(error)) from None
    if not array.size:
        raise ModelError(f"Expected numbers, but got {shown(value)}.")
    return array
