"""A partition between two hosts. It runs in a network namespace of its own, and makes the other."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from pyroute2 import IPRoute

import kvferry
from kvferry.bench.serving import stopping
from tests.support.cluster import NameServer, entries, hits, node_here, nodes_up
from tests.support.waiting import eventually

NEAR, NEAR_TOO, FAR = "10.77.0.1", "10.77.0.2", "10.77.0.3"


def set_link(name, *ips, **changes):
    with IPRoute() as links:
        (index,) = links.link_lookup(ifname=name)
        for ip in ips:
            links.addr("add", index=index, address=ip, prefixlen=24)
        links.link("set", index=index, **changes)


def start_far_node(stack, names):
    command = ["unshare", "--net", sys.executable, "-m", __spec__.name, "far"]
    command += [sys.executable, "-m", "kvferry", "serve", "--cluster", names.address]
    command += ["--listen", f"tcp://{FAR}:{names.node_port}", "--listen", "unix://@far"]
    command += ["--memory", "16MiB"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = stack.enter_context(stopping(subprocess.Popen(command, **pipes)))
    process.stdout.readline()
    set_link("far", net_ns_pid=process.pid)
    process.stdin.write(b"\n")
    assert b"Serving" in process.stdout.readline()


def far(*command):
    input("Waiting for the cable\n")
    set_link("lo", state="up")
    set_link("far", FAR, state="up")
    os.execv(command[0], command)


def near(stack, outer_namespace):
    assert str(Path("/proc/self/ns/net").readlink()) != outer_namespace
    with IPRoute() as links:
        links.link("add", ifname="near", kind="veth", peer="far")
    set_link("lo", state="up")
    set_link("near", NEAR, NEAR_TOO, state="up")
    names = stack.enter_context(NameServer([NEAR, NEAR_TOO, FAR], NEAR))
    start_far_node(stack, names)
    for host in NEAR, NEAR_TOO:
        stack.enter_context(node_here(names.address, f"tcp://{host}:{names.node_port}", replicas=2))
    store = stack.enter_context(kvferry.connect(names.address, timeout_s=1))
    keys, rows = entries(300)
    assert all(store.put(keys, rows))
    assert (nodes_up(store), store.status()["tiers"]["memory"]["entries"]) == (3, 600)

    set_link("near", state="down")
    began = time.monotonic()
    assert [hits(store, keys, rows) for _ in range(10)] == [300] * 10
    assert time.monotonic() < began + 2
    assert nodes_up(store) == 2
    assert 300 < store.clear() < 600
    later_keys, later_rows = entries(300, "later")
    store.put(later_keys, later_rows)

    set_link("near", state="up")
    with kvferry.connect(names.address) as newcomer:
        eventually(lambda: nodes_up(newcomer) == 3)
        assert (hits(newcomer, keys, rows), hits(newcomer, later_keys, later_rows)) == (0, 300)
    eventually(lambda: nodes_up(store) == 3)
    assert (hits(store, keys, rows), hits(store, later_keys, later_rows)) == (0, 300)


if __name__ == "__main__":
    if sys.argv[1] == "far":
        far(*sys.argv[2:])
    with contextlib.ExitStack() as undo:
        near(undo, sys.argv[1])
