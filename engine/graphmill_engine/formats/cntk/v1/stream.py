"""The values that a v1 file is made of. Nothing is aligned, and numbers are little-endian."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphmill_engine.support.errors import ModelError, UnsupportedError
from graphmill_engine.support.limits import Limits

Sizes = tuple[int, ...]
ELEMENT_TYPES: dict[int, np.dtype[Any]] = {2: np.dtype("<f2"), 4: np.dtype("<f4"), 8: np.dtype("<f8")}


def encoded(text: str) -> bytes:
    return (text + "\0").encode("utf-16-le")


class Stream:
    """A position in a file. `version` is the file's, and `dtype` that of the node being read."""

    def __init__(self, content: bytes, limits: Limits) -> None:
        self.content = content
        self.limits = limits
        self.position = 0
        self.version = 1
        self.dtype: np.dtype[Any] = ELEMENT_TYPES[4]

    def damaged(self, expected: str) -> ModelError:
        return ModelError(f"The CNTK v1 file is damaged or cut short: expected {expected} at byte {self.position:,}.")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        """`code` is a format character of the struct module."""
        start = self._take(struct.calcsize(f"<{code}") * count, f"{count:,} numbers")
        return struct.unpack_from(f"<{count}{code}", self.content, start)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def since(self, version: int, code: str, default: Any) -> Any:
        """A number that files hold from some version on."""
        return self.number(code) if self.version >= version else default

    def element(self) -> float:
        return float(self.number(self.dtype.char))

    def vector(self, code: str) -> tuple[Any, ...]:
        return self.numbers(code, self.number("Q"))

    def text(self) -> str:
        end = self.content.find(b"\0\0", self.position)
        while end >= 0 and (end - self.position) % 2:
            end = self.content.find(b"\0\0", end + 1)
        if end < 0:
            raise self.damaged("a string")
        text = self.content[self.position : end].decode("utf-16-le", "replace")
        self.position = end + 2
        return text

    def texts(self) -> list[str]:
        count = self.number("Q")
        self.limits.check("nodes", count, "The length of a list of nodes")
        return [self.text() for _ in range(count)]

    def accept(self, marker: str) -> bool:
        if found := self.content.startswith(encoded(marker), self.position):
            self.position += len(encoded(marker))
        return found

    def expect(self, marker: str) -> None:
        if not self.accept(marker):
            raise self.damaged(f"the marker {marker!r}")

    def shape(self, maybe_image: bool = False) -> Sizes:
        """A shape, in numpy order. The oldest files have an image's 64-bit width, height and channels instead."""
        rank = self.number("I")
        if maybe_image and (rank or self.version < 3) and self.content.startswith(bytes(4), self.position):
            self.position += 4
            height, channels = self.numbers("Q", 2)
            return height, rank, channels
        self.limits.check("rank", rank, "The rank of a shape")
        return self.numbers("I", rank)[::-1]

    def matrix(self) -> NDArray[Any]:
        """A matrix's elements, in the order of the file."""
        if self.number("c") == b"s":
            raise UnsupportedError("A value is stored as a sparse matrix; only dense ones can be read.")
        self.expect("BMAT")
        if (dtype := ELEMENT_TYPES.get(self.number("Q"))) is None:
            raise self.damaged("elements of 2, 4 or 8 bytes")
        self.text()
        _, rows, columns = self.number("i"), self.number("Q"), self.number("Q")
        start = self._take(rows * columns * dtype.itemsize, f"a matrix of {rows:,} by {columns:,}")
        self.expect("EMAT")
        # The copy is aligned, and lets the file's bytes go.
        return np.frombuffer(self.content, dtype, rows * columns, start).astype(dtype.newbyteorder("="))

    def _take(self, size: int, expected: str) -> int:
        if not 0 <= size <= len(self.content) - self.position:
            raise self.damaged(expected)
        self.position += size
        return self.position - size
