"""The store's time, which dates its entries and so orders them against removals."""

import threading
import time

US_PER_S = 1_000_000

_ELAPSED_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # counts a suspend too


def microseconds(seconds: float) -> int:
    return round(seconds * US_PER_S)


def read_elapsed_s() -> float:
    """Return the seconds since an arbitrary origin. Setting the host's clock does not affect it."""
    return time.clock_gettime(_ELAPSED_CLOCK)


class Clock:
    """Unix seconds that start at the host's time, and then ignore its steps. Thread-safe.

    An observed time moves only the ticks. If it moved `now_s`, by which entries expire, one object
    with a wrong date would make every store that shares its bucket delete its entries.
    """

    def __init__(self) -> None:
        self._offset_s = time.time() - read_elapsed_s()
        self._latest_us = 0
        self._lock = threading.Lock()

    def now_s(self) -> float:
        return read_elapsed_s() + self._offset_s

    def tick_s(self) -> float:
        """Now, unless that would not be later than every tick and all that was observed."""
        with self._lock:
            self._latest_us = max(self._latest_us + 1, microseconds(self.now_s()))
            return self._latest_us / US_PER_S

    def observe(self, time_s: float) -> None:
        """Make every later tick exceed `time_s`, which another store's clock gave."""
        with self._lock:
            self._latest_us = max(self._latest_us, microseconds(time_s))

    def correct(self, earliest_s: float, latest_s: float) -> None:
        """Move `now_s` as little as it takes to be in that range."""
        with self._lock:
            now_s = self.now_s()
            self._offset_s += min(max(now_s, earliest_s), latest_s) - now_s
