"""Values that can be overwritten, kept in a store whose entries cannot.

A key has two slots, and at most one of them is filled. A new value arrives in the empty one,
unseen, and takes the old one's place under the key's lock. A client is never waited for under it.
A bucket shows values to other stores, so one is replaced only once the bucket knows of that.

Making room evicts, so lengths that are only announced get no more than a share of the budget.
Further values are staged outside the store as their bytes arrive, and past a limit they wait.
"""

import mmap
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, compress
from operator import eq
from typing import NamedTuple

import numpy as np

from kvferry.errors import DiskError, EntryTooLargeError
from kvferry.fronts.limits import Allowance, notices
from kvferry.fronts.stored import RECORD_SIZE, digest_of, trailer_of
from kvferry.fronts.wire import Views, Wire, cut, scatter
from kvferry.settings import FRONTS_NAMESPACE, KIB, MIB, format_size
from kvferry.store.messages import MISSING, Keys, namespace_id
from kvferry.store.server import StoreServer
from kvferry.store.tables import UNIT_BYTES
from kvferry.store.tiers import Held

MAX_STAGED_BYTES = 128 * MIB

_ARRIVING_SHARE = 4  # of the budget
_STAGING_STEP_BYTES = 64 * KIB
_LOCKS = 4096
_NO_ROOM = "Dropping a value: transfers in progress hold the store's memory. Raise --memory."
_NOT_REPLACED = "Dropping a value: the bucket has an older one, and cannot be written. Check it."
_NAMESPACE = namespace_id(FRONTS_NAMESPACE)
_NOTHING = memoryview(b"")


class Value(NamedTuple):
    """Pinned until `Values.release`."""

    payload: Views
    nbytes: int
    record: bytes
    held: Held


def _keys(names: list[bytes]) -> Keys:
    return Keys(_NAMESPACE, bytes(map(len, names)), b"".join(names))


def _no_pulse() -> None:
    """These protocols cannot tell a client that the store is waiting for its disk."""


class Values:
    """Thread-safe. `imported` gives the entries that stand in for a key until it is written."""

    def __init__(
        self,
        store: StoreServer,
        slots: tuple[bytes, bytes],
        imported: Callable[[bytes], list[bytes]],
    ) -> None:
        self._tiers, self._slots, self._imported = store.tiers, slots, imported
        self._arena = np.asarray(store.memory.arena).data
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        budget = store.memory.budget_bytes
        budget = min(budget, store.settings.quotas.get(FRONTS_NAMESPACE, budget))
        self._arriving = Allowance(budget // _ARRIVING_SHARE)
        self._staging = Allowance(min(budget - 2 * UNIT_BYTES, MAX_STAGED_BYTES))
        self._patience_s = 2 * store.settings.timeout_s  # by then stalled clients are gone
        self.max_batch_bytes = min(MIB, budget // 16)
        self._largest = max(self._arriving.total, self._staging.total)

    def exists(self, key: bytes) -> bool:
        is_there = self.prefetch(key)
        self._tiers.front_events["found" if is_there else "absent"] += 1
        return is_there

    def prefetch(self, key: bytes) -> bool:
        """Counts as a use, and reads it from disk, since a get is about to follow."""
        lock, names = self._find(key)
        with lock:
            return any(self._tiers.contains(_keys(names), True))

    def pin(self, key: bytes) -> Value | None:
        lock, names = self._find(key)
        with lock:
            found = self._tiers.contains(_keys(names), False).find(True)
            # An absent key is looked up too, so that the store counts the miss.
            held = self._tiers.lookup(_keys([names[max(found, 0)]]), _no_pulse)
        if (size := held.sizes.item()) == MISSING:
            self._tiers.release(held)
            return None
        views, stop = self._views(held), size - RECORD_SIZE.size
        nbytes = stop - int.from_bytes(b"".join(cut(views, stop, size)), "little")
        return Value(cut(views, 0, nbytes), nbytes, b"".join(cut(views, nbytes, stop)), held)

    def release(self, value: Value) -> None:
        self._tiers.release(value.held)

    def delete(self, key: bytes) -> bool:
        """Raises DiskError if the value could return after a restart."""
        lock, names = self._find(key)
        with lock:
            keys = _keys(names)
            return self._tiers.may_have(keys) and any(self._tiers.delete(keys, _no_pulse))

    def drop(self, key: bytes, wire: Wire, nbytes: int, end: bytes = b"") -> None:
        """Skips the rest of a value. Its client takes the old one for gone, so that goes too."""
        self._tiers.front_events["dropped"] += 1
        wire.skip(nbytes)
        wire.expect(end)
        lock, names = self._find(key)
        with lock:
            self._forget(names)

    def _drop_for_room(self, key: bytes, wire: Wire, nbytes: int, end: bytes) -> bool:
        notices.warn(_NO_ROOM)
        self.drop(key, wire, nbytes, end)
        return False

    def require_fit(self, nbytes: int) -> None:
        if nbytes > self._largest:
            raise EntryTooLargeError(
                f"A value of {nbytes:,} bytes is over this store's limit of "
                f"{format_size(self._largest)}. Raise the store's --memory or --quota, or lower "
                "LMCache's chunk size."
            )

    def receive(
        self,
        key: bytes,
        wire: Wire,
        nbytes: int,
        *,
        record: bytes = b"",
        end: bytes = b"",
        after: bytes | None = None,
    ) -> bool:
        """Reads `nbytes` and then `end`, and makes them the key's value. False if it is dropped.

        Call `require_fit` first. The value will leave memory before that of the key `after`.
        """
        with ExitStack() as stack:
            head = _NOTHING
            if not self._arriving.take(nbytes):
                head = stack.enter_context(self._staged(wire, nbytes))
                if len(head) == nbytes:
                    wire.expect(end)
                    return self.put({key: (head, record)})
                if not self._arriving.take(nbytes, self._patience_s):
                    return self._drop_for_room(key, wire, nbytes - len(head), end)
            stack.callback(self._arriving.give_back, nbytes)
            size = nbytes + len(trailer := trailer_of(record))
            lock, names = self._find(key)
            with lock:
                empty = names[self._tiers.contains(_keys(names[:1]), False)[0]]
                anchor = None if after is None else self._filled_slot(after)
                held = self._tiers.reserve(_keys([empty]), np.array([size]), anchor, _no_pulse)
            stack.callback(self._tiers.release, held)
            if held.sizes.item() != size:
                return self._drop_for_room(key, wire, nbytes - len(head), end)
            views = self._views(held)
            wire.fill(cut(views, len(head), nbytes))
            wire.expect(end)
            scatter([head, trailer], cut(views, 0, len(head)) + cut(views, nbytes, size))
            with lock:
                if not self._forget(names):
                    self._tiers.front_events["dropped"] += 1
                    return False
                self._tiers.publish(held)
        return True

    def put(self, values: Mapping[bytes, tuple[memoryview, bytes]]) -> bool:
        """Takes payloads that have arrived, each with its record. False unless all had room.

        The keys form a chain for eviction, and lose their old values in any case.
        """
        tiers, (locks, names) = self._tiers, zip(*map(self._find, values), strict=True)
        entries = [(payload, trailer_of(record)) for payload, record in values.values()]
        sizes = [len(payload) + len(trailer) for payload, trailer in entries]
        with ExitStack() as stack:
            for lock in sorted(set(locks), key=id):
                stack.enter_context(lock)
            if not self._forget(list(chain.from_iterable(names))):
                tiers.front_events["dropped"] += len(values)
                return False
            keys = _keys([first for first, *_ in names])
            held = tiers.reserve(keys, np.array(sizes), None, _no_pulse)
            stack.callback(tiers.release, held)
            has_room = list(map(eq, held.sizes.tolist(), sizes))
            scatter(chain.from_iterable(compress(entries, has_room)), self._views(held))
            tiers.publish(held)
        if not all(has_room):
            tiers.front_events["dropped"] += has_room.count(False)
            notices.warn(_NO_ROOM)
        return all(has_room)

    @contextmanager
    def _staged(self, wire: Wire, nbytes: int) -> Iterator[memoryview]:
        """As much of a value as may wait outside the store, in a mapping that grows as it fills."""
        mapping, stop, taken = memoryview(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)), 0, 0
        try:
            while taken == stop < nbytes:
                stop = min(nbytes, stop + _STAGING_STEP_BYTES)
                wire.fill([mapping[taken:stop]])
                taken = stop if self._staging.take(stop - taken) else taken
            yield mapping[:stop]
        finally:
            self._staging.give_back(taken)

    def _filled_slot(self, key: bytes) -> Keys:
        names = self._find(key)[1]
        return _keys([names[self._tiers.contains(_keys(names[1:2]), False)[0]]])

    def _forget(self, names: list[bytes]) -> bool:
        """False if the bucket could give the old value out again, so that no new one may follow."""
        try:
            if not (is_gone := self._tiers.supersede(_keys(names), _no_pulse)):
                notices.warn(_NOT_REPLACED)
        except DiskError as error:  # they are not served any more, and memory goes on
            notices.warn(str(error))
            return True
        return is_gone

    def _find(self, key: bytes) -> tuple[threading.Lock, list[bytes]]:
        digest, (first, second) = digest_of(key), self._slots
        names = [first + digest, second + digest, *self._imported(key)]
        return self._locks[hash(digest) % _LOCKS], names

    def _views(self, held: Held) -> Views:
        views, start = [], 0
        for offset, stop in held.pins.spans.tolist():
            views.append(self._arena[offset : offset + stop - start])
            start = stop
        return views
