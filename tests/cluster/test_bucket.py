"""Nodes that share a bucket."""

import time

import pytest

import kvferry
from kvferry.cluster.member import _Member
from kvferry.store.bucket import uploader
from kvferry.store.bucket.catalog import UNLIMITED_BUDGET_BYTES
from kvferry.store.bucket.layout import REMOVALS
from kvferry.store.messages import IN_MEMORY
from tests.end_to_end.test_cli import cli
from tests.support.agents import LOOPBACK
from tests.support.cluster import entries, hits, node_here, nodes_here, nodes_up
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEYS, ROWS = entries(300)
LATER = entries(50, "later")


def test_replicas_upload_once_and_new_nodes_serve_it_all(cluster, bucket, monkeypatch):
    monkeypatch.setattr("kvferry.cluster.member.RENEW_S", 0.1)
    monkeypatch.setattr(uploader, "HURRIED_SPARE_S", uploader.SPARE_S)  # for a busy machine
    members, attach = [], _Member.attach
    monkeypatch.setattr(_Member, "attach", lambda *args: members.append(args[0]) or attach(*args))
    settings = {"replicas": 2, "object_store": bucket.address}
    with nodes_here(cluster, **settings), kvferry.connect(cluster) as store:
        eventually(lambda: all(len(member._known) == 3 for member in members))
        store.put(KEYS, ROWS)
        store.flush()
        eventually(lambda: store.status()["tiers"]["bucket"]["entries"] == len(KEYS))
        tiers = store.status()["tiers"]
        assert tiers["memory"]["written_bytes"] == 2 * ROWS.nbytes
        assert tiers["bucket"]["written_bytes"] == ROWS.nbytes
        assert tiers["bucket"]["budget_bytes"] == UNLIMITED_BUDGET_BYTES
        assert "of 256 TiB, 300 entries" in cli("status", cluster)
        assert "bucket" in cli("top", cluster, "--once")
    with nodes_here(cluster, 2, **settings), kvferry.connect(cluster) as store:
        assert hits(store, KEYS, ROWS) == len(KEYS)
        assert store.status()["tiers"]["bucket"]["hits"] == len(KEYS)


def test_a_node_uploads_what_the_first_in_rank_does_not(cluster, bucket, monkeypatch):
    monkeypatch.setattr(uploader, "HURRIED_SPARE_S", 0.1)
    with (
        nodes_here(cluster, object_store=bucket.address) as nodes,
        kvferry.connect(nodes[-1].addresses[0]) as direct,
    ):
        direct.put(KEYS, ROWS)
        direct.flush()
        assert len(bucket.sizes()) == 2
        assert bucket.fresh_get(KEYS) == list(map(bytes, ROWS))


def test_a_clear_that_is_applied_late_spares_what_came_since(cluster, bucket, folder):
    settings = {"replicas": 2, "object_store": bucket.address}
    away = settings | {"disk": folder / "away", "disk_size": "16MiB"}
    with node_here(cluster, **settings):
        with node_here(cluster, **away), kvferry.connect(cluster) as store:
            store.put(KEYS, ROWS)
        with kvferry.connect(cluster) as store:
            store.clear()
            store.put(*LATER)
    for returning in away, settings:  # each hears of the clear from etcd
        with node_here(cluster, **returning), kvferry.connect(cluster) as store:
            assert (hits(store, KEYS, ROWS), hits(store, *LATER)) == (0, 50)
    assert [*bucket.sizes(REMOVALS).values()] == [0]


def test_a_clear_follows_the_node_whose_clock_is_ahead(cluster, bucket, monkeypatch):
    monkeypatch.setattr(uploader, "HURRIED_SPARE_S", 0)
    with (
        nodes_here(cluster, object_store=bucket.address) as nodes,
        kvferry.connect(cluster) as store,
    ):
        eventually(lambda: nodes_up(store) == 3)
        for number, node in enumerate(nodes, 1):
            node.memory.clock.correct(*[time.time() + 10 * number] * 2)
            with kvferry.connect(node.addresses[0]) as direct:
                direct.put(KEYS, ROWS)
                direct.flush()
            store.clear()
            store.put(*(later := entries(50, f"{number}-")))
            store.flush()
            assert not any(bucket.fresh_get(KEYS))
            assert all(bucket.fresh_get(later[0]))


def test_a_get_prefers_another_nodes_memory_to_the_bucket(cluster, bucket, address):
    settings = {"object_store": bucket.address}
    with (
        nodes_here(cluster, 2, **settings),
        node_here(cluster, [LOOPBACK, address], **settings),
        kvferry.connect(cluster, first_tier=address) as store,
        kvferry.connect(address) as own,
    ):
        store.put(KEYS, ROWS)
        store.flush()
        eventually(lambda: all(own.contains(KEYS)))
        assert set(store.whereabouts(KEYS)) == {IN_MEMORY}
        assert hits(store, KEYS, ROWS) == hits(store, KEYS, ROWS) == len(KEYS)
        assert store.status()["tiers"]["bucket"]["hits"] == 0
        eventually(lambda: set(own.whereabouts(KEYS)) == {IN_MEMORY})  # they are hot
