"""Rows of a part in the store, found, read and written whichever ranks stored them."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.cache.prefix import Prefix
from kvferry.cache.tilings import Tilings
from kvferry.errors import LayoutError
from kvferry.kv.layout import Layout, Shard
from kvferry.kv.plan import Stream
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, shares_of
from kvferry.memory.rows import Rows, stream_rows
from kvferry.native.jit import Bytes, Ints
from kvferry.store.client import Store
from kvferry.store.messages import IN_BUCKET, MAX_KEYS, ON_DISK

NOWHERE = -1  # in place of a cover's number

Flags = NDArray[np.bool_]
# The pieces that make up a part: for each, the shard that it holds and the share taken from it.
Cover = tuple[tuple[Shard, Shard], ...]


class Wanted(NamedTuple):
    part: Part
    group: Group
    keys: Sequence[bytes]
    covers: Sequence[Cover]


class Found(NamedTuple):
    covers: Ints  # for each row, the first cover that is all there, or NOWHERE
    whereabouts: Bytes  # that cover's slowest tier, or what became of the pieces that are absent


def covers_of(part: Part, listed: Sequence[Tilings]) -> list[Cover]:
    """Each way in which the store may hold `part`. The first is as one piece."""
    covers: list[Cover] = [((part.shard, part.shard),)]
    for tiling in filter(None, (tilings.get(part.name) for tilings in listed)):
        try:
            covers.append(tuple((tiling[at], share) for at, share in shares_of(part.shard, tiling)))
        except LayoutError:  # that engine lacks some of the layers
            continue
    return list(dict.fromkeys(covers))


def find(
    store: Store, wanted: Sequence[Wanted], *, refresh: bool = True, prefetch: bool = True
) -> list[Found]:
    """Locate each part's rows. `refresh` and `prefetch` are as for `Store.whereabouts`."""
    starts: dict[tuple[str, int, Shard], int] = {}
    keys: list[bytes] = []
    for part, group, rows, covers in wanted:
        for holder, _ in itertools.chain(*covers):
            if starts.setdefault((part.name, part.group, holder), len(keys)) == len(keys):
                keys += part.piece_keys(rows, group, holder)
    answers, found = np.empty(len(keys), np.uint8), []
    for at in range(0, len(keys), MAX_KEYS):
        batch = slice(at, at + MAX_KEYS)
        answers[batch] = store.whereabouts(keys[batch], refresh=refresh, prefetch=prefetch)
    for part, _, rows, covers in wanted:
        chosen, told = np.full(len(rows), NOWHERE), np.empty(0, np.uint8)
        for number, cover in reversed(list(enumerate(covers))):
            firsts = [starts[part.name, part.group, holder] for holder, _ in cover]
            whole = _of_whole([answers[at : at + len(rows)] for at in firsts])
            chosen[is_there := whole >= ON_DISK] = number
            told = np.where(is_there, whole, np.maximum(told, whole)) if len(told) else whole
        found.append(Found(chosen, told))
    return found


def _of_whole(pieces: list[Bytes]) -> Bytes:
    if len(pieces) == 1:
        return pieces[0]
    table = np.array(pieces)
    slowest, fate = table.min(axis=0), (table * (table < ON_DISK)).max(axis=0)
    slowest[(slowest >= ON_DISK) & (table.max(axis=0) == IN_BUCKET)] = IN_BUCKET
    return np.asarray(np.where(slowest >= ON_DISK, slowest, fate))


def find_one(
    store: Store,
    prefix: Prefix,
    covers: Sequence[Cover],
    refresh: bool = True,
    prefetch: bool = True,
) -> Found:
    wanted = Wanted(prefix.part, prefix.group, prefix.stretch.keys, covers)
    return find(store, [wanted], refresh=refresh, prefetch=prefetch)[0]


def read(store: Store, prefix: Prefix, covers: Sequence[Cover]) -> Flags:
    """Per row, whether it arrived."""
    chosen = np.zeros(len(prefix.stretch.keys), np.int64)
    if len(covers) > 1:
        chosen = find_one(store, prefix, covers).covers
    arrived: Flags = chosen != NOWHERE
    for number, cover in enumerate(covers):
        is_here = chosen == number
        for holder, share in cover if is_here.any() else ():
            keys, rows = _entries(prefix, holder, share, is_here)
            row_cells = prefix.group.row_tokens // prefix.part.cell_tokens
            ranges = None if share == holder else _ranges(prefix.pages.layout, holder, share)
            hits = store.get(
                keys, into=rows, ranges=ranges if ranges is None else ranges * row_cells
            )
            arrived[is_here] &= np.array(hits, np.bool_)
    return arrived


def write(
    store: Store,
    prefix: Prefix,
    covers: Sequence[Cover],
    confirm: Callable[[], bool] | None,
    after: bytes | None,
) -> tuple[Flags, int]:
    """Per row, whether it is now stored; and the number copied, which were there in no form."""
    part, chosen = prefix.part, find_one(store, prefix, covers, prefetch=False).covers
    stored: Flags = chosen != NOWHERE
    if not stored.all():
        # The rows that are there go along, so that new ones cannot evict them.
        is_ours = chosen <= 0
        keys, rows = _entries(prefix, part.shard, part.shard, is_ours)
        stored[is_ours] = store.put(keys, rows, confirm=confirm, after=after)
    return stored, int(np.count_nonzero(stored & (chosen == NOWHERE)))


def _entries(prefix: Prefix, holder: Shard, share: Shard, keep: Flags) -> tuple[list[bytes], Rows]:
    pages, start, stop = prefix.cells()
    stream = Stream(share, start, stop, prefix.group.row_tokens // prefix.part.cell_tokens)
    keys, rows = prefix.stretch.keys, stream_rows(prefix.pages, pages, stream)
    if not keep.all():
        keys, rows = list(itertools.compress(keys, keep.tolist())), rows.select(keep)
    return prefix.part.piece_keys(keys, prefix.group, holder), rows


def _ranges(layout: Layout, holder: Shard, share: Shard) -> Ints:
    """Where `share` lies in an entry of `holder` that has one token."""
    cell_bytes = np.array([plane.cell.nbytes for plane in layout.planes[: layout.layer_planes]])
    layer_starts = np.searchsorted(holder.layers, share.layers) * cell_bytes.sum() * holder.heads
    plane_starts = (np.cumsum(cell_bytes) - cell_bytes) * holder.heads
    head_starts = (share.first_head - holder.first_head) * cell_bytes
    starts = np.add.outer(layer_starts, plane_starts + head_starts)
    return np.stack([starts, starts + share.heads * cell_bytes], axis=-1).reshape(-1, 2)
