"""The bytes and the time of copies: a rank's, and a store's by tier, link and client."""

import math
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FRONT_EVENTS = "found", "absent", "dropped", "refused"  # two answers to a lookup; a put; a client
# The upper edges of every histogram of time. One more bucket has no edge.
BUCKETS_S = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0),
)
MAX_LISTED_CLIENTS = 64


class Copy(NamedTuple):
    """What one rank moved for one request."""

    operation: Literal["hand_off", "load", "save"]
    link: str
    nbytes: int
    seconds: float
    fell_back: bool


@dataclass(slots=True, eq=False)
class Caller:
    """The other end of one connection."""

    name: str = ""  # empty until it has said who it is
    link: str = "other"
    fell_back: bool = False
    calls: int = 0
    get_bytes: int = 0
    put_bytes: int = 0


@dataclass(slots=True)
class _Flow:
    nbytes: int = 0
    seconds: float = 0.0
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))


class Traffic:
    """Thread-safe. A call is any object, and lasts from `begin` to `end` or `forget`."""

    def __init__(self) -> None:
        self._open: dict[object, float] = {}
        self._flows: dict[tuple[str, str, str], _Flow] = {}
        self._fallbacks = 0
        self._lock = threading.Lock()

    def begin(self, call: object, began: float) -> None:
        self._open[call] = began

    def forget(self, call: object) -> None:
        self._open.pop(call, None)

    def end(self, call: object, operation: str, tier: str, nbytes: int, caller: Caller) -> None:
        seconds, key = time.monotonic() - self._open.pop(call), (operation, tier, caller.link)
        with self._lock:
            flow = self._flows.get(key) or self._flows.setdefault(key, _Flow())
            flow.nbytes += nbytes
            flow.seconds += seconds
            flow.buckets[bisect_left(BUCKETS_S, seconds)] += 1
            self._fallbacks += caller.fell_back
            caller.calls += 1
            if operation == "get":
                caller.get_bytes += nbytes
            else:
                caller.put_bytes += nbytes

    def status(self) -> dict[str, Any]:
        oldest = min(self._open.copy().values(), default=math.inf)
        with self._lock:
            flows = [
                {"operation": operation, "tier": tier, "link": link, "bytes": flow.nbytes}
                | {"seconds": flow.seconds, "buckets": flow.buckets.copy()}
                for (operation, tier, link), flow in sorted(self._flows.items())
            ]
        return {
            "oldest_lease_s": round(max(0.0, time.monotonic() - oldest), 3),
            "fallbacks": self._fallbacks,
            "traffic": flows,
        }


def busiest_clients(callers: Iterable[Caller]) -> list[dict[str, Any]]:
    """A process's connections count as one client."""
    clients: dict[tuple[str, str], dict[str, Any]] = {}
    for caller in callers:
        if caller.name:
            fresh = {"name": caller.name, "link": caller.link, "fell_back": caller.fell_back}
            client = clients.setdefault((caller.name, caller.link), fresh)
            for name in "calls", "get_bytes", "put_bytes":
                client[name] = client.get(name, 0) + getattr(caller, name)
    ordered = sorted(clients.values(), key=lambda each: -each["get_bytes"] - each["put_bytes"])
    return ordered[:MAX_LISTED_CLIENTS]


def upper_edge_s(buckets: Sequence[int], share: float) -> float | None:
    """The edge of the first bucket by which that share of the calls had ended, if any."""
    left = share * sum(buckets)
    for edge, count in zip(BUCKETS_S, buckets, strict=False):
        if (left := left - count) <= 0:
            return edge
    return None
