"""SGLang's real factory and host pools."""

import itertools
import time

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from benchmarks.sglang_pools import slots_of
from kvferry.bench.serving import serve
from kvferry.errors import SettingsError, UnsupportedModelError
from tests.sglang.support import KEYS, contents, filled, mamba, mha, mla
from tests.support.waiting import eventually, freeze

SOURCES, TARGETS = [7, 2, 3, 11, 0], [1, 9, 4, 5, 11, 6]
POOLS = [
    *((mha, each) for each in ("layer_first", "page_first", "page_first_direct", "page_head")),
    *((mla, each) for each in ("layer_first", "page_first", "page_first_direct")),
    (mamba, "page_first"),
    (lambda layout: mamba(layout, side_states=1), "page_first"),  # it has no zero-copy interface
]


@pytest.mark.parametrize(("make", "layout"), POOLS)
def test_pages_arrive_whole_and_nothing_else_is_written(attach, make, layout):
    source, target = filled(make(layout)), filled(make(layout), 1)
    expected = contents(target)
    for page, data in zip(TARGETS, contents(source, SOURCES), strict=False):
        expected[page] = data
    writer, reader = attach(source), attach(target)
    assert reader.batch_exists(KEYS) == 0
    assert writer.batch_set_v1(KEYS[:5], slots_of(SOURCES, source)) == [True] * 5
    assert reader.batch_exists(KEYS) == 5
    assert reader.batch_exists([KEYS[0], KEYS[5], KEYS[1]]) == 1
    assert reader.batch_get_v1(KEYS, slots_of(TARGETS, target)) == [True] * 5 + [False]
    assert contents(target) == expected
    assert reader.clear()
    assert not writer.exists(KEYS[0])


def test_flat_pages_are_kept_apart_from_those_in_another_order(attach):
    pool = filled(mha("layer_first"))
    flat, page = attach(pool, {"interface_v1": 0}), pool.get_data_page(0)
    assert flat.set(KEYS[0], page)
    found = flat.batch_get(KEYS[:2], [pool.get_dummy_flat_data_page() for _ in range(2)])
    assert torch.equal(found[0].view(torch.uint8), page.view(torch.uint8))
    assert torch.equal(flat.get(KEYS[0]), page.view(torch.uint8))
    assert found[1] is flat.get(KEYS[1]) is None
    assert flat.get(KEYS[0], torch.zeros(3)) is None
    assert not attach(pool).exists(KEYS[0])


def test_lookups_over_several_pools_agree_with_sglangs_file_backend(attach, folder, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(folder / "files"))
    pools = {"kv": mha(), "swa": mha(), "mamba": mamba(), "indexer": mla()}
    ours = attach(pools["kv"])
    theirs = HiCacheFile(ours._config)
    asked = [
        PoolTransfer("swa", keys=["", ""], hit_policy=PoolHitPolicy.TRAILING_PAGES),
        PoolTransfer("mamba", keys=[""], hit_policy=PoolHitPolicy.TRAILING_PAGES),
        PoolTransfer("indexer"),
    ]
    for backend, (name, pool) in itertools.product((ours, theirs), pools.items()):
        backend.register_mem_host_pool_v2(pool, name)
    lengths, generator = set(), torch.Generator().manual_seed(0)
    for case in range(100):
        keys = [f"{case:02}{key[2:]}" for key in KEYS]
        for name, pool in pools.items():
            kept = [key for key in keys if torch.rand(1, generator=generator) < 0.85]
            stored = [PoolTransfer(name, slots_of(range(len(kept)), pool), keys=kept)]
            assert ours.batch_set_v2(stored) == theirs.batch_set_v2(stored)
        found, expected = (each.batch_exists_v2(keys, asked) for each in (ours, theirs))
        assert found.restorable_prefix_pages == expected.restorable_prefix_pages
        assert found.kv_hit_pages == expected.kv_hit_pages
        assert found.extra_pool_hit_pages.items() >= expected.extra_pool_hit_pages.items()
        lengths.add(found.kv_hit_pages)
    assert lengths == set(range(7))


def test_an_anchor_without_bytes_and_a_pool_with_a_page_for_each_block(attach):
    anchor, blocks = LogicalHostPool(48, 4), mla()
    backend = attach(anchor)
    backend.register_mem_host_pool_v2(blocks, PoolName.DEEPSEEK_V4_C128)
    assert all(backend.batch_set_v1(KEYS, slots_of(range(6), anchor)))
    assert all(backend.batch_get_v1(KEYS, slots_of(range(6), anchor)))
    group = PoolTransfer(
        PoolName.DEEPSEEK_V4_C128, hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=2
    )
    for page, expected in (5, []), (1, [2]), (3, [2, 4, 6]):
        backend.batch_set_v2([PoolTransfer(group.name, slots_of([0], blocks), keys=[KEYS[page]])])
        assert backend.batch_exists_v2(KEYS, [group]).restorable_prefix_pages == expected


def test_mla_ranks_share_their_kv_but_not_their_states_or_drafts(attach):
    ranks = []
    for rank in range(2):
        pools = {"kv": mla(), "indexer": mla(), "mamba": mamba(), "draft": mha()}
        backend = attach(pools["kv"], tp_rank=rank, tp_size=2, is_mla_model=True)
        for name, pool in pools.items():
            backend.register_mem_host_pool_v2(filled(pool, rank), name)
        transfers = [PoolTransfer(n, slots_of([1], p), keys=KEYS[:1]) for n, p in pools.items()]
        ranks.append(backend)
    ranks[0].batch_set_v2(transfers)
    found = ranks[1].batch_get_v2(transfers)
    assert found == {"kv": [True], "indexer": [True], "mamba": [False], "draft": [False]}
    assert contents(pools["indexer"], [1]) == contents(ranks[0].registered_pools["indexer"], [1])


def test_bad_slots_move_nothing(attach, caplog):
    pool = mha()
    backend = attach(pool)
    for slots in slots_of([12], pool), slots_of([-1], pool), slots_of([1], pool) + 1, None:
        assert backend.batch_set_v1(KEYS[:1], slots) == [False]
    assert backend.batch_get_v2([PoolTransfer("swa", keys=KEYS[:1])]) == {"swa": [False]}
    assert backend.batch_get_v1(KEYS[:1], slots_of([1, 2], pool)) == [False]
    assert "outside the pool" in caplog.text
    assert not backend.exists(KEYS[0])


def test_bad_settings_stop_the_start(attach):
    with pytest.raises(SettingsError, match="Did you mean 'store'"):
        attach(mha(), {"stor": "x"})
    with pytest.raises(UnsupportedModelError, match="whole pages"):
        attach(mla(), is_mla_model=True, tp_size=2, dcp_size=2, logical_page_size=8)


def test_a_store_that_is_absent_frozen_or_killed_is_a_miss(attach, address):
    pool = filled(mha())
    backend, slots = attach(pool, {"store": address, "timeout_s": 0.2}), slots_of([1], pool)

    def only_misses():
        began = time.monotonic()
        assert backend.batch_exists_v2(KEYS, [PoolTransfer("kv")]).kv_hit_pages == 0
        assert backend.batch_set_v1(KEYS[:1], slots) == [False]
        assert backend.batch_get_v1(KEYS[:1], slots) == [False]
        assert not backend.clear()
        assert time.monotonic() - began < 5

    only_misses()
    with serve("--listen", address, "--memory", "16MiB") as serving:
        eventually(lambda: backend.batch_set_v1(KEYS[:1], slots) == [True])
        frozen = freeze(serving.process)
        only_misses()
        frozen.resume()
        eventually(lambda: backend.exists(KEYS[0]))
        serving.process.kill()
        serving.process.wait()
        only_misses()


def test_with_no_store_named_one_is_embedded(attach):
    pool = mha()
    assert attach(pool, {"store": None, "memory": "8MiB"}).set(KEYS[0], torch.ones(4))
    assert attach(pool, {"store": None}).exists(KEYS[0])
