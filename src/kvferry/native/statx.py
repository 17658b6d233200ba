"""File birth times, which `os.stat` omits on Linux."""

import ctypes
import os
import struct
from pathlib import Path

_AT_FDCWD = -100
_STATX_BTIME = 0x800
# Of `struct statx`: stx_mask at offset 0, and stx_btime's seconds and nanoseconds at offset 80.
_STATX = struct.Struct("=I76xqI164x")

_libc = ctypes.CDLL(None)


def get_birth_time_ns(path: Path) -> int | None:
    """Return when the inode at `path` was created, or None if the system does not report it."""
    if not hasattr(_libc, "statx"):  # glibc before 2.28
        return None
    buffer = ctypes.create_string_buffer(_STATX.size)
    if _libc.statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer) != 0:
        return None
    mask, seconds, nanoseconds = _STATX.unpack(buffer.raw)
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else None
