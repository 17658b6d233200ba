"""Unpinned entries, oldest first, in one queue for each quota and class.

An entry that others follow in their chain is parked when its turn comes, until they are gone.
"""

import math

from kvferry.native.jit import helper, subroutine
from kvferry.store.eviction.classes import CLASSES, age_bin
from kvferry.store.tables import NONE, PARKED, VALUE, Tables

ANY_QUOTA = -1
# Estimates are noisy, so the least recently used entry goes unless another is worth this share.
_CLEARLY_LESS = 0.6


@helper
def admit(tables: Tables, row: int) -> None:
    entry = tables.entries[row]
    queue = tables.queues[entry.quota, PARKED if entry.is_parked else entry.group]
    entry.older, entry.newer = queue.newest, NONE
    if not queue.newest or tables.entries[queue.newest].used_at != entry.used_at:
        queue.latest_end = row
    tables.entries[queue.newest].newer = row
    queue.oldest, queue.newest = queue.oldest or row, row


@helper
def withdraw(tables: Tables, row: int) -> None:
    entry = tables.entries[row]
    queue = tables.queues[entry.quota, PARKED if entry.is_parked else entry.group]
    tables.entries[entry.older].newer = entry.newer
    tables.entries[entry.newer].older = entry.older
    queue.oldest = queue.oldest if entry.older else entry.newer
    queue.newest = queue.newest if entry.newer else entry.older
    queue.latest_end = entry.newer if queue.latest_end == row else queue.latest_end
    entry.is_parked = False


@subroutine
def set_parent(tables: Tables, row: int, parent_row: int) -> None:
    entry = tables.entries[row]
    before_row, before = entry.parent, tables.entries[entry.parent]
    had_parent = before_row != NONE and before.serial == entry.parent_serial
    entry.parent, entry.parent_serial = parent_row, tables.entries[parent_row].serial
    tables.entries[parent_row].children += parent_row != NONE
    before.children -= had_parent
    if had_parent and not before.children and before.is_parked:
        withdraw(tables, before_row)
        queue = tables.queues[before.quota, before.group]
        before.older, before.newer = NONE, queue.oldest
        tables.entries[queue.oldest].older = before_row
        queue.oldest, queue.newest = before_row, queue.newest or before_row


@subroutine
def _choose(tables: Tables, quota: int) -> int:
    """Among each queue's oldest entry and the end of its latest call.

    The second matters where reuse takes a while, as a young entry is then worth less than an old.
    """
    clock, oldest, oldest_at, oldest_value = tables.totals[0].clock, NONE, 0, 0.0
    cheapest, least = NONE, math.inf
    for each in range(len(tables.queues)):
        for group in range(CLASSES if quota in (each, ANY_QUOTA) else 0):
            queue = tables.queues[each, group]
            for row in queue.oldest, queue.latest_end:
                entry = tables.entries[row]
                if row and (row == queue.oldest or not entry.children):
                    value = tables.lessons[VALUE, group, age_bin(clock - entry.used_at)]
                    if not oldest or entry.used_at < oldest_at:
                        oldest, oldest_at, oldest_value = row, entry.used_at, value
                    if value < least:
                        cheapest, least = row, value
    return int(cheapest if least < _CLEARLY_LESS * oldest_value else oldest)


@subroutine
def victim(tables: Tables, quota: int) -> int:
    """The entry to evict next, within one quota or any. NONE if all of them are pinned."""
    totals = tables.totals[0]
    while True:
        # The keys of one call go one after another, so one choice holds for all of them.
        row: int = totals.next_victim
        entry = tables.entries[row]
        is_queued = entry.visible and not entry.pins and not entry.is_parked
        is_current = totals.chosen_at == totals.clock and totals.chosen_for == quota
        if not (is_queued and is_current) or entry.children:
            row = _choose(tables, quota)
            entry = tables.entries[row]
        is_same_call = tables.entries[entry.newer].used_at == entry.used_at
        totals.next_victim = entry.newer if row and is_same_call else NONE
        totals.chosen_at, totals.chosen_for = totals.clock, quota
        if not row or not entry.children:
            break
        withdraw(tables, row)
        entry.is_parked = True
        admit(tables, row)
    for each in range(0 if row else len(tables.queues)):  # what follows them is pinned
        if not row and quota in (each, ANY_QUOTA):
            row = tables.queues[each, PARKED].oldest
    return row
