"""Objects of one kind, and for each key the latest thing that any of them says of it.

The latest is by time and then by path. So every store comes to the same view, in whatever order it
finds the objects, and agrees on which of them no longer say anything.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvferry.native.jit import Floats, Ints
from kvferry.store.lower.index import UNWRITTEN, Index
from kvferry.store.lower.records import Records


@dataclass(eq=False, slots=True)
class Stored:
    path: str  # empty until it is written
    namespace: int
    nbytes: int = 0
    expires_s: float = math.inf
    is_awaited: bool = False  # unwritten, and a caller's result depends on it
    number: int = UNWRITTEN
    entries: int = 0
    oldest_s: float = math.inf
    newest_s: float = -math.inf
    rows: Any = field(init=False)


class Shelf:
    """`on_drop` hears of each object that leaves."""

    def __init__(self, index: Index, on_drop: Callable[[Stored], None]) -> None:
        self.index = index
        self.objects: OrderedDict[int, Stored] = OrderedDict()  # by number, in order of arrival
        self.used_bytes = self.entries = 0
        self._numbers, self._on_drop = itertools.count(UNWRITTEN + 1), on_drop

    def times(self, digests: Ints) -> Floats:
        rows = self.index.find(digests)
        return np.where(rows, self.index.table["born_s"][rows], -np.inf)

    def owners(self, rows: Ints) -> list[tuple[Stored, int]]:
        """With how many of the rows each has."""
        numbers = self.index.table["segment"][rows[rows != 0]]
        numbers, counts = np.unique(numbers[numbers != UNWRITTEN], return_counts=True)
        return list(zip(map(self.objects.__getitem__, numbers), counts.tolist(), strict=True))

    def add(self, stored: Stored, records: Records) -> None:
        records = records[np.argsort(-records["born_s"], kind="stable")]  # a key may repeat
        rivals = self.index.find(np.ascontiguousarray(records["digest"]))
        if rivals.any():
            self.hide(self._beaten(rivals, records["born_s"], stored.path))
        rows = self.index.add(records["digest"])
        records, rows = records[rows != 0], rows[rows != 0]
        stored.number, stored.entries = next(self._numbers), len(rows)
        stored.rows = rows.astype(np.int32)
        stored.oldest_s = float(records["born_s"].min(initial=math.inf))
        stored.newest_s = float(records["born_s"].max(initial=-math.inf))
        self.index.place(rows, stored.number, records, np.arange(len(rows)))
        self.objects[stored.number] = stored
        self.used_bytes += stored.nbytes
        self.entries += stored.entries
        if not stored.entries:
            self.drop(stored)

    def _beaten(self, rivals: Ints, born_s: Floats, path: str) -> Ints:
        held = self.index.table[rivals]
        is_beaten, is_tied = held["born_s"] <= born_s, held["born_s"] == born_s
        for owner, _ in self.owners(rivals[is_tied]):
            if owner.path > path:
                is_beaten &= ~(is_tied & (held["segment"] == owner.number))
        # What is only queued may yet be lost, so it must not be the reason that a pack goes.
        return np.asarray(rivals[is_beaten | (held["segment"] == UNWRITTEN)])

    def hide(self, rows: Ints) -> int:
        """Counts the rows that were visible."""
        for stored, count in self.owners(hidden := self.index.hide(rows)):
            stored.entries -= count
            self.entries -= count
            if not stored.entries:
                self.drop(stored)
        return len(hidden)

    def clear(self, namespace: int | None, until_s: float) -> int:
        chosen = [each for each in self.objects.values() if namespace in (None, each.namespace)]
        count = self.drop(*[each for each in chosen if each.newest_s <= until_s])
        for stored in chosen:
            if stored.oldest_s <= until_s < stored.newest_s:
                count += self.hide(self.index.born_until(stored.rows.astype(np.int64), until_s))
        return count

    def drop(self, *objects: Stored) -> int:
        """Counts the entries that they still had."""
        rows = []
        for stored in objects:
            if self.objects.pop(stored.number, None):
                self.used_bytes -= stored.nbytes
                self.entries -= stored.entries
                self._on_drop(stored)
                rows.append(stored.rows)
        return self.index.free(np.concatenate(rows, dtype=np.int64)) if rows else 0
