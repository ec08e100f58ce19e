"""Memory with an unreadable page on each side, so that a kernel that strays from a buffer kills the test."""

import ctypes
import mmap

import numpy as np

from graphmill_engine.targets.cpu.memory import Allocator
from graphmill_engine.targets.cpu.target import CpuTarget

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(shape, dtype, at_end):
    """An array that ends where a guard page begins, or begins where one ends."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inner = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF  # NaN, so that reading what was never written shows too.
    for offset in 0, mmap.PAGESIZE + inner:
        assert _protect(memory.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, memory, mmap.PAGESIZE + (inner - size if at_end else 0))


def guarded_target(at_end, threads=1, processor=None):
    class Guarded(Allocator):
        def scratch(self, counts):
            self.blocks = [guarded([count], np.uint8, at_end) for count in counts]
            return [block.ctypes.data for block in self.blocks]

        def result(self, number, shape, dtype, count):
            return guarded(shape, dtype, at_end)

        @staticmethod
        def operand(array):
            array = np.asarray(array)
            copy = guarded(array.shape, array.dtype, at_end)
            copy[...] = array
            return copy

    backend = CpuTarget(threads, processor)
    backend.allocator = Guarded
    return backend
