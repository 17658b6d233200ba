"""A thread that does some work periodically, and at once on request."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from kvferry.store.lower.terms import Terms
from kvferry.telemetry.notices import Notices

_BACKOFF_DOUBLINGS = 4

logger = logging.getLogger(__name__)


def generate_retry_delays(max_delay_s: float) -> Iterator[float]:
    """Yield delays that double until they reach `max_delay_s`, and then stay there."""
    for halvings in range(_BACKOFF_DOUBLINGS, 0, -1):
        yield max_delay_s / 2**halvings
    while True:
        yield max_delay_s


class Rounds:
    """`work` returns how long to pause, and is retried if it raises. Hold the lock for `ask`."""

    def __init__(self, name: str, terms: Terms, work: Callable[[], float]) -> None:
        self.answered = 0  # the latest request that a whole round has followed
        self._asked = 0
        self._terms = terms
        self._work = work
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._notices = Notices(logger)
        self._thread = threading.Thread(
            target=self._run, name=f"kvferry-bucket-{name}", daemon=True
        )

    def start(self, pause_s: float) -> None:
        self._pause_s = pause_s
        self._thread.start()

    def ask(self) -> int:
        self._asked += 1
        self._woken.set()
        return self._asked

    def _run(self) -> None:
        while True:
            self._woken.wait(self._pause_s)
            for delay_s in generate_retry_delays(self._terms.patience_s):
                try:
                    self._run_round()
                    break
                except Exception as error:  # noqa: BLE001 - memory still serves meanwhile
                    self._notices.crash("Using the bucket", error)
                self._stopped.wait(delay_s)
            if self._stopped.is_set():
                return

    def _run_round(self) -> None:
        """Run `work` unless stopped. Requests count as answered only if it returns."""
        with self._terms.lock:
            if self._stopped.is_set():
                return
            self._woken.clear()
            asked = self._asked
        self._pause_s = self._work()
        if asked > self.answered:
            with self._terms.lock:
                self.answered = asked
                self._terms.lock.notify_all()

    def stop(self) -> None:
        with self._terms.lock:
            self._stopped.set()
            self._woken.set()

    def join(self, deadline: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))
