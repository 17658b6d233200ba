"""A lane that calls a store."""

import numpy as np

from benchmarks.drill.contents import WrongBytesError, poison_of, require, size_of, value_of
from benchmarks.drill.lane import Lane
from benchmarks.drill.plan import NODES
from kvferry import errors

_WEIGHTS = {"put": 70, "get": 100, "contains": 10, "abandon": 10, "delete": 6, "flush": 4}
_WEIGHTS["clear"] = 0.2
_NEW_KEYS_A_ROUND = 16
_MEAN_KEY_AGES = 20, 300  # mostly in memory, and mostly on disk


def is_explained_by_fault(error):
    if isinstance(error, errors.AuthError | errors.ProtocolError):
        return False
    return isinstance(error, errors.PeerError | errors.LeaseEndedError | errors.DiskError)


def find_missing_keys(store, keys):
    """Get `keys` and return those that miss. Raises WrongBytesError for a wrong value."""
    missing_keys = []
    for key, value in zip(keys, store.get(keys), strict=True):
        if value is None:
            missing_keys.append(key)
        else:
            require(value, key, value_of(key))
    return missing_keys


def check_store(store, rng):
    """Put, flush and get new keys, and reach every node. Returns what failed, or None."""
    keys = [f"audit {rng.getrandbits(64):x}" for _ in range(4)]
    try:
        store.put(keys, [value_of(key) for key in keys])
        store.flush()
        if missing_keys := find_missing_keys(store, keys):
            return f"{store.address} lacks {missing_keys} after a put and a flush"
        nodes = store.status().get("nodes")
    except errors.KVFerryError as error:
        if not is_explained_by_fault(error):
            raise
        return f"{store.address} raises {error!r}"
    if nodes is not None and [bool(node["fault"]) for node in nodes] != [False] * len(NODES):
        return f"the faults of the cluster's nodes are {[node['fault'] for node in nodes]}"
    return None


class ClientLane(Lane):
    def __init__(self, *arguments, store):
        super().__init__(*arguments)
        self._store, self._route = store, self.name.split(".")[1]
        self._poison = poison_of(self.role)

    def operate(self, dice, number):
        (kind,) = dice.choices(list(_WEIGHTS), _WEIGHTS.values())
        age = int(dice.expovariate(1 / dice.choice(_MEAN_KEY_AGES)))
        first = abs(number * _NEW_KEYS_A_ROUND - age)
        keys = [f"key {first + at}" for at in range(dice.randint(1, 24))]
        try:
            outcome = getattr(self, f"_{kind}")(keys, dice)
        except errors.KVFerryError as error:
            if not is_explained_by_fault(error):
                raise
            outcome = type(error).__name__
        self.note(kind, self._route, outcome)

    def check_work(self, rng):
        return check_store(self._store, rng)

    def call_store(self, method, *args, **kwargs):
        """Calls one of the store's methods. A subclass interrupts the call."""
        return method(*args, **kwargs)

    def _put(self, keys, _):
        rows = [value_of(key) for key in keys]
        try:
            return _outcome(self.call_store(self._store.put, keys, rows))
        finally:
            for row in rows:
                row.fill(self._poison)

    def _abandon(self, keys, _):
        """A put whose rows were reused during the copy."""
        keys = [f"abandoned {key}" for key in keys]
        rows = [np.full(size_of(key), self._poison, np.uint8) for key in keys]
        try:
            self.call_store(self._store.put, keys, rows, confirm=lambda: False)
        except errors.TransferCancelledError:
            outcome = "cancelled"
        else:
            outcome = "miss"
        if any(self._store.contains(keys)):
            raise WrongBytesError(f"one of {keys} was stored without being confirmed")
        return outcome

    def _get(self, keys, dice):
        return _outcome(dice.choice([self._get_into, self._get_bytes])(keys, dice))

    def _get_into(self, keys, _):
        rows = [np.full(size_of(key), self._poison, np.uint8) for key in keys]
        hits = None
        try:
            hits = self.call_store(self._store.get, keys, into=rows)
        finally:
            for at, (key, row) in enumerate(zip(keys, rows, strict=True)):
                if hits and hits[at]:
                    require(row, key, value_of(key))
                elif hits and self._route != "cluster":
                    require(row, f"the row of the missing {key}", self._poison)
                else:
                    require(row, f"the row of the failed {key}", self._poison, 0, value_of(key))
        return hits

    def _get_bytes(self, keys, dice):
        edges = sorted(dice.sample(range(8192), 4))
        ranges = dice.choice([None, [edges[:2], edges[2:]]])
        values = self.call_store(self._store.get, keys, ranges=ranges)
        for key, value in zip(keys, values, strict=True):
            if value is not None:
                whole = value_of(key)
                parts = [whole[start:stop] for start, stop in ranges or [(0, None)]]
                require(value, key, np.concatenate(parts))
        return [value is not None for value in values]

    def _contains(self, keys, _):
        return _outcome(self.call_store(self._store.contains, keys, refresh=True))

    def _delete(self, keys, _):
        return _outcome(self.call_store(self._store.delete, keys))

    def _flush(self, *_):
        self.call_store(self._store.flush)
        return "ok"

    def _clear(self, *_):
        self.call_store(self._store.clear)
        return "ok"


def _outcome(flags):
    return "ok" if any(flags) else "miss"
