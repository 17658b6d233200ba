"""`kvferry status` and `clear`."""

from typing import Annotated

import typer

from kvferry.cli.output import JsonFlag, counted, node_state, nodes_line, print_json
from kvferry.cluster.choosing import clear_named, watching
from kvferry.settings import format_size, load_settings
from kvferry.telemetry.notices import printable

_COUNTS = {"entry": "entries", "hit": "hits", "miss": "misses", "eviction": "evictions"}

StoreArgument = Annotated[
    str | None, typer.Argument(help="Default: KVFERRY_STORE, else this user's store on this host.")
]


def status(address: StoreArgument = None, as_json: JsonFlag = False) -> None:
    """Show what a store or a cluster holds. Exits with 0 only if it is serving."""
    with watching(load_settings({"store": address})) as look:
        report = look()
    if as_json:
        print_json(report)
        return
    print(f"Serving at {' and '.join(report['addresses'])} for {report['uptime_s']:,.0f} s")
    whose = nodes_line(report) if "nodes" in report else f"process {report['pid']}"
    connections = counted(report["connections"], "connection", "connections")
    print(whose, connections, counted(report["leases"], "lease", "leases"), sep=", ")
    for name, tier in report["tiers"].items():
        used, budget = format_size(tier["used_bytes"]), format_size(tier["budget_bytes"])
        counts = [counted(tier[many], one, many) for one, many in _COUNTS.items()]
        state = ["out of reach"] if tier.get("unreachable") else []
        print(f"{name}: {used} of {budget}", *counts, *state, sep=", ")
    for name, quota in report["quotas"].items():
        used, budget = format_size(quota["used_bytes"]), format_size(quota["budget_bytes"])
        print(f"namespace {name!r}: {used} of {budget} of memory")
    for node in report.get("nodes", []):
        print(printable(f"node {node['address']}: {node_state(node)}"))
    if fault := report.get("registry_fault"):
        print(printable(fault))


def clear(
    address: StoreArgument = None,
    namespace: Annotated[
        str | None, typer.Option(help="Only this one. Default: KVFERRY_NAMESPACE, else all.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove a store's or a cluster's entries."""
    settings = load_settings({"store": address})
    removed = clear_named(
        settings, (settings.namespace or None) if namespace is None else namespace
    )
    if as_json:
        print_json({"removed_entries": removed})
    else:
        print(f"Removed {counted(removed, 'entry', 'entries')}.")
