"""The card that the doubles of CuPy, cuBLAS and cuDNN share: its memory, its streams and its clock."""

import bisect
import threading
import weakref

import cupy as real
import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
GUARD = 64
ALIGNMENT = 256
_lock = threading.RLock()
thread = threading.local()


class Machine:
    """What a test can set and read."""

    def __init__(self):
        self.cards, self.processors, self.free_bytes, self.broken = 1, 4, 1 << 40, False
        self.capability, self.architectures, self.captures = 90, (75, 90), True
        self.sources, self.compute_types, self.contexts = [], set(), set()
        self.launches = self.replays = self.downloads = self.uploads = 0
        self.milliseconds = {"product kernel": 1.0, "other kernel": 0.01, "cuBLAS": 0.1, "cuBLASLt": 0.05, "cuDNN": 0.2}
        """What each kind of work takes on the card's clock."""
        self.clock = 0.0
        self.faults = {}
        """By library: "missing", "fails", "has no kernel", "is wrong", "drops NaN", "uses TF32" or "crashes"."""
        self.calls = []
        """For each piece of work that a library has done, its name and some words that describe the work."""


machine = Machine()


class _Blocks:
    """Live allocations, by address."""

    def __init__(self):
        self.starts, self.blocks = [], {}

    def allocate(self, size):
        block = np.full(size + 2 * GUARD + ALIGNMENT, 0xFF, np.uint8)
        before = GUARD + -(block.ctypes.data + GUARD) % ALIGNMENT
        start = block.ctypes.data + before
        with _lock:
            if start not in self.blocks:
                bisect.insort(self.starts, start)
            self.blocks[start] = weakref.ref(block), before, size
        return block[before : before + size]

    def holding(self, address, size=0):
        """The allocation, between its two guards."""
        with _lock:
            while at := bisect.bisect(self.starts, address):
                start = self.starts[at - 1]
                reference, before, length = self.blocks[start]
                if (block := reference()) is not None:
                    assert address + size <= start + length, "The access is outside its allocation."
                    return block[before - GUARD : before + length + GUARD]
                del self.blocks[start], self.starts[at - 1]
        raise AssertionError("The address is not in live memory of this kind.")


device_memory, pinned_memory = _Blocks(), _Blocks()


def strided(address, dtype, shape, steps):
    """Device memory, as a library sees it. Steps count elements."""
    dtype = np.dtype(dtype)
    assert min(shape) > 0 and min(steps) >= 0 and address % dtype.itemsize == 0
    size = (sum((length - 1) * step for length, step in zip(shape, steps, strict=True)) + 1) * dtype.itemsize
    block = device_memory.holding(address, size)
    return np.ndarray(shape, dtype, block, address - block.ctypes.data, [step * dtype.itemsize for step in steps])


def as_tf32(array):
    """With 10 bits after the point."""
    return (np.array(array, np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32)


def library_relu(library, array):
    return np.fmax(array, 0) if machine.faults.get(library) == "drops NaN" else np.maximum(array, 0)


def submit_library_work(library, stream, words, find, compute):
    """`find()` gives the result's array and then the operands, and `compute(*operands)` the result's values."""

    @np.errstate(all="ignore")
    def work():
        result, *operands = find()
        values = compute(*operands)
        if machine.faults.get(library) == "is wrong":
            values[(-1,) * values.ndim] += 1
        result[...] = values
        machine.broken |= machine.faults.get(library) == "crashes"
        machine.calls.append((library, *words))

    streams[stream].submit(work, find(), kind=library)


def current(name, default):
    return getattr(thread, name, default)


def use_device():
    """As any call of CUDA's runtime does, this takes a context on the thread's device."""
    thread.has_context = True
    machine.contexts.add(current("device", 0))


def set_device(device):
    """Since CUDA 12 it takes a context at once."""
    assert 0 <= device < max(machine.cards, 2)
    thread.device = device
    use_device()


class Event:
    def __init__(self):
        self.time = None


def get_elapsed_time(start_event, end_event):
    if None in (start_event.time, end_event.time):
        raise real.cuda.runtime.CUDARuntimeError(600)
    return end_event.time - start_event.time


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.queue, self.captured = 0 if null else id(self), [], None
        streams[self.ptr] = self

    def __enter__(self):
        thread.streams = (*current("streams", ()), self)
        return self

    def __exit__(self, *_):
        thread.streams = thread.streams[:-1]

    def submit(self, work, *blocks, kind=None):
        """A graph holds addresses only, so its work must find its memory again each time."""
        if self.captured is None:
            self.queue.append((work, kind, blocks))
        else:
            self.captured.append((work, kind))

    def record(self, event=None):
        event = Event()
        self.submit(lambda: setattr(event, "time", machine.clock), kind="event")
        return event

    def synchronize(self):
        assert self.captured is None, "A stream cannot be waited for, or used by CuPy, while it is captured."
        with _lock:
            queue, self.queue = self.queue, []
            events = [number for number, (_, kind, _) in enumerate(queue) if kind == "event"] or [0]
            for number, (work, kind, _) in enumerate(queue):
                # Work between events is only being timed. Running it too would make the tests several times slower.
                if not machine.broken and (kind == "event" or not events[0] < number < events[-1]):
                    work()
                machine.clock += machine.milliseconds.get(kind, 0)
        if machine.broken:
            raise real.cuda.runtime.CUDARuntimeError(700)

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        if not machine.captures:
            raise real.cuda.runtime.CUDARuntimeError(901)
        return graph


streams = weakref.WeakValueDictionary()
_null_stream = Stream(null=True)


def get_current_stream(device_id=-1):
    return (current("streams", ()) or [_null_stream])[-1]


class Graph:
    def __init__(self, works):
        self.works = works

    def launch(self, stream=None):
        machine.replays += not any(kind == "event" for _, kind, _ in stream.queue)
        for work, kind in self.works:
            stream.submit(work, kind=kind)
