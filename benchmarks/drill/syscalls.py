"""System calls that fail inside a role's process while the conductor asks for it.

Run as a module, this is the `kvferry` command with the failures installed.
"""

import _thread
import errno
import functools
import mmap
import os
import sys
import threading

import msgspec

from benchmarks.drill.journal import Journal
from benchmarks.drill.plan import EIO, EMFILE, ENOSPC, SYSCALL_FAULTS, THREAD_LIMIT, Plan
from kvferry.cli.main import main

_MONITORING_TOOL_ID = 4


def set_active_fault(plan, role, kind):
    """Make `role` fail the calls that the fault `kind` covers, or none if `kind` is None."""
    path = plan.path(f"{role}.fault")
    path.touch()
    with path.open("r+b") as file:
        file.write(_encode_fault(kind))


def _encode_fault(kind):
    return bytes([(None, *SYSCALL_FAULTS).index(kind)])


class SyscallInjector:
    """Wraps this process's file and thread functions, and journals each error that a fault causes.

    The conductor causes EMFILE itself, with prlimit, so that error is only counted here.
    """

    def __init__(self, plan, role):
        self._role = role
        self._journal = Journal(plan)
        with plan.path(f"{role}.fault").open("rb") as file:
            self._active_fault = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ)

    def install(self):
        for name in "pwrite", "fsync":
            self._wrap(os, name, ENOSPC)
        self._wrap(os, "open", ENOSPC, _creates_disk_tier_file)
        for name in "pwrite", "pread", "fsync":
            self._wrap(os, name, EIO)
        for name in "open", "unlink":
            self._wrap(os, name, EIO, _names_disk_tier_file)
        self._wrap(threading, "_start_joinable_thread", THREAD_LIMIT)
        self._wrap(_thread, "start_new_thread", THREAD_LIMIT)
        monitoring = sys.monitoring
        monitoring.use_tool_id(_MONITORING_TOOL_ID, "drill")
        monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.RAISE, self._on_raise)
        monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.RAISE)

    def _wrap(self, module, name, kind, is_affected=lambda *args, **kwargs: True):
        function = getattr(module, name)
        code = _encode_fault(kind)

        @functools.wraps(function)
        def call_or_fail(*args, **kwargs):
            if self._active_fault[:] == code and is_affected(*args, **kwargs):
                self._journal.write_injected_error(self._role, kind)
                raise _create_error(kind)
            return function(*args, **kwargs)

        setattr(module, name, call_or_fail)

    def _on_raise(self, code, instruction_offset, error):
        """Called for each frame that `error` passes through."""
        is_emfile = isinstance(error, OSError) and error.errno == errno.EMFILE
        if is_emfile and not hasattr(error, "is_journaled"):
            error.is_journaled = True
            self._journal.write_injected_error(self._role, EMFILE)


def _names_disk_tier_file(path, *args, **kwargs):
    return "kvferry-format" in str(path)


def _creates_disk_tier_file(path, flags, *args, **kwargs):
    return bool(flags & os.O_CREAT) and _names_disk_tier_file(path)


def _create_error(kind):
    if kind == THREAD_LIMIT:
        return RuntimeError("can't start new thread")
    error_number = getattr(errno, kind)
    return OSError(error_number, os.strerror(error_number))


if __name__ == "__main__":
    role_name, plan_json = sys.argv[1:3]
    SyscallInjector(msgspec.json.decode(plan_json, type=Plan), role_name).install()
    del sys.argv[1:3]
    main()
