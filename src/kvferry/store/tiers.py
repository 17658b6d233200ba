"""What the server asks of its tiers, and the answers when memory is the only one."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.kv.spans import total_bytes
from kvferry.native.jit import Bytes, Floats, Ints
from kvferry.store.masks import Mask
from kvferry.store.memory_tier import MemoryTier, Pins
from kvferry.store.messages import TIER_NAMES, Keys
from kvferry.telemetry.traffic import FRONT_EVENTS, Caller, Traffic

Pulse = Callable[[], None]  # tells a client that waits for a tier that the store is alive


@dataclass(eq=False)
class Held:
    """The entries of one get or put, until `release`."""

    keys: Keys  # those that `pins` covers, which may be fewer than were asked for
    pins: Pins
    sizes: Ints  # the bytes to move for each key that was asked for, or MISSING
    later: Ints | None = None  # the size of each entry that a further call will move, or MISSING
    all_keys: Keys | None = None  # of a put whose `keys` leave some out
    is_handed_over: bool = False  # to the lower tiers, which will unpin
    strays: int = 0  # of a put: the keys that are on disk alone, and so cannot be uploaded
    is_published: bool = False
    caller: Caller | None = None  # for the statistics; None for the fronts


class Tiers:
    """Gets and puts are counted here, whichever protocol brings them."""

    def __init__(self, memory: MemoryTier) -> None:
        self.memory = memory
        self.traffic, self.fronts = Traffic(), Caller("fronts", "front")
        self.front_events = dict.fromkeys(FRONT_EVENTS, 0)

    def contains(self, keys: Keys, refresh: bool) -> bytes:
        return self.memory.contains(keys, refresh)

    def whereabouts(self, keys: Keys, refresh: bool, prefetch: bool = True) -> Bytes:
        return self.memory.whereabouts(keys, refresh)

    def may_have(self, keys: Keys) -> bool:
        """Any of them. One that is too old or large to serve now could be after a restart."""
        return any(self.memory.contains(keys))

    def put_times(self, keys: Keys) -> Floats:
        return self.memory.put_times(keys)

    def lookup(self, keys: Keys, pulse: Pulse) -> Held:
        began = time.monotonic()
        self.traffic.begin(held := self._pin(keys, pulse), began)
        return held

    def reserve(self, keys: Keys, sizes: Ints, after: Keys | None, pulse: Pulse) -> Held:
        began = time.monotonic()
        self.traffic.begin(held := self._make_room(keys, sizes, after, pulse), began)
        return held

    def publish(self, held: Held) -> None:
        self._show(held)
        held.is_published = True

    def cache_from_bucket(self, held: Held) -> None:
        """Start to read into memory the keys of a published put that only the bucket has."""

    def release(self, held: Held) -> None:
        pins = held.pins
        if not held.is_handed_over:
            self.memory.unpin(pins)
        if pins.new_rows is None or held.is_published:
            operation = "put" if held.is_published else "get"
            tier, caller = TIER_NAMES[pins.source], held.caller or self.fronts
            self.traffic.end(held, operation, tier, total_bytes(pins.spans), caller)
        else:
            self.traffic.forget(held)

    def _pin(self, keys: Keys, pulse: Pulse) -> Held:
        pins = self.memory.pin(keys)
        return Held(keys, pins, pins.sizes)

    def _make_room(self, keys: Keys, sizes: Ints, after: Keys | None, pulse: Pulse) -> Held:
        pins = self.memory.reserve(keys, sizes, after=after)
        return Held(keys, pins, pins.sizes)

    def _show(self, held: Held) -> None:
        self.memory.publish(held.pins)

    def delete(self, keys: Keys, pulse: Pulse) -> bytes:
        return self.memory.delete(keys)

    def supersede(self, keys: Keys, pulse: Pulse) -> bool:
        """Deletes values that are about to be replaced. False if the bucket still offers them."""
        self.memory.delete(keys)
        return True

    def clear(self, namespace: int | None, pulse: Pulse, ordered_s: float | None = None) -> int:
        """If it was ordered at an earlier time, what has been put to the bucket since stays."""
        return self.memory.clear(namespace)

    def share_work(self, is_mine: Callable[[Keys], Mask]) -> None:
        """Says for which keys this store, of all their replicas, is to use the bucket first."""

    def mark(self) -> bytes:
        """Given to `flush`, it asks whether anything was lost from now on."""
        return b""

    def flush(self, mark: bytes, pulse: Pulse) -> None:
        """A put is in memory before it returns, so there is nothing to wait for."""

    def status(self) -> dict[str, dict[str, int]]:
        return {"memory": self.memory.status()}

    def close(self) -> None:
        pass
