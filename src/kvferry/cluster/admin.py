"""The status and the clear of a whole cluster, without loading the copy kernels."""

import contextlib
from functools import partial
from typing import Any

from kvferry.cluster.messages import Mark
from kvferry.cluster.roster import Roster
from kvferry.cluster.together import together
from kvferry.cluster.totals import add_up
from kvferry.errors import PeerError
from kvferry.store.messages import Inquire, Report


def status(roster: Roster) -> dict[str, Any]:
    """As one store's, summed over the nodes that answer, with a line for each in "nodes"."""
    nodes = sorted(roster.nodes(), key=lambda node: str(node.address))
    reports = together(roster.workers, [partial(node.ask, Inquire(), Report) for node in nodes])
    if not (statuses := [report.status for report in reports if report]):
        raise roster.why_empty()
    shown = "uptime_s", "connections", "tiers"
    return add_up(statuses) | {
        "addresses": [str(roster.address)],
        "replicas": max(node.card.replicas for node in nodes if node.card),
        "registry_fault": roster.trouble or None,
        "nodes": [
            {"address": str(node.address), "id": node.card and node.card.id.hex()}
            | {"fault": None if report else str(node.fault or "It has only just returned.")}
            | ({name: report.status[name] for name in shown} if report else {})
            for node, report in zip(nodes, reports, strict=True)
        ],
    }


def clear(roster: Roster, namespace: int | None) -> int:
    """Returns the number of copies removed, once a node at least has the clear's mark."""
    nodes = roster.nodes()
    if not (answers := roster.meet(nodes)):
        raise roster.why_empty()
    # The fewer nodes number the clears, the fewer marks there are to keep.
    origins = {mark.origin for mark in roster.clears.marks}
    giver = min(answers, key=lambda met: (met.origin not in origins, met.card.id))
    # A serial is also the clear's time, which must follow every node's puts. Asked again, the
    # giver has the latest, unless its clock is behind.
    answers += roster.meet([node for node in nodes if node.card == giver.card])
    giver = max(answers, key=lambda met: met.serial)
    roster.learn([mark := Mark(giver.origin, giver.serial, namespace)])
    if not (answers := roster.meet(nodes)):
        raise roster.why_empty()
    if not roster.trouble:
        with contextlib.suppress(PeerError):  # the nodes have it
            roster.registry.record(mark)
    return sum(met.removed for met in answers)
