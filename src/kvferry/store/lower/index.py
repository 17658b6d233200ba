"""Finding entries by digest: a chained hash table in arrays. Row 0 means none."""

from typing import Any

import numpy as np

from kvferry.native.jit import INT_ROWS, INTS, INTS_OUT, Ints, array, helper, kernel
from kvferry.store.lower.records import Records
from kvferry.store.masks import Mask

UNWRITTEN = 0  # in place of a segment's number

ROW = np.dtype(
    [
        ("digest", np.int64, (2,)),
        ("size", np.int64),
        ("born_s", np.float64),
        ("checksum", np.int64),
        ("segment", np.int64),
        ("offset", np.int32),  # in the segment's data
        ("position", np.int32),  # among the segment's records
        ("next", np.int32),  # in its bucket, or among the spare rows
        ("visible", np.bool_),
        ("is_loading", np.bool_),
        ("is_unread", np.bool_),  # put since the store started, and no get has asked for it
    ],
    align=True,
)
_TABLE, _BUCKETS = array(ROW, writable=True), array(np.int32, writable=True)


class Index:
    """A row is taken by `add`, and stays its owner's, visible or hidden, until `free`."""

    def __init__(self) -> None:
        self.table: Any = np.zeros(1, ROW)  # its row 0 heads the list of spare rows
        self.taken = 0
        self._buckets = np.zeros(1, np.int32)

    def find(self, digests: Ints) -> Ints:
        rows = np.empty(len(digests), np.int64)
        _find_all(self.table, self._buckets, digests, rows)
        return rows

    def add(self, digests: Ints) -> Ints:
        """A visible, unwritten row for each digest, or 0 where it has one already."""
        self._grow(self.taken + len(digests))
        rows = np.empty(len(digests), np.int64)
        _add_all(self.table, self._buckets, np.ascontiguousarray(digests), rows)
        self.taken += int(np.count_nonzero(rows))
        return rows

    def place(self, rows: Ints, segment: int, records: Records, positions: Ints) -> None:
        for name in ("offset", "size", "born_s", "checksum"):
            self.table[name][rows] = records[name]
        self.table["segment"][rows], self.table["position"][rows] = segment, positions

    def still_holds(self, rows: Ints, entries: Records) -> Mask:
        """Whether rows are as they were copied, and not hidden or given to other entries since."""
        now = self.table[rows]
        is_same = (now["segment"] == entries["segment"]) & (now["position"] == entries["position"])
        return np.asarray(now["visible"] & is_same)

    def born_until(self, rows: Ints, until_s: float) -> Ints:
        return np.asarray(rows[self.table["born_s"][rows] <= until_s])

    def hide(self, rows: Ints) -> Ints:
        """Returns the rows that were visible, each once."""
        hidden = np.empty_like(rows)
        return hidden[: _hide_all(self.table, self._buckets, rows, hidden)]

    def free(self, rows: Ints) -> int:
        """Counts the rows that were visible."""
        visible = len(self.hide(rows))
        _make_spare(self.table, rows)
        self.taken -= int(np.count_nonzero(rows))
        return visible

    def _grow(self, rows: int) -> None:
        if (length := len(self.table)) <= rows:
            self.table.resize(rows + 1 + rows // 8, refcheck=False)
            _make_spare(self.table, np.arange(length, len(self.table)))
        if len(self._buckets) < rows:
            self._buckets = np.zeros(1 << rows.bit_length(), np.int32)
            _link_visible(self.table, self._buckets)


@helper
def _find(table: Any, buckets: Any, first: int, second: int) -> int:
    row = buckets[first & (len(buckets) - 1)]
    while row and not (table[row].digest[0] == first and table[row].digest[1] == second):
        row = table[row].next
    return int(row)


@helper
def _link(table: Any, buckets: Any, row: int) -> None:
    bucket = table[row].digest[0] & (len(buckets) - 1)
    table[row].next, buckets[bucket] = buckets[bucket], row


@kernel(_TABLE, _BUCKETS)
def _link_visible(table: Any, buckets: Any) -> None:
    for row in range(len(table)):
        if table[row].visible:
            _link(table, buckets, row)


@kernel(_TABLE, _BUCKETS, INT_ROWS, INTS_OUT)
def _find_all(table: Any, buckets: Any, digests: Ints, rows: Ints) -> None:
    for index in range(len(rows)):
        rows[index] = _find(table, buckets, digests[index, 0], digests[index, 1])


@kernel(_TABLE, _BUCKETS, INT_ROWS, INTS_OUT)
def _add_all(table: Any, buckets: Any, digests: Ints, rows: Ints) -> None:
    for index in range(len(rows)):
        first, second = digests[index, 0], digests[index, 1]
        row = rows[index] = 0 if _find(table, buckets, first, second) else table[0].next
        if row:
            entry = table[row]
            table[0].next = entry.next
            entry.digest[0], entry.digest[1] = first, second
            entry.segment, entry.visible, entry.is_loading = UNWRITTEN, True, False
            entry.is_unread = False
            _link(table, buckets, row)


@kernel(_TABLE, _BUCKETS, INTS, INTS_OUT)
def _hide_all(table: Any, buckets: Any, rows: Ints, hidden: Ints) -> int:
    count = 0
    for row in rows:
        entry = table[row]
        if entry.visible:
            bucket = entry.digest[0] & (len(buckets) - 1)
            earlier = buckets[bucket]
            if earlier == row:
                buckets[bucket] = entry.next
            else:
                while table[earlier].next != row:
                    earlier = table[earlier].next
                table[earlier].next = entry.next
            entry.visible, hidden[count] = False, row
            count += 1
    return count


@kernel(_TABLE, INTS)
def _make_spare(table: Any, rows: Ints) -> None:
    for row in rows[::-1]:
        if row:
            table[row].next, table[0].next = table[0].next, row
