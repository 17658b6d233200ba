"""What the bucket holds, what has been removed from it, and what it has yet to be told. No I/O.

Nothing in a bucket changes. A removal is an object of its own, which covers the entries that were
put until its time, wherever they are and whenever they arrive.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kvferry.native.jit import Floats
from kvferry.store.bucket.layout import EVERY, MAX_PACK_BYTES, NEVER, Deletion, Name
from kvferry.store.bucket.shelf import Shelf, Stored
from kvferry.store.clock import US_PER_S
from kvferry.store.lower.index import Index
from kvferry.store.lower.records import RECORD, Records, digests_of
from kvferry.store.lower.tier import LowerTier
from kvferry.store.masks import select_keys
from kvferry.store.messages import Keys

MAX_ROWS, MAX_OBJECTS = 1 << 24, 1 << 18
# No prefix reaches this size before it reaches MAX_OBJECTS.
UNLIMITED_BUDGET_BYTES = MAX_OBJECTS * MAX_PACK_BYTES
MAX_UNTOLD_KEYS = 1 << 21
KEEP_DELETES_S = 86_400

_CALL_CHARGE_KEYS = 8


class Upper(Protocol):
    """A tier of this store alone, whose copies go when another store removes their entries."""

    def put_times(self, keys: Keys) -> Floats: ...
    def delete(self, keys: Keys) -> object: ...
    def clear_until(self, namespace: int | None, until_s: float) -> int: ...


class Clearing(NamedTuple):
    until_s: float
    path: str = ""  # empty until it is written


class Catalog:
    """Hold the lock for every method."""

    def __init__(self, budget_bytes: int, tier: LowerTier, uppers: Sequence[Upper]) -> None:
        self.packs = Shelf(tier.index, self._doom_object)
        self.graves = Shelf(Index(), self._doom_object)  # of deleted keys
        self.clears: dict[int, Clearing] = {}  # by namespace, or EVERY
        self.untold: list[Deletion] = []
        self.known: set[str] = set()  # the paths that need not be read again
        self.doomed: list[str] = []  # to be deleted, but only after the untold removals are written
        self.budget_bytes, self.evictions = budget_bytes, 0
        self._terms, self._backlog, self._uppers = tier.terms, tier.backlog, uppers
        self._unburied: list[Deletion] = []  # untold, and not yet among the graves
        self._untold_keys = 0

    def _doom_object(self, stored: Stored) -> None:
        self._doom(stored.path)

    def _doom(self, path: str) -> None:
        if path:
            self.doomed.append(path)

    def set_aside(self, pack: Stored) -> None:
        """Unindex `pack` without deleting its object. A listing that has it restores it."""
        if pack.number in self.packs.objects:
            self.packs.drop(pack)
            self.doomed.remove(pack.path)
            self.known.discard(pack.path)

    def _is_new(self, path: str) -> bool:
        is_new = path not in self.known
        self.known.add(path)
        return is_new

    def _cleared_until_s(self, namespace: int) -> float:
        scopes = self.clears.keys() & {namespace, EVERY}
        return max((self.clears[scope].until_s for scope in scopes), default=-math.inf)

    def add_pack(self, name: Name, nbytes: int, records: Records) -> None:
        path = name.path
        if path in self.known:
            return
        self._bury()
        removed_s = self.graves.times(np.ascontiguousarray(records["digest"]))
        removed_s = np.maximum(removed_s, self._cleared_until_s(name.namespace))
        expires_s = math.inf if name.until_us == NEVER else name.until_us / US_PER_S
        stored = Stored(path, name.namespace, nbytes, expires_s)
        self.packs.add(stored, records[records["born_s"] > removed_s])
        self.known.add(path)  # only now, so that a pack that failed to be indexed is read again
        self._terms.clock.observe(max(0, stored.newest_s))

    def add_removal(self, name: Name, nbytes: int, deletion: Deletion | None) -> None:
        """With no `deletion` it is a clear, or else damaged, and then a clear takes its place."""
        if not self._is_new(path := name.path):
            return
        until_s = name.until_us / US_PER_S
        if deletion is None:
            self.clear(name.namespace, Clearing(until_s, "" if name.keys else path))
            self._doom(path if name.keys else "")
            return
        self._terms.clock.observe(until_s)
        self._add_graves(Stored(path, name.namespace, nbytes), deletion)
        rows = self.packs.index.find(digests_of(deletion.keys))
        self.packs.hide(rows[self.packs.index.table["born_s"][rows] <= deletion.until_s])
        for upper in self._uppers:
            if (is_covered := upper.put_times(deletion.keys) <= deletion.until_s).any():
                upper.delete(select_keys(deletion.keys, is_covered))

    def _add_graves(self, stored: Stored, deletion: Deletion) -> None:
        records = np.zeros(len(deletion.until_s), RECORD)
        records["digest"], records["born_s"] = digests_of(deletion.keys), deletion.until_s
        is_news = deletion.until_s > self._cleared_until_s(stored.namespace)
        self.graves.add(stored, records[is_news])

    def delete(self, keys: Keys, *, is_awaited: bool) -> None:
        """This store's own, as of now. One that is not awaited is only a precaution."""
        if not is_awaited and self._untold_keys > MAX_UNTOLD_KEYS // 2:
            return
        deletion = Deletion(keys, np.full(len(keys.lengths), now_s := self._terms.clock.tick_s()))
        self.packs.hide(self.packs.index.find(digests_of(keys)))
        self._untold_keys += len(keys.lengths) + _CALL_CHARGE_KEYS
        if self._untold_keys > MAX_UNTOLD_KEYS:
            self.clear(keys.namespace, Clearing(now_s))
            self._bury()
            self._set_untold(
                [each for each in self.untold if each.keys.namespace != keys.namespace]
            )
        elif keys.lengths:
            self.untold.append(deletion)
            if is_awaited:
                self._add_graves(Stored("", keys.namespace, is_awaited=True), deletion)
            else:
                self._unburied.append(deletion)

    def _bury(self) -> None:
        for deletion in by_namespace(self._unburied):
            self._add_graves(Stored("", deletion.keys.namespace), deletion)
        self._unburied = []

    def owes_removal_of(self, keys: Keys) -> bool:
        """Whether values that this store no longer shows may still be offered to others."""
        scopes = self.clears.keys() & {keys.namespace, EVERY}
        owners = self.graves.owners(self.graves.index.find(digests_of(keys)))
        return any(owner.is_awaited for owner, _ in owners) or not all(
            self.clears[scope].path for scope in scopes
        )

    def told(self, deletions: list[Deletion]) -> None:
        self._bury()
        done = set(map(id, deletions))
        self._set_untold([each for each in self.untold if id(each) not in done])

    def _set_untold(self, deletions: list[Deletion]) -> None:
        self.untold = deletions
        self._untold_keys = sum(len(each.until_s) + _CALL_CHARGE_KEYS for each in deletions)

    def clear(self, scope: int, clearing: Clearing) -> int:
        """Counts the bucket's entries that it removes."""
        self._terms.clock.observe(until_s := clearing.until_s)
        if any(self.clears[each] >= clearing for each in self.clears.keys() & {scope, EVERY}):
            self._doom(clearing.path)
            return 0
        is_news = until_s > self._cleared_until_s(scope)
        for each in list(self.clears) if scope == EVERY else self.clears.keys() & {scope}:
            if self.clears[each] <= clearing:
                self._doom(self.clears.pop(each).path)
        self.clears[scope] = clearing
        if not is_news:
            return 0
        namespace = None if scope == EVERY else scope
        for upper in self._uppers:
            upper.clear_until(namespace, until_s)
        self._backlog.clear(namespace, until_s)
        self.graves.clear(namespace, until_s)
        return self.packs.clear(namespace, until_s)

    def expire(self) -> None:
        now_s = self._terms.clock.now_s()
        self.packs.drop(*[each for each in self.packs.objects.values() if each.expires_s < now_s])

    def trim(self) -> None:
        """Evicts the oldest packs. Deletes get half of each limit, and then the older half goes."""
        packs, graves = self.packs, self.graves
        if self._fullness(graves) > 0.5:
            self._fold(list(graves.objects.values())[: len(graves.objects) // 2 + 1])
        while packs.objects and self._fullness(packs, graves) > 1:
            self.evictions += packs.drop(next(iter(packs.objects.values())))

    def _fullness(self, *shelves: Shelf) -> float:
        return max(
            sum(shelf.used_bytes for shelf in shelves) / self.budget_bytes,
            sum(shelf.index.taken for shelf in shelves) / MAX_ROWS,
            sum(len(shelf.objects) for shelf in shelves) / MAX_OBJECTS,
        )

    def fold_old_deletes(self) -> None:
        """Those that are older than all that is left of their namespace."""
        packs = sorted(self.packs.objects.values(), key=lambda pack: -pack.oldest_s)
        oldest_s = {pack.namespace: pack.oldest_s for pack in packs}
        kept_s = self._terms.clock.now_s() - KEEP_DELETES_S
        self._fold(
            grave
            for grave in self.graves.objects.values()
            if grave.newest_s < min(kept_s, oldest_s.get(grave.namespace, math.inf))
        )

    def _fold(self, graves: Iterable[Stored]) -> None:
        """A disk that is away may hold any deleted key, so only a clear can replace a delete."""
        in_order = sorted(graves, key=lambda grave: grave.newest_s)
        for namespace, until_s in {each.namespace: each.newest_s for each in in_order}.items():
            self.evictions += self.clear(namespace, Clearing(until_s))

    @property
    def used_bytes(self) -> int:
        return self.packs.used_bytes + self.graves.used_bytes


def by_namespace(deletions: list[Deletion]) -> list[Deletion]:
    groups: dict[int, list[Deletion]] = {}
    for deletion in deletions:
        groups.setdefault(deletion.keys.namespace, []).append(deletion)
    return [Deletion.joined(group) for group in groups.values()]
