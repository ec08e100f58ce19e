"""Replaying a run as one CUDA graph, once its shapes have come twice.

The second run is traced while it runs as usual. Only the traced launches are then captured, so capture never meets
an allocation, a copy from the host or CuPy's own code. Whatever the host computed in that run is frozen in the
recording; so the key holds the contents of every argument that the host has read, such as sequence lengths.
"""

import logging
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from graphmill_engine.compiler.plan import Plan, Run
from graphmill_engine.core.node import Array
from graphmill_engine.targets.cuda.streams import Mirrored, Stream, Trace

log = logging.getLogger("graphmill.cuda")

MOST_RECORDINGS = 32
MOST_BYTES = 1 << 30
_MOST_BYTES_EACH = 256 << 20
"""A run that needs more is bound by its kernels rather than by their launches."""
_MOST_ACTIONS = 20_000
_MOST_KEY_BYTES = 64 << 10
_MOST_SIGHTINGS = 1024


class _Recording:
    def __init__(self, stream: Stream, trace: Trace, arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.trace, self.checks = trace, stream.checks
        self.memory: int = sum(array.nbytes for array in trace.arrays)
        self.inputs = [
            (index, stream.pinned(value.device.shape, value.device.dtype), value.device)
            for index, value in enumerate(arguments)
            if isinstance(value, Mirrored) and value.device is not None
        ]
        self.outputs = [
            (value, stream.pinned(value.shape, value.dtype))
            if isinstance(value, stream.cupy.ndarray)
            else (None, np.array(stream.host(value), order="C"))
            for value in outputs
        ]
        stream.handle.begin_capture()
        try:
            for action in trace.actions:
                action()
        finally:
            self.graph = stream.handle.end_capture()

    def replay(self, stream: Stream, arguments: Sequence[Array]) -> list[Array]:
        for index, staging, device in self.inputs:
            stream.send(arguments[index], staging, device)
        self.graph.launch(stream.handle)
        for device, staging in self.outputs:
            if device is not None:
                stream.fetch(device, staging)
        stream.checks = self.checks
        stream.finish()
        return [staging.copy() for _, staging in self.outputs]


class Replayer:
    """Runs one program's plans on host arrays, and keeps a bounded number of recordings."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        least = MOST_BYTES / MOST_RECORDINGS  # What a small one counts as, so that their number is bounded too.
        self._recordings: LRUCache[Hashable, _Recording] = LRUCache(MOST_BYTES, lambda item: max(item.memory, least))
        self._repeatable: dict[Hashable, bool] = {}
        self._read_on_host: dict[Plan, tuple[int, ...]] = {}
        self._lock = threading.Lock()

    @property
    def memory(self) -> int:
        with self._lock:
            return sum(recording.memory for recording in self._recordings.values())

    def run(self, stream: Stream, plan: Plan, arguments: Sequence[Array], run: Run) -> list[Array]:
        key = self._key(stream, plan, arguments) if run.timings is None else None
        with self._lock:
            recording = self._recordings.get(key)
        if recording:
            if run.cancellation:
                run.cancellation.check()
            return recording.replay(stream, arguments)
        if self._repeatable.get(key):
            stream.trace = Trace(_MOST_BYTES_EACH)
        values = [value if _is_size(value) else Mirrored(value) for value in arguments]
        outputs = plan.run(values, run)
        results = stream.collect(outputs)
        if key is not None:
            self._learn(stream, plan, arguments, values, outputs)
        return results

    def _key(self, stream: Stream, plan: Plan, arguments: Sequence[Array]) -> Hashable:
        """None if the run is not to be recorded. A recording uses its stream's workspace, so it belongs to that."""
        places = self._read_on_host.get(plan)
        read = [np.asarray(arguments[index]) for index in places or ()]
        if not self._enabled or sum(array.nbytes for array in read) > _MOST_KEY_BYTES:
            return None
        shapes = tuple([int(value) if _is_size(value) else np.shape(value) for value in arguments])
        return stream, plan, shapes, places, *(array.tobytes() for array in read)

    def _learn(
        self, stream: Stream, plan: Plan, arguments: Sequence[Array], values: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        read = {index for index, value in enumerate(values) if isinstance(value, Mirrored) and value.read_on_host}
        with self._lock:
            if len(self._repeatable) >= _MOST_SIGHTINGS:
                self._repeatable.clear()
                self._read_on_host.clear()
            self._read_on_host[plan] = tuple(sorted(read.union(self._read_on_host.get(plan, ()))))
            if (key := self._key(stream, plan, arguments)) is None:
                return
            trace, seen = stream.trace, key in self._repeatable
            # A key gets one chance to be recorded: a second sighting that fails is not traced again.
            self._repeatable[key] = stream.repeatable and not seen
        if trace is None or not 0 < len(trace.actions) <= _MOST_ACTIONS:
            return
        try:
            recording = _Recording(stream, trace, values, outputs)
        except (RuntimeError, MemoryError) as error:  # The answer is already in hand, and the next run finds a fault.
            log.warning("A CUDA graph could not be captured: %s", error)
            return
        with self._lock:
            self._recordings[key] = recording
            self._repeatable.pop(key, None)  # Should the recording be dropped, its key starts afresh.


def _is_size(value: Any) -> bool:
    """Scalar integers and truth values are always read on the host."""
    return type(value) is int or (not np.ndim(value) and np.asarray(value).dtype.kind in "ib")
