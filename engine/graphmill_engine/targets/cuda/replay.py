"""Replaying a run as one CUDA graph, once its shapes have come twice.

The second run is traced while it runs as usual. Only the traced launches are then captured, so capture never meets
an allocation, a copy from the host or CuPy's own code. Whatever the host computed in that run is frozen in the
recording; so the key holds the contents of every argument that the host has read, such as sequence lengths.

A stream does one run at a time, so all of a program's recordings on it share one arena. Each replay copies its
arguments into that, and its results out.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from graphmill_engine.compiler.plan import Plan, Run
from graphmill_engine.core.node import Array, DType
from graphmill_engine.targets.cuda.arena import Arena
from graphmill_engine.targets.cuda.c_scalars import C_TYPES
from graphmill_engine.targets.cuda.streams import MOST_PINNED_BYTES, WITHIN_CARD, Mirrored, Stream, Trace
from graphmill_engine.targets.cuda.verdicts import FAILED, Verdicts

MOST_ARENA_BYTES = 1 << 30
"""For each stream. A run that needs more is bound by its kernels rather than by their launches."""
MOST_RECORDINGS = 512
_MOST_ACTIONS = 100_000
"""In all the recordings together. Each takes the host some hundreds of bytes, and the driver some thousands."""
_MOST_KEPT_BYTES = 256 << 20
_MOST_ARGUMENT_BYTES = 64 << 20
"""Beyond this, copying the arguments costs more than the launches do."""
_MOST_KEY_BYTES = 256 << 10
_MOST_SIGHTINGS = 4096


class _Place(NamedTuple):
    """Where a recording has an array. Holding the array itself would keep the others from using its memory."""

    address: int
    shape: tuple[int, ...]
    dtype: DType


class _Recording:
    def __init__(self, stream: Stream, trace: Trace, inputs: dict[int, int], outputs: Sequence[Any]) -> None:
        """`inputs` has the address of each argument that is an array, by its number."""
        self.trace, self.checks, self.inputs = trace, stream.checks, inputs
        self.kept_bytes: int = sum(array.nbytes for array in trace.kept)
        self.outputs = outputs
        self.graph = stream.capture(trace.actions)
        weakref.finalize(self, stream.discarded.append, self.graph).atexit = False

    def replay(self, stream: Stream, arguments: Sequence[Array]) -> list[Array]:
        for index, address in self.inputs.items():
            _put(stream, arguments[index], address)
        self.graph.launch(stream.handle)
        stream.checks = list(self.checks)
        return _results(stream, self.outputs)


def _share(recording: _Recording) -> float:
    """The part of a program's allowance that it takes, by whichever bound it is nearest to."""
    actions = len(recording.trace.actions)
    return max(1 / MOST_RECORDINGS, actions / _MOST_ACTIONS, recording.kept_bytes / _MOST_KEPT_BYTES)


class Replayer:
    """Runs one program's plans, and keeps a bounded number of recordings."""

    def __init__(self, verdicts: Verdicts, enabled: bool) -> None:
        self._verdicts, self._enabled = verdicts, enabled
        self.recordings: LRUCache[Hashable, _Recording] = LRUCache(1, _share)
        self.memory = 0
        self._arenas: dict[Stream, Arena] = {}
        self._repeatable: dict[Hashable, bool] = {}
        self._read_on_host: dict[Plan, tuple[int, ...]] = {}
        self._lock = threading.Lock()

    def run(self, stream: Stream, plan: Plan, arguments: Sequence[Array], run: Run) -> list[Array]:
        """The results are CuPy arrays if the stream is `on_device`."""
        key = self._key(stream, plan, arguments) if run.timings is None else None
        with self._lock:
            recording = self.recordings.get((stream, key))
        if recording:
            if run.cancellation:
                run.cancellation.check()
            return recording.replay(stream, arguments)
        values = [x if _is_size(x) or isinstance(x, stream.cupy.ndarray) else Mirrored(x) for x in arguments]
        if key is None or not self._repeatable.get(key):
            results = _finished(stream, plan, plan.run(values, run))
            if key is not None:
                self._note(stream, plan, arguments, values)
            return results
        if stream not in self._arenas:
            self._arenas[stream] = Arena(stream.cupy, MOST_ARENA_BYTES)
        arena = self._arenas[stream]
        blocks = len(arena.blocks)
        try:
            return self._run_and_record(stream, plan, arguments, values, run)
        except BaseException:
            stream.spoil()
            raise
        finally:
            self._settle(stream, arena, blocks)

    def _run_and_record(
        self, stream: Stream, plan: Plan, arguments: Sequence[Array], values: list[Any], run: Run
    ) -> list[Array]:
        stream.trace = Trace(self._arenas[stream])
        inputs: dict[int, int] = {}
        for index, argument in enumerate(arguments):
            # A replay fills these before it starts, so they get their memory before any other value does.
            if not _is_size(argument) and argument.dtype in C_TYPES:
                array = stream.empty(argument.shape, argument.dtype)
                _put(stream, argument, inputs.setdefault(index, array.data.ptr))
                values[index] = Mirrored(argument, array) if isinstance(values[index], Mirrored) else array
        outputs = plan.run(values, run)
        if not stream.on_device and any(getattr(value, "nbytes", 0) > MOST_PINNED_BYTES for value in outputs):
            stream.spoil()
            self._note(stream, plan, arguments, values)
            return stream.collect(outputs)
        places = [_place_of(stream, value) for value in outputs]
        results = _results(stream, places)
        trace = stream.trace
        key = self._note(stream, plan, arguments, values)
        if key is None or trace is None:
            stream.spoil()
            return results
        try:
            recording = _Recording(stream, trace, inputs, places) if trace.actions else None
        except (RuntimeError, MemoryError) as error:  # The answer is already in hand, and the next run finds a fault.
            self._verdicts.drop("A CUDA graph", FAILED, f"It could not be captured: {error}")
            recording = None
        with self._lock:
            self._repeatable[key] = recording is not None and _share(recording) <= 1 / 4
            if recording and self._repeatable[key]:
                self.recordings[stream, key] = recording
            else:
                stream.spoil()
        return results

    def _settle(self, stream: Stream, arena: Arena, blocks: int) -> None:
        """After a traced run. If nothing was recorded, the arena lets go of what it took beyond its first `blocks`."""
        if stream.trace is None:
            arena.shrink(blocks)
        with self._lock:
            kept = sum(recording.kept_bytes for recording in self.recordings.values())
            self.memory = kept + sum(each.size for each in list(self._arenas.values()))

    def _key(self, stream: Stream, plan: Plan, arguments: Sequence[Array]) -> Hashable:
        """None if the run is not to be recorded."""
        if not self._enabled:
            return None
        places = self._read_on_host.get(plan)
        read = [arguments[index] for index in places or ()]
        # The bytes of an array of strings are only their addresses.
        if any(isinstance(value, stream.cupy.ndarray) or value.dtype.hasobject for value in read):
            return None
        if _bytes_in(read) > _MOST_KEY_BYTES or _bytes_in(arguments) > _MOST_ARGUMENT_BYTES:
            return None
        shapes = tuple([int(value) if _is_size(value) else value.shape for value in arguments])
        return plan, stream.on_device, shapes, places, *(sha256(array.tobytes()).digest() for array in read)

    def _note(self, stream: Stream, plan: Plan, arguments: Sequence[Array], values: Sequence[Any]) -> Hashable:
        """Learn from a run which arguments the host reads, and whether it could be replayed. Gives its key."""
        read = {index for index, value in enumerate(values) if isinstance(value, Mirrored) and value.read_on_host}
        with self._lock:
            if len(self._repeatable) >= _MOST_SIGHTINGS:
                self._repeatable.clear()
                self._read_on_host.clear()
            self._read_on_host[plan] = tuple(sorted(read.union(self._read_on_host.get(plan, ()))))
            if (key := self._key(stream, plan, arguments)) is not None:
                # A key that has failed once is not traced again.
                self._repeatable[key] = stream.repeatable and self._repeatable.get(key, True)
        return key


def _put(stream: Stream, argument: Array, address: int) -> None:
    if isinstance(argument, stream.cupy.ndarray):
        stream.move(address, argument.data.ptr, argument.nbytes, WITHIN_CARD)
    else:
        stream.send(argument, address)


def _place_of(stream: Stream, output: Any) -> _Place | Array:
    """Where it lies on the card; or if it is only on the host, a copy."""
    if isinstance(output, Mirrored) and output.device is not None:
        output = output.device
    if isinstance(output, stream.cupy.ndarray):
        return _Place(output.data.ptr, output.shape, output.dtype)
    return np.array(stream.host(output), order="C")


def _results(stream: Stream, outputs: Sequence[Any]) -> list[Array]:
    """Finish a run, with copies of the outputs that lie in an arena."""
    if not stream.on_device:
        staged = [stream.fetch(*output) if isinstance(output, _Place) else output for output in outputs]
        stream.finish()
        return [np.array(array, order="C") for array in staged]
    copies = []
    for output in outputs:
        if isinstance(output, _Place):
            copies.append(stream.cupy.empty(output.shape, output.dtype))
            stream.move(copies[-1].data.ptr, output.address, copies[-1].nbytes, WITHIN_CARD)
        else:
            copies.append(output.copy())
    with stream.aside():
        copies = [stream.device(copy) if copy.dtype in C_TYPES else copy for copy in copies]
    stream.finish()
    return copies


def _finished(stream: Stream, plan: Plan, outputs: Sequence[Any]) -> list[Array]:
    """Finish a run whose outputs belong to nobody else."""
    if not stream.on_device:
        return stream.collect(outputs)
    results = [
        stream.device(value) if node.dtype in C_TYPES else np.array(stream.host(value))
        for node, value in zip(plan.outputs, outputs, strict=True)
    ]
    stream.finish()
    return results


def _bytes_in(values: Sequence[Any]) -> int:
    return sum([value.nbytes for value in values if type(value) is not int])


def _is_size(value: Any) -> bool:
    """Scalar integers and truth values are always read on the host."""
    return type(value) is int or (not value.ndim and value.dtype.kind in "ib")
