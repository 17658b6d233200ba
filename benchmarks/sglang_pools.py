"""SGLang's real pools and storage factory on a CPU."""

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

BACKEND = {
    "backend_name": "kvferry",
    "module_path": "kvferry.engines.sglang",
    "class_name": "KVFerryStorage",
}


def device_pool(page=4, dtype=torch.bfloat16, heads=2, dim=8, layers=3):
    return MHATokenToKVPool(2 * page, page, dtype, heads, dim, layers, "cpu", False)


def host_pool(device, layout, pages, kind=MHATokenToKVPoolHost, **more):
    return kind(
        *(device.get_device_pool_infos()[0].buffer_info, 1, 0, device.page_size, layout),
        pin_memory=False,
        device_capacity_tokens=(pages - 1) * device.page_size,
        start_layer=0,
        end_layer=device.layer_num,
        **more,
    )


def backend_for(pool, settings, **fields):
    defaults = {
        **dict.fromkeys(["tp_rank", "pp_rank", "attn_cp_rank"], 0),
        **dict.fromkeys(["tp_size", "pp_size", "attn_cp_size"], 1),
        **dict.fromkeys(["is_mla_model", "enable_storage_metrics", "is_page_first_layout"], False),
        "model_name": "served-dtype_bfloat16",
    }
    config = HiCacheStorageConfig(**defaults | fields, extra_config=BACKEND | settings)
    backend = StorageBackendFactory.create_backend("dynamic", config, pool)
    backend.register_mem_pool_host(pool)
    return backend


def slots_of(pages, pool):
    return (torch.as_tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).ravel()
