"""A lock in shared memory, which the kernel releases if its holder dies."""

import ctypes
import errno

import numpy as np
from numba import types

from kvferry.native.jit import helper, macro
from kvferry.native.libc import _function, release_gil, restore_gil

MUTEX_BYTES = 128  # more than any C library needs
_SPINS = 2000  # some tens of microseconds, which is what sleeping and waking would cost
_CLOCK_MONOTONIC, _PROCESS_SHARED, _ROBUST = 1, 1, 1
_OWNER_DIED, _BUSY = errno.EOWNERDEAD, errno.EBUSY

_try_lock = _function("pthread_mutex_trylock", types.int32, 1)
_lock_by = _function("pthread_mutex_clocklock", types.int32, 3)
_recover = _function("pthread_mutex_consistent", types.int32, 1)
_unlock = _function("pthread_mutex_unlock", types.int32, 1)


def initialize(address: int) -> None:
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(MUTEX_BYTES)
    if (
        libc.pthread_mutexattr_init(attributes)
        or libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
        or libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
        or libc.pthread_mutex_init(ctypes.c_void_p(address), attributes)
    ):
        raise OSError(errno.ENOTSUP, "this system has no robust locks between processes")


@macro
def lock(address: int, by_ns: int, is_long: bool) -> tuple[bool, int]:
    """Whether it was taken by that monotonic time and, if so, what to give `unlock`.

    A holder may have died at any instruction, so what this guards has to change in single stores.
    """
    gil, code = release_gil(is_long), _BUSY
    for _ in range(_SPINS):
        code = _try_lock(address)
        if code != _BUSY:
            break
    if code == _BUSY:
        restore_gil(gil)
        timespec = np.array([by_ns // 10**9, by_ns % 10**9])
        gil = release_gil(True)
        code = _lock_by(address, _CLOCK_MONOTONIC, np.int64(timespec.ctypes.data))
        timespec[0] = 0  # keeps it alive during the call
    if code == _OWNER_DIED:
        code = _recover(address)
    if code:
        restore_gil(gil)
    return code == 0, gil


@helper
def unlock(address: int, gil: int) -> None:
    _unlock(address)  # first, so that nobody waits while this thread waits for the GIL
    restore_gil(gil)
