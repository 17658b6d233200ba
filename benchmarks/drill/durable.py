"""A lane that journals which entries a flush has made durable, for the audit to read back."""

import contextlib
import os
import time

from benchmarks.drill.client import check_store, is_explained_by_fault
from benchmarks.drill.contents import value_of
from benchmarks.drill.interrupts import Interrupter
from benchmarks.drill.journal import FLUSHED
from benchmarks.drill.lane import Lane
from kvferry.errors import KVFerryError

# With the audit's period, these keep the entries far below the size of a durable store.
_MAX_BATCHES_PER_ROUND = 9
_MAX_KEYS_PER_BATCH = 8


class DurableLane(Lane):
    """Runs on the main thread. It shares no client, since a loss is reported to only one flush."""

    def __init__(self, *arguments, stores):
        super().__init__(*arguments)
        self._stores = stores
        self._interrupter = Interrupter(self._journal, self.role)
        self._round_number = None
        self._batch_count = 0

    def operate(self, rng, number):
        if number != self._round_number:
            self._round_number = number
            self._batch_count = 0
        is_late = time.monotonic() > self.read_phase().time_of(number + 1)  # flushes are slow
        if not is_late and self._batch_count < _MAX_BATCHES_PER_ROUND:
            self._batch_count += 1
            self._persist_batch(rng.choice(list(self._stores)), rng)

    def check_work(self, rng):
        for route, store in self._stores.items():
            if problem := check_store(store, rng):
                return problem
            if (outcome := self._persist_batch(route, rng)) != "ok":
                return f"a put and a flush to {route} end with {outcome}"
        return None

    def _persist_batch(self, route, rng):
        try:
            outcome = self._put_and_flush(route, rng)
        except KVFerryError as error:
            if not is_explained_by_fault(error):
                raise
            outcome = type(error).__name__
        self.note("persist", route, outcome)
        return outcome

    def _put_and_flush(self, route, rng):
        store = self._stores[route]
        # A restarted process repeats its round, and must not repeat its keys.
        prefix = f"flushed {os.getpid()} {rng.getrandbits(64):x}"
        keys = [f"{prefix} {index}" for index in range(rng.randint(1, _MAX_KEYS_PER_BATCH))]
        stored_flags = store.put(keys, [value_of(key) for key in keys])
        self._flush_despite_interrupt(store, rng)
        stored_keys = [key for key, is_stored in zip(keys, stored_flags, strict=True) if is_stored]
        if not stored_keys:
            return "miss"
        self.note(FLUSHED, route, ",".join(stored_keys))
        return "ok"

    def _flush_despite_interrupt(self, store, rng):
        with contextlib.suppress(KeyboardInterrupt):
            self._interrupter.call(rng, store.flush)
            return
        store.flush()
