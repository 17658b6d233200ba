"""Memory, and a disk or a bucket or both, as one store.

Whatever adds an entry to a tier or deletes one holds the lower tiers' lock, and looks at every
tier first. That is why a key has one value, and why a deleted entry cannot come back.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial, reduce

import numpy as np

from kvferry.errors import DiskError, join_disk_errors
from kvferry.kv.spans import shift
from kvferry.native.jit import Bytes, Floats, Ints
from kvferry.store.bucket.tier import BucketTier
from kvferry.store.disk.tier import DiskTier
from kvferry.store.lower.promotion import Promoter, Promotion, publish_only
from kvferry.store.lower.records import RECORD
from kvferry.store.lower.tier import MARK_BYTES, LowerTier
from kvferry.store.masks import Mask, select_keys, spread
from kvferry.store.memory_tier import MemoryTier, checked_largest
from kvferry.store.messages import DAMAGED, MISSING, ON_DISK, Keys
from kvferry.store.tiers import Held, Pulse, Tiers

_ROOM_POLL_S = 0.005  # memory does not say when other clients unpin
_MAX_CONTINUED_GETS = 1024

Sources = dict[LowerTier, Ints]  # a key has a row in one tier at most: the fastest that has it


class AllTiers(Tiers):
    def __init__(
        self, memory: MemoryTier, disk: DiskTier | None, bucket: BucketTier | None
    ) -> None:
        super().__init__(memory)
        self.disk, self.bucket = disk, bucket
        self._lower: list[LowerTier] = [tier for tier in (disk, bucket) if tier]
        self._promoters = {tier: Promoter(memory, tier) for tier in self._lower}
        self._terms = self._lower[0].terms
        self._lock = self._terms.lock
        self._starved_at = -math.inf  # when a get last found no room
        self._continued_gets: set[int] = set()  # hashes of the keys that gets will ask for again
        self._continued_gets_deadline = 0.0
        if disk:
            # Only now has the bucket corrected the clock. An entry that a wrong clock dated in
            # the future would outlive its TTL, and other stores' deletes would not cover it.
            with self._lock:
                disk.catalog.clamp_put_times(self._terms.clock.tick_s())

    def share_work(self, is_mine: Callable[[Keys], Mask]) -> None:
        if self.bucket:
            self.bucket.is_mine = is_mine

    def contains(self, keys: Keys, refresh: bool) -> bytes:
        return bytes(self.whereabouts(keys, refresh) >= ON_DISK)

    def whereabouts(self, keys: Keys, refresh: bool, prefetch: bool = True) -> Bytes:
        with self._lock:
            told = self.memory.whereabouts(keys, refresh)
            in_memory = told >= ON_DISK
            sources = self._sources(self._find(keys, is_use=refresh), in_memory)
            if not in_memory.all():
                for tier in self._lower:
                    told[~in_memory & tier.was_damaged(keys)] = DAMAGED
            for tier, rows in sources.items():
                told[rows != 0] = tier.whereabouts
                if refresh and prefetch:  # every replica is asked, and only one is read
                    is_wanted = self.bucket.is_mine(keys) if tier is self.bucket else True
                    self._promoters[tier].start(keys, rows * is_wanted)
        return told

    def may_have(self, keys: Keys) -> bool:
        """A bucket may have more than this store has heard of."""
        return bool(self.bucket) or self._has_record_of(keys)

    def _has_record_of(self, keys: Keys) -> bool:
        with self._lock:
            in_lower = (tier.has_record_of(keys).any() for tier in self._lower)
            return super().may_have(keys) or any(in_lower)

    def put_times(self, keys: Keys) -> Floats:
        times = (tier.put_times(keys) for tier in self._lower)
        return reduce(np.fmin, times, self.memory.put_times(keys))

    def _find(self, keys: Keys, *, is_use: bool) -> dict[LowerTier, Ints]:
        found = {tier: tier.find(keys) for tier in self._lower}
        for tier, rows in found.items() if is_use else ():
            tier.touch(rows)
        return found

    def _sources(
        self, found: dict[LowerTier, Ints], in_memory: Mask, but: Collection[LowerTier] = ()
    ) -> Sources:
        sources, is_covered = {}, in_memory
        for tier, rows in found.items():
            if tier not in but and (rows := np.where(is_covered, 0, tier.readable(rows))).any():
                sources[tier], is_covered = rows, is_covered | (rows != 0)
        return sources

    def _pin(self, keys: Keys, pulse: Pulse) -> Held:
        """Pins what memory has, and leaves the rest for `later`. It waits only if that is all."""
        deadline, given_up = time.monotonic() + self._terms.patience_s, set[LowerTier]()
        # A get's later rounds lack its prefix, so as uses they would make the tail outlast that.
        is_use = not (self._continued_gets and self._take_continued_get(keys))
        with ExitStack() as holding:
            while True:
                with self._lock:
                    in_memory = _mask(self.memory.contains(keys))
                    found = self._find(keys, is_use=is_use)
                    for tier, rows in found.items():
                        tier.index.table["is_unread"][rows] = False
                    if in_memory.all():
                        return super()._pin(keys, pulse)
                    given_up.update(self._cancel_stuck())
                    sources = self._sources(found, in_memory, given_up)
                    if in_memory.any() or not sources:
                        return self._pin_and_prefetch(keys, sources)
                    holding.close()
                    tier = next(iter(sources))
                    promotion = self._hold_first(tier, keys, sources[tier], holding)
                if promotion:
                    self._promoters[tier].wait(promotion, pulse)
                else:
                    self._starved_at = time.monotonic()
                    _pause(pulse)
                if promotion.read.trouble if promotion else time.monotonic() > deadline:
                    given_up.add(tier)

    def _record_continued_get(self, keys: Keys) -> None:
        if len(self._continued_gets) >= _MAX_CONTINUED_GETS:
            self._continued_gets.clear()
        self._continued_gets.add(hash(keys))
        self._continued_gets_deadline = time.monotonic() + self._terms.patience_s

    def _take_continued_get(self, keys: Keys) -> bool:
        """Return whether `keys` are those that an earlier round of a get left for later."""
        keys_hash = hash(keys)
        with self._lock:
            is_continued = keys_hash in self._continued_gets
            self._continued_gets.discard(keys_hash)
            if time.monotonic() > self._continued_gets_deadline:  # their clients have given up
                self._continued_gets.clear()
        return is_continued

    def _cancel_stuck(self) -> list[LowerTier]:
        return [tier for tier, promoter in self._promoters.items() if promoter.cancel_if_stuck()]

    def _hold_first(
        self, tier: LowerTier, keys: Keys, rows: Ints, holding: ExitStack
    ) -> Promotion | None:
        if promotion := self._promoters[tier].hold_first(keys, rows):
            holding.callback(self._promoters[tier].release, promotion)
        else:
            self._hurry()  # what waits to be written may be in the way
        return promotion

    def _hurry(self) -> None:
        for tier in self._lower:
            tier.backlog.hurry()

    def _pin_and_prefetch(self, keys: Keys, sources: Sources) -> Held:
        later = np.full(len(keys.lengths), MISSING)
        for tier, rows in sources.items():
            later = np.where(rows, tier.index.table["size"][rows], later)
        is_now = later == MISSING
        if sources:
            self._record_continued_get(select_keys(keys, ~is_now))
        pins = self.memory.pin(chosen := select_keys(keys, is_now))
        try:
            for tier, rows in sources.items():
                self._promoters[tier].start(keys, rows)
        except Exception:
            self.memory.unpin(pins)
            raise
        return Held(chosen, pins, spread(pins.sizes, is_now, MISSING), later if sources else None)

    def _make_room(self, keys: Keys, sizes: Ints, after: Keys | None, pulse: Pulse) -> Held:
        checked_largest(keys, sizes)
        backlogs = [tier.backlog for tier in self._lower]
        budget_bytes = self._terms.memory_share_bytes(keys.namespace)
        nbytes = backlogs[0].charge(np.minimum(sizes, budget_bytes))
        are_healthy = [backlog.await_room(nbytes, pulse) for backlog in backlogs]
        is_oversized = nbytes > budget_bytes
        takes_rounds = is_oversized and self._get_prefix_limit_bytes(keys.namespace) > budget_bytes
        reserve = self._reserve_round if takes_rounds else self._reserve
        may_retry = all(are_healthy) and (takes_rounds or not is_oversized)
        deadline = time.monotonic() + self._terms.patience_s
        # Puts would otherwise pin every byte that the writer frees, and a get would never fit.
        while time.monotonic() < min(deadline, self._starved_at + 4 * _ROOM_POLL_S):
            _pause(pulse)
        with ExitStack() as holding:
            self._bring_strays(keys, holding, pulse)
            while True:
                with self._lock:
                    self._cancel_stuck()
                    held = reserve(keys, sizes, after)
                    # The lower tiers' pins are brief, so they are no reason to refuse a put.
                    is_reading = any(each.is_busy for each in self._promoters.values())
                    may_retry &= is_reading or any(backlog.batches for backlog in backlogs)
                    is_complete = MISSING not in held.sizes
                    if takes_rounds:
                        is_complete = held.later is None or bool(held.pins.spans.size)
                    if is_complete or not may_retry or time.monotonic() > deadline:
                        return held
                    self.memory.unpin(held.pins)
                    self._hurry()
                _pause(pulse)

    def _bring_strays(self, keys: Keys, holding: ExitStack, pulse: Pulse) -> None:
        """The bucket is written from memory, so a value that is on disk alone has to come up."""
        while self.disk and self.bucket and not self.bucket.is_stuck():
            with self._lock:
                rows = self.disk.readable(self.disk.find(keys)) * self._are_strays(keys)
                if not rows.any() or not (held := self._hold_first(self.disk, keys, rows, holding)):
                    return
            self._promoters[self.disk].wait(held, pulse)
            if held.read.trouble:
                return

    def _are_strays(self, keys: Keys) -> Mask:
        if not (self.disk and self.bucket):
            return np.zeros(len(keys.lengths), np.bool_)
        is_elsewhere = _mask(self.memory.contains(keys)) | self.bucket.has_record_of(keys)
        return np.asarray((self.disk.find(keys) != 0) & ~is_elsewhere)

    def _reserve(self, keys: Keys, sizes: Ints, after: Keys | None) -> Held:
        """A key that is in a lower tier alone keeps that value, so it gets no room."""
        in_memory, found = _mask(self.memory.contains(keys)), self._find(keys, is_use=True)
        is_selected = in_memory | ~_in_any(found.values())
        return self._reserve_selected(keys, sizes, after, is_selected, found)

    def _reserve_round(self, keys: Keys, sizes: Ints, after: Keys | None) -> Held:
        """Reserve the next part of a put that is larger than memory, and set `later` for the rest.

        Keys that the lower tiers have are not pinned, so that the next ones can take their memory.
        Keys beyond what a lower tier can hold get no room.
        """
        in_memory = _mask(self.memory.contains(keys))
        found = self._find(keys, is_use=True)
        in_lower = _in_any(found.values())
        is_unqueued = ~in_lower
        for tier, rows in found.items():
            if not tier.is_stuck():
                is_unqueued |= rows == 0
        budget_bytes = self._terms.memory_share_bytes(keys.namespace)
        charged_bytes = np.minimum(sizes, budget_bytes) + RECORD.itemsize
        fits = np.cumsum(charged_bytes) <= self._get_prefix_limit_bytes(keys.namespace)
        fits |= sizes > budget_bytes  # memory refuses these with an error
        is_selected = np.where(in_memory, is_unqueued, ~in_lower & fits)
        held = self._reserve_selected(keys, sizes, after, is_selected, found)
        is_deferred = held.sizes == MISSING
        if is_deferred.any():
            held.later = np.where(is_deferred, sizes, MISSING)
        held.sizes[~is_selected & ~in_lower] = MISSING
        return held

    def _get_prefix_limit_bytes(self, namespace: int) -> float:
        return max(tier.get_prefix_limit_bytes(namespace) for tier in self._lower)

    def _reserve_selected(
        self, keys: Keys, sizes: Ints, after: Keys | None, is_selected: Mask, found: Sources
    ) -> Held:
        """Reserve or pin the selected keys in memory. The others get a size of 0."""
        selected_keys = select_keys(keys, is_selected)
        pins = self.memory.reserve(selected_keys, sizes[is_selected], after=after)
        held = Held(selected_keys, pins, spread(pins.sizes, is_selected, 0))
        if not is_selected.all():
            held.all_keys = keys
            if self.disk and self.bucket:
                is_disk_only = (found[self.disk] != 0) & ~self.bucket.has_record_of(keys)
                held.strays = int(np.count_nonzero(is_disk_only & ~is_selected))
        return held

    def cache_from_bucket(self, held: Held) -> None:
        keys = held.all_keys
        if not (self.bucket and keys):
            return
        with self._lock:
            in_memory = _mask(self.memory.contains(keys))
            rows = self._sources(self._find(keys, is_use=False), in_memory).get(self.bucket)
            if rows is not None:
                self._promoters[self.bucket].start(keys, rows, is_put=True)

    def _show(self, held: Held) -> None:
        """Also queues the keys that memory had already, if a lower tier lacks them."""
        keys, pins, memory = held.keys, held.pins, self.memory
        with self._lock:
            # Since the reservation, another writer's value may have gone down and left memory.
            is_absent = ~_in_any(self._find(keys, is_use=False).values())
            if self.bucket:
                self.bucket.backlog.lose(held.strays, "they could not be read back from disk")
            publish_only(memory, pins, is_absent)
            sizes, born_s, offsets = memory.contents(pins)
            spans = shift(offsets, memory.arena.address)
            pinning_tiers = set(self._lower)

            def unpin(tier: LowerTier) -> None:
                if pinning_tiers == {tier}:
                    memory.unpin(pins)
                pinning_tiers.discard(tier)

            held.is_handed_over = True
            for index, tier in enumerate(self._lower):
                try:
                    unpin_tier = partial(unpin, tier)
                    tier.write_behind(keys, sizes, spans, born_s, unpin_tier, held.all_keys)
                except Exception:
                    for skipped_tier in self._lower[index:]:
                        unpin(skipped_tier)
                    raise

    def delete(self, keys: Keys, pulse: Pulse) -> bytes:
        if self.bucket:
            self.bucket.catch_up(pulse)
        was_there = self._delete(keys)
        _try_all(partial(tier.await_erasure, pulse) for tier in self._lower)
        return was_there.tobytes()

    def _delete(self, keys: Keys) -> Mask:
        with self._lock:
            in_memory = _mask(self.memory.delete(keys))
            return in_memory | _in_any([tier.delete(keys) for tier in self._lower])

    def supersede(self, keys: Keys, pulse: Pulse) -> bool:
        with self._lock:
            is_owed = self.bucket and self.bucket.catalog.owes_removal_of(keys)
            if not is_owed and not self._has_record_of(keys):
                if self.bucket:  # another store may have a value, of which this one has not heard
                    self.bucket.catalog.delete(keys, is_awaited=False)
                return True
            self._delete(keys)
        if self.bucket and self.bucket.await_removals(pulse):
            return False
        if self.disk:
            self.disk.await_erasure(pulse)
        return True

    def clear(self, namespace: int | None, pulse: Pulse, ordered_s: float | None = None) -> int:
        """Counts by the fullest tier: exact unless each has entries that the others lack."""
        if self.bucket and ordered_s is None:
            self.bucket.catch_up(pulse)
        with self._lock:
            count = self.memory.clear(namespace)
            count = max(count, *(tier.clear(namespace, ordered_s) for tier in self._lower))
        _try_all(partial(tier.await_erasure, pulse) for tier in self._lower)
        return count

    def mark(self) -> bytes:
        return b"".join(tier.mark() for tier in self._lower)

    def flush(self, mark: bytes, pulse: Pulse) -> None:
        with self._lock:
            mark = (mark or self.mark()).ljust(MARK_BYTES * len(self._lower))
            self._hurry()
        _try_all(
            partial(tier.flush, mark[at * MARK_BYTES :][:MARK_BYTES], pulse)
            for at, tier in enumerate(self._lower)
        )

    def status(self) -> dict[str, dict[str, int]]:
        with self._lock:
            lower = {t.name: t.status() | self.memory.reads_of(t.name) for t in self._lower}
            return super().status() | lower

    def close(self) -> None:
        with self._lock:
            for promoter in self._promoters.values():
                promoter.cancel_all()
            self._hurry()
        with ExitStack() as closing:  # an exception in one tier does not skip the other's flush
            for tier in reversed(self._lower):
                closing.callback(tier.close)


def _try_all(jobs: Iterable[Callable[[], None]]) -> None:
    """One tier's failure is no reason to leave out another."""
    failures = []
    for job in jobs:
        try:
            job()
        except DiskError as error:
            failures.append(error)
    if failures:
        raise join_disk_errors(failures)


def _pause(pulse: Pulse) -> None:
    pulse()
    time.sleep(_ROOM_POLL_S)


def _in_any(found: Iterable[Ints | Mask]) -> Mask:
    return np.asarray(reduce(np.logical_or, found), np.bool_)


def _mask(flags: bytes) -> Mask:
    return np.frombuffer(flags, np.bool_)
