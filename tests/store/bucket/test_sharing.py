"""Stores that share a healthy bucket."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from prometheus_client import generate_latest

import kvferry
from kvferry import errors
from kvferry.fronts.metrics import StoreCollector
from kvferry.settings import GIB, KIB, MIB
from kvferry.store.bucket import catalog, follower, uploader
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.layout import PACKS, REMOVALS
from kvferry.store.messages import IN_BUCKET, IN_MEMORY, ON_DISK, UNSEEN
from tests.support.disk import SIZE, names, push_out, put, running, stuck, tier, value, values
from tests.support.waiting import at_most, eventually, resources

pytestmark = pytest.mark.slow

ODD_SIZES = [0, 1, 63, 4096, 0, 300_001, MIB, MIB + 1, 7, 19 * MIB + 5, 100]
REMOVE = {"delete": lambda store: store.delete(["a"]), "clear": lambda store: store.clear()}


def test_entries_of_any_size_outlive_their_store_and_leave_nothing_behind(bucket):
    keys = [f"k{index}" * (1 + 20 * index) for index in range(len(ODD_SIZES))]
    rows = list(map(value, keys, ODD_SIZES))
    threads = resources()[2]
    with bucket.store(memory="64MiB") as store:
        assert all(store.put(keys, rows))
    with bucket.store(memory="64MiB") as store:
        assert store.whereabouts([*keys, "absent"]).tolist() == [IN_BUCKET] * len(keys) + [UNSEEN]
        assert store.get(["absent", *keys[::-1], keys[3]]) == [None, *rows[::-1], rows[3]]
        with kvferry.connect(store.address, namespace="other") as other:
            assert not any(other.contains(keys))
    eventually(lambda: at_most((np.inf, np.inf, threads)))


def test_a_burst_is_packed_and_read_back_in_few_requests(bucket, monkeypatch):
    keys, reads, read = names(2000), [], Bucket.read
    with bucket.store(memory="8MiB") as store:
        for start in range(0, len(keys), 20):
            assert all(put(store, keys[start : start + 20]))
        store.flush()
        assert tier(store, "memory")["pinned_bytes"] == 0
        assert tier(store, "bucket")["used_bytes"] == sum(bucket.sizes().values())
    assert len(bucket.sizes()) < 30
    with bucket.store(memory="8MiB") as store:
        monkeypatch.setattr(Bucket, "read", lambda *args: reads.append(1) or read(*args))
        assert all(store.contains(keys))
        assert not reads
        assert store.get(keys) == values(keys)
        assert len(reads) < 60
        assert store.get(keys[::97], ranges=[(5, 9)]) == [each[5:9] for each in values(keys[::97])]


def test_many_tiny_entries_keep_to_the_cap_on_a_header(bucket):
    keys = names(40_000)
    with bucket.store(memory="64MiB") as store:
        store.put(keys, rows := np.arange(len(keys)).reshape(-1, 1))
    with bucket.store(memory="64MiB") as store:
        assert all(store.get(keys, into=(found := np.zeros_like(rows))))
        assert np.array_equal(found, rows)
        assert all(store.delete(keys[1:]))
    assert sum(map(bool, bucket.fresh_get(keys))) == 1


def test_a_running_store_finds_a_put_without_a_flush_and_keeps_its_value(bucket, monkeypatch):
    monkeypatch.setattr(uploader, "LINGER_S", 0.05)
    with bucket.store() as first, bucket.store() as second:
        put(first, ["a"])
        eventually(lambda: second.contains(["a"]) == [True])
        assert second.put(["a"], [b"another"]) == [True]
        second.flush()
        assert second.get(["a"]) == [value("a")]
    assert len(bucket.sizes()) == 1


def test_each_tier_counts_its_own_reads(bucket, folder):
    with bucket.store() as store:
        put(store, ["far"])
    with running(folder / "disk") as store:
        put(store, ["near"])
    keys = ["warm", "near", "far", "absent"]
    with bucket.store(folder / "disk") as store:
        put(store, ["warm"])
        assert store.whereabouts(keys).tolist() == [IN_MEMORY, ON_DISK, IN_BUCKET, UNSEEN]
        assert store.get(keys) == [*values(keys[:3]), None]
        status = store.status()
        counts = [(t["hits"], t["misses"], t["read_bytes"]) for t in status["tiers"].values()]
        assert counts == [(1, 3, SIZE), (1, 2, SIZE), (1, 1, SIZE)]
        assert ("get", "bucket") in [(row["operation"], row["tier"]) for row in status["traffic"]]
        text = generate_latest(StoreCollector(store.status)).decode()
        assert 'kvferry_store_tier_hits_total{tier="bucket"} 1.0' in text
        assert 'kvferry_store_unreachable{tier="bucket"} 0.0' in text
        assert "kvferry_store_misses_total 1.0" in text


def test_a_put_uploads_the_value_that_the_disk_alone_has(bucket, folder):
    with running(folder / "disk") as store:
        put(store, ["a"])
    with bucket.store(folder / "disk") as store:
        store.put(["a"], [b"another"])
        store.flush()
        assert bucket.fresh_get(["a"]) == [value("a")]


@pytest.mark.parametrize("remove", REMOVE.values(), ids=REMOVE)
def test_a_removal_holds_in_every_tier_of_every_store(bucket, folder, remove):
    with bucket.store(folder / "away") as away:
        put(away, ["a", "b"])
        with kvferry.connect(away.address, namespace="other") as other:
            put(other, ["a"])
    with bucket.store() as first, bucket.store() as second:
        assert second.get(["a"]) == [value("a")]
        assert remove(first)
        assert bucket.fresh_get(["a"]) == [None]
        eventually(lambda: second.get(["a"]) == [None])
        with bucket.store(folder / "away") as away:
            assert away.get(["a"]) == [None]
            away.put(["a"], [b"new"])
        eventually(lambda: first.get(["a"]) == [b"new"])
    with running(folder / "away") as alone:
        assert alone.get(["a", "b"]) == [b"new", value("b") if remove is REMOVE["delete"] else None]
    assert bucket.fresh_get(["a"], namespace="") == [b"new"]
    with bucket.store() as store, kvferry.connect(store.address, namespace="other") as other:
        assert other.get(["a"]) == [value("a")]


@pytest.mark.parametrize("remove", REMOVE.values(), ids=REMOVE)
@pytest.mark.parametrize("by_itself", [True, False])
def test_a_removal_wins_against_an_upload(bucket, remove, by_itself):
    with bucket.deaf_store() as writer, bucket.store() as other:
        with stuck(Bucket, "write", lambda _, path, *__: path.startswith(PACKS)) as arrived:
            put(writer, ["a", "b"])
            (flusher := threading.Thread(target=writer.flush)).start()
            arrived.wait()
            remove(writer if by_itself else other)
        flusher.join()
        kept = value("b") if remove is REMOVE["delete"] else None
        assert bucket.fresh_get(["a", "b"]) == [None, kept]


@pytest.mark.parametrize("remove", REMOVE.values(), ids=REMOVE)
def test_a_removal_wins_against_a_read(bucket, remove):
    with bucket.store() as store:
        put(store, ["a", "b"])
    with bucket.store() as reader, bucket.store() as other:
        with stuck(kvferry.store.lower.pieces, "hash_staged") as arrived:
            reader.contains(["a", "b"], refresh=True)
            arrived.wait()
            remove(other)
            eventually(lambda: reader.contains(["a"]) == [False])
        eventually(lambda: tier(reader, "memory")["pinned_bytes"] == 0)
        assert reader.get(["a"]) == [None]


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_a_wrong_clock_changes_no_order(bucket, skew_s):
    real = time.time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + skew_s)
        opening = bucket.deaf_store()
        wrong = opening.__enter__()
    with bucket.store() as right:
        for first, second in (wrong, right), (right, wrong):
            second.clear()
            first.clear()
            put(first, ["a", "b"])
            first.flush()
            assert second.delete(["a"]) == [True], "found by the cursor"
            assert second.ages(["b"])[0] < 30
            assert bucket.fresh_get(["a", "b"]) == [None, value("b")]
    opening.__exit__(None, None, None)


def test_a_sweep_finds_a_late_upload_and_notices_a_vanished_one(bucket, monkeypatch):
    monkeypatch.setattr(follower, "SWEEP_S", 0.05)
    monkeypatch.setattr(follower, "_SWEEP_SHARE", 1)
    monkeypatch.setattr(follower, "_SKEW_S", -1000)  # so polls find nothing
    with bucket.store() as writer, bucket.store() as reader:
        put(writer, ["a"])
        writer.flush()
        eventually(lambda: reader.contains(["a"]) == [True])
        bucket.objects.delete([*bucket.sizes()])
        eventually(lambda: reader.contains(["a"]) == [False])


def test_the_writers_time_to_live_holds_for_others_and_its_packs_go(bucket):
    with bucket.store(ttl_s=1) as store:
        put(store, ["a"])
    with bucket.store(ttl_s=0.001) as hasty:
        assert hasty.get(["a"]) == [None]
    assert bucket.sizes()
    with bucket.store() as store:
        eventually(lambda: store.contains(["a"]) == [False] and not bucket.sizes())


def test_dead_objects_are_collected_and_foreign_ones_stay(bucket):
    foreign = ["notes.txt", "kvferry-format-2/packs/x", "kvferry-format-1/packs/README"]
    foreign += [f"kvferry-format-1/{PACKS}/" + "-".join(["f" * 16] * 5)]
    for path in foreign:
        bucket.whole.put(path, b"mine")
    with bucket.store() as store:
        for key in names(3):
            put(store, [key])
            store.flush()
        for _ in range(3):
            store.delete(names(2))
        eventually(lambda: (len(bucket.sizes()), len(bucket.sizes(REMOVALS))) == (1 + 2, 1))
        store.clear()
        assert kvferry.store.admin.clear(store.settings, None) == 0
        eventually(lambda: len(bucket.sizes()) == 2 and [*bucket.sizes(REMOVALS).values()] == [0])
    assert [bytes(bucket.whole.get(path).bytes()) for path in foreign] == [b"mine"] * 4


def test_the_size_holds_for_all_writers_and_the_oldest_go(bucket):
    with bucket.store(object_store_size="2MiB") as one, bucket.store() as other:
        for batch in range(12):
            put(store := (one, other)[batch % 2], names(4, f"{batch}-"), 64 * KIB)
            store.flush()
        eventually(lambda: sum(bucket.sizes().values()) <= 2 * MIB)
        one.put(["huge"], [bytes(3 * MIB)])
        with pytest.raises(errors.DiskError, match="larger than"):
            one.flush()
    assert bucket.fresh_get(["0-0", "11-3"]) == [None, value("11-3", 64 * KIB)]


def test_a_store_without_a_size_keeps_a_prefix_of_over_one_tebibyte(bucket, monkeypatch):
    keys = names(3)
    with bucket.store() as store:
        for key in keys:
            put(store, [key])
            store.flush()
    list_sizes = Bucket.sizes
    monkeypatch.setattr(Bucket, "sizes", lambda *args: dict.fromkeys(list_sizes(*args), 512 * GIB))
    with bucket.store() as store:
        assert tier(store, "bucket")["used_bytes"] == 1536 * GIB
        assert store.get(keys) == values(keys)


def test_forked_descendants_embed_a_store_with_a_bucket(bucket):
    program = """
import os, signal, sys
from obstore.store import S3Store
S3Store("cache", client_options={"allow_http": True}).head("first")
keys = []
for generation in range(3):
    if os.fork():
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    import kvferry
    signal.alarm(60)
    with kvferry.connect(memory="4MiB", object_store=sys.argv[1]) as store:
        assert store.get(keys) == [key.encode() for key in keys]
        keys.append(str(generation))
        store.put(keys[-1:], [keys[-1].encode()])
    signal.alarm(0)
"""
    subprocess.run([sys.executable, "-c", program, bucket.address], check=True)
    assert bucket.fresh_get(["0", "1", "2"]) == [b"0", b"1", b"2"]


@pytest.mark.parametrize("limit", ["MAX_OBJECTS", "MAX_ROWS", "KEEP_DELETES_S"])
def test_deletes_are_bounded_and_still_hold_for_a_disk_that_was_away(
    bucket, folder, monkeypatch, limit
):
    keys = names(20)
    with bucket.store(folder / "away") as away:
        put(away, keys)
    monkeypatch.setattr(catalog, limit, 0 if limit == "KEEP_DELETES_S" else 8)
    monkeypatch.setattr(follower, "SWEEP_S", 0.05)
    monkeypatch.setattr(follower, "_SWEEP_SHARE", 1)
    with bucket.store() as store:
        for key in keys:
            store.delete([key])
        put(store, ["later"])
        eventually(lambda: len(bucket.sizes(REMOVALS)) <= 5)
    with bucket.store(folder / "away") as away:
        assert away.get([*keys, "later"]) == [None] * len(keys) + [value("later")]


def test_what_memory_has_evicted_comes_back(bucket):
    with bucket.store(memory="256KiB") as store:
        put(store, ["a"])
        push_out(store, 256 * KIB)
        assert store.whereabouts(["a"]).tolist() == [IN_BUCKET]
        assert store.get(["a"]) == [value("a")]
