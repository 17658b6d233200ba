"""The one thread that changes files. It erases first, then writes the backlog, then syncs.

Since it alone does so, a record cannot be written after the erasure that was meant for it.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvferry.native.jit import Bytes, Ints
from kvferry.settings import KIB
from kvferry.store.disk.catalog import NAMES_BYTES, Catalog, Segment
from kvferry.store.disk.failures import describe_error
from kvferry.store.disk.folder import BLOCK_BYTES, DATA, INDEX, Folder, whole_blocks
from kvferry.store.disk.io_runner import IoRunner
from kvferry.store.disk.maintenance import Maintenance
from kvferry.store.disk.reading import new_staging
from kvferry.store.disk.space import SpaceManager
from kvferry.store.lower import pieces as staged
from kvferry.store.lower.backlog import Backlog, Batch
from kvferry.store.lower.pieces import WINDOW_BYTES
from kvferry.store.lower.records import RECORD, Records, records_of, seals_of
from kvferry.store.retry import start_thread
from kvferry.telemetry.notices import Notices

_DIRECT_BYTES = 256 * KIB  # smaller writes are packed together by the page cache
_STEP_ENTRIES = 16_384
_STEP_OVERHEAD_BYTES = 3 * BLOCK_BYTES + NAMES_BYTES  # the most that padding can add
_STEP_CREDIT_BYTES = 64 * KIB  # a write takes time however small it is
_IDLE_S = 1.0  # between retries of a removal, and between searches for expired segments
_EXCEPTION_DELAY_S = 0.05

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class SyncRequest:
    """A flush's request to sync the batches up to some number."""

    is_done: bool = False
    error: str = ""  # the cause, if it is done and has failed


class Writer:
    """The catalog's lock guards its state. A failure that lasts `timeout_s` counts as permanent."""

    def __init__(
        self, folder: Folder, catalog: Catalog, backlog: Backlog, timeout_s: float
    ) -> None:
        self._folder = folder
        self._catalog = catalog
        self._backlog = backlog
        self._lock = catalog.lock
        self._io = IoRunner(timeout_s)
        self.maintenance = Maintenance(folder, catalog, backlog, self._io, timeout_s)
        self._space = SpaceManager(folder, catalog, self.maintenance, self._io, timeout_s)
        self._sync_requests: dict[int, SyncRequest] = {}  # by the last batch number that they cover
        self._synced_number = -1
        self._staging = new_staging()
        self._notices = Notices(logger)
        self._swept_at_s = -math.inf
        self._failing_since_s = math.inf  # since when every iteration has raised
        self._is_stopped = False
        self._thread = start_thread("kvferry-disk-write", self._run)

    def is_stuck(self, patience_s: float) -> bool:
        since_s = min(self._io.busy_since_s, self._failing_since_s)
        return not self._thread.is_alive() or time.monotonic() - since_s > patience_s

    def request_sync(self) -> SyncRequest:
        """Ask for every batch submitted so far to be written and synced. Hold the lock."""
        batch_number = self._backlog.submitted
        if batch_number <= self._synced_number:
            return SyncRequest(is_done=True)
        self._lock.notify_all()
        return self._sync_requests.setdefault(batch_number, SyncRequest())

    def stop(self, patience_s: float) -> None:
        with self._lock:
            self._is_stopped = True
            self._lock.notify_all()
        self._thread.join(0 if self.is_stuck(patience_s) else patience_s)

    def _run(self) -> None:
        is_last_iteration = False
        while not is_last_iteration:
            is_last_iteration = self._is_stopped
            try:
                self._run_iteration(is_last_iteration)
                self._failing_since_s = math.inf
            except Exception as error:  # noqa: BLE001 - the work is still queued, and is retried
                self._failing_since_s = min(self._failing_since_s, time.monotonic())
                if not self._is_stopped:
                    self._notices.crash("Writing to the disk", error)
                    time.sleep(_EXCEPTION_DELAY_S)

    def _has_work(self) -> bool:
        has_deletions = self._catalog.chores > self.maintenance.chores_tried
        return bool(
            has_deletions or self._backlog.batches or self._sync_requests or self._is_stopped
        )

    def _run_iteration(self, is_last_iteration: bool) -> None:
        with self._lock:
            self._lock.wait_for(self._has_work, _IDLE_S)
            is_sweep_due = time.monotonic() - self._swept_at_s > _IDLE_S
            if is_sweep_due:
                self._swept_at_s = time.monotonic()
                self._catalog.drop_expired()
            batch = self._backlog.batches[0] if self._backlog.batches else None
        self.maintenance.apply_deletions()
        if batch and not self._is_stopped:
            self._write_some(batch)
        if is_sweep_due or is_last_iteration:
            self.maintenance.save_eviction_order()
        self._serve_sync_requests()

    def _serve_sync_requests(self) -> None:
        with self._lock:
            ended_number = self._backlog.ended
            if not any(number <= ended_number for number in self._sync_requests):
                return
        self.maintenance.save_eviction_order()
        errors = self.maintenance.sync_segments()
        with self._lock:
            if not errors:
                self._synced_number = ended_number
            for number in [number for number in self._sync_requests if number <= ended_number]:
                request = self._sync_requests.pop(number)
                request.error = describe_error(errors[0]) if errors else ""
                request.is_done = True
            self._lock.notify_all()

    def _write_some(self, batch: Batch) -> None:
        """One step, so that chores never wait for a whole batch."""
        with self._lock:
            if batch.has_ended:
                return
            chosen, records, stop = self._next_step(batch)
        try:
            if not len(chosen) or self._append(batch, chosen, records):
                batch.cursor = stop
        except Exception as error:  # noqa: BLE001 - to repeat the step could block later batches
            if not isinstance(error, OSError):
                self._notices.crash("Writing to the disk", error)
            with self._lock:
                self._backlog.lose(len(self._hide(batch, chosen)), describe_error(error))
            batch.cursor = stop
        with self._lock:
            self._backlog.credit(_STEP_CREDIT_BYTES + records.nbytes)
            if batch.cursor == len(batch.rows):
                self._catalog.touch(batch.chain)
                self._backlog.end(batch)

    def _hide(self, batch: Batch, chosen: Ints) -> Ints:
        return self._catalog.index.hide(batch.rows[chosen[: 0 if batch.has_ended else None]])

    def _next_step(self, batch: Batch) -> tuple[Ints, Records, int]:
        """The next entries that were not deleted, their records so far, and where they stop."""
        entries = self._catalog.index.table[batch.rows[batch.cursor :][:_STEP_ENTRIES]]
        limit_bytes = min(2 * WINDOW_BYTES, self._catalog.segment_bytes(batch.namespace))
        ends = np.cumsum(entries["size"] + RECORD.itemsize)
        count = max(1, int(np.searchsorted(ends, limit_bytes, "right")))
        kept = np.flatnonzero(entries["visible"][:count])
        stop = min(batch.cursor + count, len(batch.rows))
        return batch.cursor + kept, records_of(entries[kept]), stop

    def _append(self, batch: Batch, chosen: Ints, records: Records) -> bool:
        """False if the segment was dropped meanwhile, so that the step has to be done again."""
        catalog, nbytes = self._catalog, int(records["size"].sum())
        step_bytes = nbytes + records.nbytes + _STEP_OVERHEAD_BYTES
        with self._lock:
            if not catalog.has_space(batch.namespace, step_bytes):
                catalog.touch(batch.chain)  # so that a long put does not evict its own prefix
        self._space.make_space(batch.namespace, step_bytes)
        direct = nbytes >= _DIRECT_BYTES
        with self._lock:
            segment = catalog.open_segment(batch.namespace)
            start = whole_blocks(segment.data_bytes) if direct else segment.data_bytes
            index_start = segment.index_bytes
            first_position = segment.record_count
            catalog.resize(segment, start + nbytes, index_start + records.nbytes)
        self.maintenance.mark_unsynced(segment, first_position)
        write = partial(self._write_file, segment, step_bytes)
        rows = np.zeros(0, np.int64)
        try:
            records["offset"] = start + staged.starts_of(records["size"])
            self._write_data(write, batch, chosen, records, direct)
            records["seal"] = seals_of(records, segment.id.seed)
            with self._lock:
                # An ended batch is unpinned, so what was copied may be other entries' bytes.
                if batch.has_ended or segment.is_dropped:
                    return False
                kept = np.flatnonzero(catalog.index.table["visible"][batch.rows[chosen]])
                rows, records = batch.rows[chosen[kept]], records[kept]
                positions = first_position + np.arange(len(rows))
                catalog.place(segment, rows, records, positions)
                batch.rows[chosen[kept]] = 0
            write(INDEX, records.view(np.uint8), index_start, False)
        except Exception as error:
            with self._lock:
                catalog.seal(segment)
                self._backlog.lose(len(rows), describe_error(error))
                if not segment.is_dropped:
                    catalog.forget(rows)
            raise
        finally:
            with self._lock:
                catalog.drop_if_empty(segment)
        self._space.record_write()
        return True

    def _write_file(
        self, segment: Segment, step_bytes: int, kind: str, data: Bytes, offset: int, direct: bool
    ) -> None:
        """Write part of a step of `step_bytes`, and evict segments if the file system is full."""

        def write() -> None:
            if not segment.is_dropped:  # its files may be gone, and a write would create them
                self._io.call(self._folder.write, segment.id, kind, data, offset, direct)

        try:
            write()
        except OSError as error:
            if not self._space.reclaim_space(error, segment.id.namespace, step_bytes):
                raise
            write()

    def _write_data(
        self,
        write: Callable[[str, Bytes, int, bool], None],
        batch: Batch,
        chosen: Ints,
        records: Records,
        direct: bool,
    ) -> None:
        """Also fills in the checksums."""
        pieces = staged.cut(records, batch.stream_offsets[chosen])
        buffer, held = np.asarray(self._staging), 0
        for run in staged.runs(staged.starts_of(pieces["length"]) // WINDOW_BYTES):
            window = pieces[run]
            offset = int(window["file_offset"][0]) - held
            window["staged_at"] = self._staging.address + window["file_offset"] - offset
            staged.copy_staged(window, batch.spans, False)
            staged.hash_staged(window)
            filled = held + int(window["length"].sum())
            stop = whole_blocks(filled) if direct else filled
            buffer[filled:stop] = 0
            write(DATA, buffer[:stop], offset, direct)
            # Direct writes start on a block, so the next repeats this one's partial block.
            held = filled % BLOCK_BYTES
            buffer[:held] = buffer[filled - held : filled]
            with self._lock:
                self._backlog.credit(filled)
        records["checksum"] = staged.checksums_of(pieces, len(records))
