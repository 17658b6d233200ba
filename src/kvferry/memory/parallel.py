"""Runs one copy on several native threads, within a single call from Python.

The threads never touch the interpreter, so a busy Python thread cannot stall them. Each starts
in a `thread_main` function that is given the address of its job.
"""

import errno
import os
from typing import Any

import numba
import numpy as np

from kvferry.kv.spans import ADDRESS, END, Spans, span_at, start_of, total_bytes
from kvferry.memory.precedence import current_gate, wait_at
from kvferry.native.intrinsics import atomic_add, atomic_load, call, pointer
from kvferry.native.jit import BOOL, INT, INT_ROWS, INTS_OUT, Ints, array, helper, kernel, macro
from kvferry.native.libc import pthread_create, pthread_join, release_gil, restore_gil
from kvferry.settings import KIB, MIB

MAX_THREADS = 8  # more only contend for memory bandwidth

_BYTES_PER_THREAD = 512 * KIB  # below this, starting a thread costs more than it saves
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 128 * KIB, 2 * MIB
_LONG_COPY_BYTES = 256 * KIB
_STOP, _CLAIMED, _GATE = 0, 1, 2

_JOB_FIELDS = "source source_count target target_count handle start stop control error thread"
_JOB = np.dtype([(name, np.int64) for name in _JOB_FIELDS.split()], align=True)
_THREAD_OFFSET = 8 * _JOB_FIELDS.split().index("thread")


def usable_threads() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, MAX_THREADS)


def threads_for(nbytes: int) -> int:
    wanted = nbytes // _BYTES_PER_THREAD
    return min(wanted, usable_threads()) if wanted > 1 else 1


class Control:
    """Lets another thread stop one copy, and tells how far that copy may have come."""

    def __init__(self) -> None:
        self.words = np.zeros(3, np.int64)

    def stop(self) -> None:
        self.words[_STOP] = 1

    def check(self) -> None:
        """For copies that Python drives. It raises what a stopped kernel would."""
        if self.words[_STOP]:
            raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))

    @property
    def touched_bytes(self) -> int:
        """Nothing in the latest copy's stream from this offset on was written."""
        return self.words.item(_CLAIMED)


def run_lanes(
    worker: Any, source: Spans, target: Spans, lanes: list[tuple[int, int, int]], control: Control
) -> None:
    """Gives each (handle, start, stop) lane a thread. Raises OSError, ECANCELED if stopped."""
    _start(worker, source, target, lanes, control, is_long=True)


def run_shared(worker: Any, source: Spans, target: Spans, handle: int, control: Control) -> None:
    """Like `run_lanes` for workers that `claim` chunks, so a slowed thread just takes fewer."""
    nbytes = total_bytes(target)
    if total_bytes(source) != nbytes:
        raise OSError(errno.EINVAL, "the two sides differ in size")
    lanes = [(handle, 0, nbytes)] * threads_for(nbytes)
    _start(worker, source, target, lanes, control, is_long=nbytes > _LONG_COPY_BYTES)


def _start(
    worker: Any,
    source: Spans,
    target: Spans,
    lanes: list[tuple[int, int, int]],
    control: Control,
    *,
    is_long: bool,
) -> None:
    jobs, table = np.empty(len(lanes), _JOB), np.array(lanes, np.int64)
    control.words[_GATE] = current_gate.get() if is_long else 0  # a short copy keeps the GIL
    if code := _run(worker.address, source, target, table, jobs, control.words, is_long):
        raise OSError(code, os.strerror(code))


@kernel(INT, INT_ROWS, INT_ROWS, INT_ROWS, array(_JOB, writable=True), INTS_OUT, BOOL)
def _run(
    entry: int, source: Spans, target: Spans, lanes: Ints, jobs: Any, control: Ints, is_long: bool
) -> int:
    for index in range(len(jobs)):
        job = jobs[index]
        job.source, job.source_count = source.ctypes.data, len(source)
        job.target, job.target_count = target.ctypes.data, len(target)
        job.handle, job.start, job.stop = lanes[index, 0], lanes[index, 1], lanes[index, 2]
        job.control, job.error, job.thread = control.ctypes.data, 0, 0
    control[_CLAIMED] = 0
    gil = release_gil(is_long)
    first, size = np.int64(jobs.ctypes.data), jobs.itemsize
    for index in range(1, len(jobs)):
        address = first + index * size
        if pthread_create(address + _THREAD_OFFSET, 0, entry, address):
            jobs[index].thread = 0
    for index in range(len(jobs)):
        if jobs[index].thread:
            pthread_join(jobs[index].thread, 0)
        else:  # the caller's own lane, or one whose thread could not start
            call(entry, first + index * size)
    restore_gil(gil)
    for index in range(len(jobs)):
        if jobs[index].error:
            return int(jobs[index].error)
    return errno.ECANCELED if control[_STOP] else 0


@macro
def job_at(address: int) -> tuple[Any, Spans, Spans]:
    """A thread's job, with its source and target spans."""
    job = numba.carray(pointer(address), 1, _JOB)[0]
    source = numba.carray(pointer(job.source), (job.source_count, 2), np.int64)
    return job, source, numba.carray(pointer(job.target), (job.target_count, 2), np.int64)


@helper
def is_stopped(job: Any) -> bool:
    """Workers ask between chunks, so this is also where a background copy gives way."""
    wait_at(atomic_load(job.control + 8 * _GATE))
    return bool(atomic_load(job.control + 8 * _STOP))


@helper
def fail(job: Any, code: int) -> int:
    """Records an errno and stops the other threads. The worker returns the result."""
    job.error = code
    atomic_add(job.control + 8 * _STOP, 1)
    return 0


@helper
def claim(job: Any) -> tuple[int, int]:
    """The next range of the stream that no thread has taken. Empty when the work is over."""
    if is_stopped(job):
        return 0, 0
    chunk = max(_MIN_CHUNK_BYTES, min(job.stop // 256, _MAX_CHUNK_BYTES))
    start = min(atomic_add(job.control + 8 * _CLAIMED, chunk), job.stop)
    return start, min(start + chunk, job.stop)


@helper
def fill_iovecs(iovecs: Ints, spans: Spans, start: int, stop: int) -> int:
    """Describes as much of a range of the stream as fits, and returns the number of iovecs."""
    index, count = span_at(spans, start), 0
    while start < stop and count < len(iovecs):
        length = min(stop, spans[index, END]) - start
        iovecs[count, 0] = spans[index, ADDRESS] + start - start_of(spans, index)
        iovecs[count, 1] = length
        start, index, count = start + length, index + 1, count + 1
    return count
