"""Anonymous shared memory. It has no name, so the kernel frees it with its last user."""

import contextlib
import ctypes
import fcntl
import math
import mmap
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvferry.errors import LayoutError, LimitError
from kvferry.memory.buffers import is_torch
from kvferry.memory.headroom import require_headroom
from kvferry.native.interrupts import Mutex
from kvferry.settings import MIB

HUGE_PAGE_BYTES = 2 * MIB

_POPULATE_STEP_BYTES = 16 * HUGE_PAGE_BYTES
_POPULATE_POLL_S = 0.001
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25
# Builds of Python for old systems, such as conda-forge's, lack these and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1034, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)
CAN_SHARE = hasattr(_libc, "memfd_create")
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()
_arenas_lock = Mutex()


def _mmap(address: int | None, nbytes: int, protection: int, flags: int, fd: int) -> int:
    result: int = _libc.mmap(address, nbytes, protection, flags, fd, 0)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def new_memory_file() -> int:
    fd: int = _libc.memfd_create(b"kvferry", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd == -1:
        raise LimitError(
            f"Cannot make shared memory: {os.strerror(ctypes.get_errno())}. Each allocation takes "
            "a file descriptor, so make fewer and larger ones, or raise `ulimit -n`."
        )
    return fd


def _unmap(address: int, nbytes: int, first: list[Callable[[], None]]) -> None:
    for action in first:
        action()
    _libc.munmap(address, nbytes)


class Mapping:
    """Memory mapped until this object dies, aligned so that huge pages can back it."""

    def __init__(self, fd: int | None, nbytes: int, *, writable: bool) -> None:
        reserved = nbytes + HUGE_PAGE_BYTES
        start = _mmap(None, reserved, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
        # Not at exit, when other threads may still be copying.
        self.before_unmapping: list[Callable[[], None]] = []
        weakref.finalize(self, _unmap, start, reserved, self.before_unmapping).atexit = False
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        flags = mmap.MAP_SHARED | _MAP_FIXED | (mmap.MAP_ANON if fd is None else 0)
        aligned = start + -start % HUGE_PAGE_BYTES
        self.address = _mmap(aligned, nbytes, protection, flags, -1 if fd is None else fd)
        self.nbytes = nbytes


def map_received(fd: int, *, writable: bool) -> Mapping:
    """Maps all of another process's arena."""
    if not fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK:
        raise OSError("the peer could shrink it, which would crash this process")
    return Mapping(fd, os.fstat(fd).st_size, writable=writable)


class Arena(Mapping):
    """Zeroed memory that processes given `fd` can map."""

    def __init__(self, nbytes: int) -> None:
        unit = HUGE_PAGE_BYTES if nbytes >= HUGE_PAGE_BYTES else mmap.PAGESIZE
        nbytes = max(unit, nbytes + -nbytes % unit)
        self.id = os.urandom(16)
        self.fd = None
        if CAN_SHARE:
            self.fd = new_memory_file()
            weakref.finalize(self, os.close, self.fd).atexit = False
            os.ftruncate(self.fd, nbytes)
            fcntl.fcntl(self.fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        super().__init__(self.fd, nbytes, writable=True)
        self.populated_bytes = 0
        self._populating = threading.Lock()

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False)}

    def populate(self, stop: int) -> None:
        """Backs the first `stop` bytes, with huge pages if possible, leaving contents alone."""
        while self.populated_bytes < min(stop, self.nbytes):
            # Locks are not fair, and another thread may keep this one until all is backed.
            if self._populating.acquire(timeout=_POPULATE_POLL_S):
                try:
                    self._populate_next()
                finally:
                    self._populating.release()

    def _populate_next(self) -> None:
        start = self.populated_bytes
        length = min(_POPULATE_STEP_BYTES, self.nbytes - start)
        if self.fd is not None and length:
            # Where these calls fail, the pages are faulted in on first use instead.
            with contextlib.suppress(OSError):
                for offset in range(start, start + length, HUGE_PAGE_BYTES):
                    os.posix_fallocate(self.fd, offset, 1)  # an empty range cannot collapse
            if _libc.madvise(self.address + start, length, _MADV_COLLAPSE):
                _libc.madvise(self.address + start, length, _MADV_POPULATE_WRITE)
        self.populated_bytes += length


def allocate(shape: int | Sequence[int], dtype: Any) -> Any:
    """A zeroed array in an arena of its own, or a tensor if `dtype` is torch's."""
    for_torch = is_torch(dtype, "dtype")
    try:
        dtype = dtype if for_torch else np.dtype(dtype)
        sizes = tuple(map(operator.index, np.atleast_1d(shape).tolist()))
    except TypeError as error:
        raise LayoutError(f"Pass a shape of whole numbers and a dtype: {error}") from None
    if min(sizes, default=0) <= 0 or (not for_torch and (dtype.hasobject or not dtype.itemsize)):
        raise LayoutError(f"Cannot allocate {dtype}{list(sizes)}. Use sizes above 0 and numbers.")
    nbytes = math.prod(sizes) * dtype.itemsize
    require_headroom(nbytes, "An allocation", "Allocate fewer blocks, or raise the limit.")
    arena = Arena(nbytes)
    arena.populate(nbytes)
    if CAN_SHARE:
        with _arenas_lock:
            _arenas.add(arena)
    raw: Any = np.asarray(arena)[:nbytes]
    return (sys.modules["torch"].from_numpy(raw) if for_torch else raw).view(dtype).reshape(sizes)


def arenas_holding(addresses: Sequence[int]) -> list[Arena]:
    """The arena from `allocate` around each address. Empty unless every address has one."""
    with _arenas_lock:
        arenas = list(_arenas)
    found = [
        arena
        for address in addresses
        for arena in arenas
        if 0 <= address - arena.address < arena.nbytes
    ]
    return found if len(found) == len(addresses) else []
