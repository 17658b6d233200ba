"""With SGLang's real server arguments, cache controller and weight updater."""

import contextlib
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_cache_controller as hybrid
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context, get_parallel

from benchmarks.sglang_pools import BACKEND, device_pool, slots_of
from kvferry.engines.sglang.identity import weights_changed
from tests.sglang.support import KEYS, contents, filled, mamba, mha

ARGUMENTS = """
    context_length dtype model_impl quantization kv_cache_dtype indexer_kv_cache_dtype
    attention_backend prefill_attention_backend decode_attention_backend linear_attn_backend
    speculative_draft_kv_cache_dtype speculative_draft_model_quantization
    enable_decoder_swa_bounded_replay enable_encoder_swa_bounded_replay lora_target_modules
    enable_quant_communications prefill_kv_cache_dequant_dtype enable_flashindexer
"""


def with_file(model, name):
    Path(model, name).parent.mkdir(exist_ok=True)
    Path(model, name).write_bytes(b"weights")
    return model


def save(folder, weights=b"a", config="{}", name="model"):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.safetensors").write_bytes(weights)
    (folder / ("config.json" if name == "model" else "adapter_config.json")).write_text(config)
    return str(folder)


@pytest.fixture
def server(folder):
    launch = {"model_path": save(folder / "model"), "hicache_storage_backend": "dynamic"}
    yield lambda **arguments: get_context().override_server_args(**launch | arguments)
    weights_changed.clear()


@pytest.fixture
def hits(server, attach):
    """Whether a server like this one finds a page, which it then stores."""

    def hits(pool=None, config=None, **arguments):
        pool = pool or mha()
        with server(**arguments):
            backend = attach(pool, **config or {})
        found = backend.exists(KEYS[0])
        backend.batch_set_v1(KEYS[:1], slots_of([0], pool))
        return found

    return hits


def test_each_thing_that_decides_the_bytes_is_in_the_key(hits, folder):
    assert not hits()
    assert hits(model_path=str(shutil.copytree(folder / "model", folder / "copy")))
    assert hits(config={"model_name": "renamed-dtype_bfloat16"})
    (folder / "scales.json").write_text("{}")
    for change in [
        {"model_path": save(folder / "weights", weights=b"b")},
        {"model_path": save(folder / "rope", config='{"rope_theta": 1}')},
        {"json_model_override_args": '{"rope_theta": 2}'},
        {"speculative_algorithm": "EAGLE"},
        *({name: "other"} for name in ARGUMENTS.split()),
        {"model_path": with_file(save(folder / "with draft"), "mtp.safetensors")},
        {"model_path": with_file(save(folder / "with encoder"), "vision/model.safetensors")},
        {"quantization_param_path": str(folder / "scales.json")},
        {"speculative_draft_model_path": save(folder / "draft")},
        {"config": {"model_name": "served-dtype_float8_e5m2"}},
        {"config": {"tp_size": 2}},
        {"config": {"tp_size": 2, "tp_rank": 1}},
        {"config": {"pp_size": 2, "pp_rank": 1}},
        {"config": {"attn_cp_size": 2, "attn_cp_rank": 1}},
        {"pool": mha(dtype=torch.float16)},
        {"pool": mha("page_head")},
        {"pool": mha(heads=1, dim=16)},
    ]:
        assert [hits(**change), hits(**change)] == [False, True], change


def test_an_adapter_saved_again_under_its_old_name_misses(hits, folder):
    for weights in b"a", b"b":
        path = save(folder / "lora", weights, name="adapter_model")
        adapters = [LoRARef(lora_name="mine", lora_path=path)]
        assert [hits(lora_paths=adapters), hits(lora_paths=adapters)] == [False, True]


def test_weights_that_cannot_be_identified_are_not_cached(hits, folder, monkeypatch, caplog):
    for change in [
        {"load_format": "dummy"},
        {"model_path": str(folder)},
        {"weight_cache_mode": "client"},
        {"kt_weight_path": "experts"},
        {"forward_hooks": [{"name": "steering"}]},
    ]:
        assert not any(hits(**change) for _ in range(2))
    monkeypatch.setenv("SGLANG_RUN_ID", f"sglang-run-{time.time() - 60}-1")
    assert not any(hits() for _ in range(2))
    assert "changed while the engine started" in caplog.text


def test_a_server_whose_weights_were_not_watched_keeps_to_itself(hits, monkeypatch):
    assert not hits()
    for run in "one", "another":
        monkeypatch.setenv("SGLANG_RUN_ID", run)
        assert [hits(enable_memory_saver=True) for _ in range(2)] == [False, True]
    monkeypatch.setenv("SGLANG_RUN_ID", "attached late")
    assert [hits(hicache_storage_backend=None) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    "way",
    [
        *(f"update_weights_from_{source}" for source in ("disk", "tensor", "ipc")),
        "begin_weight_update",
        "load_weights_from_distributed",
    ],
)
def test_nothing_is_cached_once_an_update_of_the_weights_has_begun(server, attach, way):
    pool = mha()
    with server():
        backend = attach(pool)
        assert backend.batch_set_v1(KEYS[:1], slots_of([0], pool)) == [True]
        with pytest.raises((AttributeError, TypeError)):  # there is no model here to write to
            getattr(WeightUpdater, way)(None)
        for each in backend, attach(pool):
            assert not each.exists(KEYS[0])
            assert each.batch_get_v1(KEYS[:1], slots_of([0], pool)) == [False]
            assert each.batch_set_v1(KEYS[1:2], slots_of([0], pool)) == [False]


@contextlib.contextmanager
def controller_of(pools, settings):
    device = device_pool()
    entries = [PoolEntry(name, pool, device, int, name == "kv") for name, pool in pools.items()]
    controller = hybrid.HybridCacheController(
        *(SimpleNamespace(get_kvcache=lambda: device), HostPoolGroup(entries), 4, None),
        load_cache_event=threading.Event(),
        io_backend="direct",
        storage_backend="dynamic",
        model_name="served",
        storage_backend_extra_config=BACKEND | settings,
    )
    try:
        yield controller
    finally:
        controller.detach_storage_backend()


def test_one_controller_backs_up_and_another_prefetches(server, settings, monkeypatch):
    # SGLang's hash of tokens is C++ that it compiles on first use.
    monkeypatch.setattr(cache_controller, "ensure_native_hash", lambda: None)
    monkeypatch.setattr(hybrid, "get_storage_hash_str", lambda *_, **__: KEYS)
    first, second = (
        {"kv": filled(mha("layer_first"), seed), "mamba": filled(mamba(), seed)} for seed in (0, 1)
    )

    def state(slot, key):
        policy = PoolHitPolicy.TRAILING_PAGES
        return [PoolTransfer("mamba", torch.tensor([slot]), keys=[key], hit_policy=policy)]

    ranks = dict.fromkeys(["tp_rank", "pp_rank", "attn_dcp_rank"], 0)
    with server(), get_parallel().override(**ranks):
        with controller_of(first, settings) as writer:
            slots = slots_of(range(5), first["kv"])
            writer.write_storage(slots, list(range(20)), KEYS[:5], extra_pools=state(2, KEYS[3]))
            assert writer.ack_backup_queue.get(timeout=30).completed_tokens == 20
        with controller_of(second, settings) as reader:
            assert reader.page_get_func == reader._page_get_zero_copy
            reader.prefetch(SimpleNamespace(rid="r"), list(range(24)), extra_pools=state(9, ""))
            operation = reader.prefetch_hit_queue.get(timeout=30)
            assert operation.storage_hit_count == 16  # where the state is, a page short of the KV
            operation.host_indices = slots_of([8, 3, 6, 5], second["kv"])
            reader.prefetch_buffer.put(operation)
            while not reader.ack_prefetch_queue.get(timeout=30).completed_req:
                pass
    assert contents(second["kv"], [8, 3, 6, 5]) == contents(first["kv"], range(4))
    assert contents(second["mamba"], [9]) == contents(first["mamba"], [2])
