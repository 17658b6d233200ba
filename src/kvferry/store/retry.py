"""Retries for system calls and thread starts that fail under temporary resource pressure."""

import errno
import threading
import time
from collections.abc import Callable

from kvferry.errors import LimitError

RETRY_DELAYS_S = (0.01, 0.05, 0.2)

_RESOURCE_ERRNOS = frozenset(
    {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN}
)
_STORAGE_ERRNOS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ETIMEDOUT, errno.ESTALE})


def is_resource_error(error: Exception) -> bool:
    """Return whether `error` reports a shortage of memory or descriptors, whatever the file."""
    if isinstance(error, OSError):
        return error.errno in _RESOURCE_ERRNOS
    return isinstance(error, MemoryError)


def is_transient_error(error: Exception) -> bool:
    """Return whether the system call that raised `error` may succeed if it is repeated."""
    is_storage_error = isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS
    return is_storage_error or is_resource_error(error)


def call_with_retries[T](
    operation: Callable[[], T], is_retryable: Callable[[Exception], bool] = is_transient_error
) -> T:
    """Call the idempotent `operation`, and again after each of `RETRY_DELAYS_S` while it fails."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return operation()
        except Exception as error:
            if not is_retryable(error):
                raise
        time.sleep(delay_s)
    return operation()


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread. Raises LimitError if every attempt fails."""

    def start() -> threading.Thread:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    try:
        return call_with_retries(start, lambda error: isinstance(error, RuntimeError | MemoryError))
    except (RuntimeError, MemoryError) as error:
        raise LimitError(
            f"Cannot start the thread {name}: {error}. Raise `ulimit -u` or the cgroup's pids.max."
        ) from error
