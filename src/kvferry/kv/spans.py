"""Spans: where the bytes of one stream lie in memory.

Both sides of a copy describe the same stream, each with its own spans, so each merges its own
neighbours. A row holds a span's address and the stream offset at which it ends.
"""

from collections.abc import Callable

import numpy as np

from kvferry.errors import LimitError
from kvferry.native.jit import INT, INT_ROWS, INT_ROWS_OUT, INTS, Ints, helper, kernel

Spans = Ints
ADDRESS, END = 0, 1
MAX_SPANS = 1 << 26


def new_spans(capacity: int) -> Spans:
    return np.empty((capacity, 2), np.int64)


def fitted(guess: int, write: Callable[[Spans], int]) -> Spans:
    """Calls `write`, which returns a count of spans, with more room until it leaves some over.

    Room that is never written costs nothing, so guess high.
    """
    capacity = min(guess + 1, MAX_SPANS)
    while (count := write(spans := new_spans(capacity))) == capacity:
        if capacity == MAX_SPANS:
            raise LimitError(
                f"This copy falls into over {MAX_SPANS:,} separate pieces. "
                "Move fewer blocks at a time, or make the innermost axes contiguous."
            )
        capacity = min(16 * capacity, MAX_SPANS)
    return spans[:count]


def total_bytes(spans: Spans) -> int:
    return spans.item(-1, END) if len(spans) else 0


@helper
def start_of(spans: Spans, index: int) -> int:
    return spans[index - 1, END] if index else 0


@helper
def span_at(spans: Spans, offset: int) -> int:
    """The index of the span that holds the stream's byte `offset`."""
    low, high = 0, len(spans)
    while low < high:
        middle = (low + high) // 2
        if spans[middle, END] <= offset:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def append(spans: Spans, count: int, address: int, length: int) -> int:
    """Adds bytes after the first `count` spans, and returns the new count."""
    if length == 0:
        return count
    end = start_of(spans, count)
    if count and spans[count - 1, ADDRESS] + end - start_of(spans, count - 1) == address:
        count -= 1
    else:
        spans[count, ADDRESS] = address
    spans[count, END] = end + length
    return count + 1


@kernel(INTS, INTS, INT_ROWS_OUT)
def _join(addresses: Ints, lengths: Ints, out: Spans) -> int:
    count = 0
    for index in range(len(addresses)):
        count = append(out, count, addresses[index], lengths[index])
    return count


def join(addresses: Ints, lengths: Ints) -> Spans:
    """The stream made of these buffers, one after another."""
    out = new_spans(len(addresses))
    return out[: _join(addresses, lengths, out)]


@kernel(INT_ROWS, INTS, INTS, INT_ROWS_OUT)
def _keep_rows(spans: Spans, sizes: Ints, kept_sizes: Ints, out: Spans) -> int:
    count = index = row_start = 0
    for row in range(len(sizes)):
        offset, stop = row_start, row_start + min(sizes[row], kept_sizes[row])
        while offset < stop:
            while spans[index, END] <= offset:
                index += 1
            length = min(stop, spans[index, END]) - offset
            address = spans[index, ADDRESS] + offset - start_of(spans, index)
            count = append(out, count, address, length)
            offset += length
        row_start += sizes[row]
    return count


def keep_rows(spans: Spans, sizes: Ints, kept_sizes: Ints) -> Spans:
    """Cuts the stream into rows of `sizes`, and keeps the first `kept_sizes` bytes of each."""
    out = new_spans(len(spans) + len(sizes))
    return out[: _keep_rows(spans, sizes, kept_sizes, out)]


def keep_ranges(spans: Spans, sizes: Ints, ranges: Ints) -> tuple[Spans, Ints]:
    """Keeps the same ascending (start, stop) ranges of each row. Also gives each row's new size."""
    edges = np.concatenate([[0], ranges.ravel(), [np.iinfo(np.int64).max]])
    pieces = np.diff(np.minimum(edges, sizes[:, np.newaxis]), axis=1)  # gap, range, ..., gap
    kept = pieces * (np.arange(len(edges) - 1) % 2)
    return keep_rows(spans, pieces.ravel(), kept.ravel()), kept.sum(axis=1)


@kernel(INT_ROWS, INT, INT_ROWS_OUT)
def _shift(spans: Spans, distance: int, out: Spans) -> None:
    for index in range(len(spans)):
        out[index, ADDRESS] = spans[index, ADDRESS] + distance
        out[index, END] = spans[index, END]


def shift(spans: Spans, distance: int) -> Spans:
    out = new_spans(len(spans))
    _shift(spans, distance, out)
    return out


@kernel(INT_ROWS, INT_ROWS)
def lie_within(spans: Spans, bounds: Ints) -> bool:
    """Whether each span is well formed and inside one of the sorted (start, stop) `bounds`."""
    for index in range(len(spans)):
        address, start = spans[index, ADDRESS], start_of(spans, index)
        bound = span_at(bounds, address)
        if spans[index, END] <= start or bound == len(bounds) or address < bounds[bound, 0]:
            return False
        if spans[index, END] - start > bounds[bound, 1] - address:
            return False
    return True
