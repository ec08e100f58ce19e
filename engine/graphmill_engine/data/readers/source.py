"""What the readers of one data set share: where their files are, their limits, and the count of what they left out."""

import os
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphmill_engine.data.blocks import Array
from graphmill_engine.data.text import as_text, encoded, shown
from graphmill_engine.support.errors import DataError, InputError
from graphmill_engine.support.limits import Cancellation, Limits

LONGEST_LINE = 64 << 20
ERRORS_KEPT = 20


@dataclass
class Hints:
    """What a model says about its data, for readers whose configuration leaves it open."""

    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    classes: int | None = None
    """The size of a prediction."""
    dims: dict[str, int] = field(default_factory=dict)
    """The dimension of each stream, once it is bound."""
    dtype: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float32))
    open_ended: bool = False
    """Whether a sparse dimension that is not known stays unbounded, rather than be set by the start of the file."""
    optional: dict[str, int] = field(default_factory=dict)
    """The dimension of each input with a default, which `inputs` leaves out."""
    columns: dict[str, np.dtype[Any]] = field(default_factory=dict)
    """For a pipeline whose every input is one column of a table: the dtype of each, by the column's name."""
    labels: str | None = None
    """The stream of labels, if it has been named."""
    missing: bool = False
    """Whether the model has a use for missing values, so that an empty cell is NaN rather than damage."""
    optional_columns: list[str] = field(default_factory=list)
    """The names of the columns of text that a table need not have."""
    takes_files: bool = False
    """Whether the model decodes pictures itself."""
    preparation_unknown: bool = False
    """Whether the model is an ONNX one, which does not say how its pictures were prepared."""


@dataclass
class Source:
    """With `confined`, no path may lead out of `root`."""

    root: Path = Path()
    confined: bool = False
    max_errors: int = 0
    limits: Limits = field(default_factory=Limits)
    cancellation: Cancellation = field(default_factory=Cancellation)
    hints: Hints = field(default_factory=Hints)

    errors: list[str] = field(default_factory=list, init=False)
    """The first few that `max_errors` let pass."""
    notes: list[str] = field(default_factory=list, init=False)
    """What a reader had to assume."""
    damaged: int = field(default=0, init=False)
    skipped: Counter[str] = field(default_factory=Counter, init=False)
    """How many records were left out, for each cause."""
    guessed: set[str] = field(default_factory=set, init=False)
    """The streams whose dimension is only the least that holds the start of their file."""
    textual: set[str] = field(default_factory=set, init=False)
    """The streams whose numbers are read from text."""
    main_files: set[Path] = field(default_factory=set, init=False)
    """Each reader's data file or index, once it has been opened."""
    _main: tuple[IO[bytes], int] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.max_errors, Integral) or self.max_errors < 0:
            raise InputError(f"Expected max_errors to be a whole number from 0, but got {self.max_errors!r}.")

    def progress(self) -> float:
        """The share of the first reader's main file that has been read."""
        if self._main is None:
            return 0.0
        file, size = self._main
        return 1.0 if file.closed else min(file.tell() / max(size, 1), 1.0)

    def reject(self, where: str, cause: object) -> None:
        """Count a damaged record that the reader can step over, or fail if there are too many."""
        self.damaged += 1
        message = f"{where}: {cause}."
        if self.damaged > self.max_errors:
            raise DataError(message + (f" That is more than {self.max_errors} errors." if self.max_errors else ""))
        self.skipped["damaged records"] += 1
        if len(self.errors) < ERRORS_KEPT:
            self.errors.append(message)

    @contextmanager
    def record(self, where: str) -> Iterator[None]:
        """The reading of one record, which is rejected if its text or its file turns out to be damaged."""
        try:
            yield
        except (ValueError, DataError) as cause:
            self.reject(where, str(cause).rstrip("."))

    def reserve(self, size: int, where: str) -> None:
        """Call before allocating more than the file itself holds."""
        self.limits.check("memory", size, f"{where}: the size in bytes of the values")

    def resolve(self, name: str, beside: str = "") -> Path:
        """Find a file. A name from inside the file `beside` is also looked for in that file's folder."""
        folder = self.resolve(beside).parent if beside else self.root
        text = name.strip().strip('"').replace("\\", "/")
        candidates = [folder / text[4:]] if text.startswith(".../") else [self.root / text, folder / text]
        if self.confined:
            # Judged before the file system is asked, so that the answer says nothing about files outside.
            top = os.path.abspath(self.root)
            candidates = [Path(os.path.abspath(path)) for path in candidates]
            candidates = [path for path in candidates if path.is_relative_to(top) and not os.path.isabs(text)]
            if not candidates:
                raise DataError(f"The path {shown(name)} leads out of the upload.")
        for path in candidates:
            if os.path.isfile(path) and (not self.confined or path.resolve().is_relative_to(self.root.resolve())):
                return path
        raise DataError(f"There is no file {name[:300]!r}.")

    def folder(self, name: str) -> Path | None:
        """None if the name is not that of a folder that may be read."""
        path = Path(os.path.abspath(self.root / name))
        is_outside = self.confined and not path.is_relative_to(os.path.abspath(self.root))
        return None if is_outside or not os.path.isdir(path) else path

    @contextmanager
    def open(self, name: str, beside: str = "", main: bool = False) -> Iterator[IO[bytes]]:
        try:
            file = (path := self.resolve(name, beside)).open("rb")
        except OSError as error:
            raise DataError(f"{name}: {error.strerror}.") from None
        with file:
            if main:
                self.main_files.add(path.resolve())
                self._main = self._main or (file, os.fstat(file.fileno()).st_size)
            yield file

    @contextmanager
    def binary(self, name: str, beside: str = "", main: bool = False) -> Iterator["Bytes"]:
        with self.open(name, beside, main) as file:
            yield Bytes(file, name, self.cancellation)

    def lines(self, name: str, main: bool = False, blank: bool = False) -> Iterator[tuple[int, str]]:
        """Each line's number and text. Unless `blank` is set, lines are stripped and empty ones are left out."""
        with self.open(name, main=main) as file, as_text(file) as text:
            for line_number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                self.cancellation.check()
                if len(line) == LONGEST_LINE or "\0" in line:
                    raise _not_text(name, line_number, line)
                if blank or (line := line.strip()):
                    yield line_number, line

    def chunks(self, name: str, size: int) -> Iterator[bytes]:
        """Whole lines of the main file as UTF-8, about `size` bytes at a time. Each ends with a line feed."""
        with self.open(name, main=True) as file, as_text(file) as text:
            while chunk := text.read(size):
                self.cancellation.check()
                rest = "" if chunk.endswith("\n") else text.readline(LONGEST_LINE)
                if len(rest) == LONGEST_LINE:
                    raise DataError(f"{name}, offset {file.tell()}: a line has over {LONGEST_LINE:,} characters.")
                chunk += rest
                yield encoded(chunk if chunk.endswith("\n") else chunk + "\n")

    def names(self, name: str) -> dict[str, int]:
        """Read a list with one name a line, and number the names from 0."""
        found: dict[str, int] = {}
        for line_number, line in self.lines(name):
            if line in found:
                raise DataError(f"{name}, line {line_number}: {shown(line)} is listed twice.")
            found[line] = len(found)
        if not found:
            raise DataError(f"{name}: the list is empty.")
        return found


def _not_text(name: str, line_number: int, line: str) -> DataError:
    if "\0" in line:
        return DataError(f"{name}, line {line_number}: expected UTF-8 or UTF-16 text, but there is a zero byte.")
    return DataError(f"{name}, line {line_number}: the line has over {LONGEST_LINE:,} characters.")


class Bytes:
    """A binary file. Every read is checked against the file's size, so no stored count can cause a large allocation."""

    def __init__(self, file: IO[bytes], name: str, cancellation: Cancellation) -> None:
        self.file, self.name, self.cancellation = file, name, cancellation
        self.size = os.fstat(file.fileno()).st_size
        self._last = 0

    @property
    def left(self) -> int:
        return self.size - self.file.tell()

    @property
    def where(self) -> str:
        return f"{self.name}, offset {self._last}"

    def fault(self, cause: str) -> DataError:
        """An error about the bytes that were read last."""
        return DataError(f"{self.where}: {cause}.")

    def seek(self, offset: int, what: str) -> None:
        if not 0 <= offset <= self.size:
            raise self.fault(f"{what} is said to be at offset {offset}, but the file has {self.size} bytes")
        self.file.seek(offset)

    def take(self, count: int, what: str) -> bytes:
        self.cancellation.check()
        self._last = self.file.tell()
        if count < 0:
            raise self.fault(f"the size of {what} is negative")
        if count > self.size - self._last or len(content := self.file.read(count)) < count:
            raise self.fault(f"expected {count} bytes for {what}, but only {self.size - self._last} are left")
        return content

    def unpack(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout), what))

    def integer(self, what: str, layout: str = "<i") -> int:
        return int(self.unpack(layout, what)[0])

    def array(self, dtype: Any, count: int, what: str) -> Array:
        stored = np.dtype(dtype)
        return np.frombuffer(self.take(count * stored.itemsize, what), stored).astype(stored.newbyteorder("="))

    def indices(self, count: int, dimension: int) -> Array:
        indices = self.array("<i4", count, "sparse indices")
        if (wrong := indices[(indices < 0) | (indices >= dimension)]).size:
            raise self.fault(f"expected sparse indices from 0 to {dimension - 1}, but got {wrong[0]}")
        return indices
