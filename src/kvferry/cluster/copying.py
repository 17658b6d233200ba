"""Gets and puts on several nodes at once, each through a `Store` and so over any link."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kvferry.cluster.node import Node
from kvferry.cluster.roster import Roster
from kvferry.cluster.stores import NodeStores, Unflushed
from kvferry.cluster.survey import MAX_ROUNDS, Survey, Surveyor
from kvferry.cluster.together import MAX_THREADS, together
from kvferry.errors import (
    DiskError,
    KVFerryError,
    LeaseEndedError,
    PeerError,
    TransferCancelledError,
    join_disk_errors,
)
from kvferry.memory.rows import Rows, as_rows
from kvferry.native.interrupts import Mutex
from kvferry.native.jit import Ints
from kvferry.settings import MIB
from kvferry.store.client import Store
from kvferry.store.masks import Mask, select_keys
from kvferry.store.messages import Keys, Lookup
from kvferry.transfer.workers import Workers

_REMEMBERED_READS = 1 << 18
_MEND_BYTES = 64 * MIB


class Copier:
    """Thread-safe, and for one process."""

    def __init__(self, roster: Roster) -> None:
        self.roster, self.surveyor = roster, Surveyor(roster)
        self.latest: Store | None = None  # the one that made the latest copy
        self._stores, self._workers = NodeStores(roster.settings), Workers(MAX_THREADS)
        self._flushing = Mutex()
        self._reads = np.zeros(_REMEMBERED_READS, np.int64)

    def get(self, request: Lookup, rows: Rows | None) -> list[Any]:
        survey = self.surveyor.survey(request.keys)
        owners, untried = survey.placed.owners, survey.sources()
        # What nobody has is asked for all the same, so that a node counts the miss.
        untried[~untried.any(axis=1), -survey.view.replicas] = True
        hits, is_remote = np.zeros((2, len(owners)), np.bool_)
        values = np.empty(len(owners) if rows is None else 0, object)

        def read(sources: Ints, at: int, store: Store) -> None:
            chosen = sources == at
            part = Lookup(select_keys(request.keys, chosen), request.ranges)
            answers = store.get_packed(part, rows and rows.select(chosen))
            if rows is None:
                values[chosen] = found = np.array(answers, object)
                hits[chosen] = np.not_equal(found, np.array(None))
            else:
                hits[chosen] = answers
            is_remote[chosen] = at != survey.view.first_tier

        while (pending := untried.any(axis=1) & ~hits).any():
            sources = np.where(pending, _first_of(owners, untried), -1)
            self._on_each(survey, sources, partial(read, sources))
            untried &= owners != sources[:, np.newaxis]
        if rows is None:
            return list(values)
        if survey.view.first_tier is not None and request.ranges is None:
            self._keep_hot(survey, request.keys, rows, hits & is_remote)
        flags: list[bool] = hits.tolist()
        return flags

    def _keep_hot(self, survey: Survey, keys: Keys, rows: Rows, fetched: Mask) -> None:
        """Copies to the first tier what has now come from another host for the second time."""
        assert survey.view.first_tier is not None
        hashes = survey.placed.hashes
        slots = hashes % _REMEMBERED_READS
        is_hot = fetched & (self._reads[slots] == hashes)
        self._reads[slots[fetched]] = hashes[fetched]
        if is_hot.any():
            hot = select_keys(keys, is_hot), rows.select(is_hot)
            with contextlib.suppress(KVFerryError):
                self._on(
                    survey.view.nodes[survey.view.first_tier],
                    lambda store: store.put_packed(*hot, stamp=survey.stamp),
                )

    def put(
        self, keys: Keys, rows: Rows, confirm: Callable[[], bool] | None, after: Keys | None
    ) -> list[bool]:
        confirm = confirm and _one_at_a_time(confirm)
        for _ in range(MAX_ROUNDS):  # once more for each node that fails, to keep every replica
            if (stored := self._put_once(keys, rows, confirm, after)) is not None:
                flags: list[bool] = stored.tolist()
                return flags
        raise PeerError(f"The nodes of {self.roster.address} keep failing. Retry.")

    def _put_once(
        self, keys: Keys, rows: Rows, confirm: Callable[[], bool] | None, after: Keys | None
    ) -> Mask | None:
        survey = self.surveyor.survey(keys)
        replicas, stored = survey.view.replicas, np.zeros(len(rows.sizes), np.bool_)
        owners = survey.placed.owners[:, -replicas:]
        self._mend(survey, keys, rows.sizes)

        def write(at: int, store: Store) -> None:
            chosen = (owners == at).any(axis=1)
            try:
                flags = store.put_packed(
                    select_keys(keys, chosen), rows.select(chosen), confirm, after
                )
            except TransferCancelledError:  # the parts that were confirmed stay
                self._stores.note_put(survey.view.nodes[at], store, replicas)
                raise
            stored[np.flatnonzero(chosen)[np.array(flags, np.bool_)]] = True
            self._stores.note_put(survey.view.nodes[at], store, replicas)

        return stored if self._on_each(survey, owners, write) else None

    def _mend(self, survey: Survey, keys: Keys, sizes: Ints) -> None:
        """Gives replicas that lack a key the value that another has, since the first one stays."""
        owners, present, nodes = survey.placed.owners, survey.present(), survey.view.nodes
        lacking = ~present & present.any(axis=1, keepdims=True)
        lacking[:, : -survey.view.replicas] = False
        if not lacking.any():
            return
        is_wanted = lacking.any(axis=1)
        batches = np.cumsum(sizes * is_wanted) // _MEND_BYTES
        jobs = np.where(is_wanted, batches * len(nodes) + _first_of(owners, present), -1)
        for job in np.unique(jobs[is_wanted]).tolist():
            chosen = jobs == job
            request = Lookup(select_keys(keys, chosen))
            found = self._on(nodes[job % len(nodes)], partial(_read_bytes, request))
            values = np.array(found or [None] * len(request.keys.lengths), object)
            targets = np.where(lacking[chosen], owners[chosen], -1)
            targets[np.equal(values, np.array(None))] = -1
            copy = partial(_write_bytes, request.keys, values, targets, survey.stamp)
            self._on_each(survey, targets, copy)

    def flush(self) -> None:
        """A flush that raises leaves its nodes unflushed, so that a retry covers the same puts."""
        with self._flushing:  # or a second caller would return before the first one's nodes had
            unflushed = self._stores.list_unflushed()
            disk_errors: list[DiskError] = []
            flushes = [partial(self._flush, record, disk_errors) for record in unflushed]
            flushed = together(self._workers, flushes)
            if disk_errors:  # all of them, since a node reports its losses only once
                raise join_disk_errors(disk_errors)
            lost = [
                record
                for record, is_flushed in zip(unflushed, flushed, strict=True)
                if not (is_flushed or record.is_excused)
            ]
            if not lost or len(lost) < min(each.replicas for each in lost):
                self._stores.forget_unflushed(unflushed)
                return
            self._stores.excuse_at_next_put(lost)
        raise PeerError(
            f"Some entries may have been lost with {', '.join(str(n.address) for n in lost)}. "
            "Flush again once those nodes answer, or put the entries again. "
            "Raise --replicas to outlast that many nodes."
        )

    def _flush(self, owed: Unflushed, disk_errors: list[DiskError]) -> bool:
        """Through the store that made the puts, since it knows when they began."""
        if owed.through is None:
            return False
        node, store = owed.through
        try:
            return bool(self._on(node, _flush, store))
        except DiskError as error:
            disk_errors.append(error)
            return False

    def ages(self, keys: Keys) -> list[float | None]:
        survey = self.surveyor.survey(keys)
        present = survey.present()
        sources = np.where(present.any(axis=1), _first_of(survey.placed.owners, present), -1)
        seconds = np.empty(len(sources), object)

        def ask(at: int, store: Store) -> None:
            seconds[sources == at] = store.ages_packed(select_keys(keys, sources == at))

        self._on_each(survey, sources, ask)
        return list(seconds)

    def close(self) -> None:
        self.roster.close()
        self._workers.close()
        self._stores.close()

    def _on_each(self, survey: Survey, named: Ints, work: Callable[[int, Store], None]) -> bool:
        """Runs `work` for each node in `named`, all at once. False if any of them failed."""

        def run(at: int, store: Store) -> bool:
            work(at, store)
            self.latest = store if store.link else self.latest
            return True

        jobs = [
            partial(self._on, survey.view.nodes[at], partial(run, at))
            for at in np.flatnonzero(np.bincount(named[named >= 0])).tolist()
        ]
        return all(together(self._workers, jobs))

    def _on[T](
        self, node: Node, work: Callable[[Store], T], store: Store | None = None
    ) -> T | None:
        """None if the node is down, or turns out to be."""
        if node.fault:
            return None
        try:
            return work(store or self._stores.of(node))
        except (PeerError, LeaseEndedError) as error:  # a node that stops revokes its leases
            node.fail(error)
            return None


def _first_of(owners: Ints, among: Mask) -> Ints:
    return np.take_along_axis(owners, among.argmax(axis=1, keepdims=True), 1)[:, 0]


def _read_bytes(request: Lookup, store: Store) -> list[Any]:
    return store.get_packed(request, None)


def _write_bytes(
    keys: Keys, values: Any, targets: Ints, stamp: bytes, at: int, store: Store
) -> None:
    chosen = (targets == at).any(axis=1)
    rows = as_rows(list(values[chosen]), int(chosen.sum()))
    with contextlib.suppress(TransferCancelledError):  # they have been cleared since
        store.put_packed(select_keys(keys, chosen), rows, stamp=stamp)


def _flush(store: Store) -> bool:
    store.flush()
    return True


def _one_at_a_time(confirm: Callable[[], bool]) -> Callable[[], bool]:
    lock = Mutex()

    def locked() -> bool:
        with lock:
            return confirm()

    return locked
