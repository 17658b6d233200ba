"""The memory tier's bookkeeping, as arrays that kernels update a batch at a time.

Rows refer to each other by number. Row 0 of each table is never used, so 0 means none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from kvferry.native.jit import array
from kvferry.store.eviction.classes import AGES, CLASSES
from kvferry.store.messages import KEY_BYTES

NONE = 0
UNIT_BYTES = 64  # entries take whole cache lines
SIZE_CLASSES = 256
MAX_ROWS = (1 << 31) - 1
HISTORY_SLOTS = 1 << 18
PARKED = CLASSES  # one more queue

# An entry's `unread`: how it came, unless a get has read it since.
# One that was promoted has the whereabouts of its tier instead.
READ, PUT = range(2)

# The planes of `lessons`, each by class and age.
HITS, EXPOSURE, ENDED, ENDED_AGES, AT_RISK, VALUE = range(6)

_ROW = np.int32

ENTRY = np.dtype(
    [
        ("hash", np.int64),
        ("namespace", np.int64),
        ("size", np.int64),
        ("born_s", np.float64),
        ("used_at", np.int64),
        ("next", _ROW),  # in its hash bucket, or among the spare rows
        ("older", _ROW),
        ("newer", _ROW),
        ("first_extent", _ROW),
        ("pins", np.int32),
        ("parent", _ROW),  # the entry before it in its chain
        ("parent_serial", np.int32),
        ("serial", np.int32),  # changes when the row is freed, which orphans its children
        ("children", np.int32),
        ("mark", np.uint16),
        ("group", np.uint8),  # its class
        ("quota", np.uint8),
        ("unread", np.uint8),
        ("is_parked", np.bool_),
        ("is_anchored", np.bool_),
        ("visible", np.bool_),
        ("key_length", np.uint8),
        ("key", np.uint8, (KEY_BYTES,)),
    ],
    align=True,
)

EXTENT = np.dtype(
    [
        ("offset", np.int64),
        ("size", np.int64),
        ("before", _ROW),  # its neighbours in the arena
        ("after", _ROW),
        ("next", _ROW),  # in its entry, in its free list, or among the spare rows
        ("previous", _ROW),  # in its free list
        ("is_free", np.bool_),
    ],
    align=True,
)

SEEN = np.dtype(
    [("used_at", np.int64), ("tag", np.int32), ("mark", np.uint16), ("group", np.uint8)], align=True
)
QUEUE = np.dtype([("oldest", _ROW), ("newest", _ROW), ("latest_end", _ROW)])
QUOTA = np.dtype([(name, np.int64) for name in ("limit_bytes", "used_bytes", "pinned_bytes")])

_TOTALS = """seed budget_bytes used_bytes pinned_bytes high_water_bytes entries evictions
entry_rows entry_rows_ever spare_entry extent_rows extent_rows_ever spare_extent clock calls
lesson_clock lesson_evictions next_victim chosen_at chosen_for hits misses read_bytes disk_hits
disk_bytes bucket_hits bucket_bytes written_bytes unread_bytes"""
TOTALS = np.dtype(
    [(name, np.int64) for name in _TOTALS.split()]
    + [("recent_hits", np.float64), ("recent_hits_squared", np.float64)],
    align=True,
)


class Tables(NamedTuple):
    entries: Any
    buckets: Any  # the first entry of each hash bucket
    extents: Any
    free_lists: Any  # the first free extent of each size class
    totals: Any  # one row
    quotas: Any  # row 0 is for all the namespaces that have none
    queues: Any  # by quota and class
    history: Any  # a sample of the keys that were used, by hash
    lessons: Any


_ITEMS = ENTRY, _ROW, EXTENT, _ROW, TOTALS, QUOTA, QUEUE, SEEN, np.float64
_DIMS = 1, 1, 1, 1, 1, 1, 2, 1, 3
TABLES = numba.types.NamedTuple(
    [array(item, dims, writable=True) for item, dims in zip(_ITEMS, _DIMS, strict=True)], Tables
)


def new_tables(seed: int, budget_bytes: int, quota_bytes: Sequence[int]) -> Tables:
    totals = np.zeros(1, TOTALS)
    totals["seed"], totals["budget_bytes"] = seed, budget_bytes
    quotas = np.zeros(1 + len(quota_bytes), QUOTA)
    quotas["limit_bytes"] = [budget_bytes, *quota_bytes]
    rows = 1024
    return Tables(
        np.zeros(rows, ENTRY),
        np.zeros(rows, _ROW),
        np.zeros(rows, EXTENT),
        np.zeros(SIZE_CLASSES, _ROW),
        totals,
        quotas,
        np.zeros((len(quotas), CLASSES + 1), QUEUE),
        np.zeros(HISTORY_SLOTS, SEEN),
        np.zeros((VALUE + 1, CLASSES, AGES)),
    )


def grow(table: Any, rows: int) -> None:
    """Makes room for `rows` rows in place, in small steps, since spare rows count as overhead."""
    if len(table) <= rows:
        table.resize(min(MAX_ROWS, rows + 1 + rows // 64), refcheck=False)
