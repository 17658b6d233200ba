"""The `cma` link: the kernel copies straight from another process's own memory."""

import errno
import sys

import numpy as np

from kvferry.kv.spans import Spans
from kvferry.memory.parallel import Control, claim, fail, fill_iovecs, job_at, run_shared
from kvferry.native.jit import thread_main
from kvferry.native.libc import IOV_MAX, last_errno, process_vm_readv


def _read_chunks(address: int) -> int:
    job, source, target = job_at(address)
    remote, local = np.empty((IOV_MAX, 2), np.int64), np.empty((IOV_MAX, 2), np.int64)
    start, stop = claim(job)
    while start < stop:
        local_count = fill_iovecs(local, target, start, stop)
        remote_count = fill_iovecs(remote, source, start, stop)
        moved = process_vm_readv(
            job.handle, local.ctypes.data, local_count, remote.ctypes.data, remote_count, 0
        )
        if moved <= 0:
            return fail(job, last_errno() if moved else errno.EFAULT)
        start += moved
        if start == stop:
            start, stop = claim(job)
    return 0


_read_worker = thread_main(_read_chunks) if sys.platform == "linux" else None


def read(pid: int, source: Spans, target: Spans, control: Control) -> None:
    run_shared(_read_worker, source, target, pid, control)


def obstacle(pid: int, boot_address: int, boot: bytes) -> str | None:
    """Why the process cannot be read, found by trying to read its boot identity."""
    if not pid:
        return "the peer is in another pid namespace"
    seen = np.zeros(len(boot), np.uint8)
    source, target = (
        np.array([[address, len(boot)]], np.int64) for address in (boot_address, seen.ctypes.data)
    )
    try:
        read(pid, source, target, Control())
    except OSError as error:
        return (
            f"process_vm_readv failed ({error.strerror}); it needs the same user, and "
            "CAP_SYS_PTRACE under Yama or a container's seccomp profile"
        )
    return None if seen.tobytes() == boot else "another process holds the peer's socket"
