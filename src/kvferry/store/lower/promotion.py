"""Bringing entries from a lower tier into memory: ahead of a get, or while one waits."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from kvferry.errors import LimitError
from kvferry.kv.spans import shift
from kvferry.native.jit import Ints
from kvferry.settings import MIB
from kvferry.store.lower.pieces import runs, starts_of
from kvferry.store.lower.reader import Read
from kvferry.store.lower.records import Records
from kvferry.store.lower.tier import LowerTier
from kvferry.store.masks import Mask, select_keys
from kvferry.store.memory_tier import MemoryTier, Pins
from kvferry.store.messages import IN_MEMORY, Keys
from kvferry.store.tiers import Pulse
from kvferry.telemetry.notices import Notices

MAX_PROMOTIONS = 256  # past it, only a get that waits starts another

# A long get comes in parts, so that the client copies one while the tier reads the next.
_PARTS, _MIN_PART_BYTES = 16, 16 * MIB

logger = logging.getLogger(__name__)


def publish_only(memory: MemoryTier, pins: Pins, chosen: Mask) -> None:
    """The other new entries stay hidden, and so are freed by `unpin`."""
    assert pins.new_rows is not None
    memory.publish(pins._replace(new_rows=np.where(chosen, pins.new_rows, 0)))


@dataclass(eq=False)
class Promotion:
    pins: Pins
    reserved: Mask  # the keys of `pins` that got room; `rows` and `entries` describe those
    rows: Ints
    entries: Records
    read: Read = field(init=False)
    holders: int = 1  # the read, and each get that waits for it


class Promoter:
    """Hold the tier's lock for every method but `wait` and `release`."""

    def __init__(self, memory: MemoryTier, tier: LowerTier) -> None:
        self._memory, self.tier = memory, tier
        self._running: dict[Promotion, int] = {}  # with the bytes that each has pinned
        self._notices = Notices(logger)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(
        self, keys: Keys, rows: Ints, *, is_urgent: bool = False, is_put: bool = False
    ) -> None:
        """Starts on the leading keys that have a row, within half of the memory budget.

        With `is_put` no get is expected, so they will count as memory's own.
        It does not count as a use in the lower tier.
        """
        if not rows.any() or self.cancel_if_stuck():
            return
        self.tier.backlog.shed_if_behind()
        table, budget_bytes = self.tier.index.table, self._memory.budget_bytes
        part_bytes = max(_MIN_PART_BYTES, int(table["size"][rows].sum()) // _PARTS)
        part_bytes = min(part_bytes, budget_bytes // 8)
        wanted = np.flatnonzero((rows != 0) & ~table["is_loading"][rows])
        sizes = table["size"][rows[wanted]]
        for part in runs(starts_of(sizes) // part_bytes):
            fits = sum(self._running.values()) + sizes[part].sum() <= budget_bytes // 2
            if not (is_urgent or (fits and len(self._running) < MAX_PROMOTIONS)):
                return
            chosen, is_urgent = np.zeros(len(rows), np.bool_), False
            chosen[wanted[part]] = True
            if not self._start_part(select_keys(keys, chosen), rows[chosen], is_put):
                return

    def _start_part(self, keys: Keys, rows: Ints, is_put: bool) -> bool:
        """Whether memory had room for all of it."""
        table = self.tier.index.table
        entries = table[rows]
        try:
            pins = self._memory.reserve(
                keys, entries["size"].copy(), entries["born_s"].astype(float)
            )
        except LimitError:
            return False
        with ExitStack() as undo:
            undo.callback(self._memory.unpin, pins)
            reserved = np.asarray(pins.new_rows, np.bool_)
            if not reserved.any():
                return False
            pins = pins._replace(source=IN_MEMORY if is_put else self.tier.whereabouts)
            promotion = Promotion(pins, reserved, rows[reserved], entries[reserved])
            spans = shift(pins.spans, self._memory.arena.address)
            promotion.read = self.tier.new_read(keys.namespace, promotion.entries, spans)
            undo.pop_all()
        promotion.read.on_end = lambda is_intact: self._arrive(promotion, is_intact)
        table["is_loading"][promotion.rows] = True
        self._running[promotion] = int(promotion.entries["size"].sum())
        self.tier.readers.submit(promotion.read)
        return bool(reserved.all())

    def hold_first(self, keys: Keys, rows: Ints) -> Promotion | None:
        """The promotion of the first key that has a row. What it brings stays until `release`."""
        first = rows[np.flatnonzero(rows)[0]]
        self.start(keys, rows, is_urgent=not self.tier.index.table["is_loading"][first])
        for promotion in self._running:
            if first in promotion.rows:
                promotion.holders += 1
                return promotion
        return None

    def wait(self, promotion: Promotion, pulse: Pulse) -> None:
        self.tier.terms.wait(lambda: promotion not in self._running, self.cancel_if_stuck, pulse)

    def release(self, promotion: Promotion) -> None:
        with self.tier.terms.lock:
            promotion.holders -= 1
            if not promotion.holders:
                self._memory.unpin(promotion.pins)

    def cancel_if_stuck(self) -> bool:
        """A stuck tier must not keep memory from other uses."""
        if is_stuck := self.tier.is_stuck():
            self.cancel_all()
        return is_stuck

    def cancel_all(self) -> None:
        for promotion in list(self._running):
            promotion.read.cancel()
            self._end(promotion)

    def _arrive(self, promotion: Promotion, is_intact: Mask) -> None:
        tier = self.tier
        with tier.terms.lock:
            if promotion not in self._running:
                return
            if not is_intact.any() and promotion.read.trouble:
                self._end(promotion)
                self._notices.warn(promotion.read.trouble)
                return
            # An entry that was deleted during the read must not come back.
            is_current = tier.index.still_holds(promotion.rows, promotion.entries)
            if promotion.read.trouble:
                self._notices.warn(promotion.read.trouble)
            elif (is_damaged := is_current & ~is_intact).any():
                self._notices.warn(
                    f"Dropping entries that are damaged or unreadable. Check the {tier.name}. "
                    "`kvferry status --json` counts them as damaged_entries."
                )
                tier.drop_damaged(promotion.rows[is_damaged], promotion.entries[is_damaged])
            chosen = promotion.reserved.copy()
            chosen[promotion.reserved] = is_current & is_intact
            publish_only(self._memory, promotion.pins, chosen)
            self._end(promotion)

    def _end(self, promotion: Promotion) -> None:
        del self._running[promotion]
        self.tier.index.table["is_loading"][promotion.rows] = False
        self.release(promotion)
        self.tier.terms.lock.notify_all()
