"""Several stores' statuses as one, in the same form."""

from collections.abc import Iterable, Sequence
from typing import Any

from blake3 import blake3

from kvferry.telemetry.traffic import MAX_LISTED_CLIENTS

Status = dict[str, Any]

_SUMMED = "connections", "leases", "tiers", "quotas", "requests", "fallbacks", "front_events"
_SHARED = "budget_bytes", "used_bytes", "entries", "objects", "evictions"  # all see one bucket


def add_up(statuses: Sequence[Status]) -> Status:
    """Its name changes whenever a node restarts, joins or leaves, as its counts then jump."""
    names = " ".join(sorted(status["name"] for status in statuses))
    clients = _rows(statuses, "clients", "name", "link")
    clients.sort(key=lambda client: -client["get_bytes"] - client["put_bytes"])
    total = {name: _sum(status[name] for status in statuses) for name in _SUMMED}
    if buckets := [status["tiers"]["bucket"] for status in statuses if "bucket" in status["tiers"]]:
        total["tiers"]["bucket"] |= {name: max(each[name] for each in buckets) for name in _SHARED}
    return total | {
        "name": blake3(names.encode()).hexdigest(8),
        "uptime_s": max(status["uptime_s"] for status in statuses),
        "oldest_lease_s": max(status["oldest_lease_s"] for status in statuses),
        "traffic": _rows(statuses, "traffic", "operation", "tier", "link"),
        "clients": clients[:MAX_LISTED_CLIENTS],
    }


def _rows(statuses: Sequence[Status], table: str, *key: str) -> list[Status]:
    groups: dict[tuple[str, ...], list[Status]] = {}
    for status in statuses:
        for row in status[table]:
            groups.setdefault(tuple(row[name] for name in key), []).append(row)
    return [_sum(groups[name]) for name in sorted(groups)]


def _sum(values: Iterable[Any]) -> Any:
    first, *_ = items = list(values)
    if isinstance(first, dict):
        names = dict.fromkeys(name for item in items for name in item)
        return {name: _sum(item[name] for item in items if name in item) for name in names}
    if isinstance(first, list):
        return [_sum(column) for column in zip(*items, strict=False)]
    if isinstance(first, bool):
        return any(items)
    return sum(items) if isinstance(first, int | float) else first
