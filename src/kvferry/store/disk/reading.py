"""Reading entries from data files, in whole blocks, through a staging buffer for each thread."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvferry.kv.spans import Spans
from kvferry.memory.arena import Arena
from kvferry.native.jit import INT, Ints, helper, kernel
from kvferry.native.libc import last_errno, pread, release_gil, restore_gil
from kvferry.store.disk.failures import FailureTracker, describe_error
from kvferry.store.disk.folder import BLOCK_BYTES, Folder, SegmentId
from kvferry.store.lower.pieces import PIECE_BYTES, PIECES, WINDOW_BYTES, Pieces, starts_of
from kvferry.store.lower.reader import Read
from kvferry.store.lower.records import Records

THREADS = 4


def new_staging() -> Arena:
    """Room for a window and its last piece. Huge pages let the device take it in one request."""
    staging = Arena(WINDOW_BYTES + PIECE_BYTES + 4 * BLOCK_BYTES)
    staging.populate(staging.nbytes)
    return staging


class DiskRead(Read):
    def __init__(
        self,
        folder: Folder,
        stagings: Sequence[Arena],
        failures: FailureTracker,
        namespace: int,
        entries: Records,
        spans: Spans,
    ) -> None:
        super().__init__(entries, spans)
        self._folder, self._stagings, self._namespace = folder, stagings, namespace
        self._failures = failures

    def _window_labels(self, pieces: Pieces, numbers: Ints) -> list[Ints]:
        """By where each piece's blocks would start if every block that is needed were read once."""
        first = pieces["file_offset"] // BLOCK_BYTES
        stop = -(-(pieces["file_offset"] + pieces["length"]) // BLOCK_BYTES)
        read_before = np.where(numbers[1:] == numbers[:-1], stop[:-1], 0)
        first[1:] = np.maximum(first[1:], read_before)
        return [starts_of(np.maximum(stop - first, 0) * BLOCK_BYTES) // WINDOW_BYTES]

    @contextmanager
    def _staged(self, number: int, window: Pieces, slot: int) -> Iterator[Pieces]:
        target = (number, int(window["file_offset"][0]))
        try:
            with self._folder.reading_data(SegmentId(self._namespace, number)) as fd:
                error_number = read_blocks(window, fd, self._stagings[slot].address)
            if error_number:
                raise OSError(error_number, os.strerror(error_number))
            self._failures.record_success(target)
        except OSError as error:
            window = window[:0]
            if not self._failures.record_failure(target, error):
                self.trouble = (
                    f"Cannot read {self._folder.path}: {describe_error(error)}. "
                    "The entries are kept, and are misses until a read succeeds."
                )
        yield window


@helper
def _block_stop(piece: Any) -> int:
    stop: int = piece.file_offset + piece.length
    return stop + -stop % BLOCK_BYTES


@helper
def _read_range(fd: int, address: int, start: int, stop: int) -> int:
    """Read whole blocks up to `stop` or the end of the file. Returns an errno, or 0."""
    while start < stop:
        count = pread(fd, address, stop - start, start)
        if count < 0:
            error_number = last_errno()
            if error_number != errno.EINTR:
                return error_number
        elif count == 0 or count % BLOCK_BYTES:
            break
        else:
            address += count
            start += count
    return 0


@kernel(PIECES, INT, INT)
def read_blocks(pieces: Pieces, fd: int, staging: int) -> int:
    """Stages pieces that are in file order, with one read for each run of adjacent blocks.

    Returns the errno of the first read that fails, or 0. A truncated file fails the checksums.
    """
    gil = release_gil(True)
    index = error_number = 0
    while index < len(pieces) and not error_number:
        start = stop = pieces[index].file_offset // BLOCK_BYTES * BLOCK_BYTES
        while index < len(pieces) and pieces[index].file_offset < stop + BLOCK_BYTES:
            pieces[index].staged_at = staging + pieces[index].file_offset - start
            stop, index = max(stop, _block_stop(pieces[index])), index + 1
        error_number = _read_range(fd, staging, start, stop)
        staging += stop - start
    restore_gil(gil)
    return error_number
