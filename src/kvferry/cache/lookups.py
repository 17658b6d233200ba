"""Lookups for a scheduler that must not wait: they run on a thread, against a deadline."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field

from kvferry.cache.findings import Finding
from kvferry.cache.sharing import SharedPrefixes
from kvferry.kv.keys import Chain
from kvferry.kv.resuming import hit_step
from kvferry.kv.shape import Shape
from kvferry.telemetry.notices import Notices
from kvferry.transfer.workers import Workers

DEADLINE_S = 1.0
# An answer that comes this soon saves its request a whole step.
_WAIT_PER_STEP_S = 0.002

logger = logging.getLogger(__name__)


@dataclass
class Lookup:
    start: int
    finding: Finding  # a miss, as timed out, until it is answered
    seconds: float = 0.0  # until the answer, or the deadline
    asked_at: float = field(default_factory=time.monotonic)
    answered: threading.Event = field(default_factory=threading.Event)


class Lookups:
    def __init__(self, shared: SharedPrefixes, shape: Shape) -> None:
        self._shared, self._shape = shared, shape
        self._step = hit_step(shape.groups)
        self._workers, self._notices = Workers(1), Notices(logger)
        self._busy_since: float | None = None
        self._latest_s = 0.0
        self._wait_left_s = _WAIT_PER_STEP_S

    def could_hit(self, start: int, stop: int) -> bool:
        return stop - start >= self._step

    def start(self, chain: Chain, start: int, stop: int) -> Lookup:
        lookup = Lookup(start, Finding.failed(start, stop - stop % self._step, "timed_out"))
        if self._is_stuck():
            lookup.answered.set()
            return lookup
        with contextlib.suppress(RuntimeError):  # no thread could start, so the deadline will pass
            self._workers.submit(lambda: self._answer(lookup, chain, stop))
        if self._wait_left_s > 0 and self._latest_s < 2 * _WAIT_PER_STEP_S:
            lookup.answered.wait(self._wait_left_s)
            self._wait_left_s -= time.monotonic() - lookup.asked_at
        return lookup

    def result(self, lookup: Lookup) -> Finding | None:
        """None while an answer is worth waiting for."""
        is_late = time.monotonic() > lookup.asked_at + DEADLINE_S
        if is_late and not lookup.answered.is_set():
            lookup.seconds = DEADLINE_S
        return lookup.finding if lookup.answered.is_set() or is_late else None

    def end_step(self) -> None:
        self._wait_left_s = _WAIT_PER_STEP_S

    def close(self) -> None:
        self._workers.close()

    def _is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() > since + DEADLINE_S

    def _answer(self, lookup: Lookup, chain: Chain, stop: int) -> None:
        began = self._busy_since = time.monotonic()
        try:
            if began < lookup.asked_at + DEADLINE_S:
                lookup.finding = self._shared.look_up(self._shape, chain, lookup.start, stop)
                self._latest_s = time.monotonic() - began
        except Exception as error:  # noqa: BLE001 - no fault here may reach the engine
            lookup.finding = Finding.failed(lookup.start, stop - stop % self._step, "error")
            self._notices.crash("A lookup", error)
        lookup.seconds = min(DEADLINE_S, time.monotonic() - lookup.asked_at)
        self._busy_since = None
        lookup.answered.set()
