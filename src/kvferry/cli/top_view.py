"""What `kvferry top` draws. The usual case fits 80 columns and 24 lines."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from kvferry.cli.output import node_state, nodes_line
from kvferry.settings import format_size
from kvferry.telemetry.notices import printable
from kvferry.telemetry.requests import OUTCOMES, Outcome, kind_of
from kvferry.telemetry.traffic import BUCKETS_S

_MAX_CLIENTS = _MAX_NODES = 8
_MEANINGS: dict[Outcome, str] = {
    "engine": "in the engine's own cache",
    "memory": "from the store's memory",
    "disk": "from the store's disk",
    "bucket": "from object storage",
    "peer": "handed off",
    "replayed": "to rebuild a window or state",
    "never_seen": "new, or another salt",
    "evicted": "raise --memory, --disk-size",
    "timed_out": "a store, tier or peer stalls",
    "damaged": "a stored entry, or a ticket",
    "incompatible": "an engine's log says how",
    "store_unreachable": "check its address and token",
    "peer_unreachable": "check KVFERRY_TOKEN, ports",
    "ticket_ended": "used twice, or raise lease_s",
    "slow_link": "computing was faster",
    "no_snapshot": "no window or state was kept",
    "unused": "found, but not taken",
    "uncacheable": "an engine's log says why",
    "error": "a fault: see an engine's log",
    "tail": "past the last whole block",
}
_HARMLESS = "replayed", "never_seen", "tail", "no_snapshot", "unused"

Activity = Mapping[str, Any]
Cells = Sequence[str | Text]


def view(activity: Activity, trouble: str = "") -> RenderableType:
    uptime = datetime.timedelta(seconds=int(activity["uptime_s"]))
    title = (
        f"Up {uptime}, {activity['leases']} leases (oldest {activity['oldest_lease_s']:.1f} s), "
        f"at {printable(' and '.join(activity['addresses']))}"
    )
    parts: list[RenderableType] = [Text(title, no_wrap=True, overflow="ellipsis")]
    if trouble:
        parts.append(Text(f"These figures are stale. {printable(trouble)}", "bold red"))
    if fault := activity.get("registry_fault"):
        parts.append(Text(printable(fault), "red", no_wrap=True, overflow="ellipsis"))
    tables = [draw(activity) for draw in (_tokens, _tiers, _traffic, _nodes, _clients)]
    return Group(*parts, _summary(activity), *(table for table in tables if table.rows))


def _summary(activity: Activity) -> Text:
    lately, tiers = activity["lately"], list(activity["tiers"].values())
    text, requests = f"Last {activity['window_s']:.0f} s: ", lately["requests"]
    if lately["token_hit_rate"] is not None and requests:
        text += (
            f"{lately['token_hit_rate']:.1%} of tokens reused; {requests:,} requests, "
            f"lookup {_time(lately['lookup_s'] / requests)}, "
            f"load {_time(lately['load_s'] / requests)}"
        )
    else:
        hits = sum(tier["hits_per_s"] for tier in tiers)
        # LMCache gets only what its lookups found.
        misses = tiers[-1]["misses_per_s"] + activity["front_events"]["absent_per_s"]
        found = _share(hits, hits + misses)
        text += "no engine reported a request; " + (
            f"{found} of keys found" if found else "no gets"
        )
    return Text(text, "bold", no_wrap=True, overflow="ellipsis")


def _tokens(activity: Activity) -> Table:
    lately, ever = activity["lately"]["tokens"], activity["since_start"]["tokens"]
    rows = [
        (
            Text(name, _colour(name, name in lately)),
            _share(lately.get(name, 0), sum(lately.values())),
            _share(ever[name], sum(ever.values())),
            f"{ever[name]:,}",
            _MEANINGS[name],
        )
        for name in OUTCOMES
        if name in ever
    ]
    return _table(("Prompt tokens", "Lately", "Ever", "Count", ""), rows)


def _colour(outcome: str, is_current: bool) -> str:
    if kind_of(outcome) == "reused":
        return "green"
    return "red" if is_current and outcome not in _HARMLESS else ""


def _tiers(activity: Activity) -> Table:
    rows = [
        (
            Text(f"{name}, out of reach", "red") if tier.get("unreachable") else name,
            f"{format_size(tier['used_bytes'])} of {format_size(tier['budget_bytes'])}",
            *(f"{tier[f'{field}_per_s']:,.0f}" for field in ("hits", "misses", "evictions")),
            _share(tier["unread_bytes"], tier["written_bytes"]) if "unread_bytes" in tier else "",
        )
        for name, tier in activity["tiers"].items()
    ]
    return _table(("Tier", "Used", "Hits/s", "Misses/s", "Evicted/s", "Unread"), rows)


def _traffic(activity: Activity) -> Table:
    rows = [
        (
            printable(f"{flow['operation']} {flow['tier']} by {flow['link']}"),
            _rate(flow["bytes_per_s"]),
            f"{flow['calls_per_s']:,.1f}",
            _time(flow["mean_s"]),
            f"< {_time(edge)}" if (edge := flow["p99_under_s"]) else f"> {_time(BUCKETS_S[-1])}",
        )
        for flow in activity["traffic"]
    ]
    return _table(("Traffic", "Throughput", "Calls/s", "Mean", "P99"), rows)


def _nodes(activity: Activity) -> Table:
    """Those that are down come first, then the fullest."""
    table = Table(box=None, pad_edge=False, header_style="reverse", expand=True)
    table.add_column("Node", no_wrap=True)
    table.add_column(nodes_line(activity) if "nodes" in activity else "", ratio=1, no_wrap=True)
    for node in sorted(activity.get("nodes", []), key=_fullness, reverse=True)[:_MAX_NODES]:
        state = Text(printable(node_state(node)), "red" if node["fault"] else "")
        table.add_row(printable(node["address"]), state)
    return table


def _fullness(node: Mapping[str, Any]) -> float:
    tiers = [tier for name, tier in node.get("tiers", {}).items() if name != "bucket"]
    return max((tier["used_bytes"] / tier["budget_bytes"] for tier in tiers), default=2.0)


def _clients(activity: Activity) -> Table:
    clients = activity["clients"]
    rows = [
        (
            printable(client["name"]),
            Text("tcp, fell back", "red") if client["fell_back"] else printable(client["link"]),
            _rate(client["get_bytes_per_s"]),
            _rate(client["put_bytes_per_s"]),
        )
        for client in clients[:_MAX_CLIENTS]
    ]
    heading = "Busiest clients" if len(clients) > _MAX_CLIENTS else "Client"
    return _table((heading, "Link", "Gets", "Puts"), rows)


def _table(headings: Sequence[str], rows: Iterable[Cells]) -> Table:
    """A column with no heading holds a remark."""
    first, *others = headings
    columns = [Column(first, width=20, no_wrap=True)] + [
        Column(heading, justify="right", no_wrap=True)
        if heading
        else Column(ratio=1, style="dim", no_wrap=True)
        for heading in others
    ]
    table = Table(*columns, box=None, pad_edge=False, header_style="reverse", expand=True)
    for row in rows:
        table.add_row(*row)
    return table


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def _rate(bytes_per_s: float) -> str:
    return f"{format_size(int(bytes_per_s))}/s"


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
