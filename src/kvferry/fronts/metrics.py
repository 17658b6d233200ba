"""A store's status as Prometheus metrics. They are made at each scrape, and cost a get nothing."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvferry.telemetry.requests import HAND_OFF_FAILURES, OUTCOMES, kind_of
from kvferry.telemetry.traffic import BUCKETS_S

Status = Mapping[str, Any]

# By a tier's field in the status.
_TIER_METRICS = {
    "budget_bytes": ("budget_bytes", "The most that the tier may hold."),
    "used_bytes": ("used_bytes", "What the tier holds."),
    "pinned_bytes": ("pinned_bytes", "What cannot be evicted now."),
    "entries": ("entries", "The entries in the tier."),
    "backlog_bytes": ("backlog_bytes", "What waits in memory to be written to the tier."),
    "hits": ("tier_hits_total", "Keys asked for by get that came from the tier."),
    "evictions": ("evictions_total", "Entries evicted to make room."),
    "read_bytes": ("read_bytes_total", "The size of the entries that gets took from the tier."),
    "written_bytes": ("written_bytes_total", "The size of the entries put into the tier."),
    "unread_bytes": ("unread_bytes_total", "Bytes put, then evicted or expired before any get."),
    "unwritten_entries": ("unwritten_entries_total", "Entries that never reached the tier."),
    "damaged_entries": ("damaged_entries_total", "Entries that failed their checksum or read."),
    "objects": ("objects", "The objects in the bucket."),
    "unreachable": ("unreachable", "1 while the tier cannot be reached, and so only misses."),
}


class StoreCollector(Collector):
    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        for part in _store, _tiers, _traffic, _requests:
            yield from part(status)


def _metric(name: str, text: str, labels: str, values: Iterable[tuple[Any, ...]]) -> Metric:
    """Each of `values` has its labels, and then its number."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"kvferry_{name}", text, labels=labels.split())
    for *label_values, value in values:
        family.add_metric(label_values, value)
    return family


def _single(name: str, text: str, value: float) -> Metric:
    return _metric(name, text, "", [(value,)])


def _store(status: Status) -> Iterator[Metric]:
    tiers = list(status["tiers"].values())
    hits, misses = sum(tier["hits"] for tier in tiers), tiers[-1]["misses"]
    yield _single("store_hits_total", "Keys asked for by get, and found.", hits)
    yield _single("store_misses_total", "Keys asked for by get, and in no tier.", misses)
    yield _single("store_connections", "Open connections.", status["connections"])
    yield _single("store_leases", "Open leases.", status["leases"])
    text = "The age of the oldest get or put in progress."
    yield _single("store_oldest_lease_seconds", text, status["oldest_lease_s"])
    text = "Gets and puts that fell back to tcp."
    yield _single("store_link_fallbacks_total", text, status["fallbacks"])
    text = "Answers to LMCache's lookups, its values that were dropped, and clients turned away."
    yield _metric("store_front_events_total", text, "event", status["front_events"].items())
    for field, text in ("budget_bytes", "A namespace's quota."), ("used_bytes", "What it holds."):
        values = [(name, quota[field]) for name, quota in status["quotas"].items()]
        # Kubernetes' service discovery adds a label named "namespace".
        yield _metric(f"store_quota_{field}", text, "quota", values)


def _tiers(status: Status) -> Iterator[Metric]:
    for field, (name, text) in _TIER_METRICS.items():
        values = [(tier, each[field]) for tier, each in status["tiers"].items() if field in each]
        yield _metric(f"store_{name}", text, "tier", values)


def _traffic(status: Status) -> Iterator[Metric]:
    labels, edges = ["operation", "tier", "link"], [*map(str, BUCKETS_S), "+Inf"]
    nbytes = CounterMetricFamily("kvferry_store_call_bytes", "Bytes moved.", labels=labels)
    text = "From the start of a get or a put to the end of its lease."
    seconds = HistogramMetricFamily("kvferry_store_call_seconds", text, labels=labels)
    for flow in status["traffic"]:
        values = [flow[label] for label in labels]
        buckets = list(zip(edges, itertools.accumulate(flow["buckets"]), strict=True))
        nbytes.add_metric(values, flow["bytes"])
        seconds.add_metric(values, buckets, flow["seconds"])
    yield from (nbytes, seconds)


def _requests(status: Status) -> Iterator[Metric]:
    total = status["requests"]
    yield _single("requests_total", "Requests that engines have reported.", total["requests"])
    tokens = [(kind_of(name), name, total["tokens"].get(name, 0)) for name in OUTCOMES]
    text = "Their prompts' tokens, by what became of them."
    yield _metric("prompt_tokens_total", text, "kind outcome", tokens)
    yield _single("lookup_seconds_total", "Their time in lookups.", total["lookup_s"])
    yield _single("load_seconds_total", "Their time in loads.", total["load_s"])
    failures = [(name, total["failed_hand_offs"].get(name, 0)) for name in HAND_OFF_FAILURES]
    yield _metric("failed_hand_offs_total", "Those whose hand-off failed.", "reason", failures)
