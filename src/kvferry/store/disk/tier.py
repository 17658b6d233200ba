"""The disk tier, as the rest of the store sees it."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from kvferry.errors import DiskError, FlushIncompleteError
from kvferry.kv.spans import Spans
from kvferry.native.jit import Ints
from kvferry.settings import MIB
from kvferry.store.disk.catalog import Catalog
from kvferry.store.disk.failures import FailureTracker
from kvferry.store.disk.folder import Folder
from kvferry.store.disk.reading import THREADS, DiskRead, new_staging
from kvferry.store.disk.writer import Writer
from kvferry.store.lower.reader import Read, Readers
from kvferry.store.lower.records import Records, digests_of
from kvferry.store.lower.terms import Terms
from kvferry.store.lower.tier import DELETE_PATIENCE, FLUSH_PATIENCE, LowerTier
from kvferry.store.masks import Mask
from kvferry.store.messages import ON_DISK, Keys
from kvferry.store.tiers import Pulse

HEALTHY_BYTES_PER_S = 16 * MIB

logger = logging.getLogger(__name__)


class DiskTier(LowerTier):
    whereabouts = ON_DISK

    def __init__(self, path: str, budget_bytes: int, terms: Terms) -> None:
        self.catalog = Catalog(budget_bytes, terms)
        super().__init__(terms, self.catalog.index, HEALTHY_BYTES_PER_S)
        failure_timeout_s = FLUSH_PATIENCE * terms.patience_s
        self._read_failures = FailureTracker(failure_timeout_s)
        with ExitStack() as undo:
            self._folder = Folder(path)
            undo.callback(self._folder.close)
            with terms.lock:
                self.catalog.load(self._folder)
            self._stagings = [new_staging() for _ in range(THREADS)]
            self.readers = Readers(self.name, THREADS, terms.patience_s)
            undo.callback(self.readers.stop)
            self._writer = Writer(self._folder, self.catalog, self.backlog, failure_timeout_s)
            undo.pop_all()
        try:
            self.await_erasure(lambda: None)  # the budget may be smaller than it was
        except DiskError as error:
            logger.warning("%s", error)

    def forget(self, rows: Ints) -> None:
        self.catalog.forget(rows)

    def touch(self, rows: Ints) -> None:
        self.catalog.touch(rows)

    def get_prefix_limit_bytes(self, namespace: int) -> float:
        """Allows for the segments at both ends, which are evicted whole."""
        return self.catalog.limit_bytes(namespace) - 2 * self.catalog.segment_bytes(namespace)

    def new_read(self, namespace: int, entries: Records, spans: Spans) -> Read:
        return DiskRead(
            self._folder, self._stagings, self._read_failures, namespace, entries, spans
        )

    def delete(self, keys: Keys) -> Mask:
        rows = self.index.find(digests_of(keys))
        was_there = self._usable(rows, keys.namespace).astype(np.bool_)
        self.catalog.forget(rows)
        return was_there

    def clear(self, namespace: int | None, ordered_s: float | None = None) -> int:
        return self.clear_until(namespace, math.inf)

    def clear_until(self, namespace: int | None, until_s: float) -> int:
        return self.backlog.clear(namespace, until_s) + self.catalog.clear(namespace, until_s)

    def await_erasure(self, pulse: Pulse) -> None:
        chores, maintenance = self.catalog.chores, self._writer.maintenance
        has_tried = self._await_writer(
            lambda: maintenance.chores_tried >= chores, DELETE_PATIENCE, pulse
        )
        if maintenance.chores_done < chores:
            reason = maintenance.chore_error if has_tried else "the disk is stuck"
            raise DiskError(
                f"Removed entries could not be erased from {self._folder.path}: {reason}. "
                "They are no longer served, but could return after a restart until a retry "
                "succeeds. Fix the cause, or empty the directory."
            )

    def flush(self, mark: bytes, pulse: Pulse) -> None:
        path = self._folder.path
        with self.terms.lock:
            mark = mark or self.mark()
            request = self._writer.request_sync()
        if not self._await_writer(lambda: request.is_done, FLUSH_PATIENCE, pulse):
            raise FlushIncompleteError(
                f"The disk under {path} is stuck, so the flush failed. Check it."
            )
        self._require_no_loss(mark, path, "Make room on the disk or repair it")
        if request.error:
            raise FlushIncompleteError(
                f"Cannot sync {path}: {request.error}. The entries are still served, but recent "
                "ones may not survive a power loss. Fix the cause, then flush again."
            )

    def _await_writer(self, is_done: Callable[[], bool], patience: int, pulse: Pulse) -> bool:
        patience_s = patience * self.terms.patience_s
        return self.terms.wait(is_done, lambda: self._writer.is_stuck(patience_s), pulse)

    def status(self) -> dict[str, int]:
        catalog = self.catalog
        return super().status() | {
            "budget_bytes": catalog.budget_bytes,
            "used_bytes": catalog.used_bytes[None],
            "entries": sum(segment.entries for segment in catalog.segments.values()),
            "evictions": catalog.evictions,
            "written_bytes": catalog.written_bytes,
            "unread_bytes": catalog.unread_bytes,
        }

    def close(self) -> None:
        try:
            self.flush(b"", lambda: None)
            self.await_erasure(lambda: None)
        except DiskError as error:
            logger.error("%s", error)
        finally:
            self.readers.stop()
            self._writer.stop(self.terms.patience_s)
            self._folder.close()
