"""The memory tier: entries in one shared arena, within a budget."""

import math
import os
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kvferry.errors import EntryTooLargeError, LimitError, ProtocolError
from kvferry.kv.spans import Spans, fitted
from kvferry.memory.arena import Arena
from kvferry.native.jit import Bytes, Floats, Ints
from kvferry.settings import MIB, format_size
from kvferry.store import directory, entries
from kvferry.store.clock import Clock
from kvferry.store.eviction.learning import learn
from kvferry.store.eviction.uses import use_all
from kvferry.store.messages import IN_MEMORY, MAX_KEYS, MISSING, Keys
from kvferry.store.tables import MAX_ROWS, NONE, UNIT_BYTES, grow, new_tables
from kvferry.store.whereabouts import tell_all

# The client is waiting. Beyond this it faults pages in itself, which is slower but never times out.
_POPULATE_BYTES = 256 * MIB
_EXPIRY_STEP_ROWS = 1 << 16  # requests wait for no more than this many
_REPORTED = (
    *("used_bytes", "pinned_bytes", "entries", "evictions", "hits", "misses"),
    *("read_bytes", "written_bytes", "unread_bytes"),
)


class Pins(NamedTuple):
    """Entries that cannot be evicted until `unpin`."""

    rows: Ints
    new_rows: Ints | None  # those still to be written and published
    sizes: Ints  # the bytes to move for each key, or MISSING
    spans: Spans  # where those bytes lie, as offsets in the arena
    digests: Ints
    born_s: Floats | None = None
    after: Keys | None = None
    source: int = IN_MEMORY  # the slowest tier that any of them is brought from


class MemoryTier:
    """Thread-safe. Each method is a few kernel calls, however many keys it is given.

    `quotas` has the most bytes for some namespaces. Unless it `learns`, it evicts the least
    recently used entry. The same `seed` and calls give the same evictions.
    """

    def __init__(
        self,
        budget_bytes: int,
        *,
        quotas: Mapping[int, int] | None = None,
        ttl_s: float | None = None,
        learns: bool = True,
        seed: int | None = None,
    ) -> None:
        self.budget_bytes, self.clock = budget_bytes, Clock()
        self._usable_bytes = budget_bytes - budget_bytes % UNIT_BYTES
        self.arena = Arena(self._usable_bytes)
        self._quotas = {namespace: number for number, namespace in enumerate(quotas or {}, 1)}
        seed = int.from_bytes(os.urandom(7)) if seed is None else seed
        self._tables = new_tables(seed, self._usable_bytes, list((quotas or {}).values()))
        self._totals = self._tables.totals[0]
        self._ttl_s, self._learns = ttl_s, learns
        self._lock = threading.Lock()
        entries.open_arena(self._tables)

    def contains(self, keys: Keys, refresh: bool = False) -> bytes:
        with self._lock:
            rows, digests = self._find(keys)
            if refresh:
                self._refresh(rows, digests)
        return _flags(rows)

    def whereabouts(self, keys: Keys, refresh: bool) -> Bytes:
        """An entry counts as in a lower tier from its promotion until a get has read it."""
        told = np.empty(len(keys.lengths), np.uint8)
        with self._lock:
            rows, digests = self._find(keys)
            tell_all(self._tables, rows, digests, told)
            if refresh:
                self._refresh(rows, digests)
        return told

    def put_times(self, keys: Keys) -> Floats:
        """When each key was put, by the store's clock, or NaN."""
        with self._lock:
            rows, _ = self._find(keys)
            return np.where(rows, self._tables.entries["born_s"][rows], np.nan)

    def delete(self, keys: Keys) -> bytes:
        with self._lock:
            rows, _ = self._find(keys)
            entries.remove_all(self._tables, rows)
        return _flags(rows)

    def clear(self, namespace: int | None) -> int:
        return self.clear_until(namespace, math.inf)

    def clear_until(self, namespace: int | None, until_s: float) -> int:
        """Removes the entries that were put until then, and counts them."""
        with self._lock:
            chosen = entries.EVERY_NAMESPACE if namespace is None else namespace
            return entries.remove_namespace(self._tables, chosen, until_s)

    def expire(self) -> None:
        """Frees the entries that are past their time, which no call would find anyway."""
        for start in range(0, len(self._tables.entries), _EXPIRY_STEP_ROWS):
            with self._lock:
                stop = min(len(self._tables.entries), start + _EXPIRY_STEP_ROWS)
                self._drop_expired(np.arange(start, stop))

    def pin(self, keys: Keys) -> Pins:
        with self._lock:
            rows, digests = self._find(keys)
            sizes = np.empty_like(rows)
            source = entries.pin_all(self._tables, rows, sizes, True)
            self._use(rows, digests)
            return Pins(rows, None, sizes, self._locate(rows), digests, None, None, source)

    def reserve(
        self, keys: Keys, wanted: Ints, born_s: Floats | None = None, after: Keys | None = None
    ) -> Pins:
        """Makes room for the keys that are absent. Those present are pinned, as their prefix.

        The new entries will be evicted before the one key of `after`. With `born_s`, they are
        old ones that another tier brings back for a read.
        """
        quota = self._quotas.get(keys.namespace, 0)
        self._check_request(keys, wanted, quota)
        if after and (len(after.lengths), after.namespace) != (1, keys.namespace):
            raise ProtocolError("Entries can be put after only one key, of their own namespace.")
        with self._lock:
            rows, digests = self._find(keys)
            fitting, missing = entries.pin_what_fits(self._tables, quota, rows, wanted)
            self._grow_tables(missing)
            new_rows, sizes = out = np.empty((2, len(rows)), np.int64)
            entries.reserve_missing(self._tables, quota, *_unpack(keys), wanted, fitting, rows, out)
            pins = Pins(rows, new_rows, sizes, self._locate(new_rows), digests, born_s, after)
            high_water_bytes = int(self._totals["high_water_bytes"])
        self.arena.populate(min(high_water_bytes, self.arena.populated_bytes + _POPULATE_BYTES))
        return pins

    def publish(self, pins: Pins) -> None:
        if pins.new_rows is not None:
            born_s = np.array([self.clock.tick_s()]) if pins.born_s is None else pins.born_s
            with self._lock:
                anchor = self._find(pins.after)[0].item() if pins.after else NONE
                is_put = pins.born_s is None
                entries.publish(self._tables, pins.new_rows, born_s, pins.rows, pins.source)
                self._use(pins.rows, pins.digests, is_write=is_put, anchor=anchor)

    def unpin(self, pins: Pins) -> None:
        with self._lock:
            entries.unpin_all(self._tables, pins.rows)

    def contents(self, pins: Pins) -> tuple[Ints, Floats, Spans]:
        """Each pinned entry's size, or MISSING if it is hidden; its put time; and their bytes."""
        with self._lock:
            table = self._tables.entries
            rows = np.where(table["visible"][pins.rows], pins.rows, NONE)
            sizes = np.where(rows, table["size"][rows], MISSING)
            return sizes, table["born_s"][rows], self._locate(rows)

    def status(self) -> dict[str, int]:
        with self._lock:
            totals = {name: int(self._totals[name]) for name in _REPORTED}
            totals["misses"] += int(self._totals["disk_hits"] + self._totals["bucket_hits"])
        return {"budget_bytes": self.budget_bytes} | totals

    def reads_of(self, tier: str) -> dict[str, int]:
        """Every read goes through memory, so this tier counts those of the others too."""
        with self._lock:
            totals = self._totals
            return {
                "hits": int(totals[f"{tier}_hits"]),
                "misses": int(totals["misses"] + totals["bucket_hits"] * (tier == "disk")),
                "read_bytes": int(totals[f"{tier}_bytes"]),
            }

    def quota_bytes(self) -> dict[int, int]:
        """The bytes that each namespace with a quota holds."""
        used = self._tables.quotas["used_bytes"].tolist()
        return {namespace: used[number] for namespace, number in self._quotas.items()}

    def _find(self, keys: Keys) -> tuple[Ints, Ints]:
        out = np.empty((2, len(keys.lengths)), np.int64)
        if not directory.find_all(self._tables, *_unpack(keys), out):
            raise ProtocolError("The lengths of the keys do not match their bytes.")
        self._drop_expired(rows := out[0])
        return rows, out[1]

    def _refresh(self, rows: Ints, digests: Ints) -> None:
        entries.pin_all(self._tables, rows, np.empty_like(rows), False)
        self._use(rows, digests)
        entries.unpin_all(self._tables, rows)

    def _drop_expired(self, rows: Ints) -> None:
        if self._ttl_s:
            entries.remove_expired(self._tables, rows, self.clock.now_s() - self._ttl_s)

    def _use(self, rows: Ints, digests: Ints, is_write: bool = False, anchor: int = NONE) -> None:
        if use_all(self._tables, rows, digests, is_write, anchor) and self._learns:
            learn(self._tables)

    def _locate(self, rows: Ints) -> Spans:
        return fitted(2 * len(rows), lambda out: entries.locate_all(self._tables, rows, out))

    def _check_request(self, keys: Keys, sizes: Ints, quota: int) -> None:
        largest = checked_largest(keys, sizes)
        if self._totals["extent_rows"] > MAX_ROWS - 2 * MAX_KEYS:
            raise LimitError("The store has two billion pieces. Store fewer, larger entries.")
        if largest > self._usable_bytes:
            raise EntryTooLargeError(
                f"An entry of {largest:,} bytes is larger than the store's whole budget of "
                f"{format_size(self.budget_bytes)}. Split it, or raise the store's --memory."
            )
        if quota and largest > (limit := self._tables.quotas[quota]["limit_bytes"]):
            raise EntryTooLargeError(
                f"An entry of {largest:,} bytes is larger than its namespace's quota of "
                f"{format_size(limit)}. Split it, or raise the store's --quota."
            )

    def _grow_tables(self, count: int) -> None:
        """A new entry takes one entry row and, by splitting a free extent, one extent row."""
        tables = self._tables
        entry_rows = int(self._totals["entry_rows"]) + count
        extent_rows = int(self._totals["extent_rows"]) + count
        grow(tables.entries, entry_rows)
        grow(tables.extents, extent_rows)
        if len(tables.buckets) < entry_rows:
            buckets = np.zeros(1 << entry_rows.bit_length(), tables.buckets.dtype)
            self._tables = tables._replace(buckets=buckets)
            directory.fill_buckets(self._tables)


def checked_largest(keys: Keys, sizes: Ints) -> int:
    """The largest size that a put asks for. Raises unless each key has a valid one."""
    smallest, largest = entries.size_range(sizes)
    if len(sizes) != len(keys.lengths) or smallest < 0:
        raise ProtocolError("Each key needs one size, of 0 or more.")
    return largest


def _unpack(keys: Keys) -> tuple[int, Bytes, Bytes]:
    return keys.namespace, np.frombuffer(keys.lengths, np.uint8), np.frombuffer(keys.data, np.uint8)


def _flags(rows: Ints) -> bytes:
    return rows.astype(np.bool_).tobytes()
