"""What the disk holds: its segments, their entries, and what is still to be erased.

Only `load` does I/O. So the lock is never held while the disk is slow.
"""

import array
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvferry.errors import DiskError
from kvferry.native.jit import Ints
from kvferry.settings import KIB, MIB
from kvferry.store.disk.failures import describe_error, is_missing_file
from kvferry.store.disk.folder import BLOCK_BYTES, DATA, INDEX, Folder, SegmentId, whole_blocks
from kvferry.store.lower.index import UNWRITTEN, Index
from kvferry.store.lower.pieces import runs
from kvferry.store.lower.records import RECORD, Records, are_sound
from kvferry.store.lower.terms import Terms
from kvferry.store.retry import call_with_retries

MAX_ENTRIES = 1 << 25
MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES = 32 * KIB, 256 * MIB
NAMES_BYTES = 256  # what a segment's two names add to the folder

_SEGMENTS_IN_BUDGET = 64


@dataclass(eq=False)
class Segment:
    """A data file and an index file, with entries of one namespace. It is evicted whole."""

    id: SegmentId
    data_bytes: int = 0
    index_bytes: int = 0
    entries: int = 0
    newest_s: float = -math.inf
    is_dropped: bool = False
    rows: "array.array[int]" = field(default_factory=lambda: array.array("i"))
    counted_bytes: int = 0

    @property
    def record_count(self) -> int:
        """The number of records in the index file, including erased ones."""
        return self.index_bytes // RECORD.itemsize


class Catalog:
    """Hold `lock` for every method, and notify it of every change."""

    def __init__(self, budget_bytes: int, terms: Terms) -> None:
        self.lock = terms.lock
        self.index = Index()
        self.budget_bytes = budget_bytes
        self.capacity_bytes = math.inf  # the most that the file system can give the tier
        self.last_used_ns = 0  # the latest modification time of a data file
        self.used_bytes: Counter[int | None] = Counter()  # by namespace, and in all under None
        self.evictions = self.written_bytes = self.unread_bytes = 0
        self.segments: OrderedDict[int, Segment] = OrderedDict()  # least recently used first
        self.to_remove: list[Segment] = []
        self.to_erase: dict[Segment, list[Ints]] = {}
        self.chores = 0  # how often either of those has grown
        self._terms = terms
        self._open: dict[int, Segment] = {}  # by namespace
        self._last_number = UNWRITTEN
        self._used_numbers: set[int] = set()  # of the segments used since `take_used_segments`

    def load(self, folder: Folder) -> None:
        """Index the directory's segments, and evict down to the budget.

        Raises DiskError if a file exists but cannot be read. To skip it would let its entries
        return after they were deleted, and to drop it would lose them to a transient error.
        """
        try:
            segment_ids = call_with_retries(folder.segments)
        except OSError as error:
            raise DiskError(
                f"Cannot list {folder.path}: {describe_error(error)}. Fix that, and start again."
            ) from error
        used_times_ns = {}
        for segment_id in segment_ids:
            segment = Segment(segment_id)
            if segment_id.number == self._last_number:  # no store makes such a name
                self._remove_later(segment)
                continue
            self._last_number = segment_id.number
            self.segments[segment_id.number] = segment
            try:
                used_times_ns[segment_id.number] = self._load_segment(folder, segment)
            except OSError as error:
                if not is_missing_file(error):
                    raise DiskError(
                        f"Cannot read {folder.path / segment_id.file('*')}: "
                        f"{describe_error(error)}. Fix that and start again, or remove those two "
                        "files to give up their entries."
                    ) from error
            self.drop_if_empty(segment)
        for number in sorted(self.segments, key=used_times_ns.__getitem__):
            self.segments.move_to_end(number)
        self.last_used_ns = max(used_times_ns.values(), default=0)
        for namespace in [*self._terms.shares, None]:
            self._evict(namespace, 0)
        self.written_bytes = 0

    def _load_segment(self, folder: Folder, segment: Segment) -> int:
        """Index a segment's entries, and return the time of its last use in Unix nanoseconds."""
        data_stat = call_with_retries(partial(folder.stat_file, segment.id, DATA))
        index_stat = call_with_retries(partial(folder.stat_file, segment.id, INDEX))
        self.resize(segment, data_stat.st_size, index_stat.st_size)
        records = call_with_retries(partial(folder.read_records, segment.id, 2 * MAX_SEGMENT_BYTES))
        self._load(segment, records)
        return data_stat.st_mtime_ns

    def _load(self, segment: Segment, records: Records) -> None:
        is_sound = are_sound(records, segment.id.seed, segment.data_bytes)
        rows = np.zeros(len(records), np.int64)
        rows[is_sound] = self.index.add(records["digest"][is_sound])
        positions = np.flatnonzero(rows)
        self.place(segment, rows[positions], records[positions], positions)
        # A record that is left out now could read as sound later, after its key was deleted.
        if len(unsound := np.flatnonzero((rows == 0) & (records["seal"] != 0))):
            self._erase_later(segment, unsound)

    def place(self, segment: Segment, rows: Ints, records: Records, positions: Ints) -> None:
        """Gives visible rows to a segment."""
        self.index.place(rows, segment.id.number, records, positions)
        segment.rows.frombytes(rows.astype(np.int32).tobytes())
        segment.entries += len(rows)
        self.written_bytes += int(records["size"].sum())
        segment.newest_s = records["born_s"].max(initial=segment.newest_s)

    def touch(self, rows: Ints) -> None:
        """Last to first, so that a prompt's tail is evicted before its prefix."""
        numbers = self.index.table["segment"][rows]
        numbers, firsts = np.unique(numbers[numbers != UNWRITTEN], return_index=True)
        for number in numbers[np.argsort(-firsts)].tolist():
            if number in self.segments:
                self.segments.move_to_end(number)
                self._used_numbers.add(number)

    def take_used_segments(self) -> list[Segment]:
        """Return the segments used since the last call, least recently used first."""
        used_count = sum(number in self.segments for number in self._used_numbers)
        self._used_numbers.clear()
        return list(itertools.islice(reversed(self.segments.values()), used_count))[::-1]

    def clamp_put_times(self, latest_s: float) -> None:
        """Treat the entries that are dated after `latest_s` as put at `latest_s`."""
        put_times_s = self.index.table["born_s"]
        np.minimum(put_times_s, latest_s, out=put_times_s)
        for segment in self.segments.values():
            segment.newest_s = min(segment.newest_s, latest_s)

    def truncate_segment(self, segment: Segment, first_position: int) -> int:
        """Forget and count a segment's entries from `first_position` on, and append no more."""
        if segment.is_dropped:
            return 0
        self.seal(segment)
        entry_count = segment.entries
        rows = np.array(segment.rows, np.int64)
        self.forget(rows[self.index.table["position"][rows] >= first_position])
        return entry_count - segment.entries

    def forget(self, rows: Ints) -> None:
        """Hides entries at once, and has their records erased."""
        for segment, positions in self._by_segment(self.index.hide(rows)):
            segment.entries -= len(positions)
            self._erase_later(segment, positions)
            self.drop_if_empty(segment)

    def _by_segment(self, rows: Ints) -> Iterator[tuple[Segment, Ints]]:
        entries = self.index.table[rows]
        entries = entries[np.argsort(entries["segment"])]
        for run in runs(entries["segment"]):
            if (number := int(entries["segment"][run.start])) != UNWRITTEN:
                yield self.segments[number], entries["position"][run].astype(np.int64)

    def drop_if_empty(self, segment: Segment) -> None:
        if not segment.entries:
            self.drop(segment)

    def drop(self, segment: Segment) -> int:
        """Hides a segment's entries at once, counts them, and has its files removed."""
        if segment.is_dropped:
            return 0
        del self.segments[segment.id.number]
        self.to_erase.pop(segment, None)
        self.seal(segment)
        self._remove_later(segment)
        return self.index.free(np.array(segment.rows, np.int64))

    def clear(self, namespace: int | None, until_s: float) -> int:
        """Removes the entries that were put until then, and counts them."""
        count = 0
        for segment in list(self.segments.values()):
            if namespace in (None, segment.id.namespace):
                count += segment.entries
                if segment.newest_s <= until_s:
                    self.drop(segment)
                else:
                    self.forget(self.index.born_until(np.array(segment.rows, np.int64), until_s))
                    count -= segment.entries
        return count

    def drop_expired(self) -> None:
        oldest_s = self._terms.expired_before_s()
        for segment in [each for each in self.segments.values() if each.newest_s < oldest_s]:
            self._count_unread(segment)
            self.drop(segment)

    def _count_unread(self, segment: Segment) -> None:
        entries = self.index.table[np.array(segment.rows, np.int64)]
        self.unread_bytes += int(entries["size"][entries["visible"] & entries["is_unread"]].sum())

    def _remove_later(self, segment: Segment) -> None:
        segment.is_dropped = True
        self.to_remove.append(segment)
        self.chores += 1
        self.lock.notify_all()

    def _erase_later(self, segment: Segment, positions: Ints) -> None:
        self.to_erase.setdefault(segment, []).append(positions)
        self.chores += 1
        self.lock.notify_all()

    def limit_bytes(self, namespace: int | None) -> int:
        # A block is the folder's own.
        usable_bytes = min(self.budget_bytes, self.capacity_bytes) - BLOCK_BYTES
        return int(self._terms.share(namespace) * usable_bytes)

    def has_space(self, namespace: int, nbytes: int) -> bool:
        """Return whether `nbytes` more fit in `namespace` with no eviction."""
        scopes = (namespace, None)
        return all(self.used_bytes[scope] + nbytes <= self.limit_bytes(scope) for scope in scopes)

    def segment_bytes(self, namespace: int) -> int:
        wanted = self.limit_bytes(namespace) // _SEGMENTS_IN_BUDGET
        return min(max(MIN_SEGMENT_BYTES, wanted), MAX_SEGMENT_BYTES)

    def make_room(self, namespace: int, nbytes: int) -> None:
        """The room is there once `to_remove` is empty."""
        self._evict(namespace, nbytes)
        self._evict(None, nbytes)

    def _evict(self, namespace: int | None, nbytes: int) -> None:
        def belongs(segment: Segment) -> bool:
            return namespace in (None, segment.id.namespace)

        excess = self.used_bytes[namespace] + nbytes - self.limit_bytes(namespace)
        excess -= sum(segment.counted_bytes for segment in filter(belongs, self.to_remove))
        while excess > 0 or (namespace is None and self.index.taken > MAX_ENTRIES):
            if (victim := next(filter(belongs, self.segments.values()), None)) is None:
                return
            excess -= victim.counted_bytes
            self._count_unread(victim)
            self.evictions += self.drop(victim)

    def open_segment(self, namespace: int) -> Segment:
        """The segment that takes a namespace's next entries."""
        segment = self._open.get(namespace)
        if not segment or segment.counted_bytes >= self.segment_bytes(namespace):
            self._last_number += 1
            segment = self._open[namespace] = Segment(SegmentId(namespace, self._last_number))
            self.segments[segment.id.number] = segment
        self.segments.move_to_end(segment.id.number)
        self._used_numbers.add(segment.id.number)
        return segment

    def seal(self, segment: Segment) -> None:
        if self._open.get(segment.id.namespace) is segment:
            del self._open[segment.id.namespace]

    def resize(self, segment: Segment, data_bytes: int, index_bytes: int) -> None:
        """Call it before files grow and after they go, so that the count is never too low."""
        segment.data_bytes, segment.index_bytes = data_bytes, index_bytes
        nbytes = whole_blocks(data_bytes) + whole_blocks(index_bytes)
        nbytes += NAMES_BYTES if nbytes else 0
        for namespace in (segment.id.namespace, None):
            self.used_bytes[namespace] += nbytes - segment.counted_bytes
            if not self.used_bytes[namespace]:
                del self.used_bytes[namespace]
        segment.counted_bytes = nbytes
