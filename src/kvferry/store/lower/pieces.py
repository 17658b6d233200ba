"""Moving entries between the arena, a staging buffer and a file or an object, a piece at a time.

An entry's checksum is the sum of its pieces' hashes. So an entry of any size passes through a
small buffer, and several threads can check it at once.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvferry.kv.spans import ADDRESS, END, Spans, span_at, start_of
from kvferry.memory.copy import MIN_STREAMED_PIECE_BYTES, stream_piece
from kvferry.native.intrinsics import fence
from kvferry.native.jit import BOOL, INT_ROWS, Ints, array, kernel
from kvferry.native.libc import memcpy, release_gil, restore_gil
from kvferry.native.xxh3 import xxh3
from kvferry.settings import MIB
from kvferry.store.lower.records import Records

PIECE_BYTES = MIB
WINDOW_BYTES = 4 * MIB  # one read or write takes the pieces that start within this many bytes

_FIELDS = "entry length seed hash stream_offset file_offset staged_at"
PIECE = np.dtype([(name, np.int64) for name in _FIELDS.split()], align=True)
PIECES = array(PIECE, writable=True)

Pieces = Any


def starts_of(sizes: Ints) -> Ints:
    """Where each would start if they lay end to end."""
    return np.cumsum(sizes) - sizes


def runs(*columns: Ints) -> Iterator[slice]:
    """The stretches over which no column changes."""
    if count := len(columns[0]):
        changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
        edges = [0, *(np.flatnonzero(changes) + 1).tolist(), count]
        yield from itertools.starmap(slice, itertools.pairwise(edges))


def cut(entries: Records, stream_offsets: Ints) -> Pieces:
    counts = np.maximum(1, -(-entries["size"] // PIECE_BYTES))
    pieces = np.zeros(counts.sum(), PIECE)
    entry = pieces["entry"] = np.repeat(np.arange(len(entries)), counts)
    ordinal = np.arange(len(pieces)) - starts_of(counts)[entry]
    pieces["length"] = np.minimum(entries["size"][entry] - ordinal * PIECE_BYTES, PIECE_BYTES)
    pieces["seed"] = entries["digest"][entry, 0] + ordinal
    pieces["stream_offset"] = stream_offsets[entry] + ordinal * PIECE_BYTES
    pieces["file_offset"] = entries["offset"][entry] + ordinal * PIECE_BYTES
    return pieces


def checksums_of(pieces: Pieces, count: int) -> Ints:
    checksums = np.zeros(count, np.int64)
    np.add.at(checksums, pieces["entry"], pieces["hash"])
    return checksums


@kernel(PIECES)
def hash_staged(pieces: Pieces) -> None:
    gil = release_gil(True)
    for piece in pieces:
        piece.hash = xxh3(piece.staged_at, piece.length, piece.seed)
    restore_gil(gil)


@kernel(PIECES, INT_ROWS, BOOL)
def copy_staged(pieces: Pieces, spans: Spans, into_spans: bool) -> None:
    """Copies each piece between the staging buffer and its place in the stream."""
    gil = release_gil(True)
    for piece in pieces:
        offset, staged = piece.stream_offset, piece.staged_at
        index, stop = span_at(spans, offset), offset + piece.length
        while offset < stop:
            length = min(stop, spans[index, END]) - offset
            address = spans[index, ADDRESS] + offset - start_of(spans, index)
            if into_spans and length >= MIN_STREAMED_PIECE_BYTES:
                stream_piece(address, staged, length)
            elif into_spans:
                memcpy(address, staged, length)
            else:
                memcpy(staged, address, length)
            offset, staged, index = offset + length, staged + length, index + 1
    fence()
    restore_gil(gil)
