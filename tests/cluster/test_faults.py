"""Nodes and registries that die, freeze or are cut off."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvferry
from benchmarks.etcd import Etcd
from kvferry.cluster import member
from kvferry.cluster.address import parse_cluster
from kvferry.cluster.registry import open_registry
from kvferry.errors import PeerError
from tests.conftest import ROOT
from tests.support.agents import LOOPBACK
from tests.support.cluster import (
    entries,
    held,
    hits,
    node_here,
    nodes_here,
    nodes_up,
    start_nodes,
)
from tests.support.waiting import eventually, freeze

pytestmark = pytest.mark.slow

KEYS, ROWS = entries(300)


@pytest.fixture
def unaided(monkeypatch):
    """Nodes in this process hear of clears only as they start, or from clients."""
    monkeypatch.setattr(member._Member, "_catch_up", lambda *_: None)


def test_no_flushed_entry_is_lost_or_wrong_when_a_node_is_killed_under_load(cluster, stack):
    flags = ["--listen", LOOPBACK, "--memory", "256MiB", "--replicas", 2]
    nodes = start_nodes(stack, cluster, *[flags] * 3)
    store = stack.enter_context(kvferry.connect(cluster, first_tier="off"))
    flushed, stop = [], threading.Event()

    def work(name):
        for number in itertools.takewhile(lambda _: not stop.is_set(), range(400)):
            batch = entries(32, f"{name} {number} ", 4096)
            assert all(store.put(*batch))
            store.flush()
            flushed.append(batch)
            assert hits(store, *flushed[number]) == 32

    with ThreadPoolExecutor() as threads:
        running = [threads.submit(work, name) for name in range(4)]
        try:
            eventually(lambda: len(flushed) > 60)
            nodes[1].process.kill()
            eventually(lambda: len(flushed) > 160)
        finally:
            stop.set()
            for each in running:
                each.result()
    with kvferry.connect(cluster, first_tier="off") as later:
        assert {hits(client, *batch) for batch in flushed for client in (store, later)} == {32}


def test_frozen_nodes_cost_all_threads_one_wait_and_rejoin_cleared(names, stack):
    flags = [["--listen", each, "--memory", "8MiB", "--replicas", 3] for each in names.listens]
    nodes = start_nodes(stack, names.address, *flags)
    store, idle = (
        stack.enter_context(kvferry.connect(names.address, timeout_s=1, first_tier=first_tier))
        for first_tier in ("off", None)
    )
    store.put(KEYS, ROWS)
    assert (hits(idle, KEYS, ROWS), idle.link) == (300, "shm")
    own = next(node for node in nodes if len(node.addresses) == 2)
    frozen = [freeze(node.process) for node in (own, nodes[nodes.index(own) - 1])]
    try:

        def ends_at(delay_s):
            time.sleep(delay_s)
            assert hits(store, KEYS, ROWS) == 300
            return time.monotonic()

        began = time.monotonic()
        with ThreadPoolExecutor() as threads:
            assert max(threads.map(ends_at, (0, 0, 0.4, 0.9))) < began + 1.8
        assert ends_at(0) < began + 1.9
        with pytest.raises(PeerError, match="may bring them back"):
            store.delete(KEYS[:1])
        assert store.clear() == 299
    finally:
        for process in frozen:
            process.resume()
    assert hits(idle, KEYS[1:2], ROWS[1:2]) == 0  # it saw no fault, and its first tier no clear
    eventually(lambda: nodes_up(store) == 3)
    assert store.status()["tiers"]["memory"]["entries"] == 0


@pytest.mark.usefixtures("unaided")
def test_a_node_that_was_down_is_cleared_once_and_keeps_its_place_at_a_new_address(names, folder):
    def start(at, disk):
        return node_here(names.address, names.listens[at], disk=folder / disk, disk_size="16MiB")

    def connect(namespace=""):
        return kvferry.connect(names.address, namespace=namespace)

    with start(0, "a"):
        with start(1, "b"), connect() as store, connect("kept") as other:
            for client in store, other:
                client.put(KEYS, ROWS)
        with connect() as store:
            assert 0 < store.clear() < 300
    # It starts first, so that only a client can tell it, and only from the other's disk.
    with start(2, "b"), start(0, "a"), connect() as store, connect("kept") as other:
        assert (hits(store, KEYS, ROWS), hits(other, KEYS, ROWS)) == (0, 300)
        store.put(KEYS, ROWS + 1)
    with start(0, "a"):
        with start(1, "b"), connect() as store:
            assert hits(store, KEYS, ROWS + 1) == 300
        with connect() as store:
            store.clear()
        with start(1, "b") as node, kvferry.connect(node.addresses[0]) as direct:
            assert not any(direct.contains(KEYS))


@pytest.mark.usefixtures("unaided")
def test_etcd_tells_a_node_that_returns_alone(cluster, folder):
    def start():
        return node_here(cluster, disk=folder / "disk", disk_size="16MiB")

    with start(), kvferry.connect(cluster) as store:
        store.put(KEYS, ROWS)
    with node_here(cluster), kvferry.connect(cluster) as store:
        assert [store.clear() for _ in range(3)] == [0] * 3
    with contextlib.closing(open_registry(parse_cluster(cluster), 5)) as registry:
        assert len(registry.read().marks) == 1
    with start() as node, kvferry.connect(node.addresses[0]) as direct:
        assert not any(direct.contains(KEYS))


def test_a_node_hears_of_a_clear_with_no_client_of_the_cluster(names, monkeypatch):
    monkeypatch.setattr(member, "RENEW_S", 0.1)
    del names.ips[1:]
    with (
        node_here(names.address, names.listens[0]),
        node_here(names.address, names.listens[1]) as away,
    ):
        with kvferry.connect(away.addresses[0]) as direct:
            direct.put(KEYS, ROWS)
        with kvferry.connect(names.address) as store:
            assert store.clear() == 0
        eventually(lambda: held(away) == 0)


def test_with_one_replica_a_lost_node_is_a_miss_and_fails_one_flush(names, stack):
    with node_here(names.address, names.listens[0]) as left:
        with node_here(names.address, names.listens[1]):
            store = stack.enter_context(kvferry.connect(names.address))
            store.put(KEYS, ROWS)
        assert 0 < hits(store, KEYS, ROWS) == held(left) < 300
        with pytest.raises(PeerError, match="may have been lost"):
            store.flush()
        store.put(KEYS, ROWS)
        store.flush()
        assert hits(store, KEYS, ROWS) == 300
    for call in store.clear, store.status, lambda: store.contains(KEYS):
        with pytest.raises(PeerError, match="No node of"):
            call()


def test_known_nodes_serve_while_etcd_is_down_or_empty_and_then_enrol_again(folder, monkeypatch):
    monkeypatch.setattr(member, "RENEW_S", 0.3)
    monkeypatch.setattr("kvferry.cluster.roster.LINGER_S", 2)
    with contextlib.closing(Etcd(folder).start()) as etcd:
        # The first of its servers is always down.
        cluster = etcd.address("c").replace("//", f"//127.0.0.2:{etcd.port},")
        with nodes_here(cluster), kvferry.connect(cluster) as store:
            store.put(KEYS, ROWS)
            etcd.close()
            eventually(lambda: store.status()["registry_fault"])
            assert hits(store, KEYS, ROWS) == store.clear() == sum(store.put(KEYS, ROWS)) == 300
            with pytest.raises(PeerError, match="etcd is running"):
                kvferry.connect(cluster)
            etcd.start()
            with contextlib.closing(open_registry(parse_cluster(cluster), 5)) as registry:

                def all_are_listed():
                    assert hits(store, KEYS, ROWS) == 300
                    return len(registry.read().nodes) == 3

                eventually(all_are_listed)
            eventually(lambda: not store.status()["registry_fault"])


def test_a_lease_that_is_not_renewed_unlists_its_node(cluster, monkeypatch):
    monkeypatch.setattr("kvferry.cluster.etcd.LEASE_S", 1)
    monkeypatch.setattr(member, "RENEW_S", 60)
    with contextlib.closing(open_registry(parse_cluster(cluster), 5)) as registry:
        assert not registry.read().nodes
        with node_here(cluster):
            assert registry.read().nodes
            eventually(lambda: not registry.read().nodes)


def test_a_host_that_is_cut_off():
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.cluster.hosts"]
    command.append(str(Path("/proc/self/ns/net").readlink()))
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"KVFERRY_TOKEN": "secret"})
