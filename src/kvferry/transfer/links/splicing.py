"""Sending pages to a socket by reference, so that only the receiver copies them.

The receiver sees what they hold when it reads, which is later than the send returns. So this is a
one-sided read, and may be used only for memory that stays leased until the receiver has answered.
"""

import errno
import fcntl
import os
import signal
import sys
from typing import Any

import numpy as np

from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory.parallel import fill_iovecs, is_stopped
from kvferry.native import libc
from kvferry.native.jit import Ints, macro, subroutine
from kvferry.settings import KIB
from kvferry.transfer.channel import Channel

# Below these, a pipe and a reference to each page cost more than the copy.
_MIN_BYTES, _MIN_UNIX_SPAN_BYTES, _MIN_TCP_SPAN_BYTES = 256 * KIB, 4 * KIB, 512 * KIB
_PIPE_BYTES = 256 * KIB
_SET_PIPE_SIZE, _CLOSE_ON_EXEC = getattr(fcntl, "F_SETPIPE_SZ", 0), os.O_CLOEXEC
_SIGPIPE_BIT = 1 << signal.SIGPIPE - 1


def is_worthwhile(channel: Channel, spans: Spans) -> bool:
    span_bytes = _MIN_UNIX_SPAN_BYTES if channel.is_local else _MIN_TCP_SPAN_BYTES
    is_large = total_bytes(spans) >= max(_MIN_BYTES, span_bytes * len(spans))
    return is_large and not channel.tls and sys.platform == "linux"


@subroutine
def splice_some(job: Any, spans: Spans, iovecs: Ints, ends: Any) -> int:
    """Moves `job.start` on, and gives an errno if the peer stalled. Call it with signals blocked.

    After any other failure, such as a sandbox that forbids these calls, the caller copies the rest.
    """
    if libc.pipe2(ends.ctypes.data, _CLOSE_ON_EXEC):
        return 0
    outlet, inlet, waiting, code = ends[0], ends[1], 0, 0
    has_room = libc.fcntl(inlet, _SET_PIPE_SIZE, _PIPE_BYTES) > 0
    while has_room and job.start < job.stop and not is_stopped(job):
        if not waiting:
            count = fill_iovecs(iovecs, spans, job.start, min(job.stop, job.start + _PIPE_BYTES))
            waiting = libc.vmsplice(inlet, iovecs.ctypes.data, count, 0)
            if waiting <= 0:
                break
        sent = libc.splice(outlet, 0, job.handle, 0, waiting, 0)
        if sent <= 0:
            code = errno.EAGAIN if libc.last_errno() == errno.EAGAIN else 0
            break
        job.start, waiting = job.start + sent, waiting - sent
    libc.close(outlet)
    libc.close(inlet)
    return code


@macro
def discard_sigpipe() -> None:
    """Unlike a send, a splice cannot be told to raise none, and it may be fatal here."""
    wanted, no_time = np.zeros(libc.SIGSET_WORDS, np.int64), np.zeros(2, np.int64)
    wanted[0] = _SIGPIPE_BIT
    libc.sigtimedwait(wanted.ctypes.data, 0, no_time.ctypes.data)
