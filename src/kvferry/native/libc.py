"""The C library and the interpreter, as kernels call them. Pointers are passed as integers."""

import sys
from typing import Any

from numba import types

from kvferry.native.intrinsics import load_int
from kvferry.native.jit import helper

IOV_MAX = 1024
SIGSET_WORDS = 16


def _function(name: str, result: Any, arity: int) -> Any:
    return types.ExternalFunction(name, result(*[types.int64] * arity))


memcpy = _function("memcpy", types.int64, 3)
memset = _function("memset", types.int64, 3)
memcmp = _function("memcmp", types.int32, 3)
pread = _function("pread", types.int64, 4)
clock_gettime = _function("clock_gettime", types.int32, 2)
usleep = _function("usleep", types.int32, 1)
poll = _function("poll", types.int32, 3)
sendmsg = _function("sendmsg", types.int64, 3)
recvmsg = _function("recvmsg", types.int64, 3)
pipe2 = _function("pipe2", types.int32, 2)
fcntl = _function("fcntl", types.int32, 3)
close = _function("close", types.int32, 1)
vmsplice = _function("vmsplice", types.int64, 4)
splice = _function("splice", types.int64, 6)
sigtimedwait = _function("sigtimedwait", types.int32, 3)
process_vm_readv = _function("process_vm_readv", types.int64, 6)
pthread_create = _function("pthread_create", types.int32, 4)
pthread_sigmask = _function("pthread_sigmask", types.int32, 3)
pthread_join = _function("pthread_join", types.int32, 2)

_errno_address = _function(
    "__errno_location" if sys.platform == "linux" else "__error", types.int64, 0
)
_save_thread = _function("PyEval_SaveThread", types.int64, 0)
_restore_thread = _function("PyEval_RestoreThread", types.void, 1)


@helper
def last_errno() -> int:
    return int(load_int(_errno_address()))


@helper
def release_gil(is_long: bool) -> int:
    """Releases the GIL for long work only: taking it back from a busy thread costs 5 ms.

    Nothing may raise before the result is given to `restore_gil`.
    """
    return int(_save_thread()) if is_long else 0


@helper
def restore_gil(state: int) -> None:
    if state:
        _restore_thread(state)
