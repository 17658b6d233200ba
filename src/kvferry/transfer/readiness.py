"""How many of an offer's layers hold their final bytes, while the engine still computes."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvferry.errors import BlockError
from kvferry.memory.sites import Site, work_so_far
from kvferry.native.interrupts import Mutex

if TYPE_CHECKING:
    from kvferry.memory.gpu.context import Event

_PAUSE_S = 0.02


class Readiness:
    """Thread-safe. On a GPU, layers are ready only once the work that writes them has run."""

    def __init__(self, layers: int, site: Site) -> None:
        self._layers, self._site = layers, site
        self._announced = self._ready = 0
        self._pending: deque[tuple[int, Event | None]] = deque()
        self._lock = Mutex()
        self._changed = threading.Condition(self._lock)

    def announce(self, layers: int | None) -> None:
        layers = self._layers if layers is None else layers
        with self._lock:
            if not self._announced <= layers <= self._layers:
                raise BlockError(
                    f"{layers} layers cannot be ready. Give {self._announced} to {self._layers}."
                )
            if layers > self._announced:
                self._pending.append((layers, work_so_far(self._site)))
                self._announced = layers
                self._changed.notify_all()

    def count(self) -> int:
        with self._lock:
            while self._pending and ((work := self._pending[0][1]) is None or work.done()):
                self._ready = self._pending.popleft()[0]
            return self._ready

    def await_more(self, than: int, meanwhile: Callable[[float], object]) -> int:
        """Now and then it gives the seconds waited to `meanwhile`, which may raise."""
        began, called_at = time.monotonic(), -math.inf

        def now_and_then() -> None:
            nonlocal called_at
            if (now := time.monotonic()) - called_at >= _PAUSE_S:
                called_at = now
                meanwhile(now - began)

        while True:
            with self._lock:
                if (ready := self.count()) > than:
                    return ready
                work = self._pending[0][1] if self._pending else None
                if work is None:
                    self._changed.wait(_PAUSE_S)
            if work:
                work.wait(now_and_then)
            now_and_then()
