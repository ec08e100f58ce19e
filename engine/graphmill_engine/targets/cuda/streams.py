"""One run's view of a card: its stream, the copies to and from the host, and the errors that kernels report."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from graphmill_engine.core.node import INT64, Array, DType, Node
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.blas import Blas
from graphmill_engine.targets.cuda.nvrtc import THREADS, Entry

Explanation = Callable[[int, int], InputError]
"""Makes the error for a failed check, from the two numbers that the kernel reported."""

_MOST_PINNED_BYTES = 256 << 20
"""Pinned memory cannot be swapped, so a larger array is copied from and to ordinary memory."""

_current: ContextVar["Stream"] = ContextVar("stream")
current_stream = _current.get


@dataclass(eq=False)
class Mirrored:
    """An argument or a constant: a host array, and its copy on the card once a kernel has needed it."""

    host: Array
    device: Array = None
    read_on_host: bool = False


@dataclass(eq=False)
class Trace:
    """The device work of a run, and every array that it touches. None of these is freed, so none is reused."""

    room: int
    """The bytes that it may still keep."""
    actions: list[Callable[[], None]] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)


class Stream:
    """A CUDA stream, the `handle`, with the state of the run that uses it.

    A value here is a numpy array, an integer, a Mirrored or a C-contiguous CuPy array. Sizes stay on the host.
    """

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._own = self.handle = cupy.cuda.Stream(non_blocking=True)
        with self.handle:
            self.errors = cupy.zeros(3, INT64)
        self.handle.synchronize()
        self.checks: list[Explanation] = []
        self.places: dict[Node, Array] = {}
        """Where a loop would like the results of its body to be written."""
        self.trace: Trace | None = None
        self.repeatable = True
        """Whether the run's device work so far depends only on shapes, and on arguments that the host has read."""
        self.on_device = False
        """Whether the caller passed CuPy arrays, and gets them back."""
        self._check_numbers: dict[Hashable, int] = {}
        self._uploads: dict[int, Mirrored] = {}
        self._in_flight: list[Array] = []
        self._reported = self.pinned((3,), INT64)

    @cached_property
    def blas(self) -> Blas:
        return Blas(self.cupy)

    @contextmanager
    def running(self, on_device: bool) -> Iterator[None]:
        """One run. A caller's CuPy arrays are ordered by the caller's stream, so the run joins that."""
        self.on_device, self.repeatable = on_device, True
        self.handle = self.cupy.cuda.get_current_stream() if on_device else self._own
        token = _current.set(self)
        try:
            with self.handle:
                yield
        except BaseException:
            # Kernels may still be reading what is about to be freed, and may have reported an error.
            self.errors.data.memset_async(0, self.errors.nbytes, self.handle)
            self.handle.synchronize()
            raise
        finally:
            _current.reset(token)
            self.handle, self.trace, self.checks = self._own, None, []
            for table in self.places, self._check_numbers, self._uploads, self._in_flight:
                table.clear()

    def spoil(self) -> None:
        """Note that this run cannot be replayed."""
        self.repeatable, self.trace = False, None

    def empty(self, shape: Sequence[int], dtype: DType, node: Node | None = None) -> Array:
        """An uninitialised array; for the value of `node`, the place that a loop has offered for it."""
        if node in self.places:
            return self.places.pop(node).reshape(tuple(shape))
        array = self.cupy.empty(tuple(shape), dtype)
        if self.trace:
            self.trace.arrays.append(array)
            self.trace.room -= array.nbytes
            if self.trace.room < 0:
                self.spoil()
        return array

    def pinned(self, shape: Sequence[int], dtype: DType) -> Array:
        size = int(np.prod(shape)) * dtype.itemsize
        return np.ndarray(tuple(shape), dtype, self.cupy.cuda.alloc_pinned_memory(max(size, 1)))

    def act(self, action: Callable[[], None]) -> None:
        """Queue work on the stream. It must allocate nothing and wait for nothing, since it may be captured."""
        action()
        if self.trace:
            self.trace.actions.append(action)

    def launch(self, entry: Entry, grid: tuple[int, ...], arguments: Sequence[int]) -> None:
        if all(grid):
            self.act(partial(entry.function, grid, (THREADS,), tuple(arguments), 0, self.handle))

    def copy(self, target: Array, source: Array) -> None:
        if target.nbytes and target.data.ptr != source.data.ptr:
            self.act(partial(target.data.copy_from_device_async, source.data, target.nbytes, self.handle))

    def check_number(self, key: Hashable, explanation: Explanation) -> int:
        """The number under which a kernel reports that this check has failed."""
        if key not in self._check_numbers:
            self.checks.append(explanation)
            self._check_numbers[key] = len(self.checks)
        return self._check_numbers[key]

    def device(self, value: Any) -> Array:
        if isinstance(value, self.cupy.ndarray):
            return value
        if not isinstance(value, Mirrored):
            value = self._uploads.setdefault(id(value), Mirrored(value))
        if value.device is None:
            host = np.asarray(value.host)
            value.device = self.empty(host.shape, host.dtype)
            if host.nbytes > _MOST_PINNED_BYTES:
                value.device.set(np.ascontiguousarray(host), self.handle)
            else:
                self._in_flight.append(self.pinned(host.shape, host.dtype))
                self.send(host, self._in_flight[-1], value.device)
        return value.device

    def send(self, host: Array, staging: Array, device: Array) -> None:
        """Start a copy to the card. The pinned `staging` must be left alone until the stream has finished."""
        staging[...] = host
        if device.nbytes:
            device.data.copy_from_host_async(staging.ctypes.data, device.nbytes, self.handle)

    def fetch(self, device: Array, staging: Array) -> None:
        """Start a copy into pinned memory."""
        if device.nbytes:
            device.data.copy_to_host_async(staging.ctypes.data, device.nbytes, self.handle)

    def host(self, value: Any) -> Array:
        if isinstance(value, Mirrored):
            value.read_on_host = True
            return value.host
        if not isinstance(value, self.cupy.ndarray):
            return value
        self.spoil()
        return self.collect([value])[0]

    def collect(self, values: Sequence[Any]) -> list[Array]:
        """Finish the stream's work, and return new host arrays for these values."""
        staged = []
        for value in values:
            if isinstance(value, self.cupy.ndarray) and value.nbytes <= _MOST_PINNED_BYTES:
                staged.append(self.pinned(value.shape, value.dtype))
                self.fetch(value, staged[-1])
            else:
                staged.append(value)
        self._in_flight += staged
        self.finish()
        return [
            value.get(self.handle) if isinstance(value, self.cupy.ndarray) else np.array(self.host(value), order="C")
            for value in staged
        ]

    def finish(self) -> None:
        """Wait for the stream, and raise the first error that a kernel reported."""
        if self.checks:
            self.fetch(self.errors, self._reported)
        self.handle.synchronize()
        self._in_flight.clear()
        if self.checks and self._reported[0]:
            number, first, second = self._reported.tolist()
            raise self.checks[number - 1](first, second)
