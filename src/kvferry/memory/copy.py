"""The copy kernel for memory that this process can address."""

from kvferry.kv.spans import ADDRESS, END, Spans, span_at, start_of
from kvferry.memory.parallel import Control, claim, job_at, run_shared
from kvferry.native.intrinsics import LINE_BYTES, fence, prefetch, stream_line
from kvferry.native.jit import INT, INT_ROWS, helper, kernel, thread_main
from kvferry.native.libc import memcpy, memset, release_gil, restore_gil
from kvferry.settings import MIB

# A copy this large would flush the cache anyway, so its stores go straight to memory.
_STREAMING_BYTES = 4 * MIB
MIN_STREAMED_PIECE_BYTES = 4 * LINE_BYTES


def copy(source: Spans, target: Spans, control: Control) -> None:
    run_shared(_copy_worker, source, target, 0, control)


@helper
def stream_piece(target: int, source: int, length: int) -> None:
    head = -target % LINE_BYTES
    body_stop = length - (length - head) % LINE_BYTES
    for offset in range(head, body_stop, LINE_BYTES):
        stream_line(target + offset, source + offset)
    if head:
        memcpy(target, source, head)
    if body_stop < length:
        memcpy(target + body_stop, source + body_stop, length - body_stop)


@helper
def _copy_range(source: Spans, target: Spans, offset: int, stop: int, streaming: bool) -> None:
    reading, writing = span_at(source, offset), span_at(target, offset)
    while offset < stop:
        length = min(stop, source[reading, END], target[writing, END]) - offset
        origin = source[reading, ADDRESS] + offset - start_of(source, reading)
        destination = target[writing, ADDRESS] + offset - start_of(target, writing)
        if reading + 1 < len(source):
            prefetch(source[reading + 1, ADDRESS])
        if streaming and length >= MIN_STREAMED_PIECE_BYTES:
            stream_piece(destination, origin, length)
        else:
            memcpy(destination, origin, length)
        offset += length
        reading += source[reading, END] == offset
        writing += target[writing, END] == offset


@thread_main
def _copy_worker(address: int) -> int:
    job, source, target = job_at(address)
    start, stop = claim(job)
    while start < stop:
        _copy_range(source, target, start, stop, job.stop >= _STREAMING_BYTES)
        start, stop = claim(job)
    fence()  # streamed stores are not ordered with the message that announces them
    return 0


@kernel(INT_ROWS, INT)
def wipe(spans: Spans, nbytes: int) -> None:
    """Zeroes the first `nbytes` of a stream."""
    gil = release_gil(nbytes > MIB)
    for index in range(len(spans)):
        length = min(nbytes, spans[index, END]) - start_of(spans, index)
        if length <= 0:
            break
        memset(spans[index, ADDRESS], 0, length)
    restore_gil(gil)
