"""Memory that kernels read quickly."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_SHORT_ROW, _FEW = 4, 1024


def lay_out(counts: Sequence[int]) -> list[int]:
    """Where each buffer of so many bytes starts, and then their end."""
    # The odd line keeps buffers of equal size out of the same cache sets.
    return [0, *accumulate(count + -count % ALIGNMENT + ALIGNMENT for count in counts)]


def carve(counts: Sequence[int], *, huge: bool = False) -> list[NDArray[np.uint8]]:
    """Uninitialised buffers of so many bytes, each starting on a cache line, cut from one block.

    numpy asks the system for huge pages from 4 MiB up. With `huge`, a block of 1 MiB is padded so as to get them too.
    """
    offsets = lay_out(counts)
    alignment = _HUGE_PAGE if huge and offsets[-1] >= _HUGE_PAGE // 2 else ALIGNMENT
    block = np.empty(offsets[-1] + -offsets[-1] % alignment + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return [block[start + offset : start + offset + count] for offset, count in zip(offsets, counts, strict=False)]


def has_short_rows(array: NDArray[Any]) -> bool:
    """Whether numpy would be slow to copy it: it spends some nanoseconds on each row, however short."""
    return array.ndim > 1 and 1 < array.shape[-1] <= _SHORT_ROW and array.size > _FEW and not array.flags.c_contiguous


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target[...] = source`, for a contiguous target of the source's shape. Packed weights often have short rows."""
    if not has_short_rows(source) or source.dtype != target.dtype or source.dtype.hasobject:
        target[...] = source
    elif source.strides[-1] == source.itemsize and (row_bytes := source.shape[-1] * source.itemsize) in (2, 4, 8):
        target.view(f"u{row_bytes}")[...] = source.view(f"u{row_bytes}")
    else:
        for index in range(source.shape[-1]):
            target[..., index] = source[..., index]
