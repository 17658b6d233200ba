"""The puts that wait for a tier, pinned in memory, and what happens when they are too many."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvferry.kv.spans import Spans
from kvferry.native.jit import Ints
from kvferry.store.lower.index import Index
from kvferry.store.lower.terms import Terms
from kvferry.store.tiers import Pulse

_KEY_CHARGE_BYTES, _BATCH_CHARGE_BYTES = 64, 2048
_WARNING_PAUSE_S = 60

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Batch:
    namespace: int
    rows: Ints  # in the index; 0 once a segment owns the row
    chain: Ints  # the rows of all the put's keys, to be touched once they are written
    stream_offsets: Ints  # of each entry in `spans`
    spans: Spans
    pinned_bytes: int
    unpin: Callable[[], None]
    number: int = 0
    cursor: int = 0  # the rows before it are dealt with
    jobs: int = 0  # the parts of it that are still to be uploaded
    has_ended: bool = False


class Backlog:
    """Hold the lock for every method but `await_room`. Puts wait only for a healthy tier."""

    def __init__(self, terms: Terms, index: Index, tier: str, healthy_bytes_per_s: int) -> None:
        self.batches: deque[Batch] = deque()
        self.pinned_bytes = 0
        self.submitted = 0
        self.lost_entries = 0
        self.loss_reason = ""
        self.unconfirmed_bytes = 0  # on their way, by writes that show no progress until they end
        self.limit_bytes = terms.memory_bytes // 2
        self.hurry: Callable[[], None] = lambda: None  # tells a writer that lingers of a waiter
        self._terms, self._index, self._tier = terms, index, tier
        self._patience_s, self._healthy_bytes_per_s = terms.patience_s, healthy_bytes_per_s
        self._due_at = 0.0  # when a healthy tier would have come as far as this one has
        self._warned_at = -np.inf

    @property
    def ended(self) -> int:
        """The number up to which every batch was written or lost."""
        return self.batches[0].number - 1 if self.batches else self.submitted

    @staticmethod
    def charge(sizes: Ints) -> int:
        """What a put counts as. Its bookkeeping is included, so that tiny ones are bounded too."""
        return int(sizes.sum()) + _KEY_CHARGE_BYTES * len(sizes) + _BATCH_CHARGE_BYTES

    def add(self, batch: Batch) -> None:
        if not self.batches:
            self.rest()
        batch.number = self.submitted = self.submitted + 1
        self.batches.append(batch)
        self.pinned_bytes += batch.pinned_bytes
        self._terms.lock.notify_all()
        self.shed_if_behind()

    def rest(self) -> None:
        """The writer has nothing to do yet, so it is not behind."""
        self._due_at = time.monotonic()

    def credit(self, nbytes: int) -> None:
        """Notes progress. Neither a fast past nor a slow one counts for long."""
        now = time.monotonic()
        due_at = max(self._due_at, now - 2 * self._patience_s) + nbytes / self._healthy_bytes_per_s
        self._due_at = min(now, due_at)

    def _is_behind(self) -> bool:
        leeway_s = min(self._patience_s, self.unconfirmed_bytes / self._healthy_bytes_per_s)
        return time.monotonic() - self._due_at > self._patience_s + leeway_s

    def await_room(self, nbytes: int, pulse: Pulse) -> bool:
        """Waits until `nbytes` more fit or all earlier puts have ended. False if it fell behind."""
        earlier = self.submitted

        def has_room() -> bool:
            return self.ended >= earlier or self.pinned_bytes + nbytes <= self.limit_bytes

        with self._terms.lock:
            if has_room():
                return True
            self.hurry()
        if self._terms.wait(has_room, self._is_behind, pulse):
            return True
        with self._terms.lock:
            self.shed_if_behind()
        return False

    def shed_if_behind(self) -> None:
        while self.pinned_bytes > self.limit_bytes and self._is_behind():
            self.end(self.batches[-1], f"the {self._tier} is stuck or too slow")

    def end(self, batch: Batch, reason: str = "") -> None:
        """Whatever of the batch is not written by now is lost, for `reason`."""
        if not batch.has_ended:
            batch.has_ended = True
            if self.batches[-1] is batch:
                self.batches.pop()
            else:
                self.batches.remove(batch)
            self.pinned_bytes -= batch.pinned_bytes
            self.lose(self._index.free(batch.rows), reason)
            batch.unpin()
            self._terms.lock.notify_all()

    def clear(self, namespace: int | None, until_s: float = math.inf) -> int:
        """Withdraws the entries that were put until then, and counts them."""
        count = 0
        for batch in [each for each in self.batches if namespace in (None, each.namespace)]:
            count += len(self._index.hide(self._index.born_until(batch.rows, until_s)))
            if until_s == math.inf:
                self.end(batch)
        return count

    def lose(self, entries: int, reason: str) -> None:
        if entries:
            self.lost_entries += entries
            self.loss_reason = reason
            if time.monotonic() - self._warned_at > _WARNING_PAUSE_S:
                self._warned_at = time.monotonic()
                logger.warning("Some entries do not reach the %s: %s", self._tier, reason)
