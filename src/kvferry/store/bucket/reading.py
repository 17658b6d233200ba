"""Reading entries from packs, with one ranged request for each stretch of neighbours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kvferry.kv.spans import Spans
from kvferry.native.jit import Bytes, Ints
from kvferry.settings import KIB
from kvferry.store.bucket.failures import BucketError
from kvferry.store.lower.pieces import WINDOW_BYTES, Pieces
from kvferry.store.lower.reader import Read
from kvferry.store.lower.records import Records

THREADS = 16

_GAP_BYTES = 256 * KIB  # reading this much for nothing costs less than a request

Fetch = Callable[[int, int, int], Bytes]  # from a pack's number, a start and a stop


class BucketRead(Read):
    def __init__(self, fetch: Fetch, entries: Records, spans: Spans) -> None:
        super().__init__(entries, spans)
        self._fetch = fetch

    def _window_labels(self, pieces: Pieces, numbers: Ints) -> list[Ints]:
        starts = pieces["file_offset"]
        is_apart = np.ones(len(pieces), np.bool_)
        is_apart[1:] = np.diff(starts) - pieces["length"][:-1] > _GAP_BYTES
        is_apart[1:] |= numbers[1:] != numbers[:-1]
        stretches = np.cumsum(is_apart) - 1
        return [stretches, (starts - starts[is_apart][stretches]) // WINDOW_BYTES]

    @contextmanager
    def _staged(self, number: int, window: Pieces, slot: int) -> Iterator[Pieces]:
        start, stops = int(window["file_offset"][0]), window["file_offset"] + window["length"]
        try:
            data = self._fetch(number, start, int(stops[-1]))
        except (BucketError, MemoryError) as error:
            remedy = error.remedy if isinstance(error, BucketError) else "Free some memory."
            self.trouble = f"Cannot read the bucket: {error}. {remedy}"
            yield window[:0]
            return
        window["staged_at"] = data.ctypes.data + window["file_offset"] - start
        has_arrived = np.logical_and.accumulate(stops <= start + len(data))
        yield window[: np.count_nonzero(has_arrived)]
