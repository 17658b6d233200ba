"""Gathering queued puts into packs, and sending several at once."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvferry.native.jit import Bytes, Ints
from kvferry.settings import MIB, format_size
from kvferry.store.bucket.catalog import Catalog
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.failures import BucketError
from kvferry.store.bucket.janitor import Namer
from kvferry.store.bucket.layout import MAX_COUNT, NEVER, PACKS, Name
from kvferry.store.bucket.rounds import Rounds, generate_retry_delays
from kvferry.store.clock import microseconds
from kvferry.store.lower import pieces as staged
from kvferry.store.lower.backlog import Backlog, Batch
from kvferry.store.lower.records import RECORD, Records, records_of, seals_of
from kvferry.store.lower.terms import Terms
from kvferry.store.masks import Mask
from kvferry.telemetry.notices import Notices
from kvferry.transfer.workers import Workers

PACK_BYTES, MAX_ENTRY_BYTES, THREADS = 16 * MIB, 512 * MIB, 8
LINGER_S = 1.0  # for more puts to share a pack
# For the replica that ranks first: usually, and while a flush or a put waits.
SPARE_S, HURRIED_SPARE_S = 4.0, 1.0
# How long failed uploads are retried, in I/O timeouts. Their entries stay pinned meanwhile.
RETRY_TIMEOUT_FACTOR = 24

_REQUEST_CREDIT_BYTES = MIB  # a request takes time however small it is
_MAX_SENDING_BYTES = THREADS * PACK_BYTES
_WATCH_S = 0.05

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Job:
    """Some entries of a batch, which go into one pack."""

    batch: Batch
    chosen: Ints
    nbytes: int
    due: float

    @property
    def rows(self) -> Ints:
        return self.batch.rows[self.chosen[: 0 if self.batch.has_ended else None]]


@dataclass(eq=False)
class _Queue:
    jobs: deque[_Job] = field(default_factory=deque)
    nbytes: int = 0


class Uploader:
    """Hold the lock for `add` and `hurry`."""

    def __init__(
        self,
        bucket: Bucket,
        catalog: Catalog,
        terms: Terms,
        backlog: Backlog,
        new_name: Namer,
        polls: Rounds,
    ) -> None:
        self.written_bytes, self.arrived_at = 0, -math.inf
        self._bucket, self._catalog, self._terms, self._backlog = bucket, catalog, terms, backlog
        self._index, self._new_name, self._polls = catalog.packs.index, new_name, polls
        self._queues: dict[int, _Queue] = {}  # by namespace
        self._spares: deque[_Job] = deque()
        self._hurried = self._sending = 0
        # Small enough that puts never wait for a pack to fill, and that eviction has a fine grain.
        self.pack_bytes = min(PACK_BYTES, backlog.limit_bytes // 4, catalog.budget_bytes // 16)
        self.failure = ""  # why an upload last failed, until one succeeds or is refused
        self._failing_since = math.inf  # when the current series of failures began
        self._failed_at = -math.inf
        self._retry_period_s = RETRY_TIMEOUT_FACTOR * terms.patience_s
        self._closed = threading.Event()
        self._notices = Notices(logger)
        self._workers = Workers(THREADS)
        self.rounds = Rounds("pack", terms, self._dispatch)

    def start(self) -> None:
        self.rounds.start(LINGER_S)

    def add(self, batch: Batch, is_mine: Mask) -> None:
        sizes, now = self._index.table["size"][batch.rows], time.monotonic()
        largest = min(MAX_ENTRY_BYTES, self._catalog.budget_bytes - RECORD.itemsize)
        if not (fits := sizes <= largest).all():
            lost = len(self._index.hide(batch.rows[~fits]))
            self._backlog.lose(lost, f"an entry is larger than {format_size(largest)}")
        was_idle, batch.jobs = not self._queues, 1
        if not is_mine.all():
            self._spares += self._jobs(batch, np.flatnonzero(fits & ~is_mine), sizes, now + SPARE_S)
        for job in self._jobs(batch, np.flatnonzero(fits & is_mine), sizes, now + LINGER_S):
            if self._enqueue(job).nbytes >= self.pack_bytes or was_idle:
                self.rounds.ask()
        self._settle(batch)

    def _jobs(self, batch: Batch, chosen: Ints, sizes: Ints, due: float) -> Iterator[_Job]:
        # Each counts for so much that no pack gets more than MAX_COUNT of them.
        weights = np.maximum(sizes[chosen], -(-2 * self.pack_bytes // MAX_COUNT))
        labels = (np.cumsum(weights) - 1) // self.pack_bytes
        for run in staged.runs(labels) if len(chosen) != 1 else [slice(1)]:
            batch.jobs += 1
            yield _Job(batch, chosen[run], int(weights[run].sum()), due)

    def _enqueue(self, job: _Job) -> _Queue:
        queue = self._queues.setdefault(job.batch.namespace, _Queue())
        queue.jobs.append(job)
        queue.nbytes += job.nbytes
        return queue

    def _settle(self, batch: Batch) -> None:
        batch.jobs -= 1
        if not batch.jobs:
            self._backlog.end(batch, "its upload failed")

    def hurry(self) -> None:
        if self._hurried < self._backlog.submitted:
            due = time.monotonic() + HURRIED_SPARE_S
            for job in reversed(self._spares):
                if job.batch.number <= self._hurried:
                    break
                job.due = min(job.due, due)
            self._hurried = self._backlog.submitted
            self.rounds.ask()

    def _dispatch(self) -> float:
        with self._terms.lock:
            if not self._sending and not self.failure:
                self._backlog.rest()
            pause_s = self._review_spares()
            for namespace in list(self._queues):
                pause_s = min(pause_s, self._send_due(namespace))
        return pause_s

    def _review_spares(self) -> float:
        while self._spares:
            job = self._spares[0]
            if not self._index.table["visible"][job.rows].any():
                self._settle(job.batch)
            elif job.due <= time.monotonic():
                self._enqueue(job)
            elif job.batch.number <= self._hurried:
                self._polls.ask()
                return _WATCH_S
            else:
                return LINGER_S / 4
            self._spares.popleft()
        return LINGER_S / 4 if self._queues else LINGER_S

    def _send_due(self, namespace: int) -> float:
        """Start the uploads of `namespace` that are due, and return the seconds until more are."""
        queue = self._queues.pop(namespace)
        self._queues[namespace] = queue  # behind the others, so that they take turns
        while queue.jobs:
            first = queue.jobs[0]
            is_due = queue.nbytes >= self.pack_bytes or first.batch.number <= self._hurried
            left_s = 0 if is_due or first.batch.has_ended else first.due - time.monotonic()
            if left_s > 0:
                return left_s
            if self._sending == THREADS or self._backlog.unconfirmed_bytes >= _MAX_SENDING_BYTES:
                return LINGER_S
            try:
                self._start_upload(namespace, queue)
            except RuntimeError:
                self._record_failure("an upload thread cannot be started")
                return _WATCH_S
        del self._queues[namespace]
        return math.inf

    def _start_upload(self, namespace: int, queue: _Queue) -> None:
        """Submit one pack's worth of jobs. If no thread can start, `queue` is unchanged."""
        jobs: list[_Job] = []
        nbytes = 0
        for job in queue.jobs:
            if jobs and nbytes + job.nbytes > self.pack_bytes:
                break
            jobs.append(job)
            nbytes += job.nbytes
        # The worker needs the lock, so it cannot overtake the accounting below.
        self._workers.submit(partial(self._send, namespace, jobs, nbytes))
        for _ in jobs:
            queue.jobs.popleft()
        queue.nbytes -= nbytes
        self._sending += 1
        self._backlog.unconfirmed_bytes += nbytes

    def _send(self, namespace: int, jobs: list[_Job], nbytes: int) -> None:
        """Upload `jobs` as one pack, and count their entries as lost if that finally fails."""
        reason = "its upload failed"
        try:
            self._upload_with_retries(namespace, jobs)
        except BucketError as error:
            reason = str(error)
        except Exception as error:  # noqa: BLE001 - the worker has other jobs to run
            reason = f"its upload raised {type(error).__name__}"
        finally:
            with self._terms.lock:
                lost = self._index.hide(np.concatenate([job.rows for job in jobs]))
                self._backlog.lose(len(lost), reason)
                self._backlog.credit(nbytes + _REQUEST_CREDIT_BYTES)
                for job in jobs:
                    self._settle(job.batch)
                self._sending -= 1
                self._backlog.unconfirmed_bytes -= nbytes
                self.rounds.ask()

    def _upload_with_retries(self, namespace: int, jobs: list[_Job]) -> None:
        """Upload `jobs`, and raise the last error if it is permanent or the retry period is over.

        The period begins with this upload, or with the outage if that is earlier. So a long outage
        does not keep half of the memory pinned.
        """
        began = time.monotonic()
        for delay_s in generate_retry_delays(self._terms.patience_s / 2):
            try:
                self._upload(namespace, jobs)
                return
            except Exception as error:
                if not isinstance(error, BucketError):
                    self._notices.crash("An upload", error)
                    self._record_failure(f"an upload raised {type(error).__name__}")
                elif error.is_transient:
                    self._record_failure(str(error))
                else:
                    self._clear_failure()
                    raise
                failing_s = time.monotonic() - min(began, self._failing_since)
                if failing_s > self._retry_period_s or self._closed.wait(delay_s):
                    raise

    def _upload(self, namespace: int, jobs: list[_Job]) -> None:
        """Make one attempt. It takes a new name, since polls list only recent names."""
        packed = self._pack(namespace, jobs)
        if packed is None:
            return
        name, records, data = packed
        self._bucket.write(name.path, data.data, is_large=True)
        with self._terms.lock:
            self._catalog.add_pack(name, len(data), records)
            self._catalog.trim()
            self.written_bytes += int(records["size"].sum())
            self.arrived_at = time.monotonic()
            self._clear_failure()

    def _record_failure(self, reason: str) -> None:
        with self._terms.lock:
            now = time.monotonic()
            if not self.failure or now - self._failed_at > self._retry_period_s:
                self._failing_since = now
            self._failed_at = now
            self.failure = reason
            self._notices.warn(f"Retrying uploads to {self._bucket.address}: {reason}.")

    def _clear_failure(self) -> None:
        with self._terms.lock:
            self.failure = ""
            self._failing_since = math.inf

    def _pack(self, namespace: int, jobs: list[_Job]) -> tuple[Name, Records, Bytes] | None:
        while True:
            with self._terms.lock:
                if not (jobs := [job for job in jobs if not job.batch.has_ended]):
                    return None
                entries = self._index.table[np.concatenate([job.rows for job in jobs])]
            if not (is_kept := entries["visible"]).any():
                return None
            records, data = _fill(jobs, records_of(entries[is_kept]), is_kept)
            with self._terms.lock:
                # An ended batch is unpinned, so what was copied may be other entries' bytes.
                if not any(job.batch.has_ended for job in jobs):
                    break
        expires_s = records["born_s"].max() + self._terms.ttl_s
        until_us = NEVER if expires_s == math.inf else microseconds(expires_s)
        name = self._new_name(PACKS, namespace, len(records), until_us)
        records["seal"] = seals_of(records, name.seed)
        data[: records.nbytes] = records.view(np.uint8)
        return name, records, data

    def close(self) -> None:
        """End the retries. A request in flight is left to its timeout."""
        self._closed.set()
        if not self._sending:
            self._workers.close()


def _fill(jobs: list[_Job], records: Records, is_kept: Mask) -> tuple[Records, Bytes]:
    """Copies the entries behind the room for their records, and fills those in."""
    records["offset"] = records.nbytes + staged.starts_of(records["size"])
    data = np.empty(records.nbytes + int(records["size"].sum()), np.uint8)
    offsets = np.concatenate([job.batch.stream_offsets[job.chosen] for job in jobs])
    owners = np.repeat(np.arange(len(jobs)), [len(job.chosen) for job in jobs])[is_kept]
    pieces = staged.cut(records, offsets[is_kept])
    pieces["staged_at"] = data.ctypes.data + pieces["file_offset"]
    for run in staged.runs(owners := owners[pieces["entry"]]):
        staged.copy_staged(pieces[run], jobs[owners[run.start]].batch.spans, False)
    staged.hash_staged(pieces)
    records["checksum"] = staged.checksums_of(pieces, len(records))
    return records, data
