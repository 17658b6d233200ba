import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import kvferry
from benchmarks.etcd import Etcd
from kvferry.cluster.together import together
from kvferry.memory.precedence import current_gate, hand_offs, in_background
from kvferry.transfer.workers import Workers
from tests.support.cluster import entries, node_here, nodes_here, nodes_up
from tests.support.waiting import eventually


def test_an_idle_client_closes_its_connections_to_nodes_that_have_gone(cluster, stack):
    def connections():
        remotes = (each.raddr for each in psutil.Process().net_connections("tcp"))
        return [remote for remote in remotes if remote and remote.port == port]

    with nodes_here(cluster, 1) as (node,):
        port = int(node.addresses[0].rpartition(":")[2])
        assert stack.enter_context(kvferry.connect(cluster)).put(*entries(1)) == [True]
        assert connections()
    eventually(lambda: not connections(), 5)


@pytest.mark.slow
def test_an_idle_client_keeps_no_socket_to_a_dead_etcd_and_no_thread_for_probes(folder):
    def sockets():
        remotes = (each.raddr for each in psutil.Process().net_connections("tcp"))
        return sum(bool(remote) and remote.port == etcd.port for remote in remotes)

    def workers():
        return {thread for thread in threading.enumerate() if thread.name == "kvferry-pull"}

    others = workers()
    with contextlib.closing(Etcd(folder).start()) as etcd, contextlib.ExitStack() as stack:
        with nodes_here(etcd.address("idle")), ThreadPoolExecutor(4) as threads:
            store = stack.enter_context(kvferry.connect(etcd.address("idle")))
            store.contains(["k"])
            list(threads.map(lambda _: store._copier().roster.registry.read(), range(40)))
            assert sockets() > 3 + 1  # the nodes' own, and more than one of the client's
            etcd.close()
        with pytest.raises(kvferry.errors.PeerError):
            store.contains(["k"])
        eventually(lambda: not sockets() and workers() <= others)


def test_every_part_of_a_save_is_in_the_background():
    with in_background():
        assert together(Workers(2), [current_gate.get] * 3) == [hand_offs.gate] * 3


def test_a_node_that_is_listed_again_costs_no_further_thread(names, stack, monkeypatch):
    def keepers():
        return {thread for thread in threading.enumerate() if thread.name == "kvferry-peer"}

    monkeypatch.setattr("kvferry.cluster.roster.LINGER_S", 0)
    for listen in names.listens:
        stack.enter_context(node_here(names.address, listen))
    others, ips = keepers(), list(names.ips)
    store = stack.enter_context(kvferry.connect(names.address))
    for turn in range(3):
        store.put(*entries(50, prefix=str(turn)))
        names.ips = ips[:1]
        eventually(lambda: len(store._copier().roster.nodes()) == 1)
        names.ips = ips
        eventually(lambda: nodes_up(store) == 3)
    assert len(keepers() - others) == 3
    store.flush()


def test_nodes_that_have_left_are_let_go_and_still_fail_the_next_flush(cluster, stack, monkeypatch):
    monkeypatch.setattr("kvferry.cluster.roster.LINGER_S", 0)
    stack.enter_context(node_here(cluster))
    store, met = stack.enter_context(kvferry.connect(cluster)), weakref.WeakSet()
    for turn in range(4):
        with node_here(cluster):
            eventually(lambda: nodes_up(store) == 2)
            store.put(*entries(50, prefix=str(turn)))
            met.update(store._copier().roster.nodes())
        eventually(lambda: len(store.status()["nodes"]) == 1)
    gc.collect()
    assert len(met) <= 2
    with pytest.raises(kvferry.errors.PeerError, match="may have been lost"):
        store.flush()
    with pytest.raises(kvferry.errors.PeerError, match="may have been lost"):
        store.flush()
    store.put(["key"], [b"value"])
    store.flush()
