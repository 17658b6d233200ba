"""What a call tells about its keys: their chain, their class, and that they came back.

A key's mark outlives its entry in the history. It holds the key's uses, the turn of its chain,
and three flags. A mark of 0 means that the key is unknown.
"""

from kvferry.native.jit import BOOL, INT, INTS, Ints, helper, kernel, subroutine
from kvferry.store.eviction import classes
from kvferry.store.eviction.learning import end_wait, is_sampled, note_call, slot_of, tag_of
from kvferry.store.eviction.queues import set_parent
from kvferry.store.tables import NONE, TABLES, Tables

_COUNT, _TURN_SHIFT = 63, 6
_IS_END, _IS_SHARED, _IS_FORK = 1 << 12, 1 << 13, 1 << 14


@helper
def is_in_history(tables: Tables, digest: int) -> bool:
    seen = tables.history[slot_of(digest)]
    return bool(seen.mark and seen.tag == tag_of(digest))


@helper
def _mark_of(tables: Tables, row: int, digest: int) -> int:
    if tables.entries[row].mark:
        return int(tables.entries[row].mark)
    return int(tables.history[slot_of(digest)].mark) if is_in_history(tables, digest) else 0


@subroutine
def _record(tables: Tables, row: int, digest: int, mark: int, group: int) -> bool:
    """Whether the history knew the key."""
    clock, slot, is_hit = tables.totals[0].clock, slot_of(digest), is_in_history(tables, digest)
    if row:
        entry = tables.entries[row]
        entry.mark, entry.group, entry.used_at = mark, group, clock
    if is_hit or (row and is_sampled(tables, digest)):
        seen = tables.history[slot]
        if seen.mark:
            end_wait(tables, slot, is_hit)
        seen.tag, seen.mark, seen.group, seen.used_at = tag_of(digest), mark, group, clock
    return is_hit


@subroutine
def _link(tables: Tables, rows: Ints, anchor: int) -> None:
    """Each entry follows the one before it, or `anchor`. A repeated key would close a loop."""
    previous, clock = NONE, tables.totals[0].clock
    for row in rows:
        entry = tables.entries[row]
        is_free = row != NONE and not entry.is_anchored and entry.used_at != clock
        if is_free and anchor and not entry.mark:
            entry.is_anchored = True
            set_parent(tables, row, anchor)
        elif is_free:
            set_parent(tables, row, previous)
            entry.used_at = clock
        previous = row if is_free and not entry.is_anchored else NONE


@kernel(TABLES, INTS, INTS, BOOL, INT)
def use_all(tables: Tables, rows: Ints, digests: Ints, is_write: bool, anchor: int) -> bool:
    """Notes a call, whose entries are pinned. Returns whether it is time to learn."""
    tables.totals[0].clock += len(rows)
    _link(tables, rows, NONE if tables.entries[anchor].is_anchored else anchor)
    known, last_mark = len(rows), 0
    while is_write and known:
        last_mark = _mark_of(tables, rows[known - 1], digests[known - 1])
        if last_mark:
            break
        known -= 1
    # One branch may be a message that was edited. A second one shows a prefix that is shared.
    is_fork = known > 0 and not last_mark & (_IS_END | _IS_FORK | _IS_SHARED)
    is_branch = not is_fork and last_mark & (_IS_END | _IS_SHARED) != _IS_END
    turn = 0 if is_branch else min(_COUNT, (last_mark >> _TURN_SHIFT & _COUNT) + 1)
    hits, last_seen = 0, -1
    for index in range(len(rows)):
        row, digest = rows[index], digests[index]
        mark = _mark_of(tables, row, digest)
        uses = min(_COUNT, (mark & _COUNT) + 1)
        if not is_write:
            mark, group = mark & ~_COUNT | uses, classes.class_of_uses(classes.READ, uses)
        elif mark & _IS_SHARED or (is_branch and index < known):
            mark, group = _IS_SHARED | uses, classes.class_of_uses(classes.SHARED, uses)
        else:
            kind = classes.EXTENDED if index < known else classes.ADDED
            mark = turn << _TURN_SHIFT | uses | _IS_END * (index == len(rows) - 1)
            mark |= _IS_FORK * (is_fork and index == known - 1)
            group = classes.class_of_turn(kind, turn, len(rows) - known)
        if tables.entries[row].is_anchored:
            group = classes.class_of_uses(classes.ANCHORED, uses)
        hits += _record(tables, row, digest, mark, group)
        last_seen = index if is_in_history(tables, digest) else last_seen
    if is_write and last_seen >= 0:  # a sample rarely holds the chain's true end
        tables.history[slot_of(digests[last_seen])].mark |= _IS_END
    return note_call(tables, hits)
