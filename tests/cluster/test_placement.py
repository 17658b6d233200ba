import math
import random

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.cluster.address import parse_cluster
from kvferry.cluster.clears import Clears
from kvferry.cluster.messages import Card, Mark
from kvferry.cluster.placement import Placement
from kvferry.errors import SettingsError
from kvferry.store.masks import select_keys
from kvferry.store.messages import pack_keys

KEYS = pack_keys(7, [f"key {number}" for number in range(50_000)])


def cards(*capacities):
    draw = random.Random(0)
    return [Card(draw.randbytes(16), capacity, 1) for capacity in capacities]


def time_of(card, key):
    """As docs/wire-format.md says."""
    word = xxhash.xxh3_64_intdigest(key, 7) ^ int.from_bytes(card.id[:8], "little")
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return -math.log1p(-(word >> 11) / 2**53) / card.capacity_bytes


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 1, 2, 50]), min_size=3, max_size=9),
    st.lists(st.binary(max_size=40), max_size=20),
    st.integers(1, 3),
    st.sampled_from([None, 0, 2]),
)
def test_owners_follow_the_formula_and_each_is_sent_its_keys_once(sizes, keys, replicas, own):
    nodes, packed = cards(*sizes), pack_keys(7, keys)
    placement = Placement(nodes, replicas, own)
    owners = placement.place(packed).owners
    for key, row in zip(keys, owners.tolist(), strict=True):
        ranked = sorted(range(len(nodes)), key=lambda at, key=key: time_of(nodes[at], key))
        assert row == [own] * (own is not None) + ranked[:replicas]
    shares, places = placement.split(packed, owners)
    chosen = {node: (owners == node).any(axis=1) for node in np.unique(owners).tolist()}
    assert list(shares.items()) == [(at, select_keys(packed, mask)) for at, mask in chosen.items()]
    asked = [(node, index) for node, mask in chosen.items() for index in np.flatnonzero(mask)]
    for (index, rank), place in np.ndenumerate(places):
        assert asked[place] == (owners[index, rank], index)


def test_shares_follow_capacity():
    owners = Placement(cards(1, 2, 3, 10), 1).place(KEYS).owners
    assert np.bincount(owners[:, 0]) / len(owners) * 16 == pytest.approx([1, 2, 3, 10], rel=0.05)


def test_a_new_node_takes_only_its_share_and_leaves_a_replica_of_every_key():
    nodes = cards(*[1, 2] * 5, 5)
    before, after = (Placement(each, 2).place(KEYS).owners for each in (nodes[:-1], nodes))
    moved = before[:, 0] != after[:, 0]
    assert set(after[moved, 0]) == {10}
    assert moved.mean() == pytest.approx(5 / 20, rel=0.05)
    assert (after == before[:, :1]).any(axis=1).all()


MARKS = st.lists(
    st.builds(
        Mark,
        st.sampled_from([bytes(16), b"a" * 16]),
        st.integers(0, 5),
        st.sampled_from([None, 0, 1]),
    )
)


@settings(max_examples=40)
@given(MARKS, MARKS)
def test_clears_merge_alike_in_any_order_and_none_is_news_twice(ours, theirs):
    one, other = Clears("c", ours), Clears("c", theirs)
    merged = one.merged(other.marks)
    assert merged.stamp == other.merged(one.marks).stamp == Clears("c", theirs + ours).stamp
    assert not any(map(merged.is_news, ours + theirs))
    assert (merged.stamp == one.stamp) == (not any(map(one.is_news, theirs)))


@pytest.mark.parametrize(
    ("text", "name", "servers", "service"),
    [
        (" ETCD://a,[::1]:9/prod/ ", "prod", (("a", 2379), ("::1", 9)), None),
        ("dns://kv.default.svc:7470", "kv", (), ("kv.default.svc", 7470)),
        ("dns:///KV:7470", "kv", (), ("kv", 7470)),
        ("dns://127.0.0.1/kv:1", "kv", (("127.0.0.1", 53),), ("kv", 1)),
    ],
)
def test_addresses(text, name, servers, service):
    assert parse_cluster(text)[1:] == (name, servers, service)


@pytest.mark.parametrize(
    "text",
    [
        "etcd://a:1",
        "etcd://a:1/",
        "etcd:///x",
        "etcd://a:1/x/y",
        "etcd://u:p@a:1/x",
        "dns://kv",
        "dns://kv:0",
        "dns://server/kv:1",
        "tcp://a:1",
    ],
)
def test_a_bad_address_shows_the_forms(text):
    with pytest.raises(SettingsError, match="etcd://HOST:PORT/NAME"):
        parse_cluster(text)
