"""Classification of disk errors. Only a permanent failure justifies dropping stored entries."""

import errno
import itertools
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

from kvferry.store.retry import is_resource_error

# The file was removed, or replaced by a directory, a symbolic link, a socket or a pipe.
_MISSING_FILE_ERRNOS = frozenset(
    {errno.ENOENT, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.ESPIPE}
)
_MAX_TRACKED_TARGETS = 4096
# Two separate outages of the device may well hit one target, with no read of it in between.
_PERMANENT_EPISODE_COUNT = 3


def is_missing_file(error: Exception) -> bool:
    """Return whether `error` shows that no regular file has the name that was used."""
    return isinstance(error, OSError) and error.errno in _MISSING_FILE_ERRNOS


def describe_error(error: Exception) -> str:
    """Return the cause of `error` for a message, with the remedy for a lack of descriptors."""
    if not isinstance(error, OSError):
        return type(error).__name__
    remedy = " (raise `ulimit -n`)" if error.errno == errno.EMFILE else ""
    return (error.strerror or str(error)) + remedy


class _FailureHistory(NamedTuple):
    first_time_s: float
    latest_sequence_number: int
    episode_count: int  # runs of failures, with a success on another target between each two


class FailureTracker:
    """Tells a bad sector or file from an outage of the process or the device. Thread-safe.

    A target has failed permanently if its file is missing, or if it has kept failing for
    `timeout_s`, in several episodes between which operations on other targets succeeded.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._histories: dict[Hashable, _FailureHistory] = {}
        self._sequence_numbers = itertools.count(1)
        self._last_success_number = 0
        self._lock = threading.Lock()

    def record_success(self, target: Hashable) -> None:
        if self._histories:
            with self._lock:
                self._histories.pop(target, None)
                self._last_success_number = next(self._sequence_numbers)

    def record_failure(self, target: Hashable, error: OSError) -> bool:
        """Record `error`, and return whether `target` has failed permanently."""
        if is_missing_file(error):
            return True
        if is_resource_error(error):
            return False
        now_s = time.monotonic()
        with self._lock:
            if len(self._histories) >= _MAX_TRACKED_TARGETS:
                self._histories.clear()
            history = self._histories.get(target, _FailureHistory(now_s, -1, 0))
            is_new_episode = self._last_success_number > history.latest_sequence_number
            history = self._histories[target] = history._replace(
                latest_sequence_number=next(self._sequence_numbers),
                episode_count=history.episode_count + is_new_episode,
            )
            has_timed_out = now_s - history.first_time_s > self._timeout_s
            is_permanent = has_timed_out and history.episode_count >= _PERMANENT_EPISODE_COUNT
            if is_permanent:
                del self._histories[target]
            return is_permanent
