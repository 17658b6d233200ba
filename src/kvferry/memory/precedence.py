"""A process's saves stand still while one of its hand-offs is copied.

A request waits for a hand-off, and nobody waits for a save. Yet they compete for cores, memory
bandwidth and the GIL. A low priority for the saving threads would not do: an engine that keeps
every core busy would starve them, perhaps while they hold the GIL.
"""

import contextlib
import contextvars
import os
import time
from collections.abc import Iterator

import numpy as np

from kvferry.native.interrupts import Mutex
from kvferry.native.intrinsics import atomic_load, two_spare_words
from kvferry.native.jit import INT, helper, kernel
from kvferry.native.libc import clock_gettime, release_gil, restore_gil, usleep

# Hand-offs that never let up, or a reader that has frozen, leave saves the rest of each period.
_PERIOD_NS, _PAUSE_NS = 100_000_000, 80_000_000
_LULL_NS = 2_000_000  # a shorter one is no turn for a save, so the period runs on
_NAP_US = 500
_CLOCK = time.CLOCK_MONOTONIC
_UNDER_WAY, _SINCE_NS = 0, 1  # the words of the gate


class _HandOffs:
    """Thread-safe. Each `begin` needs one `end`."""

    def __init__(self) -> None:
        self._words = np.zeros(2, np.int64)
        self.gate: int = self._words.ctypes.data
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._ended_ns = Mutex(), 0
        self._words[_UNDER_WAY] = self.under_way = 0

    def begin(self) -> None:
        with self._lock:
            now = time.clock_gettime_ns(_CLOCK)
            if not self.under_way and now > self._ended_ns + _LULL_NS:
                self._words[_SINCE_NS] = now
            self._words[_UNDER_WAY] = self.under_way = self.under_way + 1

    def end(self) -> None:
        with self._lock:
            self._words[_UNDER_WAY] = self.under_way = self.under_way - 1
            self._ended_ns = time.clock_gettime_ns(_CLOCK)


hand_offs = _HandOffs()
# What the copies that start in this context wait at, or 0.
current_gate = contextvars.ContextVar("current_gate", default=0)


@contextlib.contextmanager
def in_background() -> Iterator[None]:
    """Long copies that start here give way between their chunks."""
    token = current_gate.set(hand_offs.gate)
    try:
        yield
    finally:
        current_gate.reset(token)


def give_way() -> None:
    if hand_offs.under_way:
        _wait_without_gil(hand_offs.gate)


@helper
def wait_at(gate: int) -> None:
    timespec = two_spare_words()
    while gate and atomic_load(gate + 8 * _UNDER_WAY):
        clock_gettime(_CLOCK, timespec)
        now = atomic_load(timespec) * 1_000_000_000 + atomic_load(timespec + 8)
        if (now - atomic_load(gate + 8 * _SINCE_NS)) % _PERIOD_NS >= _PAUSE_NS:
            return
        usleep(_NAP_US)


@kernel(INT)
def _wait_without_gil(gate: int) -> None:
    gil = release_gil(True)
    wait_at(gate)
    restore_gil(gil)
