"""Quotas, the time to live, ages and anchors, with memory alone and with a disk behind it."""

import time

import pytest

import kvferry
from benchmarks.drill.footprint import bytes_in
from kvferry.errors import EntryTooLargeError
from kvferry.settings import KIB, MIB
from tests.support.disk import names, put, running, tier, values
from tests.support.waiting import eventually

MEMORY_ONLY = {"disk_size": None}


def test_a_namespace_with_a_quota_evicts_only_itself():
    with (
        running(None, quotas="noisy=1MiB", **MEMORY_ONLY) as quiet,
        kvferry.connect(quiet.address, namespace="noisy") as noisy,
    ):
        put(quiet, names(40), 64 * KIB)
        for round_ in range(20):
            assert all(put(noisy, names(8, f"round{round_}"), 64 * KIB))
        assert put(noisy, names(20), 64 * KIB) == [True] * 16 + [False] * 4
        assert all(quiet.contains(names(40)))
        assert quiet.status()["quotas"] == {"noisy": {"budget_bytes": MIB, "used_bytes": MIB}}
        with pytest.raises(EntryTooLargeError, match="--quota"):
            noisy.put(["large"], [bytes(MIB + 1)])
        put(quiet, names(64, "more"), 64 * KIB)  # a quota is a limit, and no reservation
        assert quiet.status()["quotas"]["noisy"]["used_bytes"] == 0


def test_a_quota_holds_the_same_share_of_the_disk(folder):
    with (
        running(folder / "disk", quotas="noisy=1MiB", disk_size="32MiB") as quiet,
        kvferry.connect(quiet.address, namespace="noisy") as noisy,
    ):
        put(quiet, names(40), 64 * KIB)
        for round_ in range(80):
            assert all(put(noisy, names(8, f"{round_}:"), 64 * KIB))
        noisy.flush()
        assert tier(quiet)["used_bytes"] < (8 + 3) * MIB
        assert quiet.get(names(40)) == values(names(40), 64 * KIB)
        latest = [key for round_ in range(74, 80) for key in names(8, f"{round_}:")]
        assert noisy.get(latest) == values(latest, 64 * KIB)  # three times its quota


@pytest.mark.parametrize("has_disk", [False, True])
@pytest.mark.slow
def test_entries_expire_and_free_their_space_with_no_traffic(folder, has_disk):
    disk = folder / "disk" if has_disk else None
    with running(disk, ttl_s=1, **({} if has_disk else MEMORY_ONLY)) as store:
        assert put(store, ["key"]) == [True]
        store.flush()
        eventually(lambda: tier(store, "memory")["used_bytes"] == 0)
        eventually(lambda: not has_disk or bytes_in(disk) < KIB)
        assert (store.get(["key"]), store.ages(["key"])) == ([None], [None])
        assert store.put(["key"], [b"new"]) == [True]
        assert store.get(["key"]) == [b"new"]


def test_an_entry_keeps_its_age_through_reads_puts_and_a_restart(folder):
    with running(folder / "disk") as store:
        put(store, ["old"])
        put_by = time.time()
        time.sleep(0.2)
        put(store, ["old", "new"])
    with running(folder / "disk") as store:
        for _ in range(2):  # on disk, then in memory too
            least = time.time() - put_by
            old, new, absent = store.ages(["old", "new", "absent"])
            assert (old >= least, old - new >= 0.19, absent) == (True, True, None)
            assert store.get(["old"]) == values(["old"])
    with running(folder / "disk", ttl_s=0.1) as store:
        assert store.get(["old"]) == [None]


def test_entries_that_are_put_after_a_key_are_evicted_before_it():
    with running(None, **MEMORY_ONLY) as store:
        put(store, ["first", "second"], MIB)
        store.put(["snapshot"], [bytes(MIB)], after="second")
        put(store, ["other"], MIB)
        store.get(["snapshot"])
        put(store, ["another"], MIB)
        assert store.contains(["first", "second", "snapshot", "other"]) == [True] * 3 + [False]
        put(store, ["yet another"], MIB)
        assert store.contains(["first", "second", "snapshot"]) == [True, True, False]


def test_a_key_that_is_read_alone_no_longer_keeps_those_put_before_it():
    with running(None, **MEMORY_ONLY) as store:
        put(store, ["cold", "hot"], MIB)
        for key in "abc":
            store.get(["hot"])
            put(store, [key], MIB)
        assert store.contains(["cold", "hot", "a"]) == [False, True, True]


def test_an_entry_above_a_lowered_quota_is_a_miss_that_can_be_put_again(folder):
    with running(folder / "disk") as store:
        store.put(["large", "small"], [bytes(600 * KIB), b"s"])
    with running(folder / "disk", quotas={"": "512KiB"}) as store:
        assert store.get(["large", "small"]) == [None, b"s"]
        store.put(["large"], [b"new"])
        assert store.get(["large"]) == [b"new"]


def test_the_disk_keeps_what_memory_serves_and_a_prefix_before_its_tail(folder):
    sizes, chain = {"memory": "1MiB", "disk_size": "4MiB"}, names(12, "chain")
    with running(folder / "disk", **sizes) as store:
        put(store, ["hot"], 64 * KIB)
        put(store, chain, 64 * KIB)
        for key in names(100):
            put(store, [key], 64 * KIB)
            store.flush()
            store.get(["hot"])
            flags = store.contains(chain)
            assert flags == sorted(flags, reverse=True)
        assert not any(flags)
    with running(folder / "disk", **sizes) as store:
        assert store.contains(["hot"]) == [True]
