"""Tensors of strings in binary: as their bytes and sizes under /v1, and each after its size under /v2."""

import math
import sys
from itertools import pairwise

import numpy as np

import graphmill_engine as gm
from graphmill.errors import past_limit
from graphmill.wire.tensors import Array
from graphmill_engine.hosting import STRING, STRING_OVERHEAD, as_array, bytes_of_cell, cell_of, string_array

_SIZE_BYTES = 4


def check_count(count: int, limits: gm.Limits, what: str) -> None:
    """A byte or two on the wire may become a Python object."""
    if count * STRING_OVERHEAD > limits.memory:
        detail = f"{what} has {count:,} strings, which take more than the limit of {limits.memory:,} bytes."
        raise past_limit("max_request_memory", detail)


def from_fixed_width(array: Array, what: str) -> Array:
    """From numpy's own arrays of text or bytes."""
    if array.dtype.kind == "U" and array.ravel().view(np.uint32).max(initial=0) > sys.maxunicode:
        raise gm.InputError(f"{what} has a character that is not Unicode.")
    strings: Array = as_array(array, STRING)
    return strings


def as_batch(contents: list[memoryview], variable: gm.Variable) -> Array:
    """Each as one sample of the input, which may have further axes of size 1."""
    rank = 1 if variable.shape is None else len(variable.shape) + bool(variable.dynamic_axes)
    shape = [] if rank == 0 and len(contents) == 1 else [-1, *[1] * (rank - 1)]
    strings: Array = string_array([cell_of(content) for content in contents], shape)
    return strings


def to_bytes_and_sizes(strings: Array) -> tuple[Array, Array]:
    """All the strings' bytes in a row, and an array of the tensor's shape with the size of each."""
    contents = [bytes_of_cell(cell) for cell in strings.flat]
    sizes = np.array([len(content) for content in contents], np.int64).reshape(strings.shape)
    return np.frombuffer(b"".join(contents), np.uint8), sizes


def from_bytes_and_sizes(content: Array, sizes: Array, what: str) -> Array:
    if content.dtype != np.uint8 or sizes.dtype.kind not in "iu":
        raise gm.InputError(f"{what} needs uint8 bytes and integer sizes, but has {content.dtype} and {sizes.dtype}.")
    if sizes.min(initial=0) < 0 or sum(sizes.ravel().tolist()) != content.size:
        raise gm.InputError(
            f"{what} has {content.size:,} bytes, but its sizes are negative or add up to another number."
        )
    data, bounds = content.ravel().data, pairwise([0, *sizes.cumsum().tolist()])
    strings: Array = string_array([cell_of(data[start:end]) for start, end in bounds], sizes.shape)
    return strings


def to_prefixed(strings: Array) -> bytes:
    contents = map(bytes_of_cell, strings.flat)
    return b"".join([len(content).to_bytes(_SIZE_BYTES, "little") + content for content in contents])


def from_prefixed(content: memoryview, shape: list[int], what: str) -> Array:
    cells: list[str | bytes] = []
    end, count = 0, math.prod(shape)
    while len(cells) < count and end < len(content):
        start = end + _SIZE_BYTES
        end = start + int.from_bytes(content[end:start], "little")
        cells.append(cell_of(content[start:end]))
    if len(cells) != count or end != len(content):
        expected = f"{count:,} strings, each after its size in {_SIZE_BYTES} bytes"
        raise gm.InputError(f"{what} is BYTES {shape}, but its {len(content):,} bytes are not {expected}.")
    strings: Array = string_array(cells, shape)
    return strings
