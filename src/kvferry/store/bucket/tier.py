"""The bucket, as the rest of the store sees it."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from kvferry.errors import DiskError, FlushIncompleteError
from kvferry.kv.spans import Spans
from kvferry.native.jit import Bytes, Ints
from kvferry.settings import MIB
from kvferry.store.bucket.catalog import Catalog, Clearing, Upper
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.failures import BucketError, FailureKind
from kvferry.store.bucket.follower import Follower
from kvferry.store.bucket.janitor import Janitor
from kvferry.store.bucket.layout import EVERY, Name
from kvferry.store.bucket.reading import THREADS, BucketRead
from kvferry.store.bucket.rounds import Rounds
from kvferry.store.bucket.shelf import Stored
from kvferry.store.bucket.uploader import Uploader
from kvferry.store.clock import microseconds
from kvferry.store.lower.backlog import Batch
from kvferry.store.lower.index import Index
from kvferry.store.lower.reader import Read, Readers
from kvferry.store.lower.records import Records
from kvferry.store.lower.terms import Terms
from kvferry.store.lower.tier import DELETE_PATIENCE, FLUSH_PATIENCE, LowerTier
from kvferry.store.masks import Mask
from kvferry.store.messages import IN_BUCKET, Keys
from kvferry.store.tiers import Pulse

HEALTHY_BYTES_PER_S = 32 * MIB

_NOTHING = np.empty(0, np.uint8)

logger = logging.getLogger(__name__)


class BucketTier(LowerTier):
    whereabouts = IN_BUCKET

    def __init__(
        self, bucket: Bucket, budget_bytes: int, terms: Terms, uppers: Sequence[Upper]
    ) -> None:
        self.is_mine: Callable[[Keys], Mask] = lambda keys: np.ones(len(keys.lengths), np.bool_)
        self._bucket, self._writer = bucket, int.from_bytes(os.urandom(8))
        super().__init__(terms, Index(), HEALTHY_BYTES_PER_S)
        self.catalog = catalog = Catalog(budget_bytes, self, uppers)
        self._overdue = 0  # the janitor's round that a caller last gave up on
        self._follower = Follower(bucket, catalog, terms)
        self._janitor = Janitor(bucket, catalog, terms, self._new_name)
        self._uploader = Uploader(
            bucket, catalog, terms, self.backlog, self._new_name, self._follower.polls
        )
        self.backlog.hurry = self._uploader.hurry
        with ExitStack() as undo:
            undo.callback(self._stop_rounds, terms.patience_s)
            self._follower.start()
            self._janitor.start()
            self._uploader.start()
            self.readers = Readers(self.name, THREADS, terms.patience_s)
            undo.pop_all()

    def _new_name(self, folder: str, namespace: int, keys: int, until_us: int) -> Name:
        sent_us = microseconds(self.terms.clock.tick_s())
        return Name(folder, sent_us, self._writer, namespace, keys, until_us)

    def get_prefix_limit_bytes(self, namespace: int) -> float:
        """Allows for the packs at both ends. A longer chain would have its own head trimmed."""
        return self.catalog.budget_bytes - 2 * self._uploader.pack_bytes

    def is_stuck(self) -> bool:
        return bool(self._follower.fault) or super().is_stuck()

    def find(self, keys: Keys) -> Ints:
        """None while it is stuck, so that engines compute at once and memory takes the result."""
        rows = super().find(keys)
        return np.zeros_like(rows) if self.is_stuck() else rows

    def forget(self, rows: Ints) -> None:
        if rows.any():
            self.catalog.packs.hide(rows)

    def new_read(self, namespace: int, entries: Records, spans: Spans) -> Read:
        return BucketRead(self._fetch, entries, spans)

    def _fetch(self, number: int, start: int, stop: int) -> Bytes:
        packs, began = self.catalog.packs, time.monotonic()
        if not (pack := packs.objects.get(number)):
            return _NOTHING
        read = partial(self._bucket.read, pack.path, start, stop)
        try:
            data = read()
        except BucketError as error:
            self._follower.fail(error, partial(self._retry, pack, read))
            raise
        if time.monotonic() - began > self.terms.patience_s:
            self._follower.fail(BucketError(FailureKind.TIMEOUT), read)
        if data is None:
            with self.terms.lock:
                self.catalog.set_aside(pack)
        return _NOTHING if data is None else data

    def _retry(self, pack: Stored, read: Callable[[], object]) -> None:
        """One pack that the server will not give, as when it is archived, is not an outage."""
        try:
            read()
        except BucketError as error:
            if not error.status:
                raise
            self._bucket.check()
            with self.terms.lock:
                self.catalog.set_aside(pack)

    def _queue(self, batch: Batch, keys: Keys, chosen: Ints) -> None:
        self.backlog.add(batch)
        follower = self._follower
        is_outage = (
            follower.fault and time.monotonic() - follower.faulted_at > self.terms.patience_s
        )
        if is_outage and self.backlog.pinned_bytes > self.backlog.limit_bytes:
            self.backlog.end(batch, follower.fault)  # or the next put would wait for it
        if not batch.has_ended:
            self._uploader.add(batch, self.is_mine(keys)[chosen])

    def catch_up(self, pulse: Pulse) -> None:
        """A removal that follows covers all that was flushed, whatever its writer's clock said."""
        if not self._follower.fault:
            self._await_round(self._follower.polls, pulse)

    def _await_round(self, rounds: Rounds, pulse: Pulse) -> bool:
        with self.terms.lock:
            number = rounds.ask()
        deadline = time.monotonic() + DELETE_PATIENCE * self.terms.patience_s
        return self.terms.wait(
            lambda: rounds.answered >= number,
            lambda: bool(self._follower.fault) or time.monotonic() > deadline,
            pulse,
        )

    def delete(self, keys: Keys) -> Mask:
        was_there = super().find(keys).astype(np.bool_)
        self.catalog.delete(keys, is_awaited=True)
        return was_there

    def clear(self, namespace: int | None, ordered_s: float | None = None) -> int:
        until_s = self.terms.clock.tick_s() if ordered_s is None else ordered_s
        count = self.backlog.clear(namespace)
        return count + self.catalog.clear(
            EVERY if namespace is None else namespace, Clearing(until_s)
        )

    def await_removals(self, pulse: Pulse) -> str:
        """Returns the reason if they are not in the bucket. A stuck bucket costs one wait."""
        janitor = self._janitor
        with self.terms.lock:
            if not janitor.has_untold:
                return ""
        if janitor.rounds.answered < self._overdue or not self._await_round(janitor.rounds, pulse):
            with self.terms.lock:
                self._overdue = janitor.rounds.ask()
            return self._follower.fault or FailureKind.TIMEOUT.value
        return janitor.failure

    def await_erasure(self, pulse: Pulse) -> None:
        if reason := self.await_removals(pulse):
            raise DiskError(
                f"A removal could not be written to {self._bucket.address}: {reason}. This store "
                "no longer serves the entries, and keeps trying. Until it succeeds, other stores "
                "and a restart can bring them back. Repair the bucket, then remove them again."
            )

    def flush(self, mark: bytes, pulse: Pulse) -> None:
        """Wait until all that is queued is in the bucket.

        Raises:
            FlushIncompleteError: Uploads or removals are still pending, so `mark` remains valid.
            DiskError: Entries were lost since `mark`.
        """
        with self.terms.lock:
            mark = mark or self.mark()
            batch_number = self.backlog.submitted
            self.backlog.hurry()
        try:
            self.await_erasure(pulse)
        except DiskError as error:
            raise FlushIncompleteError(str(error)) from None
        self._wait_for_uploads(batch_number, pulse)
        self._require_no_loss(mark, self._bucket.address, "Repair the bucket or make room in it")

    def _wait_for_uploads(self, batch_number: int, pulse: Pulse) -> None:
        """Wait for the batches up to `batch_number`, for as long as uploads keep completing."""
        began = time.monotonic()

        def get_failure() -> str:
            return self._uploader.failure or self._follower.fault

        def has_timed_out() -> bool:
            # A slow upload gets its whole timeout, but a bucket that is known to fail does not.
            timeout_factor = DELETE_PATIENCE if get_failure() else FLUSH_PATIENCE
            idle_s = time.monotonic() - max(began, self._uploader.arrived_at)
            return idle_s > timeout_factor * self.terms.patience_s

        if not self.terms.wait(lambda: self.backlog.ended >= batch_number, has_timed_out, pulse):
            reason = get_failure() or FailureKind.TIMEOUT.value
            raise FlushIncompleteError(
                f"Uploads to {self._bucket.address} are stuck: {reason}. They are still being "
                "retried. Check the bucket, then flush again."
            )

    def status(self) -> dict[str, int]:
        catalog = self.catalog
        return super().status() | {
            "budget_bytes": catalog.budget_bytes,
            "used_bytes": catalog.used_bytes,
            "entries": catalog.packs.entries,
            "objects": len(catalog.packs.objects)
            + len(catalog.graves.objects)
            + len(catalog.clears),
            "evictions": catalog.evictions,
            "written_bytes": self._uploader.written_bytes,
            "unreachable": int(self.is_stuck()),
        }

    def close(self) -> None:
        try:
            self.flush(b"", lambda: None)
        except DiskError as error:
            logger.error("%s", error)
        self.readers.stop()
        self._stop_rounds(0 if self.is_stuck() else self.terms.patience_s)
        self._uploader.close()

    def _stop_rounds(self, timeout_s: float) -> None:
        """Stop the background threads, and wait up to `timeout_s` for those that were started."""
        all_rounds = [
            self._follower.polls,
            self._follower.sweeps,
            self._janitor.rounds,
            self._janitor.collections,
            self._uploader.rounds,
        ]
        for rounds in all_rounds:
            rounds.stop()
        deadline = time.monotonic() + timeout_s
        for rounds in all_rounds:
            rounds.join(deadline)
