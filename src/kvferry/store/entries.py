"""The life of an entry: reserved and pinned, then visible, and freed once hidden and unpinned."""

import numpy as np

from kvferry.kv.spans import Spans, append
from kvferry.native.jit import (
    BOOL,
    BYTES,
    FLOAT,
    INT,
    INT_ROWS_OUT,
    INTS,
    INTS_OUT,
    Bytes,
    Floats,
    Ints,
    array,
    helper,
    kernel,
    subroutine,
)
from kvferry.native.libc import memcpy
from kvferry.settings import KIB
from kvferry.store.directory import find, hide, key_hash, show
from kvferry.store.eviction import queues
from kvferry.store.extents import add_free, give_back, rounded, take
from kvferry.store.messages import IN_BUCKET, IN_MEMORY, MISSING, ON_DISK
from kvferry.store.tables import NONE, PUT, READ, TABLES, UNIT_BYTES, Tables

EVERY_NAMESPACE = -1

# Smaller pieces copy slowly and cost rows, so they are used only to avoid evicting much more.
_GOOD_PIECE_BYTES = 64 * KIB
_FREE_SHARE_BEFORE_SMALL_PIECES = 16
_SPARE_EXTENT_ROWS = 1 << 19


@subroutine
def _free(tables: Tables, row: int) -> None:
    entry, totals = tables.entries[row], tables.totals[0]
    give_back(tables, entry.first_extent)
    tables.quotas[entry.quota].used_bytes -= rounded(entry.size)
    entry.serial += 1
    entry.next, totals.spare_entry = totals.spare_entry, row
    totals.entry_rows -= 1


@subroutine
def _remove(tables: Tables, row: int) -> None:
    hide(tables, row)
    queues.set_parent(tables, row, NONE)
    if not tables.entries[row].pins:
        queues.withdraw(tables, row)
        _free(tables, row)


@helper
def _count_if_unread(tables: Tables, row: int) -> None:
    if tables.entries[row].unread == PUT:
        tables.totals[0].unread_bytes += tables.entries[row].size


@helper
def _count_pinned(tables: Tables, row: int, sign: int) -> None:
    entry = tables.entries[row]
    tables.totals[0].pinned_bytes += sign * rounded(entry.size)
    tables.quotas[entry.quota].pinned_bytes += sign * rounded(entry.size)


@helper
def _pin(tables: Tables, row: int) -> None:
    entry = tables.entries[row]
    if not entry.pins:
        queues.withdraw(tables, row)
        _count_pinned(tables, row, 1)
    entry.pins += 1


@subroutine
def _unpin(tables: Tables, row: int) -> None:
    entry = tables.entries[row]
    entry.pins -= 1
    if not entry.pins:
        _count_pinned(tables, row, -1)
        if entry.visible:
            queues.admit(tables, row)
        else:
            queues.set_parent(tables, row, NONE)
            _free(tables, row)


@subroutine
def _evict(tables: Tables, quota: int) -> bool:
    victim = queues.victim(tables, quota)
    if victim:
        _count_if_unread(tables, victim)
        _remove(tables, victim)
        tables.totals[0].evictions += 1
    return victim != NONE


@subroutine
def _allocate(tables: Tables, size: int, quota: int) -> int:
    """The first of a chain of extents, evicting as needed. NONE if pins fragment the arena."""
    totals, remaining = tables.totals[0], rounded(size)
    first = last = NONE
    while quota and tables.quotas[quota].used_bytes + remaining > tables.quotas[quota].limit_bytes:
        if not _evict(tables, quota):
            return NONE
    can_evict = True
    while remaining:
        spare_bytes = totals.budget_bytes - totals.used_bytes - remaining
        evicted_enough = spare_bytes > totals.budget_bytes // _FREE_SHARE_BEFORE_SMALL_PIECES
        has_rows = totals.extent_rows < 2 * totals.entry_rows + _SPARE_EXTENT_ROWS
        least = UNIT_BYTES if has_rows and (evicted_enough or not can_evict) else _GOOD_PIECE_BYTES
        row = take(tables, remaining, least) if spare_bytes >= 0 else NONE
        if row:
            tables.extents[last].next = row
            first, last = first or row, row
            remaining -= tables.extents[row].size
        elif can_evict:
            can_evict = _evict(tables, queues.ANY_QUOTA)
        else:
            give_back(tables, first)
            return NONE
    return first


@helper
def _new_entry(tables: Tables, namespace: int, quota: int, key: Bytes, size: int) -> int:
    first_extent = _allocate(tables, size, quota)
    if not first_extent:
        return NONE
    totals = tables.totals[0]
    row: int = totals.spare_entry
    if row:
        totals.spare_entry = tables.entries[row].next
    else:
        row = totals.entry_rows_ever = totals.entry_rows_ever + 1
    entry = tables.entries[row]
    entry.hash, entry.namespace = key_hash(tables, namespace, key), namespace
    entry.size, entry.first_extent, entry.pins, entry.key_length = size, first_extent, 1, len(key)
    memcpy(entry.key.ctypes.data, key.ctypes.data, len(key))
    totals.entry_rows += 1
    entry.quota, entry.is_anchored = quota, False
    entry.mark = entry.children = entry.used_at = 0
    tables.quotas[quota].used_bytes += rounded(size)
    _count_pinned(tables, row, 1)
    return row


@kernel(TABLES)
def open_arena(tables: Tables) -> None:
    add_free(tables, 0, tables.totals[0].budget_bytes, NONE, NONE)


@helper
def _count_read(tables: Tables, row: int) -> None:
    entry, totals = tables.entries[row], tables.totals[0]
    if not row:
        totals.misses += 1
    elif entry.unread == ON_DISK:
        totals.disk_hits += 1
        totals.disk_bytes += entry.size
    elif entry.unread == IN_BUCKET:
        totals.bucket_hits += 1
        totals.bucket_bytes += entry.size
    else:
        totals.hits += 1
        totals.read_bytes += entry.size
    entry.unread = READ


@kernel(TABLES, INTS, INTS_OUT, BOOL)
def pin_all(tables: Tables, rows: Ints, sizes: Ints, is_read: bool) -> int:
    """Pins the entries that were found, and gives their sizes. Returns the slowest tier read."""
    totals = tables.totals[0]
    disk_hits, bucket_hits = totals.disk_hits, totals.bucket_hits
    for index in range(len(rows)):
        sizes[index] = tables.entries[rows[index]].size if rows[index] else MISSING
        if rows[index]:
            _pin(tables, rows[index])
        if is_read:
            _count_read(tables, rows[index])
    if totals.bucket_hits > bucket_hits:
        return IN_BUCKET
    return ON_DISK if totals.disk_hits > disk_hits else IN_MEMORY


@kernel(TABLES, INT, INTS, INTS)
def pin_what_fits(tables: Tables, quota: int, rows: Ints, wanted: Ints) -> tuple[int, int]:
    """Counts the leading keys that fit together, and the missing ones among them.

    Those that are present get pinned. Pinning a tail that does not fit would lock out its prefix.
    """
    totals, share, missing, missing_bytes = tables.totals[0], tables.quotas[quota], 0, 0
    for index in range(len(rows)):
        entry = tables.entries[rows[index]]
        nbytes = 0 if entry.pins else rounded(entry.size if rows[index] else wanted[index])
        room = min(
            totals.budget_bytes - totals.pinned_bytes, share.limit_bytes - share.pinned_bytes
        )
        if missing_bytes + nbytes > room:
            return index, missing
        if rows[index]:
            _pin(tables, rows[index])
        else:
            missing, missing_bytes = missing + 1, missing_bytes + nbytes
    return len(rows), missing


@kernel(TABLES, INT, INT, BYTES, BYTES, INTS, INT, INTS_OUT, INT_ROWS_OUT)
def reserve_missing(
    tables: Tables,
    quota: int,
    namespace: int,
    lengths: Bytes,
    data: Bytes,
    wanted: Ints,
    fitting: int,
    rows: Ints,
    out: Ints,
) -> None:
    """Gives each missing key among the first `fitting` a hidden, pinned entry.

    `out` receives the new rows, and the bytes to write for each key.
    """
    start, has_room = 0, True
    for index in range(len(rows)):
        key = data[start : start + lengths[index]]
        start += lengths[index]
        new_row = NONE
        if index >= fitting:  # it was not pinned, and may have been evicted just now
            digest = key_hash(tables, namespace, key)
            rows[index] = find(tables, namespace, digest, key.ctypes.data, len(key))
            if rows[index]:
                _pin(tables, rows[index])
        elif has_room and not rows[index]:
            new_row = rows[index] = _new_entry(tables, namespace, quota, key, wanted[index])
            has_room = new_row != NONE
        out[0, index] = new_row
        out[1, index] = wanted[index] if new_row else 0 if rows[index] else MISSING


@kernel(TABLES, INTS, array(np.float64), INTS_OUT, INT)
def publish(tables: Tables, new_rows: Ints, born_s: Floats, rows: Ints, source: int) -> None:
    """Makes written entries visible. Where another writer was first, its entry stays.

    `born_s` has a time for each, or one for all. `source` is the tier that they come from.
    """
    is_put = source == IN_MEMORY
    for index in range(len(rows)):
        row = new_rows[index]
        if row:
            entry = tables.entries[row]
            first = find(
                tables, entry.namespace, entry.hash, entry.key.ctypes.data, entry.key_length
            )
            if first:
                _pin(tables, first)
                _unpin(tables, row)
                rows[index] = first
            else:
                entry.born_s = born_s[index % len(born_s)]
                entry.unread = PUT if is_put else source
                tables.totals[0].written_bytes += entry.size * is_put
                show(tables, row)


@kernel(TABLES, INTS)
def unpin_all(tables: Tables, rows: Ints) -> None:
    """Last to first, so that a prompt's tail is evicted before the prefix that it needs."""
    for index in range(len(rows) - 1, -1, -1):
        if rows[index]:
            _unpin(tables, rows[index])


@kernel(TABLES, INTS)
def remove_all(tables: Tables, rows: Ints) -> None:
    for index in range(len(rows)):
        if tables.entries[rows[index]].visible:
            _remove(tables, rows[index])


@kernel(TABLES, INT, FLOAT)
def remove_namespace(tables: Tables, namespace: int, born_until_s: float) -> int:
    before: int = tables.totals[0].entries
    for row in range(1, tables.totals[0].entry_rows_ever + 1):
        entry = tables.entries[row]
        is_chosen = namespace in (entry.namespace, EVERY_NAMESPACE)
        if entry.visible and is_chosen and entry.born_s <= born_until_s:
            _remove(tables, row)
    return before - int(tables.totals[0].entries)


@kernel(TABLES, INTS_OUT, FLOAT)
def remove_expired(tables: Tables, rows: Ints, born_before_s: float) -> None:
    """Those among `rows`, which then hold NONE for them."""
    for index in range(len(rows)):
        entry = tables.entries[rows[index]]
        if entry.born_s < born_before_s:
            if entry.visible:
                _count_if_unread(tables, rows[index])
                _remove(tables, rows[index])
            rows[index] = NONE


@kernel(TABLES, INTS, INT_ROWS_OUT)
def locate_all(tables: Tables, rows: Ints, spans: Spans) -> int:
    """The entries' bytes as one stream of arena offsets. A count of len(spans) means no room."""
    count = 0
    for index in range(len(rows)):
        entry = tables.entries[rows[index]]
        remaining, row = entry.size, entry.first_extent
        while remaining and count < len(spans):
            extent = tables.extents[row]
            length = min(remaining, extent.size)
            count = append(spans, count, extent.offset, length)
            remaining, row = remaining - length, extent.next
    return count


@kernel(INTS)
def size_range(sizes: Ints) -> tuple[int, int]:
    """The least and the greatest of 0 and `sizes`. NumPy's own would let go of the GIL."""
    smallest = largest = 0
    for size in sizes:
        smallest, largest = min(smallest, size), max(largest, size)
    return smallest, largest
