"""Tensors of strings, which carry text and encoded files alike.

Such a tensor is an array of Python objects. A cell is a `str`, or `bytes` if its content is not UTF-8, so equal
contents compare equal. Strings stay on the host: array ops move them, and host functions do all the rest.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core.blocks import spans
from graphmill_engine.core.node import STRING, Array
from graphmill_engine.support.errors import InputError

STRING_OVERHEAD = 64
"""The bytes that Python takes for a string besides its characters, with the array's pointer to it."""
_CELLS_PER_CHECKPOINT = 256


def cell_of(content: bytes | bytearray | memoryview) -> str | bytes:
    try:
        return str(content, "utf-8")
    except UnicodeDecodeError:
        return bytes(content)


def string_array(cells: Sequence[str | bytes], shape: Sequence[int] = (-1,)) -> Array:
    return np.fromiter(cells, STRING, len(cells)).reshape(shape)


def text_of(cell: str | bytes) -> str:
    if isinstance(cell, bytes):
        raise InputError(f"Expected text in UTF-8, but got bytes that start with {cell[:20]!r}.")
    return cell


def bytes_of_cell(cell: str | bytes) -> bytes:
    return cell if isinstance(cell, bytes) else cell.encode()


def file_of(cell: str | bytes) -> bytes:
    """An encoded file, which arrives as it is in binary, and in base64 in JSON. That may be a `data:` address."""
    if isinstance(cell, bytes):
        return cell
    encoded = cell.partition(";base64,")[2] if cell.startswith("data:") else cell
    try:
        return base64.b64decode(encoded.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        return cell.encode()


def json_cells(strings: Array) -> list[str]:
    """The cells in row-major order. JSON holds only text, so any other goes in base64."""
    return [base64.b64encode(cell).decode() if isinstance(cell, bytes) else cell for cell in strings.flat]


def cells_of(array: Array) -> Iterator[Any]:
    """The elements in row-major order, as Python's own values, with checkpoints among them."""
    for span in spans(array.size, _CELLS_PER_CHECKPOINT):
        yield from array.flat[span].tolist()


def string_bytes(cells: Iterable[str | bytes]) -> int:
    """About the memory that they take. One that is there twice counts twice, as it will in a reply."""
    return sum(len(cell) * (1 if isinstance(cell, bytes) or cell.isascii() else 2) + STRING_OVERHEAD for cell in cells)
