"""A healthy cluster, which behaves as one store does."""

import json
import multiprocessing
import sys
import threading

import numpy as np
import pytest

import kvferry
from kvferry.cluster.copying import Copier
from kvferry.errors import (
    ClosedError,
    LayoutError,
    PeerError,
    TransferCancelledError,
)
from kvferry.store.client import Store
from kvferry.transfer import striping
from kvferry.transfer.links import tcp
from tests.end_to_end.test_cli import cli
from tests.support.agents import LOOPBACK
from tests.support.cluster import entries, held, hits, node_here, nodes_here, nodes_up, start_nodes
from tests.support.waiting import at_most, eventually, resources

pytestmark = pytest.mark.slow

KEYS, ROWS = entries(300)


@pytest.mark.parametrize("tls", ["false", "true"])
def test_every_call(cluster, tls, monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "secret")
    monkeypatch.setenv("KVFERRY_TLS", tls)
    with nodes_here(cluster, replicas=2) as nodes, kvferry.connect(cluster) as store:
        assert store.put(KEYS, ROWS) == [True] * 300
        store.flush()
        assert sum(map(held, nodes)) == 600
        assert min(map(held, nodes)) > 150
        assert (hits(store, KEYS, ROWS), store.link) == (300, "tcp")
        assert store.put(["empty", b"\xff" * 200, "k0"], [b"", b"long", b"second"]) == [True] * 3
        asked = ["empty", "no", b"\xff" * 200, "k0", "k0"]
        assert store.get(asked) == [b"", None, b"long", *[ROWS[0].tobytes()] * 2]
        assert store.get(["k1"], ranges=[(8, 16)]) == [ROWS[1, 1].tobytes()]
        assert store.contains(asked) == [True, False, True, True, True]
        assert store.whereabouts(asked[:2]).tolist() == [4, 0]
        assert [age is None for age in store.ages(asked)] == [False, True, False, False, False]
        assert store.get([]) == store.put([], []) == store.contains([]) == store.ages([]) == []
        into = np.ones_like(ROWS[:2])
        assert store.get(["no", "k1"], into=into) == [False, True]
        assert (into[0] == 1).all()
        with pytest.raises(LayoutError, match="size that was put"):
            store.get(KEYS, into=np.empty((300, 8), np.uint8))
        with pytest.raises(TransferCancelledError):
            store.put(*entries(20, "refused"), confirm=lambda: False)
        assert store.delete(["k0", "no"]) == [True, False]
        memory = store.status()["tiers"]["memory"]
        assert (memory["entries"], memory["misses"]) == (602, 2)
        assert nodes[0].status().keys() - store.status().keys() == {"pid"}
        with kvferry.connect(cluster, namespace="other") as other:
            assert hits(other, KEYS, ROWS) == 0
            other.put(["kept"], [b"."])
            assert store.clear() == 602
            assert other.get(["kept"]) == [b"."]
        many = [f"{number:064}" for number in range(20_000)]  # too many for a socket's buffer
        assert all(store.put(many, np.zeros((len(many), 8), np.uint8)))
        assert store.contains([*many, "no"]) == [True] * len(many) + [False]
    with pytest.raises(ClosedError):
        store.contains(KEYS)


def test_nodes_are_copied_from_at_once(cluster, monkeypatch):
    with nodes_here(cluster), kvferry.connect(cluster) as store:
        store.put(KEYS, ROWS)
        barrier, get = threading.Barrier(3, timeout=10), Store.get_packed
        monkeypatch.setattr(Store, "get_packed", lambda *given: (barrier.wait(), get(*given))[1])
        assert hits(store, KEYS, ROWS) == 300


@pytest.mark.parametrize(("nodes", "lanes"), [(1, 4), (3, 2)])
def test_the_nodes_of_one_call_share_the_cores(cluster, monkeypatch, nodes, lanes):
    counts, receive = [], tcp.receive
    monkeypatch.setattr(striping, "threads_for", lambda _: 4)
    monkeypatch.setattr(striping, "usable_threads", lambda: 4)
    with nodes_here(cluster, nodes), kvferry.connect(cluster) as store:
        store.put(KEYS, ROWS)
        monkeypatch.setattr(tcp, "receive", lambda *a: (counts.append(len(a[0])), receive(*a))[1])
        assert hits(store, KEYS, ROWS) == 300
    assert counts == [lanes] * nodes


def test_nodes_join_and_leave(cluster):
    with nodes_here(cluster, 2) as old, kvferry.connect(cluster) as store:
        store.put(KEYS, ROWS)
        with node_here(cluster, memory="32MiB") as new:
            eventually(lambda: nodes_up(store) == 3)
            kept = hits(store, KEYS, ROWS)
            assert 100 < kept < 200
            store.put(KEYS, ROWS)
            assert (held(new), sum(map(held, old))) == (300 - kept, 300)
            assert all(store.delete(KEYS[:100]))
            assert sum(map(held, old)) == 200  # former owners too
        eventually(lambda: len(store.status()["nodes"]) == 2)
        assert hits(store, KEYS, ROWS) == 200


def test_a_replica_that_restarts_empty_hides_nothing_and_is_given_the_first_value(names, stack):
    def start(at):
        return node_here(names.address, names.listens[at], replicas=2)

    with start(0), start(1) as other:
        with start(2):
            store = stack.enter_context(kvferry.connect(names.address))
            store.put(KEYS, ROWS)
        with start(2) as empty:
            eventually(lambda: nodes_up(store) == 3)
            assert (held(empty), hits(store, KEYS, ROWS)) == (0, 300)
            assert all(store.put(KEYS, ROWS + 1))
            with kvferry.connect(empty.addresses[0]) as direct:
                assert hits(direct, KEYS, ROWS) == held(empty) > 150
            assert store.status()["tiers"]["memory"]["entries"] == 600 > held(other)


def test_what_is_read_twice_is_kept_on_this_host(cluster, address, monkeypatch):
    with (
        nodes_here(cluster, 2) as others,
        node_here(cluster, [LOOPBACK, address]) as own,
        kvferry.connect(cluster, first_tier=address) as store,
    ):
        store.put(KEYS, ROWS)
        assert hits(store, KEYS, ROWS) == 300 > held(own)
        assert hits(store, KEYS, ROWS) == 300 == held(own)
        remote_hits = [node.status()["tiers"]["memory"]["hits"] for node in others]
        assert (hits(store, KEYS, ROWS), store.link) == (300, "shm")
        assert [node.status()["tiers"]["memory"]["hits"] for node in others] == remote_hits

        def clear_then_keep(*arguments, keep=Copier._keep_hot):
            cli("clear", cluster)
            keep(*arguments)

        fresh = entries(50, "fresh")
        store.put(*fresh)
        hits(store, *fresh)
        monkeypatch.setattr(Copier, "_keep_hot", clear_then_keep)
        assert (hits(store, *fresh), held(own)) == (50, 0)


def test_a_store_of_another_cluster_is_left_alone(cluster, names, address):
    with node_here(cluster, [names.listens[0], address]) as stranger:
        with pytest.raises(PeerError, match="No node of"):
            kvferry.connect(names.address)
        with (
            node_here(names.address, names.listens[1]),
            kvferry.connect(names.address, first_tier=address) as store,
            kvferry.connect(cluster) as theirs,
        ):
            theirs.put(["theirs"], [b"."])
            store.put(KEYS, ROWS)
            assert [hits(store, KEYS, ROWS) for _ in range(3)] == [300] * 3
            assert (store.clear(), held(stranger)) == (300, 1)
            assert "not a node of the cluster" in store.status()["nodes"][0]["fault"]


def test_the_commands(cluster):
    assert "has no nodes" in cli("status", cluster, status=1)
    assert "Give --cluster too" in cli("serve", "--replicas", "2", status=2)
    assert "--listen tcp://" in cli(
        "serve", "--cluster", cluster, "--listen", "unix://@x", status=2
    )
    with nodes_here(cluster, replicas=2) as nodes, kvferry.connect(cluster, namespace="a") as store:
        store.put(KEYS, ROWS)
        text = cli("status", cluster)
        assert "3 of 3 nodes up, 2 replicas" in text
        assert "600 KiB of 48 MiB, 600 entries" in text
        shown = cli("top", cluster, "--interval", "0.1")
        assert all(node.addresses[0] in text and node.addresses[0] in shown for node in nodes)
        assert len(json.loads(cli("top", cluster, "--interval", "0.1", "--json"))["nodes"]) == 3
        assert cli("clear", cluster, "--namespace", "b") == "Removed 0 entries.\n"
        assert cli("clear", cluster) == "Removed 600 entries.\n"


def test_a_fork_works_without_the_registry_and_closing_frees_everything(names, stack):
    start_nodes(stack, names.address, ["--listen", names.listens[0], "--memory", "8MiB"])
    baseline = resources()
    with kvferry.connect(names.address) as store:
        store.put(KEYS, ROWS)
        names.ips.clear()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(hits(store, KEYS, ROWS) != 300)
        )
        child.start()
        child.join()
        assert (child.exitcode, store.link) == (0, "shm")  # found at the usual socket
        child.close()
    eventually(lambda: at_most(baseline))


def test_prefix_cache(cluster):
    from kvferry.engines.transformers import PrefixCache
    from tests.support.models import prompt, reused_exactly, tiny_model

    model, reused = tiny_model(), []
    with nodes_here(cluster, replicas=2), kvferry.connect(cluster) as store:
        for named in cluster, store:
            with PrefixCache(model, named) as cache:
                reused.append(reused_exactly(cache, prompt(100)))
        assert reused == [0, 99]
        assert store.status()["requests"]["tokens"] == {"never_seen": 96, "memory": 99, "tail": 5}
