"""Memory for recorded runs. A recording holds addresses, so that memory must never go back to CuPy while it lives."""

import weakref
from collections import defaultdict
from typing import Any

from graphmill_engine.core.node import Array, DType

_SMALLEST_BLOCK = 512


class _Lease:
    """Lives as long as any array on one block does."""


class Arena:
    """Blocks that are lent out again once their arrays have gone. Runs that never overlap can share them all.

    A block's size is a power of two, so that runs of many batch sizes find the same few. A private `cupy.MemoryPool`
    would not do: it gives its free blocks back when the card is full.
    """

    def __init__(self, cupy: Any, room: int) -> None:
        self._cupy, self._room = cupy, room
        self.blocks: list[Array] = []
        self._free: defaultdict[int, list[Array]] = defaultdict(list)

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def shrink(self, count: int) -> None:
        """Keep only the first so many blocks. No array on those may be used again."""
        self._room += sum(block.size for block in self.blocks[count:])
        del self.blocks[count:]
        self._free = defaultdict(list)
        for block in self.blocks:
            self._free[block.size].append(block)

    def empty(self, shape: tuple[int, ...], dtype: DType, size: int) -> Array | None:
        """An uninitialised array of `size` bytes. None if there is no room."""
        rounded = max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK)
        free = self._free[rounded]
        if not free:
            if rounded > self._room:
                return None
            self.blocks.append(self._cupy.empty((rounded,), "uint8"))
            free.append(self.blocks[-1])
            self._room -= rounded
        block, lease, cuda = free.pop(), _Lease(), self._cupy.cuda
        weakref.finalize(lease, free.append, block).atexit = False
        memory = cuda.UnownedMemory(block.data.ptr, size, lease, block.device.id)
        return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))
