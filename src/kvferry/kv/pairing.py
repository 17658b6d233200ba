"""Two lists of spans as one table of plain copies, for devices and libraries that want that."""

from collections.abc import Iterator

import numpy as np

from kvferry.kv.spans import ADDRESS, END, Spans, new_spans, span_at, start_of, total_bytes
from kvferry.native.jit import INT, INT_ROWS, INT_ROWS_OUT, INTS, Ints, kernel

Copies = Ints  # a row for each
SOURCE, TARGET, LENGTH = range(3)


def cut(spans: Spans, start: int, stop: int) -> Spans:
    """The stream's bytes from `start` to `stop`, as a stream of their own."""
    first, last = _bounding_spans(spans, start, stop)
    out = new_spans(last - first)
    _cut(spans, first, start, stop, out)
    return out


@kernel(INT_ROWS, INT, INT)
def _bounding_spans(spans: Spans, start: int, stop: int) -> tuple[int, int]:
    if start >= stop:
        return 0, 0
    return span_at(spans, start), min(span_at(spans, stop - 1) + 1, len(spans))


@kernel(INT_ROWS, INT, INT, INT, INT_ROWS_OUT)
def _cut(spans: Spans, first: int, start: int, stop: int, out: Spans) -> None:
    for row in range(len(out)):
        skipped = max(0, start - start_of(spans, first + row))
        out[row, ADDRESS] = spans[first + row, ADDRESS] + skipped
        out[row, END] = min(spans[first + row, END], stop) - start


def split(spans: Spans, edges: Ints) -> Spans:
    """The same stream, in spans that cross none of the sorted addresses `edges`."""
    out = new_spans(_split(spans, edges, new_spans(0)))
    _split(spans, edges, out)
    return out


@kernel(INT_ROWS, INTS, INT_ROWS_OUT)
def _split(spans: Spans, edges: Ints, out: Spans) -> int:
    count = 0
    for index in range(len(spans)):
        address, offset = spans[index, ADDRESS], start_of(spans, index)
        edge = np.searchsorted(edges, address, side="right")
        while offset < spans[index, END]:
            length = spans[index, END] - offset
            if edge < len(edges):
                length = min(length, edges[edge] - address)
            if length and count < len(out):
                out[count, ADDRESS], out[count, END] = address, offset + length
            count += length > 0
            address, offset, edge = address + length, offset + length, edge + 1
    return count


def pair(source: Spans, target: Spans, *, longest: int, rows: int, nbytes: int) -> Iterator[Copies]:
    """Tables of up to `rows` copies and `nbytes`, with no copy over `longest`."""
    offset, total = 0, min(total_bytes(source), total_bytes(target))
    rows = min(rows, len(source) + len(target) + total // longest)
    while offset < total:
        table = np.empty((rows, 3), np.int64)
        count, offset = _pair(source, target, offset, min(total, offset + nbytes), longest, table)
        yield table[:count]


@kernel(INT_ROWS, INT_ROWS, INT, INT, INT, INT_ROWS_OUT)
def _pair(
    source: Spans, target: Spans, offset: int, stop: int, longest: int, out: Copies
) -> tuple[int, int]:
    reading, writing, count = span_at(source, offset), span_at(target, offset), 0
    while offset < stop and count < len(out):
        length = min(stop, source[reading, END], target[writing, END], offset + longest) - offset
        out[count, SOURCE] = source[reading, ADDRESS] + offset - start_of(source, reading)
        out[count, TARGET] = target[writing, ADDRESS] + offset - start_of(target, writing)
        out[count, LENGTH] = length
        offset, count = offset + length, count + 1
        reading += source[reading, END] == offset
        writing += target[writing, END] == offset
    return count, offset


@kernel(INT_ROWS, INT)
def is_aligned(spans: Spans, unit: int) -> bool:
    """Whether every span starts and ends at a multiple of `unit`, a power of two."""
    bits = 0
    for index in range(len(spans)):
        bits |= spans[index, ADDRESS] | spans[index, END]
    return bits % unit == 0
