"""KeyboardInterrupt at random points of a store's public calls, raised by a real signal."""

import gc
import signal
import sys
import time

from benchmarks.drill.client import ClientLane, find_missing_keys
from benchmarks.drill.contents import require
from benchmarks.drill.plan import INTERRUPT

_FIRST_DURATION_S = 0.002
_MIN_DELAY_S = 1e-6  # a timer of 0 is disabled
_REPEAT_DELAY_S = 2e-4


class Interrupter:
    """Create and use it on the main thread, where Python runs signal handlers."""

    def __init__(self, journal, role):
        self._journal = journal
        self._role = role
        self._pending_count = 0
        self._durations_s = {}
        signal.signal(signal.SIGALRM, self._raise_interrupt)
        sys.unraisablehook = _report_unraisable

    def call(self, rng, method, *args, **kwargs):
        """Call `method`, interrupting it up to twice within the time that its last call took."""
        call_key = id(method.__self__), method.__name__
        delay_s = rng.uniform(_MIN_DELAY_S, self._durations_s.get(call_key, _FIRST_DURATION_S))
        repeat_delay_s = rng.uniform(_REPEAT_DELAY_S / 4, _REPEAT_DELAY_S)
        interrupt_count = rng.choice([0, 1, 1, 2])
        start_s = time.monotonic()
        try:
            try:
                self._pending_count = interrupt_count
                if interrupt_count:
                    signal.setitimer(signal.ITIMER_REAL, delay_s, repeat_delay_s)
                result = method(*args, **kwargs)
            finally:
                self._pending_count = 0
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            self._journal.write_injected_error(self._role, INTERRUPT)
            raise
        self._durations_s[call_key] = time.monotonic() - start_s
        return result

    def _raise_interrupt(self, signal_number, frame):
        if self._pending_count:
            self._pending_count -= 1
            raise KeyboardInterrupt


def _report_unraisable(unraisable):
    """Python discards an interrupt that arrives in a finalizer. That is not a failure."""
    if not issubclass(unraisable.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)


class InterruptedLane(ClientLane):
    """Runs on the main thread, with the clients that its process's other lanes use."""

    def __init__(self, *arguments, stores):
        super().__init__(*arguments, store=None)
        self._stores = stores
        self._interrupter = Interrupter(self._journal, self.role)
        self._rng = None
        self._reused_rows = []
        self._put_keys = dict.fromkeys(stores, ())

    def operate(self, rng, number):
        self._rng = rng
        self._route = rng.choice(list(self._stores))
        self._store = self._stores[self._route]
        reused_rows = self._reused_rows
        self._reused_rows = []
        try:
            super().operate(rng, number)
        except KeyboardInterrupt:
            self.note("call", self._route, "interrupted")
        for row in reused_rows:
            require(row, "a row that was reused after an interrupted get", self._poison)

    def finish(self):
        """Interrupts leave reference cycles that hold mappings, and an idle process frees none."""
        gc.collect()

    def check_work(self, rng):
        return None  # the other lanes check these clients

    def call_store(self, method, *args, **kwargs):
        try:
            return self._interrupter.call(self._rng, method, *args, **kwargs)
        except KeyboardInterrupt:
            self._reused_rows = kwargs.get("into", [])
            for row in self._reused_rows:
                row.fill(self._poison)
            raise

    def _put(self, keys, rng):
        """Puts new keys, since an existing one is not copied, and reads back the previous ones."""
        if previous_keys := self._put_keys[self._route]:
            self._put_keys[self._route] = ()
            find_missing_keys(self._store, previous_keys)
        suffix = rng.getrandbits(64)
        self._put_keys[self._route] = [f"{key} {suffix:x}" for key in keys]
        return super()._put(self._put_keys[self._route], rng)
