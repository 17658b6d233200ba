"""A tier below memory. Puts are written behind to it, and reads go through memory."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from kvferry.errors import DiskError
from kvferry.kv.spans import Spans
from kvferry.native.jit import Floats, Ints
from kvferry.store.lower.backlog import Backlog, Batch
from kvferry.store.lower.index import UNWRITTEN, Index
from kvferry.store.lower.pieces import starts_of
from kvferry.store.lower.reader import Read, Readers
from kvferry.store.lower.records import Records, digests_of
from kvferry.store.lower.terms import Terms
from kvferry.store.masks import Mask
from kvferry.store.messages import TIER_NAMES, Keys
from kvferry.store.tiers import Pulse

MARK_BYTES = 16
# Nothing else can be done about a slow write, so a flush or a delete outwaits a get.
FLUSH_PATIENCE, DELETE_PATIENCE = 12, 2

_BOOT_BYTES = 8
_REMEMBERED_DAMAGE = 4096


class LowerTier(ABC):
    """An entry counts as here from the moment that it is queued.

    Hold the lock for the methods that take no `pulse`, and for as long as their rows are in use.
    """

    whereabouts: int
    readers: Readers

    def __init__(self, terms: Terms, index: Index, healthy_bytes_per_s: int) -> None:
        self.terms, self.index, self.name = terms, index, TIER_NAMES[self.whereabouts]
        self.backlog = Backlog(terms, index, self.name, healthy_bytes_per_s)
        self._damaged_entries = 0
        self._damaged = np.empty(0, np.int64)  # half of the digest of each of the latest
        self._boot = os.urandom(_BOOT_BYTES)

    @abstractmethod
    def forget(self, rows: Ints) -> None:
        """Hides entries that are of no more use."""

    @abstractmethod
    def new_read(self, namespace: int, entries: Records, spans: Spans) -> Read: ...

    @abstractmethod
    def delete(self, keys: Keys) -> Mask:
        """The entries are gone at once, but only `await_erasure` makes that last."""

    @abstractmethod
    def clear(self, namespace: int | None, ordered_s: float | None = None) -> int:
        """Like `delete`, for one namespace or all. Counts the entries. See `Tiers.clear`."""

    @abstractmethod
    def await_erasure(self, pulse: Pulse) -> None: ...

    @abstractmethod
    def flush(self, mark: bytes, pulse: Pulse) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Flushes first. Do not hold the lock."""

    def touch(self, rows: Ints) -> None:  # noqa: B027
        """Counts as a use."""

    def get_prefix_limit_bytes(self, namespace: int) -> float:
        """Return the size of the longest chain of entries that the tier can hold at once."""
        return math.inf

    def is_stuck(self) -> bool:
        """Then reads are misses."""
        return self.readers.are_stuck()

    def find(self, keys: Keys) -> Ints:
        """Each key's row in the index, or 0."""
        return self._usable(self.index.find(digests_of(keys)), keys.namespace)

    def readable(self, rows: Ints) -> Ints:
        """An entry that is only queued is in memory."""
        return np.where(self.index.table["segment"][rows] == UNWRITTEN, 0, rows)

    def has_record_of(self, keys: Keys) -> Mask:
        return self.index.find(digests_of(keys)).astype(np.bool_)

    def drop_damaged(self, rows: Ints, entries: Records) -> None:
        self._damaged_entries += len(rows)
        self._damaged = np.append(self._damaged, entries["digest"][:, 0])[-_REMEMBERED_DAMAGE:]
        self.forget(rows)

    def was_damaged(self, keys: Keys) -> Mask:
        """Whether each key was dropped for that, and has not been put since."""
        if not len(self._damaged):
            return np.zeros(len(keys.lengths), np.bool_)
        return np.isin(digests_of(keys)[:, 0], self._damaged)

    def _usable(self, rows: Ints, namespace: int) -> Ints:
        table, terms = self.index.table, self.terms
        is_fresh = table["born_s"][rows] > terms.expired_before_s()
        fits = table["size"][rows] <= terms.memory_share_bytes(namespace)
        return np.where(is_fresh & fits, rows, 0)

    def put_times(self, keys: Keys) -> Floats:
        """By the store's clock, or NaN for a key that is absent. It takes the lock itself."""
        with self.terms.lock:
            rows = self.find(keys)
            return np.where(rows, self.index.table["born_s"][rows], np.nan)

    def write_behind(
        self,
        keys: Keys,
        sizes: Ints,
        spans: Spans,
        born_s: Floats,
        unpin: Callable[[], None],
        all_keys: Keys | None = None,
    ) -> None:
        """Queues the keys that are absent and have a size. `unpin` runs when `spans` may change.

        `all_keys` is the put's whole chain, if `keys` is only part of it. If this raises, nothing
        stays queued, and `unpin` may not have run.
        """
        index, digests = self.index, digests_of(keys)
        found = index.find(digests)
        usable = self._usable(found, keys.namespace)
        self.forget(found[(usable == 0) & (sizes >= 0)])
        rows = np.zeros(len(sizes), np.int64)
        rows[sizes >= 0] = index.add(digests[sizes >= 0])
        if not len(new := np.flatnonzero(rows)):
            unpin()
            return
        index.table["size"][rows[new]] = sizes[new]
        index.table["born_s"][rows[new]] = born_s[new]
        index.table["is_unread"][rows[new]] = True
        if len(self._damaged):
            self._damaged = self._damaged[~np.isin(self._damaged, digests[new, 0])]
        sizes = np.maximum(sizes, 0)
        batch = Batch(
            namespace=keys.namespace,
            rows=rows[new],
            chain=self.find(all_keys) if all_keys else np.where(rows, rows, usable),
            stream_offsets=starts_of(sizes)[new],
            spans=spans,
            pinned_bytes=self.backlog.charge(sizes),
            unpin=unpin,
        )
        try:
            self._queue(batch, keys, new)
        except Exception as error:
            reason = f"queueing them failed with {type(error).__name__}"
            if batch in self.backlog.batches:
                self.backlog.end(batch, reason)
            elif not batch.has_ended:
                self.backlog.lose(index.free(batch.rows), reason)
            raise

    def _queue(self, batch: Batch, keys: Keys, chosen: Ints) -> None:
        """`chosen` says which of the keys the batch has."""
        self.backlog.add(batch)

    def mark(self) -> bytes:
        """Stands for this moment, from which on `flush` is to report losses."""
        return self._boot + self.backlog.lost_entries.to_bytes(MARK_BYTES - _BOOT_BYTES)

    def _require_no_loss(self, mark: bytes, place: object, remedy: str) -> None:
        if not mark.startswith(self._boot):
            raise DiskError("The store restarted after these puts, so some may be lost. Put again.")
        if lost := self.backlog.lost_entries - int.from_bytes(mark[_BOOT_BYTES:]):
            raise DiskError(
                f"{lost:,} entries could not be written to {place}: {self.backlog.loss_reason}. "
                f"Memory still serves. {remedy}, then put them again."
            )

    def status(self) -> dict[str, int]:
        return {
            "pinned_bytes": 0,  # a read does not put off an eviction
            "damaged_entries": self._damaged_entries,
            "backlog_bytes": self.backlog.pinned_bytes,
            "unwritten_entries": self.backlog.lost_entries,
        }
