"""One run's view of a card: its stream, the copies to and from the host, and the errors that kernels report."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from graphmill_engine.core.node import INT64, Array, DType, Node
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.arena import Arena
from graphmill_engine.targets.cuda.libraries import Library
from graphmill_engine.targets.cuda.nvrtc import THREADS, Entry

Explanation = Callable[[int, int], InputError]
"""Makes the error for a failed check, from the two numbers that the kernel reported."""

Action = Callable[[Any], None]
"""Queues work on the CUDA stream that it is given. It may be captured, so it allocates and waits for nothing."""
_Library = TypeVar("_Library", bound=Library)

TO_CARD, FROM_CARD, WITHIN_CARD = 1, 2, 3
"""The directions of a copy, as cudaMemcpyKind numbers them."""
MOST_PINNED_BYTES = 256 << 20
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
    """The device work of a run, and the memory that it touches."""

    arena: Arena | None = None
    """Where its intermediate values lie. Without one, each is kept."""
    actions: list[Action] = field(default_factory=list)
    kept: list[Array] = field(default_factory=list)
    """Arrays whose memory nothing else may use, such as those that the host has filled."""


class Stream:
    """A CUDA stream, the `handle`, with the state of the run that uses it.

    A value here is a numpy array, an integer, a Mirrored or a C-contiguous CuPy array. Sizes stay on the host.
    """

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self._own = self.handle = cupy.cuda.Stream(non_blocking=True)
        with self.handle:
            self.errors, self._ignored_errors = cupy.zeros(3, INT64), cupy.zeros(3, INT64)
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
        self._libraries: dict[type[Library], Library] = {}
        self.discarded: list[Any] = []
        """CUDA graphs to destroy. A thread that did so with no card current would take a context on the first."""

    def library(self, kind: type[_Library]) -> _Library:
        if kind not in self._libraries:
            self._libraries[kind] = kind(self.cupy)
        return self._libraries[kind]  # type: ignore[return-value]

    @contextmanager
    def running(self, on_device: bool) -> Iterator[None]:
        """One run. A caller's CuPy arrays are ordered by the caller's stream, so the run joins that."""
        self.on_device, self.repeatable = on_device, True
        self.handle = self.cupy.cuda.get_current_stream() if on_device else self._own
        self.discarded.clear()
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

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work that is no part of the run: it is not recorded, and what its kernels report is ignored."""
        before = self.trace, self.errors, self.places
        self.trace, self.errors, self.places = None, self._ignored_errors, {}
        try:
            yield
        finally:
            self.trace, self.errors, self.places = before

    def spoil(self) -> None:
        """Note that this run cannot be replayed."""
        self.repeatable, self.trace = False, None

    def empty(self, shape: Sequence[int], dtype: DType, node: Node | None = None) -> Array:
        """An uninitialised array; for the value of `node`, the place that a loop has offered for it."""
        if node in self.places:
            return self.places.pop(node).reshape(tuple(shape))
        if self.trace and self.trace.arena and (size := math.prod(shape) * dtype.itemsize):
            if (array := self.trace.arena.empty(tuple(shape), dtype, size)) is not None:
                return array
            self.spoil()
        return self._kept(shape, dtype)

    def _kept(self, shape: Sequence[int], dtype: DType) -> Array:
        array = self.cupy.empty(tuple(shape), dtype)
        if self.trace:
            self.trace.kept.append(array)
        return array

    def pinned(self, shape: Sequence[int], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        return np.ndarray(tuple(shape), dtype, self.cupy.cuda.alloc_pinned_memory(max(size, 1)))

    def act(self, action: Action) -> None:
        action(self.handle)
        if self.trace:
            self.trace.actions.append(action)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Queue a library's work. Its function takes the address of the CUDA stream last."""
        self.act(lambda handle: function(*arguments, handle.ptr))

    def capture(self, actions: Sequence[Action]) -> Any:
        """Their CUDA graph. It is made on a stream of our own, since a caller's default stream cannot be captured."""
        self._own.begin_capture()
        try:
            for action in actions:
                action(self._own)
        except BaseException:
            with suppress(RuntimeError):  # The capture must end, and the first error says more than this one.
                self._own.end_capture()
            raise
        return self._own.end_capture()

    def launch(self, entry: Entry, grid: tuple[int, ...], arguments: Sequence[int]) -> None:
        if all(grid):
            self.act(partial(entry.function, grid, (THREADS,), tuple(arguments), 0))

    def copy(self, target: Array, source: Array) -> None:
        if target.nbytes and target.data.ptr != source.data.ptr:
            self.act(partial(self.move, target.data.ptr, source.data.ptr, target.nbytes, WITHIN_CARD))

    def move(self, target: int, source: int, size: int, direction: int, handle: Any = None) -> None:
        """Start a copy between addresses. Any on the host is pinned, and left alone until the stream has finished."""
        if size:
            self.cupy.cuda.runtime.memcpyAsync(target, source, size, direction, (handle or self.handle).ptr)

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
            value.device = self._kept(host.shape, host.dtype)
            if host.nbytes > MOST_PINNED_BYTES:
                value.device.set(np.ascontiguousarray(host), self.handle)
            else:
                self.send(host, value.device.data.ptr)
        return value.device

    def send(self, host: Array, address: int) -> None:
        """Start a copy to the card."""
        staging = self.pinned(host.shape, host.dtype)
        staging[...] = host
        self._in_flight.append(staging)
        self.move(address, staging.ctypes.data, staging.nbytes, TO_CARD)

    def fetch(self, address: int, shape: Sequence[int], dtype: DType) -> Array:
        """Start a copy from the card, and give the pinned array that holds it once the stream has finished."""
        staging = self.pinned(shape, dtype)
        self._in_flight.append(staging)
        self.move(staging.ctypes.data, address, staging.nbytes, FROM_CARD)
        return staging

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
        staged = [
            self.fetch(value.data.ptr, value.shape, value.dtype)
            if isinstance(value, self.cupy.ndarray) and value.nbytes <= MOST_PINNED_BYTES
            else value
            for value in values
        ]
        self.finish()
        return [
            value.get(self.handle) if isinstance(value, self.cupy.ndarray) else np.array(self.host(value), order="C")
            for value in staged
        ]

    def finish(self) -> None:
        """Wait for the stream, and raise the first error that a kernel reported."""
        reported = self.fetch(self.errors.data.ptr, (3,), INT64) if self.checks else None
        self.handle.synchronize()
        self._in_flight.clear()
        if reported is not None and reported[0]:
            number, first, second = reported.tolist()
            raise self.checks[number - 1](first, second)
