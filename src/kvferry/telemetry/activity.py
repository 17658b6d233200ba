"""What a store has done lately, from the differences between looks at its status."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from kvferry.telemetry.requests import OUTCOMES, SOURCES
from kvferry.telemetry.traffic import FRONT_EVENTS, upper_edge_s

WINDOW_S = 10

Status = Mapping[str, Any]


class Watch:
    def __init__(self) -> None:
        self._looks: deque[Status] = deque()

    def see(self, now: Status) -> dict[str, Any]:
        """The rates since the latest look that is WINDOW_S old, or else since the first."""
        looks = self._looks
        if looks and looks[-1]["name"] != now["name"]:  # the store has restarted
            looks.clear()
        looks.append(now)
        while len(looks) > 2 and looks[1]["uptime_s"] <= now["uptime_s"] - WINDOW_S:
            looks.popleft()
        return _activity(looks[0], now)


def _activity(then: Status, now: Status) -> dict[str, Any]:
    seconds = now["uptime_s"] - then["uptime_s"]

    def rates(old: Status, new: Status, *fields: str) -> dict[str, float]:
        """A client's counts shrink when one of its connections closes."""
        changes = {field: max(0, new[field] - old.get(field, 0)) for field in fields}
        return {f"{field}_per_s": seconds and change / seconds for field, change in changes.items()}

    fields = "hits", "misses", "evictions"
    tiers = {
        name: tier | rates(then["tiers"][name], tier, *fields)
        for name, tier in now["tiers"].items()
    }
    traffic = []
    for old, flow in _paired(then["traffic"], now["traffic"], "operation", "tier", "link"):
        buckets = flow["buckets"]
        buckets = [*map(int.__sub__, buckets, old["buckets"])] if old else buckets
        if calls := sum(buckets):
            traffic.append(
                {name: flow[name] for name in ("operation", "tier", "link")}
                | rates(old, flow, "bytes")
                | rates({}, {"calls": calls}, "calls")
                | {"mean_s": (flow["seconds"] - old.get("seconds", 0)) / calls}
                | {"p99_under_s": upper_edge_s(buckets, 0.99)}
            )
    clients = [
        client | rates(old, client, "get_bytes", "put_bytes")
        for old, client in _paired(then["clients"], now["clients"], "name", "link")
    ]
    clients.sort(key=lambda client: -client["get_bytes_per_s"] - client["put_bytes_per_s"])
    same = "addresses", "uptime_s", "leases", "oldest_lease_s"
    same_if_cluster = "replicas", "registry_fault", "nodes"
    return {name: now[name] for name in (*same, *same_if_cluster) if name in now} | {
        "window_s": round(seconds, 3),
        "lately": _requests(then["requests"], now["requests"]),
        "since_start": _requests({}, now["requests"]),
        "front_events": rates(then["front_events"], now["front_events"], *FRONT_EVENTS),
        "tiers": tiers,
        "traffic": traffic,
        "clients": clients,
    }


def _paired(old: list[Status], new: list[Any], *key: str) -> list[tuple[Status, dict[str, Any]]]:
    earlier = {tuple(map(row.get, key)): row for row in old}
    return [(earlier.get(tuple(map(row.get, key)), {}), row) for row in new]


def _requests(then: Status, now: Status) -> dict[str, Any]:
    counts = {
        name: now["tokens"].get(name, 0) - then.get("tokens", {}).get(name, 0) for name in OUTCOMES
    }
    # A prefill engine has counted the tokens that it hands off, as reused or as computed.
    total, reused = (
        sum(counts[name] for name in names) - counts["peer"] for names in (OUTCOMES, SOURCES)
    )
    return {name: now[name] - then.get(name, 0) for name in ("requests", "lookup_s", "load_s")} | {
        "tokens": {name: count for name, count in counts.items() if count},
        "token_hit_rate": reused / total if total else None,
    }
