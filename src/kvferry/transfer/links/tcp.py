"""The `tcp` link: spans go to the kernel as iovecs, over several connections at once.

On one host the same code runs over a Unix socket.
"""

import errno
import functools
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvferry.errors import ProtocolError
from kvferry.kv.spans import Spans, total_bytes
from kvferry.memory.parallel import Control, fail, fill_iovecs, is_stopped, job_at, run_lanes
from kvferry.memory.sites import Located
from kvferry.memory.staging import Stage
from kvferry.native.jit import Ints, macro, thread_main
from kvferry.native.libc import IOV_MAX, SIGSET_WORDS, last_errno, pthread_sigmask, recvmsg, sendmsg
from kvferry.transfer.channel import NO_SIGNAL, Channel
from kvferry.transfer.links import packing, splicing

_WAIT_ALL = int(socket.MSG_WAITALL)
_SET_MASK = int(signal.SIG_SETMASK)
_MSGHDR_WORDS, _MSG_IOV, _MSG_IOVLEN = 7, 2, 3

Ranges = Sequence[tuple[int, int]]


def send(
    channels: Sequence[Channel],
    spans: Spans,
    ranges: Ranges,
    control: Control | None = None,
    may_splice: bool = True,
) -> None:
    """Sends one range of the stream on each channel.

    With `may_splice`, the memory must stay unchanged until the receiver has answered.
    """
    splices = may_splice and splicing.is_worthwhile(channels[0], spans)
    _run(_splice_worker if splices else _send_worker, channels, spans, ranges, control)


def receive(
    channels: Sequence[Channel], spans: Spans, ranges: Ranges, control: Control | None = None
) -> None:
    _run(_receive_worker, channels, spans, ranges, control)


def send_lane(
    channel: Channel, source: Located, stage: Stage | None, control: Control, *, packed: bool
) -> None:
    """One lane by itself. Memory on a GPU needs a stage."""

    def send_bytes(spans: Spans) -> None:
        # Staging and packing use their buffers again as soon as the send returns.
        send([channel], spans, [(0, total_bytes(spans))], control, not (stage or packed))

    move = functools.partial(packing.send, send_bytes=send_bytes) if packed else send_bytes
    try:
        if stage:
            stage.send(source, lambda half, _: move(half), control)
        else:
            move(source.spans)
    except BaseException:
        channel.interrupt()  # the message of a GPU's error would be taken for the stream's bytes
        raise


def receive_lane(
    channel: Channel, target: Located, stage: Stage | None, control: Control, *, packed: bool
) -> None:
    def receive_bytes(spans: Spans) -> None:
        receive([channel], spans, [(0, total_bytes(spans))], control)

    unpack = functools.partial(packing.receive, receive_bytes=receive_bytes)
    move = unpack if packed else receive_bytes
    if stage:
        stage.receive(target, lambda half, _: move(half), control)
    else:
        move(target.spans)


def _run(
    worker: Any,
    channels: Sequence[Channel],
    spans: Spans,
    ranges: Ranges,
    control: Control | None,
) -> None:
    sessions = [tls for channel in channels if (tls := channel.tls)]  # a close cannot free them now
    if len(sessions) not in (0, len(channels)):
        raise ProtocolError(f"{channels[0].label} encrypts only some of its connections.")
    handles = [tls.handle for tls in sessions] or [each.socket.fileno() for each in channels]
    lanes = [(handle, *part) for handle, part in zip(handles, ranges, strict=True)]
    try:
        if sessions:
            sessions[0].run_lanes(worker is not _receive_worker, spans, lanes, control or Control())
        else:
            run_lanes(worker, spans, spans, lanes, control or Control())
    except OSError as error:
        # Whatever came next, an error message included, would be taken for the stream's bytes.
        for channel in channels:
            channel.interrupt()
        raise channels[0].explain(error) from None


@macro
def _block_signals() -> Ints:
    """Each would restart the socket's timeout, and Python cannot handle one here anyway."""
    masks = np.full((2, SIGSET_WORDS), -1, np.int64)
    pthread_sigmask(_SET_MASK, masks[0].ctypes.data, masks[1].ctypes.data)
    return masks


@macro
def _restore_signals(masks: Ints) -> None:
    pthread_sigmask(_SET_MASK, masks[1].ctypes.data, 0)


@macro
def _pump(address: int, sending: bool) -> int:
    job, spans, _ = job_at(address)
    iovecs, header = np.empty((IOV_MAX, 2), np.int64), np.empty(_MSGHDR_WORDS, np.int64)
    masks, offset, code = _block_signals(), job.start, 0
    while offset < job.stop and not code and not is_stopped(job):
        for word in range(_MSGHDR_WORDS):
            header[word] = 0
        header[_MSG_IOV] = iovecs.ctypes.data
        header[_MSG_IOVLEN] = fill_iovecs(iovecs, spans, offset, job.stop)
        if sending:
            moved = sendmsg(job.handle, header.ctypes.data, NO_SIGNAL)
        else:
            moved = recvmsg(job.handle, header.ctypes.data, _WAIT_ALL)
        if moved > 0:
            offset += moved
        elif moved == 0:
            code = errno.ECONNRESET
        elif last_errno() != errno.EINTR:
            code = last_errno()
    _restore_signals(masks)
    return fail(job, code) if code else 0


@thread_main
def _send_worker(address: int) -> int:
    return _pump(address, True)


@thread_main
def _receive_worker(address: int) -> int:
    return _pump(address, False)


def _splice_or_send(address: int) -> int:
    job, spans, _ = job_at(address)
    masks = _block_signals()
    code = splicing.splice_some(job, spans, np.empty((IOV_MAX, 2), np.int64), np.empty(2, np.int32))
    splicing.discard_sigpipe()
    _restore_signals(masks)
    return fail(job, code) if code else _pump(address, True)


_splice_worker = thread_main(_splice_or_send) if sys.platform == "linux" else _send_worker
