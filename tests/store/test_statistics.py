"""What a store counts, and what it says of keys that it lacks."""

import os

import numpy as np
import pytest

import kvferry
from kvferry.settings import KIB, MIB
from kvferry.store.messages import (
    DAMAGED,
    EVICTED,
    IN_MEMORY,
    ON_DISK,
    UNSEEN,
    Announce,
    Tally,
    namespace_id,
    pack_keys,
)
from kvferry.telemetry import RequestRecord
from kvferry.transfer.protocol import Done
from tests.support.disk import SIZE, damage, names, push_out, put, running, tier, values
from tests.support.waiting import eventually


def settled(store):
    """A get is counted just after its reply."""
    eventually(lambda: not store.status()["tiers"]["memory"]["pinned_bytes"])
    eventually(lambda: not store.status()["oldest_lease_s"])
    return store.status()


def flows(status):
    return {
        (each["operation"], each["tier"], each["link"]): (sum(each["buckets"]), each["bytes"])
        for each in status["traffic"]
    }


def test_bytes_and_calls_by_link_and_client(store):
    put(store, names(3))
    put(store, names(4))
    with pytest.raises(kvferry.errors.TransferCancelledError):
        store.put(["unconfirmed"], [b"x"], confirm=lambda: False)
    store.get([*names(2), "absent"])
    store.get(names(1), ranges=[(0, 10)])
    store.contains(names(9), refresh=True)
    link = store.expected_link
    expected = {("put", "memory", link): (2, 4 * SIZE), ("get", "memory", link): (2, 2 * SIZE + 10)}
    eventually(lambda: flows(store.status()) == expected)
    status = settled(store)
    memory, (client,) = status["tiers"]["memory"], status["clients"]
    assert [memory[name] for name in ("hits", "misses", "written_bytes")] == [3, 1, 4 * SIZE]
    assert (client["name"].endswith(f"-{os.getpid()}"), client["link"]) == (True, link)
    assert status["fallbacks"] == 4 * store.address.startswith("tcp")


def test_a_front_is_counted_and_its_hold_has_an_age(server, store):
    keys, tiers = pack_keys(namespace_id(""), ["a", "b"]), server.tiers
    put(store, ["a"])
    held = tiers.lookup(keys, lambda: None)
    eventually(lambda: store.status()["oldest_lease_s"] > 0.01)
    tiers.release(held)
    tiers.publish(held := tiers.reserve(keys, np.array([1, 7]), None, lambda: None))
    tiers.release(held)
    status = settled(store)
    assert flows(status)["get", "memory", "front"] == (1, SIZE)
    assert flows(status)["put", "memory", "front"] == (1, 7)
    assert (tier(store, "memory")["hits"], tier(store, "memory")["misses"]) == (1, 1)


def test_a_client_cannot_invent_a_label(store):
    store.get(["a"])
    store._call(Announce("name", "made-up", False), Done)
    store.get(["a"])
    eventually(lambda: ("get", "memory", "other") in flows(store.status()))


def test_evicted_is_told_from_never_seen_and_unread_bytes_are_counted():
    with running("", memory="256KiB", disk_size=None) as store:
        put(store, names(3))
        store.get(["key1", "asked for"])
        assert store.whereabouts(["key0", "asked for"]).tolist() == [IN_MEMORY, UNSEEN]
        push_out(store, 256 * KIB)
        assert store.whereabouts(names(4)).tolist() == [EVICTED] * 3 + [UNSEEN]
        status = tier(store, "memory")
    assert status["unread_bytes"] == 2 * SIZE + (status["evictions"] - 3) * 4096


def test_a_hit_belongs_to_one_tier(disk):
    keys = names(4)
    with running(disk, memory="256KiB") as store:
        put(store, keys)
        push_out(store, 256 * KIB)
        assert store.whereabouts(keys, refresh=True).tolist() == [ON_DISK] * 4
        eventually(lambda: not tier(store, "memory")["pinned_bytes"])
        assert store.whereabouts(keys).tolist() == [ON_DISK] * 4  # although prefetched
        assert tier(store)["hits"] == 0
        assert store.get([*keys[:3], "absent"]) == [*values(keys[:3]), None]
        assert store.get(keys[:2]) == values(keys[:2])
        status = settled(store)
    counts = [
        [each[name] for name in ("hits", "misses", "read_bytes")]
        for each in status["tiers"].values()
    ]
    assert counts == [[2, 4, 2 * SIZE], [3, 1, 3 * SIZE]]
    assert flows(status)["get", "disk", "shm"] == (1, 3 * SIZE)
    assert status["tiers"]["disk"]["written_bytes"] == 4 * SIZE + 256 * KIB


def test_damage_is_remembered_until_the_next_put_and_logged_once(disk, caplog):
    with running(disk, memory="256KiB") as store:
        put(store, names(2))
        push_out(store, 256 * KIB)
        damage(disk)
        assert store.get(["key0"]) == store.get(["key1"]) == [None]
        assert store.whereabouts(names(3)).tolist() == [DAMAGED, DAMAGED, UNSEEN]
        put(store, ["key0"])
        store.delete(["key0"])
        assert store.whereabouts(names(2)).tolist() == [EVICTED, DAMAGED]
        assert tier(store)["damaged_entries"] == 2
    assert caplog.text.count("damaged or unreadable") == 1


def test_the_disk_counts_what_it_evicts_unread(disk):
    with running(disk, memory="256KiB", disk_size="1MiB") as store:
        put(store, names(3))
        store.get(["key1"])
        push_out(store, 2 * MIB)
        status = tier(store)
    assert status["unread_bytes"] == 2 * SIZE + (status["evictions"] - 3) * 4096


def test_a_tally_that_is_sent_again_counts_once(store):
    total = RequestRecord(requests=2, tokens={"memory": 5}, lookup_s=0.5)
    for name in b"a", b"a", b"b":
        store.report(Tally(name * 16, total))
    counted = store.status()["requests"]
    assert (counted["requests"], counted["tokens"], counted["lookup_s"]) == (4, {"memory": 10}, 1)
    for tokens in {"made-up": 1}, {"memory": -1}:
        with pytest.raises(kvferry.errors.ProtocolError):
            store.report(Tally(b"c" * 16, RequestRecord(tokens=tokens)))
