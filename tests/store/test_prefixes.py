"""The lower tiers keep usable prefixes: a prompt's first entries outlast its later ones."""

import shutil

import numpy as np
import pytest

import kvferry
from kvferry.cache.jobs import Save
from kvferry.cache.prefix import Stretch
from kvferry.cache.rank import RankCache
from kvferry.cache.sharing import SharedPrefixes
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape
from kvferry.settings import KIB
from kvferry.store.messages import IN_BUCKET, ON_DISK
from tests.support.disk import names, put, running, tier, values
from tests.support.waiting import eventually

ENTRY_BYTES = 64 * KIB
SYSTEM_KEYS = names(4, "system")


def count_prefix(flags):
    return [*map(bool, flags), False].index(False)


def test_prompt_larger_than_memory_is_stored_whole(disk):
    keys = names(40)
    with running(disk, memory="512KiB") as store:
        assert all(put(store, keys, ENTRY_BYTES))
        store.flush()
        assert tier(store)["written_bytes"] == len(keys) * ENTRY_BYTES
        assert store.get(keys) == values(keys, ENTRY_BYTES)


@pytest.mark.slow
def test_prompt_larger_than_memory_reaches_bucket(bucket, disk):
    keys = names(40)
    with running(disk, memory="512KiB", object_store=bucket.address) as store:
        assert all(put(store, keys, ENTRY_BYTES))
        store.flush()
    assert bucket.fresh_get(keys) == values(keys, ENTRY_BYTES)


@pytest.mark.slow
def test_prompt_larger_than_bucket_keeps_its_prefix(bucket):
    keys = names(64)
    with bucket.store(memory="512KiB", object_store_size="2MiB") as store:
        put(store, keys, ENTRY_BYTES)
        store.flush()
        assert tier(store, "bucket")["written_bytes"] <= 2048 * KIB
    assert count_prefix(bucket.fresh_get(keys)) >= 24


@pytest.mark.parametrize("memory", ["512KiB", "8MiB"])
def test_prompt_larger_than_disk_keeps_its_prefix(disk, memory):
    keys = names(64)
    with running(disk, memory=memory, disk_size="2MiB") as store:
        put(store, keys, ENTRY_BYTES)
    with running(disk, disk_size="2MiB") as store:
        assert count_prefix(store.get(keys)) >= 24


@pytest.mark.parametrize("is_killed", [False, True])
def test_smaller_disk_keeps_shared_prefix(disk, is_killed):
    prompts = [SYSTEM_KEYS + names(4, f"request{index}-") for index in range(10)]
    copy = disk.with_name("copy")
    with running(disk, disk_size="4MiB") as store:
        for keys in prompts:
            put(store, keys, ENTRY_BYTES)
        store.flush()
        shutil.copytree(disk, copy)
    with running(copy if is_killed else disk, disk_size="1MiB") as store:
        lengths = [count_prefix(store.contains(keys)) for keys in prompts]
        assert (lengths[0], lengths[-1]) == (len(SYSTEM_KEYS), len(prompts[-1]))


@pytest.mark.parametrize("use", ["get", "prefetch", "extend"])
def test_use_of_prompt_on_disk_keeps_prefix_ahead_of_tail(disk, use):
    keys = names(24)
    with running(disk, disk_size="4MiB") as store:
        put(store, keys[: 12 if use == "extend" else None], ENTRY_BYTES)
    with running(disk, memory="512KiB" if use == "get" else "4MiB", disk_size="4MiB") as store:
        if use == "get":
            store.get(keys)
        elif use == "prefetch":
            store.contains(keys, refresh=True)
        else:
            put(store, keys, ENTRY_BYTES)
    with running(disk, disk_size="1MiB") as store:
        assert count_prefix(store.contains(keys)) == tier(store)["entries"] > 10


def test_refresh_without_prefetch_counts_as_use_and_reads_nothing(disk):
    old_keys, new_keys = names(12, "old"), names(12, "new")
    with running(disk, disk_size="4MiB") as store:
        put(store, old_keys, ENTRY_BYTES)
        put(store, new_keys, ENTRY_BYTES)
    with running(disk, disk_size="4MiB") as store:
        assert set(store.whereabouts(old_keys, refresh=True, prefetch=False)) == {ON_DISK}
        assert tier(store, "memory")["used_bytes"] == 0
    with running(disk, disk_size="1MiB") as store:
        assert count_prefix(store.contains(old_keys)) == len(old_keys)


def test_save_of_stored_rows_reads_nothing_from_disk(disk):
    pages = kvferry.paged_kv([np.ones((2, 16, 512))], "block token dim")
    shape = Shape((Group(),), ((Part("kv", pages.layout.shard),),))
    for is_stored in (False, True):
        with kvferry.Agent() as agent, running(disk) as store:
            cache = RankCache(agent, [agent.register(pages)], shape, 0, SharedPrefixes(store))
            cache.start(Save(0, [Stretch(0, 0, 16, [0], [b"key"])]))
            eventually(cache.take_ended)
            cache.close()
            assert (tier(store, "memory")["used_bytes"] < ENTRY_BYTES) == is_stored


@pytest.mark.slow
def test_put_does_not_download_prefix_from_bucket(bucket):
    with bucket.store() as store:
        put(store, SYSTEM_KEYS, ENTRY_BYTES)
    with bucket.store() as store:
        assert all(put(store, [*SYSTEM_KEYS, "new"], ENTRY_BYTES))
        assert tier(store, "memory")["used_bytes"] == ENTRY_BYTES
        assert set(store.whereabouts(SYSTEM_KEYS)) == {IN_BUCKET}
