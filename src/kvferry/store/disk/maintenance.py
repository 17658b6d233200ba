"""The writer thread's work on existing segments: erasing, removing, syncing and timestamping."""

import time
from contextlib import suppress

import numpy as np

from kvferry.store.disk.catalog import Catalog, Segment
from kvferry.store.disk.failures import FailureTracker, describe_error
from kvferry.store.disk.folder import Folder, WritebackError
from kvferry.store.disk.io_runner import IoRunner
from kvferry.store.lower.backlog import Backlog

_TIMESTAMP_STEP_NS = 1000


class Maintenance:
    """Only the writer thread calls its methods. The catalog's lock guards its public attributes.

    Work stays queued until it succeeds, so any method may be called again after an exception.
    """

    def __init__(
        self, folder: Folder, catalog: Catalog, backlog: Backlog, io: IoRunner, timeout_s: float
    ) -> None:
        self.chores_tried = 0
        self.chores_done = 0
        self.chore_error = ""
        self._folder = folder
        self._catalog = catalog
        self._backlog = backlog
        self._io = io
        self._lock = catalog.lock
        self._failures = FailureTracker(timeout_s)
        # The position of each segment's first record that this process wrote and has not synced.
        # Loaded segments are included, because a killed store may have left them in the page cache.
        self._unsynced = {segment: segment.record_count for segment in catalog.segments.values()}

    def mark_unsynced(self, segment: Segment, first_position: int) -> None:
        """Record that the records from `first_position` on, and their data, need a sync."""
        self._unsynced.setdefault(segment, first_position)

    def apply_deletions(self) -> None:
        """Erase the records of deleted entries, and remove the files of dropped segments."""
        with self._lock:
            chore_count = self._catalog.chores
            if chore_count == self.chores_done:
                return
        errors = self._erase_records() + self.remove_dropped_segments()
        with self._lock:
            self.chores_tried = chore_count
            self.chore_error = describe_error(errors[0]) if errors else ""
            if not errors:
                self.chores_done = chore_count
            self._lock.notify_all()

    def _erase_records(self) -> list[OSError]:
        """Return the errors of the erasures that are still queued."""
        queued = self._catalog.to_erase
        with self._lock:
            erasures = {segment: list(arrays) for segment, arrays in queued.items()}
        errors = []
        for segment, position_arrays in erasures.items():
            try:
                self._io.call(self._folder.erase, segment.id, np.concatenate(position_arrays))
            except OSError as error:
                self._handle_failure("erase", segment, error)
                if not segment.is_dropped:
                    errors.append(error)
                continue
            self._failures.record_success(("erase", segment.id))
            with self._lock:
                remaining = queued.pop(segment, [])[len(position_arrays) :]
                if remaining:
                    queued[segment] = remaining
        return errors

    def remove_dropped_segments(self) -> list[OSError]:
        """Unlink the dropped segments' files, and return the errors of those that remain."""
        catalog = self._catalog
        with self._lock:
            dropped = list(catalog.to_remove)
        removed = set()
        errors = []
        for segment in dropped:
            self._unsynced.pop(segment, None)
            try:
                self._io.call(self._folder.remove, segment.id)
                removed.add(segment)
            except OSError as error:
                errors.append(error)
        if not removed:
            return errors
        try:
            self._io.call(self._folder.sync_names)
        except OSError as error:
            return [*errors, error]
        with self._lock:
            for segment in removed:
                catalog.resize(segment, 0, 0)
            catalog.to_remove = [segment for segment in catalog.to_remove if segment not in removed]
        return errors

    def sync_segments(self) -> list[OSError]:
        """Sync all that was written, and return the errors. Segments that fail stay unsynced."""
        errors = []
        for segment in list(self._unsynced):
            try:
                self._io.call(self._folder.sync, segment.id)
            except OSError as error:
                self._handle_failure("sync", segment, error)
                if not segment.is_dropped:
                    errors.append(error)
                continue
            self._failures.record_success(("sync", segment.id))
            del self._unsynced[segment]
        try:
            self._io.call(self._folder.sync_names)
        except OSError as error:
            errors.append(error)
        return errors

    def _handle_failure(self, operation: str, segment: Segment, error: OSError) -> None:
        """Drop the entries that `error` has put in doubt, and count them as lost."""
        is_permanent = self._failures.record_failure((operation, segment.id), error)
        with self._lock:
            lost_count = 0
            if is_permanent:
                lost_count = self._catalog.drop(segment)
            elif isinstance(error, WritebackError) and segment in self._unsynced:
                lost_count = self._catalog.truncate_segment(segment, self._unsynced[segment])
            self._backlog.lose(lost_count, describe_error(error))

    def save_eviction_order(self) -> None:
        """Give the segments used since the last call modification times that ascend in LRU order.

        A failure leaves a segment's previous time, which only affects the order after a restart.
        """
        catalog = self._catalog
        with self._lock:
            segments = catalog.take_used_segments()
        for segment in segments:
            catalog.last_used_ns = max(catalog.last_used_ns + _TIMESTAMP_STEP_NS, time.time_ns())
            with suppress(OSError):
                self._io.call(self._folder.set_used_time, segment.id, catalog.last_used_ns)
