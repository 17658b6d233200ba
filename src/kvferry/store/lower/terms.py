"""What holds for all of one store's lower tiers: their lock, their clock and their limits."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvferry.store.clock import Clock
from kvferry.store.tiers import Pulse

_PULSE_S = 0.05


@dataclass(frozen=True, kw_only=True)
class Terms:
    """`shares` has, by namespace, the largest fraction of a budget that it may fill."""

    memory_bytes: int
    patience_s: float
    ttl_s: float = math.inf
    shares: Mapping[int, float] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    lock: threading.Condition = field(default_factory=threading.Condition)

    def share(self, namespace: int | None) -> float:
        return 1 if namespace is None else min(1, self.shares.get(namespace, 1))

    def memory_share_bytes(self, namespace: int) -> int:
        """The most that a namespace may hold in memory, and so the largest entry it can read."""
        return round(self.share(namespace) * self.memory_bytes)

    def expired_before_s(self) -> float:
        return self.clock.now_s() - self.ttl_s

    def wait(self, is_done: Callable[[], bool], gives_up: Callable[[], bool], pulse: Pulse) -> bool:
        """Do not hold the lock. It is held for both tests, and not for `pulse`."""
        while True:
            with self.lock:
                if is_done() or gives_up():
                    return is_done()
                if self.lock.wait_for(is_done, _PULSE_S):
                    return True
            pulse()
