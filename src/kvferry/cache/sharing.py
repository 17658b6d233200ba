"""Prefixes in a store. No fault of the store is raised: the usable prefix only gets shorter."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from kvferry.cache import pieces
from kvferry.cache.findings import PRESENT, Finding, Seen, Verdict, reasons_of, sources_of
from kvferry.cache.guard import Guard
from kvferry.cache.pieces import NOWHERE, Cover, Flags, Found, Wanted
from kvferry.cache.prefix import Prefix, Reuse
from kvferry.cache.tilings import TilingList, Tilings
from kvferry.kv.keys import BLOCK_TOKENS, Chain
from kvferry.kv.resuming import Group, Replay, Stored, hit_step, resume
from kvferry.kv.shape import Part, Shape
from kvferry.native.jit import Bytes
from kvferry.store.client import Store
from kvferry.store.messages import DAMAGED, ON_DISK, UNSEEN
from kvferry.telemetry.requests import Reason
from kvferry.telemetry.steps import timed_stage


class SharedPrefixes:
    """Thread-safe. Without `tilings`, it reads only what ranks like its own have stored."""

    def __init__(self, store: Store, tilings: TilingList | None = None) -> None:
        self.store = store
        self._tilings = tilings
        self._ask = Guard(store).ask

    def introduce(self) -> None:
        """Connects and lists this engine now, so that a wrong address is logged at the start."""
        self._ask(self._listed)

    @timed_stage("lookup")
    def look_up(self, shape: Shape, chain: Chain, start: int, stop: int) -> Finding:
        """For an engine that has `start` tokens, takes only whole rows, and cannot replay."""
        step = hit_step(shape.groups)
        stop -= stop % step
        if stop <= start:
            return Finding(start)
        answer = self._ask(lambda: self._rows(shape, chain, start, stop, stop))
        if isinstance(answer, str):
            return Finding.failed(start, stop, answer)
        seen, reasons = answer
        hit = resume([*map(_stored, seen)], start, stop, step)
        return Finding(hit.tokens, hit.branch, sources_of(seen, start), reasons)

    def whereabouts(self, shape: Shape, group: int, keys: list[bytes]) -> Bytes | None:
        """Of rows of one group, without counting as their use. None if the store is down."""

        def find() -> Bytes:
            wanted = self._wanted(shape, dict.fromkeys(shape.groups, keys), self._listed())
            ours = [one for one in wanted if one.part.group == group]
            found = pieces.find(self.store, ours, refresh=False)
            return np.asarray(np.min([told for _, told in found], axis=0))

        return None if isinstance(answer := self._ask(find), str) else answer

    @timed_stage("lookup")
    def survey(
        self, shape: Shape, chain: Chain, stop: int, replay: Replay | None
    ) -> tuple[list[Stored], Finding]:
        """What each part has for resuming by `stop`, to the token. Nothing if the store is down.

        It is for an engine of one rank, whose rows are all of one size.
        """
        answer = self._ask(lambda: self._survey(shape, chain, stop, replay))
        if isinstance(answer, str):
            return [], Finding.failed(0, stop - stop % hit_step(shape.groups), answer)
        return answer

    def _survey(
        self, shape: Shape, chain: Chain, stop: int, replay: Replay | None
    ) -> tuple[list[Stored], Finding]:
        size = hit_step(shape.groups)
        seen, reasons = self._rows(shape, chain, 0, chain.tokens, stop - stop % size)
        seen = [Seen(group, rows + bytes([UNSEEN])) for group, rows in seen]
        stored = [*map(_stored, seen)]
        whole = resume([each for each in stored if each.group.kind == "full"], 0, stop, size).tokens
        # Only the row after the whole ones is searched for partial rows, as each length has a key.
        ends = range(whole + 1, min(whole + size, chain.tokens + 1))
        wanted = self._wanted(shape, {group: chain.keys_at(ends) for group in shape.groups}, [])
        row = whole // size
        for (group, lengths), each, partial in zip(stored, seen, self._find(wanted), strict=True):
            found = np.flatnonzero(partial.covers != NOWHERE) + 1
            if group.kind == "state":  # one that ends after `stop` would hide those before it
                lengths[row] = found[whole + found <= stop].max(initial=0)
            else:
                lengths[row] = found.max(initial=lengths[row])
            if 0 < lengths[row] < size:
                each.rows[row] = partial.whereabouts[lengths[row] - 1]
        hit = resume(stored, 0, stop, replay=replay)
        return stored, Finding(hit.tokens, hit.branch, sources_of(seen, 0), reasons)

    def _rows(
        self, shape: Shape, chain: Chain, start: int, stop: int, usable: int
    ) -> tuple[list[Seen], list[Verdict]]:
        """Each part's rows up to `stop`, and why the tokens before `usable` may be missing."""
        listed = self._listed()
        ends = {group: group.row_ends(start, stop) for group in shape.groups}
        keys = {each: chain.keys_at(each) for each in set(ends.values())}
        wanted = self._wanted(shape, {group: keys[ends[group]] for group in ends}, listed)
        found = zip(wanted, self._find(wanted), strict=True)
        seen = [Seen(one.group, bytearray(rows.whereabouts)) for one, rows in found]
        reasons = reasons_of(seen, start)
        if misfits := self._tilings.name_misfits() if self._tilings else []:
            reasons.append((self._end_among(misfits, chain, start, usable), "incompatible"))
        reasons.append((usable, "never_seen"))
        return seen, [(min(end, usable), reason) for end, reason in reasons]

    def _end_among(self, misfits: list[Tilings], chain: Chain, start: int, stop: int) -> int:
        """How far other engines have stored this prompt, in forms that this one cannot load.

        Their rows' sizes are not listed, so it tries rows that are cut by token, and whole pages.
        """
        keys = chain.keys_at(Group().row_ends(start, stop))
        pieces_of = {(name, each[0]) for one in misfits for name, each in one.items() if each}
        wanted = [
            Wanted(Part(name, shard, number, cell_tokens), Group(), keys, [((shard, shard),)])
            for name, shard in pieces_of
            for number, cell_tokens in enumerate((1, BLOCK_TOKENS))
        ]
        found = pieces.find(self.store, wanted, refresh=False)
        ends = [Seen(Group(), bytearray(told)).end_of_last(*PRESENT) for _, told in found]
        return start + max(ends, default=0)

    def _wanted(
        self, shape: Shape, keys: dict[Group, list[bytes]], listed: list[Tilings]
    ) -> list[Wanted]:
        return [
            Wanted(part, group, keys[group], pieces.covers_of(part, listed))
            for part in shape.stored_parts()
            for group in [shape.groups[part.group]]
        ]

    def _find(self, wanted: list[Wanted]) -> list[Found]:
        """Only loading a snapshot counts as its use, so that those which are passed over age."""
        full = [one for one in wanted if one.group.kind == "full"]
        others = [one for one in wanted if one.group.kind != "full"]
        snapshots = iter(pieces.find(self.store, others, refresh=False))
        rows = iter(pieces.find(self.store, full))
        return [next(rows if one.group.kind == "full" else snapshots) for one in wanted]

    @timed_stage("load")
    def load(self, prefix: Prefix, reuse: Reuse) -> int:
        """Loads a stretch that ends where a stored row does. Returns where what arrived ends."""
        began = time.perf_counter()
        flags = self._ask(lambda: pieces.read(self.store, prefix, self._covers(prefix)))
        stop = _end_of_leading(prefix, flags)
        self._count(prefix, stop - prefix.stretch.start, began, reuse)
        if isinstance(flags, str):
            reuse.failure = flags
        elif stop < prefix.stretch.stop:
            reuse.failure = self._ask(lambda: self._why_missing(prefix))
        return stop

    def _why_missing(self, prefix: Prefix) -> Reason:
        """If the rows are still there, the store gave up waiting for its disk."""
        told = pieces.find_one(self.store, prefix, self._covers(prefix), False).whereabouts
        return "damaged" if DAMAGED in told else "evicted" if any(told < ON_DISK) else "timed_out"

    def _count(self, prefix: Prefix, tokens: int, began: float, moved: Reuse) -> None:
        if cells := tokens // prefix.part.cell_tokens:
            moved.source, moved.link = "store", self.store.link
            moved.link_reason, moved.fell_back = self.store.link_reason, self.store.fell_back
            moved.nbytes += cells * prefix.pages.layout.token_bytes
            moved.seconds += time.perf_counter() - began

    @timed_stage("save")
    def save(
        self,
        prefixes: Sequence[Prefix],
        confirm: Callable[[], bool] | None = None,
        moved: Reuse | None = None,
        after: bytes | None = None,
    ) -> int:
        """Returns where the stored full layers now end. `confirm` is as for `Store.put`.

        A snapshot is put after the full row in which it ends, so that it is evicted first. Full
        rows that do not begin their prompt are put after the row of the key `after`.
        """
        full = [prefix for prefix in prefixes if prefix.group.kind == "full"]
        moved = moved or Reuse()
        ends = [self._save(each, confirm, after and _entry(each, after), moved) for each in full]
        for snapshot in (prefix for prefix in prefixes if prefix.group.kind != "full"):
            anchor = _entry(full[0], snapshot.stretch.keys[-1]) if full else None
            self._save(snapshot, confirm, anchor, moved)
        return min(ends, default=0)

    def _save(
        self, prefix: Prefix, confirm: Callable[[], bool] | None, after: bytes | None, moved: Reuse
    ) -> int:
        if confirm and not confirm():
            return prefix.stretch.start
        began = time.perf_counter()
        answer = self._ask(
            lambda: pieces.write(self.store, prefix, self._covers(prefix), confirm, after)
        )
        flags, copied_rows = (answer, 0) if isinstance(answer, str) else answer
        self._count(prefix, copied_rows * prefix.group.row_tokens, began, moved)
        stop = _end_of_leading(prefix, flags)
        if isinstance(flags, str):
            moved.failure = flags
        elif stop < prefix.stretch.stop:
            moved.failure = "evicted"  # the store refused rows, so they will be missing
        return stop

    def _listed(self) -> list[Tilings]:
        return self._tilings.read() if self._tilings else []

    def _covers(self, prefix: Prefix) -> list[Cover]:
        return pieces.covers_of(prefix.part, self._listed())


def _entry(prefix: Prefix, key: bytes) -> bytes:
    return prefix.part.piece_keys([key], prefix.group, prefix.part.shard)[0]


def _stored(seen: Seen) -> Stored:
    return Stored(
        seen.group, (np.frombuffer(seen.rows, np.uint8) >= ON_DISK) * seen.group.row_tokens
    )


def _end_of_leading(prefix: Prefix, flags: Flags | Reason) -> int:
    rows = 0 if isinstance(flags, str) else int(np.argmin(np.append(flags, False)))
    return min(prefix.stretch.stop, prefix.stretch.start + rows * prefix.group.row_tokens)
