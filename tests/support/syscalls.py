"""Failure injection for the system calls of the disk tier."""

import os
import sys
import threading

from kvferry.store.disk import folder, reading

_FUNCTIONS = (
    *("open", "stat", "fstat", "fstatvfs", "pread", "pwrite"),
    *("fsync", "unlink", "utime", "close"),
)


class SyscallInjector:
    """Wraps `os` as the disk tier sees it, and the kernel that reads data files.

    A call site is a tuple of the system call's name and the source lines that led to it.
    """

    def __init__(self, monkeypatch):
        self.call_sites = {}  # in the order in which they were first reached
        self.failure_count = 0
        self._lock = threading.Lock()
        self.recover()
        for name in _FUNCTIONS:
            setattr(self, name, self._wrap(name, getattr(os, name)))
        monkeypatch.setattr(folder, "os", self)
        monkeypatch.setattr(reading, "read_blocks", self._wrap("read_blocks", reading.read_blocks))

    def __getattr__(self, name):
        return getattr(os, name)

    def fail(self, error, where, times=sys.maxsize):
        """Raise `error` at the next `times` call sites for which `where(call_site)` is true."""
        self._error = error
        self._where = where
        self._remaining_count = times

    def recover(self):
        self._remaining_count = 0

    def _wrap(self, name, function):
        def call(*args, **options):
            if not self._take_failure((name, *_get_source_lines())):
                return function(*args, **options)
            if name == "close":  # Linux releases the descriptor even if close fails
                function(*args)
            if name == "read_blocks" and isinstance(self._error, OSError):
                return self._error.errno
            raise self._error

        return call

    def _take_failure(self, call_site):
        with self._lock:
            self.call_sites[call_site] = None
            if not self._remaining_count or not self._where(call_site):
                return False
            self._remaining_count -= 1
            self.failure_count += 1
            return True


def make_os_error(error_number):
    return OSError(error_number, os.strerror(error_number))


def _get_source_lines():
    """Return "function:line" for the innermost frames in the disk tier's package."""
    lines = []
    frame = sys._getframe()
    while frame:
        module = frame.f_globals["__name__"]
        if module.startswith("kvferry.store.disk.") and not module.endswith("io_runner"):
            lines.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        frame = frame.f_back
    return lines[:3]
