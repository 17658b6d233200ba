"""The disk tier on a healthy disk."""

import os
import stat
import threading
import time

import numpy as np
import pytest

import kvferry
from benchmarks.drill.footprint import bytes_in
from kvferry import errors
from kvferry.settings import KIB, MIB
from kvferry.store.all_tiers import AllTiers
from kvferry.store.disk.tier import DiskTier
from kvferry.store.lower.terms import Terms
from kvferry.store.memory_tier import MemoryTier
from kvferry.store.messages import namespace_id, pack_keys
from tests.support.disk import names, put, running, tier, value, values
from tests.support.waiting import eventually

ODD_SIZES = [0, 1, 63, 4095, 4096, 4097, 0, 300_001, MIB, MIB + 1, 7, 11 * MIB + 5, 100]


@pytest.mark.parametrize("links", ["shm", "tcp"])
def test_entries_of_any_size_outlive_a_restart(disk, links):
    keys = [f"k{index}" * (1 + 20 * index) for index in range(len(ODD_SIZES))]
    rows = list(map(value, keys, ODD_SIZES))
    with running(disk, memory="16MiB") as store:
        assert all(store.put(keys, rows))
    with running(disk, memory="16MiB", links=links) as store:
        assert store.contains([*keys, "absent"]) == [True] * len(keys) + [False]
        assert store.get(["absent", *keys[::-1], keys[3]]) == [None, *rows[::-1], rows[3]]
        assert tier(store, "memory").keys() <= tier(store).keys()
        with kvferry.connect(store.address, namespace="other") as other:
            assert not any(other.contains(keys))


def test_a_burst_is_all_written_and_one_get_reads_more_than_memory_holds(disk):
    keys = names(400)
    with running(disk, memory="2MiB") as store:
        for start in range(0, len(keys), 25):
            assert all(put(store, keys[start : start + 25], 64 * KIB))
        store.flush()
        assert (tier(store)["entries"], tier(store, "memory")["pinned_bytes"]) == (len(keys), 0)
        rows = np.zeros((len(keys) + 1, 64 * KIB), np.uint8)
        assert store.get([*keys, "absent"], into=rows) == [True] * len(keys) + [False]
        assert list(map(bytes, rows)) == [*values(keys, 64 * KIB), bytes(64 * KIB)]
        parts = [whole[5:9] + whole[-2:] for whole in values(keys, 64 * KIB)]
        rows = np.zeros((len(keys), 6), np.uint8)
        assert all(store.get(keys, into=rows, ranges=[(5, 9), (64 * KIB - 2, MIB)]))
        assert list(map(bytes, rows)) == parts


def test_a_wrong_row_for_an_entry_on_disk_raises_before_anything_is_written(disk):
    with running(disk) as store:
        put(store, ["cold"], 200)
    with running(disk) as store:
        put(store, ["warm"], 100)
        rows = np.zeros((2, 100), np.uint8)
        with pytest.raises(errors.LayoutError, match="Row 1"):
            store.get(["warm", "cold"], into=rows)
        assert not rows.any()


def test_a_refreshing_lookup_prefetches(disk):
    keys = names(20)
    with running(disk) as store:
        put(store, keys)
    with running(disk) as store:
        assert all(store.contains(keys))
        assert tier(store, "memory")["used_bytes"] == 0
        assert all(store.contains(keys, refresh=True))
        eventually(lambda: tier(store, "memory")["entries"] == len(keys))
        assert store.get(keys) == values(keys)
        assert tier(store)["hits"] == len(keys)


def test_a_key_keeps_its_first_value_across_tiers(disk):
    with running(disk, memory="1MiB") as store:
        store.put(["old"], [b"first"])

        def overtake():
            store.put(["raced"], [b"first"])
            for key in names(8):
                put(store, [key], 200 * KIB)
                store.flush()
            return True

        assert store.put(["raced"], [b"second"], confirm=overtake) == [True]
        assert store.put(["old", "new"], [b"second", b"new"]) == [True, True]
        assert store.get(["old", "raced", "new"]) == [b"first", b"first", b"new"]


def test_delete_and_clear_reach_the_disk(disk):
    keys = names(10)
    with running(disk) as store, kvferry.connect(store.address, namespace="other") as other:
        put(store, keys)
        put(other, keys)
    with running(disk) as store, kvferry.connect(store.address, namespace="other") as other:
        assert store.delete([keys[0], keys[4], "absent"]) == [True, True, False]
        store.put([keys[4]], [b"again"])
        assert other.clear() == len(keys)
    with running(disk) as store, kvferry.connect(store.address, namespace="other") as other:
        assert store.get(keys) == [None, *values(keys[1:4]), b"again", *values(keys[5:])]
        assert not any(other.contains(keys))
        assert store.clear() == len(keys) - 1
        assert tier(store)["used_bytes"] == sum(path.stat().st_size for path in disk.iterdir()) == 0


def test_the_folder_stays_within_its_size_and_keeps_what_is_used(disk):
    keys = names(300)
    with running(disk, memory="256KiB", disk_size="4MiB") as store:
        for key in keys:
            put(store, [key], 40_000)
            assert store.contains(keys[:1], refresh=True) == [True]
            assert bytes_in(disk) <= 4 * MIB
        store.flush()
        assert tier(store)["entries"] * 40_000 > 3 * MIB
    with running(disk, disk_size="1MiB") as store:
        assert bytes_in(disk) <= MIB
        assert store.get(keys[-10:]) == values(keys[-10:], 40_000)


def test_an_entry_too_large_for_a_tier_is_left_to_the_other(disk):
    with running(disk, disk_size="1MiB") as store:
        store.put(["huge", "large"], [bytes(2 * MIB), bytes(100 * KIB)])
        with pytest.raises(errors.DiskError, match=r"1 entries.*larger than --disk-size"):
            store.flush()
        assert store.contains(["huge"]) == [True]
    with running(disk, memory="64KiB") as store:
        assert (store.contains(["large"]), store.get(["large"])) == ([False], [None])


def test_many_clients_see_only_right_values(disk):
    def work(store, seed):
        random, keys, live = np.random.default_rng(seed), np.array(names(60, f"{seed}-")), {}
        for step in range(150):
            chosen = random.choice(keys, 6, replace=False).tolist()
            action = random.integers(4)
            if action == 0:
                assert store.delete(chosen) == [live.pop(key, None) is not None for key in chosen]
            elif action == 1:
                assert store.contains(chosen, refresh=True) == [key in live for key in chosen]
            elif action == 2:
                assert store.get(chosen) == list(map(live.get, chosen))
            else:
                rows = [value(f"{key} {step}", random.integers(30_000)) for key in chosen]
                assert all(store.put(chosen, rows))
                live = dict(zip(chosen, rows, strict=True)) | live

    with running(disk, memory="1MiB") as store:
        threads = [threading.Thread(target=work, args=(store, seed)) for seed in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        store.flush()
        eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)


def open_tiers(disk, **options):
    terms = Terms(memory_bytes=MIB, patience_s=5, **options)
    return AllTiers(MemoryTier(MIB), DiskTier(disk, 4 * MIB, terms), None)


def put_directly(tiers, keys, size):
    tiers.publish(tiers.reserve(keys, np.full(len(keys.lengths), size), None, lambda: None))
    tiers.flush(b"", lambda: None)


def test_put_times_last_and_old_entries_are_misses(disk, monkeypatch):
    keys, before = pack_keys(0, ["a"]), time.time()
    tiers = open_tiers(disk)
    put_directly(tiers, keys, 10)
    tiers.close()
    tiers = open_tiers(disk, ttl_s=1000)
    born_s, absent = tiers.disk.put_times(pack_keys(0, ["a", "b"]))
    assert before <= born_s <= time.time()
    assert np.isnan(absent)
    monkeypatch.setattr(tiers.disk.terms.clock, "now_s", lambda: born_s + 1001)
    assert tiers.contains(keys, False) == b"\0"
    eventually(lambda: tiers.status()["disk"]["used_bytes"] == 0)
    tiers.close()


def test_a_namespace_with_a_share_cannot_push_out_others(disk):
    quiet, noisy = pack_keys(namespace_id("quiet"), names(8)), namespace_id("noisy")
    tiers = open_tiers(disk, shares={noisy: 0.25})
    put_directly(tiers, quiet, 50_000)
    for batch in range(20):
        put_directly(tiers, pack_keys(noisy, names(8, f"{batch}-")), 50_000)
    assert not np.isnan(tiers.disk.put_times(quiet)).any()
    assert MIB // 2 < sum(path.stat().st_size for path in disk.glob(f"*{noisy:016x}*")) <= MIB
    tiers.close()


def test_files_are_private(disk):
    umask = os.umask(0)
    try:
        with running(disk) as store:
            put(store, ["a"])
    finally:
        os.umask(umask)
    assert stat.S_IMODE(disk.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in disk.iterdir()} == {0o600}


def snapshot(disk):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in disk.iterdir()}


@pytest.mark.parametrize(
    ("name", "message"), [("thesis.tex", "not this user's store"), ("kvferry-format-2", "format 2")]
)
def test_a_foreign_folder_or_a_newer_format_is_refused_untouched(disk, name, message):
    disk.mkdir()
    (disk / name).write_text("precious")
    before = snapshot(disk)
    with pytest.raises(errors.SettingsError, match=message), running(disk):
        pass
    assert snapshot(disk) == before


def test_a_second_server_is_refused_untouched(disk):
    with running(disk) as store:
        put(store, names(100), 20_000)
        store.flush()
        before = snapshot(disk)
        with (
            pytest.raises(errors.SettingsError, match="Another store"),
            running(disk, disk_size=MIB),
        ):
            pass
        assert snapshot(disk) == before


def test_an_embedded_store_takes_both_settings_or_neither(disk):
    with pytest.raises(errors.SettingsError, match="both"):
        kvferry.connect(disk=disk)
    for stored in (None, b"kept"):
        with kvferry.connect(disk=disk, disk_size="1MiB", memory="1MiB") as store:
            assert store.get(["a"]) == [stored]
            store.put(["a"], [b"kept"])
