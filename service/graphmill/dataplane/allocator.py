"""Advice to glibc's allocator on which freed memory to keep and which to return. Elsewhere it does nothing."""

import ctypes
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def reuse_large_buffers() -> None:
    """Keep freed blocks the size of an image, so that each request does not fault their pages in again."""
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, 8 << 20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 32 << 20)


def release_memory() -> None:
    """Give the system what a removed model held."""
    if _LIBC:
        _LIBC.malloc_trim(0)
