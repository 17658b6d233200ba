"""Finding entries by key: a chained hash table that compares whole keys."""

import numpy as np

from kvferry.native.intrinsics import load_word
from kvferry.native.jit import BYTES, INT, INT_ROWS_OUT, Bytes, Ints, helper, kernel, subroutine
from kvferry.native.libc import memcmp
from kvferry.store.messages import KEY_BYTES
from kvferry.store.tables import NONE, TABLES, Tables

_ODD = np.uint64(0x9E3779B97F4A7C15)


@helper
def _mix(state: np.uint64, word: int) -> np.uint64:
    state = (state ^ np.uint64(word)) * _ODD
    return state ^ (state >> (np.uint64(24) + (state >> np.uint64(60))))


@helper
def key_hash(tables: Tables, namespace: int, key: Bytes) -> int:
    """A collision costs time, or misleads eviction, and nothing else."""
    state = _mix(np.uint64(tables.totals[0].seed + len(key)), namespace)
    whole = len(key) - len(key) % 8
    for offset in range(0, whole, 8):
        state = _mix(state, load_word(np.int64(key.ctypes.data) + offset))
    tail = 0
    for offset in range(whole, len(key)):
        tail = tail << 8 | key[offset]
    return int(np.int64(_mix(_mix(state, tail), 0)))


@subroutine
def find(tables: Tables, namespace: int, digest: int, key_address: int, key_length: int) -> int:
    row = tables.buckets[digest & (len(tables.buckets) - 1)]
    while row:
        entry = tables.entries[row]
        if (
            entry.hash == digest
            and entry.namespace == namespace
            and entry.key_length == key_length
            and memcmp(entry.key.ctypes.data, key_address, key_length) == 0
        ):
            return int(row)
        row = entry.next
    return NONE


@helper
def _link(tables: Tables, row: int) -> None:
    entry = tables.entries[row]
    bucket = entry.hash & (len(tables.buckets) - 1)
    entry.next, tables.buckets[bucket] = tables.buckets[bucket], row


@helper
def show(tables: Tables, row: int) -> None:
    _link(tables, row)
    tables.entries[row].visible = True
    tables.totals[0].entries += 1


@helper
def hide(tables: Tables, row: int) -> None:
    entry = tables.entries[row]
    bucket = entry.hash & (len(tables.buckets) - 1)
    earlier = tables.buckets[bucket]
    if earlier == row:
        tables.buckets[bucket] = entry.next
    else:
        while tables.entries[earlier].next != row:
            earlier = tables.entries[earlier].next
        tables.entries[earlier].next = entry.next
    entry.visible = False
    tables.totals[0].entries -= 1


@kernel(TABLES)
def fill_buckets(tables: Tables) -> None:
    """Enters every visible entry into new, empty buckets."""
    for row in range(1, len(tables.entries)):
        if tables.entries[row].visible:
            _link(tables, row)


@kernel(TABLES, INT, BYTES, BYTES, INT_ROWS_OUT)
def find_all(tables: Tables, namespace: int, lengths: Bytes, data: Bytes, out: Ints) -> bool:
    """Each key's row or NONE, and its hash. False if the lengths do not describe the data."""
    start = 0
    for index in range(len(lengths)):
        stop = start + lengths[index]
        if lengths[index] > KEY_BYTES or stop > len(data):
            return False
        key = data[start:stop]
        digest = out[1, index] = key_hash(tables, namespace, key)
        out[0, index] = find(tables, namespace, digest, key.ctypes.data, len(key))
        start = stop
    return start == len(data)
