"""Times kvferry, its peers and the machine's limits in turns, and prints Markdown tables.

Every contestant runs once a round, so that a noisy minute does not favour one of them.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

from benchmarks.limits import CmaLimit, CopyLimit, StoreLimit, TcpLimit
from benchmarks.peer_stores import LMCacheStore, MooncakeStore
from benchmarks.peer_transfers import Gloo, MooncakeEngine, Nixl
from benchmarks.remote_stores import FerryCluster, RemoteMooncake, Valkey
from kvferry.bench.cases import CASES, Case, default_sizes, run_case
from kvferry.settings import MIB, format_size, parse_size

WORKS = "pull", "put", "get", "lookup"
NIXL_TCP = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
MOONCAKE_TCP = {"MC_TCP_SLICE_SIZE": "4194304", "MC_TCP_LANES_PER_PEER": "16"}

# A contestant with several variants is credited with its best at each size.
CONTESTANTS = {name: [case] for name, case in CASES.items() if name != "store-tcp"} | {
    "NIXL": [Case(Nixl, {"op": op, "progress_thread": True}) for op in ("READ", "WRITE")],
    "NIXL over TCP": [
        Case(Nixl, {"op": op, "progress_thread": False}, NIXL_TCP) for op in ("READ", "WRITE")
    ],
    "NIXL without cma": [
        Case(Nixl, {"op": op, "progress_thread": True}, {"UCX_TLS": "^cma"})
        for op in ("READ", "WRITE")
    ],
    "NIXL, stock": [Case(Nixl, {"op": "READ", "progress_thread": True, "errors": "peer"})],
    "gloo": [Case(Gloo, {}, {"GLOO_SOCKET_IFNAME": "lo"})],
    "Mooncake": [Case(MooncakeEngine, {"op": op}, MOONCAKE_TCP) for op in ("read", "write")],
    "Mooncake Store": [Case(MooncakeStore, {})],
    "LMCache": [Case(LMCacheStore, {})],
    "one node": [Case(FerryCluster, {"nodes": 1})],
    "three nodes": [Case(FerryCluster, {"nodes": 3})],
    "Mooncake Store over TCP": [
        Case(RemoteMooncake, {}, env) for env in (MOONCAKE_TCP, {"MC_TCP_SLICE_SIZE": "1048576"})
    ],
    "Valkey": [
        Case(Valkey, {"io_threads": threads, "connections": lanes, "window_bytes": window * MIB})
        for threads, lanes, window in ((1, 1, 4), (1, 2, 1), (2, 2, 1))
    ],
    "copy limit": [Case(CopyLimit, {})],
    "cma limit": [Case(CmaLimit, {})],
    "tcp limit": [Case(TcpLimit, {})],
    "store limit": [Case(StoreLimit, {})],
}


class Match(NamedTuple):
    peers: tuple[str, ...]
    limit: str | None


MATCHES = {
    "shm": Match(("NIXL", "NIXL without cma"), "copy limit"),
    "cma": Match(("NIXL", "NIXL without cma"), "cma limit"),
    "no-cma": Match(("NIXL without cma",), "tcp limit"),
    "tcp": Match(("NIXL over TCP", "gloo", "Mooncake"), "tcp limit"),
    "nixl": Match(("NIXL, stock", "NIXL"), "cma limit"),
    "store": Match(("Mooncake Store", "LMCache"), "store limit"),
    "one node": Match(("Mooncake Store over TCP", "Valkey"), None),
    "three nodes": Match(("Mooncake Store over TCP", "Valkey"), None),
}


def measure(names, rounds, total_bytes, sizes=None, repeats=5):
    """For each contestant, (work, size) to its best variant's median over the rounds."""
    runs = defaultdict(list)
    for number in range(rounds):
        for name in names:
            print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
            for variant, case in enumerate(CONTESTANTS[name]):
                for result in run_case(case, sizes or default_sizes(case), total_bytes, repeats):
                    runs[name, variant, result.work, result.size].append(result.seconds)
    best = defaultdict(dict)
    for (name, _, *task), times in runs.items():
        seconds = statistics.median(times)
        best[name][*task] = min(seconds, best[name].get(tuple(task), seconds))
    return best


def print_match(ours, match, seconds, total_bytes):
    """After each peer comes how many times faster we are, and after the limit our share of it."""
    headings = "Work", f"kvferry {ours}", *match.peers, *["Limit"] * bool(match.limit)
    print(f"\n| {' | '.join(headings)} |\n|---|{'---:|' * (len(headings) - 1)}")
    for work, size in sorted(seconds[ours], key=lambda task: WORKS.index(task[0])):

        def shown(taken, is_brief=work == "lookup" or total_bytes < MIB, size=size):
            nbytes = total_bytes // size * size
            return f"{taken * 1e6:,.0f} µs" if is_brief else f"{nbytes / taken / 1e9:.1f}"

        own, *peers = [seconds[name][work, size] for name in (ours, *match.peers)]
        cells = [shown(own), *(f"{shown(peer)} ({peer / own:.2f}x)" for peer in peers)]
        cells.insert(0, f"{size} lookups" if work == "lookup" else f"{work} {format_size(size)}")
        if match.limit:
            limit = seconds[match.limit][work, size] if work != "lookup" else None
            cells.append(f"{shown(limit)} ({limit / own:.0%})" if limit else "")
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matches", nargs="*", help=f"any of {', '.join(MATCHES)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=5, help="timed runs in each round")
    parser.add_argument("--total", type=parse_size, default=256 * MIB, help="the bytes of a run")
    parser.add_argument("--sizes", type=parse_size, nargs="+", help="of a block or an entry")
    arguments = parser.parse_args()
    chosen = {name: MATCHES[name] for name in arguments.matches or MATCHES}
    names = [name for ours, match in chosen.items() for name in (*match.peers, ours, match.limit)]
    names, total_bytes = dict.fromkeys(filter(None, names)), arguments.total
    seconds = measure(names, arguments.rounds, total_bytes, arguments.sizes, arguments.repeats)
    for ours, match in chosen.items():
        print_match(ours, match, seconds, total_bytes)


if __name__ == "__main__":
    main()
