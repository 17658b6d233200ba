"""The threads that read entries into the arena. Several keep a device or a network busy."""

import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

import numpy as np

from kvferry.kv.spans import Spans
from kvferry.native.jit import Ints
from kvferry.store.lower import pieces as staged
from kvferry.store.lower.pieces import Pieces
from kvferry.store.lower.records import Records
from kvferry.store.masks import Mask
from kvferry.store.retry import start_thread
from kvferry.telemetry.notices import Notices

logger = logging.getLogger(__name__)


class Read(ABC):
    """Entries on their way into `spans`, where they lie end to end.

    Unless it is cancelled first, `on_end` learns which of them arrived intact.
    """

    on_end: Callable[[Mask], None]

    def __init__(self, entries: Records, spans: Spans) -> None:
        self._entries, self._spans = entries, spans
        pieces = staged.cut(entries, staged.starts_of(entries["size"]))
        numbers = entries["segment"][pieces["entry"]]
        order = np.lexsort((pieces["length"], pieces["file_offset"], numbers))
        self._pieces, numbers = pieces[order], numbers[order]
        windows = staged.runs(numbers, *self._window_labels(self._pieces, numbers))
        self.windows = [(int(numbers[run.start]), self._pieces[run]) for run in windows]
        self._windows_left = len(self.windows)
        self._copying = threading.Lock()
        self._is_cancelled = False
        self.trouble = ""  # if there is any, what did not arrive may well be intact

    @abstractmethod
    def _window_labels(self, pieces: Pieces, numbers: Ints) -> list[Ints]:
        """Neighbours in one segment are read together if they have the same labels."""

    @abstractmethod
    def _staged(self, number: int, window: Pieces, slot: int) -> AbstractContextManager[Pieces]:
        """Gives the leading pieces that it could read. The others will fail their checksums."""

    def cancel(self) -> None:
        """From here on nothing touches `spans`, even if a read is stuck."""
        with self._copying:
            self._is_cancelled = True

    def fetch(self, number: int, window: Pieces, slot: int) -> None:
        """Read and copy one window. The last window calls `on_end`, unless this raises."""
        if self._is_cancelled:
            return
        with self._staged(number, window, slot) as arrived:
            staged.hash_staged(arrived)
            with self._copying:
                if self._is_cancelled:
                    return
                staged.copy_staged(arrived, self._spans, True)
                self._windows_left -= 1
                if self._windows_left:
                    return
        checksums = staged.checksums_of(self._pieces, len(self._entries))
        self.on_end(checksums == self._entries["checksum"])

    def abort(self, error: Exception) -> None:
        """End the read after `fetch` has raised, with no entry delivered and none found damaged."""
        self.cancel()
        self.trouble = f"A read failed with {type(error).__name__}. Its entries are kept."
        self.on_end(np.zeros(len(self._entries), np.bool_))


class Readers:
    def __init__(self, tier: str, threads: int, patience_s: float) -> None:
        self._patience_s = patience_s
        self._tasks: queue.SimpleQueue[tuple[Read, int, Pieces] | None] = queue.SimpleQueue()
        self._busy_since = [np.inf] * threads
        self._tier = tier
        self._notices = Notices(logger)
        self._threads: list[threading.Thread] = []
        try:
            for slot in range(threads):
                self._threads.append(start_thread(f"kvferry-{tier}-read", partial(self._run, slot)))
        except BaseException:
            self.stop()
            raise

    def submit(self, read: Read) -> None:
        for number, window in read.windows:
            self._tasks.put((read, number, window))

    def are_stuck(self) -> bool:
        return time.monotonic() - min(self._busy_since) > self._patience_s

    def _run(self, slot: int) -> None:
        while task := self._tasks.get():
            read, number, window = task
            self._busy_since[slot] = time.monotonic()
            try:
                read.fetch(number, window, slot)
            except Exception as error:  # noqa: BLE001 - it fails only this read
                self._notices.crash(f"Reading from the {self._tier}", error)
                with suppress(Exception):  # `on_end` may be what raised
                    read.abort(error)
            self._busy_since[slot] = np.inf

    def stop(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(0 if self.are_stuck() else self._patience_s)
