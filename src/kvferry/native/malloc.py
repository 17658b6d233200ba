"""Keeping glibc's heap small in a process of our own. With another C library these do nothing."""

import ctypes

_libc = ctypes.CDLL(None)
_ARENA_MAX = -8


def use_one_arena() -> None:
    """Otherwise each of up to eight arenas a core keeps the largest buffers that it has freed."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_ARENA_MAX, 1)


def return_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
